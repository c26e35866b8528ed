"""The keys of a mixture config. docs/mixing.md says what each means."""

import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

from mixprep.checks import check_positive
from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.mixture import Unit
from mixprep.errors import OptionError
from mixprep.tokenizing.options import TokenizeOptions

AMOUNTS = ("fraction", "rows", "tokens", "trained_tokens", "epochs", "weight", "replay")


def show(number: Fraction | int | str) -> str:
    """A number as a config would spell it."""
    if isinstance(number, str):
        return number
    if number.denominator != 1:
        return f"{float(number):.10g}"
    for suffix, size in (("T", 10**12), ("B", 10**9), ("M", 10**6)):
        if number >= size and number % (size // 100) == 0:
            return f"{float(number / size):.10g}{suffix}"
    return f"{int(number):_}" if number >= 10_000 else str(number)


def _check_shares(options: Any, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value > 1:
            raise OptionError(f"{name} is {show(value)}. Give a share from 0 to 1, such as 0.05 or 5%.")


@dataclass(frozen=True, kw_only=True)
class Expect:
    min_rows: int | None = None
    max_dropped: Fraction | None = None
    min_trained_share: Fraction | None = None

    def __post_init__(self) -> None:
        _check_shares(self, "max_dropped", "min_trained_share")


@dataclass(frozen=True, kw_only=True)
class Decontaminate:
    """An evaluation set whose items must not be trained on."""

    path: str
    """Any input of `tokenize`, as the config spells it."""
    fields: tuple[str, ...] = ()
    """The columns that make an item. Default: the prompt, or the text."""
    ngram: int = 8
    overlap: Fraction = Fraction(1, 2)
    name: str | None = None
    """For reports. Default: from the path."""
    config: str | None = None
    revision: str | None = None
    split: str | None = None
    """Default: every split that `path` has."""

    def __post_init__(self) -> None:
        check_positive(self, "ngram")
        if self.overlap >= 1:
            raise OptionError(f"overlap is {show(self.overlap)}. Give a share below 1, such as 0.5.")


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """The keys of a source that may also stand at the top, for all sources."""

    select: Literal["random", "first", "first_shuffled"] = "random"
    max_epochs: Fraction = Fraction(1)
    on_short: Literal["error", "take_all"] = "error"
    holdout: Fraction = Fraction(0)
    holdout_rows: int = 0
    holdout_by: str | None = None
    decontaminate: tuple[Decontaminate, ...] = ()
    expect: Expect = Expect()


@dataclass(frozen=True, kw_only=True)
class SourceConfig(Defaults):
    name: str
    path: tuple[str, ...]
    config: str | None = None
    revision: str | None = None
    split: str = "train"
    carry: dict[str, str] | None = None
    where: str | dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """SQL, or the values that each column may have."""
    keep_columns: tuple[str, ...] = ()
    rename: dict[str, str] = field(default_factory=dict)
    num_samples: int | None = None
    license: str | None = None

    fraction: Fraction | None = None
    rows: int | None = None
    tokens: int | None = None
    trained_tokens: int | None = None
    epochs: Fraction | None = None
    weight: Fraction | None = None
    replay: Fraction | Literal["all", "shared"] | None = None

    tokenize: TokenizeOptions
    """Built from the source's other keys. With no tokenizer, its `tokenizer` is empty."""

    def __post_init__(self) -> None:
        check_positive(self, "num_samples")
        parts = self.name.replace("\\", "/").split("/")
        if (
            re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", self.name)
            or ".." in parts
            or not parts[0].strip()
        ):
            raise OptionError(f"name {self.name!r} can't name a source. Use a plain word, such as web.")
        if not self.path or not all(self.path):
            raise OptionError("path is empty. Give a file, a folder or a Hub dataset.")
        if len(given := [key for key in AMOUNTS if getattr(self, key) is not None]) > 1:
            raise OptionError(f"{given[1]} and {given[0]} are both given. A source has one amount: keep one.")
        for key in ("rows", "tokens", "trained_tokens", "holdout_rows"):
            if (getattr(self, key) or 0) < 0:
                raise OptionError(f"{key} is negative. Give 0 or more.")
        if self.fraction is not None and self.fraction > 1:
            more = show(self.fraction)
            raise OptionError(
                f"fraction is {more}, and can be 1 at most. To repeat rows, write epochs: {more}."
            )
        if self.holdout >= 1:
            raise OptionError(f"holdout is {show(self.holdout)}. Give a share below 1, such as 0.02 or 2%.")
        if not self.max_epochs:
            raise OptionError("max_epochs is 0. Give more, or leave the source out.")

    @property
    def holds_out(self) -> bool:
        return bool(self.holdout or self.holdout_rows)

    @property
    def amount(self) -> tuple[str, Any]:
        """The key that says how much to take, with its value."""
        given = ((key, getattr(self, key)) for key in AMOUNTS if getattr(self, key) is not None)
        return next(given, ("all", None))


@dataclass(frozen=True, kw_only=True)
class Stage:
    total: int
    weights: dict[str, Fraction]

    def __post_init__(self) -> None:
        check_positive(self, "total")
        if not any(self.weights.values()):
            raise OptionError("weights are all 0. Give one source a weight above 0.")


@dataclass(frozen=True, kw_only=True)
class MixConfig:
    sources: tuple[SourceConfig, ...]
    tokenizer: str | None = None
    seed: int = 0
    unit: Unit = "rows"
    total: int | None = None
    stages: tuple[Stage, ...] = ()
    replay_total: Fraction | None = None
    shuffle: bool = True
    dedup: bool | Literal["near"] = False
    near_threshold: Fraction = Fraction(4, 5)
    materialize: bool = True
    unshared_columns: Literal["error", "drop", "fill"] = "error"
    rounding: Literal["exact", "float"] = "exact"
    test_split_size: Fraction | None = None
    index: IndexOptions | None = None

    def __post_init__(self) -> None:
        check_positive(self, "total")
        if not 0 < self.near_threshold <= 1:
            raise OptionError(
                f"near_threshold is {show(self.near_threshold)}. Give a similarity above 0 and up to 1."
            )
        size = self.test_split_size
        if size is not None and size > 1 and size.denominator != 1:
            raise OptionError(f"test_split_size is {show(size)}. Give a share below 1, or a number of rows.")

    def is_idle(self, source: SourceConfig) -> bool:
        """Whether the config asks for none of `source`."""
        if self.stages and source.replay is None:
            return not any(stage.weights.get(source.name) for stage in self.stages)
        return bool(source.amount[1] == 0)
