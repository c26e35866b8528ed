"""Locks between the processes of one machine. The kernel lets go when a holder dies, so none is stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mixprep.errors import MixprepError

_descriptors: set[int] = set()


class Locked(MixprepError):
    """Another process holds the lock."""


def _close_in_child() -> None:
    """A forked worker would otherwise keep its parent's locks alive, even after the parent is killed."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def _flock(descriptor: int, mode: int, what: str, wait: bool) -> Iterator[None]:
    """Locks an open file for the block, and closes it afterwards."""
    _descriptors.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Locked(
                f"another mixprep run is writing {what}. Wait for it to end, or choose another folder."
            ) from None
        yield
    finally:
        if descriptor in _descriptors:
            _descriptors.remove(descriptor)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@contextmanager
def locked(path: Path, what: str, *, wait: bool = False) -> Iterator[None]:
    """Holds the lock file `path`, which is made for the block and removed after it."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        except FileNotFoundError:
            continue
        with _flock(descriptor, fcntl.LOCK_EX, what, wait):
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


@contextmanager
def locked_folder(path: Path, *, shared: bool, wait: bool = False) -> Iterator[None]:
    """Locks a folder itself, which takes no right to write. Shared holders keep out an exclusive one."""
    with ExitStack() as stack:
        # There may be no folder yet, and NFS locks only files.
        with suppress(OSError):
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            stack.enter_context(_flock(os.open(path, os.O_RDONLY), mode, str(path), wait))
        yield
