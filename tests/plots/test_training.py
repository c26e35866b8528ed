"""The plots of indexes and of the weights' history."""

import pytest

from mixprep import IndexOptions, Reader, index, mix, visualize
from mixprep.weighting.history import Entry, append_entry
from tests.factories import make_dataset
from tests.plots.layout import HARD_NAMES
from tests.plots.pages import Page


def test_padding_idle_time_and_fill(drawn, tmp_path):
    path = make_dataset(tmp_path / "data", [10, 30])
    index(path, IndexOptions(batch_size=2))
    index(path, IndexOptions(strategy="pack", batch_size=1, pack_length=50, name="packed"))
    visualize(path, world_size=1)
    assert labelled(drawn["index_default.png"], "padding", "rank imbalance") == ["33.3%", "0%"]
    assert labelled(drawn["index_packed.png"], "pack fill", "rows per pack") == ["80.0%", "median 2"]
    visualize(path, world_size=2)
    assert labelled(drawn["index_default.png"], "padding", "rank imbalance") == ["0%", "33.3%"]


def test_a_pack_s_fill_is_of_the_length_that_its_stage_has(drawn, tmp_path):
    source = {"name": "web", "path": str(make_dataset(tmp_path / "data", [40] * 4))}
    stages = [{"total": 2}, {"total": 2, "index": {"pack_length": 100}}]
    packs = {"strategy": "pack", "batch_size": 1, "pack_length": 50}
    mix({"sources": [source], "unit": "rows", "stages": stages, "index": packs}, tmp_path / "mixed")
    visualize(tmp_path / "mixed", world_size=1)
    assert labelled(drawn["index_default.png"], "pack fill", "padding") == ["80.0%", "20.0%"]
    assert "1 pack of 50 tokens, then 1 pack of 100" in " ".join(drawn["index_default.png"])


def test_a_step_s_tokens_count_both_sides_of_pairs(drawn, tmp_path):
    path = make_dataset(tmp_path / "data", [10, 30], prompt=4, pairs=True)
    index(path, IndexOptions(batch_size=2))
    visualize(path)
    (batch,) = Reader(path)
    assert batch["chosen_attention_mask"].sum() + batch["rejected_attention_mask"].sum() == 78
    assert labelled(drawn["index_default.png"], "tokens per step") == ["median 78"]
    assert "count a pair as its longer side" in " ".join(drawn["index_default.png"])


def labelled(labels, *titles):
    return [labels[labels.index(title) + 1] for title in titles]


def test_bins_are_drawn_at_their_lengths(drawn, figures, tmp_path):
    path = make_dataset(tmp_path / "data", [100, 199, 199, 200])
    index(path, IndexOptions(strategy="bins", batch_size=2, bin_size=100))
    visualize(path)
    axes = figures["index_default.png"].axes[0]
    bars = [bar.get_extents() for bar in axes.collections[0].get_paths()]
    assert [((bar.x0 + bar.x1) / 2, bar.y1) for bar in bars] == [(149.5, 3), (249.5, 1)]
    assert axes.get_xlabel() == "tokens"


@pytest.mark.parametrize(("size", "bins"), [(100, 10), (None, 999)])
def test_rows_per_bin(drawn, tmp_path, size, bins):
    path = make_dataset(tmp_path / "data", list(range(1, 1000)))
    index(path, IndexOptions(strategy="bins", batch_size=16, bin_size=size, tail="keep", name="W" * 100))
    visualize(path)
    assert labelled(drawn[f"index_{'W' * 100}.png"], "rows per bin") == [f"{bins} bins in use"]


def test_a_history_beside_its_dataset(cli, drawn, tmp_path):
    path, history = make_dataset(tmp_path / "data", [5]), tmp_path / "weights.jsonl"
    append_entry(history, Entry(step=1, weights={"web": 1.0}))
    late = Entry(step=9, weights={"web": 0.2, "code": 0.8}, drawn={"web": 3, "code": 1}, epochs={"web": 1.5})
    append_entry(history, late)
    cli("visualize", path, "--history", history)
    assert set(drawn) == {"token_len.png", "weights.png"}
    assert Page(path / "visuals").rows[-2:] == [
        ["web", "100%", "20.0%", "75.0%", "1.50"],
        ["code", "0%", "80.0%", "25.0%", ""],
    ]


@pytest.mark.parametrize("steps", [1, 1300])
def test_a_history_alone(cli, drawn, tmp_path, steps):
    weights = dict.fromkeys(HARD_NAMES, 1 / len(HARD_NAMES))
    for step in range(1, steps + 1):
        losses = {HARD_NAMES[step % 3]: 1e4 if step == 700 else 3.0}
        append_entry(tmp_path / "run.jsonl", Entry(step=1000 * step, weights=weights, losses=losses))
    assert cli("visualize", tmp_path / "run.jsonl", "--json").json["out"] == str(tmp_path / "run-visuals")
    assert {HARD_NAMES[0], "_hidden from legends", "2 others", "loss"} <= set(drawn["weights.png"])
    assert ("as reported; spikes run off the top" in drawn["weights.png"]) == (steps > 700)
