"""Which font draws which character."""

from functools import cache

from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

# It comes with matplotlib, so that plots are the same on every machine.
_FAMILY = "DejaVu Sans"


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
