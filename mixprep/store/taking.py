"""Taking rows from Arrow batches."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from mixprep.ragged import Array, Ints, to_arrow, to_numpy


def groups(keys: Array) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, in ascending order, with the positions that hold it."""
    if len(keys):
        # NumPy sorts 16-bit keys by radix.
        order = np.argsort(keys.astype(np.uint16) if keys.max() < 1 << 16 else keys, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[positions[0]]), positions


def take_rows(batch: pa.RecordBatch, positions: Ints) -> pa.RecordBatch:
    """As `batch.take`, which would copy a list of ids one id at a time, through an index of each."""
    indices = to_arrow(positions)
    return pa.RecordBatch.from_arrays(
        [_take(column, indices) for column in batch.columns], schema=batch.schema
    )


def _take(column: pa.Array, indices: pa.Array) -> pa.Array:
    kind = column.type
    ids = pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type)
    if not ids or column.null_count or column.values.null_count:
        return column.take(indices)
    if len(indices) * len(column.values) <= len(column) ** 2:
        # Fewer ids are wanted than there are offsets to convert.
        return column.take(indices)
    # Each row is copied whole, as bytes.
    values, width = to_numpy(column.values), kind.value_type.byte_width
    buffers = [None, pa.py_buffer(to_numpy(column.offsets) * width), pa.py_buffer(values)]
    _, borders, data = pa.Array.from_buffers(pa.large_binary(), len(column), buffers).take(indices).buffers()
    offsets = np.frombuffer(borders, np.int64, len(indices) + 1) // width
    taken = to_arrow(np.frombuffer(data, values.dtype, offsets[-1]))
    return pa.LargeListArray.from_arrays(to_arrow(offsets), taken, type=kind)


def restore_order(parts: Sequence[pa.RecordBatch], positions: Sequence[Ints]) -> pa.RecordBatch:
    """The rows of `parts`, each moved to its entry of `positions`."""
    if len(parts) == 1:
        return parts[0]
    joined = np.concatenate(positions)
    order = np.empty_like(joined)
    order[joined] = np.arange(len(joined))
    return take_rows(pa.concat_batches(parts), order)
