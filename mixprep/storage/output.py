"""An output folder that appears whole or not at all, built from parts that each commit alone.

A local folder is built beside its place and swapped in. An object store, a mount point and the working
directory can't be swapped, so they are written in place:

1. Parts go straight to their place. Their names hold a hash, so none replaces a part of the old output.
2. Small files, whose names the old output may be using, wait in the work folder.
3. The marker file is written. This is the commit: from here on the folder holds the new output.
4. The waiting files move to their place, and the old output's files are removed.

If a run is killed during 4, readers find the waiting files through `unfinished_commit`, and the next run
finishes the job.
"""

import ctypes
import errno
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.progress import log
from mixprep.records import FORMAT_VERSION, from_json, to_json
from mixprep.storage.cache import CHOOSE_A_CACHE, cache_entry_of
from mixprep.storage.checksums import QUICK, checksum_of
from mixprep.storage.folder import SCRATCH, AccessDenied, Folder, refuse_hub_output
from mixprep.storage.location import PathOrUrl
from mixprep.storage.lock import TIMED, locked, locked_folder
from mixprep.storage.timed_lock import TimedLock, outlast, timed_lock

T = TypeVar("T")

WORK = ".mixprep-partial"
WAITING = f"{WORK}/waiting"
PART = re.compile(r"-[0-9a-f]{12}(-tokens|-mask)?\.(arrow|parquet|jsonl|bin|idx|npy|csv\.gz)$")
"""How the name of a file that a task wrote ends: with a hash of its content."""

_BUILD, _COMMIT, _LOCK = "build.json", "commit.json", "lock"
_AT_FDCWD, _EXCHANGE = -100, 2


@dataclass(frozen=True, kw_only=True)
class _TaskRecord:
    format_version: int = FORMAT_VERSION
    build: str
    result: msgspec.Raw
    checksum: str
    """Of `result`."""
    files: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class _BuildRecord:
    format_version: int = FORMAT_VERSION
    key: str
    """What is being built. A later run with the same key goes on with this build."""
    id: str
    before: list[str]
    """The files that the folder held when the build began."""


@dataclass(frozen=True, kw_only=True)
class CommitRecord:
    """Written just before a build's small files, to say how the build ends."""

    format_version: int = FORMAT_VERSION
    build: str
    marker: str
    marker_sha256: str
    small_files: list[str]
    waiting: list[str]
    """The small files that are in `WAITING`, and go to their place after the marker."""
    obsolete: list[str]
    """The files to remove after the marker."""


@dataclass(frozen=True)
class StagingDir:
    """Where tasks write. It can be sent to any worker."""

    data: Folder
    records: Folder
    build: str = ""
    """Tells this build's records from those that another could not remove."""
    checks_hashes: bool = False
    """Whether a finished file must have the hash that its name ends with, as in a cache that lives long."""

    def within(self, name: str) -> "StagingDir":
        """For a subfolder that commits with this build, such as a dataset's index."""
        return replace(self, data=self.data / name, records=self.records / name)

    def commit(self, task: str, result: Any, files: Mapping[str, int]) -> None:
        """Records that `task` has written `files`, given with their sizes, and what it returned."""
        data = msgspec.json.encode(result)
        checksum = hashlib.sha256(data).hexdigest()
        record = _TaskRecord(build=self.build, result=msgspec.Raw(data), checksum=checksum, files=dict(files))
        self.records.write(f"{task}.json", [msgspec.json.encode(record)])

    def finished(self, task: str, kind: type[T]) -> T | None:
        """What `task` returned in an earlier run of this build, if its files are still whole."""
        try:
            record = msgspec.json.decode(self.records.read(f"{task}.json") or b"", type=_TaskRecord)
            is_sound = record.checksum == hashlib.sha256(record.result).hexdigest()
            if is_sound and record.build == self.build and all(starmap(self._is_whole, record.files.items())):
                return msgspec.json.decode(record.result, type=kind)
        except (ValueError, DataError):
            pass  # The record is missing, damaged or from another release, so the work is done again.
        return None

    def _is_whole(self, name: str, size: int) -> bool:
        if self.data.size(name) != size:
            return False
        # A file in a store is checked by the task that reads it.
        if not self.checks_hashes or self.data.remote:
            return True
        return f"-{checksum_of([self.data.read(name) or b''], QUICK)[:12]}." in name


