"""The options of `tokenize`."""

import re
from dataclasses import dataclass
from typing import Literal

from mixprep.checks import check_lists, check_positive, paths_to_text
from mixprep.errors import OptionError
from mixprep.inputs.options import ReadOptions, fold
from mixprep.recipes.options import LengthOptions, RecipeOptions


@dataclass(frozen=True, kw_only=True)
class _MainOptions:
    tokenizer: str
    """A tokenizer on the Hub (NAME or NAME@REVISION), or its folder."""
    recipe: Literal[
        "auto", "text", "tldr", "comparisons", "chat", "preference", "unpaired", "prompt", "tokens"
    ] = "auto"
    """How rows become tokens. `auto` chooses by the columns."""
    where: str | None = None
    """Keep only the rows for which this SQL expression is true, such as "score >= 4 AND length < 2048".
    `repetition` is the share of the trained tokens that repeat an earlier stretch of them."""
    on_error: Literal["fail", "skip"] = "fail"
    """Stop at the first bad row, or list each in rejects.jsonl and go on."""


@dataclass(frozen=True, kw_only=True)
class CommonOptions(LengthOptions, _MainOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    columns: tuple[str, ...] = ()
    """ROLE=NAME for each column that has another name than the recipe expects, such as text=body."""
    keep_columns: tuple[str, ...] = ()
    """Input columns to store beside the tokens. tldr and comparisons keep all unless you name some."""
    ignore_columns: tuple[str, ...] = ()
    """Columns and message keys that are unread on purpose: no warning, and no recipe sees the column."""
    only_columns: tuple[str, ...] = ()
    """Let the recipe see only these columns, and those that --columns maps. The others count as unread."""
    min_length: int | None = None
    """Drop rows of fewer tokens."""
    map: str | None = None
    """FILE.py:FUNCTION. Your function gets each row as a dict, and returns a row, a list of rows, or None."""
    max_errors: float = 0.1
    """With --on-error skip, fail if more than this share of the rows is bad. One bad row always passes,
    unless this is 0."""


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    encoder: Literal["auto", "reference"] = "auto"
    """`auto` uses the fast encoder wherever it gives the same ids as the reference."""
    fix_mistral_regex: bool = False
    """Use the mended split pattern, for a Mistral tokenizer that transformers warns about."""
    trust_remote_code: bool = False
    """Run the code that comes with the tokenizer."""


# Dataclasses list the fields of the last base first.
@dataclass(frozen=True, kw_only=True)
class TokenizeOptions(EncoderOptions, ReadOptions, RecipeOptions, RowOptions, CommonOptions):
    """The options of `tokenize`, and of a raw source in a mixture config."""

    def __post_init__(self) -> None:
        paths_to_text(self)
        ReadOptions.__post_init__(self)
        RecipeOptions.__post_init__(self)
        if not 0 <= self.max_errors <= 1:
            raise OptionError(f"max_errors is {self.max_errors}. Give a share from 0 to 1, such as 0.05.")
        check_positive(self, "min_length")
        check_lists(self, "columns", "keep_columns", "ignore_columns", "only_columns")
        if self.where is not None and not (isinstance(self.where, str) and self.where.strip()):
            raise OptionError(f'where is {self.where!r}. Give an SQL expression, such as "score >= 4".')
        if self.map is not None and not re.fullmatch(r".+:[^\W\d]\w*", str(self.map)):
            raise OptionError(f"map is {self.map!r}. Write FILE.py:FUNCTION, such as clean.py:to_chat.")
        for entry in self.columns:
            if not all(part.strip() for part in entry.partition("=")):
                raise OptionError(f"columns has {entry!r}. Write ROLE=NAME, such as text=body.")
            if fold(name := entry.partition("=")[2]) in map(fold, self.ignore_columns):
                raise OptionError(f"{name!r} is both in columns and in ignore_columns. Leave one out.")
