"""The keys of a mixture config, as dataclasses. A field's docstring is the key's entry in the reference."""

import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal
from urllib.parse import quote

from mixprep.checks import check_positive
from mixprep.dataset.index_options import IndexOptions, StageShape
from mixprep.dataset.mixture import Unit
from mixprep.errors import OptionError
from mixprep.tokenizing.options import TokenizeOptions

AMOUNTS = ("fraction", "rows", "tokens", "trained_tokens", "epochs", "weight", "replay")
"""The keys that say how much of a source to take. A source has one at most."""
_MOST_ALPHA = 10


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


def _check_alpha(alpha: Fraction | None) -> None:
    if alpha is not None and alpha > _MOST_ALPHA:
        raise OptionError(f"alpha is {show(alpha)}. Give a power from 0 to {_MOST_ALPHA}, such as 0.3.")


@dataclass(frozen=True, kw_only=True)
class Expect:
    """What must hold of a source."""

    min_rows: int | None = None
    """Fail if the source has fewer rows to train on."""
    max_dropped: Fraction | None = None
    """Fail if a larger share of its rows was dropped, for any reason but `where`."""
    min_trained_share: Fraction | None = None
    """Fail if a smaller share of its tokens is trained on."""

    def __post_init__(self) -> None:
        _check_shares(self, "max_dropped", "min_trained_share")


@dataclass(frozen=True, kw_only=True)
class ExpectOfMixture:
    """What must hold of the whole mixture. These keys share the block `expect` at the top with `Expect`."""

    identity: str | None = None
    """Fail unless the mixture has this identity."""
    no_warnings: bool = False
    """Fail on any warning."""


@dataclass(frozen=True, kw_only=True)
class After:
    """The run that this mixture goes on from."""

    path: str
    """The mixture that the run trained on."""
    step: int
    """The last step that was trained."""
    index: str = "default"
    """The index that the run read."""

    def __post_init__(self) -> None:
        if self.step < 0:
            raise OptionError(f"step is {self.step}. Give the number of steps that were trained.")


@dataclass(frozen=True, kw_only=True)
class Decontaminate:
    """An evaluation set whose items must not be trained on."""

    path: str
    """Any input of `tokenize`, or a prepared dataset."""
    fields: tuple[str, ...] = ()
    """The columns to match, each as an item by itself. Default: the prompt, or the text."""
    ngram: int = 8
    """How many words in a row must be shared for them to count."""
    overlap: Fraction = Fraction(1, 2)
    """Drop a document that shares more than this part of an item's words. 0 means any shared n-gram."""
    name: str | None = None
    """What reports call it. Default: from the path."""
    config: str | None = None
    """The config of a Hub dataset."""
    revision: str | None = None
    """The branch, tag or commit of a Hub dataset."""
    split: str | None = None
    """The split to match. Default: `test`, or else `validation`, or else every split."""

    def __post_init__(self) -> None:
        check_positive(self, "ngram")
        if self.overlap >= 1:
            raise OptionError(f"overlap is {show(self.overlap)}. Give a share below 1, such as 0.5.")


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """The keys of a source that may also stand at the top, for all sources."""

    select: Literal["random", "by_content", "first", "first_shuffled"] = "random"
    """The order in which rows are taken. `by_content` is random too, and keeps its sample when rows are added
    or reordered. `first_shuffled` takes the first rows, and shuffles those."""
    order_by: str | None = None
    """SQL, such as "rate DESC". Rows are taken, stored and indexed in that order, and `select` orders those
    that tie. With `select: first_shuffled`, the first rows in that order are taken, and shuffled."""
    max_epochs: Fraction = Fraction(1)
    """How often the source may be repeated to fill its amount."""
    on_short: Literal["error", "take_all", "redistribute"] = "error"
    """If the source is too small: stop; take what there is; or take that, and more of the other sources."""
    holdout: Fraction = Fraction(0)
    """The share of the source's rows that goes to `validation`, chosen by content."""
    holdout_rows: int = 0
    """A number of rows for `validation`, in place of a share."""
    holdout_by: str | None = None
    """A column, `prompt` or `document`. Rows with the same value stay on one side of the holdout. Default:
    `prompt`, but by document for rows with no prompt, or with one too common to hold out whole."""
    decontaminate: tuple[Decontaminate, ...] = ()
    """Evaluation sets. Rows that overlap one of their items are dropped."""
    expect: Expect = Expect()
    """What must hold, or the command fails."""


