"""An opened dataset. `remote.opening.open_dataset` opens one, wherever it lies."""

import posixpath
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from mixprep.dataset.files import DatasetFiles, JoinedFiles
from mixprep.dataset.identity import join_content
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import TOKENIZER_JSON, Manifest
from mixprep.dataset.provenance import Link
from mixprep.dataset.split import StoredSplit
from mixprep.errors import OptionError, suggest
from mixprep.records import digest
from mixprep.storage.build_key import BuildKey, KeyInput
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
    def kind(self) -> RowKind:
        return self.manifest.row_kind

    @property
    def rows_and_keys(self) -> str:
        """A hash of its rows and of their documents' keys, whatever the borders of its shards."""
        stored = dict.fromkeys(each for split in self.splits.values() for each in split.stored_splits())
        return digest([self.identity, [join_content(split.info.shards, of_keys=True) for split in stored]])[
            :32
        ]

    @property
    def key(self) -> BuildKey:
        """What stands for it in the key of a result that is made from it."""
        # The shards' own hashes cover the lines.
        stored = digest(msgspec.to_builtins(replace(self.manifest, build_key=BuildKey(0))))
        return BuildKey(0, inputs=[KeyInput("content", "", self.rows_and_keys)], labels={"manifest": stored})

    @property
    def locations(self) -> list[str]:
        """Its own, and those of the other folders that its rows are read from."""
        holders = [split.files for own in self.splits.values() for split in own.stored_splits()]
        members = [each for files in holders if isinstance(files, JoinedFiles) for each in files.members]
        return list(dict.fromkeys(files.home.location for files in (self.files, *holders, *members)))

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
        return {name: self.file(name).read_bytes() for name in self.manifest.tokenizer_hashes}

    def tokenizer_json(self) -> bytes | None:
        """None for raw rows, and for a tokenizer that is Python code."""
        return self.file(TOKENIZER_JSON).read_bytes() if TOKENIZER_JSON in self.manifest.files else None


def link_location(home: Folder, link: Link | str) -> str:
    """Where a link, or a member, of the dataset in `home` lies."""
    place = home.place.join(link if isinstance(link, str) else link.path)
    return place.text if place.remote else posixpath.normpath(place.text)
