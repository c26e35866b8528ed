"""Raw rows, a batch at a time, and the chunks of input that they are parsed from."""

import ast
import io
import json
import tokenize
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mixprep.errors import DataError
from mixprep.findings import Option, Words
from mixprep.inputs.options import ReadOptions, fold, fold_paths
from mixprep.ragged import Ints, Ragged, to_arrow

Row = dict[str, Any]

# Python's parser needs far more memory for a text than JSON's does.
_MOST_PRINTED_CHARACTERS = 2_000_000
_HOPELESS_ROWS, _HOPELESS_SHARE = 50_000, 0.9


def lookup(row: Mapping[str, Any], name: str) -> Any:
    """The field `name`, however it is cased or spaced, or None.

    `a.b` reaches into an object, or into text that holds one as JSON.
    """
    if name in row:
        return row[name]
    folded = fold(name)
    for key, value in row.items():
        if fold(key) == folded:
            return value
    outer, dot, inner = name.partition(".")
    nested = lookup(row, outer) if dot else None
    if isinstance(nested, str) and nested.lstrip().startswith("{"):
        try:
            nested = parse_cell(nested)
        except ValueError:
            return None
    return lookup(nested, inner) if isinstance(nested, dict) else None


def parse_json(text: str) -> Any:
    """`json.loads`, in half the time. Only Python's own parser takes NaN, and says well what is wrong."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(text)


def parse_cell(text: str) -> Any:
    """The value that a cell of text stands for. Raises ValueError if it stands for none.

    That is JSON, or else a list or an object as Python and NumPy print them, which is what `to_csv` of
    pandas and of `datasets` writes. Nothing is run.
    """
    try:
        return parse_json(text)
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    except ValueError as error:
        if not text.lstrip().startswith(("[", "{")) or len(text) > _MOST_PRINTED_CHARACTERS:
            raise
        try:
            value = _printed_value(ast.parse(_with_commas(text.strip()), mode="eval").body)
            json.dumps(value, ensure_ascii=False).encode()
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError):
            raise error from None
        return value


def _with_commas(text: str) -> str:
    """NumPy prints no commas between an array's items. Python would join two such strings into one."""
    words, after_value = [], False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        is_atom = token.type in (tokenize.STRING, tokenize.NUMBER, tokenize.NAME)
        if token.type == tokenize.COMMENT:
            raise ValueError("it is no printed value")
        if is_atom or token.string.strip():
            if after_value and (is_atom or token.string in ("[", "{", "-")):
                words.append(",")
            words.append(token.string)
            after_value = is_atom or token.string in ("]", "}", ")")
    return " ".join(words)


def _printed_value(node: ast.expr) -> Any:
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and node.func.id == "array"
        and node.args
    ):
        return _printed_value(node.args[0])
    if isinstance(node, ast.List | ast.Tuple):
        return [_printed_value(item) for item in node.elts]
    if isinstance(node, ast.Dict) and None not in node.keys:
        pairs = zip(node.keys, node.values, strict=True)
        return {str(ast.literal_eval(key)): _printed_value(value) for key, value in pairs if key}
    return ast.literal_eval(node)


def without_filling(value: Any, kind: pa.DataType, make: Callable[[Row], Row] = dict) -> Any:
    """A value of the Arrow type `kind`, less the null keys of its structs, which become `make(fields)`.

    A struct gives each row the keys of all rows, so a tool call would get every other tool's arguments.
    """
    if pa.types.is_struct(kind) and isinstance(value, dict):
        given = (field for field in kind if value.get(field.name) is not None)
        return make({field.name: without_filling(value[field.name], field.type, make) for field in given})
    if isinstance(value, list) and hasattr(kind, "value_type") and pa.types.is_nested(kind.value_type):
        return [without_filling(item, kind.value_type, make) for item in value]
    return value


def _type_at(fields: pa.Schema | pa.StructType, name: str) -> pa.DataType | None:
    """The type of the field that `lookup` finds."""
    types = {fold(field.name): field.type for field in fields}
    if fold(name) in types:
        return types[fold(name)]
    outer, _, inner = name.partition(".")
    kind = types.get(fold(outer))
    return _type_at(kind, inner) if isinstance(kind, pa.StructType) else None


@dataclass(frozen=True)
class Unreadable:
    """A row that could not be parsed."""

    line: int
    cause: str
    text: str = ""
    field: str = ""
    fix: Words = ()
    """Whole sentences, which follow the cause."""


