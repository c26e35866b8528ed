"""The splits of several datasets, read as one."""

from collections.abc import Sequence
from functools import cached_property

import pyarrow as pa

from mixprep.ragged import Array, Ints, Ragged, offsets_of
from mixprep.store.linked import LinkedSplit, gather, shared_schema
from mixprep.store.manifest import SplitInfo, Tally
from mixprep.store.split import Split


class JoinedSplit(Split):
    """The rows of `parts` end to end, with the columns that a mixture of them would have."""

    def __init__(self, parts: Sequence[Split], vocabulary_size: int) -> None:
        info = SplitInfo([shard for part in parts for shard in part.info.shards], Tally())
        super().__init__(parts[0].root, parts[0].name, info, parts[0].kind)
        self.parts, self.vocabulary_size = parts, vocabulary_size
        self.part_starts = offsets_of([len(part) for part in parts])
        self._homes = [(part, number) for part in parts for number in range(len(part.info.shards))]
        self._linked = any(isinstance(part, LinkedSplit) for part in parts)

    @cached_property
    def schema(self) -> pa.Schema:
        return shared_schema(self.parts, self.vocabulary_size)

    def shard(self, number: int) -> pa.RecordBatch:
        part, within = self._homes[number]
        batch = part.shard(within)
        if "labels" in self.schema.names and "labels" not in part.schema.names:
            return batch.append_column("labels", batch["input_ids"])
        return batch

    def views(self, name: str, rows: Ints) -> list[Array]:
        if not self._linked:
            return super().views(name, rows)
        lists = Ragged.from_arrow(self.take(rows, [name])[name])
        return [lists[number] for number in range(len(rows))]

    def take(self, rows: Ints, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        schema = self.schema if columns is None else pa.schema(map(self.schema.field, columns))
        part_of = self.part_starts.searchsorted(rows, side="right") - 1
        return gather(self.parts, part_of, rows - self.part_starts[part_of], schema)
