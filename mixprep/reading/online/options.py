"""The options of `OnlineReader`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mixprep.checks import check_choices, check_positive, check_whole
from mixprep.dataset.index_options import MOST_PACK_TOKENS, MOST_REPEATED_ROWS, check_limits
from mixprep.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class OnlineOptions:
    batch_size: int
    """The global batch: rows, or packs, in one step over all ranks."""
    split: str = "train"
    unit: Literal["rows", "tokens", "trained_tokens"] | None = None
    """What weights are shares of. Default: a mixture's unit; for folders `rows`, or `tokens` if packed."""
    pack_length: int | None = None
    """Yield packs of this many tokens, and not padded rows."""
    micro_batches: int = 1
    """The batches that each step comes in. Each is shared among all ranks."""
    by_source: bool = False
    """Make every micro-batch come from one source."""
    delay: int = 1
    """The report of step t takes effect at step t + delay."""
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the most share of some sources."""
    max_epochs: float | Mapping[str, float] | None = None
    """After this many epochs a source stops: one number for all, or one for each of some."""
    seed: int = 0
    columns: Sequence[str] = ()
    """Other columns of the dataset to add to each batch."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "batch_size", "pack_length", "micro_batches", "delay")
        check_whole(self, "batch_size", "micro_batches", "delay", "seed")
        check_limits(self, {"batch_size": MOST_REPEATED_ROWS, "pack_length": MOST_PACK_TOKENS})
        if self.pack_length == 1:
            raise OptionError("pack_length is 1. Give 2 or more, such as 2048.")
        if self.micro_batches > self.batch_size or (self.by_source and self.batch_size % self.micro_batches):
            raise OptionError(
                f"a step of {self.batch_size} can't be cut into {self.micro_batches} equal micro-batches. "
                "Make batch_size a multiple of micro_batches."
            )
        for name, pair in self.bounds.items():
            if not (
                isinstance(pair, Sequence) and len(pair) == 2 and 0 <= pair[0] <= pair[1] <= 1 and pair[1]
            ):
                raise OptionError(
                    f"the bounds of {name!r} are {pair!r}. Give two shares, such as (0.1, 0.6)."
                )
        for cap in self.max_epochs.values() if isinstance(self.max_epochs, Mapping) else [self.max_epochs]:
            if cap is not None and not (isinstance(cap, int | float) and cap > 0):
                raise OptionError(f"max_epochs is {cap!r}. Give a number above 0, or leave it out.")

    def cap(self, source: str) -> float | None:
        return self.max_epochs.get(source) if isinstance(self.max_epochs, Mapping) else self.max_epochs
