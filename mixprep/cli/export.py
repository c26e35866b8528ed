from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mixprep.cli.command import Command, Dir, Result
from mixprep.cli.display import print_table, printable
from mixprep.exporting.options import ExportOptions
from mixprep.progress import human_bytes
from mixprep.running.options import RunOptions

if TYPE_CHECKING:
    from rich.console import Console


@dataclass(frozen=True, kw_only=True)
class ExportCommand(Command):
    """Write a dataset's rows, or an index's packs, as Parquet, JSON Lines or Megatron files."""

    path: Dir
    """A prepared dataset."""
    out: str
    """The folder to write."""
    options: ExportOptions = field(default_factory=ExportOptions)
    running: RunOptions = field(default_factory=RunOptions)

    def run(self) -> Result:
        from mixprep.exporting.run import export

        return export(self.path, self.out, self.options, self.running)

    def show(self, result: Result, console: "Console") -> None:
        path, splits = printable(result["path"]), result["splits"]
        console.print(path if result["changed"] else f"{path} is up to date", style="bold")
        print_table(
            console,
            ["split", "packs" if result["index"] else "rows", "tokens", "files", "size"],
            [
                [name, split["rows"], split["tokens"], len(split["files"]), human_bytes(split["bytes"])]
                for name, split in splits.items()
            ],
        )
        if result["format"] == "megatron":
            for name, split in splits.items():
                prefixes = [f"{path}/{file[:-4]}" for file in split["files"] if file.endswith(".bin")]
                console.print(f"Data path of {name}: {' '.join(prefixes)}")
        else:
            console.print(f"Open it with datasets.load_dataset({path!r})")
        if result["trl"]:
            settings = ", ".join(f"{key}={value}" for key, value in result["trl"].items())
            risk = "lose the borders within packs" if result["index"] else "cut long rows"
            console.print(f"Give TRL's config {settings}, or it will {risk}.")
