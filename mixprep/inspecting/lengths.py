"""The lengths in a dataset, against the limits that it was built with."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.provenance import Tally
from mixprep.dataset.split import Split
from mixprep.dataset.summary import percentiles
from mixprep.ragged import Array, Ints

# Past this many times the median, even bins would put most rows into the first few.
_LONG_TAIL = 8

_TERMINAL_BINS = 10


@dataclass(frozen=True)
class Bins:
    """Bin `i` holds the whole numbers above `edges[i]`, up to and with `edges[i + 1]`."""

    edges: Ints
    log: bool = False

    def count(self, values: Array) -> Ints:
        return np.diff(np.searchsorted(np.sort(values), self.edges, side="right"))


def choose_bins(low: int, median: int, high: int, most: int, border: int | None = None) -> Bins:
    """About `most` bins that cover `low` to `high`, and `border`, at which one of them ends."""
    if border is not None:
        low, high = min(low, border), max(high, border)
    if high > _LONG_TAIL * max(median, most):
        anchor, ratio = border or high, math.log(high / max(low - 1, 1)) / most
        first, last = (math.log(max(end, 1) / anchor) / ratio for end in (low - 1, high))
        edges = np.rint(anchor * np.exp(ratio * np.arange(math.floor(first), math.ceil(last) + 1)))
        inner = edges[(edges >= low) & (edges < high)].astype(np.int64)
        return Bins(np.unique([low - 1, *inner, high]), log=True)
    # A width that is a whole number gives each bin as many lengths as the next, so no false peaks show.
    width, anchor = _round_up(math.ceil((high - low + 1) / most)), border or 0
    first, last = (low - 1 - anchor) // width, -((anchor - high) // width)
    return Bins(anchor + width * np.arange(first, last + 1))


def _round_up(width: int) -> int:
    """A width that reads well: 17 stays, 23 becomes 30, and 1,234 becomes 1,300."""
    if width < 20:
        return width
    unit = 10 ** max(len(str(width)) - 2, 1)
    return int(-(-width // unit) * unit)


@dataclass(frozen=True)
class Overlong:
    """The rows that were over a limit when they were tokenized."""

    fates: dict[str, int]
    """How many were dropped, truncated or split."""
    rows_read: int


@dataclass(frozen=True)
class Lengths:
    """One length column of one split."""

    column: str
    split: str
    values: Array
    stats: dict[str, Any]
    """As `percentiles` gives them."""
    limit: int | None
    cut: dict[str, int]
    """The rows that were over the limit and are not among `values`, by what became of them."""
    emptied: int
    """The rows that were dropped with nothing to train, in a dataset that was truncated."""
    rows: int
    """The whole of which `over` is a share: the rows read if any were cut, and else those stored."""
    overlong: Overlong | None
    """For `length`. Unlike `cut`, it is also set if `limit` is not the one that they were over."""

    @property
    def over(self) -> int:
        return sum(self.cut.values()) + (int((self.values > self.limit).sum()) if self.limit else 0)

    def describe(self) -> dict[str, Any]:
        bins = choose_bins(self.stats["min"], self.stats["p50"], self.stats["max"], _TERMINAL_BINS)
        edges, counts = bins.edges.tolist(), bins.count(self.values).tolist()
        histogram = [
            {"from": max(edges[at] + 1, 0), "to": edges[at + 1], "rows": rows}
            for at, rows in enumerate(counts)
        ]
        over = {
            "limit": self.limit,
            "over_limit": self.over,
            "over_limit_share": self.over / self.rows,
            "dropped_after_truncation": self.emptied,
        }
        return self.stats | over | {"histogram": histogram}


def read_lengths(dataset: Dataset, max_length: int | None = None) -> list[Lengths]:
    """Every length column of every split, by column. `max_length` stands in for the limit of `length`."""
    if not dataset.kind.has_tokens:
        return []
    found = [
        _read(dataset, split, column, max_length)
        for split in dataset.splits.values()
        for column in _length_columns(dataset, split)
    ]
    order = list(dict.fromkeys(lengths.column for lengths in found))
    return sorted(found, key=lambda lengths: order.index(lengths.column))


def _length_columns(dataset: Dataset, split: Split) -> list[str]:
    names = list(split.kind.length_columns)
    if split.info.trained_tokens == split.info.tokens:
        names = [name for name in names if name != "trained_length"]
    if dataset.manifest.options.get("recipe") not in ("tldr", "comparisons") or dataset.is_mixture:
        return names
    # A kept input column of the same name has the prefix, and was not made with these limits.
    made = [field.name for field in split.schema if pa.types.is_integer(field.type)]
    padded = [name for name in made if name.endswith("_token_len") and not name.startswith("original_")]
    return names + [name for name in padded if name.removesuffix("_len") in split.schema.names]


def _read(dataset: Dataset, split: Split, column: str, max_length: int | None) -> Lengths:
    values, tally = split.column(column), split.info.tally
    limit, cut, emptied, overlong = None, {}, 0, None
    if column == "length":
        overlong = _overlong(dataset, split)
        built_with = None if dataset.is_mixture else dataset.manifest.options.get("max_length")
        limit = max_length or built_with
        if limit and limit == built_with:
            cut = overlong.fates if overlong else {}
            if dataset.manifest.options.get("overlong") == "truncate":
                emptied = sum(
                    tally.dropped.get(reason, 0) for reason in ("nothing_to_train", "identical_pair")
                )
    elif column.endswith("_token_len") and column != "query_token_len":
        # The ids are padded to their limit, which depends on the preset and on the kind of split.
        limit = len(split.views(column.removesuffix("_len"), np.zeros(1, np.int64))[0])
    rows = tally.rows_read if cut else len(values)
    return Lengths(column, split.name, values, percentiles(values), limit, cut, emptied, rows, overlong)


def _overlong(dataset: Dataset, split: Split) -> Overlong | None:
    record = dataset.manifest.mixture
    tallies: list[tuple[str | None, Tally]]
    if record and split.name == "train":
        # These include the rows that were held out afterwards.
        tallies = [(source.recipe, source.tally) for source in record.as_read()]
    else:
        tallies = [(dataset.manifest.options.get("recipe"), split.info.tally)]
    fates = Counter[str]()
    for recipe, tally in tallies:
        fates["dropped"] += tally.dropped.get("overlong", 0)
        fates["truncated"] += tally.counts.get("truncated", 0)
        # A chat is split by `train_on: each`, whatever its length.
        fates["split"] += tally.counts.get("split_documents", 0) if recipe == "text" else 0
    return Overlong(dict(+fates), sum(tally.rows_read for _, tally in tallies)) if +fates else None
