"""The errors that users see. Each message names the place and the fix."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mixprep.findings import CarriesFinding, Finding, Word

RESTORE = "Restore it, or build again with --overwrite."
"""The fix for a stored file that is missing or damaged."""


class MixprepError(CarriesFinding):
    """An operation failed."""

    exit_status = 1
    details: Mapping[str, Any] = {}
    """What `--json` prints beside the message, such as the list of failed expectations."""
    _code = "failed"

    def __init__(self, *words: Word) -> None:
        super().__init__(*words)
        self.finding = Finding(self._code, words, "error")


class DataError(MixprepError):
    """An input or a stored dataset is bad."""

    keeps_work = False
    """Whether the run has finished work that the next can use, once the bad input is mended."""
    _code = "bad_data"


class OptionError(MixprepError, ValueError):
    """An option or a config is bad."""

    exit_status = 2
    _code = "bad_option"


def raise_together(errors: Sequence[DataError], things: str, *, keeps_work: bool = False) -> None:
    """Raises one error that lists `errors`, if there are any. Each is about one of these `things`."""
    if not errors:
        return
    error = errors[0]
    if len(errors) > 1:
        words: list[Word] = [f"{len(errors):,} {things} have failed:"]
        for finding in (each.finding for each in errors):
            words += ["\n", *(f"{subject}: " for subject in finding.subjects), *finding.words]
        first, error = error.finding, DataError(*words)
        error.finding = replace(error.finding, count=len(errors), in_config=first.in_config)
    error.keeps_work = keeps_work
    raise error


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
