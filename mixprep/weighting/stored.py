"""States as plain JSON values, which the training run keeps in its own checkpoints."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from mixprep.errors import DataError
from mixprep.store.manifest import FORMAT_VERSION

T = TypeVar("T")


def to_state(value: Any) -> dict[str, Any]:
    state: dict[str, Any] = msgspec.to_builtins(value)
    return state


def from_state(state: Mapping[str, Any], kind: type[T], what: str) -> T:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(f"{what} has format version {version}, which is too new. Upgrade mixprep.")
    try:
        return msgspec.convert(state, kind)
    except msgspec.ValidationError as error:
        raise DataError(
            f"{what} doesn't fit: {error}. Give it what its own state_dict() returned."
        ) from error
