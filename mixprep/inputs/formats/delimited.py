"""CSV and TSV: finding the delimiter and the header, and reading the rows.

Every cell is text, exactly as it was written.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from mixprep.errors import DataError
from mixprep.inputs.decoding import NOT_UTF8
from mixprep.inputs.options import fold
from mixprep.inputs.rows import Chunk, Parsed, RawRows, ReadSettings, Row, Unreadable

_MOST_TITLE_RECORDS = 20
_SAMPLE_RECORDS = 100
# Twice what a spreadsheet can have. Each costs a step of Python, and they compress to nothing.
_MOST_BLANK_LINES = 2_100_000

# The line on which a record starts, and its cells.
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
    """The dialect that fits `text` best, given what the user has stated."""
    delimiters = delimiter.replace("\\t", "\t") if delimiter else "\t,;|" if tabs else ",;\t|"
    dialects = [
        _dialect_of(_sample_records(text, candidate), candidate, known, line) for candidate in delimiters
    ]
    best = max(dialects, key=lambda d: (d.known, d.regular and len(d.names) > 1, len(d.names)))
    if delimiter or not _is_spaced(text, best):
        return best
    return replace(
        _dialect_of(_sample_records(text, best.delimiter, spaced=True), best.delimiter, known, line),
        spaced=True,
    )


def _is_spaced(text: str, dialect: Dialect) -> bool:
    """A space that only some cells start with is their text, as in the completion " green"."""
    if len(dialect.names) < 2 or not all(name.startswith(" ") for name in dialect.names[1:]):
        return False
    table = re.split(r"\r\n?|\n", text, maxsplit=dialect.line)[-1]
    unquoted = re.sub(r'"[^"]*("|$)', " ", table)
    return not re.search(rf"{re.escape(dialect.delimiter)}[^ \r\n]", unquoted)


def _sample_records(text: str, delimiter: str, *, spaced: bool = False) -> list[Record]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced)
    records: list[Record] = []
    line = 1
    with suppress(csv.Error):
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((line, cells))
            line = reader.line_num + 1
            if len(records) == _SAMPLE_RECORDS:
                break
    return records


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _dialect_of(records: list[Record], delimiter: str, known: Set[str], stated: int | None) -> Dialect:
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


def cut_table(stream: IO[bytes], name: str, dialect: Dialect, reading: ReadSettings) -> Iterator[Chunk]:
    names = _column_names(dialect, name)
    rows: list[Row] = []
    lines: list[int] = []
    unreadable: list[Unreadable] = []
    size = 0
    for line, text, cells in _records(stream, name, dialect, reading):
        if fault := cells if isinstance(cells, str) else _fault(cells, text, dialect):
            unreadable.append(
                Unreadable(line, fault, text[:2000].encode("utf-8", "backslashreplace").decode())
            )
        else:
            rows.append({column: cell for column, cell in zip(names, cells, strict=False) if column})
            lines.append(line)
        size += len(text)
        if size >= reading.options.shard_bytes or reading.may_stop(name, unreadable, len(rows)):
            yield Parsed(RawRows(rows, np.array(lines, np.int64), unreadable, all_text=True))
            rows, lines, unreadable, size = [], [], [], 0
    yield Parsed(RawRows(rows, np.array(lines, np.int64), unreadable, all_text=True))


def _column_names(dialect: Dialect, name: str) -> list[str]:
    """A column with no name gets one by its position, unless it is among the last: those must be empty."""
    names = [cell.strip() for cell in dialect.names]
    while names and not names[-1]:
        names.pop()
    names = [column or f"column_{number}" for number, column in enumerate(names, 1)]
    folded = [fold(column) for column in names]
    if twice := [column for column in names if folded.count(fold(column)) > 1]:
        raise DataError(
            f"{name}, line {dialect.line}: two columns are named {twice[0]!r}. Rename one, or give "
            "--header-line if this is not the header."
        )
    return names


def _fault(cells: list[str], text: str, dialect: Dialect) -> str | None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return NOT_UTF8
    width = len(dialect.names)
    while width and not dialect.names[width - 1].strip():
        width -= 1
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return (
            f"it has {len(cells)} cell(s) and the header has {width}. Quote cells that hold "
            f"{dialect.delimiter!r} or a line break, or give --delimiter"
        )
    return "it repeats the header" if width > 1 and cells == dialect.names else None


def _records(
    stream: IO[bytes], name: str, dialect: Dialect, reading: ReadSettings
) -> Iterator[tuple[int, str, list[str] | str]]:
    """Each record below the header: its first line, its text, and its cells or why it has none."""
    limit = reading.options.max_row_bytes
    csv.field_size_limit(max(csv.field_size_limit(), limit + 1))
    file = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    parts: list[str] = []
    line, size, last_filled = dialect.line, 0, dialect.line

    def lines() -> Iterator[str]:
        nonlocal size
        while part := file.readline(limit + 1):
            size += len(part)
            if size > limit:
                reading.too_large(name, line, fatal=True)
            parts.append(part)
            yield part

    for _ in range(dialect.line - 1):
        file.readline(limit)
    reader = csv.reader(lines(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True)
    while True:
        cells: list[str] | str
        try:
            cells = next(reader)
        except StopIteration:
            # Otherwise the wrapper would close the stream when it is collected.
            file.detach()
            return
        except csv.Error as error:
            cells = f'a quote is out of place ({error}). Write a quote within a quoted cell as ""'
            # An open quote takes in the next lines, so skipping it would lose their rows.
            if len(parts) > 1 or "end of data" in str(error):
                raise DataError(f"{name}, line {line}: the file is cut short, or {cells}.") from error
        text = "".join(parts)
        if line > dialect.line and text.replace(dialect.delimiter, "").strip(" \t\r\n\x1a"):
            last_filled = line
            yield line, text, cells
        elif line - last_filled > _MOST_BLANK_LINES:
            raise DataError(
                f"{name}: over {_MOST_BLANK_LINES:,} blank lines follow line {last_filled}. Remove them."
            )
        line, size = line + len(parts), 0
        parts.clear()
