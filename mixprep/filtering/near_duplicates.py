"""Near-duplicates: MinHash proposes pairs, and their exact similarity decides.

The similarity of two texts is the Jaccard index of their sets of word 5-grams, which are called shingles.
That of two conversations is that of their least similar parts, so that a long part which both have can't hide
a short one which differs. A document is dropped only for its similarity to an earlier one that is kept.
Chains of documents that each resemble the next therefore never collapse into one.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from mixprep.dataset.columns import hash_rows
from mixprep.dataset.identity import Hashes
from mixprep.filtering.duplicates import distinct, repeated_hashes
from mixprep.filtering.words import ngrams
from mixprep.hashing import random_bits, scramble, stream
from mixprep.ragged import Array, Ints, Mask, Ragged, offsets_of

SHINGLE_WORDS = 5

_MIN_HASHES = 128
# How likely it may be that a pair which is just at the threshold is not proposed.
_MISS_RATE = 0.002
# These bound the work on a document whose buckets are crowded, as they are when many share boilerplate.
_LOOKED_AT_PER_BUCKET, _MOST_COMPARISONS = 8, 16
# The shingles that are permuted at a time. They stay in the processor's cache.
_BLOCK = 1 << 16
_NOTHING = np.empty(0, np.uint64)


@dataclass(frozen=True)
class Banding:
    """Two documents are proposed as a pair if all `width` MinHashes of any of the `bands` are equal."""

    bands: int
    width: int

    @staticmethod
    def for_threshold(threshold: Fraction) -> "Banding":
        """The widest bands that rarely miss a pair at `threshold`: for 0.8, 21 bands of 6."""
        for width in range(16, 1, -1):
            bands = _MIN_HASHES // width
            if (1 - float(threshold) ** width) ** bands <= _MISS_RATE:
                return Banding(bands, width)
        return Banding(_MIN_HASHES, 1)


def shingles_of(words: Ragged) -> Ragged:
    """The shingles of each document, in order. One of fewer than five words is a single shingle."""
    shingles = ngrams(words, SHINGLE_WORDS)
    short = np.flatnonzero(shingles.lengths == 0)
    values = np.insert(shingles.values, shingles.offsets[short], hash_rows(words.take(short)))
    return Ragged(values, offsets_of(np.maximum(shingles.lengths, 1)))


def band_keys(shingles: Ragged, banding: Banding) -> Hashes:
    """A key of [bands, documents]. Documents that share a key in a band are in one bucket."""
    # Multiplying by an odd number permutes the 32-bit values, which are as good as random already.
    multipliers = random_bits(stream("minhash"), banding.bands * banding.width).astype(np.uint32) | 1
    values = (scramble(shingles.values) >> np.uint64(32)).astype(np.uint32)
    minima = np.full((len(multipliers), len(shingles)), np.iinfo(np.uint32).max, np.uint32)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        first = np.searchsorted(shingles.offsets, start, side="right") - 1
        stop = np.searchsorted(shingles.offsets, start + len(block))
        borders = np.maximum(shingles.offsets[first:stop] - start, 0)
        permuted, found = np.empty_like(block), np.empty((len(multipliers), len(borders)), np.uint32)
        for multiplier, row in zip(multipliers, found, strict=True):
            np.minimum.reduceat(np.multiply(block, multiplier, out=permuted), borders, out=row)
        np.minimum(minima[:, first:stop], found, out=minima[:, first:stop])
    keys = np.zeros((banding.bands, len(shingles)), np.uint64)
    for position in range(banding.width):
        keys = scramble(keys + minima[position :: banding.width])
    return keys


@dataclass(frozen=True)
class CandidateLinks:
    """The documents that share a bucket with another."""

    documents: Ints
    previous: Array
    """Of [candidates, bands]: the candidate before this one in its bucket, or -1."""


def find_candidates(keys_of_band: Callable[[int], Hashes], bands: int, considered: Mask) -> CandidateLinks:
    """Only one band's keys are in memory at a time."""
    proposed = np.zeros(len(considered), bool)
    for band in range(bands):
        keys = keys_of_band(band)
        proposed |= repeated_hashes(keys, considered).contains(keys)
    documents = np.flatnonzero(proposed & considered)
    previous = np.full((len(documents), bands), -1, np.int32)
    for band in range(bands if len(documents) else 0):
        keys = keys_of_band(band)[documents]
        order = np.argsort(keys, kind="stable")
        same_bucket = keys[order[1:]] == keys[order[:-1]]
        previous[order[1:][same_bucket], band] = order[:-1][same_bucket]
    return CandidateLinks(documents, previous)


