"""What planning needs to know of a split's rows: small columns, and never a token."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mixprep.dataset.columns import IGNORE
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_options import IndexOptions, StageShape
from mixprep.dataset.kinds import ColumnReader, RowKind
from mixprep.dataset.mixture import MixtureRecord, Unit
from mixprep.dataset.split import Split
from mixprep.dataset.views import LINK, LinkedSplit
from mixprep.errors import DataError
from mixprep.findings import Option
from mixprep.indexing.steps import StepShape
from mixprep.ragged import Array, Ints, Ragged, offsets_of, ranges, to_numpy

_SAMPLE_RUN = 256


@dataclass(frozen=True)
class Passes:
    """How a mixture goes through one source: in passes of `size` rows, after any `first` of other sizes."""

    size: int
    first: Sequence[int] = ()
    ordered: bool = False
    """Whether each pass is in the order of `order_by`, which must not be shuffled."""

    def ends(self, start: int, stop: int) -> Ints:
        """After how many of the source's rows each pass ends, from `start` to before `stop`."""
        ends = np.append(np.cumsum([0, *self.first])[:-1], np.arange(sum(self.first), stop, self.size))
        return ends[(ends >= start) & (ends < stop)]


@dataclass(frozen=True, kw_only=True)
class RowTable:
    """The rows of one split, stored or only planned."""

    split: str
    kind: RowKind
    column: ColumnReader
    lengths: Array
    borders: list[int]
    """The first row of each stage, then the number of rows."""
    shard_starts: Ints
    """The first row of each shard, then the number of rows."""
    plain_text: bool = False
    """Whether all rows are known to be plain text, which alone may be cut."""
    mixture: MixtureRecord | None = None
    source_names: list[str] = field(default_factory=list)
    """Sorted. Only those that have rows here."""
    sources: Array | None = None
    """In a mixture, each row's position in `source_names`."""
    passes: list[Passes] = field(default_factory=list)
    """For each of `source_names`."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def unit(self) -> Unit:
        return self.mixture.unit if self.mixture else "rows"

    @cached_property
    def amounts(self) -> Array:
        """Each row's size in the mixture's unit."""
        if self.plain_text and self.unit == "trained_tokens":
            return self.lengths  # Every token is trained, and this saves a column.
        return row_amounts(self.unit, self.kind, self.lengths, self.column)

    def stage_options(self, options: IndexOptions) -> list[IndexOptions]:
        return options.by_stage(stage_shapes(self.mixture), self.split)

    def place(self, stage: int) -> str:
        """What a message calls that stage, counted from 1."""
        return f"stage {stage} of {self.split!r}" if len(self.borders) > 2 else repr(self.split)

    def sample(self, stride: int) -> "RowTable":
        """About one row in `stride`. They are taken in runs, which keep a mixture's pattern of sources."""
        starts = np.arange(0, len(self), _SAMPLE_RUN * stride)
        rows = ranges(starts, np.minimum(len(self) - starts, _SAMPLE_RUN))
        return replace(
            self,
            column=lambda name: self.column(name)[rows],
            lengths=self.lengths[rows],
            borders=np.searchsorted(rows, self.borders).tolist(),
            shard_starts=np.searchsorted(rows, self.shard_starts),
            sources=None if self.sources is None else self.sources[rows],
        )


def stage_shapes(mixture: MixtureRecord | None) -> list[StageShape]:
    return [stage.index for stage in mixture.stages] if mixture else []


def read_tables(dataset: Dataset) -> dict[str, RowTable]:
    return {name: read_table(dataset, split) for name, split in dataset.splits.items()}


def read_table(dataset: Dataset, split: Split) -> RowTable:
    plain_text = split.kind.is_plain_text(split.schema.names)
    if dataset.is_mixture:
        table = _mixture_table(
            split.name, split.kind, dataset.manifest.mixture, *split.sources(), split.column
        )
        return replace(table, shard_starts=split.starts, plain_text=plain_text)
    return RowTable(
        split=split.name,
        kind=split.kind,
        column=split.column,
        lengths=split.column("length"),
        borders=[0, len(split)],
        shard_starts=split.starts,
        plain_text=plain_text,
    )


def mixture_table(
    split: str,
    kind: RowKind,
    record: MixtureRecord | None,
    source_names: Sequence[str],
    sources: Array,
    column: ColumnReader,
) -> RowTable:
    """The table of a mixture's split, which need not be written yet. `sources` count in `source_names`."""
    present = np.zeros(len(source_names), bool)
    present[sources] = True
    names = sorted(name for name, found in zip(source_names, present, strict=True) if found)
    if names != list(source_names):
        positions = {name: position for position, name in enumerate(names)}
        codes = [positions.get(name, 0) for name in source_names]
        sources = np.array(codes, np.min_scalar_type(len(names)))[sources]
    return _mixture_table(split, kind, record, names, sources, column)


def _mixture_table(
    split: str,
    kind: RowKind,
    record: MixtureRecord | None,
    names: list[str],
    sources: Array,
    column: ColumnReader,
) -> RowTable:
    borders, passes = [0, len(sources)], dict.fromkeys(names, Passes(len(sources)))
    if record and split == "train":
        borders = [*(stage.start for stage in record.stages), len(sources)]
        for source in record.sources:
            passes[source.name] = Passes(
                source.available["rows"] or len(sources), source.first_passes, source.keeps_order
            )
    return RowTable(
        split=split,
        kind=kind,
        column=column,
        lengths=column("length") if kind.has_tokens else np.zeros(len(sources), np.int32),
        borders=borders,
        shard_starts=np.array([0, len(sources)]),
        mixture=record,
        source_names=names,
        sources=sources,
        passes=[passes[name] for name in names],
    )


