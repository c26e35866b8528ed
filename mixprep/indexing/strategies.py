"""The strategies: each groups rows, in the order that an epoch meets them, into steps of a given shape."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from mixprep.dataset.index_options import IndexOptions, Tail
from mixprep.dataset.split import groups
from mixprep.hashing import permutation, stream
from mixprep.indexing.counting import entry_amounts
from mixprep.indexing.order import CHUNK_ROWS, first_pass_ends, spread_sources, stage_order
from mixprep.indexing.packing import concatenate_rows, count_pieces, pack_rows, stable_order
from mixprep.indexing.row_table import RowTable
from mixprep.indexing.steps import Steps, StepShape, borders_every
from mixprep.ragged import Array, Ints, offsets_of

_RUN_ROWS = 1 << 20
# Packs are evened out in a table of packs by sources. A window of far more steps than usual is dealt in
# blocks, whose table has about this many cells, or else this many steps.
_MOST_STEPS_DEALT_WHOLE, _DEALT_CELLS, _FEWEST_DEALT_STEPS = 256, 1 << 18, 16

SHARD_ENTRIES = 1 << 20


@dataclass(frozen=True)
class StrategyInput:
    table: RowTable
    order: Array
    """The rows to plan."""
    options: IndexOptions
    tail: Tail
    key: int
    barriers: list[int] = field(default_factory=list)
    """Places in `order` across which no rows are regrouped."""

    @property
    def shape(self) -> StepShape:
        return StepShape.of(self.options, self.table.kind)

    @property
    def is_even(self) -> bool:
        """Whether each step must be made to hold the ratios of several sources."""
        return bool(self.options.even_sources) and len(self.table.source_names) > 1

    def steps(self, rows: Array, offsets: Ints) -> Steps:
        """Whole rows as steps."""
        columns = {"rows": rows, "lengths": self.table.lengths[rows]}
        if self.options.strategy == "bins":
            columns["bins"] = columns["lengths"] // (self.options.bin_size or 1)
        return Steps(offsets, columns)


def plan_stage(table: RowTable, options: IndexOptions, tail: Tail, epoch: int, stage: int) -> Iterator[Steps]:
    """The steps in runs of about `SHARD_ENTRIES`. Stages and epochs count from 1."""
    order = stage_order(table, options, epoch, stage)
    job = StrategyInput(table, order, options, tail, stream(options.seed, "steps", epoch, stage))
    return plan_rows(job, lambda rows: first_pass_ends(table, rows, stage) if epoch == 1 else [])


def plan_rows(job: StrategyInput, barriers: Callable[[Array], list[int]] | None = None) -> Iterator[Steps]:
    """As `plan_stage`, for any rows. `barriers` finds those of an order, or of one source's part of it."""

    def plan(part: StrategyInput) -> Iterator[Steps]:
        strategy = STRATEGIES[part.options.strategy]
        return _resized(strategy(replace(part, barriers=barriers(part.order)) if barriers else part))

    if not len(job.order):
        return
    sources = job.table.sources
    for run in _resized(_by_source(job, plan)) if job.options.by_source else plan(job):
        yield run if sources is None else Steps(run.offsets, run.columns | {"sources": sources[run["rows"]]})


# Padded rows: random, balanced and bins.


