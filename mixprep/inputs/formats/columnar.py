"""Parquet and Arrow."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mixprep.arrow_types import from_arrow
from mixprep.errors import DataError
from mixprep.inputs.rows import Chunk, RawRows, ReadSettings
from mixprep.ragged import to_arrow

# Few enough that rows which were stored once in a dictionary can't fill the memory.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ColumnarChunk(Chunk):
    name: str
    table: pa.RecordBatch
    first_row: int

    def parse(self, reading: ReadSettings) -> RawRows:
        table, limit = self.table, reading.options.max_row_bytes
        numbers = np.arange(len(table)) + self.first_row
        large = []
        if table.nbytes > limit:
            fits = np.array([table.slice(row, 1).nbytes <= limit for row in range(len(table))])
            large = [reading.too_large(self.name, row, unit="row") for row in numbers[~fits].tolist()]
            table, numbers = table.take(to_arrow(np.flatnonzero(fits))), numbers[fits]
        with _reported(self.name):
            used = {name: from_arrow(table[name]) for name in table.schema.names if reading.uses(name)}
        rows = [dict(zip(used, values, strict=True)) for values in zip(*used.values(), strict=True)]
        rows += [{} for _ in range(len(numbers) - len(rows))]
        return RawRows(rows, numbers, large, table)


@contextmanager
def _reported(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise DataError(f"{name} is cut short or damaged ({error}). Fetch the file again.") from error


def _open_parquet(file: Any) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True)


def row_group_runs(file: Any, name: str, reading: ReadSettings) -> Iterator[tuple[int, int, int, float]]:
    """Runs of row groups of about a shard's size: first, end, the rows before, and the share of the rows."""
    with _reported(name):
        metadata = _open_parquet(file).metadata
    start = before = rows = size = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if size >= reading.options.shard_bytes or number + 1 == metadata.num_row_groups:
            yield start, number + 1, before, rows / max(metadata.num_rows, 1)
            start, before, rows, size = number + 1, before + rows, 0, 0


def cut_parquet(
    file: Any, name: str, reading: ReadSettings, groups: range | None, before: int
) -> Iterator[Chunk]:
    with _reported(name):
        parquet = _open_parquet(file)
        names = [column for column in parquet.schema_arrow.names if reading.needs(column)]
        groups = range(parquet.num_row_groups) if groups is None else groups
        first = before + 1
        for group in map(parquet.metadata.row_group, groups):
            columns = [group.column(number) for number in range(group.num_columns)]
            size = sum(c.total_uncompressed_size for c in columns if c.path_in_schema.split(".")[0] in names)
            if size > 2 * reading.options.max_row_bytes * max(group.num_rows, 1):
                reading.too_large(name, first, unit="row", fatal=True)
            first += group.num_rows
        batches = parquet.iter_batches(_ROWS_AT_ONCE, list(groups), names, use_threads=False)
        yield from _regroup(batches, name, reading, before)


def cut_arrow(stream: Any, name: str, reading: ReadSettings) -> Iterator[Chunk]:
    with _reported(name):
        # An Arrow file is a stream between a mark and a footer.
        if stream.peek(6).startswith(b"ARROW1"):
            stream.read(8)
            while stream.peek(1).startswith(b"\0"):
                stream.read(1)
        reader = pa.ipc.open_stream(stream)
        names = [column for column in reader.schema.names if reading.needs(column)]
        steps = ((batch.select(names), range(0, len(batch), _ROWS_AT_ONCE)) for batch in reader)
        slices = (batch.slice(start, _ROWS_AT_ONCE) for batch, starts in steps for start in starts)
        yield from _regroup(slices, name, reading, 0)


def _regroup(
    batches: Iterable[pa.RecordBatch], name: str, reading: ReadSettings, before: int
) -> Iterator[Chunk]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= reading.options.shard_bytes:
            yield ColumnarChunk(name, pa.concat_batches(held), before + 1)
            held, size, before = [], 0, before + sum(map(len, held))
    if held:
        yield ColumnarChunk(name, pa.concat_batches(held), before + 1)
