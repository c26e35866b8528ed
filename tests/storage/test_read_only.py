import os
import subprocess
import sys

import pytest

from tests.factories import write_jsonl
from tests.needs import missing


@pytest.fixture
def unprivileged():
    """Runs a command line as a user whom permissions bind, which root is not."""
    drop = ["unshare", "--user"] if os.geteuid() == 0 else []
    if drop and subprocess.run([*drop, "true"]).returncode:
        missing("user namespaces")

    def run(*words, **environment):
        command = [*drop, sys.executable, "-m", "mixprep", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)

    return run


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)


def test_a_read_only_output_may_be_up_to_date(unprivileged, tokenize, tiny, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "one"}])
    words = ["tokenize", source, "--tokenizer", tiny, "--out", tokenize(source, out="shared/out").path]
    make_read_only(tmp_path / "shared")
    again = unprivileged(*words)
    assert again.returncode == 0 and "up to date" in again.stderr
    refused = unprivileged(*words, "--overwrite")
    assert refused.returncode == 1 and "can't write" in refused.stderr and "--out" in refused.stderr


def test_a_read_only_home_is_answered_with_the_setting_that_helps(unprivileged, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"text": "one"}])
    (tmp_path / "mix.yaml").write_text("sources: [{path: in.jsonl}]")
    (home := tmp_path / "home").mkdir(0o555)
    words = ["mix", tmp_path / "mix.yaml", "--out", tmp_path / "out"]
    settings = {"HOME": str(home), "MIXPREP_CACHE": "", "XDG_CACHE_HOME": ""}
    refused = unprivileged(*words, **settings)
    assert refused.returncode == 1 and "MIXPREP_CACHE" in refused.stderr and "Errno" not in refused.stderr
    assert unprivileged(*words, "--cache-dir", tmp_path / "cache", **settings).returncode == 0
