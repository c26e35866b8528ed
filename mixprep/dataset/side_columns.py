"""Columns that travel with a shard and are no part of its rows, or of the dataset's identity.

They are a second Arrow stream after the shard's own. Readers stop at the end of the first stream, so only
those who ask pay for them, and the shard's size and checksum cover them wherever it is copied.

A shard of conversations has `prompt`, `rest` and `system`: the plain text of each document. Ids can't give
that back, since a chat template may print a system prompt or a tool list inside a user's turn. Shards of
earlier releases have only the first two, and no `TURN_BORDER` in them.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from mixprep.dataset.arrow_streams import encode_stream, refusing_damage
from mixprep.ragged import to_binary

_STREAM_START = b"\xff\xff\xff\xff"

PlainText = tuple[str, str, str]
"""What a row says, with no markup: its prompt, all after that, and its system prompt with the tools."""

TURN_BORDER = "\x1e"
"""It stands between two turns within the prompt or the rest. Like a space, it is no part of any word."""

_NAMES = ("prompt", "rest", "system")


def of_text(text: str) -> PlainText:
    """That of a row which is one text, with no prompt."""
    return "", text, ""


NO_TEXT = of_text("")


def text_columns(texts: Sequence[PlainText]) -> pa.RecordBatch:
    columns = {
        name: to_binary(text[part].encode("utf-8", "replace") for text in texts).view(pa.large_string())
        for part, name in enumerate(_NAMES)
    }
    return pa.record_batch(columns)


def texts_in(columns: pa.RecordBatch) -> list[PlainText]:
    """The reverse of `text_columns`."""
    stored = columns.schema.names
    parts = (columns[name].to_pylist() if name in stored else [""] * len(columns) for name in _NAMES)
    return list(zip(*parts, strict=True))


def encode_side_columns(batch: pa.RecordBatch) -> Iterator[Any]:
    """The buffers to write after a shard's stream. `batch` has a row for each of the shard's."""
    # A negative level trades a little size for the speed that tokenizing needs.
    return encode_stream(batch.schema, [batch], compression=pa.Codec("zstd", -3))


def side_columns_in(shard: pa.NativeFile) -> pa.RecordBatch | None:
    """None if the shard has none."""
    pa.ipc.open_stream(shard).read_all()
    # What follows may also be the keys, or nothing.
    if shard.read_at(len(_STREAM_START), shard.tell()) != _STREAM_START:
        return None
    batch = pa.ipc.open_stream(shard, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
    batch.validate(full=True)
    return batch


def read_side_columns(path: Path) -> pa.RecordBatch | None:
    """The side columns of the shard at `path`, or None if it has none."""
    with refusing_damage(path), pa.memory_map(str(path)) as file:
        return side_columns_in(file)
