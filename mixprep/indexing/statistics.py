"""What an index wastes on padding and on ranks that wait, beside what a random order would."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_options import IndexOptions
from mixprep.hashing import permutation, stream
from mixprep.indexing.row_table import RowTable, read_table
from mixprep.indexing.sharding import deal
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import Index, SplitIndex
from mixprep.indexing.strategies import plan_stage
from mixprep.ragged import Ints

_SAMPLE_ROWS = 1 << 19
_USUAL_WORLD_SIZE = 8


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
        """1 - mean / largest tokens per rank, each summed over the steps."""
        return 1 - float(self.tokens.mean(axis=1).sum() / max(self.tokens.max(axis=1).sum(), 1))


def rank_loads(runs: Iterable[Steps], options: IndexOptions, world_size: int) -> Loads:
    """What each rank gets in each step."""
    tokens, slots = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for steps in runs:
        size, lengths = len(steps) * world_size, steps["lengths"].astype(np.int64)
        cells = np.repeat(np.arange(len(steps)) * world_size, np.diff(steps.offsets))
        cells += deal(steps, world_size, options.strategy)
        widths = np.full(size, options.pack_length or 0)
        np.maximum.at(widths, cells, lengths)
        tokens.append(np.bincount(cells, lengths, size).astype(np.int64))
        slots.append(np.bincount(cells[steps.units()[0][:-1]], minlength=size) * widths)
    return Loads(
        np.concatenate(tokens).reshape(-1, world_size), np.concatenate(slots).reshape(-1, world_size)
    )


def _sample(steps: Steps, stride: int) -> Steps:
    # At random, since an even stride could fall in with the windows.
    return steps.take(np.sort(permutation(stream("sample"), len(steps))[::stride]))


def _compare(table: RowTable, index: SplitIndex, world_size: int) -> tuple[Loads, Loads]:
    """The loads of the first epoch, and of strategy `random`. Of a large split, a sample."""
    stride, options = -(-len(table) // _SAMPLE_ROWS), index.options
    ours = rank_loads((_sample(steps, stride) for steps in index.runs(epoch=1)), options, world_size)
    if options.strategy == "random":
        return ours, ours
    plain, table = IndexOptions(batch_size=options.batch_size, seed=options.seed), table.sample(stride)
    tail = index.record.tail if np.diff(table.borders).min() >= plain.batch_size else "keep"
    runs = (run for stage in range(1, len(table.borders)) for run in plan_stage(table, plain, tail, 1, stage))
    return ours, rank_loads(runs, plain, world_size)


def usual_world_size(options: IndexOptions) -> int:
    return min(_USUAL_WORLD_SIZE, options.batch_size)


def summarize_index(
    dataset: Dataset, index: Index, world_size: int | None = None
) -> tuple[dict[str, Any], dict[str, tuple[Loads, Loads]]]:
    """The options and, for each split, its counts over all epochs and its waste on `world_size` ranks.

    Also gives the loads behind that waste, by split: the index's, and those of a random order.
    """
    world_size = world_size or usual_world_size(index.options)
    splits, loads = {}, {}
    for name in index.record.splits:
        steps, table = index.split(name), read_table(dataset, dataset.split(name))
        epochs, pack_length = steps.record.epochs, steps.options.pack_length
        counts = {key: sum(epoch.counts[key] for epoch in epochs) for key in epochs[0].counts}
        ours, plain = loads[name] = _compare(table, steps, world_size)
        splits[name] = {
            "steps": len(steps),
            "epochs": len(epochs),
            "tail": steps.record.tail,
            **counts,
            "epoch_starts": steps.epoch_starts,
            "stage_starts": steps.stage_starts,
            "padding": ours.padding,
            "idle": ours.idle,
            "fill": counts["tokens"] / (counts["packs"] * pack_length) if pack_length else None,
            "random": {"padding": plain.padding, "idle": plain.idle},
            "sampled": len(table) > _SAMPLE_ROWS,
        }
    summary = {"name": index.name, "options": index.record.options, "world_size": world_size}
    return summary | {"splits": splits}, loads
