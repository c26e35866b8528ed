"""All that a push uploads but the card."""

from dataclasses import replace
from pathlib import Path

from mixprep.errors import DataError
from mixprep.exporting.options import ExportOptions
from mixprep.exporting.parts import plan_parts, write_parts
from mixprep.exporting.tables import Rows
from mixprep.hashing import digest
from mixprep.hub.pushed import PushedManifest
from mixprep.hub.scrubbing import detach
from mixprep.indexing.stored import list_indexes, open_index
from mixprep.publishing.companions import Upload, index_files, plot_files, tokenizer_files
from mixprep.publishing.options import PushOptions
from mixprep.publishing.rebuilding import rebuild_files
from mixprep.running.options import RunOptions
from mixprep.store.content import identity_of
from mixprep.store.dataset import Dataset
from mixprep.store.folder import Folder
from mixprep.store.manifest import Shard
from mixprep.store.mirror import announce_room
from mixprep.store.output import Area

_WORTH_SAYING = 100_000_000


class Bundle:
    """The small files are ready at once. The Parquet files are planned, and written only if needed."""

    def __init__(self, dataset: Dataset, options: PushOptions) -> None:
        self.dataset, self.manifest = dataset, detach(dataset.manifest)
        self.indexes = [open_index(dataset, name) for name in list_indexes(dataset)]
        self.indexes.sort(key=lambda index: index.name != "default")
        self.rebuild = rebuild_files(self.manifest, self.indexes)
        self.plots, files = ([], {}) if options.no_plots else plot_files(dataset)
        files |= tokenizer_files(dataset) | {
            name: Upload(text.encode()) for name, text in self.rebuild.items()
        }
        for index in self.indexes:
            files |= index_files(index)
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
        self.sizes = {name: int(Rows(split).sizes().sum()) for name, split in dataset.splits.items()}
        self.parts = plan_parts(dataset, dataset.splits, self._export, self.key)

    def describe(self, shards: dict[str, list[Shard]], prepared_bytes: dict[str, int]) -> PushedManifest:
        """The manifest to upload, given the Parquet files of each split."""
        splits = {
            name: replace(info, shards=shards.get(name, [])) for name, info in self.manifest.splits.items()
        }
        if identity_of(splits) != self.dataset.identity:
            raise DataError(
                f"the rows of {self.dataset.home} differ from its manifest. Run `mixprep verify` on it."
            )
        hashes = {name: upload.sha256 for name, upload in self.files.items()}
        manifest = replace(self.manifest, splits=splits, files=hashes)
        return PushedManifest(**vars(manifest), prepared_bytes=prepared_bytes)

    def write_rows(self, folder: Path) -> PushedManifest:
        """Writes the Parquet files to `folder`, keeping those that an earlier push finished there."""
        data = Folder.at(folder)
        if (needed := sum(self.sizes.values()) - sum(data.sizes().values())) > _WORTH_SAYING:
            fix = "Set MIXPREP_CACHE to a folder on a larger disk."
            announce_room("writing Parquet for the upload, at most,", needed, folder, fix)
        area = Area(data, data / f"done-{digest([part.borders for part in self.parts])[:12]}")
        shards = write_parts(self.dataset, self.parts, self._export, area, self._run, describe=True)
        return self.describe(shards, self.sizes)
