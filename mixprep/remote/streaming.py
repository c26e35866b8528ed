"""The files of a dataset in an object store or on the Hub, each fetched when it is needed or just before.

Every shard is checked against its hash on arrival, and kept in the cache as a local Arrow file.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from mixprep.dataset.arrow_streams import Annotations, encode_stream, map_file, read_arrow
from mixprep.dataset.columns import TOKEN_COLUMNS
from mixprep.dataset.files import INDEX_MARKER, DatasetFiles, StoredFile, full_name
from mixprep.dataset.identity import Hashes, hash_batch, hash_in_order
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import KEYS, Manifest, Shard
from mixprep.dataset.shards import KEY_TYPE, keys_in
from mixprep.errors import DataError
from mixprep.progress import log
from mixprep.records import digest
from mixprep.remote import small_columns
from mixprep.remote.pushed import PushedManifest, key_stops
from mixprep.remote.small_columns import SmallColumns
from mixprep.storage.cache import announce_room
from mixprep.storage.checksums import has_checksum, sha256_of
from mixprep.storage.download import download
from mixprep.storage.fetched import CacheBudget, FetchedFiles
from mixprep.storage.folder import Folder
from mixprep.storage.output import CommitRecord
from mixprep.storage.retries import with_retries

FETCHED_WHOLE = 1 << 18
"""A shard up to this size is fetched whole, which is quicker than asking for parts of it."""

_CONNECTIONS = 8
_BACKGROUND_CONNECTIONS = 4
# The key under which a file of small columns holds the schema of the whole shard.
_SCHEMA = b"mixprep.schema"


class RemoteFiles(DatasetFiles):
    """The files of a dataset in an object store."""

    def __init__(
        self, home: Folder, kind: RowKind, budget: CacheBudget, commit: CommitRecord | None = None
    ) -> None:
        super().__init__(home, commit)
        self.kind = kind
        self._cache = FetchedFiles(budget, self._origin())
        self._background: _Background | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_background": None}

    @property
    def cache_limit(self) -> int | None:
        return self._cache.budget.limit

    def read(self, name: str) -> bytes | None:
        return with_retries(partial(super().read, name))

    def listed(self, name: str, sha256: str) -> Path:
        def fill(target: Path) -> None:
            self._download(self._stored_name(name), sha256, target)

        # The manifest has no size for it, so it counts against the limit only once it is there.
        return self._cache.get(_cached_name(sha256, ".file"), 0, fill)

    def path(self, stored: StoredFile, under: str = "") -> Path:
        return self._cache.get(
            _cached_name(stored.checksum), stored.bytes, partial(self._fill, stored, under)
        )

    def header_path(self, shard: Shard) -> Path:
        if self._cache.has(_cached_name(shard.checksum)) or self._remote_size(shard) <= FETCHED_WHOLE:
            return self.path(shard)
        name = _cached_name(shard.checksum, ".columns")
        return self._cache.get(name, shard.rows * small_columns.SMALL_BYTES, partial(self._fill_small, shard))

    def arrow(self, stored: StoredFile, under: str = "") -> pa.RecordBatch:
        with suppress(_Vanished):
            return _read_cached(self.path(stored, under))
        return _read_cached(self.path(stored, under))

    def schema(self, shard: Shard) -> pa.Schema:
        schema = self._header(shard).schema
        whole = (schema.metadata or {}).get(_SCHEMA)
        return pa.ipc.read_schema(pa.py_buffer(whole)) if whole else schema

    def columns(self, shard: Shard, names: Sequence[str] | None) -> pa.RecordBatch:
        if names is not None and set(names).isdisjoint(TOKEN_COLUMNS):
            header = self._header(shard)
            if names and set(names) <= set(header.schema.names):
                return header.select(list(names)).replace_schema_metadata(None)
        return super().columns(shard, names)

    def scan(self, shards: Iterable[Shard], names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        started: deque[Future[pa.RecordBatch]] = deque()
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            for shard in shards:
                started.append(pool.submit(self.columns, shard, names))
                if len(started) == _CONNECTIONS:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()

    def keys(self, shard: Shard) -> Hashes:
        if self._cache.has(_cached_name(shard.checksum)) or shard.bytes <= FETCHED_WHOLE:
            return super().keys(shard)
        size = shard.rows * KEY_TYPE.itemsize

        def fill(target: Path) -> None:
            read = partial(self.home.read_range, shard.file, shard.bytes - size, shard.bytes)
            target.write_bytes(with_retries(read))

        try:
            path = self._cache.get(_cached_name(shard.checksum, ".keys"), size, fill)
        except FileNotFoundError:
            self.refuse_missing(shard.file)
        with suppress(FileNotFoundError):
            data = map_file(path)
            if len(data) == size and hash_in_order(keys_in(data, shard.rows)) == shard.keys:
                return keys_in(data, shard.rows)
            path.unlink()
        # The whole shard has a hash, which settles whether it is damaged.
        return super().keys(shard)

    def fetch(self, shards: Sequence[Shard]) -> None:
        self._cache.touch(_cached_name(shard.checksum) for shard in shards)
        if missing := self._missing(shards):
            with ThreadPoolExecutor(_CONNECTIONS) as pool:
                list(pool.map(self.path, missing))

    def prefetch(self, shards: Sequence[Shard]) -> None:
        names = [_cached_name(shard.checksum) for shard in shards]
        self._cache.touch(reversed(names))
        spare = frozenset(names)

        def fetch(shard: Shard) -> None:
            # With no retries, as the reader would wait for them before it made its own.
            fill = partial(self._fill, shard, "", retry=False)
            self._cache.get_ahead(_cached_name(shard.checksum), shard.bytes, fill, spare)

        # Threads don't survive a fork.
        if self._background is None or self._background.process != os.getpid():
            self._background = _Background()
        self._background.replace([partial(fetch, shard) for shard in self._missing(shards)])

    def announce_fetch(self, shards: Sequence[Shard], fix: str) -> None:
        needed = sum(shard.bytes for shard in self._missing(shards))
        if needed and self.cache_limit is None:
            announce_room(f"fetching {self.home}", needed, self._cache.root, fix)

    def check_size(self, stored: StoredFile, under: str = "") -> None:
        pass

    def check_hash(self, stored: StoredFile, under: str = "") -> None:
        self.check_copy(stored)
        self.path(stored, under)

    def check_copy(self, stored: StoredFile) -> None:
        copy = self._cache.root / _cached_name(stored.checksum)
        with suppress(FileNotFoundError):
            if not has_checksum(copy, self._cached_checksum(stored)):
                copy.unlink()

    def _origin(self) -> str:
        """What names the dataset's entry in the cache."""
        return str(self.home)

    def _remote_size(self, shard: Shard) -> int:
        return shard.bytes

    def _cached_checksum(self, stored: StoredFile) -> str:
        return stored.checksum

    def _missing(self, shards: Sequence[Shard]) -> list[Shard]:
        return [shard for shard in shards if not self._cache.has(_cached_name(shard.checksum))]

    def _header(self, shard: Shard) -> pa.RecordBatch:
        with suppress(_Vanished):
            return _read_cached(self.header_path(shard))
        return _read_cached(self.header_path(shard))

    def _download(self, name: str, checksum: str, target: Path, *, retry: bool = True) -> None:
        try:
            download(self.home, name, checksum, target, retry=retry)
        except FileNotFoundError:
            self.refuse_missing(name)

    def _fill(self, stored: StoredFile, under: str, target: Path, *, retry: bool = True) -> None:
        self._download(full_name(stored, under), stored.checksum, target, retry=retry)

    def _fill_small(self, shard: Shard, target: Path) -> None:
        def read(start: int, stop: int) -> bytes:
            return with_retries(lambda: self.home.read_range(shard.file, start, stop))

        parse = small_columns.from_parquet if shard.file.endswith(".parquet") else small_columns.from_arrow
        try:
            found = parse(read, self._remote_size(shard))
            sound = _agrees(found, shard, self.kind)
        except FileNotFoundError:
            self.refuse_missing(shard.file)
        except (pa.ArrowException, OSError, EOFError, IndexError, KeyError):
            sound = False
        if not sound:
            # The whole shard has a hash, which settles whether it is damaged.
            self._fill(shard, "", target)
            return
        batch = found.batch.replace_schema_metadata({_SCHEMA: found.schema.serialize().to_pybytes()})
        _write_stream(target, batch, found.annotations)


