from dataclasses import dataclass
from typing import Annotated

from rich.console import Console
from tyro.conf import Positional, arg

from mixprep.cli.command import Command, Result
from mixprep.cli.display import print_table, printable
from mixprep.inspecting.numbers import count_of, percent
from mixprep.running.options import RunOptions
from mixprep.sweeping.options import FitOptions


@dataclass(frozen=True, kw_only=True)
class FitCommand(Command):
    """Fit the losses of many runs to their weights, and propose the weights with the least loss.

    Example: mixprep fit swarm/weights.csv losses.csv --out best.yaml
    """

    weights: Positional[Annotated[str, arg(metavar="WEIGHTS")]]
    """A CSV file: the run's name, then a column for each source."""
    losses: Positional[Annotated[str, arg(metavar="LOSSES")]]
    """A CSV file: the run's name, then a column for each task. Or a folder of RUN/trainer_state.json."""
    out: str | None = None
    """The file for the sweep's config with the proposed weights."""
    fitting: FitOptions
    running: RunOptions

    def run(self) -> Result:
        from mixprep.sweeping.fit import fit

        return fit(self.weights, self.losses, self.out, self.fitting, self.running)

    def show(self, result: Result, console: Console) -> None:
        counts = (count_of(len(result[f"{noun}s"]), noun) for noun in ("run", "source", "task"))
        console.print(", ".join(counts), style="bold")
        header = ["task", "model", "rank correlation", "helped most by"]
        print_table(console, header, [_task_line(*entry) for entry in result["tasks"].items()])
        console.print(
            f"\nThe mean loss of held-out runs is ranked with a correlation of {result['spearman']:.2f}.\n"
        )
        if result["weights"]:
            _print_proposal(console, result)
        if "predictions" in result:
            print_table(
                console,
                ["row", "predicted mean loss"],
                [(n, f"{loss:.6g}") for n, loss in enumerate(result["predictions"], 1)],
            )
        for path in [*result.get("plots", ()), *([result["out"]] if "out" in result else ())]:
            console.print(printable(f"wrote {path}"))


def _task_line(name: str, task: Result) -> list[str]:
    helper = (max if task["higher_is_better"] else min)(task["effects"], key=task["effects"].get)
    return [name, task["model"], f"{task['spearman']:.2f}", helper]


def _print_proposal(console: Console, result: Result) -> None:
    lines = [
        [
            name,
            percent(source["start"]),
            percent(result["weights"][name]),
            f"{percent(source['low'])} to {percent(source['high'])}",
            percent(source["cap"]) if source["cap"] < 1 else "",
        ]
        for name, source in result["sources"].items()
    ]
    print_table(console, ["source", "start", "proposal", "when resampled", "cap"], lines)
    expected, best = result["expected_loss"], min(result["runs"], key=lambda run: run["measured"])
    console.print(
        printable(
            f"\nExpected mean loss: {expected['proposal']:.5g}, against {expected['start']:.5g} at the "
            f"start. The best run, {best['name']}, had {best['measured']:.5g}."
        )
    )
    console.print("Small models rank mixtures only roughly as large ones do, so try the proposal first.")