class Parts(NamedTuple):
    """A document as it is compared. Each set of shingles is distinct and ascending."""

    turns: Sequence[Hashes]
    """The shingles of its prompt, and of each later turn. Plain text is one turn."""
    knows_turns: bool = False
    """False for plain text, and for a conversation whose turns may not have been told apart."""
    system: Hashes = _NOTHING
    """The shingles of its system prompt and its tools."""
    prompt_words: Hashes = _NOTHING
    prompt_lines: Hashes = _NOTHING
    """For a prompt of several lines, its words, and for each a hash of the line that it is in."""


def _compared_sets(first: Parts, second: Parts) -> Iterator[tuple[Hashes, Hashes]]:
    if len(first.turns) == len(second.turns):
        yield from zip(first.turns, second.turns, strict=True)
    else:
        yield distinct(np.concatenate(first.turns)), distinct(np.concatenate(second.turns))
    if len(first.system) and len(second.system):
        yield first.system, second.system
    if len(first.prompt_lines) and len(second.prompt_lines):
        # The lines that both prompts have are their context, such as a passage. The others are the question.
        own = first.prompt_words[~np.isin(first.prompt_lines, second.prompt_lines)]
        other = second.prompt_words[~np.isin(second.prompt_lines, first.prompt_lines)]
        if len(own) and len(other):
            questions = shingles_of(Ragged.from_arrays([own, other], np.uint64))
            yield distinct(questions[0]), distinct(questions[1])


def similarity(first: Parts, second: Parts, threshold: Fraction) -> float | None:
    """That of their least similar parts, or None if it is below `threshold`."""
    if len(first.turns) != len(second.turns) and first.knows_turns and second.knows_turns:
        return None
    least = 1.0
    for own, other in _compared_sets(first, second):
        shared = int(np.count_nonzero(own.take(own.searchsorted(other), mode="clip") == other))
        either = len(own) + len(other) - shared
        if shared * threshold.denominator < either * threshold.numerator:
            return None
        least = min(least, shared / either)
    return least


@dataclass(frozen=True)
class NearDuplicates:
    documents: Ints
    """Ascending."""
    originals: Ints
    """For each, the kept document that it resembles."""
    similarities: Array


def confirm(
    candidates: CandidateLinks,
    parts_of: Callable[[int], Parts],
    threshold: Fraction,
    first_droppable: int,
) -> NearDuplicates:
    """The candidates whose exact similarity to an earlier, kept one reaches `threshold`.

    `parts_of` takes a position among the candidates. Documents before `first_droppable` are all kept.
    `candidates.previous` is changed.
    """
    count, bands = candidates.previous.shape
    originals, similarities = np.full(count, -1, np.int64), np.zeros(count, np.float32)
    # Memory views give plain ints, which this loop indexes much faster than NumPy's.
    previous, original_of = candidates.previous.reshape(-1).data, originals.data
    for candidate in range(int(np.searchsorted(candidates.documents, first_droppable)), count):
        neighbours = []
        for band in range(bands):
            other = previous[candidate * bands + band]
            if other >= 0 and original_of[other] >= 0:
                # Skip a dropped document for good, so that a bucket's chain holds only kept ones.
                other = previous[candidate * bands + band] = previous[other * bands + band]
            for _ in range(_LOOKED_AT_PER_BUCKET):
                if other < 0:
                    break
                neighbours.append(other)
                other = previous[other * bands + band]
        if not neighbours:
            continue
        own = parts_of(candidate)
        # The more buckets two documents share, the more alike they tend to be.
        for other, _ in Counter(neighbours).most_common(_MOST_COMPARISONS):
            if (alike := similarity(own, parts_of(other), threshold)) is not None:
                originals[candidate], similarities[candidate] = other, alike
                break
    dropped = originals >= 0
    documents = candidates.documents
    return NearDuplicates(documents[dropped], documents[originals[dropped]], similarities[dropped])
