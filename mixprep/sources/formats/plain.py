"""Plain text, by paragraph or by file. CRLF is read as LF."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO

import numpy as np

from mixprep.sources.batch import Batch, Unreadable
from mixprep.sources.chunks import Chunk, Parsed, Reading
from mixprep.sources.decoding import NOT_UTF8


def text_batch(texts: Iterable[tuple[int, bytes]]) -> Batch:
    """Rows with the one column `text`, from pairs of a line number and UTF-8."""
    rows, lines, unreadable = [], [], []
    for line, data in texts:
        try:
            rows.append({"text": data.decode()})
            lines.append(line)
        except UnicodeDecodeError as error:
            excerpt = data[:2000].decode("utf-8", "backslashreplace")
            unreadable.append(Unreadable(line + data.count(b"\n", 0, error.start), NOT_UTF8, excerpt))
    return Batch(rows, np.array(lines, np.int64), unreadable)


def cut_whole(stream: IO[bytes], name: str, reading: Reading) -> Iterator[Chunk]:
    parts, size = [], 0
    while size <= reading.options.max_row_bytes and (more := stream.read(1 << 20)):
        parts.append(more)
        size += len(more)
    if size > reading.options.max_row_bytes:
        yield _only(reading.too_large(name, 1))
    else:
        yield Parsed(text_batch([(1, b"".join(parts).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))]))


def cut_paragraphs(stream: IO[bytes], name: str, reading: Reading) -> Iterator[Chunk]:
    found, size = [], 0
    for line, paragraph in _paragraphs(stream, reading.options.max_row_bytes):
        if paragraph is None:
            yield _only(reading.too_large(name, line))
            continue
        found.append((line, paragraph))
        size += len(paragraph)
        if size >= reading.options.shard_bytes:
            yield Parsed(text_batch(found))
            found, size = [], 0
    yield Parsed(text_batch(found))


def _only(row: Unreadable) -> Chunk:
    return Parsed(Batch([], np.empty(0, np.int64), [row]))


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
        text = line.removesuffix(b"\n").removesuffix(b"\r")
        yield number, text.removeprefix(codecs.BOM_UTF8) if number == 1 else text
        while line and not line.endswith(b"\n"):
            line = stream.readline(1 << 20)
