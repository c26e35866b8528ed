"""Sources over time, of which only a few can have a colour of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from mixprep.inspecting.numbers import count_of
from mixprep.ragged import Array
from mixprep.report.lists import largest
from mixprep.report.sheet import GREY, PALETTE, Sheet


@dataclass(frozen=True)
class Series:
    """Its methods take values as a matrix of [sources, time]."""

    names: Sequence[str]
    named: list[int]
    """The positions of the sources that have a colour. The others are grey."""

    @staticmethod
    def of(names: Sequence[str], sizes: Array) -> "Series":
        return Series(names, largest(sizes, len(PALETTE)))

    @property
    def others(self) -> list[int]:
        return sorted(set(range(len(self.names))) - set(self.named))

    def draw_legend(self, sheet: Sheet) -> None:
        rest = [self.names[at] for at in self.others]
        rest = [count_of(len(rest), "other")] if len(rest) > 1 else rest
        sheet.legend(
            [*(self.names[at] for at in self.named), *rest],
            [*PALETTE[: len(self.named)], *[GREY] * len(rest)],
        )

    def draw_stack(self, axes: Axes, borders: Array, shares: Array) -> None:
        """Column `i` of `shares` holds from `borders[i]` to `borders[i + 1]`."""
        # The others lie in bands of two greys, so that a drift among them shows.
        bands = np.array_split(shares[self.others], min(len(self.others), 8)) if self.others else []
        layers = [*shares[self.named], *(band.sum(axis=0) for band in bands)]
        colors = [*PALETTE[: len(self.named)], *[GREY, "#d3d8e0"] * len(bands)]
        axes.stackplot(np.repeat(borders, 2)[1:-1], np.repeat(layers, 2, axis=1), colors=colors, lw=0)

    def draw_lines(self, axes: Axes, steps: Array, values: Array, style: str = "default") -> None:
        """NaN stands for no value."""
        grey = [(at, GREY, 0.5) for at in self.others]
        for at, color, width in grey + [(at, PALETTE[rank], 1.3) for rank, at in enumerate(self.named)]:
            known = np.isfinite(values[at])
            marker = "o" if known.sum() == 1 else ""
            axes.plot(steps[known], values[at][known], color=color, lw=width, ds=style, marker=marker, ms=3)
