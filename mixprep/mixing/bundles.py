"""The first of two passes, which write a mixture whose sources lie in an object store.

A shuffled shard needs a row or two from every shard of the sources, and no machine may hold them all. So:

1. A task reads a few source shards, and writes their rows as a *bundle*, in the mixture's order. A bundle has
   one *piece* for each *range*, which is a few consecutive shards of the mixture.
2. A task reads its range's piece of each bundle, and writes those shards: see `writing.py`.

There is a request for each piece. If tasks had a fixed size, the number of pieces would grow with the square
of the corpus. So they grow with its square root, and a task that is too large for memory uses the disk.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import isqrt

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from mixprep.dataset.arrow_streams import encode_stream
from mixprep.dataset.files import DatasetFiles, StoredFile
from mixprep.dataset.identity import Hashes
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import Shard, SplitInfo
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import KEY_TYPE, keys_in
from mixprep.dataset.split import StoredSplit, groups
from mixprep.dataset.views import LinkedSplit, View, gather, gather_keys
from mixprep.mixing.prepared import SourceSplit
from mixprep.mixing.streams import chunks
from mixprep.progress import track
from mixprep.ragged import Array, Ints, offsets_of
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks
from mixprep.storage.checksums import SEAL_BYTES, has_checksum, is_sealed, sealed
from mixprep.storage.download import WRONG_CHECKSUM, fetch_sound
from mixprep.storage.folder import Folder
from mixprep.storage.output import StagingDir, lost_file
from mixprep.storage.retries import with_retries
from mixprep.storage.scratch import scratch_array

PIECE_BYTES = 1 << 19
"""About the size of a piece in a large corpus."""
LEAST_TASK_BYTES = 1 << 26
MOST_IN_MEMORY = 1 << 27
"""A task that fetches more than this keeps it on the disk."""
FILE_BYTES = 1 << 24
"""A bundle is stored as files of about this size, since a file is made in memory."""

IN_PLACE = -1
"""In place of a bundle's number, for a row that is read from its source."""

_CONNECTIONS = 8
_ALIGNMENT = 64
# Where a piece lies. Its bytes are those of a shard with keys, and then a checksum.
_PIECE = np.dtype(
    [(name, np.uint32) for name in ("range", "bundle", "file", "rows")]
    + [("start", np.int64), ("stop", np.int64)]
)

Rows = tuple[Array, Array]
"""Rows in the mixture's order: the position of each one's split among the sources, and its number there."""


def is_in_a_store(split: StoredSplit) -> bool:
    """Whether it needs the first pass. Rows from the Hub, or behind links, are read through the cache."""
    if isinstance(split, LinkedSplit):
        return False
    places = {split.files.holder(shard).home.place for shard in split.info.shards}
    return any(place.remote for place in places) and not any(place.hub for place in places)


@dataclass(frozen=True)
class _SourceShard:
    split: int
    folder: Folder
    shard: Shard
    first: int
    """Its first row, in a count that runs through all the splits."""


@dataclass(frozen=True)
class _BundleTask:
    number: int
    name: str
    shards: list[_SourceShard]
    rows: Array
    """In the mixture's order, and counted as `_SourceShard.first` is."""
    rows_by_range: Array


@dataclass(frozen=True)
class Pieces:
    """What the first pass has written for one range. It can be sent to a worker."""

    folder: Folder
    bundle_names: Sequence[str]
    table: Array
    """Of `_PIECE`, in the order of the bundles."""
    bundle_of: Array
    """For each row of the range, its bundle or IN_PLACE."""

    def fetch(self, kind: RowKind) -> tuple[StoredSplit, Ints]:
        """The pieces as one split, and the number there of each row of the range, or IN_PLACE."""
        reads, shards = [], []
        for _, bundle, file, rows, start, stop in self.table.tolist():
            name = f"{self.bundle_names[bundle]}-{file}"
            reads.append((stop - start, partial(_read_piece, self.folder, name, start, stop)))
            shards.append(Shard(name, rows, stop - start, "", "", keys="stored"))
        split = _split_of(shards, [data[:-SEAL_BYTES] for data in _hold(reads)], kind)
        bundled, numbers = np.flatnonzero(self.bundle_of != IN_PLACE), np.full(len(self.bundle_of), IN_PLACE)
        numbers[bundled[np.argsort(self.bundle_of[bundled], kind="stable")]] = np.arange(len(split))
        return split, numbers


