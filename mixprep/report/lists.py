"""Charts with a line for each name, for one name or hundreds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from mixprep.ragged import Array
from mixprep.report.labels import shorten_all, width_of
from mixprep.report.panels import draw_boxes
from mixprep.report.scales import Scale
from mixprep.report.sheet import BLUE, MUTED, SIZE, SMALL, Box, Sheet, columns

FEW = 40
"""Up to this many names get the whole width, and so have room for several measures."""
MOST = 600
"""More names than this are not drawn."""
_NARROWEST = 64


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
