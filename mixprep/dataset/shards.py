"""One shard: an uncompressed Arrow stream that holds one record batch."""

import hashlib
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import IGNORE, count_tokens
from mixprep.dataset.identity import hash_batch
from mixprep.dataset.manifest import Kind, Shard
from mixprep.dataset.provenance import Tally
from mixprep.dataset.side_columns import encode_side_columns
from mixprep.errors import DataError
from mixprep.ragged import Ints, Mask, Ragged, to_numpy
from mixprep.storage.folder import Folder

# Annotations: arrays in the batch's metadata. Unlike columns, they are no part of a dataset's identity.
_ORIGINS, _CONTINUED = "origins", "continued"


class BufferList(list[Any]):
    """A file that only collects the buffers written to it, which saves copying a shard."""

    closed = False
    write = list.append


def write_arrow(
    folder: Folder,
    stem: str,
    batch: pa.RecordBatch,
    metadata: dict[bytes, bytes] | None = None,
    side_columns: pa.RecordBatch | None = None,
) -> tuple[str, int, str]:
    """Writes `batch` as STEM-HASH.arrow, and returns that name, its size and its SHA-256.

    With the hash in the name, a new file never replaces one that a live manifest points to.
    """
    parts = BufferList()
    with pa.ipc.new_stream(pa.PythonFile(parts, mode="w"), batch.schema) as writer:
        writer.write_batch(batch, custom_metadata=metadata)
    if side_columns is not None:
        parts.append(encode_side_columns(side_columns))
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    name = f"{stem}-{hasher.hexdigest()[:12]}.arrow"
    folder.write(name, parts)
    return name, sum(len(part) for part in parts), hasher.hexdigest()


def pack_numbers(values: Ints) -> bytes:
    """`values` as compressed differences, which is small for line numbers and offsets."""
    return zlib.compress(np.diff(values, prepend=0).astype("<i8").tobytes(), 1)


def unpack_numbers(data: bytes) -> Ints:
    return np.cumsum(np.frombuffer(zlib.decompress(data), "<i8"))


def write_shard(
    folder: Folder,
    split: str,
    label: str,
    batch: pa.RecordBatch,
    kind: Kind,
    *,
    input: int | None = None,
    origins: Ints | None = None,
    documents: Ints | None = None,
    side_columns: pa.RecordBatch | None = None,
) -> Shard:
    """Writes rows of a dataset, and returns their entry for the manifest. `label` sorts the shards.

    `origins` is each row's line in its input. `documents` has a number for each row, which is equal for
    the consecutive rows that were made from one input row.
    """
    arrays = {}
    if origins is not None:
        arrays[_ORIGINS] = origins
    if documents is not None:
        arrays[_CONTINUED] = np.flatnonzero(documents[1:] == documents[:-1]) + 1
    metadata = {f"mixprep.{name}".encode(): pack_numbers(values) for name, values in arrays.items()}
    name, size, sha256 = write_arrow(folder, f"{split}/data-{label}", batch, metadata or None, side_columns)
    tokens, trained = count_tokens(batch, kind)
    starts = _trained_starts(batch) if kind != "raw" and "labels" in batch.schema.names else None
    return Shard(name, len(batch), size, sha256, hash_batch(batch, kind), tokens, trained, input, starts)


def _trained_starts(batch: pa.RecordBatch) -> int:
    trained, labels = to_numpy(batch["trained_length"]), Ragged.from_arrow(batch["labels"])
    partly = (trained > 0) & (trained < labels.lengths)
    return int(np.count_nonzero(labels.values[labels.offsets[:-1][partly]] != IGNORE))


def _open(path: Path) -> Any:
    try:
        # The mapping outlives the descriptor, so any number of shards can be open.
        with pa.memory_map(str(path)) as file:
            buffer = file.read_buffer()
        return pa.ipc.open_stream(buffer).read_next_batch_with_custom_metadata()
    except (pa.ArrowException, OSError, StopIteration) as error:
        raise DataError(
            f"{path} is damaged: {error}. Restore it, or build again with --overwrite."
        ) from error


def read_arrow(path: Path) -> pa.RecordBatch:
    """The file's rows, memory-mapped."""
    return _open(path).batch


def read_annotation(path: Path, name: str) -> Ints | None:
    """The array that was stored with the shard under `name`, or None if there is none."""
    metadata, key = _open(path).custom_metadata, f"mixprep.{name}".encode()
    return unpack_numbers(metadata[key]) if metadata and key in metadata else None


def read_origins(path: Path) -> Ints | None:
    """Each row's line in the input that `Shard.input` names."""
    return read_annotation(path, _ORIGINS)


def read_document_starts(path: Path, tally: Tally) -> Mask:
    """For each row of a shard, whether it starts a document. `tally` is that of the shard's split.

    A document is what one input row became: the pieces of a long text, or a row for each turn of a chat.
    Its rows are consecutive, and lie in one shard.
    """
    batch, continued = read_arrow(path), read_annotation(path, _CONTINUED)
    starts = np.ones(len(batch), bool)
    if continued is not None:
        starts[continued] = False
    elif tally.counts.get("split_documents") and (lines := read_origins(path)) is not None:
        # Older shards have only the lines, which rows of a JSON array may share. A piece follows a full row.
        lengths = to_numpy(batch["length"])
        starts[1:] = (lines[1:] != lines[:-1]) | (lengths[:-1] < lengths.max())
    return starts
