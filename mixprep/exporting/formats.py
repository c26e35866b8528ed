"""What a format decides about an export, and the two general formats: Parquet and JSON Lines."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, ClassVar

import pyarrow as pa

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.kinds import RowKind
from mixprep.errors import DataError
from mixprep.exporting.options import ExportOptions
from mixprep.exporting.tables import ExportTable

Contents = dict[str, Iterable[Any]]
"""The buffers of each file of a plan, by what follows the stem in its name. The first file has the rows."""

FilesBySplit = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class FilePlan:
    """Consecutive rows of a split that make one file, with those that belong beside it."""

    split: str
    stem: str
    borders: list[int]
    """Of the batches, which become Parquet's row groups."""
    stage: int | None = None
    """From 1, where the mixture has several."""

    @property
    def rows(self) -> int:
        return self.borders[-1] - self.borders[0]

    def batches(self, table: ExportTable, *columns: str) -> Iterator[pa.RecordBatch]:
        return (table.read(start, stop, list(columns)) for start, stop in pairwise(self.borders))


class ExportFormat:
    """The files that one tool reads."""

    name: ClassVar[str]
    """The result's `format`."""
    tool: ClassVar[str] = ""
    kinds: ClassVar[tuple[RowKind, ...] | None] = None
    """The kinds of rows that it can hold. None is all."""
    # In data/, `datasets` takes the split from the file's name, whatever that split is called.
    folder: ClassVar[str] = "data/"

    def __init__(self, dataset: Dataset, options: ExportOptions) -> None:
        self.dataset, self.options = dataset, options

    def check(self) -> None:
        """Refuses what the format can't hold."""
        kind = self.dataset.kind
        if self.kinds is not None and kind not in self.kinds:
            held = " or ".join(each.noun for each in self.kinds)
            raise DataError(
                f"{self.dataset.home} holds {kind.noun}, and the files for {self.tool} hold {held}. "
                "Use --format parquet."
            )

    def stem(self, split: str, number: int, count: int, ending: str) -> str:
        """`ending` stands for the content, so that no new file takes the place of one that is in use."""
        return f"{self.folder}{split}-{number:05}-of-{count:05}-{ending}"

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        raise NotImplementedError

    def small_files(self, files: FilesBySplit, key: str) -> dict[str, bytes]:
        """What else the tool needs beside `files`."""
        return {}

    def config(self, folder: str, files: FilesBySplit) -> str | None:
        """The lines that make the trainer read `files`, which lie in `folder`."""
        return None

    def longest_row(self) -> int:
        return max(int(self.dataset.split(name).column("length").max()) for name in self.options.splits)


def parquet_of(batches: Iterator[pa.RecordBatch]) -> Contents:
    from mixprep.remote.parquet import encode_parquet

    first = next(batches)
    return {".parquet": encode_parquet(first.schema, chain([first], batches))}


class Parquet(ExportFormat):
    name = "parquet"

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        from mixprep.remote.parquet import encode_parquet

        names = list(dict.fromkeys(self.options.columns or table.schema.names))
        schema = pa.schema(map(table.schema.field, names))
        return {".parquet": encode_parquet(schema, plan.batches(table, *names))}


class JsonLines(ExportFormat):
    name = "jsonl"

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        from mixprep.exporting.jsonl import encode_jsonl

        names = dict.fromkeys(self.options.columns or table.schema.names)
        return {".jsonl": encode_jsonl(plan.batches(table, *names))}