@dataclass(frozen=True)
class RawRows:
    rows: list[Row]
    lines: Ints
    """Where each row starts in its file, from 1: its line, or its row number if the format has no lines."""
    unreadable: list[Unreadable] = field(default_factory=list)
    table: pa.RecordBatch | None = None
    """The same rows, where the format has types of its own."""
    all_text: bool = False
    """Whether the format has only text, as CSV has, so that a cell may stand for JSON."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """The column for each role that the user has mapped."""
    skipped: Mapping[str, pa.DataType] = field(default_factory=dict)
    """The columns of a Parquet or Arrow file that are not in `rows`, since nothing reads them."""
    input_rows: Ints | None = None
    """After `map`: for each row, the position of the one that it was made from."""
    ids: Ragged | None = None
    """The documents of a file of ids. They stay one array, so `rows` are empty."""

    @staticmethod
    def of(rows: Sequence[Row]) -> "RawRows":
        return RawRows(list(rows), np.arange(1, len(rows) + 1))

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def names(self) -> list[str]:
        """Every column that any of `rows` has, in the order in which they first appear."""
        first = self.rows[0] if self.rows else {}
        if len(set().union(*self.rows)) == len(first):
            return list(first)
        return list(dict.fromkeys(chain.from_iterable(self.rows)))

    def values(self, name: str) -> list[Any]:
        """Each row's value in the column of exactly this name, with None where it has none."""
        return list(map(dict.get, self.rows, repeat(name)))

    def name(self, role: str) -> str:
        """The column that plays `role`, for messages."""
        return self.roles.get(role, role)

    def column(self, role: str) -> list[Any]:
        """Each row's value for `role`, with None where it has none."""
        name = self.name(role)
        try:
            return [row[name] for row in self.rows]
        except KeyError:
            pass
        wanted = fold_paths(name)
        if not any(fold(key) in wanted for key in self.names):
            return [None] * len(self.rows)
        return [lookup(row, name) for row in self.rows]

    def nested_type(self, name: str) -> pa.DataType | None:
        """The Arrow type of a column or a path such as `meta.tools`, if it is one of lists or objects."""
        kind = None if self.table is None else _type_at(self.table.schema, name)
        return kind if kind is not None and pa.types.is_nested(kind) else None

    def without(self, folded_names: Set[str]) -> "RawRows":
        """The rows less those columns."""
        skipped = {name: kind for name, kind in self.skipped.items() if fold(name) not in folded_names}
        if folded_names.isdisjoint(map(fold, self.names)):
            return replace(self, skipped=skipped)
        names = {name for name in self.names if fold(name) not in folded_names}
        rows = [{name: value for name, value in row.items() if name in names} for row in self.rows]
        table = self.table
        if table is not None:
            table = table.select([n for n, name in enumerate(table.schema.names) if name in names])
        return replace(self, rows=rows, table=table, skipped=skipped)

    def take(self, positions: Ints) -> "RawRows":
        """Those rows, and none of the unreadable ones."""
        rows = [self.rows[position] for position in positions.tolist()]
        table = None if self.table is None else self.table.take(to_arrow(positions))
        made_from = None if self.input_rows is None else self.input_rows[positions]
        lines = self.lines[positions]
        ids = None if self.ids is None else self.ids.take(positions)
        return replace(
            self, rows=rows, lines=lines, unreadable=[], table=table, input_rows=made_from, ids=ids
        )


@dataclass(frozen=True)
class Vocabulary:
    """What the reader of a file of ids must know of their tokenizer."""

    name: str
    size: int
    end_id: int | None
    endings: frozenset[int]
    """The ids with which all documents may end: `end_id`, control tokens, a full stop and a line break."""


@dataclass(frozen=True)
class ReadSettings:
    """What every format needs to know."""

    options: ReadOptions
    skip_bad: bool = False
    max_errors: float = 1
    """The share of bad rows that may be skipped."""
    used: Set[str] | None = None
    """The lower-case names of the columns that are looked at, or None for all."""
    stored: Set[str] | None = frozenset()
    """The same for the columns that are kept."""
    reviews_text: bool = False
    """Whether unused columns of text and numbers are loaded too, so that a recipe can warn about them."""
    vocabulary: Vocabulary | None = None

    def uses(self, column: str) -> bool:
        return self.used is None or fold(column) in self.used

    def stores(self, column: str) -> bool:
        return self.stored is None or fold(column) in self.stored

    def needs(self, column: str) -> bool:
        return self.uses(column) or self.stores(column)

    def stop_if_hopeless(self, bad: int, good: int, first_bad: Words) -> None:
        """Gives up on rows that are nearly all bad, without waiting for the share at the end of the run."""
        if (
            self.skip_bad
            and bad >= _HOPELESS_ROWS
            and bad > max(self.max_errors, _HOPELESS_SHARE) * (bad + good)
        ):
            raise DataError(
                f"{bad:,} of {bad + good:,} rows are bad, far over ",
                Option("max_errors", f"{self.max_errors:g}"),
                ". Mend them, or give ",
                Option("max_errors", 1),
                " to go on regardless. The first bad row: ",
                *first_bad,
            )

    def may_stop(self, name: str, unreadable: Sequence[Unreadable], good: int) -> bool:
        """Whether a parser can leave the rest of its chunk, since the run will fail. It may raise instead."""
        if unreadable and len(unreadable) % 1000 == 0:
            self.stop_if_hopeless(
                len(unreadable), good, (f"{name}, line {unreadable[0].line}: {unreadable[0].cause}.",)
            )
        # A lone bad row may turn out to be the last of a file that is cut short.
        return len(unreadable) > 1 and not self.skip_bad

    def too_large(self, name: str, line: int, *, unit: str = "line", fatal: bool = False) -> Unreadable:
        """Raises at once unless bad rows are skipped, so that the rest of the row is never read."""
        cause = f"the row has over {self.options.max_row_bytes:,} bytes"
        fix = ("Raise ", Option("max_row_bytes"), " if it is real.")
        if fatal or not self.skip_bad:
            raise DataError(f"{name}, {unit} {line}: {cause}. ", *fix)
        return Unreadable(line, cause, fix=fix)


def excerpt_of(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, default=repr)[:2000]


class Chunk(ABC):
    @abstractmethod
    def parse(self, reading: ReadSettings) -> RawRows: ...


@dataclass(frozen=True)
class Parsed(Chunk):
    """Rows of a format that can't be cut without being parsed."""

    batch: RawRows

    def parse(self, reading: ReadSettings) -> RawRows:
        return self.batch
