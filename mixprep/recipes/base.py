"""What a recipe is: a function from a batch of input rows to token columns, which accounts for every row."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from mixprep.dataset.columns import Columns
from mixprep.dataset.identity import Hashes
from mixprep.dataset.kinds import SEQUENCES, RowKind
from mixprep.dataset.side_columns import PlainText
from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError
from mixprep.findings import Option, Words
from mixprep.inputs.rows import RawRows
from mixprep.ragged import Ints
from mixprep.recipes.accounting import Remarked, columns_read, columns_unread, unread_warnings
from mixprep.recipes.options import RecipeOptions


@dataclass(frozen=True, slots=True)
class BadRow:
    position: int
    field: str
    cause: str
    """What is wrong. The caller adds the file and the line."""
    blames_template: bool = False
    """Whether the row is sound, and the chat template can't print it."""
    fix: Words = ()
    """Whole sentences, which follow the cause."""


@dataclass(frozen=True)
class TokenizedRows:
    """A recipe's result. Each row of the batch is in exactly one of `kept`, `bad` and `drops`.

    A row that is split is there once for each of its pieces, which `extra_rows_from_splitting` counts.
    """

    columns: Columns
    kept: Ints
    """For each output row, its position in the batch, ascending. An input row that gives several rows,
    such as a split text, appears several times."""
    bad: list[BadRow] = field(default_factory=list)
    drops: dict[str, list[int]] = field(default_factory=dict)
    """For each reason, the positions of the sound rows that were left out, ascending."""
    counts: dict[str, int] = field(default_factory=dict)
    text_columns: dict[str, list[Any]] = field(default_factory=dict)
    """JSON values to store beside the tokens, one for each output row."""
    plain_text: list[PlainText] | None = None
    """For each output row, its prompt and the rest of its text, where the ids can't give them back."""
    read: dict[str, str] = field(default_factory=dict)
    """The column that played each role in some row."""
    unread: list[str] = field(default_factory=list)
    """The batch's other columns, then the unread keys of messages, as COLUMN.KEY."""
    findings: list[Remarked] = field(default_factory=list)
    longest: int = 0
    """The tokens of the longest row before `max_length` was applied, or 0 if that is not known."""
    keys: Hashes | None = None
    """The document key of each row of the batch, if the recipe makes them itself."""

    @property
    def dropped(self) -> dict[str, int]:
        return {reason: len(positions) for reason, positions in self.drops.items() if positions}


class Recipe(ABC):
    """Each process builds its own, so a recipe need not be picklable."""

    kind: ClassVar[RowKind] = SEQUENCES
    revision: ClassVar[int] = 1
    """Raise it whenever the same rows and options give other output, so that no cache serves the old."""
    roles: ClassVar[tuple[str, ...]]
    """The columns that it may read, by their usual names. `columns` maps them to others."""
    option_names: ClassVar[tuple[str, ...]]
    """The fields of `RecipeOptions` that it uses. Setting another is an error."""
    keeps_input: ClassVar[bool] = False
    """Whether the input's columns are stored beside the tokens by default."""
    adds_pad_token: ClassVar[bool] = False
    encodes: ClassVar[bool] = True
    """Whether it turns text into ids, so that loading the encoder ahead pays."""
    ways_to_shorten: ClassVar[tuple[str, ...]] = ()
    """The values of `overlong` that it takes, other than `drop`."""

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        """Raises OptionError if the options or the tokenizer don't suit the recipe."""
        self.options, self.encoder = options, encoder
        if options.overlong not in (None, "drop", *self.ways_to_shorten):
            ways = Option("overlong", " or ".join(("drop", *self.ways_to_shorten)))
            raise OptionError(
                Option("overlong", options.overlong), " doesn't suit these rows. Give ", ways, "."
            )

    @staticmethod
    @abstractmethod
    def matches(columns: Set[str]) -> bool:
        """Whether `auto` may choose this recipe for rows with these columns, given in lower case."""

    @staticmethod
    def suits(batch: RawRows, options: RecipeOptions) -> bool:
        """Whether `auto` does choose it, for a recipe that must see the values of the columns to tell."""
        return True

    @staticmethod
    def settled_roles(batch: RawRows) -> dict[str, str]:
        """The columns of the first rows that all batches must get, as if the user had mapped them."""
        return {}

    def check_first_rows(self, batch: RawRows) -> None:  # noqa: B027
        """May raise OptionError, if an option names something that these rows lack."""

    @abstractmethod
    def __call__(self, batch: RawRows) -> TokenizedRows:
        """The batch's tokens. A recipe that always reads all of `reads()` may leave `read` empty."""

    def prepare(self, batch: RawRows) -> TokenizedRows:
        """The batch's tokens, with each of its columns either read or named as unread."""
        made = self(batch)
        read = made.read or columns_read(batch, self.reads())
        unread = columns_unread(batch, read)
        warnings = unread_warnings(batch, unread, self.reads(), read, self.keeps_input)
        return replace(made, read=read, unread=unread + made.unread, findings=warnings + made.findings)

    def reads(self) -> tuple[str, ...]:
        """`roles`, and any column that the options name."""
        return self.roles

    def split_suffixes(self, batch: RawRows) -> list[str]:
        """What each row adds to the name of its split, if any does. A call gets rows of one suffix."""
        return []


def text_fault(value: Any) -> str | None:
    """Why `value` can't be encoded as text, or None if it can."""
    if value is None:
        return "it is missing or null, and must be text"
    if not isinstance(value, str):
        kinds = {bool: "true or false", list: "a list", dict: "an object", int: "a number", float: "a number"}
        # Every row of a batch may have this fault, and they can share the message.
        return sys.intern(f"it is {kinds.get(type(value), type(value).__name__)}, and must be text")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            return f"it holds half of a surrogate pair (\\u{ord(value[error.start]):04x}), which is not text"
    return None


def is_all_text(values: list[Any], column: str) -> bool:
    """Whether that shows at a glance, for the values of a batch's column.

    The readers have refused half surrogates, but not within a cell of JSON, which a dot may reach into.
    """
    return "." not in column and set(map(type, values)) <= {str}


def text_faults(values: list[Any], column: str) -> dict[int, BadRow]:
    """The rows whose value in a column can't be encoded as text, by position."""
    faults = enumerate(() if is_all_text(values, column) else map(text_fault, values))
    return {at: BadRow(at, column, fault) for at, fault in faults if fault}
