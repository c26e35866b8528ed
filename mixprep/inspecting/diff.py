"""`mixprep diff`: what changed between two datasets. It reads lengths, keys and row hashes, and no tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from mixprep.dataset.columns import MIXTURE_COLUMNS
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.identity import Hashes, hash_raw_rows
from mixprep.dataset.manifest import MANIFEST, Manifest
from mixprep.dataset.split import groups
from mixprep.dataset.summary import percentiles
from mixprep.findings import note
from mixprep.mixing.config.node import Node
from mixprep.mixing.config.paths import source_name
from mixprep.ragged import Array
from mixprep.remote.opening import open_dataset
from mixprep.storage.build_key import value_differences
from mixprep.storage.location import PathOrUrl


class RowChanges(TypedDict):
    """Rows are compared by content, and repeats count: one that A has once and B twice is kept and added."""

    added: int
    removed: int
    kept: int


class RowTotals(TypedDict):
    """One side of a split or of a source."""

    rows: int
    tokens: int
    share: float
    """Of the split, in the mixture's unit."""
    length: dict[str, float] | None
    """The percentiles, or None if there are no tokens."""


class SourceDiff(RowChanges):
    a: RowTotals
    b: RowTotals


class SplitDiff(SourceDiff):
    sources: dict[str, SourceDiff]
    """Empty unless both datasets are mixtures."""


class ComparedDataset(TypedDict):
    path: str
    identity: str
    tokenizer: str | None


class DiffResult(RowChanges):
    """The row counts are those of all splits together."""

    a: ComparedDataset
    b: ComparedDataset
    same: bool
    """Whether both have the same rows in the same order."""
    options: list[str]
    tokenizer: list[str]
    """Each difference as a phrase."""
    splits: dict[str, SplitDiff]


@dataclass(frozen=True)
class _Rows:
    """An entry for each row. `amounts` is its size in the unit of shares."""

    hashes: Hashes
    lengths: Array
    tokens: Array
    amounts: Array

    def __getitem__(self, rows: Array) -> "_Rows":
        return _Rows(self.hashes[rows], self.lengths[rows], self.tokens[rows], self.amounts[rows])

    def size(self, whole: "_Rows") -> RowTotals:
        tokens = int(self.tokens.sum(dtype=np.int64))
        return RowTotals(
            rows=len(self.hashes),
            tokens=tokens,
            share=int(self.amounts.sum(dtype=np.int64)) / (int(whole.amounts.sum(dtype=np.int64)) or 1),
            length=percentiles(self.lengths) if tokens else None,
        )


_NO_ROWS = _Rows(np.empty(0, np.uint64), *[np.empty(0, np.int32)] * 3)


def diff(a: PathOrUrl, b: PathOrUrl) -> DiffResult:
    """What changed from dataset `a` to dataset `b`: options, tokenizer, and rows by split and by source.

    Rows are compared by their tokens, or, if the tokenizers differ, by their documents' keys.
    Everywhere, `kept + removed` are the rows of `a`, and `kept + added` those of `b`. Either may be a URL.

        diff("last-week", "prepared")["splits"]["train"]["sources"]["web"]["added"]
    """
    old, new = open_dataset(a), open_dataset(b)
    tokenizer = _tokenizer_changes(old.manifest, new.manifest)
    by_key = bool(tokenizer) and all(split.has_keys for each in (old, new) for split in each.splits.values())
    if by_key:
        note(
            "compared_by_key",
            "the tokenizers differ, so rows are compared by the text that they were made of",
        )
    elif tokenizer:
        note("no_keys", "the tokenizers differ, so the same text may count as one row removed and one added")
    splits = {name: _compare_split(old, new, name, by_key) for name in {**old.splits, **new.splits}}
    return DiffResult(
        a=_side(old),
        b=_side(new),
        same=old.identity == new.identity,
        options=_option_changes(_options(old.manifest), _options(new.manifest)),
        tokenizer=tokenizer,
        splits=splits,
        **_total(splits.values()),
    )


def _side(dataset: Dataset) -> ComparedDataset:
    tokenizer = dataset.manifest.tokenizer
    return ComparedDataset(
        path=str(dataset.home), identity=dataset.identity, tokenizer=tokenizer.name if tokenizer else None
    )


