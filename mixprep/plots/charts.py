"""The kinds of chart that the plots are made of."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.ticker import FixedFormatter, FixedLocator, MaxNLocator, NullLocator

from mixprep.inspecting.lengths import Bins
from mixprep.inspecting.numbers import compact, count_of
from mixprep.plots.figure import (
    BLUE,
    GREY,
    INK,
    MUTED,
    PALETTE,
    RED,
    SIZE,
    SMALL,
    Box,
    Sheet,
    columns,
    shorten,
    shorten_all,
    width_of,
)
from mixprep.ragged import Array

_TICK_ROOM = 34.0

FEW = 40
"""Up to this many names get the whole width, and so have room for several measures."""
MOST = 600
"""More names than this are not drawn."""
_NARROWEST = 64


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


@dataclass(frozen=True, kw_only=True)
class Panel:
    title: str
    figure: str = ""
    """The number that matters most, shown at the end of the title."""
    subtitle: str = ""
    x: Scale
    y: Scale
    x_label: str
    draw: Callable[[Axes], object]
    marks: Mapping[str, float] = field(default_factory=dict)
    """Labelled lines at these places of the x axis. Where labels would collide, the earlier one stays."""
    every_line: bool = False
    """Draw a mark's line even if there is no room for its label."""
    limit: float | None = None
    notes: Sequence[str] = ()
    alarm: str = ""
    """A last note, in red."""


def draw_panels(sheet: Sheet, panels: Sequence[Panel], across: int, height: float | None = None) -> None:
    height = height or {1: 190, 2: 130}.get(across, 96)
    places = columns(across)
    room = places[0][1] - max(width_of(panel.figure, SIZE) for panel in panels) - 10
    titles = shorten_all([panel.title for panel in panels], room, SIZE, True)
    for start in range(0, len(panels), across):
        row = zip(panels[start:], titles[start:], places, strict=False)
        ends = [
            _draw(sheet, panel, title, Box(x, sheet.y, width, height)) for panel, title, (x, width) in row
        ]
        sheet.y = max(ends) + 16


def _draw(sheet: Sheet, panel: Panel, title: str, box: Box) -> float:
    sheet.text(box.x, box.y + 6, title, bold=True)
    sheet.text(box.x + width_of(title, SIZE, True) + 10, box.y + 6, panel.figure)
    sheet.text(box.x, box.y + 19, shorten(panel.subtitle, box.width, SMALL), size=SMALL, color=MUTED)
    top = box.y + (42 if panel.marks or panel.limit else 32)
    inner = Box(box.x + _TICK_ROOM, top, box.width - _TICK_ROOM - 6, box.height)
    axes = sheet.axes(inner)
    panel.x.apply(axes.xaxis, inner.width)
    panel.y.apply(axes.yaxis, inner.height)
    axes.grid(axis="y")
    panel.draw(axes)
    _draw_marks(sheet, axes, panel, inner)
    y = top + box.height + 23
    sheet.text(inner.x + inner.width / 2, y, panel.x_label, size=SMALL, color=MUTED, align="center")
    y += 8
    for note in panel.notes:
        y = sheet.paragraph(box.x, y, box.width, note, color=INK)
    return sheet.paragraph(box.x, y, box.width, panel.alarm, color=RED) if panel.alarm else y


def _draw_marks(sheet: Sheet, axes: Axes, panel: Panel, box: Box) -> None:
    marks = [(label, value, INK) for label, value in panel.marks.items()]
    taken: list[tuple[float, float]] = []
    for label, value, color in [("limit", panel.limit, RED), *marks] if panel.limit else marks:
        width, line = width_of(label, SMALL), box.x + box.width * panel.x.position(value)
        # Over the line if there is room, else ending or starting at it.
        free = [
            left
            for left in (line - width / 2, line - width + 1, line - 1)
            if box.x - 2 <= left <= box.x + box.width + 14 - width
            and all(left > stop + 3 or left + width < start - 3 for start, stop in taken)
        ]
        if free:
            taken.append((free[0], free[0] + width))
            sheet.text(free[0], box.y - 7, label, size=SMALL, color=color)
        if free or panel.every_line:
            axes.axvline(value, color=color, linewidth=1.1 if color == RED else 0.7, dashes=(3, 2), zorder=3)


def draw_boxes(
    axes: Axes, left: Array, right: Array, low: Array, high: Array, color: str | list[str]
) -> None:
    """Many rectangles as one artist, which is far quicker than `bar`."""
    left, right, low, high = np.broadcast_arrays(left, right, low, high)
    corners = np.stack([[left, low], [left, high], [right, high], [right, low]]).transpose(2, 0, 1)
    axes.add_collection(PolyCollection(list(corners), facecolors=color, linewidths=0), autolim=False)


