"""From a config's keys to what they name: its sources, its evaluation sets, and the run that it goes on from.

Finding comes first and reads no more than it must, so that a mistake in the last source shows before the
first is tokenized. What is found then says whether the output is up to date, and is prepared only if not.
"""

import glob
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from mixprep.dataset.compatibility import check_alike, check_vocabulary
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import TokenizerInfo
from mixprep.dataset.origins import inputs_of
from mixprep.dataset.provenance import Input, Tally
from mixprep.dataset.split import check_shards, check_small_columns
from mixprep.errors import DataError, OptionError, raise_together, suggest
from mixprep.filtering.pass_cache import PassCache
from mixprep.filtering.passes import WHERE_FAILURES, evaluate_where
from mixprep.filtering.texts import TextSplit
from mixprep.findings import Option, about, collected, note, report, warn
from mixprep.inputs.choosing import Exclusions
from mixprep.inputs.detection import format_by_name
from mixprep.inputs.files import InputFile
from mixprep.inputs.finding import find_inputs
from mixprep.mixing import expansion
from mixprep.mixing.config.keys import Decontaminate, MixConfig, SourceConfig
from mixprep.mixing.config.paths import (
    beside,
    default_name,
    exists,
    explaining_base,
    is_hub_id,
    shortened,
    split_prefix,
    tokenizer_at,
)
from mixprep.mixing.history import EarlierRun
from mixprep.mixing.joining import join_datasets
from mixprep.mixing.options import MixOptions
from mixprep.mixing.planning import PlanInputs
from mixprep.mixing.prepared import EvaluationInput, MixSource, UsedSplits, choose_splits, note_unused_splits
from mixprep.remote.opening import is_prepared, open_dataset
from mixprep.running.options import RunOptions
from mixprep.storage.build_key import BuildKey
from mixprep.storage.cache import sources_cache
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location
from mixprep.tokenizing.options import TokenizeOptions

if TYPE_CHECKING:
    from mixprep.mixing.raw_sources import RawSource

_DEFAULT_OPTIONS = asdict(TokenizeOptions(tokenizer=""))
# The options that mixing applies to a prepared source itself, or that decide nothing about its rows.
_APPLY_TO_PREPARED = ("tokenizer", "keep_columns", "where", "min_length", "trust_remote_code")


@dataclass(frozen=True)
class PreparedSource:
    """A source that is a dataset already. `RawSource` has the same attributes."""

    config: SourceConfig
    dataset: Dataset
    cache: Folder
    unpacked_bytes: ClassVar[int] = 0
    """Of text to tokenize."""

    @property
    def kind(self) -> RowKind:
        return self.dataset.kind

    @property
    def tokenizer(self) -> TokenizerInfo | None:
        return self.dataset.manifest.tokenizer

    @property
    def home(self) -> str:
        return self.dataset.home.location

    @property
    def locations(self) -> list[str]:
        """What the output must not replace."""
        return self.dataset.locations

    @property
    def key(self) -> BuildKey:
        return self.dataset.key

    @property
    def inputs(self) -> list[Input]:
        return inputs_of(self.dataset.manifest)

    @property
    def revisions(self) -> set[str | None]:
        """The commits on the Hub that its rows were read from, and None for rows from elsewhere."""
        hub = Location(self.home).hub
        return {hub[0].revision if hub else None}

    def open(self, run: RunOptions) -> Dataset:
        check_shards(self.dataset.splits.values())
        return self.dataset

    def emptied_by_where(self, run: RunOptions, other_bytes: int) -> Tally | None:
        """What became of its train rows, if `where` leaves none. The cache keeps the work that this takes."""
        text = TextSplit(self.config.name, self.dataset, self.dataset.split(self.config.split))
        outcomes = evaluate_where(text, self.config.where, PassCache(self.cache, run)).outcomes
        if not outcomes.all():
            return None
        return Tally(len(outcomes), dict(Counter(WHERE_FAILURES[each - 1][0] for each in outcomes.tolist())))

    def prepare(self, run: RunOptions, other_bytes: int) -> MixSource:
        config, manifest = self.config, self.dataset.manifest
        train, carried = choose_splits(config, self.dataset, config.keep_columns or None, config.rename)
        report(*(finding for finding in manifest.findings if finding.level == "warning"))
        return MixSource(
            config=config,
            dataset=self.dataset,
            train=train,
            carried=carried,
            inputs=self.inputs,
            where=config.where,
            min_length=config.tokenize.min_length,
        )


