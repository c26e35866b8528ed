"""What a recipe tells besides its tokens: the columns that it read and left, and what deserves a warning."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from mixprep.inputs.rows import RawRows, fold
from mixprep.recipes.options import RecipeOptions


@dataclass(frozen=True)
class Finding:
    """Something that the user should know about some rows of a batch.

    Findings of several batches are the same one if their messages are equal: their `rows` add up.
    """

    level: Literal["warning", "note"]
    message: str
    """The cause and the fix, in whole sentences that hold no count and no place."""
    rows: int
    position: int
    """The first of those rows in the batch."""
    unread: str = ""
    """The column, or COLUMN.KEY, if this is about unread data. `--ignore-columns` silences it."""


def column_names(batch: RawRows) -> list[str]:
    """Every column that any row has, in the order in which they first appear."""
    return list(dict.fromkeys(chain.from_iterable(batch.rows)))


def columns_read(batch: RawRows, roles: Iterable[str]) -> dict[str, str]:
    """The column of each of `roles` that the batch has, spelled as the input spells it."""
    spelled = {fold(name): name for name in column_names(batch)}
    read = {}
    for role in roles:
        name = batch.name(role)
        if fold(name) in spelled:
            read[role] = spelled[fold(name)]
        elif fold(name.partition(".")[0]) in spelled:
            read[role] = name
    return read


def columns_unread(batch: RawRows, read: Mapping[str, str]) -> list[str]:
    """The columns that `read` doesn't name. A path such as `meta.tools` reads the column `meta`."""
    used = {fold(part) for name in read.values() for part in (name, name.partition(".")[0])}
    return [name for name in column_names(batch) if fold(name) not in used]


def unread_warnings(
    batch: RawRows, unread: Sequence[str], options: RecipeOptions, roles: Collection[str]
) -> list[Finding]:
    return []