def in_order(job: StrategyInput) -> Iterator[Steps]:
    """Each step takes the next rows."""
    size = job.shape.size
    if size is None:
        yield from _in_order_by_budget(job)
        return
    order = _with_tail(job, size)
    for start, stop in pairwise(borders_every(max(_RUN_ROWS // size, 1) * size, len(order)).tolist()):
        yield job.steps(order[start:stop], borders_every(size, stop - start))


def by_length(job: StrategyInput) -> Iterator[Steps]:
    """Each window's rows are sorted by length and cut into steps, and then those steps are shuffled."""
    size, window = job.shape.size, job.options.window
    if size is None:
        yield from _by_length_and_budget(job)
        return
    order = _with_tail(job, size)
    window_rows = len(order) if window == "all" else min(int(window) * size, len(order))
    borders = set(borders_every(window_rows or 1, len(order)).tolist())
    for barrier in job.barriers:
        # The step in which a barrier falls is a window of its own.
        borders |= {min(steps * size, len(order)) for steps in (barrier // size, -(-barrier // size))}
    for start, stop in pairwise(sorted(borders)):
        rows = _sorted_by_length(job, order[start:stop], start)
        if job.options.order == "shuffled":
            whole = rows[: len(rows) // size * size].reshape(-1, size)
            whole[:] = whole[permutation(stream(job.key, "steps", start), len(whole))]
        yield job.steps(rows, borders_every(size, len(rows)))


def _with_tail(job: StrategyInput, size: int) -> Array:
    """The rows that steps of `size` hold. The tail is settled before sorting, so it favours no length."""
    if job.tail == "repeat":
        return np.resize(job.order, -(-len(job.order) // size) * size)
    return job.order[: len(job.order) // size * size] if job.tail == "drop" else job.order


def _sorted_by_length(job: StrategyInput, rows: Array, window: int) -> Array:
    """With `even_sources` each source is sorted alone, so a step gets the short rows of each, or the long."""
    table = job.table
    rows = rows[permutation(stream(job.key, "bins", window), len(rows))]
    rows = rows[stable_order(table.lengths[rows] // (job.options.bin_size or 1))]
    if job.is_even:
        spread_sources(rows, table)
    return rows


def _in_order_by_budget(job: StrategyInput) -> Iterator[Steps]:
    left = job.order[:0]
    for start in range(0, len(job.order), _RUN_ROWS):
        rows = np.concatenate([left, job.order[start : start + _RUN_ROWS]])
        borders = job.shape.fill_budget(job.table.lengths[rows])
        left = rows[borders[-2] :]
        yield job.steps(rows[: borders[-2]], borders[:-1])
    yield from _budget_tail(job, left, job.order)


def _by_length_and_budget(job: StrategyInput) -> Iterator[Steps]:
    assert job.shape.budget
    left = shorter = job.order[:0]
    for start, stop in pairwise(_token_windows(job, job.shape.budget)):
        if start in job.barriers and len(left):
            yield job.steps(left, np.array([0, len(left)]))
            left = left[:0]
        rows = _sorted_by_length(job, np.concatenate([left, job.order[start:stop]]), start)
        borders, short = _fill_from_both_ends(job, job.table.lengths[rows], start)
        left, shorter = rows[borders[short] : borders[short + 1]], rows[: borders[short + 1]][::-1]
        full = np.delete(np.arange(len(borders) - 1), short)
        if job.options.order == "shuffled":
            full = full[permutation(stream(job.key, "steps", start), len(full))]
        yield job.steps(rows, borders).take(full)
    yield from _budget_tail(job, left, np.roll(shorter, -len(left)))


def _fill_from_both_ends(job: StrategyInput, lengths: Array, window: int) -> tuple[Ints, int]:
    """The borders of steps over sorted rows, and the position of the one step that may be short.

    That step's rows wait for the next window, so it lies at a random place. If it lay at the end, the longest
    rows would be put off again and again, and at last be dropped with the tail.
    """
    upwards = job.shape.fill_budget(lengths)
    short = stream(job.key, "short", window) % (len(upwards) - 1)
    downwards = len(lengths) - job.shape.fill_budget(lengths[upwards[short] :][::-1])[::-1]
    return np.concatenate([upwards[:short], downwards]), short


def _budget_tail(job: StrategyInput, rows: Array, repeats: Array) -> Iterator[Steps]:
    """The last step under a budget, unless it is short and dropped. `repeats` are the rows to fill it."""
    shape, lengths = job.shape, job.table.lengths
    assert shape.budget
    if shape.has_room(lengths[rows]):
        if job.tail == "drop":
            return
        if job.tail == "repeat":
            room = shape.budget // int(lengths[rows].max(initial=1)) - len(rows)
            rows = np.concatenate([rows, np.resize(repeats[:room], room)])
            rows = rows[: shape.fill_budget(lengths[rows])[1]]
    yield job.steps(rows, np.array([0, len(rows)]))


def _token_windows(job: StrategyInput, step_tokens: int) -> list[int]:
    """Cuts the order into windows whose rows have the tokens of `window` full steps."""
    borders = {0, *job.barriers, len(job.order)}
    if job.options.window != "all":
        size, before = min(int(job.options.window) * step_tokens, 1 << 62), 0
        for start in range(0, len(job.order), CHUNK_ROWS):
            lengths = job.shape.padded(job.table.lengths[job.order[start : start + CHUNK_ROWS]])
            ends = before + np.cumsum(lengths, dtype=np.int64)
            targets = np.arange(max(-(-before // size), 1) * size, ends[-1], size)
            borders.update((start + np.searchsorted(ends, targets, side="right")).tolist())
            before = int(ends[-1])
    return sorted(borders)


# Packs: pack and concat. Until they are grouped into steps, packs are held as `Steps` of one pack each.


def in_packs(job: StrategyInput) -> Iterator[Steps]:
    """Each window's rows are fitted into as few packs as can be found."""
    return _packs_into_steps(job, _packed_windows(job))


def end_to_end(job: StrategyInput) -> Iterator[Steps]:
    """The rows follow each other with no gap, and are cut wherever a pack ends."""
    return _packs_into_steps(job, _concatenated(job))


def _packed_windows(job: StrategyInput) -> Iterator[Steps]:
    shape = job.shape
    assert shape.pack_length and shape.size
    for start, stop in pairwise(_token_windows(job, shape.size * shape.pack_length)):
        window = job.order[start:stop]
        if len(window) > _RUN_ROWS:
            # Random parts of a window this large pack as well as the whole, in bounded memory.
            window = window[permutation(stream(job.key, "parts", start), len(window))]
        for part, rows in enumerate(np.array_split(window, -(-len(window) // _RUN_ROWS))):
            key = stream(job.key, "pack", start, part)
            yield _of_rows(pack_rows(job.table.lengths[rows], shape.pack_length, key, shape.multiple), rows)


def _concatenated(job: StrategyInput) -> Iterator[Steps]:
    size, pack_length, multiple = job.shape.size, job.shape.pack_length, job.shape.multiple
    assert size and pack_length
    used = 0
    unfilled: list[Steps] = []  # The last pack, while it has room.
    windows = _token_windows(job, size * pack_length) if job.is_even else []
    for start, stop in pairwise(sorted({*windows, *borders_every(_RUN_ROWS, len(job.order)).tolist()})):
        rows = job.order[start:stop]
        lengths = job.table.lengths[rows]
        packs = _of_rows(concatenate_rows(lengths, pack_length, used, multiple), rows)
        if unfilled:
            joined = Steps.join([*unfilled, packs])
            packs = Steps(np.delete(joined.offsets, 1), joined.columns)
        used = (used + int(count_pieces(lengths, multiple).sum(dtype=np.int64)) * multiple) % pack_length
        unfilled = [packs.part(len(packs) - 1, len(packs))] if used else []
        yield packs.part(0, len(packs) - len(unfilled))
    yield from unfilled


def _of_rows(packs: Steps, rows: Array) -> Steps:
    """Packs of positions in `rows`, as packs of those rows, in the types that are stored."""
    narrow = {name: packs[name].astype(np.int32) for name in ("lengths", "starts")}
    return Steps(packs.offsets, {"rows": rows[packs["rows"]], **narrow})


def _packs_into_steps(job: StrategyInput, windows: Iterable[Steps]) -> Iterator[Steps]:
    size = job.shape.size
    assert size
    first: Steps | None = None  # The first step's packs, for a tail that repeats.
    waiting: list[Steps] = []  # Packs that are too few for a step, and open the next one.
    for window in windows:
        packs = Steps.join([*waiting, window]) if waiting else window
        whole = len(packs) // size * size
        if whole:
            ready = packs.part(0, whole)
            if job.is_even:
                ready = _even_out(
                    job, ready, size, has_waited=bool(waiting) or job.options.strategy == "concat"
                )
            first = first or ready.take(np.arange(size))
            yield _group_packs(ready, size)
        waiting = [packs.part(whole, len(packs))] if whole < len(packs) else []
    if waiting and job.tail == "repeat":
        first = first or waiting[0]
        waiting.append(first.take(np.arange(size - len(waiting[0])) % len(first)))
    if waiting and job.tail != "drop":
        yield _group_packs(Steps.join(waiting), size)


def _group_packs(packs: Steps, size: int) -> Steps:
    numbers = np.repeat(np.arange(len(packs), dtype=np.int32) % size, np.diff(packs.offsets))
    return Steps(packs.offsets[borders_every(size, len(packs))], packs.columns | {"packs": numbers})


def _even_out(job: StrategyInput, packs: Steps, size: int, *, has_waited: bool) -> Steps:
    """The same packs, in an order in which each `size` of them hold nearly the same amount of each source."""
    table, count = job.table, len(job.table.source_names)
    assert table.sources is not None
    # Rows that have waited from before a barrier must stay in the first step, so that step is not dealt.
    fixed = size if has_waited and job.barriers else 0
    free = packs.part(fixed, len(packs))
    if not len(free):
        return packs
    sizes = entry_amounts(free, table.unit, table.lengths, table.amounts)
    shares = Steps(free.offsets, {"sources": table.sources[free["rows"]], "amounts": sizes})
    blocks = -(-len(free) // max(_DEALT_CELLS // count, _FEWEST_DEALT_STEPS * size))
    if blocks == 1 or len(free) <= _MOST_STEPS_DEALT_WHOLE * size:
        steps = _deal_packs(shares, count, size)
    else:
        # Sorted by the source of their largest entry, and taken at a stride, packs give similar blocks.
        largest = np.maximum.reduceat(sizes.astype(np.int64) * count + shares["sources"], free.offsets[:-1])
        alike = np.lexsort((largest, largest % count)).reshape(size, -1)  # [size, steps]
        parts = (alike[:, block::blocks].ravel() for block in range(blocks))
        steps = np.concatenate([part[_deal_packs(shares.take(part), count, size)] for part in parts])
    # Ranks take a step's packs in runs, and must not each get one source.
    steps = steps[:, permutation(stream(job.key, "rounds"), size)]
    steps = steps[permutation(stream(job.key, "even", int(packs["rows"][0])), len(steps))]
    return packs.take(np.append(np.arange(fixed), fixed + steps))


def _deal_packs(packs: Steps, sources: int, size: int) -> Ints:
    """The packs of each step, as [steps, size]. Their entries have `sources` and `amounts`.

    Packs are sorted so that alike ones lie together, and dealt in rounds of one to each step. Within a round,
    the packs that have most of a source go to the steps that have least of it so far.
    """
    cells = packs.step_of_entries() * sources + packs["sources"]
    amounts = np.bincount(cells, packs["amounts"], len(packs) * sources).astype(np.int64).reshape(-1, sources)
    rounds = np.lexsort((-amounts.max(axis=1), amounts.argmax(axis=1))).reshape(size, -1)
    held = np.zeros((rounds.shape[1], sources), np.int64)  # [steps, sources]
    # The rounds whose packs differ most come first, so that the others can make up for them.
    spreads = np.ptp(amounts[rounds], axis=1)  # [rounds, sources]
    for number in np.argsort(-spreads.max(axis=1), kind="stable"):
        source, dealt = spreads[number].argmax(), rounds[number]
        neediest = np.argsort(held[:, source], kind="stable")
        dealt[neediest] = dealt[np.argsort(-amounts[dealt, source], kind="stable")]
        held += amounts[dealt]
    return np.transpose(rounds)


# `balanced` plans as `random` does. They differ in how a step is shared among the ranks: see sharding.py.
STRATEGIES: dict[str, Callable[[StrategyInput], Iterator[Steps]]] = {
    "random": in_order,
    "balanced": in_order,
    "bins": by_length,
    "pack": in_packs,
    "concat": end_to_end,
}


def _by_source(job: StrategyInput, plan: Callable[[StrategyInput], Iterator[Steps]]) -> Iterator[Steps]:
    """Each source is planned alone, and its steps fall where its rows lay in the mixture."""
    assert job.table.sources is not None
    runs, places = [], []
    for source, at in groups(job.table.sources[job.order]):
        own = replace(job, order=job.order[at], key=stream(job.key, job.table.source_names[source]))
        found = list(plan(own))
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
            yield Steps.join([*waiting, run.part(0, cut)]) if waiting else run.part(0, cut)
            run, waiting, room = run.part(cut, len(run)), [], SHARD_ENTRIES
        if len(run):
            waiting.append(run)
            room -= int(run.offsets[-1])
    if waiting:
        yield Steps.join(waiting)