class PushedFiles(RemoteFiles):
    """The files of a dataset on the Hub. A Parquet file is turned into one Arrow shard as it arrives."""

    def __init__(self, home: Folder, pushed: PushedManifest, budget: CacheBudget) -> None:
        super().__init__(home, pushed.row_kind, budget)
        self._hashes: Mapping[str, str] = pushed.files
        self._sizes = {shard.file: shard.bytes for shard in pushed.shards}
        self._key_stops = key_stops(pushed)

    def keys(self, shard: Shard) -> Hashes:
        return keys_in(
            map_file(self.listed(KEYS, self._hashes[KEYS]))[: self._key_stops[shard.file]], shard.rows
        )

    def read(self, name: str) -> bytes | None:
        if name.startswith("index/"):
            return self.listed(name, self._hashes[name]).read_bytes() if name in self._hashes else None
        return super().read(name)

    def index_names(self) -> list[str]:
        return sorted(found[1] for name in self._hashes if (found := INDEX_MARKER.fullmatch(name)))

    def _origin(self) -> str:
        # With no commit, so that one which only edits the card costs no download.
        return self.home.location.partition("@")[0]

    def _remote_size(self, shard: Shard) -> int:
        return self._sizes[shard.file]

    def _cached_checksum(self, stored: StoredFile) -> str:
        if stored.file not in self._sizes:
            return stored.checksum
        return (self._cache.root / _cached_name(stored.checksum, ".sha256")).read_text()

    def _fill(self, stored: StoredFile, under: str, target: Path, *, retry: bool = True) -> None:
        if not isinstance(stored, Shard):
            super()._fill(stored, under, target, retry=retry)
            return
        from mixprep.remote.parquet import read_pushed_shard

        parquet = target.with_name("parquet")
        self._download(stored.file, stored.checksum, parquet, retry=retry)
        batch = pa.concat_batches(list(read_pushed_shard(parquet, stored, self.kind, str(self.home))))
        parquet.unlink()
        _write_stream(target, batch)
        Folder.at(self._cache.root).write(
            _cached_name(stored.checksum, ".sha256"), [sha256_of(target).encode()]
        )


