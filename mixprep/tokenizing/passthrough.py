"""The input's own columns, stored beside the tokens with one type across all shards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mixprep.arrow_types import convert, infer, merge, storable, to_array
from mixprep.dataset.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS, TOKEN_COLUMNS, Columns
from mixprep.dataset.views import TEMPLATE_COLUMNS
from mixprep.errors import DataError
from mixprep.findings import Option
from mixprep.inputs.rows import RawRows, ReadSettings
from mixprep.ragged import Ints


@dataclass(frozen=True)
class KeptColumns:
    """The columns of one shard whose types depend on the input."""

    columns: dict[str, pa.Array | list[Any]]
    """As Arrow, where the input has types of its own."""
    rows: int

    @staticmethod
    def of(batch: RawRows, positions: Ints, reading: ReadSettings) -> "KeptColumns":
        """The columns to store, for those rows of `batch`."""
        if reading.stored == frozenset():
            return KeptColumns({}, len(positions))
        batch = batch.take(positions)
        if batch.table is None:
            names, source = batch.names, batch.values
        else:
            names, source = batch.table.schema.names, batch.table.column
        return KeptColumns({name: source(name) for name in names if reading.stores(name)}, len(batch))

    def beside(
        self, made: Iterable[str], texts: Mapping[str, list[Any]], read: Iterable[str]
    ) -> "KeptColumns":
        """These columns and a recipe's `texts`, with names that are free beside its columns `made`.

        A column whose name mixprep uses gets the prefix `original_`. One that was `read` and comes back
        among `texts` is stored only there.
        """
        # These are among the texts only in the shards that have some.
        text_names = {*texts, *TEMPLATE_COLUMNS} if texts else set()
        taken = {*made, *text_names, *TOKEN_COLUMNS, *SCALAR_COLUMNS, *MIXTURE_COLUMNS, "link"}
        replaced, renamed = text_names.intersection(read), {}
        for name, column in self.columns.items():
            if name in replaced:
                continue
            if name in taken:
                while name in taken or name in self.columns:
                    name = f"original_{name}"
            renamed[name] = column
            taken.add(name)
        return KeptColumns(renamed | dict(texts), self.rows)

    def own_schema(self) -> pa.Schema:
        """The types that hold this shard's values."""
        return pa.schema(
            (name, infer(column) if isinstance(column, list) else storable(column.type))
            for name, column in self.columns.items()
        )

    def arrays(self, schema: pa.Schema, place: str) -> Columns:
        """An array for each field of `schema`, which is `own_schema` or a union with it."""
        arrays = {}
        for field in schema:
            column = self.columns.get(field.name, [None] * self.rows)
            try:
                arrays[field.name] = (to_array if isinstance(column, list) else convert)(column, field.type)
            except (pa.ArrowException, TypeError, UnicodeError) as error:
                raise DataError(
                    f"{place}: column {field.name!r} can't be stored as {field.type} ({error}). Give it one "
                    "type, or leave it out of ",
                    Option("keep_columns"),
                    ".",
                ) from error
        return arrays


def unify_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    kinds: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            kinds[field.name] = merge(kinds.get(field.name, pa.null()), field.type)
    return pa.schema(kinds)
