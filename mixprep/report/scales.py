"""Axes with as many ticks as their labels leave room for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import FixedFormatter, FixedLocator, MaxNLocator, NullLocator

from mixprep.inspecting.numbers import compact
from mixprep.report.labels import width_of
from mixprep.report.sheet import SMALL


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    kind: Literal["count", "log", "share", "real"] = "count"

    @staticmethod
    def up_to(highest: float, kind: Literal["count", "share", "real"] = "count") -> "Scale":
        """From zero, with a little room at the end."""
        return Scale(0, highest * 1.04 or 1, kind)

    def position(self, value: float) -> float:
        """Where `value` lies along the axis, from 0 to 1."""
        if self.kind == "log":
            return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self, length: float, across: bool) -> list[float]:
        """The densest round values whose labels stay apart on an axis of `length` points."""
        for values in self._candidates():
            # Adding zero turns -0.0 into 0.0.
            ticks = [tick + 0.0 for tick in np.round(values, 12).tolist() if self.low <= tick <= self.high]
            sizes = [width_of(self.label(tick), SMALL) + 12 if across else 20 for tick in ticks]
            if (np.diff([length * self.position(tick) for tick in ticks]) >= max(sizes, default=0)).all():
                break
        return ticks

    def _candidates(self) -> Iterator[Sequence[float]]:
        if self.kind == "log":
            for steps, stride in (((1, 2, 5), 1), ((1, 3), 1), ((1,), 1), ((1,), 2), ((1,), 3)):
                yield [step * 10.0**decade for decade in range(0, 13, stride) for step in steps]
        else:
            for count in (10, 7, 5, 4, 3, 2, 1):
                locator = MaxNLocator(count, steps=[1, 2, 5, 10], integer=self.kind == "count", min_n_ticks=1)
                yield locator.tick_values(self.low, self.high)

    def label(self, value: float) -> str:
        return f"{value * 100:.4g}%" if self.kind == "share" else compact(value)

    def apply(self, axis: Axis, length: float) -> None:
        """Sets the range and the ticks of an axis that is `length` points long."""
        across = axis is axis.axes.xaxis
        name = "x" if across else "y"
        if self.kind == "log":
            axis.axes.set(**{f"{name}scale": "log"})
            axis.set_minor_locator(NullLocator())
        axis.axes.set(**{f"{name}lim": (self.low, self.high)})
        ticks = self.ticks(length, across)
        axis.set_major_locator(FixedLocator(ticks))
        axis.set_major_formatter(FixedFormatter([self.label(tick) for tick in ticks]))
