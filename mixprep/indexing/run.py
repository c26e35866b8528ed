"""`index`: plans the steps of every split and stores them in the dataset's folder."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mixprep.dataset import upgrade
from mixprep.dataset.commit import claim_inside
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_options import IndexOptions, Tail, steps_identity
from mixprep.dataset.index_record import RECORD, Epoch, IndexRecord, IndexShard, SplitRecord, parse_record
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import Manifest
from mixprep.dataset.mixture import MixtureRecord
from mixprep.dataset.shards import write_arrow
from mixprep.dataset.split import Split
from mixprep.errors import DataError, OptionError
from mixprep.findings import Option, collected, note, report, warn
from mixprep.indexing.counting import EpochCounter, step_tokens
from mixprep.indexing.row_table import RowTable, predicted_tokens, read_tables, refuse_overlong, stage_shapes
from mixprep.indexing.statistics import IndexSummary, summarize_index
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import open_index, read_index
from mixprep.indexing.strategies import plan_stage
from mixprep.indexing.usage import ShardsInUse
from mixprep.progress import Advance, log, track
from mixprep.ragged import Array, Ints
from mixprep.records import digest, to_json
from mixprep.remote.opening import open_dataset
from mixprep.storage.build_key import (
    BuildKey,
    Freshness,
    KeyInput,
    OutputKind,
    freshness,
    options_of,
    what_differs,
)
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl
from mixprep.storage.output import PART, Output, StagingDir, listed_files

_REVISION = 2
# A run of fewer windows has lost most of a curriculum.
_WINDOWS_FOR_AN_ORDER = 3
_KEEP_TAIL = (Option("tail", "keep"), " or ", Option("tail", "repeat"), ".")


class IndexResult(IndexSummary):
    path: str
    changed: bool


def index(path: PathOrUrl, options: IndexOptions, *, overwrite: bool = False) -> IndexResult:
    """Writes index/NAME in the dataset at `path`, unless it is there already, and returns its figures.

    The steps depend only on the rows and the options, and suit any number of ranks. Every row is in each
    epoch once, or is counted as dropped or repeated.

        result = index("web", IndexOptions(strategy="bins", batch_size=64, epochs=2))
        result["splits"]["train"]["steps"]
    """
    result = ensure_index(path, options, overwrite=overwrite)
    if not result["changed"]:
        log.info(f"{result['path']} is up to date")
    return result


def ensure_index(path: PathOrUrl, options: IndexOptions, *, overwrite: bool = False) -> IndexResult:
    """As `index`, with no word about one that is up to date."""
    dataset = open_dataset(path)
    _check_options(options, dataset.kind, dataset.is_mixture, str(dataset.home))
    with claim_inside(dataset, f"index/{options.name}") as output:
        options = _keeping_old_steps(dataset, options)
        key = index_key(dataset.manifest, options)
        changed = freshness(output, _INDEX, key, overwrite=overwrite) is not Freshness.UP_TO_DATE
        tables = read_tables(dataset)
        if changed:
            record = _write_index(output.begin(key.digest()), dataset, tables, options)
            output.publish(record.files, {RECORD: to_json(record)}, _made_files(output))
        else:
            report(*read_index(dataset, options.name).record.findings)
    if dataset.home.remote and changed:
        dataset = open_dataset(path)
    summary, _ = summarize_index(dataset, open_index(dataset, options.name), options.world_size, tables)
    return {"path": str(output.target), "changed": changed, **summary}


def plan_index(tables: Mapping[str, RowTable], options: IndexOptions) -> dict[str, int]:
    """The number of steps that each split would get. It writes nothing, and fails where `index` would."""
    counts = {}
    for name, table in tables.items():
        options = _filled_in(options, table.mixture)
        _check_options(options, table.kind, table.sources is not None, "the dataset")
        refuse_overlong(table, options)
        epochs = range(1, _count_epochs(options, name, has_train="train" in tables) + 1)
        counts[name] = sum(len(steps) for epoch in epochs for _, steps in _plan_epoch(table, options, epoch))
    return counts


def write_index(staging: StagingDir, dataset: Dataset, options: IndexOptions) -> IndexRecord:
    """Writes the shards of steps, less those that a stopped run has finished, and returns their record."""
    _check_options(options, dataset.kind, dataset.is_mixture, str(dataset.home))
    return _write_index(staging, dataset, read_tables(dataset), options)


def _write_index(
    staging: StagingDir, dataset: Dataset, tables: Mapping[str, RowTable], options: IndexOptions
) -> IndexRecord:
    options = _filled_in(options, dataset.manifest.mixture)
    for table in tables.values():
        refuse_overlong(table, options)
    splits = {name: _write_split(staging, dataset, table, options) for name, table in tables.items()}
    shards = [shard for split in splits.values() for epoch in split.epochs for shard in epoch.shards]
    files = {shard.file: shard.sha256 for shard in shards}
    key, shapes = index_key(dataset.manifest, options), stage_shapes(dataset.manifest.mixture)
    return IndexRecord(
        dataset=dataset.identity, build_key=key, stage_shapes=shapes, splits=splits, files=files
    )


def _check_options(options: IndexOptions, kind: RowKind, is_mixture: bool, place: str) -> None:
    if not kind.has_tokens:
        raise DataError(f"{place} holds raw rows, with no lengths. Mix it again with a tokenizer.")
    for name in ("by_source", "even_sources"):
        if getattr(options, name) and not is_mixture:
            raise OptionError(Option(name), f" needs a mixture, and {place} has one source. Leave it out.")


def _filled_in(options: IndexOptions, mixture: MixtureRecord | None) -> IndexOptions:
    """The options, with the default that depends on the dataset."""
    if options.even_sources is not None:
        return options
    # Without `shuffle`, the user has asked for one source after another.
    is_blend = mixture is not None and mixture.shuffle and len(mixture.sources) > 1
    return replace(options, even_sources=is_blend and bool(options.pack_length) and not options.by_source)


def _keeping_old_steps(dataset: Dataset, options: IndexOptions) -> IndexOptions:
    """The options with which a run that an earlier release began can go on, if they only add epochs."""
    if options.even_sources is not None or not _filled_in(options, dataset.manifest.mixture).even_sources:
        return options
    try:
        stored = read_index(dataset, options.name).record.build_key
    except DataError:
        return options
    if not upgrade.keeps_uneven_sources(stored, index_key(dataset.manifest, options).options):
        return options
    note(
        "steps_kept",
        "the index keeps the steps that an earlier release gave it, so that saved states load. "
        "To get these steps again, give ",
        Option("even_sources", False),
        ".",
    )
    return replace(options, even_sources=False)


def _count_epochs(options: IndexOptions, split: str, *, has_train: bool) -> int:
    return options.epochs if split == "train" or not has_train else 1


def _tail(options: IndexOptions, split: str) -> Tail:
    return options.tail or ("drop" if split == "train" else "keep")


def _plan_epoch(table: RowTable, options: IndexOptions, epoch: int) -> Iterator[tuple[int, Steps]]:
    """Runs of steps, each with its stage. A stage that gets no step is an error, and a source a warning."""
    absent, all_steps = set(range(len(table.source_names))), 0
    for stage, own in enumerate(table.stage_options(options), 1):
        count = 0
        for steps in plan_stage(table, own, _tail(options, table.split), epoch, stage):
            count += len(steps)
            if absent:
                absent -= set(np.flatnonzero(np.bincount(steps["sources"])).tolist())
            yield stage, steps
        all_steps += count
        rows = table.borders[stage] - table.borders[stage - 1]
        if rows and not count:
            raise DataError(
                f"{table.place(stage)} has {rows:,} rows, too few for one step of {own.describe_step()}"
                f"{' from one source' if options.by_source else ''}, so all would be dropped. Use a smaller ",
                Option("batch_size" if own.batch_size else "batch_tokens"),
                ", or ",
                *_KEEP_TAIL,
            )
    if epoch == 1 and any(passes.ordered for passes in table.passes):
        _warn_of_wide_window(options, all_steps)
    for source in sorted(absent):
        warn(
            "source_in_no_step",
            f"source {table.source_names[source]!r} is in no step of epoch {epoch} of "
            f"{table.split!r}: its rows all lie in a dropped tail. Use ",
            *_KEEP_TAIL,
            source=table.source_names[source],
        )


def _warn_of_wide_window(options: IndexOptions, steps: int) -> None:
    """Only the user knows whether the order of `order_by` matters more than what a wide window saves."""
    regroups = options.strategy in ("bins", "pack") or options.even_sources
    fitting = max(steps // _WINDOWS_FOR_AN_ORDER, 1)
    if regroups and (options.window == "all" or int(options.window) > fitting):
        warn(
            "order_within_window",
            f"strategy {options.strategy} regroups rows within a window of {options.window} steps, and the "
            f"run has {steps:,}, so little of the order of order_by is left. Use ",
            Option("window", max(fitting // 4, 1)),
            ", or ",
            Option("strategy", "random"),
            ", which keeps it whole.",
        )


def _write_split(
    staging: StagingDir, dataset: Dataset, table: RowTable, options: IndexOptions
) -> SplitRecord:
    name, split = table.split, dataset.split(table.split)
    count = _count_epochs(options, name, has_train="train" in dataset.splits)
    writer = _EpochWriter(staging, split, table, predicted_tokens(split), options)
    with track(f"index {name}", count * len(table)) as advance:
        epochs = [writer.write(number, advance) for number in range(1, count + 1)]
    hashes = [shard.sha256 for shard in epochs[0].shards]
    identity = steps_identity(index_key(dataset.manifest, options).options, hashes)
    return SplitRecord(identity, _tail(options, name), epochs, table.source_names)


@dataclass(frozen=True)
class _EpochWriter:
    staging: StagingDir
    split: Split
    table: RowTable
    predicted: Array
    options: IndexOptions

    def write(self, number: int, advance: Advance) -> Epoch:
        task = f"{self.table.split}-{number:03}"
        if epoch := self.staging.finished(task, Epoch):
            advance(len(self.table))
        else:
            with collected(shown=False) as findings:
                epoch = self._write(number, advance)
            epoch = replace(epoch, findings=findings)
            self.staging.commit(task, epoch, {shard.file: shard.bytes for shard in epoch.shards})
        report(*epoch.findings)
        return epoch

    def _write(self, number: int, advance: Advance) -> Epoch:
        counter = EpochCounter(self.table, self.table.stage_options(self.options))
        shards: list[IndexShard] = []
        in_use = ShardsInUse(self.split)
        stages, stage_tokens = np.zeros((2, len(self.table.borders) - 1), np.int64)
        for stage, steps in _plan_epoch(self.table, self.options, number):
            tokens = step_tokens(steps, self.table.lengths, self.predicted)
            counter.add(stage, steps, tokens)
            in_use.add(steps)
            shards.append(self._write_shard(f"{number:03}-{len(shards):05}", steps, tokens))
            stages[stage - 1] += len(steps)
            stage_tokens[stage - 1] += tokens.sum()
            advance(int((steps["starts"] == 0).sum()) if self.options.pack_length else len(steps["rows"]))
        return Epoch(shards, stages.tolist(), counter.counts(), stage_tokens.tolist(), in_use.most)

    def _write_shard(self, label: str, steps: Steps, tokens: Ints) -> IndexShard:
        split = self.table.split
        if finished := self.staging.finished(f"{split}-{label}", IndexShard):
            return finished
        file, size, sha256 = write_arrow(self.staging.data, f"{split}/steps-{label}", steps.to_arrow(tokens))
        shard = IndexShard(file, len(steps), size, sha256)
        self.staging.commit(f"{split}-{label}", shard, {file: size})
        return shard


def index_key(manifest: Manifest, options: IndexOptions) -> BuildKey:
    """What the index of that dataset is made from."""
    inputs = [KeyInput("dataset", "", manifest.identity)]
    if mixture := manifest.mixture:
        passes = {
            source.name: [source.available["rows"], source.first_passes, source.keeps_order]
            for source in mixture.sources
        }
        inputs.append(KeyInput("mixture's plan", "", digest([manifest.stage_starts, mixture.unit, passes])))
        inputs.append(
            KeyInput("shape of the stages", "", digest(list(map(options_of, stage_shapes(mixture)))))
        )
    # Without `shard_window`, the shards decide only the size that the index recommends for the cache.
    labels = {"shards": digest([[shard.rows, shard.bytes] for shard in manifest.shards])}
    if manifest.links:
        # The tokens lie in the shards of the sources, and the mixture's key covers those.
        labels["sources"] = manifest.build_key.digest()
    if options.shard_window:
        inputs.append(KeyInput("division into shards", "", digest([shard.rows for shard in manifest.shards])))
    chosen = options_of(_filled_in(options, mixture), "name", "world_size")
    return BuildKey(_REVISION, chosen, inputs, labels)


def index_differences(manifest: Manifest, home: Folder, options: IndexOptions) -> list[str]:
    """How the index of that name in the dataset `home` differs from the one asked for: [] if it doesn't.

    This takes no lock, so a dry run can ask.
    """
    found = what_differs(home / f"index/{options.name}", _INDEX, index_key(manifest, options))
    return [f"the index {options.name} is new"] if found is None else found


def _parse_built(data: bytes, place: str) -> tuple[BuildKey, dict[str, int]]:
    record = parse_record(data, place)
    return record.build_key, {shard.file: shard.bytes for shard in record.shards}


_INDEX = OutputKind("an index", RECORD, _parse_built, alternative="give the new index another --name")


def _made_files(output: Output) -> set[str]:
    """What an earlier index left, even if its record is lost or damaged."""
    shards = {name for name in output.existing() if "/steps-" in name and PART.search(name)}
    return shards | listed_files(output.target, RECORD)
