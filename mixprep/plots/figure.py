"""A picture that grows downwards. Everything is placed in points from its top left, with measured text."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D, ScaledTranslation

# It comes with matplotlib, so that plots are the same on every machine.
_FAMILY = "DejaVu Sans"

DPI = 144
_LONGEST = 400

MARGIN, INNER, GAP = 22.0, 716.0, 24.0
SIZE, SMALL = 9.0, 8.0
INK, MUTED, GRID, GREY = "#1c2430", "#5b6675", "#e7eaee", "#b4bcc8"
BLUE, PALE, RED = "#3572b8", "#a9c6e8", "#d9552b"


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


PALETTE = (BLUE, "#ee9a3a", "#2a9d78", "#cc5a71", "#7a5cb0", "#66c2e0", "#c9b43c", "#8a5a3c", "#e79ac8")

_STYLE = {
    "text.parse_math": False,
    "font.size": SMALL,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.labelcolor": MUTED,
    "grid.color": GRID,
    "grid.linewidth": 0.6,
    "xtick.color": GREY,
    "xtick.labelcolor": MUTED,
    "xtick.major.size": 2.5,
    "ytick.labelcolor": MUTED,
    "ytick.major.size": 0,
    "agg.path.chunksize": 10_000,
}


@contextmanager
def plot_style() -> Iterator[None]:
    """Draw inside this, so that no matplotlibrc changes the plots."""
    with style.context(["default", _STYLE]):
        yield


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class FigureTable:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


def columns(count: int) -> list[tuple[float, float]]:
    """The left edge and the width of each of `count` equal columns."""
    width = (INNER - GAP * (count - 1)) / count
    return [(MARGIN + number * (width + GAP), width) for number in range(count)]


@dataclass
class Sheet:
    """One plot. `table` has its numbers in full, with names that the picture may shorten or leave out."""

    file: str
    title: str
    caption: str
    table: FigureTable
    y: float = field(init=False)
    """How far down the sheet is filled."""
    lacking: set[str] = field(default_factory=set)
    """The characters of its labels that no installed font has."""

    def __post_init__(self) -> None:
        self._figure = Figure(dpi=DPI)
        FigureCanvasAgg(self._figure)
        top_left = ScaledTranslation(0, 1, self._figure.transFigure)  # type: ignore[arg-type]
        self._points = Affine2D().scale(1 / 72, -1 / 72) + self._figure.dpi_scale_trans + top_left
        self._boxes: dict[Axes, Box] = {}
        self.text(MARGIN, MARGIN + 8, shorten_all([self.title], INNER, 14, True)[0], size=14, bold=True)
        self.y = self.paragraph(MARGIN, MARGIN + 22, INNER, self.caption, size=SIZE) + 14

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: float = SIZE,
        color: str = INK,
        bold: bool = False,
        align: str = "left",
    ) -> None:
        """One line, with its middle at `y`."""
        self.lacking.update(c for c in text if c.isprintable() and not family_of(c))
        text = drawable(text)
        properties: dict[str, Any] = {"fontproperties": font(text, size, bold), "color": color, "ha": align}
        self._figure.text(x, y + size * 0.35, text, transform=self._points, **properties)

    def paragraph(
        self, x: float, y: float, width: float, text: str, *, size: float = SMALL, color: str = MUTED
    ) -> float:
        """Wrapped text from `y` down. Returns where it ends."""
        for line in wrap(text, width, size):
            self.text(x, y + size * 0.75, line, size=size, color=color)
            y += size * 1.5
        return y

    def legend(self, names: Sequence[str], colors: Sequence[str]) -> None:
        x = MARGIN
        for label, color in zip(shorten_all(names, INNER / 3 - 30, SIZE), colors, strict=True):
            width = 13 + width_of(label, SIZE)
            if x + width > MARGIN + INNER:
                x, self.y = MARGIN, self.y + 15
            self.fill(Box(x, self.y, 9, 9), color)
            self.text(x + 13, self.y + 4.5, label)
            x += width + 16
        self.y += 22

    def fill(self, box: Box, color: str) -> None:
        shape = Rectangle((box.x, box.y), box.width, box.height, color=color, linewidth=0, zorder=-1)
        shape.set_transform(self._points)
        self._figure.add_artist(shape)

    def axes(self, box: Box) -> Axes:
        axes = self._figure.add_axes((0, 0, 1, 1), facecolor="none")
        self._boxes[axes] = box
        return axes

    def finish(self) -> Figure:
        """The figure, now that its height is known."""
        width, height = INNER + 2 * MARGIN, round(self.y + MARGIN / 2)
        self._figure.set_size_inches(width / 72, height / 72)
        for axes, box in self._boxes.items():
            bottom = 1 - (box.y + box.height) / height
            axes.set_position((box.x / width, bottom, box.width / width, box.height / height))
        return self._figure

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.finish().canvas.print_png(buffer, metadata={"Software": None})  # type: ignore[attr-defined]
        return buffer.getvalue()
