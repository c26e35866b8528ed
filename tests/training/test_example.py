"""examples/train.py under torchrun."""

import json
import runpy

import numpy as np
import pytest

import mixprep
from mixprep.weighting.history import read_history
from tests.conftest import ROOT
from tests.factories import write_jsonl
from tests.training.parts import torchrun

EXAMPLE = ROOT / "examples" / "train.py"

# Three runs in one launch, since starting the processes takes most of the time.
THREE_RUNS = """
import runpy, shutil, sys
import torch.distributed as dist
example, (dataset, out) = runpy.run_path(sys.argv[1]), sys.argv[2:]
device = example["start_process_group"]()
for name, steps in [("unbroken", "100"), ("stopped", "5"), ("resumed", "100")]:
    if name == "resumed" and dist.get_rank() == 0:
        shutil.copytree(f"{out}/stopped", f"{out}/resumed")
    dist.barrier()
    words = [dataset, "--out", f"{out}/{name}", "--width", "16", "--micro-batches", "2", "--steps", steps]
    example["train"](example["parse_arguments"](words), device)
    dist.barrier()
dist.destroy_process_group()
"""

BRANCH = """
import runpy, sys
import torch.distributed as dist
example, (first, second, out) = runpy.run_path(sys.argv[1]), sys.argv[2:]
device, init = example["start_process_group"](), ["--init-from", f"{out}/first"]
for dataset, name, steps, more in [
    (first, "first", "6", []),
    (second, "fresh", "1", []),
    (second, "branch", "2", init),
    (second, "stopped", "1", init),
    (second, "stopped", "2", init),
]:
    words = [dataset, "--out", f"{out}/{name}", "--width", "16", "--steps", steps, *more]
    example["train"](example["parse_arguments"](words), device)
    dist.barrier()
dist.destroy_process_group()
"""


def logs_in(out):
    return [
        [json.loads(line) for line in (out / f"rank{rank}.jsonl").read_text().splitlines()] for rank in (0, 1)
    ]


def test_a_stopped_and_resumed_run_has_the_losses_of_an_unbroken_one(chats, tmp_path):
    (tmp_path / "three_runs.py").write_text(THREE_RUNS)
    torchrun(tmp_path / "three_runs.py", EXAMPLE, chats, tmp_path)
    unbroken, other_rank = logs_in(tmp_path / "unbroken")
    assert [line["step"] for line in unbroken] == list(range(1, 13)) and other_rank == unbroken
    assert unbroken[-1]["loss"] < unbroken[0]["loss"]
    assert logs_in(tmp_path / "stopped")[0] == unbroken[:5]
    assert logs_in(tmp_path / "resumed")[0] == unbroken


def test_a_branch_starts_from_the_earlier_model_and_resumes_from_its_own(chats, tmp_path):
    config = {"sources": [str(chats)], "after": {"path": str(chats), "step": 6}, "index": {"batch_size": 4}}
    mixprep.mix(config | {"max_epochs": 2}, tmp_path / "second")
    (tmp_path / "branch.py").write_text(BRANCH)
    torchrun(tmp_path / "branch.py", EXAMPLE, chats, tmp_path / "second", tmp_path)
    fresh, branch, stopped = (logs_in(tmp_path / name)[0] for name in ("fresh", "branch", "stopped"))
    assert [line["step"] for line in branch] == [1, 2] and stopped == branch
    assert branch[0]["loss"] < fresh[0]["loss"]


def test_a_branch_may_not_replace_the_checkpoint_that_it_starts_from(capsys):
    with pytest.raises(SystemExit):
        runpy.run_path(str(EXAMPLE))["parse_arguments"](["data", "--out", "run", "--init-from", "./run"])
    assert "Give another --out" in capsys.readouterr().err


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
    torchrun(EXAMPLE, tmp_path / "mixture", "--out", tmp_path / "run", "--width", 16, *options)
    first, second = logs_in(tmp_path / "run")
    assert first == second
    weights = [line["weight/noise"] for line in first]
    # These rules favour what is hard, and noise stays hard.
    assert weights[0] == 0.5 and weights[-1] > 0.8
    for step, line in enumerate(first, 1):
        assert line["share/noise"] * 16 * step == pytest.approx(16 * sum(weights[:step]), abs=1)
    last = read_history(tmp_path / "run" / "weights.jsonl")[-1]
    assert last.weights["noise"] == weights[-1]
    assert last.losses["counting"] < 1.5 < 4 < last.losses["noise"]
