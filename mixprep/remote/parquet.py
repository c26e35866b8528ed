"""Parquet files as the Hub wants them, which read back with the very types that were written."""

import base64
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mixprep.dataset.arrow_streams import BufferList
from mixprep.dataset.identity import hash_batch, join_content
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import Shard, SplitInfo
from mixprep.dataset.provenance import Tally
from mixprep.errors import DataError


def encode_parquet(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    """The bytes of a file with a row group for each batch."""
    written = BufferList()
    try:
        writer = pq.ParquetWriter(
            pa.PythonFile(written, mode="w"), schema, compression="zstd", write_page_index=True
        )
    except pa.ArrowNotImplementedError as error:
        raise DataError(
            f"Parquet can't hold a column: {error} Export as jsonl, or leave the column out."
        ) from error
    with writer:
        for batch in batches:
            writer.write_batch(batch, row_group_size=len(batch))
            yield from written
            written.clear()
    yield from written


def written_schema(file: pq.ParquetFile) -> pa.Schema:
    """Parquet has fewer types than Arrow: without this, a time in seconds would read as milliseconds."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(file.metadata.metadata[b"ARROW:schema"])))


def decode_parquet(path: Path) -> Iterator[pa.RecordBatch]:
    """The batches that `encode_parquet` was given."""
    with pq.ParquetFile(path) as file:
        schema = written_schema(file)
        for number in range(file.num_row_groups):
            group = file.read_row_group(number, use_threads=False).cast(schema)
            yield pa.concat_batches(group.to_batches())


def read_pushed_shard(path: Path, listed: Shard, kind: RowKind, origin: str) -> Iterator[pa.RecordBatch]:
    """The batches of a pushed Parquet file. After the last, it refuses rows that aren't those `listed`."""
    found = []
    try:
        for batch in decode_parquet(path):
            found.append(Shard("", len(batch), 0, "", hash_batch(batch, kind), *kind.count_tokens(batch)))
            yield batch
    except (pa.ArrowException, KeyError, TypeError) as error:
        raise DataError(f"{origin}/{listed.file} is damaged: it can't be read ({error}).") from error
    total = SplitInfo(found, Tally())
    stated = listed.rows, listed.tokens, listed.trained_tokens, listed.content
    if (total.rows, total.tokens, total.trained_tokens, join_content(found)) != stated:
        raise DataError(f"{origin}/{listed.file} is damaged: its rows differ from the manifest's.")
