"""The one rule for running a command again: an equal request is up to date, and another is refused.

A request is a JSON object of all that decides an output. It gives files by their content, and leaves out
options that are at their default, so that a new option outdates nothing.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from fractions import Fraction
from typing import Any

import msgspec

from mixprep.errors import DataError, MixprepError
from mixprep.records import to_json
from mixprep.storage.folder import Folder
from mixprep.storage.output import Output, finished_files

Request = dict[str, Any]

_MOST_SHOWN = 5
# The key of an input file, whose value ends with the file's hash.
_INPUT = re.compile(r"input \d+")


def settings_of(options: Any, *left_out: str, always: Collection[str] = ()) -> Request:
    """The fields of a dataclass that differ from their defaults, as JSON values.

    Fields in `always` are given even at their default, for records that have always held them.

    >>> settings_of(IndexOptions(batch_size=8, epochs=2, name="long"), "name")
    {'batch_size': 8, 'epochs': 2}
    """
    settings = {}
    for each in fields(options):
        value = getattr(options, each.name)
        default = each.default if each.default_factory is MISSING else each.default_factory()
        if each.name not in left_out and (each.name in always or not _is_default(value, default)):
            settings[each.name] = _as_json(value)
    return settings


def _is_default(value: Any, default: Any) -> bool:
    """Compared as JSON too, so that an empty list equals an empty tuple."""
    return default is not MISSING and bool(value == default or _as_json(value) == _as_json(default))


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(msgspec.to_builtins(value, enc_hook=_as_number)))


def _as_number(value: Any) -> Any:
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else float(value)
    return str(value)


@dataclass(frozen=True)
class Built:
    """What a marker file says of its output."""

    request: Request
    sizes: Mapping[str, int | None]
    """The files that must be there, each with its size if that is recorded."""
    file_names: Mapping[str, str] = field(default_factory=dict)
    """The names of the input files, by hash."""


@dataclass(frozen=True)
class OutputKind:
    noun: str
    """Such as "an index"."""
    marker: str
    parse: Callable[[bytes, str], Built]
    """Of the marker's content, and its location for messages."""
    alternative: str = "choose another folder"
    """What to do in place of --overwrite."""


def is_up_to_date(
    output: Output,
    kind: OutputKind,
    request: Request,
    *,
    overwrite: bool,
    file_names: Mapping[str, str] | None = None,
) -> bool:
    """True if the folder holds this very request, and false if it may be built. Anything else is an error.

    `file_names` gives the names of the input files by hash, for the message.
    """
    if overwrite or (found := what_differs(output.target, kind, request, file_names)) is None:
        return False
    if found:
        more = f"; and {len(found) - _MOST_SHOWN} more" if len(found) > _MOST_SHOWN else ""
        raise MixprepError(
            f"{output.target} was built differently: {'; '.join(found[:_MOST_SHOWN])}{more}. "
            f"Add --overwrite to replace it, or {kind.alternative}."
        )
    return True


def what_differs(
    folder: Folder, kind: OutputKind, request: Request, file_names: Mapping[str, str] | None = None
) -> list[str] | None:
    """A phrase for each difference between the output in `folder` and `request`. None for an empty folder.

    It takes no lock and writes nothing. A damaged output, or a folder of other files, is an error.
    """
    if not (existing := finished_files(folder)):
        return None
    if kind.marker not in existing:
        raise MixprepError(
            f"{folder} is not {kind.noun}, and holds other files, such as {min(existing)}. "
            f"Add --overwrite to build beside them, or {kind.alternative}."
        )
    built = kind.parse(folder.read(kind.marker) or b"", f"{folder}/{kind.marker}")
    if found := differences(built.request, request, built.file_names, file_names):
        return found
    sizes = folder.sizes()
    for name, size in built.sizes.items():
        if name not in sizes or size not in (None, sizes[name]):
            raise DataError(f"{folder}/{name} is missing or damaged. Add --overwrite to build again.")
    return []


def differences(
    old: Request,
    new: Request,
    old_names: Mapping[str, str] | None = None,
    new_names: Mapping[str, str] | None = None,
) -> list[str]:
    """A phrase for each way in which two requests differ. The names are those of input files, by hash.

    >>> differences({"seed": 0, "sources": {"en": {}}}, {"seed": 1, "sources": {"en": {}, "de": {}}})
    ['seed was 0 and is now 1', 'the source de is new']
    """
    return list(_Comparison(old_names or {}, new_names or {}).objects(old, json.loads(to_json(new)), ""))


@dataclass(frozen=True)
class _Comparison:
    old_names: Mapping[str, str]
    new_names: Mapping[str, str]

    def objects(self, old: Request, new: Request, prefix: str) -> Iterator[str]:
        for key in {**old, **new}:
            before, after = old.get(key), new.get(key)
            if not prefix and key == "sources" and isinstance(before, dict) and isinstance(after, dict):
                yield from self.sources(before, after)
            elif not prefix and key == "source_order" and before and after:
                if [name for name in before if name in after] != [name for name in after if name in before]:
                    yield "the sources are in another order"
            elif not _INPUT.fullmatch(key):
                yield from self.values(before, after, prefix + key)
        yield from self.inputs(old, new, prefix)

    def values(self, old: Any, new: Any, name: str) -> Iterator[str]:
        if isinstance(old, dict) and isinstance(new, dict):
            yield from self.objects(old, new, f"{name}.")
        elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            for number, (before, after) in enumerate(zip(old, new, strict=True)):
                yield from self.values(before, after, f"{name}[{number}]")
        # Requests were once stored with an empty list where the default is an empty tuple.
        elif old != new and (old, new) != ([], None):
            before, after = ("unset" if value is None else json.dumps(value) for value in (old, new))
            short = len(before + after) < 60
            yield f"{name} was {before} and is now {after}" if short else f"{name} has changed"

    def sources(self, old: Request, new: Request) -> Iterator[str]:
        for name in {**old, **new}:
            if name in old and name in new:
                yield from self.values(old[name], new[name], f"sources.{name}")
            else:
                yield f"the source {name} is {'new' if name in new else 'gone'}"

    def inputs(self, old: Request, new: Request, prefix: str) -> Iterator[str]:
        """Files are matched by content, so one that is put in front doesn't make the others differ."""
        before, after = ({key: each[key] for key in each if _INPUT.fullmatch(key)} for each in (old, new))
        if before == after:
            return
        old_values, new_values = set(before.values()), set(after.values())
        gone = {key: _name(value, self.old_names) for key, value in before.items() if value not in new_values}
        added = {key: _name(value, self.new_names) for key, value in after.items() if value not in old_values}
        source = re.fullmatch(r"sources\.(.+)\.data\.", prefix)
        where = f" in the source {source[1]}" if source else ""
        if not gone and not added:
            yield f"the files{where} are in another order, or repeated otherwise"
        for key, name in added.items():
            was = next((each for each in gone if name and gone[each] == name), None if name else key)
            if was in gone:
                name = gone.pop(was)
                yield f"{prefix}{key} has changed" + (f" (the file {name})" if name else "")
            else:
                yield f"the file {name} is new{where}" if name else f"{prefix}{key} is new"
        for key, name in gone.items():
            yield f"the file {name} is gone{where}" if name else f"{prefix}{key} is gone"


def _name(described: str, names: Mapping[str, str]) -> str | None:
    return names.get(described.rpartition(" ")[2])
