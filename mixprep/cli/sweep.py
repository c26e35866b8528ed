import shlex
from dataclasses import dataclass, replace
from typing import Annotated

from rich.console import Console
from tyro.conf import Positional, Suppress, arg

from mixprep.cli.command import Command, Result
from mixprep.cli.display import print_table, printable
from mixprep.cli.mix import _MixFlags
from mixprep.inspecting.numbers import count_of, percent
from mixprep.running.options import RunOptions
from mixprep.sweeping.options import SweepOptions

_TRAINING = """\
from mixprep import Reader
from mixprep.torch import feed_trainer

arguments = TrainingArguments("runs/{name}", num_train_epochs=1{batch})
trainer = Trainer(model, arguments)
run = {path!r}
feed_trainer(trainer, Reader(run), eval_reader=Reader(run, split="validation"))
trainer.train()
trainer.evaluate()
trainer.save_state()
"""


@dataclass(frozen=True, kw_only=True)
class _ConfigFlags(_MixFlags):
    dry_run: Suppress[bool] = False
    print_config: Suppress[bool] = False


@dataclass(frozen=True, kw_only=True)
class SweepCommand(Command):
    """Make many small mixtures of a config's sources, each with other weights, to train on and then fit.

    Example: mixprep sweep mixture.yaml --runs 64 --total 200M --out swarm
    """

    config: Positional[Annotated[str, arg(metavar="CONFIG")]]
    """The config of the real mixture."""
    out: str
    """The folder or URL for the runs and weights.csv."""
    sweeping: SweepOptions
    mixing: _ConfigFlags
    running: RunOptions

    def run(self) -> Result:
        from mixprep.sweeping.sweep import sweep

        overrides = tuple(text for texts in self.mixing.set for text in texts)
        return sweep(self.config, self.out, self.sweeping, replace(self.mixing, set=overrides), self.running)  # type: ignore[arg-type]

    def show(self, result: Result, console: Console) -> None:
        runs, unit = result["runs"], result["unit"].replace("_", " ")
        written = sum(run["changed"] for run in runs)
        console.print(printable(result["path"]), style="bold")
        console.print(
            f"{count_of(len(runs), 'run')} of {result['total']:,} {unit}, which stand in for "
            f"{result['full_total']:,}; {written:,} written now"
        )
        console.print(
            "index: " + ", ".join(f"{key} {value}" for key, value in result["index"].items()) + "\n"
        )
        lines = []
        for name, source in result["sources"].items():
            weights = [run["weights"][name] for run in runs]
            lines.append([name, *map(percent, (source["start"], min(weights), max(weights), source["cap"]))])
        print_table(console, ["source", "start", "least", "most", "cap"], lines)

        name, size = runs[0]["name"], result["index"].get("batch_size")
        batch = f", per_device_train_batch_size={size}" if size else ""
        console.print("\nTrain the same small model on each run, such as:\n")
        for line in _TRAINING.format(name=name, batch=batch, path=f"{result['path']}/{name}").splitlines():
            console.print(printable(f"    {line}".rstrip()))
        table = shlex.quote(f"{result['path']}/weights.csv")
        if runs[1:]:
            console.print(printable(f"\nThen: mixprep fit {table} runs --out best.yaml"))
