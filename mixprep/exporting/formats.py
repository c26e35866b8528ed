"""What a format decides about an export, and the two general formats: Parquet and JSON Lines."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, ClassVar, TypedDict

import pyarrow as pa

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.kinds import RowKind
from mixprep.errors import DataError
from mixprep.exporting.kept_text import TOOLS, VARIABLES, KeptText, holds_text
from mixprep.exporting.options import ExportOptions
from mixprep.exporting.tables import ExportTable
from mixprep.findings import note, warn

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


class TrlSettings(TypedDict, total=False):
    """The keywords of TRL's config without which it would train on other rows, or in another order."""

    max_length: None
    packing: bool
    chat_template_kwargs: dict[str, Any]
    train_sampling_strategy: str
    shuffle_dataset: bool


# KTOTrainer shuffles its rows whatever it is told.
_TRL_IN_ORDER: dict[str, TrlSettings] = {
    "SFTTrainer": {"train_sampling_strategy": "sequential"},
    "DPOTrainer": {"train_sampling_strategy": "sequential"},
    "GRPOTrainer": {"shuffle_dataset": False},
}


class ExportFormat:
    """The files that one tool reads."""

    name: ClassVar[str]
    """The result's `format`."""
    tool: ClassVar[str] = ""
    kinds: ClassVar[tuple[RowKind, ...] | None] = None
    """The kinds of rows that it can hold. None is all."""
    # In data/, `datasets` takes the split from the file's name, whatever that split is called.
    folder: ClassVar[str] = "data/"
    reads_urls: ClassVar[bool] = False
    """Whether the tool can read its files from an object store."""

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

    @property
    def is_ordered(self) -> bool:
        """Whether `order_by` has given the train rows an order, which a trainer must not shuffle."""
        mixture = self.dataset.manifest.mixture
        sources = mixture.sources if mixture and "train" in self.options.splits else []
        return any(source.keeps_order for source in sources)

    def warn_of_lost_order(self, trainer: str) -> None:
        if self.is_ordered:
            warn("order_lost", f"{trainer} shuffles its rows, so the order of order_by will be lost")

    def stem(self, split: str, number: int, count: int, ending: str) -> str:
        """`ending` stands for the content, so that no new file takes the place of one that is in use."""
        return f"{self.folder}{split}-{number:05}-of-{count:05}-{ending}"

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        raise NotImplementedError

    def small_files(self, files: FilesBySplit, key: str) -> dict[str, bytes]:
        """What else the tool needs beside `files`."""
        return {}

    def config(self, folder: str, files: FilesBySplit, key: str) -> str | None:
        """The lines that make the trainer read `files`, which lie in `folder`. `key` is their hash."""
        return None

    def trl_settings(self) -> TrlSettings | None:
        return None

    def longest_row(self) -> int:
        return max(int(self.dataset.split(name).column("length").max()) for name in self.options.splits)


def parquet_of(batches: Iterator[pa.RecordBatch]) -> Contents:
    from mixprep.remote.parquet import encode_parquet

    first = next(batches)
    return {".parquet": encode_parquet(first.schema, chain([first], batches))}


class _AnyColumns(ExportFormat):
    """The stored columns, or those chosen, as TRL's trainers read them."""

    def columns(self, table: ExportTable) -> list[str]:
        names = table.schema.names
        if not (chosen := self.options.columns):
            return list(names)
        beside = [name for name in (TOOLS, VARIABLES) if name in names and holds_text(self.dataset, chosen)]
        return list(dict.fromkeys([*chosen, *beside]))

    @cached_property
    def _stored(self) -> set[str]:
        return {name for split in self.options.splits for name in self.dataset.split(split).schema.names}

    @cached_property
    def _text(self) -> KeptText | None:
        if self.options.index or not holds_text(self.dataset, self.options.columns or self._stored):
            return None
        return KeptText(self.dataset, self.options, f"TRL's {self.dataset.kind.trainer}")

    @property
    def _is_tokenized_again(self) -> bool:
        """SFTTrainer takes the ids and labels if they are there. The other trainers never do."""
        has_ids = not self.options.columns or "input_ids" in self.options.columns
        return self._text is not None and not (self.dataset.kind.has_one_loss and has_ids)

    def check(self) -> None:
        if (trainer := self.dataset.kind.trainer) and trainer not in _TRL_IN_ORDER:
            self.warn_of_lost_order(f"TRL's {trainer}")
        if (text := self._text) is None:
            return
        chosen = self.options.columns
        if chosen and (added := [name for name in (TOOLS, VARIABLES) if name in self._stored - {*chosen}]):
            note("columns_added", f"also writing {' and '.join(added)}, by which a trainer renders the text")
        if self._is_tokenized_again:
            text.check(instead="Choose --columns that hold no text")
        elif differing := text.differing_rows():
            warn(
                "inexact_text",
                f"the text of {differing:,} row(s) doesn't give their tokens and mask, as where a turn is "
                "masked. Train on input_ids and labels.",
                count=differing,
            )

    def small_files(self, files: FilesBySplit, key: str) -> dict[str, bytes]:
        # Its template may not be the model's own.
        return self.dataset.tokenizer_files() if self._is_tokenized_again else {}

    def trl_settings(self) -> TrlSettings | None:
        settings: TrlSettings = {}
        if self.options.index:
            settings = {"max_length": None, "packing": False}
        elif self.dataset.kind.has_answers:
            settings = {"max_length": None}
        elif variables := self._text and self._text.variables:
            settings = {"chat_template_kwargs": dict(variables)}
        if self.is_ordered:
            settings |= _TRL_IN_ORDER.get(self.dataset.kind.trainer, {})
        return settings or None


class Parquet(_AnyColumns):
    name = "parquet"

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        from mixprep.remote.parquet import encode_parquet

        names = self.columns(table)
        schema = pa.schema(map(table.schema.field, names))
        return {".parquet": encode_parquet(schema, plan.batches(table, *names))}


class JsonLines(_AnyColumns):
    name = "jsonl"

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        from mixprep.exporting.jsonl import encode_jsonl

        return {".jsonl": encode_jsonl(plan.batches(table, *self.columns(table)))}
