"""Parses JSON objects one by one, so that an odd row costs only itself."""

import codecs
import json
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from mixprep.ragged import Array, Ints
from mixprep.sources.batch import Batch, Row, Unreadable
from mixprep.sources.chunks import Reading
from mixprep.sources.decoding import NOT_UTF8

NOT_JSON = "it is not valid JSON"
_decode = msgspec.json.Decoder(dict[str, Any]).decode
_decode_flat_lines = msgspec.json.Decoder(dict[str, str | int | float | bool | None]).decode_lines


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


def parse_flat_lines(data: bytes, starts: Ints, lines: Ints) -> Batch | None:
    """All lines in one call, if each is one object with nothing nested, as most large corpora have."""
    if data.endswith(b"\n"):
        starts, lines = starts[:-1], lines[:-1]
    if not data or (np.frombuffer(data, np.uint8).take(starts, mode="clip") != ord("{")).any():
        return None
    try:
        rows = _decode_flat_lines(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return Batch(rows, lines) if len(rows) == len(lines) else None


def parse_rows(data: bytes, starts: Ints, stops: Ints, lines: Ints, reading: Reading) -> Batch:
    """The objects at these spans of `data`. Blank spans are no rows."""
    view, limit = memoryview(data), reading.options.max_depth
    opening = np.flatnonzero(np.frombuffer(data, np.uint8) | 0x20 == ord("{"))
    maybe_deep = np.searchsorted(opening, stops) - np.searchsorted(opening, starts) > limit
    rows, kept, unreadable = [], [], []
    spans: Iterable[Any] = zip(
        starts.tolist(), stops.tolist(), lines.tolist(), maybe_deep.tolist(), strict=True
    )
    for start, stop, line, suspect in spans:
        if suspect and structure(data[start:stop])[2].max(initial=0) > limit:
            cause = f"it nests deeper than {limit} levels. Raise --max-depth if it is real"
            unreadable.append(Unreadable(line, cause, _excerpt(data[start:stop])))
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
    return Batch(rows, np.array(kept, np.int64), unreadable)


def _excerpt(data: bytes) -> str:
    return data[:2000].decode("utf-8", "backslashreplace")


def _parse_odd(data: bytes, line: int, reading: Reading) -> Row | Unreadable:
    """Python's parser takes NaN and lone surrogates, and says better what is wrong."""
    try:
        row = json.loads(data.decode())
    except UnicodeDecodeError:
        return Unreadable(line, NOT_UTF8, _excerpt(data))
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
