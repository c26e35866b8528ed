"""Parquet and Arrow. Only the columns that are needed are read."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mixprep.arrow_types import JSON, from_arrow, holds_json
from mixprep.errors import DataError
from mixprep.inputs.rows import Chunk, RawRows, ReadSettings
from mixprep.ragged import is_list, to_arrow

_MOST_ROWS_AT_ONCE, _MOST_BATCH_BYTES = 256, 256_000_000
# Skipping a row means reading it, and a tiny file can repeat a huge value without end.
_MOST_OVERSIZED_ROWS = 4
_MOST_PAGE_BYTES_HELD = 128_000_000
_TOKEN_LISTS = ("input_ids", "labels", "attention_mask")


@dataclass(frozen=True)
class ColumnarChunk(Chunk):
    name: str
    table: pa.RecordBatch
    first_row: int
    schema: pa.Schema
    """The file's, with the columns that `table` leaves out."""

    def parse(self, reading: ReadSettings) -> RawRows:
        table, limit = self.table, reading.options.max_row_bytes
        numbers = np.arange(len(table)) + self.first_row
        large = []
        if table.nbytes > limit:
            fits = np.array([table.slice(row, 1).nbytes <= limit for row in range(len(table))])
            large = [reading.too_large(self.name, row, unit="row") for row in numbers[~fits].tolist()]
            table, numbers = table.take(to_arrow(np.flatnonzero(fits))), numbers[fits]
        with _reported(self.name):
            used = {
                field.name: from_arrow(table[field.name])
                for field in table.schema
                if _is_used(field, reading)
            }
        rows = [dict(zip(used, values, strict=True)) for values in zip(*used.values(), strict=True)]
        rows += [{} for _ in range(len(numbers) - len(rows))]
        skipped = {field.name: field.type for field in self.schema if field.name not in used}
        return RawRows(rows, numbers, large, table, skipped=skipped)


def _is_used(field: pa.Field, reading: ReadSettings) -> bool:
    """A column that no role names is looked at too, if it could deserve a warning for being unread."""
    if reading.uses(field.name):
        return True
    if field.name in _TOKEN_LISTS or not _is_plain(field.type):
        return False
    item = field.type.value_type if is_list(field.type) else pa.null()
    return reading.reviews_text or field.type == pa.bool_() or pa.types.is_struct(item) or holds_json(item)


def _is_plain(kind: pa.DataType) -> bool:
    """Whether it could be text, messages or flags. Images, times and embeddings could not."""
    types = pa.types
    if types.is_dictionary(kind):
        return _is_plain(kind.value_type)
    if is_list(kind):
        return not types.is_floating(kind.value_type) and _is_plain(kind.value_type)
    if types.is_struct(kind):
        return all(_is_plain(field.type) for field in kind)
    scalars = (pa.null(), pa.bool_(), pa.string(), pa.large_string(), pa.string_view(), JSON)
    return kind in scalars or bool(types.is_integer(kind) or types.is_floating(kind))


def _needed(schema: pa.Schema, reading: ReadSettings) -> list[str]:
    return [field.name for field in schema if _is_used(field, reading) or reading.stores(field.name)]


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
        if size >= reading.options.chunk_bytes or number + 1 == metadata.num_row_groups:
            yield start, number + 1, before, rows / max(metadata.num_rows, 1)
            start, before, rows, size = number + 1, before + rows, 0, 0


def cut_parquet(
    file: Any, name: str, reading: ReadSettings, groups: range | None, before: int
) -> Iterator[Chunk]:
    """Without `groups`, nothing is read ahead, since the caller may want only the file's first rows."""
    chunks = _parquet_chunks(file, name, reading, groups, before)
    return chunks if groups is None else _freeing_huge_pages(chunks)


