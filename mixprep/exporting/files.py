"""Cutting a dataset into files, and writing each as a task. `export` and `push` share this."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import count_tokens
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.identity import hash_batch, join_content
from mixprep.dataset.manifest import Shard
from mixprep.errors import DataError, OptionError, suggest
from mixprep.exporting import megatron
from mixprep.exporting.options import SHARD_BYTES, ExportOptions
from mixprep.exporting.tables import ExportTable, PackExport, RowExport, check_shards
from mixprep.hashing import digest
from mixprep.progress import track
from mixprep.ragged import Ints, offsets_of
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks
from mixprep.storage.output import StagingDir

_BATCH_BYTES = 16_000_000


@dataclass(frozen=True)
class FilePlan:
    """Consecutive rows of a split that make one file, or one pair of Megatron's."""

    split: str
    stem: str
    borders: list[int]
    """Of the batches, which become Parquet's row groups."""

    @property
    def rows(self) -> int:
        return self.borders[-1] - self.borders[0]


def open_table(dataset: Dataset, split: str, options: ExportOptions) -> ExportTable:
    if options.index is None:
        return RowExport(dataset.split(split))
    return PackExport(dataset, options.index, split)


def _cut(sizes: Ints, limit: int) -> list[int]:
    """The borders of the fewest even runs of rows that take about `limit` at most."""
    ends = offsets_of(sizes)
    targets = np.linspace(0, ends[-1], -(-ends[-1] // limit) + 1)[1:-1]
    return sorted({0, *np.searchsorted(ends, targets).tolist(), len(sizes)})


def plan_parts(dataset: Dataset, splits: Iterable[str], options: ExportOptions, key: str) -> list[FilePlan]:
    """Names end in a hash of the content, `key`, so that no new file takes the place of one in use."""
    # In data/, `datasets` takes the split from the name, whatever it is.
    folder = "" if options.format == "megatron" else "data/"
    parts = []
    for split in splits:
        table = open_table(dataset, split, options)
        for name in options.columns:
            if name not in table.schema.names:
                raise OptionError(
                    f"split {split!r} has no column {name!r}. {suggest(name, table.schema.names)}"
                )
        sizes = table.sizes()
        files = list(pairwise(_cut(sizes, options.shard_bytes or SHARD_BYTES[options.format])))
        for number, (start, stop) in enumerate(files):
            borders = [start + border for border in _cut(sizes[start:stop], _BATCH_BYTES)]
            parts.append(
                FilePlan(split, f"{folder}{split}-{number:05}-of-{len(files):05}-{key[:12]}", borders)
            )
    return parts


@dataclass
class FileWriter:
    location: str
    identity: str
    options: ExportOptions
    staging: StagingDir
    describe: bool = False
    """Also count the tokens and hash the rows, as a manifest needs."""

    def __post_init__(self) -> None:
        self._tables: dict[str, ExportTable] = {}

    @cached_property
    def dataset(self) -> Dataset:
        dataset = open_dataset(self.location)
        if dataset.identity != self.identity:
            raise DataError(f"{self.location} was rebuilt while it was being read. Run the command again.")
        return dataset

    def __call__(self, part: FilePlan) -> list[Shard]:
        task = digest(part.stem)
        if (files := self.staging.finished(task, list[Shard])) is None:
            files = self._write(part)
            self.staging.commit(task, files, {file.file: file.bytes for file in files})
        return files

    def _write(self, part: FilePlan) -> list[Shard]:
        if part.split not in self._tables:
            self._tables[part.split] = open_table(self.dataset, part.split, self.options)
        table = self._tables[part.split]

        def read(*columns: str) -> Iterator[pa.RecordBatch]:
            return (table.read(start, stop, list(columns)) for start, stop in pairwise(part.borders))

        names = list(dict.fromkeys(self.options.columns or table.schema.names))
        if self.options.format == "megatron":
            dtype = megatron.id_type(self.dataset)
            return [
                self._store(part, "bin", megatron.encode_bin(read("input_ids"), dtype)),
                self._store(part, "idx", megatron.encode_idx(read("length"), dtype)),
            ]
        if self.options.format == "jsonl":
            from mixprep.exporting.jsonl import encode_jsonl

            return [self._store(part, "jsonl", encode_jsonl(read(*names)))]
        return [self._write_parquet(part, pa.schema(map(table.schema.field, names)), read(*names))]

    def _write_parquet(self, part: FilePlan, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Shard:
        from mixprep.remote.parquet import encode_parquet

        if not self.describe:
            return self._store(part, "parquet", encode_parquet(schema, batches))
        kind, seen = self.dataset.manifest.kind, []

        def note(batch: pa.RecordBatch) -> pa.RecordBatch:
            tokens = (0, 0) if kind == "raw" else count_tokens(batch)
            seen.append(Shard("", len(batch), 0, "", hash_batch(batch, kind), *tokens))
            return batch

        file = self._store(part, "parquet", encode_parquet(schema, map(note, batches)))
        return replace(
            file,
            content=join_content(seen),
            tokens=sum(batch.tokens for batch in seen),
            trained_tokens=sum(batch.trained_tokens for batch in seen),
        )

    def _store(self, part: FilePlan, extension: str, buffers: Iterable[Any]) -> Shard:
        name, hasher = f"{part.stem}.{extension}", hashlib.sha256()

        def hashed() -> Iterator[Any]:
            for buffer in buffers:
                hasher.update(buffer)
                yield buffer

        self.staging.data.write(name, hashed())
        return Shard(name, part.rows, self.staging.data.size(name) or 0, hasher.hexdigest(), content="")


def write_parts(
    dataset: Dataset,
    parts: Sequence[FilePlan],
    options: ExportOptions,
    staging: StagingDir,
    run: RunOptions,
    *,
    describe: bool = False,
) -> dict[str, list[Shard]]:
    """The files of each split. Those that an earlier run finished are kept."""
    check_shards(dataset.split(part.split) for part in parts)
    writer = FileWriter(dataset.home.location, dataset.identity, options, staging, describe)
    files: dict[str, list[Shard]] = {}
    with track("write", sum(part.rows for part in parts)) as advance:
        for part, written in zip(parts, run_tasks(writer, parts, run), strict=True):
            files.setdefault(part.split, []).extend(written)
            advance(part.rows)
    return files
