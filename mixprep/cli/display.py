"""The terminal: notes, warnings and progress on stderr; tables and rows on stdout."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from mixprep import progress
from mixprep.cli.command import Result
from mixprep.progress import Advance, human_bytes

if TYPE_CHECKING:
    from mixprep.dataset.kinds import RowKind

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_FRAMES = 5, 0.1
_ShowProgress = Callable[[int, str], None]

OPEN, CLOSE, NEWLINE = "⟦", "⟧", "↵"
# Neighbouring tokens take turns, so that their borders show.
_STYLES = {True: ("black on color(157)", "black on color(114)"), False: ("not dim", "dim")}
_MOST_CHARACTERS = 100
_MOST_COLUMNS = 30


class _EscapingConsole(Console):
    """Spells out whatever would steer the terminal, in all that is printed. Names come from anywhere."""

    def render_str(self, text: str, **keywords: Any) -> Text:
        # Before the layout, so that a table measures what it will show.
        return super().render_str(printable(text), **keywords)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))


def make_console(*, stderr: bool = False) -> Console:
    console = _EscapingConsole(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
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
        self.console.print(Text(label, style), message, sep="")

    @contextmanager
    def _track(self, what: str, total: int | None, unit: str) -> Iterator[Advance]:
        done, started = 0, time.monotonic()
        shown = started
        live = self.console.is_terminal

        def advance(amount: int) -> None:
            nonlocal done, shown
            done, now = done + amount, time.monotonic()
            if now - shown >= (_SECONDS_BETWEEN_FRAMES if live else _SECONDS_BETWEEN_LINES):
                shown = now
                show(done, _status(done, total, unit, now - started))

        with self._bar(what, total) if live else self._lines(what) as show:
            yield advance
        if time.monotonic() - started >= 1:
            self.say("", "", f"{what}: {_status(done, None, unit, time.monotonic() - started)}")

    @contextmanager
    def _bar(self, what: str, total: int | None) -> Iterator[_ShowProgress]:
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn(what, markup=False), BarColumn(), TextColumn("{task.description}", markup=False)
        # Refreshing by itself takes a thread, and a process with threads can't fork.
        with Progress(*columns, console=self.console, transient=True, auto_refresh=False) as bar:
            task = bar.add_task("", total=total)
            yield lambda done, status: bar.update(task, completed=done, description=status, refresh=True)

    @contextmanager
    def _lines(self, what: str) -> Iterator[_ShowProgress]:
        yield lambda done, status: self.say("", "", f"{what}: {status}")


def _status(done: int, total: int | None, unit: str, seconds: float) -> str:
    def amount(value: float) -> str:
        return human_bytes(value) if unit == "bytes" else f"{value:,.0f} {unit}"

    rate = done / max(seconds, 1e-6)
    if not total or not done:
        return f"{amount(done)} in {seconds:.1f} s, {amount(rate)}/s"
    left = timedelta(seconds=round(max(total - done, 0) / rate))
    return f"{amount(done)} of {amount(total)}, {amount(rate)}/s, {left} left"


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """The first column is aligned left and the others right. Whole numbers get separators."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, name in enumerate(header):
        table.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    console.print(table, soft_wrap=False)


def result_kind(result: Result) -> "RowKind":
    # Imported here, since it brings NumPy and Arrow, which `--help` does without.
    from mixprep.dataset.kinds import KINDS

    return KINDS[result["kind"]]


def unused_columns(result: Result, source: str, unread: Iterable[str]) -> list[str]:
    """Those unread columns of a mixture's source that are neither stored nor used to group its rows."""
    used = {*result.get("kept_columns", ()), *result.get("grouped_by", {}).get(source, ())}
    return [name for name in unread if name not in used]


def print_columns(console: Console, result: Result) -> None:
    """The input's columns that were read, each after its role if that has another name, and the others."""
    columns, kept = result["columns"], result.get("kept_columns", [])
    lost = [name for name in columns["unread"] if name not in kept]
    read = [role if role == column else f"{role} ({column})" for role, column in columns["read"].items()]
    for label, names in (("read", read), ("kept but unread", kept), ("unread", lost)):
        more = f" and {len(names) - _MOST_COLUMNS:,} more" if len(names) > _MOST_COLUMNS else ""
        if names:
            console.print(f"{label}: {', '.join(names[:_MOST_COLUMNS])}{more}")


def print_summary(console: Console, summary: Result) -> None:
    """Prints a dataset's `Summary`, with a column for each split."""
    splits = summary["splits"]
    facts = [f"{key} {summary[key]}" for key in ("recipe", "tokenizer", "encoder") if summary.get(key)]
    console.print(summary["path"], style="bold")
    console.print(", ".join([*facts, f"identity {summary['identity']}"]))
    if "columns" in summary:
        print_columns(console, summary)
    # What became of the rows that a mixture's sources read is counted by source, and not by split.
    is_mixture = bool(summary.get("mixture")) or not summary["recipe"]
    lines: dict[str, list[Any]] = {}
    if not is_mixture:
        lines["rows read"] = [split["rows_read"] for split in splits.values()]
    for group, prefix in (("dropped", "dropped: "), ("counts", "")):
        for name in sorted({name for split in splits.values() for name in split[group]}):
            lines[prefix + name.replace("_", " ")] = [split[group].get(name, 0) for split in splits.values()]
    lines["rows" if is_mixture else "rows kept"] = [split["rows"] for split in splits.values()]
    if result_kind(summary).has_tokens:
        lines["tokens"] = [split["tokens"] for split in splits.values()]
        lines["trained tokens"] = [split["trained_tokens"] for split in splits.values()]
    if any("length" in split for split in splits.values()):
        for name in ("min", "p50", "p90", "p99", "max"):
            lines[f"length {name}"] = [split.get("length", {}).get(name, "") for split in splits.values()]
    print_table(console, ["", *splits], [[name, *cells] for name, cells in lines.items()])


def print_row(console: Console, row: Result) -> None:
    """Prints a `RowDescription`, with its trained tokens coloured and marked."""
    console.print(row["origin"], style="bold")
    for name, side in row["sides"].items():
        label = "" if name == "input" else f"{name}: "
        trained = sum(side["trained"])
        console.print(f"{label}{len(side['ids']):,} tokens, {trained:,} {OPEN}trained{CLOSE}", style="cyan")
        console.print(_tokens(side))
        console.print()
    for name, value in row["columns"].items():
        text = json.dumps(value, ensure_ascii=False)
        if row["sides"] and len(text) > _MOST_CHARACTERS:
            size = f" ({len(value):,} entries)" if isinstance(value, list) else ""
            text = f"{text[:_MOST_CHARACTERS]}…{size}"
        console.print(f"{name}: {text}")


def _tokens(side: Result) -> Text:
    line = Text()
    for trained, positions in groupby(range(len(side["ids"])), side["trained"].__getitem__):
        line.append(OPEN if trained else "", "bold green")
        for position in positions:
            style = _STYLES[trained][position % 2]
            if side["control"][position]:
                style += " bold"
            line.append(printable(side["texts"][position]).replace("\n", f"{NEWLINE}\n"), style)
        line.append(CLOSE if trained else "", "bold green")
    return line
