"""Packed steps hold a mixture's ratios with no option."""

import tracemalloc

import numpy as np
import pytest

from mixprep import IndexOptions
from mixprep.dataset.kinds import SEQUENCES
from mixprep.indexing import order, strategies
from mixprep.indexing.checking import misfits
from mixprep.indexing.row_table import mixture_table
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import open_index
from mixprep.indexing.usage import source_amounts
from mixprep.remote.opening import open_dataset
from tests.factories import make_dataset
from tests.indexing.helpers import build, make_mixture, stored_steps

PACKS = {"pack_length": 64, "batch_size": 16}
WEIGHTS = {"long": {"weight": 1}, "short": {"weight": 1}}
each_packing = pytest.mark.parametrize("strategy", ["pack", "concat"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("sources"), np.random.default_rng(0)
    make_dataset(folder / "long", random.integers(40, 900, 200))
    make_dataset(folder / "short", random.integers(3, 30, 6000), first=7)
    make_mixture(folder, WEIGHTS, unit="tokens")
    return folder


def worst_step(path):
    """How far the first source is from half of a step, in packs."""
    dataset = open_dataset(path)
    assert list(misfits(dataset, open_index(dataset), "train")) == []
    amounts = source_amounts(dataset, open_index(dataset), epoch=None)[1]
    return np.abs(amounts[:, 0] - amounts.sum(axis=1) / 2).max() / 64


@each_packing
@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"shard_window": 1}, {"window": "all"}], ids=str)
def test_each_packed_step_holds_the_ratios_unless_that_is_turned_off(folder, strategy, options):
    options = {"strategy": strategy, "epochs": 2, **PACKS, **options}
    even = build(folder / "mixed", **options)
    assert even["options"]["even_sources"] and worst_step(folder / "mixed") <= 1.5
    uneven = build(folder / "mixed", even_sources=False, **options)
    assert worst_step(folder / "mixed") > 3
    assert abs(even["splits"]["train"]["packs"] - uneven["splits"]["train"]["packs"]) <= 16


def test_a_window_that_is_dealt_in_blocks_is_even_too(folder, monkeypatch):
    monkeypatch.setattr(strategies, "_DEALT_CELLS", 1)
    monkeypatch.setattr(strategies, "_MOST_STEPS_DEALT_WHOLE", 1)
    build(folder / "mixed", strategy="pack", window="all", **PACKS)
    assert worst_step(folder / "mixed") <= 1.5


def test_rows_that_are_shuffled_and_spread_a_part_at_a_time_get_the_same_order(folder, monkeypatch):
    options = {"strategy": "pack", "epochs": 2, **PACKS}
    build(folder / "mixed", **options)
    steps = stored_steps(folder / "mixed")
    monkeypatch.setattr(order, "CHUNK_ROWS", 97)
    build(folder / "mixed", **options)
    assert stored_steps(folder / "mixed") == steps


def test_the_flags_turn_it_on_and_off(folder, cli):
    def is_even(*flags):
        result = cli("index", folder / "mixed", "--batch-size", 16, "--overwrite", "--json", *flags).json
        return result["options"]["even_sources"]

    packs = "--strategy", "pack", "--pack-length", 64
    assert is_even(*packs) and is_even(*packs, "--even-sources") and not is_even(*packs, "--no-even-sources")
    assert is_even("--strategy", "bins", "--even-sources") and not is_even("--strategy", "bins")
    both = "--even-sources", "--no-even-sources"
    assert "contradict" in cli("index", folder / "mixed", "--batch-size", 16, *packs, *both, status=2).err


@each_packing
@pytest.mark.parametrize("case", ["no mixture", "one source", "by source", "not shuffled"])
def test_the_default_changes_nothing_where_no_blend_is_asked_for(folder, strategy, case):
    path = {
        "no mixture": lambda: folder / "long",
        "one source": lambda: make_mixture(folder, {"long": {}}, "alone"),
        "by source": lambda: folder / "mixed",
        "not shuffled": lambda: make_mixture(folder, {"long": {}, "short": {}}, "in_turn", shuffle=False),
    }[case]()
    options = {"strategy": strategy, "by_source": case == "by source", **PACKS}
    build(path, **options)
    steps = stored_steps(path)
    build(path, even_sources=False, **options)
    assert stored_steps(path) == steps


def test_concat_keeps_unseen_rows_before_those_that_an_earlier_run_has_seen(folder):
    table = mixture_table("train", SEQUENCES, None, "ab", np.arange(900) % 2, lambda _: np.full(900, 23))
    options = IndexOptions(strategy="concat", pack_length=64, batch_size=3, even_sources=True)
    job = strategies.StrategyInput(table, np.arange(900), options, "keep", 0)
    steps = Steps.join(list(strategies.plan_rows(job, lambda _: [200, 451])))
    for barrier in (200, 451):
        is_before, step = steps["rows"] < barrier, steps.step_of_entries()
        assert step[is_before].max() <= step[~is_before].min()


def test_memory_does_not_grow_with_packs_times_sources():
    random, rows = np.random.default_rng(0), 100_000
    lengths, options = (
        random.integers(20, 400, rows),
        {"strategy": "pack", "pack_length": 512, "window": "all"},
    )

    def peak(count):
        names = [f"{number:03}" for number in range(count)]
        table = mixture_table(
            "train", SEQUENCES, None, names, random.integers(0, count, rows), lambda _: lengths
        )
        tracemalloc.start()
        try:
            list(
                strategies.plan_stage(
                    table, IndexOptions(batch_size=8, even_sources=True, **options), "keep", 1, 1
                )
            )
            return tracemalloc.get_traced_memory()[1] / rows
        finally:
            tracemalloc.stop()

    assert peak(300) < peak(3) + 50
