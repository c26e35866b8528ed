"""`where`: which rows to keep. It means the same on raw and on prepared rows, wherever shards end.

It has two forms: an SQL expression, and a mapping from each column to the values that pass.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from mixprep.arrow_types import as_text, from_arrow, holds_json, text_array
from mixprep.dataset.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS
from mixprep.dataset.kinds import RowKind
from mixprep.errors import OptionError, suggest
from mixprep.filtering.repetition import REPETITION, is_measured
from mixprep.filtering.row_types import rows_by_type
from mixprep.filtering.where_sql import SqlExpression
from mixprep.inputs.options import fold
from mixprep.inputs.rows import lookup
from mixprep.ragged import Ints, Mask, to_arrow, to_numpy

Where = str | Mapping[str, Sequence[Any]]
# An Arrow array, or the Python values of raw rows.
Column: TypeAlias = pa.Array | list[Any]

# The columns that only tokenizing gives.
LENGTHS = ("length", "trained_length", "prompt_length")

NULL_ADVICE = (
    "For them, where is null: a value is missing, or is text that is no number, such as '4,5'. "
    "coalesce(NAME, 0) gives such values a default."
)
NOTABLE_SHARE = 0.03
"""To lose a larger share of a split's rows, without having asked for it, calls for a warning."""

_MOST_VALUES_SHOWN = 10


@dataclass(frozen=True)
class Verdict:
    passed: Mask
    null: Mask
    """The rows for which the expression is neither true nor false, as when a value is missing."""

    @property
    def drops(self) -> dict[str, Mask]:
        """The rows that don't pass, by the reason under which they are counted."""
        return {"where": ~(self.passed | self.null), "where_null": self.null}


def measures(kind: RowKind, columns: Collection[str]) -> tuple[str, ...]:
    """The names in `where` that need a row's tokens, for rows that come with these columns."""
    if not kind.has_tokens:
        return ()
    return (*LENGTHS, REPETITION) if is_measured(kind, columns) else LENGTHS


def beside_lengths(name: str) -> str:
    """What an input's column is called once its rows are tokenized, and `length` counts their tokens."""
    return f"original_{name}" if fold(name) in LENGTHS else name


def find_column(names: Collection[str], name: str, *, prefer_input: bool = True) -> str | None:
    """The column that a user means by `name`, in any case, or None.

    An input's column is stored as `original_NAME` if mixprep has one of that name. `prefer_input` says which
    of the two is meant where both exist.
    """
    candidates = [name, f"original_{name}"]
    if prefer_input and fold(name) in (*SCALAR_COLUMNS, *MIXTURE_COLUMNS):
        candidates.reverse()
    for wanted in candidates:
        if found := [stored for stored in names if fold(stored) == fold(wanted)]:
            return wanted if wanted in found else found[0]
    return None


def _find_path(names: Collection[str], path: str) -> tuple[str | None, str]:
    """The column of `path`, and the rest of the path within it."""
    if whole := find_column(names, path):
        return whole, ""
    outer, _, inner = path.partition(".")
    return find_column(names, outer), inner


def _values(column: Column, inner: str) -> list[Any]:
    values = column if isinstance(column, list) else from_arrow(column)
    return [lookup({"": value}, f".{inner}") for value in values] if inner else values


def _has_plain_text(column: Column) -> bool:
    """Whether Arrow's cast to text gives what `as_text` would."""
    if isinstance(column, list):
        return False
    return column.type in (pa.string(), pa.large_string()) or bool(pa.types.is_integer(column.type))


def column_texts(batch: pa.RecordBatch, path: str) -> pa.Array:
    """A column, or a field such as `meta.lang`, as text, so that it compares alike however it is stored."""
    name, inner = _find_path(batch.schema.names, path)
    if name is None:
        return pa.nulls(len(batch), pa.large_string())
    if not inner and _has_plain_text(batch[name]):
        return batch[name].cast(pa.large_string())
    return text_array(_values(batch[name], inner))


