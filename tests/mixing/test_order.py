"""Ratios hold at every prefix, and a source's order depends on nothing but the seed."""

import numpy as np
import pytest

from mixprep.mixing import streams
from mixprep.mixing.order import interleave
from tests.factories import GPT2
from tests.mixing.conftest import of, read

BOUND = 1.68


def worst_gap(order, sizes):
    """How far any source strays from its final share, at any prefix."""
    total, gaps = np.cumsum(sizes), []
    for source in np.unique(order):
        own = np.cumsum(np.where(order == source, sizes, 0))
        gaps.append(np.abs(own - total * (own[-1] / total[-1])).max())
    return max(gaps)


def random_counts(seed):
    random = np.random.default_rng(seed)
    return (random.lognormal(2, 2, random.integers(1, 25)).astype(int).clip(0, 3000) + (seed % 2)).tolist()


HARD = [
    [20_000] + [3] * 300,
    [20_000, *range(1, 301)],
    [1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377, 610, 987, 1597],
    [2**power for power in range(13)],
    [7] * 300,
]


@pytest.mark.parametrize("counts", [*HARD, *map(random_counts, range(60))])
def test_every_prefix_holds_the_shares_of_rows(counts):
    order = interleave(counts)
    assert np.bincount(order, minlength=len(counts)).tolist() == counts
    assert not len(order) or worst_gap(order, np.ones(len(order))) < BOUND


@pytest.mark.parametrize("counts", [HARD[0], HARD[2], *map(random_counts, range(1, 60, 2))])
def test_every_prefix_holds_the_shares_of_tokens(counts):
    random = np.random.default_rng(len(counts))
    sizes = [random.choice([1, random.integers(1, 1000), 1000], count).astype(np.int32) for count in counts]
    order = interleave(counts, sizes)
    placed = np.zeros(len(order))
    for source, own in enumerate(sizes):
        placed[order == source] = own
    assert worst_gap(order, placed) < BOUND * placed.max()


@pytest.mark.parametrize(("unit", "column"), [("tokens", "length"), ("trained_tokens", "trained_length")])
def test_each_stage_of_a_written_mixture_holds_its_shares(bench, unit, column):
    random = np.random.default_rng(0)
    for name, longest in {"a": 20, "b": 90, "old": 50}.items():
        bench.prepared(name, random.integers(8, longest, 1500), prompt=6, shard_rows=400)
    stages = [{"total": 9000, "weights": {"a": 1, "b": 9}}, {"total": "5K", "weights": {"a": 3, "b": 1}}]
    result = bench.mix("a", "b", {"path": "old", "replay": 0.2}, unit=unit, stages=stages)
    rows = read(result)
    assert [stage["stop"] for stage in result["mixture"]["stages"]][-1] == len(rows)
    for stage, total in zip(result["mixture"]["stages"], (9000, 5000), strict=True):
        own = rows[stage["start"] : stage["stop"]]
        sizes, names = np.array([row[column] for row in own]), np.array([row["source"] for row in own])
        assert worst_gap(names, sizes) < BOUND * sizes.max()
        assert total - 110 < sizes[names != "old"].sum() <= total
        assert abs(sizes[names == "old"].sum() - 0.2 * total) < 80


def test_amounts_and_other_sources_leave_a_source_its_order(ab):
    whole = of(ab.rows("a"), "a")
    assert sorted(whole) == list(range(100)) != whole
    assert of(ab.rows("b", {"path": "a", "rows": 30}), "a") == whole[:30]
    assert of(ab.rows({"path": "a", "weight": 1}, {"path": "b", "weight": 6}), "a") == whole[:50]
    assert of(ab.rows({"path": "a", "epochs": 2.5}), "a")[:100] == whole
    assert of(ab.rows("a", seed=1), "a") != whole


def test_holding_rows_out_moves_no_other(ab):
    whole, fewer = of(ab.rows("a"), "a"), of(ab.rows("a", holdout=0.1), "a")
    assert fewer == [row for row in whole if row in fewer] and len(fewer) == 90


def test_no_row_comes_twice_before_all_have_come_once(ab):
    rows = of(ab.rows({"path": "a", "epochs": 2.5}, "b"), "a")
    assert sorted(rows[:100]) == sorted(rows[100:200]) == list(range(100))
    assert rows[:100] != rows[100:200] and len(set(rows[200:])) == 50


def test_a_source_goes_on_from_stage_to_stage(ab):
    stages = [{"total": 40, "weights": {"a": 1}}, {"total": 80, "weights": {"a": 1, "b": 1}}]
    rows = ab.rows("a", "b", unit="rows", stages=stages)
    assert of(rows, "a") == of(ab.rows("a"), "a")[:80]
    assert not of(rows[:40], "b")


def test_select_first_and_no_shuffle(ab):
    sources = {"path": "b", "rows": 3}, {"path": "a", "rows": 2}
    assert ab.rows(*sources, select="first", shuffle=False) == [
        ("b", 0),
        ("b", 1),
        ("b", 2),
        ("a", 0),
        ("a", 1),
    ]
    shuffled = of(ab.rows({"path": "a", "rows": 40}, select="first_shuffled"), "a")
    assert sorted(shuffled) == list(range(40)) != shuffled


def test_the_order_never_changes_between_releases(ab):
    assert ab.rows({"path": "a", "rows": 2}, {"path": "b", "rows": 4}) == [
        ("b", 249),
        ("a", 55),
        ("b", 226),
        ("b", 173),
        ("a", 25),
        ("b", 42),
    ]


def test_the_size_of_a_chunk_changes_nothing(bench, monkeypatch):
    random = np.random.default_rng(0)
    for name, rows in {"a": 700, "b": 90, "c": 310}.items():
        bench.prepared(name, random.integers(1, 90, rows))
    sources = [{"path": name, "weight": weight} for name, weight in zip("abc", (5, 1, 2), strict=True)]
    configs = [
        {"unit": unit, "total": total, "max_epochs": 3} for unit, total in (("tokens", 50_000), ("rows", 900))
    ]
    whole = [bench.rows(*sources, **config) for config in configs]
    monkeypatch.setattr(streams, "CHUNK_ROWS", 7)
    assert [bench.rows(*sources, **config) for config in configs] == whole


@pytest.mark.parametrize("tokenizer", [None, GPT2])
def test_by_content_keeps_its_sample_when_rows_are_added_or_reordered(bench, tokenizer):
    def sample(rows, **keys):
        bench.raw("a.jsonl", rows)
        source = {"path": "a.jsonl", "rows": 100, "keep_columns": ["text"]}
        return [
            row["text"] for row in read(bench.mix(source, select="by_content", tokenizer=tokenizer, **keys))
        ]

    rows = [{"text": f"Row {number}."} for number in range(600)]
    first = sample(rows)
    assert sample(rows[::-1]) == first != sample(rows, seed=1)
    assert len(set(first) & set(sample([{"text": "New."}, *rows]))) >= 99


def test_by_content_spreads_equal_rows_and_reorders_each_epoch(bench):
    bench.raw("a.jsonl", [{"text": "Thanks!" if number % 2 else f"Row {number}."} for number in range(400)])
    rows = read(bench.mix({"path": "a.jsonl", "epochs": 2}, select="by_content"))
    assert 30 < sum(row["text"] == "Thanks!" for row in rows[:100]) < 70
    numbers = [row["source_row"] for row in rows]
    assert (
        sorted(numbers[:400]) == sorted(numbers[400:]) == list(range(400)) and numbers[:400] != numbers[400:]
    )
