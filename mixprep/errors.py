"""The errors that users see. Each message names the place and the fix."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class MixprepError(Exception):
    """An operation failed."""

    exit_status = 1
    details: Mapping[str, Any] = {}
    """What `--json` prints beside the message, such as the list of failed expectations."""


class DataError(MixprepError):
    """An input or a stored dataset is bad."""


class OptionError(MixprepError, ValueError):
    """An option or a config is bad."""

    exit_status = 2


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid spelling of `name`, or else with the choices."""
    choices = list(valid)
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    more = f" and {len(choices) - 20} more" if len(choices) > 20 else ""
    return f"Choose from: {', '.join(choices[:20])}{more}." if choices else "There is none."


def missing_extra(what: str, extra: str) -> MixprepError:
    return MixprepError(
        f"{what} needs the extra mixprep[{extra}]. In a clone of mixprep, run: pip install '.[{extra}]'"
    )
