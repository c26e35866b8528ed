"""Fetching a remote split's shards just ahead of the steps that need them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from mixprep.dataset.split import StoredSplit
from mixprep.errors import MixprepError, OptionError
from mixprep.ragged import Array

RowsFrom = Callable[[int], tuple[Array, Array]]
"""For a step: its rows and those of some steps after it, and the offset at which each of these steps starts.

Past the last step, there are no rows.
"""

# How far to look ahead. The rest of the cache is left for ranks and loader workers that lag behind.
_SHARE_OF_LIMIT = 0.6
_MOST_BYTES = 1_000_000_000
_MOST_SHARDS = 64
_MOST_ROWS = 1 << 22
_SCAN_ROWS = 1 << 14


class ReadAhead:
    """Wrap the building of each batch in `step`. For a local split, that only names the step in an error."""

    def __init__(self, split: StoredSplit, rows_from: RowsFrom) -> None:
        self._split, self._rows_from, self._remote = split, rows_from, split.home.remote
        limit = split.files.cache_limit
        self._budget = _MOST_BYTES if limit is None else int(limit * _SHARE_OF_LIMIT)
        # With room for all shards, none has to be planned for again once it has been read.
        self._all_fit = limit is None or split.stored_bytes <= self._budget
        self._fetched: set[int] = set()
        self._planned = range(0)
        """The steps that need no new plan."""

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        try:
            if self._remote and step not in self._planned:
                self._plan(step)
            yield
        except OptionError:
            raise
        except MixprepError as error:
            raise type(error)(f"step {step:,} can't be read: {error}") from error

    def _plan(self, step: int) -> None:
        """Fetches the step's own shards, and has those of the next steps fetched in the background."""
        if self._all_fit and len(self._fetched) == len(self._split.info.shards):
            return
        # The first batch should wait for nothing but its own shards.
        first_needed, stop = self._upcoming(step, self._budget if self._planned else 0)
        now = [shard for shard, first in first_needed.items() if first == step]
        self._split.prefetch(list(first_needed) if self._planned else [])
        self._split.fetch(now)
        self._fetched.update(now)
        later = [first for first in first_needed.values() if first > step]
        self._planned = range(step, min([*later, stop]) if self._planned else step + 1)

    def _upcoming(self, step: int, budget: int) -> tuple[dict[int, int], int]:
        """The next shards in the order of need, each with the step that first needs it.

        They are those of `step`, and as many more as fit `budget`. Also returns the first step whose shards
        are not all among them.
        """
        shards = self._split.info.shards
        first_needed: dict[int, int] = {}
        size, stop = 0, step + 1
        for numbers, steps, scanned_to in self._scan(step):
            stop = scanned_to
            for shard, first in zip(numbers, steps, strict=True):
                if shard not in first_needed:
                    size += shards[shard].bytes
                    if first > step and (size > budget or len(first_needed) >= _MOST_SHARDS):
                        return first_needed, first
                    first_needed[shard] = first
            if not budget or len(first_needed) == len(shards):
                break
        return first_needed, stop

    def _scan(self, step: int) -> Iterator[tuple[list[int], list[int], int]]:
        """For each run of steps from `step` on: its shards in order, their first steps, and the next step."""
        scanned = 0
        while scanned < _MOST_ROWS:
            rows, offsets = self._rows_from(step)
            if not len(rows):
                return
            count = max(int(np.searchsorted(offsets, _SCAN_ROWS, side="right")) - 1, 1)
            used, positions = np.unique(self._split.locate(rows[: offsets[count]])[0], return_index=True)
            order = np.argsort(positions)
            firsts = step + np.searchsorted(offsets, positions[order], side="right") - 1
            step, scanned = step + count, scanned + int(offsets[count])
            yield used[order].tolist(), firsts.tolist(), step
