"""Notes, warnings and progress on stderr: live on a terminal, plain lines elsewhere."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.text import Text

from mixprep import progress
from mixprep.progress import Advance, human_bytes

_SECONDS_BETWEEN_LINES = 5


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def printable(text: str) -> str:
    """`text` with the characters that would steer a terminal, or can't be written, spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


class Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.console = make_console(stderr=True)
        self.warnings: list[str] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        level = progress.log.level
        progress.log.addHandler(self)
        progress.log.setLevel(logging.INFO)
        progress.display = self._track
        try:
            yield
        finally:
            progress.display = None
            progress.log.setLevel(level)
            progress.log.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.warnings.append(record.getMessage())
            self.say("warning: ", "yellow", record.getMessage())
        else:
            self.say("", "", record.getMessage())

    def say(self, label: str, style: str, message: str) -> None:
        self.console.print(Text.assemble((label, style), printable(message)))

    @contextmanager
    def _track(self, what: str, total: int | None, unit: str) -> Iterator[Advance]:
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn(what, markup=False), BarColumn(), TextColumn("{task.description}", markup=False)
        live = self.console.is_terminal
        bar = Progress(*columns, console=self.console, transient=True, disable=not live)
        task = bar.add_task("", total=total)
        done, started = 0, time.monotonic()
        printed = started

        def advance(amount: int) -> None:
            nonlocal done, printed
            done, now = done + amount, time.monotonic()
            status = _status(done, total, unit, now - started)
            bar.update(task, completed=done, description=status)
            if not live and now - printed >= _SECONDS_BETWEEN_LINES:
                printed = now
                self.say("", "", f"{what}: {status}")

        if live:
            bar.start()
        try:
            yield advance
        finally:
            if live:
                bar.stop()
        if time.monotonic() - started >= 1:
            self.say("", "", f"{what}: {_status(done, None, unit, time.monotonic() - started)}")


def _status(done: int, total: int | None, unit: str, seconds: float) -> str:
    def amount(value: float) -> str:
        return human_bytes(value) if unit == "bytes" else f"{value:,.0f} {unit}"

    rate = done / max(seconds, 1e-6)
    if not total or not done:
        return f"{amount(done)} in {seconds:.1f} s, {amount(rate)}/s"
    left = timedelta(seconds=round(max(total - done, 0) / rate))
    return f"{amount(done)} of {amount(total)}, {amount(rate)}/s, {left} left"
