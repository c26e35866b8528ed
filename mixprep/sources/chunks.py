"""A chunk is the input of one shard. Cutting one is cheap; parsing it is left to a worker."""

from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass

from mixprep.errors import DataError
from mixprep.sources.batch import Batch, Unreadable, fold
from mixprep.sources.options import ReadOptions


@dataclass(frozen=True)
class Reading:
    """What every format needs to know."""

    options: ReadOptions
    skip_bad: bool = False
    used: Set[str] | None = None
    """The lower-case names of the columns that are looked at, or None for all."""
    stored: Set[str] | None = frozenset()
    """The same for the columns that are kept."""

    def uses(self, column: str) -> bool:
        return self.used is None or fold(column) in self.used

    def stores(self, column: str) -> bool:
        return self.stored is None or fold(column) in self.stored

    def needs(self, column: str) -> bool:
        return self.uses(column) or self.stores(column)

    def too_large(self, name: str, line: int, *, unit: str = "line", fatal: bool = False) -> Unreadable:
        """Raises at once unless bad rows are skipped, so that the rest of the row is never read."""
        cause = f"the row has over {self.options.max_row_bytes:,} bytes. Raise --max-row-bytes if it is real"
        if fatal or not self.skip_bad:
            raise DataError(f"{name}, {unit} {line}: {cause}.")
        return Unreadable(line, cause)


class Chunk(ABC):
    @abstractmethod
    def parse(self, reading: Reading) -> Batch: ...


@dataclass(frozen=True)
class Parsed(Chunk):
    """Rows of a format that can't be cut without being parsed."""

    batch: Batch

    def parse(self, reading: Reading) -> Batch:
        return self.batch
