"""Columns that travel with a shard and are no part of its rows, or of the dataset's identity.

They are a second Arrow stream after the shard's own. Readers stop at the end of the first stream, so only
those who ask pay for them, and the shard's size and SHA-256 cover them wherever it is copied.

A shard of conversations has two: `prompt` and `rest`, the plain text of each document. Ids can't give that
back, since a chat template may print a system prompt or a tool list inside a user's turn.
"""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from mixprep.errors import DataError
from mixprep.ragged import to_binary

PlainText = tuple[str, str]
"""What a row says, with no system prompt, tool definitions or markup: its prompt, and all after that."""


def text_columns(texts: Sequence[PlainText]) -> pa.RecordBatch:
    """The columns `prompt` and `rest`."""
    columns = {
        name: to_binary([text[part].encode("utf-8", "replace") for text in texts]).view(pa.large_string())
        for part, name in enumerate(("prompt", "rest"))
    }
    return pa.record_batch(columns)


def encode_side_columns(batch: pa.RecordBatch) -> pa.Buffer:
    """The bytes to write after a shard's stream. `batch` has a row for each of the shard's."""
    # A negative level trades a little size for the speed that tokenizing needs.
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", -3), use_threads=False)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def read_side_columns(path: Path) -> pa.RecordBatch | None:
    """The side columns of the shard at `path`, or None if it has none."""
    try:
        with pa.memory_map(str(path)) as file:
            pa.ipc.open_stream(file).read_all()
            if file.tell() == file.size():
                return None
            options = pa.ipc.IpcReadOptions(use_threads=False)
            batch = pa.ipc.open_stream(file, options=options).read_next_batch()
        batch.validate(full=True)
    except (pa.ArrowException, OSError, StopIteration) as error:
        raise DataError(
            f"{path} is damaged: {error}. Restore it, or build again with --overwrite."
        ) from error
    return batch
