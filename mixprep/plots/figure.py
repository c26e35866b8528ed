"""A plot: a title, a caption and a stack of charts, which matplotlib's constrained layout arranges."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from matplotlib import style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import imsave
from matplotlib.patches import Patch

from mixprep.plots.labels import drawable, family_of, font, shorten, shorten_all, width_of, wrap

DPI = 144
# Lengths are in points.
WIDTH, MARGIN = 760, 14
INNER = WIDTH - 2 * MARGIN
TITLE, SIZE, SMALL = 14.0, 9.0, 8.0
LINE = 14
"""The height to allow for a line of text."""

INK, MUTED, GRID, GREY = "#1c2430", "#5b6675", "#e7eaee", "#b4bcc8"
BLUE, PALE, RED = "#3572b8", "#a9c6e8", "#d9552b"
PALETTE = (BLUE, "#ee9a3a", "#2a9d78", "#cc5a71", "#7a5cb0", "#66c2e0", "#c9b43c", "#8a5a3c", "#e79ac8")

_STYLE = {
    "text.parse_math": False,
    "font.size": SMALL,
    "text.color": INK,
    "axes.facecolor": "none",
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


def label(text: str, size: float = SIZE, *, bold: bool = False) -> dict[str, Any]:
    """The properties of a matplotlib `Text` that shows `text`, whatever characters it holds."""
    lines = [drawable(line) for line in text.split("\n")]
    return {"text": "\n".join(lines), "fontproperties": font("".join(lines), size, bold)}


@dataclass(frozen=True)
class NumberTable:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass
class Plot:
    """One PNG. `table` has its numbers in full, with names that the picture may shorten or leave out."""

    file: str
    title: str
    caption: str
    table: NumberTable
    _bands: list[tuple[float, Callable[[SubFigure], object]]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        caption = wrap(self.caption, INNER - MARGIN, SIZE)

        def draw(band: SubFigure) -> None:
            title = label(shorten(self.title, INNER, TITLE, True), TITLE, bold=True)
            for depth, text in ((MARGIN, title), (MARGIN + 22, label("\n".join(caption)) | {"color": MUTED})):
                band.text(MARGIN / WIDTH, 1 - depth / height, "", va="top", linespacing=1.4).update(text)

        height = MARGIN + 26 + LINE * len(caption)
        self.add(height, draw)

    def add(self, height: float, draw: Callable[[SubFigure], object]) -> None:
        """Adds a band of the full width below the others. `draw` fills it when the plot is rendered."""
        self._bands.append((height, draw))

    def legend(self, names: Sequence[str], colors: Sequence[str]) -> None:
        labels = shorten_all(names, INNER / 3 - 40, SIZE)
        columns = min(len(labels), int(INNER // (max(width_of(text, SIZE) for text in labels) + 36)))
        # Matplotlib fills a column at a time, and people read a line at a time.
        order = [at for column in range(columns) for at in range(column, len(labels), columns)]

        def draw(band: SubFigure) -> None:
            legend = band.legend(
                [Patch(color=colors[at]) for at in order],
                [drawable(labels[at]) for at in order],
                loc="upper left",
                ncols=columns,
                frameon=False,
                handlelength=0.8,
                borderpad=1.2,
                fontsize=SIZE,
            )
            for text in legend.get_texts():
                text.update(label(text.get_text()))

        self.add(LINE * (1.2 + -(-len(labels) // columns)), draw)

    @property
    def lacking(self) -> set[str]:
        """The characters of its names that no installed font has."""
        cells = [self.title, *self.table.header, *(str(cell) for row in self.table.rows for cell in row)]
        return {each for each in set("".join(cells)) if each.isprintable() and not family_of(each)}

    def render(self) -> Figure:
        """The figure, laid out and drawn."""
        heights = [height for height, _ in self._bands]
        figure = Figure((WIDTH / 72, sum(heights) / 72), DPI)
        figure.set_layout_engine("constrained", w_pad=MARGIN / 72, h_pad=6 / 72, wspace=0, hspace=0)
        bands = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)
        for (_, draw), band in zip(self._bands, bands.flat, strict=True):
            draw(band)
        FigureCanvasAgg(figure).draw()  # type: ignore[no-untyped-call]
        return figure

    def png(self) -> bytes:
        buffer = io.BytesIO()
        pixels = self.render().canvas.buffer_rgba()  # type: ignore[attr-defined]
        imsave(buffer, pixels, format="png", dpi=DPI, metadata={"Software": None})  # type: ignore[dict-item]
        return buffer.getvalue()