class Output:
    """The right to write one folder. Get it from `claim`, then call `begin` and `publish`."""

    def __init__(self, target: Folder) -> None:
        self.target = target
        path = target.path()
        self._in_place = target.remote or (path.is_dir() and not _can_swap(path))
        self.work = _work_of(target, self._in_place)
        self.data = target if self._in_place else self.work / "new"
        """Where the parts are until they are published."""
        self.unwritable: str | None = None
        """Why nothing can be written here. That is no error for a run that is up to date."""
        self._build: _BuildRecord | None = None
        self._timed_lock: TimedLock | None = None

    @contextmanager
    def locked(self, inside: Folder | None) -> Iterator[None]:
        """Keeps out the runs that would write this folder, the one that it is `inside`, or one within it."""
        target, work = self.target, self.work
        with ExitStack() as stack:
            if inside and not target.remote:
                stack.enter_context(locked_folder(inside.path(), shared=True))
            try:
                if target.remote:
                    lock = stack.enter_context(timed_lock(work / (_LOCK + TIMED), str(target)))
                    self._timed_lock = lock
                else:
                    stack.callback(_remove_if_empty, work.path())
                    self._timed_lock = stack.enter_context(locked(work.path(_LOCK), str(target), watch=True))
            except AccessDenied as error:
                self.unwritable = str(error)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise
                self.unwritable = f"{error.strerror}."
            if not target.remote:
                stack.enter_context(locked_folder(target.path(), shared=False))
            if self._timed_lock:
                # Each run looks only once it has its own lock, so of two, at least one sees the other.
                for other in self._other_timed_locks(inside):
                    outlast(other, str(inside or target))
            yield

    def _other_timed_locks(self, inside: Folder | None) -> set[Folder]:
        folders = {name.rpartition("/")[0] for name in self.target.sizes()}
        found = {self.target / name for name in folders if name.endswith(f"{WORK}/{_LOCK}{TIMED}")}
        if inside:
            found |= {_work_of(inside, in_place) / (_LOCK + TIMED) for in_place in {True, inside.remote}}
        return found - {self.work / (_LOCK + TIMED)}

    def check_lock(self) -> None:
        """Stops a run whose lock has passed to another, before it can harm that one's output."""
        if self._timed_lock:
            self._timed_lock.check()

    def existing(self) -> set[str]:
        """The files in the folder, less those of an unfinished run."""
        return finished_files(self.target)

    def begin(self, key: str) -> StagingDir:
        """Starts the build that `key` stands for, or goes on with it if a run left it unfinished."""
        if self.unwritable:
            fix = CHOOSE_A_CACHE if cache_entry_of(self.target) else "Choose another folder with --out."
            raise MixprepError(f"can't write {self.target}: {self.unwritable} {fix}")
        self.check_lock()
        self._build = _read_record(self.work, _BUILD, _BuildRecord)
        if self._build is None or self._build.key != key:
            self._build = _BuildRecord(key=key, id=uuid.uuid4().hex, before=sorted(self.existing()))
            self._remove_unfinished()
            self.work.write(_BUILD, [to_json(self._build)])
        return StagingDir(self.data, self.work / "done", self._build.id)

    def keep(self, names: Iterable[str]) -> None:
        """Makes these files of the old output parts of the new one, without writing them again."""
        if not self._in_place:
            self.data.remove(names := list(names))
            _link(self.target.path(), self.data.path(), names)

    def publish(self, parts: Collection[str], files: Mapping[str, bytes], made: Collection[str]) -> None:
        """Makes the folder hold `parts`, written by tasks, and `files`, of which the last is the marker.

        Of the files there before, those in `made` go and the others stay.
        """
        assert self._build, "publish comes after begin"
        self.check_lock()
        new, existing = {*parts, *files}, self.existing()
        foreign = existing - set(made) - {name for name in parts if PART.search(name)}
        if self._in_place:
            foreign -= new - set(self._build.before)
        if clashes := sorted(foreign & new):
            raise MixprepError(
                f"{self.target}/{clashes[0]} was not made by mixprep, and would be replaced. "
                "Move it, or choose another folder."
            )
        written = {name for name in self.data.sizes() if WORK not in name}
        if lost := sorted(set(parts) - written):
            raise lost_file(self.data, lost[0])
        *small_files, marker = files
        commit = CommitRecord(
            build=self._build.id,
            marker=marker,
            marker_sha256=hashlib.sha256(files[marker]).hexdigest(),
            small_files=small_files,
            waiting=small_files if self._in_place and marker in existing else [],
            obsolete=sorted(written - foreign - new) if self._in_place else [],
        )
        for name in commit.waiting:
            self.target.write(f"{WAITING}/{name}", [files[name]])
        self.work.write(_COMMIT, [to_json(commit)])
        if not self._in_place:
            self.data.remove(written - set(parts))
        for name in [] if commit.waiting else small_files:
            self.data.write(name, [files[name]])
        self.check_lock()
        self.data.write(marker, [files[marker]])
        if not self._in_place:
            if made:
                _flush(self.data.path(), new)
            _carry_over(self.target.path(), self.data.path(), foreign)
            _swap(self.data.path(), self.target.path(), self.work.path("old"))
        self._finish(commit)

    def recover(self) -> None:
        """Finishes a swap, a commit or the tidying after it, if a kill has cut that short."""
        if not self._in_place:
            aside = self.work.path("old")
            if aside.exists() and not self.target.path().exists():
                aside.rename(self.target.path())
        if commit := _made_commit(self.work, self.target):
            self._finish(commit)
        elif self.work.read(_BUILD) is None:
            with suppress(AccessDenied):
                self._clear()

    def abandon(self) -> None:
        """Removes what this run has written."""
        if self._build and not _commit_of(self.work, self._build):
            self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        if self._in_place and self.work.read(_BUILD):
            self._remove_or_warn(_files_in(self.target) - self.existing())
        self._clear()

    def _finish(self, commit: CommitRecord) -> None:
        for name in commit.waiting:
            if (data := self.target.read(f"{WAITING}/{name}")) is not None:
                self.target.write(name, [data])
        self._remove_or_warn(commit.obsolete)
        self._clear()

    def _remove_or_warn(self, names: Collection[str]) -> None:
        try:
            self.target.remove(names)
        except AccessDenied:
            if left := sorted(set(names) & set(self.target.sizes())):
                log.warning(
                    f"you may not delete in {self.target}, so {len(left):,} file(s) that are no part of the "
                    f"output stay there, such as {left[0]}. Have them removed before a tool reads the whole "
                    "folder."
                )

    def _clear(self) -> None:
        """Empties the work folder. The build's record goes first, which makes all the others void."""
        try:
            self.work.remove([_BUILD] if self.work.read(_BUILD) else [])
            if self.work.remote:
                self.work.remove(name for name in self.work.sizes() if not name.startswith(_LOCK))
                return
        except AccessDenied:
            self.work.write(_BUILD, [])
            log.info(f"you may not delete in {self.target}, so its work records stay in {WORK}")
            return
        for path in [path for path in self.work.path().iterdir() if path.stem != _LOCK]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


