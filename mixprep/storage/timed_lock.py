"""A lock made of plain files, for an object store and for a file system that has no locks.

The lock is a folder of numbered records, and belongs to the run that wrote the highest. That run renews its
record every few seconds, and the lock runs out if it stops. The next run then creates the next number, by a
write that fails if the file exists. So no run has to remove another's record in order to take over.

A run may be stalled for longer than its lock lasts. So it calls `check` before each step that destroys.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from mixprep.errors import MixprepError
from mixprep.progress import log
from mixprep.storage.folder import AccessDenied, Folder
from mixprep.storage.retries import with_retries

RENEW_SECONDS = 2.0
LEASE_SECONDS = 30.0
"""A lock runs out once another run has watched it for this long, and has seen no renewal."""
SETTLE_SECONDS = 2.0
"""Where the last write wins, this is how long a run waits for that of another which started with it."""

_POLL_SECONDS = 0.2
# Two hosts' clocks may disagree, so a record's own time only spares the watching if it is long past.
_LONG_PAST_SECONDS = 900


class Locked(MixprepError):
    """Another run holds the lock."""

    @staticmethod
    def by_a_writer_of(what: str, host: str = "") -> "Locked":
        where = f", on {host}" if host else ""
        return Locked(
            f"another mixprep run is writing {what}{where}. Wait for it to end, or choose another folder."
        )


@dataclass(frozen=True)
class _Holder:
    run: str = ""
    host: str = ""
    process_table: str = ""
    """Equal for processes that can look up each other's ids. Empty if that is not known."""
    process: int = 0
    renewed: float | None = None
    """It is 0 in a lock that was given up, and None in one that is being written."""

    def has_ended(self) -> bool:
        """Whether that can be told at once."""
        if self.renewed is not None and time.time() - self.renewed > _LONG_PAST_SECONDS:
            return True
        is_here = bool(self.process_table) and self.process_table == _process_table()
        return is_here and not _is_running(self.process)


def _process_table() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _latest(folder: Folder) -> tuple[int, _Holder]:
    """The highest record, and its number."""
    while number := max(map(int, filter(str.isdecimal, folder.sizes())), default=0):
        # It may have been removed since the listing.
        if (data := folder.read(str(number))) is not None:
            with suppress(ValueError):
                return number, msgspec.json.decode(data, type=_Holder)
            return number, _Holder()
    return 0, _Holder(renewed=0)


def outlast(folder: Folder, what: str, *, wait: bool = False, watch: bool = True) -> int:
    """Returns the number of the last record once that has run out. Raises Locked at a sign of life.

    With `wait`, it waits for a living holder too. Without `watch`, any holder that may be alive counts as so.
    """
    seen, since, has_said = with_retries(lambda: _latest(folder)), time.monotonic(), False
    while not seen[1].has_ended() and (silence := time.monotonic() - since) < LEASE_SECONDS:
        if not (wait or watch):
            raise Locked.by_a_writer_of(what, seen[1].host)
        if silence > 2 * RENEW_SECONDS and not has_said:
            log.info(f"the run that locked {what} is silent; its lock ends within {LEASE_SECONDS:.0f} s")
            has_said = True
        time.sleep(_POLL_SECONDS)
        if (found := with_retries(lambda: _latest(folder))) != seen:
            if not wait:
                raise Locked.by_a_writer_of(what, seen[1].host)
            seen, since = found, time.monotonic()
    return seen[0]


class TimedLock:
    """One run's try for one number. Get one that has succeeded from `timed_lock`."""

    def __init__(self, folder: Folder, number: int, what: str) -> None:
        self._folder, self._number, self._what = folder, number, what
        self._holder = _Holder(uuid.uuid4().hex, socket.gethostname(), _process_table(), os.getpid())

    def check(self) -> None:
        """Refuses to go on if another run has the lock by now."""
        if not with_retries(self._is_ours):
            raise Locked(
                f"another mixprep run has taken over {self._what}, so this one has stopped and leaves it "
                "to that one. Wait for it to end, or choose another folder."
            )

    def _is_ours(self) -> bool:
        number, holder = _latest(self._folder)
        return (number, holder.run) == (self._number, self._holder.run)

    def _record(self, renewed: float) -> bytes:
        return msgspec.json.encode(replace(self._holder, renewed=renewed))

    def acquire(self) -> bool:
        def create() -> bool:
            return self._folder.create(str(self._number), self._record(time.time()))

        # A second success shows a store that ignores the condition. And since a failed write may have
        # landed, only reading the record tells whose it is.
        if with_retries(create) and with_retries(create):
            time.sleep(SETTLE_SECONDS)
        return with_retries(self._is_ours)

    def renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(RENEW_SECONDS):
            # The lock outlasts a few failures.
            with suppress(MixprepError, OSError):
                if self._is_ours():
                    self._folder.write(str(self._number), [self._record(time.time())])

    def release(self) -> None:
        if not self._is_ours():
            return
        try:
            self._folder.remove(self._folder.sizes())
        except AccessDenied:
            self._folder.write(str(self._number), [self._record(0)])
        if not self._folder.remote:
            self._folder.path().rmdir()


@contextmanager
def timed_lock(folder: Folder, what: str, *, wait: bool = False, watch: bool = True) -> Iterator[TimedLock]:
    """Holds the lock `folder` for the block, or raises Locked. See `outlast` for the keywords."""
    while not (lock := TimedLock(folder, outlast(folder, what, wait=wait, watch=watch) + 1, what)).acquire():
        if not wait:
            raise Locked.by_a_writer_of(what)
    ended = threading.Event()
    renewer = threading.Thread(target=lock.renew_until, args=[ended], name="mixprep-lock", daemon=True)
    renewer.start()
    try:
        yield lock
    finally:
        ended.set()
        renewer.join()
        # A lock that stays behind runs out.
        with suppress(MixprepError, OSError):
            lock.release()
