"""The files that are pushed with the rows: the tokenizer, the indexes and the plots."""

import hashlib
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from mixprep.errors import DataError
from mixprep.hub.scrubbing import scrub_tokenizer_file
from mixprep.indexing.record import RECORD
from mixprep.indexing.stored import Index
from mixprep.store.dataset import Dataset
from mixprep.store.folder import Folder
from mixprep.store.manifest import to_json
from mixprep.store.shards import sha256_of
from mixprep.store.visuals import MARKER, VISUALS, PlotInfo, read_visuals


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
        raise DataError(f"{path} is missing or damaged. Restore it, or build again with --overwrite.")
    return upload


def tokenizer_files(dataset: Dataset) -> dict[str, Upload]:
    return {
        name: Upload(scrub_tokenizer_file(name, _checked(dataset.root / name, sha256).read()))
        for name, sha256 in dataset.manifest.files.items()
        if name.startswith("tokenizer/")
    }


def index_files(index: Index) -> dict[str, Upload]:
    files = {name: _checked(index.root / name, sha256) for name, sha256 in index.record.files.items()}
    files[RECORD] = Upload(to_json(index.record))
    return {f"index/{index.name}/{name}": upload for name, upload in files.items()}


def plot_files(dataset: Dataset) -> tuple[list[PlotInfo], dict[str, Upload]]:
    """Those in the dataset's folder, or else new ones. The HTML report shows local paths, and stays."""
    if found := _plots_in(dataset.home / VISUALS, dataset):
        return found
    from mixprep.report.run import visualize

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
