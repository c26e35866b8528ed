"""Fetching a remote shard's small columns, such as lengths and hashes, without its tokens."""

import io
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mixprep.dataset.columns import MIXTURE_COLUMNS, TOKEN_COLUMNS

ReadRange = Callable[[int, int], bytes]
"""Gives a file's bytes from one offset up to another."""

SMALL_BYTES = 64
"""A column is small if its rows have at most this many bytes on average."""

# Fetching this much in vain costs less than another request.
_REQUEST_BYTES = 1 << 14


@dataclass(frozen=True)
class SmallColumns:
    batch: pa.RecordBatch
    schema: pa.Schema
    """Of all the shard's columns."""
    annotations: dict[bytes, bytes] | None = None


def _is_small(name: str, size: int, rows: int) -> bool:
    return name not in TOKEN_COLUMNS and (name in MIXTURE_COLUMNS or size <= SMALL_BYTES * rows)


def from_arrow(read: ReadRange, size: int) -> SmallColumns:
    """Of an Arrow stream of `size` bytes that holds one record batch.

    The file is stood in for by memory that is blank at first, and costs nothing until it is written. Once the
    headers are in it, Arrow opens the batch with no copy, and its buffers show which bytes each column needs.
    """
    memory = mmap.mmap(-1, size)
    whole, fetched = pa.py_buffer(memory), 0

    def fetch_up_to(stop: int) -> None:
        nonlocal fetched
        if stop > fetched:
            stop = min(stop + _REQUEST_BYTES, size)
            memory[fetched:stop], fetched = read(fetched, stop), stop

    position, message_type = 0, None
    while message_type != "record batch":
        # A message is four bytes of marker, the size of its header, the header, and a body.
        fetch_up_to(position + 8)
        fetch_up_to(position + 8 + int.from_bytes(memory[position + 4 : position + 8], "little"))
        stream = pa.BufferReader(whole[position:])
        message_type = pa.ipc.read_message(stream).type
        position += stream.tell()
    batch, annotations = pa.ipc.open_stream(whole).read_next_batch_with_custom_metadata()

    names: list[str] = []
    ranges: list[list[int]] = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        buffers = [buffer for buffer in column.buffers() if buffer is not None and buffer.size]
        if _is_small(name, sum(buffer.size for buffer in buffers), len(batch)):
            names.append(name)
            for buffer in buffers:
                start = buffer.address - whole.address
                if not ranges or start > ranges[-1][1] + _REQUEST_BYTES:
                    ranges.append([start, start])
                ranges[-1][1] = start + buffer.size
    for start, stop in ranges:
        memory[start:stop] = read(start, stop)
    return SmallColumns(batch.select(names), batch.schema, dict(annotations) if annotations else None)


def from_parquet(read: ReadRange, size: int) -> SmallColumns:
    """Of a Parquet file of `size` bytes that `encode_parquet` wrote."""
    import pyarrow.parquet as pq

    from mixprep.remote.parquet import written_schema

    with pq.ParquetFile(_RangeFile(read, size), pre_buffer=True) as file:
        schema, metadata = written_schema(file), file.metadata
        sizes = dict.fromkeys(schema.names, 0)
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                path = chunk.path_in_schema
                name = path if path in sizes else next(each for each in sizes if path.startswith(f"{each}."))
                sizes[name] += chunk.total_uncompressed_size
        small = pa.schema(
            field for field in schema if _is_small(field.name, sizes[field.name], metadata.num_rows)
        )
        table = file.read(small.names, use_threads=False).cast(small)
    batches = table.to_batches()
    return SmallColumns(pa.concat_batches(batches) if batches else pa.record_batch([]), schema)


class _RangeFile(io.RawIOBase):
    """A remote file that makes one request for each read."""

    def __init__(self, read: ReadRange, size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        data = self._read(self._position, stop) if stop > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
