"""Axes with as many ticks as their labels leave room for."""

import math
from dataclasses import dataclass
from typing import Literal

from matplotlib.axis import Axis
from matplotlib.ticker import FixedFormatter, FixedLocator, MaxNLocator, NullLocator

from mixprep.inspecting.numbers import compact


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

    def ticks(self, most: int) -> list[float]:
        if self.kind == "log":
            decades = range(math.ceil(math.log10(self.high)) + 1)
            for steps in ((1, 2, 5), (1, 3), (1,)):
                found = self._within([step * 10.0**decade for decade in decades for step in steps])
                if len(found) <= most:
                    break
            return found[:: math.ceil(len(found) / most)]
        locator = MaxNLocator(most, steps=[1, 2, 2.5, 5, 10], integer=self.kind == "count", min_n_ticks=1)
        return self._within(list(locator.tick_values(self.low, self.high)))

    def _within(self, values: list[float]) -> list[float]:
        # Adding zero turns -0.0 into 0.0.
        return [round(value, 12) + 0.0 for value in values if self.low <= round(value, 12) <= self.high]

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
        ticks = self.ticks(max(2, min(int(length // (40 if across else 22)), 10)))
        axis.set_major_locator(FixedLocator(ticks))
        axis.set_major_formatter(FixedFormatter([self.label(tick) for tick in ticks]))
