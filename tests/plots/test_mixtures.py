import json

import pytest
from matplotlib.legend import Legend

from mixprep import visualize
from tests.factories import GPT2, make_dataset, write_jsonl
from tests.plots.layout import HARD_NAMES
from tests.plots.pages import Page

PLOTS = {
    "token_len.png",
    "shares.png",
    "epochs.png",
    "rows_read.png",
    "source_len.png",
    "shares_along_run.png",
}


@pytest.fixture
def plot(cli, drawn, tmp_path):
    make_dataset(tmp_path / "short", [10] * 100)
    make_dataset(tmp_path / "long", [90] * 100, first=2000, prompt=60)

    def call(**config):
        (tmp_path / "mix.json").write_text(json.dumps(config))
        cli("mix", tmp_path / "mix.json", "--out", tmp_path / "mix")
        visualize(tmp_path / "mix")
        return Page(tmp_path / "mix/visuals")

    return call


@pytest.mark.parametrize("materialize", [True, False])
def test_shares_in_every_unit_epochs_and_lengths(plot, drawn, materialize):
    sources = [{"name": name, "path": name, "weight": 1, "max_epochs": 2} for name in ("short", "long")]
    page = plot(sources=sources, unit="rows", total=300, materialize=materialize)
    assert set(drawn) == PLOTS
    assert [
        "long",
        "main",
        "weight 1",
        "50.0%",
        "150",
        "50.0%",
        "13,500",
        "90.0%",
        "4,500",
        "75.0%",
    ] in page.rows
    assert {"50.0%", "90.0%", "75.0%"} <= set(drawn["shares.png"])
    assert drawn["epochs.png"].count("1.50") >= 2
    assert {"median 10 · max 10", "median 90 · max 90"} <= set(drawn["source_len.png"])


def test_the_lengths_of_pairs_say_which_side_they_measure(plot, drawn, tmp_path):
    make_dataset(tmp_path / "pairs", [10] * 4, prompt=4, pairs=True)
    plot(sources=["pairs"])
    assert "median 10 · max 10" in drawn["source_len.png"]
    assert "Tokens in a pair's longer side," in " ".join(drawn["source_len.png"])


def test_lengths_name_the_rows_that_the_sources_dropped(plot, drawn, tmp_path):
    for name, sizes in {"a": (3, 5, 9, 50), "b": (4, 60, 70)}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f" {name}" * words} for words in sizes])
    plot(sources=["a.jsonl", "b.jsonl"], tokenizer=GPT2, max_length=10, overlong="drop")
    assert {
        "Limit to keep 95 / 99 / 100% of the kept rows: 10 / 10 / 10.",
        "Too long when tokenized: 3 dropped, of 7 rows read.",
    } <= set(drawn["token_len.png"])


def test_a_source_that_falls_short_says_so(plot, drawn):
    sources = [{"name": "short", "path": "short", "weight": 3}, {"name": "long", "path": "long", "weight": 1}]
    plot(sources=sources, unit="rows", total=400, on_short="take_all")
    assert "50.0%, not 75.0%" in drawn["shares.png"]


def test_stages_show_along_the_run(plot, drawn):
    stages = [{"total": 37, "weights": {"short": 1}}, {"total": 63, "weights": {"long": 1}}]
    page = plot(
        sources=[{"name": name, "path": name} for name in ("short", "long")], unit="rows", stages=stages
    )
    assert "stage 2" in drawn["shares_along_run.png"]
    assert page.rows[-2:] == [["short", "0%", "100%"], ["long", "0%", "100%"]]


def test_an_index_s_shares_are_those_of_its_steps(plot, drawn):
    sources = [{"name": name, "path": name} for name in ("short", "long")]
    page = plot(sources=sources, index={"strategy": "bins", "batch_size": 10, "bin_size": 16})
    assert ["short", "50.0%", "50.0%", "0%", "100%"] in page.rows
    assert "index default" in drawn["shares_along_run.png"]


def test_an_index_is_drawn_in_windows_that_end_with_their_stage(plot, drawn, figures):
    stages = [{"total": 120, "weights": {"short": 1, "long": 1}}, {"total": 40, "weights": {"long": 1}}]
    sources = [{"name": name, "path": name} for name in ("short", "long")]
    plot(sources=sources, unit="rows", stages=stages, index={"batch_size": 1})
    assert "the first epoch, in windows of about 16 steps" in drawn["shares_along_run.png"]
    assert drawn["shares_along_run.png"].count("stage 2") == 2
    steps = figures["shares_along_run.png"].axes[-1]
    assert [line.get_xdata()[0] for line in steps.lines] == [120.5]
    # The band of `short`. A single step is all of one source, so only a window can show a share between.
    x, y = steps.collections[0].get_paths()[0].vertices.T
    assert 0.4 <= y[x < 120].max() < 0.8
    assert y[x > 121].max() == 0