@contextmanager
def claim(location: PathOrUrl, *, inside: Folder | None = None) -> Iterator[Output]:
    """Locks a folder for writing. Finished shards survive a crash, and are cleared after bad input.

    `inside` is an output that holds this one, as a dataset holds an index: no run can replace it meanwhile.
    """
    target = Folder.at(location)
    if target.place.scheme == "hf":
        refuse_hub_output(inside or target)
    if not target.remote and target.path().exists() and not target.path().is_dir():
        raise OptionError(f"{target} is a file. Give a folder for the output.")
    if inside and unfinished_commit(inside):
        with claim(inside.location):
            pass  # Claiming it finishes the commit, which would otherwise undo this run's work later.
    output = Output(target)
    with output.locked(inside):
        if not output.unwritable:
            output.recover()
        try:
            yield output
        except (DataError, OptionError) as error:
            # The error may be only what the other run has done to this one's files.
            output.check_lock()
            if not getattr(error, "keeps_work", False):
                output.abandon()
            raise


def lost_file(folder: Folder, name: str) -> MixprepError:
    return MixprepError(
        f"{folder}/{name} was written but is not there. All workers must see the same output folder, and "
        "only one run may write it."
    )


def finished_files(folder: Folder) -> set[str]:
    """The files in a folder, less those of a run that is writing there in place and has not committed."""
    present, build = _files_in(folder), _read_record(folder / WORK, _BUILD, _BuildRecord)
    if build is None or unfinished_commit(folder):
        return present
    commit = _commit_of(folder / WORK, build)
    unfinished = {name for name in present if PART.search(name)}.union(commit.small_files if commit else ())
    return present - unfinished.difference(build.before)


