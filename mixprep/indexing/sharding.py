"""How a step is shared among ranks. It is decided when reading, so an index suits any world size."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from mixprep.errors import OptionError
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import SplitIndex
from mixprep.ragged import Array, Ints, offsets_of

# With more rows than this on a rank, longest first is even enough.
_MOST_ROWS_TO_SWAP = 32
_MOST_SWAPS = 16
# A swap must take at least one token in this many off the busiest rank.
_LEAST_RELIEF = 1000

# Dealing many steps at once costs little more than dealing one.
_BLOCK_ROWS, _FEWEST_STEPS = 8192, 16


def shares(count: int, parts: int) -> Ints:
    """The sizes of `parts` parts of `count` things, which differ by at most one."""
    return count // parts + (np.arange(parts) < count % parts)


def deal(steps: Steps, world_size: int, strategy: str) -> Ints:
    """The rank of each entry. Within a step, ranks differ by at most one row, or one pack."""
    firsts, borders = steps.units()
    sizes, counts = np.diff(offsets_of(steps["lengths"])[firsts]), np.diff(borders)
    ranks = np.empty(len(sizes), np.int64)
    for count in set(counts.tolist()):
        units = borders[:-1][counts == count, None] + np.arange(count)  # [steps, count]
        if strategy in ("balanced", "bins") and world_size > 1:
            ranks[units] = _evenly(sizes[units], world_size)
        else:
            ranks[units] = np.repeat(np.arange(world_size), shares(count, world_size))
    return np.repeat(ranks, np.diff(firsts))


def _evenly(sizes: Ints, world_size: int) -> Ints:
    """A rank for each size of [steps, rows]. No step's result depends on another step."""
    ranks = _longest_first(sizes, world_size)
    if 1 < sizes.shape[1] / world_size <= _MOST_ROWS_TO_SWAP:
        unsettled = np.arange(len(sizes))
        for _ in range(_MOST_SWAPS):
            ranks[unsettled], swapped = _swap(sizes[unsettled], ranks[unsettled], world_size)
            if not len(unsettled := unsettled[swapped]):
                break
    return ranks


def _longest_first(sizes: Ints, world_size: int) -> Ints:
    """Each row goes to the rank with the fewest tokens among those that have room."""
    step = np.arange(len(sizes))
    room = np.tile(shares(sizes.shape[1], world_size), (len(sizes), 1))  # [steps, ranks]
    full = np.int64(1) << 60
    loads = np.where(room == 0, full, 0)
    ranks = np.empty_like(sizes)
    for row in np.argsort(-sizes, axis=1, kind="stable").T:
        rank = ranks[step, row] = loads.argmin(axis=1)
        room[step, rank] -= 1
        loads[step, rank] += sizes[step, row] + full * (room[step, rank] == 0)
    return ranks


def _swap(sizes: Ints, ranks: Ints, world_size: int) -> tuple[Ints, Array]:
    """Makes in each step the swap of two rows that most relieves its busiest rank. Says where one did."""
    step, rows = np.arange(len(sizes)), sizes.shape[1]
    cells = (step[:, None] * world_size + ranks).ravel()
    loads = np.bincount(cells, sizes.ravel(), len(step) * world_size).astype(np.int64).reshape(-1, world_size)
    busiest = ranks == loads.argmax(axis=1)[:, None]  # [steps, rows]
    own = np.argsort(~busiest, axis=1, kind="stable")[:, : -(-rows // world_size)]
    own_sizes = np.take_along_axis(sizes * busiest, own, axis=1)
    spare = loads.max(axis=1)[:, None] - np.take_along_axis(loads, ranks, axis=1)
    moved = own_sizes[:, :, None] - sizes[:, None, :]  # [steps, own rows, rows]
    relief = np.minimum(moved, spare[:, None, :] - moved).reshape(len(step), -1)
    best = relief.argmax(axis=1)
    helps = relief[step, best] * _LEAST_RELIEF > loads.max(axis=1)
    at, first, second = step[helps], own[step, best // rows][helps], best[helps] % rows
    ranks[at, first], ranks[at, second] = ranks[at, second], ranks[at, first]
    return ranks, helps


class _ShardedSteps(NamedTuple):
    """Some steps' entries, sorted by step, rank and micro-batch. `batches` counts in that order."""

    place: tuple[int, int]
    columns: dict[str, Array]
    batches: list[int]


class RankSharder:
    def __init__(self, index: SplitIndex, world_size: int, micro_batches: int) -> None:
        self.index, self.world_size, self.micro_batches = index, world_size, micro_batches
        self._block_steps = max(_BLOCK_ROWS // index.options.batch_size, _FEWEST_STEPS)
        self._block: _ShardedSteps | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_block": None}

    def hand(self, step: int, micro_batch: int, rank: int) -> dict[str, Array]:
        """The columns of `Steps`, for one batch. They are views: don't change them."""
        if not (0 <= rank < self.world_size and 0 <= micro_batch < self.micro_batches):
            raise OptionError(
                f"there is no micro-batch {micro_batch} of rank {rank}: both count from 0, and this reader "
                f"has micro_batches={self.micro_batches} and world_size={self.world_size}."
            )
        shard, position = self.index.locate(step)
        within, block = position % self._block_steps, self._block
        if block is None or block.place != (shard, position - within):
            block = self._block = self._deal(shard, position - within)
        batch = (within * self.world_size + rank) * self.micro_batches + micro_batch
        entries = slice(bisect_left(block.batches, batch), bisect_right(block.batches, batch))
        return {name: values[entries] for name, values in block.columns.items()}

    def _deal(self, shard: int, first: int) -> _ShardedSteps:
        steps = self.index.shard(shard)[0].part(first, first + self._block_steps)
        hands = deal(steps, self.world_size, self.index.options.strategy)
        hands += np.repeat(np.arange(len(steps)) * self.world_size, np.diff(steps.offsets))
        order = np.argsort(hands, kind="stable")
        batches = hands[order]
        if self.micro_batches > 1:
            if "packs" not in steps.columns:
                # Rows of similar length go together, which saves padding. The longest come first.
                order = np.lexsort((-steps["lengths"], hands))
            units = np.searchsorted(steps.units()[0], order, side="right")
            batches = batches * self.micro_batches + self._micro_batches(batches, units)
        return _ShardedSteps(
            (shard, first), {name: steps[name][order] for name in steps.columns}, batches.tolist()
        )

    def _micro_batches(self, hands: Ints, units: Ints) -> Ints:
        """The micro-batch of each entry. A hand's rows, or packs, are cut into runs that differ by one."""
        counted = np.cumsum(np.diff(units, prepend=-1) != 0)
        first = counted[np.searchsorted(hands, hands)]
        last = counted[np.searchsorted(hands, hands, side="right") - 1]
        return np.asarray(
            (counted - first) * self.micro_batches // np.maximum(last - first + 1, self.micro_batches)
        )
