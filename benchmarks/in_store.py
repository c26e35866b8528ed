"""Runs commands against SeaweedFS on loopback, and counts what each of their processes asks of it."""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from harness import MIXPREP, ROOT

sys.path.append(str(ROOT))
from tests.loopback import S3_SETTINGS, S3Server, loopback


@dataclass
class Usage:
    seconds: float = 0
    cpu_seconds: float = 0
    """Of the command and its workers."""
    server_seconds: float = 0
    requests: Counter[str] = field(default_factory=Counter)
    read: int = 0
    read_by_driver: int = 0
    written: int = 0
    disk: int = 0
    """The most bytes in the cache and in temporary files."""
    driver_memory: int = 0
    worker_memory: int = 0
    """The most resident bytes of any one worker, with the pages of mapped files."""
    out: str = ""

    def __str__(self) -> str:
        requests = ", ".join(f"{count:,} {name}" for name, count in self.requests.most_common())
        return (
            f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU and {self.server_seconds:.1f} in the "
            f"server; read {self.read / 1e6:,.1f} MB "
            f"({self.read_by_driver / 1e6:,.1f} by the driver), wrote {self.written / 1e6:,.0f} MB; "
            f"disk {self.disk / 1e6:,.0f} MB; memory of the driver {self.driver_memory / 1e6:,.0f} MB, of a "
            f"worker {self.worker_memory / 1e6:,.0f} MB; {self.requests.total():,} requests ({requests})"
        )


@dataclass(frozen=True)
class Store:
    server: S3Server
    folder: Path

    def upload(self, folder: Path, url: str) -> None:
        self.server(f"fs.put('{folder}', '{url}', recursive=True, batch_size=8)")

    def mixprep(self, *words: object, machine: Path, tree: Path = ROOT, delay: float = 0) -> Usage:
        """Runs the mixprep in `tree`. `machine` is the folder for its cache and its temporary files."""
        log, usage = self.folder / "requests.log", Usage()
        log.write_text("")
        machine.mkdir(exist_ok=True)
        settings = {
            "PYTHONPATH": f"{tree}:{Path(__file__).resolve().with_name('counting')}",
            "MIXPREP_CACHE": machine / "cache",
            "TMPDIR": machine,
            "REQUEST_LOG": log,
            "REQUEST_DELAY": delay,
        }
        command = ["env", *(f"{name}={value}" for name, value in settings.items()), *MIXPREP, *words]
        os.sync()
        server = self.server.network.processes()
        usage.server_seconds = -sum(sum(each.cpu_times()[:2]) for each in server)
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            started, before = time.perf_counter(), os.times()
            child = self.server.network.start(*command, stdout=out, stderr=err, cwd=self.folder)
            disk_is_due = started
            while child.poll() is None:
                with suppress(psutil.Error, OSError):
                    family = _watch_memory(psutil.Process(child.pid), usage)
                    if (now := time.perf_counter()) > disk_is_due:
                        usage.disk = max(usage.disk, _disk_used(machine, family))
                        # Walking a large cache must not slow the command.
                        disk_is_due = now + 50 * (time.perf_counter() - now)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.1)
            usage.seconds, after = time.perf_counter() - started, os.times()
            usage.cpu_seconds = sum(after[2:4]) - sum(before[2:4])
            out.seek(0)
            err.seek(0)
            if child.returncode:
                sys.exit(err.read()[-4000:])
            usage.out = out.read()
        usage.server_seconds += sum(sum(each.cpu_times()[:2]) for each in server)
        usage.disk = max(usage.disk, _disk_used(machine, []))
        for process, operation, read, written in map(str.split, log.read_text().splitlines()):
            usage.requests[operation] += 1
            usage.read += int(read)
            usage.read_by_driver += int(read) if int(process) == child.pid else 0
            usage.written += int(written)
        return usage


def _watch_memory(driver: psutil.Process, usage: Usage) -> list[psutil.Process]:
    workers = driver.children(recursive=True)
    usage.driver_memory = max(usage.driver_memory, _peak(driver))
    usage.worker_memory = max([usage.worker_memory, *map(_peak, workers)])
    return [driver, *workers]


def _peak(process: psutil.Process) -> int:
    """The kernel's own high-water mark, which misses no peak between two looks."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def _disk_used(folder: Path, processes: list[psutil.Process]) -> int:
    """The files in `folder`, and those that these processes have open there with no name."""
    sizes = {}
    opened = [path for each in processes for path in Path(f"/proc/{each.pid}/fd").iterdir()]
    for path in [*folder.rglob("*"), *opened]:
        with suppress(OSError):
            if path.is_file() and (not path.is_symlink() or path.readlink().is_relative_to(folder)):
                sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values())


@contextmanager
def store() -> Iterator[Store]:
    with tempfile.TemporaryDirectory() as name, loopback(**S3_SETTINGS) as network:
        (data := Path(name, "s3")).mkdir()
        yield Store(S3Server(network, data), Path(name))
