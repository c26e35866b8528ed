"""A run of steps, in memory and as an Arrow batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mixprep.ragged import Array, Ints, Ragged, offsets_of, to_arrow


def ranges(starts: Array, counts: Array) -> Ints:
    """The numbers from each start, `counts` of them, end to end."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)


@dataclass(frozen=True)
class Steps:
    """Step `i` holds the entries `offsets[i]:offsets[i + 1]` of each column.

    An entry is a row, or a piece of a split text. The columns are:

    - `rows`, `lengths`: its row in the split, and its tokens (of a pair's longer side).
    - `bins`, for that strategy.
    - `packs`, `starts`, for that strategy: its pack, from 0 in each step, and where in its row it starts.
    - `sources`, for a mixture: a position in `SplitIndex.sources`.
    """

    offsets: Ints
    columns: dict[str, Array]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def part(self, start: int, stop: int) -> "Steps":
        """The steps from `start` to before `stop`, with no copy."""
        offsets = self.offsets[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        return Steps(offsets - offsets[0], {name: values[entries] for name, values in self.columns.items()})

    def take(self, steps: Ints) -> "Steps":
        counts = self.offsets[steps + 1] - self.offsets[steps]
        entries = ranges(self.offsets[steps], counts)
        return Steps(offsets_of(counts), {name: values[entries] for name, values in self.columns.items()})

    def totals(self, values: Array) -> Ints:
        """The sum over each step of a value per entry."""
        return np.diff(offsets_of(values)[self.offsets])

    def units(self) -> tuple[Ints, Ints]:
        """What ranks are dealt: rows, or packs. Gives each unit's first entry, and each step's first unit.

        Both end with the total, as offsets do.
        """
        if "packs" not in self.columns:
            return np.arange(self.offsets[-1] + 1), self.offsets
        opens = np.ones(self.offsets[-1] + 1, bool)
        opens[1:-1] = np.diff(self["packs"]) != 0
        opens[self.offsets] = True
        firsts = np.flatnonzero(opens)
        return firsts, np.searchsorted(firsts, self.offsets)

    @staticmethod
    def join(runs: Sequence["Steps"]) -> "Steps":
        offsets = offsets_of(np.concatenate([np.diff(run.offsets) for run in runs]))
        return Steps(offsets, {name: np.concatenate([run[name] for run in runs]) for name in runs[0].columns})

    def to_arrow(self, step_tokens: Ints) -> pa.RecordBatch:
        """One record for each step."""
        lists = {name: Ragged(values, self.offsets).to_arrow() for name, values in self.columns.items()}
        return pa.record_batch(lists | {"step_tokens": to_arrow(step_tokens)})

    @staticmethod
    def from_arrow(batch: pa.RecordBatch) -> "Steps":
        lists = {name: Ragged.from_arrow(batch[name]) for name in batch.schema.names if name != "step_tokens"}
        return Steps(lists["rows"].offsets, {name: column.values for name, column in lists.items()})
