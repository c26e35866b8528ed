"""The options of `index`. They are stored in the index's record, so they live beside it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from mixprep.checks import check_choices, check_positive, check_whole
from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.records import Json, digest

Tail = Literal["drop", "repeat", "keep"]
NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
MOST_RANKS = 1 << 16
MOST_PACK_TOKENS = 1 << 24
MOST_REPEATED_ROWS = 1 << 20
"""The largest step that may be filled by repeating rows. Other steps are no larger than their dataset."""

_LARGEST_INT32 = (1 << 31) - 1
_LIMITS = {
    "epochs": 100_000,
    "world_size": MOST_RANKS,
    "pack_length": MOST_PACK_TOKENS,
    "pad_to_multiple": MOST_PACK_TOKENS,
    "batch_size": _LARGEST_INT32,
    "batch_tokens": _LARGEST_INT32,
    "bin_size": _LARGEST_INT32,
    "shard_window": _LARGEST_INT32,
}
_LIMITS_WHEN_REPEATING = {"batch_size": MOST_REPEATED_ROWS, "batch_tokens": 1 << 26}

# The options that only some strategies use.
_USED_BY = {
    "bin_size": ["bins"],
    "order": ["bins"],
    "pack_length": ["pack", "concat"],
    "window": ["bins", "pack", "concat"],
    "even_sources": ["bins", "pack", "concat"],
}


def check_index_name(name: str) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise OptionError(f"{name!r} can't name an index. Use letters, digits, dots, dashes and underscores.")
    return name


def check_limits(options: object, limits: Mapping[str, int], when: str = "") -> None:
    for name, limit in limits.items():
        if (getattr(options, name) or 0) > limit:
            raise OptionError(f"{name} is {getattr(options, name):,}. The limit is {limit:,}{when}.")


def steps_identity(options: Json, hashes: Sequence[str]) -> str:
    """The hash by which a saved state knows a split's steps. `hashes` are those of the first epoch's shards.

    The later epochs are left out, so that a run can go on in an index that only adds some.
    """
    return digest([{name: options[name] for name in options if name != "epochs"}, hashes])[:32]


@dataclass(frozen=True, kw_only=True)
class StageShape:
    """How the steps of one stage of a mixture differ from those that the index's options give."""

    batch_size: int | None = None
    """This stage's global batch, in rows or packs."""
    batch_tokens: int | None = None
    """In place of batch_size: the most tokens in one of this stage's steps."""
    pack_length: int | None = None
    """The tokens in a pack of this stage."""

    def __post_init__(self) -> None:
        check_positive(self, "batch_size", "batch_tokens", "pack_length")
        if self.batch_size and self.batch_tokens:
            raise OptionError("a step has one size. Give batch_size or batch_tokens, not both.")


