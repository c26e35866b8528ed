"""One shard: an uncompressed Arrow stream that holds one record batch."""

import hashlib
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import count_tokens
from mixprep.dataset.identity import hash_batch
from mixprep.dataset.manifest import Kind, Shard
from mixprep.errors import DataError
from mixprep.ragged import Ints
from mixprep.storage.folder import Folder

_ORIGINS = b"mixprep.origins"


class BufferList(list[Any]):
    """A file that only collects the buffers written to it, which saves copying a shard."""

    closed = False
    write = list.append


def write_arrow(
    folder: Folder, stem: str, batch: pa.RecordBatch, metadata: dict[bytes, bytes] | None = None
) -> tuple[str, int, str]:
    """Writes `batch` as STEM-HASH.arrow, and returns that name, its size and its SHA-256.

    With the hash in the name, a new file never replaces one that a live manifest points to.
    """
    parts = BufferList()
    with pa.ipc.new_stream(pa.PythonFile(parts, mode="w"), batch.schema) as writer:
        writer.write_batch(batch, custom_metadata=metadata)
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    name = f"{stem}-{hasher.hexdigest()[:12]}.arrow"
    folder.write(name, parts)
    return name, sum(len(part) for part in parts), hasher.hexdigest()


def write_shard(
    folder: Folder,
    split: str,
    label: str,
    batch: pa.RecordBatch,
    kind: Kind,
    *,
    input: int | None = None,
    origins: Ints | None = None,
) -> Shard:
    """Writes rows of a dataset. `label` sorts the shards; `origins` is each row's line in its input."""
    metadata = None
    if origins is not None:
        metadata = {_ORIGINS: zlib.compress(np.diff(origins, prepend=0).astype("<i8").tobytes())}
    name, size, sha256 = write_arrow(folder, f"{split}/data-{label}", batch, metadata)
    tokens, trained = (0, 0) if kind == "raw" else count_tokens(batch)
    return Shard(name, len(batch), size, sha256, hash_batch(batch, kind), tokens, trained, input)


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


def read_origins(path: Path) -> Ints | None:
    metadata = _open(path).custom_metadata
    if not metadata or _ORIGINS not in metadata:
        return None
    return np.cumsum(np.frombuffer(zlib.decompress(metadata[_ORIGINS]), "<i8"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_size(path: Path, expected: int) -> None:
    """Refuses a file that is missing, cut short or grown."""
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise DataError(f"{path} is missing. Restore it, or build again with --overwrite.") from None
    if size != expected:
        raise DataError(
            f"{path} is damaged: it has {size:,} bytes and should have {expected:,}. "
            "Restore it, or build again with --overwrite."
        )
