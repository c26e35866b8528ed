"""Writes a mixture's shards. Each is a task that commits alone, so a run can go on where it stopped."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from mixprep.errors import DataError
from mixprep.mixing.columns import View
from mixprep.mixing.contents import Contents, Task
from mixprep.progress import track
from mixprep.ragged import to_arrow, to_binary
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, run_tasks
from mixprep.store.columns import SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.store.content import hash_batch
from mixprep.store.dataset import open_dataset
from mixprep.store.linked import LINK, gather
from mixprep.store.manifest import Kind, Shard
from mixprep.store.output import Area
from mixprep.store.shards import write_shard

# Starting a pool costs more than writing this many shards.
_FEW_SHARDS = 3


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
class _Writer:
    area: Area
    kind: Kind
    materialize: bool
    schema: pa.Schema
    addresses: list[_Address]
    views: list[View] = field(default_factory=list)

    def __call__(self, task: Task) -> Written:
        name = f"{task.split}-{task.number:05}"
        if written := self.area.finished(name, Written):
            return written
        batch = stored = self._rows(task)
        if not self.materialize:
            own = [name for name in batch.schema.names if name in (*SCALAR_COLUMNS, "source", "source_row")]
            stored = batch.select(own).append_column(LINK, to_arrow(task.part_of))
        shard = write_shard(self.area.data, task.split, f"{task.number:05}", stored, self.kind)
        written = Written(
            task.split, shard, shard.content if self.materialize else hash_batch(batch, self.kind)
        )
        self.area.commit(name, written, {shard.file: shard.bytes})
        return written

    def _rows(self, task: Task) -> pa.RecordBatch:
        self.views = self.views or [address.open() for address in self.addresses]
        rows, schema = task.rows.astype(np.int64), self.schema
        if not self.materialize:
            schema = pa.schema([field for field in schema if field.name not in TOKEN_COLUMNS])
        batch = gather(self.views, task.part_of, rows, schema)
        sources = to_binary([address.source.encode() for address in self.addresses]).cast(pa.string())
        names = sources.take(to_arrow(task.part_of))
        return batch.append_column("source", names).append_column("source_row", to_arrow(rows))


def write_shards(area: Area, contents: Contents, run: RunOptions, *, materialize: bool) -> list[Written]:
    addresses = [
        _Address(
            s.name, s.dataset.home.location, s.dataset.identity, part.split.name, part.columns, part.schema
        )
        for s, part in contents.parts
    ]
    writer = _Writer(area, contents.parts[0][1].split.kind, materialize, contents.schema, addresses)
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
