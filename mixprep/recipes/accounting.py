"""What a recipe tells besides its tokens: the columns that it read and left, and what deserves a warning."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mixprep.inputs.rows import RawRows, fold, parse_cell
from mixprep.recipes.forms import (
    COLUMNS,
    DESCRIBING_WORDS,
    FLAG_WORDS,
    METADATA,
    SWITCHES,
    TELLING_WORDS,
    as_flag,
    as_label,
    columns_for,
    has_value,
    looks_like_messages,
    meanings,
    words_of,
)

Level = Literal["warning", "note"]


@dataclass(frozen=True)
class Finding:
    """Something that the user should know about some rows of a batch.

    Findings of several batches are the same one if their messages are equal: their `rows` add up.
    """

    level: Level
    message: str
    """The cause and the fix, in whole sentences that hold no count and no place."""
    rows: int
    position: int
    """The first of those rows in the batch."""
    unread: str = ""
    """The column, or COLUMN.KEY, if this is about unread data. `--ignore-columns` silences it."""


@dataclass(frozen=True)
class Remark:
    """What a `Finding` says, about one row. With no message, it only names something as unread."""

    message: str
    level: Level = "warning"
    unread: str = ""
    counted_as: str = ""
    """The name under which the summary counts such rows, if it does."""

    def at(self, positions: Sequence[int]) -> list[Finding]:
        """The finding for the rows at these ascending positions, if there is anything to say."""
        if not self.message or not positions:
            return []
        return [Finding(self.level, self.message, len(positions), positions[0], self.unread)]


USE_MAP = "Put it into the conversation with --map"
QUOTED_TOKEN = Remark(
    "The text quotes a control token, which the model will see as that token. "
    "--special-text escape or drop changes that."
)
DOUBLED_MARKER = Remark(
    "The text starts with BOS or ends with EOS, and the tokenizer adds its own, so the model sees it twice. "
    "Remove it from the text with --map."
)
JSON_SOURCE = Remark(
    "A text is the JSON source of messages or of a row, and is taken as text, with its braces and quotes. "
    "If it is meant as messages, parse it with --map."
)
_SUGGESTED_ROLES = meanings(TELLING_WORDS)
_SOURCE_START = re.compile(
    r"""\s*(?:\[\s*)?\{\s*["'](?:role|from|content|messages|conversations|text|type)["']\s*:"""
)


def is_json_source(text: str) -> bool:
    """Whether `text` spells out messages, their parts, or a row that holds messages or a text."""
    if not _SOURCE_START.match(text):
        return False
    value = _parsed(text.strip())
    is_row = isinstance(value, dict) and (
        value.keys() == {"text"} or any(map(looks_like_messages, value.values()))
    )
    is_parts = isinstance(value, list) and all(
        isinstance(p, dict) and p.keys() == {"type", "text"} for p in value
    )
    return is_row or is_parts or looks_like_messages(value)


def unread_remark(name: str, why: str, fix: str) -> Remark:
    """A warning that `name`, a column or COLUMN.KEY, is not read though `why`."""
    return Remark(f"{name!r} is not read, though {why}. {fix}, or add --ignore-columns {name}.", unread=name)


def columns_read(batch: RawRows, roles: Iterable[str]) -> dict[str, str]:
    """The column of each of `roles` that the batch has, spelled as the input spells it."""
    spelled = {fold(name): name for name in batch.names}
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
    return [name for name in dict.fromkeys([*batch.names, *batch.skipped]) if fold(name) not in used]


def unread_warnings(
    batch: RawRows, unread: Iterable[str], roles: Collection[str], read: Collection[str], kept: bool
) -> list[Finding]:
    """A warning for each unread column that could change what is trained.

    `roles` are the recipe's, which judges the columns of those names itself, and `read` are those that it
    read. With `kept`, the columns are stored, so only a missing part of the prompt is worth a warning.
    """
    findings = []
    for name in unread:
        if fold(name) in METADATA or (fold(name) in roles and fold(name) not in batch.roles):
            continue
        values = batch.values(name)
        first = _parsed(next(filter(has_value, values), None))
        remark = None if kept else _by_value(name, first, values, roles)
        if remark is None and first is not None and "messages" in roles:
            remark = _by_name(name, first, roles, read)
        if remark:
            findings += remark.at([position for position, value in enumerate(values) if has_value(value)])
    return findings


def _by_value(name: str, first: Any, values: list[Any], roles: Collection[str]) -> Remark | None:
    """The warning for a column of flags, of messages, or of a flag for each message."""
    is_conversation, weights = "messages" in roles, COLUMNS["weights"][0]
    if _is_flag(first, values, named_as_flag=is_conversation and not FLAG_WORDS.isdisjoint(words_of(name))):
        fix = "Keep only some rows with --where"
        if weights in roles and "label" not in roles:
            fix += f", train on good and bad answers with --recipe unpaired --columns label={name}"
        return unread_remark(name, "it holds a flag", fix)
    if looks_like_messages(first):
        return unread_remark(name, "it holds messages", f"Read it with --columns messages={name}")
    if is_conversation and isinstance(first, list) and all(as_flag(item) is not None for item in first):
        fix = f"If they say which messages to train, read it with --columns {weights}={name}"
        return unread_remark(name, "it holds a list of flags", fix if weights in roles else USE_MAP)
    return None


def _by_name(name: str, first: Any, roles: Collection[str], read: Collection[str]) -> Remark | None:
    """The warning for a column whose name, or a key inside it, suggests a part of the conversation."""
    for key, inner in first.items() if isinstance(first, dict) else ():
        if fold(str(key)) in columns_for("conversation", "system", "tools") and has_value(inner):
            return unread_remark(
                name, f"it holds {key!r}", f"Read that with --columns {fold(key)}={name}.{key}"
            )
    if name in ("A", "B", "C", "D") and isinstance(first, str):
        return unread_remark(name, "it may be a choice of the question", USE_MAP)
    words = words_of(name)
    role = next((_SUGGESTED_ROLES[word] for word in words if word in _SUGGESTED_ROLES), None)
    if role is None or words[-1] in DESCRIBING_WORDS or first in SWITCHES:
        return None
    if not isinstance(first, str | list | dict) or (
        isinstance(first, str) and not re.search(r"[^\W\d]", first)
    ):
        return None
    fix = f"Read it with --columns {role}={name}"
    # A context is added only to a question, and it and reasoning must be text.
    has_no_question = role == "context" and set(read).isdisjoint(COLUMNS["question"])
    if role == "rejected":
        fix = f"Read it with --recipe preference --columns rejected={name}"
    elif (
        role not in roles
        or has_no_question
        or (role in ("context", "reasoning") and not isinstance(first, str))
    ):
        fix = USE_MAP
    return unread_remark(name, "its name suggests a part of the conversation", fix)


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            return parse_cell(value)
        except ValueError:
            pass
    return value


def _is_flag(first: Any, values: list[Any], named_as_flag: bool) -> bool:
    is_boolean = isinstance(first, bool) or (isinstance(first, str) and fold(first) in ("true", "false"))
    if not is_boolean and not named_as_flag:
        return False
    return all(as_label(value) is not None for value in values if has_value(value))