class Bundles:
    """Which source shards make up each bundle. It is worked out from the order and the manifests alone."""

    def __init__(self, parts: Sequence[SourceSplit], taken: Iterable[tuple[int, Array]]) -> None:
        """`taken` has the rows that the mixture takes, each array with its split's position in `parts`."""
        self._parts = parts
        self.is_bundled = np.array([is_in_a_store(part.split) for part in parts])
        self._starts = offsets_of([len(part.split) for part in parts])
        counts = [np.zeros(len(part.split.info.shards), np.int64) for part in parts]
        for number, rows in taken:
            for chunk in chunks(rows) if self.is_bundled[number] else ():
                np.add.at(counts[number], parts[number].split.locate(chunk)[0], 1)
        shards, uses = [], []
        for number, split in enumerate(part.split for part in parts):
            for at in np.flatnonzero(counts[number]):
                shard, first = split.info.shards[at], int(self._starts[number] + split.starts[at])
                shards.append(_SourceShard(number, split.files.holder(shard).home, shard, first))
                uses.append(int(counts[number][at]))
        # A shard weighs what is read of it or, if its rows are repeated, what is written.
        weights = [
            each.shard.bytes * max(count, each.shard.rows) // each.shard.rows
            for each, count in zip(shards, uses, strict=True)
        ]
        self.task_bytes = max(isqrt(sum(weights) * PIECE_BYTES), LEAST_TASK_BYTES)
        """About how much a task of either pass reads."""
        members = [at for _, at in groups(offsets_of(weights)[:-1] // self.task_bytes)]
        self._shards = [[shards[number] for number in at] for at in members]
        self._firsts = np.array([own[0].first for own in self._shards], np.int64)
        self._row_counts = [sum(uses[number] for number in at) for at in members]

    def __len__(self) -> int:
        return len(self._shards)

    def _locate(self, rows: Rows) -> tuple[Array, Ints]:
        """Each row's bundle, and its number in the count through all splits."""
        numbers = self._starts[rows[0]] + rows[1].astype(np.int64)
        bundles = (np.searchsorted(self._firsts, numbers, side="right") - 1).astype(np.int32)
        bundles[~self.is_bundled[rows[0]]] = IN_PLACE
        return bundles, numbers

    def _tasks(self, ranges: Iterable[Rows]) -> Iterator[_BundleTask]:
        starts = offsets_of(self._row_counts)
        ordered, ends = np.empty(starts[-1], np.min_scalar_type(self._starts[-1])), starts[:-1].copy()
        counts = []
        for bundles, numbers in map(self._locate, ranges):
            bundles, numbers = bundles[bundles != IN_PLACE], numbers[bundles != IN_PLACE]
            for bundle, at in groups(bundles):
                ordered[ends[bundle] : ends[bundle] + len(at)] = numbers[at]
            counts.append(np.bincount(bundles, minlength=len(self)).astype(np.uint32))
            ends += counts[-1]
        by_bundle = np.stack(counts, axis=1)
        for number, (start, stop) in enumerate(pairwise(starts)):
            shards, by_range = self._shards[number], by_bundle[number]
            # A source that has the same rows in other shards gives the same mixture from other bundles.
            name = xxh3_128(repr([number, *((each.shard.checksum, each.first) for each in shards)]).encode())
            name.update(ordered[start:stop].data)
            name.update(by_range.data)
            yield _BundleTask(number, name.hexdigest(), shards, ordered[start:stop], by_range)

    def write(
        self, staging: StagingDir, ranges: Iterable[Rows], schema: pa.Schema, run: RunOptions
    ) -> Callable[[int, Rows], Pieces | None]:
        """Runs the first pass. Returns a function from a range, and its position in `ranges`, to its pieces.

        The bundles lie among the build's records, so they serve a run that goes on with it, and go with them.
        """
        folder = staging.records / "bundles"
        views = [(part.columns, part.schema) for part in self._parts]
        job = _BundleWriter(replace(staging, data=folder), views, schema, self._parts[0].split.kind)
        names, data = [], bytearray()
        with track("read sources", sum(self._row_counts)) as advance:
            for number, (name, own) in enumerate(run_tasks(job, self._tasks(ranges), run)):
                names.append(name)
                data += own
                advance(self._row_counts[number])
        table = np.frombuffer(data, _PIECE)
        by_range = dict(groups(table["range"]))

        def pieces(number: int, rows: Rows) -> Pieces | None:
            if number not in by_range:
                return None
            return Pieces(folder, names, table[by_range[number]], self._locate(rows)[0])

        return pieces


@dataclass(frozen=True)
class _BundleWriter:
    staging: StagingDir
    views: list[tuple[Mapping[str, str], pa.Schema | None]]
    schema: pa.Schema
    kind: RowKind

    def __call__(self, task: _BundleTask) -> tuple[str, bytes]:
        """The bundle's name, and the table of its pieces."""
        if (table := self.staging.finished(task.name, bytes)) is not None:
            return task.name, table
        held = _hold(
            [(each.shard.bytes, partial(_read_shard, each.folder, each.shard)) for each in task.shards]
        )
        splits, views = [], []
        for number, at in groups(np.array([each.split for each in task.shards])):
            splits.append(_split_of([task.shards[n].shard for n in at], [held[n] for n in at], self.kind))
            views.append(View(splits[-1], *self.views[number]))
        # From the count through all the sources, to one through the shards at hand, to one within each split.
        firsts = np.array([each.first for each in task.shards])
        shifts = offsets_of([each.shard.rows for each in task.shards])[:-1] - firsts
        numbers = task.rows.astype(np.int64)
        numbers += shifts[np.searchsorted(firsts, numbers, side="right") - 1]
        starts = offsets_of([len(split) for split in splits])
        split_of = np.searchsorted(starts, numbers, side="right") - 1
        rows = numbers - starts[split_of]

        sizes = np.concatenate([_row_bytes(split) for split in splits])[numbers]
        range_of = np.repeat(np.arange(len(task.rows_by_range)), task.rows_by_range)
        pieces, files = [], {}
        for file, (_, at) in enumerate(groups((np.cumsum(sizes) - sizes) // FILE_BYTES)):
            batch = gather(views, split_of[at], rows[at], self.schema)
            keys, encoded, size = gather_keys(splits, split_of[at], rows[at]), [], 0
            for number, own in groups(range_of[at]):
                stream = encode_stream(batch.schema, [batch.slice(own[0], len(own))])
                encoded += (piece := sealed([*stream, keys[own].astype(KEY_TYPE).tobytes()]))
                start, size = size, size + sum(map(len, piece))
                pieces.append((number, task.number, file, len(own), start, size))
            with_retries(partial(self.staging.data.write, f"{task.name}-{file}", encoded))
            files[f"{task.name}-{file}"] = size
        table = np.array(pieces, _PIECE).tobytes()
        self.staging.commit(task.name, table, files)
        return task.name, table


def _row_bytes(split: StoredSplit) -> Ints:
    """About how much each row takes."""
    weights = split.token_counts().astype(np.int64) + 1 if split.kind.has_tokens else np.ones(len(split), int)
    return np.asarray(np.ceil(weights * (split.stored_bytes / weights.sum())), np.int64)


def _read_piece(folder: Folder, name: str, start: int, stop: int) -> bytes:
    refusal = f"{folder}/{name}, which this run wrote, is damaged. Run the command again."
    try:
        return fetch_sound(partial(folder.read_range, name, start, stop), is_sealed, refusal)
    except FileNotFoundError:
        raise lost_file(folder, name) from None


def _read_shard(folder: Folder, shard: Shard) -> bytes:
    def read() -> bytes:
        if (data := folder.read(shard.file)) is None:
            DatasetFiles(folder).refuse_missing(shard.file)
        return data

    refusal = f"{folder}/{shard.file} {WRONG_CHECKSUM}"
    return fetch_sound(read, lambda data: has_checksum([data], shard.checksum), refusal)


def _hold(reads: Sequence[tuple[int, Callable[[], bytes]]]) -> list[pa.Buffer]:
    """The results of `reads`, which are given with their sizes: in memory, or if they are many, mapped."""
    starts = offsets_of([-(-size // _ALIGNMENT) * _ALIGNMENT for size, _ in reads]).tolist()
    room = scratch_array(starts[-1], np.uint8) if starts[-1] > MOST_IN_MEMORY else None

    def hold(number: int) -> pa.Buffer:
        data = reads[number][1]()
        if room is None:
            return pa.py_buffer(data)
        place = room[starts[number] : starts[number] + len(data)]
        place[:] = np.frombuffer(data, np.uint8)
        return pa.py_buffer(place)

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        return list(pool.map(hold, range(len(reads))))


class _HeldFiles(DatasetFiles):
    """Shards that a task holds. Each one's `file` is its position in `data`."""

    def __init__(self, data: Sequence[pa.Buffer]) -> None:
        super().__init__(Folder(os.devnull))
        self._data = data

    def arrow(self, stored: StoredFile, under: str = "") -> pa.RecordBatch:
        return pa.ipc.open_stream(self._data[int(stored.file)]).read_next_batch()

    def keys(self, shard: Shard) -> Hashes:
        return keys_in(self._data[int(shard.file)], shard.rows)


def _split_of(shards: Sequence[Shard], data: Sequence[pa.Buffer], kind: RowKind) -> StoredSplit:
    numbered = [replace(shard, file=str(number)) for number, shard in enumerate(shards)]
    return StoredSplit(_HeldFiles(data), "", SplitInfo(numbered, Tally()), kind)
