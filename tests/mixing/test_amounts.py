"""Each source gives exactly what was asked for, or the error says what would work."""

import csv
import json
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from mixprep.errors import DataError, OptionError
from mixprep.mixing.amounts import divide, power
from mixprep.mixing.options import MixOptions


@pytest.mark.parametrize(
    ("amount", "rows"),
    [
        ({}, 100),
        ({"fraction": 0.29}, 29),
        ({"fraction": "29%"}, 29),
        ({"fraction": 1}, 100),
        ({"fraction": 1.0}, 100),
        ({"rows": 1.0}, 1),
        ({"rows": "0.05K"}, 50),
        ({"rows": "2_50", "max_epochs": 3}, 250),
        ({"tokens": "5.59e2"}, 55),
        ({"trained_tokens": 560}, 56),
        ({"epochs": 2.29}, 229),
        ({"rows": 500, "on_short": "take_all", "max_epochs": 1.5}, 150),
        ({"num_samples": 250}, 250),
        ({"num_samples": 40, "fraction": 0.5}, 20),
    ],
)
def test_own_amounts(ab, amount, rows):
    assert ab.taken({"path": "a"} | amount) == {"a": rows}


def weights(a, b, **keys):
    return {"path": "a", "weight": a} | keys, {"path": "b", "weight": b}


def test_weights_make_the_largest_mix_that_max_epochs_allows(ab):
    assert ab.taken(*weights(0.7, 0.3)) == {"a": 100, "b": 42}
    assert ab.taken(*weights(7, 3, max_epochs=2)) == {"a": 200, "b": 85}
    assert ab.taken(*weights(1, 1), unit="tokens") == {"a": 100, "b": 200}
    assert ab.mix(*weights(1, 9))["mixture"]["limited_by"] == "b"


def test_no_source_limits_a_mix_with_a_total(ab):
    assert ab.mix(*weights(1, 9), total=20, unit="rows")["mixture"]["limited_by"] is None


@pytest.mark.parametrize("seed", range(12))
def test_weighted_counts(bench, seed):
    random, names = np.random.default_rng(seed), "abcde"
    for name in names:
        bench.prepared(name, random.integers(3, 40, random.integers(20, 90)), prompt=2)
    given = dict(zip(names, random.integers(1, 50, 5).tolist(), strict=True))
    sources, total = [{"path": n, "weight": w} for n, w in given.items()], int(random.integers(200, 3000))
    for unit in ("rows", "tokens", "trained_tokens"):
        taken = bench.taken(*sources, unit=unit, unit_shown=unit, total=total, max_epochs=200)
        gaps = [Fraction(total * given[name], sum(given.values())) - taken[name] for name in names]
        if unit == "rows":
            assert sum(gaps) == 0 and max(map(abs, gaps)) < 1
        else:
            assert all(0 <= gap < 40 for gap in gaps)


def test_a_short_source_is_named_and_both_fixes_work(ab):
    with pytest.raises(OptionError) as caught:
        ab.taken(*weights(0.8, 0.2), unit="tokens", total=3000)
    assert str(caught.value) == (
        "'a' is too small for weight 0.8 of 3000 tokens: it has 1,000 and needs 2,400.\n"
        "Set total to 1250 or less, give 'a' max_epochs: 3, or accept less with on_short: take_all."
    )
    assert ab.taken(*weights(0.8, 0.2), unit="tokens", total=1250) == {"a": 100, "b": 50}
    assert ab.taken(*weights(0.8, 0.2, max_epochs=3), unit="tokens", total=3000) == {"a": 240, "b": 120}


def test_short_stages_name_totals_that_fit(ab):
    stages = [{"total": 100, "weights": {"a": 1, "b": 1}}, {"total": 200, "weights": {"a": 3, "b": 1}}]
    with pytest.raises(OptionError, match=r"'a' is too small .* has 100 and needs 200") as caught:
        ab.taken("a", "b", unit="rows", stages=stages)
    totals = re.search(r"totals to (\d+), (\d+)", str(caught.value)).groups()
    fitted = [stage | {"total": total} for stage, total in zip(stages, totals, strict=True)]
    assert ab.taken("a", "b", unit="rows", stages=fitted) == {"a": 100, "b": 50}


