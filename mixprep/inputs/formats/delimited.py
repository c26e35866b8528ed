"""CSV and TSV: finding the delimiter and the header, and reading the rows.

Every cell is text, exactly as it was written. Between tabs, a quote may be text too: many programs write TSV
with no quoting at all, while pandas and spreadsheets quote as in CSV.
"""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from mixprep.errors import DataError
from mixprep.findings import Option, Words
from mixprep.inputs.decoding import ENCODING_FIX, NOT_UTF8
from mixprep.inputs.options import fold
from mixprep.inputs.rows import Chunk, Parsed, RawRows, ReadSettings, Row, Unreadable

_MOST_TITLE_RECORDS = 20
_SAMPLE_RECORDS = 100
# A sample of fewer characters is the whole file.
_SURELY_WHOLE_CHARACTERS = 1 << 15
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
    quoted: bool = True
    """Whether its writer is known to quote cells. If not, each record that has a quote is judged alone."""


def find_dialect(
    text: str, known: Set[str], delimiter: str | None = None, line: int | None = None, *, tabs: bool = False
) -> Dialect:
    """The dialect that fits `text` best, given what the user has stated."""
    delimiters = delimiter.replace("\\t", "\t") if delimiter else "\t,;|" if tabs else ",;\t|"
    dialects = [
        _dialect_of(_sample_records(text, candidate), candidate, known, line) for candidate in delimiters
    ]
    # Cut at their decimal commas, rows such as `a;1,5` are as wide, and the header looks like a title.
    best = max(dialects, key=lambda d: (d.known, d.regular and len(d.names) > 1, len(d.names), -d.line))
    if best.delimiter == "\t":
        best = replace(best, quoted=_quotes_cells(_from_line(text, best.line), len(best.names)))
    if delimiter or not _is_spaced(text, best):
        return best
    return replace(
        _dialect_of(_sample_records(text, best.delimiter, spaced=True), best.delimiter, known, line),
        spaced=True,
    )


def _from_line(text: str, line: int) -> str:
    return re.split(r"\r\n?|\n", text, maxsplit=line - 1)[-1] if line > 1 else text


def _quotes_cells(table: str, width: int) -> bool:
    """Whether the start of a TSV file shows that it was written with the quoting of CSV."""
    lines = io.StringIO(table, newline="").readlines()
    if lines and re.search(r'(^|\t)"', lines[0]):
        return True
    reader, records, start = csv.reader(lines, delimiter="\t"), [], 0
    with suppress(csv.Error):
        for cells in reader:
            records.append((lines[start : reader.line_num], cells))
            start = reader.line_num
    # The sample may end within its last record.
    records = records if len(table) < _SURELY_WHOLE_CHARACTERS else records[:-1]
    if not any(_needs_quotes(own, cells, width) or _has_quoted_comma(own, cells) for own, cells in records):
        return False
    return any(all(_is_written_so(own, cells, also) for own, cells in records) for also in ("", ","))


def _is_written_so(lines: list[str], cells: list[str], also: str = "") -> bool:
    """Whether a writer gives these lines, if it quotes only where it must, and cells with one of `also`."""
    needs_quotes = re.compile(f'["\t\r\n{also}]').search
    written = ('"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in cells)
    return "\t".join(written) == "".join(lines).rstrip("\r\n")


def _has_quoted_comma(lines: list[str], cells: list[str]) -> bool:
    """Excel quotes a cell that has a comma, even between tabs."""
    return len(lines) == 1 and '"' in lines[0] and _is_written_so(lines, cells, ",")


def _needs_quotes(lines: list[str], cells: list[str], width: int) -> bool:
    """Whether a record's quotes are those of CSV, and not text such as a quotation that two rows share."""
    are_rows = len(lines) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in lines)
    return '"' in lines[0] and len(cells) == width and not are_rows and _is_written_so(lines, cells)


