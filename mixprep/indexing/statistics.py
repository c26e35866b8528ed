"""An index's figures: its counts, and what it wastes on padding and on waiting, beside a random order."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, cast

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_options import IndexOptions, Tail
from mixprep.dataset.index_record import EpochCounts
from mixprep.hashing import permutation, stream
from mixprep.indexing.row_table import RowTable, read_tables
from mixprep.indexing.sharding import deal
from mixprep.indexing.steps import Steps, StepShape
from mixprep.indexing.stored import Index, SplitIndex
from mixprep.indexing.strategies import plan_stage
from mixprep.indexing.usage import StreamingCost, streaming_cost
from mixprep.ragged import Ints

SAMPLE_ROWS = 1 << 19
# The most steps times ranks that are measured.
_SAMPLE_BATCHES = 1 << 23
_USUAL_WORLD_SIZE = 8


class Waste(TypedDict):
    padding: float
    """The share of all batches' slots that hold no token."""
    idle: float
    """1 - mean / largest tokens per rank, each summed over the steps."""


class SplitFigures(EpochCounts, Waste):
    """The counts are summed over all epochs. The waste is that of the first."""

    steps: int
    epochs: int
    tail: Tail
    epoch_starts: list[int]
    stage_starts: list[list[int]]
    fill: float | None
    random: Waste
    sampled: bool
    streaming: StreamingCost


class IndexSummary(TypedDict):
    name: str
    options: dict[str, Any]
    step: str
    """Its size in words, for each stage that changes it."""
    world_size: int
    splits: dict[str, SplitFigures]


@dataclass(frozen=True)
class Loads:
    """Arrays of [steps, ranks]. A pair counts as its longer side."""

    tokens: Ints
    slots: Ints
    """The size of the rank's batch, padding included."""

    @property
    def padding(self) -> float:
        return 1 - float(self.tokens.sum() / max(self.slots.sum(), 1))

    @property
    def idle(self) -> float:
        return 1 - float(self.tokens.mean(axis=1).sum() / max(self.tokens.max(axis=1).sum(), 1))


def summarize_index(
    dataset: Dataset,
    index: Index,
    world_size: int | None = None,
    tables: Mapping[str, RowTable] | None = None,
) -> tuple[IndexSummary, dict[str, tuple[Loads, Loads]]]:
    """The options and, for each split, its counts over all epochs and its waste on `world_size` ranks.

    Also gives the loads behind that waste, by split: the index's, and those of a random order. A caller that
    has read the splits' `tables` already saves time by giving them.
    """
    tables = tables or read_tables(dataset)
    stages = index.options.by_stage(index.record.stage_shapes, "train")
    sizes = [StepShape.of(options, dataset.kind).size or _USUAL_WORLD_SIZE for options in stages]
    world_size = world_size or min(_USUAL_WORLD_SIZE, *sizes)
    splits: dict[str, SplitFigures] = {}
    loads = {}
    for name in index.record.splits:
        steps, table = index.split(name, check_hashes=False), tables[name]
        totals = Counter[str]()
        for epoch in steps.record.epochs:
            totals.update(cast(dict[str, int], epoch.counts))
        counts = cast(EpochCounts, dict(totals))
        stride = _stride(table, steps, world_size)
        ours, plain = loads[name] = _compare(table, steps, world_size, stride)
        splits[name] = {
            "steps": len(steps),
            "epochs": len(steps.record.epochs),
            "tail": steps.record.tail,
            **counts,
            "epoch_starts": steps.epoch_starts,
            "stage_starts": steps.stage_starts,
            "padding": ours.padding,
            "idle": ours.idle,
            "fill": counts["tokens"] / counts["pack_slots"] if "pack_slots" in counts else None,
            "random": {"padding": plain.padding, "idle": plain.idle},
            "sampled": stride > 1,
            "streaming": streaming_cost(dataset.split(name), steps),
        }
    return IndexSummary(
        name=index.name,
        options=index.record.build_key.options,
        step=index.describe_step(),
        world_size=world_size,
        splits=splits,
    ), loads


def _stride(table: RowTable, index: SplitIndex, world_size: int) -> int:
    """One step in how many is measured."""
    smallest = min(shape.size or len(table) for shape in index.shapes)
    steps = max(index.record.epochs[0].steps, len(table) // smallest)
    return max(-(-len(table) // SAMPLE_ROWS), -(-steps * world_size // _SAMPLE_BATCHES))


def _compare(table: RowTable, index: SplitIndex, world_size: int, stride: int) -> tuple[Loads, Loads]:
    """The loads of the first epoch, and of strategy `random`."""
    strategy, runs = index.options.strategy, index.staged_runs(epoch=1)
    sample = ((index.shapes[stage - 1], _sample_steps(steps, stride)) for stage, steps, _ in runs)
    ours = _rank_loads(sample, strategy, world_size)
    if strategy == "random":
        return ours, ours
    return ours, _rank_loads(_in_random_order(table.sample(stride), index), "random", world_size)


def _in_random_order(table: RowTable, index: SplitIndex) -> Iterator[tuple[StepShape, Steps]]:
    for stage, (options, shape) in enumerate(zip(index.stage_options, index.shapes, strict=True), 1):
        plain = IndexOptions(
            batch_size=shape.size,
            batch_tokens=None if shape.size else options.batch_tokens,
            pad_to_multiple=shape.multiple,
            seed=options.seed,
        )
        rows = table.borders[stage] - table.borders[stage - 1]
        tail = index.record.tail if shape.size and rows >= shape.size else "keep"
        for steps in plan_stage(table, plain, tail, 1, stage):
            yield StepShape.of(plain, table.kind), steps


def _sample_steps(steps: Steps, stride: int) -> Steps:
    # At random, since an even stride could hit the same place in every window.
    return steps.take(np.sort(permutation(stream("sample"), len(steps))[::stride]))


def _rank_loads(runs: Iterable[tuple[StepShape, Steps]], strategy: str, world_size: int) -> Loads:
    """What each rank gets in each step."""
    tokens, slots = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for shape, steps in runs:
        size, lengths = len(steps) * world_size, steps["lengths"].astype(np.int64)
        cells = steps.step_of_entries() * world_size + deal(steps, world_size, strategy)
        widths = np.full(size, shape.pack_length or 0)
        np.maximum.at(widths, cells, shape.padded(lengths))
        tokens.append(np.bincount(cells, lengths, size).astype(np.int64))
        slots.append(np.bincount(cells[steps.units()[0][:-1]], minlength=size) * widths)
    return Loads(
        np.concatenate(tokens).reshape(-1, world_size), np.concatenate(slots).reshape(-1, world_size)
    )
