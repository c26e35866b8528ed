"""Finding rows: those that an SQL expression picks, those that were dropped, and all of them as a table."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from mixprep.arrow_types import from_arrow, holds_json, text_array
from mixprep.dataset import ledger
from mixprep.dataset.columns import SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.split import StoredSplit
from mixprep.encoding.pipeline import Decoder
from mixprep.errors import OptionError
from mixprep.filtering.repetition import columns_offered, read_offered
from mixprep.filtering.texts import rows_of, strings_in
from mixprep.filtering.where import RowFilter
from mixprep.findings import warn
from mixprep.indexing.stored import SplitIndex, list_indexes, open_index
from mixprep.inspecting.numbers import count_of
from mixprep.inspecting.tracing import RowOrigin, RowTracer, first_steps, uses_of_rows
from mixprep.ragged import Ints, Ragged, is_list, to_arrow, to_numpy
from mixprep.remote.opening import open_dataset
from mixprep.storage.location import PathOrUrl

if TYPE_CHECKING:
    import pandas as pd

_ORIGIN_COLUMNS = ("row", "source", "file", "line")
# Text is decoded for this many rows at a time.
_TEXT_ROWS = 2048


class FoundRow(RowOrigin):
    steps: NotRequired[list[int]]
    """The steps of the index that use it. Absent if the split has no index."""


class FoundRows(TypedDict):
    path: str
    split: str
    index: str | None
    total: int
    """How many rows pass. With a limit, `rows` may hold fewer."""
    rows: list[FoundRow]


class DroppedRow(TypedDict):
    source: str | None
    split: str
    file: str | None
    line: int | None
    reason: str
    detail: str
    """Such as the evaluation item that it matched, or the row that it repeats."""


class DroppedRows(TypedDict):
    path: str
    total: int
    reasons: dict[str, int]
    unlisted: int
    """The dropped rows that are only counted, as in older and pulled datasets."""
    rows: list[DroppedRow]


def find_rows(dataset: Dataset, split: StoredSplit, where: str, index: str, limit: int | None) -> FoundRows:
    """`where` sees the stored columns and, where none has that name, the origin's and the decoded `text`."""
    tracer, steps = RowTracer(dataset), _index_of(dataset, split, index)
    passing = np.concatenate(list(_passing_rows(dataset, split, RowFilter(where), tracer)))
    origins = tracer(split, passing[:limit])
    tracer.explain_gaps(origins["line"].null_count)
    rows: list[FoundRow] = origins.select(_ORIGIN_COLUMNS).to_pylist()
    if steps:
        wanted, uses = np.zeros(len(split), bool), {row["row"]: row.setdefault("steps", []) for row in rows}
        wanted[passing[:limit]] = True
        for used, numbers in uses_of_rows(steps):
            # The pieces of a long row may lie in one step.
            pairs = zip(used[wanted[used]].tolist(), numbers[wanted[used]].tolist(), strict=True)
            for row, step in dict.fromkeys(pairs):
                uses[row].append(step)
    place = dataset.home.location
    return FoundRows(
        path=place, split=split.name, index=index if steps else None, total=len(passing), rows=rows
    )


def _index_of(dataset: Dataset, split: StoredSplit, name: str) -> SplitIndex | None:
    """None if the default index is asked for and doesn't cover the split."""
    if name != "default":
        return open_index(dataset, name).split(split.name)
    index = open_index(dataset, name) if name in list_indexes(dataset) else None
    return index.split(split.name) if index and split.name in index.record.splits else None


def _passing_rows(
    dataset: Dataset, split: StoredSplit, where: RowFilter, tracer: RowTracer
) -> Iterator[Ints]:
    stored = columns_offered(split)
    made = [name for name in (*_ORIGIN_COLUMNS, "text") if name not in stored]
    needed = where.columns_in([*made, *stored])
    # Only the rows that pass the rest of the expression are decoded, and at a URL only their shards fetched.
    early, late = where.partition(["text"] if "text" in made else [])
    decoder = _decoder(dataset) if late and split.kind.has_tokens else None
    for shard in range(len(split.info.shards)):
        rows = np.arange(split.starts[shard], split.starts[shard + 1])
        columns = {"row": to_arrow(rows)}
        if any(name in made for name in needed if name != "text"):
            origins = tracer(split, rows)
            columns = {name: origins[name] for name in _ORIGIN_COLUMNS}
        if own := [name for name in needed if name in stored]:
            read = read_offered(split, shard, own)
            columns |= {name: read[name] for name in own}
        batch = pa.record_batch(columns)
        positions = np.flatnonzero(early(batch).passed)
        if not late or not len(positions):
            yield rows[positions]
            continue
        for start in range(0, len(positions), _TEXT_ROWS):
            some = positions[start : start + _TEXT_ROWS]
            text = text_array(_texts(split, rows[some], decoder))
            yield rows[some][late(batch.take(to_arrow(some)).append_column("text", text)).passed]


def _decoder(dataset: Dataset) -> Decoder:
    if (data := dataset.tokenizer_json()) is None:
        raise OptionError(
            f"{dataset.home} has no tokenizer.json, so its text can't be read. Use its other columns."
        )
    return Decoder(data)


