"""A source that is raw files: each is tokenized into a part in the cache, and the source is their list.

This is the only part of mixing that needs the recipes, so it is imported only for such a source.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mixprep.dataset.commit import write_listing
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import TokenizerInfo
from mixprep.dataset.provenance import Input, Tally
from mixprep.filtering.repetition import REPETITION
from mixprep.findings import collected, report
from mixprep.inputs.files import InputFile
from mixprep.inputs.options import fold
from mixprep.mixing.choosing_columns import choosing_columns
from mixprep.mixing.config.keys import SourceConfig
from mixprep.mixing.config.paths import beside, tokenizer_at
from mixprep.mixing.prepared import MixSource, choose_splits
from mixprep.recipes.registry import RECIPES
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.storage.build_key import BuildKey
from mixprep.storage.cache import Lease, make_cache_folder
from mixprep.storage.folder import Folder
from mixprep.tokenizing.assembling import assemble
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.parts import Part, in_cache, make_parts
from mixprep.tokenizing.planning import TokenizePlan, first_batches, make_plan


@dataclass(frozen=True)
class RawSource:
    config: SourceConfig
    files: Sequence[InputFile]
    plan: TokenizePlan
    cache: Folder

    @property
    def kind(self) -> RowKind:
        return self.plan.kind

    @property
    def tokenizer(self) -> TokenizerInfo | None:
        return self.plan.spec.info if self.plan.spec else None

    @cached_property
    def home(self) -> str:
        return (self.cache / self.key.digest()[:32]).location

    @property
    def locations(self) -> list[str]:
        return [self.home, *(file.location for file in self.files)]

    @property
    def key(self) -> BuildKey:
        return self.plan.key

    @property
    def inputs(self) -> list[Input]:
        return self.plan.recorded_inputs

    @property
    def revisions(self) -> set[str | None]:
        return {file.revision for file in self.files}

    @property
    def unpacked_bytes(self) -> int:
        return self.plan.unpacked_bytes

    @property
    def options(self) -> TokenizeOptions:
        """Those of its keys that it takes."""
        return replace(self.plan.options, min_length=self._min_length)

    @property
    def _min_length(self) -> int | None:
        return self.config.tokenize.min_length if self.plan.spec else None

    @contextmanager
    def _parts(self, run: RunOptions, other_bytes: int) -> Iterator[list[Part]]:
        """Those that are missing, unfinished or damaged are made first. None is pruned within the block.

        `other_bytes` is the text of the config's other sources, which helps to repay a faster encoder.
        """
        if not self.cache.remote:
            make_cache_folder(self.cache.path())
        destinations = [in_cache(self.cache, key) for key in self.plan.part_keys]
        leases = [Lease(Folder(self.home)), *(Lease(each.staging.data) for each in destinations)]
        yield make_parts(self.plan, destinations, run, other_bytes)
        del leases

    def emptied_by_where(self, run: RunOptions, other_bytes: int) -> Tally | None:
        """What became of its train rows, if `where` leaves none. The cache keeps the work that this takes."""
        with self._parts(run, other_bytes) as parts:
            outcomes = [chunk.outcome for part in parts for chunk in part.chunks]
        tally = Tally.sum(each.tally for each in outcomes if each.split == self.config.split)
        is_by_where = all(reason.startswith("where") for reason in tally.dropped)
        return tally if is_by_where and not tally.rows_kept else None

    def open(self, run: RunOptions, other_bytes: int = 0) -> Dataset:
        """Its dataset in the cache, which lists its parts."""
        with self._parts(run, other_bytes) as parts:
            manifest, files = assemble(self.plan, parts)
            members = [Folder(part.folder) for part in parts]
            write_listing(Folder(self.home), manifest, files, members, member_of=lambda shard: shard.input)
            dataset = open_dataset(self.home)
        for split in dataset.splits.values():
            # Local parts have just been written, or checked.
            split.is_checked = not self.cache.remote
        report(*manifest.findings)
        return dataset

    def prepare(self, run: RunOptions, other_bytes: int) -> MixSource:
        config, dataset = self.config, self.open(run, other_bytes)
        source = self._as_source(config, dataset)
        carried = [file for file in self.files if file.split != config.split]
        if not (config.where and carried):
            return source
        # Train rows must be matched against all of a test split, and not only what `where` leaves of it.
        with collected(shown=False):
            plan = make_plan(carried, self.plan.options, run, raw=not self.kind.has_tokens)
            whole = RawSource(config, carried, plan, self.cache)
            dataset = whole.open(run)
        unfiltered = whole._as_source(replace(config, split=next(iter(dataset.splits)), carry={}), dataset)
        parts = [
            replace(unfiltered.train, split=split, target=name) for name, split in dataset.splits.items()
        ]
        return replace(source, unfiltered=replace(unfiltered, carried=parts))

    def _as_source(self, config: SourceConfig, dataset: Dataset) -> MixSource:
        keep, rename = config.keep_columns or None, config.rename
        if self.plan.spec:
            # Tokenizing has kept the right columns, and given the other renamed ones their roles.
            keep, rename = None, {old: new for old, new in rename.items() if old in self.options.keep_columns}
        train, carried = choose_splits(config, dataset, keep, rename)
        return MixSource(
            config=config,
            dataset=dataset,
            train=train,
            carried=carried,
            inputs=self.inputs,
            min_length=self._min_length,
            planned_tokenizer=self.plan.spec.files if self.plan.spec else None,
        )


def plan_raw_source(
    config: SourceConfig, files: Sequence[InputFile], base: str, cache: Folder, run: RunOptions
) -> RawSource:
    """Chooses the recipe and hashes the files. Nothing is tokenized yet."""
    options = _tokenize_options(config, base)
    raw = not options.tokenizer

    def plan_keeping(columns: Sequence[str]) -> TokenizePlan:
        keeping = replace(options, keep_columns=tuple(dict.fromkeys([*options.keep_columns, *columns])))
        return make_plan(files, keeping, run, where=config.where or None, raw=raw, optional=config.inherited)

    # These are read from the prepared rows. Where all columns are kept anyway, naming them would leave out
    # the others.
    named = choosing_columns(config.holdout_column, config.expand_by, config.order_by)
    named = named if options.keep_columns or not raw else []
    needed = [name for name in named if fold(name) != REPETITION]
    plan = plan_keeping(needed)
    with collected(shown=False):
        if needed != named and _has_column(plan, REPETITION):
            plan = plan_keeping(needed := named)
        if needed and not raw and not options.keep_columns and RECIPES[plan.options.recipe].keeps_input:
            plan = plan_keeping([])
        elif config.holdout_by == "prompt" and plan.options.recipe == "text" and _has_column(plan, "prompt"):
            # Plain text has no prompt of its own, so this can only mean the column.
            plan = plan_keeping([*needed, "prompt"])
    return RawSource(config, files, plan, cache)


def _has_column(plan: TokenizePlan, name: str) -> bool:
    batch = next(first_batches(plan.inputs[0], plan.setup.reading, plan.setup.row_function), None)
    return batch is not None and name in map(fold, [*batch.names, *batch.skipped])


def _tokenize_options(config: SourceConfig, base: str) -> TokenizeOptions:
    """With paths taken from the config's folder, and `rename` turned into what tokenizing understands."""
    options, old_names = config.tokenize, {new: old for old, new in config.rename.items()}
    kept = tuple(old_names.get(name, name) for name in options.keep_columns)
    # `min_length` is applied when rows are selected, as for a prepared source.
    changes: dict[str, Any] = {"keep_columns": kept, "min_length": None}
    if options.tokenizer:
        roles = [f"{new}={old}" for old, new in config.rename.items() if old not in kept]
        changes |= {"tokenizer": tokenizer_at(base, options.tokenizer), "columns": (*options.columns, *roles)}
    paths = {"chat_template": options.template_file, "tools": options.tools_file, "map": options.map}
    changes |= {name: beside(base, path) for name, path in paths.items() if path}
    return replace(options, **changes)
