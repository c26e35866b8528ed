"""What a recipe tells besides its tokens: the columns that it read and left, and what deserves a warning."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mixprep.inputs.rows import RawRows, fold, parse_cell
from mixprep.recipes.forms import COLUMNS, METADATA, as_flag, columns_for, has_value, looks_like_messages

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
_SOURCE_START = re.compile(
    r"""\s*(?:\[\s*)?\{\s*["'](?:role|from|content|messages|conversations|text)["']\s*:"""
)


def is_json_source(text: str) -> bool:
    """Whether `text` spells out messages, or a row that holds messages or a text."""
    if not _SOURCE_START.match(text):
        return False
    value = _parsed(text.strip())
    is_row = isinstance(value, dict) and (
        value.keys() == {"text"} or any(map(looks_like_messages, value.values()))
    )
    return is_row or looks_like_messages(value)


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


# A column with one of these words in its name probably belongs in a conversation, in this role.
_TELLING_WORDS = {
    word: role
    for role, words in {
        "context": "context contexts passage passages document documents article schema choices options",
        "system": "system sys",
        "reasoning": "reasoning thinking thought thoughts cot rationale",
        "tools": "tools functions",
        "history": "history",
        "rejected": "rejected",
    }.items()
    for word in words.split()
}
# ... unless its name ends with one of these, as `rejected_model` does.
_DESCRIBING_WORDS = frozenset(
    "id ids url model score rating length len count source type name title effort mode".split()  # noqa: SIM905
)
# 0 and 1 are flags only in a column with one of these words, since they also start every numbering.
_FLAG_WORDS = frozenset(
    "label tag is train loss mask weight correct keep good bad valid reward".split()  # noqa: SIM905
)
SWITCHES = ("on", "off", "low", "medium", "high")
"""What a column called `reasoning` holds when it is a setting, and no reasoning."""


def unread_warnings(batch: RawRows, unread: Iterable[str], roles: Collection[str]) -> list[Finding]:
    """A warning for each unread column that could change what is trained.

    `roles` are the recipe's. It judges the columns with those names itself, row by row.
    """
    findings = []
    for name in unread:
        if fold(name) in METADATA or (fold(name) in roles and fold(name) not in batch.roles):
            continue
        values = [row.get(name) for row in batch.rows]
        first = next(filter(has_value, values), None)
        if first is not None and (remark := _judge(name, first, values, conversational="messages" in roles)):
            findings += remark.at([position for position, value in enumerate(values) if has_value(value)])
    return findings


def _judge(name: str, first: Any, values: list[Any], conversational: bool) -> Remark | None:
    """The warning for an unread column, by its name and by `first`, its first value."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())
    value = _parsed(first)
    if _is_flag(value, values, named_as_flag=conversational and not _FLAG_WORDS.isdisjoint(words)):
        fix = "Keep only some rows with --where"
        if conversational:
            fix += f", or train on good and bad answers with --recipe unpaired --columns label={name}"
        return unread_remark(name, "it holds a flag", fix)
    if looks_like_messages(value):
        return unread_remark(name, "it holds messages", f"Read it with --columns messages={name}")
    if not conversational:
        return None
    if isinstance(value, list) and value and all(as_flag(item) is not None for item in value):
        fix = f"If they say which messages to train, read it with --columns {COLUMNS['weights'][0]}={name}"
        return unread_remark(name, "it holds a list of flags", fix)
    if isinstance(value, dict):
        for key, inner in value.items():
            if fold(str(key)) in columns_for("conversation", "system", "tools") and has_value(inner):
                fix = f"Read that with --columns {fold(key)}={name}.{key}"
                return unread_remark(name, f"it holds {key!r}", fix)
    role = next((_TELLING_WORDS[word] for word in words if word in _TELLING_WORDS), None)
    if role is None or words[-1] in _DESCRIBING_WORDS or not isinstance(value, str | list | dict):
        return None
    if value in SWITCHES:
        return None
    fix = f"Read it with --columns {role}={name}"
    if role == "rejected":
        fix = f"Read it with --recipe preference --columns rejected={name}"
    elif role in ("context", "reasoning") and not isinstance(first, str):
        fix = "Put it into the conversation with --map"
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
    return all(as_flag(value) is not None for value in values if has_value(value))
