"""Fetching a file whose hash is known, with retries."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mixprep.errors import DataError
from mixprep.progress import log
from mixprep.storage.folder import Folder, StoreError

T = TypeVar("T")

WAITS = (1, 2, 4, 8, 15)
"""Seconds between the attempts at one request, on top of the quick retries of the store's own client."""


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_retries(request: Callable[[], T]) -> T:
    """`request()`, tried again while the store can't be reached or reports an error of its own."""
    for wait in WAITS:
        try:
            return request()
        except StoreError as error:
            log.info(f"{error} Trying again in {wait} s.")
            time.sleep(wait)
    return request()


def download(folder: Folder, name: str, sha256: str | None, target: Path, *, retry: bool = True) -> None:
    """Copies a file to `target`, which the caller moves into place, and checks its hash if one is given.

    Raises FileNotFoundError if the file is missing, and a DataError that names it if it is damaged.
    """
    # A second try tells damage on the way from damage at the source.
    for _ in range(2):
        if retry:
            with_retries(lambda: folder.copy_to(name, target))
        else:
            folder.copy_to(name, target)
        if sha256 is None or sha256_of(target) == sha256:
            return
        target.unlink()
    raise DataError(
        f"{folder}/{name} is damaged: its SHA-256 is not the recorded one. Upload it or build it again."
    )
