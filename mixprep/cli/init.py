import shlex
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from mixprep.cli.command import Command, Dir, Result


@dataclass(frozen=True, kw_only=True)
class InitCommand(Command):
    """Write a starter config with sample data.

    Example: mixprep init demo
    """

    path: Dir = "."
    """The folder to write them in."""

    def run(self) -> Result:
        from mixprep.cli.starter import init

        return init(self.path)

    def show(self, result: Result, console: Console) -> None:
        config, out = (shlex.quote(str(Path(self.path, name))) for name in ("mixture.yaml", "prepared"))
        console.print(f"{result['path']} has mixture.yaml and its data. Next:\n")
        console.print(f"  mixprep mix {config} --out {out} --visualize")