if TYPE_CHECKING:
    FoundSource = PreparedSource | RawSource

Located = Dataset | list[InputFile]


@dataclass(frozen=True)
class FoundInputs:
    sources: "list[FoundSource]"
    """In config order, with `expand` applied, and without those that the config asks nothing of."""
    evaluation_sets: "Mapping[Decontaminate, FoundSource]"
    earlier_run: EarlierRun | None
    cache: Folder

    @property
    def locations(self) -> list[str]:
        """What the output must not replace."""
        found = [*self.sources, *self.evaluation_sets.values()]
        earlier = [self.earlier_run.dataset.home.location] if self.earlier_run else []
        return [*earlier, *(location for source in found for location in source.locations)]

    def prepare(self, run: RunOptions, *, dry_run: bool = False) -> PlanInputs:
        """Tokenizes the raw files that the cache lacks, and gets the small columns of all sources."""
        raw_bytes = sum(source.unpacked_bytes for source in self.sources)
        sources, errors, emptied = [], list[DataError](), list[tuple[SourceConfig, Tally]]()
        for found in self.sources:
            # The findings of a prepared source keep the words of the command that made it.
            with (
                _listing(errors),
                about(source=found.config.name, in_config=not isinstance(found, PreparedSource)),
            ):
                config, other_bytes = found.config, raw_bytes - found.unpacked_bytes
                if config.entry and config.where and (tally := found.emptied_by_where(run, other_bytes)):
                    emptied.append((config, tally))
                    continue
                source = found.prepare(run, other_bytes)
                _check_for_planning(source, dry_run=dry_run)
                column = source.config.expand_by
                sources.append(expansion.by_column(source, column) if column else source)
        raise_together(errors, "sources")
        expansion.leave_out(emptied, {source.config.entry for source in sources})
        evaluation_sets = {}
        for entry, found in self.evaluation_sets.items():
            with _naming_evaluation_set(found.config.name):
                dataset = found.open(run)
                splits = [dataset.split(name) for name in _evaluated_splits(entry, list(dataset.splits))]
                evaluation_sets[entry] = EvaluationInput(found.config.name, dataset, splits, found.inputs)
        return PlanInputs(sources, evaluation_sets, self.earlier_run, self.cache)


def _check_for_planning(source: MixSource, *, dry_run: bool) -> None:
    """A remote shard is checked by the task that reads it. A local one is checked here, as far as needed."""
    splits = [part.split for part in (source.train, *source.carried)]
    if not dry_run:
        check_shards(splits, fetch=False)
    for split in splits:
        split.fetch_small_columns()
        check_small_columns(split)


