from dataclasses import dataclass, field

from rich.console import Console

from mixprep.cli.command import Command, Dir, Repo, Result
from mixprep.cli.display import print_table
from mixprep.progress import human_bytes
from mixprep.publishing.options import PushOptions
from mixprep.storage.location import URL, Address


@dataclass(frozen=True, kw_only=True)
class PushCommand(Command):
    """Publish a dataset on the Hugging Face Hub, with its indexes, tokenizer, plots and a card.

    Example: mixprep push prepared my-team/web --license cc-by-4.0
    """

    path: Dir
    """A prepared dataset."""
    repo: Repo
    """OWNER/NAME, or NAME for one of your own."""
    pushing: PushOptions = field(default_factory=PushOptions)

    def run(self) -> Result:
        from mixprep.publishing.push import push

        return push(self.path, self.repo, self.pushing)

    def show(self, result: Result, console: Console) -> None:
        files, place = result["files"], f"{result['url']} ({'private' if result['private'] else 'public'})"
        if result["dry_run"]:
            console.print(f"A push would upload to {place}:", style="bold")
            sizes = ["" if file["bytes"] is None else human_bytes(file["bytes"]) for file in files]
            print_table(console, ["file", "size"], zip((file["path"] for file in files), sizes, strict=True))
            console.print(f"The card is in {result['card']}")
            return
        console.print(place if result["changed"] else f"{place} is up to date", style="bold")
        if result["changed"]:
            size = human_bytes(sum(file["bytes"] for file in files))
            removed = f"removed {len(result['deleted'])}"
            console.print(f"Uploaded {len(files)} file(s), {size}, to {result['revision']}; {removed}.")
        console.print(f"This version is {URL}{Address(result['repo'], result['config'], result['commit'])}")
