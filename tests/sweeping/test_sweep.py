import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import mixprep
from mixprep import MixOptions, MixprepError, OptionError, RunOptions, SweepOptions
from mixprep.mixing import planning
from mixprep.sweeping.shares import draws
from tests.factories import files_in, write_jsonl
from tests.mixing.conftest import of, read
from tests.sweeping.conftest import codes, read_weights, write_table

ONE = RunOptions(workers=1)


def sweep(config, runs=4, total=4000, out="swarm", run=ONE, **options):
    return mixprep.sweep(config, out, SweepOptions(runs=runs, total=total, **options), None, run)


def manifest(name):
    return json.loads(Path("swarm", name, "mixprep.json").read_text())


@pytest.fixture
def config(bench):
    """The real mixture has 40,000 tokens, of which `math` can give a fifth, in two epochs."""
    for name, rows in (("web", 5020), ("code", 3020), ("math", 420)):
        bench.prepared(name, [10] * rows)
    sources = [{"path": "web", "weight": 6}, {"path": "code", "weight": 3}]
    sources.append({"path": "math", "weight": 1, "max_epochs": 2})
    return {"unit": "tokens", "total": 40_000, "holdout_rows": 20, "sources": sources}


def test_runs_have_their_weights_one_validation_split_and_an_index(config):
    result = sweep(config, runs=None)
    names, sources, weights = read_weights(Path("swarm"))
    assert sources == ["web", "code", "math"] and len(names) == 12 and not result["warnings"]
    assert weights[0].tolist() == [0.6, 0.3, 0.1] and weights.sum(axis=1) == pytest.approx(1)
    assert [source["cap"] for source in result["sources"].values()] == [1, 0.75, 0.2]
    assert weights[:, 2].max() == 0.2 and len(np.unique(weights, axis=0)) == 12
    held = read("swarm/run-000", "validation")
    for name, own in zip(names, weights, strict=True):
        rows = [row["source"] for row in read(f"swarm/{name}")]
        assert [rows.count(source) for source in sources] == pytest.approx(400 * own, abs=1)
        assert read(f"swarm/{name}", "validation") == held and len(held) == 60
        assert manifest(name)["links"] and len(mixprep.Reader(f"swarm/{name}")) > 100


def test_a_small_run_repeats_a_scarce_source_as_the_real_one_would(config):
    result = sweep(config, runs=12)
    name = next(run["name"] for run in result["runs"] if run["weights"]["math"] == 0.2)
    rows = of([(row["source"], row["source_row"]) for row in read(f"swarm/{name}")], "math")
    assert (len(rows), len(set(rows))) == (80, 40)


def test_the_cut_is_a_random_part_even_where_the_first_rows_are_taken(bench):
    bench.prepared("a", [10] * 1000)
    rows = of(bench.rows({"path": "a", "select": "first"}, unit="rows", total=100, full_total=1000), "a")
    assert rows == sorted(set(rows)) and len(rows) == 100 and rows[-1] > 900
    with pytest.raises(OptionError, match="Give this one a total"):
        bench.mix("a", full_total=1000)


def test_a_run_is_what_mix_makes_of_its_config(config):
    sweep(config | {"dedup": True})
    stored = manifest("run-003")
    assert mixprep.mix(stored["options"], "again", run=ONE)["identity"] == stored["identity"]
    assert not mixprep.mix(stored["options"], "swarm/run-003", run=ONE)["changed"]


def test_the_sources_are_filtered_once(config, monkeypatch):
    calls, original = [], planning.filter_rows
    monkeypatch.setattr(planning, "filter_rows", lambda *given: calls.append(1) or original(*given))
    sweep(config)
    assert len(calls) == 1


def test_more_runs_leave_the_earlier_ones_as_they_are(config):
    sweep(config, runs=3)
    before = files_in(Path("swarm"))
    assert [run["changed"] for run in sweep(config, runs=5)["runs"]] == [False] * 3 + [True] * 2
    after = files_in(Path("swarm"))
    assert {name for name in before if before[name] != after[name]} == {"weights.csv", "sweep.json"}
    assert after["weights.csv"].startswith(before["weights.csv"])
    assert not sweep(config, runs=2)["changed"] and files_in(Path("swarm")) == after
    sweep(config, runs=5, out="at once")
    assert files_in(Path("at once")) == after


@pytest.mark.parametrize("change", [{"seed": 1}, {"total": 2000}, {"index": ("batch_tokens=100",)}])
def test_another_sweep_replaces_one_only_with_overwrite(config, change):
    sweep(config, runs=3)
    before = files_in(Path("swarm"))
    with pytest.raises(MixprepError, match="--overwrite"):
        sweep(config, runs=3, **change)
    assert files_in(Path("swarm")) == before
    sweep(config, runs=3, run=RunOptions(workers=1, overwrite=True), **change)
    assert files_in(Path("swarm")) != before


