"""The filters that have to read rows. Each is a cached pass over shards, and then arithmetic on its results.

Documents are numbered through the given splits, end to end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from itertools import chain, pairwise

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from mixprep.dataset.columns import hash_rows
from mixprep.dataset.identity import Hashes, hash_values
from mixprep.dataset.side_columns import PlainText
from mixprep.filtering.decontamination import Matches
from mixprep.filtering.duplicates import distinct, find_copies
from mixprep.filtering.evaluation_sets import EvaluationSet
from mixprep.filtering.near_duplicates import (
    Banding,
    CandidateLinks,
    NearDuplicates,
    Parts,
    band_keys,
    confirm,
    find_candidates,
    shingles_of,
)
from mixprep.filtering.pass_cache import (
    Arrays,
    PassCache,
    PassResult,
    ShardTask,
    joined,
    tasks_for,
)
from mixprep.filtering.repetition import columns_offered, read_offered
from mixprep.filtering.texts import TextSplit, messages_of, turns_of
from mixprep.filtering.verdicts import hash_verdicts, verdict_columns
from mixprep.filtering.where import RowFilter, Where, column_texts, measures
from mixprep.filtering.words import split_words
from mixprep.ragged import Array, Ints, Mask, Ragged, offsets_of

_MOST_MAPPED_ENTRIES = 4096
_NO_HASHES = np.empty(0, np.uint64)


def _fingerprint(*arrays: Array) -> list[str]:
    return [xxh3_128_hexdigest(np.ascontiguousarray(array).data) for array in arrays]


# Why a row fails, and whether only its own tokens decided that, so that its document's other rows may pass.
WHERE_FAILURES = (("where", False), ("where_null", False), ("where", True), ("where_null", True))


def _judge_rows(where: Where, columns: list[str], split: TextSplit, task: ShardTask) -> Arrays:
    batch = read_offered(split.rows, task.shard, columns)
    outcomes = np.zeros(len(batch), np.uint8)
    # As in tokenizing, the conditions on the input come first, and then those on tokens.
    parts = RowFilter(where).partition(measures(split.rows.kind, split.rows.schema.names))
    for by_length, row_filter in zip((False, True), parts, strict=True):
        for reason, rows in row_filter(batch).drops.items():
            outcomes[rows & (outcomes == 0)] = WHERE_FAILURES.index((reason, by_length)) + 1
    filled = [batch[name].null_count < len(batch) for name in columns]
    return {"outcomes": outcomes, "filled": np.array(filled, np.uint8)}


@dataclass(frozen=True)
class WhereOutcomes:
    outcomes: Array
    """For each row, 0 if it passes, and else its failure's position in WHERE_FAILURES, from 1."""
    empty_columns: list[str]
    """The columns that the expression reads and in which no row has a value."""


def evaluate_where(split: TextSplit, where: Where, cache: PassCache) -> WhereOutcomes:
    columns = RowFilter(where).columns_in(columns_offered(split.rows))
    entries = cache.results("where", partial(_judge_rows, where, columns), [split], [repr(where), columns])
    filled = joined(entries, "filled").reshape(len(entries), len(columns))
    empty = [name for number, name in enumerate(columns) if not filled[:, number].any()]
    return WhereOutcomes(joined(entries, "outcomes"), empty)


def _read_column(columns: list[str], path: str, split: TextSplit, task: ShardTask) -> Arrays:
    texts = column_texts(split.rows.shard_columns(task.shard, columns), path)
    return {"hashes": hash_values(texts)[split.rows.document_starts(task.shard)]}


def hash_column(split: TextSplit, path: str, cache: PassCache) -> Hashes | None:
    """A hash of each document's value in a column, or in a field such as `info.id`; 0 where it has none.

    None if there is no such column.
    """
    columns = RowFilter({path: ()}).columns_in(split.rows.schema.names, must_exist=False)
    if not columns:
        return None
    entries = cache.results("group", partial(_read_column, columns, path), [split], [columns, path])
    return joined(entries, "hashes")


