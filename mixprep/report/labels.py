"""Users' text as labels: measured, and made to fit. Sizes and widths are in points."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache

from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import RendererAgg

from mixprep.report.fonts import drawable, font

DPI = 144
_LONGEST = 400


@cache
def _renderer() -> RendererBase:
    return RendererAgg(1, 1, DPI)  # type: ignore[no-untyped-call]


@lru_cache(maxsize=8192)
def width_of(text: str, size: float, bold: bool = False) -> float:
    text = drawable(text)
    pixels, _, _ = _renderer().get_text_width_height_descent(text, font(text, size, bold), ismath=False)
    return float(pixels) * 72 / DPI


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or 0."""
    low, high = 0, min(limit, _LONGEST)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def shorten(text: str, width: float, size: float, bold: bool = False) -> str:
    """`text`, less as much of its middle as it takes to fit."""
    if len(text) <= _LONGEST and width_of(text, size, bold) <= width:
        return text

    def keep(count: int) -> str:
        return f"{text[: count - count // 2]}…{text[len(text) - count // 2 :]}"

    return keep(_most(len(text) - 1, lambda count: width_of(keep(count), size, bold) <= width))


def shorten_all(names: Sequence[str], width: float, size: float, bold: bool = False) -> list[str]:
    """As `shorten`. Names that would come out alike keep the part where they differ, or else get a number."""
    labels = {name: shorten(name, width, size, bold) for name in names}
    for group in _alike(labels):
        shared = next((at for at, found in enumerate(zip(*group, strict=False)) if len(set(found)) > 1), 0)
        if shared > 5:
            labels |= {name: shorten(f"…{name[shared - 4 :]}", width, size, bold) for name in group}
    for group in _alike(labels):
        for number, name in enumerate(group, 1):
            room = width - width_of(f"  #{number}", size, bold)
            labels[name] = f"{shorten(name, room, size, bold)} #{number}"
    return [labels[name] for name in names]


def _alike(labels: Mapping[str, str]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for name, label in labels.items():
        groups.setdefault(label, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def wrap(text: str, width: float, size: float) -> list[str]:
    lines: list[str] = []
    for word in text.split(" "):
        if lines and width_of(f"{lines[-1]} {word}", size) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(shorten(word, width, size))
    return lines