def _cell_text(value: Any) -> str | None:
    # Whole numbers are stored as decimals if their column has any.
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_among(column: Column, inner: str, wanted: Sequence[Any]) -> Mask:
    """Values are compared as text, so the number 3 matches the cells 3, 3.0, "3" and "3.0"."""
    texts = set(map(_cell_text, wanted))
    texts |= {f"{_cell_text(value)}.0" for value in wanted if type(value) in (int, float) and value % 1 == 0}
    if not inner and _has_plain_text(column):
        import pyarrow.compute as pc

        found = pc.is_in(pc.cast(column, pa.large_string()), text_array(texts))
        return to_numpy(found.cast(pa.uint8())).astype(bool)
    return np.fromiter(map(texts.__contains__, map(_cell_text, _values(column, inner))), bool, len(column))


class _Expression:
    """The columns that an expression reads."""

    _sql: SqlExpression | None
    _wanted: Mapping[str, Sequence[Any]]

    @property
    def names(self) -> list[str]:
        """The columns that it mentions, as they were written. In a mapping, one may be a path."""
        return self._sql.names if self._sql else list(self._wanted)

    def _find(self, names: Collection[str], name: str) -> str | None:
        # In SQL, `length` is always the number of tokens.
        return find_column(names, name, prefer_input=False) if self._sql else _find_path(names, name)[0]

    def missing(self, names: Collection[str]) -> list[str]:
        """The columns that it mentions and that are not among `names`."""
        return [name for name in self.names if self._find(names, name) is None]

    def columns_in(self, names: Collection[str], *, must_exist: bool = True) -> list[str]:
        """Those of `names` that it reads. If one is missing, the OptionError lists them all."""
        for name in self.missing(names) if must_exist else ():
            nearest = suggest(name, names)
            problem = f"there is no column {name!r}. " + (f"{nearest} " if nearest.startswith("Did") else "")
            problem += f"The columns are: {', '.join(list(names)[:50])}."
            if self._sql and f'"{name}"' in self._sql.text:
                problem += f" Text goes in single quotes, as in '{name}'."
            if self._sql:
                self._sql.fail_at_column(name, problem)
            raise OptionError(f"where: {problem}")
        found = (self._find(names, name) for name in self.names)
        return list(dict.fromkeys(name for name in found if name is not None))

    def _sql_inputs(
        self, columns: Mapping[str, Column], rows: int
    ) -> Iterator[tuple[Ints, dict[str, pa.Array], bool]]:
        """Rows whose values have the same types, their columns, and whether the file gave those types."""
        typed, untyped = {}, {}
        for name in self.names:
            if stored := self._find(columns, name):
                column = columns[stored]
                if isinstance(column, list) or holds_json(column.type):
                    untyped[fold(name)] = _values(column, "")
                else:
                    typed[fold(name)] = column
        if not untyped:
            yield np.arange(rows), typed, True
            return
        for at, arrays in rows_by_type(untyped):
            yield at, {name: column.take(to_arrow(at)) for name, column in typed.items()} | arrays, False


