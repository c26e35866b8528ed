"""Formats with a row on each line: JSON Lines and plain text."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from mixprep.errors import DataError
from mixprep.sources.batch import Batch, Unreadable
from mixprep.sources.chunks import Chunk, Reading
from mixprep.sources.decoding import NOT_UTF8
from mixprep.sources.formats.json_rows import NOT_JSON, parse_flat_lines, parse_rows
from mixprep.sources.formats.plain import text_batch


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


@dataclass(frozen=True)
class Lines(Chunk):
    name: str
    is_json: bool
    data: bytes
    first_line: int

    def parse(self, reading: Reading) -> Batch:
        data = self.data
        stops = np.append(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")), len(data))
        starts = np.append(
            len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8) * (self.first_line == 1), stops[:-1] + 1
        )
        lines = np.arange(len(stops)) + self.first_line
        last_line, fits = int(lines[-1]), stops - starts <= reading.options.max_row_bytes
        large = [reading.too_large(self.name, line) for line in lines[~fits].tolist()]
        starts, stops, lines = starts[fits], stops[fits], lines[fits]
        if self.is_json:
            if not large and (flat := parse_flat_lines(data, starts, lines)):
                return flat
            batch = parse_rows(data, starts, stops, lines, reading)
        else:
            texts = (
                data[a:b].removesuffix(b"\r") for a, b in zip(starts.tolist(), stops.tolist(), strict=True)
            )
            batch = text_batch(
                (line, text) for line, text in zip(lines.tolist(), texts, strict=True) if text.strip()
            )
        if self.is_json and batch.unreadable and batch.unreadable[-1].line == last_line:
            self._refuse_if_cut(batch.unreadable, reading)
        return replace(batch, unreadable=batch.unreadable + large)

    def _refuse_if_cut(self, unreadable: list[Unreadable], reading: Reading) -> None:
        """Skipping a broken last line that has no line break would hide a cut download."""
        last = unreadable[-1]
        in_a_character = last.cause == NOT_UTF8 and not self.data.rstrip().endswith(b"}")
        # Without skipping, an earlier bad row is reported first.
        if (last.cause.startswith(NOT_JSON) or in_a_character) and (reading.skip_bad or len(unreadable) == 1):
            raise DataError(
                f"{self.name}, line {last.line}: {NOT_JSON if in_a_character else last.cause}, and the file "
                "ends there, so it seems cut short. Fetch the file again, or remove that line."
            )


def _finish_line(stream: IO[bytes], data: bytes, name: str, first_line: int, reading: Reading) -> bytes:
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


def cut_stream(stream: IO[bytes], name: str, is_json: bool, reading: Reading) -> Iterator[Chunk]:
    line = 1
    while data := _finish_line(stream, stream.read(reading.options.shard_bytes), name, line, reading):
        yield Lines(name, is_json, data, line)
        line += count_lines(data)


def cut_range(
    stream: IO[bytes], name: str, is_json: bool, reading: Reading, start: int, stop: int, lines_before: int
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
    return Lines(name, is_json, _finish_line(stream, data, name, line, reading), line)
