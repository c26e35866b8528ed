"""Arrow types for JSON values. What no one type holds exactly is stored as JSON, never coerced."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa

from mixprep.ragged import is_list

JSON = pa.json_()
_SCALARS = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_MOST_FIELDS = 256
# `datasets` and Parquet both fail on types that nest much deeper.
_MOST_LEVELS = 16


def infer(values: Iterable[Any], level: int = 0) -> pa.DataType:
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if not kinds:
        return pa.null()
    if level < _MOST_LEVELS and kinds == {list}:
        return pa.list_(infer(chain.from_iterable(present), level + 1))
    if level < _MOST_LEVELS and kinds == {dict}:
        # A struct would give each object the keys of all the others.
        keys, *others = set(map(tuple, present))
        if others or not 0 < len(keys) <= _MOST_FIELDS:
            return JSON
        return pa.struct([(key, infer((value[key] for value in present), level + 1)) for key in keys])
    if int in kinds and kinds <= {int, float}:
        largest = max(abs(value) for value in present if isinstance(value, int))
        if largest >= (1 << 63 if kinds == {int} else 1 << 53):
            return JSON
        return pa.float64() if float in kinds else pa.int64()
    return _SCALARS.get(kinds.pop(), JSON) if len(kinds) == 1 else JSON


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


def _at_json(value: Any, kind: pa.DataType, change: Callable[[Any], Any]) -> Any:
    """`value`, with `change` applied wherever `kind` has JSON."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return change(value)
    if pa.types.is_struct(kind):
        return {field.name: _at_json(value[field.name], field.type, change) for field in kind}
    return [_at_json(item, kind.value_type, change) for item in value] if is_list(kind) else value


def _plain(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain(field.type)) for field in kind])
    return pa.list_(_plain(kind.value_type)) if is_list(kind) else pa.string() if kind == JSON else kind


def from_arrow(array: pa.Array) -> list[Any]:
    """The array's values as Python objects, with whatever is stored as JSON decoded."""
    values: list[Any] = array.to_pylist()
    if holds_json(array.type):
        return [_at_json(value, array.type, msgspec.json.decode) for value in values]
    return values


def to_array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """`kind` must hold the values: it is what `infer` gives, or a `merge` with that."""
    if not holds_json(kind):
        return pa.array(values, kind)
    texts = [_at_json(value, kind, msgspec.json.encode) for value in values]
    return pa.array(texts, _plain(kind)).cast(kind)


def convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """`array` as a type that `storable` or `merge` gave for it."""
    if array.type == kind:
        return array
    return to_array(from_arrow(array), kind) if holds_json(kind) else array.cast(kind)
