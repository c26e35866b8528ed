from dataclasses import dataclass
from typing import Annotated

from rich.console import Console
from tyro.conf import Positional, arg

from mixprep.cli.command import Command, Result
from mixprep.cli.display import print_table
from mixprep.inspecting.numbers import percent


@dataclass(frozen=True, kw_only=True)
class DiffCommand(Command):
    """Show what changed between two datasets: options, tokenizer, shares, lengths and rows.

    Example: mixprep diff s3://my-bucket/last-week prepared
    """

    a: Positional[Annotated[str, arg(metavar="A")]]
    """The older dataset: a folder or a URL."""
    b: Positional[Annotated[str, arg(metavar="B")]]
    """The newer one."""

    def run(self) -> Result:
        from mixprep.inspecting.diff import diff

        return diff(self.a, self.b)

    def show(self, result: Result, console: Console) -> None:
        for side in "ab":
            console.print(f"{side.upper()}: {result[side]['path']} (identity {result[side]['identity']})")
        for topic in ("options", "tokenizer"):
            if result[topic]:
                console.print(f"\n{topic}", style="bold")
            for phrase in result[topic]:
                console.print(f"  {phrase}")
        if result["same"]:
            console.print("\nBoth have the same rows, in the same order.", style="bold")
            return
        for name, split in result["splits"].items():
            console.print()
            entries = [*split["sources"].items(), ("all", split)]
            header = [name, "rows", "kept", "added", "removed", "share", "tokens", "median length", "longest"]
            print_table(console, header, [_line(source, entry) for source, entry in entries])
        if not result["added"] and not result["removed"]:
            console.print(
                "\nBoth have the same rows. Their order, or their other columns, differ.", style="bold"
            )


def _line(name: str, entry: Result) -> list[str | int]:
    sides = entry["a"], entry["b"]
    return [
        name,
        _change(*(f"{side['rows']:,}" for side in sides)),
        *(entry[key] or "" for key in ("kept", "added", "removed")),
        _change(*(percent(side["share"]) for side in sides)),
        _change(*(f"{side['tokens']:,}" for side in sides)),
        *(
            _change(*(f"{side['length'][key]:,}" if side["length"] else "-" for side in sides))
            for key in ("p50", "max")
        ),
    ]


def _change(before: str, after: str) -> str:
    return before if before == after else f"{before} → {after}"
