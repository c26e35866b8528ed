"""Users' text as labels: in a font that has its characters, and shortened to fit. Sizes are in points."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.textpath import text_to_path

# It comes with matplotlib, so that plots are the same on every machine.
_FAMILY = "DejaVu Sans"
# No label has room for more characters, so longer text is cut without being measured.
_LONGEST = 400


@cache
def _characters(family: str, weight: str = "normal") -> frozenset[int]:
    try:
        face = get_font(findfont(FontProperties(family=[family], weight=weight), fallback_to_default=False))
    except (OSError, RuntimeError, ValueError):
        return frozenset()
    return frozenset(face.get_charmap() if face.scalable else ())


@cache
def family_of(character: str) -> str | None:
    """The usual font if it has the character, else the first installed one that does."""
    if ord(character) in _characters(_FAMILY):
        return _FAMILY
    # Matplotlib's Last Resort font has a placeholder for every character.
    regular = {entry.name for entry in fontManager.ttflist if entry.weight == 400 and entry.style == "normal"}
    families = sorted(
        (name for name in regular if "Last Resort" not in name), key=lambda n: ("Sans" not in n, n)
    )
    return next((family for family in families if ord(character) in _characters(family)), None)


def drawable(text: str) -> str:
    """`text` on one line. A character that no font has is spelled out, since empty boxes all look alike."""
    return "".join(c if c.isprintable() and family_of(c) else ascii(c)[1:-1] for c in text)


def font(text: str, size: float, bold: bool = False) -> FontProperties:
    """The font for a drawable text. It stays regular if one of its characters doesn't come in bold."""
    others = sorted({family_of(character) or _FAMILY for character in text} - {_FAMILY})
    bold = bold and _characters(_FAMILY, "bold").issuperset(map(ord, text))
    return FontProperties(family=[_FAMILY, *others], size=size, weight="bold" if bold else "normal")


@lru_cache(maxsize=8192)
def width_of(text: str, size: float, bold: bool = False) -> float:
    text = drawable(text)
    width, _, _ = text_to_path.get_text_width_height_descent(text, font(text, size, bold), ismath=False)
    return float(width)


def shorten(text: str, width: float, size: float, bold: bool = False) -> str:
    """`text`, with as much of its middle left out as it takes to fit `width`."""
    if len(text) <= _LONGEST and width_of(text, size, bold) <= width:
        return text

    def keep(count: int) -> str:
        return f"{text[: count - count // 2]}…{text[len(text) - count // 2 :]}"

    counts = range(1, min(len(text), _LONGEST))
    return keep(bisect_right(counts, width, key=lambda count: width_of(keep(count), size, bold)))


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
