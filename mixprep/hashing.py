"""Hashes and random orders that are the same on every platform and NumPy version."""

import numpy as np
from numpy.typing import NDArray

from mixprep.records import digest

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_CHUNK = 1 << 16


def stream(*parts: int | str) -> int:
    """The key of the random stream named by, say, (seed, purpose, source, epoch)."""
    return int(digest(parts)[:16], 16)


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: a bijection in which each input bit reaches every output bit."""
    bits = values ^ (values >> np.uint64(30))
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def random_bits(key: int, count: int, start: int = 0) -> NDArray[np.uint64]:
    """Values `start` to `start + count` of a stream. No value comes twice in one stream."""
    state = np.arange(start, start + count, dtype=np.uint64)
    state *= _GOLDEN
    state += np.uint64(key)
    return scramble(state)


def permutation(key: int, count: int) -> NDArray[np.int64]:
    """The numbers below `count` in a random order."""
    # Sorting values that carry their position in the low bits is several times faster than argsort.
    low = np.uint64((1 << count.bit_length()) - 1)
    bits = np.empty(count, np.uint64)
    # A chunk at a time, since the temporaries of the whole would take twice its memory again.
    for start in range(0, count, _CHUNK):
        chunk = bits[start : start + _CHUNK]
        np.bitwise_and(random_bits(key, len(chunk), start), ~low, out=chunk)
        chunk |= np.arange(start, start + len(chunk), dtype=np.uint64)
    bits.sort()
    bits &= low
    return bits.view(np.int64)
