"""One batch of input rows to the rows of each split, with every row accounted for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.manifest import Tally
from mixprep.encoding.encoder import Encoder
from mixprep.errors import DataError
from mixprep.inputs.pieces import Piece
from mixprep.inputs.rows import RawRows
from mixprep.inputs.scanning import OpenedInput
from mixprep.ragged import Ints
from mixprep.recipes.base import TokenizedRows
from mixprep.recipes.registry import RECIPES
from mixprep.tokenizing.drop_checks import Reject, explain
from mixprep.tokenizing.passthrough import beside, kept_columns, own_schema
from mixprep.tokenizing.planning import TokenizeSetup


@dataclass(frozen=True)
class Converted:
    split: str
    tally: Tally
    rejects: list[Reject]
    rows: pa.RecordBatch | None
    lines: Ints
    documents: Ints
    kept_schema: pa.Schema


class Converter:
    def __init__(self, setup: TokenizeSetup, fast: bool) -> None:
        self.setup, options = setup, setup.options
        self.recipe = RECIPES[options.recipe](options, Encoder(setup.spec, fast)) if setup.spec else None

    def __call__(
        self, batch: RawRows, origin: OpenedInput | Piece, schema: pa.Schema | None = None
    ) -> list[Converted]:
        """`schema` gives the kept columns' types, where other shards have a say in them."""
        results = [self._convert(suffix, part, origin, schema) for suffix, part in self._by_split(batch)]
        rejects = [reject for result in results for reject in result.rejects]
        if rejects and self.setup.options.on_error == "fail":
            first = min(rejects, key=lambda reject: reject.line)
            raise DataError(f"{first}\nMend that row, or add --on-error skip to list bad rows and go on.")
        return results

    def _by_split(self, batch: RawRows) -> Iterator[tuple[str, RawRows]]:
        batch = replace(batch, roles=self.setup.roles)
        suffixes = self.recipe.split_suffixes(batch) if self.recipe else []
        if not any(suffixes):
            yield "", batch
            return
        for suffix in sorted({"", *suffixes}):
            part = batch.take(np.flatnonzero(np.array(suffixes) == suffix))
            yield suffix, part if suffix else replace(part, unreadable=batch.unreadable)

    def _convert(
        self, suffix: str, batch: RawRows, origin: OpenedInput | Piece, schema: pa.Schema | None
    ) -> Converted:
        rows_read, unreadable = len(batch) + len(batch.unreadable), batch.unreadable
        for column, values in self.setup.where.items():
            found = replace(batch, roles={}).column(column)
            batch = batch.take(np.flatnonzero([_is_among(value, values) for value in found]))
        prepared = (
            self.recipe(batch) if self.recipe and batch.rows else TokenizedRows({}, np.arange(len(batch)))
        )
        bad = sorted(unreadable + [explain(batch, row) for row in prepared.bad], key=lambda row: row.line)
        dropped = {"where": rows_read - len(unreadable) - len(batch), "bad_row": len(bad), **prepared.dropped}
        if len(np.unique(prepared.kept)) + sum(dropped.values()) != rows_read:
            raise RuntimeError(f"recipe {self.setup.options.recipe} lost count of rows of {origin.file.name}")
        rows, kept_schema = None, pa.schema([])
        if len(prepared.kept):
            columns = prepared.columns
            if self.setup.reading.stored != frozenset():
                source = batch.take(prepared.kept)
                kept_schema = own_schema(source, self.setup.reading) if schema is None else schema
                kept = kept_columns(source, kept_schema, origin.file.name)
                columns = beside(kept, columns) if self.recipe else kept
            # A raw shard with none of the columns so far is written again once they are settled.
            rows = pa.record_batch(columns or {"": pa.nulls(len(prepared.kept))})
        tally = Tally.sum([Tally(rows_read, dropped, prepared.counts)])
        rejects = [Reject.of(origin, row) for row in bad]
        return Converted(
            origin.file.split + suffix,
            tally,
            rejects,
            rows,
            batch.lines[prepared.kept],
            prepared.kept,
            kept_schema,
        )


def _is_among(value: Any, wanted: Any) -> bool:
    """A CSV cell is always text, so the cell "3" matches the number 3."""
    return value in wanted or (
        isinstance(value, str) and any(type(w) is int and str(w) == value for w in wanted)
    )
