"""Sources once they are prepared, and the columns that they give to the mixture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations
from typing import Any

import pyarrow as pa

from mixprep.arrow_types import holds_json, merge
from mixprep.dataset.columns import MIXTURE_COLUMNS, SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import Input
from mixprep.dataset.split import Split
from mixprep.dataset.views import View, shared_schema
from mixprep.errors import DataError, OptionError, suggest
from mixprep.inputs.rows import fold
from mixprep.mixing.config.keys import MixConfig, SourceConfig
from mixprep.progress import log
from mixprep.ragged import Array

OWN_COLUMNS = (*TOKEN_COLUMNS, *SCALAR_COLUMNS)


def find_column(schema: pa.Schema, name: str) -> str | None:
    """The stored column that a user means by `name`."""
    for wanted in (f"original_{name}", name):
        found = [stored for stored in schema.names if fold(stored) == fold(wanted)]
        if found:
            return wanted if wanted in found else found[0]
    return None


def require_column(schema: pa.Schema, name: str, key: str) -> str:
    if (found := find_column(schema, name)) is None:
        raise OptionError(f"{key} names {name!r}, which it lacks. {suggest(name, schema.names)}")
    return found


def choose_columns(
    split: Split, keep: Sequence[str] | None, rename: Mapping[str, str], *, is_mixture: bool
) -> dict[str, str]:
    """For each column that the source offers, the stored column. `keep` may use old or new names."""
    schema, own = split.schema, () if split.kind == "raw" else OWN_COLUMNS
    new_names = {require_column(schema, old, "rename"): new for old, new in rename.items()}
    stored = [name for name in schema.names if not (is_mixture and name in MIXTURE_COLUMNS)]
    if keep is not None:
        old_names = {new: old for old, new in new_names.items()}
        kept = [old_names.get(name) or require_column(schema, name, "keep_columns") for name in keep]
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


def _agree(first: pa.DataType, second: pa.DataType) -> bool:
    """Widths, and the keys of objects, may differ. Text and numbers, say, may not."""
    if holds_json(first) or holds_json(second):
        return True
    try:
        pa.unify_schemas([pa.schema([("", first)]), pa.schema([("", second)])], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _common_type(name: str, having: Sequence[tuple[str, pa.DataType]]) -> pa.DataType:
    sources = {kind: source for source, kind in reversed(having)}
    for first, second in combinations(dict.fromkeys(kind for _, kind in having), 2):
        if not _agree(first, second):
            raise DataError(
                f"column {name!r} is {first} in {sources[first]} and {second} in {sources[second]}. "
                "Leave it out with keep_columns, or give one of them another name with rename."
            )
    return reduce(merge, [kind for _, kind in having])


@dataclass(frozen=True)
class SourceSplit:
    """One split of a prepared source."""

    split: Split
    target: str
    """The split of the mixture that it goes to."""
    columns: Mapping[str, str]
    schema: pa.Schema | None = None
    """For raw rows, the schema that all parts are converted to."""

    @cached_property
    def tokens(self) -> Array:
        """Of each row."""
        return self.split.token_counts()

    def view(self) -> View:
        return View(self.split, self.columns, self.schema)


@dataclass(frozen=True)
class MixSource:
    config: SourceConfig
    dataset: Dataset
    train: SourceSplit
    carried: list[SourceSplit]
    where: str | Mapping[str, Sequence[Any]]
    """Empty if the rows were already chosen when they were prepared."""
    inputs: list[Input]

    @property
    def name(self) -> str:
        return self.config.name


def widest(sources: Sequence[MixSource]) -> Dataset:
    """The dataset whose tokenizer the mixture gets: the one with an added pad token, if any has."""
    return max(
        (s.dataset for s in sources), key=lambda d: d.manifest.tokenizer.size if d.manifest.tokenizer else 0
    )


def conform(config: MixConfig, sources: Sequence[MixSource]) -> list[MixSource]:
    """Settles the columns, and says which ones are lost."""
    labelled = [(repr(source.name), source.train) for source in sources]
    labelled += [(f"{s.name!r} (split {part.split.name})", part) for s in sources for part in s.carried]
    tokenizer = widest(sources).manifest.tokenizer
    if tokenizer:
        schema = shared_schema([part.view() for _, part in labelled], tokenizer.size)
    else:
        schema = raw_schema(config, [(label, part.view().schema) for label, part in labelled])
    offered = dict.fromkeys(name for source in sources for name in source.train.columns)
    if lost := [name for name in offered if name not in schema.names and name not in OWN_COLUMNS]:
        log.info(f"columns left out, since not all sources have them alike: {', '.join(lost)}")
    if not config.materialize:
        _check_linkable(sources)
    if tokenizer:
        return list(sources)
    return [
        replace(
            s, train=replace(s.train, schema=schema), carried=[replace(p, schema=schema) for p in s.carried]
        )
        for s in sources
    ]


def _check_linkable(sources: Sequence[MixSource]) -> None:
    for source in sources:
        for part in (source.train, *source.carried):
            stored = [name for name in part.split.schema.names if name not in MIXTURE_COLUMNS]
            if changed := [name for name in stored if part.columns.get(name) != name]:
                raise OptionError(
                    f"source {source.name!r}: its column {changed[0]!r} would be renamed or left out, which "
                    "needs the rows written out. Set materialize: true."
                )
