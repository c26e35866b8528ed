"""A tiny model, and torchrun."""

import os
import shutil
import subprocess
import sys

from tests.conftest import ROOT
from tests.needs import missing, need
from tests.training.conftest import VOCABULARY

torch = need("torch")


def tiny_model(kind="LlamaForCausalLM", **config):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    # Weights of the usual size give every token nearly the same loss, which would hide wrong attention.
    config = sizes | {"num_attention_heads": 2, "initializer_range": 0.3, "pad_token_id": 0} | config
    return getattr(transformers, kind)(transformers.LlamaConfig(**config))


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
