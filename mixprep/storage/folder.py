"""A folder of files: on a local disk, in an object store, or on the Hub."""

import errno
import filecmp
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Protocol

from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.storage.location import Address, Location, PathOrUrl, prefix_of, without_credentials
from mixprep.storage.retries import StoreError

SCRATCH = ".mixprep-tmp"
"""How the name of a local file ends while it is being written."""


class AccessDenied(MixprepError):
    """An object store refused a request."""


def check_inside(name: str) -> str:
    """`name`, if it is a relative path that stays inside its folder."""
    if {"", ".", ".."} & set(name.split("/")) or "\\" in name or "\0" in name:
        raise DataError(f"the file name {name!r} points outside its folder. Build the dataset again.")
    return name


@dataclass(frozen=True, repr=False)
class Folder:
    """Files by relative name. A written file appears whole or not at all. It prints without credentials."""

    location: str
    """An absolute path or a URL, as needed to open the folder again."""

    @staticmethod
    def at(location: PathOrUrl | Location) -> "Folder":
        return Folder(Location.of(location).resolve().text)

    def __str__(self) -> str:
        return str(self.place)

    def __repr__(self) -> str:
        return f"Folder({str(self)!r})"

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.location}/{check_inside(name)}")

    def __getstate__(self) -> dict[str, str]:
        return {"location": self.location}

    @property
    def place(self) -> Location:
        return Location(self.location)

    @property
    def remote(self) -> bool:
        return self.place.remote

    def path(self, name: str = "") -> Path:
        """The path of a file in a local folder."""
        return Path(self.location, check_inside(name)) if name else Path(self.location)

    def read(self, name: str) -> bytes | None:
        """The file's content, or None if there is no such file."""
        try:
            return self._backend.read(check_inside(name))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Bytes `start` up to `stop`. Raises FileNotFoundError if there is no such file."""
        return self._backend.read_range(check_inside(name), start, stop)

    def copy_to(self, name: str, target: Path) -> None:
        """Copies a file to the local disk. Raises FileNotFoundError if there is no such file."""
        self._backend.copy_to(check_inside(name), target)

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        try:
            return self._backend.size(check_inside(name))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def sizes(self) -> dict[str, int]:
        """The size of every file below the folder, by name. A link counts as a file."""
        return self._backend.sizes()

    def details(self) -> dict[str, dict[str, Any]]:
        """As `sizes`, but with all that an object store's listing says of each file, in fsspec's terms."""
        if isinstance(self._backend, _ObjectStore):
            return self._backend.details()
        return {name: {"size": size} for name, size in self.sizes().items()}

    def write(self, name: str, parts: Iterable[Any]) -> None:
        """Writes the buffers of `parts` end to end."""
        self._backend.write(check_inside(name), parts)

    def create(self, name: str, data: bytes) -> bool:
        """Writes a file unless it exists, and says whether it did. Some stores write it in any case."""
        try:
            self._backend.create(check_inside(name), data)
        except FileExistsError:
            return False
        return True

    def remove(self, names: Iterable[str]) -> None:
        """Removes files, and the subfolders that this leaves empty. Raises an error if one stays."""
        self._backend.remove([check_inside(name) for name in names])

    @cached_property
    def _backend(self) -> "_Backend":
        if hub := self.place.hub:
            return _HubRepo(*hub)
        return _ObjectStore(self.place) if self.remote else _Disk(Path(self.location))


class _Backend(Protocol):
    """As `Folder`, except that a missing file always raises FileNotFoundError."""

    def read(self, name: str) -> bytes: ...
    def read_range(self, name: str, start: int, stop: int) -> bytes: ...
    def copy_to(self, name: str, target: Path) -> None: ...
    def size(self, name: str) -> int: ...
    def sizes(self) -> dict[str, int]: ...
    def write(self, name: str, parts: Iterable[Any]) -> None: ...
    def create(self, name: str, data: bytes) -> None: ...
    def remove(self, names: list[str]) -> None: ...


@dataclass(frozen=True)
class _Disk:
    root: Path

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with (self.root / name).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def copy_to(self, name: str, target: Path) -> None:
        if not (self.root / name).resolve().is_relative_to(self.root):
            raise DataError(
                f"{self.root / name} is a link to a file outside its folder. Put the file in its place."
            )
        shutil.copyfile(self.root / name, target)

    def size(self, name: str) -> int:
        return (self.root / name).stat().st_size

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for parent, folders, files in os.walk(self.root):
            inside = Path(parent).relative_to(self.root).as_posix()
            prefix = "" if inside == "." else f"{inside}/"
            for name in files + [name for name in folders if Path(parent, name).is_symlink()]:
                # Another process may have removed it since the listing.
                with suppress(FileNotFoundError):
                    sizes[prefix + name] = os.lstat(f"{parent}/{name}").st_size
        return sizes

    def write(self, name: str, parts: Iterable[Any]) -> None:
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".{uuid.uuid4().hex}{SCRATCH}")
        try:
            with scratch.open("wb") as file:
                file.writelines(parts)
            # On NFS, replacing a file breaks the mappings that other hosts have of it.
            if not _has_same_bytes(target, scratch):
                scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)

    def create(self, name: str, data: bytes) -> None:
        while True:
            # Another process may remove the folder while it is empty.
            with suppress(FileNotFoundError):
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                with (self.root / name).open("xb") as file:
                    file.write(data)
                return

    def remove(self, names: list[str]) -> None:
        for name in names:
            (self.root / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                try:
                    (self.root / parent).rmdir()
                except OSError:
                    break


def _has_same_bytes(first: Path, second: Path) -> bool:
    try:
        return not first.is_symlink() and filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def _is_about_rights(error: Exception) -> bool:
    """s3fs raises PermissionError. gcsfs says "Forbidden" or gives a `code`, and Azure a `status_code`."""
    statuses = [getattr(error, name, None) for name in ("code", "status", "status_code")]
    return (
        isinstance(error, PermissionError)
        or any(status in (401, 403) for status in statuses)
        or str(error).startswith("Forbidden")
        or any(word in type(error).__name__ for word in ("Credential", "Authentication"))
    )


@dataclass(frozen=True)
class _ObjectStore:
    """Any fsspec file system. Only calls that take a name literally are used: others expand `r[1]`."""

    root: Location

    @contextmanager
    def _request(self, name: str = "") -> Iterator[tuple[Any, str]]:
        """The file system and the path of `name`. An error in the block gets the file's URL."""
        place = Location(f"{self.root.text}/{name}") if name else self.root
        # Looked up each time, since a forked process needs a client of its own.
        system, path = place.filesystem()
        try:
            yield system, path
        except (FileNotFoundError, FileExistsError, NotADirectoryError, MixprepError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.filename:
                raise  # The local disk failed, not the store.
            cause = without_credentials(" ".join(str(error).split())).rstrip(".") or type(error).__name__
            if _is_about_rights(error):
                raise AccessDenied(f"{place}: {cause}. Check your credentials and their rights.") from error
            raise StoreError(f"{place}: {cause}. Check that the store can be reached.") from error

    def read(self, name: str) -> bytes:
        with self._request(name) as (system, path):
            return bytes(system.cat_file(path))

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with self._request(name) as (system, path):
            return bytes(system.cat_file(path, start=start, end=stop))

    def copy_to(self, name: str, target: Path) -> None:
        with self._request(name) as (system, path):
            system.get_file(path, str(target))

    def size(self, name: str) -> int:
        with self._request(name) as (system, path):
            return int(system.size(path))

    def sizes(self) -> dict[str, int]:
        return {name: info["size"] for name, info in self.details().items()}

    def details(self) -> dict[str, dict[str, Any]]:
        with self._request() as (system, root):
            found = system.find(root, detail=True)
        # A console's "Create folder" makes an empty object whose name ends in a slash.
        return {
            path.removeprefix(f"{root}/"): info
            for path, info in found.items()
            if path.startswith(f"{root}/") and not path.endswith("/") and info["type"] != "directory"
        }

    def write(self, name: str, parts: Iterable[Any]) -> None:
        data = b"".join(parts)
        with self._request(name) as (system, path):
            system.pipe_file(path, data)

    def create(self, name: str, data: bytes) -> None:
        with self._request(name) as (system, path):
            try:
                system.pipe_file(path, data, mode="create")
            except (OSError, NotImplementedError, TypeError) as error:
                # These are s3fs's numbers for a failed condition, and for a store that knows of none.
                if (number := getattr(error, "errno", errno.ENOSYS)) == errno.EINVAL:
                    raise FileExistsError(name) from error
                if number != errno.ENOSYS:
                    raise
                system.pipe_file(path, data)

    def remove(self, names: list[str]) -> None:
        # One request for each file: S3 answers a bulk removal with 200 even if it refuses every key.
        def remove_one(name: str) -> None:
            with suppress(FileNotFoundError), self._request(name) as (system, path):
                system.rm_file(path)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(remove_one, names))