def _read_prompts(split: TextSplit, task: ShardTask) -> Arrays:
    batches = (split_words([text[0] for text in texts]) for texts in split.texts(task.shard))
    return {"hashes": np.concatenate([_hash_words(words) for words in batches])}


def _hash_words(words: Ragged) -> Hashes:
    hashes = hash_rows(words)
    hashes[words.lengths == 0] = 0
    return hashes


def hash_prompts(split: TextSplit, cache: PassCache) -> Hashes:
    """A hash of the words of each document's prompt, or 0 if it has none."""
    return joined(cache.results("read prompts", _read_prompts, [split]), "hashes")


def _read_verdicts(columns: dict[str, str], split: TextSplit, task: ShardTask) -> Arrays:
    batch = split.rows.shard_columns(task.shard, list(dict.fromkeys(columns.values())))
    return {"hashes": hash_verdicts(batch, columns)[split.rows.document_starts(task.shard)]}


def find_verdicts(split: TextSplit, cache: PassCache) -> Hashes | None:
    """A hash of each document's label or ground truth, or 0 if it has none. None if no column could."""
    if not (columns := verdict_columns(split)):
        return None
    return joined(cache.results("read labels", partial(_read_verdicts, columns), [split], columns), "hashes")


def _match_items(sets: Sequence[EvaluationSet], split: TextSplit, task: ShardTask) -> Arrays:
    found: list[list[Array]] = [[] for _ in sets]
    count = 0
    for texts in split.texts(task.shard):
        messages = [messages_of(text) for text in texts]
        words, starts = (
            split_words(list(chain.from_iterable(messages))),
            offsets_of(list(map(len, messages))),
        )
        for each, own in zip(sets, found, strict=True):
            matches = each.index.match(words, starts)
            own.append(np.stack([matches.documents + count, matches.items, matches.covered], axis=1))
        count += len(texts)
    arrays = {f"matches {number}": np.concatenate(own).ravel() for number, own in enumerate(found)}
    return arrays | {"documents": np.array([count])}


def find_contaminated(
    splits: Sequence[TextSplit], sets: Sequence[EvaluationSet], cache: PassCache
) -> list[Matches]:
    """For each set, the documents that match one of its items."""
    keys = [each.index.key for each in sets]
    entries = cache.results("decontaminate", partial(_match_items, sets), splits, keys)
    starts, results = offsets_of(joined(entries, "documents")), []
    for number in range(len(sets)):
        by_shard = [entry[f"matches {number}"].reshape(-1, 3).copy() for entry in entries]
        documents, items, covered = np.concatenate(by_shard).T
        results.append(Matches(documents + np.repeat(starts[:-1], list(map(len, by_shard))), items, covered))
    return results


def _read_signatures(banding: Banding, split: TextSplit, task: ShardTask) -> Arrays:
    hashes, keys = [], []
    for texts in split.texts(task.shard):
        words, starts = _words_of_turns(texts)
        shingles = shingles_of(words)
        keys.append(band_keys(Ragged(shingles.values, shingles.offsets[starts]), banding))
        systems = np.array([xxh3_64_intdigest(text[2].encode()) for text in texts], np.uint64)
        own = hash_rows(Ragged(hash_rows(words), starts)) ^ systems
        hashes.append(np.where(np.diff(words.offsets[starts]) == 0, np.uint64(0), own))
    bands = {f"band {band}": own for band, own in enumerate(np.concatenate(keys, axis=1))}
    return bands | {"words": np.concatenate(hashes)}


def _read_shingles(split: TextSplit, task: ShardTask) -> Arrays:
    arrays, starts, knows_turns = [], [0], []
    is_sure = split.knows_turns(task.shard)
    for texts in split.texts(task.shard, task.documents):
        words, firsts = _words_of_turns(texts)
        turns = shingles_of(words)
        systems = list(dict.fromkeys(text[2] for text in texts))
        system_sets = dict(zip(systems, _shingle_sets(systems), strict=True))
        for (prompt, _, system), (first, stop) in zip(texts, pairwise(firsts.tolist()), strict=True):
            arrays += [system_sets[system], *_words_by_line(prompt)]
            arrays += [distinct(turns[turn]) for turn in range(first, stop)]
            starts.append(len(arrays))
            knows_turns.append(is_sure and bool(prompt))
    sets = Ragged.from_arrays(arrays, np.uint64)
    found = {"values": sets.values, "offsets": sets.offsets, "starts": np.array(starts)}
    return found | {"knows_turns": np.array(knows_turns, np.uint8)}


