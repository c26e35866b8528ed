"""A source's share of the loss is its share of the trained tokens, however long its rows are."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from mixprep import OptionError, Reader
from tests.indexing.helpers import build, make_mixture, write_rows
from tests.needs import need
from tests.training.conftest import VOCABULARY

need("accelerate")

from tests.training.loss_weights import IDS, SHAPES, by_loop, by_trainer, weigh  # noqa: E402
from tests.training.parts import torchrun  # noqa: E402


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("unequal"), np.random.default_rng(0)
    for name, lengths in {
        "long": random.integers(90, 160, 64),
        "short": random.integers(20, 36, 300),
    }.items():
        write_rows(folder / name, [[IDS[name]] * length for length in lengths])
    path = make_mixture(folder, {name: {"weight": 1} for name in IDS}, unit="trained_tokens")
    for name, options in SHAPES.items():
        build(path, name=name, tail="keep", **options)
    return path


@pytest.mark.parametrize("processes", [1, 2])
def test_equal_shares_of_the_tokens_are_equal_shares_of_the_loss(unequal, tmp_path, processes):
    if processes == 1:
        ranks = [weigh(unequal, tmp_path)]
    else:
        torchrun(Path(__file__).with_name("loss_weights.py"), unequal, tmp_path)
        ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    for name in [*SHAPES, "online"]:
        of_loop, of_trainer = sum(np.array(found[name][:2]) for found in ranks)
        assert 0.47 < of_loop[0] / of_loop.sum() < 0.53, name
        assert of_trainer == pytest.approx(of_loop, rel=1e-4), name
        # The gradient of a mean step is that of a mean per token, and so is each logged loss.
        assert of_loop.sum() == pytest.approx(1, rel=0.05 if name == "online" else 1e-4), name
        assert ranks[0][name][2] == pytest.approx([math.log(VOCABULARY)] * len(ranks[0][name][2]), rel=1e-3)


@pytest.mark.parametrize("changes", [{}, {"model_accepts_loss_kwargs": False}], ids=["counted", "uncounted"])
def test_micro_batches_change_no_weight(unequal, tmp_path, changes):
    weights, _ = by_trainer(unequal, "random", tmp_path, 2, changes)
    assert weights == pytest.approx(by_loop(unequal, "random"), rel=1e-4)


def test_dividing_by_step_tokens_gives_every_step_the_same_weight(unequal, tmp_path):
    weights, _ = by_trainer(unequal, "bins", tmp_path, divide_by="step_tokens")
    assert weights == pytest.approx(by_loop(unequal, "bins", "step_tokens"), rel=1e-4)
    assert weights[1] > 0.75
    with pytest.raises(OptionError, match="divide_by is 'rows'"):
        by_trainer(unequal, "bins", tmp_path, divide_by="rows")


def test_loss_tokens_are_the_mean_of_a_stage_in_every_epoch(unequal):
    stages = [{"total": 3000, "weights": {"long": 1}}, {"total": 3000, "weights": {"short": 1}}]
    path = make_mixture(unequal.parent, {name: {} for name in IDS}, "staged", unit="tokens", stages=stages)
    build(path, batch_size=4, epochs=2)
    batches = list(Reader(path))
    for stage in (1, 2):
        own = [batch for batch in batches if batch["stage"] == stage]
        mean = np.mean([batch["step_tokens"] for batch in own if batch["epoch"] == 1])
        assert {batch["loss_tokens"] for batch in own} == {mean}
