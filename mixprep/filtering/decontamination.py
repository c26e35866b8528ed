"""Finding the training documents that hold an item of an evaluation set, by Tulu 3's rule.

A word of an item is covered if it lies in an n-gram that the document shares. The document matches the
item if it covers more than the share `overlap` of its words. An item shorter than n must be there whole.

Only what is particular to an item may decide:

- N-grams that many rows of the set share are its instruction. Their words count neither as covered, nor in
  the item's length. If that leaves too few words to go by, the whole item must be there.
- A short item, such as "What is the capital of France?", stands in many innocent texts. It must be most of a
  message, or have its choices, its answer or another field of its row beside it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np

from mixprep.dataset.columns import hash_rows
from mixprep.dataset.identity import Hashes
from mixprep.filtering.duplicates import HashSet
from mixprep.filtering.words import covered_words, ngrams, split_words
from mixprep.ragged import Array, Ints, Mask, Ragged, offsets_of, ranges
from mixprep.records import digest

SHORTEST_ITEM = 4
"""An item with fewer words, such as "True", would match documents that have nothing to do with it."""

# An item with fewer words is short.
_TELLING_WORDS = 13
# An instruction is shared by ten rows. In a small set, half of the rows will do, if they are three or more.
_MANY_ROWS, _FEWEST_ROWS = 10, 3
# Instructions may come in layers, such as one for the benchmark and then one for the subject.
_MOST_LAYERS = 3
# How many other words may stand between a short item and what comes with it.
_MOST_WORDS_BETWEEN = 10
# The n-grams of items that are looked up in documents at a time.
_MOST_LOOKUPS = 1 << 21


@dataclass(frozen=True)
class Item:
    text: str
    row: int
    companions: Sequence[Sequence[str]] = ()
    """What it may come with: lists of texts, such as its choices. Most of one list must be there."""


@dataclass(frozen=True)
class Matches:
    documents: Ints
    """Ascending."""
    items: Ints
    """For each, the entry of the index of which it covers the largest share."""
    covered: Ints
    """The words of that entry that it covers."""


class ItemIndex:
    """The items of one evaluation set, by their n-grams.

    It has an entry for each item, and another for an item less the instruction that it starts or ends with.

    >>> index = ItemIndex([Item("What is the capital of Peru?", 0)], 8, Fraction(1, 2))
    >>> index.match(split_words(["Lima.", "Q: WHAT is the capital\\nof Peru"])).documents.tolist()
    [1]
    """

    def __init__(self, items: Sequence[Item], ngram: int, overlap: Fraction) -> None:
        self.key = digest([ngram, str(overlap), [[each.text, each.row, each.companions] for each in items]])
        self._ngram, self._companions = ngram, [item.companions for item in items]
        self._words, self.item_of = self._entries(items)
        """For each entry, its position in `items`."""
        self._widths, self._ngrams, self._known = self._numbered_ngrams(self._words)
        self._distinct_widths: list[int] = np.unique(self._widths[self._ngrams.lengths > 0]).tolist()
        sharing = self._rows_sharing(self._ngrams, self.item_of)
        self._is_common = sharing >= self._many
        whole = self._words.lengths
        self._common_words = covered_words(self._is_common, self._ngrams.offsets, self._widths)
        is_exact = (self._common_words > 0) & (whole - self._common_words < _TELLING_WORDS)
        self._is_common &= ~np.repeat(is_exact, self._ngrams.lengths)
        self._common_words[is_exact] = 0
        self.lengths = whole - self._common_words
        """For each entry, the words that count."""
        needed = np.array([int(overlap * length) + 1 for length in self.lengths.tolist()], np.int64)
        self._needed = np.where(is_exact, whole, needed)
        self._build_postings(sharing, is_exact)

    def _entries(self, items: Sequence[Item]) -> tuple[Ragged, Ints]:
        words, rows = (
            split_words([item.text for item in items]),
            np.array([item.row for item in items], np.int64),
        )
        # A set may list each row many times, to be sampled that often. Equal rows count as one.
        hashes, contents = hash_rows(words), np.zeros(rows.max(initial=0) + 1, np.uint64)
        np.add.at(contents, rows, hashes)
        distinct, self._row_of = np.unique(contents[rows], return_inverse=True)
        self._many = min(_MANY_ROWS, max(_FEWEST_ROWS, (len(distinct) + 1) // 2))
        same = Ragged(np.unique(hashes, return_inverse=True)[1], np.arange(len(items) + 1))
        # An item that many rows have as a whole is an instruction in a field of its own.
        item_of = np.flatnonzero(self._rows_sharing(same, np.arange(len(items))) < self._many)
        layers = [(words.take(item_of), item_of)]
        while len(layers) <= _MOST_LAYERS and len(layers[-1][1]):
            layers.append(self._trimmed(*layers[-1]))
        values = np.concatenate([layer.values for layer, _ in layers])
        lengths = np.concatenate([layer.lengths for layer, _ in layers])
        return Ragged(values, offsets_of(lengths)), np.concatenate([own for _, own in layers])

    def _trimmed(self, words: Ragged, item_of: Ints) -> tuple[Ragged, Ints]:
        """Those that start or end with an instruction, less the n-grams there that the most rows share.

        Only those, since "... step by step. What is" may be common too, and is part of the question.
        """
        widths, grams, _ = self._numbered_ngrams(words)
        sharing = Ragged(self._rows_sharing(grams, item_of), grams.offsets)
        owners = np.repeat(np.arange(len(words)), grams.lengths)
        kept, starts, stops = [], [], []
        for number in np.unique(owners[sharing.values >= self._many]).tolist():
            own, width = sharing[number], int(widths[number])
            others = np.flatnonzero(own < own.max())
            if len(others) and (others[0] or others[-1] + 1 < len(own)):
                start = others[0] + width - 1 if others[0] else 0
                stop = others[-1] + 1 if others[-1] + 1 < len(own) else len(words[number])
                kept.append(number)
                starts.append(words.offsets[number] + start)
                stops.append(words.offsets[number] + max(start, stop))
        return words.slices(np.array(starts, np.int64), np.array(stops, np.int64)), item_of[kept]

    def _numbered_ngrams(self, words: Ragged) -> tuple[Ints, Ragged, HashSet]:
        """Each entry's n, and its n-grams as positions in a set of them all. A tiny entry has none."""
        widths = np.minimum(words.lengths, min(self._ngram, len(words.values)))
        usable = words.lengths >= min(SHORTEST_ITEM, self._ngram)
        offsets = offsets_of(np.where(usable, words.lengths - widths + 1, 0))
        hashes = np.empty(offsets[-1], np.uint64)
        for width in np.unique(widths[usable]).tolist():
            chosen = np.flatnonzero((widths == width) & usable)
            hashes[_positions(offsets, chosen)[0]] = ngrams(words.take(chosen), width).values
        known = HashSet(hashes)
        return widths, Ragged(known.find(hashes)[1], offsets), known

    def _rows_sharing(self, numbers: Ragged, item_of: Ints) -> Ints:
        """For each of `numbers`, how many distinct rows of the set have it."""
        rows, count = np.repeat(self._row_of[item_of], numbers.lengths), max(len(self._row_of), 1)
        return np.bincount(np.unique(numbers.values * count + rows) // count)[numbers.values]

    def _build_postings(self, sharing: Ints, is_exact: Mask) -> None:
        """Lists, for each n-gram, the entries to check when a document has it.

        An instruction leads to none. An entry that must be there whole is listed only under its rarest.
        """
        count, counts = len(self.lengths), self._ngrams.lengths
        owners = np.repeat(np.arange(count), counts)
        listed = ~self._is_common & ~is_exact[owners]
        listed[np.lexsort((sharing, owners))[self._ngrams.offsets[:-1][is_exact]]] = True
        pairs = self._ngrams.values[listed] * count + owners[listed]
        pairs, self._occurrences = np.unique(pairs, return_counts=True)
        grams, entries = np.divmod(pairs, max(count, 1))
        self._postings = Ragged(entries, offsets_of(np.bincount(grams, minlength=len(self._known.members))))
        self._words_per_hit = np.where(is_exact, self.lengths, self._widths)

    @property
    def items_looked_for(self) -> Ints:
        return np.unique(self.item_of[self._ngrams.lengths > 0])

    def match(self, messages: Ragged, starts: Ints | None = None) -> Matches:
        """The documents that match an item.

        `messages` are as `split_words` gives them, and `starts` says where each document's begin, and the
        last one's end. By default, each is a document.
        """
        starts = np.arange(len(messages) + 1) if starts is None else starts
        borders = messages.offsets
        shared = self._shared_ngrams(Ragged(messages.values, borders[starts]))
        owners, entries = self._proposals(shared)
        lookups = offsets_of(self._ngrams.lengths[entries])
        cuts = np.searchsorted(lookups, np.arange(0, lookups[-1], _MOST_LOOKUPS))
        covered = np.empty(len(entries), np.int64)
        for start, stop in pairwise([*cuts.tolist(), len(entries)]):
            covered[start:stop] = self._coverage(shared, owners[start:stop], entries[start:stop])
        best_first = np.lexsort((-covered, -covered / self.lengths[entries], owners))
        best: dict[int, int] = {}
        for pair in best_first[covered[best_first] >= self._needed[entries[best_first]]].tolist():
            document, entry = int(owners[pair]), int(entries[pair])
            if document not in best:
                own = borders[starts[document] : starts[document + 1] + 1]
                words = Ragged(messages.values[own[0] : own[-1]], own - own[0])
                if self.lengths[entry] >= _TELLING_WORDS or self._is_telling(entry, words):
                    best[document] = pair
        pairs = np.array(list(best.values()), np.int64)
        return Matches(owners[pairs], entries[pairs], covered[pairs])

    def _is_telling(self, entry: int, messages: Ragged) -> bool:
        """Whether a document has a short entry as most of a message, or together with a companion."""
        words, width = messages.values, int(self._widths[entry])
        found = np.isin(ngrams(_one_row(words), width).values, self._known.members[self._ngrams[entry]])
        inside = np.convolve(found, np.ones(width, np.int64)) > 0
        if (2 * messages.count(inside) > messages.lengths).any():
            return True
        for texts in self._companions[self.item_of[entry]]:
            wanted = split_words(texts)
            reach = _MOST_WORDS_BETWEEN + 2 * len(wanted.values)
            beside = np.zeros(len(words), bool)
            for start in np.flatnonzero(found).tolist():
                beside[max(start - reach, 0) : start + width + reach] = True
            near = np.where(beside & ~inside, words, np.uint64(0))[beside]
            if 2 * sum(_holds(near, wanted[n][: self._ngram]) for n in range(len(texts))) > len(texts):
                return True
        return False

    def _shared_ngrams(self, documents: Ragged) -> Ints:
        """Each pair of a document and an entry's n-gram that it has, as one number. Distinct, ascending."""
        pairs = [np.empty(0, np.int64)]
        for width in self._distinct_widths:
            hashes = ngrams(documents, width)
            positions, grams = self._known.find(hashes.values)
            owners = np.searchsorted(hashes.offsets, positions, side="right") - 1
            pairs.append(owners * len(self._known.members) + grams)
        return np.unique(np.concatenate(pairs))

    def _proposals(self, shared: Ints) -> tuple[Ints, Ints]:
        """The pairs of a document and an entry that share enough n-grams to be worth measuring."""
        owners, grams = np.divmod(shared, max(len(self._known.members), 1))
        postings, offsets = _positions(self._postings.offsets, grams)
        pairs = np.repeat(owners, np.diff(offsets)) * len(self.lengths) + self._postings.values[postings]
        pairs, pair_of = np.unique(pairs, return_inverse=True)
        owners, entries = np.divmod(pairs, len(self.lengths))
        hits = np.bincount(pair_of, self._occurrences[postings])
        possible = hits * self._words_per_hit[entries] >= self._needed[entries]
        return owners[possible], entries[possible]

    def _coverage(self, shared: Ints, owners: Ints, entries: Ints) -> Ints:
        """For each pair, the words of the entry that the document covers, and that are no instruction."""
        positions, offsets = _positions(self._ngrams.offsets, entries)
        wanted = np.repeat(owners * len(self._known.members), np.diff(offsets))
        wanted += self._ngrams.values[positions]
        found = shared.take(np.searchsorted(shared, wanted), mode="clip") == wanted
        either = covered_words(found | self._is_common[positions], offsets, self._widths[entries])
        return either - self._common_words[entries]


def _one_row(words: Hashes) -> Ragged:
    return Ragged(words, offsets_of([len(words)]))


def _holds(words: Hashes, phrase: Hashes) -> bool:
    size = len(phrase)
    return size > 0 and ngrams(_one_row(phrase), size).values[0] in ngrams(_one_row(words), size).values


def _positions(offsets: Ints, rows: Array) -> tuple[Ints, Ints]:
    """The positions of the values of `rows` in a ragged array, end to end, and their new offsets."""
    counts = offsets[rows + 1] - offsets[rows]
    return ranges(offsets[rows], counts), offsets_of(counts)
