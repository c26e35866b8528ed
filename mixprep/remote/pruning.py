"""`mixprep cache`: what the cache holds, and removing what is no longer needed."""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TypedDict

from mixprep.dataset.dataset import link_location
from mixprep.dataset.manifest import MANIFEST, parse_manifest, read_manifest
from mixprep.errors import DataError, MixprepError
from mixprep.progress import human_bytes, log
from mixprep.quantities import parse_bytes, parse_seconds
from mixprep.storage.cache import (
    INPUT_HASHES,
    KINDS,
    ORIGIN,
    cache_entry_of,
    cache_home,
    dependents_folder,
    noted_dependents,
    unless_leased,
)
from mixprep.storage.folder import Folder
from mixprep.storage.lock import TIMED, locked
from mixprep.storage.output import WORK
from mixprep.storage.timed_lock import Locked

_TRASH = ".removed"


class EntrySummary(TypedDict):
    kind: str
    path: str
    origin: str | None
    """The URL or the input files that it was made from."""
    bytes: int
    last_used: str
    in_use: bool
    """Whether a running command or reader needs it. With no file locks: whether it was used within a day."""
    needed_by: list[str]
    """The unmaterialized mixtures that read it."""


class CacheResult(TypedDict):
    path: str
    bytes: int
    entries: list[EntrySummary]
    """Those that stay, the most recently used first."""
    removed: list[EntrySummary]
    dry_run: bool


def prune_cache(
    max_size: int | str | None = None, max_age: str | None = None, *, dry_run: bool = False
) -> CacheResult:
    """Removes entries unused for `max_age`, then the least recently used down to `max_size`; lists the rest.

    An entry that a running command or an unmaterialized mixture needs always stays.

        prune_cache(max_size="50GB", max_age="30d")["removed"]
    """
    limit = None if max_size is None else parse_bytes(max_size, "max_size")
    oldest = None if max_age is None else time.time() - parse_seconds(max_age, "max_age")
    found = sorted((*_last_use_and_size(path), path) for path in _entry_paths())
    total = sum(size for _, size, _ in found)
    needs = cache(_entries_needed_by)
    kept: list[EntrySummary] = []
    removed: list[EntrySummary] = []
    for last_use, size, path in found:
        unwanted = (oldest is not None and last_use < oldest) or (limit is not None and total > limit)
        with _unless_in_use(path, last_use) as free:
            entry: EntrySummary = {
                "kind": path.parent.name,
                "path": str(path),
                "origin": _origin(path),
                "bytes": size,
                "last_used": datetime.fromtimestamp(last_use, UTC).isoformat(timespec="seconds"),
                "in_use": not free,
                "needed_by": [str(each) for each in noted_dependents(path) if _needs(needs(each), path)],
            }
            if unwanted and free and not entry["needed_by"]:
                if not dry_run:
                    _remove(path)
                removed.append(entry)
                total -= size
            else:
                kept.append(entry)
    if limit is not None and total > limit:
        log.warning(f"{human_bytes(total)} stay, as running commands or unmaterialized mixtures need them")
    home = cache_home().resolve()
    return {"path": str(home), "bytes": total, "entries": kept[::-1], "removed": removed, "dry_run": dry_run}


def _entry_paths() -> Iterator[Path]:
    """Only in mixprep's own folders, since MIXPREP_CACHE may name one that holds other things too."""
    for kind in KINDS:
        for path in (cache_home().resolve() / kind).glob("*"):
            hidden = path.name.startswith(".") and not path.name.endswith((WORK, _TRASH))
            if not hidden and path.suffix not in (".lock", TIMED):
                yield path


def _last_use_and_size(entry: Path) -> tuple[float, int]:
    size, last_use = 0, 0.0
    for path in [entry, *entry.rglob("*")]:
        with suppress(FileNotFoundError):
            status = path.lstat()
            size += 0 if path.is_dir() else status.st_size
            last_use = max(last_use, status.st_mtime)
    return last_use, size


def _origin(entry: Path) -> str | None:
    folder = Folder(str(entry))
    if entry.name == INPUT_HASHES:
        return "hashes of input files"
    if url := folder.read(ORIGIN):
        return url.decode(errors="replace")
    with suppress(DataError):
        if inputs := (manifest := read_manifest(folder)).inputs:
            names = inputs[0].name + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")
            return f"list of the parts of {names}" if manifest.members else names
    return None


@contextmanager
def _unless_in_use(entry: Path, last_use: float) -> Iterator[bool]:
    """Whether no process is reading or writing `entry`. If so, none can start to before the block ends."""
    # An unfinished build, a push and a fetch each hold a lock file; a reader holds a lease.
    locks = [entry / "lock", entry.with_name(f".{entry.name}{WORK}") / "lock", entry.with_suffix(".lock")]
    with ExitStack() as stack:
        try:
            free = stack.enter_context(unless_leased(entry, last_use))
            for lock in locks:
                if lock.exists():
                    stack.enter_context(locked(lock, str(entry)))
        except Locked:
            free = False
        yield free


def _entries_needed_by(dataset: Folder) -> set[Path | None] | None:
    """The entries that a dataset reads, through its links and their members. None if that can't be told."""
    needed, waiting, seen = set(), [dataset], {dataset}
    try:
        while waiting:
            folder = waiting.pop()
            needed.add(cache_entry_of(folder))
            if data := folder.read(MANIFEST):
                manifest = parse_manifest(data, MANIFEST)
                paths = [*(link.path for link in manifest.links), *manifest.members]
                others = {Folder.at(link_location(folder, path)) for path in paths}
                waiting += others - seen
                seen |= others
    except (MixprepError, OSError):
        return None
    return needed


def _needs(needed: set[Path | None] | None, entry: Path) -> bool:
    # A mixture that can't be read now may be mended.
    return needed is None or entry in needed


def _remove(entry: Path) -> None:
    shutil.rmtree(dependents_folder(entry).path(), ignore_errors=True)
    if entry.is_symlink() or not entry.is_dir():
        entry.unlink(missing_ok=True)
        return
    # Renamed first, so that a kill leaves no half of an entry under its name.
    shutil.rmtree(entry.rename(entry.with_name(f".{uuid.uuid4().hex}{_TRASH}")))
