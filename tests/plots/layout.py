"""Finds labels that overlap or are cut, from where matplotlib really drew them."""

import numpy as np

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
    ticks = [label for axes in figure.axes for label in (*axes.get_xticklabels(), *axes.get_yticklabels())]
    return [text for text in (*figure.texts, *ticks) if text.get_visible() and text.get_text().strip()]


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