def find_all(config: MixConfig, base: str, options: MixOptions, run: RunOptions) -> FoundInputs:
    """All that the config names, checked to go together. `base` is the folder in which its paths start."""
    cache = sources_cache(options.cache_dir)
    located: list[tuple[SourceConfig, Located]] = []
    for entry in config.sources:
        # One that has a holdout is still read, so that the validation split doesn't depend on the amounts.
        if config.is_idle(entry) and not entry.holds_out:
            note("skipped_source", f"source {entry.name!r} is skipped, as its amount is 0", source=entry.name)
            continue
        with _about_source(entry.name), explaining_base(base, entry.path):
            exclusions = Exclusions(entry.tokenize.exclude)
            if entry.expand:
                located += _locate_expanded(entry, base, cache, exclusions)
            else:
                located.append((entry, _locate(entry, base, cache, UsedSplits(entry), exclusions)))
            exclusions.report(must_match="exclude" not in entry.inherited)
    earlier_run = None
    if config.after:
        with about("after"), explaining_base(base, [config.after.path]):
            earlier_run = EarlierRun(config.after, base)

    sources, errors = [], list[DataError]()
    for source, place in located:
        with _listing(errors), _about_source(source.name):
            sources.append(_as_found(source, _wanted_splits(source, place), base, cache, run))
    raise_together(errors, "sources")
    expansion.refuse_equal_names([source.config.name for source in sources])
    check_alike({source.config.name: (source.kind, source.tokenizer) for source in sources})
    _warn_of_unused_defaults(sources)
    if not sources[0].kind.has_tokens:
        _refuse_what_needs_tokens(config)

    entries = dict.fromkeys(entry for source in sources for entry in source.config.decontaminate)
    evaluation_sets = {entry: _find_evaluation_set(entry, base, cache, run) for entry in entries}
    return FoundInputs(sources, evaluation_sets, earlier_run, cache)


def _locate(
    config: SourceConfig, base: str, cache: Folder, splits: Container[str] | None, exclusions: Exclusions
) -> Located:
    """The source's dataset, or its files. No row is read, and from the Hub only `splits` are fetched."""
    locations = [_hub_url(config, path) or beside(base, path) for path in config.path]
    datasets = [open_dataset(location) for location in locations if is_prepared(location)]
    # With a tokenizer, a mixture of raw rows is an input like any other.
    if datasets := [each for each in datasets if each.kind.has_tokens or not config.tokenize.tokenizer]:
        if len(datasets) < len(locations):
            raise OptionError(
                f"its path names both the prepared dataset {datasets[0].home} and raw files. "
                "Make them two sources."
            )
        return datasets[0] if len(datasets) == 1 else join_datasets(datasets, cache)
    files = find_inputs(
        [_as_input(config, base, path) for path in config.path],
        splits,
        exclusions,
        config.tokenize.sample_files,
    )
    return [replace(file, name=shortened(file.name)) for file in files]


def _hub_url(config: SourceConfig, path: str) -> str | None:
    """For hf://datasets/REPO, that URL with the source's `config` and `revision`."""
    hub = Location.of(path).hub
    if hub is None or hub[1]:
        return None
    address = hub[0]
    return replace(
        address, config=address.config or config.config, revision=config.revision or address.revision
    ).url


def _as_input(config: SourceConfig, base: str, entry: str) -> str:
    """One entry of `path`, as it would be typed for `tokenize` in the working folder."""
    prefix, path = split_prefix(base, entry)
    if url := _hub_url(config, path):
        return prefix + url
    if is_hub_id(base, path):
        name, _, revision = path.partition("@")
        if config.config and ":" not in name:
            name += f":{config.config}"
        revision = config.revision or revision
        return f"{prefix}{name}@{revision}" if revision else prefix + name
    location = beside(base, path)
    if config.revision:
        raise OptionError(f"revision is for Hub datasets, and {Location(location)} is none. Remove it.")
    if config.config and (config.config != "default" or exists(f"{location}/default")):
        location = f"{location}/{config.config}"
    # With ./ in front, a path is never taken for standard input, a Hub id or SPLIT=.
    is_explicit = Location(location).remote or location.startswith(("/", "."))
    return prefix + (location if is_explicit else f"./{location}")


def _locate_expanded(
    entry: SourceConfig, base: str, cache: Folder, exclusions: Exclusions
) -> list[tuple[SourceConfig, Located]]:
    """The sources of an entry with `expand`."""
    places: Mapping[str, Located]
    if entry.expand == "folder" and (folders := _subfolders(entry, base)):
        places = {
            name: _locate(replace(entry, path=(path,), config=None), ".", cache, None, exclusions)
            for name, path in folders.items()
            if not exclusions.match(path, name)
        }
        if not places:
            raise OptionError(Option("exclude"), " leaves none of its folders.")
    elif isinstance(files := _locate(entry, base, cache, UsedSplits(entry), exclusions), Dataset):
        raise OptionError(
            f"{files.home} is one prepared dataset, which expand can't divide. Use expand_by with a column."
        )
    else:
        _check_splits(entry, [file.split for file in files])
        places = expansion.by_file(entry, files) if entry.expand == "file" else expansion.by_folder(files)
    return [(entry.member(value), place) for value, place in sorted(places.items())]


