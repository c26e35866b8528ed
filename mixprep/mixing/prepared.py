"""Sources once they are prepared: their splits, the columns that they give, and their tokenizer."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import combinations
from typing import Any

import pyarrow as pa

from mixprep.arrow_types import merge
from mixprep.dataset.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.identity import Hashes, hash_raw_rows
from mixprep.dataset.manifest import TOKENIZER_JSON, TokenizerInfo
from mixprep.dataset.provenance import Input
from mixprep.dataset.split import Split, StoredSplit
from mixprep.dataset.views import View, shared_schema
from mixprep.errors import DataError, OptionError, suggest
from mixprep.filtering.where import find_column
from mixprep.findings import note, warn
from mixprep.mixing.choosing_columns import choosing_columns
from mixprep.mixing.config.keys import MixConfig, SourceConfig
from mixprep.ragged import Array
from mixprep.records import digest

OWN_COLUMNS = (*TOKEN_COLUMNS, *SCALAR_COLUMNS)

_CARRIED_SPLIT = re.compile(r"(validation|test)(_.+)?")
_TEMPLATE_FILES = ("tokenizer/chat_template.jinja", "tokenizer/additional_chat_templates/")
_RECIPES_WITHOUT_TEMPLATE = {"text", "tldr", "comparisons"}


@dataclass(frozen=True)
class SourceSplit:
    """One split of a prepared source."""

    split: StoredSplit
    target: str
    """The split of the mixture that it goes to."""
    columns: Mapping[str, str]
    """For each column that it offers, the stored column."""
    schema: pa.Schema | None = None
    """For raw rows, the schema that all parts are converted to."""
    members: Array | None = None
    """With `expand_by`, each row's position in `MixSource.member_names`."""

    @cached_property
    def tokens(self) -> Array:
        """Of each row."""
        return self.split.token_counts()

    def view(self) -> View:
        return View(self.split, self.columns, self.schema)

    def row_hashes(self) -> Hashes:
        """Equal for rows with equal ids and masks, or for raw rows with equal columns."""
        if self.split.kind.has_tokens:
            return self.split.column("row_hash")
        return hash_raw_rows(self.view().batches())


@dataclass(frozen=True, kw_only=True)
class MixSource:
    """A source whose rows are ready to be chosen from."""

    config: SourceConfig
    dataset: Dataset
    train: SourceSplit
    carried: list[SourceSplit]
    """The splits that go to the mixture whole, such as `validation`."""
    inputs: list[Input]
    where: str | Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Unset if the rows were already chosen while they were tokenized."""
    min_length: int | None = None
    unfiltered: "MixSource | None" = None
    """The carried splits as they were before `where`, if that was applied while tokenizing."""
    member_names: list[str] = field(default_factory=list)
    """With `expand_by`, the sources that this entry becomes."""
    planned_tokenizer: Mapping[str, bytes] | None = None
    """The tokenizer's files, for a dataset in the cache, which keeps no copy of them."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def names(self) -> list[str]:
        """The names that its rows have in the mixture."""
        return self.member_names or [self.name]

    @property
    def members(self) -> Array | None:
        """With `expand_by`, each train row's position in `member_names`."""
        return self.train.members

    @cached_property
    def recipes(self) -> set[str | None]:
        """The recipes of its rows: several if it is a mixture, and None for one that is not known."""
        manifest = self.dataset.manifest
        if record := manifest.mixture:
            return {source.recipe for source in record.sources}
        return {manifest.options.get("recipe") if manifest.tokenizer else None}

    def tokenizer_files(self) -> dict[str, bytes]:
        return dict(self.planned_tokenizer or self.dataset.tokenizer_files())

    def tokenizer_json(self) -> bytes | None:
        planned = self.planned_tokenizer
        return planned.get(TOKENIZER_JSON) if planned else self.dataset.tokenizer_json()


@dataclass(frozen=True)
class EvaluationInput:
    """The rows of one entry of `decontaminate`."""

    name: str
    dataset: Dataset
    splits: list[StoredSplit]
    inputs: list[Input]


@dataclass(frozen=True)
class UsedSplits:
    """The names of the splits that a source trains on or carries, whether it is raw or prepared."""

    config: SourceConfig

    def __contains__(self, name: object) -> bool:
        carry = self.config.carry
        return name == self.config.split or bool(
            _CARRIED_SPLIT.fullmatch(str(name)) if carry is None else name in carry
        )


