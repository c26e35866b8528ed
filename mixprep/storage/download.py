"""Fetching a file whose hash is known, with retries."""

from pathlib import Path

from mixprep.errors import DataError
from mixprep.storage.checksums import has_checksum
from mixprep.storage.folder import Folder
from mixprep.storage.retries import with_retries


def download(folder: Folder, name: str, checksum: str | None, target: Path, *, retry: bool = True) -> None:
    """Copies a file to `target`, which the caller moves into place, and checks its hash if one is given.

    Raises FileNotFoundError if the file is missing, and a DataError that names it if it is damaged.
    """
    # A second try tells damage on the way from damage at the source.
    for _ in range(2):
        if retry:
            with_retries(lambda: folder.copy_to(name, target))
        else:
            folder.copy_to(name, target)
        if checksum is None or has_checksum(target, checksum):
            return
        target.unlink()
    raise DataError(
        f"{folder}/{name} is damaged: its checksum is not the recorded one. Upload it or build it again."
    )
