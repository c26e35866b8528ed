"""Stored JSON records: how they are written, and checked for their version and their types."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from mixprep.errors import RESTORE, DataError
from mixprep.version import __version__

FORMAT_VERSION = 2
T = TypeVar("T")
Json = dict[str, Any]


def to_json(value: Any) -> bytes:
    """A dataclass or a JSON value as an indented file."""
    # Asked to indent, `json` falls back on its slow encoder.
    return msgspec.json.format(json.dumps(msgspec.to_builtins(value)).encode(), indent=1) + b"\n"


def from_json(data: bytes, kind: type[T], place: str, upgrade: Callable[[Json], Json] | None = None) -> T:
    """A stored dataclass with a `format_version`, checked. A newer format is refused by name.

    `upgrade` is the function of `dataset/upgrade.py` for a record whose format has changed.
    """
    try:
        value = msgspec.json.decode(data, type=dict[str, Any])
        version = value.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DataError(
                f"{place} has format version {version}, and mixprep {__version__} reads up to "
                f"version {FORMAT_VERSION}. Upgrade mixprep."
            )
        if upgrade and version == 1:
            value = upgrade(value) | {"format_version": FORMAT_VERSION}
        return msgspec.convert(value, kind)
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{place} is damaged: {error}. {RESTORE}") from error


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
