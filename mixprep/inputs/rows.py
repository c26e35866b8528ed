"""Raw rows, a batch at a time, and the chunks of input that they are parsed from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.errors import DataError
from mixprep.inputs.options import ReadOptions
from mixprep.ragged import Ints, to_arrow

Row = dict[str, Any]


def fold(name: str) -> str:
    """A column or role name, less its case and the spaces around it."""
    return name.strip().casefold()


def lookup(row: Mapping[str, Any], name: str) -> Any:
    """The field `name`, however it is cased or spaced, or None. `a.b` reaches into an object."""
    if name in row:
        return row[name]
    folded = fold(name)
    for key, value in row.items():
        if fold(key) == folded:
            return value
    outer, dot, inner = name.partition(".")
    nested = lookup(row, outer) if dot else None
    return lookup(nested, inner) if isinstance(nested, dict) else None


@dataclass(frozen=True)
class Unreadable:
    """A row that could not be parsed."""

    line: int
    cause: str
    text: str = ""
    field: str = ""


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

    @staticmethod
    def of(rows: Sequence[Row]) -> "RawRows":
        return RawRows(list(rows), np.arange(1, len(rows) + 1))

    def __len__(self) -> int:
        return len(self.rows)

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
        wanted = {fold(name), fold(name.partition(".")[0])}
        if not any(fold(key) in wanted for key in set().union(*self.rows)):
            return [None] * len(self.rows)
        return [lookup(row, name) for row in self.rows]

    def take(self, positions: Ints) -> "RawRows":
        """Those rows, and none of the unreadable ones."""
        rows = [self.rows[position] for position in positions.tolist()]
        table = None if self.table is None else self.table.take(to_arrow(positions))
        return replace(self, rows=rows, lines=self.lines[positions], unreadable=[], table=table)


@dataclass(frozen=True)
class ReadSettings:
    """What every format needs to know."""

    options: ReadOptions
    skip_bad: bool = False
    used: Set[str] | None = None
    """The lower-case names of the columns that are looked at, or None for all."""
    stored: Set[str] | None = frozenset()
    """The same for the columns that are kept."""

    def uses(self, column: str) -> bool:
        return self.used is None or fold(column) in self.used

    def stores(self, column: str) -> bool:
        return self.stored is None or fold(column) in self.stored

    def needs(self, column: str) -> bool:
        return self.uses(column) or self.stores(column)

    def too_large(self, name: str, line: int, *, unit: str = "line", fatal: bool = False) -> Unreadable:
        """Raises at once unless bad rows are skipped, so that the rest of the row is never read."""
        cause = f"the row has over {self.options.max_row_bytes:,} bytes. Raise --max-row-bytes if it is real"
        if fatal or not self.skip_bad:
            raise DataError(f"{name}, {unit} {line}: {cause}.")
        return Unreadable(line, cause)


class Chunk(ABC):
    @abstractmethod
    def parse(self, reading: ReadSettings) -> RawRows: ...


@dataclass(frozen=True)
class Parsed(Chunk):
    """Rows of a format that can't be cut without being parsed."""

    batch: RawRows

    def parse(self, reading: ReadSettings) -> RawRows:
        return self.batch
