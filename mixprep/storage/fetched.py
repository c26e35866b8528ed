"""Fetched files in the cache: each fetched once for all processes that share it, and evicted to fit a limit.

A file is filled in a scratch folder that no other process uses, under a lock of its own, and then renamed. So
a process that is killed leaves nothing that could be taken for the file. A file's modification time says when
it was last needed. Evicting one that a process of this host has mapped does that process no harm.
"""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mixprep.records import digest
from mixprep.storage.cache import ORIGIN, Lease, make_cache_folder
from mixprep.storage.folder import SCRATCH, Folder
from mixprep.storage.lock import TIMED, locked
from mixprep.storage.timed_lock import Locked

# A scratch folder's name holds the size that its file will have, and so reserves that room.
_RESERVATION = re.compile(r"(.+)\.(\d+)\.part")


@dataclass
class CacheBudget:
    """Where fetched files go, and how much the folders of one reader may hold in all."""

    home: Path
    limit: int | None = None
    folders: list[Path] = field(default_factory=list)


class FetchedFiles:
    """The files fetched from the URL `origin`. A name must stand for its content: none is fetched again."""

    def __init__(self, budget: CacheBudget, origin: str) -> None:
        self.budget, self.root = budget, budget.home / digest(origin)[:24]
        folder = Folder.at(self.root)
        self._lease = Lease(folder)
        make_cache_folder(self.root)
        if not self.has(ORIGIN):
            folder.write(ORIGIN, [origin.encode()])
        if self.root not in budget.folders:
            budget.folders.append(self.root)

    def has(self, name: str) -> bool:
        return (self.root / name).exists()

    def touch(self, names: Iterable[str]) -> None:
        """Marks these files as needed now. The last will be the last to be evicted."""
        for name in names:
            with suppress(OSError):
                os.utime(self.root / name)

    def get(self, name: str, size: int, fill: Callable[[Path], None]) -> Path:
        """The file, which `fill` writes if no process has yet. It will have about `size` bytes."""
        if not self.has(name):
            with locked(self.root / f"{name}.lock", name, wait=True):
                self._fill(name, size, fill, spare=None)
        self.touch([name])
        return self.root / name

    def get_ahead(self, name: str, size: int, fill: Callable[[Path], None], spare: Collection[str]) -> None:
        """As `get`, unless another process is at it, or only evicting one of `spare` would make room."""
        if not self.has(name):
            with suppress(Locked), locked(self.root / f"{name}.lock", name):
                self._fill(name, size, fill, spare)

    def _fill(
        self, name: str, size: int, fill: Callable[[Path], None], spare: Collection[str] | None
    ) -> None:
        if self.has(name):
            return
        # Whatever lies here is from a process that has lost the lock, and most likely was killed.
        reserved = self.root / f"{name}.{size}.part"
        shutil.rmtree(reserved, ignore_errors=True)
        scratch = reserved / uuid.uuid4().hex
        if self.budget.limit is None:
            scratch.mkdir(parents=True)
        else:
            with locked(self.budget.home / ".evicting.lock", name, wait=True):
                # A file that is needed now is fetched even if it doesn't fit.
                if not self._make_room(self.budget.limit - size, spare or ()) and spare is not None:
                    return
                scratch.mkdir(parents=True)
        try:
            fill(scratch / "file")
            (scratch / "file").replace(self.root / name)
        except FileNotFoundError:
            # A host that can't see the lock has taken this process for dead. It may have the file by now.
            if not self.has(name):
                raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):
                reserved.rmdir()

    def _make_room(self, most: int, spare: Collection[str]) -> bool:
        """Evicts the files that were needed longest ago. Whether at most `most` bytes are left."""
        held, evictable = 0, []
        for folder in self.budget.folders:
            # Scratch folders first: one that is finished meanwhile then counts twice, rather than not at all.
            held += sum(_reserved_by(path) for path in folder.glob("*.part"))
            for path in folder.glob("*"):
                if path.suffix not in (".part", ".lock", TIMED, SCRATCH):
                    with suppress(FileNotFoundError):
                        status = path.stat()
                        held += status.st_size
                        if path.name != ORIGIN and path.name not in spare:
                            evictable.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(evictable):
            if held <= most:
                break
            path.unlink(missing_ok=True)
            held -= size
        return held <= most


def _reserved_by(scratch: Path) -> int:
    """The room that a running fetch will take. The scratch folder of one that was killed is removed."""
    if not (found := _RESERVATION.fullmatch(scratch.name)):
        return 0
    try:
        with locked(scratch.with_name(f"{found[1]}.lock"), found[1]):
            shutil.rmtree(scratch, ignore_errors=True)
            return 0
    except Locked:
        return int(found[2])
