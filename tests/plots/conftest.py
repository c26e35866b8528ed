import warnings

import pytest

from mixprep.plots.figure import Plot
from tests.plots.layout import labels_of, layout_faults


@pytest.fixture
def figures():
    """The figures that `drawn` has seen, by file."""
    return {}


@pytest.fixture
def drawn(monkeypatch, figures):
    """The labels of each plot, by file. Every plot that the test draws must have a clean layout."""
    found, render = {}, Plot.render

    def checked(plot):
        with warnings.catch_warnings():
            # Such as a glyph that is missing from the font, or a layout that found no room.
            warnings.simplefilter("error")
            figure = figures[plot.file] = render(plot)
        found[plot.file] = [line for label in labels_of(figure) for line in label.get_text().split("\n")]
        assert not layout_faults(figure), plot.file
        return figure

    monkeypatch.setattr(Plot, "render", checked)
    return found
