"""The one cache, and the marks that keep `mixprep cache` from pruning what is still needed.

It has a folder for each kind of thing, such as `sources` or `datasets`. An *entry* is a file or folder in one
of those, and is kept or pruned whole.
"""

import fcntl
import os
import re
import shutil
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixprep.errors import MixprepError, OptionError
from mixprep.progress import human_bytes, log
from mixprep.records import digest
from mixprep.storage.folder import Folder

KINDS = ("datasets", "filters", "push", "sources", "tokenizers")

ORIGIN = "origin.url"
"""The file that says what an entry was fetched or made from."""
CHOOSE_A_CACHE = "Set MIXPREP_CACHE to a folder that you can write, or give `mixprep mix` a --cache-dir."
LARGER_CACHE = "Set MIXPREP_CACHE to a folder on a larger disk."

# An entry is in use while some process has a lock on its byte of this file. So one descriptor serves for
# any number of entries, and a process that is killed holds nothing.
_IN_USE = ".in-use"
_NEEDED_BY = ".needed-by"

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


def parse_bytes(size: int | float | str, option: str) -> int:
    """A size such as 50GB, 1.5TiB or 200M, in bytes."""
    found = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d\d?)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not found:
        raise OptionError(f"{option} is {size!r}. Give a size such as 50GB, or a number of bytes.")
    unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return int(float(found[1].replace("_", "")) * unit)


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
            with suppress(OSError), _guard:
                place = _lock_place(entry)
                fcntl.lockf(place[0], fcntl.LOCK_SH, 1, place[1])
                _holders[place] += 1
                weakref.finalize(self, _release, place)
                os.utime(entry)

    def __reduce__(self) -> tuple[type["Lease"], tuple[Folder]]:
        return Lease, (self.folder,)


@contextmanager
def unless_leased(entry: Path) -> Iterator[bool]:
    """Whether nobody has a lease on `entry`. If so, nobody gets one before the block ends."""
    with _guard:
        place = _lock_place(entry)
        free = not _holders[place]
        if free:
            try:
                fcntl.lockf(place[0], fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place[1])
            except (BlockingIOError, PermissionError):
                free = False
        try:
            yield free
        finally:
            if free:
                fcntl.lockf(place[0], fcntl.LOCK_UN, 1, place[1])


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
