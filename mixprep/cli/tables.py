"""Tables that several commands print."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mixprep.cli.command import Result
from mixprep.cli.display import printable

if TYPE_CHECKING:
    from rich.console import Console


def print_table(console: "Console", header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """The first column is aligned left and the others right. Whole numbers get separators."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else printable(str(cell))) for cell in row))
    console.print(table, soft_wrap=False)


def print_summary(console: "Console", summary: Result) -> None:
    """Prints what `store.summary.summarize` gives, with a column for each split."""
    splits = summary["splits"]
    facts = [f"{key} {summary[key]}" for key in ("recipe", "tokenizer", "encoder") if summary.get(key)]
    console.print(summary["path"], style="bold")
    console.print(", ".join([*facts, f"identity {summary['identity']}"]))
    lines: dict[str, list[Any]] = {"rows read": [split["rows_read"] for split in splits.values()]}
    for group, prefix in (("dropped", "dropped: "), ("counts", "")):
        for name in sorted({name for split in splits.values() for name in split[group]}):
            lines[prefix + name.replace("_", " ")] = [split[group].get(name, 0) for split in splits.values()]
    lines["rows kept"] = [split["rows"] for split in splits.values()]
    if summary["kind"] != "raw":
        lines["tokens"] = [split["tokens"] for split in splits.values()]
        lines["trained tokens"] = [split["trained_tokens"] for split in splits.values()]
    if any("length" in split for split in splits.values()):
        for name in ("min", "p50", "p90", "p99", "max"):
            lines[f"length {name}"] = [split.get("length", {}).get(name, "") for split in splits.values()]
    print_table(console, ["", *splits], [[name, *cells] for name, cells in lines.items()])
