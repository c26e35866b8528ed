"""What is written for one split: its rows, or the packs of an index."""

from typing import Protocol

import numpy as np
import pyarrow as pa

from mixprep.ragged import Ints
from mixprep.store.linked import LinkedSplit
from mixprep.store.split import Split


class Table(Protocol):
    @property
    def schema(self) -> pa.Schema: ...

    def sizes(self) -> Ints:
        """About how many bytes each row takes in memory."""

    def read(self, start: int, stop: int, columns: list[str]) -> pa.RecordBatch: ...


def bytes_per_token(split: Split) -> float:
    """With the share of every other column."""
    stored = split.parts if isinstance(split, LinkedSplit) else [split]
    shards = [shard for part in stored for shard in part.info.shards]
    return sum(shard.bytes for shard in shards) / max(sum(shard.tokens for shard in shards), 1)


class Rows:
    def __init__(self, split: Split) -> None:
        self.split = split

    @property
    def schema(self) -> pa.Schema:
        return self.split.schema

    def sizes(self) -> Ints:
        if self.split.kind != "raw":
            return (self.split.token_counts() * bytes_per_token(self.split)).astype(np.int64)
        shards = self.split.info.shards
        return np.repeat([shard.bytes // shard.rows for shard in shards], [shard.rows for shard in shards])

    def read(self, start: int, stop: int, columns: list[str]) -> pa.RecordBatch:
        return self.split.take(np.arange(start, stop), columns)
