"""What an `OnlineReader` saves in a checkpoint."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from mixprep.errors import DataError
from mixprep.records import FORMAT_VERSION
from mixprep.weighting.weights import Weights


@dataclass(frozen=True, kw_only=True)
class SourceState:
    identity: str
    """A hash of the source's rows."""
    cursor: Annotated[list[int], msgspec.Meta(min_length=3, max_length=3)]
    credit: float
    drawn: int
    ended: bool
    initial_weight: float
    """As the reader was opened, to tell whether a resumed run asks for other weights."""
    weight: float
    """As the policy last gave it, before bounds and caps."""


@dataclass(frozen=True, slots=True)
class Pending:
    """A report, or weights set by hand, that take effect at the step `due`."""

    due: int
    step: int
    losses: Weights | None = None
    weights: Weights | None = None


@dataclass(frozen=True, kw_only=True)
class OnlineState:
    format_version: int = FORMAT_VERSION
    step: int
    """How many steps have been read."""
    settings: dict[str, Any]
    """The options that cursors and credits depend on."""
    sources: dict[str, SourceState]
    method: str
    policy: dict[str, Any]
    pending: list[Pending]


def check_fit(saved: OnlineState, settings: dict[str, Any], identities: dict[str, str]) -> None:
    """Refuses a state whose cursors would mean other rows here."""
    for name, value in settings.items():
        if saved.settings.get(name) != value:
            raise DataError(
                f"the state was saved with {name}={saved.settings.get(name)!r}, and this reader has "
                f"{name}={value!r}. Open it as the run began."
            )
    for name, source in saved.sources.items():
        if name not in identities:
            raise DataError(
                f"the state has a source {name!r}, which this reader lacks. Keep it, under that name; "
                "to draw no more from it, give it the weight 0."
            )
        if source.identity != identities[name]:
            raise DataError(
                f"the source {name!r} has other rows than when the state was saved: its identity was "
                f"{source.identity} and is {identities[name]}. Restore it, and add new rows as a new source."
            )
