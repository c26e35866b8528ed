"""What is written for one split: its rows, or the packs of an index."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import pyarrow as pa

from mixprep.errors import DataError
from mixprep.progress import track
from mixprep.ragged import Ints
from mixprep.store.linked import LinkedSplit
from mixprep.store.shards import sha256_of
from mixprep.store.split import Split


class Table(Protocol):
    @property
    def schema(self) -> pa.Schema: ...

    def sizes(self) -> Ints:
        """About how many bytes each row takes in memory."""

    def read(self, start: int, stop: int, columns: list[str]) -> pa.RecordBatch: ...


def _holders(split: Split) -> list[Split]:
    """The splits whose shards hold the tokens."""
    return (
        [each for part in split.parts for each in _holders(part)]
        if isinstance(split, LinkedSplit)
        else [split]
    )


def check_shards(splits: Iterable[Split]) -> None:
    """Damage would otherwise pass into new files, whose own hashes are right."""
    shards = {
        part.root / shard.file: shard
        for split in set(splits)
        for part in [split, *_holders(split)]
        for shard in part.info.shards
    }
    total = sum(shard.bytes for shard in shards.values())
    with track("check", total, "bytes") as advance, ThreadPoolExecutor(4) as pool:
        for (path, shard), found in zip(shards.items(), pool.map(sha256_of, shards), strict=True):
            if found != shard.sha256:
                pool.shutdown(cancel_futures=True)
                raise DataError(
                    f"{path} is damaged: its hash differs from the manifest's. "
                    "Restore it, or build again with --overwrite."
                )
            advance(shard.bytes)


def bytes_per_token(split: Split) -> float:
    """With the share of every other column."""
    shards = [shard for part in _holders(split) for shard in part.info.shards]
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
