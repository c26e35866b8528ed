"""The flags of `mixprep cache`."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from mixprep.cli.command import Command, Result
from mixprep.cli.display import print_table
from mixprep.progress import human_bytes

_MOST_SHOWN = 30


@dataclass(frozen=True, kw_only=True)
class CacheCommand(Command):
    """List what the cache holds, and prune it by size or age.

    What a running command or an unmaterialized mixture needs always stays. MIXPREP_CACHE names the cache.

    Example: mixprep cache --max-size 50GB --max-age 30d
    """

    max_size: str | None = None
    """Remove the least recently used entries until this much is left, such as 50GB. 0 removes all."""
    max_age: str | None = None
    """Remove the entries that have not been used for this long, such as 12h, 30d or 2w."""
    dry_run: bool = False
    """Say what would be removed, and remove nothing."""

    def run(self) -> Result:
        from mixprep.remote.pruning import prune_cache

        return dict(prune_cache(self.max_size, self.max_age, dry_run=self.dry_run))

    def show(self, result: Result, console: Console) -> None:
        if removed := result["removed"]:
            freed = human_bytes(sum(entry["bytes"] for entry in removed))
            console.print(f"{'Would remove' if self.dry_run else 'Removed'} {freed}:")
            _print_entries(console, removed)
        if not result["entries"]:
            console.print(f"Nothing is kept in {result['path']}.")
            return
        console.print(f"{human_bytes(result['bytes'])} kept in {result['path']}:")
        _print_entries(console, result["entries"])


def _print_entries(console: Console, entries: list[Result]) -> None:
    largest = sorted(entries, key=lambda entry: -entry["bytes"])[:_MOST_SHOWN]
    rows = [
        [
            entry["origin"] or Path(entry["path"]).name[:16],
            entry["kind"],
            human_bytes(entry["bytes"]),
            entry["last_used"][:16].replace("T", " "),
            ", ".join(["a running command", *entry["needed_by"]] if entry["in_use"] else entry["needed_by"]),
        ]
        for entry in largest
    ]
    print_table(console, ["entry", "kind", "size", "last used (UTC)", "needed by"], rows)
    if len(entries) > _MOST_SHOWN:
        console.print(f"... and {len(entries) - _MOST_SHOWN:,} smaller entries, which --json lists.")
