"""The filters that have to read rows. Each is a cached pass over shards, and then arithmetic on its results.

Documents are numbered through the given splits, end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
from xxhash import xxh3_128_hexdigest

from mixprep.dataset.columns import hash_rows
from mixprep.dataset.identity import Hashes, hash_values
from mixprep.dataset.split import groups
from mixprep.filtering.decontamination import Matches
from mixprep.filtering.duplicates import find_copies
from mixprep.filtering.evaluation_sets import EvaluationSet
from mixprep.filtering.near_duplicates import (
    Banding,
    CandidateLinks,
    NearDuplicates,
    band_keys,
    confirm,
    find_candidates,
    shingles_of,
)
from mixprep.filtering.pass_cache import Arrays, PassCache, PassResult, ShardPass, ShardTask
from mixprep.filtering.texts import TextSplit
from mixprep.filtering.where import LENGTHS, RowFilter, Where, column_texts
from mixprep.filtering.words import split_words
from mixprep.ragged import Array, Mask, Ragged, offsets_of

_MOST_MAPPED_ENTRIES = 4096


def _joined(entries: Sequence[PassResult], name: str) -> Array:
    """One array of all `entries`. Each is mapped only while it is copied."""
    ends = offsets_of([len(entry[name]) for entry in entries])
    joined = np.empty(ends[-1], entries[0][name].dtype)
    for number, entry in enumerate(entries):
        joined[ends[number] : ends[number + 1]] = entry[name]
    return joined


def _fingerprint(*arrays: Array) -> list[str]:
    return [xxh3_128_hexdigest(np.ascontiguousarray(array).data) for array in arrays]


# Why a row fails, and whether only its own length decided that, so that its document's other rows may pass.
WHERE_FAILURES = (("where", False), ("where_null", False), ("where", True), ("where_null", True))


@dataclass(frozen=True)
class _WherePass(ShardPass):
    name = "where"
    where: Where
    columns: list[str]

    def settings(self) -> object:
        return [repr(self.where), self.columns]

    def __call__(self, split: TextSplit, task: ShardTask) -> Arrays:
        # An expression such as `false` reads no column, and still needs the number of rows.
        batch = split.rows.shard_columns(task.shard, self.columns or split.rows.schema.names[-1:])
        outcomes = np.zeros(len(batch), np.uint8)
        # As in tokenizing, the conditions on the input come first, and then those on lengths.
        parts = RowFilter(self.where).partition(() if not split.rows.kind.has_tokens else LENGTHS)
        for by_length, row_filter in zip((False, True), parts, strict=True):
            for reason, rows in row_filter(batch).drops.items():
                outcomes[rows & (outcomes == 0)] = WHERE_FAILURES.index((reason, by_length)) + 1
        filled = [batch[name].null_count < len(batch) for name in self.columns]
        return {"outcomes": outcomes, "filled": np.array(filled, np.uint8)}


@dataclass(frozen=True)
class WhereOutcomes:
    outcomes: Array
    """For each row, 0 if it passes, and else its failure's position in WHERE_FAILURES, from 1."""
    empty_columns: list[str]
    """The columns that the expression reads and in which no row has a value."""


def evaluate_where(split: TextSplit, where: Where, cache: PassCache) -> WhereOutcomes:
    columns = list(RowFilter(where).columns_in(split.rows.schema.names))
    entries = cache.results(_WherePass(where, columns), [split])
    filled = _joined(entries, "filled").reshape(len(entries), len(columns))
    empty = [name for number, name in enumerate(columns) if not filled[:, number].any()]
    return WhereOutcomes(_joined(entries, "outcomes"), empty)


@dataclass(frozen=True)
class _ColumnPass(ShardPass):
    name = "group"
    columns: list[str]
    path: str

    def settings(self) -> object:
        return [self.columns, self.path]

    def __call__(self, split: TextSplit, task: ShardTask) -> Arrays:
        texts = column_texts(split.rows.shard_columns(task.shard, self.columns), self.path)
        return {"hashes": hash_values(texts)[split.rows.document_starts(task.shard)]}


def hash_column(split: TextSplit, path: str, cache: PassCache) -> Hashes | None:
    """A hash of each document's value in a column, or in a field such as `info.id`; 0 where it has none.

    None if there is no such column.
    """
    columns = RowFilter({path: ()}).columns_in(split.rows.schema.names, must_exist=False)
    return _joined(cache.results(_ColumnPass(columns, path), [split]), "hashes") if columns else None


class _PromptPass(ShardPass):
    name = "read prompts"

    def settings(self) -> object:
        return None

    def __call__(self, split: TextSplit, task: ShardTask) -> Arrays:
        batches = (split_words([prompt for prompt, _ in texts]) for texts in split.texts(task.shard))
        return {"hashes": np.concatenate([_hash_words(words) for words in batches])}


def _hash_words(words: Ragged) -> Hashes:
    hashes = hash_rows(words)
    hashes[words.lengths == 0] = 0
    return hashes


def hash_prompts(split: TextSplit, cache: PassCache) -> Hashes:
    """A hash of the words of each document's prompt, or 0 if it has none."""
    return _joined(cache.results(_PromptPass(), [split]), "hashes")


@dataclass(frozen=True)
class _ContaminationPass(ShardPass):
    name = "decontaminate"
    sets: Sequence[EvaluationSet]

    def settings(self) -> object:
        return [
            [each.ngram, str(each.overlap), *_fingerprint(each.words.values, each.words.offsets)]
            for each in self.sets
        ]

    def __call__(self, split: TextSplit, task: ShardTask) -> Arrays:
        found: list[list[Array]] = [[] for _ in self.sets]
        count = 0
        for words in split.words(task.shard):
            for each, own in zip(self.sets, found, strict=True):
                matches = each.index.match(words)
                own.append(np.stack([matches.documents + count, matches.items, matches.covered], axis=1))
            count += len(words)
        arrays = {f"matches {number}": np.concatenate(own).ravel() for number, own in enumerate(found)}
        return arrays | {"documents": np.array([count])}


