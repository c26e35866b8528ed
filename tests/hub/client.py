"""A user's machine: a process whose Hub is the stand-in. The clients read their settings on import."""

import io
import os
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from unittest import mock

from loky import ProcessPoolExecutor

from tests.conftest import Outcome
from tests.hub.stand_in import WRITER


class Machine:
    def __init__(self, hub, home, **env):
        self.home = home
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home / "hf"), "HF_TOKEN": WRITER} | env
        env |= {"HF_HUB_CACHE": str(home / "hf" / "hub"), "MIXPREP_CACHE": str(home / "mixprep")}
        env |= {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "NO_PROXY": "127.0.0.1"}
        self._pool = ProcessPoolExecutor(1, initializer=_stay_on_loopback, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._pool.shutdown(kill_workers=True)

    def start(self, function, *arguments, **keywords):
        return self._pool.submit(function, *arguments, **keywords)

    def call(self, function, *arguments, **keywords):
        return self.start(function, *arguments, **keywords).result(timeout=300)

    def cli(self, *arguments, status=0, token=WRITER, patches=None):
        """Runs a command with no waiting between retries. `patches` sets module constants."""
        outcome = Outcome(*self.call(_run, [str(argument) for argument in arguments], token, patches or {}))
        assert outcome.status == status, outcome.err
        return outcome

    def push(self, *arguments, **keywords):
        return self.cli("push", *arguments, "--no-plots", "--workers", 1, "--json", **keywords).json

    def pull(self, source, out, *arguments, **keywords):
        return self.cli("pull", source, "--out", out, *arguments, "--workers", 1, "--json", **keywords).json


def _stay_on_loopback():
    def refuse(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect"):
            host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
            if host != "127.0.0.1":
                raise RuntimeError(f"a test tried to reach {host}")

    sys.addaudithook(refuse)


def _run(arguments, token, patches):
    from mixprep.cli.main import run

    out, err = io.StringIO(), io.StringIO()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, HF_TOKEN=token))
        for module in ("mixprep.storage.retries", "huggingface_hub.utils._http"):
            stack.enter_context(mock.patch(f"{module}.time", mock.Mock(wraps=time, sleep=mock.Mock())))
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        with redirect_stdout(out), redirect_stderr(err):
            return run(arguments), out.getvalue(), err.getvalue()


def load(repo, config=None, revision=None, streaming=False):
    """The rows that `load_dataset` gives, with nothing cached to fall back on."""
    import datasets

    # It would ask another host about the Hub's own Parquet copy.
    datasets.config.USE_PARQUET_EXPORT = False
    with tempfile.TemporaryDirectory() as cache:
        loaded = datasets.load_dataset(repo, config, revision=revision, streaming=streaming, cache_dir=cache)
        return {name: list(rows) for name, rows in loaded.items()}


def declared(repo):
    """The row counts and the columns that `datasets` reads from the card."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False
    with tempfile.TemporaryDirectory() as cache:
        info = datasets.load_dataset_builder(repo, cache_dir=cache).info
    return {name: split.num_examples for name, split in info.splits.items()}, list(info.features)


def batches(path, **keywords):
    import numpy as np

    from mixprep import Reader

    reader = Reader(path, **keywords)
    return [{key: np.asarray(value).tolist() for key, value in batch.items()} for batch in reader]
