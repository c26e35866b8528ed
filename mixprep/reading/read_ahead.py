"""Fetching a remote split's shards just ahead of the steps that need them."""

from collections.abc import Iterator

import numpy as np

from mixprep.dataset.split import StoredSplit
from mixprep.indexing.stored import SplitIndex
from mixprep.indexing.usage import READ_AHEAD_SHARE

_MOST_SHARDS = 16
_MOST_ROWS = 1 << 22
_SCAN_ROWS = 1 << 14


class ReadAhead:
    """Call `reach` before building each batch. For a local split, that does nothing.

    It keeps a *window*: the shards that are in use, and the next ones that the steps will need. The window
    moves on only when a step starts on a new shard, so most steps cost nothing.
    """

    def __init__(self, split: StoredSplit, index: SplitIndex) -> None:
        self._split, self._index, self._remote = split, index, split.home.remote
        limit, size = split.files.cache_limit, split.stored_bytes
        self._limit = None if limit is None or size <= limit * READ_AHEAD_SHARE else limit
        """None if no shard ever has to be evicted."""
        self._ahead = size if self._limit is None else int(self._limit * READ_AHEAD_SHARE)
        self._in_use: set[int] = set()
        self._steps = range(0)
        """The steps that the window serves as it is."""

    def reach(self, step: int) -> None:
        """Returns once the step's shards are on the local disk."""
        if self._remote and step not in self._steps:
            self._move_to(step)

    def _move_to(self, step: int) -> None:
        """Fetches the step's own shards, and has those of the next steps fetched in the background."""
        # The first batch should wait for nothing but its own shards.
        ahead = self._ahead if self._steps else 0
        window, stop = self._window(step, ahead)
        needed_now = [shard for shard, first in window.items() if first == step]
        if ahead:
            self._split.prefetch(list(window))
        self._split.fetch(needed_now)
        if self._limit is not None:
            self._in_use.intersection_update(window)
        self._in_use.update(needed_now)
        new_shard_steps = [first for shard, first in window.items() if shard not in self._in_use]
        self._steps = range(step, min([*new_shard_steps, stop]) if ahead else step + 1)

    def _window(self, step: int, ahead: int) -> tuple[dict[int, int], int]:
        """The shards in order of need, each with its first step; and the first step that they don't serve.

        They are those of `step`, those in use that are needed again, and new ones up to `ahead` bytes in all.
        """
        shards, window = self._split.info.shards, dict[int, int]()
        size, new, stop, unserved = 0, 0, step + 1, []
        for numbers, firsts, scanned_to in self._scan(step):
            stop = scanned_to
            for shard, first in zip(numbers, firsts, strict=True):
                in_use = shard in self._in_use
                if shard in window or (in_use and self._limit is None):
                    continue
                room = (self._limit or 0) if in_use else ahead
                if first > step and (
                    size + shards[shard].bytes > room or (new >= _MOST_SHARDS and not in_use)
                ):
                    unserved.append(first)
                else:
                    window[shard] = first
                    size, new = size + shards[shard].bytes, new + (not in_use)
            if unserved or not ahead:
                break
        return window, min([*unserved, stop])

    def _scan(self, step: int) -> Iterator[tuple[list[int], list[int], int]]:
        """For each run of steps from `step` on: its shards in order, their first steps, and the next step."""
        scanned = 0
        while scanned < _MOST_ROWS:
            rows, offsets = self._index.rows_from(step)
            if not len(rows):
                return
            count = max(int(np.searchsorted(offsets, _SCAN_ROWS, side="right")) - 1, 1)
            used, positions = np.unique(self._split.locate(rows[: offsets[count]])[0], return_index=True)
            order = np.argsort(positions)
            firsts = step + np.searchsorted(offsets, positions[order], side="right") - 1
            step, scanned = step + count, scanned + int(offsets[count])
            yield used[order].tolist(), firsts.tolist(), step
