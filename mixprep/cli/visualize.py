from dataclasses import dataclass

from rich.console import Console

from mixprep.cli.command import Command, Dir, Result
from mixprep.inspecting.numbers import count_of, percent

_BAR = 40


@dataclass(frozen=True, kw_only=True)
class VisualizeCommand(Command):
    """Plot lengths, shares, indexes and weights, as PNGs and one HTML report.

    Example: mixprep visualize prepared --max-length 4K
    """

    path: Dir
    """A prepared dataset or a mixture; or a history of weights, to plot that alone."""
    out: str | None = None
    """The folder for the plots. Default: visuals in the dataset."""
    max_length: int | None = None
    """Draw this limit, and count the rows over it. Default: the limit that the dataset was built with."""
    world_size: int | None = None
    """The ranks for which an index's padding and idle time are drawn. Default: 8."""
    history: str | None = None
    """The file that OnlineReader(history=...) wrote."""

    def run(self) -> Result:
        from mixprep.plots.run import visualize

        return visualize(
            self.path, self.out, max_length=self.max_length, world_size=self.world_size, history=self.history
        )

    def show(self, result: Result, console: Console) -> None:
        for split, columns in result["lengths"].items():
            _print_histogram(console, split, columns["length"])
        console.print(f"{result['out']}{'' if result['changed'] else ' is up to date'}", style="bold")
        width = max(map(len, result["files"]))
        for plot in result["plots"]:
            console.print(f"  {plot['file']:<{width}}  {plot['title']}")
        console.print(f"  {'report.html':<{width}}  Every plot with its numbers, in one file")


def _print_histogram(console: Console, split: str, lengths: Result) -> None:
    from rich.text import Text

    counts = [entry["rows"] for entry in lengths["histogram"]]
    spans = [
        f"{entry['from']:,}-{entry['to']:,}" if entry["to"] > entry["from"] else f"{entry['to']:,}"
        for entry in lengths["histogram"]
    ]
    console.print(f"{split}: {count_of(sum(counts), 'row')} by length", style="bold")
    for span, count in zip(spans, counts, strict=True):
        bar = "█" * round(_BAR * count / max(counts)) or ("▏" if count else "")
        console.print(Text.assemble(f"  {span:>{max(map(len, spans))}} ", (bar, "blue"), f" {count:,}"))
    console.print(
        "  " + ", ".join(f"{name} {lengths[name]:,}" for name in ("min", "p50", "p90", "p95", "p99", "max"))
    )
    if lengths["limit"]:
        over = f"{count_of(lengths['over_limit'], 'row')}, {percent(lengths['over_limit_share'])}"
        console.print(f"  over the limit of {lengths['limit']:,}: {over}")
    if emptied := lengths["dropped_after_truncation"]:
        console.print(f"  dropped with nothing to train within the limit: {count_of(emptied, 'row')}")
    console.print()
