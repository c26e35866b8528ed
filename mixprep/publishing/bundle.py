"""All that a push uploads but the card."""

import hashlib
import re
import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.identity import hash_in_order, identity_of
from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.index_record import RECORD
from mixprep.dataset.manifest import KEYS, Manifest, Shard
from mixprep.dataset.provenance import Input
from mixprep.dataset.shards import KEY_TYPE
from mixprep.dataset.visuals import MARKER, VISUALS, PlotInfo, read_visuals
from mixprep.errors import RESTORE, DataError
from mixprep.exporting.files import plan_files, write_files
from mixprep.exporting.options import ExportOptions
from mixprep.exporting.tables import RowExport
from mixprep.findings import Option
from mixprep.indexing.stored import Index, list_indexes, open_index
from mixprep.publishing.options import PushOptions
from mixprep.records import digest, to_json
from mixprep.remote.pushed import MIXTURE, REBUILD, SIDE_FILES, PushedManifest, detach, scrub_tokenizer_file
from mixprep.running.options import RunOptions
from mixprep.storage.cache import LARGER_CACHE, announce_room
from mixprep.storage.checksums import sha256_of
from mixprep.storage.folder import Folder
from mixprep.storage.location import URL
from mixprep.storage.output import StagingDir
from mixprep.tokenizing.options import TokenizeOptions

_OUT = "prepared"

_WORTH_SAYING = 100_000_000
FOLDER_FILES = 4000
"""The Hub takes 10,000 files in a folder, and during a push it holds those of the old version too."""


@dataclass(frozen=True)
class Upload:
    content: bytes | Path

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size

    @cached_property
    def sha256(self) -> str:
        content = self.content
        return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else sha256_of(content)

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()


def _checked(path: Path, sha256: str) -> Upload:
    upload = Upload(path)
    if not path.is_file() or upload.sha256 != sha256:
        raise DataError(f"{path} is missing or damaged. {RESTORE}")
    return upload


def tokenizer_and_side_files(dataset: Dataset) -> dict[str, Upload]:
    """The lists of dropped rows are not among them, since those name local paths."""
    return {
        name: Upload(scrub_tokenizer_file(name, _checked(dataset.file(name), sha256).read()))
        for name, sha256 in dataset.manifest.files.items()
        if name.startswith("tokenizer/") or name in SIDE_FILES
    }


def index_files(index: Index) -> dict[str, Upload]:
    files = {shard.file: _checked(index.path(shard), shard.sha256) for shard in index.record.shards}
    files[RECORD] = Upload(to_json(index.record))
    return {f"index/{index.name}/{name}": upload for name, upload in files.items()}


def plot_files(dataset: Dataset) -> tuple[list[PlotInfo], dict[str, Upload]]:
    """Those in the dataset's folder, or else new ones. The HTML report shows local paths, and stays."""
    if found := _plots_in(dataset.home / VISUALS, dataset):
        return found
    from mixprep.plots.run import visualize

    with tempfile.TemporaryDirectory() as scratch:
        visualize(dataset.home.location, Path(scratch, VISUALS))
        return _plots_in(Folder.at(scratch) / VISUALS, dataset) or ([], {})


def _plots_in(folder: Folder, dataset: Dataset) -> tuple[list[PlotInfo], dict[str, Upload]] | None:
    visuals = read_visuals(folder)
    if visuals is None or visuals.identity != dataset.identity:
        return None
    files = {plot.file: folder.read(plot.file) or b"" for plot in visuals.plots}
    if not all(files.values()):
        return None
    files[MARKER] = to_json(replace(visuals, files=list(files)))
    return visuals.plots, {f"{VISUALS}/{name}": Upload(data) for name, data in files.items()}


def hub_commits(inputs: Iterable[Input]) -> dict[str, str]:
    """The commit that was read of each Hub dataset."""
    return {
        "/".join(each.name.removeprefix(URL).split("/")[:2]): each.revision
        for each in inputs
        if each.revision and each.name.startswith(URL)
    }


def _pin(entry: str, commits: Mapping[str, str]) -> str:
    found = re.fullmatch(r"((?:[\w.]+=)?([\w.-]+/[\w.-]+)(?::[^@]+)?)(?:@.+)?", entry)
    return f"{found[1]}@{commits[found[2]]}" if found and found[2] in commits else entry


def _flags(kind: Any, values: Mapping[str, Any]) -> list[str]:
    """Those of the options in `values` that differ from the defaults."""
    words = []
    for field in fields(kind):
        value = values.get(field.name)
        if value not in (None, [], field.default):
            words += Option(field.name, tuple(value) if isinstance(value, list) else value).as_arguments()
    return words