@pytest.mark.parametrize(
    ("languages", "others", "legend"),
    [
        (10, ["short"], {"web (10 sources)", "short"}),
        (3, ["short"], {"web.0", "web.1", "web.2", "short"}),
        (11, [], {*(f"web.{number}" for number in (0, 1, 10, 2, 3, 4, 5, 6, 7)), "2 others"}),
    ],
)
def test_an_entry_s_sources_share_a_band_if_colours_run_out(
    plot, figures, tmp_path, languages, others, legend
):
    for number in range(languages):
        make_dataset(tmp_path / f"web/{number}", [5] * (2 if number in (8, 9) else 20))
    plot(sources=[{"name": "web", "path": "web", "expand": "folder"}, *others])
    (found,) = figures["shares_along_run.png"].findobj(Legend)
    assert {text.get_text() for text in found.get_texts()} == legend


def test_rows_from_read_to_taken(plot, drawn):
    sources = [{"name": "short", "path": "short", "rows": 30}, {"name": "again", "path": "short", "rows": 1}]
    sources[0]["where"] = "row_hash % 2 = 0"
    page = plot(sources=sources, dedup=True, holdout_rows=5)
    header = next(row for row in page.rows if "not needed" in row)
    short, again = (
        dict(zip(header, row, strict=True)) for row in page.rows[page.rows.index(header) + 1 :][:2]
    )
    assert (short["taken"], short["held out"], again["taken"], again["where"]) == ("30", "5", "1", "0")
    assert int(short["where"]) + int(again["duplicate"]) == 100
    assert {"30 of 100", "1 of 100", "duplicate"} <= set(drawn["rows_read.png"])


def test_many_short_stages_keep_their_labels_apart(plot, drawn):
    stages = [{"total": total, "weights": {"short": 1}} for total in (1, 1, 1, 96)]
    stages.append({"total": 1, "weights": {"long": 1}})
    plot(sources=["short", "long"], unit="rows", stages=stages)
    assert {"stage 2", "stage 5"} <= set(drawn["shares_along_run.png"])


def test_names_stay_text(plot, drawn):
    sources = [{"name": name, "path": ("short", "long")[n % 2]} for n, name in enumerate(HARD_NAMES)]
    page = plot(sources=sources, holdout=0.1)
    assert "script" not in page.tags
    assert set(HARD_NAMES) <= {row[0] for row in page.rows}
    for file in ("shares.png", "epochs.png", "source_len.png"):
        assert set(HARD_NAMES[:4]) <= set(drawn[file])


def test_300_sources(plot, drawn):
    names = [f"source-{number}" for number in range(300)]
    plot(sources=[{"name": name, "path": "short", "rows": 1 + n % 7} for n, name in enumerate(names)])
    for file in ("shares.png", "epochs.png", "source_len.png"):
        assert set(names) <= set(drawn[file])
    assert "291 others" in drawn["shares_along_run.png"]


def test_one_source_has_amounts_in_place_of_shares(plot, drawn, figures):
    plot(sources=[{"path": "long", "tokens": 1000}], unit="tokens")
    assert set(drawn) == PLOTS
    beside_bars = [text.get_text() for text in figures["shares.png"].axes[0].texts]
    assert beside_bars[:4] == ["tokens", "9,000", "1,000", "990"]
    assert "100%" not in drawn["shares.png"]
    assert not figures["shares_along_run.png"].axes
    assert "come from one source" in " ".join(drawn["shares_along_run.png"])


def test_the_splits_axes_of_lengths_are_in_line(plot, figures, tmp_path):
    make_dataset(tmp_path / "both", {"train": [5, 10_000, 20_000], "validation": [7]})
    plot(sources=["both"])
    train, validation = (axes.get_window_extent() for axes in figures["source_len.png"].axes)
    assert (train.x0, train.x1) == pytest.approx((validation.x0, validation.x1), abs=0.5)


def test_one_raw_row(plot, drawn, tmp_path):
    write_jsonl(tmp_path / "notes.jsonl", [{"note": "One."}])
    plot(sources=[{"name": "notes", "path": "notes.jsonl"}])
    assert set(drawn) == PLOTS - {"token_len.png", "source_len.png"}
    assert "tokens" not in drawn["shares.png"]
