import warnings

import pytest

from mixprep.plots.figure import Sheet
from tests.plots.layout import labels_of, layout_faults


@pytest.fixture
def drawn(monkeypatch):
    """The labels of each plot, by file. Every plot that the test draws must have a clean layout."""
    found, png = {}, Sheet.png

    def checked(sheet):
        with warnings.catch_warnings():
            # Such as a glyph that is missing from the font.
            warnings.simplefilter("error")
            data = png(sheet)
        found[sheet.file] = [label.get_text() for label in labels_of(sheet.finish())]
        assert not layout_faults(sheet.finish()), sheet.file
        return data

    monkeypatch.setattr(Sheet, "png", checked)
    return found
