import pytest

from mixprep.plots.charts import Panel, Scale, add_panels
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


@pytest.mark.parametrize(
    ("scale", "across", "ticks"),
    [
        (Scale(35, 950, "log"), 2, "50 100 200 300 500"),
        (Scale(15, 4000, "log"), 2, "30 100 300 1,000 3,000"),
        (Scale(0.5, 2e6, "log"), 2, "1 10 100 1k 10k 100k 1M"),
        (Scale(0.5, 2e9, "log"), 3, "1 100 10k 1M 100M"),
        (Scale(0, 21_000), 3, "0 5k 10k 15k 20k"),
    ],
)
def test_an_axis_has_enough_ticks_in_one_style(scale, across, ticks):
    panel = Panel(title="title", x=scale, y=Scale(0, 1), x_label="x", draw=lambda axes: None)
    with plot_style():
        plot = Plot("test.png", "Title", "Caption", NumberTable([], []))
        add_panels(plot, [panel] * across, across)
        figure = plot.render()
        shown = [label for label in figure.axes[0].get_xticklabels() if label in labels_of(figure)]
        assert [label.get_text() for label in shown] == ticks.split()
        assert not layout_faults(figure)


def test_the_layout_check_sees_faults():
    with plot_style():
        figure = Plot("test.png", "Title", "Caption", NumberTable([], [])).render()
        figure.text(0.03, 0.6, "on the title")
        figure.text(0.97, 0.5, "past the edge")
        assert layout_faults(figure) == ["'past the edge' is cut", "'on the title' overlaps 'Title'"]
