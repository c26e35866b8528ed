"""Charts with two axes, side by side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from mixprep.inspecting.histogram import Bins
from mixprep.ragged import Array
from mixprep.report.labels import shorten, shorten_all, width_of
from mixprep.report.scales import Scale
from mixprep.report.sheet import INK, MUTED, RED, SIZE, SMALL, Box, Sheet, columns

_TICK_ROOM = 34.0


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
