"""`mixprep tokenize`."""

from dataclasses import dataclass, field
from typing import Annotated

from rich.console import Console
from tyro.conf import Positional, arg

from mixprep.cli.command import Command, Result
from mixprep.cli.display import print_columns, print_row, print_summary
from mixprep.errors import OptionError
from mixprep.inputs.options import ReadOptions
from mixprep.recipes.options import CandidateOptions, ChatOptions, PromptOptions, TextOptions, TldrOptions
from mixprep.running.options import RunOptions
from mixprep.tokenizing.options import CommonOptions, EncoderOptions, RowOptions, TokenizeOptions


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
    common: CommonOptions
    running: RunOptions = field(default_factory=RunOptions)
    row: RowOptions = field(default_factory=RowOptions)
    prompt: PromptOptions = field(default_factory=PromptOptions)
    candidate: CandidateOptions = field(default_factory=CandidateOptions)
    chat: ChatOptions = field(default_factory=ChatOptions)
    text: TextOptions = field(default_factory=TextOptions)
    file: ReadOptions = field(default_factory=ReadOptions)
    tokenizer: EncoderOptions = field(default_factory=EncoderOptions)
    tldr: TldrOptions = field(default_factory=TldrOptions)

    @property
    def tokenizing(self) -> TokenizeOptions:
        """Its parts are fields of their own, so that `--help` shows each as a group."""
        groups = [group for group in vars(self).values() if type(group) in TokenizeOptions.__mro__]
        return TokenizeOptions(**{name: value for group in groups for name, value in vars(group).items()})

    def run(self) -> Result:
        if self.preview is not None:
            from mixprep.inspecting.preview import preview

            return dict(preview(self.inputs, self.tokenizing, self.preview))
        if not self.out:
            raise OptionError("--out is missing. Give the folder to write, or --preview N to write nothing.")
        from mixprep.tokenizing.run import tokenize

        return dict(tokenize(self.inputs, self.out, self.tokenizing, self.running))

    def show(self, result: Result, console: Console) -> None:
        if self.preview is None:
            print_summary(console, result)
            return
        print_columns(console, result)
        for row in result["rows"]:
            print_row(console, row)
