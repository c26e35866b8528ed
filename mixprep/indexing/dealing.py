"""Which rank gets which rows of a step. It is decided when reading, so an index suits any world size."""

import numpy as np

from mixprep.indexing.steps import Steps
from mixprep.ragged import Ints, offsets_of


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
    """Longest first, each row goes to the rank with the fewest tokens among those that have room."""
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
