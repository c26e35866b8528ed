"""Where each source's rows are: in a prepared dataset, or in inputs that are prepared into the cache."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mixprep.errors import DataError, MixprepError
from mixprep.mixing.columns import choose_columns
from mixprep.mixing.config import SourceConfig
from mixprep.mixing.parts import Part, Source
from mixprep.progress import log
from mixprep.running.options import RunOptions
from mixprep.sources.files import InputFile
from mixprep.store.dataset import Dataset, link_location

if TYPE_CHECKING:
    from mixprep.tokenizing.plan import Plan

_CARRIED = re.compile(r"(validation|test)(_.+)?")


@dataclass(frozen=True)
class Prepared:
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
class Unprepared:
    config: SourceConfig
    files: list[InputFile]
    plan: "Plan"
    home: str
    """Its folder in the cache."""

    @property
    def locations(self) -> list[str]:
        return [self.home, *(file.location for file in self.files)]

    @property
    def request(self) -> dict[str, Any]:
        return self.plan.request


Origin = Prepared | Unprepared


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


def note_unused_splits(config: SourceConfig, uncarried: set[str]) -> None:
    if others := sorted(uncarried - {config.split, "train"}):
        log.info(f"splits not used: {', '.join(others)}. `carry` would keep them.")


def prepare(origin: Origin, run: RunOptions) -> Source:
    config, keep, rename = origin.config, origin.config.keep_columns or None, origin.config.rename
    if isinstance(origin, Prepared):
        dataset, where, inputs = origin.dataset, config.where, origin.dataset.manifest.inputs
    else:
        from mixprep.mixing.caching import cached

        dataset, where = cached(origin, run), {}
        # The cache may know the same content under another name.
        known = zip(dataset.manifest.inputs, origin.files, strict=True)
        inputs = [replace(entry, name=file.name, revision=file.revision) for entry, file in known]
        if config.tokenize.tokenizer:
            kept = origin.plan.options.keep_columns
            keep, rename = None, {old: new for old, new in rename.items() if old in kept}
    if config.split not in dataset.splits:
        raise DataError(
            f"no row of its split {config.split!r} is left. See `mixprep inspect {dataset.home}`."
        )

    def part(name: str, target: str) -> Part:
        split = dataset.splits[name]
        return Part(split, target, choose_columns(split, keep, rename, is_mixture=dataset.is_mixture))

    carry = config.carry
    if carry is None:
        carry = {name: name for name in dataset.splits if _CARRIED.fullmatch(name) and name != config.split}
        note_unused_splits(config, set(dataset.splits) - set(carry))
    carried = [part(name, target) for name, target in carry.items() if name in dataset.splits]
    return Source(config, dataset, part(config.split, "train"), carried, where, inputs)