def check_has_header(text: str, dialect: Dialect, name: str) -> None:
    """Refuses a table whose first row has a sentence, in a column of sentences, and no name that is known."""
    if dialect.known:
        return
    rows = [cells for line, cells in _sample_records(text, dialect.delimiter) if line > dialect.line]
    for number, cell in enumerate(dialect.names):
        below = [_is_sentence(cells[number]) for cells in rows if number < len(cells)]
        if _is_sentence(cell) and 2 * sum(below) >= len(below):
            raise DataError(
                f"{name} has no header: line {dialect.line} holds data, such as {cell[:60]!r}. Add a first "
                "line that names the columns, such as prompt and completion. If it is the header, give ",
                Option("header_line", dialect.line),
                ".",
            )


def _is_sentence(cell: str) -> bool:
    words = len(cell.split())
    return words >= 8 or cell.rstrip('" ').endswith(
        ("。", "？", "！", *((".", "?", "!") if words > 2 else ()))
    )


def _is_spaced(text: str, dialect: Dialect) -> bool:
    """A space that only some cells start with is their text, as in the completion " green"."""
    if len(dialect.names) < 2 or not all(name.startswith(" ") for name in dialect.names[1:]):
        return False
    unquoted = re.sub(r'"[^"]*("|$)', " ", _from_line(text, dialect.line + 1))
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
        if fault := (cells, ()) if isinstance(cells, str) else _fault(cells, text, dialect):
            excerpt = text[:2000].encode("utf-8", "backslashreplace").decode()
            unreadable.append(Unreadable(line, fault[0], excerpt, fix=fault[1]))
        else:
            rows.append({column: cell for column, cell in zip(names, cells, strict=False) if column})
            lines.append(line)
        size += len(text)
        if size >= reading.options.chunk_bytes or reading.may_stop(name, unreadable, len(rows)):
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
            f"{name}, line {dialect.line}: two columns are named {twice[0]!r}. Rename one, or give ",
            Option("header_line"),
            " if this is not the header.",
        )
    return names


def _fault(cells: list[str], text: str, dialect: Dialect) -> tuple[str, Words] | None:
    """What is wrong with a record, and the fix."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return NOT_UTF8, ENCODING_FIX
    width = len(dialect.names)
    while width and not dialect.names[width - 1].strip():
        width -= 1
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        fix = (
            f"Quote cells that hold {dialect.delimiter!r} or a line break, or give ",
            Option("delimiter"),
            ".",
        )
        return f"it has {len(cells)} cell(s) and the header has {width}", fix
    return ("it repeats the header", ()) if width > 1 and cells == dialect.names else None


def _records(
    stream: IO[bytes], name: str, dialect: Dialect, reading: ReadSettings
) -> Iterator[tuple[int, str, list[str] | str]]:
    """Each record below the header: its first line, its text, and its cells or why it has none."""
    limit = reading.options.max_row_bytes
    csv.field_size_limit(max(csv.field_size_limit(), limit + 1))
    file = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    parts: list[str] = []
    put_back = deque[str]()
    line, size, last_filled = dialect.line, 0, dialect.line

    def lines() -> Iterator[str]:
        nonlocal size
        while part := put_back.popleft() if put_back else file.readline(limit + 1):
            size += len(part)
            if size > limit and (dialect.quoted or not parts):
                reading.too_large(name, line, fatal=True)
            parts.append(part)
            if size > limit:
                return
            yield part

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(lines(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True)

    for _ in range(dialect.line - 1):
        file.readline(limit)
    reader = new_reader()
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
            if dialect.quoted and (len(parts) > 1 or "end of data" in str(error)):
                raise DataError(f"{name}, line {line}: the file is cut short, or {cells}.") from error
        may_be_text = not dialect.quoted and '"' in parts[0]
        if may_be_text and (isinstance(cells, str) or not _needs_quotes(parts, cells, len(dialect.names))):
            put_back.extendleft(reversed(parts[1:]))
            del parts[1:]
            cells, reader = parts[0].rstrip("\r\n").split("\t"), new_reader()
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
