"""The commands by name. Only the one that runs is imported."""

from importlib import import_module
from typing import Any

# Command NAME is the class Name in mixprep/cli/NAME.py.
COMMANDS = {
    "init": "Write a starter config with sample data.",
    "tokenize": "Turn raw files into a prepared dataset.",
    "mix": "Mix sources at exact ratios.",
    "index": "Plan the steps of a training run.",
    "inspect": "Show a dataset's counts, one row or one step.",
    "visualize": "Plot lengths, shares and indexes.",
    "verify": "Check a dataset and its indexes for damage.",
    "export": "Write Parquet, JSON Lines or Megatron files.",
    "push": "Publish a dataset and its card on the Hugging Face Hub.",
    "pull": "Fetch a dataset from the Hub or an object store.",
    "completion": "Print a script for shell completion.",
}


def command_class(name: str) -> Any:
    return getattr(import_module(f"mixprep.cli.{name}"), name.capitalize())


def tyro_config() -> tuple[Any, ...]:
    from tyro import conf

    return conf.OmitArgPrefixes, conf.FlagCreatePairsOff, conf.DisallowNone
