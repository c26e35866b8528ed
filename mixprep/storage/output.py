"""An output folder that appears whole or not at all, built from parts that each commit alone.

A local folder is built beside its place and swapped in. Where that can't be done (an object store, a mount
point, the working directory), the files go straight to their place and the marker file comes last.
"""

import ctypes
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl
from mixprep.storage.lock import locked

_AT_FDCWD, _EXCHANGE = -100, 2

T = TypeVar("T")
WORK = ".mixprep-partial"
PART = re.compile(r"-[0-9a-f]{12}\.(arrow|parquet|jsonl|bin|idx)$")
"""How the name of a file that a task wrote ends: with a hash of its content."""


def carry_over(old: Path, new: Path, names: Iterable[str]) -> None:
    """Gives `new` these files and the empty folders of `old`, which keeps them, so a crash loses none."""
    for parent, folders, files in os.walk(old):
        if not folders and not files:
            (new / Path(parent).relative_to(old)).mkdir(parents=True, exist_ok=True)
    for name in names:
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old / name, new / name, follow_symlinks=False)
        except OSError:
            shutil.copy2(old / name, new / name, follow_symlinks=False)


def flush(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def swap(new: Path, target: Path, aside: Path) -> None:
    """Moves `new` to `target`: in one step, or else by way of `aside`, from which `recover` returns."""
    if not target.exists():
        new.rename(target)
        return
    shutil.copymode(target, new)
    if not _exchange(new, target):
        target.rename(aside)
        new.rename(target)


def recover(target: Path, aside: Path) -> None:
    if aside.exists() and not target.exists():
        aside.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    library, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):
        return bool(library.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _EXCHANGE) == 0)
    return hasattr(library, "renamex_np") and bool(library.renamex_np(a, b, _EXCHANGE) == 0)


@dataclass(frozen=True)
class StagingDir:
    """Where tasks write. It can be sent to any worker."""

    data: Folder
    records: Folder

    def commit(self, task: str, result: Any, files: Mapping[str, int]) -> None:
        """Records that `task` has written `files`, given with their sizes, and what it returned."""
        self.records.write(f"{task}.json", [msgspec.json.encode({"result": result, "files": files})])

    def finished(self, task: str, kind: type[T]) -> T | None:
        """What `task` returned in an earlier run, if its files are still whole."""
        try:
            record = msgspec.json.decode(self.records.read(f"{task}.json") or b"")
            if any(self.data.size(name) != size for name, size in record["files"].items()):
                return None
            return msgspec.convert(record["result"], kind)
        except msgspec.DecodeError:
            return None


def listed_files(folder: Folder, marker: str) -> set[str]:
    """A marker file and the names under its key `files`: all that mixprep made in that folder."""
    data = folder.read(marker)
    if data is None:
        return set()
    try:
        return {marker, *json.loads(data)["files"]}
    except (ValueError, KeyError, TypeError):
        return {marker}


class Output:
    """The right to write one folder. Get it from `claim`."""

    def __init__(self, target: Folder) -> None:
        self.target = target
        path = target.path()
        self._in_place = target.remote or (path.is_dir() and not _can_swap(path))
        self.work = target / WORK if self._in_place else Folder(str(path.with_name(f".{path.name}{WORK}")))
        self._data = target if self._in_place else self.work / "new"
        self._before: set[str] | None = None

    def _present(self) -> set[str]:
        return {
            name for name in self.target.sizes() if WORK not in name and not name.endswith(".mixprep-tmp")
        }

    def existing(self) -> set[str]:
        """The files in the folder, less those of an unfinished run."""
        started_with = self.work.read("before") if self._in_place else None
        present = self._present()
        if started_with is None:
            return present
        ours = {name for name in present if PART.search(name)}.union(
            json.loads(self.work.read("publishing") or b"[]")
        )
        return present - ours.difference(json.loads(started_with))

    def begin(self, key: str) -> StagingDir:
        """The area for the build that `key` stands for, with what an unfinished one left there."""
        self._before = self.existing()
        if self.work.read("key") != key.encode():
            self._clear()
            self.work.write("before", [json.dumps(sorted(self._before)).encode()])
            self.work.write("key", [key.encode()])
        return StagingDir(self._data, self.work / "done")

    def publish(self, parts: Collection[str], files: Mapping[str, bytes], made: Collection[str]) -> None:
        """Makes the folder hold `parts`, written by tasks, and `files`, of which the last is the marker.

        Of the files there before, those in `made` go and the others stay.
        """
        new = {*parts, *files}
        foreign = self.existing() - set(made)
        if self._in_place:
            foreign -= set(parts) - (self._before or set())
        if clashes := sorted(foreign & new):
            raise MixprepError(
                f"{self.target}/{clashes[0]} was not made by mixprep, and would be replaced. "
                "Move it, or choose another folder."
            )
        written = set(self._data.sizes())
        if lost := sorted(set(parts) - written):
            raise MixprepError(
                f"{self._data}/{lost[0]} was written but is not there. All workers must see the same output "
                "folder, and only one run may write it."
            )
        self.work.write("publishing", [json.dumps(sorted(new | set(made))).encode()])
        if not self._in_place:
            self._data.remove(written - set(parts))
        for name, data in files.items():
            self._data.write(name, [data])
        if self._in_place:
            self.target.remove({name for name in written if WORK not in name} - foreign - new)
        else:
            if made:
                flush(self._data.path(), new)
            carry_over(self.target.path(), self._data.path(), foreign)
            swap(self._data.path(), self.target.path(), self.work.path("old"))
        self._clear()

    def abandon(self) -> None:
        """Removes what this run has written."""
        if self._before is not None and not self.work.read("publishing"):
            if self._in_place:
                self.target.remove(self._present() - self.existing())
            self._clear()

    def _clear(self) -> None:
        self.work.remove(["key"] if self.work.read("key") else [])
        if self.work.remote:
            self.work.remove(self.work.sizes())
            return
        for path in list(self.work.path().iterdir()):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()


def _can_swap(path: Path) -> bool:
    return (
        not os.path.ismount(path) and os.access(path.parent, os.W_OK) and not Path.cwd().is_relative_to(path)
    )


@contextmanager
def claim(location: PathOrUrl, *, wait: bool = False) -> Iterator[Output]:
    """Locks a folder for writing. Finished parts survive a crash, and are cleared after bad input."""
    target = Folder.at(location)
    if not target.remote and target.path().exists() and not target.path().is_dir():
        raise OptionError(f"{target} is a file. Give a folder for the output.")
    output = Output(target)
    try:
        with ExitStack() as stack:
            if not target.remote:
                stack.enter_context(locked(output.work.path("lock"), str(target), wait=wait))
                recover(target.path(), output.work.path("old"))
            try:
                yield output
            except (DataError, OptionError):
                output.abandon()
                raise
    finally:
        if not target.remote:
            with suppress(OSError):
                output.work.path().rmdir()
