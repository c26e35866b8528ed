import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.needs import missing

# Keep the clients on this machine, apart from fetching the test tokenizers.
os.environ.update(
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    AWS_EC2_METADATA_DISABLED="true",
    RAY_USAGE_STATS_ENABLED="0",
    OMP_NUM_THREADS="1",
)

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """A cache for this run alone, shared by its xdist workers."""
    base = tmp_path_factory.getbasetemp()
    os.environ["MIXPREP_CACHE"] = str(
        (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    )


@pytest.fixture(autouse=True)
def private_parts(private_cache, tmp_path_factory, monkeypatch):
    """A cache for this test alone, so that no part of another spares it the work. Tokenizers are shared."""
    tokenizers, own = Path(os.environ["MIXPREP_CACHE"], "tokenizers"), tmp_path_factory.mktemp("cache")
    tokenizers.mkdir(parents=True, exist_ok=True)
    (own / "tokenizers").symlink_to(tokenizers)
    monkeypatch.setenv("MIXPREP_CACHE", str(own))


@pytest.fixture(scope="session")
def shared():
    """The folder that MIXPREP_TEST_DATA names: public data in `data`, and known results in `expected`."""
    folder = os.environ.get("MIXPREP_TEST_DATA")
    if not folder or not Path(folder, "data").is_dir():
        missing("the public data, in the folder that MIXPREP_TEST_DATA names", "docs/performance.md lists it")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def large_tokenizers():
    """The folder that holds the tokenizers `llama3`, `qwen3` and `mistral`."""
    folder = Path(sys.prefix, "tokenizers")
    if not (folder / "mistral").is_dir():
        missing("the Llama 3, Qwen and Mistral tokenizers in .venv/tokenizers")
    return folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def _checked(outcome, status):
    assert status is None or outcome.status == status, outcome.err
    assert "Traceback" not in outcome.err
    return outcome


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and checks its exit status."""
    from mixprep.cli.main import run

    def call(*arguments, status=0):
        capsys.readouterr()
        found = run([str(argument) for argument in arguments])
        return _checked(Outcome(found, *capsys.readouterr()), status)

    return call


@pytest.fixture(scope="session")
def process():
    """As `cli`, in a process of its own. Other keywords go to `subprocess.run`."""

    def call(*arguments, status=0, **keywords):
        command = [sys.executable, "-m", "mixprep", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, timeout=600, **keywords)
        return _checked(Outcome(done.returncode, done.stdout.decode(), done.stderr.decode()), status)

    return call


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tokenizer with an id for each byte, and EOS. It loads at once."""
    from tests.tokenizers_made import byte_backend, save

    return save(byte_backend(), tmp_path_factory.mktemp("tiny"), eos_token="<eos>")


@pytest.fixture
def tokenize(cli, tiny, tmp_path):
    """Runs `mixprep tokenize --json` into tmp_path/OUT. The outcome has that folder as `path`."""

    def call(*arguments, tokenizer=tiny, out="out", status=0):
        words = ["--out", tmp_path / out, "--tokenizer", tokenizer, "--json"]
        outcome = cli("tokenize", *arguments, *words, status=status)
        outcome.path = tmp_path / out
        return outcome

    return call
