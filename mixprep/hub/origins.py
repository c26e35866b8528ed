"""Where a pull reads from: a commit on the Hub, or a folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mixprep.errors import DataError, OptionError
from mixprep.hub.address import parse_address, prefix_of
from mixprep.hub.client import Snapshot, with_owner
from mixprep.hub.scrubbing import scrub_text
from mixprep.indexing.record import parse_record
from mixprep.store.folder import Folder, Location, filesystem, is_url
from mixprep.store.manifest import MANIFEST, Manifest
from mixprep.store.mirror import INDEX_MARKER
from mixprep.store.visuals import MARKER, VISUALS, read_visuals


class Origin(Protocol):
    @property
    def commit(self) -> str | None: ...

    def read_manifest(self) -> bytes: ...

    def sizes(self) -> dict[str, int]: ...

    def hashes(self, manifest: Manifest) -> dict[str, str | None]:
        """The files beside the shards, each with its SHA-256 if a record has it."""

    def fetch(self, name: str, scratch: Path) -> Path:
        """The file, somewhere in the folder `scratch`."""


@dataclass(frozen=True)
class HubOrigin:
    snapshot: Snapshot
    prefix: str

    def __str__(self) -> str:
        return f"{self.snapshot.address}/{self.prefix}".rstrip("/")

    @property
    def commit(self) -> str:
        return self.snapshot.commit

    def read_manifest(self) -> bytes:
        if data := self.snapshot.read(self.prefix + MANIFEST):
            return data
        others = [name.split("/")[0] for name in self.snapshot.files if name.split("/")[1:] == [MANIFEST]]
        others += ["default"] * (MANIFEST in self.snapshot.files)
        if others:
            raise OptionError(f"{self} holds no dataset. Name a config, as REPO:CONFIG: {', '.join(others)}.")
        raise DataError(
            f"{self} has no {MANIFEST}, so no push of mixprep's has ended there. "
            "To use a dataset of raw rows, give it to `mixprep tokenize`."
        )

    def sizes(self) -> dict[str, int]:
        files = self.snapshot.files
        return {
            name.removeprefix(self.prefix): files[name].size for name in files if name.startswith(self.prefix)
        }

    def hashes(self, manifest: Manifest) -> dict[str, str | None]:
        return dict(manifest.files)

    def fetch(self, name: str, scratch: Path) -> Path:
        if path := self.snapshot.download(self.prefix + name, scratch):
            return path
        raise DataError(f"{self}/{name} is missing. Push the dataset again.")


@dataclass(frozen=True)
class FolderOrigin:
    """A prepared dataset, or a copy of a pushed one."""

    folder: Folder
    commit = None

    def __str__(self) -> str:
        return scrub_text(self.folder.location) if self.folder.remote else self.folder.location

    def read_manifest(self) -> bytes:
        if data := self.folder.read(MANIFEST):
            return data
        raise DataError(f"{self} is not a prepared dataset: it has no {MANIFEST}. Check the path.")

    def sizes(self) -> dict[str, int]:
        return self.folder.sizes()

    def hashes(self, manifest: Manifest) -> dict[str, str | None]:
        hashes: dict[str, str | None] = {}
        for name in self.sizes():
            if INDEX_MARKER.fullmatch(name):
                parent = name.rpartition("/")[0]
                record = parse_record(self.folder.read(name) or b"", f"{self}/{name}")
                hashes |= {f"{parent}/{shard}": sha256 for shard, sha256 in record.files.items()} | {
                    name: None
                }
        if visuals := read_visuals(self.folder / VISUALS):
            hashes |= {f"{VISUALS}/{name}": None for name in [*visuals.files, MARKER]}
        return hashes | manifest.files

    def fetch(self, name: str, scratch: Path) -> Path:
        copy = scratch / "file"
        if self.folder.remote:
            system, path = filesystem((self.folder / name).location)
            system.get_file(path, str(copy))
        elif self.folder.path(name).resolve().is_relative_to(self.folder.path()):
            shutil.copyfile(self.folder.path(name), copy)
        else:
            raise DataError(
                f"{self}/{name} is a link to a file outside its folder. Put the file in its place."
            )
        return copy


def find_origin(source: Location, config: str | None, revision: str | None) -> Origin:
    text = str(source)
    # Never by whether a folder of that name exists: the last pull may have made one.
    on_disk = not isinstance(source, str) or text.startswith(("/", ".", "~", "file://"))
    if text.startswith("hf://") or not (is_url(text) or on_disk):
        address = parse_address(text, config, revision)
        prefix = prefix_of(address.config)
        return HubOrigin(Snapshot.of(with_owner(address)), prefix)
    if config or revision:
        raise OptionError("--config-name and --revision are for datasets on the Hub. Leave them out.")
    return FolderOrigin(Folder.at(text))
