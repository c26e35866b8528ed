"""The tokens of a batch's rows, each checked against its `row_hash` before anything is trained on it.

The hash of a whole shard would cost every rank the whole dataset before its first steps. That of a row costs
only what is read. A batch has too few rows for NumPy to be quicker than lists at finding them.
"""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import IGNORE, hash_ids
from mixprep.dataset.split import MappedShard, Split, StoredSplit
from mixprep.dataset.views import LINK, JoinedSplit, LinkedSplit
from mixprep.errors import DataError
from mixprep.ragged import Array, Ints

_MOST_REMEMBERED = 1 << 16
_NO_IDS = [np.empty(0, np.uint8)]

Place = tuple[MappedShard, int]
"""A shard, and a row's position in it."""


class _Misfit(Exception):
    """The tokens of some row are not those that were stored."""


# The others come where damage has hit a shard's layout: its schema, or the sizes of its buffers.
_DAMAGE = (_Misfit, pa.ArrowException, AttributeError, LookupError, OverflowError, TypeError, ValueError)


class SideRows(NamedTuple):
    """The rows of sequences, or one side of the rows of pairs, end to end."""

    prefix: str
    sizes: list[int]
    ids: Array
    labels: Array | None
    """None where the ids are the labels."""
    prompts: list[int] | None
    """For pairs, how many tokens at the start of each row are not trained."""


class CheckedRows:
    """A damaged row is an error that names its shard."""

    def __init__(self, split: Split) -> None:
        self._split, self._sides = split, list(split.kind.sides.items())
        self._parts = cast(list[StoredSplit], split.parts if isinstance(split, JoinedSplit) else [split])
        self._part_starts = [0, *accumulate(map(len, self._parts))]
        self._has_links = any(isinstance(part, LinkedSplit) for part in self._parts)
        self._is_paired, self._row_hashes = split.kind.is_paired, split.kind.row_hashes
        self._sound_texts: set[tuple[int, int]] = set()

    def whole(self, rows: Ints) -> list[SideRows]:
        """Each side of `rows`."""
        try:
            return self._checked(*self._find(rows.tolist()))
        except _DAMAGE as error:
            raise self._damaged(rows.tolist()) from error

    def pieces(self, rows: Ints, starts: Array, lengths: Array, epoch: int) -> list[SideRows]:
        """As `whole`, with `lengths` tokens from `starts` on. Only plain text is ever cut."""
        numbers, known = rows.tolist(), self._sound_texts
        try:
            own, holders = self._find(numbers)
            if _values("length", holders) == lengths.tolist():
                return self._checked(own, holders)
            # A text that fills many packs is checked once in an epoch, and not again for each piece.
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            new = {row: at for at, row in enumerate(numbers) if (epoch, row) not in known}.values()
            self._checked([own[at] for at in new], [holders[at] for at in new])
            known.update((epoch, row) for row in rows[starts > 0].tolist())
            return self._read(holders, list(zip(starts.tolist(), lengths.tolist(), strict=True)))
        except _DAMAGE as error:
            raise self._damaged(numbers) from error

    @cached_property
    def _has_labels(self) -> bool:
        return "labels" in self._split.schema.names

    def _find(self, rows: list[int]) -> tuple[list[Place], list[Place]]:
        """Where each row's hash lies, and where its tokens do, which in a linked split is elsewhere."""
        if len(self._parts) == 1:
            own = self._parts[0].places(rows)
        else:
            own = [part.places((row,))[0] for part, row in map(self._in_part, rows)]
        if not self._has_links:
            return own, own
        return own, [_follow(self._in_part(row)[0], place) for row, place in zip(rows, own, strict=True)]

    def _in_part(self, row: int) -> tuple[StoredSplit, int]:
        number = bisect_right(self._part_starts, row) - 1
        return self._parts[number], row - self._part_starts[number]

    def _read(self, places: list[Place], cuts: list[tuple[int, int]] | None = None) -> list[SideRows]:
        """The rows, or of each the `cuts[i][1]` tokens from `cuts[i][0]` on."""
        prompts = _values("prompt_length", places) if self._is_paired else None
        sides, has_labels = [], self._has_labels
        for name, prefix in self._sides:
            ids, labels = [], []
            for number, (shard, position) in enumerate(places):
                values, offsets, own_labels = shard[name]
                start, stop = offsets[position], offsets[position + 1]
                if cuts:
                    start += cuts[number][0]
                    stop = min(start + cuts[number][1], stop)
                ids.append(values[start:stop])
                if has_labels:
                    labels.append(own_labels[start:stop])
            flat = np.concatenate(ids or _NO_IDS, dtype=np.uint32)
            sides.append(
                SideRows(
                    prefix, list(map(len, ids)), flat, np.concatenate(labels) if labels else None, prompts
                )
            )
        return sides

    def _checked(self, own: list[Place], holders: list[Place]) -> list[SideRows]:
        sides = self._read(holders)
        hashes = self._row_hashes(list(map(_hash_side, sides)), lambda name: _values(name, holders))
        if hashes != _values("row_hash", own):
            raise _Misfit
        return sides

    def _fails(self, row: int) -> bool:
        try:
            self._checked(*self._find([row]))
        except _DAMAGE:
            return True
        return False

    def _damaged(self, rows: list[int]) -> DataError:
        """About the first of `rows` that is damaged."""
        split, row = self._in_part(next(filter(self._fails, rows), rows[0]))
        file = split.info.shards[bisect_right(split.starts.data, row) - 1].file
        linked = ", or the source that it points to," if isinstance(split, LinkedSplit) else ""
        return DataError(
            f"{split.home}/{file}{linked} is damaged: row {row} of {split.name!r} doesn't fit its stored "
            f"hash. `mixprep verify {split.home}` lists the damaged files. Restore them, or build again "
            "with --overwrite."
        )


def _follow(split: StoredSplit, place: Place) -> Place:
    """Where the tokens of that row of `split` lie."""
    # `isinstance` is slow for splits, which derive from a protocol.
    while type(split) is LinkedSplit:
        shard, position = place
        split = split.parts[shard[LINK][position]]
        (place,) = split.places((shard["source_row"][position],))
    return place


def _values(name: str, places: list[Place]) -> list[int]:
    return [shard[name][position] for shard, position in places]


def _hash_side(side: SideRows) -> list[int]:
    offsets = [0, *accumulate(side.sizes)]
    if side.labels is None:
        return hash_ids(side.ids, offsets)
    untrained = side.labels == IGNORE
    # The hash covers only which labels are trained. Each of those must be its id.
    if np.count_nonzero(side.labels != side.ids.view(np.int32)) != np.count_nonzero(untrained):
        raise _Misfit
    return hash_ids(side.ids, offsets, untrained)
