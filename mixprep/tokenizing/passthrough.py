"""The input's own columns, stored beside the tokens with one type across all shards."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import pyarrow as pa

from mixprep.arrow_types import convert, infer, merge, storable, to_array
from mixprep.dataset.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS, TOKEN_COLUMNS, Columns
from mixprep.errors import DataError
from mixprep.inputs.rows import RawRows, ReadSettings


def _values(batch: RawRows, name: str) -> list[Any]:
    return list(map(dict.get, batch.rows, repeat(name)))


def own_schema(batch: RawRows, reading: ReadSettings) -> pa.Schema:
    """The types that hold this batch's kept columns."""
    if batch.table is not None:
        return pa.schema([(f.name, storable(f.type)) for f in batch.table.schema if reading.stores(f.name)])
    names = [name for keys in dict.fromkeys(map(tuple, batch.rows)) for name in keys if reading.stores(name)]
    return pa.schema([(name, infer(_values(batch, name))) for name in dict.fromkeys(names)])


def unify_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    kinds: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            kinds[field.name] = merge(kinds.get(field.name, pa.null()), field.type)
    return pa.schema(kinds)


def kept_columns(batch: RawRows, schema: pa.Schema, place: str) -> Columns:
    columns = {}
    for field in schema:
        try:
            if batch.table is not None and field.name in batch.table.schema.names:
                columns[field.name] = convert(batch.table[field.name], field.type)
            else:
                columns[field.name] = to_array(_values(batch, field.name), field.type)
        except (pa.ArrowException, TypeError) as error:
            raise DataError(
                f"{place}: column {field.name!r} can't be stored as {field.type} ({error}). Give it one "
                "type, or leave it out of --keep-columns."
            ) from error
    return columns


def beside(kept: Columns, made: Columns) -> Columns:
    """Both sets of columns. A kept one whose name mixprep uses gets the prefix `original_`."""
    taken, renamed = {*made, *TOKEN_COLUMNS, *SCALAR_COLUMNS, *MIXTURE_COLUMNS, "link"}, {}
    for name, column in kept.items():
        if name in taken:
            while name in taken or name in kept:
                name = f"original_{name}"
        renamed[name] = column
        taken.add(name)
    return renamed | made
