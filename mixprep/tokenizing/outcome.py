"""What became of the rows and columns of one chunk, in a form small enough to keep for every chunk."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import msgspec

from mixprep.dataset.manifest import ColumnUse
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import pack_numbers, unpack_numbers
from mixprep.filtering.where import RowFilter
from mixprep.findings import Finding, Words, worded
from mixprep.inputs.options import fold, fold_paths
from mixprep.inputs.pieces import Piece
from mixprep.inputs.rows import Unreadable
from mixprep.inputs.scanning import OpenedInput
from mixprep.ragged import Ints
from mixprep.recipes.accounting import Remark, Remarked


@dataclass(frozen=True)
class Reject:
    """A bad row."""

    file: str
    line: int
    unit: str
    field: str
    cause: str
    excerpt: str
    fix: Words = ()

    @staticmethod
    def of(origin: OpenedInput | Piece, row: Unreadable) -> "Reject":
        field, cause, text = (
            text.encode("utf-8", "backslashreplace").decode() for text in (row.field, row.cause, row.text)
        )
        return Reject(origin.file.name, row.line, origin.layout.unit, field, cause, text, row.fix)

    @property
    def reason(self) -> Words:
        """The cause and the fix."""
        return (f"{self.cause.removesuffix('.')}.", *((" ", *self.fix) if self.fix else ()))

    @property
    def words(self) -> Words:
        field = f", field {self.field!r}" if self.field else ""
        return (f"{self.file}, {self.unit} {self.line}{field}: ", *self.reason)

    def as_line(self) -> bytes:
        """Its line in rejects.jsonl."""
        place = {"file": self.file, "line": self.line, "unit": self.unit, "field": self.field}
        reason = worded(self.reason) if self.fix else self.cause
        return f"{json.dumps(place | {'reason': reason, 'excerpt': self.excerpt})}\n".encode()


def pack_rejects(rejects: list[Reject]) -> bytes:
    """Compressed, since the driver holds those of all chunks."""
    nameless = [replace(reject, file="") for reject in rejects]
    return zlib.compress(msgspec.json.encode(nameless), 1) if rejects else b""


@dataclass(frozen=True)
class Outcome:
    """Of the rows that one chunk of an input has for one split."""

    split: str
    file: str
    unit: str
    tally: Tally
    dropped_lines: dict[str, bytes]
    """For each reason but `bad_row`, what `pack_numbers` makes of the lines."""
    first_reject: Reject | None
    packed_rejects: bytes
    columns: list[str]
    """Those of the input, read or not."""
    read: dict[str, str] = field(default_factory=dict)
    unread_keys: list[str] = field(default_factory=list)
    """The keys within columns that were not read, as COLUMN.KEY."""
    roles_found: list[str] = field(default_factory=list)
    """The roles of `columns` that some row has a value for."""
    remarks: list[Remarked] = field(default_factory=list)
    """Each has the line of its first row as its `position`."""
    longest: int = 0
    """The tokens of the longest row before `max_length` was applied, or 0 if that is not known."""

    def place(self, line: int) -> str:
        return f"{self.file}, {self.unit} {line}"

    def first_place(self, reason: str) -> str:
        """That of the first row that was dropped for `reason`."""
        return self.place(unpack_numbers(self.dropped_lines[reason])[0])

    def named(self, file: str) -> "Outcome":
        """The same of a file with this name. A cached part serves every file with its content."""
        first = self.first_reject and replace(self.first_reject, file=file)
        return replace(self, file=file, first_reject=first)

    def dropping(self, reason: str, lines: Ints) -> "Outcome":
        """With these rows dropped too, for a reason that it doesn't have yet."""
        tally = Tally.sum([self.tally, Tally(0, {reason: len(lines)})])
        return replace(self, tally=tally, dropped_lines=self.dropped_lines | {reason: pack_numbers(lines)})

    def rejects(self) -> list[Reject]:
        if not self.packed_rejects:
            return []
        nameless = msgspec.json.decode(zlib.decompress(self.packed_rejects), type=list[Reject])
        return [replace(reject, file=self.file) for reject in nameless]


def columns_seen(outcomes: Iterable[Outcome]) -> list[str]:
    return list(dict.fromkeys(name for outcome in outcomes for name in outcome.columns))


def column_use(outcomes: list[Outcome], where: RowFilter) -> ColumnUse:
    """A column counts as read if any chunk read it. Those that only `where` reads have that as their role."""
    read: dict[str, str] = {}
    for role, column in dict.fromkeys(pair for outcome in outcomes for pair in outcome.read.items()):
        # Where rows give one role two columns, the second is listed under its own name.
        if fold(read.setdefault(role, column)) != fold(column):
            read.setdefault(column, column)
    used = fold_paths(*read.values())
    chosen_by = [
        name for name in where.columns_in(columns_seen(outcomes), must_exist=False) if fold(name) not in used
    ]
    read |= {"where" if number == 1 else f"where {number}": name for number, name in enumerate(chosen_by, 1)}
    used |= set(map(fold, chosen_by))
    keys = dict.fromkeys(key for outcome in outcomes for key in outcome.unread_keys)
    return ColumnUse(read, [*(name for name in columns_seen(outcomes) if fold(name) not in used), *keys])


def findings_about_rows(outcomes: Iterable[Outcome]) -> list[Finding]:
    """One for each remark, with all its rows and the first place."""
    merged: dict[Remark, Finding] = {}
    for outcome in outcomes:
        for found in outcome.remarks:
            first = merged.get(found.remark)
            merged[found.remark] = (
                replace(first, count=(first.count or 0) + found.rows)
                if first
                else found.finding(outcome.place(found.position))
            )
    return list(merged.values())
