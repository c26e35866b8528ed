"""A network that has only loopback, for servers that would listen on, or call, other addresses."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.needs import missing

S3_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_EC2_METADATA_DISABLED": "true",
}
"""The environment of a client of `S3Server`."""


class Loopback:
    def __init__(self, holder, environment):
        self.enter = ["nsenter", f"--target={holder}", "--user", "--net", "--preserve-credentials"]
        self.environment = environment
        self._network = Path(f"/proc/{holder}/ns/net").readlink()

    def start(self, *command, **keywords):
        return subprocess.Popen(
            [*self.enter, *map(str, command)], env=self.environment, text=True, **keywords
        )

    def run(self, *command, status=0):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, err = process.communicate(timeout=600)
        assert status in (None, process.returncode), (out + err)[-4000:]
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def mixprep(self, *arguments, status=0):
        return self.run(sys.executable, "-m", "mixprep", *arguments, status=status)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._network:
                    found.append(process)
        return found


class S3Server:
    """SeaweedFS on a `Loopback` network, with the bucket `data`.

    Nobody may delete under `data/kept`, and the access key `reader` may not write.
    """

    def __init__(self, network, folder):
        if not shutil.which("weed"):
            missing("SeaweedFS")
        self.network, self.folder = network, folder
        users = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": "test"}], "actions": actions}
            for name, actions in (("test", ["Admin"]), ("reader", ["Read", "List"]))
        ]
        (folder / "users.json").write_text(json.dumps({"identities": users}))
        options = ["-ip=127.0.0.1", f"-dir={folder}", "-master.volumeSizeLimitMB=256", "-volume.max=60"]
        options += ["-volume.minFreeSpace=0", "-master.telemetry=false"]
        self._start("server", *options, "-filer")
        self.start_gateway()
        deny = {"Effect": "Deny", "Action": "s3:DeleteObject", "Resource": "arn:aws:s3:::data/kept/*"}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [deny | {"Principal": "*"}]})
        self(_ONCE_IT_IS_UP + f"fs.call_s3('put_bucket_policy', Bucket='data', Policy={policy!r})")

    def _start(self, *words):
        command = ["unshare", "--mount", "sh", "-c", _WITH_ITS_OWN_TMP, shutil.which("weed"), *words]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return self.network.start(*command, cwd=self.folder, **quiet)

    def start_gateway(self):
        """Starts the process that answers S3 requests. The objects outlive it."""
        words = ["-ip.bind=127.0.0.1", "-filer=127.0.0.1:8888", f"-config={self.folder}/users.json"]
        self._gateway = self._start("s3", *words)

    def kill_gateway(self):
        self._gateway.kill()
        self._gateway.wait()

    def __call__(self, code):
        """Runs Python in which `fs` is a client of the server, and returns its output."""
        return self.network.run(sys.executable, "-c", f"import s3fs\nfs = s3fs.S3FileSystem()\n{code}").stdout


# The parts of SeaweedFS talk through sockets in /tmp, where those of two servers would find each other. The
# program and the working folder may lie there too, and are kept within reach.
_WITH_ITS_OWN_TMP = """
exec 3<"$0" && mount -t tmpfs tmp /tmp && mkdir -p "$PWD" && mount --no-canonicalize --bind . "$PWD" &&
exec /proc/self/fd/3 "$@"
"""

_ONCE_IT_IS_UP = """
import time
for _ in range(100):
    try:
        fs.exists('data') or fs.mkdir('data')
        fs.pipe('data/up', b'1')
        break
    except Exception:
        time.sleep(0.5)
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


@contextmanager
def loopback(**environment):
    """Whatever was started in it is killed at the end."""
    alone = ["unshare", "--map-root-user", "--net"]
    if (
        not all(map(shutil.which, ["unshare", "nsenter", "ip"]))
        or subprocess.run([*alone, "true"]).returncode
    ):
        missing("network namespaces: unshare, nsenter and ip")
    command = [*alone, "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"up\n"
        network = Loopback(holder.pid, os.environ | {"HF_HUB_OFFLINE": "1"} | environment)
        try:
            yield network
        finally:
            for process in network.processes():
                with suppress(psutil.Error):
                    process.kill()
