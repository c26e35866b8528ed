"""The rows of one split: what every split offers, and the one whose shards hold all its columns."""

import weakref
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import filterfalse, pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import MIXTURE_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.files import DatasetFiles
from mixprep.dataset.identity import Hashes, hash_batch, hash_raw_rows
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import Shard, SplitInfo
from mixprep.dataset.shards import read_document_starts, read_origins
from mixprep.progress import track
from mixprep.ragged import Array, Ints, Mask, Ragged, is_list, offsets_of, to_arrow, to_numpy
from mixprep.storage.cache import LARGER_CACHE
from mixprep.storage.folder import Folder

# Linux allows a process 65,530 mappings, whatever it has open.
MOST_MAPPED = 16_384
# With fewer rows from each shard, slicing them one by one is quicker. It keeps a large mix's time linear.
_ROWS_WORTH_A_TAKE = 24
_CONNECTIONS = 8


class Split(Protocol):
    """Numbered rows. They are read by number with `take` and `views`, or in order with `batches`.

    Reading takes no lock and changes no file of the dataset. A split can be pickled.
    """

    name: str
    kind: RowKind
    info: SplitInfo
    home: Folder
    """The dataset that it belongs to."""
    starts: Ints
    """The first row of each shard, and then the number of rows."""

    @property
    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def take(self, rows: Ints, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """`rows`, in that order. Quick for many rows."""

    @abstractmethod
    def batches(
        self, columns: Sequence[str] | None = None, shards: Iterable[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """All rows in order, or those of `shards`, in batches of bounded size. No batch spans two shards.

        Of a remote dataset, it fetches no tokens unless `columns` has some.
        """

    @abstractmethod
    def stored_splits(self) -> list["StoredSplit"]:
        """The splits whose shards are read for these rows."""

    def views(self, name: str, rows: Ints) -> list[Array]:
        """Each row's values in a column of integer lists."""
        lists = Ragged.from_arrow(self.take(rows, [name])[name])
        return [lists[number] for number in range(len(rows))]

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def stored_bytes(self) -> int:
        """The size of all shards that are read for these rows."""
        return sum(shard.bytes for split in self.stored_splits() for shard in split.info.shards)

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """The shard of each row, and its position there."""
        shards = np.searchsorted(self.starts, rows, side="right") - 1
        return shards, rows - self.starts[shards]

    def shard_columns(self, number: int, names: Sequence[str]) -> pa.RecordBatch:
        """These columns of one shard's rows."""
        batches = list(self.batches(names, [number]))
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)

    def column(self, name: str) -> Array:
        """A numeric column, whole. It touches no token."""
        values, done = np.empty(0), 0
        for batch in self.batches([name]):
            part = to_numpy(batch[name])
            if not done:
                values = np.empty(len(self), part.dtype)
            values[done : done + len(part)] = part
            done += len(part)
        return values

    def token_counts(self) -> Array:
        """The tokens of each row, on both sides of a pair."""
        return self.kind.tokens(self.column)

    def sources(self) -> tuple[list[str], Array]:
        """The sorted names of a mixture's sources, and each row's position among them."""
        codes: dict[str, int] = {}
        parts = []
        for batch in self.batches(["source"]):
            encoded = batch["source"].dictionary_encode()
            known = [codes.setdefault(name, len(codes)) for name in encoded.dictionary.to_pylist()]
            parts.append(np.array(known, np.min_scalar_type(len(codes)))[to_numpy(encoded.indices)])
        names = sorted(codes)
        ranks = np.argsort([codes[name] for name in names]).astype(np.min_scalar_type(len(codes)))
        return names, np.concatenate([ranks[part] for part in parts])


class MappedShard(dict[str, Any]):
    """A shard's columns by name, in the forms in which single rows are quickest to read.

    A numeric column is a memory view, which gives plain ints. A column of ids is three things: its values, a
    memory view of its offsets, and the labels at the same offsets, which for plain text are the ids.
    """

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch

    def __missing__(self, name: str) -> Any:
        column = self.batch[name]
        if is_list(column.type):
            ids = Ragged.from_arrow(column)
            labels = Ragged.from_arrow(self.batch["labels"]) if "labels" in self.batch.schema.names else ids
            self[name] = ids.values, ids.offsets.data, labels.values
        else:
            self[name] = to_numpy(
                column.cast(pa.uint8()) if pa.types.is_boolean(column.type) else column
            ).data
        return self[name]


class StoredSplit(Split):
    """A split as a dataset stores it. A shard is mapped, and if need be fetched, when it is first used."""

    def __init__(self, files: DatasetFiles, name: str, info: SplitInfo, kind: RowKind) -> None:
        self.files, self.home, self.name, self.info, self.kind = files, files.home, name, info, kind
        self.starts = offsets_of([shard.rows for shard in info.shards])
        self._starts: list[int] = self.starts.tolist()
        self._mapped: dict[int, MappedShard] = {}
        self._keys: dict[int, Hashes] = {}
        self.is_checked = False
        """Whether `check_shards` has seen those of its shards that are on this machine."""

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_mapped": {}, "_keys": {}}

    @cached_property
    def schema(self) -> pa.Schema:
        return self.files.schema(self.info.shards[0])

    def stored_splits(self) -> list["StoredSplit"]:
        return [self]

    def shard(self, number: int) -> pa.RecordBatch:
        """One shard as it is stored."""
        return self._map(number).batch

    def _map(self, number: int) -> MappedShard:
        shard = self._mapped.get(number)
        if shard is None:
            _mappings.add(self)
            shard = self._mapped[number] = MappedShard(self.files.arrow(self.info.shards[number]))
        return shard

    def unmap(self, keep: Iterable[int] = ()) -> None:
        """Forgets the mappings of all shards but these. Each ends once no array points into it."""
        self._mapped = {number: self._mapped[number] for number in keep if number in self._mapped}
        self._keys = {}

    def views(self, name: str, rows: Ints) -> list[Array]:
        found = []
        for shard, position in self.places(rows.tolist()):
            values, offsets, _ = shard[name]
            found.append(values[offsets[position] : offsets[position + 1]])
        return found

    def places(self, rows: Iterable[int]) -> list[tuple[MappedShard, int]]:
        """The shard of each row, and its position there. Quick for a few rows."""
        found, starts, mapped = [], self._starts, self._mapped
        for row in rows:
            number = bisect_right(starts, row) - 1
            found.append((mapped.get(number) or self._map(number), row - starts[number]))
        return found

    def take(self, rows: Ints, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        return self._take_stored(rows, list(self.schema.names if columns is None else columns))

    def _take_stored(self, rows: Ints, names: list[str]) -> pa.RecordBatch:
        shards, within = self.locate(rows)
        found = list(groups(shards)) or [(0, np.empty(0, np.int64))]
        if len(rows) >= _ROWS_WORTH_A_TAKE * len(found) or not len(rows):
            parts = [take_rows(self._select(shard, names), within[at]) for shard, at in found]
            return restore_order(parts, [at for _, at in found])
        if len(found) > MOST_MAPPED:
            # A slice keeps its shard mapped until it is copied.
            return pa.concat_batches([self._take_stored(half, names) for half in np.array_split(rows, 2)])
        selected = {shard: self._select(shard, names) for shard, _ in found}
        places = zip(shards.tolist(), within.tolist(), strict=True)
        return pa.concat_batches([selected[shard].slice(position, 1) for shard, position in places])

    def _select(self, number: int, names: list[str]) -> pa.RecordBatch:
        shard = self.info.shards[number]
        if number not in self._mapped and self.is_remote(shard) and set(names).isdisjoint(TOKEN_COLUMNS):
            return self.files.columns(shard, names)
        return self.shard(number).select(names)

    def batches(
        self, columns: Sequence[str] | None = None, shards: Iterable[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        return self.files.scan(self.info.shards if shards is None else self._entries(shards), columns)

    @property
    def has_keys(self) -> bool:
        """Whether its rows are known by what was read, and not only by their tokens."""
        return all(shard.keys for shard in self.info.shards)

    def keys(self, rows: Ints | None = None) -> Hashes:
        """The key of each row's document, for `rows` or for all."""
        keys = np.empty(len(self) if rows is None else len(rows), np.uint64)
        if rows is None:
            self.fetch_each("fetch keys", self._keys_of)
            for number, (start, stop) in enumerate(pairwise(self.starts)):
                keys[start:stop] = self._keys_of(number)
            return keys
        shards, within = self.locate(rows)
        found = dict(groups(shards))
        self.fetch_each("fetch keys", self._keys_of, found.keys() - self._keys.keys())
        for number, at in found.items():
            if (own := self._keys.get(number)) is None:
                _mappings.add(self)
                own = self._keys[number] = self._keys_of(number)
            keys[at] = own[within[at]]
        return keys

    def _keys_of(self, number: int) -> Hashes:
        shard = self.info.shards[number]
        if shard.keys:
            return self.files.keys(shard)
        if self.kind.has_tokens:
            return to_numpy(self.files.columns(shard, ["row_hash"])["row_hash"])
        own = [name for name in self.schema.names if name not in MIXTURE_COLUMNS]
        return hash_raw_rows([self.files.columns(shard, own or None)])

    def path(self, number: int) -> Path:
        """A shard's file on the local disk."""
        return self.files.path(self.info.shards[number])

    def lines(self, number: int) -> Ints | None:
        """For each row of a shard, its line in the input that `Shard.input` names, if the shard has them."""
        return read_origins(self.files.header_path(self.info.shards[number]))

    def document_starts(self, number: int) -> Mask:
        """For each row of a shard, whether it is the first that its input row became."""
        return read_document_starts(self.files.header_path(self.info.shards[number]), self.info.tally)

    def fetch(self, numbers: Iterable[int]) -> None:
        """Returns once these shards are on the local disk. Several are fetched at once."""
        self.files.fetch(self._entries(number for number in numbers if number not in self._mapped))

    def is_remote(self, shard: Shard) -> bool:
        return self.files.holder(shard).home.remote

    def fetch_each(
        self, doing: str, fetch: Callable[[int], object], numbers: Iterable[int] | None = None
    ) -> None:
        """Calls `fetch` for many remote shards at once, so that it finds each in the cache afterwards."""
        shards = self.info.shards
        remote = [
            n for n in (range(len(shards)) if numbers is None else numbers) if self.is_remote(shards[n])
        ]
        if remote:
            with track(doing, len(remote), "shards") as advance, ThreadPoolExecutor(_CONNECTIONS) as pool:
                for _ in pool.map(fetch, remote):
                    advance(1)

    def fetch_small_columns(self) -> None:
        self.fetch_each("fetch lengths", lambda number: self.files.header_path(self.info.shards[number]))

    def prefetch(self, numbers: Sequence[int]) -> None:
        """Says which shards are needed next, in order. They are fetched meanwhile, and evicted last."""
        if self.files.cache_limit is not None:
            # An evicted file takes up its room for as long as it is mapped.
            self.unmap(keep=numbers)
        self.files.prefetch(self._entries(numbers))

    def _entries(self, numbers: Iterable[int]) -> list[Shard]:
        return [self.info.shards[number] for number in numbers]


class _Mappings:
    """Counts the shards that the splits of this process keep mapped, and unmaps all at `MOST_MAPPED`."""

    def __init__(self) -> None:
        self._splits: weakref.WeakSet[StoredSplit] = weakref.WeakSet()
        self._count = 0

    def add(self, split: StoredSplit) -> None:
        if self._count >= MOST_MAPPED:
            for each in list(self._splits):
                each.unmap()
            self._count = 0
        self._splits.add(split)
        self._count += 1


_mappings = _Mappings()


def check_shards(splits: Iterable[Split], *, fetch: bool = True) -> None:
    """Refuses the first shard behind `splits` whose hash is not the manifest's.

    A command that copies rows calls this first. Damage would otherwise pass into new files, whose own hashes
    are right. Remote shards are checked as they arrive, which is now if `fetch`, and else when they are read.
    """
    every = [each for split in splits for each in split.stored_splits()]
    stored = {(each.home, each.name): each for each in every}.values()
    shards = [(s.files.holder(shard), shard) for s in stored if not s.is_checked for shard in s.info.shards]

    def check(files_and_shard: tuple[DatasetFiles, Shard]) -> int:
        files, shard = files_and_shard
        files.check_copy(shard)
        return shard.bytes

    if shards:
        total = sum(shard.bytes for _, shard in shards)
        with track("check", total, "bytes") as advance, ThreadPoolExecutor(8) as pool:
            for size in pool.map(check, shards):
                advance(size)
    for split in every:
        split.is_checked = True
    for split in stored if fetch else ():
        split.files.announce_fetch(split.info.shards, LARGER_CACHE)
    for split in stored if fetch else ():
        split.fetch_each("fetch", split.path)


def check_small_columns(split: Split) -> None:
    """Refuses the first shard behind `split` in which a column other than the tokens is damaged."""
    for stored in split.stored_splits():
        # What is fetched has been checked on arrival.
        for shard in () if stored.is_checked else filterfalse(stored.is_remote, stored.info.shards):
            try:
                names = [name for name in stored.files.schema(shard).names if name not in TOKEN_COLUMNS]
                batch = stored.files.columns(shard, names)
                batch.validate(full=True)
                # The hash is of the values, and would miss that lengths have lost their sign.
                is_signed = all(batch[name].type == pa.int32() for name in ("length", "trained_length"))
                is_sound = is_signed and hash_batch(batch, stored.kind) == shard.content
            except (pa.ArrowException, KeyError, ValueError):
                is_sound = False
            if not is_sound:
                stored.files.check_hash(shard)


def groups(keys: Array) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, in ascending order, with the positions that hold it."""
    if len(keys):
        # NumPy sorts 16-bit keys by radix.
        order = np.argsort(keys.astype(np.uint16) if keys.max() < 1 << 16 else keys, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[positions[0]]), positions


def take_rows(batch: pa.RecordBatch, positions: Ints) -> pa.RecordBatch:
    """As `batch.take`, which would copy a list of ids one id at a time, through an index of each."""
    indices = to_arrow(positions)
    return pa.RecordBatch.from_arrays(
        [_take(column, indices) for column in batch.columns], schema=batch.schema
    )


def _take(column: pa.Array, indices: pa.Array) -> pa.Array:
    kind = column.type
    ids = pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type)
    if not ids or column.null_count or column.values.null_count:
        return column.take(indices)
    if len(indices) * len(column.values) <= len(column) ** 2:
        # Fewer ids are wanted than there are offsets to convert.
        return column.take(indices)
    # Each row is copied whole, as bytes.
    values, width = to_numpy(column.values), kind.value_type.byte_width
    buffers = [None, pa.py_buffer(to_numpy(column.offsets) * width), pa.py_buffer(values)]
    _, borders, data = pa.Array.from_buffers(pa.large_binary(), len(column), buffers).take(indices).buffers()
    offsets = np.frombuffer(borders, np.int64, len(indices) + 1) // width
    taken = to_arrow(np.frombuffer(data, values.dtype, offsets[-1]))
    return pa.LargeListArray.from_arrays(to_arrow(offsets), taken, type=kind)


def restore_order(parts: Sequence[pa.RecordBatch], positions: Sequence[Ints]) -> pa.RecordBatch:
    """The rows of `parts`, each moved to its entry of `positions`."""
    if len(parts) == 1:
        return parts[0]
    joined = np.concatenate(positions)
    order = np.empty_like(joined)
    order[joined] = np.arange(len(joined))
    return take_rows(pa.concat_batches(parts), order)