def choose_splits(
    config: SourceConfig, dataset: Dataset, keep: Sequence[str] | None, rename: Mapping[str, str]
) -> tuple[SourceSplit, list[SourceSplit]]:
    """The split to train on, and those to carry."""
    if config.split not in dataset.splits:
        raise DataError(
            f"no row of its split {config.split!r} is left. See `mixprep inspect {dataset.home}`."
        )

    def source_split(name: str, target: str) -> SourceSplit:
        split = dataset.splits[name]
        return SourceSplit(split, target, choose_columns(split, keep, rename, is_mixture=dataset.is_mixture))

    carry = config.carry
    if carry is None:
        names = [name for name in dataset.splits if name in UsedSplits(config) and name != config.split]
        carry = {name: name for name in names}
        note_unused_splits(config, set(dataset.splits) - set(carry))
    carried = [source_split(name, target) for name, target in carry.items() if name in dataset.splits]
    return source_split(config.split, "train"), carried


def note_unused_splits(config: SourceConfig, uncarried: set[str]) -> None:
    if others := sorted(uncarried - {config.split, "train"}):
        note("unused_splits", f"splits not used: {', '.join(others)}. `carry` would keep them.")


# Columns


def conform(config: MixConfig, sources: Sequence[MixSource]) -> list[MixSource]:
    """Settles the columns that all sources give, and says which ones are lost."""
    labelled = [(repr(source.name), source.train) for source in sources]
    labelled += [(f"{s.name!r} (split {part.split.name})", part) for s in sources for part in s.carried]
    vocabulary_size = max(map(_vocabulary_size, sources))
    if vocabulary_size:
        schema = shared_schema([part.view() for _, part in labelled], vocabulary_size)
    else:
        schema = raw_schema(config, [(label, part.view().schema) for label, part in labelled])
    offered = dict.fromkeys(name for source in sources for name in source.train.columns)
    # Nobody misses a column that was kept only to group or order rows by.
    keys = {(source.config.holdout_by, source.config.expand_by, source.config.order_by) for source in sources}
    unmissed = {*OWN_COLUMNS, *(name for own in keys for name in choosing_columns(*own))}
    unmissed -= {name for source in sources for name in source.config.keep_columns}
    if lost := [name for name in offered if name not in schema.names and name not in unmissed]:
        note(
            "unshared_columns", f"columns left out, since not all sources have them alike: {', '.join(lost)}"
        )
    if not config.materialize:
        _check_linkable(sources)
    if vocabulary_size:
        return list(sources)
    return [_with_schema(source, schema) for source in sources]


def _with_schema(source: MixSource, schema: pa.Schema) -> MixSource:
    return replace(
        source,
        train=replace(source.train, schema=schema),
        carried=[replace(part, schema=schema) for part in source.carried],
        unfiltered=source.unfiltered and _with_schema(source.unfiltered, schema),
    )


def _require_column(schema: pa.Schema, name: str, key: str) -> str:
    if (found := find_column(schema.names, name)) is None:
        raise OptionError(f"{key} names {name!r}, which it lacks. {suggest(name, schema.names)}")
    return found


def choose_columns(
    split: Split, keep: Sequence[str] | None, rename: Mapping[str, str], *, is_mixture: bool
) -> dict[str, str]:
    """For each column that the source offers, the stored column. `keep` may use old or new names."""
    schema, own = split.schema, () if not split.kind.has_tokens else OWN_COLUMNS
    new_names = {_require_column(schema, old, "rename"): new for old, new in rename.items()}
    stored = [name for name in schema.names if not (is_mixture and name in MIXTURE_COLUMNS)]
    if keep is not None:
        old_names = {new: old for old, new in new_names.items()}
        kept = [old_names.get(name) or _require_column(schema, name, "keep_columns") for name in keep]
        stored = list(dict.fromkeys([*(name for name in stored if name in own), *kept]))
    columns: dict[str, str] = {}
    for old in stored:
        new = new_names.get(old, old)
        if old != new and (old in own or new in own):
            raise OptionError(f"{old!r} can't become {new!r}, as one is mixprep's own column.")
        new = f"original_{new}" if new in MIXTURE_COLUMNS else new
        if columns.setdefault(new, old) != old:
            raise OptionError(f"{columns[new]!r} and {old!r} both become {new!r}. Rename one.")
    return columns


