"""A tiny model, a Trainer for it, and torchrun."""

import os
import shutil
import subprocess
import sys

from tests.conftest import ROOT
from tests.needs import missing, need
from tests.training.conftest import VOCABULARY

torch = need("torch")

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}


def tiny_model(kind="LlamaForCausalLM", **config):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    # Weights of the usual size give every token nearly the same loss, which would hide wrong attention.
    config = sizes | {"num_attention_heads": 2, "initializer_range": 0.3, "pad_token_id": 0} | config
    return getattr(transformers, kind)(transformers.LlamaConfig(**config))


def make_trainer(out, per_device, accumulation=1, *, model=None, eval_dataset=None, **arguments):
    from transformers import Trainer, TrainingArguments

    batch = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": accumulation}
    arguments = QUIET | batch | {"num_train_epochs": 1, "save_steps": 4, "learning_rate": 0.01} | arguments
    return Trainer(model or tiny_model(), TrainingArguments(out, **arguments), eval_dataset=eval_dataset)


def losses_of(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def loss_by_source(model, rows):
    """Each source's summed loss and trained tokens, by transformers, from one unpadded row at a time."""
    sums = {}
    for row in rows:
        labels = row.get("labels", row["input_ids"])
        count = sum(label != -100 for label in labels[1:])
        with torch.no_grad():
            loss = model(torch.tensor([row["input_ids"]]), labels=torch.tensor([labels])).loss.item()
        total, tokens = sums.get(row.get("source"), (0, 0))
        sums[row.get("source")] = total + loss * count, tokens + count
    return sums


def torchrun(*arguments):
    """Runs two processes in a network of their own, since torch's store listens on every interface."""
    alone = ["unshare", "--map-root-user", "--net"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*alone, "true"]).returncode:
        missing("network namespaces: unshare and ip")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(ROOT),
    }
    command = [*alone, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *launcher, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