@dataclass(frozen=True, kw_only=True)
class SourceConfig(Defaults):
    """One entry of `sources`, or one of the sources that an expanded entry has become."""

    name: str
    """Default: the name of the file or folder, less its extension. It also seeds the source's order."""
    path: tuple[str, ...]
    """Prepared datasets, or inputs of `tokenize`: one or more. A relative path starts beside the config."""
    config: str | None = None
    """The config of a Hub dataset, or a subfolder."""
    revision: str | None = None
    """The branch, tag or commit of a Hub dataset."""
    split: str = "train"
    """The split to train on."""
    carry: dict[str, str] | None = None
    """The splits to keep whole, with new names, as in {test_sft: test}. Default: validation and test."""
    where: str | dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Keep only these rows: an SQL expression, or the values that each column may have."""
    keep_columns: tuple[str, ...] = ()
    """The input's columns to keep."""
    rename: dict[str, str] = field(default_factory=dict)
    """New names for columns, as in {body: text}. A column that isn't kept gets that role instead."""
    num_samples: int | None = None
    """Treat the source as if it had this many rows, repeating some if need be."""
    license: str | None = None
    """The source's licence, for the dataset card."""

    expand: Literal["file", "folder"] | None = None
    """Make a source NAME.VALUE of each file, or of each subfolder. They share this entry's amount."""
    expand_by: str | None = None
    """Make a source NAME.VALUE of each value of this column, or of an SQL expression such as
    `floor(score)`. They share this entry's amount."""
    alpha: Fraction | None = None
    """Share an expanded entry's amount in proportion to size to this power."""

    fraction: Fraction | None = None
    """Take this share of the source's rows."""
    rows: int | None = None
    """Take this many rows."""
    tokens: int | None = None
    """Take the whole rows that fit in this many tokens."""
    trained_tokens: int | None = None
    """Take the whole rows that fit in this many trained tokens."""
    epochs: Fraction | None = None
    """Take all rows this many times."""
    weight: Fraction | None = None
    """Its share of the main part, in `unit`. Weights are normalised."""
    replay: Fraction | Literal["all", "shared"] | None = None
    """Add it on top of the main part: this share of that part's size, all of it, or an even part of
    `replay_total`."""

    # The fields below are no keys.
    tokenize: TokenizeOptions
    """Built from the source's other keys. With no tokenizer, its `tokenizer` is empty."""
    inherited: frozenset[str] = frozenset()
    """The options in `tokenize` that stand at the top. They apply only if the source's recipe takes them."""
    entry: str | None = None
    """For a source that `expand` or `expand_by` made, the name of the entry whose amount it shares."""

    def __post_init__(self) -> None:
        check_positive(self, "num_samples")
        _check_alpha(self.alpha)
        if not _is_plain_name(self.name):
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

    def member(self, value: str) -> "SourceConfig":
        """The source NAME.VALUE of this expanded entry. A value that no name can hold is percent-encoded."""
        name = f"{self.name}.{value}"
        if not _is_plain_name(name):
            name = f"{self.name}.{quote(value, safe='', errors='backslashreplace')}"
        return replace(self, name=name, entry=self.name)

    @property
    def entry_name(self) -> str:
        """The name by which the config refers to this source."""
        return self.entry or self.name

    @property
    def expands(self) -> bool:
        return bool(self.expand or self.expand_by)

    @property
    def keeps_order(self) -> bool:
        """Whether its rows make a curriculum, which nothing may shuffle."""
        return bool(self.order_by) and self.select != "first_shuffled"

    @property
    def holds_out(self) -> bool:
        return bool(self.holdout or self.holdout_rows)

    @property
    def holdout_column(self) -> str | None:
        """The column that `holdout_by` names, if it names one."""
        return None if self.holdout_by in ("prompt", "document") else self.holdout_by

    @property
    def amount(self) -> tuple[str, Any]:
        """The key that says how much to take, with its value."""
        given = ((key, getattr(self, key)) for key in AMOUNTS if getattr(self, key) is not None)
        return next(given, ("all", None))


def _is_plain_name(name: str) -> bool:
    """Whether a name is safe to print, and to use in a file name."""
    parts = name.replace("\\", "/").split("/")
    has_control_character = re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name)
    return not has_control_character and ".." not in parts and bool(parts[0].strip())


