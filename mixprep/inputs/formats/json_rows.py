"""JSON objects as rows. Each is parsed alone, so that an odd row costs only itself."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import msgspec
import numpy as np

from mixprep.errors import DataError
from mixprep.findings import Option
from mixprep.inputs.decoding import ENCODING_FIX, NOT_UTF8
from mixprep.inputs.rows import Chunk, RawRows, ReadSettings, Row, Unreadable
from mixprep.ragged import Array, Ints, sparse_positions

NOT_JSON = "it is not valid JSON"
_decode = msgspec.json.Decoder(dict[str, Any]).decode
_decode_flat_lines = msgspec.json.Decoder(dict[str, str | int | float | bool | None]).decode_lines

_BLANK = re.compile(rb"\s*")


def structure(data: bytes) -> tuple[Ints, Array, Ints]:
    """The brackets and commas outside strings: their positions, their bytes, and the depth after each."""
    codes = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    folded = codes | 0x20  # `[` and `]` become `{` and `}`.
    in_string = np.logical_xor.accumulate(codes == ord('"'))
    positions = np.flatnonzero(
        ((folded == ord("{")) | (folded == ord("}")) | (codes == ord(","))) & ~in_string
    )
    marks = folded[positions]
    return positions, codes[positions], np.cumsum((marks == ord("{")).astype(np.int8) - (marks == ord("}")))


def parse_flat_lines(data: bytes, starts: Ints, lines: Ints) -> RawRows | None:
    """All lines in one call, if each is one object with nothing nested, as most large corpora have."""
    if not len(starts) or (np.frombuffer(data, np.uint8)[starts] != ord("{")).any():
        return None
    try:
        rows = _decode_flat_lines(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return RawRows(rows, lines) if len(rows) == len(lines) else None


def parse_rows(
    data: bytes, starts: Ints, stops: Ints, lines: Ints, name: str, reading: ReadSettings
) -> RawRows:
    """The objects at these spans of `data`. Blank spans are no rows."""
    view, limit = memoryview(data), reading.options.max_depth
    opening = sparse_positions(np.frombuffer(data, np.uint8) | 0x20 == ord("{"))
    maybe_deep = np.searchsorted(opening, stops) - np.searchsorted(opening, starts) > limit
    rows: list[Row] = []
    unreadable: list[Unreadable] = []
    kept = []
    spans: Iterable[Any] = zip(
        starts.tolist(), stops.tolist(), lines.tolist(), maybe_deep.tolist(), strict=True
    )
    for start, stop, line, suspect in spans:
        if unreadable and reading.may_stop(name, unreadable, len(rows)):
            break
        if suspect and structure(data[start:stop])[2].max(initial=0) > limit:
            cause = f"it nests deeper than {limit} levels"
            fix = ("Raise ", Option("max_depth"), " if it is real.")
            unreadable.append(Unreadable(line, cause, _excerpt(data[start:stop]), fix=fix))
            continue
        try:
            rows.append(_decode(view[start:stop]))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if not (text := data[start:stop].removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a")):
                continue
            found = _parse_odd(text, line, reading)
            if isinstance(found, Unreadable):
                unreadable.append(found)
                continue
            rows.append(found)
        kept.append(line)
    return RawRows(rows, np.array(kept, np.int64), unreadable)


def _excerpt(data: bytes) -> str:
    return data[:2000].decode("utf-8", "backslashreplace")


def _parse_odd(data: bytes, line: int, reading: ReadSettings) -> Row | Unreadable:
    """Python's parser takes NaN and lone surrogates, and says better what is wrong."""
    try:
        row = json.loads(data.decode())
    except UnicodeDecodeError:
        return Unreadable(line, NOT_UTF8, _excerpt(data), fix=ENCODING_FIX)
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return Unreadable(line + error.lineno - 1, f"{NOT_JSON} ({fault})", _excerpt(data))
    except (ValueError, RecursionError) as error:
        return Unreadable(line, f"it can't be read ({error})", _excerpt(data))
    if not isinstance(row, dict):
        return Unreadable(line, 'it is not a JSON object, such as {"text": "..."}', _excerpt(data))
    for name, value in row.items():
        try:
            if reading.needs(name):
                json.dumps([name, value], ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            cause = f"it holds half of a surrogate pair ({half}), which is not text"
            return Unreadable(line, cause, _excerpt(data), name.encode("utf-8", "backslashreplace").decode())
    return row


@dataclass(frozen=True)
class JsonChunk(Chunk):
    name: str
    data: bytes
    starts: Ints
    stops: Ints
    first_line: int

    def parse(self, reading: ReadSettings) -> RawRows:
        codes = np.frombuffer(self.data, np.uint8)
        blanks = [_BLANK.match(self.data, start) for start in self.starts.tolist()]
        starts = np.array([blank.end() for blank in blanks if blank], np.int64)
        lines = np.searchsorted(sparse_positions(codes == ord("\n")), starts) + self.first_line
        fits = self.stops - starts <= reading.options.max_row_bytes
        large = [reading.too_large(self.name, line) for line in lines[~fits].tolist()]
        batch = parse_rows(self.data, starts[fits], self.stops[fits], lines[fits], self.name, reading)
        for row in batch.unreadable:
            # A stray quote or bracket may have swallowed the next rows, so skipping it could lose them.
            if row.cause.startswith(NOT_JSON):
                raise DataError(f"{self.name}, line {row.line}: {row.cause}. Mend the file there.")
        return replace(batch, unreadable=batch.unreadable + large)


def cut_values(stream: IO[bytes], name: str, reading: ReadSettings) -> Iterator[Chunk]:
    data, line = stream.read(max(reading.options.chunk_bytes, 3)).removeprefix(codecs.BOM_UTF8), 1
    in_array = False
    while True:
        line, data = _past_blanks(line, data)
        if not in_array and data.startswith(b"["):
            data, in_array = data[1:], True
        starts, stops, used, closed = _array_items(data) if in_array else _objects(data)
        if used:
            yield JsonChunk(name, data[:used], starts, stops, line)
            line, data = line + data.count(b"\n", 0, used), data[used:]
            in_array = in_array and not closed
            if closed:
                continue
        line, data = _past_blanks(line, data)
        if len(data) > reading.options.max_row_bytes + reading.options.chunk_bytes:
            reading.too_large(name, line, fatal=True)
        wanted = min(max(reading.options.chunk_bytes, len(data)), reading.options.max_row_bytes + 1)
        if more := stream.read(wanted):
            data += more
        elif in_array or data:
            raise DataError(
                f"{name}, line {line}: the JSON that starts here is never closed. The file is "
                "cut short, or has a stray quote or bracket. Fetch it again, or mend it there."
            )
        else:
            return


def _past_blanks(line: int, data: bytes) -> tuple[int, bytes]:
    rest = data.lstrip()
    return line + data.count(b"\n", 0, len(data) - len(rest)), rest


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
