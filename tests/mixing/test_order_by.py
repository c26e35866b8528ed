"""order_by: curricula, and the best rows."""

import csv
import random
from pathlib import Path

import numpy as np
import pytest

import mixprep
from mixprep import IndexOptions, TokenizeOptions
from mixprep.errors import DataError, OptionError
from mixprep.indexing.stored import open_index
from mixprep.inspecting.tracing import uses_of_rows
from mixprep.remote.opening import open_dataset
from tests.mixing.conftest import of


def scored(bench, name, values, **columns):
    rows = [{"text": f"{name} {n} " + "x" * (n * 7 % 40), "rate": value} for n, value in enumerate(values)]
    bench.raw(name, [row | {key: own[n] for key, own in columns.items()} for n, row in enumerate(rows)])
    return name


def order(bench, path, order_by, **keys):
    return [row for _, row in bench.rows({"path": path, "order_by": order_by, "select": "first"} | keys)]


@pytest.mark.parametrize(
    ("values", "order_by", "expected"),
    [
        ([2, 10, 9.5], "rate", [0, 2, 1]),
        (["2", "10", "9.5"], "RATE desc", [1, 2, 0]),
        ([1, "n/a", None, 3, ""], "rate DESC", [3, 0, 1, 2, 4]),
        ([1.0, float("nan"), 3.0], "rate DESC", [2, 0, 1]),
        ([1, None, 3], "rate DESC NULLS FIRST", [1, 2, 0]),
        ([2**62 + 2, 2**62, 2**62 + 1], "rate", [1, 2, 0]),
        ([str(2**70 + n) for n in (2, 0, 1)], "rate DESC", [0, 2, 1]),
        (["2024-03-01", "2023-12-31", "2024-01-01"], "rate DESC", [0, 2, 1]),
        ([True, False, True], "rate", [1, 0, 2]),
        ([{"end": 2}, {"end": 1, "b": 0}, {"end": 3}], "-rate.end", [2, 0, 1]),
        ([0.1, 0.5, 0.8], "abs(coalesce(rate, 0) - 0.5)", [1, 2, 0]),
        ([1, 1, 0, 1], "rate DESC, len(replace(text, ',', '')) DESC", [3, 1, 0, 2]),
    ],
)
def test_values_of_every_kind(bench, values, order_by, expected):
    assert order(bench, scored(bench, "a.jsonl", values), order_by) == expected


