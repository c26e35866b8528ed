"""Interleaves sources so that every prefix holds each at its share.

Two streams merge by evenly spaced deadlines: a row is due when its stream reaches the row's middle.
Each is then within half a row of its share of every prefix. More streams merge in pairs, the two smallest
first. A source inherits the error of each merge above it, scaled by its share of that stream, and in
such a Huffman tree the streams grow at least as fast as the Fibonacci numbers. So the errors sum to at most
(1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2 < 1.68 rows, or times the longest row, however many sources there are.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixprep.ragged import Array, Ints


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
