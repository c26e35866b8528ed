"""Running a pass over shards, in the pool or on Ray, and never twice.

A pass works out a few arrays from one shard. They are kept in the cache under a hash of the shard and of
the pass's settings, so a change of amounts, seed or other sources repeats none. Workers hand the arrays
back and the driver stores them, so this cache need not be shared with a cluster.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_digest

from mixprep.dataset.arrow_streams import encode_stream, read_arrow
from mixprep.dataset.split import check_shards, groups
from mixprep.filtering.texts import TextSplit
from mixprep.progress import track
from mixprep.ragged import Array, Ints, Ragged, offsets_of
from mixprep.records import digest
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, run_tasks
from mixprep.storage.cache import Lease, cache_home, make_cache_folder, sources_cache
from mixprep.storage.checksums import is_sealed, sealed
from mixprep.storage.folder import Folder

Arrays = Mapping[str, Array]
"""Flat arrays of numbers, of any lengths."""

# Raise this when a pass, or the rule for words, would give other arrays for the same shard.
_REVISION = 4
# Shards of fewer bytes in all are done before a pool would have started.
_SMALL_JOB_BYTES = 16_000_000


@dataclass(frozen=True)
class ShardTask:
    split: int
    """A position among the splits that the pass is run on."""
    shard: int
    documents: Ints | None = None
    """Only these documents of the shard, ascending."""


ShardPass = Callable[[TextSplit, ShardTask], Arrays]
"""It is pickled, and each worker keeps one copy."""


@dataclass(frozen=True)
class _Job:
    shard_pass: ShardPass
    splits: Sequence[TextSplit]

    def __call__(self, task: ShardTask) -> Arrays:
        return self.shard_pass(self.splits[task.split], task)


@dataclass(frozen=True)
class PassResult:
    """An Arrow stream of one row, with a list for each array, and then a checksum of that stream."""

    path: Path

    def __getitem__(self, name: str) -> Array:
        """A memory-mapped array."""
        return Ragged.from_arrow(read_arrow(self.path)[name]).values

    def is_whole(self) -> bool:
        try:
            return is_sealed(self.path.read_bytes())
        except FileNotFoundError:
            return False

    def write(self, arrays: Arrays) -> None:
        lists = {
            name: Ragged(values, offsets_of([len(values)])).to_arrow() for name, values in arrays.items()
        }
        batch = pa.record_batch(lists)
        Folder(str(self.path.parent)).write(self.path.name, sealed(encode_stream(batch.schema, [batch])))


def joined(entries: Sequence[PassResult], name: str) -> Array:
    """One array of all `entries`. Each is mapped only while it is copied."""
    ends = offsets_of([len(entry[name]) for entry in entries])
    whole = np.empty(ends[-1], entries[0][name].dtype)
    for number, entry in enumerate(entries):
        whole[ends[number] : ends[number + 1]] = entry[name]
    return whole


def tasks_for(splits: Sequence[TextSplit], shard_starts: Ints, documents: Ints) -> list[ShardTask]:
    """Those that read `documents`, which ascend. `shard_starts` has the first document of every shard."""
    shards = [(n, shard) for n, split in enumerate(splits) for shard in range(len(split.rows.info.shards))]
    shard_of = np.searchsorted(shard_starts, documents, side="right") - 1
    return [ShardTask(*shards[n], documents[at] - shard_starts[n]) for n, at in groups(shard_of)]


class PassCache:
    def __init__(self, cache: Folder, run: RunOptions) -> None:
        """`cache` is where raw sources are kept. If the user chose a local one, the results go there too."""
        home = cache_home()
        if not cache.remote and cache != sources_cache():
            home = cache.path()
        self._path, self.run = home / "filters" / "passes", run

    @cached_property
    def _lease(self) -> Lease:
        """Made on first use, since most mixtures need no pass."""
        make_cache_folder(self._path)
        return Lease(Folder.at(self._path))

    def entry(self, *key: object) -> PassResult:
        """Where the result that this JSON value stands for is kept. It may not be there yet."""
        return PassResult(self._lease.folder.path(f"{digest([_REVISION, *key])[:32]}.arrow"))

    def results(
        self,
        name: str,
        shard_pass: ShardPass,
        splits: Sequence[TextSplit],
        settings: object = None,
        tasks: Sequence[ShardTask] | None = None,
    ) -> list[PassResult]:
        """The result of each task, or of each shard in turn. Only those missing or damaged are worked out.

        `name`, which the progress bar shows, and the JSON value `settings` must stand for all that decides a
        result, apart from the shard.
        """
        if tasks is None:
            tasks = [
                ShardTask(number, shard)
                for number, split in enumerate(splits)
                for shard in range(len(split.rows.info.shards))
            ]
        key, entries, missing = digest([name, settings]), [], {}
        for task in tasks:
            documents = None if task.documents is None else xxh3_64_digest(task.documents.tobytes()).hex()
            entry = self.entry(key, splits[task.split].key_of(task.shard), documents)
            entries.append(entry)
            if not entry.is_whole():
                missing[entry] = task
        if missing:
            self._work_out(name, _Job(shard_pass, splits), missing)
        return entries

    def _work_out(self, name: str, job: _Job, missing: Mapping[PassResult, ShardTask]) -> None:
        shards = [job.splits[task.split].rows.info.shards[task.shard] for task in missing.values()]
        # The result of a damaged shard would be kept under the hash of the whole one.
        check_shards((split.rows for split in job.splits), fetch=False)
        run = self.run
        if sum(shard.bytes for shard in shards) < _SMALL_JOB_BYTES:
            run = for_small_job(run)
        with track(name, sum(shard.rows for shard in shards)) as advance:
            for arrays, entry, shard in zip(
                run_tasks(job, missing.values(), run), missing, shards, strict=True
            ):
                entry.write(arrays)
                advance(shard.rows)