def row_amounts(unit: Unit, kind: RowKind, lengths: Array, column: ColumnReader) -> Array:
    """Each row's size in `unit`. A pair's tokens are those of both sides."""
    if unit == "rows":
        return np.ones(len(lengths), np.int8)
    if unit == "trained_tokens":
        return column("trained_length")
    return kind.tokens(lambda name: lengths if name == "length" else column(name))


def predicted_tokens(split: Split) -> Array:
    """For each row, the trained tokens that a model predicts: all but one that comes first."""
    trained = split.column("trained_length")
    if split.kind.is_paired:
        trained[split.column("prompt_length") == 0] -= 2
    else:
        trained -= _starts_trained(split, trained)
    return trained.astype(np.int16) if trained.max(initial=0) < 1 << 15 else trained


def _starts_trained(split: Split, trained: Array) -> Array:
    """For each row, whether its first token is marked as trained."""
    if "labels" not in split.schema.names:
        return np.asarray(trained > 0)
    if isinstance(split, LinkedSplit):
        by_source = [_starts_trained(source, source.column("trained_length")) for source in split.parts]
        joined, firsts = np.concatenate(by_source), offsets_of(list(map(len, by_source)))
        links = split.batches([LINK, "source_row"])
        return np.concatenate([joined[firsts[to_numpy(b[LINK])] + to_numpy(b["source_row"])] for b in links])
    starts: Array = (trained == split.column("length")) & (trained > 0)
    # Only for a row that is partly trained do the labels have to say, and most shards record that none does.
    for number, shard in enumerate(split.info.shards):
        rows = slice(split.starts[number], split.starts[number + 1])
        unsure = np.flatnonzero((trained[rows] > 0) & ~starts[rows])
        if len(unsure) and shard.trained_starts != 0:
            labels = Ragged.from_arrow(split.shard_columns(number, ["labels"])["labels"])
            starts[rows][unsure] = labels.values[labels.offsets[unsure]] != IGNORE
    return starts


def refuse_overlong(table: RowTable, options: IndexOptions) -> None:
    """Refuses rows that no step of their stage can hold, or that it would cut although they are no text."""
    if options.strategy == "concat":
        _refuse_all_but_text(table)
    for stage, own in enumerate(table.stage_options(options), 1):
        shape, (start, stop) = StepShape.of(own, table.kind), table.borders[stage - 1 : stage + 1]
        if shape.pack_length:
            refuse_unpackable(table, shape.pack_length, stage)
        elif shape.budget is not None and start < stop:
            row = start + int(table.lengths[start:stop].argmax())
            needed = max(int(shape.padded(table.lengths[row : row + 1])[0]), 1)
            if needed > shape.budget:
                needed *= len(table.kind.sides)
                raise DataError(
                    f"{_name_row(table, row)} of {table.place(stage)} takes {needed:,} tokens, and a step "
                    f"has only {own.batch_tokens:,}. Use ",
                    Option("batch_tokens", needed),
                    " or more, or tokenize again with a lower ",
                    Option("max_length"),
                    ".",
                )


def refuse_unpackable(table: RowTable, pack_length: int, stage: int | None = None) -> None:
    """Refuses rows that are longer than a pack, unless they are plain text. With `stage`, only its rows."""
    start, stop = table.borders[stage - 1 : stage + 1] if stage else (0, len(table))
    rows = _not_text_over(table, pack_length, start, stop)
    if len(rows):
        row, longest = int(rows[table.lengths[rows].argmax()]), table.lengths[rows].max()
        place = table.place(stage) if stage else repr(table.split)
        raise DataError(
            f"{len(rows):,} of the rows in {place} are longer than a pack of {pack_length:,}, and "
            f"only plain text is split. The longest is {_name_row(table, row)} with {longest:,} tokens. "
            "Use ",
            Option("pack_length", int(longest)),
            " or more, or tokenize again with ",
            Option("max_length", pack_length),
            ".",
        )


def _refuse_all_but_text(table: RowTable) -> None:
    rows = _not_text_over(table, 0, 0, len(table))
    if len(rows):
        raise DataError(
            f"strategy concat cuts rows anywhere, which would part answers from their prompts, and "
            f"{_name_row(table, int(rows[0]))} of {table.split!r} is not plain text. Use ",
            Option("strategy", "pack"),
            ", which keeps such rows whole.",
        )


def _not_text_over(table: RowTable, limit: int, start: int, stop: int) -> Ints:
    """The rows from `start` to `stop` that are over `limit` tokens, if their source's may not be cut."""
    if table.plain_text:
        return np.empty(0, np.int64)
    overlong = table.lengths[start:stop] > limit
    if table.mixture and table.sources is not None:
        cuttable = {
            source.name
            for source in table.mixture.sources
            # A source that is itself a mixture may hold long text beside short chats.
            if source.recipe == "text"
            or (source.longest_unsplittable is not None and source.longest_unsplittable <= limit)
        }
        overlong &= np.array([name not in cuttable for name in table.source_names])[table.sources[start:stop]]
    return start + np.flatnonzero(overlong)


def _name_row(table: RowTable, row: int) -> str:
    if table.sources is None:
        return f"row {row}"
    return f"row {row}, from {table.source_names[table.sources[row]]!r},"
