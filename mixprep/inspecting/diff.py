"""`mixprep diff`: what changed between two datasets. It reads lengths, keys and row hashes, and no tokens."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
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
    """An entry for each row of a split. `amounts` is its size in the unit of shares."""

    hashes: Hashes
    lengths: Array
    tokens: Array
    amounts: Array

    def totals(self, rows: Array | slice) -> RowTotals:
        lengths, tokens = self.lengths[rows], int(self.tokens[rows].sum(dtype=np.int64))
        return RowTotals(
            rows=len(lengths),
            tokens=tokens,
            share=int(self.amounts[rows].sum(dtype=np.int64)) / (self._amount or 1),
            length=percentiles(lengths) if tokens else None,
        )

    @cached_property
    def _amount(self) -> int:
        return int(self.amounts.sum(dtype=np.int64))

    def counted(self, rows: Array | slice) -> tuple[Hashes, Array]:
        """Their distinct hashes, ascending, and how many have each."""
        return np.unique(self.hashes[rows], return_counts=True)


_NO_ROWS = _Rows(np.empty(0, np.uint64), *[np.empty(0, np.int32)] * 3)
_ALL, _NONE = slice(None), slice(0)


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
    sides, sources = [_read(each, name, by_key) for each in (old, new)], {}
    # NumPy sorts and gathers outside the interpreter's lock, so the two sides take a core each.
    with ThreadPoolExecutor(len(sides)) as pool:

        def changes(*rows: Array | slice) -> RowChanges:
            return _row_changes(*pool.map(_Rows.counted, sides, rows))

        if old.is_mixture and new.is_mixture:
            by_source = list(pool.map(_by_source, (old, new), (name, name)))
            for source in by_source[0] | by_source[1]:
                rows = [found.get(source, _NONE) for found in by_source]
                a, b = pool.map(_Rows.totals, sides, rows)
                sources[source] = SourceDiff(a=a, b=b, **changes(*rows))
        a, b = pool.map(_Rows.totals, sides, (_ALL, _ALL))
        whole = _total(sources.values()) if sources else changes(_ALL, _ALL)
    return SplitDiff(a=a, b=b, sources=sources, **whole)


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


def _by_source(dataset: Dataset, split: str) -> dict[str, Array]:
    if split not in dataset.splits:
        return {}
    names, codes = dataset.splits[split].sources()
    return {names[code]: rows for code, rows in groups(codes)}


def _row_changes(a: tuple[Hashes, Array], b: tuple[Hashes, Array]) -> RowChanges:
    (in_a, times_a), (in_b, times_b), kept = a, b, 0
    if len(in_b):
        at = np.minimum(np.searchsorted(in_b, in_a), len(in_b) - 1)
        kept = int(np.minimum(times_a, times_b[at]).sum(where=in_b[at] == in_a))
    return RowChanges(added=int(times_b.sum()) - kept, removed=int(times_a.sum()) - kept, kept=kept)


def _total(parts: Iterable[RowChanges]) -> RowChanges:
    total = RowChanges(added=0, removed=0, kept=0)
    for part in parts:
        total["added"] += part["added"]
        total["removed"] += part["removed"]
        total["kept"] += part["kept"]
    return total
