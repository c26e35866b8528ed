"""An opened dataset."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from mixprep.dataset.manifest import Link, Manifest
from mixprep.dataset.split import Split
from mixprep.errors import OptionError, suggest
from mixprep.storage.folder import Folder
from mixprep.storage.location import is_url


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


def link_location(home: Folder, link: Link) -> str:
    if is_url(link.path):
        return link.path
    scheme, mark, path = home.location.rpartition("://")
    return scheme + mark + posixpath.normpath(posixpath.join(path, link.path))