def _parts_in(result: PassResult) -> Callable[[int], Parts]:
    """For a result of `_read_shingles`: gives a document by its position among those of the task."""
    values = result["values"]
    offsets, starts, knows_turns = (result[name].data for name in ("offsets", "starts", "knows_turns"))

    def parts(document: int) -> Parts:
        borders = offsets[starts[document] : starts[document + 1] + 1]
        system, words, lines, *turns = (values[start:stop] for start, stop in pairwise(borders))
        return Parts(turns, bool(knows_turns[document]), system, words, lines)

    return parts


def _words_of_turns(texts: Sequence[PlainText]) -> tuple[Ragged, Ints]:
    """The words of all turns, and where each document's turns start among them."""
    turns = list(map(turns_of, texts))
    return split_words(list(chain.from_iterable(turns)), symbols=True), offsets_of(list(map(len, turns)))


def _shingle_sets(texts: Sequence[str]) -> list[Hashes]:
    """A text with no words has an empty set."""
    words = split_words(texts, symbols=True)
    shingles = shingles_of(words)
    return [distinct(shingles[n]) if len(words[n]) else words[n] for n in range(len(texts))]


def _words_by_line(prompt: str) -> tuple[Hashes, Hashes]:
    """`Parts.prompt_words` and `Parts.prompt_lines`."""
    if len(lines := prompt.splitlines()) < 2:
        return _NO_HASHES, _NO_HASHES
    words = split_words(lines, symbols=True)
    return words.values, np.repeat(hash_rows(words), words.lengths)


def find_near_duplicates(
    splits: Sequence[TextSplit],
    contents: Hashes,
    verdicts: Hashes,
    considered: Mask,
    first_droppable: int,
    threshold: Fraction,
    cache: PassCache,
) -> NearDuplicates:
    """The `considered` documents, from `first_droppable` on, that resemble an earlier one that is kept.

    A document with no words resembles only those with the same hash in `contents`. No two resemble each other
    unless they have the same hash in `verdicts`.
    """
    banding = Banding.for_threshold(threshold)
    shape = [banding.bands, banding.width]
    signatures = cache.results("find near-duplicates", partial(_read_signatures, banding), splits, shape)
    names = [entry.path.name for entry in signatures]
    result = cache.entry(names, _fingerprint(contents, verdicts, considered), first_droppable, str(threshold))
    if not result.is_whole():
        # Documents with the very same words need no comparing, which keeps 100,000 copies quick.
        hashes = joined(signatures, "words")
        wordless = hashes == 0
        hashes[wordless] = contents[wordless]
        hashes ^= verdicts
        copies, originals = find_copies(hashes, considered)
        del hashes
        compared = considered & ~wordless
        compared[copies] = False
        candidates = find_candidates(
            lambda band: joined(signatures, f"band {band}") ^ verdicts, banding.bands, compared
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
    starts = offsets_of([len(entry["words"]) for entry in signatures])
    shard_of = np.searchsorted(starts, candidates.documents, side="right") - 1
    tasks = tasks_for(splits, starts, candidates.documents)
    entries = cache.results("compare near-duplicates", _read_shingles, splits, tasks=tasks)
    firsts = np.flatnonzero(np.diff(shard_of, prepend=-1))
    entry_of = np.repeat(np.arange(len(firsts), dtype=np.int32), np.diff(firsts, append=len(shard_of))).data

    reader = lru_cache(_MOST_MAPPED_ENTRIES)(lambda number: _parts_in(entries[number]))

    def parts_of(candidate: int) -> Parts:
        return reader(entry_of[candidate])(candidate - int(firsts[entry_of[candidate]]))

    return confirm(candidates, parts_of, threshold, first_droppable)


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
