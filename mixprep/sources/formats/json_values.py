"""A JSON array of objects, or objects printed one after another, read without holding the whole file."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from mixprep.errors import DataError
from mixprep.ragged import Ints
from mixprep.sources.batch import Batch
from mixprep.sources.chunks import Chunk, Reading
from mixprep.sources.formats.json_rows import NOT_JSON, parse_rows, structure

_BLANK = re.compile(rb"\s*")


@dataclass(frozen=True)
class Values(Chunk):
    name: str
    data: bytes
    starts: Ints
    stops: Ints
    first_line: int

    def parse(self, reading: Reading) -> Batch:
        codes = np.frombuffer(self.data, np.uint8)
        blanks = [_BLANK.match(self.data, start) for start in self.starts.tolist()]
        starts = np.array([blank.end() for blank in blanks if blank], np.int64)
        lines = np.searchsorted(np.flatnonzero(codes == ord("\n")), starts) + self.first_line
        fits = self.stops - starts <= reading.options.max_row_bytes
        large = [reading.too_large(self.name, line) for line in lines[~fits].tolist()]
        batch = parse_rows(self.data, starts[fits], self.stops[fits], lines[fits], reading)
        for row in batch.unreadable:
            # A stray quote or bracket may have swallowed the next rows, so skipping it could lose them.
            if row.cause.startswith(NOT_JSON):
                raise DataError(f"{self.name}, line {row.line}: {row.cause}. Mend the file there.")
        return replace(batch, unreadable=batch.unreadable + large)


def cut_values(stream: IO[bytes], name: str, reading: Reading) -> Iterator[Chunk]:
    data, line = stream.read(max(reading.options.shard_bytes, 3)).removeprefix(codecs.BOM_UTF8), 1
    in_array = False
    while True:
        if not in_array and data.lstrip().startswith(b"["):
            blank, _, data = data.partition(b"[")
            line, in_array = line + blank.count(b"\n"), True
        starts, stops, used, closed = _array_items(data) if in_array else _objects(data)
        if used:
            yield Values(name, data[:used], starts, stops, line)
            line, data = line + data.count(b"\n", 0, used), data[used:]
            in_array = in_array and not closed
            if closed:
                continue
        value_line = line + data.count(b"\n", 0, len(data) - len(data.lstrip()))
        if len(data) > reading.options.max_row_bytes + reading.options.shard_bytes:
            reading.too_large(name, value_line, fatal=True)
        wanted = min(max(reading.options.shard_bytes, len(data)), reading.options.max_row_bytes + 1)
        if more := stream.read(wanted):
            data += more
        elif in_array or data.strip():
            raise DataError(
                f"{name}, line {value_line}: the JSON that starts here is never closed. The file is "
                "cut short, or has a stray quote or bracket. Fetch it again, or mend it there."
            )
        else:
            return


def _array_items(data: bytes) -> tuple[Ints, Ints, int, bool]:
    """The whole items at the start of the inside of an array, their extent, and whether the array ends."""
    positions, marks, depths = structure(data)
    stops = positions[(depths == 0) & (marks == ord(","))]
    ends = positions[(depths < 0) & (marks == ord("]"))][:1]
    if len(ends):
        stops = np.append(stops[stops < ends[0]], ends)
    return np.append(0, stops + 1)[:-1], stops, int(stops[-1]) + 1 if len(stops) else 0, bool(len(ends))


def _objects(data: bytes) -> tuple[Ints, Ints, int, bool]:
    positions, marks, depths = structure(data)
    stops = positions[(depths == 0) & (marks != ord(","))] + 1
    return np.append(0, stops)[:-1], stops, int(stops[-1]) if len(stops) else 0, False
