"""Fetching bytes that can be checked, with retries."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mixprep.errors import DataError
from mixprep.storage.checksums import has_checksum
from mixprep.storage.folder import Folder
from mixprep.storage.retries import with_retries

T = TypeVar("T")
WRONG_CHECKSUM = "is damaged: its checksum is not the recorded one. Upload it or build it again."


def fetch_sound(fetch: Callable[[], T], is_sound: Callable[[T], bool], refusal: str, retry: bool = True) -> T:
    """What `fetch` gives, if it is sound. A second try tells damage on the way from damage at the source."""
    for _ in range(2):
        if is_sound(fetched := with_retries(fetch) if retry else fetch()):
            return fetched
    raise DataError(refusal)


def download(folder: Folder, name: str, checksum: str | None, target: Path, *, retry: bool = True) -> None:
    """Copies a file to `target`, in a scratch folder of the caller's, and checks its hash if one is given.

    Raises FileNotFoundError if the file is missing, and a DataError that names it if it is damaged.
    """
    fetch_sound(
        lambda: folder.copy_to(name, target),
        lambda _: checksum is None or has_checksum(target, checksum),
        f"{folder}/{name} {WRONG_CHECKSUM}",
        retry,
    )
