import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.factories import write_jsonl
from tests.loopback import S3_SETTINGS, S3Server, loopback
from tests.needs import need


@pytest.fixture(scope="package")
def network():
    # A short path, since Ray keeps sockets below it.
    with tempfile.TemporaryDirectory(prefix="net", ignore_cleanup_errors=True) as home:
        # With this file, Ray asks no cloud what it runs on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        with loopback(
            HOME=home,
            RAY_TMPDIR=home,
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(),
            RAY_ADDRESS="127.0.0.1:6379",
            **S3_SETTINGS,
        ) as made:
            yield made


@pytest.fixture(scope="package")
def cluster(network):
    """A Ray cluster of two nodes with one CPU each, and a cache of its own."""
    need("ray")
    start = [Path(sys.executable).with_name("ray"), "start", "--node-ip-address=127.0.0.1", "--num-cpus=1"]
    start += ["--object-store-memory=200000000", "--disable-usage-stats"]
    for node, role in enumerate([["--head", "--include-dashboard=false"], ["--address=127.0.0.1:6379"]]):
        cache = f"MIXPREP_CACHE={network.environment['HOME']}/cache-{node}"
        assert network.start("env", cache, *start, *role, stdout=subprocess.DEVNULL).wait(180) == 0
    return network


@pytest.fixture(scope="package")
def s3(network, tmp_path_factory):
    """An S3 server, which runs a line of Python when it is called."""
    need("s3fs")
    return S3Server(network, tmp_path_factory.mktemp("s3"))


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"text": f"row {n} " * (n % 40 + 1)} for n in range(4000)])
