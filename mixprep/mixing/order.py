"""The order of the train split: sources are interleaved so that every prefix holds each at its share."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil

import numpy as np
from numpy.typing import NDArray

from mixprep.dataset.mixture import StageRecord
from mixprep.errors import OptionError
from mixprep.mixing.amounts import Allotment, SourceStream, apportion
from mixprep.mixing.config.keys import MixConfig
from mixprep.ragged import Array, Ints

_BYTES_PER_ROW = 12


@dataclass(frozen=True)
class _Stream:
    sources: Array
    sizes: Array | None
    """None if rows are what counts."""
    total: int


def interleave(counts: Sequence[int], sizes: Sequence[Array] | None = None) -> Array:
    """The source of each position. With `sizes`, one for each row of each source, shares are by size."""
    kind, heap = np.min_scalar_type(len(counts)), []
    for number, count in enumerate(counts):
        if count:
            # A row of size 0 would have no deadline of its own.
            own = None if sizes is None else np.maximum(sizes[number], 1)
            total = count if own is None else int(own.sum(dtype=np.int64))
            heap.append((total, number, _Stream(np.full(count, number, kind), own, total)))
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, number, first), (_, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (first.total + second.total, number, _merge(first, second, last=not heap)))
    return heap[0][2].sources if heap else np.empty(0, kind)


def _middles(stream: _Stream) -> NDArray[np.float64]:
    if stream.sizes is None:
        return np.arange(0.5, len(stream.sources))
    middles = np.cumsum(stream.sizes, dtype=np.float64)
    middles *= 2
    middles -= stream.sizes
    middles /= 2
    return middles


def _rows_before(few: _Stream, many: _Stream) -> Ints:
    """For each row of `few`, how many of `many` are due no later."""
    due = _middles(few)
    due *= many.total / few.total
    if many.sizes is not None:
        return np.searchsorted(_middles(many), due, side="right")
    due += 0.5
    return due.astype(np.int64)


def _merge(first: _Stream, second: _Stream, *, last: bool) -> _Stream:
    few, many = sorted((first, second), key=lambda stream: len(stream.sources))
    positions = _rows_before(few, many)
    positions += np.arange(len(positions))
    others = np.ones(len(few.sources) + len(many.sources), bool)
    others[positions] = False

    def woven(of_few: Array, of_many: Array) -> Array:
        merged = np.empty(len(others), np.result_type(of_few, of_many))
        merged[positions], merged[others] = of_few, of_many
        return merged

    sizes = None if last or few.sizes is None or many.sizes is None else woven(few.sizes, many.sizes)
    return _Stream(woven(few.sources, many.sources), sizes, few.total + many.total)


@dataclass(frozen=True)
class RowOrder:
    """A split's rows: position `i` holds the next unused entry of `rows[part_of[i]]`."""

    part_of: Array
    rows: list[Array]

    @staticmethod
    def end_to_end(rows: Sequence[Array]) -> "RowOrder":
        parts = np.arange(len(rows), dtype=np.min_scalar_type(len(rows)))
        return RowOrder(np.repeat(parts, [len(taken) for taken in rows]), list(rows))


@dataclass(frozen=True)
class Arrangement:
    train: RowOrder
    stages: list[StageRecord]
    test: list[Array]
    """For each source, the rows that `test_split_size` takes."""


def arrange(config: MixConfig, supplies: Sequence[SourceStream], allotment: Allotment) -> Arrangement:
    borders = [[0, *allotment.stops[supply.name]] for supply in supplies]
    _check_memory(sum(stops[-1] for stops in borders))
    tested = _test_counts(config, supplies, [stops[-1] for stops in borders])
    taken: list[list[Array]] = []  # [stage][source]
    stages: list[StageRecord] = []
    orders, test = [], []
    for stage in range(len(borders[0]) - 1):
        rows = [
            supply.take(*stops[stage : stage + 2]) for supply, stops in zip(supplies, borders, strict=True)
        ]
        test = [own[len(own) - count :] for own, count in zip(rows, tested, strict=True)]
        rows = [own[: len(own) - count] for own, count in zip(rows, tested, strict=True)]
        taken.append(rows)
        orders.append(_order(config, supplies, rows))
        start = stages[-1].stop if stages else 0
        amounts = {supply.name: supply.measure(own) for supply, own in zip(supplies, rows, strict=True)}
        stages.append(StageRecord(start=start, stop=start + len(orders[-1]), taken=amounts))
    return Arrangement(
        RowOrder(_joined(orders), [_joined(own) for own in zip(*taken, strict=True)]), stages, test
    )


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _order(config: MixConfig, supplies: Sequence[SourceStream], rows: Sequence[Array]) -> Array:
    if not config.shuffle:
        return RowOrder.end_to_end(rows).part_of
    sizes = None
    if config.unit != "rows":
        sizes = [supply.sizes[config.unit][own] for supply, own in zip(supplies, rows, strict=True)]
    return interleave([len(own) for own in rows], sizes)


def _check_memory(rows: int) -> None:
    if rows * _BYTES_PER_ROW > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise OptionError(
            f"the mixture would have {rows:,} rows, and their order alone would not fit in this machine's "
            "memory. Check the amounts, or use a larger machine."
        )


def _test_counts(config: MixConfig, supplies: Sequence[SourceStream], counts: Sequence[int]) -> list[int]:
    size, total = config.test_split_size, sum(counts)
    if not size:
        return [0] * len(counts)
    wanted = int(size) if size >= 1 else ceil((float(size) if config.rounding == "float" else size) * total)
    if wanted >= total:
        raise OptionError(f"test_split_size takes {wanted:,} rows, and the mixture has {total:,}. Give less.")
    for supply, count in zip(supplies, counts, strict=True):
        if max(count, supply.size) > np.count_nonzero(supply.usable):
            raise OptionError(
                f"{supply.name!r} repeats rows, so test_split_size would put some on both sides. "
                "Use holdout, which comes before repeating."
            )
    return apportion([Fraction(wanted * count, total) for count in counts], wanted)