def unfinished_commit(folder: Folder) -> CommitRecord | None:
    """The commit of a run that has written its marker in place, and has not tidied up after it."""
    try:
        return _made_commit(folder / WORK, folder)
    except AccessDenied:
        # This is how S3 says "no such file" to a user who may not list.
        return None


def listed_files(folder: Folder, marker: str) -> set[str]:
    """A marker file and the names under its key `files`: all that mixprep made in that folder."""
    data = folder.read(marker)
    if data is None:
        return set()
    try:
        return {marker, *msgspec.json.decode(data)["files"]}
    except (ValueError, KeyError, TypeError):
        return {marker}


def is_unfinished(folder: Folder) -> bool:
    """Whether a run has begun to write this folder, and has not finished."""
    return any(_work_of(folder, in_place).size(_BUILD) for in_place in {True, folder.remote})


def _work_of(target: Folder, in_place: bool) -> Folder:
    path = target.path()
    return target / WORK if in_place else Folder(str(path.with_name(f".{path.name}{WORK}")))


def _files_in(folder: Folder) -> set[str]:
    return {name for name in folder.sizes() if WORK not in name and not name.endswith(SCRATCH)}


def _read_record(folder: Folder, name: str, kind: type[T]) -> T | None:
    """None for a work record that is missing, damaged or from another release: its work is done again."""
    data = folder.read(name)
    try:
        return from_json(data, kind, name) if data else None
    except DataError:
        return None


def _commit_of(work: Folder, build: _BuildRecord) -> CommitRecord | None:
    commit = _read_record(work, _COMMIT, CommitRecord)
    return commit if commit and commit.build == build.id else None


def _made_commit(work: Folder, target: Folder) -> CommitRecord | None:
    """The commit that `work` records, if its marker is the one in `target`."""
    build = _read_record(work, _BUILD, _BuildRecord)
    commit = _commit_of(work, build) if build else None
    if commit and hashlib.sha256(target.read(commit.marker) or b"").hexdigest() == commit.marker_sha256:
        return commit
    return None


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()


def _can_swap(path: Path) -> bool:
    writable = os.access(path.parent, os.W_OK) and os.access(path, os.W_OK)
    return writable and not os.path.ismount(path) and not Path.cwd().is_relative_to(path)


def _carry_over(old: Path, new: Path, names: Iterable[str]) -> None:
    """Gives `new` these files and the empty folders of `old`, which keeps them, so a crash loses none."""
    for parent, folders, files in os.walk(old):
        if not folders and not files and WORK not in parent.removeprefix(str(old)):
            (new / Path(parent).relative_to(old)).mkdir(parents=True, exist_ok=True)
    _link(old, new, names)


def _link(old: Path, new: Path, names: Iterable[str]) -> None:
    for name in names:
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old / name, new / name, follow_symlinks=False)
        except OSError:
            shutil.copy2(old / name, new / name, follow_symlinks=False)


def _flush(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def _swap(new: Path, target: Path, aside: Path) -> None:
    """Moves `new` to `target` in one step if the file system can. Else the old folder moves `aside` first."""
    if not target.exists():
        new.rename(target)
        return
    shutil.copymode(target, new)
    if not _exchange(new, target):
        target.rename(aside)
        new.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    library, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):
        return bool(library.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _EXCHANGE) == 0)
    return hasattr(library, "renamex_np") and bool(library.renamex_np(a, b, _EXCHANGE) == 0)
