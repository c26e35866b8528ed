import shlex
from dataclasses import dataclass, field
from typing import Annotated

from rich.console import Console
from tyro.conf import arg

from mixprep.cli.command import Command, Dir, Result
from mixprep.cli.display import print_table
from mixprep.exporting.options import ExportOptions, TrainerName
from mixprep.progress import human_bytes
from mixprep.running.options import RunOptions

_RISKS = {
    "max_length": "cut long rows",
    "packing": "lose the borders within packs",
    "chat_template_kwargs": "render other prompts",
    "train_sampling_strategy": "shuffle the rows",
    "shuffle_dataset": "shuffle the rows",
}


@dataclass(frozen=True, kw_only=True)
class ExportFlags(ExportOptions):
    # `for` can't name a field, and only the command line may import tyro.
    trainer: Annotated[TrainerName | None, arg(name="for")] = None
    """Write the files that this trainer reads, and print the lines for its config."""


@dataclass(frozen=True, kw_only=True)
class ExportCommand(Command):
    """Write a dataset in the files that a trainer reads, or as Parquet, JSON Lines or Megatron files.

    Example: mixprep export prepared --for axolotl --out prepared-axolotl
    """

    path: Dir
    """A prepared dataset."""
    out: str
    """The folder to write."""
    exporting: ExportFlags = field(default_factory=ExportFlags)
    running: RunOptions = field(default_factory=RunOptions)

    def run(self) -> Result:
        from mixprep.exporting.run import export

        return dict(export(self.path, self.out, ExportOptions(**vars(self.exporting)), self.running))

    def show(self, result: Result, console: Console) -> None:
        path = result["path"]
        console.print(path if result["changed"] else f"{path} is up to date", style="bold")
        print_table(
            console,
            ["split", "packs" if result["index"] else "rows", "tokens", "files", "size"],
            [
                [name, split["rows"], split["tokens"], len(split["files"]), human_bytes(split["bytes"])]
                for name, split in result["splits"].items()
            ],
        )
        if result["stages"]:
            console.print("A trainer shuffles its data, so train on these stages one after another.")
        for line in _how_to_read(result):
            console.print(line, soft_wrap=True)


def _how_to_read(result: Result) -> list[str]:
    path, stages = result["path"], result["stages"]
    if result["trainer"]:
        lines = []
        for each in stages or [result]:
            of_stage = f", stage {each['stage']}" if stages else ""
            lines += ["", f"# For the config of {result['trainer']}{of_stage}", *each["config"].splitlines()]
        return lines
    if result["format"] == "megatron":
        groups = {f"train, stage {each['stage']}": each["files"] for each in stages}
        groups |= {
            name: each["files"] for name, each in result["splits"].items() if name != "train" or not stages
        }
        return [
            f"Data path of {name}: "
            + shlex.join(f"{path}/{file[:-4]}" for file in files if file.endswith(".bin"))
            for name, files in groups.items()
        ]
    lines = [f"Open it with datasets.load_dataset({path!r})"]
    for each in stages:
        pattern = f"data/train-*-stage{each['stage']}-*"
        lines.append(f"Stage {each['stage']} alone: load_dataset({path!r}, data_files={pattern!r})")
    if result["tokenizer"]:
        lines.append(f"If the trainer tokenizes the text, give it the tokenizer in {result['tokenizer']!r}.")
    if result["trl"]:
        settings = ", ".join(f"{key}={value!r}" for key, value in result["trl"].items())
        risks = " and ".join(_RISKS[key] for key in result["trl"])
        lines.append(f"Give TRL's config {settings}, or it will {risks}.")
    return lines
