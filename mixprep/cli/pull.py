"""The flags of `mixprep pull`."""

from dataclasses import dataclass, field

from rich.console import Console

from mixprep.cli.command import Command, Repo, Result
from mixprep.cli.display import print_summary
from mixprep.running.options import RunOptions


@dataclass(frozen=True, kw_only=True)
class PullCommand(Command):
    """Fetch a pushed dataset from the Hub, or a prepared one from an object store, and check it.

    Example: mixprep pull OWNER/NAME --out prepared
    """

    repo: Repo
    """OWNER/NAME[:CONFIG][@REVISION] on the Hub, a URL such as s3://bucket/path, or ./FOLDER."""
    out: str
    """The folder to write."""
    revision: str | None = None
    """A branch, a tag or a commit. Default: main."""
    config_name: str | None = None
    """The config that it was pushed as."""
    running: RunOptions = field(default_factory=RunOptions)

    def run(self) -> Result:
        from mixprep.remote.pull import pull

        return dict(
            pull(self.repo, self.out, self.running, revision=self.revision, config_name=self.config_name)
        )

    def show(self, result: Result, console: Console) -> None:
        print_summary(console, result)
        console.print(f"{'Pulled from' if result['changed'] else 'Up to date with'} {result['source']}")
