"""Rows of different lengths as one flat array with offsets."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def offsets_of(lengths: ArrayLike) -> Ints:
    """Where each row starts, and the last one ends: [2, 1] gives [0, 2, 3]."""
    lengths = np.asarray(lengths, dtype=np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Array, counts: Array) -> Ints:
    """`counts[i]` numbers from `starts[i]` on, for each i, end to end: [5, 9], [2, 1] gives [5, 6, 9]."""
    offsets = offsets_of(counts)
    numbers: Ints = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
    return numbers


def true_runs(mask: Mask) -> tuple[Ints, Ints]:
    """Where each run of True starts and stops. A loss mask has far fewer runs than values."""
    padded = np.concatenate([[False], mask, [False]])
    changes = np.flatnonzero(padded[1:] != padded[:-1])
    return changes[::2], changes[1::2]


def sparse_positions(mask: Mask) -> Ints:
    """`np.flatnonzero`, but quicker where few values are true, since it looks at eight at a time."""
    whole = len(mask) - len(mask) % 8
    words = np.flatnonzero(mask[:whole].view(np.uint64) != 0)
    within = np.flatnonzero(mask[:whole].view(np.uint64)[words].view(np.bool_))
    return np.append(words[within >> 3] * 8 + (within & 7), np.flatnonzero(mask[whole:]) + whole)


# pyarrow's own conversions import pandas, which costs each process a quarter of a second and 40 MB. These
# keep it out of the reader, and out of workers that store only tokens.


def to_numpy(array: pa.Array) -> Array:
    """A view of a numeric Arrow array with no nulls."""
    if not len(array):
        return np.empty(0, _dtype(array.type))
    return np.frombuffer(array.buffers()[1], _dtype(array.type), len(array) + array.offset)[array.offset :]


def to_arrow(values: Array) -> pa.Array:
    """A view of a numeric NumPy array."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_binary(items: Iterable[bytes]) -> pa.Array:
    rows = Ragged.from_buffers(items, np.uint8)
    buffers = [None, pa.py_buffer(rows.offsets), pa.py_buffer(rows.values)]
    return pa.Array.from_buffers(pa.large_binary(), len(rows), buffers)


def to_strings(texts: Iterable[str]) -> pa.Array:
    """For names and messages. The bytes of a file's name that are no UTF-8 are spelled out."""
    return to_binary(text.encode("utf-8", "backslashreplace") for text in texts).cast(pa.string())


def take_texts(choices: Iterable[str], positions: Array) -> pa.Array:
    """An Arrow column with `choices[position]` for each position."""
    return to_strings(choices).take(to_arrow(positions))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _dtype(kind: pa.DataType) -> np.dtype[Any]:
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.byte_width}")


