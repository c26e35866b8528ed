"""Exact duplicates, found among 64-bit hashes."""

from collections.abc import Iterator

import numpy as np

from mixprep.dataset.identity import Hashes
from mixprep.ragged import Array, Ints, Mask

# Long arrays are worked on in parts of this size, so that temporary arrays add little to the peak.
_CHUNK = 1 << 20
_MOST_PARTS = 64


def chunk_slices(length: int) -> Iterator[slice]:
    for start in range(0, length, _CHUNK):
        yield slice(start, min(start + _CHUNK, length))


def distinct(hashes: Hashes) -> Hashes:
    """In ascending order."""
    ordered = np.sort(hashes)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])] if len(ordered) else ordered


class HashSet:
    """Hashes to look others up in. A table of their low bits rules out nearly all that are absent."""

    def __init__(self, hashes: Hashes) -> None:
        self.members = distinct(hashes)
        self._low_bits = np.uint64((1 << min(len(self.members).bit_length() + 4, 27)) - 1)
        self._table = np.zeros(int(self._low_bits) + 1, bool)
        self._table[(self.members & self._low_bits).view(np.int64)] = True

    def find(self, hashes: Hashes) -> tuple[Ints, Ints]:
        """The positions in `hashes` of those that are members, and the position of each in `members`."""
        maybe = np.flatnonzero(self._table[(hashes & self._low_bits).view(np.int64)])
        wanted = hashes[maybe]
        # Searches in ascending order stay in the processor's cache, which saves far more than the sort costs.
        order, places = np.argsort(wanted), np.empty(len(wanted), np.int64)
        places[order] = np.minimum(np.searchsorted(self.members, wanted[order]), len(self.members) - 1)
        found = self.members[places] == wanted
        return maybe[found], places[found]

    def contains(self, hashes: Hashes) -> Mask:
        found = np.zeros(len(hashes), bool)
        for chunk in chunk_slices(len(hashes)):
            found[chunk][self.find(hashes[chunk])[0]] = True
        return found


def part_count(rows: int) -> int:
    """Into how many parts to divide work on that many hashes, so that its temporary arrays stay small."""
    return min(max(rows // _CHUNK, 1), _MOST_PARTS)


def by_part(hashes: Hashes, parts: int, considered: Mask | None = None) -> Iterator[Ints]:
    """The positions of the `considered` hashes, one part after another. Equal hashes are in the same part."""
    part_of = np.empty(len(hashes), np.uint8)
    for chunk in chunk_slices(len(hashes)):
        own = (hashes[chunk] >> np.uint64(56)).astype(np.uint8) % np.uint8(parts)
        part_of[chunk] = own if considered is None else np.where(considered[chunk], own, np.uint8(parts))
    return (np.flatnonzero(part_of == part) for part in range(parts))


def are_among(hashes: Hashes, others: Hashes, considered: Mask) -> Mask:
    """For each of `hashes`, whether one of the `considered` `others` equals it. These may be very many."""
    if (parts := part_count(int(np.count_nonzero(considered)))) == 1:
        return HashSet(others[considered]).contains(hashes)
    found = np.zeros(len(hashes), bool)
    for own, at in zip(by_part(hashes, parts), by_part(others, parts, considered), strict=True):
        found[own] = HashSet(others[at]).contains(hashes[own])
    return found


def repeated_hashes(hashes: Hashes, considered: Mask, most: int = 1) -> HashSet:
    """The hashes that more than `most` of the `considered` rows have."""
    ordered = hashes[considered]
    ordered.sort()
    repeats = ordered[most:][ordered[most:] == ordered[:-most]]
    del ordered
    return HashSet(repeats)


def find_copies(hashes: Hashes, considered: Mask) -> tuple[Array, Array]:
    """The `considered` rows whose hash an earlier one has, ascending, and for each the first that has it.

    >>> copies, originals = find_copies(np.array([7, 8, 7, 7], np.uint64), np.ones(4, bool))
    >>> copies.tolist(), originals.tolist()
    ([2, 3], [0, 0])
    """
    repeated, row_type = repeated_hashes(hashes, considered), np.min_scalar_type(len(hashes))
    first = np.full(len(repeated.members), len(hashes), row_type)
    copies, originals = [np.empty(0, row_type)], [np.empty(0, row_type)]
    for chunk in chunk_slices(len(hashes)):
        positions, members = repeated.find(hashes[chunk])
        counts = considered[chunk][positions]
        rows, members = (positions[counts] + chunk.start).astype(row_type), members[counts]
        np.minimum.at(first, members, rows)
        is_copy = first[members] != rows
        copies.append(rows[is_copy])
        originals.append(first[members[is_copy]])
    return np.concatenate(copies), np.concatenate(originals)