def _texts(split: StoredSplit, rows: Ints, decoder: Decoder | None) -> list[str]:
    """What the model sees of each row, markup included. A pair has one side after the other."""
    if decoder is None:
        columns = {name: name for name in split.schema.names if name != "source"}
        return [strings_in(list(row.values())) for row in rows_of(split, rows, columns)]
    batch = split.take(rows, list(split.kind.sides))
    sides = [decoder.decode(Ragged.from_arrow(ids), False) for ids in batch.columns]
    return ["\n".join(texts) for texts in zip(*sides, strict=True)]


def list_dropped(dataset: Dataset, split: str | None, where: str | None, limit: int | None) -> DroppedRows:
    """The entries of the ledger. `where` sees their columns."""
    row_filter = RowFilter(where) if where else None
    if row_filter:
        row_filter.columns_in(ledger.SCHEMA.names)
    rows: list[DroppedRow] = []
    reasons, listed = Counter[str](), 0
    for batch in _ledger_batches(dataset, split):
        listed += len(batch)
        if row_filter:
            batch = batch.take(to_arrow(np.flatnonzero(row_filter(batch).passed)))
        reasons.update(
            {each["values"]: each["counts"] for each in batch["reason"].value_counts().to_pylist()}
        )
        rows += batch.slice(0, None if limit is None else limit - len(rows)).to_pylist()
    return DroppedRows(
        path=dataset.home.location,
        total=reasons.total(),
        reasons=dict(sorted(reasons.items())),
        unlisted=_explain_unlisted(dataset, split, listed),
        rows=rows,
    )


def _ledger_batches(dataset: Dataset, split: str | None) -> Iterator[pa.RecordBatch]:
    """With nulls for what is not known."""
    import pyarrow.compute as pc

    for batch in ledger.read_ledger(dataset):
        if split is not None:
            batch = batch.filter(pc.equal(batch["split"], split))
        for name, unknown in (("source", ""), ("file", ""), ("line", 0)):
            known = pc.if_else(pc.equal(batch[name], unknown), None, batch[name])
            batch = batch.set_column(batch.schema.get_field_index(name), name, known)
        yield batch


def _explain_unlisted(dataset: Dataset, split: str | None, listed: int) -> int:
    """How many dropped rows the tallies count beyond the `listed` ones, with a warning if there are any."""
    tallies = {name: [info.tally] for name, info in dataset.manifest.splits.items()}
    if record := dataset.manifest.mixture:
        tallies["train"] = list(record.tallies().values())
    own = [tally for name, found in tallies.items() if split in (None, name) for tally in found]
    unlisted = max(sum(sum(tally.dropped.values()) for tally in own) - listed, 0)
    if unlisted:
        warn(
            "unlisted_drops",
            f"{count_of(unlisted, 'dropped row')} can't be listed: older and pulled datasets only count "
            "them. To list them, build it again from its raw files, with --overwrite.",
            count=unlisted,
        )
    return unlisted


def table(
    path: PathOrUrl, split: str = "train", *, index: str = "default", dropped: bool = False
) -> "pd.DataFrame":
    """A pandas DataFrame with a line for each row of a split, in order, and no tokens.

    Its columns are `row`, `source`, `file` and `line`; `step`, the first step of `index` that uses the row,
    if there is such an index; and the stored lengths and kept columns. A kept column that has one of those
    names gets the prefix `original_`. With `dropped`, it has a line for each dropped row instead, with its
    `reason` and `detail`.

        table("mixed").groupby("source")["length"].describe()
    """
    import pandas as pd

    dataset = open_dataset(path)
    # Whole numbers stay whole where some are missing.
    whole_numbers = {pa.int64(): pd.Int64Dtype()}.get
    if dropped:
        # Only the manifest has a split whose rows were all dropped.
        if split not in dataset.manifest.splits:
            dataset.split(split)  # Raises the error that names the splits.
        entries = pa.Table.from_batches(_ledger_batches(dataset, split), ledger.SCHEMA)
        _explain_unlisted(dataset, split, len(entries))
        return entries.to_pandas(types_mapper=whole_numbers)
    rows, tracer = dataset.split(split), RowTracer(dataset)
    origins = tracer(rows, np.arange(len(rows)))
    tracer.explain_gaps(origins["line"].null_count)
    frame = origins.select(["source", "file", "line"]).to_pandas(types_mapper=whole_numbers)
    frame.insert(0, "row", to_numpy(origins["row"]))
    if steps := _index_of(dataset, rows, index):
        first = first_steps(steps, len(rows))
        frame["step"] = pd.arrays.IntegerArray(first, first > len(steps))
    own = ("source",) if dataset.is_mixture else ()
    names = [field.name for field in rows.schema if not _holds_tokens(field) and field.name not in own]
    stored = pa.Table.from_batches(rows.shard_columns(n, names) for n in range(len(rows.info.shards)))
    for name in sorted(names, key=lambda name: name not in SCALAR_COLUMNS):
        column = stored[name]
        values = from_arrow(column) if holds_json(column.type) else column.to_pandas()
        while name in frame.columns:
            name = f"original_{name}"
        frame[name] = values
    return frame


def _holds_tokens(field: pa.Field) -> bool:
    """The TL;DR recipes store ids under names such as `query_token` too."""
    has_ids = is_list(field.type) and pa.types.is_integer(field.type.value_type)
    return has_ids and (field.name in TOKEN_COLUMNS or "_token" in field.name)
