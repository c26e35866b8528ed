"""The order of the train split: sources are interleaved so that every prefix holds each at its share.

Each row is due at the middle of its own stretch of its source. Two sources are merged by those times, and
the two smallest are always merged first, which bounds every source's error however many there are.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil

import numpy as np
from numpy.typing import NDArray

from mixprep.dataset.index_options import StageShape
from mixprep.dataset.mixture import StageRecord
from mixprep.dataset.split import groups
from mixprep.errors import OptionError
from mixprep.mixing.amounts import Allotment, apportion
from mixprep.mixing.config.keys import MixConfig
from mixprep.mixing.streams import CHUNK_ROWS, SourceStream, chunks, gather, refuse_huge_order
from mixprep.ragged import Array, Ints


@dataclass(frozen=True)
class RowOrder:
    """A split's rows: position `i` holds the next unused entry of `rows[part_of[i]]`."""

    part_of: Array
    rows: list[Array]

    @staticmethod
    def end_to_end(rows: Sequence[Array]) -> "RowOrder":
        parts = np.arange(len(rows), dtype=np.min_scalar_type(len(rows)))
        return RowOrder(np.repeat(parts, [len(taken) for taken in rows]), list(rows))

    def windows(self, size: int) -> Iterator[tuple[slice, list[tuple[int, Ints, Array]]]]:
        """Runs of positions. Each part in a run comes with its places there, and the rows that fill them."""
        used = [0] * len(self.rows)
        for window in (slice(start, start + size) for start in range(0, len(self.part_of), size)):
            members = []
            for part, at in groups(self.part_of[window]):
                members.append((part, at, self.rows[part][used[part] : used[part] + len(at)]))
                used[part] += len(at)
            yield window, members

    def values(self, columns: Sequence[Array]) -> Array:
        """Each position's value, given for each part a column of all the rows in its dataset."""
        values = np.empty(len(self.part_of), columns[0].dtype)
        for window, members in self.windows(CHUNK_ROWS):
            for part, at, rows in members:
                values[window][at] = columns[part].take(rows)
        return values


@dataclass(frozen=True)
class Arrangement:
    train: RowOrder
    stages: list[StageRecord]
    test: list[Array]
    """For each source, the rows that `test_split_size` takes."""


def arrange(config: MixConfig, streams: Sequence[SourceStream], allotment: Allotment) -> Arrangement:
    """Takes each source's rows from its stream, and orders them stage by stage."""
    borders = [[0, *allotment.stops[stream.name]] for stream in streams]
    counts = [stops[-1] for stops in borders]
    refuse_huge_order(sum(counts), "the mixture would have")
    test_counts = _test_counts(config, streams, counts)
    rows_by_stage: list[list[Array]] = []
    stages: list[StageRecord] = []
    orders, test = [], []
    for stage in range(len(borders[0]) - 1):
        rows = [s.take(*stops[stage : stage + 2]) for s, stops in zip(streams, borders, strict=True)]
        # A config with `test_split_size` has one stage.
        test = [own[len(own) - count :] for own, count in zip(rows, test_counts, strict=True)]
        rows = [own[: len(own) - count] for own, count in zip(rows, test_counts, strict=True)]
        rows_by_stage.append(rows)
        orders.append(_stage_order(config, streams, rows))
        start = stages[-1].stop if stages else 0
        amounts = {stream.name: stream.measure(own) for stream, own in zip(streams, rows, strict=True)}
        shape = config.stages[stage].index if config.stages else StageShape()
        stages.append(StageRecord(start=start, stop=start + len(orders[-1]), taken=amounts, index=shape))
    train = RowOrder(_joined(orders), [_joined(own) for own in zip(*rows_by_stage, strict=True)])
    return Arrangement(train, stages, test)


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _stage_order(config: MixConfig, streams: Sequence[SourceStream], rows: Sequence[Array]) -> Array:
    if not config.shuffle:
        return RowOrder.end_to_end(rows).part_of
    counts = [len(own) for own in rows]
    if config.unit == "rows":
        return interleave(counts)
    sizes = (gather(s.candidates.sizes[config.unit], own) for s, own in zip(streams, rows, strict=True))
    return interleave(counts, sizes)


