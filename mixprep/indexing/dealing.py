"""Which rank gets which rows of a step. It is decided when reading, so an index suits any world size."""

import numpy as np

from mixprep.indexing.steps import Steps
from mixprep.ragged import Array, Ints, offsets_of

# With more rows than this on a rank, longest first is even enough.
_MOST_ROWS_TO_SWAP = 32
_MOST_SWAPS = 16
# A swap must take at least one token in this many off the busiest rank.
_LEAST_RELIEF = 1000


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
