"""Finds the delimiter and the header of a table from its first lines."""

import csv
import io
from collections import Counter
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass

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


def find_dialect(
    text: str, known: Set[str], delimiter: str | None = None, line: int | None = None, *, tabs: bool = False
) -> Dialect:
    """The best reading of `text`, given what the user has stated."""
    delimiters = delimiter.replace("\\t", "\t") if delimiter else "\t,;|" if tabs else ",;\t|"
    readings = [_reading(_records(text, candidate), candidate, known, line) for candidate in delimiters]
    return max(readings, key=lambda d: (d.known, d.regular and len(d.names) > 1, len(d.names)))


def _records(text: str, delimiter: str) -> list[Record]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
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
