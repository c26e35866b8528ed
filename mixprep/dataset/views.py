"""Splits that are made of other splits: renamed, linked by a mixture's order, or joined end to end."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial, reduce

import numpy as np
import pyarrow as pa

from mixprep.arrow_types import convert, holds_json, merge
from mixprep.dataset.columns import MIXTURE_COLUMNS, label_dtype
from mixprep.dataset.files import DatasetFiles
from mixprep.dataset.identity import Hashes
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import SplitInfo
from mixprep.dataset.provenance import Tally
from mixprep.dataset.split import Split, StoredSplit, groups, restore_order
from mixprep.errors import DataError
from mixprep.ragged import Array, Ints, offsets_of, to_numpy

LINK = "link"
"""The column of an unmaterialized mixture that holds each row's position in `Manifest.links`."""

_BATCH_TOKENS = 1 << 22
# What `keep_text` stores. A source has the last two only if some row needs them.
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_TEXT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected", *TEMPLATE_COLUMNS)


def shared_schema(parts: Sequence[Split], vocabulary_size: int) -> pa.Schema:
    """The columns that survive a mix of tokenized splits, less `source` and `source_row`."""
    # Prompts keep every column, since a reward function reads them. The others keep those that all have.
    keeps_all = not parts[0].kind.has_answers
    names = dict.fromkeys(name for part in (parts if keeps_all else parts[:1]) for name in part.schema.names)
    types = {}
    for name in names:
        kinds = _types_of(parts, name)
        if name in (*MIXTURE_COLUMNS, "labels") or (len(kinds) < len(parts) and not keeps_all):
            continue
        is_text = name in _TEXT_COLUMNS and all(pa.types.is_nested(k) or holds_json(k) for k in kinds)
        # Any other column is left out if its types disagree.
        with suppress(TypeError):
            types[name] = reduce(partial(merge, strict=not (is_text or keeps_all)), kinds)
        if name == "input_ids" and _types_of(parts, "labels"):
            types["labels"] = pa.large_list(pa.from_numpy_dtype(label_dtype(vocabulary_size)))
    # Kept text would be wrong without these.
    for name in TEMPLATE_COLUMNS if types.keys() & _TEXT_COLUMNS else ():
        if 0 < len(kinds := _types_of(parts, name)) < len(parts):
            types[name] = reduce(merge, kinds)
    return pa.schema(types)


def _types_of(parts: Sequence[Split], name: str) -> list[pa.DataType]:
    return [part.schema.field(name).type for part in parts if part.schema.get_field_index(name) >= 0]


def _stored_name(part: Split, name: str) -> str:
    """Plain text stores no labels, and its ids stand for them."""
    return "input_ids" if name == "labels" and part.schema.get_field_index(name) < 0 else name


def _conformed(part: Split, schema: pa.Schema) -> "View":
    """`part` with the columns of `schema`, which are null where it has none."""
    stored, present = {name: _stored_name(part, name) for name in schema.names}, set(part.schema.names)
    return View(part, {new: old for new, old in stored.items() if old in present}, schema)


def gather(parts: Sequence[Split], part_of: Array, rows: Ints, schema: pa.Schema) -> pa.RecordBatch:
    """For each `i`, row `rows[i]` of `parts[part_of[i]]`. Plain text gets its ids as labels."""
    found = list(groups(part_of)) or [(0, np.empty(0, np.int64))]
    batches = [_conformed(parts[number], schema).take(rows[at]) for number, at in found]
    return restore_order(batches, [at for _, at in found])


def gather_keys(parts: Sequence[StoredSplit], part_of: Array, rows: Ints) -> Hashes:
    """The document keys of the rows that `gather` gives."""
    keys = np.empty(len(rows), np.uint64)
    for number, at in groups(part_of):
        keys[at] = parts[number].keys(rows[at])
    return keys


