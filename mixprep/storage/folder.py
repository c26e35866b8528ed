"""A folder of files, on a local disk or in an object store."""

import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixprep.errors import DataError
from mixprep.storage.location import PathOrUrl, filesystem, is_url, local_path


def check_inside(name: str) -> str:
    """`name`, if it is a relative path that stays inside its folder."""
    if {"", ".", ".."} & set(name.split("/")) or "\\" in name or "\0" in name:
        raise DataError(f"the file name {name!r} points outside its folder. Build the dataset again.")
    return name


@dataclass(frozen=True)
class Folder:
    """Files by relative name. A written file appears whole or not at all."""

    location: str

    @staticmethod
    def at(location: PathOrUrl) -> "Folder":
        return Folder(str(location).rstrip("/") if is_url(location) else str(local_path(location).resolve()))

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.location}/{check_inside(name)}")

    @property
    def remote(self) -> bool:
        return is_url(self.location)

    def path(self, name: str = "") -> Path:
        """The path of a file in a local folder."""
        return Path(self.location, check_inside(name)) if name else Path(self.location)

    def _locate(self, name: str) -> tuple[Any, str]:
        return filesystem((self / name).location)

    def read(self, name: str) -> bytes | None:
        """The file's content, or None if there is no such file."""
        try:
            if not self.remote:
                return self.path(name).read_bytes()
            system, path = self._locate(name)
            return bytes(system.cat_file(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, parts: Iterable[Any]) -> None:
        """Writes the buffers of `parts` end to end."""
        if self.remote:
            system, path = self._locate(name)
            system.pipe_file(path, b"".join(parts))
            return
        target = self.path(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".{uuid.uuid4().hex}.mixprep-tmp")
        try:
            with scratch.open("wb") as file:
                file.writelines(parts)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)

    def size(self, name: str) -> int | None:
        try:
            if not self.remote:
                return self.path(name).stat().st_size
            system, path = self._locate(name)
            return int(system.size(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def sizes(self) -> dict[str, int]:
        """The size of every file below the folder, by name. A link counts as a file."""
        if self.remote:
            system, root = filesystem(self.location)
            found = system.find(root, detail=True).items()
            return {
                path[len(root) + 1 :]: info["size"] for path, info in found if path.startswith(f"{root}/")
            }
        sizes = {}
        for parent, folders, files in os.walk(self.location):
            for name in files + [name for name in folders if Path(parent, name).is_symlink()]:
                path = Path(parent, name)
                sizes[path.relative_to(self.location).as_posix()] = path.lstat().st_size
        return sizes

    def remove(self, names: Iterable[str]) -> None:
        """Removes files, and the subfolders that this leaves empty."""
        if self.remote:
            if paths := [self._locate(name)[1] for name in names]:
                filesystem(self.location)[0].rm(paths)
            return
        for name in names:
            self.path(name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                try:
                    self.path(str(parent)).rmdir()
                except OSError:
                    break
