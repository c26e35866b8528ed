"""Parquet files as the Hub wants them, which read back with the very types that were written."""

import base64
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mixprep.dataset.shards import BufferList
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


def decode_parquet(path: Path) -> Iterator[pa.RecordBatch]:
    """The batches that `encode_parquet` was given."""
    with pq.ParquetFile(path) as file:
        # Parquet has fewer types than Arrow: a time in seconds, for one, reads as milliseconds.
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(file.metadata.metadata[b"ARROW:schema"])))
        for number in range(file.num_row_groups):
            group = file.read_row_group(number, use_threads=False).cast(schema)
            yield pa.concat_batches(group.to_batches())