def _subfolders(entry: SourceConfig, base: str) -> dict[str, str]:
    """The folders within the entry's one folder, or those that its paths match, by name.

    Each is a source by itself, so it may be a prepared dataset. There are none if the paths name files.
    """
    places = [Location.of(beside(base, path)) for path in entry.path]
    if entry.config or any(place.scheme in ("hf", "http", "https") for place in places):
        return {}
    if len(places) == 1 and not glob.has_magic(places[0].text):
        folder = Folder.at(places[0])
        if is_prepared(folder.location):
            return {}
        names = folder.sizes() if folder.remote else _entries_of(folder.path())
        visible = [name for name in names if not name.startswith((".", "_"))]
        inside = {name.partition("/")[0] for name in visible if "/" in name}
        if inside and (loose := [name for name in visible if "/" not in name and format_by_name(name)]):
            warn(
                "stray_files", f"left out {len(loose):,} file(s) that are in no subfolder, such as {loose[0]}"
            )
        return {name: (folder / name).location for name in inside}
    matches = [Path(path) for place in places for path in glob.glob(place.text)]  # noqa: PTH207
    if all(path.is_dir() for path in matches) and len({path.name for path in matches}) == len(matches):
        return {path.name: str(path.absolute()) for path in matches}
    return {}


def _entries_of(folder: Path) -> Iterator[str]:
    """The names in a local folder, with a slash after those of folders."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        yield f"{path.name}/" if path.is_dir() else path.name


def _wanted_splits(config: SourceConfig, place: Located) -> Located:
    """Checks that the splits which the source names are there, and leaves out the files of the others."""
    if isinstance(place, Dataset):
        _check_splits(config, list(place.manifest.splits))
        return place
    _check_splits(config, [file.split for file in place])
    wanted = UsedSplits(config)
    if config.carry is None:
        note_unused_splits(config, {file.split for file in place if file.split not in wanted})
    return [file for file in place if file.split in wanted]


def _check_splits(config: SourceConfig, present: Sequence[str]) -> None:
    for split in (config.split, *(config.carry or ())):
        if split not in present:
            raise OptionError(f"it has no split {split!r}. {suggest(split, dict.fromkeys(present))}")


def _as_found(
    config: SourceConfig, place: Located, base: str, cache: Folder, run: RunOptions
) -> "FoundSource":
    if isinstance(place, Dataset):
        _check_prepared_alike(config, place, base)
        return PreparedSource(config, place, cache)
    from mixprep.mixing.raw_sources import plan_raw_source

    return plan_raw_source(config, place, base, cache, run)


def _check_prepared_alike(config: SourceConfig, dataset: Dataset, base: str) -> None:
    """A prepared dataset is used as it is, so options that it wasn't made with would be ignored."""
    options, manifest = config.tokenize, dataset.manifest
    for key, value in asdict(options).items():
        if key in _APPLY_TO_PREPARED or value == _DEFAULT_OPTIONS[key]:
            continue
        if manifest.options.get(key) == (list(value) if isinstance(value, tuple) else value):
            continue
        problem = f"{dataset.home} is already prepared, and not with {key}: {value}."
        if key not in config.inherited:
            raise OptionError(f"{problem} Remove that key, or name the raw files.")
        if _recipe_takes(manifest.options.get("recipe"), key):
            warn(
                "already_prepared",
                f"{problem} To apply it, name the raw files. If not, move it to the other sources.",
            )
    if manifest.tokenizer and options.tokenizer:
        from mixprep.encoding.loading import load_tokenizer

        name = tokenizer_at(base, options.tokenizer)
        named = load_tokenizer(name, trust_remote_code=options.trust_remote_code)
        check_vocabulary(manifest.tokenizer, named.info)


