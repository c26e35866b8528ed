"""One shard: an uncompressed Arrow stream that holds one record batch.

After the stream, where readers of Arrow don't look, come its side columns and then its document keys: eight
bytes for each row, which end the file and so can be mapped or fetched alone.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset import upgrade
from mixprep.dataset.arrow_streams import Annotations, encode_stream, read_annotated
from mixprep.dataset.columns import IGNORE
from mixprep.dataset.identity import Hashes, hash_batch, hash_in_order
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import Shard
from mixprep.dataset.provenance import Tally
from mixprep.dataset.side_columns import encode_side_columns, side_columns_in
from mixprep.ragged import Ints, Mask, Ragged, to_numpy
from mixprep.storage.checksums import QUICK, SHA256, Hash, checksum_of
from mixprep.storage.folder import Folder

# Annotations: arrays in the batch's metadata. Unlike columns, they are no part of a dataset's identity.
_ORIGINS, _CONTINUED = b"mixprep.origins", b"mixprep.continued"
KEY_TYPE = np.dtype("<u8")


@dataclass(frozen=True)
class ShardRows:
    """Rows, and what a shard stores about them outside their identity."""

    batch: pa.RecordBatch
    keys: Hashes | None = None
    """The key of each row's document."""
    lines: Ints | None = None
    """Each row's line in its input."""
    documents: Ints | None = None
    """A number for each row, which is equal for the consecutive rows that a recipe made of one."""
    side_columns: pa.RecordBatch | None = None


def write_arrow(
    folder: Folder,
    stem: str,
    batch: pa.RecordBatch,
    annotations: Annotations | None = None,
    trailer: Sequence[Any] = (),
    hashed_by: Hash = SHA256,
) -> tuple[str, int, str]:
    """Writes `batch`, and then `trailer`, as STEM-HASH.arrow. Returns that name, its size and its checksum.

    With the hash in the name, a new file never replaces one that a live manifest points to.
    """
    parts = [*encode_stream(batch.schema, [batch], annotations), *trailer]
    checksum = checksum_of(parts, hashed_by)
    name = _hashed_name(stem, checksum)
    folder.write(name, parts)
    return name, sum(len(part) for part in parts), checksum


def _hashed_name(stem: str, checksum: str) -> str:
    return f"{stem}-{checksum[:12]}.arrow"


def shard_name(split: str, label: str, checksum: str) -> str:
    """The name that `write_shard` gives."""
    return _hashed_name(f"{split}/data-{label}", checksum)


def pack_numbers(values: Ints) -> bytes:
    """`values` as compressed differences, which is small for line numbers and offsets."""
    return zlib.compress(np.diff(values, prepend=0).astype("<i8").tobytes(), 1)


def unpack_numbers(data: bytes) -> Ints:
    return np.cumsum(np.frombuffer(zlib.decompress(data), "<i8"))


def write_shard(folder: Folder, split: str, label: str, rows: ShardRows, kind: RowKind) -> Shard:
    """Writes rows of a dataset, and returns their entry for the manifest. `label` sorts the shards."""
    batch, arrays = rows.batch, {}
    if rows.lines is not None:
        arrays[_ORIGINS] = rows.lines
    if rows.documents is not None:
        arrays[_CONTINUED] = np.flatnonzero(rows.documents[1:] == rows.documents[:-1]) + 1
    annotations = {name: pack_numbers(values) for name, values in arrays.items()}
    trailer = [] if rows.side_columns is None else list(encode_side_columns(rows.side_columns))
    trailer += [] if rows.keys is None else [pa.py_buffer(rows.keys.astype(KEY_TYPE))]
    name, size, checksum = write_arrow(folder, f"{split}/data-{label}", batch, annotations, trailer, QUICK)
    starts = _trained_starts(batch) if kind.has_tokens and "labels" in batch.schema.names else None
    keys = "" if rows.keys is None else hash_in_order(rows.keys)
    content, counts = hash_batch(batch, kind), kind.count_tokens(batch)
    return Shard(name, len(batch), size, checksum, content, *counts, trained_starts=starts, keys=keys)


def parse_shard(data: bytes) -> ShardRows:
    """All that `write_shard` stored of tokenized rows."""
    batch, annotations = pa.ipc.open_stream(data).read_next_batch_with_custom_metadata()
    lines, continued = unpack_numbers(annotations[_ORIGINS]), unpack_numbers(annotations[_CONTINUED])
    documents = np.cumsum(~np.isin(np.arange(len(batch)), continued), dtype=np.int64)
    return ShardRows(
        batch, keys_in(data, len(batch)), lines, documents, side_columns_in(pa.BufferReader(data))
    )


def keys_in(data: "bytes | pa.Buffer", rows: int) -> Hashes:
    """The keys that end `data`."""
    return np.frombuffer(data, KEY_TYPE, rows, len(data) - rows * KEY_TYPE.itemsize)


def _trained_starts(batch: pa.RecordBatch) -> int:
    trained, labels = to_numpy(batch["trained_length"]), Ragged.from_arrow(batch["labels"])
    partly = (trained > 0) & (trained < labels.lengths)
    return int(np.count_nonzero(labels.values[labels.offsets[:-1][partly]] != IGNORE))


def read_origins(path: Path) -> Ints | None:
    """Each row's line in the input that `Shard.input` names."""
    _, annotations = read_annotated(path)
    return unpack_numbers(annotations[_ORIGINS]) if _ORIGINS in annotations else None


def read_document_starts(path: Path, tally: Tally) -> Mask:
    """For each row of a shard, whether it starts a document. `tally` is that of the shard's split.

    A document is what one input row became: the pieces of a long text, or a row for each turn of a chat.
    Its rows are consecutive, and lie in one shard.
    """
    batch, annotations = read_annotated(path)
    starts = np.ones(len(batch), bool)
    if _CONTINUED in annotations:
        starts[unpack_numbers(annotations[_CONTINUED])] = False
    elif tally.counts.get("split_documents") and _ORIGINS in annotations:
        starts = upgrade.document_starts(unpack_numbers(annotations[_ORIGINS]), to_numpy(batch["length"]))
    return starts
