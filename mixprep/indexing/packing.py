"""Packing rows of known lengths.

A saved OnlineReader state counts the packs that `pack_rows` makes, so what it gives for the same arguments is
part of that stored format.
"""

from bisect import bisect_right

import numpy as np

from mixprep.hashing import permutation, stream
from mixprep.indexing.steps import Steps
from mixprep.ragged import Array, Ints, offsets_of, ranges

# Halves are joined if they leave at most this share of a pack empty.
_SLACK = 0.002
# Below this many rows, a round of joining costs more than it saves.
_FEW_ROWS = 64
_MOST_ROUNDS = 40


def count_pieces(lengths: Array, pack_length: int) -> Array:
    """How many packs of that length each row would need alone. An empty row needs one too."""
    return np.asarray(np.maximum(lengths if pack_length == 1 else -(-lengths // pack_length), 1))


def pack_rows(lengths: Array, pack_length: int, key: int, multiple: int = 1) -> Steps:
    """Packs in a random order, one to a step, with the columns `rows`, `starts` and `lengths`.

    `rows` are positions in `lengths`. Only a row longer than `pack_length` is split, into full packs and a
    rest, so the caller refuses such rows where they are not plain text. Each row takes up a whole number of
    `multiple` slots.
    """
    pieces = count_pieces(lengths, pack_length)
    rows = np.repeat(np.arange(len(lengths)), pieces)
    starts = ranges(np.zeros_like(pieces), pieces) * pack_length
    sizes = np.minimum(lengths[rows] - starts, pack_length)
    shuffled = permutation(stream(key, "pieces"), len(rows))
    packs = _assign(count_pieces(sizes[shuffled], multiple), pack_length // multiple, key)
    packs = permutation(stream(key, "packs"), int(packs.max(initial=-1)) + 1)[packs]
    order = shuffled[stable_order(packs)]
    columns = {"rows": rows[order], "starts": starts[order], "lengths": sizes[order]}
    return Steps(offsets_of(np.bincount(packs)), columns)


def concatenate_rows(lengths: Array, pack_length: int, used: int, multiple: int = 1) -> Steps:
    """The rows end to end, cut wherever a pack is full, as `pack_rows` gives packs.

    The first pack has `used` slots taken already. Rows of 3 and 7 tokens in packs of 4 give the pieces
    [3, 1], [4] and [2].
    """
    before = used + offsets_of(count_pieces(lengths, multiple)) * multiple
    first, last = before[:-1] // pack_length, (before[1:] - 1) // pack_length
    packs = ranges(first, last - first + 1)
    rows = np.repeat(np.arange(len(lengths)), last - first + 1)
    pack_starts = packs * pack_length - before[rows]  # Counted from the start of the row.
    starts = np.maximum(pack_starts, 0)
    sizes = np.minimum(pack_starts + pack_length, lengths[rows]) - starts
    return Steps(offsets_of(np.bincount(packs)), {"rows": rows, "starts": starts, "lengths": sizes})


def stable_order(keys: Array) -> Ints:
    """A stable argsort of keys from 0 to 2**31, several times faster than NumPy's."""
    bits = len(keys).bit_length()
    merged = (keys.astype(np.int64) << bits) | np.arange(len(keys))
    merged.sort()
    return merged & ((1 << bits) - 1)


def _assign(sizes: Ints, capacity: int, key: int) -> Ints:
    """A pack for each size, numbered from 0. The sizes come in a random order."""
    packs = np.full(len(sizes), -1)
    # A row over half a pack needs one to itself, and gets the first pick of the rows that fit beside it.
    _fill_greedily(packs, sizes, capacity, above=capacity // 2)
    for attempt in range(_MOST_ROUNDS):
        free = np.flatnonzero(packs < 0)
        if len(free) < _FEW_ROWS:
            break
        free = free[permutation(stream(key, attempt), len(free))]
        joined = _join_halves(sizes[free], capacity)
        packs[free] = np.where(joined < 0, -1, joined + packs.max() + 1)
        if (joined >= 0).mean() < 0.02:
            break
    _fill_greedily(packs, sizes, capacity, above=0)
    if packs.max(initial=0) * capacity * (1 - 2 * _SLACK) > sizes.sum():
        plain = np.full(len(sizes), -1)
        _fill_greedily(plain, sizes, capacity, above=0)
        return plain if plain.max() < packs.max() else packs
    return packs


def _join_halves(sizes: Ints, capacity: int) -> Ints:
    """A pack for some of the sizes, and -1 for the others.

    The sizes are laid end to end, and grouped into halves: a new one starts at every half pack. Some halves
    come out light and some heavy, by about the same amounts, so most have a partner with which they fill a
    pack. A greedy fit would use up the convenient lengths first, and end with only the awkward ones.
    """
    before = offsets_of(sizes)
    half_of = 2 * before[:-1] // capacity
    totals = np.bincount(half_of, sizes).astype(np.int64)
    heavy = 2 * totals + np.arange(len(totals)) % 2 > capacity
    # Sort the light halves by their size, together with the heavy ones by the room that they leave. Read the
    # light as "(" and the heavy as ")": matching brackets then pairs each room with a half that just fits.
    order = stable_order(2 * np.where(heavy, capacity - totals, totals) + heavy)
    closes = heavy[order]
    depth = np.cumsum(1 - 2 * closes) + closes
    order = order[stable_order(depth - depth.min())]
    light, other = order[:-1], order[1:]
    room = capacity - totals[light] - totals[other]
    fits = ~heavy[light] & heavy[other] & (room >= 0) & (room <= capacity * _SLACK)
    packs = np.full(len(totals), -1)
    packs[light[fits]] = packs[other[fits]] = np.arange(fits.sum())
    return packs[half_of]


def _fill_greedily(packs: Ints, sizes: Ints, capacity: int, *, above: int) -> None:
    """Gives packs to the sizes that have none, largest that fits first, until none over `above` is left."""
    free = np.flatnonzero(packs < 0)
    if not len(free) or sizes[free].max() <= above:
        return
    free = free[stable_order(sizes[free])]
    firsts = np.flatnonzero(np.diff(sizes[free], prepend=0))
    stock = dict(zip(sizes[free[firsts]].tolist(), np.diff(firsts, append=len(free)).tolist(), strict=True))
    size, each, first, repeats = np.array(_patterns(stock, capacity, above)).reshape(-1, 4).T
    slots = np.repeat(ranges(first, repeats), np.repeat(each, repeats))
    wanted = np.repeat(size, each * repeats)
    order = stable_order(wanted)
    wanted = wanted[order]
    nth = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    packs[free[np.searchsorted(sizes[free], wanted) + nth]] = slots[order] + packs.max() + 1


def _patterns(stock: dict[int, int], capacity: int, above: int) -> list[int]:
    """Fours of (size, each, first, repeats): `repeats` packs from number `first` hold `each` of that size."""
    found: list[int] = []
    kinds, first = list(stock), 0
    while kinds and kinds[-1] > above:
        room, pattern, repeats = capacity, [], 1 << 62
        at = len(kinds)
        while at := bisect_right(kinds, room, 0, at):
            at -= 1
            size = kinds[at]
            each = min(stock[size], room // size)
            pattern.append((at, size, each))
            room -= each * size
            repeats = min(repeats, stock[size] // each)
        for at, size, each in pattern:
            found += size, each, first, repeats
            stock[size] -= each * repeats
            if not stock[size]:
                del kinds[at]
        first += repeats
    return found
