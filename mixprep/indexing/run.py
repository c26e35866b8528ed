"""`index`: plans the steps of every split and stores them in the dataset's folder."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_options import IndexOptions, Tail
from mixprep.dataset.index_record import RECORD, Epoch, IndexRecord, IndexShard, SplitRecord, parse_record
from mixprep.dataset.shards import write_arrow
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.hashing import digest
from mixprep.indexing.counting import EpochCounter, step_tokens
from mixprep.indexing.row_table import RowTable, predicted_tokens, read_table, refuse_overlong
from mixprep.indexing.statistics import summarize_index
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import open_index
from mixprep.indexing.strategies import plan_stage
from mixprep.progress import Advance, log, track
from mixprep.ragged import Array, Ints
from mixprep.records import to_json
from mixprep.remote.opening import open_dataset
from mixprep.storage.location import PathOrUrl
from mixprep.storage.output import PART, Output, StagingDir, claim, listed_files
from mixprep.storage.up_to_date import differences
from mixprep.version import __version__


def write_split(staging: StagingDir, dataset: Dataset, name: str, options: IndexOptions) -> SplitRecord:
    split = dataset.split(name)
    table = read_table(dataset, split)
    if options.pack_length:
        refuse_overlong(dataset, split, table, options.pack_length)
    tail = options.tail or ("drop" if name == "train" else "keep")
    count = options.epochs if name == "train" or "train" not in dataset.splits else 1
    writer = _IndexWriter(staging, name, table, predicted_tokens(split), options, tail)
    with track(f"index {name}", count * len(table)) as advance:
        epochs = [writer.epoch(number, advance) for number in range(1, count + 1)]
    return SplitRecord(tail, epochs, table.source_names)


@dataclass(frozen=True)
class _IndexWriter:
    staging: StagingDir
    split: str
    table: RowTable
    predicted: Array
    options: IndexOptions
    tail: Tail

    def epoch(self, number: int, advance: Advance) -> Epoch:
        task = f"{self.split}-{number:03}"
        if finished := self.staging.finished(task, Epoch):
            advance(len(self.table))
            return finished
        counter = EpochCounter(self.table.lengths, self.options.pack_length)
        shards: list[IndexShard] = []
        absent = set(range(len(self.table.source_names)))
        stages = [0] * (len(self.table.borders) - 1)
        for stage in range(len(stages)):
            for steps in plan_stage(self.table, self.options, self.tail, number, stage + 1):
                tokens = step_tokens(steps, self.table.lengths, self.predicted)
                counter.add(steps, tokens)
                shards.append(self._shard(f"{number:03}-{len(shards):05}", steps, tokens))
                stages[stage] += len(steps)
                if absent:
                    absent -= set(np.flatnonzero(np.bincount(steps["sources"])).tolist())
                advance(int((steps["starts"] == 0).sum()) if self.options.pack_length else len(steps["rows"]))
            if not stages[stage]:
                self._refuse_short(stage + 1)
        for source in sorted(absent):
            log.warning(
                f"source {self.table.source_names[source]!r} is in no step of epoch {number} of "
                f"{self.split!r}: its rows all lie in a dropped tail. Use --tail keep or --tail repeat."
            )
        epoch = Epoch(shards, stages, counter.counts())
        self.staging.commit(task, epoch, {shard.file: shard.bytes for shard in shards})
        return epoch

    def _shard(self, label: str, steps: Steps, tokens: Ints) -> IndexShard:
        task = f"{self.split}-{label}"
        if finished := self.staging.finished(task, IndexShard):
            return finished
        file, size, sha256 = write_arrow(
            self.staging.data, f"{self.split}/steps-{label}", steps.to_arrow(tokens)
        )
        shard = IndexShard(file, len(steps), size, sha256)
        self.staging.commit(task, shard, {file: size})
        return shard

    def _refuse_short(self, stage: int) -> None:
        start, stop = self.table.borders[stage - 1 : stage + 1]
        if start == stop:
            return
        place = f"stage {stage} of {self.split!r}" if len(self.table.borders) > 2 else repr(self.split)
        unit = f"packs of {self.options.pack_length:,}" if self.options.pack_length else "rows"
        raise DataError(
            f"{place} has {stop - start:,} rows, too few for one step of {self.options.batch_size:,} {unit}"
            f"{' from one source' if self.options.by_source else ''}, so all would be dropped. "
            "Use a smaller --batch-size, or --tail keep or --tail repeat."
        )


def index(path: PathOrUrl, options: IndexOptions, *, overwrite: bool = False) -> dict[str, Any]:
    """Writes index/NAME in the dataset at `path`, unless it is there already, and returns its figures."""
    dataset = _open(path, options)
    request = {key: value for key, value in asdict(options).items() if key not in ("name", "world_size")}
    with claim((dataset.home / f"index/{options.name}").location) as output:
        changed = overwrite or not _is_up_to_date(output, dataset, request)
        if changed:
            staging = output.begin(digest([__version__, dataset.identity, dataset.manifest.mixture, request]))
            splits = {name: write_split(staging, dataset, name, options) for name in dataset.splits}
            shards = [shard for split in splits.values() for epoch in split.epochs for shard in epoch.shards]
            files = {shard.file: shard.sha256 for shard in shards}
            record = IndexRecord(dataset=dataset.identity, options=request, splits=splits, files=files)
            output.publish(files, {RECORD: to_json(record)}, _made_files(output))
        else:
            log.info(f"{output.target} is up to date")
    if dataset.home.remote and changed:
        dataset = open_dataset(path)
    summary, _ = summarize_index(dataset, open_index(dataset, options.name), options.world_size)
    return {"path": output.target.location, "changed": changed, **summary}


def _open(path: PathOrUrl, options: IndexOptions) -> Dataset:
    if str(path).startswith("hf://"):
        raise OptionError(f"{path} is on the Hub. Fetch it with `mixprep pull`, and index that copy.")
    dataset = open_dataset(path)
    if dataset.manifest.kind == "raw":
        raise DataError(f"{dataset.home} holds raw rows, with no lengths. Mix it again with a tokenizer.")
    if options.by_source and not dataset.is_mixture:
        raise OptionError(f"by_source needs a mixture, and {dataset.home} has one source. Leave it out.")
    return dataset


def _is_up_to_date(output: Output, dataset: Dataset, request: dict[str, Any]) -> bool:
    """True if the folder holds this very index, false if it holds nothing. Anything else is an error."""
    folder, existing = output.target, output.existing()
    if not existing:
        return False
    fix = "Add --overwrite to replace it, or give the new index another --name."
    if RECORD not in existing:
        raise MixprepError(f"{folder} is not an index, and holds other files, such as {min(existing)}. {fix}")
    record = parse_record(folder.read(RECORD) or b"", f"{folder}/{RECORD}")
    if record.dataset != dataset.identity:
        raise MixprepError(f"{folder} was made for other rows than the dataset now has. {fix}")
    if found := list(differences(record.options, request)):
        raise MixprepError(f"{folder} was built differently: {'; '.join(found)}. {fix}")
    sizes = folder.sizes()
    if lost := [shard.file for shard in record.shards if sizes.get(shard.file) != shard.bytes]:
        raise MixprepError(f"{folder}/{lost[0]} is missing or damaged. Add --overwrite to build again.")
    return True


def _made_files(output: Output) -> set[str]:
    """What an earlier index left, even if its record is lost or damaged."""
    shards = {name for name in output.existing() if "/steps-" in name and PART.search(name)}
    return shards | listed_files(output.target, RECORD)
