"""The rows of every split of a mixture, cut into shards and written. Each shard commits alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.identity import hash_batch
from mixprep.dataset.manifest import Kind, Shard
from mixprep.dataset.shards import write_shard
from mixprep.dataset.split import groups
from mixprep.dataset.views import LINK, View, gather, shared_schema
from mixprep.errors import DataError
from mixprep.mixing.order import Arrangement, RowOrder
from mixprep.mixing.prepared import OWN_COLUMNS, MixSource, SourceSplit
from mixprep.mixing.selection import RowSelection, matching
from mixprep.progress import track
from mixprep.ragged import Array, to_arrow, to_binary
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, run_tasks
from mixprep.storage.output import StagingDir

SHARD_BYTES = 1 << 25
_SCALAR_BYTES = 32

# Starting a pool costs more than writing this many shards.
_FEW_SHARDS = 3


@dataclass(frozen=True)
class ShardPlan:
    """One shard: for each `i`, row `rows[i]` of part `part_of[i]`."""

    split: str
    number: int
    part_of: Array
    rows: Array


@dataclass(frozen=True)
class Contents:
    parts: list[tuple[MixSource, SourceSplit]]
    """First each source's train part, in config order; then the carried ones."""
    splits: dict[str, RowOrder]
    """Each counts in `parts`."""

    @cached_property
    def schema(self) -> pa.Schema:
        """Of all splits, less `source` and `source_row`."""
        views = [part.view() for _, part in self.parts]
        sizes = [tokenizer.size for s, _ in self.parts if (tokenizer := s.dataset.manifest.tokenizer)]
        return shared_schema(views, max(sizes)) if sizes else views[0].schema

    def tasks(self, *, materialize: bool) -> Iterator[ShardPlan]:
        """Shards of about `SHARD_BYTES`. Their borders depend on the rows alone."""
        token_bytes = _token_bytes(self.schema) if materialize and self.parts[0][1].split.kind != "raw" else 0
        row_bytes = [_SCALAR_BYTES + _other_bytes(part) for _, part in self.parts]
        for split, layout in self.splits.items():
            number = 0
            for part_of, rows, members in _windows(layout, SHARD_BYTES // _SCALAR_BYTES):
                sizes = np.empty(len(rows), np.int64)
                for part, at in members:
                    tokens = self.parts[part][1].tokens[rows[at]].astype(np.int64) if token_bytes else 0
                    sizes[at] = row_bytes[part] + token_bytes * tokens
                for start, stop in pairwise(_borders(sizes)):
                    yield ShardPlan(split, number, part_of[start:stop], rows[start:stop])
                    number += 1


def gather_contents(pools: Sequence[RowSelection], arrangement: Arrangement) -> Contents:
    sources = [pool.source for pool in pools]
    parts = [(source, source.train) for source in sources]
    parts += [(source, part) for source in sources for part in source.carried]
    # The rows of each other split, by part.
    found = {
        "validation": {number: np.flatnonzero(pool.held) for number, pool in enumerate(pools)},
        "test": dict(enumerate(arrangement.test)),
    }
    for number in range(len(sources), len(parts)):
        source, part = parts[number]
        found.setdefault(part.target, {})[number] = np.flatnonzero(matching(source, part))
    splits, nothing = {"train": arrangement.train}, np.empty(0, np.uint8)
    for name, rows in found.items():
        if any(len(taken) for taken in rows.values()):
            splits[name] = RowOrder.end_to_end([rows.get(number, nothing) for number in range(len(parts))])
    return Contents(parts, splits)


def _windows(layout: RowOrder, size: int) -> Iterator[tuple[Array, Array, list[tuple[int, Array]]]]:
    """Runs of positions: their parts, their row numbers, and the positions of each part."""
    used = [0] * len(layout.rows)
    kind = np.min_scalar_type(max(int(rows.max(initial=0)) for rows in layout.rows))
    for start in range(0, len(layout.part_of), size):
        part_of = layout.part_of[start : start + size]
        rows, members = np.empty(len(part_of), kind), list(groups(part_of))
        for part, at in members:
            rows[at] = layout.rows[part][used[part] : used[part] + len(at)]
            used[part] += len(at)
        yield part_of, rows, members


def _borders(sizes: Array) -> list[int]:
    ends = np.cumsum(sizes)
    shards = -(-int(ends[-1]) // SHARD_BYTES)
    cuts = np.searchsorted(ends, np.arange(1, shards) * (int(ends[-1]) // shards), side="right")
    return sorted({0, *cuts.tolist(), len(sizes)})


def _token_bytes(schema: pa.Schema) -> int:
    """For one token. A pair's tokens count both sides already."""
    names = [name for name in TOKEN_COLUMNS if name in schema.names and name != "rejected_ids"]
    return sum(schema.field(name).type.value_type.byte_width for name in names)


def _other_bytes(part: SourceSplit) -> int:
    """About what a row holds in kept columns."""
    split, stored = part.split, sum(shard.bytes for shard in part.split.info.shards)
    if split.kind == "raw":
        return stored // len(split)
    if set(part.columns) <= set(OWN_COLUMNS):
        return 0
    return max(stored - split.info.tokens * _token_bytes(split.schema), 0) // len(split)


@dataclass(frozen=True)
class _Address:
    """How a worker finds a part."""

    source: str
    location: str
    identity: str
    split: str
    columns: Mapping[str, str]
    schema: pa.Schema | None

    def open(self) -> View:
        dataset = open_dataset(self.location)
        if dataset.identity != self.identity:
            raise DataError(
                f"source {self.source!r} changed while it was being mixed. Run the command again."
            )
        return View(dataset.split(self.split), self.columns, self.schema)


@dataclass(frozen=True)
class Written:
    split: str
    shard: Shard
    content: str
    """The hash of the rows as a reader gets them, which for an unmaterialized shard is not what it stores."""


@dataclass
class _ShardWriter:
    staging: StagingDir
    kind: Kind
    materialize: bool
    schema: pa.Schema
    addresses: list[_Address]
    views: list[View] = field(default_factory=list)

    def __call__(self, task: ShardPlan) -> Written:
        name = f"{task.split}-{task.number:05}"
        if written := self.staging.finished(name, Written):
            return written
        batch = stored = self._rows(task)
        if not self.materialize:
            own = [name for name in batch.schema.names if name in (*SCALAR_COLUMNS, "source", "source_row")]
            stored = batch.select(own).append_column(LINK, to_arrow(task.part_of))
        shard = write_shard(self.staging.data, task.split, f"{task.number:05}", stored, self.kind)
        written = Written(
            task.split, shard, shard.content if self.materialize else hash_batch(batch, self.kind)
        )
        self.staging.commit(name, written, {shard.file: shard.bytes})
        return written

    def _rows(self, task: ShardPlan) -> pa.RecordBatch:
        self.views = self.views or [address.open() for address in self.addresses]
        rows, schema = task.rows.astype(np.int64), self.schema
        if not self.materialize:
            schema = pa.schema([field for field in schema if field.name not in TOKEN_COLUMNS])
        batch = gather(self.views, task.part_of, rows, schema)
        sources = to_binary([address.source.encode() for address in self.addresses]).cast(pa.string())
        names = sources.take(to_arrow(task.part_of))
        return batch.append_column("source", names).append_column("source_row", to_arrow(rows))


def write_shards(
    staging: StagingDir, contents: Contents, run: RunOptions, *, materialize: bool
) -> list[Written]:
    addresses = [
        _Address(
            s.name, s.dataset.home.location, s.dataset.identity, part.split.name, part.columns, part.schema
        )
        for s, part in contents.parts
    ]
    writer = _ShardWriter(staging, contents.parts[0][1].split.kind, materialize, contents.schema, addresses)
    tasks = contents.tasks(materialize=materialize)
    first = list(islice(tasks, _FEW_SHARDS + 1))
    if len(first) <= _FEW_SHARDS:
        run = for_small_job(run)
    written = []
    with track("mix", sum(len(layout.part_of) for layout in contents.splits.values())) as advance:
        for result in run_tasks(writer, chain(first, tasks), run):
            written.append(result)
            advance(result.shard.rows)
    return written
