from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mixprep.cli.command import Command, Dir, Result
from mixprep.cli.display import NEWLINE, print_row, print_summary, print_table, printable
from mixprep.inspecting.numbers import count_of, percent

if TYPE_CHECKING:
    from rich.console import Console

_FINDINGS = {
    "nothing_trained": "nothing trained",
    "doubled_bos": "doubled BOS",
    "doubled_eos": "doubled EOS",
    "lost_end_marker": "lost end marker",
    "quoted_control_tokens": "quoted control tokens",
}


@dataclass(frozen=True, kw_only=True)
class InspectCommand(Command):
    """Show a dataset's counts and audit it by source, or show one row or one step."""

    path: Dir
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
    if result["mixture"]:
        for split in result["splits"]:
            entries = {entry["source"]: entry for entry in result["audit"] if entry["split"] == split}
            _print_entries(console, f"Audit of {split}", "source", entries)
    else:
        _print_entries(console, "Audit", "split", {entry["split"]: entry for entry in result["audit"]})


def _print_entries(console: "Console", title: str, what: str, entries: dict[str, Result]) -> None:
    if not entries:
        return
    console.print(f"\n{title}", style="bold")
    cells = {name: _cells(entry) for name, entry in entries.items()}
    print_table(
        console, [what, *next(iter(cells.values()))], [[name, *row.values()] for name, row in cells.items()]
    )
    for name, entry in entries.items():
        if found := _findings(entry):
            console.print(printable(f"{name} - {'; '.join(found)}"), style="yellow")
    clean = [
        label for key, label in _FINDINGS.items() if all(entry.get(key) == 0 for entry in entries.values())
    ]
    if clean and all("tokens" in entry for entry in entries.values()):
        console.print(f"no row has: {', '.join(clean)}", style="green")


def _findings(entry: Result) -> list[str]:
    from mixprep.inspecting.audit import MEASURED

    # What was counted while tokenizing covers a whole source, also rows that a mixture doesn't take.
    found = [
        f"{label}: {count_of(entry[key], 'row')}"
        + ("" if key in MEASURED else f" of {entry['rows_read']:,} read")
        for key, label in _FINDINGS.items()
        if entry.get(key)
    ]
    return found + [f"dropped as {reason}: {count:,}" for reason, count in (entry["dropped"] or {}).items()]


def _cells(entry: Result) -> dict[str, Any]:
    cells = {"rows": entry["rows"]}
    if "tokens" in entry:
        share = entry["trained_share"]
        cells |= {"tokens": entry["tokens"], "trained": "-" if share is None else percent(share)}
    return cells | {"dropped": "-" if entry["dropped"] is None else sum(entry["dropped"].values())}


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
