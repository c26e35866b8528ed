"""Fetching one file of a pull, checking it, and turning Parquet back into shards."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from mixprep.errors import MixprepError
from mixprep.hashing import digest
from mixprep.hub.origins import Origin
from mixprep.store.content import join_content
from mixprep.store.manifest import Kind, Shard
from mixprep.store.output import Area
from mixprep.store.shards import sha256_of, write_shard


@dataclass(frozen=True)
class Wanted:
    name: str
    sha256: str | None
    rows: tuple[str, int, Shard] | None = None
    """For a shard: its split, its position there, and its entry in the manifest."""


@dataclass(frozen=True)
class Fetcher:
    origin: Origin
    kind: Kind
    area: Area
    scratch: Path

    def __call__(self, wanted: Wanted) -> list[Shard]:
        """Stores the file, and returns the shards that it gave."""
        task = digest(wanted.name)
        if (shards := self.area.finished(task, list[Shard])) is not None:
            return shards
        with self.fetched(wanted) as path:
            if wanted.rows and wanted.name.endswith(".parquet"):
                shards = self._unpack(path, *wanted.rows)
                sizes = {shard.file: shard.bytes for shard in shards}
            else:
                shards, sizes = [wanted.rows[2]] if wanted.rows else [], {wanted.name: path.stat().st_size}
                with path.open("rb") as file:
                    self.area.data.write(wanted.name, iter(lambda: file.read(1 << 22), b""))
        self.area.commit(task, shards, sizes)
        return shards

    @contextmanager
    def fetched(self, wanted: Wanted) -> Iterator[Path]:
        self.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            path = self.origin.fetch(wanted.name, Path(folder))
            if wanted.sha256 is not None and sha256_of(path) != wanted.sha256:
                raise self._damaged(wanted.name, "its hash differs from the manifest's")
            yield path

    def _unpack(self, path: Path, split: str, number: int, listed: Shard) -> list[Shard]:
        from mixprep.exporting.parquet import decode_parquet

        try:
            shards = [
                write_shard(self.area.data, split, f"{number:05}-{group:05}", batch, self.kind)
                for group, batch in enumerate(decode_parquet(path))
            ]
        except (pa.ArrowException, KeyError, TypeError) as error:
            raise self._damaged(listed.file, f"it can't be read ({error})") from error
        counts = [
            sum(getattr(shard, key) for shard in shards) for key in ("rows", "tokens", "trained_tokens")
        ]
        if [*counts, join_content(shards)] != [
            listed.rows,
            listed.tokens,
            listed.trained_tokens,
            listed.content,
        ]:
            raise self._damaged(listed.file, "its rows differ from the manifest's")
        return shards

    def _damaged(self, name: str, cause: str) -> MixprepError:
        # Not a DataError, after which the files that have arrived would be cleared.
        return MixprepError(
            f"{self.origin}/{name} is damaged: {cause}. Pull again; if that fails too, upload it again."
        )
