"""The `mixprep` command: finds the subcommand, runs it, and turns errors into exit statuses."""

import errno
import gc
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from mixprep.errors import MixprepError, OptionError, suggest
from mixprep.running.worker import collect_seldom
from mixprep.version import __version__

# Command NAME is the class NameCommand in mixprep/cli/NAME.py.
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
    return getattr(import_module(f"mixprep.cli.{name}"), f"{name.capitalize()}Command")


def tyro_config() -> tuple[Any, ...]:
    from tyro import conf

    return conf.OmitArgPrefixes, conf.FlagCreatePairsOff, conf.DisallowNone


def _usage() -> str:
    lines = [f"  {name:<12}{summary}" for name, summary in COMMANDS.items()]
    head = "usage: mixprep COMMAND [OPTIONS]\n\nPrepare language-model training data once, on CPUs.\n"
    return "\n".join([head, *lines, "", "`mixprep COMMAND --help` lists a command's options."])


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, MixprepError):
        return str(error), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return "interrupted. Run the command again to go on.", 130
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full ({error}). Free some space and run the command again to go on.", 1
    if isinstance(error, OSError):
        return str(error), 1
    return f"{type(error).__name__}: {error}\nRun again with --debug to see where this happened.", 1


def run(arguments: Sequence[str]) -> int:
    """Runs one command line and returns its exit status."""
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(f"mixprep {__version__}" if "--version" in arguments else _usage())
        return 0 if arguments else 2

    import tyro

    from mixprep.cli.display import Display, make_console

    name, display = arguments[0], Display()
    try:
        if name not in COMMANDS:
            raise OptionError(f"there is no command {name!r}. {suggest(name, COMMANDS)}")
        command = tyro.cli(
            command_class(name), args=arguments[1:], prog=f"mixprep {name}", config=tyro_config()
        )
        with display.installed():
            result = command.run()
        if command.json:
            print(json.dumps(result | {"warnings": display.warnings}))
        else:
            command.show(result, make_console())
        return 0
    except SystemExit as stop:
        if stop.code and "--json" in arguments:
            print(json.dumps({"error": "bad options: see the message on stderr"}))
        return stop.code if isinstance(stop.code, int) else 1
    except BrokenPipeError:
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if "--debug" in arguments:
            display.console.print_exception()
        message, status = _explain(error)
        display.say("error: ", "bold red", message)
        if "--json" in arguments:
            print(json.dumps({"error": message}))
        return status


def main() -> None:
    # Their bars and advice would break the plain lines that a CI log should have.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    collect_seldom()
    status = run(sys.argv[1:])
    # Spares the interpreter a last collection on its way out.
    gc.freeze()
    sys.exit(status)
