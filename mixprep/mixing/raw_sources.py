"""A source that is raw files: it is tokenized into the cache, under a hash of its content and options.

This is the only part of mixing that needs the recipes, so it is imported only for such a source.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import MANIFEST, Kind, TokenizerInfo, matches_checksum
from mixprep.dataset.provenance import Input
from mixprep.dataset.split import check_shards
from mixprep.errors import DataError
from mixprep.inputs.files import InputFile
from mixprep.inputs.options import fold
from mixprep.mixing.config.keys import SourceConfig
from mixprep.mixing.config.paths import beside, tokenizer_at
from mixprep.mixing.messages import as_config_keys, quietly
from mixprep.mixing.prepared import MixSource, choose_splits
from mixprep.progress import log
from mixprep.recipes.registry import RECIPES
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.storage.cache import Lease
from mixprep.storage.download import sha256_of
from mixprep.storage.folder import Folder
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.planning import TokenizePlan, first_batches, make_plan
from mixprep.tokenizing.run import build


@dataclass(frozen=True)
class RawSource:
    config: SourceConfig
    files: Sequence[InputFile]
    plan: TokenizePlan
    cache: Folder

    @cached_property
    def _lease(self) -> Lease:
        """Keeps `mixprep cache` from pruning the entry while this run needs it."""
        return Lease(Folder.at(self.home))

    @property
    def kind(self) -> Kind:
        return self.plan.kind

    @property
    def tokenizer(self) -> TokenizerInfo | None:
        return self.plan.spec.info if self.plan.spec else None

    @cached_property
    def home(self) -> str:
        return (self.cache / self.plan.cache_key).location

    @property
    def locations(self) -> list[str]:
        return [self.home, *(file.location for file in self.files)]

    @property
    def request(self) -> dict[str, Any]:
        return self.plan.request

    @cached_property
    def inputs(self) -> list[Input]:
        return [
            Input(s.file.name, s.file.split, s.size, s.hash, s.layout.unit, s.file.revision)
            for s in self.plan.inputs
        ]

    @property
    def revisions(self) -> set[str | None]:
        return {file.revision for file in self.files}

    @property
    def options(self) -> TokenizeOptions:
        return self.plan.options

    def open(self, run: RunOptions, other_bytes: int = 0) -> Dataset:
        """Its dataset in the cache. One that is missing, unfinished or damaged is built first.

        `other_bytes` is the text of the config's other sources, which helps to repay a faster encoder.
        """
        folder = self._lease.folder
        if (dataset := self._sound_entry()) is not None:
            for warning in dataset.manifest.warnings:
                log.warning(warning)
            return dataset
        is_damaged = folder.size(MANIFEST) is not None
        doing = "reading" if self.kind == "raw" else "tokenizing"
        log.info(f"{doing} again, as its copy in the cache is damaged" if is_damaged else doing)
        run = replace(run, overwrite=is_damaged)
        build(self.plan, self.home, run, wait=True, tokenizer_files=False, other_bytes=other_bytes)
        return open_dataset(self.home)

    def _sound_entry(self) -> Dataset | None:
        if (manifest := Folder.at(self.home).read(MANIFEST)) is None:
            return None
        with suppress(DataError, FileNotFoundError):
            dataset = open_dataset(self.home)
            if matches_checksum(manifest) and dataset.manifest.request == self.request:
                check_shards(dataset.splits.values())
                files = dataset.manifest.files
                if all(sha256_of(dataset.file(name)) == sha256 for name, sha256 in files.items()):
                    return dataset
        return None

    def prepare(self, run: RunOptions, other_bytes: int) -> MixSource:
        config, dataset = self.config, self.open(run, other_bytes)
        source = self._as_source(config, dataset)
        carried = [file for file in self.files if file.split != config.split]
        if not (config.where and carried):
            return source
        # Train rows must be matched against all of a test split, and not only what `where` leaves of it.
        with quietly():
            plan = make_plan(carried, self.options, run, raw=self.kind == "raw")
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
            # Not the manifest's, since the cache may know the same content under another name.
            inputs=self.inputs,
            warnings=[as_config_keys(warning) for warning in dataset.manifest.warnings],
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

    # `holdout_by` and `expand_by` read their columns from the prepared rows. Where all columns are kept
    # anyway, naming these would leave out the others.
    grouping = (config.holdout_by if config.holds_out else None, config.expand_by)
    needed = [path.partition(".")[0] for path in grouping if path and (options.keep_columns or not raw)]
    # `holdout_by: prompt` needs no such column, but uses it if there is one.
    certain = [name for name in needed if name != "prompt" or config.expand_by == "prompt"]
    plan = plan_keeping(certain)
    with quietly():
        if not raw and not options.keep_columns and RECIPES[plan.options.recipe].keeps_input:
            plan = plan_keeping([]) if certain else plan
        elif needed != certain and _has_column(plan, "prompt"):
            plan = plan_keeping(needed)
    return RawSource(config, files, plan, cache)


def _has_column(plan: TokenizePlan, name: str) -> bool:
    batch = next(first_batches(plan.inputs[0], plan.setup.reading, plan.setup.row_function), None)
    return batch is not None and name in map(fold, [*batch.names, *batch.skipped])


def _tokenize_options(config: SourceConfig, base: str) -> TokenizeOptions:
    """With paths taken from the config's folder, and `rename` turned into what tokenizing understands."""
    options, old_names = config.tokenize, {new: old for old, new in config.rename.items()}
    kept = tuple(old_names.get(name, name) for name in options.keep_columns)
    changes: dict[str, Any] = {"keep_columns": kept}
    if options.tokenizer:
        roles = [f"{new}={old}" for old, new in config.rename.items() if old not in kept]
        changes |= {"tokenizer": tokenizer_at(base, options.tokenizer), "columns": (*options.columns, *roles)}
    template = options.chat_template
    if template and template.lower() != "none" and "{{" not in template and "{%" not in template:
        changes["chat_template"] = beside(base, template)
    if options.map:
        changes["map"] = beside(base, options.map)
    return replace(options, **changes)
