"""From a source's keys to its rows: finding it, checking it, and tokenizing raw files into the cache."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from mixprep.dataset.dataset import Dataset, link_location
from mixprep.dataset.manifest import MANIFEST, Kind, TokenizerInfo
from mixprep.errors import DataError, MixprepError, OptionError, suggest
from mixprep.hashing import digest
from mixprep.inputs.files import InputFile
from mixprep.inputs.finding import find_inputs
from mixprep.mixing.config.keys import MixConfig, SourceConfig
from mixprep.mixing.config.paths import beside, exists, is_hub_id, split_prefix, tokenizer_at
from mixprep.mixing.options import MixOptions
from mixprep.mixing.prepared import MixSource, choose_splits, note_unused_splits
from mixprep.progress import log
from mixprep.recipes.registry import RECIPES
from mixprep.remote.opening import open_dataset
from mixprep.running.options import RunOptions
from mixprep.storage.cache import cache_home
from mixprep.storage.folder import Folder
from mixprep.storage.location import is_url
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.planning import TokenizePlan, make_plan
from mixprep.tokenizing.run import build

_KINDS = {"raw": "raw rows", "pairs": "pairs", "sequences": "sequences"}


@dataclass(frozen=True)
class PreparedSource:
    config: SourceConfig
    dataset: Dataset

    @property
    def home(self) -> str:
        return self.dataset.home.location

    @property
    def locations(self) -> list[str]:
        """What must outlive the run: its folder, and those that it points to."""
        return [self.home, *(link_location(self.dataset.home, link) for link in self.dataset.manifest.links)]

    @property
    def request(self) -> dict[str, Any]:
        return {"identity": self.dataset.identity}


@dataclass(frozen=True)
class RawSource:
    config: SourceConfig
    files: list[InputFile]
    plan: "TokenizePlan"
    home: str
    """Its folder in the cache."""

    @property
    def locations(self) -> list[str]:
        return [self.home, *(file.location for file in self.files)]

    @property
    def request(self) -> dict[str, Any]:
        return self.plan.request


FoundSource = PreparedSource | RawSource


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Puts the source's name before any note, warning or error."""

    def prefix(record: logging.LogRecord) -> bool:
        record.msg, record.args = f"source {source!r}: {record.getMessage()}", ()
        return True

    log.addFilter(prefix)
    try:
        yield
    except MixprepError as error:
        raise type(error)(f"source {source!r}: {error}") from error
    finally:
        log.removeFilter(prefix)


def prepare(origin: FoundSource, run: RunOptions) -> MixSource:
    config, keep, rename = origin.config, origin.config.keep_columns or None, origin.config.rename
    if isinstance(origin, PreparedSource):
        dataset, where, inputs = origin.dataset, config.where, origin.dataset.manifest.inputs
    else:
        dataset, where = cached(origin, run), {}
        # The cache may know the same content under another name.
        known = zip(dataset.manifest.inputs, origin.files, strict=True)
        inputs = [replace(entry, name=file.name, revision=file.revision) for entry, file in known]
        if config.tokenize.tokenizer:
            kept = origin.plan.options.keep_columns
            keep, rename = None, {old: new for old, new in rename.items() if old in kept}
    train, carried = choose_splits(config, dataset, keep, rename)
    return MixSource(
        config=config, dataset=dataset, train=train, carried=carried, where=where, inputs=inputs, warnings=[]
    )


def locate(config: SourceConfig, base: str) -> PreparedSource | list[InputFile]:
    """The source's dataset, or the files of the splits that are needed. No row is read."""
    dataset = _prepared_at(beside(base, config.path[0])) if len(config.path) == 1 else None
    if dataset and (dataset.manifest.kind != "raw" or not config.tokenize.tokenizer):
        _check_as_prepared(config, dataset)
        _check_splits(config, list(dataset.manifest.splits))
        return PreparedSource(config, dataset)
    files = [file for entry in config.path for file in _find(config, base, entry)]
    _check_splits(config, [file.split for file in files])
    wanted = {config.split, *(("validation", "test") if config.carry is None else config.carry)}
    if config.carry is None:
        note_unused_splits(config, {file.split for file in files} - wanted)
    return [file for file in files if file.split in wanted]