class _HubRepo:
    """A folder in a dataset's repository, at the commit that its revision had when it was first used."""

    def __init__(self, address: Address, inside: str) -> None:
        from mixprep.storage.hub import Snapshot, with_owner

        self._prefix = prefix_of(address.config) + (f"{inside}/" if inside else "")
        self._snapshot = Snapshot.of(with_owner(address))

    def read(self, name: str) -> bytes:
        if (data := self._snapshot.read(self._prefix + name)) is None:
            raise FileNotFoundError(name)
        return data

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        if (data := self._snapshot.read_range(self._prefix + name, start, stop)) is None:
            raise FileNotFoundError(name)
        return data

    def copy_to(self, name: str, target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            if (path := self._snapshot.download(self._prefix + name, Path(scratch))) is None:
                raise FileNotFoundError(name)
            path.replace(target)

    def size(self, name: str) -> int:
        if (file := self._snapshot.files.get(self._prefix + name)) is None:
            raise FileNotFoundError(name)
        return file.size

    def sizes(self) -> dict[str, int]:
        files, prefix = self._snapshot.files, self._prefix
        return {name.removeprefix(prefix): files[name].size for name in files if name.startswith(prefix)}

    def write(self, name: str, parts: Iterable[Any]) -> None:
        refuse_hub_output(self._snapshot.repo)

    def create(self, name: str, data: bytes) -> None:
        refuse_hub_output(self._snapshot.repo)

    def remove(self, names: list[str]) -> None:
        refuse_hub_output(self._snapshot.repo)


def refuse_hub_output(place: object) -> NoReturn:
    raise OptionError(
        f"{place} is on the Hub, where only `mixprep push` writes. Work in a folder and push that; "
        "`mixprep pull` makes a folder of a pushed dataset."
    )
