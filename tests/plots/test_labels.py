import pytest

from mixprep.plots.figure import NumberTable, Plot, plot_style
from mixprep.plots.labels import drawable, font, shorten_all, width_of
from tests.plots.layout import HARD_NAMES, labels_of, layout_faults


@pytest.mark.parametrize("width", [60, 120, 300])
def test_shortened_names_fit_and_stay_apart(width):
    names = [
        *HARD_NAMES,
        *(f"{'shared/' * 20}{number}{'/shared' * 20}" for number in range(12)),
        "x" * 100_000,
    ]
    labels = shorten_all(names, width, 9)
    assert max(width_of(label, 9) for label in labels) <= width
    assert len(set(labels)) == len(names)


def test_what_no_font_can_draw_is_spelled_out():
    assert drawable("é д $ \n \u202e \U000e0fff") == "é д $ \\n \\u202e \\U000e0fff"


def test_another_font_draws_what_the_usual_one_lacks():
    # One of the STIX fonts that come with matplotlib has this letter.
    letter = "\N{MATHEMATICAL BOLD FRAKTUR CAPITAL A}"
    assert drawable(letter) == letter
    assert len(font(f"a{letter}", 9).get_family()) == 2


def test_a_legend_that_wraps_reads_line_by_line():
    names = [f"source number {number}" for number in range(10)]
    with plot_style():
        plot = Plot("test.png", "Title", "Caption", NumberTable([], []))
        plot.legend(names, ["red"] * len(names))
        places = {label.get_text(): label.get_window_extent() for label in labels_of(plot.render())}
    assert len({round(places[name].y0) for name in names}) == 2
    assert sorted(names, key=lambda name: (-round(places[name].y0), places[name].x0)) == names


def test_the_layout_check_sees_faults():
    with plot_style():
        figure = Plot("test.png", "Title", "Caption", NumberTable([], [])).render()
        figure.text(0.03, 0.6, "on the title")
        figure.text(0.97, 0.5, "past the edge")
        assert layout_faults(figure) == ["'past the edge' is cut", "'on the title' overlaps 'Title'"]
