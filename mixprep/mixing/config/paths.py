"""Where the paths in a config lead, and the names that they give to sources."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from mixprep.errors import MixprepError
from mixprep.inputs.detection import format_by_name
from mixprep.inputs.finding import HUB_ID
from mixprep.mixing.config.node import Node, convert
from mixprep.storage.folder import Folder
from mixprep.storage.location import URL, Location, without_credentials

_EXTENSIONS = re.compile(r"(\.[a-z]+)?(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)


def beside(base: str, path: str) -> str:
    """`path`, taken from the folder or URL `base` unless it is absolute."""
    return Location.of(base).join(path).text


def shortened(path: str) -> str:
    """`a/b/../c` as `a/c`, where that is the same file."""
    place = Location.of(path)
    if place.remote or ".." not in place.path.parts:
        return path.removeprefix("./")
    short = os.path.normpath(path)
    return short if os.path.realpath(short) == os.path.realpath(path) else path


def exists(location: str) -> bool:
    """For a local path or glob."""
    return Location.of(location).path.exists() or any(glob.iglob(location, recursive=True))  # noqa: PTH207


@contextmanager
def explaining_base(base: str, paths: Iterable[str]) -> Iterator[None]:
    """Adds to an error where paths start, if one of `paths` is in the working folder and not in `base`."""
    try:
        yield
    except MixprepError as error:
        for entry in paths:
            prefix, path = split_prefix(base, entry)
            if exists(path) and not Location.of(base).remote and not exists(beside(base, path)):
                way = Location.of(path).resolve().relative_to(Location.of(base).resolve())
                hint = (
                    "\nPaths start in the config's folder, also those given with --set. If you mean "
                    f"{path!r} in the working folder, write {prefix + way!r}."
                )
                error.finding = replace(error.finding, words=(*error.finding.words, hint))
                break
        raise


def is_hub_id(base: str, path: str) -> bool:
    """Whether `path` looks like OWNER/NAME, and there is no folder OWNER beside the config."""
    if not HUB_ID.fullmatch(path) or format_by_name(path):
        return False
    if Location.of(base).remote:
        return not Folder.at(beside(base, path)).sizes()
    return not exists(beside(base, path.partition("/")[0]))


def split_prefix(base: str, entry: str) -> tuple[str, str]:
    """`SPLIT=` or nothing, and the rest of a path entry."""
    found = re.match(r"\w[\w.]*=", entry)
    return (found[0], entry[found.end() :]) if found and not exists(beside(base, entry)) else ("", entry)


def tokenizer_at(base: str, name: str) -> str:
    return beside(base, name) if name.startswith((".", "~")) or exists(beside(base, name)) else name


def source_name(keys: Mapping[str, Node]) -> str:
    """The `name` among a source's keys, or else that of its first path. Empty if it has neither."""
    if "name" in keys:
        return keys["name"].text()
    paths = convert(keys["path"], tuple[str, ...]) if "path" in keys else ()
    return default_name(paths[0]) if paths else ""


def default_name(entry: str) -> str:
    """The last part of a path that is no pattern, less its extensions, revision and credentials."""
    path = without_credentials(re.sub(r"^\w[\w.]*=", "", entry))
    if HUB_ID.fullmatch(path.removeprefix(URL)):
        path = path.partition("@")[0]
    parts = [part for part in path.split("/") if part.strip(".") and not glob.has_magic(part)]
    return without_extensions(parts[-1]) if parts else "data"


def without_extensions(name: str) -> str:
    return _EXTENSIONS.sub("", name) or name