def test_draws_have_the_configs_mean_and_reach_the_corners():
    start = np.array([0.4, 0.25, 0.15, 0.1, 0.05, 0.05])
    drawn = np.array([each for each, _ in zip(draws(start, np.ones(6), 0), range(600), strict=False)])
    assert drawn.mean(axis=0) == pytest.approx(start, abs=0.04)
    assert 0.05 < (drawn.max(axis=1) > 0.9).mean() < 0.3 and (drawn.max(axis=1) < 0.5).mean() > 0.1


def test_a_config_with_no_validation_split_gets_one(config):
    del config["holdout_rows"]
    result = sweep(config, runs=2)
    assert {"added_holdout", "few_runs"} <= codes(result)
    assert {row["source"] for row in read("swarm/run-001", "validation")} == {"web", "code", "math"}


def test_replay_stays_on_top_and_an_idle_source_stays_out(config):
    config["sources"][2] = {"path": "math", "replay": 0.05}
    config["sources"].append({"path": "code", "name": "unused", "weight": 0})
    assert list(sweep(config, runs=2)["sources"]) == ["web", "code"]
    rows = [row["source"] for row in read("swarm/run-001")]
    assert rows.count("math") in (19, 20) and "unused" not in rows


def test_shares_come_from_any_kind_of_amount(config):
    sources = [
        {"path": "web", "rows": 1000},
        {"path": "code", "fraction": 0.4},
        {"path": "math", "epochs": 2},
    ]
    result = sweep({"holdout_rows": 20, "sources": sources}, runs=3, total=300)
    assert result["full_total"] == 3000
    assert result["sources"]["math"] == pytest.approx({"start": 8 / 30, "cap": 8 / 30}, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"total": 3000}, "more than the real mixture's 3000 tokens"),
        ({"total": None, "sources": ["web", "code"]}, "uses up every source"),
        ({"sources": ["web"]}, "two main sources"),
        ({"total": 400_000}, "is too small for weight"),
        ({"full_total": 10**6}, "a small stand-in itself"),
    ],
)
def test_a_config_that_cannot_be_swept_is_explained(config, change, message):
    with pytest.raises(OptionError, match=message):
        sweep(config | change)
    assert not Path("swarm").exists()


def fit_to_a_wish(cli, wish, out):
    """Each loss falls with its own source. `wish` says by how much."""
    names, sources, weights = read_weights(Path("swarm"))
    write_table("losses.csv", sources, 3 - np.array(wish) * np.log(weights + 0.02), names)
    return cli("fit", "swarm/weights.csv", "losses.csv", "--out", out, "--json").json["weights"]


def test_the_proposal_is_a_config_within_the_caps(config, cli):
    sweep(config, runs=16)
    weights = fit_to_a_wish(cli, [1, 1, 3], "best.yaml")
    assert weights["math"] == 0.2 and weights["web"] == pytest.approx(weights["code"], abs=0.06)
    assert yaml.safe_load(Path("best.yaml").read_text())["sources"][2]["weight"] == 0.2
    sources = mixprep.mix("best.yaml", None, MixOptions(dry_run=True))["mixture"]["sources"]
    assert {s["name"]: s["taken"]["tokens"] / 40_000 for s in sources} == pytest.approx(weights, abs=1e-3)


@pytest.mark.parametrize("expansion", [{"expand": "file"}, {"expand_by": "lang"}])
def test_each_member_of_an_expanded_entry_gets_its_own_weight(bench, cli, tiny, expansion):
    for lang, rows in (("de", 400), ("en", 800), ("fr", 400)):
        write_jsonl(
            Path(f"web/{lang}.jsonl"), [{"text": f"{lang} {n:04}", "lang": lang} for n in range(rows)]
        )
    config = {"tokenizer": str(tiny), "unit": "rows", "total": 1000, "holdout_rows": 5}
    Path("work").mkdir()
    Path("work/mix.json").write_text(
        json.dumps(config | {"sources": [{"path": "../web", "alpha": 0.5, **expansion}]})
    )
    shown = cli("sweep", "work/mix.json", "--total", "0.2K", "--out", "swarm").out
    assert "feed_trainer(" in shown and "swarm/weights.csv runs --out" in shown
    first, last = (Path("swarm", name, "tokenizer/tokenizer.json") for name in ("run-000", "run-011"))
    assert first.samefile(last)

    weights = fit_to_a_wish(cli, [2, 1, 1], "elsewhere/deep/best.yaml")
    assert list(weights) == ["web.de", "web.en", "web.fr"] and weights["web.de"] == 0.395
    sources = mixprep.mix("elsewhere/deep/best.yaml", "best", run=ONE)["mixture"]["sources"]
    assert {s["name"]: s["shares"]["rows"] for s in sources} == pytest.approx(weights, abs=1e-3)
