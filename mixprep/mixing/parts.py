"""Prepared sources, checked against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from mixprep.errors import OptionError
from mixprep.mixing.columns import OWN_COLUMNS, View, raw_schema
from mixprep.mixing.config import MixConfig, SourceConfig
from mixprep.progress import log
from mixprep.ragged import Array
from mixprep.store.columns import MIXTURE_COLUMNS
from mixprep.store.dataset import Dataset
from mixprep.store.linked import shared_schema
from mixprep.store.manifest import Input
from mixprep.store.split import Split


@dataclass(frozen=True)
class Part:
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
class Source:
    config: SourceConfig
    dataset: Dataset
    train: Part
    carried: list[Part]
    where: Mapping[str, Sequence[Any]]
    """Empty if the rows were already chosen when they were prepared."""
    inputs: list[Input]

    @property
    def name(self) -> str:
        return self.config.name


def widest(sources: Sequence[Source]) -> Dataset:
    """The dataset whose tokenizer the mixture gets: the one with an added pad token, if any has."""
    return max(
        (s.dataset for s in sources), key=lambda d: d.manifest.tokenizer.size if d.manifest.tokenizer else 0
    )


def conform(config: MixConfig, sources: Sequence[Source]) -> list[Source]:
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


def _check_linkable(sources: Sequence[Source]) -> None:
    for source in sources:
        for part in (source.train, *source.carried):
            stored = [name for name in part.split.schema.names if name not in MIXTURE_COLUMNS]
            if changed := [name for name in stored if part.columns.get(name) != name]:
                raise OptionError(
                    f"source {source.name!r}: its column {changed[0]!r} would be renamed or left out, which "
                    "needs the rows written out. Set materialize: true."
                )
