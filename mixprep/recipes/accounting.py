"""What a recipe tells besides its tokens: the columns that it read and left, and what deserves a warning."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from mixprep.dataset.columns import IGNORE
from mixprep.findings import Finding, Level, Option, Words
from mixprep.inputs.options import fold, fold_paths
from mixprep.inputs.rows import RawRows, lookup, parse_cell
from mixprep.recipes.forms import (
    AMBIGUOUS_COLUMNS,
    ANSWER_WORDS,
    COLUMNS,
    DESCRIBING_WORDS,
    FLAG_WORDS,
    LOSS_WORDS,
    METADATA,
    SWITCHES,
    TELLING_WORDS,
    VERDICT_WORDS,
    VERDICTS,
    as_flag,
    as_label,
    columns_for,
    has_value,
    is_cut_off,
    is_media_name,
    looks_like_messages,
    meanings,
    words_of,
)


@dataclass(frozen=True)
class Remark:
    """What there is to say about one row. With no message, it only names something as unread."""

    code: str
    """That of its finding."""
    message: str
    """The cause, in whole sentences that hold no count and no place."""
    fix: Words = ()
    """Whole sentences, which follow the message."""
    level: Level = "warning"
    unread: str = ""
    """The column, or COLUMN.KEY, if this is about unread data. `ignore_columns` silences it."""
    counted_as: str = ""
    """The name under which the summary counts such rows, if it does."""

    def at(self, positions: Sequence[int]) -> list["Remarked"]:
        """The remark about the rows at these ascending positions, if there is anything to say."""
        return [Remarked(self, len(positions), positions[0])] if self.message and positions else []


@dataclass(frozen=True)
class Remarked:
    """A remark about some rows of a batch. Only the caller knows their file and lines."""

    remark: Remark
    rows: int
    position: int
    """The first of those rows in the batch."""

    def finding(self, place: str) -> Finding:
        remark = self.remark
        words = (remark.message, " ", *remark.fix) if remark.fix else (remark.message,)
        return Finding(remark.code, words, remark.level, place, self.rows)


def mapping(role: str, column: str) -> Option:
    """The option that gives `column` this role."""
    return Option("columns", (f"{role}={column}",))


MAP = Option("map")
USE_MAP: Words = ("Put it into the conversation with ", MAP)
ESCAPED_TOKEN = Remark(
    "quoted_control_token",
    "The text quotes a control token, which stays text.",
    (Option("special_text", "keep"), " makes it that token."),
    "note",
)
JSON_SOURCE = Remark(
    "json_source",
    "A text is the JSON source of messages or of a row, and is taken as text, with its braces and quotes.",
    ("If it is meant as messages, parse it with ", MAP, "."),
)
_SUGGESTED_ROLES = meanings(TELLING_WORDS)
_WEIGHTS = COLUMNS["weights"][0]
_REPLIES = frozenset(COLUMNS["answer"]) - AMBIGUOUS_COLUMNS
# What checks an answer is no part of the question, however long it is.
_CHECKING_WORDS = frozenset(["test", "tests", "rubric", "critique", "original"])
_COMPARED_ROWS = 20
_SOURCE_START = re.compile(
    r"""\s*(?:\[\s*)?\{\s*["'](?:role|from|content|messages|conversations|text|type)["']\s*:"""
)


def is_json_source(text: str) -> bool:
    """Whether `text` spells out messages, their parts, or a row that holds messages or a text."""
    if not _SOURCE_START.match(text):
        return False
    value = parsed_structure(text.strip())
    is_row = isinstance(value, dict) and (
        value.keys() == {"text"} or any(map(looks_like_messages, value.values()))
    )
    is_parts = isinstance(value, list) and all(
        isinstance(p, dict) and p.keys() == {"type", "text"} for p in value
    )
    return is_row or is_parts or looks_like_messages(value)


def unread_remark(name: str, why: str, fix: Words) -> Remark:
    """A warning that `name`, a column or COLUMN.KEY, is not read though `why`."""
    fix = (*fix, ", or add ", Option("ignore_columns", (name,)), ".")
    return Remark("unread", f"{name!r} is not read, though {why}.", fix, unread=name)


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
    used = fold_paths(*read.values())
    return [name for name in dict.fromkeys([*batch.names, *batch.skipped]) if fold(name) not in used]


def unread_warnings(
    batch: RawRows, unread: Iterable[str], roles: Collection[str], read: Collection[str], kept: bool
) -> list[Remarked]:
    """A warning for each unread column that could change what is trained.

    `roles` are the recipe's, which judges the columns of those names itself, and `read` are those that it
    read. With `kept`, the columns are stored, so only a missing part of the prompt is worth a warning.
    """
    findings = []
    for name in unread:
        if fold(name) in METADATA or (fold(name) in roles and fold(name) not in batch.roles):
            continue
        values = batch.values(name)
        position = next((position for position, value in enumerate(values) if has_value(value)), None)
        if position is None:
            continue
        first = parsed_structure(values[position])
        if "candidates" in read and (_is_list_of_flags(first) or _is_named(name, ANSWER_WORDS)):
            # Other verdicts on the candidates, and the answers that they were checked against.
            continue
        remark = None if kept else _by_value(name, first, values, roles)
        if remark is None and "messages" in roles:
            remark = _by_name(name, first, roles, read)
        if remark is None and not kept and isinstance(first, str):
            remark = _by_comparison(name, first, _texts_read(batch, position, read))
            remark = remark or _by_length(name, values, batch, read)
        if remark:
            findings += remark.at([position for position, value in enumerate(values) if has_value(value)])
    return findings


def is_always_reviewed(name: str) -> bool:
    """Whether a column of this name must be loaded for `unread_warnings`, whatever its type."""
    is_mask = fold(name) == "labels" or (fold(name) not in METADATA and _is_named(name, LOSS_WORDS))
    return is_mask or fold(name) in _REPLIES or is_media_name(name)


def _is_named(name: str, words: Set[str]) -> bool:
    return not words.isdisjoint(words_of(name))


def _by_value(name: str, first: Any, values: list[Any], roles: Collection[str]) -> Remark | None:
    """The warning for a column of flags, of messages, or of a flag for each message."""
    is_conversation = "messages" in roles
    if _is_flag(first, values, named_as_flag=is_conversation and _is_named(name, FLAG_WORDS)):
        return unread_remark(name, "it holds a flag", _fix_for_flag(name, first, roles))
    if looks_like_messages(first):
        return unread_remark(name, "it holds messages", ("Read it with ", mapping("messages", name)))
    if fold(name) == "labels" and isinstance(first, list) and IGNORE in first:
        return unread_remark(name, "it holds a mask of tokens", ("Read it with ", Option("recipe", "tokens")))
    if not is_conversation:
        return None
    if "finish_reason" in roles and (path := _finish_reason(name, values)):
        fix: Words = ("Read it with ", mapping("finish_reason", path))
        return unread_remark(name, "it says that an answer was cut off", fix)
    if _is_list_of_flags(first):
        return unread_remark(name, "it holds a list of flags", _fix_for_flags(name, roles))
    if isinstance(first, list) and _is_named(name, LOSS_WORDS):
        fix = ("If it says which messages to train, give each a weight of 0 or 1 with ", MAP)
        return unread_remark(name, "its name suggests weights", fix)
    for key, inner in first.items() if isinstance(first, dict) else ():
        if _is_named(str(key), VERDICT_WORDS) and as_label(inner) is not None:
            return unread_remark(
                name, f"it holds the flag {key!r}", _fix_for_flag(f"{name}.{key}", inner, roles)
            )
        if _is_named(str(key), LOSS_WORDS) and _is_list_of_flags(inner):
            return unread_remark(name, f"it holds the flags {key!r}", _fix_for_flags(f"{name}.{key}", roles))
    return None


def _finish_reason(name: str, values: list[Any]) -> str | None:
    """The column, or the key within it, that gives the reason of an answer that was cut off."""
    if "reason" in words_of(name):
        return name if any(map(is_cut_off, values)) else None
    inner = (
        key
        for value in values
        if isinstance(value, dict)
        for key in COLUMNS["finish_reason"]
        if is_cut_off(value.get(key))
    )
    return next((f"{name}.{key}" for key in inner), None)


def _fix_for_flag(path: str, value: Any, roles: Collection[str]) -> Words:
    fix: Words = ("Keep only some rows with ", Option("where"))
    is_verdict = _is_named(path, VERDICT_WORDS) or fold(str(value)) in VERDICTS
    if is_verdict and _WEIGHTS in roles and "label" not in roles:
        fix += (
            ", train on good and bad answers with ",
            Option("recipe", "unpaired"),
            " ",
            mapping("label", path),
        )
    return fix


def _fix_for_flags(path: str, roles: Collection[str]) -> Words:
    fix = ("If they say which messages to train, read it with ", mapping(_WEIGHTS, path))
    return fix if _WEIGHTS in roles else USE_MAP


def _texts_read(batch: RawRows, position: int, read: Collection[str]) -> dict[str, str]:
    values = {role: lookup(batch.rows[position], batch.name(role)) for role in read}
    return {role: value for role, value in values.items() if isinstance(value, str)}


def _by_length(name: str, values: list[Any], batch: RawRows, read: Collection[str]) -> Remark | None:
    """The warning for a text beside a question that is the longest of most rows, as a problem's body is."""
    question = next((role for role in COLUMNS["question"] if role in read), None)
    if question is None or _is_named(name, ANSWER_WORDS | DESCRIBING_WORDS | _CHECKING_WORDS):
        return None
    positions = [n for n, value in enumerate(values[:_COMPARED_ROWS]) if isinstance(value, str) and value]
    longest = 0
    for position in positions:
        text, others = values[position].strip(), _texts_read(batch, position, read)
        if question in others and others[question].strip() not in text and text[:1] not in "[{":
            longest += " " in text and len(text) > max(map(len, others.values()))
    if 2 * longest <= len(positions):
        return None
    fix = ("If the question needs it, add it to the prompt with ", mapping("context", name))
    return unread_remark(name, "it is the row's longest text", fix)


def _by_comparison(name: str, text: str, read: Mapping[str, str]) -> Remark | None:
    """The warning for a text that adds to the texts that were `read` of its row, which are given by role."""
    text = text.strip()
    if any(text in other for other in read.values()):
        return None
    if read.keys() == {"text"} and fold(name) in _REPLIES:
        both = Option("columns", ("prompt=NAME", f"completion={name}"))
        fix: Words = ("For SFT give ", both, ", join the two with ", Option("text_format"))
        return unread_remark(name, "it may be the answer to the text", fix)
    question = next((read[role] for role in COLUMNS["question"] if role in read), None)
    # A `text` that has the question in it is only the row put into a prompt format.
    if fold(name) in ("text", "input_text") and question is not None and question.strip() not in text:
        fix = ("Add it to the prompt with ", mapping("context", name))
        return unread_remark(name, "it may be what the question is about", fix)
    answer = next((read[role] for role in COLUMNS["answer"] if role in read), None)
    is_answer = _is_named(name, ANSWER_WORDS) and words_of(name)[-1] not in DESCRIBING_WORDS
    # A shorter one is a reference, as `expected_answer` is beside a worked solution.
    if is_answer and answer is not None and len(text.split()) > 2 * len(answer.split()):
        fix = ("Choose it with ", mapping("completion", name))
        return unread_remark(name, "it may be the answer: a far shorter one is trained instead", fix)
    return None


def _by_name(name: str, first: Any, roles: Collection[str], read: Collection[str]) -> Remark | None:
    """The warning for a column whose name, or a key inside it, suggests a part of the conversation."""
    for key, inner in first.items() if isinstance(first, dict) else ():
        if fold(str(key)) in columns_for("conversation", "system", "tools") and has_value(inner):
            return unread_remark(
                name, f"it holds {key!r}", ("Read that with ", mapping(fold(key), f"{name}.{key}"))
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
    fix: Words = ("Read it with ", mapping(role, name))
    # A context is added only to a question, and it and reasoning must be text.
    has_no_question = role == "context" and set(read).isdisjoint(COLUMNS["question"])
    if role == "rejected":
        fix = ("Read it with ", Option("recipe", "preference"), " ", mapping("rejected", name))
    elif (
        role not in roles
        or has_no_question
        or (role in ("context", "reasoning") and not isinstance(first, str))
    ):
        fix = USE_MAP
    return unread_remark(name, "its name suggests a part of the conversation", fix)


def parsed_structure(value: Any) -> Any:
    """The list or object that a text spells out, or else `value` itself."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            return parse_cell(value)
        except ValueError:
            pass
    return value


def _is_list_of_flags(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(as_flag(item) is not None for item in value)


def _is_flag(first: Any, values: list[Any], named_as_flag: bool) -> bool:
    is_word = isinstance(first, str) and fold(first) in ("true", "false", *VERDICTS)
    if not (isinstance(first, bool) or is_word or named_as_flag):
        return False
    return all(as_label(value) is not None for value in values if has_value(value))
