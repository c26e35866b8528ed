"""Arrow types for JSON values. What no one type holds exactly is stored as JSON, never coerced."""

import json
from collections.abc import Iterable, Sequence, Sized
from itertools import chain
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mixprep.ragged import is_list, offsets_of

JSON = pa.json_()
_SCALARS = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_MOST_FIELDS = 256
# `datasets` and Parquet both fail on types that nest much deeper.
_MOST_LEVELS = 16


def infer(values: Iterable[Any], level: int = 0, *, exact: bool = True) -> pa.DataType:
    """The type that holds `values`.

    If not `exact`, the type has no JSON in it, and suits a query: objects get the keys of all the others,
    and values that disagree become text.
    """
    present = [value for value in values if value is not None]
    kinds, otherwise = set(map(type, present)), JSON if exact else pa.string()
    if not kinds:
        return pa.null()
    if level < _MOST_LEVELS and kinds == {list}:
        return pa.list_(infer(chain.from_iterable(present), level + 1, exact=exact))
    if level < _MOST_LEVELS and kinds == {dict}:
        shapes = dict.fromkeys(map(tuple, present))
        keys = dict.fromkeys(chain.from_iterable(shapes))
        # A struct would give each object the keys of all the others.
        if (exact and len(shapes) > 1) or not 0 < len(keys) <= _MOST_FIELDS:
            return otherwise
        return pa.struct([(key, infer(_field(present, key), level + 1, exact=exact)) for key in keys])
    if int in kinds and kinds <= {int, float}:
        whole = present if kinds == {int} else [value for value in present if isinstance(value, int)]
        if max(max(whole), -min(whole)) >= (1 << 63 if kinds == {int} else 1 << 53):
            return otherwise
        return pa.float64() if float in kinds else pa.int64()
    return _SCALARS.get(kinds.pop(), otherwise) if len(kinds) == 1 else otherwise


def _field(objects: Sequence[Any], key: str) -> list[Any]:
    return [None if each is None else each.get(key) for each in objects]


def merge(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """The type that holds the values of both."""
    types = pa.types
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if is_list(first) and is_list(second):
        return pa.list_(merge(first.value_type, second.value_type))
    if types.is_struct(first) and types.is_struct(second) and first.names == second.names:
        return pa.struct([(a.name, merge(a.type, b.type)) for a, b in zip(first, second, strict=True)])
    if all(types.is_string(kind) or types.is_large_string(kind) for kind in (first, second)):
        return pa.string()
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in (first, second)):
        return pa.int64() if types.is_integer(first) and types.is_integer(second) else pa.float64()
    return JSON


def storable(kind: pa.DataType) -> pa.DataType:
    """The nearest type that `datasets` opens."""
    types = pa.types
    if types.is_dictionary(kind):
        return storable(kind.value_type)
    if types.is_string_view(kind):
        return pa.string()
    if types.is_struct(kind):
        return pa.struct([(field.name, storable(field.type)) for field in kind]) if len(kind) else JSON
    if is_list(kind):
        return pa.list_(storable(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return JSON if isinstance(kind, pa.JsonType) else storable(kind.storage_type)
    return JSON if types.is_nested(kind) else kind


def holds_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(
        holds_json(kind.field(n).type) for n in range(kind.num_fields)
    )


def from_arrow(array: pa.Array) -> list[Any]:
    """The array's values as Python objects, with whatever is stored as JSON decoded."""
    values: list[Any] = array.to_pylist()
    return [_decoded(value, array.type) for value in values] if holds_json(array.type) else values


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return msgspec.json.decode(value)
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return [_decoded(item, kind.value_type) for item in value] if is_list(kind) else value


def as_text(value: Any) -> str | None:
    """Text and None as they are, and anything else as JSON."""
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, sort_keys=True, default=str)


def to_array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """`values` as an array of `kind`, which is what `infer` gives for them, or a `merge` with that.

    `pa.array` would import pandas, which takes longer than most shards do. So the types that JSON has are
    built from buffers here.
    """
    types, count = pa.types, len(values)
    if types.is_null(kind):
        return pa.nulls(count)
    if isinstance(kind, pa.JsonType):
        texts = [None if value is None else msgspec.json.encode(value).decode() for value in values]
        return pa.ExtensionArray.from_storage(kind, to_array(texts, kind.storage_type))
    kinds = set(map(type, values))
    valid = _bits([value is not None for value in values]) if NoneType in kinds else None

    def filled(blank: Any) -> Sequence[Any]:
        return values if valid is None else [blank if value is None else value for value in values]

    if types.is_struct(kind):
        children = [to_array(_field(values, field.name), field.type) for field in kind]
        return pa.Array.from_buffers(kind, count, [valid], children=children)
    if types.is_list(kind):
        lists = filled(())
        items = to_array(list(chain.from_iterable(lists)), kind.value_type)
        return pa.Array.from_buffers(kind, count, [valid, _offsets(lists, np.int32)], children=[items])
    if kind in (pa.string(), pa.large_string()):
        strings: Any = filled("") if kinds <= {str, NoneType} else map(as_text, filled(""))
        data = [text.encode() for text in strings]
        offsets = _offsets(data, np.int32 if kind == pa.string() else np.int64)
        return pa.Array.from_buffers(kind, count, [valid, offsets, pa.py_buffer(b"".join(data))])
    if kind == pa.bool_():
        return pa.Array.from_buffers(kind, count, [valid, _bits(filled(False))])
    if kind in (pa.int64(), pa.float64()):
        numbers = np.array(filled(0), np.int64 if kind == pa.int64() else np.float64)
        # As a decimal, a whole number this large may have been rounded.
        if kind == pa.int64() or int not in kinds or not (np.abs(numbers) >= 1 << 53).any():
            return pa.Array.from_buffers(kind, count, [valid, pa.py_buffer(numbers)])
    return pa.array(values, kind)


def _bits(flags: Sequence[bool]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(np.array(flags, bool), bitorder="little"))


def _offsets(items: Sequence[Sized], dtype: type[np.signedinteger[Any]]) -> pa.Buffer:
    offsets = offsets_of(list(map(len, items)))
    if offsets[-1] > np.iinfo(dtype).max:
        raise pa.ArrowCapacityError("one shard would hold over 2 GB of it")
    return pa.py_buffer(offsets.astype(dtype))


def convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`array` as a type that `storable` or `merge` gave for it."""
    if array.type == kind:
        return array
    return to_array(from_arrow(array), kind) if holds_json(kind) else array.cast(kind)
