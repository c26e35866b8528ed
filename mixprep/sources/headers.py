"""Finds the delimiter and the header of a table from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, replace

from mixprep.sources.batch import fold

_MOST_TITLE_RECORDS = 20
_RECORDS = 100

Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    line: int
    """The line on which the header starts."""
    names: list[str]
    known: int = 0
    """How many of the names a recipe knows."""
    regular: bool = False
    """Whether most of the next records are as wide as the header."""
    spaced: bool = False
    """Whether a space follows every delimiter, as part of it."""


def find_dialect(
    text: str, known: Set[str], delimiter: str | None = None, line: int | None = None, *, tabs: bool = False
) -> Dialect:
    """The best reading of `text`, given what the user has stated."""
    delimiters = delimiter.replace("\\t", "\t") if delimiter else "\t,;|" if tabs else ",;\t|"
    readings = [_reading(_records(text, candidate), candidate, known, line) for candidate in delimiters]
    best = max(readings, key=lambda d: (d.known, d.regular and len(d.names) > 1, len(d.names)))
    if delimiter or not _is_spaced(text, best):
        return best
    return replace(
        _reading(_records(text, best.delimiter, spaced=True), best.delimiter, known, line), spaced=True
    )


def _is_spaced(text: str, dialect: Dialect) -> bool:
    """A space that only some cells start with is their text, as in the completion " green"."""
    if len(dialect.names) < 2 or not all(name.startswith(" ") for name in dialect.names[1:]):
        return False
    table = re.split(r"\r\n?|\n", text, maxsplit=dialect.line)[-1]
    unquoted = re.sub(r'"[^"]*("|$)', " ", table)
    return not re.search(rf"{re.escape(dialect.delimiter)}[^ \r\n]", unquoted)


def _records(text: str, delimiter: str, *, spaced: bool = False) -> list[Record]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced)
    records: list[Record] = []
    line = 1
    with suppress(csv.Error):
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((line, cells))
            line = reader.line_num + 1
            if len(records) == _RECORDS:
                break
    return records


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _reading(records: list[Record], delimiter: str, known: Set[str], stated: int | None) -> Dialect:
    if stated:
        records = [record for record in records if record[0] >= stated]
    if not records:
        return Dialect(delimiter, stated or 1, [])
    usual = Counter(_filled(cells) for _, cells in records).most_common(1)[0][0]
    candidates = records[: 1 if stated else _MOST_TITLE_RECORDS]
    matches = [len({fold(cell) for cell in cells} & known) for _, cells in candidates]
    # A title fills fewer cells than the rows do. Data that holds a known name lies below the header.
    wide = next((at for at, (_, cells) in enumerate(candidates) if _filled(cells) >= usual), 0)
    named = next((at for at, count in enumerate(matches) if count), wide)
    at = wide if matches[wide] > matches[named] else named
    line, names = records[at]
    widths = [len(cells) == len(names) for _, cells in records[at + 1 :]]
    return Dialect(delimiter, line, names, matches[at], 2 * sum(widths) >= len(widths))
