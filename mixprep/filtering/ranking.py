"""`order_by`: each row's place in an order that is written in SQL, such as `rate DESC, length`.

A value that reads as a number is compared as one, as the cells of a CSV file must be. In either direction,
numbers come before other values, so that a stray "n/a" is never taken for the best score.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mixprep.errors import DataError
from mixprep.filtering.pass_cache import Arrays, PassCache, PassResult, ShardTask, joined
from mixprep.filtering.repetition import columns_offered, read_offered
from mixprep.filtering.texts import TextSplit
from mixprep.filtering.where import RowValues
from mixprep.findings import warn
from mixprep.ragged import Array, Mask, offsets_of, to_numpy

_TERM = re.compile(r"(.*?)(?:(?<=[^\w.])(asc|desc))?(?:\s+nulls\s+(first|last))?", re.IGNORECASE | re.DOTALL)
_NUMBER = "TRY_CAST(it AS DOUBLE)"
_FORMS = (
    f"coalesce({_NUMBER}, 'NaN')",
    # What a long whole number has lost in becoming a decimal.
    f"CASE WHEN abs({_NUMBER}) < 1e15 THEN 0 ELSE "
    f"coalesce(TRY((it::VARCHAR::HUGEINT - {_NUMBER}::HUGEINT)::DOUBLE), 0) END",
    f"CASE WHEN {_NUMBER} IS NULL THEN coalesce(trim(it::VARCHAR), '') ELSE '' END",
)


@dataclass(frozen=True)
class Term:
    values: RowValues
    text: str
    descending: bool
    nulls: str
    """`first`, `last`, or empty if the user didn't say."""


def parse_order(order_by: str) -> list[Term]:
    """Raises OptionError for SQL that is wrong or not allowed.

    >>> [(term.text, term.descending) for term in parse_order("coalesce(rate, 0) DESC, meta.desc")]
    [('coalesce(rate, 0)', True), ('meta.desc', False)]
    """
    terms = []
    for part in _between_commas(order_by):
        found = _TERM.fullmatch(part.strip())
        assert found
        text, direction, nulls = (group.strip() for group in found.groups(""))
        terms.append(
            Term(RowValues(text, "order_by", _FORMS), text, direction.lower() == "desc", nulls.lower())
        )
    return terms


def _between_commas(text: str) -> Iterator[str]:
    import duckdb

    data, depth, commas = text.encode(), 0, [-1]
    for at, _ in duckdb.tokenize(text):
        depth += (data[at] in b"([{") - (data[at] in b")]}")
        if not depth and data[at] == ord(","):
            commas.append(at)
    return (data[start + 1 : stop].decode() for start, stop in pairwise([*commas, len(data)]))


def _read_values(term: Term, columns: list[str], split: TextSplit, task: ShardTask) -> Arrays:
    numbers, rests, texts = term.values(read_offered(split.rows, task.shard, columns)).columns
    _, offsets, data = texts.cast(pa.large_string()).buffers()
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1)
    arrays = {
        "numbers": to_numpy(numbers),
        "rests": to_numpy(rests),
        "lengths": np.diff(ends).astype(np.uint32),
    }
    return arrays | {"texts": np.frombuffer(data, np.uint8)[ends[0] : ends[-1]]}


@dataclass(frozen=True)
class Ranking:
    ranks: Array
    """For each row, its place in the order. Rows that tie have the same."""
    numbers: Array | None
    """For each row, the first term's value, or NaN. None if no row has a number there."""


def rank_rows(split: TextSplit, order_by: str, usable: Mask, cache: PassCache) -> Ranking:
    """Only the `usable` rows are warned about."""
    keys, first = list[Array](), None
    for term in parse_order(order_by):
        columns = term.values.columns_in(columns_offered(split.rows))
        entries = cache.results("order", partial(_read_values, term, columns), [split], [term.text, columns])
        numbers, texts = joined(entries, "numbers"), _text_ranks(entries)
        is_number, sign = ~np.isnan(numbers), -1 if term.descending else 1
        is_null = ~is_number & (texts == 0)
        _check_values(term, is_number[usable], is_null[usable])
        kinds = np.where(is_null, np.int8(-1 if term.nulls == "first" else 2), ~is_number)
        own = (kinds, sign * np.where(is_number, numbers, texts), sign * joined(entries, "rests"))
        keys += [key for key in own if key.min() != key.max()]
        first = numbers if first is None else first
    ranks = np.zeros(len(usable), np.min_scalar_type(len(usable)))
    if keys:
        order, is_new = np.lexsort(keys[::-1]), np.zeros(len(usable) - 1, bool)
        for key in (key[order] for key in keys):
            is_new |= key[1:] != key[:-1]
        ranks[order[1:]] = np.cumsum(is_new, dtype=ranks.dtype)
    return Ranking(ranks, None if first is None or np.isnan(first).all() else first)


def _text_ranks(entries: Sequence[PassResult]) -> Array:
    """For each row, the place of its text among all texts, from 1. It is 0 for a row with none."""
    import pyarrow.compute as pc

    lengths = joined(entries, "lengths")
    ranks, rows = np.zeros(len(lengths), np.min_scalar_type(len(lengths))), np.flatnonzero(lengths)
    buffers = [None, pa.py_buffer(offsets_of(lengths[rows])), pa.py_buffer(joined(entries, "texts"))]
    ranks[rows] = to_numpy(
        pc.rank(pa.Array.from_buffers(pa.large_binary(), len(rows), buffers), tiebreaker="dense")
    )
    return ranks


def _check_values(term: Term, is_number: Mask, is_null: Mask) -> None:
    if len(is_null) and is_null.all():
        raise DataError(f"order_by: no row has a value for {term.text}. Check its spelling.")
    lacking = ~is_number if is_number.any() else is_null
    if count := int(np.count_nonzero(lacking & ~is_null if term.nulls else lacking)):
        what = "number" if is_number.any() else "value"
        warn(
            "no_order_value",
            f"order_by: {count:,} rows have no {what} for {term.text}, and come after those that have. "
            "Leave them out with where, or give them a default with coalesce.",
            count=count,
        )
