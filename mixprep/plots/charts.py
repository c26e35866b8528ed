"""The charts that plots are made of: panels with two axes, and lists with a line for each name."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import SubFigure
from matplotlib.ticker import Locator, MaxNLocator, NullLocator
from matplotlib.transforms import blended_transform_factory

from mixprep.inspecting.lengths import Bins
from mixprep.inspecting.numbers import compact, count_of
from mixprep.plots.figure import (
    BLUE,
    DPI,
    GREY,
    INK,
    LINE,
    MARGIN,
    MUTED,
    PALETTE,
    RED,
    SIZE,
    SMALL,
    WIDTH,
    Plot,
    label,
)
from mixprep.plots.labels import drawable, shorten, shorten_all, width_of, wrap
from mixprep.ragged import Array

FEW = 40
"""Up to this many names get the whole width, and so have room for several measures."""
MOST = 600
"""More names than this are not drawn."""

# About what a panel's y labels and margins take of its width.
_PANEL_BORDERS = 2 * MARGIN + 40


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

    def apply(self, axis: Axis) -> None:
        """Sets the range of an axis, and gives it as many ticks as it has room for."""
        name = "x" if axis is axis.axes.xaxis else "y"
        if self.kind == "log":
            axis.axes.set(**{f"{name}scale": "log"})
            axis.set_major_locator(_LogTicks(self, axis))
            axis.set_minor_locator(NullLocator())
        else:
            locator = MaxNLocator("auto", steps=[1, 2, 5, 10], integer=self.kind == "count", min_n_ticks=1)
            # Matplotlib leaves room for labels of about five characters.
            if name == "x" and any(
                len(self.label(at)) > 5 for at in locator.tick_values(self.low, self.high)
            ):
                locator.set_params(nbins=3)
            axis.set_major_locator(locator)
        axis.axes.set(**{f"{name}lim": (self.low, self.high)})
        axis.set_major_formatter(lambda tick, _: self.label(tick))

    def label(self, tick: float) -> str:
        # Adding zero turns -0.0 into 0.0.
        value = round(tick, 12) + 0.0
        return f"{value * 100:.4g}%" if self.kind == "share" else compact(value, self.high)


class _LogTicks(Locator):
    """Round numbers along a log axis: five or more, if their labels have room."""

    def __init__(self, scale: Scale, axis: Axis) -> None:
        self._scale, self._axes, self._upright = scale, axis.axes, axis is axis.axes.yaxis

    def __call__(self) -> list[float]:
        low, high = self._scale.low, self._scale.high
        powers = [10.0**power for power in range(math.floor(math.log10(high)) + 1)]
        ticks = [power for power in powers if low <= power <= high]
        if not self._have_room(ticks):
            return ticks[::2]
        for digits in ((1, 3), (1, 2, 5), (1, 2, 3, 5), (1, 2, 3, 5, 7)):
            more = [digit * power for power in powers for digit in digits if low <= digit * power <= high]
            if len(ticks) < 5 and self._have_room(more):
                ticks = more
        return ticks

    def _have_room(self, ticks: Sequence[float]) -> bool:
        # This is asked while drawing, since only then is the length of the axis known.
        length = (self._axes.bbox.height if self._upright else self._axes.bbox.width) * 72 / DPI
        for first, second in pairwise(ticks):
            widths = [
                SMALL if self._upright else width_of(self._scale.label(at), SMALL) for at in (first, second)
            ]
            if length * (self._scale.position(second) - self._scale.position(first)) < sum(widths) / 2 + 6:
                return False
        return True


def _write(axes: Axes, text: dict[str, Any], at: Any, within: Any, offset: Any, **style: Any) -> Any:
    """Text at `offset` points from a place. The layout makes room for it."""
    return axes.annotate(
        xy=at,
        xycoords=within,
        xytext=offset,
        textcoords="offset points",
        annotation_clip=False,
        **text,
        **style,
    )


@dataclass(frozen=True, kw_only=True)
class Panel:
    title: str
    headline: str = ""
    """The number that matters most, shown after the title."""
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


def add_panels(plot: Plot, panels: Sequence[Panel], across: int, height: float | None = None) -> None:
    """Adds the panels in rows of `across`. `height` is that of the charts, without their labels."""
    height = height or {1: 190, 2: 130}.get(across, 100)
    width = WIDTH / across - _PANEL_BORDERS
    room = width - max(width_of(panel.headline, SIZE) for panel in panels) - 10
    titles = shorten_all([panel.title for panel in panels], room, SIZE, True)

    def draw_row(start: int, band: SubFigure) -> None:
        grid = band.add_gridspec(1, across)
        for column, (panel, title) in enumerate(
            zip(panels[start : start + across], titles[start:], strict=False)
        ):
            _draw_panel(band.add_subplot(grid[column]), panel, title, width)

    for start in range(0, len(panels), across):
        notes = max(len(_note_lines(panel, width)) for panel in panels[start : start + across])
        plot.add(height + LINE * (6 + notes), partial(draw_row, start))


def _note_lines(panel: Panel, width: float) -> list[tuple[str, str]]:
    """Each line under the chart, with its colour."""
    notes = [*((note, INK) for note in panel.notes), (panel.alarm, RED)]
    return [(line, color) for note, color in notes if note for line in wrap(note, width + 24, SMALL)]


def _draw_panel(axes: Axes, panel: Panel, title: str, width: float) -> None:
    panel.draw(axes)
    panel.x.apply(axes.xaxis)
    panel.y.apply(axes.yaxis)
    axes.grid(axis="y")
    axes.set_xlabel(panel.x_label)
    above = 18 if panel.marks or panel.limit else 8
    heading = _write(axes, label(drawable(title), bold=True), (0, 1), "axes fraction", (0, above + 13))
    _write(axes, label(panel.headline), (1, 1), (heading, "axes fraction"), (10, above + 13))
    subtitle = label(drawable(shorten(panel.subtitle, width, SMALL)), SMALL)
    _write(axes, subtitle, (0, 1), "axes fraction", (0, above), color=MUTED)
    for number, (line, color) in enumerate(_note_lines(panel, width)):
        _write(axes, label(line, SMALL), (0, 0), "axes fraction", (-20, -42 - 12 * number), color=color)
    _draw_marks(axes, panel, width)


def _draw_marks(axes: Axes, panel: Panel, width: float) -> None:
    marks = [(name, value, INK) for name, value in panel.marks.items()]
    taken: list[tuple[float, float]] = []
    for name, value, color in [("limit", panel.limit, RED), *marks] if panel.limit else marks:
        size, line = width_of(name, SMALL), width * panel.x.position(value)
        # The label is centred on its line if there is room. Otherwise it ends or starts there.
        shifts = [
            shift
            for shift in (-size / 2, 1 - size, -1)
            if -2 <= line + shift <= width + 8 - size
            and all(line + shift > stop + 4 or line + shift + size < start - 4 for start, stop in taken)
        ]
        if shifts:
            taken.append((line + shifts[0], line + shifts[0] + size))
            _write(
                axes, label(name, SMALL), (value, 1), axes.get_xaxis_transform(), (shifts[0], 4), color=color
            )
        if shifts or panel.every_line:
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
    text_room: float = 0
    """The points to keep for `texts`. Lists that keep the same have their axes in line."""


def draw_bars(axes: Axes, values: Array, color: str | list[str] = BLUE) -> None:
    middles = np.arange(len(values))
    draw_boxes(axes, np.zeros(1), values, middles - 0.33, middles + 0.33, color)


def largest(amounts: Sequence[float] | Array, most: int) -> list[int]:
    """The positions of the `most` largest amounts, in their own order."""
    return sorted(np.argsort(-np.asarray(amounts, float), kind="stable")[:most].tolist())


def add_list(plot: Plot, names: Sequence[str], measures: Sequence[Measure], pitch: float = 20) -> None:
    """Adds a line for each name, `pitch` points high. A long list of one measure runs in columns."""
    size, pitch = (SIZE, pitch) if len(names) <= FEW else (SMALL, max(12, pitch / 2))
    columns = 1
    if len(names) > FEW and len(measures) == 1:
        columns = 2 if len(names) <= 4 * FEW else 3
    labels = shorten_all(names, WIDTH / columns * (0.3 if columns == 1 else 0.36), size)
    titles = shorten_all([each.title for each in measures], WIDTH / columns / len(measures) / 3, SIZE, True)
    lines = -(-len(names) // columns)

    def draw(band: SubFigure) -> None:
        for column, block in enumerate(band.subfigures(1, columns, squeeze=False).flat):
            part = slice(column * lines, (column + 1) * lines)
            charts = block.subplots(1, len(measures), squeeze=False)[0]
            for axes, measure, title in zip(charts, measures, titles, strict=True):
                _draw_measure(axes, measure, title, part, lines)
            _draw_names(block, charts[0], labels[part], size)

    plot.add(lines * pitch + 3.5 * LINE, draw)


def _draw_measure(axes: Axes, measure: Measure, title: str, part: slice, lines: int) -> None:
    measure.draw(axes, part)
    measure.scale.apply(axes.xaxis)
    axes.set(ylim=(lines - 0.5, -0.5), yticks=[])
    axes.grid(axis="x")
    _write(axes, label(drawable(title), bold=True), (0, 1), "axes fraction", (0, 6))
    for line, text in enumerate(measure.texts[part]):
        _write(
            axes, label(text, SMALL), (1, line), axes.get_yaxis_transform(), (5, 0), color=MUTED, va="center"
        )
    if measure.text_room:
        # The layout makes room for a blank as for any text.
        _write(axes, label(" ", SMALL), (1, 0.5), "axes fraction", (5 + measure.text_room, 0))


def _draw_names(block: SubFigure, axes: Axes, names: Sequence[str], size: float) -> None:
    """Left of the first chart, on stripes that lead the eye across the block."""
    for line, name in enumerate(names):
        place = axes.get_yaxis_transform()
        _write(axes, label(drawable(name), size), (0, line), place, (-8, 0), ha="right", va="center")
    if len(names) > 2:
        tops = np.arange(0, len(names), 2) - 0.5
        stripes = [[(0.01, top), (0.99, top), (0.99, top + 1), (0.01, top + 1)] for top in tops]
        across = blended_transform_factory(block.transSubfigure, axes.transData)
        block.add_artist(PolyCollection(stripes, color="#f5f7f9", linewidths=0, zorder=-1, transform=across))


@dataclass(frozen=True)
class Series:
    """Sources over time. The methods take values as a matrix of [sources, time]."""

    names: Sequence[str]
    named: list[int]
    """The positions of the sources that have a colour. The others are grey."""

    @staticmethod
    def of(names: Sequence[str], sizes: Array) -> "Series":
        return Series(names, largest(sizes, len(PALETTE)))

    @property
    def others(self) -> list[int]:
        return sorted(set(range(len(self.names))) - set(self.named))

    def add_legend(self, plot: Plot) -> None:
        rest = [self.names[at] for at in self.others]
        if len(rest) > 1:
            rest = [count_of(len(rest), "other")]
        plot.legend(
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
