"""`mixprep index`, and the table of an index's figures."""

from dataclasses import asdict, dataclass
from typing import Any

from rich.console import Console
from tyro.conf import UseCounterAction

from mixprep.cli.command import Command, Dir, Result
from mixprep.cli.display import print_table
from mixprep.dataset.index_options import IndexOptions
from mixprep.errors import OptionError
from mixprep.progress import human_bytes
from mixprep.storage.location import Location

_COUNTS = {
    "steps": "steps",
    "epochs": "epochs",
    "rows": "rows",
    "dropped_rows": "rows dropped in tails",
    "repeated_rows": "rows repeated in tails",
    "split_rows": "rows split",
    "packs": "packs",
    "step_tokens": "trained tokens",
}
_WORTH_STREAMING = 100_000_000


@dataclass(frozen=True, kw_only=True)
class IndexFlags(IndexOptions):
    # The option has three values, and so takes two flags. For a bool, old versions of tyro would add the
    # second flag themselves, and it could not be told from no flag.
    even_sources: UseCounterAction[int] = False  # type: ignore[assignment]
    """bins, pack, concat: make each step hold the mixture's ratios, not only each window. It is on by default
    for the packs of a shuffled mixture."""
    no_even_sources: bool = False
    """pack, concat: leave the packs in the order in which they were filled."""

    def __post_init__(self) -> None:
        """`options` does the checking."""

    def options(self) -> IndexOptions:
        values = asdict(self)
        is_off = values.pop("no_even_sources")
        if self.even_sources and is_off:
            raise OptionError("--even-sources and --no-even-sources contradict each other. Choose one.")
        values["even_sources"] = False if is_off else bool(self.even_sources) or None
        return IndexOptions(**values)


@dataclass(frozen=True, kw_only=True)
class IndexCommand(Command):
    """Plan the steps of a training run, and store them in the dataset's folder.

    Example: mixprep index data --strategy bins --batch-size 64 --epochs 2
    """

    path: Dir
    """A prepared dataset or a mixture."""
    indexing: IndexFlags
    overwrite: bool = False
    """Build again, whatever index has this name."""

    def run(self) -> Result:
        from mixprep.indexing.run import index

        return dict(index(self.path, self.indexing.options(), overwrite=self.overwrite))

    def show(self, result: Result, console: Console) -> None:
        console.print(result["path"], style="bold")
        print_index(console, result)


def print_index(console: Console, summary: Result) -> None:
    """Prints what `indexing.statistics.summarize_index` gives, with a column for each split."""
    options, splits = IndexOptions(**summary["options"]), list(summary["splits"].values())
    console.print(f"strategy {options.strategy}, {summary['step']} a step")
    lines: list[list[Any]] = [
        [label, *(split[key] for split in splits)]
        for key, label in _COUNTS.items()
        if any(split.get(key) for split in splits)
    ]
    if options.pack_length:
        lines.append(["pack fill", *(f"{split['fill']:.1%}" for split in splits)])
    for key, label in (("padding", "padding"), ("idle", "rank idle time")):
        lines.append([f"{label}, world size {summary['world_size']}", *(f"{s[key]:.1%}" for s in splits)])
        # The baseline has a row for each pack, which is no fair match for packs.
        if options.strategy != "random" and not options.pack_length:
            lines.append(["  with random", *(f"{split['random'][key]:.1%}" for split in splits)])
    print_table(console, ["", *summary["splits"]], lines)
    for name, split in summary["splits"].items():
        if len(starts := split["stage_starts"][0]) > 1:
            console.print(f"the stages of {name} start at steps {', '.join(map(str, starts))}")
        if split["sampled"]:
            console.print(f"padding and idle time of {name} are measured on a sample of its steps")
        if split["streaming"]["dataset"] >= _WORTH_STREAMING or Location.of(summary.get("path", ".")).remote:
            _print_streaming(console, name, split["streaming"])


def _print_streaming(console: Console, split: str, cost: Result) -> None:
    """Says what cache a reader of a URL needs."""
    first, later = cost["first_epoch"], cost["later_epochs"] or 0
    line = f"streaming {split} ({human_bytes(cost['dataset'])}) takes a cache of {human_bytes(first)}"
    if later > 2 * first:
        line += f", and {human_bytes(later)} from epoch 2 on"
    if cost["to_lessen"]:
        line += f"; for less, {cost['to_lessen']}"
    console.print(line)
