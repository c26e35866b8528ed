"""The strategies: each turns rows, in the order that an epoch meets them, into runs of steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mixprep.hashing import permutation, stream
from mixprep.indexing.options import IndexOptions, Tail
from mixprep.indexing.packing import pack_rows, stable_order
from mixprep.indexing.steps import Steps
from mixprep.ragged import Array, Ints

_RUN_ROWS = 1 << 20


@dataclass(frozen=True)
class Job:
    order: Array
    """The rows to plan."""
    lengths: Array
    """Of all rows in the split."""
    options: IndexOptions
    tail: Tail
    key: int


def _borders(count: int, size: int) -> Ints:
    return np.append(np.arange(0, count, size), count)


def _with_tail(job: Job) -> Array:
    """The rows that the steps hold. The tail is settled before sorting, so it favours no length."""
    size = job.options.batch_size
    if job.tail == "repeat":
        return np.resize(job.order, -(-len(job.order) // size) * size)
    return job.order[: len(job.order) // size * size] if job.tail == "drop" else job.order


def in_order(job: Job) -> Iterator[Steps]:
    order, size = _with_tail(job), job.options.batch_size
    for start, stop in pairwise(_borders(len(order), max(_RUN_ROWS // size, 1) * size).tolist()):
        rows = order[start:stop]
        yield Steps(_borders(len(rows), size), {"rows": rows, "lengths": job.lengths[rows]})


def by_length(job: Job) -> Iterator[Steps]:
    order, options = _with_tail(job), job.options
    size, bin_size = options.batch_size, options.bin_size or 1
    window = len(order) if options.window == "all" else min(int(options.window) * size, len(order))
    for start, stop in pairwise(_borders(len(order), window or 1).tolist()):
        rows = order[start:stop][permutation(stream(job.key, "bins", start), stop - start)]
        rows = rows[stable_order(job.lengths[rows] // bin_size)]
        if options.order == "shuffled":
            whole = rows[: len(rows) // size * size].reshape(-1, size)
            whole[:] = whole[permutation(stream(job.key, "steps", start), len(whole))]
        lengths = job.lengths[rows]
        yield Steps(
            _borders(len(rows), size), {"rows": rows, "lengths": lengths, "bins": lengths // bin_size}
        )


def in_packs(job: Job) -> Iterator[Steps]:
    size = job.options.batch_size
    first: Steps | None = None  # The first packs, one to a step, for a tail that repeats.
    waiting: list[Steps] = []
    for packs in _packed_windows(job):
        packs = Steps.join([*waiting, packs]) if waiting else packs
        whole = len(packs) // size * size
        if whole:
            first = first or packs.take(np.arange(size))
            yield _into_steps(packs.part(0, whole), size)
        waiting = [packs.part(whole, len(packs))] if whole < len(packs) else []
    if waiting and job.tail == "repeat":
        first = first or waiting[0]
        waiting.append(first.take(np.arange(size - len(waiting[0])) % len(first)))
    if waiting and job.tail != "drop":
        yield _into_steps(Steps.join(waiting), size)


def _packed_windows(job: Job) -> Iterator[Steps]:
    assert job.options.pack_length
    for start, stop in pairwise(_token_borders(job, job.options.pack_length)):
        window = job.order[start:stop]
        if len(window) > _RUN_ROWS:
            # Random parts of a window this large pack as well as the whole, in bounded memory.
            window = window[permutation(stream(job.key, "parts", start), len(window))]
        for part, rows in enumerate(np.array_split(window, -(-len(window) // _RUN_ROWS))):
            packs = pack_rows(
                job.lengths[rows], job.options.pack_length, stream(job.key, "pack", start, part)
            )
            narrow = {name: packs[name].astype(np.int32) for name in ("lengths", "starts")}
            yield Steps(packs.offsets, {"rows": rows[packs["rows"]], **narrow})


def _token_borders(job: Job, pack_length: int) -> list[int]:
    """Cuts the order into windows whose rows have the tokens of that many full steps."""
    if job.options.window == "all":
        return [0, len(job.order)]
    ends = np.cumsum(job.lengths[job.order], dtype=np.int64)
    budget = min(int(job.options.window) * job.options.batch_size * pack_length, int(ends[-1]) + 1)
    cuts = np.searchsorted(ends, np.arange(budget, ends[-1], budget), side="right")
    return sorted({0, *cuts.tolist(), len(job.order)})


def _into_steps(packs: Steps, size: int) -> Steps:
    numbers = np.repeat(np.arange(len(packs), dtype=np.int32) % size, np.diff(packs.offsets))
    return Steps(packs.offsets[_borders(len(packs), size)], packs.columns | {"packs": numbers})


# `balanced` plans as `random` does. They differ in how a step is dealt to the ranks: see dealing.py.
STRATEGIES: dict[str, Callable[[Job], Iterator[Steps]]] = {
    "random": in_order,
    "balanced": in_order,
    "bins": by_length,
    "pack": in_packs,
}