def _test_counts(config: MixConfig, streams: Sequence[SourceStream], counts: Sequence[int]) -> list[int]:
    """How many of each source's rows `test_split_size` moves to the test split."""
    size, total = config.test_split_size, sum(counts)
    if not size:
        return [0] * len(counts)
    wanted = int(size) if size >= 1 else ceil((float(size) if config.rounding == "float" else size) * total)
    if wanted >= total:
        raise OptionError(f"test_split_size takes {wanted:,} rows, and the mixture has {total:,}. Give less.")
    for stream, count in zip(streams, counts, strict=True):
        if stream.config.keeps_order:
            raise OptionError(
                f"test_split_size would take the last rows of {stream.name!r} by its order_by. "
                "Use holdout, which takes them from all over."
            )
        if max(count, stream.size) > stream.candidates.count():
            raise OptionError(
                f"{stream.name!r} repeats rows, so test_split_size would put some on both sides. "
                "Use holdout, which comes before repeating."
            )
    return apportion([Fraction(wanted * count, total) for count in counts], wanted)


@dataclass(frozen=True)
class _Run:
    """The rows of one source, or of several that are merged already."""

    sources: Array
    sizes: Array | None
    """None if rows are what counts."""
    total: int


def interleave(counts: Sequence[int], sizes: Iterable[Array] | None = None) -> Array:
    """The source of each position. With `sizes`, one for each row of each source, shares are by size.

    For example, counts of 1 and 2 give [1, 0, 1].
    """
    source_type = np.min_scalar_type(len(counts))
    each_size: Iterable[Array | None] = [None] * len(counts) if sizes is None else sizes
    heap = []
    for number, (count, own) in enumerate(zip(counts, each_size, strict=True)):
        if count:
            run = _single_run(np.full(count, number, source_type), own)
            heap.append((run.total, number, run))
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, number, first), (_, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (first.total + second.total, number, _merge(first, second, last=not heap)))
    return heap[0][2].sources if heap else np.empty(0, source_type)


def _single_run(sources: Array, sizes: Array | None) -> _Run:
    if sizes is None:
        return _Run(sources, None, len(sources))
    if not sizes.all():
        # A row of size 0 would be due at the same time as its neighbour.
        sizes = np.maximum(sizes, 1)
    return _Run(sources, sizes, int(sizes.sum(dtype=np.int64)))


def _merge(first: _Run, second: _Run, *, last: bool) -> _Run:
    few, many = sorted((first, second), key=lambda run: len(run.sources))
    length, with_sizes = len(few.sources) + len(many.sources), few.sizes is not None and not last
    columns = [(few.sources, many.sources)]
    if few.sizes is not None and many.sizes is not None and with_sizes:
        columns.append((few.sizes, many.sizes))
    merged = [np.empty(length, np.result_type(*pair)) for pair in columns]
    of_many, done = np.ones(length, bool), 0
    for positions in _rows_before(few, many):
        positions += np.arange(done, done + len(positions))
        of_many[positions] = False
        for out, (values, _) in zip(merged, columns, strict=True):
            out[positions] = values[done : done + len(positions)]
        done += len(positions)
    for out, (_, values) in zip(merged, columns, strict=True):
        out[of_many] = values
    return _Run(merged[0], merged[1] if with_sizes else None, few.total + many.total)


def _rows_before(few: _Run, many: _Run) -> Iterator[Ints]:
    """For each row of `few`, how many of `many` are due no later. It comes in chunks."""
    scale = many.total / few.total
    if many.sizes is None:
        yield from ((due * scale + 0.5).astype(np.int64) for due in _middles(few))
        return
    # Both runs are in order, so one walk through the chunks of `many` serves all of `few`.
    later_chunks = _middles(many)
    middles, passed = next(later_chunks), 0
    for due in _middles(few):
        due *= scale
        while due[-1] >= middles[-1]:
            within = int(np.searchsorted(due, middles[-1]))
            yield passed + np.searchsorted(middles, due[:within], side="right")
            due, passed = due[within:], passed + len(middles)
            middles = next(later_chunks, np.array([np.inf]))
        yield passed + np.searchsorted(middles, due, side="right")


def _middles(run: _Run) -> Iterator[NDArray[np.float64]]:
    """Where the middle of each row lies within the run, in chunks."""
    before = 0.0
    for sizes in chunks(run.sources if run.sizes is None else run.sizes):
        if run.sizes is None:
            yield np.arange(before + 0.5, before + len(sizes), dtype=np.float64)
            before += len(sizes)
        else:
            ends = np.cumsum(sizes, dtype=np.float64) + before
            before = ends[-1]
            yield ends - sizes / 2
