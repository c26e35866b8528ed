"""CSV and TSV. Every cell is text, exactly as it was written."""

import csv
import io
from collections.abc import Iterator
from typing import IO

import numpy as np

from mixprep.errors import DataError
from mixprep.inputs.decoding import NOT_UTF8
from mixprep.inputs.detection import Dialect
from mixprep.inputs.rows import Chunk, Parsed, RawRows, ReadSettings, Row, Unreadable, fold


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
        if size >= reading.options.shard_bytes:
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
    line, size = dialect.line, 0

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
            yield line, text, cells
        line, size = line + len(parts), 0
        parts.clear()
