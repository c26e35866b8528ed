"""A network that has only loopback, for servers that would listen on, or call, other addresses."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.needs import missing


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
