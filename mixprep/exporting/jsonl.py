"""JSON Lines: one object for each row, in UTF-8."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from mixprep.arrow_types import from_arrow
from mixprep.ragged import is_list

# Bytes become base64, and times and decimals become text.
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=msgspec.to_builtins).encode
_TEXT = pa.large_string()


def encode_jsonl(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    for batch in batches:
        pieces: list[Any] = []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            pieces += [("," if pieces else "{") + _dumps(name) + ":", _encode(column)]
        lines = _concatenate(*pieces, "}\n")
        yield lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]


def _concatenate(*pieces: Any) -> pa.Array:
    texts = [pa.scalar(piece, _TEXT) if isinstance(piece, str) else piece for piece in (*pieces, "")]
    return pc.binary_join_element_wise(*texts)


def _encode(column: pa.Array) -> pa.Array:
    """The JSON text of each value. Integers and lists of them never become Python objects."""
    kind = column.type
    if pa.types.is_integer(kind):
        texts = column.cast(_TEXT)
    elif is_list(kind) and pa.types.is_integer(kind.value_type) and not column.flatten().null_count:
        joined = pc.binary_join(column.cast(pa.large_list(_TEXT)), pa.scalar(",", _TEXT))
        texts = _concatenate("[", joined, "]")
    else:
        texts = pa.array([_dumps(value) for value in from_arrow(column)], _TEXT)
    return texts.fill_null("null")
