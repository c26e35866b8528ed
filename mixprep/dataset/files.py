"""How a dataset's files are read. Here they lie on a local disk; `remote/streaming.py` fetches them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NoReturn, Protocol

import pyarrow as pa

from mixprep.dataset.arrow_streams import map_file, read_arrow
from mixprep.dataset.identity import Hashes
from mixprep.dataset.index_record import RECORD
from mixprep.dataset.manifest import MANIFEST, Shard
from mixprep.dataset.shards import keys_in
from mixprep.errors import RESTORE, DataError
from mixprep.storage.cache import Lease
from mixprep.storage.checksums import has_checksum
from mixprep.storage.folder import Folder
from mixprep.storage.output import WAITING, CommitRecord

INDEX_MARKER = re.compile(rf"index/([^/.][^/]*)/{re.escape(RECORD)}")


class StoredFile(Protocol):
    """A record's entry for a shard of rows, or for a shard of an index."""

    @property
    def file(self) -> str: ...
    @property
    def bytes(self) -> int: ...
    @property
    def checksum(self) -> str: ...


def full_name(stored: StoredFile, under: str) -> str:
    return f"{under}/{stored.file}" if under else stored.file


class DatasetFiles:
    """The files of one dataset. `under` is the subfolder whose record lists a file, such as `index/NAME`.

    `commit` is that of a run that was killed after it wrote the manifest, with some files not yet in place.
    """

    def __init__(self, home: Folder, commit: CommitRecord | None = None) -> None:
        self.home = home
        self._waiting = frozenset(commit.waiting if commit else ())
        self._obsolete = frozenset(commit.obsolete if commit else ())
        self._lease = Lease(home)

    @property
    def cache_limit(self) -> int | None:
        """How many bytes of fetched files may be kept."""
        return None

    def holder(self, stored: StoredFile) -> "DatasetFiles":
        """The files of the folder in which it lies."""
        return self

    def read(self, name: str) -> bytes | None:
        """A record that the manifest doesn't list, such as an index's. None if there is no such file."""
        return None if name in self._obsolete else self.home.read(self._stored_name(name))

    def index_names(self) -> list[str]:
        names = {f"index/{name}" for name in (self.home / "index").sizes()} | self._waiting
        return sorted(found[1] for name in names - self._obsolete if (found := INDEX_MARKER.fullmatch(name)))

    def listed(self, name: str, sha256: str) -> Path:
        """The local path of a file that the manifest lists beside the shards."""
        return self.home.path(self._stored_name(name))

    def path(self, stored: StoredFile, under: str = "") -> Path:
        """The local path of a shard."""
        return self.home.path(full_name(stored, under))

    def header_path(self, shard: Shard) -> Path:
        """A local file with the shard's annotations and its small columns. It may lack the tokens."""
        return self.path(shard)

    def arrow(self, stored: StoredFile, under: str = "") -> pa.RecordBatch:
        """A shard's rows, memory-mapped."""
        path = self.path(stored, under)
        try:
            return read_arrow(path)
        except DataError:
            if not path.exists():
                self.refuse_missing(full_name(stored, under))
            raise

    def schema(self, shard: Shard) -> pa.Schema:
        return self.arrow(shard).schema

    def columns(self, shard: Shard, names: Sequence[str] | None) -> pa.RecordBatch:
        """These columns of a shard, or all."""
        batch = self.arrow(shard)
        return batch if names is None else batch.select(list(names))

    def scan(self, shards: Iterable[Shard], names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        """`columns` of each shard in turn."""
        return (self.columns(shard, names) for shard in shards)

    def keys(self, shard: Shard) -> Hashes:
        """The document keys that a shard stores, memory-mapped."""
        try:
            return keys_in(map_file(self.path(shard)), shard.rows)
        except FileNotFoundError:
            self.refuse_missing(shard.file)

    def fetch(self, shards: Sequence[Shard]) -> None:
        """Returns once these shards are on the local disk."""

    def prefetch(self, shards: Sequence[Shard]) -> None:
        """Starts to bring these shards to the local disk, in that order, in place of those asked before."""

    def announce_fetch(self, shards: Sequence[Shard], fix: str) -> None:
        """Says how much disk these shards will take, and refuses with `fix` if there is too little."""

    def check_size(self, stored: StoredFile, under: str = "") -> None:
        """Refuses a file that is missing, cut short or grown. A remote one is checked when it is fetched."""
        name = full_name(stored, under)
        if (size := self.home.size(name)) is None:
            self.refuse_missing(name)
        if size != stored.bytes:
            raise DataError(
                f"{self.home}/{name} is damaged: it has {size:,} bytes and should have {stored.bytes:,}. "
                + RESTORE
            )

    def check_hash(self, stored: StoredFile, under: str = "") -> None:
        """Refuses a file whose content is not the recorded one."""
        self.check_size(stored, under)
        if not has_checksum(self.path(stored, under), stored.checksum):
            raise DataError(
                f"{self.home}/{full_name(stored, under)} is damaged: its hash differs from the recorded "
                f"one. {RESTORE}"
            )

    def check_copy(self, stored: StoredFile) -> None:
        """As `check_hash`, but it fetches nothing: a damaged copy of a remote shard is only removed."""
        self.check_hash(stored)

    def refuse_missing(self, name: str) -> NoReturn:
        """Tells a file that was lost from one that went when another run replaced its dataset or index."""
        folder = "/".join(name.split("/")[:2]) if name.startswith("index/") else ""
        record = self.read(f"{folder}/{RECORD}" if folder else MANIFEST)
        if record is None or Path(name).name.encode() not in record:
            what = f"the index {self.home / folder}" if folder else f"the dataset {self.home}"
            raise DataError(
                f"{what} was {'removed' if record is None else 'replaced'} while it was being read. Open it "
                "again; a saved state resumes only on the same rows and steps."
            )
        raise DataError(f"{self.home}/{name} is missing. {RESTORE}")

    def _stored_name(self, name: str) -> str:
        waits = name in self._waiting and self.home.size(f"{WAITING}/{name}") is not None
        return f"{WAITING}/{name}" if waits else name


class JoinedFiles(DatasetFiles):
    """The files of a dataset that is a list of others. Each shard is read from the member that holds it."""

    def __init__(self, own: DatasetFiles, members: Sequence[DatasetFiles]) -> None:
        super().__init__(own.home)
        self._own, self.members = own, members

    def holder(self, stored: StoredFile) -> DatasetFiles:
        return (
            self.members[stored.member]
            if isinstance(stored, Shard) and stored.member is not None
            else self._own
        )

    def _by_holder(self, shards: Iterable[Shard]) -> dict[DatasetFiles, list[Shard]]:
        held: dict[DatasetFiles, list[Shard]] = {}
        for shard in shards:
            held.setdefault(self.holder(shard), []).append(shard)
        return held

    @property
    def cache_limit(self) -> int | None:
        return next((each.cache_limit for each in self.members if each.cache_limit is not None), None)

    def read(self, name: str) -> bytes | None:
        return self._own.read(name)

    def listed(self, name: str, sha256: str) -> Path:
        return self._own.listed(name, sha256)

    def path(self, stored: StoredFile, under: str = "") -> Path:
        return self.holder(stored).path(stored, under)

    def header_path(self, shard: Shard) -> Path:
        return self.holder(shard).header_path(shard)

    def arrow(self, stored: StoredFile, under: str = "") -> pa.RecordBatch:
        return self.holder(stored).arrow(stored, under)

    def schema(self, shard: Shard) -> pa.Schema:
        return self.holder(shard).schema(shard)

    def columns(self, shard: Shard, names: Sequence[str] | None) -> pa.RecordBatch:
        return self.holder(shard).columns(shard, names)

    def scan(self, shards: Iterable[Shard], names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        return (batch for holder, own in groupby(shards, self.holder) for batch in holder.scan(own, names))

    def keys(self, shard: Shard) -> Hashes:
        return self.holder(shard).keys(shard)

    def fetch(self, shards: Sequence[Shard]) -> None:
        for holder, own in self._by_holder(shards).items():
            holder.fetch(own)

    def prefetch(self, shards: Sequence[Shard]) -> None:
        for holder, own in self._by_holder(shards).items():
            holder.prefetch(own)

    def check_size(self, stored: StoredFile, under: str = "") -> None:
        self.holder(stored).check_size(stored, under)

    def check_hash(self, stored: StoredFile, under: str = "") -> None:
        self.holder(stored).check_hash(stored, under)
