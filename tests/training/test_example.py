"""examples/train.py under torchrun."""

import json

import numpy as np
import pytest

import mixprep
from mixprep.weighting.history import read_history
from tests.conftest import ROOT
from tests.factories import write_jsonl
from tests.training.parts import torchrun


def train(dataset, out, *options):
    torchrun(ROOT / "examples" / "train.py", dataset, "--out", out, "--width", 16, *options)
    return [
        [json.loads(line) for line in (out / f"rank{rank}.jsonl").read_text().splitlines()] for rank in (0, 1)
    ]


def test_a_stopped_and_resumed_run_has_the_losses_of_an_unbroken_one(chats, tmp_path):
    unbroken, other_rank = train(chats, tmp_path / "unbroken", "--micro-batches", 2)
    assert [line["step"] for line in unbroken] == list(range(1, 13)) and other_rank == unbroken
    assert unbroken[-1]["loss"] < unbroken[0]["loss"]
    assert train(chats, tmp_path / "broken", "--micro-batches", 2, "--steps", 5)[0] == unbroken[:5]
    assert train(chats, tmp_path / "broken", "--micro-batches", 2)[0] == unbroken


def test_a_policy_steers_two_ranks_alike_and_the_draw_follows(word_tokenizer, tmp_path):
    rng = np.random.default_rng(0)
    ids = {
        "counting": (rng.integers(0, 8, (300, 1)) + np.arange(15)) % 8,
        "noise": rng.integers(8, 90, (300, 15)),
    }
    sources = []
    for name, rows in ids.items():
        path = write_jsonl(
            tmp_path / f"{name}.jsonl", [{"text": " ".join(f"w{n}" for n in row)} for row in rows]
        )
        sources.append({"name": name, "path": str(path)})
    mixprep.mix({"tokenizer": str(word_tokenizer), "sources": sources}, tmp_path / "mixture")

    options = ["--method", "smoothed_mean", "--steps", 80, "--learning-rate", 0.02]
    first, second = train(tmp_path / "mixture", tmp_path / "run", *options)
    assert first == second
    weights = [line["weight/noise"] for line in first]
    # These rules favour what is hard, and noise stays hard.
    assert weights[0] == 0.5 and weights[-1] > 0.8
    for step, line in enumerate(first, 1):
        assert line["share/noise"] * 16 * step == pytest.approx(16 * sum(weights[:step]), abs=1)
    last = read_history(tmp_path / "run" / "weights.jsonl")[-1]
    assert last.weights["noise"] == weights[-1]
    assert last.losses["counting"] < 1.5 < 4 < last.losses["noise"]
