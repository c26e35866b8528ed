"""Arrow types for JSON values. What no one type holds exactly is stored as JSON, never coerced."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa

from mixprep.ragged import is_list, to_binary

JSON = pa.json_()
_SCALARS = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
MOST_FIELDS = 256
# `datasets` and Parquet both fail on types that nest much deeper.
MOST_LEVELS = 16
# Arrow gives times in nanoseconds as pandas' objects, which msgspec doesn't know.
_encode_json = msgspec.json.Encoder(
    enc_hook=lambda time: time.isoformat() if hasattr(time, "isoformat") else str(time)
).encode


def infer(values: Iterable[Any], level: int = 0) -> pa.DataType:
    """The type that holds `values`."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if not kinds:
        return pa.null()
    if level < MOST_LEVELS and kinds == {list}:
        return pa.list_(infer(chain.from_iterable(present), level + 1))
    if level < MOST_LEVELS and kinds == {dict}:
        keys, *others = dict.fromkeys(map(tuple, present))
        # A struct would give each object the keys of all the others.
        if others or not 0 < len(keys) <= MOST_FIELDS:
            return JSON
        return pa.struct([(key, infer((each[key] for each in present), level + 1)) for key in keys])
    if int in kinds and kinds <= {int, float}:
        whole = present if kinds == {int} else [value for value in present if isinstance(value, int)]
        if max(max(whole), -min(whole)) >= (1 << 63 if kinds == {int} else 1 << 53):
            return JSON
        return pa.float64() if float in kinds else pa.int64()
    return _SCALARS.get(kinds.pop(), JSON) if len(kinds) == 1 else JSON


def merge(first: pa.DataType, second: pa.DataType, *, strict: bool = False) -> pa.DataType:
    """The type that holds the values of both. Objects whose keys differ are JSON, so that none gains a key.

    Values that disagree, as text and numbers do, are JSON too. If `strict`, they raise TypeError instead.

    >>> str(merge(pa.list_(pa.uint16()), pa.list_(pa.uint32()))), merge(pa.string(), pa.int64()) == JSON
    ('list<item: uint32>', True)
    """
    types, both = pa.types, (first, second)
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if all(map(is_list, both)):
        list_of = pa.large_list if any(map(types.is_large_list, both)) else pa.list_
        return list_of(merge(first.value_type, second.value_type, strict=strict))
    if all(map(types.is_struct, both)):
        shared = [field for field in first if field.name in second.names]
        fields = [(each.name, merge(each.type, second[each.name].type, strict=strict)) for each in shared]
        return pa.struct(fields) if first.names == second.names else JSON
    # Arrow widens numbers and times. It would also turn text into bytes.
    if _is_text(first) == _is_text(second):
        with suppress(pa.ArrowException):
            schemas = [pa.schema([("", kind)]) for kind in both]
            return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    if strict and JSON not in both:
        raise TypeError(f"{first} and {second} disagree")
    return JSON


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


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


def text_array(values: Iterable[Any]) -> pa.Array:
    """Each value `as_text`. Half of a surrogate pair, which Arrow can't hold, is spelled out."""
    texts = (text and text.encode("utf-8", "backslashreplace") for text in map(as_text, values))
    return pa.array(texts, pa.large_string())


def to_array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """`values` as an array of `kind`, which is what `infer` gives for them, or a `merge` with that."""
    if kind == pa.string() and None not in values:
        # Raw pretraining text is only this, and pandas' import would add a quarter to filtering 50 MB of it.
        return to_binary(map(str.encode, values)).view(pa.large_string()).cast(kind)
    storage = _storage(kind)
    array = pa.array(values if storage == kind else [_encoded(value, kind) for value in values], storage)
    if isinstance(array, pa.ChunkedArray):
        raise pa.ArrowCapacityError("one shard would hold over 2 GB of it")
    return array if storage == kind else array.view(kind)


def _storage(kind: pa.DataType) -> pa.DataType:
    """The type with text in place of JSON."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_storage(field.type)) for field in kind])
    if is_list(kind) and holds_json(kind):
        return (pa.large_list if pa.types.is_large_list(kind) else pa.list_)(_storage(kind.value_type))
    return kind.storage_type if isinstance(kind, pa.JsonType) else kind


def _encoded(value: Any, kind: pa.DataType) -> Any:
    """The reverse of `_decoded`."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return _encode_json(value).decode()
    if pa.types.is_struct(kind):
        return {field.name: _encoded(value.get(field.name), field.type) for field in kind}
    return [_encoded(item, kind.value_type) for item in value] if is_list(kind) else value


def convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`array` as a type that `storable` or `merge` gave for it."""
    if array.type == kind:
        return array
    return to_array(from_arrow(array), kind) if holds_json(kind) else array.cast(kind)