def _options(manifest: Manifest) -> dict[str, Any]:
    """With sources by name, so that one put in front of the others changes nothing about them."""
    if "sources" not in manifest.options:
        return manifest.options
    sources = Node(None, MANIFEST).wrap(manifest.options["sources"]).items()
    return manifest.options | {"sources": {source_name(each.entries()): each.plain() for each in sources}}


def _option_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    before, after = old.get("sources", {}), new.get("sources", {})
    phrases = [f"the source {name} is gone" for name in before if name not in after]
    phrases += [f"the source {name} is new" for name in after if name not in before]
    old, new = (
        each | {"sources": {name: own[name] for name in own if name in before and name in after}}
        for each, own in ((old, before), (new, after))
    )
    return [*value_differences(old, new, ""), *phrases]


def _tokenizer_changes(old: Manifest, new: Manifest) -> list[str]:
    a, b = old.tokenizer, new.tokenizer
    if a is None or b is None:
        return [] if a is b else [f"only {'B' if a is None else 'A'} is tokenized"]
    if a.vocabulary != b.vocabulary:
        return [f"the vocabulary was that of {a.name}, and is now that of {b.name}"]
    if a.pipeline != b.pipeline:
        return ["the vocabulary is the same, but text is normalized or split in another way"]
    return [] if a.identity == b.identity else ["the chat template or the special tokens have changed"]


def _compare_split(old: Dataset, new: Dataset, name: str, by_key: bool) -> SplitDiff:
    a, b = _read(old, name, by_key), _read(new, name, by_key)
    sources = {}
    if old.is_mixture and new.is_mixture:
        by_source = _by_source(old, name, a), _by_source(new, name, b)
        for source in {**by_source[0], **by_source[1]}:
            part_a, part_b = (found.get(source, _NO_ROWS) for found in by_source)
            changes = _row_changes(part_a.hashes, part_b.hashes)
            sources[source] = SourceDiff(a=part_a.size(a), b=part_b.size(b), **changes)
    changes = _total(sources.values()) if sources else _row_changes(a.hashes, b.hashes)
    return SplitDiff(a=a.size(a), b=b.size(b), sources=sources, **changes)


def _read(dataset: Dataset, name: str, by_key: bool) -> _Rows:
    if name not in dataset.splits:
        return _NO_ROWS
    split, record = dataset.splits[name], dataset.manifest.mixture
    ones = np.ones(len(split), np.uint8)
    if not split.kind.has_tokens:
        names = [name for name in split.schema.names if name not in MIXTURE_COLUMNS]
        return _Rows(hash_raw_rows(split.batches(names)), ones, np.zeros_like(ones), ones)
    tokens, unit = split.token_counts(), record.unit if record else "rows"
    amounts = (
        split.column("trained_length") if unit == "trained_tokens" else {"rows": ones, "tokens": tokens}[unit]
    )
    return _Rows(
        split.keys() if by_key else split.column("row_hash"), split.column("length"), tokens, amounts
    )


def _by_source(dataset: Dataset, split: str, rows: _Rows) -> dict[str, _Rows]:
    if split not in dataset.splits:
        return {}
    names, codes = dataset.splits[split].sources()
    return {names[code]: rows[at] for code, at in groups(codes)}


def _row_changes(a: Hashes, b: Hashes) -> RowChanges:
    kept = 0
    if len(a) and len(b):
        (in_a, times_a), (in_b, times_b) = (np.unique(side, return_counts=True) for side in (a, b))
        at = np.minimum(np.searchsorted(in_b, in_a), len(in_b) - 1)
        kept = int(np.minimum(times_a, times_b[at])[in_b[at] == in_a].sum())
    return RowChanges(added=len(b) - kept, removed=len(a) - kept, kept=kept)


def _total(parts: Iterable[RowChanges]) -> RowChanges:
    total = RowChanges(added=0, removed=0, kept=0)
    for part in parts:
        total["added"] += part["added"]
        total["removed"] += part["removed"]
        total["kept"] += part["kept"]
    return total
