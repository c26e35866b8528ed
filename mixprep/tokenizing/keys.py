"""A document's key: a hash of what a recipe reads from an input row, before any template or tokenizer.

So the key is the same for every model and every file format. Stored keys are compared with new ones, as by
`after`, so the way in which they are made can't change.
"""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from mixprep.dataset.identity import Hashes
from mixprep.hashing import scramble, stream
from mixprep.inputs.rows import RawRows
from mixprep.ragged import Ints
from mixprep.recipes.accounting import parsed_structure
from mixprep.recipes.base import is_all_text

_encode = msgspec.msgpack.Encoder(order="sorted", enc_hook=str).encode
_as_json = msgspec.json.Encoder(enc_hook=str).encode
# The bytes with which MessagePack starts these values. They are rare in text, and quick to look for.
_NULL, _FLOAT = 0xC0, 0xCB
# A float may be a whole number only if its last four bytes are zero, or if it is 2¹⁷ or more.
_MAYBE_WHOLE = re.compile(rb"\xcb(?:....\0{4}|[\x41-\x43\xc1-\xc3])", re.DOTALL)


def row_keys(batch: RawRows, roles: Iterable[str]) -> Hashes:
    """A hash of each row's values for `roles`, whatever the order of its columns and of an object's keys.

    >>> rows = [{"text": "a", "id": 1}, {"id": 2, "text": "a"}, {"text": "b"}]
    >>> first, second, third = row_keys(RawRows.of(rows), ["text"])
    >>> bool(first == second != third)
    True
    """
    keys = np.zeros(len(batch), np.uint64)
    for role in roles:
        values = batch.column(role)
        if batch.all_text:
            values = list(map(parsed_structure, values))
        is_text = is_all_text(values, batch.name(role))
        each = map(xxh3_64_intdigest, map(str.encode, values)) if is_text else map(_hash, values)
        hashes = np.fromiter(each, np.uint64, len(values))
        # A null adds nothing, so that a column which other rows have doesn't change this one's key.
        keys += np.where(hashes == 0, hashes, scramble(hashes ^ np.uint64(stream(role))))
    return keys


def _hash(value: Any) -> int:
    if value is None:
        return 0
    if isinstance(value, str):
        return xxh3_64_intdigest(value.encode("utf-8", "surrogatepass"))
    try:
        data = _encode(value)
        # A float's own bytes may hold that of a null.
        has_null = _NULL in data and b"null" in _as_json(value)
        if not (has_null or (_FLOAT in data and _MAYBE_WHOLE.search(data))):
            return xxh3_64_intdigest(data)
    except UnicodeEncodeError:
        return _hash(ascii(value))
    except (OverflowError, TypeError):
        pass
    return xxh3_64_intdigest(_encode(_as_in_any_format(value)))


def _as_in_any_format(value: Any) -> Any:
    """Parquet gives each object the keys of all others as nulls, and stores 1 as 1.0 if it is beside 0.5."""
    if isinstance(value, dict):
        return {
            key: item if type(item) is str else _as_in_any_format(item)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_as_in_any_format(item) for item in value]
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        return str(value)  # MessagePack has no such numbers.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53 else value


def joined_keys(keys: Hashes, input_rows: Ints | None) -> Hashes:
    """Gives one key to the rows that `map` has made of one input row. `input_rows` is ascending."""
    if input_rows is None or not len(keys):
        return keys
    starts = np.flatnonzero(np.diff(input_rows, prepend=-1))
    return np.repeat(np.add.reduceat(keys, starts), np.diff(starts, append=len(keys)))