@dataclass(frozen=True, kw_only=True)
class IndexOptions:
    strategy: Literal["random", "balanced", "bins", "pack", "concat"] = "random"
    """What a step holds: shuffled rows; shuffled rows, dealt so that ranks get even token totals; rows of
    similar length; packs of whole rows; or plain text end to end, cut every pack_length tokens."""
    batch_size: int | None = None
    """The global batch: rows, or packs, in one step over all ranks."""
    batch_tokens: int | None = None
    """In place of batch_size: the most tokens in one step over all ranks, padding included."""
    pack_length: int | None = None
    """pack, concat: the tokens in a pack."""
    epochs: int = 1
    """Passes over `train`, each in a new order. The splits beside it get one."""
    name: str = "default"
    """The index's name. A dataset can have several."""
    seed: int = 0
    """Decides the order."""
    tail: Tail | None = None
    """The last short step is dropped, filled by repeating, or kept. Default: drop for `train`, else keep."""
    pad_to_multiple: int = 1
    """Pad each batch, or each row of a pack, to a multiple of this many tokens."""
    even_sources: bool | None = None
    """bins, pack, concat: make each step hold the mixture's ratios, not only each window. Default: on for
    the packs of a shuffled mixture."""
    by_source: bool = False
    """Make every step of a mixture come from one source."""
    window: int | str = 100
    """bins, pack, concat: rows are regrouped only within this many steps. A number, or `all`."""
    bin_size: int | None = None
    """bins: rows are grouped by length // bin_size. Default: 1, the finest bins."""
    order: Literal["shuffled", "ascending"] = "shuffled"
    """bins: the order of a window's steps. Ascending goes from short to long."""
    shard_window: int | None = None
    """Shuffle rows only within this many shards, so that every epoch streams through a small cache."""
    world_size: int | None = None
    """The ranks for which padding and idle time are reported (default: 8). An index suits any number."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, *_LIMITS)
        check_index_name(self.name)
        check_whole(self, "epochs", "seed", "pad_to_multiple")
        check_limits(self, _LIMITS)
        if self.tail == "repeat":
            check_limits(self, _LIMITS_WHEN_REPEATING, " with tail repeat")
        if self.window != "all" and (type(self.window) is not int or self.window < 1):
            raise OptionError(f"window is {self.window!r}. Give a number of steps, 1 or more, or all.")
        for name, strategies in _USED_BY.items():
            value = getattr(self, name)
            if self.strategy not in strategies and value and value != getattr(IndexOptions, name):
                raise OptionError(
                    f"{name} has no effect on strategy {self.strategy}. "
                    f"Leave it out, or use strategy {' or '.join(strategies)}.",
                )
        if self.even_sources and self.by_source:
            raise OptionError("even_sources puts all sources in each step, and by_source one. Choose one.")
        self._check_shape()

    def _check_shape(self) -> None:
        if (self.batch_size is None) == (self.batch_tokens is None):
            raise OptionError(
                "a step needs exactly one size. Give a whole number as ",
                Option("batch_size"),
                ", for rows or packs, or as ",
                Option("batch_tokens"),
                ".",
            )
        if self.strategy in _USED_BY["pack_length"] and (self.pack_length or 0) < 2:
            raise OptionError(
                f"strategy {self.strategy} needs a pack_length of 2 or more, such as ",
                Option("pack_length", 2048),
                ".",
            )
        if self.pack_length and self.pack_length % self.pad_to_multiple:
            fitting = -(-self.pack_length // self.pad_to_multiple) * self.pad_to_multiple
            raise OptionError(
                f"pack_length is {self.pack_length:,}, which is no multiple of pad_to_multiple, "
                f"{self.pad_to_multiple:,}. Use one that is, such as {fitting}."
            )

    def with_shape(self, shape: StageShape) -> "IndexOptions":
        """The options of a stage. Its pack length counts only in an index of packs."""
        sized = shape if shape.batch_size or shape.batch_tokens else self
        return replace(
            self,
            batch_size=sized.batch_size,
            batch_tokens=sized.batch_tokens,
            pack_length=self.pack_length and (shape.pack_length or self.pack_length),
        )

    def for_held_out(self, shapes: Sequence[StageShape]) -> "IndexOptions":
        """These options, unless a stage's have room for longer rows: held-out rows come from all stages."""
        candidates = [self, *map(self.with_shape, shapes)]
        return max(candidates, key=lambda each: each.pack_length or each.batch_tokens or math.inf)

    def by_stage(self, shapes: Sequence[StageShape], split: str) -> list["IndexOptions"]:
        """The options of each stage of a split. `shapes` are those of `train`, which alone has stages."""
        if split == "train" and shapes:
            return list(map(self.with_shape, shapes))
        return [self.for_held_out(shapes)]

    def describe_step(self, shapes: Sequence[StageShape] = ()) -> str:
        """A step's size in words, such as "8 packs of 2,048 tokens" or "16 rows, then 64 rows"."""
        sizes = (each._describe_size() for each in self.by_stage(shapes, "train"))
        return ", then ".join(size for size, _ in groupby(sizes))

    def _describe_size(self) -> str:
        if self.batch_tokens:
            packs = f" in packs of {self.pack_length:,}" if self.pack_length else ""
            return f"up to {self.batch_tokens:,} tokens{packs}"
        plural = "" if self.batch_size == 1 else "s"
        unit = f"pack{plural} of {self.pack_length:,} tokens" if self.pack_length else f"row{plural}"
        return f"{self.batch_size:,} {unit}"