@dataclass(frozen=True)
class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. Offsets run from 0 to `len(values)`."""

    values: Array
    offsets: Ints

    @staticmethod
    def from_lists(rows: Sequence[Iterable[int]], dtype: DTypeLike = np.uint32) -> "Ragged":
        lists = [list(row) for row in rows]
        return Ragged(np.fromiter(chain.from_iterable(lists), dtype), offsets_of([len(row) for row in lists]))

    @staticmethod
    def from_arrays(rows: Sequence[Array], dtype: DTypeLike = np.uint32) -> "Ragged":
        values = np.concatenate(rows, dtype=dtype, casting="unsafe") if rows else np.empty(0, dtype)
        return Ragged(values, offsets_of([len(row) for row in rows]))

    @staticmethod
    def from_buffers(rows: Iterable[Any], dtype: DTypeLike) -> "Ragged":
        """From bytes or arrays that hold `dtype`.

        Give an iterator that makes each row as it is asked for. The row is then copied while it is still in
        the processor's cache, which takes half the time of joining a list.
        """
        joined = io.BytesIO()
        offsets = offsets_of(list(map(joined.write, rows)))
        values = np.frombuffer(joined.getbuffer(), dtype)
        return Ragged(values, offsets // values.itemsize)

    @staticmethod
    def from_matrix(matrix: Array) -> "Ragged":
        return Ragged(matrix.reshape(-1), np.arange(len(matrix) + 1) * matrix.shape[1])

    @staticmethod
    def from_arrow(array: pa.Array | pa.ChunkedArray) -> "Ragged":
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        if not len(array):
            return Ragged(np.empty(0, _dtype(array.type.value_type)), np.zeros(1, np.int64))
        offsets = to_numpy(array.offsets).astype(np.int64, copy=False)
        values = to_numpy(array.values)[offsets[0] : offsets[-1]]
        return Ragged(values, offsets - offsets[0] if offsets[0] else offsets)

    def to_arrow(self, dtype: DTypeLike | None = None) -> pa.Array:
        values = self.values if dtype is None else self.values.astype(dtype, copy=False)
        return pa.LargeListArray.from_arrays(to_arrow(self.offsets), to_arrow(values))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def slices(self, starts: Ints, stops: Ints) -> "Ragged":
        """One row for each range of `values`."""
        values = self.values
        rows = [values[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
        return Ragged(np.concatenate(rows) if rows else values[:0], offsets_of(stops - starts))

    def take(self, rows: Ints) -> "Ragged":
        return self.slices(self.offsets[rows], self.offsets[rows + 1])

    def cut(self, limit: int | Ints) -> "Ragged":
        """The first `limit` values of each row."""
        if (self.lengths <= limit).all():
            return self
        return self.slices(self.offsets[:-1], np.minimum(self.offsets[1:], self.offsets[:-1] + limit))

    def replace(self, rows: Ints, others: "Ragged") -> "Ragged":
        """A copy in which `rows` hold the rows of `others`."""
        starts, stops = self.offsets[:-1].copy(), self.offsets[1:].copy()
        starts[rows], stops[rows] = (
            others.offsets[:-1] + len(self.values),
            others.offsets[1:] + len(self.values),
        )
        return Ragged(np.concatenate([self.values, others.values]), self.offsets).slices(starts, stops)

    def join(self, other: "Ragged") -> "Ragged":
        """Each row, followed by that row of `other`."""
        offsets = self.offsets + other.offsets
        joined = Ragged(np.empty(offsets[-1], self.values.dtype), offsets)
        mine = joined.leading(self.lengths)
        joined.values[mine], joined.values[~mine] = self.values, other.values
        return joined

    def wrap(self, prefix: Sequence[int], suffix: Sequence[int]) -> "Ragged":
        """Each row between `prefix` and `suffix`."""
        if not prefix and not suffix:
            return self
        borders = np.stack([self.offsets[:-1]] * len(prefix) + [self.offsets[1:]] * len(suffix), axis=1)
        values = np.insert(self.values, borders.reshape(-1), np.tile([*prefix, *suffix], len(self)))
        return Ragged(values, offsets_of(self.lengths + len(prefix) + len(suffix)))

    def leading(self, counts: Ints) -> Mask:
        """A mask over `values`, true for the first `counts[i]` of row `i`."""
        runs = np.stack([counts, self.lengths - counts], axis=1).reshape(-1)
        return np.repeat(np.tile([True, False], len(self)), runs)

    def count(self, mask: Mask) -> Ints:
        """How many values of each row `mask` marks."""
        starts, stops = true_runs(mask)
        # Before an offset lie all runs that have stopped, and perhaps the first part of the next.
        stopped = np.searchsorted(stops, self.offsets, "right")
        begun = np.maximum(self.offsets - np.append(starts, len(mask))[stopped], 0)
        counts: Ints = np.diff(offsets_of(stops - starts)[stopped] + begun)
        return counts

    def padded(self, width: int, fill: int, dtype: DTypeLike, *, left: bool = False) -> Array:
        """A matrix of [rows, width]. No row may be longer than `width`."""
        lengths = self.lengths
        runs = np.stack([width - lengths, lengths] if left else [lengths, width - lengths], axis=1)
        filled = np.repeat(np.tile([not left, left], len(self)), runs.reshape(-1))
        matrix = np.full(len(self) * width, fill, dtype)
        matrix[filled] = self.values.astype(dtype, copy=False)
        return matrix.reshape(len(self), width)

    def common_prefix(self, other: "Ragged") -> Ints:
        """For each row, how many leading values it shares with that row of `other`."""
        shared = np.minimum(self.lengths, other.lengths)
        mine, theirs = self.cut(shared), other.cut(shared)
        differences = np.append(np.flatnonzero(mine.values != theirs.values), len(mine.values))
        first = differences[np.searchsorted(differences, mine.offsets[:-1])]
        return np.asarray(np.minimum(first - mine.offsets[:-1], shared))
