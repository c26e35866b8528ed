"""Users' text as labels: drawable, measured, and made to fit. Sizes and widths are in points."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

DPI = 144
# It comes with matplotlib, so that plots are the same on every machine.
_FAMILY = "DejaVu Sans"
_LONGEST = 400


@cache
def _characters(family: str) -> frozenset[int]:
    try:
        font = get_font(findfont(FontProperties(family=[family]), fallback_to_default=False))
    except (OSError, RuntimeError, ValueError):
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())


@cache
def _family_of(character: str) -> str | None:
    """The usual font if it has the character, else the first installed one that does."""
    if ord(character) in _characters(_FAMILY):
        return _FAMILY
    # Matplotlib's Last Resort font has a placeholder for every character.
    installed = {font.name for font in fontManager.ttflist if "Last Resort" not in font.name}
    ordered = sorted(installed, key=lambda name: ("Sans" not in name, name))
    return next((family for family in ordered if ord(character) in _characters(family)), None)


def drawable(text: str) -> str:
    """`text` on one line. A character that no font has is spelled out, since empty boxes all look alike."""
    return "".join(c if c.isprintable() and _family_of(c) else ascii(c)[1:-1] for c in text)


def font(text: str, size: float, bold: bool = False) -> FontProperties:
    others = sorted({_family_of(character) or _FAMILY for character in text} - {_FAMILY})
    return FontProperties(family=[_FAMILY, *others], size=size, weight="bold" if bold else "normal")


@cache
def _renderer() -> RendererAgg:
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
    """As `shorten`. Names that would come out alike keep the part where they differ."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(shorten(name, width, size, bold), []).append(name)
    labels = {}
    for label, group in alike.items():
        shared = next((at for at, cs in enumerate(zip(*group, strict=False)) if len(set(cs)) > 1), 0)
        if shared > 5:
            rests = shorten_all([f"…{name[shared - 4 :]}" for name in group], width, size, bold)
            labels.update(zip(group, rests, strict=True))
        else:
            labels.update(dict.fromkeys(group, label))
    return [labels[name] for name in names]


def wrap(text: str, width: float, size: float) -> list[str]:
    lines: list[str] = []
    for word in text.split(" "):
        if lines and width_of(f"{lines[-1]} {word}", size) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(shorten(word, width, size))
    return lines
