"""A dataset's counts and lengths, as the commands report them."""

from collections.abc import Collection, Iterable
from typing import NotRequired, TypedDict

import numpy as np

from mixprep.dataset.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.kinds import KindName
from mixprep.dataset.manifest import Manifest
from mixprep.ragged import Array


class SplitSummary(TypedDict):
    rows: int
    tokens: int
    trained_tokens: int
    rows_read: int
    dropped: dict[str, int]
    """By reason."""
    counts: dict[str, int]
    """What else happened, such as `truncated`."""
    length: NotRequired[dict[str, float]]
    """What `percentiles` gives. Absent for raw rows, and where only the manifest was read."""


class ColumnsSummary(TypedDict):
    read: dict[str, str]
    """The column that played each role."""
    unread: list[str]
    """The other columns, and the keys of messages that were not read."""


class Summary(TypedDict):
    path: str
    kind: KindName
    identity: str
    recipe: str | None
    tokenizer: str | None
    encoder: str | None
    splits: dict[str, SplitSummary]
    columns: NotRequired[ColumnsSummary]
    kept_columns: NotRequired[list[str]]
    """The unread columns that are stored beside the tokens, if there are any."""


def kept_columns(unread: Iterable[str], stored: Collection[str]) -> list[str]:
    """Those of `unread` that are stored. A column whose name mixprep uses is stored with a prefix."""
    own = {*TOKEN_COLUMNS, *SCALAR_COLUMNS, *MIXTURE_COLUMNS}
    return [name for name in unread if f"original_{name}" in stored or (name in stored and name not in own)]


def percentiles(lengths: Array) -> dict[str, float]:
    """The mean, the extremes, and for `pN` the smallest limit that keeps N percent of the rows whole."""
    ranks = {f"p{share}": max(-(-len(lengths) * share // 100) - 1, 0) for share in (50, 90, 95, 99)}
    ranks = {"min": 0} | ranks | {"max": len(lengths) - 1}
    ordered = np.sort(lengths)
    return {name: int(ordered[rank]) for name, rank in ranks.items()} | {"mean": float(lengths.mean())}


def summarize_manifest(location: str, manifest: Manifest) -> Summary:
    """What the manifest alone says about the dataset at `location`."""
    splits = {
        name: SplitSummary(
            rows=info.rows,
            tokens=info.tokens,
            trained_tokens=info.trained_tokens,
            rows_read=info.tally.rows_read,
            dropped=info.tally.dropped,
            counts=info.tally.counts,
        )
        for name, info in manifest.splits.items()
    }
    summary = Summary(
        path=location,
        kind=manifest.kind,
        identity=manifest.identity,
        recipe=manifest.options.get("recipe"),
        tokenizer=manifest.tokenizer.name if manifest.tokenizer else None,
        encoder=manifest.encoder,
        splits=splits,
    )
    if manifest.columns.read:
        summary["columns"] = ColumnsSummary(read=manifest.columns.read, unread=manifest.columns.unread)
    return summary


def summarize(dataset: Dataset) -> Summary:
    """`summarize_manifest`, with the percentiles of `length` in each tokenized split."""
    summary = summarize_manifest(dataset.home.location, dataset.manifest)
    if dataset.kind.has_tokens:
        for name, split in dataset.splits.items():
            summary["splits"][name]["length"] = percentiles(split.column("length"))
    columns, mixture = dataset.manifest.columns, dataset.manifest.mixture
    unread = mixture.unread_columns() if mixture else columns.unread
    if unread and (kept := kept_columns(unread, next(iter(dataset.splits.values())).schema.names)):
        summary["kept_columns"] = kept
    return summary