def bin_borders(bins: Bins) -> Array:
    """Where the bins' sides are drawn: between two whole numbers."""
    return np.maximum(bins.edges + 0.5, 0.5) if bins.log else bins.edges + 0.5


def bin_scale(bins: Bins) -> Scale:
    low, high = bin_borders(bins)[[0, -1]]
    if bins.log:
        return Scale(low / 1.1, high * 1.1, "log")
    room = max((high - low) * 0.015, (12 - (high - low)) / 2)
    return Scale(max(low - room, -0.5), high + room)


def draw_histogram(
    axes: Axes, borders: Array, counts: Array, color: str | list[str], seam: float = 0.05
) -> None:
    # A bin with any rows stays in sight beside one with millions.
    heights = np.where(counts > 0, np.maximum(counts, counts.max() * 0.012), 0)
    gaps = np.diff(borders) * seam
    draw_boxes(axes, borders[:-1] + gaps, borders[1:] - gaps, np.zeros(1), heights, color)


@dataclass(frozen=True, kw_only=True)
class Measure:
    title: str
    scale: Scale
    texts: Sequence[str]
    """The value of each name, in words."""
    draw: Callable[[Axes, slice], object]
    """Draws that slice of the names. Its first is around y = 0, its second around y = 1, and y runs down."""


def draw_bars(axes: Axes, values: Array, color: str | list[str] = BLUE) -> None:
    middles = np.arange(len(values))
    draw_boxes(axes, np.zeros(1), values, middles - 0.33, middles + 0.33, color)


def largest(amounts: Sequence[float] | Array, most: int) -> list[int]:
    """The positions of the `most` largest amounts, in their own order."""
    return sorted(np.argsort(-np.asarray(amounts, float), kind="stable")[:most].tolist())


def draw_list(sheet: Sheet, names: Sequence[str], measures: Sequence[Measure], pitch: float = 20) -> None:
    """`pitch` is the height of a line in a short list. A long list with one measure runs in columns."""
    size, pitch = (SIZE, pitch) if len(names) <= FEW else (SMALL, max(12, pitch * 0.5))
    blocks, room = _layout(names, measures, size)
    labels = shorten_all(names, room, size)
    indent = max(width_of(label, size) for label in labels)
    lines = -(-len(names) // blocks)
    for block, (x, width) in enumerate(columns(blocks)):
        part = slice(block * lines, (block + 1) * lines)
        box = Box(x, sheet.y + 16, width, pitch * len(labels[part]))
        for line, label in enumerate(labels[part]):
            if line % 2 == 0 and len(names) > 2:
                sheet.fill(Box(x - 4, box.y + line * pitch, width + 8, pitch), "#f5f7f9")
            sheet.text(x, box.y + (line + 0.5) * pitch, label, size=size)
        _draw_measures(sheet, measures, part, Box(x + indent, box.y, width - indent, box.height))
    sheet.y += 16 + lines * pitch + 30


def _layout(names: Sequence[str], measures: Sequence[Measure], size: float) -> tuple[int, float]:
    """How many columns the list runs in, and the width that a name may have."""
    wanted = min(max(width_of(name[:100], size) for name in names), 130)
    taken = sum(_lead(measure) + _NARROWEST for measure in measures)
    blocks = 1 if len(names) <= FEW or len(measures) > 1 else 2 if len(names) <= 4 * FEW else 3
    while blocks > 1 and columns(blocks)[0][1] - taken < wanted:
        blocks -= 1
    width = columns(blocks)[0][1]
    return blocks, min(width - taken, max(wanted, width * (0.36 if blocks == 1 else 0.5)))


def _lead(measure: Measure) -> float:
    """The width before a measure's chart, where its texts stand."""
    return max(width_of(text, SMALL) for text in measure.texts) + 22


def _draw_measures(sheet: Sheet, measures: Sequence[Measure], part: slice, box: Box) -> None:
    leads = [_lead(measure) for measure in measures]
    length, x = (box.width - sum(leads)) / len(measures), box.x
    titles = shorten_all([measure.title for measure in measures], length + 12, SIZE, True)
    for measure, title, lead in zip(measures, titles, leads, strict=True):
        x, texts = x + lead, measure.texts[part]
        sheet.text(x, box.y - 10, title, bold=True)
        for line, text in enumerate(texts):
            y = box.y + (line + 0.5) * box.height / len(texts)
            sheet.text(x - 6, y, text, size=SMALL, color=MUTED, align="right")
        axes = sheet.axes(Box(x, box.y, length, box.height))
        measure.scale.apply(axes.xaxis, length)
        axes.set(ylim=(len(texts) - 0.5, -0.5), yticks=[])
        axes.grid(axis="x")
        measure.draw(axes, part)
        x += length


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