def raw_schema(config: MixConfig, parts: Sequence[tuple[str, pa.Schema]]) -> pa.Schema:
    """The schema that holds the rows of all `parts`, which are given with the name of their source."""
    fields = []
    for name in dict.fromkeys(name for _, schema in parts for name in schema.names):
        having = [(source, schema.field(name).type) for source, schema in parts if name in schema.names]
        lacking = [(source, schema) for source, schema in parts if name not in schema.names]
        if lacking and config.unshared_columns == "error":
            raise DataError(
                f"column {name!r} is in {having[0][0]} but not in {lacking[0][0]}, which has "
                f"{', '.join(lacking[0][1].names)}. Make them agree with keep_columns or rename, or set "
                "unshared_columns: drop or fill."
            )
        if not lacking or config.unshared_columns == "fill":
            fields.append((name, _common_type(name, having)))
    if not fields:
        listed = "; ".join(f"{source} has {', '.join(schema.names)}" for source, schema in parts[:5])
        raise DataError(f"the sources share no column: {listed}. Make them agree with rename.")
    return pa.schema(fields)


def _common_type(name: str, having: Sequence[tuple[str, pa.DataType]]) -> pa.DataType:
    """Widths, and the keys of objects, may differ. Text and numbers, say, may not."""
    sources = {kind: source for source, kind in reversed(having)}
    for first, second in combinations(dict.fromkeys(kind for _, kind in having), 2):
        try:
            merge(first, second, strict=True)
        except TypeError:
            raise DataError(
                f"column {name!r} is {first} in {sources[first]} and {second} in {sources[second]}. "
                "Leave it out with keep_columns, or give one of them another name with rename."
            ) from None
    return reduce(merge, [kind for _, kind in having])


def _check_linkable(sources: Sequence[MixSource]) -> None:
    for source in sources:
        for part in (source.train, *source.carried):
            stored = [name for name in part.split.schema.names if name not in MIXTURE_COLUMNS]
            if changed := [name for name in stored if part.columns.get(name) != name]:
                raise OptionError(
                    f"source {source.name!r}: its column {changed[0]!r} would be renamed or left out, which "
                    "needs the rows written out. Set materialize: true."
                )


# The tokenizer


@dataclass(frozen=True)
class MixtureTokenizer:
    info: TokenizerInfo
    files: dict[str, bytes]


def choose_tokenizer(sources: Sequence[MixSource]) -> MixtureTokenizer | None:
    """The tokenizer to save: with any pad token that a source added, and the template that its chats used."""
    templates = [(source, template) for source in sources if (template := _template_used(source))]
    chat, template = templates[0] if templates else (None, {})
    if other := next((source for source, its in templates if its != template), None):
        assert chat
        warn(
            "two_templates",
            f"{chat.name!r} and {other.name!r} were tokenized with different chat templates, so the model "
            f"will see both. The saved tokenizer has that of {chat.name!r}. To use one for all, set "
            "chat_template at the top.",
        )
    widest = max(sources, key=lambda source: (_vocabulary_size(source), source is chat))
    info, files = widest.dataset.manifest.tokenizer, widest.tokenizer_files()
    if info is None:
        return None
    if chat and _template_of(widest) != template:
        files = {name: data for name, data in files.items() if not name.startswith(_TEMPLATE_FILES)}
        files |= {
            name: data for name, data in chat.tokenizer_files().items() if name.startswith(_TEMPLATE_FILES)
        }
        info = replace(info, identity=digest([info.identity, template])[:32])
    return MixtureTokenizer(info, files)


def _vocabulary_size(source: MixSource) -> int:
    tokenizer = source.dataset.manifest.tokenizer
    return tokenizer.size if tokenizer else 0


def _template_used(source: MixSource) -> dict[str, str]:
    is_turned_off = str(source.dataset.manifest.options.get("chat_template") or "").lower() == "none"
    return {} if is_turned_off or source.recipes <= _RECIPES_WITHOUT_TEMPLATE else _template_of(source)


def _template_of(source: MixSource) -> dict[str, str]:
    """The SHA-256 of each of its tokenizer's template files."""
    if source.planned_tokenizer is None:
        hashes = source.dataset.manifest.files
        return {name: sha256 for name, sha256 in hashes.items() if name.startswith(_TEMPLATE_FILES)}
    return {
        name: hashlib.sha256(data).hexdigest()
        for name, data in source.planned_tokenizer.items()
        if name.startswith(_TEMPLATE_FILES)
    }
