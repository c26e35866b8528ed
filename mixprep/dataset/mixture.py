"""`Manifest.mixture`: what each source was asked for, and what it gave."""

from dataclasses import dataclass, field
from typing import Literal

from mixprep.dataset.index_options import StageShape
from mixprep.dataset.provenance import Input, Link, Tally

Unit = Literal["rows", "tokens", "trained_tokens"]
UNITS: tuple[Unit, ...] = ("rows", "tokens", "trained_tokens")
Amounts = dict[Unit, int]
"""A size in each unit. Raw rows have 0 tokens."""
Deviation = Literal["ran_out", "whole_rows", "makes_up"]
"""Why a source missed its share: it had too little, its next row was too long, or others had too little."""

SEEN = "seen.arrow"
"""In a mixture that was built with `after`, the rows that the earlier runs used: see `AfterRecord.seen`."""


def unit_name(unit: str) -> str:
    return unit.replace("_", " ")


@dataclass(frozen=True)
class OrderRecord:
    """What `order_by` made of a source."""

    by: str
    is_kept: bool
    """Whether an index must keep the source's rows in their order. False if they were shuffled anyway."""
    sample: list[float | None]
    """The first term's value at even distances, from the source's first row in train to its last."""
    has_numbers: bool = True
    """If not, `sample` holds each row's place in the order."""


def evenly_spaced(count: int, rows: int) -> list[int]:
    """Which of a source's `rows` in train make a sample of `count`."""
    return [number * (rows - 1) // max(count - 1, 1) for number in range(count)]


@dataclass(frozen=True, kw_only=True)
class SourceRecord:
    name: str
    entry: str | None = None
    """The config's entry that `expand` or `expand_by` made it from."""
    role: Literal["main", "replay"]
    amount: str
    """As the config asks for it, such as `weight 0.7` or `all`."""
    requested: int
    """That amount in the mixture's unit."""
    requested_share: float
    """Of the whole train split, replay included, in the mixture's unit."""
    available: Amounts
    """One epoch: the source's rows, less those dropped or held out."""
    taken: Amounts
    """What the train split holds, repeats included."""
    shares: dict[Unit, float]
    deviation: Deviation | None = None
    """Set if it gave noticeably less or more than was requested."""
    epochs: float
    held_out: int
    """The rows that `holdout` or `test_split_size` moved out of the train split."""
    tally: Tally
    """What became of the rows read for training, from the inputs up to the filters."""
    recipe: str | None = None
    inputs: list[Input] = field(default_factory=list)
    license: str | None = None
    contaminated: dict[str, int] = field(default_factory=dict)
    """The rows that `decontaminate` dropped, by evaluation set."""
    unread_columns: list[str] = field(default_factory=list)
    """The columns and message keys of its input that its recipe didn't read."""
    longest_unsplittable: int | None = None
    """If the source is itself a mixture, the length of the longest row taken that is not plain text."""
    seen_rows: int = 0
    """With `after`, how many of the available rows the earlier runs have used."""
    first_passes: list[int] = field(default_factory=list)
    """With `after`, the parts of its first epoch, in rows: first those never seen, then those seen once, and
    so on. An index keeps each part's rows before those of the next."""
    order: OrderRecord | None = None

    @property
    def keeps_order(self) -> bool:
        return self.order is not None and self.order.is_kept


@dataclass(frozen=True, kw_only=True)
class StageRecord:
    """Rows `start` up to `stop` of the train split."""

    start: int
    stop: int
    taken: dict[str, Amounts]
    """By source."""
    index: StageShape = field(default_factory=StageShape)
    """Every index of the mixture gives the stage's steps this shape."""


@dataclass(frozen=True)
class PartRecord:
    """The rows that one split of a prepared source gives to one split of the mixture."""

    link: Link
    rows: int


@dataclass(frozen=True)
class SeenRecord:
    """The rows that one earlier run used, or held out, of one split of a prepared dataset."""

    source: str
    identity: str
    split: str
    rows: int


@dataclass(frozen=True)
class AfterRecord:
    """The run that a mixture goes on from."""

    identity: str
    index: str
    step: int
    seen: list[SeenRecord]
    """Of that run and of all before it. The file `SEEN` holds their rows, end to end."""
    partly_seen_rows: int = 0
    """The long texts of which that run saw only the first packs. They count as seen."""
    unreached_tokens: int = 0
    """The tokens of their other packs."""


@dataclass(frozen=True, kw_only=True)
class MixtureRecord:
    unit: Unit
    seed: int
    shuffle: bool
    sources: list[SourceRecord]
    """In config order. A source may have given no row."""
    expanded: list[SourceRecord] = field(default_factory=list)
    """Each entry with `expand_by`, as a whole. What became of its input is known only here: a row that was
    dropped while tokenizing belongs to none of its sources."""
    stages: list[StageRecord]
    """A config without stages has one."""
    limited_by: str | None = None
    """With weights and no total, the source whose size sets that of the mixture."""
    splits: dict[str, dict[str, Amounts]] = field(default_factory=dict)
    """What each source gives to each split beside train."""
    after: AfterRecord | None = None
    parts: dict[str, list[PartRecord]] = field(default_factory=dict)
    """By split. Train has one part for each source; any other split holds its parts end to end."""

    def as_read(self) -> list[SourceRecord]:
        """The sources as they were read: an entry with `expand_by` stands in for those that it became.

        Sum tallies, drops and warnings over these, and shares over `sources`.
        """
        entries = {entry.name: entry for entry in self.expanded}
        found = (entries.get(source.entry or "", source) for source in self.sources)
        return list({source.name: source for source in found}.values())

    def unread_columns(self) -> list[str]:
        """Those of any source."""
        return list(dict.fromkeys(name for source in self.as_read() for name in source.unread_columns))

    def tallies(self) -> dict[str, Tally]:
        return {source.name: source.tally for source in self.as_read()}