def test_take_all_warns(ab, caplog):
    assert ab.taken(*weights(1, 1), unit="rows", total=400, on_short="take_all") == {"a": 100, "b": 200}
    assert "'a' is too small" in caplog.text


def test_replay_comes_on_top_of_all_main_sources(ab, caplog):
    ab.prepared("old", [2] * 500)
    ab.prepared("few", [2] * 7)
    old, few = {"path": "old", "replay": 0.29}, {"path": "few", "replay": "ALL"}
    assert ab.taken("a", "b", old, few) == {"a": 100, "b": 300, "old": 116, "few": 7}
    assert ab.taken(*weights(1, 1), old, unit="rows", total=100) == {"a": 50, "b": 50, "old": 29}
    assert ab.taken("a", old, unit="tokens")["old"] == 145
    assert "too small" not in caplog.text
    assert ab.taken("a", few | {"replay": 0.5})["few"] == 7
    assert "'few' is too small for its replay of 50 rows" in caplog.text


def test_a_replay_budget_is_shared_evenly(ab):
    ab.prepared("old", [2] * 500)
    shared = [{"path": name, "replay": "shared"} for name in ("b", "old")]
    assert ab.taken("a", *shared, replay_total="25%") == {"a": 100, "b": 13, "old": 12}


def test_a_small_replay_source_lasts_through_the_stages(ab):
    ab.prepared("few", [2] * 8)
    stages = [{"total": 75, "weights": {"a": 1}}, {"total": 25, "weights": {"a": 1}}]
    result = ab.mix("a", {"path": "few", "replay": "all"}, unit="rows", stages=stages)
    assert [stage["taken"]["few"]["rows"] for stage in result["mixture"]["stages"]] == [6, 2]


def test_weight_0_is_skipped_and_a_tiny_one_is_reported(ab, caplog):
    (ab.folder / "empty.jsonl").touch()
    assert ab.taken(*weights(1, 1e-9), {"path": "empty.jsonl", "weight": 0}) == {"a": 100, "b": 0}
    assert "'b' gives no row: its share comes to less than one row" in caplog.text


def test_a_share_that_is_less_than_a_row_is_given_in_tokens(bench, tiny, caplog):
    rows = [{"text": "x" * 9, "lang": "en"}] * 150 + [{"text": "y" * 99, "lang": "ru"}] * 5
    bench.raw("wiki.jsonl", rows)
    bench.raw("web.jsonl", [{"text": "z" * 9}] * 200)
    stages = [{"total": 1000, "weights": {"wiki": 1}}, {"total": 800, "weights": {"wiki": 1, "web": 9}}]
    sources = [{"path": "wiki.jsonl", "expand_by": "lang"}, "web.jsonl"]
    # The second time, the mixture is up to date and the warning comes from its record.
    for _ in range(2):
        caplog.clear()
        bench.mix(*sources, out="out", tokenizer=str(tiny), unit="tokens", stages=stages)
        assert "'wiki.ru' gives no row in stage 2: its share comes to 20 tokens, which is less" in caplog.text
        assert "with a max_length of 20 or less" in caplog.text


@pytest.mark.parametrize(
    ("short", "long", "warns"),
    [
        ({}, {}, False),
        ({}, {"rows": 5}, False),
        ({"weight": 9}, {"weight": 1}, True),
        ({}, {"replay": 0.1}, True),
    ],
)
def test_only_a_config_that_asks_for_shares_is_warned_of_their_unit(bench, short, long, warns):
    bench.prepared("short", [2] * 90)
    bench.prepared("long", [100] * 10)
    result = bench.mix({"path": "short"} | short, {"path": "long"} | long)
    assert any("set unit: trained_tokens" in warning for warning in result["warnings"]) == warns


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((0, 0), "weights are all 0"),
        ((1, -1), r"sources\[1\].weight: found -1. Give 0 or more"),
        ((1, float("nan")), r"sources\[1\].weight: found nan"),
        ((float("inf"), 1), r"sources\[0\].weight: found inf"),
        ((1, None), r"sources\[1\].weight: this has no value"),
    ],
)
def test_bad_weights(ab, pair, message):
    with pytest.raises(OptionError, match=message):
        ab.taken(*weights(*pair))


