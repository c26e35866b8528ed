"""The strategies: each turns rows, in the order that an epoch meets them, into runs of steps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mixprep.dataset.index_options import IndexOptions, Tail
from mixprep.dataset.split import groups
from mixprep.hashing import permutation, stream
from mixprep.indexing.packing import pack_rows, stable_order
from mixprep.indexing.row_table import RowTable
from mixprep.indexing.steps import Steps
from mixprep.ragged import Array, Ints, offsets_of

_RUN_ROWS = 1 << 20

SHARD_ENTRIES = 1 << 20


def stage_order(table: RowTable, stage: int, seed: int, epoch: int) -> Array:
    """The rows of one stage. Stages and epochs count from 1.

    A mixture is shuffled already, and its ratios are most exact in its own order, so seed 0 starts with that.
    Otherwise each row swaps places only with rows of its source, which keeps the pattern of sources.
    """
    start, stop = table.borders[stage - 1], table.borders[stage]
    kind = np.int32 if len(table) < 1 << 31 else np.int64
    if table.sources is None:
        return (permutation(stream(seed, "index", epoch, stage), stop - start) + start).astype(kind)
    order: Array = np.arange(start, stop, dtype=kind)
    if (seed, epoch) == (0, 1):
        return order
    given = np.bincount(table.sources[:start], minlength=len(table.source_names))
    for source, at in groups(table.sources[start:stop]):
        # Each pass over a source is shuffled alone, so no row comes twice before all have come once.
        size, name = table.source_sizes[source], table.source_names[source]
        for number, one_pass in enumerate(np.split(at, np.arange(-given[source] % size, len(at), size))):
            key = stream(seed, "index", epoch, stage, name, number)
            order[one_pass] = order[one_pass[permutation(key, len(one_pass))]]
    return order


@dataclass(frozen=True)
class StrategyInput:
    order: Array
    """The rows to plan."""
    lengths: Array
    """Of all rows in the split."""
    options: IndexOptions
    tail: Tail
    key: int


def _borders(count: int, size: int) -> Ints:
    return np.append(np.arange(0, count, size), count)


def _with_tail(job: StrategyInput) -> Array:
    """The rows that the steps hold. The tail is settled before sorting, so it favours no length."""
    size = job.options.batch_size
    if job.tail == "repeat":
        return np.resize(job.order, -(-len(job.order) // size) * size)
    return job.order[: len(job.order) // size * size] if job.tail == "drop" else job.order


def in_order(job: StrategyInput) -> Iterator[Steps]:
    order, size = _with_tail(job), job.options.batch_size
    for start, stop in pairwise(_borders(len(order), max(_RUN_ROWS // size, 1) * size).tolist()):
        rows = order[start:stop]
        yield Steps(_borders(len(rows), size), {"rows": rows, "lengths": job.lengths[rows]})


def by_length(job: StrategyInput) -> Iterator[Steps]:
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


def in_packs(job: StrategyInput) -> Iterator[Steps]:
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


def _packed_windows(job: StrategyInput) -> Iterator[Steps]:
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


def _token_borders(job: StrategyInput, pack_length: int) -> list[int]:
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
STRATEGIES: dict[str, Callable[[StrategyInput], Iterator[Steps]]] = {
    "random": in_order,
    "balanced": in_order,
    "bins": by_length,
    "pack": in_packs,
}


def plan_stage(table: RowTable, options: IndexOptions, tail: Tail, epoch: int, stage: int) -> Iterator[Steps]:
    """The steps in runs of about `SHARD_ENTRIES`. Stages and epochs count from 1."""
    order = stage_order(table, stage, options.seed, epoch)
    if not len(order):
        return
    job = StrategyInput(order, table.lengths, options, tail, stream(options.seed, "steps", epoch, stage))
    if options.by_source and table.sources is not None:
        runs = _by_source(job, table.sources, table.source_names)
    else:
        runs = STRATEGIES[options.strategy](job)
    for run in _resized(runs):
        yield (
            run
            if table.sources is None
            else Steps(run.offsets, run.columns | {"sources": table.sources[run["rows"]]})
        )


def _by_source(job: StrategyInput, sources: Array, names: list[str]) -> Iterator[Steps]:
    """Each source is planned alone, and its steps fall where its rows lay in the mixture."""
    runs, places = [], []
    for source, at in groups(sources[job.order]):
        own = replace(job, order=job.order[at], key=stream(job.key, names[source]))
        found = list(_resized(STRATEGIES[job.options.strategy](own)))
        if count := sum(map(len, found)):
            runs += found
            places.append(at[(2 * np.arange(count) + 1) * len(at) // (2 * count)])
    if runs:
        order, firsts = np.argsort(np.concatenate(places), kind="stable"), offsets_of(list(map(len, runs)))
        for some in np.array_split(order, len(runs)):
            ascending = np.sort(some)
            run_of = np.searchsorted(firsts, ascending, side="right") - 1
            steps = Steps.join([runs[run].take(ascending[at] - firsts[run]) for run, at in groups(run_of)])
            yield steps.take(np.searchsorted(ascending, some))


def _resized(runs: Iterable[Steps]) -> Iterator[Steps]:
    """The same steps, cut after each step that brings a run to `SHARD_ENTRIES`."""
    waiting: list[Steps] = []
    room = SHARD_ENTRIES
    for run in runs:
        while run.offsets[-1] >= room:
            cut = int(np.searchsorted(run.offsets, room))
            yield Steps.join([*waiting, run.part(0, cut)])
            run, waiting, room = run.part(cut, len(run)), [], SHARD_ENTRIES
        if len(run):
            waiting.append(run)
            room -= int(run.offsets[-1])
    if waiting:
        yield Steps.join(waiting)
