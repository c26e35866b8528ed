"""Steps: the shape that each must fit, and a run of them in memory and as an Arrow batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.kinds import RowKind
from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.ragged import Array, Ints, Ragged, offsets_of, ranges, to_arrow


def borders_every(size: int, count: int) -> Ints:
    """Cuts `count` things into runs of `size`: `borders_every(4, 10)` is [0, 4, 8, 10]."""
    return np.append(np.arange(0, count, size), count)


@dataclass(frozen=True)
class StepShape:
    """How much a step holds, and how its rows are laid out, whichever strategy chooses them.

    A step has either a `size` or a `budget`. Packs are all equally long, so they always have a size.
    """

    size: int | None = None
    """The rows, or packs, of a full step."""
    budget: int | None = None
    """The most that rows times the padded length of the longest may come to."""
    pack_length: int | None = None
    multiple: int = 1

    @staticmethod
    def of(options: IndexOptions, kind: RowKind) -> "StepShape":
        size, budget = options.batch_size, options.batch_tokens
        sides = len(kind.sides)
        if budget is not None:
            budget //= sides
        if budget is not None and options.pack_length:
            size, budget = budget // options.pack_length, None
            if not size:
                raise OptionError(
                    Option("batch_tokens"),
                    f" is {options.batch_tokens:,}, too few for one pack. "
                    f"Give {sides * options.pack_length} or more, or a smaller ",
                    Option("pack_length"),
                    ".",
                )
        return StepShape(size, budget, options.pack_length, options.pad_to_multiple)

    def padded(self, lengths: Array) -> Array:
        """Each length, rounded up to the multiple."""
        if self.multiple == 1:
            return lengths
        return -(-lengths.astype(np.int64) // self.multiple) * self.multiple

    def fill_budget(self, lengths: Array) -> Ints:
        """The borders of steps over rows in this order. Each step takes rows for as long as they fit."""
        assert self.budget
        widths = np.maximum(self.padded(lengths), 1)
        counts = np.arange(1, min(len(widths), self.budget) + 1)
        borders = [0]
        while borders[-1] < len(widths):
            start = borders[-1]
            candidates = widths[start : start + self.budget // int(widths[start])]
            slots = np.maximum.accumulate(candidates) * counts[: len(candidates)]
            assert len(slots), "rows over the budget are refused before planning"
            borders.append(start + int(slots.searchsorted(self.budget, side="right")))
        return np.array(borders)

    def has_room(self, lengths: Array) -> bool:
        """Whether the budget could take one more row beside these, as long as the longest of them."""
        assert self.budget
        return (len(lengths) + 1) * int(self.padded(lengths).max(initial=1)) <= self.budget


@dataclass(frozen=True)
class Steps:
    """Step `i` holds the entries `offsets[i]:offsets[i + 1]` of each column.

    An entry is a row, or a piece of a split text. The columns are:

    - `rows`, `lengths`: its row in the split, and its tokens (of a pair's longer side).
    - `bins`, for that strategy.
    - `packs`, `starts`, for packs: its pack, from 0 in each step, and where in its row it starts.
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

    def step_of_entries(self) -> Ints:
        """For each entry, the position of its step."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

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
