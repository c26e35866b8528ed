"""How a step is shared among ranks and micro-batches. It is decided when reading, so any world size suits.

There are two ways. Resumed runs must get the batches that they would have got, so both stay as they are.

- An index's steps are known ahead, so `RankSharder` deals many at once and can afford to search for even
  token totals. It deals a step to the ranks first, and then cuts each rank's part into micro-batches.
- An online step is known only when it is due, so `online_entries` just deals back and forth. It cuts the step
  into micro-batches first, so that each can come from one source, and then deals each to the ranks.
"""

from bisect import bisect_left, bisect_right
from functools import lru_cache

import numpy as np

from mixprep.errors import OptionError
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import SplitIndex
from mixprep.ragged import Array, Ints, offsets_of

# With more rows than this on a rank, longest first is even enough.
_MOST_ROWS_TO_SWAP = 32
_MOST_SWAPS = 16
# A swap is made only if it takes at least a thousandth of its tokens off the busiest rank.
_LEAST_RELIEF = 1000

# Dealing many steps at once costs little more than dealing one.
_BLOCK_ROWS, _FEWEST_STEPS = 8192, 16


def even_sizes(count: int, parts: int) -> Ints:
    """The sizes of `parts` parts of `count` things, which differ by at most one."""
    return count // parts + (np.arange(parts) < count % parts)


# The steps of an index.


class RankSharder:
    """Gives the entries of any batch of an index. It keeps the block of steps that it dealt last."""

    def __init__(self, index: SplitIndex, world_size: int, micro_batches: int) -> None:
        self.index, self.world_size, self.micro_batches = index, world_size, micro_batches
        largest = max(shape.size or _BLOCK_ROWS for shape in index.shapes)
        self._block_steps = max(_BLOCK_ROWS // largest, _FEWEST_STEPS)
        self._block: tuple[tuple[int, int], ShardedSteps] | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_block": None}

    def entries(self, step: int, micro_batch: int, rank: int) -> dict[str, Array]:
        """The columns of `Steps`, for one batch. They are views: don't change them."""
        is_whole = not (rank % 1 or micro_batch % 1)
        if not (is_whole and 0 <= rank < self.world_size and 0 <= micro_batch < self.micro_batches):
            raise OptionError(
                f"there is no micro-batch {micro_batch} of rank {rank}: both count from 0, and this reader "
                f"has micro_batches={self.micro_batches} and world_size={self.world_size}."
            )
        shard, position = self.index.locate(step)
        within, block = position % self._block_steps, self._block
        first = position - within
        if block is None or block[0] != (shard, first):
            steps = self.index.shard(shard)[0].part(first, first + self._block_steps)
            sharded = ShardedSteps(steps, self.index.options.strategy, self.world_size, self.micro_batches)
            block = self._block = (shard, first), sharded
        return block[1].entries(within, micro_batch, rank)


class ShardedSteps:
    """Some steps' entries, sorted by step, rank and micro-batch."""

    def __init__(self, steps: Steps, strategy: str, world_size: int, micro_batches: int) -> None:
        self._world_size, self._micro_batches = world_size, micro_batches
        # A portion is what one rank gets of one step.
        portions = steps.step_of_entries() * world_size + deal(steps, world_size, strategy)
        order = np.argsort(portions, kind="stable")
        batches = portions[order]
        if micro_batches > 1:
            if "packs" not in steps.columns:
                # Rows of similar length go together, which saves padding. The longest come first.
                order = np.lexsort((-steps["lengths"], portions))
            units = np.searchsorted(steps.units()[0], order, side="right")
            batches = batches * micro_batches + _micro_batch_of(batches, units, micro_batches)
        self._columns = {name: steps[name][order] for name in steps.columns}
        self._batches: list[int] = batches.tolist()

    def entries(self, position: int, micro_batch: int, rank: int) -> dict[str, Array]:
        batch = (position * self._world_size + rank) * self._micro_batches + micro_batch
        entries = slice(bisect_left(self._batches, batch), bisect_right(self._batches, batch))
        return {name: values[entries] for name, values in self._columns.items()}


def _micro_batch_of(portions: Ints, units: Ints, micro_batches: int) -> Ints:
    """The micro-batch of each entry. A portion's rows, or packs, are cut into runs that differ by one."""
    counted = np.cumsum(np.diff(units, prepend=-1) != 0)
    first = counted[np.searchsorted(portions, portions)]
    last = counted[np.searchsorted(portions, portions, side="right") - 1]
    return np.asarray((counted - first) * micro_batches // np.maximum(last - first + 1, micro_batches))


def deal(steps: Steps, world_size: int, strategy: str) -> Ints:
    """The rank of each entry. Within a step, ranks differ by at most one row, or one pack."""
    firsts, borders = steps.units()
    sizes, counts = np.diff(offsets_of(steps["lengths"])[firsts]), np.diff(borders)
    ranks = np.empty(len(sizes), np.int64)
    for count in set(counts.tolist()):
        units = borders[:-1][counts == count, None] + np.arange(count)  # [steps, count]
        busy_ranks = min(world_size, count)
        if strategy in ("balanced", "bins") and busy_ranks > 1:
            ranks[units] = _evenly(sizes[units], busy_ranks)
        else:
            ranks[units] = np.repeat(np.arange(busy_ranks), even_sizes(count, busy_ranks))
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
    room = np.tile(even_sizes(sizes.shape[1], world_size), (len(sizes), 1))  # [steps, ranks]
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


# The steps of an online run.


def online_entries(
    lengths: Array,
    packs: Ints | None,
    micro_batch_sizes: list[int],
    micro_batch: int,
    rank: int,
    world_size: int,
    *,
    by_source: bool,
) -> Ints:
    """The positions of one batch's entries among those of a step, which have these lengths and packs."""
    start, count = sum(micro_batch_sizes[:micro_batch]), sum(micro_batch_sizes[micro_batch : micro_batch + 1])
    positions = _back_and_forth(start, count, rank, world_size)
    if packs is not None:
        mine = np.zeros(packs[-1] + 1, bool)
        mine[start + positions] = True
        return np.flatnonzero(mine[packs])
    if by_source:
        longest_first: Ints = (-lengths[start : start + count]).argsort(kind="stable")
        return start + longest_first[positions]
    # Rows of similar length share a micro-batch, which saves padding.
    return (-lengths).argsort(kind="stable")[start + positions]


@lru_cache(maxsize=1024)
def _back_and_forth(start: int, count: int, rank: int, world_size: int) -> Ints:
    """A rank's positions among `count` rows or packs that are dealt to the ranks 0, 1, 2, 2, 1, 0, 0, ...

    On rows sorted by length this evens out the ranks' tokens. The deal begins at the rank `start`, so that a
    short last round doesn't favour the same ranks in every micro-batch.
    """
    rounds, places = np.divmod(np.arange(count), world_size)
    back = (rounds % 2 == 1) & (rounds < count // world_size)
    ranks = (np.where(back, world_size - 1 - places, places) + start) % world_size
    return np.flatnonzero(ranks == rank)
