import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.factories import write_jsonl
from tests.loopback import loopback, wait_until
from tests.needs import missing, need


@pytest.fixture(scope="module")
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
            AWS_ACCESS_KEY_ID="test",
            AWS_SECRET_ACCESS_KEY="test",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_ENDPOINT_URL="http://127.0.0.1:8333",
        ) as made:
            yield made


@pytest.fixture(scope="module")
def cluster(network):
    """A Ray cluster of two nodes with one CPU each."""
    need("ray")
    start = [Path(sys.executable).with_name("ray"), "start", "--node-ip-address=127.0.0.1", "--num-cpus=1"]
    start += ["--object-store-memory=200000000", "--disable-usage-stats"]
    for role in (["--head", "--include-dashboard=false"], ["--address=127.0.0.1:6379"]):
        assert network.start(*start, *role, stdout=subprocess.DEVNULL).wait(180) == 0
    return network


@pytest.fixture(scope="module")
def s3(network, tmp_path_factory):
    """Runs a line of Python in which `fs` is an S3 server with the bucket `data`, and returns its output."""
    need("s3fs")
    if not shutil.which("weed"):
        missing("SeaweedFS")
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    options = ["-ip=127.0.0.1", f"-dir={folder}", "-master.volumeSizeLimitMB=64", "-volume.max=20"]
    options += ["-volume.minFreeSpace=0", "-master.telemetry=false", "-s3", f"-s3.config={folder}/users.json"]
    network.start("weed", "server", *options, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def call(code, status=0):
        return network.run(
            sys.executable, "-c", f"import s3fs; fs = s3fs.S3FileSystem(); {code}", status=status
        )

    wait_until(
        lambda: not call("fs.exists('data') or fs.mkdir('data'); fs.pipe('data/up', b'1')", None).returncode
    )
    return lambda code: call(code).stdout


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"text": f"row {n} " * (n % 40 + 1)} for n in range(4000)])
