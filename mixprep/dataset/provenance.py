"""Where a dataset's rows came from, and what became of those read. A mixture records it by source."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Input:
    name: str
    split: str
    bytes: int
    hash: str
    unit: str = "line"
    """What a row's origin counts in this input: `line`, or `row` where the format has no lines."""
    revision: str | None = None
    """The commit of a Hub dataset."""


@dataclass(frozen=True)
class Link:
    """A split of another dataset, from which an unmaterialized mixture takes rows."""

    source: str
    path: str
    """Relative to the mixture's folder, or a URL."""
    identity: str
    split: str


@dataclass(frozen=True)
class Tally:
    """What became of the rows read."""

    rows_read: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    """What else happened, such as `truncated`."""

    @property
    def extra_rows(self) -> dict[str, int]:
        """The counts of the rows that were made beyond one for each row read."""
        return {name: count for name, count in self.counts.items() if name.startswith("extra_rows")}

    @property
    def rows_kept(self) -> int:
        return self.rows_read + sum(self.extra_rows.values()) - sum(self.dropped.values())

    @staticmethod
    def sum(tallies: Iterable["Tally"]) -> "Tally":
        rows_read, dropped, counts = 0, Counter[str](), Counter[str]()
        for tally in tallies:
            rows_read += tally.rows_read
            dropped.update(tally.dropped)
            counts.update(tally.counts)
        return Tally(rows_read, dict(sorted((+dropped).items())), dict(sorted((+counts).items())))


def describe_drops(dropped: Mapping[str, int]) -> str:
    """Such as "overlong: 1,200, where: 7"."""
    return ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
