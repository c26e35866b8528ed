"""One writer at a time for a local folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixprep.errors import MixprepError


@contextmanager
def locked(path: Path, what: str, *, wait: bool = False) -> Iterator[None]:
    """Holds the lock file `path`. The kernel lets go when the process dies, so none is ever stale."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        except FileNotFoundError:
            continue
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise MixprepError(
                    f"another mixprep run is writing {what}. Wait for it to end, or choose another folder."
                ) from None
            # The last holder removes the file, and a lock on a removed file guards nothing.
            current = False
            with suppress(FileNotFoundError):
                current = os.path.samestat(os.fstat(descriptor), path.stat())
            if current:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        finally:
            os.close(descriptor)