def test_an_empty_source_is_named(ab):
    (ab.folder / "empty.jsonl").touch()
    with pytest.raises(DataError, match="source 'empty'"):
        ab.taken("empty.jsonl")
    with pytest.raises(DataError, match="source 'a' has nothing to give"):
        ab.taken({"path": "a", "where": {"length": [3]}}, "b")


def test_absurd_amounts_are_refused_at_once(ab):
    with pytest.raises(OptionError, match="would not fit"):
        ab.taken({"path": "a", "epochs": "1e15"})
    with pytest.raises(OptionError, match="round down to no row"):
        ab.taken({"path": "a", "fraction": 1e-9})


def test_shares_are_shown_in_every_unit(bench, cli):
    bench.prepared("short", [10] * 50)
    bench.prepared("long", [990] * 50)
    (bench.folder / "c.yaml").write_text("sources: [{path: short, weight: 1}, {path: long, weight: 1}]")
    shown = cli("mix", "c.yaml", "--out", "out", "--dry-run")
    assert re.search(r"short +50 +50.00% +500 +1.00% +500 +1.00%", shown.out)
    assert "50.0% of the rows but" in shown.err and "'short' limits the mix" in shown.out
    assert not list(bench.folder.glob("*out*"))
    result = bench.mix("short", "long", options=MixOptions(dry_run=True))
    assert result["mixture"]["sources"][1]["shares"] == {"rows": 0.5, "tokens": 0.99, "trained_tokens": 0.99}


def test_num_samples_past_the_memory_is_refused_at_once(ab):
    with pytest.raises(OptionError, match=r"num_samples of 'a' asks for 1,000,000,000,000,000 rows"):
        ab.taken({"path": "a", "num_samples": "1e15"})


def test_alpha_gives_the_published_rates_of_mt5():
    with Path(__file__).with_name("mt5_sampling.csv").open() as file:
        table = list(csv.DictReader(file))
    weights = [power(round(float(row["million_pages"]) * 1e6), Fraction("0.3")) for row in table]
    gaps = [
        abs(rate - float(row["published_percent"]))
        for rate, row in zip(divide(100, weights), table, strict=True)
    ]
    assert len(gaps) == 107 and max(gaps) < 0.1


def test_alpha_0_with_caps_is_unimax():
    sizes = [179_955_884_499, 184_595_788_282, 42_541_080_893, 10_027_573_389, 549_707_867]
    amounts = divide(250 * 10**9, [power(size, Fraction(0)) for size in sizes], [4 * size for size in sizes])
    assert [round(float(amount) / 250e9, 6) for amount in amounts] == [0.276921] * 3 + [0.160441, 0.008795]


def test_alpha_at_the_top_weighs_the_main_sources_by_size(bench):
    for name, rows in {"a": 900, "b": 100, "old": 50}.items():
        bench.prepared(name, [4 if name == "a" else 36] * rows)
    old = {"path": "old", "replay": 0.1}
    assert bench.taken("a", "b", old, alpha=0.5) == {"a": 300, "b": 100, "old": 40}
    assert bench.taken("a", "b", alpha=0.5, unit="rows", total=100) == {"a": 75, "b": 25}
    assert bench.taken("a", "b", alpha=0.5, unit="tokens", total=720) == {"a": 90, "b": 10}
    stages = [{"total": 40}, {"total": 10, "weights": {"b": 1}}]
    assert bench.taken("a", "b", alpha=0.5, unit="rows", stages=stages) == {"a": 30, "b": 20}


