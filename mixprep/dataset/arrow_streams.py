"""Arrow's stream format, in which shards, indexes, the ledger and cached results are all stored."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from mixprep.errors import RESTORE, DataError

Annotations = dict[bytes, bytes]
"""Metadata of a batch, which readers of Arrow pass over."""


class BufferList(list[Any]):
    """A file that only collects the buffers written to it, which saves copying a shard."""

    closed = False
    write = list.append


def encode_stream(
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    annotations: Annotations | None = None,
    compression: "pa.Codec | str | None" = None,
) -> Iterator[Any]:
    """The buffers of a stream, a batch at a time. Unless they are compressed, they are the batch's own."""
    written, options = BufferList(), pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(pa.PythonFile(written, mode="w"), schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch, custom_metadata=annotations or None)
            yield from written
            written.clear()
    yield from written


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Turns what goes wrong while the block parses a stored file into an error that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, StopIteration, KeyError, ValueError) as error:
        raise DataError(f"{path} is damaged: {error}. {RESTORE}") from error


def map_file(path: Path) -> pa.Buffer:
    # The mapping outlives the descriptor, so any number of shards can be open.
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def read_annotated(path: Path) -> tuple[pa.RecordBatch, Annotations]:
    """The first batch of a file, memory-mapped."""
    with refusing_damage(path):
        batch, annotations = pa.ipc.open_stream(map_file(path)).read_next_batch_with_custom_metadata()
    return batch, annotations or {}


def read_arrow(path: Path) -> pa.RecordBatch:
    return read_annotated(path)[0]