def find_contaminated(
    splits: Sequence[TextSplit], sets: Sequence[EvaluationSet], cache: PassCache
) -> list[Matches]:
    """For each set, the documents that match one of its items."""
    entries = cache.results(_ContaminationPass(sets), splits)
    starts, results = offsets_of(_joined(entries, "documents")), []
    for number in range(len(sets)):
        by_shard = [entry[f"matches {number}"].reshape(-1, 3).copy() for entry in entries]
        documents, items, covered = np.concatenate(by_shard).T
        results.append(Matches(documents + np.repeat(starts[:-1], list(map(len, by_shard))), items, covered))
    return results


@dataclass(frozen=True)
class _SignaturePass(ShardPass):
    name = "find near-duplicates"
    banding: Banding

    def settings(self) -> object:
        return [self.banding.bands, self.banding.width]

    def __call__(self, split: TextSplit, task: ShardTask) -> Arrays:
        hashes, keys = [], []
        for words in split.words(task.shard):
            hashes.append(_hash_words(words))
            keys.append(band_keys(shingles_of(words), self.banding))
        bands = {f"band {band}": own for band, own in enumerate(np.concatenate(keys, axis=1))}
        return bands | {"words": np.concatenate(hashes)}


class _ShinglePass(ShardPass):
    name = "compare near-duplicates"

    def settings(self) -> object:
        return None

    def __call__(self, split: TextSplit, task: ShardTask) -> Arrays:
        sets = []
        for words in split.words(task.shard, task.documents):
            shingles = shingles_of(words)
            for document in range(len(shingles)):
                ordered = np.sort(shingles[document])
                sets.append(ordered[np.append(True, ordered[1:] != ordered[:-1])])
        joined = Ragged.from_arrays(sets, np.uint64)
        return {"shingles": joined.values, "offsets": joined.offsets}


def find_near_duplicates(
    splits: Sequence[TextSplit],
    contents: Hashes,
    considered: Mask,
    first_droppable: int,
    threshold: Fraction,
    cache: PassCache,
) -> NearDuplicates:
    """The `considered` documents, from `first_droppable` on, that resemble an earlier one that is kept.

    A document with no words resembles only those with the same hash in `contents`.
    """
    banding = Banding.for_threshold(threshold)
    signatures = cache.results(_SignaturePass(banding), splits)
    names = [entry.path.name for entry in signatures]
    result = cache.entry(names, _fingerprint(contents, considered), first_droppable, str(threshold))
    if not result.is_whole():
        # Documents with the very same words need no comparing, which keeps 100,000 copies quick.
        hashes = _joined(signatures, "words")
        wordless = hashes == 0
        hashes[wordless] = contents[wordless]
        copies, originals = find_copies(hashes, considered)
        del hashes
        distinct = considered & ~wordless
        distinct[copies] = False
        candidates = find_candidates(
            lambda band: _joined(signatures, f"band {band}"), banding.bands, distinct
        )
        near = _compare(splits, signatures, candidates, first_droppable, threshold, cache)
        droppable = copies >= first_droppable
        result.write(vars(_with_copies(near, copies[droppable], originals[droppable])))
    return NearDuplicates(result["documents"], result["originals"], result["similarities"])


def _compare(
    splits: Sequence[TextSplit],
    signatures: Sequence[PassResult],
    candidates: CandidateLinks,
    first_droppable: int,
    threshold: Fraction,
    cache: PassCache,
) -> NearDuplicates:
    """Reads the shingles of the candidates alone, and measures their similarities."""
    shards = [(n, shard) for n, split in enumerate(splits) for shard in range(len(split.rows.info.shards))]
    starts = offsets_of([len(entry["words"]) for entry in signatures])
    shard_of = np.searchsorted(starts, candidates.documents, side="right") - 1
    tasks = [ShardTask(*shards[n], candidates.documents[at] - starts[n]) for n, at in groups(shard_of)]
    entries = cache.results(_ShinglePass(), splits, tasks)
    firsts = np.flatnonzero(np.diff(shard_of, prepend=-1))
    entry_of = np.repeat(np.arange(len(firsts), dtype=np.int32), np.diff(firsts, append=len(shard_of))).data

    @lru_cache(_MOST_MAPPED_ENTRIES)
    def mapped(number: int) -> tuple[Array, memoryview, int]:
        return entries[number]["shingles"], entries[number]["offsets"].data, int(firsts[number])

    def shingle_set(candidate: int) -> Hashes:
        values, offsets, first = mapped(entry_of[candidate])
        return values[offsets[candidate - first] : offsets[candidate - first + 1]]

    return confirm(candidates, shingle_set, threshold, first_droppable)


def _with_copies(near: NearDuplicates, copies: Array, originals: Array) -> NearDuplicates:
    """Adds exact copies. That of a document which is itself dropped resembles what that one resembles."""
    originals, similarities = originals.astype(np.int64), np.ones(len(copies), np.float32)
    of_dropped = np.isin(originals, near.documents)
    places = np.searchsorted(near.documents, originals[of_dropped])
    originals[of_dropped], similarities[of_dropped] = near.originals[places], near.similarities[places]
    documents = np.concatenate([near.documents, copies.astype(np.int64)])
    order = np.argsort(documents)
    return NearDuplicates(
        documents[order],
        np.concatenate([near.originals, originals])[order],
        np.concatenate([near.similarities, similarities])[order],
    )
