"""An opened dataset. `remote.opening.open_dataset` opens one, wherever it lies."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from mixprep.dataset.files import DatasetFiles
from mixprep.dataset.manifest import Manifest
from mixprep.dataset.provenance import Link
from mixprep.dataset.split import StoredSplit
from mixprep.errors import OptionError, suggest
from mixprep.storage.folder import Folder


@dataclass(frozen=True)
class Dataset:
    files: DatasetFiles
    manifest: Manifest
    splits: dict[str, StoredSplit]
    """The splits that have rows."""

    @property
    def home(self) -> Folder:
        """Where the dataset lives. On the Hub, that is one commit."""
        return self.files.home

    @property
    def identity(self) -> str:
        return self.manifest.identity

    @property
    def is_mixture(self) -> bool:
        return self.manifest.command == "mix"

    def split(self, name: str) -> StoredSplit:
        if name not in self.splits:
            raise OptionError(f"{self.home} has no split {name!r}. {suggest(name, self.splits)}")
        return self.splits[name]

    def file(self, name: str) -> Path:
        """The local path of one of `manifest.files`. A remote one is fetched first."""
        return self.files.listed(name, self.manifest.files[name])

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [name for name in self.manifest.files if name.startswith("tokenizer/")]
        return {name: self.file(name).read_bytes() for name in names}


def link_location(home: Folder, link: Link) -> str:
    """Where the source that the mixture in `home` links to lies."""
    place = home.place.join(link.path)
    return place.text if place.remote else posixpath.normpath(place.text)
