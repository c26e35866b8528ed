import numpy as np
import pytest

from mixprep import Reader
from mixprep.indexing import statistics
from mixprep.indexing.sharding import deal
from mixprep.indexing.steps import Steps
from tests.factories import make_dataset
from tests.indexing.helpers import STRATEGIES, build, some_lengths


def steps_of(lengths, size):
    offsets = np.append(np.arange(0, len(lengths), size), len(lengths))
    return Steps(offsets, {"rows": np.arange(len(lengths)), "lengths": np.array(lengths)})


@pytest.mark.parametrize("strategy", ["random", "balanced"])
@pytest.mark.parametrize(("size", "world_size"), [(1, 1), (1, 3), (7, 2), (8, 8), (13, 4), (64, 6), (5, 9)])
def test_ranks_differ_by_one_row_and_a_step_is_dealt_alone_as_among_others(strategy, size, world_size):
    steps = steps_of(some_lengths(5 * size + size // 2, seed=size), size)
    ranks = deal(steps, world_size, strategy)
    for number in range(len(steps)):
        own = ranks[steps.offsets[number] : steps.offsets[number + 1]]
        counts = np.bincount(own, minlength=world_size)
        assert len(counts) == world_size and np.ptp(counts) <= 1
        assert own.tolist() == deal(steps.part(number, number + 1), world_size, strategy).tolist()


def test_swaps_find_what_longest_first_misses():
    lengths = [8, 7, 6, 5, 4, 2, 1, 1]
    assert np.bincount(deal(steps_of(lengths, 8), 2, "balanced"), lengths).tolist() == [17, 17]
    lengths = [10, 9, 8, 7, 5, 1]
    assert np.bincount(deal(steps_of(lengths, 6), 2, "balanced"), lengths).tolist() == [20, 20]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "d", some_lengths(2000))


def waste(path, world_size):
    readers = [Reader(path, rank=rank, world_size=world_size) for rank in range(world_size)]
    tokens = np.array([[(batch["input_ids"] != 0).sum() for batch in reader] for reader in readers])
    slots = sum(batch["input_ids"].size for reader in readers for batch in reader.seek(1) or reader)
    return {"padding": 1 - tokens.sum() / slots, "idle": 1 - tokens.mean(0).sum() / tokens.max(0).sum()}


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_the_reported_waste_is_what_readers_get(data, strategy):
    figures = build(data, batch_size=32, world_size=5, **strategy)["splits"]["train"]
    assert {key: figures[key] for key in ("padding", "idle")} == pytest.approx(waste(data, 5))
    build(data, batch_size=32)
    assert figures["random"] == pytest.approx(waste(data, 5))


def test_bins_save_padding_and_balanced_saves_idle_time(data):
    binned = build(data, batch_size=32, world_size=4, strategy="bins")["splits"]["train"]
    assert binned["padding"] < 0.05 and binned["idle"] < 0.01 and binned["random"]["padding"] > 0.4
    balanced = build(data, batch_size=32, world_size=4, strategy="balanced")["splits"]["train"]
    assert balanced["idle"] < 0.01 and balanced["random"]["idle"] > 0.15


def test_a_large_split_is_measured_on_a_sample(data, monkeypatch):
    whole = build(data, batch_size=16, world_size=2, strategy="balanced")["splits"]["train"]
    monkeypatch.setattr(statistics, "SAMPLE_ROWS", 1000)
    part = build(data, batch_size=16, world_size=2, strategy="balanced")["splits"]["train"]
    assert part["sampled"] and not whole["sampled"]
    assert part["padding"] == pytest.approx(whole["padding"], abs=0.03)
    assert part["random"] == pytest.approx(whole["random"], abs=0.03)
