"""Cutting a dataset into files, and writing each as a task. `export` and `push` share this."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.identity import hash_batch, join_content
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import Shard
from mixprep.dataset.split import check_shards
from mixprep.errors import DataError, OptionError, suggest
from mixprep.exporting.finetuning import Axolotl, LlamaFactory, Verl
from mixprep.exporting.formats import ExportFormat, FilePlan, JsonLines, Parquet
from mixprep.exporting.options import ExportOptions
from mixprep.exporting.pretraining import Megatron, NanoGpt, Olmo
from mixprep.exporting.tables import ExportTable, open_table, stage_ranges
from mixprep.progress import track
from mixprep.ragged import Ints, offsets_of
from mixprep.records import digest
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks
from mixprep.storage.output import StagingDir

FORMATS: dict[str, type[ExportFormat]] = {
    "parquet": Parquet,
    "jsonl": JsonLines,
    "megatron": Megatron,
    "axolotl": Axolotl,
    "llamafactory": LlamaFactory,
    "verl": Verl,
    "nanogpt": NanoGpt,
    "olmo": Olmo,
}

_BATCH_BYTES = 16_000_000


def stage_folder(options: ExportOptions, stage: int | None) -> str:
    """A trainer is pointed at a folder, so each stage gets one, with its own copy of the other splits."""
    return f"stage{stage}/" if stage and options.trainer else ""


def plan_files(
    dataset: Dataset, splits: Iterable[str], options: ExportOptions, key: str, *, by_stage: bool = False
) -> list[FilePlan]:
    """`key` is a hash of the content. With `by_stage`, no file holds rows of two stages of a mixture."""
    writer = FORMATS[options.target](dataset, options)
    tables = {split: open_table(dataset, split, options.index) for split in splits}
    stages = stage_ranges(dataset, tables["train"]) if by_stage and "train" in tables else []
    staged = {number: rows for number, rows in enumerate(stages, 1) if len(stages) > 1 and rows[0] < rows[1]}
    plans = []
    for split, table in tables.items():
        names = table.schema.names
        if missing := [name for name in options.columns if name not in names]:
            raise OptionError(f"split {split!r} has no column {missing[0]!r}. {suggest(missing[0], names)}")
        sizes = table.sizes()
        sections: dict[int | None, tuple[int, int]] = {None: (0, len(sizes))}
        if staged and split == "train":
            sections = dict(staged.items())
        elif staged and options.trainer:
            sections = dict.fromkeys(staged, sections[None])
        files = [
            (stage, rows)
            for stage, section in sections.items()
            for rows in pairwise(_cut(sizes, *section, options.file_limit))
        ]
        for number, (stage, rows) in enumerate(files):
            ending = f"stage{stage}-{key[:12]}" if stage and not options.trainer else key[:12]
            stem = stage_folder(options, stage) + writer.stem(split, number, len(files), ending)
            plans.append(FilePlan(split, stem, _cut(sizes, *rows, _BATCH_BYTES), stage))
    return plans


def _cut(sizes: Ints, start: int, stop: int, limit: int | None) -> list[int]:
    """The borders of the fewest even runs of these rows that each take about `limit` bytes at most."""
    ends = offsets_of(sizes[start:stop])
    count = -(-ends[-1] // limit) if limit else 1
    targets = np.linspace(0, ends[-1], count + 1)[1:-1]
    return sorted({start, *(start + np.searchsorted(ends, targets)).tolist(), stop})


class _DescribedTable:
    """Counts the tokens and hashes the rows of what is read through it."""

    def __init__(self, table: ExportTable, kind: RowKind) -> None:
        self._table, self._kind, self.schema, self.sizes = table, kind, table.schema, table.sizes
        self._seen: list[Shard] = []

    def read(self, start: int, stop: int, columns: list[str]) -> pa.RecordBatch:
        batch = self._table.read(start, stop, columns)
        content, tokens = hash_batch(batch, self._kind), self._kind.count_tokens(batch)
        self._seen.append(Shard("", len(batch), 0, "", content, *tokens))
        return batch

    def describe(self, file: Shard) -> Shard:
        return replace(
            file,
            content=join_content(self._seen),
            tokens=sum(batch.tokens for batch in self._seen),
            trained_tokens=sum(batch.trained_tokens for batch in self._seen),
        )


@dataclass
class FileWriter:
    """The task that writes a plan's files. It opens the dataset in the worker."""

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

    def __call__(self, plan: FilePlan) -> list[Shard]:
        task = digest(plan.stem)
        if (files := self.staging.finished(task, list[Shard])) is None:
            files = self._write(plan)
            self.staging.commit(task, files, {file.file: file.bytes for file in files})
        return files

    def _write(self, plan: FilePlan) -> list[Shard]:
        if plan.split not in self._tables:
            self._tables[plan.split] = open_table(self.dataset, plan.split, self.options.index)
        table = self._tables[plan.split]
        described = _DescribedTable(table, self.dataset.kind) if self.describe else None
        contents = FORMATS[self.options.target](self.dataset, self.options).encode(plan, described or table)
        first, *beside = (self._store(plan.stem + ending, buffers) for ending, buffers in contents.items())
        first = replace(first, rows=plan.rows)
        return [described.describe(first) if described else first, *beside]

    def _store(self, name: str, buffers: Iterable[Any]) -> Shard:
        hasher = hashlib.sha256()

        def hashed() -> Iterator[Any]:
            for buffer in buffers:
                hasher.update(buffer)
                yield buffer

        self.staging.data.write(name, hashed())
        return Shard(name, 0, self.staging.data.size(name) or 0, hasher.hexdigest(), content="")


def write_files(
    dataset: Dataset,
    plans: Sequence[FilePlan],
    options: ExportOptions,
    staging: StagingDir,
    run: RunOptions,
    *,
    describe: bool = False,
) -> list[list[Shard]]:
    """The files of each plan. Those that an earlier run finished are kept."""
    # Damage would otherwise pass into new files, whose own hashes are right.
    check_shards(dataset.split(name) for name in {plan.split for plan in plans})
    writer = FileWriter(dataset.home.location, dataset.identity, options, staging, describe)
    files = []
    with track("write", sum(plan.rows for plan in plans)) as advance:
        for plan, written in zip(plans, run_tasks(writer, plans, run), strict=True):
            files.append(written)
            advance(plan.rows)
    return files
