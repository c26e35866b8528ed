"""Text as hashed words and n-grams, which is how decontamination and near-duplicates compare it.

Case and Unicode forms are folded. Letters, digits and marks make words, and all else only separates them.
In a script that is written without spaces, each character is a word. For near-duplicates so is each symbol,
since `+`, `<` and `#` are all that tells many short questions apart.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

from mixprep.dataset.identity import Hashes
from mixprep.hashing import scramble
from mixprep.ragged import Array, Ints, Mask, Ragged, offsets_of

_SEPARATOR, _LETTER, _WHOLE_WORD, _NOT_SEEN_YET = range(4)
_UNSPACED_SCRIPTS = (
    *("CJK ", "IDEOGRAPHIC ", "HIRAGANA", "KATAKANA", "BOPOMOFO ", "YI "),
    *("THAI ", "LAO ", "KHMER ", "MYANMAR ", "TIBETAN "),
)

# Unicode counts these as punctuation.
_MORE_SYMBOLS = "#%&*-/@\\()[]{}"

# The arrays of this many characters stay in the processor's cache.
_BLOCK = 1 << 16
_BASE = 0x9E3779B97F4A7C15


def split_words(texts: Sequence[str], *, symbols: bool = False) -> Ragged:
    """A 64-bit hash of each word of each text. Equal words get equal hashes in any process.

    >>> words = split_words(["Don't  PANIC!", "don t panic"])
    >>> words[0].tolist() == words[1].tolist()
    True
    """
    folded = [unicodedata.normalize("NFKC", text).casefold() for text in texts]
    joined = " ".join(folded)
    starts, hashes = [np.empty(0, np.int64)], [np.empty(0, np.uint64)]
    position = 0
    while position < len(joined):
        block_starts, block_hashes = _hash_block(joined[position : position + _BLOCK], symbols)
        size = _BLOCK
        if position + _BLOCK < len(joined) and len(block_starts) and block_starts[-1] > 0:
            # The last word may go on in the next block, so that block starts with it.
            size = int(block_starts[-1])
            block_starts, block_hashes = block_starts[:-1], block_hashes[:-1]
        starts.append(block_starts + position)
        hashes.append(block_hashes)
        position += size
    text_starts = offsets_of([len(text) + 1 for text in folded])
    return Ragged(np.concatenate(hashes), np.searchsorted(np.concatenate(starts), text_starts))


def _hash_block(text: str, symbols: bool) -> tuple[Ints, Hashes]:
    """Where each word starts, and its hash: a polynomial of its characters."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.int64)
    classes = _classify(codes, symbols)
    in_word = classes != _SEPARATOR
    opens = in_word.copy()
    opens[1:] &= (classes[1:] != _LETTER) | (classes[:-1] != _LETTER)
    starts = np.flatnonzero(opens)
    powers, inverse_powers = _powers()
    terms = codes.view(np.uint64)
    terms *= in_word
    terms *= powers[: len(terms)]
    sums = np.zeros(len(terms) + 1, np.uint64)
    np.cumsum(terms, out=sums[1:])
    # Dividing by the power at its start makes a word's sum the same wherever the word stands.
    return starts, scramble(np.diff(sums[starts], append=sums[-1:]) * inverse_powers[starts])


@cache
def _powers() -> tuple[Hashes, Hashes]:
    base, inverse = (np.full(_BLOCK, pow(_BASE, sign, 1 << 64), np.uint64) for sign in (1, -1))
    return np.cumprod(base), np.cumprod(inverse)


@cache
def _class_table(symbols: bool) -> Array:
    return np.full(0x110000, _NOT_SEEN_YET, np.uint8)


def _classify(codes: Array, symbols: bool) -> Array:
    """The class of each code point. Each is looked up when first met, as all of Unicode would take long."""
    table = _class_table(symbols)
    classes = table.take(codes)
    if classes.max() == _NOT_SEEN_YET:
        for code in np.unique(codes[classes == _NOT_SEEN_YET]).tolist():
            table[code] = _class_of(chr(code), symbols)
        classes = table.take(codes)
    return classes


def _class_of(character: str, symbols: bool) -> int:
    if (category := unicodedata.category(character)[0]) not in "LMN":
        return _WHOLE_WORD if symbols and (category == "S" or character in _MORE_SYMBOLS) else _SEPARATOR
    return _WHOLE_WORD if unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS) else _LETTER


def ngrams(words: Ragged, n: int) -> Ragged:
    """A hash of each run of `n` words in each row, in order. A row with fewer words has none."""
    counts = np.maximum(words.lengths - n + 1, 0)
    if not counts.any():
        return Ragged(np.empty(0, np.uint64), offsets_of(counts))
    runs = len(words.values) - n + 1
    hashes = words.values[:runs].copy()
    for shift in range(1, n):
        hashes *= np.uint64(_BASE)
        hashes += words.values[shift : shift + runs]
    return Ragged(hashes[words.leading(counts)[:runs]], offsets_of(counts))


def covered_words(marked: Mask, offsets: Ints, widths: Ints) -> Ints:
    """For each row of n-grams, the words that lie in a marked one. `widths` is each row's n."""
    positions = np.flatnonzero(marked)
    rows = np.searchsorted(offsets, positions, side="right") - 1
    new_words = widths[rows]
    overlapping = np.flatnonzero(rows[1:] == rows[:-1])
    new_words[overlapping] = np.minimum(new_words[overlapping], np.diff(positions)[overlapping])
    return np.bincount(rows, new_words, len(widths)).astype(np.int64)
