"""The `mixprep` command: finds the subcommand, runs it, and turns errors into exit statuses."""

import errno
import gc
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any, get_args

from mixprep.errors import MixprepError, OptionError, suggest
from mixprep.findings import Finding, Option, collected
from mixprep.version import __version__

# Command NAME is the class NameCommand in mixprep/cli/NAME.py.
COMMANDS = {
    "init": "Write a starter config with sample data.",
    "tokenize": "Turn raw files into a prepared dataset.",
    "mix": "Mix sources at exact ratios.",
    "sweep": "Make many small mixtures with other weights.",
    "fit": "Propose weights from the losses of many small runs.",
    "index": "Plan the steps of a training run.",
    "inspect": "Look at raw files, or at a dataset's counts, rows and steps.",
    "visualize": "Plot lengths, shares and indexes.",
    "verify": "Check a dataset and its indexes for damage.",
    "diff": "Show what changed between two datasets.",
    "export": "Write the files that a trainer or another tool reads.",
    "push": "Publish a dataset and its card on the Hugging Face Hub.",
    "pull": "Fetch a dataset from the Hub or an object store.",
    "cache": "List and prune the cache.",
    "completion": "Print a script for shell completion.",
}


def command_class(name: str) -> Any:
    return getattr(import_module(f"mixprep.cli.{name}"), f"{name.capitalize()}Command")


def tyro_config() -> tuple[Any, ...]:
    from tyro import conf

    # The last two only tidy the help, and the tyro that LLaMA-Factory pins has neither.
    names = "OmitArgPrefixes", "FlagCreatePairsOff", "DisallowNone"
    return tuple(getattr(conf, name) for name in names if hasattr(conf, name))


def _number_flags(options: Any) -> Iterator[tuple[str, type]]:
    """Each flag of a command that takes a number, with `int` or `float`."""
    for field in fields(options):
        if is_dataclass(field.type):
            yield from _number_flags(field.type)
        elif kinds := {int, float} & {field.type, *get_args(field.type)}:
            yield Option(field.name).as_flag(), kinds.pop()


def _spell_out_numbers(command: Any, arguments: Sequence[str]) -> list[str]:
    """The arguments with numbers such as 8K, 1.5B and 5% in plain digits, read as a config reads them."""
    kinds, words = dict(_number_flags(command)), list(arguments)
    for position, word in enumerate(arguments):
        flag, equals, value = word.partition("=")
        kind = kinds.get(flag.replace("_", "-"))
        if kind and not equals and position + 1 < len(words):
            position, value = position + 1, words[position + 1]
        if kind and re.match(r"[\d.]", value) and not value.isdecimal():
            from mixprep.mixing.config.node import Node, convert

            number = convert(Node(value, flag), kind)
            words[position] = f"{flag}={number}" if equals else str(number)
    return words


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

    name, display, findings = arguments[0], Display(), list[Finding]()
    try:
        if name not in COMMANDS:
            raise OptionError(f"there is no command {name!r}. {suggest(name, COMMANDS)}")
        kind = command_class(name)
        words = _spell_out_numbers(kind, arguments[1:])
        command = tyro.cli(kind, args=words, prog=f"mixprep {name}", config=tyro_config())
        with display.installed(), collected() as findings:
            result = command.run()
        if command.json:
            summaries = [finding.summary() for finding in findings]
            print(json.dumps({**result, "warnings": display.warnings, "findings": summaries}))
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
            known = error if isinstance(error, MixprepError) else MixprepError(message)
            summaries = [finding.summary() for finding in (*findings, known.finding)]
            print(json.dumps({"error": message, **known.details, "findings": summaries}))
        return status


def main() -> None:
    # Their bars and advice would break the plain lines that a CI log should have.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As stderr does by default: a character that the terminal's encoding lacks is spelled out.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from mixprep.running.worker import tune_process

        tune_process()
        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        # It came during the imports, before anything had been done.
        status = 130
    # Spares the interpreter a last collection on its way out.
    gc.freeze()
    sys.exit(status)
