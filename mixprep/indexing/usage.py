"""What the steps of a stored index use: which rows, how much of each source, and how much of a cache."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.mixture import Unit
from mixprep.dataset.split import Split
from mixprep.dataset.views import LinkedSplit
from mixprep.errors import OptionError
from mixprep.indexing.counting import entry_amounts
from mixprep.indexing.row_table import read_table
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import Index, SplitIndex, open_index
from mixprep.ragged import Array, Ints


def times_used(dataset: Dataset, step: int, index: str = "default") -> Array:
    """For each row of `train`, how often the first `step` steps used it.

    A text that is split over several packs counts as used as soon as any piece of it is.
    """
    stored, split = open_index(dataset, index).split("train"), dataset.split("train")
    if not 0 <= step <= len(stored):
        raise OptionError(
            f"the step is {step:,}, and the index {index!r} of {dataset.home} has {len(stored):,} steps. "
            "Give the last step that the run trained on."
        )
    packed = bool(stored.shape.pack_length)
    used: Array = np.zeros(len(split), np.int64 if packed else np.int32)
    left = step
    for number in range(stored.locate(step)[0] + 1 if step else 0):
        steps = stored.shard(number)[0].part(0, left)
        sizes = np.maximum(steps["lengths"], 1).astype(used.dtype) if packed else 1
        np.add.at(used, steps["rows"], sizes)
        left -= len(steps)
    if packed:
        used = -(-used // np.maximum(split.column("length"), 1))
    return used.astype(np.int32, copy=False)


@dataclass(frozen=True)
class SourceAmounts:
    names: list[str]
    unit: Unit
    amounts: Ints
    """[steps, sources]"""


def source_amounts(
    dataset: Dataset, index: Index, split: str = "train", epoch: int | None = 1
) -> SourceAmounts:
    """What each step of an epoch, or of all, holds of each source, in the mixture's unit.

    A dataset that is no mixture has one source, with the name of the split, and is counted in rows.
    """
    table = read_table(dataset, dataset.split(split))
    names, parts = table.source_names or [split], []
    for steps in index.split(split).runs(epoch):
        cells = steps.step_of_entries() * len(names) + steps.columns.get("sources", 0)
        sizes = entry_amounts(steps, table.unit, table.lengths, table.amounts)
        parts.append(np.bincount(cells, sizes, len(steps) * len(names)).astype(np.int64))
    return SourceAmounts(names, table.unit, np.concatenate(parts).reshape(-1, len(names)))


class StreamingCost(TypedDict):
    """In bytes: about the smallest cache with which a reader fetches each shard only once in an epoch."""

    first_epoch: int
    later_epochs: int | None
    dataset: int
    """All shards of the split, for comparison."""


def streaming_cost(split: Split, index: SplitIndex) -> StreamingCost:
    """Measured on the first million rows of the first two epochs, so it is quick at any size."""
    if isinstance(split, LinkedSplit):
        # Its rows lie all over its sources' shards.
        total = sum(shard.bytes for part in [split, *split.parts] for shard in part.info.shards)
        peaks = [total for _ in index.epoch_starts[:2]]
    else:
        total = sum(shard.bytes for shard in split.info.shards)
        peaks = [
            _most_in_use(split, index.shard(index.locate(step)[0])[0]) for step in index.epoch_starts[:2]
        ]
    return {"first_epoch": peaks[0], "later_epochs": peaks[1] if len(peaks) > 1 else None, "dataset": total}


def _most_in_use(split: Split, steps: Steps) -> int:
    """The most bytes of shards that lie between their first and their last use at any one step."""
    sizes = np.array([shard.bytes for shard in split.info.shards])
    shards, step_of = split.starts.searchsorted(steps["rows"], side="right") - 1, steps.step_of_entries()
    first, last = np.full(len(sizes), len(steps)), np.full(len(sizes), -1)
    np.minimum.at(first, shards, step_of)
    np.maximum.at(last, shards, step_of)
    used = last >= 0
    changes = np.zeros(len(steps) + 1, np.int64)
    np.add.at(changes, first[used], sizes[used])
    np.add.at(changes, last[used] + 1, -sizes[used])
    return int(np.cumsum(changes).max())
