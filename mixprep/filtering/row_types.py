"""Values as JSON has them, as Arrow columns in which no row's type depends on another row.

One type for a whole batch would let a stray "n/a" turn its neighbours' numbers into text. So the rows are
put into groups that agree on the type of every field, and each group gets its own columns.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.arrow_types import MOST_FIELDS, MOST_LEVELS, as_text
from mixprep.ragged import Ints

# The keys that lead to a value. None stands for any item of a list.
Path = tuple[str | None, ...]
Types = dict[Path, frozenset[str]]

_TEXT = pa.string()


def rows_by_type(columns: Mapping[str, Sequence[Any]]) -> Iterator[tuple[Ints, dict[str, pa.Array]]]:
    """The positions of each group of rows, ascending, and its columns. A key that an object lacks is null.

    >>> [(rows.tolist(), str(own["n"].type)) for rows, own in rows_by_type({"n": [1, "x", 2]})]
    [([0, 2], 'int64'), ([1], 'string')]
    """
    by_shape: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for row, shape in enumerate(zip(*(map(_shape, values) for values in columns.values()), strict=True)):
        by_shape[shape].append(row)
    groups: list[tuple[Types, list[int]]] = []
    for shape, rows in by_shape.items():
        own: Types = {}
        for path, name in _leaves(tuple(zip(columns, shape, strict=True)), ()):
            own[path] = own.get(path, frozenset()) | {name}
        # A null column must not take the type of a neighbour's stray value either.
        own |= {(name,): own.get((name,), frozenset()) for name in columns}
        for types, members in groups:
            agree = all(types.get(path, names) == names for path, names in own.items())
            if agree and len(types.keys() | own.keys()) <= max(MOST_FIELDS, len(own)):
                types |= own
                members += rows
                break
        else:
            groups.append((own, rows))
    for types, rows in groups:
        rows.sort()
        arrays = {}
        for name, values in columns.items():
            kind = _arrow_type(types, (name,))
            arrays[name] = pa.array([_fitted(values[row], kind) for row in rows], kind)
        yield np.array(rows), arrays


def _shape(value: Any, level: int = 0) -> Any:
    """The name of a scalar's type, a tuple of an object's keys and shapes, or a set of a list's shapes."""
    kind = type(value)
    if value is None:
        return None
    if kind is int:
        # A decimal can't hold a long one, and Arrow can't hold a longer one, which is read from its text.
        return "int" if abs(value) < 1 << 53 else "long" if abs(value) < 1 << 63 else "text"
    if kind is dict and value and level < MOST_LEVELS:
        return tuple((key, _shape(item, level + 1)) for key, item in value.items())
    if kind is list and level < MOST_LEVELS:
        return frozenset(_shape(item, level + 1) for item in value)
    return "bool" if kind is bool else "float" if kind is float else "text"


def _leaves(shape: Any, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(shape, tuple):
        yield path, "object"
        yield from chain.from_iterable(_leaves(inner, (*path, key)) for key, inner in shape)
    elif isinstance(shape, frozenset):
        yield path, "list"
        yield from chain.from_iterable(_leaves(inner, (*path, None)) for inner in shape)
    elif shape is not None:
        yield path, shape


def _arrow_type(types: Types, path: Path) -> pa.DataType:
    """Values of one row that disagree, as in the list [1, "a"], become text."""
    names = types.get(path)
    if not names:
        return pa.null()
    if names == {"list"}:
        return pa.list_(_arrow_type(types, (*path, None)))
    if names == {"object"}:
        inner = sorted(each for each in types if each[:-1] == path)
        # DuckDB takes no struct without fields.
        return pa.struct([(each[-1], _arrow_type(types, each)) for each in inner] or [("_", pa.null())])
    if names <= {"int", "long"}:
        return pa.int64()
    return pa.float64() if names <= {"int", "float"} else pa.bool_() if names == {"bool"} else pa.string()


def _fitted(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.StructType):
        return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
    if isinstance(kind, pa.ListType):
        return [_fitted(item, kind.value_type) for item in value]
    return as_text(value) if kind == _TEXT else value
