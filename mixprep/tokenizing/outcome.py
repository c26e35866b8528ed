"""What became of the rows and columns of one chunk, in a form small enough to keep for every chunk."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from mixprep.dataset.manifest import ColumnUse
from mixprep.dataset.provenance import Tally
from mixprep.filtering.where import RowFilter
from mixprep.inputs.options import fold
from mixprep.inputs.pieces import Piece
from mixprep.inputs.rows import Unreadable
from mixprep.inputs.scanning import OpenedInput


@dataclass(frozen=True)
class Reject:
    """A bad row, as rejects.jsonl lists it."""

    file: str
    line: int
    unit: str
    field: str
    reason: str
    excerpt: str

    @staticmethod
    def of(origin: OpenedInput | Piece, row: Unreadable) -> "Reject":
        texts = (
            text.encode("utf-8", "backslashreplace").decode() for text in (row.field, row.cause, row.text)
        )
        return Reject(origin.file.name, row.line, origin.layout.unit, *texts)

    def __str__(self) -> str:
        field = f", field {self.field!r}" if self.field else ""
        return f"{self.file}, {self.unit} {self.line}{field}: {self.reason.removesuffix('.')}."


def encode_rejects(rejects: Iterable[Reject]) -> bytes:
    return "".join(json.dumps(asdict(reject)) + "\n" for reject in rejects).encode()


@dataclass(frozen=True)
class PlacedFinding:
    """A recipe's finding, with its place in the input."""

    level: Literal["warning", "note"]
    message: str
    rows: int
    place: str
    """The file and line of the first of them."""

    def __str__(self) -> str:
        which = self.place if self.rows == 1 else f"{self.rows:,} rows, such as {self.place}"
        return f"{which}: {self.message}"


@dataclass(frozen=True)
class Outcome:
    """Of the rows that one chunk of an input has for one split."""

    split: str
    place: str
    """What comes before a line's number in a message, such as "a.jsonl, line"."""
    tally: Tally
    dropped_lines: dict[str, bytes]
    """For each reason but `bad_row`, what `pack_numbers` makes of the lines."""
    first_reject: Reject | None
    columns: list[str]
    """Those of the input, read or not."""
    read: dict[str, str] = field(default_factory=dict)
    unread_keys: list[str] = field(default_factory=list)
    """The keys within columns that were not read, as COLUMN.KEY."""
    roles_found: list[str] = field(default_factory=list)
    """The roles of `--columns` that some row has a value for."""
    notices: list[PlacedFinding] = field(default_factory=list)
    longest: int = 0
    """The tokens of the longest row before `max_length` was applied, or 0 if that is not known."""


def columns_seen(outcomes: Iterable[Outcome]) -> list[str]:
    return list(dict.fromkeys(name for outcome in outcomes for name in outcome.columns))


def column_use(outcomes: list[Outcome], where: RowFilter) -> ColumnUse:
    """A column counts as read if any chunk read it. Those that only `where` reads have that as their role."""
    read: dict[str, str] = {}
    for role, column in dict.fromkeys(pair for outcome in outcomes for pair in outcome.read.items()):
        # Where rows give one role two columns, the second is listed under its own name.
        if fold(read.setdefault(role, column)) != fold(column):
            read.setdefault(column, column)
    used = {fold(part) for column in read.values() for part in (column, column.partition(".")[0])}
    chosen_by = [
        name for name in where.columns_in(columns_seen(outcomes), must_exist=False) if fold(name) not in used
    ]
    read |= {"where" if number == 1 else f"where {number}": name for number, name in enumerate(chosen_by, 1)}
    used |= set(map(fold, chosen_by))
    keys = dict.fromkeys(key for outcome in outcomes for key in outcome.unread_keys)
    return ColumnUse(read, [*(name for name in columns_seen(outcomes) if fold(name) not in used), *keys])


def merged_notices(outcomes: Iterable[Outcome]) -> list[PlacedFinding]:
    """One for each message, with all its rows and the first place."""
    merged: dict[str, PlacedFinding] = {}
    for notice in (notice for outcome in outcomes for notice in outcome.notices):
        first = merged.get(notice.message)
        merged[notice.message] = replace(first, rows=first.rows + notice.rows) if first else notice
    return list(merged.values())
