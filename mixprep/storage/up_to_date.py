"""The rule for running a command again: an equal request is up to date, and another is refused."""

import json
from collections.abc import Iterator
from typing import Any

from mixprep.errors import MixprepError
from mixprep.records import to_json


def differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """A phrase for each place where two requests differ. A key that is absent equals one that is null."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}" if name else key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from differences(before, after, f"{name}[{number}]")
    elif old != new:
        before, after = ("unset" if value is None else json.dumps(value) for value in (old, new))
        yield f"{name} was {before} and is now {after}" if len(before + after) < 60 else f"{name} has changed"


def refuse_if_different(place: object, old: Any, new: Any) -> None:
    if found := list(differences(old, json.loads(to_json(new)))):
        more = f"; and {len(found) - 5} more" if len(found) > 5 else ""
        raise MixprepError(
            f"{place} was built differently: {'; '.join(found[:5])}{more}. "
            "Add --overwrite to replace it, or choose another folder."
        )
