from collections import Counter

import numpy as np
import pytest

from mixprep import DataError
from mixprep.indexing import strategies
from tests.factories import make_dataset
from tests.indexing.helpers import STRATEGIES, build, rows_of, some_lengths, stored_steps

LENGTHS = some_lengths(403)
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "d", {"train": LENGTHS, "test": LENGTHS[:21]})


def size_of(step):
    return len(set(step["packs"])) if "packs" in step else len(step["rows"])


@each_strategy
def test_a_kept_tail_gives_each_row_once(data, strategy):
    build(data, batch_size=8, tail="keep", **strategy)
    steps = stored_steps(data)
    assert sorted(rows_of(steps)) == list(range(403))
    assert {size_of(step) for step in steps[:-1]} == {8}
    assert all(step["lengths"] == [LENGTHS[row] for row in step["rows"]] for step in steps)


@each_strategy
def test_a_dropped_tail_is_counted(data, strategy):
    counts = build(data, batch_size=8, **strategy)["splits"]["train"]
    steps = stored_steps(data)
    lost = set(range(403)) - set(rows_of(steps))
    assert {size_of(step) for step in steps} == {8}
    assert counts["dropped_rows"] == len(lost) > 0
    assert counts["dropped_tokens"] == sum(LENGTHS[row] for row in lost)
    assert counts["rows"] == len(rows_of(steps)) == 403 - len(lost)
    assert counts["repeated_rows"] == 0


@each_strategy
def test_a_repeated_tail_is_counted(data, strategy):
    counts = build(data, batch_size=8, tail="repeat", **strategy)["splits"]["train"]
    steps = stored_steps(data)
    seen = Counter(rows_of(steps))
    assert {size_of(step) for step in steps} == {8}
    assert len(seen) == 403 and max(seen.values()) == 2
    assert counts["repeated_rows"] == seen.total() - 403 > 0


@each_strategy
def test_other_splits_keep_their_tail_and_get_one_epoch(data, strategy):
    build(data, batch_size=8, epochs=3, **strategy)
    assert sorted(rows_of(stored_steps(data, "test"))) == list(range(21))


@each_strategy
def test_each_epoch_and_each_seed_has_its_own_order(data, strategy):
    orders = []
    for seed in (0, 1):
        build(data, batch_size=8, epochs=2, tail="keep", seed=seed, **strategy)
        rows = rows_of(stored_steps(data))
        orders += [tuple(rows[:403]), tuple(rows[403:])]
    assert len(set(orders)) == 4
    assert all(sorted(order) == list(range(403)) != list(order) for order in orders)


@each_strategy
def test_fewer_rows_than_one_batch(tmp_path, strategy):
    path = make_dataset(tmp_path / "d", [5, 6, 7])
    with pytest.raises(DataError, match=r"3 rows, too few for one step of 8 .* --tail keep"):
        build(path, batch_size=8, **strategy)
    assert list((path / "index").glob("*")) == []
    build(path, batch_size=8, tail="keep", **strategy)
    assert [sorted(step["rows"]) for step in stored_steps(path)] == [[0, 1, 2]]
    build(path, batch_size=8, tail="repeat", **strategy)
    assert [size_of(step) for step in stored_steps(path)] == [8]


@each_strategy
def test_the_size_of_shards_changes_no_step(data, strategy, monkeypatch):
    build(data, batch_size=8, tail="keep", **strategy)
    whole = stored_steps(data)
    monkeypatch.setattr(strategies, "SHARD_ENTRIES", 50)
    build(data, batch_size=8, tail="keep", **strategy)
    assert len(list(data.glob("index/default/train/*"))) > 4
    assert stored_steps(data) == whole


def test_bins_regroup_only_within_a_window(data):
    build(data, batch_size=8)
    plain = stored_steps(data)
    build(data, batch_size=8, strategy="bins", window=5)
    binned = stored_steps(data)
    shuffled = 0
    for start in range(0, len(plain), 5):
        window = binned[start : start + 5]
        assert sorted(rows_of(window)) == sorted(rows_of(plain[start : start + 5]))
        ranges = [(min(step["lengths"]), max(step["lengths"])) for step in window]
        assert list(np.ravel(sorted(ranges))) == sorted(np.ravel(ranges))
        shuffled += ranges != sorted(ranges)
    assert shuffled >= 8


def test_ascending_bins_are_shuffled_within_a_bin(data):
    build(data, batch_size=8, strategy="bins", bin_size=16, order="ascending", window="all", tail="keep")
    steps = stored_steps(data)
    lengths = [LENGTHS[row] for row in rows_of(steps)]
    bins = [number for step in steps for number in step["bins"]]
    assert bins == sorted(bins) == [length // 16 for length in lengths]
    assert lengths != sorted(lengths)


def test_the_dropped_tail_is_not_the_longest_rows(tmp_path):
    path = make_dataset(tmp_path / "d", list(range(1, 96)))
    build(path, batch_size=16, strategy="bins", order="ascending", window="all")
    assert min(set(range(95)) - set(rows_of(stored_steps(path)))) < 48
