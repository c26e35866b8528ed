"""The weights of a training run over time, as JSON Lines."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from mixprep.errors import DataError, OptionError
from mixprep.records import FORMAT_VERSION, from_json
from mixprep.storage.location import Location, PathOrUrl

_OPENING = b'{"format_version":%d,"step":' % FORMAT_VERSION


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One line. Every dict is by source, and a source may first appear partway through a run."""

    format_version: int = FORMAT_VERSION
    step: int
    weights: dict[str, float]
    """What this step was drawn by, and every step up to the next entry. They sum to 1."""
    losses: dict[str, float] = field(default_factory=dict)
    """The finite losses of the report that took effect at this step."""
    unit: str = "rows"
    """What the weights are shares of: `rows`, `tokens` or `trained_tokens`."""
    drawn: dict[str, int] = field(default_factory=dict)
    """How much of `unit` the run has drawn, this step included."""
    epochs: dict[str, float] = field(default_factory=dict)
    """How many times the run has gone through each source, this step included."""


def history_path(location: PathOrUrl) -> Path:
    place = Location.of(location)
    if place.remote:
        raise OptionError(
            f"the weights' history is {place}, but lines can be added only to a local file. "
            "Give a path, and copy the file with your checkpoints."
        )
    return place.path


def append_entry(location: PathOrUrl, entry: Entry) -> None:
    path = history_path(location)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(msgspec.json.encode(entry) + b"\n")


def drop_torn_line(location: PathOrUrl) -> None:
    """Removes the part of a line that a killed run left at the end, so that the file can be added to."""
    path = history_path(location)
    data = path.read_bytes() if path.is_file() else b""
    whole = data.rfind(b"\n") + 1
    if data[whole:] and _OPENING.startswith(data[whole : whole + len(_OPENING)]):
        os.truncate(path, whole)


def read_history(location: PathOrUrl) -> list[Entry]:
    """The entries, by ascending step. Where a resumed run went over steps again, its lines count."""
    path = history_path(location)
    entries: list[Entry] = []
    for number, line in enumerate(_whole_lines(path), 1):
        entry = from_json(line, Entry, f"line {number} of the weights' history {path}")
        while entries and entries[-1].step >= entry.step:
            entries.pop()
        entries.append(entry)
    if not entries:
        raise DataError(f"{path} holds no weights. Give the file that OnlineReader(history=...) wrote.")
    return entries


def _whole_lines(path: Path) -> list[bytes]:
    try:
        # A run that is still going, or was killed, may have written part of its last line.
        return path.read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise DataError(f"can't read the weights' history {path}: {error.strerror}.") from error
