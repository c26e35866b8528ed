"""The cells of a batch by role, with what their file format did to them undone."""

import ast
import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from mixprep.recipes.chat.conversation import Refusal
from mixprep.sources.batch import Batch, fold

Cells = dict[str, Any]


def cells_of(batch: Batch, roles: Iterable[str]) -> Iterator[Cells]:
    """For each row, its values that are not null. The roles that the user has mapped come first."""
    taken = {fold(name) for name in batch.roles.values()}
    free = [role for role in roles if role not in batch.roles and role not in taken]
    types = {} if batch.table is None else {fold(field.name): field.type for field in batch.table.schema}
    columns = {}
    for role in [*batch.roles, *free]:
        values, kind = batch.column(role), types.get(fold(batch.name(role)))
        if kind is not None and pa.types.is_nested(kind):
            values = [_without_filling(value, kind) for value in values]
        if values.count(None) < len(values):
            columns[role] = values
    for row in range(len(batch)):
        yield {role: values[row] for role, values in columns.items() if values[row] is not None}


def _without_filling(value: Any, kind: pa.DataType) -> Any:
    """An Arrow struct gives each row the keys of all rows, with nulls."""
    if pa.types.is_struct(kind) and isinstance(value, dict):
        present = (field for field in kind if value.get(field.name) is not None)
        return {field.name: _without_filling(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(kind, "value_type") and pa.types.is_nested(kind.value_type):
        return [_without_filling(item, kind.value_type) for item in value]
    return value


def structure(value: Any, role: str) -> Any:
    """A list or an object that may have been written into a cell as JSON, or by Python's `str`."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise Refusal(f"it is text that is not JSON ({error})", role) from error
