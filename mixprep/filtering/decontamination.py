"""Finding the training documents that hold an item of an evaluation set, by Tulu 3's rule.

A word of an item is covered if it lies in an n-gram that the document shares. The document matches the
item if it covers more than the share `overlap` of its words. An item shorter than n must be there whole.
"""

from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np

from mixprep.filtering.duplicates import HashSet
from mixprep.filtering.words import ngrams
from mixprep.ragged import Array, Ints, Mask, Ragged, offsets_of, ranges

SHORTEST_ITEM = 4
"""An item with fewer words, such as "True", would match documents that have nothing to do with it."""

# An n-gram that is in more items than this is boilerplate. It leads to this many items at most.
_MOST_ITEMS_PER_NGRAM = 32
# The n-grams of items that are looked up in documents at a time.
_MOST_LOOKUPS = 1 << 21


@dataclass(frozen=True)
class Matches:
    documents: Ints
    """Ascending."""
    items: Ints
    """For each, the item of which it covers the largest share."""
    covered: Ints
    """The words of that item that it covers."""


class ItemIndex:
    """The items of one evaluation set, by their n-grams.

    >>> index = ItemIndex(split_words(["What is the capital of Peru?"]), 8, Fraction(1, 2))
    >>> index.match(split_words(["Lima.", "Q: WHAT is the capital\\nof Peru"])).documents.tolist()
    [1]
    """

    def __init__(self, items: Ragged, ngram: int, overlap: Fraction) -> None:
        self.lengths = items.lengths
        self.too_short: Mask = self.lengths < min(SHORTEST_ITEM, ngram)
        """The items that are never matched."""
        self._widths = np.minimum(self.lengths, min(ngram, len(items.values)))
        self._needed = np.array([int(overlap * length) + 1 for length in self.lengths.tolist()], np.int64)
        self._distinct_widths: list[int] = np.unique(self._widths[~self.too_short]).tolist()
        hashes = self._item_ngrams(items)
        self._known = HashSet(hashes.values)
        # From here on, an n-gram is its position in `_known`.
        self._ngrams = Ragged(self._known.find(hashes.values)[1], hashes.offsets)
        self._build_postings()

    def _item_ngrams(self, items: Ragged) -> Ragged:
        offsets = offsets_of(np.where(self.too_short, 0, self.lengths - self._widths + 1))
        hashes = np.empty(offsets[-1], np.uint64)
        for width in self._distinct_widths:
            chosen = np.flatnonzero((self._widths == width) & ~self.too_short)
            found = ngrams(items.take(chosen), width)
            hashes[_positions(offsets, chosen)[0]] = found.values
        return Ragged(hashes, offsets)

    def _build_postings(self) -> None:
        """Lists, for each n-gram, the items to check when a document has it.

        If every item starts with the same instruction, a document that has only the instruction must not
        be checked against them all. So boilerplate leads only to items that it could match by itself.
        """
        count = len(self.lengths)
        owners = np.repeat(np.arange(count), self._ngrams.lengths)
        pairs, occurrences = np.unique(self._ngrams.values * count + owners, return_counts=True)
        grams, items = np.divmod(pairs, count)
        is_boilerplate = np.bincount(grams) > _MOST_ITEMS_PER_NGRAM
        self._boilerplate_words = _covered_words(
            is_boilerplate[self._ngrams.values], self._ngrams.offsets, self._widths
        )
        self.mostly_boilerplate: Mask = self._boilerplate_words >= self._needed
        """The items that a document matches by having only what many items share."""
        share = self._boilerplate_words / np.maximum(self.lengths, 1)
        order = np.lexsort((-share[items], grams))
        order = order[~is_boilerplate[grams[order]] | self.mostly_boilerplate[items[order]]]
        rank = np.arange(len(order)) - np.searchsorted(grams[order], grams[order])
        order = order[rank < _MOST_ITEMS_PER_NGRAM]
        offsets = offsets_of(np.bincount(grams[order], minlength=len(self._known.members)))
        self._postings, self._occurrences = Ragged(items[order], offsets), occurrences[order]

    def match(self, documents: Ragged) -> Matches:
        """The documents that match an item. Both are given as `split_words` gives them."""
        shared = self._shared_ngrams(documents)
        owners, items = self._proposals(shared)
        lookups = offsets_of(self._ngrams.lengths[items])
        cuts = np.searchsorted(lookups, np.arange(0, lookups[-1], _MOST_LOOKUPS))
        covered = np.empty(len(items), np.int64)
        for start, stop in pairwise([*cuts.tolist(), len(items)]):
            covered[start:stop] = self._coverage(shared, owners[start:stop], items[start:stop])
        best_first = np.lexsort((-covered, -covered / self.lengths[items], owners))
        best_first = best_first[covered[best_first] >= self._needed[items[best_first]]]
        best = best_first[np.unique(owners[best_first], return_index=True)[1]]
        return Matches(owners[best], items[best], covered[best])

    def _shared_ngrams(self, documents: Ragged) -> Ints:
        """Each pair of a document and an item's n-gram that it has, as one number. Distinct, ascending."""
        pairs = [np.empty(0, np.int64)]
        for width in self._distinct_widths:
            hashes = ngrams(documents, width)
            positions, grams = self._known.find(hashes.values)
            owners = np.searchsorted(hashes.offsets, positions, side="right") - 1
            pairs.append(owners * len(self._known.members) + grams)
        return np.unique(np.concatenate(pairs))

    def _proposals(self, shared: Ints) -> tuple[Ints, Ints]:
        """The pairs of a document and an item that share enough n-grams to be worth measuring."""
        owners, grams = np.divmod(shared, max(len(self._known.members), 1))
        postings, offsets = _positions(self._postings.offsets, grams)
        pairs = np.repeat(owners, np.diff(offsets)) * len(self.lengths) + self._postings.values[postings]
        pairs, pair_of = np.unique(pairs, return_inverse=True)
        owners, items = np.divmod(pairs, len(self.lengths))
        hits = np.bincount(pair_of, self._occurrences[postings])
        possible = hits * self._widths[items] + self._boilerplate_words[items] >= self._needed[items]
        return owners[possible], items[possible]

    def _coverage(self, shared: Ints, owners: Ints, items: Ints) -> Ints:
        """For each pair, the words of the item that the document covers."""
        positions, offsets = _positions(self._ngrams.offsets, items)
        wanted = np.repeat(owners * len(self._known.members), np.diff(offsets))
        wanted += self._ngrams.values[positions]
        found = shared.take(np.searchsorted(shared, wanted), mode="clip") == wanted
        return _covered_words(found, offsets, self._widths[items])


def _positions(offsets: Ints, rows: Array) -> tuple[Ints, Ints]:
    """The positions of the values of `rows` in a ragged array, end to end, and their new offsets."""
    counts = offsets[rows + 1] - offsets[rows]
    return ranges(offsets[rows], counts), offsets_of(counts)


def _covered_words(marked: Mask, offsets: Ints, widths: Ints) -> Ints:
    """For each row of n-grams, the words that lie in a marked one. `widths` is each row's n."""
    positions = np.flatnonzero(marked)
    rows = np.searchsorted(offsets, positions, side="right") - 1
    new_words = widths[rows]
    overlapping = np.flatnonzero(rows[1:] == rows[:-1])
    new_words[overlapping] = np.minimum(new_words[overlapping], np.diff(positions)[overlapping])
    return np.bincount(rows, new_words, len(widths)).astype(np.int64)
