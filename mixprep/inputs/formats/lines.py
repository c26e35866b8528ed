"""Files that are cut at line ends: JSON Lines, and plain text by line, paragraph or file."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import IO, Any

import numpy as np

from mixprep.errors import DataError
from mixprep.inputs.decoding import ENCODING_FIX, NOT_UTF8
from mixprep.inputs.formats.json_rows import NOT_JSON, parse_flat_lines, parse_rows
from mixprep.inputs.rows import Chunk, Parsed, RawRows, ReadSettings, Unreadable
from mixprep.ragged import Ints, sparse_positions

_SPACES = np.isin(np.arange(256), list(b" \t\r\n"))


def text_batch(texts: Iterable[tuple[int, bytes]], name: str, reading: ReadSettings) -> RawRows:
    """Rows with the one column `text`, from pairs of a line number and UTF-8."""
    rows, lines, unreadable = [], [], []
    for line, data in texts:
        try:
            rows.append({"text": data.decode()})
            lines.append(line)
        except UnicodeDecodeError as error:
            excerpt = data[:2000].decode("utf-8", "backslashreplace")
            line += data.count(b"\n", 0, error.start)
            unreadable.append(Unreadable(line, NOT_UTF8, excerpt, fix=ENCODING_FIX))
            if reading.may_stop(name, unreadable, len(rows)):
                break
    return RawRows(rows, np.array(lines, np.int64), unreadable)


def cut_whole(stream: IO[bytes], name: str, reading: ReadSettings) -> Iterator[Chunk]:
    parts, size = [], 0
    while size <= reading.options.max_row_bytes and (more := stream.read(1 << 20)):
        parts.append(more)
        size += len(more)
    if size > reading.options.max_row_bytes:
        yield _only(reading.too_large(name, 1))
    else:
        yield Parsed(
            text_batch(
                [(1, b"".join(parts).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))], name, reading
            )
        )


def cut_paragraphs(stream: IO[bytes], name: str, reading: ReadSettings) -> Iterator[Chunk]:
    found, size = [], 0
    for line, paragraph in _paragraphs(stream, reading.options.max_row_bytes):
        if paragraph is None:
            yield _only(reading.too_large(name, line))
            continue
        found.append((line, paragraph))
        size += len(paragraph)
        if size >= reading.options.chunk_bytes:
            yield Parsed(text_batch(found, name, reading))
            found, size = [], 0
    yield Parsed(text_batch(found, name, reading))


def _only(row: Unreadable) -> Chunk:
    return Parsed(RawRows([], np.empty(0, np.int64), [row]))


def _paragraphs(stream: IO[bytes], limit: int) -> Iterator[tuple[int, bytes | None]]:
    """Each run of lines that aren't blank, with its first line. None stands for one that is too large."""
    for filled, group in groupby(_numbered_lines(stream, limit), key=lambda entry: bool(entry[1].strip())):
        if filled:
            first, text = next(group)
            parts, size = [text], len(text)
            while size <= limit and (entry := next(group, None)):
                parts.append(entry[1])
                size += len(entry[1]) + 1
            yield first, b"\n".join(parts) if size <= limit else None


def _numbered_lines(stream: IO[bytes], limit: int) -> Iterator[tuple[int, bytes]]:
    """Lines without their ends. Of one that is past the limit, only enough is given to show that."""
    number = 0
    while line := stream.readline(limit + 8):
        number += 1
        if line.isspace() and line.endswith(b"\n"):
            yield number, b""
            number += _skip_blank_lines(stream)
            continue
        text = line.removesuffix(b"\n").removesuffix(b"\r")
        yield number, text.removeprefix(codecs.BOM_UTF8) if number == 1 else text
        while line and not line.endswith(b"\n"):
            line = stream.readline(1 << 20)


def _skip_blank_lines(stream: Any) -> int:
    """Skips those that are in the stream's buffer, and returns their number."""
    ahead = stream.peek(1)
    if not ahead[:1].isspace():
        return 0
    blank = ahead[: len(ahead) - len(ahead.lstrip())]
    return int(stream.read(blank.rfind(b"\n") + 1).count(b"\n"))


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _filled_lines(data: bytes, begin: int, first_line: int) -> tuple[Ints, Ints, Ints, int]:
    """The start, end and number of each line that holds more than spaces, and the number of the last line."""
    codes = np.frombuffer(data, np.uint8)
    stops = np.append(sparse_positions(codes == ord("\n")), len(data))
    starts, last_line = np.append(begin, stops[:-1] + 1), first_line + len(stops) - 1
    filled = np.flatnonzero(starts < stops)
    # A small compressed file can hold millions of blank lines, which must not cost a Python step each.
    if np.count_nonzero(codes[starts[filled]] <= ord(" ")) > 1000:
        filled = filled[np.logical_or.reduceat(~_SPACES[codes], starts[filled])]
    return starts[filled], stops[filled], filled + first_line, last_line