def test_the_others_make_up_for_a_short_source(ab, cli, caplog):
    ab.prepared("c", [5] * 20)
    keys = {"alpha": 0, "unit": "rows", "on_short": "redistribute"}
    assert ab.taken("a", "b", "c", total=300, **keys) == {"a": 100, "b": 180, "c": 20}
    assert ab.taken("a", "b", "c", total=300, max_epochs=2, **keys) == {"a": 130, "b": 130, "c": 40}
    assert ab.taken("a", "b", "c", total=1100, **keys | {"unit": "tokens"}) == {"a": 50, "b": 100, "c": 20}
    assert "too small" not in caplog.text
    with pytest.raises(OptionError, match=r"together they have 420 to give.\nSet total to 420 or less"):
        ab.taken("a", "b", "c", total=421, **keys)
    (ab.folder / "c.json").write_text(json.dumps(keys | {"total": 300, "sources": ["a", "b", "c"]}))
    shown = cli("mix", "c.json", "--dry-run").out
    assert "'c' gives 20 rows where 100 were asked for: there is no more" in shown
    assert "'b' gives 180 rows where 100 were asked for: the rest makes up" in shown


def test_a_source_that_makes_up_is_still_held_to_its_own_limit(ab):
    sources = {"path": "a", "weight": 1, "on_short": "redistribute"}, {"path": "b", "weight": 1}
    assert ab.taken(*sources, unit="rows", total=400) == {"a": 100, "b": 300}
    with pytest.raises(OptionError, match=r"'b' is too small .* has 300 and needs 350") as caught:
        ab.taken(*sources, unit="rows", total=450)
    total = re.search(r"Set total to (\d+)", str(caught.value))[1]
    assert sum(ab.taken(*sources, unit="rows", total=total).values()) == int(total)


def test_redistributing_over_stages_and_replay(ab):
    stages = [{"total": 120, "weights": {"a": 1, "b": 1}}] * 2
    result = ab.mix("a", "b", unit="rows", stages=stages, on_short="redistribute")
    taken = [
        {name: own["rows"] for name, own in stage["taken"].items()} for stage in result["mixture"]["stages"]
    ]
    assert taken == [{"a": 60, "b": 60}, {"a": 40, "b": 80}]
    ab.prepared("few", [2] * 7)
    shared = [{"path": name, "replay": "shared"} for name in ("few", "b")]
    assert ab.taken("a", *shared, replay_total=0.5, on_short="redistribute") == {"a": 100, "few": 7, "b": 43}


def test_a_share_that_whole_rows_miss_is_explained(bench, cli):
    bench.prepared("main", [10] * 100)
    bench.prepared("long", [60] * 10)
    (bench.folder / "c.yaml").write_text("unit: tokens\nsources: [main, {path: long, replay: 10%}]")
    shown = cli("mix", "c.yaml", "--dry-run").out
    assert "'long' gives 60 tokens where 100 were asked for: rows are taken whole" in shown
    assert "'main' gives" not in shown


@pytest.mark.parametrize("expansion", [{"expand": "file"}, {"expand_by": "lang"}])
def test_a_stage_weighs_single_members_of_an_expanded_entry(bench, expansion):
    for lang, count in (("de", 100), ("en", 300), ("fr", 100)):
        bench.raw(f"web/{lang}.jsonl", [{"text": f"{lang} {n}", "lang": lang} for n in range(count)])

    def stages(*weights):
        result = bench.mix(
            {"path": "web", **expansion}, unit="rows", stages=[{"total": 80, "weights": w} for w in weights]
        )
        assert not result["warnings"]
        return [[taken["rows"] for taken in stage["taken"].values()] for stage in result["mixture"]["stages"]]

    assert stages({"web": 1, "web.de": 1}, {"web.en": 3, "web.fr": 1}) == [[40, 30, 10], [0, 60, 20]]
    assert stages({"web.fr": 1}) == [[0, 0, 80]]
    with pytest.raises(OptionError, match=r"'web\.dee', which is no source\. Did you mean 'web\.de'"):
        stages({"web.dee": 1})
    with pytest.raises(OptionError, match="and also each of its sources"):
        stages({"web": 1, "web.de": 1, "web.en": 1, "web.fr": 1})


def test_a_lone_source_with_a_total_needs_no_weight(ab):
    assert ab.taken("a", total=250, unit="tokens") == {"a": 25}
    assert ab.taken("a", stages=[{"total": 5}, {"total": 7}], unit="rows") == {"a": 12}