class LinkedSplit(StoredSplit):
    """A split whose shards hold the scalar columns, `source`, `source_row` and `link`, but no tokens."""

    def __init__(
        self,
        files: DatasetFiles,
        name: str,
        info: SplitInfo,
        kind: RowKind,
        parts: list[StoredSplit],
        vocabulary_size: int,
    ) -> None:
        super().__init__(files, name, info, kind)
        self.parts, self.vocabulary_size = parts, vocabulary_size

    @cached_property
    def _own_schema(self) -> pa.Schema:
        return self.files.schema(self.info.shards[0])

    @cached_property
    def schema(self) -> pa.Schema:
        own = map(self._own_schema.field, MIXTURE_COLUMNS)
        return pa.schema([*shared_schema(self.parts, self.vocabulary_size), *own])

    def stored_splits(self) -> list[StoredSplit]:
        return list(dict.fromkeys([self, *(each for part in self.parts for each in part.stored_splits())]))

    def views(self, name: str, rows: Ints) -> list[Array]:
        links, source_rows = self._own_values(LINK, rows), self._own_values("source_row", rows)
        found: dict[int, Array] = {}
        for number in set(links.tolist()):
            part, at = self.parts[number], np.flatnonzero(links == number)
            found.update(zip(at.tolist(), part.views(_stored_name(part, name), source_rows[at]), strict=True))
        return [found[position] for position in range(len(rows))]

    @property
    def has_keys(self) -> bool:
        return all(part.has_keys for part in self.parts)

    def keys(self, rows: Ints | None = None) -> Hashes:
        own = super().take(np.arange(len(self)) if rows is None else rows, [LINK, "source_row"])
        return gather_keys(self.parts, to_numpy(own[LINK]), to_numpy(own["source_row"]))

    def _own_values(self, name: str, rows: Ints) -> Ints:
        shards, positions = self.locate(rows)
        values = np.empty(len(rows), np.int64)
        for shard in set(shards.tolist()):
            here = shards == shard
            values[here] = to_numpy(self.shard(shard)[name])[positions[here]]
        return values

    def take(self, rows: Ints, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        names = list(self.schema.names if columns is None else columns)
        own = super().take(rows, self._own_schema.names)
        if linked := [self.schema.field(name) for name in names if name not in own.schema.names]:
            taken = gather(self.parts, to_numpy(own[LINK]), to_numpy(own["source_row"]), pa.schema(linked))
            for field in linked:
                own = own.append_column(field, taken[field.name])
        return own.select(names)

    def batches(
        self, columns: Sequence[str] | None = None, shards: Iterable[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        if columns is not None and set(columns) <= set(self._own_schema.names):
            yield from super().batches(columns, shards)
            return
        for number in range(len(self.info.shards)) if shards is None else shards:
            runs = np.cumsum(to_numpy(self.shard(number)["length"]), dtype=np.int64) // _BATCH_TOKENS
            for _, at in groups(runs):
                yield self.take(at + self.starts[number], columns)


class JoinedSplit(Split):
    """The rows of `parts` end to end, with the columns that a mixture of them would have."""

    def __init__(self, parts: Sequence[Split], vocabulary_size: int) -> None:
        self.home, self.name, self.kind = parts[0].home, parts[0].name, parts[0].kind
        self.info = SplitInfo([shard for part in parts for shard in part.info.shards], Tally())
        self.starts = offsets_of([shard.rows for shard in self.info.shards])
        self.parts, self.vocabulary_size = parts, vocabulary_size
        self.part_starts = offsets_of([len(part) for part in parts])
        self._part_starts = self.part_starts.tolist()

    @cached_property
    def schema(self) -> pa.Schema:
        return shared_schema(self.parts, self.vocabulary_size)

    def stored_splits(self) -> list[StoredSplit]:
        return [each for part in self.parts for each in part.stored_splits()]

    def views(self, name: str, rows: Ints) -> list[Array]:
        # Plain lists, since a batch has too few rows for NumPy to be quicker.
        starts, numbers = self._part_starts, rows.tolist()
        positions: dict[int, list[int]] = {}
        for position, row in enumerate(numbers):
            positions.setdefault(bisect_right(starts, row) - 1, []).append(position)
        found: dict[int, Array] = {}
        for number, at in positions.items():
            part, within = self.parts[number], np.array([numbers[each] - starts[number] for each in at])
            found.update(zip(at, part.views(_stored_name(part, name), within), strict=True))
        return [found[position] for position in range(len(rows))]

    def take(self, rows: Ints, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        part_of = self.part_starts.searchsorted(rows, side="right") - 1
        return gather(self.parts, part_of, rows - self.part_starts[part_of], self._schema_of(columns))

    def batches(
        self, columns: Sequence[str] | None = None, shards: Iterable[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        schema = self._schema_of(columns)
        places = [(part, number) for part in self.parts for number in range(len(part.info.shards))]
        for part, number in places if shards is None else (places[shard] for shard in shards):
            yield from _conformed(part, schema).batches(shards=[number])

    def _schema_of(self, columns: Sequence[str] | None) -> pa.Schema:
        return self.schema if columns is None else pa.schema(map(self.schema.field, columns))


class View(Split):
    """A split under other column names. Given a schema, its rows are converted to that.

    `columns` gives the stored name for each new one.
    """

    def __init__(self, split: Split, columns: Mapping[str, str], schema: pa.Schema | None = None) -> None:
        self.home, self.name, self.kind = split.home, split.name, split.kind
        self.info, self.starts = split.info, split.starts
        self.split, self.columns, self.target = split, columns, schema

    @cached_property
    def schema(self) -> pa.Schema:
        if self.target is not None:
            return self.target
        return pa.schema([(new, self.split.schema.field(old).type) for new, old in self.columns.items()])

    def stored_splits(self) -> list[StoredSplit]:
        return self.split.stored_splits()

    def take(self, rows: Ints, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        names = self.schema.names if columns is None else columns
        return self._convert(self.split.take(rows, self._stored(names)), names, len(rows))

    def batches(
        self, columns: Sequence[str] | None = None, shards: Iterable[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        names = self.schema.names if columns is None else columns
        for batch in self.split.batches(self._stored(names), shards):
            yield self._convert(batch, names, len(batch))

    def _stored(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self.columns[name] for name in names if name in self.columns))

    def _convert(self, batch: pa.RecordBatch, names: Sequence[str], rows: int) -> pa.RecordBatch:
        fields = [self.schema.field(name) for name in names]
        arrays = [
            _cast(batch[self.columns[field.name]], field)
            if field.name in self.columns
            else pa.nulls(rows, field.type)
            for field in fields
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def _cast(array: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return convert(array, field.type)
    except (pa.ArrowException, TypeError) as error:
        raise DataError(
            f"column {field.name!r} can't be stored as {field.type}, as the other sources need: {error}. "
            "Leave it out with keep_columns."
        ) from error
