"""The flags of `mixprep verify`."""

from dataclasses import dataclass

from rich.console import Console

from mixprep.cli.command import Command, Dir, Result


@dataclass(frozen=True, kw_only=True)
class VerifyCommand(Command):
    """Check a dataset and its indexes for damage.

    Example: mixprep verify prepared
    """

    path: Dir
    """A prepared dataset: a folder, or a URL."""
    tokenizer: str | None = None
    """Also check that this tokenizer is the one that the dataset was made with."""
    trust_remote_code: bool = False
    """Run the code that comes with that tokenizer."""

    def run(self) -> Result:
        from mixprep.inspecting.verify import verify

        return dict(verify(self.path, tokenizer=self.tokenizer, trust_remote_code=self.trust_remote_code))

    def show(self, result: Result, console: Console) -> None:
        console.print(
            f"{result['path']} is whole: {result['rows']:,} rows in {result['shards']:,} shard(s), "
            f"and {len(result['indexes'])} index(es)."
        )
        if self.tokenizer:
            console.print(f"It was made with the tokenizer {self.tokenizer}.")
