from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import tyro

from mixprep.cli.command import Command, Result
from mixprep.cli.rows import NEWLINE, print_row
from mixprep.cli.tables import print_summary, print_table
from mixprep.inspecting.numbers import count_of, percent

if TYPE_CHECKING:
    from rich.console import Console

_COUNTED = {
    "nothing_trained": "nothing\ntrained",
    "lost_end_marker": "lost end\nmarker",
    "doubled_bos": "doubled\nBOS",
    "doubled_eos": "doubled\nEOS",
    "quoted_control_tokens": "quoted\ncontrol",
}


@dataclass(frozen=True, kw_only=True)
class Inspect(Command):
    """Show a dataset's counts and audit it by source, or show one row or one step."""

    path: tyro.conf.Positional[str]
    """A prepared dataset or a mixture."""
    split: str | None = None
    """Only this split. A row or a step comes from train by default."""
    row: int | None = None
    """Show this row, counted from 0, with its trained tokens marked and where it came from."""
    step: int | None = None
    """Show what this step of an index trains on, counted from 1."""
    index: str = "default"
    """The index that --step looks in."""

    def run(self) -> Result:
        from mixprep.inspecting.run import inspect

        return inspect(self.path, split=self.split, row=self.row, step=self.step, index=self.index)

    def show(self, result: Result, console: "Console") -> None:
        if self.row is not None:
            print_row(console, result)
        elif self.step is not None:
            _print_step(console, result)
        else:
            print_summary(console, result)
            _print_shares(console, result)
            _print_audit(console, result)
            _print_indexes(console, result["indexes"])


def _print_shares(console: "Console", result: Result) -> None:
    if mixture := result["mixture"]:
        unit = mixture["unit"]
        console.print(f"\nShares of train, in {unit.replace('_', ' ')}", style="bold")
        rows = [
            [
                s["name"],
                s["amount"],
                percent(s["requested_share"]),
                percent(s["shares"][unit]),
                f"{s['epochs']:,.2f}",
            ]
            for s in mixture["sources"]
        ]
        print_table(console, ["source", "amount", "requested", "achieved", "epochs"], rows)


def _print_audit(console: "Console", result: Result) -> None:
    from mixprep.cli.display import printable

    def cells(entry: Result) -> list[Any]:
        dropped = "-" if entry["dropped"] is None else sum(entry["dropped"].values())
        if result["kind"] == "raw":
            return [entry["rows"], dropped]
        share = "-" if entry["trained_share"] is None else percent(entry["trained_share"])
        return [
            entry["rows"],
            share,
            *("-" if entry[key] is None else entry[key] for key in _COUNTED),
            dropped,
        ]

    header = ["rows", *([] if result["kind"] == "raw" else ["trained\nshare", *_COUNTED.values()]), "dropped"]
    if not result["mixture"]:
        if result["kind"] != "raw" and result["audit"]:
            console.print("\nAudit", style="bold")
            print_table(console, ["split", *header], [[e["split"], *cells(e)] for e in result["audit"]])
        return
    for split in result["splits"]:
        entries = [entry for entry in result["audit"] if entry["split"] == split]
        console.print(f"\nAudit of {split}", style="bold")
        print_table(console, ["source", *header], [[entry["source"], *cells(entry)] for entry in entries])
        for entry in entries:
            if reasons := ", ".join(f"{n:,} {reason}" for reason, n in (entry["dropped"] or {}).items()):
                console.print(printable(f"{entry['source']} dropped: {reasons}"))


def _print_indexes(console: "Console", indexes: Result) -> None:
    rows = [
        [name, index["options"]["strategy"], index["options"]["batch_size"], split, steps]
        for name, index in indexes.items()
        for split, steps in index["steps"].items()
    ]
    if rows:
        console.print("\nIndexes", style="bold")
        print_table(console, ["index", "strategy", "batch size", "split", "steps"], rows)


def _print_step(console: "Console", step: Result) -> None:
    from rich.cells import cell_len

    from mixprep.cli.display import printable

    entries = step["entries"]
    place = f"{step['split']}, index {step['index']}, epoch {step['epoch']}, stage {step['stage']}"
    console.print(f"step {step['step']:,} of {step['steps']:,} ({place})", style="bold")
    console.print(f"{count_of(len(entries), 'row')}, {count_of(step['step_tokens'], 'trained token')}")
    if step["sources"]:
        console.print(printable(", ".join(f"{name}: {count:,}" for name, count in step["sources"].items())))
    keys = [key for key in ("source", "pack", "bin", "start", "length") if key in entries[0]]
    # Row numbers have no separators, so that they can be pasted after --row.
    lines = [["row", *keys], *([printable(str(entry[key])) for key in ("row", *keys)] for entry in entries)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    texts = ["trained text starts", *(printable(entry["text"]).replace("\n", NEWLINE) for entry in entries)]
    for number, (line, text) in enumerate(zip(lines, texts, strict=True)):
        cells = [" " * (width - cell_len(cell)) + cell for cell, width in zip(line, widths, strict=True)]
        style = None if number else "bold"
        console.print(
            "  ".join([*cells, text]), style=style, soft_wrap=False, no_wrap=True, overflow="ellipsis"
        )
