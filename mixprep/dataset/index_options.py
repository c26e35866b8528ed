"""The options of `index`. They are stored in the index's record, so they live beside it."""

import re
from dataclasses import dataclass
from typing import Literal

from mixprep.checks import check_choices, check_positive, check_whole
from mixprep.errors import OptionError

Tail = Literal["drop", "repeat", "keep"]
NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)

# The options that only some strategies use.
_USED_BY = {"bin_size": ["bins"], "order": ["bins"], "pack_length": ["pack"], "window": ["bins", "pack"]}


def check_index_name(name: str) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise OptionError(f"{name!r} can't name an index. Use letters, digits, dots, dashes and underscores.")
    return name


@dataclass(frozen=True, kw_only=True)
class IndexOptions:
    strategy: Literal["random", "balanced", "bins", "pack"] = "random"
    """What a step holds: shuffled rows; shuffled rows, dealt so that ranks get even token totals; rows of
    similar length; or packs of rows."""
    batch_size: int
    """The global batch: rows, or packs, in one step over all ranks."""
    bin_size: int | None = None
    """bins: rows are grouped by length // bin_size. Default: 1, the finest bins."""
    order: Literal["shuffled", "ascending"] = "shuffled"
    """bins: the order of a window's steps. Ascending goes from short to long."""
    pack_length: int | None = None
    """pack: the tokens in a pack."""
    window: int | str = 100
    """bins, pack: rows are regrouped only within this many steps. A number, or `all`."""
    by_source: bool = False
    """Make every step of a mixture come from one source."""
    epochs: int = 1
    """Passes over `train`, each in a new order. The splits beside it get one."""
    tail: Tail | None = None
    """The last short step is dropped, filled by repeating, or kept. Default: drop for `train`, else keep."""
    seed: int = 0
    """Decides the order."""
    name: str = "default"
    """The index's name. A dataset can have several."""
    world_size: int | None = None
    """The ranks for which padding and idle time are reported (default: 8). An index suits any number."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "batch_size", "bin_size", "pack_length", "epochs", "world_size")
        check_index_name(self.name)
        check_whole(self, "batch_size", "epochs", "seed")
        for name in ("batch_size", "bin_size", "pack_length"):
            if (getattr(self, name) or 0) >= 1 << 31:
                raise OptionError(f"{name} is {getattr(self, name):,}. Give less than {1 << 31:,}.")
        if self.window != "all" and (type(self.window) is not int or self.window < 1):
            raise OptionError(f"window is {self.window!r}. Give a number of steps, 1 or more, or all.")
        for name, strategies in _USED_BY.items():
            if self.strategy not in strategies and getattr(self, name) != getattr(IndexOptions, name):
                raise OptionError(
                    f"{name} has no effect on strategy {self.strategy}. "
                    f"Leave it out, or use strategy {' or '.join(strategies)}."
                )
        if self.strategy == "pack" and (self.pack_length or 0) < 2:
            raise OptionError("strategy pack needs a pack_length (--pack-length) of 2 or more, such as 2048.")