class RowValues(_Expression):
    """An SQL expression that gives each row a value. It can be pickled.

    >>> values = RowValues("floor(score)", "expand_by", ("it::INT",))
    >>> values(pa.record_batch({"score": ["2.5"]})).column(0).to_pylist()
    [2]
    """

    def __init__(self, text: str, option: str, forms: tuple[str, ...]) -> None:
        """`forms` is the SQL for each column of the result, in which `it` stands for the value."""
        self._sql, self._wanted = SqlExpression.parse(text, option, forms), {}

    def __call__(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        assert self._sql
        inputs = list(self._sql_inputs(dict(zip(batch.schema.names, batch.columns, strict=True)), len(batch)))
        found = [self._sql.values(arrays, len(at), strict=is_typed) for at, arrays, is_typed in inputs]
        if len(found) == 1:
            return found[0]
        return pa.concat_batches(found).take(to_arrow(np.argsort(np.concatenate([at for at, *_ in inputs]))))


class RowFilter(_Expression):
    """A checked `where`. It can be pickled.

    >>> batch = pa.record_batch({"score": ["5", "3", None]})
    >>> RowFilter("score >= 4")(batch).passed.tolist(), RowFilter({"score": [3]})(batch).passed.tolist()
    ([True, False, False], [False, True, False])
    """

    def __init__(self, where: Where) -> None:
        """Raises OptionError for SQL that is wrong or not allowed."""
        self.is_sql = isinstance(where, str)
        self._sql = SqlExpression.parse(where) if isinstance(where, str) else None
        self._wanted = {} if isinstance(where, str) else dict(where)

    def __bool__(self) -> bool:
        return bool(self._sql or self._wanted)

    def partition(self, late: Collection[str]) -> tuple["RowFilter", "RowFilter"]:
        """Two filters that together are this one: the first mentions none of the columns `late`."""
        first, second = copy(self), copy(self)
        if self._sql:
            first._sql, second._sql = self._sql.partition(late)
        first._wanted = {name: values for name, values in self._wanted.items() if fold(name) not in late}
        second._wanted = {name: values for name, values in self._wanted.items() if fold(name) in late}
        return first, second

    def __call__(self, batch: pa.RecordBatch) -> Verdict:
        """Which rows of `batch` pass. A column that it lacks is null in every row."""
        return self.judge(dict(zip(batch.schema.names, batch.columns, strict=True)), len(batch))

    def judge(self, columns: Mapping[str, Column], rows: int) -> Verdict:
        """As calling the filter, for columns that may be lists of raw values."""
        if self._sql and rows:
            results = np.empty(rows, np.int8)
            for at, arrays, is_typed in self._sql_inputs(columns, rows):
                results[at] = self._sql.evaluate(arrays, len(at), strict=is_typed)
            return Verdict(results == 1, results == -1)
        passed = np.ones(rows, bool)
        for path, wanted in self._wanted.items():
            name, inner = _find_path(columns, path)
            passed &= _is_among([None] * rows if name is None else columns[name], inner, wanted)
        return Verdict(passed, np.zeros(rows, bool))

    def no_match_hint(self, sample: pa.RecordBatch | Mapping[str, Column]) -> str:
        """Sentences for an error that no row passed: the values in `sample`, and SQL if it seems meant.

        Raises OptionError instead if the expression doesn't suit the types that most of those rows have.
        """
        if isinstance(sample, pa.RecordBatch):
            sample = dict(zip(sample.schema.names, sample.columns, strict=True))
        if self._sql and (rows := max(map(len, sample.values()), default=0)):
            at, arrays, _ = max(self._sql_inputs(sample, rows), key=lambda group: len(group[0]))
            self._sql.evaluate(arrays, len(at), strict=True)
        sentences = []
        for path in self.names:
            name, inner = (self._find(sample, path), "") if self._sql else _find_path(sample, path)
            if name is not None:
                sentences.append(f"The first rows have for {path}: {_common(_values(sample[name], inner))}.")
            for value in self._wanted.get(path, ()):
                if isinstance(value, str) and value.lstrip().startswith(("<", ">", "=", "!=")):
                    sentences.append(
                        f'A mapping lists values. To compare, write SQL: where: "{path} {value.strip()}".'
                    )
        return " ".join(sentences)


def _common(values: Iterable[Any]) -> str:
    counts = Counter(json.dumps(value, ensure_ascii=False, default=str)[:60] for value in values)
    more = f" and {len(counts) - _MOST_VALUES_SHOWN:,} more" if len(counts) > _MOST_VALUES_SHOWN else ""
    return ", ".join(text for text, _ in counts.most_common(_MOST_VALUES_SHOWN)) + more
