"""Printing one row, with its trained tokens coloured and marked."""

import json
from itertools import groupby
from typing import TYPE_CHECKING, Any

from mixprep.cli.command import Result
from mixprep.cli.display import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

OPEN, CLOSE, NEWLINE = "⟦", "⟧", "↵"
# Neighbouring tokens take turns, so that their borders show.
_STYLES = {True: ("black on color(157)", "black on color(114)"), False: ("not dim", "dim")}
_MOST_CHARACTERS = 100


def print_row(console: "Console", row: Result) -> None:
    """Prints what `inspecting.rows.describe_row` gives."""
    console.print(printable(row["origin"]), style="bold")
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
        console.print(printable(f"{name}: {text}"))


def _tokens(side: dict[str, Any]) -> "Text":
    from rich.text import Text

    line = Text()
    for trained, positions in groupby(range(len(side["ids"])), side["trained"].__getitem__):
        line.append(OPEN * trained, "bold green")
        for position in positions:
            style = _STYLES[trained][position % 2] + " bold" * side["control"][position]
            line.append(printable(side["texts"][position]).replace("\n", f"{NEWLINE}\n"), style)
        line.append(CLOSE * trained, "bold green")
    return line