def with_local_sizes(pushed: PushedManifest) -> Manifest:
    """The manifest, with each Parquet file's `bytes` changed to about what it takes as a local shard."""
    splits = {}
    for name, info in pushed.splits.items():
        shards = []
        for shard in info.shards:
            share = shard.tokens / info.tokens if info.tokens else shard.rows / max(info.rows, 1)
            shards.append(
                replace(shard, bytes=max(int(pushed.prepared_bytes.get(name, 0) * share), shard.bytes))
            )
        splits[name] = replace(info, shards=shards)
    return replace(pushed.as_plain(), splits=splits)


def _cached_name(checksum: str, suffix: str = ".arrow") -> str:
    # Hashed again, since a manifest from elsewhere may hold any text in place of a hash.
    return digest(checksum)[:32] + suffix


class _Vanished(DataError):
    """A file in the cache was evicted by another process just now, or was damaged and has been removed."""


def _read_cached(path: Path) -> pa.RecordBatch:
    try:
        return read_arrow(path)
    except DataError as error:
        path.unlink(missing_ok=True)
        raise _Vanished(f"{path} went from the cache while it was needed. Raise cache_limit.") from error


def _agrees(found: SmallColumns, shard: Shard, kind: RowKind) -> bool:
    """Whether columns that were fetched alone fit the manifest: its hash of the rows, or else its counts."""
    batch = found.batch
    batch.validate(full=True)
    if set(found.schema.names) <= {*batch.schema.names, *(() if not kind.has_tokens else TOKEN_COLUMNS)}:
        return hash_batch(batch, kind) == shard.content
    counts = shard.tokens, shard.trained_tokens
    return not batch.num_columns or (len(batch) == shard.rows and kind.count_tokens(batch) == counts)


def _write_stream(path: Path, batch: pa.RecordBatch, annotations: Annotations | None = None) -> None:
    with path.open("wb") as file:
        file.writelines(encode_stream(batch.schema, [batch], annotations))


class _Background:
    """A few threads that work through a list of fetches, and end when it is empty or the program ends."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self._guard, self._threads = threading.Lock(), 0
        self._waiting: deque[Callable[[], None]] = deque()

    def replace(self, fetches: Sequence[Callable[[], None]]) -> None:
        with self._guard:
            self._waiting = deque(fetches)
            while self._threads < min(len(fetches), _BACKGROUND_CONNECTIONS):
                threading.Thread(target=self._work, name="mixprep-prefetch").start()
                self._threads += 1

    def _work(self) -> None:
        while True:
            with self._guard:
                if not self._waiting or not threading.main_thread().is_alive():
                    self._threads -= 1
                    return
                fetch = self._waiting.popleft()
            try:
                fetch()
            except Exception as error:
                # The step that needs the shard tries again, and reports what is wrong.
                log.debug(f"fetching ahead failed: {error}")
