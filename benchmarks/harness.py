"""Runs commands as whole processes, and measures their time and memory."""

import compileall
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("MIXPREP_TEST_DATA", "."), "data")
MIXPREP = [sys.executable, "-m", "mixprep"]
TURNS = 7
LARGE_TOKENIZERS = Path(os.environ.get("MIXPREP_BENCH_TOKENIZERS", Path(sys.prefix, "tokenizers")))
TOKENIZERS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    **{name: str(LARGE_TOKENIZERS / name) for name in ("llama3", "qwen3", "mistral")},
}

# pip has compiled the baselines, and doesn't compile an editable install.
compileall.compile_dir(ROOT / "mixprep", quiet=1)


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak: int
    """The most resident bytes, summed over the process and its children, sampled 20 times a second."""
    peak_unmapped: int
    """The same, less the pages of mapped files."""
    out: str
    err: str
    cpu_seconds: float
    """Those of the process and of the children that it waited for."""
    spread: str = ""

    def __str__(self) -> str:
        memory = f"peak {self.peak / 1e6:,.0f} MB ({self.peak_unmapped / 1e6:,.0f} MB without mapped files)"
        return f"{self.seconds:.2f} s{self.spread}, {memory}"


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure(*command: object, statuses: Container[int] = (0,), cached: bool = False) -> Measure:
    """Raises unless the command exits with one of `statuses`.

    It finds no part or hash of an earlier command in the cache, unless that is asked for with `cached`.
    """
    if not cached and "MIXPREP_CACHE" in os.environ:
        shutil.rmtree(Path(os.environ["MIXPREP_CACHE"], "sources"), ignore_errors=True)
    environment = os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    peaks, ended = [0, 0], threading.Event()

    def watch(root: psutil.Process) -> None:
        family, ticks = [root], 0
        while not ended.wait(0.05):
            with suppress(psutil.Error):
                # Finding the children costs far more than reading their memory.
                if ticks % 5 == 0:
                    family = [root, *root.children(recursive=True)]
            ticks, memory = ticks + 1, []
            for process in family:
                with suppress(psutil.Error):
                    memory.append(process.memory_info())
            peaks[0] = max(peaks[0], sum(m.rss for m in memory))
            peaks[1] = max(peaks[1], sum(m.rss - getattr(m, "shared", 0) for m in memory))

    # The previous command's unwritten pages must not slow this one.
    os.sync()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started, cpu_before = time.perf_counter(), _children_cpu_seconds()
        child = psutil.Popen([str(word) for word in command], stdout=out, stderr=err, env=environment)
        watcher = threading.Thread(target=watch, args=[child])
        watcher.start()
        status = child.wait()
        seconds, cpu_seconds = time.perf_counter() - started, _children_cpu_seconds() - cpu_before
        ended.set()
        watcher.join()
        out.seek(0)
        err.seek(0)
        if status not in statuses:
            print(err.read()[-4000:], file=sys.stderr)
            raise subprocess.CalledProcessError(status, str(command))
        return Measure(seconds, peaks[0], peaks[1], out.read(), err.read(), cpu_seconds)


def in_turns(commands: Sequence[Sequence[object]], out: Path, turns: int = TURNS) -> list[Measure]:
    """Each command's median time and highest memory, for runs so short that noise would decide one.

    Each run finds the folder `out` empty.
    """
    found: list[list[Measure]] = [[] for _ in commands]
    for _ in range(turns):
        for command, runs in zip(commands, found, strict=True):
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            runs.append(measure(*command))
    return [_typical(sorted(runs, key=lambda run: run.seconds)) for runs in found]


def _typical(runs: list[Measure]) -> Measure:
    return replace(
        runs[len(runs) // 2],
        peak=max(run.peak for run in runs),
        peak_unmapped=max(run.peak_unmapped for run in runs),
        spread=f" (median of {len(runs)}, from {runs[0].seconds:.2f} to {runs[-1].seconds:.2f})",
    )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, which also holds mixprep's cache."""
    with tempfile.TemporaryDirectory() as name:
        os.environ["MIXPREP_CACHE"] = str(Path(name) / "cache")
        yield Path(name)


def warm_tokenizer(name: str, folder: Path) -> Path:
    """Puts a tokenizer in mixprep's cache, and returns a local folder with it that both sides load."""
    out = folder / f"warm-{name}"
    if not out.exists():
        (folder / "warm.txt").write_text("Hello")
        first = measure(
            *MIXPREP, "tokenize", folder / "warm.txt", "--out", out, "--tokenizer", TOKENIZERS[name]
        )
        print(f"{name}, first use, on one word: {first}", flush=True)
        if not Path(TOKENIZERS[name]).is_dir():
            measure(
                *MIXPREP,
                "tokenize",
                folder / "warm.txt",
                "--out",
                folder / f"again-{name}",
                "--tokenizer",
                out,
            )
    return Path(TOKENIZERS[name]) if Path(TOKENIZERS[name]).is_dir() else out / "tokenizer"


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def verdict(what: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    """Prints a figure beside its target, if it has one, and returns whether it meets it."""
    if at_least is None and at_most is None:
        print(f"{what}: {value:.2f}", flush=True)
        return True
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    print(f"{what}: {value:.2f} (target: {target}; {'met' if met else 'MISSED'})", flush=True)
    return met


def prose() -> bytes:
    """52 MB of English prose, as JSON Lines."""
    import pyarrow as pa

    return pa.input_stream(DATA / "prose.jsonl.zst").read()
