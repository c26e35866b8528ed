"""Finds labels that overlap or are cut, from where matplotlib really drew them."""

import numpy as np
from matplotlib.text import Text

HARD_NAMES = [
    "costs $5 or $x^2_{",
    "<script>alert('&')</script>",
    "[bold red]markup[/]",
    "данные-по-русски",
    "中文数据集",
    "日本語データ",
    "بيانات عربية",
    "_hidden from legends",
    "W" * 150,
    *(f"an-organisation/{'a-very-long-name-' * 5}{part}-{'and-a-long-end-' * 5}" for part in ("one", "two")),
]


def labels_of(figure):
    """Less the labels of ticks that lie outside their axis, which are not drawn."""
    hidden = set()
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        low, high = sorted(axis.get_view_interval())
        shown = [tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
        hidden |= {tick.label1 for tick in [*axis.majorTicks, *axis.minorTicks] if tick not in shown}
    texts = [text for text in figure.findobj(Text) if text not in hidden]
    return [text for text in texts if text.get_visible() and text.get_text().strip()]


def layout_faults(figure):
    """The figure must have been drawn."""
    labels = labels_of(figure)
    names = [label.get_text() for label in labels] + ["a chart"] * len(figure.axes)
    boxes = np.array([artist.get_window_extent().extents for artist in (*labels, *figure.axes)])
    low, high = boxes[:, :2], boxes[:, 2:]
    outside = (low < 0).any(axis=1) | (high > figure.bbox.size).any(axis=1)
    squeezed = [axes for axes in figure.axes if axes.get_window_extent().width < 80]
    overlaps = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low) > 0).all(axis=2)
    return (
        [f"{names[at]!r} is cut" for at in np.flatnonzero(outside)]
        + [f"{names[a]!r} overlaps {names[b]!r}" for a, b in np.argwhere(np.triu(overlaps, 1))]
        + ["a chart has no room"] * len(squeezed)
    )