@dataclass(frozen=True)
class LineChunk(Chunk):
    name: str
    is_json: bool
    data: bytes
    first_line: int

    def parse(self, reading: ReadSettings) -> RawRows:
        data, limit = self.data, reading.options.max_row_bytes
        begin = len(codecs.BOM_UTF8) if self.first_line == 1 and data.startswith(codecs.BOM_UTF8) else 0
        starts, stops, lines, last_line = _filled_lines(data, begin, self.first_line)
        fits = stops - starts <= limit
        large = [reading.too_large(self.name, line) for line in lines[~fits].tolist()]
        starts, stops, lines = starts[fits], stops[fits], lines[fits]
        if self.is_json:
            if not large and (flat := parse_flat_lines(data, starts, lines)):
                return flat
            batch = parse_rows(data, starts, stops, lines, self.name, reading)
        else:
            texts = (
                data[start:stop].removesuffix(b"\r")
                for start, stop in zip(starts.data, stops.data, strict=True)
            )
            filled = ((line, text) for line, text in zip(lines.data, texts, strict=True) if text.strip())
            batch = text_batch(filled, self.name, reading)
        if self.is_json and batch.unreadable and batch.unreadable[-1].line == last_line:
            self._refuse_if_cut(batch.unreadable, reading)
        return replace(batch, unreadable=batch.unreadable + large)

    def _refuse_if_cut(self, unreadable: list[Unreadable], reading: ReadSettings) -> None:
        """Skipping a broken last line that has no line break would hide a cut download."""
        last = unreadable[-1]
        in_a_character = last.cause == NOT_UTF8 and not self.data.rstrip().endswith(b"}")
        # Without skipping, an earlier bad row is reported first.
        if (last.cause.startswith(NOT_JSON) or in_a_character) and (reading.skip_bad or len(unreadable) == 1):
            raise DataError(
                f"{self.name}, line {last.line}: {NOT_JSON if in_a_character else last.cause}, and the file "
                "ends there, so it seems cut short. Fetch the file again, or remove that line."
            )


def _finish_line(stream: IO[bytes], data: bytes, name: str, first_line: int, reading: ReadSettings) -> bytes:
    """`data` and the rest of its last line, of which no more is kept than shows that it is too large."""
    if not data or data.endswith(b"\n"):
        return data
    parts, size = [data], len(data) - data.rfind(b"\n") - 1
    while not parts[-1].endswith(b"\n") and (more := stream.readline(1 << 16)):
        if size <= reading.options.max_row_bytes:
            parts.append(more)
            size += len(more)
        elif not reading.skip_bad:
            reading.too_large(name, first_line + count_lines(data))
        elif more.endswith(b"\n"):
            parts.append(b"\n")
    return b"".join(parts)


def cut_stream(stream: IO[bytes], name: str, is_json: bool, reading: ReadSettings) -> Iterator[Chunk]:
    line = 1
    while data := _finish_line(stream, stream.read(reading.options.chunk_bytes), name, line, reading):
        if not data.isspace():
            yield LineChunk(name, is_json, data, line)
        line += count_lines(data)


def cut_range(
    stream: IO[bytes],
    name: str,
    is_json: bool,
    reading: ReadSettings,
    start: int,
    stop: int,
    lines_before: int,
) -> Chunk:
    """The lines that start within a range of bytes. `lines_before` counts the line breaks before it."""
    first, line = 0, lines_before + 1
    if start:
        stream.seek(start - 1)
        line += stream.readline(stop - start + 1) != b"\n"
        first = stream.tell()
    data = b""
    if first < stop:
        # Finding the end of the last line first saves copying the rest to join it on.
        stream.seek(stop - 1)
        end = stop - 1 + len(stream.readline(1 << 16))
        stream.seek(first)
        data = stream.read(end - first)
    return LineChunk(name, is_json, _finish_line(stream, data, name, line, reading), line)
