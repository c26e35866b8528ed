"""Opening a prepared dataset."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from mixprep.errors import DataError, OptionError, suggest
from mixprep.store.folder import Folder, Location, is_url
from mixprep.store.linked import LinkedSplit
from mixprep.store.manifest import Link, Manifest, read_manifest
from mixprep.store.mirror import mirror
from mixprep.store.shards import check_size
from mixprep.store.split import Split


@dataclass(frozen=True)
class Dataset:
    home: Folder
    """Where the dataset lives, and where new indexes go."""
    root: Path
    """The local folder to read: `home`, or its copy in the cache."""
    manifest: Manifest
    splits: dict[str, Split]
    """The splits that have rows."""

    @property
    def identity(self) -> str:
        return self.manifest.identity

    @property
    def is_mixture(self) -> bool:
        return self.manifest.command == "mix"

    def split(self, name: str) -> Split:
        if name not in self.splits:
            raise OptionError(f"{self.home} has no split {name!r}. {suggest(name, self.splits)}")
        return self.splits[name]

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [name for name in self.manifest.files if name.startswith("tokenizer/")]
        return {name: (self.root / name).read_bytes() for name in names}


def open_dataset(location: Location) -> Dataset:
    """The dataset at a path or URL, with every shard present at its full size."""
    home = Folder.at(location)
    if home.location.startswith("hf://"):
        raise OptionError(f"{home} is on the Hub. Fetch it first with `mixprep pull`.")
    root = mirror(home) if home.remote else home.path()
    manifest = read_manifest(Folder.at(root))
    if any(shard.file.endswith(".parquet") for shard in manifest.shards):
        raise DataError(
            f"{home} is a copy of a pushed dataset. Convert it with `mixprep pull {home} --out DIR`."
        )
    for shard in manifest.shards:
        check_size(root / shard.file, shard.bytes)
    filled = {name: info for name, info in manifest.splits.items() if info.shards}
    splits: dict[str, Split]
    if manifest.links and manifest.tokenizer:
        parts, size = [_follow(home, link) for link in manifest.links], manifest.tokenizer.size
        splits = {name: LinkedSplit(root, name, filled[name], manifest.kind, parts, size) for name in filled}
    else:
        splits = {name: Split(root, name, filled[name], manifest.kind) for name in filled}
    return Dataset(home, root, manifest, splits)


def link_location(home: Folder, link: Link) -> str:
    if is_url(link.path):
        return link.path
    scheme, mark, path = home.location.rpartition("://")
    return scheme + mark + posixpath.normpath(posixpath.join(path, link.path))


def _follow(home: Folder, link: Link) -> Split:
    location = link_location(home, link)
    if home.remote and not is_url(location):
        raise DataError(f"{home} points to the local path {location}. Mix again with materialize: true.")
    try:
        source = open_dataset(location)
    except DataError as error:
        raise DataError(
            f"{home} holds only an order of rows, and needs its source {link.source!r}: {error}"
        ) from error
    except RecursionError:
        raise DataError(f"{home} is among its own sources. Mix again with --overwrite.") from None
    if source.identity != link.identity:
        raise DataError(
            f"source {link.source!r} at {location} has changed since {home} was mixed: its identity was "
            f"{link.identity} and is {source.identity}. Restore it, or mix again with --overwrite."
        )
    return source.split(link.split)
