"""Build keys: the one way to say what a result was made from, and the one rule for running a command again.

A result stores its key. A command works out the key of what it is asked for, and compares the two:

- They are equal: the result is up to date.
- Only names and labels differ, as when an input was renamed: the rows are the same, and it is written again.
- Anything else differs: it is replaced only with `--overwrite`.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from fractions import Fraction
from typing import Any

import msgspec

from mixprep.errors import DataError, MixprepError
from mixprep.progress import log
from mixprep.records import digest
from mixprep.storage.folder import Folder
from mixprep.storage.output import Output, finished_files

_MOST_SHOWN = 5


@dataclass(frozen=True)
class KeyInput:
    what: str
    """Such as `file`, `tokenizer` or `source`."""
    name: str
    """What users call it. It decides no row, so a file that has only moved is the same input."""
    content: "str | BuildKey"
    """A hash of it, or its own key."""

    def __str__(self) -> str:
        return f"the {self.what} {self.name}".rstrip()

    def fingerprint(self) -> str:
        content = self.content
        return digest([self.what, content if isinstance(content, str) else content.rows_digest()])


@dataclass(frozen=True)
class BuildKey:
    revision: int
    """That of the stage. It is raised whenever the same inputs and options give another result."""
    options: dict[str, Any] = field(default_factory=dict)
    """All of them, defaults too, so that a default can change."""
    inputs: list[KeyInput] = field(default_factory=list)
    labels: dict[str, Any] = field(default_factory=dict)
    """What else the result stores. None of it decides a row."""

    def digest(self) -> str:
        """Equal for results that store the same."""
        return digest(msgspec.to_builtins(self))

    def rows_digest(self) -> str:
        """Equal for results that have the same rows, whatever their names and labels."""
        return digest([self.revision, self.options, [each.fingerprint() for each in self.inputs]])


def options_of(options: Any, *left_out: str) -> dict[str, Any]:
    """The fields of a dataclass, as the JSON values that a key holds.

    >>> from mixprep import RunOptions
    >>> options_of(RunOptions(workers=2), "executor")
    {'overwrite': False, 'workers': 2}
    """
    chosen = {each.name: getattr(options, each.name) for each in fields(options) if each.name not in left_out}
    return dict(json.loads(json.dumps(msgspec.to_builtins(chosen, enc_hook=_as_number))))


def _as_number(value: Any) -> Any:
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else float(value)
    return str(value)


class Freshness(Enum):
    UP_TO_DATE = auto()
    RELABELLED = auto()
    """It has the right rows, and what it stores about them is out of date."""
    TO_BUILD = auto()


@dataclass(frozen=True)
class OutputKind:
    noun: str
    """Such as "an index"."""
    marker: str
    """The file whose presence commits such an output."""
    parse: Callable[[bytes, str], tuple[BuildKey, Mapping[str, int | None]]]
    """Takes the marker's content and its location. Gives the key, and the files that must be there, each
    with its size if that is recorded."""
    alternative: str = "choose another folder"
    """What to do in place of --overwrite."""


def freshness(output: Output, kind: OutputKind, key: BuildKey, *, overwrite: bool) -> Freshness:
    """What a command has to do for the folder to hold `key`. To lose other rows is an error."""
    if overwrite or (stored := stored_key(output.target, kind, key)) is None:
        return Freshness.TO_BUILD
    if found := differences(stored, key):
        more = f"; and {len(found) - _MOST_SHOWN} more" if len(found) > _MOST_SHOWN else ""
        raise MixprepError(
            f"{output.target} was built differently: {'; '.join(found[:_MOST_SHOWN])}{more}. "
            f"Add --overwrite to replace it, or {kind.alternative}."
        )
    if stored.digest() == key.digest():
        return Freshness.UP_TO_DATE
    if output.unwritable:
        log.warning(f"{output.target} has the right rows, and can't be written, so it keeps its old names")
        return Freshness.UP_TO_DATE
    log.info(f"{output.target} has the right rows; bringing what it says about them up to date")
    return Freshness.RELABELLED


def what_differs(folder: Folder, kind: OutputKind, key: BuildKey) -> list[str] | None:
    """Why a command would write to `folder`, which may be for no reason. None if the folder is empty."""
    if (stored := stored_key(folder, kind, key)) is None:
        return None
    if stored.digest() == key.digest():
        return []
    return differences(stored, key) or ["the rows are the same, and a name, a line or a setting has changed"]


def stored_key(folder: Folder, kind: OutputKind, wanted: BuildKey) -> BuildKey | None:
    """The key of the output in `folder`, or None for an empty folder. It takes no lock and writes nothing.

    A folder of other files is an error. So is an output with the rows of `wanted` that has lost a file.
    """
    if not (existing := finished_files(folder)):
        return None
    if kind.marker not in existing:
        raise MixprepError(
            f"{folder} is not {kind.noun}, and holds other files, such as {min(existing)}. "
            f"Add --overwrite to build beside them, or {kind.alternative}."
        )
    key, needed = kind.parse(folder.read(kind.marker) or b"", f"{folder}/{kind.marker}")
    if key.rows_digest() == wanted.rows_digest():
        sizes = folder.sizes()
        for name, size in needed.items():
            if name not in sizes or size not in (None, sizes[name]):
                raise DataError(f"{folder}/{name} is missing or damaged. Add --overwrite to build again.")
    return key


def differences(old: BuildKey, new: BuildKey) -> list[str]:
    """A phrase for each difference that may change the rows. There is none if their `rows_digest` is equal.

    >>> web = KeyInput("file", "web.jsonl", "f00d")
    >>> differences(BuildKey(1, {"seed": 0}), BuildKey(1, {"seed": 1}, [web]))
    ['seed was 0 and is now 1', 'the file web.jsonl is new']
    """
    if old.rows_digest() == new.rows_digest():
        return []
    if old.revision != new.revision:
        return ["another release of mixprep built it, by other rules (see CHANGELOG.md)"]
    found = [*value_differences(old.options, new.options, ""), *_of_inputs(old.inputs, new.inputs)]
    return found or ["its options are those of another command or release"]


def value_differences(old: Any, new: Any, name: str) -> Iterator[str]:
    """A phrase for each difference between two JSON values. `name` is what the whole is called."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from value_differences(old.get(key), new.get(key), f"{name}.{key}" if name else key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from value_differences(before, after, f"{name}[{number}]")
    else:
        # Compared as text, since to Python 1 equals True.
        before, after = ("unset" if value is None else json.dumps(value) for value in (old, new))
        if before != after:
            short = len(before + after) < 60
            yield f"{name} was {before} and is now {after}" if short else f"{name} has changed"


def _of_inputs(old: list[KeyInput], new: list[KeyInput]) -> Iterator[str]:
    """Inputs are matched by content and then by name, so one put in front doesn't make the others differ."""
    before, after = ([each.fingerprint() for each in inputs] for inputs in (old, new))
    gone = {str(each): each for each in _unmatched(old, before, after)}
    added = _unmatched(new, after, before)
    if before != after and not gone and not added:
        moved = next(each for each, a, b in zip(new, after, before, strict=True) if a != b)
        yield f"the {moved.what}s are in another order"
    for each in added:
        was = gone.pop(str(each), None)
        if was is None:
            yield f"{each} is new"
        elif isinstance(was.content, BuildKey) and isinstance(each.content, BuildKey):
            yield from (f"in {each}, {phrase}" for phrase in differences(was.content, each.content))
        else:
            yield f"{each} has changed"
    yield from (f"{name} is gone" for name in gone)


def _unmatched(inputs: list[KeyInput], own: list[str], others: list[str]) -> list[KeyInput]:
    left, found = Counter(others), []
    for each, fingerprint in zip(inputs, own, strict=True):
        left[fingerprint] -= 1
        if left[fingerprint] < 0:
            found.append(each)
    return found
