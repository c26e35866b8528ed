from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from mixprep import DataError, IndexOptions, Reader
from mixprep.indexing import strategies
from mixprep.indexing.row_table import Passes, read_table
from mixprep.indexing.steps import Steps
from mixprep.inspecting.verify import check_index
from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset
from tests.indexing.helpers import STRATEGIES, build, make_mixture, rows_of, some_lengths, stored_steps

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
WEIGHTS = {"web": {"weight": 2}, "chat": {"weight": 1}, "math": {"weight": 1}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    make_dataset(folder / "web", [length + 30 for length in some_lengths(300, 1, longest=30)])
    make_dataset(folder / "chat", some_lengths(200, 2, longest=20), first=20_000, prompt=2)
    make_dataset(folder / "math", some_lengths(200, 3, longest=8), first=30_000, prompt=1)
    return folder


@pytest.fixture(scope="module")
def mixed(folder):
    return make_mixture(folder, WEIGHTS, total=256, unit="rows")


@pytest.fixture(scope="module")
def staged(folder):
    stages = [
        {"total": 101, "weights": {"web": 1, "chat": 1}},
        {"total": 70, "weights": {"chat": 1, "math": 4}},
    ]
    return make_mixture(folder, {name: {} for name in WEIGHTS}, "staged", stages=stages, unit="rows")


def column(path, name):
    split = open_dataset(path).split("train")
    return split.take(np.arange(len(split)), [name])[name].to_pylist()


@pytest.mark.parametrize("strategy", ["random", "balanced"])
@pytest.mark.parametrize("seed", [0, 5])
def test_the_pattern_of_sources_is_kept_in_every_epoch(mixed, strategy, seed):
    build(mixed, strategy=strategy, batch_size=8, epochs=2, seed=seed)
    sources, rows = column(mixed, "source"), rows_of(stored_steps(mixed))
    assert [sources[row] for row in rows] == sources * 2
    assert (rows[:256] == list(range(256))) == (seed == 0)
    assert rows[256:] != rows[:256] and sorted(rows[256:]) == sorted(rows[:256]) == list(range(256))


def test_three_sources_in_bins_lose_no_row_and_hold_their_ratios_in_each_window(mixed):
    build(mixed, strategy="bins", bin_size=8, batch_size=8, window=4, epochs=2)
    sources, steps = column(mixed, "source"), stored_steps(mixed)
    assert sorted(rows_of(steps[:32])) == sorted(rows_of(steps[32:])) == list(range(256))
    for start in range(0, 64, 4):
        found = Counter(sources[row] for row in rows_of(steps[start : start + 4]))
        assert found == Counter(sources[start % 32 * 8 :][:32])


@each_strategy
def test_batches_name_the_source_of_each_row(mixed, strategy):
    build(mixed, batch_size=8, **strategy)
    sources = column(mixed, "source")
    for batch in Reader(mixed, rank=1, world_size=2):
        assert batch["sources"].tolist() == [sources[row] for row in batch["rows"]]


@each_strategy
def test_by_source_gives_steps_of_one_source_spread_through_the_epoch(mixed, strategy):
    build(mixed, batch_size=2, by_source=True, tail="keep", **strategy)
    steps = stored_steps(mixed)
    assert sorted(rows_of(steps)) == list(range(256))
    assert {len(set(step["sources"])) for step in steps} == {1}
    first_half = Counter(step["sources"][0] for step in steps[: len(steps) // 2])
    for source, count in Counter(step["sources"][0] for step in steps).items():
        assert abs(first_half[source] - count / 2) <= 1.5
    assert check_index(open_dataset(mixed), "default") == []


@each_strategy
def test_by_source_gives_the_same_steps_in_small_shards(mixed, strategy, monkeypatch):
    build(mixed, batch_size=2, by_source=True, **strategy)
    whole = stored_steps(mixed)
    monkeypatch.setattr(strategies, "SHARD_ENTRIES", 10)
    build(mixed, batch_size=2, by_source=True, **strategy)
    assert stored_steps(mixed) == whole


def test_a_source_that_lies_wholly_in_a_tail_is_reported(mixed, caplog):
    assert build(mixed, batch_size=100, by_source=True)["splits"]["train"]["dropped_rows"] == 156
    assert "source 'chat' is in no step" in caplog.text and "'web'" not in caplog.text


@each_strategy
@pytest.mark.parametrize("tail", ["drop", "repeat", "keep"])
@pytest.mark.parametrize("by_source", [False, True])
def test_nothing_crosses_the_border_of_a_stage(staged, strategy, tail, by_source):
    build(staged, batch_size=4, epochs=2, tail=tail, by_source=by_source, **strategy)
    reader = Reader(staged)
    starts = {}
    for batch in reader:
        assert {1 + (row >= 101) for row in batch["rows"]} == {batch["stage"]}
        starts.setdefault((batch["epoch"], batch["stage"]), batch["step"])
    assert reader.stage_starts == [[starts[1, 1], starts[1, 2]], [starts[2, 1], starts[2, 2]]]
    assert reader.epoch_starts == [1, starts[2, 1]]
    assert check_index(open_dataset(staged), "default") == []


def test_a_stage_shorter_than_a_step_is_named(staged):
    with pytest.raises(DataError, match="stage 2 of 'train' has 70 rows"):
        build(staged, batch_size=80)


def test_no_row_of_a_repeated_source_comes_twice_before_all_have_come_once(folder):
    make_dataset(folder / "small", [5] * 12, first=40_000)
    path = make_mixture(folder, {"small": {"epochs": 3.5}, "chat": {}}, "repeated")
    build(path, batch_size=2, epochs=2, seed=1)
    sources, origins, rows = column(path, "source"), column(path, "source_row"), rows_of(stored_steps(path))
    for epoch in (rows[:242], rows[242:]):
        small = [origins[row] for row in epoch if sources[row] == "small"]
        assert [len(set(small[start : start + 12])) for start in (0, 12, 24, 36)] == [12, 12, 12, 6]


def test_only_the_plain_text_of_a_mixture_is_split(mixed):
    counts = build(mixed, strategy="pack", pack_length=20, batch_size=4, tail="keep")["splits"]["train"]
    assert counts["split_rows"] == 128
    assert all((batch["labels"] != -100).sum() == batch["step_tokens"] for batch in Reader(mixed))
    with pytest.raises(DataError, match="from 'chat', with 20 tokens"):
        build(mixed, strategy="pack", pack_length=19, batch_size=4)


@each_strategy
def test_an_unmaterialized_mixture_reads_as_its_materialized_twin(folder, mixed, strategy):
    linked = make_mixture(folder, WEIGHTS, "linked", total=256, unit="rows", materialize=False)
    for path in (mixed, linked):
        build(path, batch_size=6, **strategy)
    readers = [
        Reader(path, rank=2, world_size=4, micro_batches=2, columns=["source_row"])
        for path in (mixed, linked)
    ]
    np.testing.assert_equal(list(readers[0]), list(readers[1]))


@pytest.mark.parametrize("inner", [["web"], ["web", "math"]], ids=str)
def test_long_text_in_a_nested_mixture_is_packed_beside_chat(folder, inner):
    nested = make_mixture(folder, {name: {} for name in inner}, f"inner{len(inner)}")
    path = make_mixture(folder, {nested.name: {}, "chat": {}}, f"outer{len(inner)}")
    counts = build(path, strategy="pack", pack_length=20, batch_size=4, tail="keep")["splits"]["train"]
    assert counts["split_rows"] == 300
    assert all((batch["labels"] != -100).sum() == batch["step_tokens"] for batch in Reader(path))


def test_a_long_chat_in_a_nested_mixture_is_not_split(folder):
    make_mixture(folder, {"web": {}, "chat": {}}, "with_chat")
    path = make_mixture(folder, {"with_chat": {}, "math": {}}, "around_chat")
    with pytest.raises(DataError, match="only plain text is split"):
        build(path, strategy="pack", pack_length=19, batch_size=4)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "bins", "batch_size": 7},
        {"strategy": "bins", "batch_size": 7, "even_sources": True, "seed": 3},
        {"strategy": "bins", "batch_tokens": 200},
        {"strategy": "pack", "pack_length": 64, "batch_size": 3},
        {"strategy": "pack", "pack_length": 64, "batch_size": 3, "even_sources": True},
        {"strategy": "pack", "pack_length": 64, "batch_size": 3, "by_source": True, "seed": 3},
    ],
    ids=str,
)
def test_no_window_regroups_unseen_rows_with_those_that_an_earlier_run_has_seen(mixed, options):
    dataset, unseen = open_dataset(mixed), [20, 45, 70]
    table = read_table(dataset, dataset.split("train"))
    table = replace(table, passes=[Passes(1000, [count]) for count in unseen])
    steps = Steps.join(list(strategies.plan_stage(table, IndexOptions(**options), "keep", 1, 1)))
    assert sorted(steps["rows"]) == list(range(256))
    step_of_row = steps.step_of_entries()[np.argsort(steps["rows"])]
    for source, count in enumerate(unseen):
        own = step_of_row[table.sources == source]
        assert own[:count].max() <= own[count:].min()
