"""The one cache, and the marks that keep `mixprep cache` from pruning what is still needed.

It has a folder for each kind of thing, such as `sources` or `datasets`. An *entry* is a file or folder in one
of those, and is kept or pruned whole.
"""

import fcntl
import os
import shutil
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mixprep.errors import MixprepError
from mixprep.progress import human_bytes, log
from mixprep.records import digest
from mixprep.storage.folder import Folder
from mixprep.storage.lock import NO_LOCKS, require_shared_locks

KINDS = ("datasets", "filters", "push", "sources", "tokenizers")

INPUT_HASHES = "input-hashes"
"""The entry of `sources` that remembers the hash of each input file."""
ORIGIN = "origin.url"
"""The file that says what an entry was fetched or made from."""
CHOOSE_A_CACHE = "Set MIXPREP_CACHE to a folder that you can write, or give `mixprep mix` a --cache-dir."
LARGER_CACHE = "Set MIXPREP_CACHE to a folder on a larger disk."

# An entry is in use while some process has a lock on its byte of this file. So one descriptor serves for
# any number of entries, and a process that is killed holds nothing.
_IN_USE = ".in-use"
_NEEDED_BY = ".needed-by"
# With no locks, nobody can tell whether a process on another host still needs an entry.
_IN_USE_WITHOUT_LOCKS_SECONDS = 86400

_descriptors: dict[tuple[int, int], int] = {}
_holders: Counter[tuple[int, int]] = Counter()
_guard = threading.RLock()


def cache_home() -> Path:
    """Where tokenizers, tokenized sources and the shards of remote datasets are kept."""
    if chosen := os.environ.get("MIXPREP_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mixprep"


def sources_cache(chosen: str | None = None) -> Folder:
    """Where parts are kept, and the sources made of them: in the folder `chosen`, or in the cache."""
    return Folder.at(chosen or cache_home() / "sources")


def shares_disk_with_cache(folder: Folder) -> bool:
    """Whether the cache can be written, and has as much room as `folder`, since they share a file system."""
    with suppress(OSError):
        (home := sources_cache().path()).mkdir(parents=True, exist_ok=True)
        return (
            not folder.remote
            and os.access(home, os.W_OK)
            and home.stat().st_dev == folder.path().stat().st_dev
        )
    return False


def make_cache_folder(path: Path) -> None:
    """Makes a folder in the cache, or says how to choose a cache that can be written."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MixprepError(f"can't write the cache {path}: {error.strerror}. {CHOOSE_A_CACHE}") from error


def cache_entry_of(folder: Folder) -> Path | None:
    """The entry that holds `folder`, if that lies in the cache."""
    home = cache_home().resolve()
    if folder.remote or not folder.path().is_relative_to(home):
        return None
    parts = folder.path().relative_to(home).parts
    return home.joinpath(*parts[:2]) if len(parts) >= 2 else None


def announce_room(what: str, needed: int, folder: Path, fix: str) -> None:
    """Says how much disk `what` takes, and refuses if there is too little."""
    make_cache_folder(folder)
    free = shutil.disk_usage(folder).free
    message = f"{what} takes {human_bytes(needed)} of disk in {folder} ({human_bytes(free)} free)"
    if needed > free:
        raise MixprepError(f"{message}. {fix}")
    # A warning, so that a training script with no logging set up shows it too.
    log.warning(message, extra={"about_machine": True})


class Lease:
    """While this object lives, the cache entry that holds `folder` is not pruned. A copy has its own lease.

    For a folder outside the cache, or in one that can't be written, it does nothing.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        if entry := cache_entry_of(folder):
            with suppress(OSError):
                os.utime(entry)
            with suppress(OSError), _guard:
                place = _lock_place(entry)
                _holders[place] += 1
                weakref.finalize(self, _release, place)
                fcntl.lockf(place[0], fcntl.LOCK_SH, 1, place[1])

    def __reduce__(self) -> tuple[type["Lease"], tuple[Folder]]:
        return Lease, (self.folder,)


@contextmanager
def unless_leased(entry: Path, last_use: float) -> Iterator[bool]:
    """Whether nobody has a lease on `entry`. If so, nobody gets one before the block ends.

    On a file system without locks, an entry counts as leased for a day after its `last_use`.
    """
    with _guard, ExitStack() as stack:
        descriptor, byte = _lock_place(entry)
        if free := not _holders[descriptor, byte]:
            try:
                require_shared_locks(descriptor)
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                stack.callback(fcntl.lockf, descriptor, fcntl.LOCK_UN, 1, byte)
            except OSError as error:
                free = error.errno in NO_LOCKS and time.time() - last_use > _IN_USE_WITHOUT_LOCKS_SECONDS
        yield free


def _lock_place(entry: Path) -> tuple[int, int]:
    """The descriptor and the byte to lock. The file stays open, as closing it would drop every lock on it."""
    path = entry.parent.parent / _IN_USE
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    status = path.stat()
    file = status.st_dev, status.st_ino
    if file not in _descriptors:
        _descriptors[file] = os.open(path, os.O_RDWR)
    return _descriptors[file], int(digest(entry.parts[-2:])[:12], 16)


def _release(place: tuple[int, int]) -> None:
    with _guard:
        _holders[place] -= 1
        if not _holders[place]:
            del _holders[place]
            with suppress(OSError):
                fcntl.lockf(place[0], fcntl.LOCK_UN, 1, place[1])


def note_dependent(locations: Iterable[str], mixture: Folder) -> None:
    """Records that an unmaterialized mixture reads these folders, for those that lie in the cache."""
    for entry in filter(None, (cache_entry_of(Folder.at(location)) for location in locations)):
        notes, name = dependents_folder(entry), digest(mixture.location)[:24]
        with suppress(OSError):
            if notes.size(name) is None:
                notes.write(name, [os.fsencode(mixture.location)])


def noted_dependents(entry: Path) -> list[Folder]:
    """The mixtures that have read `entry`. They may have been rebuilt or deleted since."""
    notes = dependents_folder(entry)
    return [Folder(os.fsdecode(data)) for name in sorted(notes.sizes()) if (data := notes.read(name))]


def dependents_folder(entry: Path) -> Folder:
    return Folder(str(entry.parent / _NEEDED_BY / entry.name))
