"""Locks on a file system. They are the kernel's, which end with their holder, where all hosts heed those.

Elsewhere a `TimedLock` stands in. Lustre and NFS are often mounted with no locks, or with locks for one host.
"""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from mixprep.storage.folder import Folder
from mixprep.storage.timed_lock import Locked, TimedLock, timed_lock

TIMED = ".timed-lock"
"""How the name of the folder ends that stands in for a lock file."""
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_MOUNTS = Path("/proc/self/mountinfo")
# Such a mount grants every lock, and tells no other host.
_ONE_HOST_ONLY = re.compile(r" - fuse[. ]|[ ,](localflock|nolock|local_lock=(all|flock|posix))\b")

_descriptors: set[int] = set()


def _close_in_child() -> None:
    """A forked worker would otherwise keep its parent's locks alive, even after the parent is killed."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_in_child)


@cache
def _locks_stay_on_host(device: int) -> bool:
    with suppress(OSError):
        mounts, number = _MOUNTS.read_text(errors="replace"), f"{os.major(device)}:{os.minor(device)}"
        return any(_ONE_HOST_ONLY.search(line) for line in mounts.splitlines() if f" {number} " in line)
    return False


def require_shared_locks(descriptor: int) -> None:
    """Fails as a file system with no locks does, if other hosts wouldn't see a lock on this open file."""
    if _locks_stay_on_host(os.fstat(descriptor).st_dev):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@contextmanager
def _flock(descriptor: int, mode: int, what: str, wait: bool) -> Iterator[None]:
    """Locks an open file for the block, and closes it afterwards."""
    _descriptors.add(descriptor)
    try:
        try:
            require_shared_locks(descriptor)
            fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Locked.by_a_writer_of(what) from None
        yield
    finally:
        if descriptor in _descriptors:
            _descriptors.remove(descriptor)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@contextmanager
def _locked_file(path: Path, what: str, wait: bool) -> Iterator[None]:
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
def locked(path: Path, what: str, *, wait: bool = False, watch: bool = False) -> Iterator[TimedLock | None]:
    """Holds the lock file `path`, which is made for the block and removed after it, or raises Locked.

    Where a timed lock stands in, it gives that. `watch` then takes the time to tell if a holder was killed.
    """
    with ExitStack() as stack:
        timed = None
        try:
            stack.enter_context(_locked_file(path, what, wait))
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            path.unlink(missing_ok=True)
            folder = Folder(str(path.with_suffix(TIMED)))
            timed = stack.enter_context(timed_lock(folder, what, wait=wait, watch=watch))
        yield timed


@contextmanager
def locked_folder(path: Path, *, shared: bool) -> Iterator[None]:
    """Locks a folder itself, which takes no right to write. Shared holders keep out an exclusive one."""
    with ExitStack() as stack:
        # There may be no folder yet, and NFS locks only files.
        with suppress(OSError):
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            stack.enter_context(_flock(os.open(path, os.O_RDONLY), mode, str(path), wait=False))
        yield
