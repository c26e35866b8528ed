"""Checks that option dataclasses run on themselves, so that the CLI, configs and Python agree."""

import os
from dataclasses import fields
from functools import cache
from typing import Any, Literal, get_args, get_origin

from mixprep.errors import OptionError, suggest


@cache
def _choices(kind: type) -> dict[str, tuple[Any, ...]]:
    """The values that each `Literal` field of a dataclass allows, with None if it is optional."""
    choices = {}
    for field in fields(kind):
        for part in (field.type, *get_args(field.type)):
            if get_origin(part) is Literal:
                optional = (None,) if type(None) in get_args(field.type) else ()
                choices[field.name] = get_args(part) + optional
    return choices


def paths_to_text(options: Any) -> None:
    """Lets Python give a path object wherever a flag or a key takes the name of a file."""
    for name, value in vars(options).items():
        if isinstance(value, os.PathLike):
            object.__setattr__(options, name, os.fsdecode(value))


def check_choices(options: Any) -> None:
    """Refuses a value outside the `Literal` of its field, which may be joined with None."""
    kind: type = type(options)
    for name, allowed in _choices(kind).items():
        if (value := getattr(options, name)) not in allowed:
            choices = [str(choice) for choice in allowed if choice is not None]
            raise OptionError(f"{name} can't be {value!r}. {suggest(str(value), choices)}")


def check_positive(options: Any, *names: str) -> None:
    """Refuses anything but None or a whole number from 1."""
    for name in names:
        value = getattr(options, name)
        if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
            raise OptionError(f"{name} is {value!r}. Give a whole number, 1 or more.")


def check_whole(options: Any, *names: str) -> None:
    for name in names:
        if type(value := getattr(options, name)) is not int:
            raise OptionError(f"{name} is {value!r}. Give a whole number.")


def check_lists(options: Any, *names: str) -> None:
    """Refuses a string, which would be taken letter by letter."""
    for name in names:
        if isinstance(value := getattr(options, name), str):
            raise OptionError(f"{name} must be a list, such as [{value!r}].")