def test_it_is_the_same_for_raw_prepared_and_csv_rows_in_any_shards(bench, tiny):
    rates = random.Random(0).sample(range(200), 60)
    expected, keys = np.argsort(rates)[::-1].tolist(), {"tokenizer": str(tiny)}
    scored(bench, "a.jsonl", rates)
    with Path("b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "pass rate"), *((f"Row {rate}.", rate) for rate in rates)])
    mixprep.tokenize("a.jsonl", "prepared", TokenizeOptions(keep_columns=("rate",), shard_bytes=500, **keys))
    assert order(bench, "a.jsonl", "rate DESC", **keys) == expected
    assert order(bench, "prepared", "rate DESC") == expected
    assert order(bench, "b.csv", '"pass rate" DESC', **keys) == expected
    lengths = mixprep.table(bench.mix({"path": "a.jsonl", "order_by": "length"} | keys)["path"])["length"]
    assert lengths.is_monotonic_increasing and lengths.nunique() > 10


def test_the_best_rows_in_order_or_shuffled(bench):
    path = scored(bench, "a.jsonl", range(100))
    best = order(bench, path, "rate DESC", rows=20)
    shuffled = order(bench, path, "rate DESC", rows=20, select="first_shuffled")
    assert best == list(range(99, 79, -1)) == sorted(shuffled, reverse=True) != shuffled


def test_ties_are_shuffled_and_each_epoch_starts_again(bench):
    path = scored(bench, "a.jsonl", [n % 2 for n in range(40)])
    rows = order(bench, path, "rate", select="random", epochs=2)
    assert [row % 2 for row in rows] == ([0] * 20 + [1] * 20) * 2
    assert sorted(rows[:20]) != rows[:20] != rows[40:60]


def test_each_member_of_an_expanded_entry_is_in_order(bench):
    path = scored(bench, "a.jsonl", range(30, 0, -1), lang=["de", "en", "en"] * 10)
    rows = bench.rows({"path": path, "order_by": "rate", "expand_by": "lang"})
    assert of(rows, "a.de") == list(range(27, -1, -3))
    assert of(rows, "a.en") == [row for row in range(29, -1, -1) if row % 3]


@pytest.fixture
def curriculum(bench, tiny):
    """A quarter of its rows are of `a`, which goes from its last row to its first."""
    a, b = scored(bench, "a.jsonl", range(300)), scored(bench, "b.jsonl", range(900))
    sources = {"path": a, "order_by": "rate DESC", "weight": 1}, {"path": b, "weight": 3}
    return bench.mix(*sources, tokenizer=str(tiny))["path"]


def steps_of_a(path, options):
    """For each use of a row of `a`, in the order of the steps: its step, and its place in the curriculum."""
    mixprep.index(path, options)
    dataset, frame = open_dataset(path), mixprep.table(path)
    uses = list(uses_of_rows(open_index(dataset, options.name).split("train")))
    rows, steps = (np.concatenate(column) for column in zip(*uses, strict=True))
    of_a = (frame["source"] == "a").to_numpy()[rows]
    return steps[of_a], 300 - frame["line"].to_numpy(int)[rows[of_a]]


@pytest.mark.parametrize("seed", [0, 5])
def test_an_index_keeps_the_order_and_the_ratios_in_every_epoch(curriculum, seed):
    steps, places = steps_of_a(curriculum, IndexOptions(batch_size=8, epochs=2, seed=seed))
    assert places.tolist() == list(range(300)) * 2
    assert set(np.bincount(steps)[1:]) == {2}


@pytest.mark.parametrize(
    "shape",
    [
        {"strategy": "bins", "batch_size": 8},
        {"strategy": "pack", "batch_size": 2, "pack_length": 128},
        {"strategy": "concat", "batch_size": 2, "pack_length": 128},
    ],
    ids=lambda shape: shape["strategy"],
)
def test_rows_move_only_within_the_window_and_a_wide_one_is_warned_of(curriculum, shape, caplog):
    steps, places = steps_of_a(curriculum, IndexOptions(window=5, seed=1, **shape))
    assert np.abs(steps - places / 300 * steps.max()).max() < 15
    assert "order_by" not in caplog.text
    mixprep.index(curriculum, IndexOptions(name="wide", **shape))
    assert "little of the order of order_by is left" in caplog.text


def test_the_plot_has_the_values_of_a_column_that_the_mixture_lacks(curriculum):
    mixprep.index(curriculum, IndexOptions(batch_size=8))
    dataset = open_dataset(curriculum)
    a, b = dataset.manifest.mixture.sources
    assert "rate" not in dataset.split("train").schema.names and b.order is None
    assert a.order.sample == sorted(a.order.sample, reverse=True)
    assert (a.order.sample[0], a.order.sample[-1]) == (299, 0)
    assert "order_along_run.png" in mixprep.visualize(curriculum)["files"]


def test_mistakes_are_named(bench):
    path = scored(bench, "a.jsonl", [1, None, "n/a", 2], empty=[None] * 4)
    [warning] = bench.mix({"path": path, "order_by": "rate"})["warnings"]
    assert "2 rows have no number for rate" in warning
    for order_by, problem in [("rat", "Did you mean"), ("random()", "not allowed"), ("rate,", "order_by")]:
        with pytest.raises(OptionError, match=problem):
            bench.mix({"path": path, "order_by": order_by})
    with pytest.raises(DataError, match="no row has a value for empty"):
        bench.mix({"path": path, "order_by": "empty"})
    with pytest.raises(OptionError, match="Use holdout"):
        bench.mix({"path": path, "order_by": "rate"}, test_split_size=1)