def _recipe_takes(recipe: str | None, option: str) -> bool:
    """Whether `option` shapes the rows of that recipe, or of any if the recipe is not known."""
    from mixprep.recipes.registry import RECIPES

    recipes = [RECIPES[recipe]] if recipe in RECIPES else RECIPES.values()
    return option == "map" or any(option in each.option_names for each in recipes)


def _warn_of_unused_defaults(sources: "Sequence[FoundSource]") -> None:
    raw = [source for source in sources if not isinstance(source, PreparedSource)]
    for key in sorted({key for source in raw for key in source.config.inherited} - {"where"}):
        heirs = [source for source in raw if key in source.config.inherited]
        default = _DEFAULT_OPTIONS[key]
        is_set = getattr(heirs[0].config.tokenize, key) != default
        if is_set and all(getattr(source.options, key) == default for source in raw):
            warn("unused_key", f"{key} at the top has no effect, as no source's recipe takes it. Remove it.")


def _refuse_what_needs_tokens(config: MixConfig) -> None:
    needs = {
        f"unit: {config.unit}": config.unit != "rows",
        "materialize: false": not config.materialize,
        "index": config.index is not None,
        "after": config.after is not None,
    }
    for source in config.sources:
        needs[f"{source.amount[0]} on {source.name!r}"] = source.amount[0] in ("tokens", "trained_tokens")
        needs[f"min_length on {source.name!r}"] = source.tokenize.min_length is not None
        needs[f"min_trained_share on {source.name!r}"] = source.expect.min_trained_share is not None
    for key, is_given in needs.items():
        if is_given:
            raise OptionError(f"{key} needs tokenized sources. Add `tokenizer:` at the top, or --tokenizer.")


def _find_evaluation_set(entry: Decontaminate, base: str, cache: Folder, run: RunOptions) -> "FoundSource":
    """It is kept as raw rows, like a source with no tokenizer."""
    name = entry.name or default_name(entry.path)
    with _naming_evaluation_set(name), explaining_base(base, [entry.path]):
        config = SourceConfig(
            name=name,
            path=(entry.path,),
            config=entry.config,
            revision=entry.revision,
            tokenize=TokenizeOptions(tokenizer=""),
        )
        # A glob may match several benchmarks, of which one names its file `test` and another doesn't.
        takes_all = not entry.split and glob.has_magic(entry.path)
        with collected(shown=not takes_all):
            place = _locate(config, base, cache, [entry.split] if entry.split else None, Exclusions(()))
        if takes_all and not isinstance(place, Dataset):
            files = [file for file in place if file.split != "train" or not file.has_named_split]
            place = [replace(file, split="test") for file in files or place]
        elif not isinstance(place, Dataset):
            splits = _evaluated_splits(entry, list(dict.fromkeys(file.split for file in place)))
            place = [file for file in place if file.split in splits]
        return _as_found(config, place, base, cache, run)


def _evaluated_splits(entry: Decontaminate, present: list[str]) -> list[str]:
    """A benchmark's own train split is meant to be trained on, so it counts only if there is no other."""
    if entry.split is not None and entry.split not in present:
        raise OptionError(f"it has no split {entry.split!r}. {suggest(entry.split, present)}")
    return [name for name in (entry.split, "test", "validation") if name and name in present][:1] or present


def _naming_evaluation_set(name: str) -> AbstractContextManager[None]:
    return about(f"decontaminate, {name!r}")


def _about_source(name: str) -> AbstractContextManager[None]:
    return about(source=name, in_config=True)


@contextmanager
def _listing(errors: list[DataError]) -> Iterator[None]:
    """Goes on after bad data in one source, so that a run names all that there is, and does the others."""
    try:
        yield
    except DataError as error:
        errors.append(error)
