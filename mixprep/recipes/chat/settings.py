"""The chat options that are written as text, parsed and checked."""

import json
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any

from mixprep.errors import OptionError, suggest

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


def assignments(option: str, entries: Iterable[str], names: Collection[str]) -> list[tuple[str, str]]:
    """The sides of each NAME=VALUE."""
    if not isinstance(entries, list | tuple):
        raise OptionError(f"{option} must be a list of NAME=VALUE.")
    pairs = []
    for entry in entries:
        name, equals, value = str(entry).partition("=")
        if not equals:
            raise OptionError(f"{option} has {entry!r}. Write NAME=VALUE.")
        if name.strip() not in names:
            raise OptionError(f"{option} sets {name!r}, which is not used. {suggest(name, sorted(names))}")
        pairs.append((name.strip(), value))
    return pairs


def template_variables(entries: Iterable[str], used: Collection[str]) -> dict[str, Any]:
    """A variable that the template never reads is refused, since a typo would change nothing."""
    pairs = assignments("template_vars", entries, set(used) - set(RESERVED_VARIABLES))
    return {name: _value(text) for name, text in pairs}


def _value(text: str) -> Any:
    try:
        # As text, Python's False would be true.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def template_date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(str(text))
    except ValueError as error:
        raise OptionError(f"template_date is {text!r}. Write a date such as 2025-01-31.") from error