def _prepared_at(location: str) -> Dataset | None:
    if re.fullmatch(r"hf://datasets/[^/]+/[^/]+", location):
        from mixprep.remote.pull import cached_pull

        return open_dataset(cached_pull(location))
    if is_url(location) and (location.startswith(("http", "hf:")) or glob.has_magic(location)):
        return None
    return open_dataset(location) if Folder.at(location).size(MANIFEST) else None


def _check_as_prepared(config: SourceConfig, dataset: Dataset) -> None:
    """A prepared dataset is used as it is, so options that it wasn't made with would be ignored."""
    defaults = asdict(TokenizeOptions(tokenizer=""))
    for key, value in asdict(config.tokenize).items():
        if key not in ("tokenizer", "keep_columns", "trust_remote_code") and value != defaults[key]:
            made_with = dataset.manifest.options.get(key)
            if made_with != (list(value) if isinstance(value, tuple) else value):
                raise OptionError(
                    f"{dataset.home} is already prepared, and not with {key}: {value}. "
                    "Remove that key, or name the raw files."
                )


def _check_splits(config: SourceConfig, present: list[str]) -> None:
    for split in (config.split, *(config.carry or ())):
        if split not in present:
            raise OptionError(f"it has no split {split!r}. {suggest(split, dict.fromkeys(present))}")


def _find(config: SourceConfig, base: str, entry: str) -> list[InputFile]:
    prefix, path = split_prefix(base, entry)
    if is_hub_id(base, path):
        name, _, revision = path.partition("@")
        name += f":{config.config}" * bool(config.config and ":" not in name)
        revision = config.revision or revision
        return find_inputs([prefix + name + f"@{revision}" * bool(revision)])
    location = beside(base, path)
    if config.revision:
        raise OptionError(f"revision is for Hub datasets, and {location} is none. Remove it.")
    if config.config and (config.config != "default" or exists(f"{location}/default")):
        path, location = f"{path}/{config.config}", f"{location}/{config.config}"
    # With ./ in front, a path is never taken for standard input, a Hub id or SPLIT=.
    explicit = location if is_url(location) or location.startswith(("/", ".")) else f"./{location}"
    files = find_inputs([prefix + explicit])
    return [replace(file, name=file.name.removeprefix("./")) for file in files]


def plan_inputs(
    config: SourceConfig, files: list[InputFile], base: str, cache: Folder, run: RunOptions
) -> RawSource:
    options, where = _options(config, base), config.where
    raw = not options.tokenizer

    def plan_with(options: TokenizeOptions) -> TokenizePlan:
        return make_plan(files, options, run, where=where or None, raw=raw)

    plan = plan_with(options)
    keeps_all = not options.keep_columns and (raw or RECIPES[plan.options.recipe].keeps_input)
    column = (config.holdout_by or "").partition(".")[0]
    if config.holds_out and column and not keeps_all and column not in options.keep_columns:
        plan = plan_with(replace(plan.options, keep_columns=(*options.keep_columns, column)))
    return RawSource(config, files, plan, (cache / digest(plan.request)[:32]).location)


def _options(config: SourceConfig, base: str) -> TokenizeOptions:
    """With paths taken from the config's folder, and `rename` turned into what tokenizing understands."""
    options, old_names = config.tokenize, {new: old for old, new in config.rename.items()}
    options = replace(options, keep_columns=tuple(old_names.get(name, name) for name in options.keep_columns))
    if options.tokenizer:
        roles = [f"{new}={old}" for old, new in config.rename.items() if old not in options.keep_columns]
        options = replace(
            options, tokenizer=tokenizer_at(base, options.tokenizer), columns=(*options.columns, *roles)
        )
    if options.chat_template not in (None, "none"):
        options = replace(options, chat_template=beside(base, str(options.chat_template)))
    return options