def _freeing_huge_pages(chunks: Iterator[ColumnarChunk]) -> Iterator[Chunk]:
    """The same chunks. Those of a huge page wait on disk, so that it is freed before they are tokenized.

    pyarrow ends a page only after 1,024 rows, however large they are. It reads a page whole, a dictionary
    page twice over, and holds that memory until the row group ends.
    """
    allocated = pa.total_allocated_bytes()
    first = list(islice(chunks, 1))
    held = pa.total_allocated_bytes() - allocated - sum(chunk.table.nbytes for chunk in first)
    if held > _MOST_PAGE_BYTES_HELD:
        with tempfile.TemporaryFile(prefix="mixprep-") as spool:
            pickle.dump(first.pop(), spool)
            for chunk in chunks:
                pickle.dump(chunk, spool)
                # A group of many such pages, or one that repeats a huge value, must not fill the disk.
                if spool.tell() > 2 * held:
                    break
            pa.default_memory_pool().release_unused()
            end = spool.tell()
            spool.seek(0)
            while spool.tell() < end:
                yield pickle.load(spool)
    elif first:
        yield first.pop()
    yield from chunks


def _parquet_chunks(
    file: Any, name: str, reading: ReadSettings, groups: range | None, before: int
) -> Iterator[ColumnarChunk]:
    with _reported(name):
        parquet = _open_parquet(file)
        groups = range(parquet.num_row_groups) if groups is None else groups
        batches = _parquet_batches(parquet, name, reading, groups, before)
        yield from _regroup(batches, name, reading, before, parquet.schema_arrow)


def _parquet_batches(
    parquet: Any, name: str, reading: ReadSettings, groups: Sequence[int], before: int
) -> Iterator[pa.RecordBatch]:
    """Batches of about a shard's size at most, or of one row."""
    names, options, oversized = _needed(parquet.schema_arrow, reading), reading.options, 0
    for number in groups:
        group = parquet.metadata.row_group(number)
        columns = [group.column(at) for at in range(group.num_columns)]
        columns = [column for column in columns if column.path_in_schema.split(".")[0] in names]
        row_bytes = sum(column.total_uncompressed_size for column in columns) // max(group.num_rows, 1)
        if row_bytes > 2 * options.max_row_bytes:
            reading.too_large(name, before + 1, unit="row", fatal=True)
        # A dictionary stores once what many rows repeat, so a row may be as large as the dictionary.
        most = _MOST_BATCH_BYTES // max(sum(map(_dictionary_bytes, columns)), 1)
        most = min(most, options.chunk_bytes // max(row_bytes, 1), _MOST_ROWS_AT_ONCE)
        for batch in parquet.iter_batches(1, [number], names, use_threads=False):
            row_bytes = batch.nbytes // max(len(batch), 1)
            oversized = oversized + 1 if row_bytes > options.max_row_bytes else 0
            if oversized:
                reading.too_large(name, before + 1, unit="row", fatal=oversized > _MOST_OVERSIZED_ROWS)
            before += len(batch)
            parquet.reader.set_batch_size(max(min(most, options.chunk_bytes // max(row_bytes, 1)), 1))
            yield batch


def _dictionary_bytes(column: Any) -> int:
    """An estimate, for the dictionary once it is unpacked."""
    if not column.has_dictionary_page:
        return 0
    share = (column.data_page_offset - column.dictionary_page_offset) / max(column.total_compressed_size, 1)
    return int(share * column.total_uncompressed_size)


def cut_arrow(stream: Any, name: str, reading: ReadSettings) -> Iterator[Chunk]:
    with _reported(name):
        # An Arrow file is a stream between a mark and a footer.
        if stream.peek(6).startswith(b"ARROW1"):
            stream.read(8)
            while stream.peek(1).startswith(b"\0"):
                stream.read(1)
        reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        names = _needed(reader.schema, reading)
        slices = (part for batch in reader for part in _slices(batch.select(names), reading))
        yield from _regroup(slices, name, reading, 0, reader.schema)


def _slices(batch: pa.RecordBatch, reading: ReadSettings) -> Iterator[pa.RecordBatch]:
    fitting = reading.options.chunk_bytes * len(batch) // max(batch.nbytes, 1)
    rows = int(np.clip(fitting, 1, _MOST_ROWS_AT_ONCE))
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _regroup(
    batches: Iterable[pa.RecordBatch], name: str, reading: ReadSettings, before: int, schema: pa.Schema
) -> Iterator[ColumnarChunk]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= reading.options.chunk_bytes:
            yield ColumnarChunk(name, pa.concat_batches(held), before + 1, schema)
            held, size, before = [], 0, before + sum(map(len, held))
    if held:
        yield ColumnarChunk(name, pa.concat_batches(held), before + 1, schema)
