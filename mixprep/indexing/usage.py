"""What the steps of a stored index use: which rows, how much of each source, and how much of a cache."""

from typing import TypedDict

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.split import Split, StoredSplit
from mixprep.dataset.views import LinkedSplit
from mixprep.errors import OptionError
from mixprep.indexing.counting import entry_amounts
from mixprep.indexing.row_table import read_table
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import Index, SplitIndex, open_index
from mixprep.progress import human_bytes, log
from mixprep.ragged import Array, Ints

READ_AHEAD_SHARE = 0.6
"""How much of its cache a reader fills by fetching ahead. The rest is for ranks and workers that lag."""

# A size is printed with as few as two digits, and must still be enough when it is typed back.
_ROUNDING_MARGIN = 1.06
# With this share of the shards in use at once, all count as in use, and the later steps are not looked at.
_NEARLY_ALL = 0.9
_FEW_SHARDS = 16
_MATERIALIZE = "mix again with materialize: true"
_CHUNK = 1 << 16


def rows_used(dataset: Dataset, step: int, index: str = "default") -> tuple[Array, Array]:
    """For each row of `train`, how often the first `step` steps used it, and its tokens that none reached.

    A text that is split over several packs counts as used as soon as any piece of it is. Only such a text
    has tokens that were not reached.
    """
    stored, split = open_index(dataset, index).split("train"), dataset.split("train")
    if not 0 <= step <= len(stored):
        raise OptionError(
            f"the step is {step:,}, and the index {index!r} of {dataset.home} has {len(stored):,} steps. "
            "Give the last step that the run trained on."
        )
    packed = bool(stored.options.pack_length)
    used: Array = np.zeros(len(split), np.int64 if packed else np.int32)
    left = step
    for number in range(stored.locate(step)[0] + 1 if step else 0):
        steps = stored.shard(number)[0].part(0, left)
        sizes = np.maximum(steps["lengths"], 1).astype(used.dtype) if packed else 1
        np.add.at(used, steps["rows"], sizes)
        left -= len(steps)
    if not packed:
        return used, np.zeros(len(split), np.uint8)
    unreached = split.column("length")
    for start in range(0, len(used), _CHUNK):
        own, lengths = used[start : start + _CHUNK], np.maximum(unreached[start : start + _CHUNK], 1)
        unreached[start : start + _CHUNK] = np.where(own > 0, np.maximum(lengths - own, 0), 0)
        own[:] = -(-own // lengths)
    return used.astype(np.int32), unreached


def source_amounts(dataset: Dataset, index: Index, epoch: int | None = 1) -> tuple[list[str], Ints]:
    """The sources' names, and as [steps, sources] what each train step of an epoch, or of all, holds of them.

    Amounts are in the mixture's unit. A dataset that is no mixture is one source, `train`, counted in rows.
    """
    table = read_table(dataset, dataset.split("train"))
    names, parts = table.source_names or ["train"], []
    for steps in index.split("train").runs(epoch):
        cells = steps.step_of_entries() * len(names) + steps.columns.get("sources", 0)
        sizes = entry_amounts(steps, table.unit, table.lengths, table.amounts)
        parts.append(np.bincount(cells, sizes, len(steps) * len(names)).astype(np.int64))
    return names, np.concatenate(parts).reshape(-1, len(names))


class StreamingCost(TypedDict):
    """In bytes: a cache with which a reader fetches each shard only once in an epoch."""

    first_epoch: int
    later_epochs: int | None
    dataset: int
    """All shards of the split, for comparison."""
    to_lessen: str | None
    """What to do for a smaller cache, if it takes most of the dataset and anything helps."""


def streaming_cost(split: Split, index: SplitIndex) -> StreamingCost:
    epochs, whole = index.record.epochs, split.stored_bytes
    largest = max(shard.bytes for each in split.stored_splits() for shard in each.info.shards)
    # The index is fetched into the same cache.
    steps = max(shard.bytes for shard in index.shards)

    def enough(in_use: int) -> int:
        with_read_ahead = (in_use + largest) / READ_AHEAD_SHARE
        return int((min(with_read_ahead, whole) + 2 * steps) * _ROUNDING_MARGIN)

    costs = [enough(epoch.bytes_in_use) for epoch in epochs]
    to_lessen = None
    if isinstance(split, LinkedSplit):
        to_lessen = _MATERIALIZE
    elif max(costs) > whole and len(split.info.shards) > _FEW_SHARDS:
        to_lessen = f"index with --shard-window {_FEW_SHARDS // 2}"
    return {
        "first_epoch": costs[0],
        "later_epochs": max(costs[1:], default=None),
        "dataset": whole,
        "to_lessen": to_lessen,
    }


class ShardsInUse:
    """Follows the steps of an epoch. A shard is in use from the first step that reads it to the last."""

    def __init__(self, split: Split) -> None:
        self._starts, self._whole, self._steps = split.starts, split.stored_bytes, 0
        self._sizes = np.array([shard.bytes for shard in split.info.shards])
        self._first, self._last = np.full(len(self._sizes), 1 << 62), np.full(len(self._sizes), -1)
        # The rows of an unmaterialized mixture lie all over its sources' shards.
        self.most = self._whole if isinstance(split, LinkedSplit) else 0
        """The most bytes that are in use at one step."""

    def add(self, steps: Steps) -> None:
        if self.most >= self._whole * _NEARLY_ALL:
            self.most = self._whole
            return
        shards = self._starts.searchsorted(steps["rows"], side="right") - 1
        step_of = self._steps + steps.step_of_entries()
        np.minimum.at(self._first, shards, step_of)
        np.maximum.at(self._last, shards, step_of)
        self._steps += len(steps)
        used = self._last >= 0
        moments = np.concatenate([self._last[used] + 1, self._first[used]])
        changes = np.concatenate([-self._sizes[used], self._sizes[used]])
        self.most = int(np.cumsum(changes[np.argsort(moments, kind="stable")]).max())


def warn_if_cache_is_small(split: StoredSplit, index: SplitIndex) -> None:
    """Says so if a reader of a remote split would have to fetch shards over and over."""
    limit = split.files.cache_limit
    if limit is None or limit >= split.stored_bytes:
        return
    largest = max(shard.bytes for shard in split.info.shards)
    # One shard more is on its way in while the others are read.
    fits = [epoch.bytes_in_use + largest <= limit for epoch in index.record.epochs]
    if all(fits):
        return
    cost = streaming_cost(split, index)
    fix = f"Raise cache_limit to {human_bytes(max(cost['first_epoch'], cost['later_epochs'] or 0))}"
    window = limit // largest // 2
    if isinstance(split, LinkedSplit):
        fix += f", or {_MATERIALIZE}"
    elif window and window < (index.options.shard_window or len(split.info.shards)):
        fix += f", or index again with --shard-window {window}"
    log.warning(
        f"cache_limit is {human_bytes(limit)}, too small for {index.home}: from epoch "
        f"{fits.index(False) + 1} on, shards will be fetched again and again. {fix}."
    )