def cached(origin: RawSource, run: RunOptions) -> Dataset:
    try:
        return open_dataset(origin.home)
    except DataError:
        # The folder's name is a hash of the request, so one that doesn't open is new, unfinished or damaged.
        damaged = Folder.at(origin.home).size(MANIFEST) is not None
    log.info("reading" if origin.plan.kind == "raw" else "tokenizing")
    build(origin.plan, origin.home, replace(run, overwrite=damaged), wait=True)
    return open_dataset(origin.home)


def resolve(config: MixConfig, base: str, options: MixOptions, run: RunOptions) -> list[FoundSource]:
    cache = Folder.at(options.cache_dir or cache_home() / "sources")
    located, origins = [], list[FoundSource]()
    for source in config.sources:
        # One that has a holdout is still read, so that the validation split doesn't depend on the amounts.
        if config.is_idle(source) and not source.holds_out:
            log.info(f"source {source.name!r} is skipped, as its amount is 0")
            continue
        with naming(source.name):
            located.append((source, locate(source, base)))
    for source, found in located:
        with naming(source.name):
            if isinstance(found, PreparedSource):
                _check_tokenizer(found, base)
                origins.append(found)
            else:
                origins.append(plan_inputs(source, found, base, cache, run))
    _check_alike(origins)
    if _nature(origins[0])[0] == "raw":
        _check_raw(config)
    return origins


def _nature(origin: FoundSource) -> tuple[Kind, TokenizerInfo | None]:
    if isinstance(origin, PreparedSource):
        return origin.dataset.manifest.kind, origin.dataset.manifest.tokenizer
    return origin.plan.kind, origin.plan.spec.info if origin.plan.spec else None


def _check_tokenizer(origin: PreparedSource, base: str) -> None:
    """A prepared source must fit the tokenizer that the config names."""
    options, own = origin.config.tokenize, _nature(origin)[1]
    if own and options.tokenizer:
        from mixprep.encoding.loading import load_tokenizer

        named = load_tokenizer(
            tokenizer_at(base, options.tokenizer), trust_remote_code=options.trust_remote_code
        )
        if named.info.vocabulary != own.vocabulary:
            raise DataError(
                f"it was tokenized with {own.name}, whose vocabulary differs from that of "
                f"{options.tokenizer}. Tokenize it again, or name its raw files."
            )


def _check_alike(origins: Sequence[FoundSource]) -> None:
    first, (kind, tokenizer) = origins[0].config.name, _nature(origins[0])
    for origin in origins[1:]:
        name, (other_kind, other) = origin.config.name, _nature(origin)
        if kind != other_kind:
            fix = "Add `tokenizer:` at the top." if "raw" in (kind, other_kind) else "Mix them apart."
            raise DataError(f"{first!r} holds {_KINDS[kind]} and {name!r} holds {_KINDS[other_kind]}. {fix}")
        if tokenizer and other and tokenizer.vocabulary != other.vocabulary:
            raise DataError(
                f"{first!r} and {name!r} have different vocabularies, those of {tokenizer.name} and "
                f"{other.name}. Tokenize both with one tokenizer."
            )


def _check_raw(config: MixConfig) -> None:
    """Refuses what needs tokens, for a mixture that has none."""
    needs = [f"unit: {config.unit}"] * (config.unit != "rows") + ["materialize: false"] * (
        not config.materialize
    )
    needs += ["index"] * (config.index is not None)
    for source in config.sources:
        needs += [
            f"{key} on {source.name!r}" for key in ("tokens", "trained_tokens") if key == source.amount[0]
        ]
        needs += ["min_trained_share"] * (source.expect.min_trained_share is not None)
    if needs:
        raise OptionError(f"{needs[0]} needs tokenized sources. Add `tokenizer:` at the top, or --tokenizer.")


def check_reachable(config: MixConfig, origins: Sequence[FoundSource], out: Folder) -> None:
    """An unmaterialized mixture in an object store can't point to one machine's disk."""
    for origin in origins if out.remote and not config.materialize else ():
        if not is_url(origin.home):
            fix = "Copy it there" if isinstance(origin, PreparedSource) else "Give a --cache-dir there"
            raise OptionError(
                f"{out} would point to source {origin.config.name!r} on this machine's disk. "
                f"{fix}, or set materialize: true."
            )