def rebuild_files(manifest: Manifest, indexes: Sequence[Index]) -> dict[str, str]:
    """A script, and a mixture's config. Hub inputs are pinned to the commits that were read."""
    files, options = {}, manifest.options
    if manifest.command == "mix":
        files[MIXTURE] = yaml.safe_dump(options, sort_keys=False, allow_unicode=True)
        commands = [["mix", MIXTURE, "--out", _OUT]]
    else:
        inputs = [_pin(entry, hub_commits(manifest.inputs)) for entry in options.get("inputs", [])]
        commands = [["tokenize", *inputs, "--out", _OUT, *_flags(TokenizeOptions, options)]]
    for index in indexes:
        flags = _flags(IndexOptions, index.record.build_key.options | {"name": index.name})
        # A mixture's config may have made another index of that name.
        commands.append(["index", _OUT, *flags, *(["--overwrite"] if options.get("index") else [])])
    return files | {REBUILD: "".join(shlex.join(["mixprep", *command]) + "\n" for command in commands)}


class Bundle:
    """The small files are ready at once. The Parquet files are planned, and written only if needed."""

    def __init__(self, dataset: Dataset, options: PushOptions) -> None:
        self.dataset, self.manifest = dataset, detach(dataset.manifest)
        self.indexes = [open_index(dataset, name) for name in list_indexes(dataset)]
        self.indexes.sort(key=lambda index: index.name != "default")
        self.rebuild = rebuild_files(self.manifest, self.indexes)
        self.plots, files = ([], {}) if options.no_plots else plot_files(dataset)
        files |= tokenizer_and_side_files(dataset)
        files |= {name: Upload(text.encode()) for name, text in self.rebuild.items()}
        for index in self.indexes:
            files |= index_files(index)
        stored = (each for split in dataset.splits.values() for each in split.stored_splits())
        if any(shard.keys for split in stored for shard in split.info.shards):
            self._keys = {name: split.keys() for name, split in dataset.splits.items()}
            files[KEYS] = Upload(b"".join(keys.astype(KEY_TYPE).tobytes() for keys in self._keys.values()))
        self.files = dict(sorted(files.items()))

        self._export, self._run = (
            ExportOptions(shard_bytes=options.shard_bytes),
            RunOptions(workers=options.workers),
        )
        types = {
            name: [[f.name, str(f.type)] for f in split.schema] for name, split in dataset.splits.items()
        }
        self.key = digest([dataset.identity, types, options.shard_bytes])[:12]
        """What the names of the Parquet files end in."""
        self.sizes = {name: int(RowExport(split).sizes().sum()) for name, split in dataset.splits.items()}
        self.parts = plan_files(dataset, dataset.splits, self._export, self.key)
        self.folders = "data/"
        """A pattern for the folders of the Parquet files."""
        if len(self.parts) > FOLDER_FILES:
            self.folders = "data/*/"
            self.parts = [
                replace(part, stem=part.stem.replace("data/", f"data/{number // FOLDER_FILES:03}/", 1))
                for number, part in enumerate(self.parts)
            ]

    def describe(self, shards: dict[str, list[Shard]], prepared_bytes: dict[str, int]) -> PushedManifest:
        """The manifest to upload, given the Parquet files of each split."""
        splits = {
            name: replace(info, shards=self._with_keys(name, shards.get(name, [])))
            for name, info in self.manifest.splits.items()
        }
        if identity_of(splits) != self.dataset.identity:
            raise DataError(
                f"the rows of {self.dataset.home} differ from its manifest. Run `mixprep verify` on it."
            )
        hashes = {name: upload.sha256 for name, upload in self.files.items()}
        manifest = replace(self.manifest, splits=splits, files=hashes)
        return PushedManifest(**vars(manifest), prepared_bytes=prepared_bytes)

    def _with_keys(self, split: str, shards: list[Shard]) -> list[Shard]:
        if KEYS not in self.files or not shards:
            return [replace(shard, keys="") for shard in shards]
        keys = np.split(self._keys[split], np.cumsum([shard.rows for shard in shards])[:-1])
        return [replace(shard, keys=hash_in_order(own)) for shard, own in zip(shards, keys, strict=True)]

    def write_rows(self, folder: Path) -> PushedManifest:
        """Writes the Parquet files to `folder`, keeping those that an earlier push finished there."""
        data = Folder.at(folder)
        if (needed := sum(self.sizes.values()) - sum(data.sizes().values())) > _WORTH_SAYING:
            announce_room("writing Parquet for the upload, at most,", needed, folder, LARGER_CACHE)
        staging = StagingDir(data, data / f"done-{digest([part.borders for part in self.parts])[:12]}")
        written = write_files(self.dataset, self.parts, self._export, staging, self._run, describe=True)
        shards: dict[str, list[Shard]] = {}
        for part, files in zip(self.parts, written, strict=True):
            shards.setdefault(part.split, []).extend(files)
        return self.describe(shards, self.sizes)
