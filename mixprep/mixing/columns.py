"""The columns of a mixture, and each source's rows seen in that form."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import combinations

import pyarrow as pa

from mixprep.errors import DataError, OptionError, suggest
from mixprep.mixing.config import MixConfig
from mixprep.ragged import Ints
from mixprep.sources.batch import fold
from mixprep.sources.values import convert, holds_json, merge
from mixprep.store.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.store.split import Split

OWN_COLUMNS = (*TOKEN_COLUMNS, *SCALAR_COLUMNS)


def find_column(schema: pa.Schema, name: str) -> str | None:
    """The stored column that a user means by `name`."""
    for wanted in (f"original_{name}", name):
        found = [stored for stored in schema.names if fold(stored) == fold(wanted)]
        if found:
            return wanted if wanted in found else found[0]
    return None


def require_column(schema: pa.Schema, name: str, key: str) -> str:
    if (found := find_column(schema, name)) is None:
        raise OptionError(f"{key} names {name!r}, which it lacks. {suggest(name, schema.names)}")
    return found


def choose_columns(
    split: Split, keep: Sequence[str] | None, rename: Mapping[str, str], *, is_mixture: bool
) -> dict[str, str]:
    """For each column that the source offers, the stored column. `keep` may use old or new names."""
    schema, own = split.schema, () if split.kind == "raw" else OWN_COLUMNS
    new_names = {require_column(schema, old, "rename"): new for old, new in rename.items()}
    stored = [name for name in schema.names if not (is_mixture and name in MIXTURE_COLUMNS)]
    if keep is not None:
        old_names = {new: old for old, new in new_names.items()}
        kept = [old_names.get(name) or require_column(schema, name, "keep_columns") for name in keep]
        stored = list(dict.fromkeys([*(name for name in stored if name in own), *kept]))
    columns: dict[str, str] = {}
    for old in stored:
        new = new_names.get(old, old)
        if old != new and (old in own or new in own):
            raise OptionError(f"{old!r} can't become {new!r}, as one is mixprep's own column.")
        new = f"original_{new}" if new in MIXTURE_COLUMNS else new
        if columns.setdefault(new, old) != old:
            raise OptionError(f"{columns[new]!r} and {old!r} both become {new!r}. Rename one.")
    return columns


class View(Split):
    """A split under other column names. Given a schema, its rows are converted to that."""

    def __init__(self, split: Split, columns: Mapping[str, str], schema: pa.Schema | None = None) -> None:
        super().__init__(split.root, split.name, split.info, split.kind)
        self.split, self.columns, self.target = split, columns, schema

    @cached_property
    def schema(self) -> pa.Schema:
        if self.target is not None:
            return self.target
        return pa.schema([(new, self.split.schema.field(old).type) for new, old in self.columns.items()])

    def _stored(self, names: Sequence[str]) -> list[str]:
        return [self.columns[name] for name in names if name in self.columns]

    def _convert(self, batch: pa.RecordBatch, names: Sequence[str], rows: int) -> pa.RecordBatch:
        fields = [self.schema.field(name) for name in names]
        arrays = [
            _cast(batch[self.columns[field.name]], field)
            if field.name in self.columns
            else pa.nulls(rows, field.type)
            for field in fields
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))

    def take(self, rows: Ints, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        names = self.schema.names if columns is None else columns
        return self._convert(self.split.take(rows, self._stored(names)), names, len(rows))

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        names = self.schema.names if columns is None else columns
        for batch in self.split.batches(self._stored(names)):
            yield self._convert(batch, names, len(batch))


def _cast(array: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return convert(array, field.type)
    except (pa.ArrowException, TypeError) as error:
        raise DataError(
            f"column {field.name!r} can't be stored as {field.type}, as the other sources need: {error}. "
            "Leave it out with keep_columns."
        ) from error


def raw_schema(config: MixConfig, parts: Sequence[tuple[str, pa.Schema]]) -> pa.Schema:
    """The schema that holds the rows of all `parts`, which are given with the name of their source."""
    fields = []
    for name in dict.fromkeys(name for _, schema in parts for name in schema.names):
        having = [(source, schema.field(name).type) for source, schema in parts if name in schema.names]
        lacking = [(source, schema) for source, schema in parts if name not in schema.names]
        if lacking and config.unshared_columns == "error":
            raise DataError(
                f"column {name!r} is in {having[0][0]} but not in {lacking[0][0]}, which has "
                f"{', '.join(lacking[0][1].names)}. Make them agree with keep_columns or rename, or set "
                "unshared_columns: drop or fill."
            )
        if not lacking or config.unshared_columns == "fill":
            fields.append((name, _common_type(name, having)))
    if not fields:
        listed = "; ".join(f"{source} has {', '.join(schema.names)}" for source, schema in parts[:5])
        raise DataError(f"the sources share no column: {listed}. Make them agree with rename.")
    return pa.schema(fields)


def _agree(first: pa.DataType, second: pa.DataType) -> bool:
    """Widths, and the keys of objects, may differ. Text and numbers, say, may not."""
    if holds_json(first) or holds_json(second):
        return True
    try:
        pa.unify_schemas([pa.schema([("", first)]), pa.schema([("", second)])], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _common_type(name: str, having: Sequence[tuple[str, pa.DataType]]) -> pa.DataType:
    sources = {kind: source for source, kind in reversed(having)}
    for first, second in combinations(dict.fromkeys(kind for _, kind in having), 2):
        if not _agree(first, second):
            raise DataError(
                f"column {name!r} is {first} in {sources[first]} and {second} in {sources[second]}. "
                "Leave it out with keep_columns, or give one of them another name with rename."
            )
    return reduce(merge, [kind for _, kind in having])
