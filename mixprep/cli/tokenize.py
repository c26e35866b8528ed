"""`mixprep tokenize`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, arg

from mixprep.cli.command import Command, Result
from mixprep.cli.display import print_columns, print_row, print_summary
from mixprep.errors import OptionError
from mixprep.running.options import RunOptions
from mixprep.tokenizing.options import TokenizeOptions

if TYPE_CHECKING:
    from rich.console import Console


@dataclass(frozen=True, kw_only=True)
class TokenizeCommand(Command):
    """Turn raw files into a prepared dataset.

    Example: mixprep tokenize chats.jsonl --tokenizer Qwen/Qwen3-0.6B --max-length 4K --out chats
    """

    inputs: Positional[Annotated[tuple[str, ...], arg(metavar="INPUT")]]
    """Files, folders, globs, URLs, Hub datasets (ID[:CONFIG][@REVISION]) or - for standard input.
    SPLIT=INPUT names a split."""
    out: str | None = None
    """The folder or URL to write."""
    preview: int | None = None
    """Show this many rows, token by token, and write nothing."""
    tokenizing: TokenizeOptions
    running: RunOptions = field(default_factory=RunOptions)

    def run(self) -> Result:
        if self.preview is not None:
            from mixprep.inspecting.preview import preview

            return dict(preview(self.inputs, self.tokenizing, self.preview))
        if not self.out:
            raise OptionError("--out is missing. Give the folder to write, or --preview N to write nothing.")
        from mixprep.tokenizing.run import tokenize

        return dict(tokenize(self.inputs, self.out, self.tokenizing, self.running))

    def show(self, result: Result, console: "Console") -> None:
        if self.preview is None:
            print_summary(console, result)
            return
        print_columns(console, result)
        for row in result["rows"]:
            print_row(console, row)