@dataclass(frozen=True, kw_only=True)
class Stage:
    total: int
    """The size of the stage's main part, in `unit`."""
    weights: dict[str, Fraction] = field(default_factory=dict)
    """By the sources' names. One such as `web.de` weighs that member of an expanded entry, and the entry's
    own weight is then shared by its other members. Without weights, `alpha` decides."""
    index: StageShape = field(default_factory=StageShape)
    """The stage's own size of step or length of pack, as for a batch warm-up or for long contexts. The rest
    comes from `index` at the top."""

    def __post_init__(self) -> None:
        check_positive(self, "total")
        if self.weights and not any(self.weights.values()):
            raise OptionError("weights are all 0. Give one source a weight above 0.")

    def weight_of(self, name: str, entry: str | None) -> Fraction:
        """That of the source `name`, or else that of the entry which it shares with others."""
        return self.weights.get(name, self.weights.get(entry or name, Fraction(0)))


@dataclass(frozen=True, kw_only=True)
class MixConfig:
    sources: tuple[SourceConfig, ...]
    """What to mix. An entry may be just a path."""
    tokenizer: str | None = None
    """A Hub name or a folder. Leave it out for prepared sources, or to mix raw rows."""
    seed: int = 0
    """Decides each source's order."""
    unit: Unit = "rows"
    """What weights, totals and replay count."""
    total: int | None = None
    """The size of the main part, in `unit`. Default: the largest that the weights and `max_epochs` allow."""
    full_total: int | None = None
    """Make this a small stand-in for a mixture of that total. Each source is cut to the same share of its
    size, so that it repeats as often as it would there."""
    alpha: Fraction | None = None
    """Weigh the main sources in proportion to their size to this power."""
    stages: tuple[Stage, ...] = ()
    """Parts of the train split that follow one another, each with its own total and weights."""
    replay_total: Fraction | None = None
    """What the sources with `replay: shared` add together, as a share of the main part's size."""
    shuffle: bool = True
    """False puts the sources end to end, in config order."""
    dedup: bool | Literal["near"] = False
    """Drop train rows that equal an earlier row or are the start of a longer conversation, and with `near`
    also those that resemble an earlier row."""
    near_threshold: Fraction = Fraction(4, 5)
    """With `dedup: near`, the similarity from which a row is dropped."""
    keep_leaked: bool = False
    """Keep the train rows that are also in a validation or test split. By default they are dropped."""
    materialize: bool = True
    """False stores only the order of the rows, and points to the sources for their tokens."""
    unshared_columns: Literal["error", "drop", "fill"] = "error"
    """For raw rows, what becomes of a column that some source lacks. `fill` adds nulls."""
    rounding: Literal["exact", "float"] = "exact"
    """`float` counts rows as other tools do, for which 0.29 of 100 is 28."""
    test_split_size: Fraction | None = None
    """Move this share, or this number, of the mixed rows to `test`. Unlike `holdout`, it changes with the
    seed and the amounts."""
    after: After | None = None
    """Go on from an earlier run: the rows that it has seen come only after those that it hasn't."""
    index: IndexOptions | None = None
    """Also build an index, with these options of `mixprep index`."""
    expect: ExpectOfMixture = ExpectOfMixture()
    """What must hold, or the command fails."""

    def __post_init__(self) -> None:
        check_positive(self, "total", "full_total")
        _check_alpha(self.alpha)
        if not 0 < self.near_threshold <= 1:
            raise OptionError(
                f"near_threshold is {show(self.near_threshold)}. Give a similarity above 0 and up to 1."
            )
        size = self.test_split_size
        if size is not None and size > 1 and size.denominator != 1:
            raise OptionError(f"test_split_size is {show(size)}. Give a share below 1, or a number of rows.")

    @property
    def is_weighted(self) -> bool:
        """Whether the main sources share a total, instead of each having an amount of its own."""
        if self.stages or self.total or self.alpha is not None:
            return True
        return any(source.weight is not None for source in self.sources)

    def is_idle(self, source: SourceConfig) -> bool:
        """Whether the config asks for none of `source`."""
        if self.stages and source.replay is None:
            return not any(self._asks_for(stage, source) for stage in self.stages)
        return bool(source.amount[1] == 0)

    def _asks_for(self, stage: Stage, source: SourceConfig) -> bool:
        if not stage.weights or stage.weight_of(source.name, source.entry):
            return True
        return any(weight and self.entry_of(name) == source.name for name, weight in stage.weights.items())

    def entry_of(self, name: str) -> str | None:
        """The entry of `sources` that has this name, or else the one that may expand to it."""
        fitting = [
            s.name for s in self.sources if s.name == name or (s.expands and name.startswith(f"{s.name}."))
        ]
        return max(fitting, key=len, default=None)
