"""What the columns of raw rows hold, and the options that might make a recipe read them.

A guess is only something to try. Where two columns could play one role, there is none.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import takewhile
from typing import Any

from mixprep.inputs.options import fold
from mixprep.inputs.rows import Row
from mixprep.recipes.accounting import parsed_structure
from mixprep.recipes.forms import (
    ANSWER_WORDS,
    COLUMNS,
    DESCRIBING_WORDS,
    SPEAKERS,
    TELLING_WORDS,
    columns_for,
    has_value,
    looks_like_messages,
    meanings,
    words_of,
)

Options = dict[str, Any]
"""Options of `tokenize`, by name."""
Columns = Mapping[str, Sequence[Any]]
"""The values of each column, or of each path such as `meta.text`, less the empty ones."""

_QUESTION_WORDS = {*COLUMNS["question"], *SPEAKERS["user"], "input", "q"}
_ANSWER_WORDS = {*ANSWER_WORDS, "assistant"}
_CHOSEN_WORDS = {"chosen", "preferred", "accepted", "good", "better", "winner", "positive"}
_REJECTED_WORDS = set(TELLING_WORDS["rejected"])
_SCORE_WORDS = {"score", "scores", "rating", "ratings", "reward", "rewards", "correct", "correctness"}
_RANK_WORDS = {"rank", "ranks"}
_MOST_KEYS_NAMED = 8
_LEAST_MAIN_SHARE = 0.8


def columns_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """With lists and objects parsed where a cell holds them as text."""
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).extend([parsed_structure(value)] if has_value(value) else [])
    return columns


def type_of(values: Sequence[Any]) -> str:
    """In plain words, the commonest first.

    >>> type_of([[{"text": "a", "score": 1}], "none"]), type_of([[1, 2]])
    ('list of {text, score}, or text', 'list of number')
    """
    return ", or ".join(name for name, _ in Counter(map(_type, values)).most_common(2)) or "empty"


def _type(value: Any) -> str:
    if isinstance(value, list):
        return "messages" if looks_like_messages(value) else f"list of {type_of(value[:1])}"
    if isinstance(value, dict):
        more = ["…"] if len(value) > _MOST_KEYS_NAMED else []
        return "{" + ", ".join([*map(str, list(value)[:_MOST_KEYS_NAMED]), *more]) + "}"
    names = {str: "text", bool: "true or false", int: "number", float: "number", type(None): "null"}
    return names.get(type(value), type(value).__name__)


def role_guesses(columns: Columns) -> Iterator[Options]:
    """For columns whose names the recipes don't know, the likeliest first."""
    columns = _with_paths(columns)
    texts = [name for name, values in columns.items() if _mostly(values, str)]
    chats = [name for name, values in columns.items() if values and looks_like_messages(values[0])]
    question, answer = _question(columns), _named(texts, _ANSWER_WORDS) or _named(texts, {"a"}, whole=True)
    chosen, rejected = (_named(texts + chats, words) for words in (_CHOSEN_WORDS, _REJECTED_WORDS))
    if chosen and rejected:
        yield _roles(prompt=question, chosen=chosen, rejected=rejected)
        return
    if answer and (asked := question or _only(chats) or _named(texts, {"text"}, whole=True)):
        yield _roles(prompt=asked, completion=answer)
    # A prompt that ends with the assistant's words is a prefill, and no chat.
    if (chat := _only(chats)) and fold(chat) not in COLUMNS["question"]:
        yield _roles(messages=chat)
    # To train on an answer alone, or to leave it out, would be a mistake that no trial shows.
    if not (chats or any(_ANSWER_WORDS.intersection(words_of(name)) for name in columns)) and (
        main := _main_text({name: columns[name] for name in texts})
    ):
        yield _roles(prompt=main) if main == question else _roles(text=main)


def form_guesses(columns: Columns) -> Iterator[Options]:
    """For messages whose keys have unusual names, and for a question with a column for each choice."""
    speakers = meanings(SPEAKERS)
    for name, values in _with_paths(columns).items():
        keys = columns_of([item for item in _items(values) if isinstance(item, dict)])
        role = _only([key for key, its in keys.items() if its and fold(str(its[0])) in speakers])
        others = [key for key, its in keys.items() if key != role and _mostly(its, str)]
        content = _only(others) or _main_text({key: keys[key] for key in others})
        if role and content and not looks_like_messages(values[0]):
            yield _roles(messages=name) | {"message_keys": (f"role={role}", f"content={content}")}
    letters = list(takewhile(columns.__contains__, "ABCDEFGHIJ"))
    if len(letters) > 1 and (question := _question(columns)):
        lines = [f"{{{question}}}", *(f"{letter}. {{{letter}}}" for letter in letters)]
        yield {"prompt_format": "\\n".join(lines)}


def candidate_guesses(columns: Columns) -> Iterator[Options]:
    """For a list of answers with their scores: in its objects, or in a list beside it."""
    lists = {name: _items(values) for name, values in columns.items() if _mostly(values, list)}
    question = _question(_with_paths(columns))
    roles = _roles(prompt=question) if question and fold(question) not in COLUMNS["question"] else {}
    for name, items in lists.items():
        if _mostly(items, dict) and fold(name) not in columns_for("conversation", "chosen", "rejected"):
            scores = columns_of([item for item in items if isinstance(item, dict)])
        elif _mostly(items, str) and not _ANSWER_WORDS.isdisjoint(words_of(name)):
            scores = lists
        else:
            continue
        for field, numbers in scores.items():
            words = set(words_of(field))
            if words & (_SCORE_WORDS | _RANK_WORDS) and _mostly(numbers, int | float):
                scored = {"candidates": name, "score": f"{field} ASC" if words & _RANK_WORDS else field}
                yield from (roles | scored | {"recipe": recipe} for recipe in ("chat", "preference"))


def _with_paths(columns: Columns) -> Columns:
    paths = {
        f"{name}.{key}": inner
        for name, values in columns.items()
        for key, inner in columns_of([value for value in values if isinstance(value, dict)]).items()
    }
    return {**columns, **paths}


def _items(values: Sequence[Any]) -> list[Any]:
    return [item for value in values if isinstance(value, list) for item in value]


def _mostly(values: Sequence[Any], kind: Any) -> bool:
    return 2 * sum(isinstance(value, kind) for value in values) > len(values)


def _only(names: Sequence[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _named(names: Sequence[str], words: Set[str], *, whole: bool = False) -> str | None:
    """The one column that is called one of `words`, or else the one with such a word in its name."""
    own = {name: name.rpartition(".")[2] for name in names}
    if (exact := [name for name in names if fold(own[name]) in words]) or whole:
        return _only(exact)
    parts = {name: words_of(own[name]) for name in names}
    return _only([n for n, its in parts.items() if words & {*its} and its[-1] not in DESCRIBING_WORDS])


def _question(columns: Columns) -> str | None:
    texts = [name for name, values in columns.items() if _is_prose(values)]
    return _named([name for name in texts if _ANSWER_WORDS.isdisjoint(words_of(name))], _QUESTION_WORDS)


def _roles(**columns: str | None) -> Options:
    return {"columns": tuple(f"{role}={name}" for role, name in columns.items() if name not in (None, role))}


def _is_prose(values: Sequence[Any]) -> bool:
    """Names, ids and addresses have no spaces. Neither has Chinese, which is not ASCII."""
    return 2 * sum(isinstance(text, str) and (" " in text or not text.isascii()) for text in values) > len(
        values
    )


def _main_text(texts: Columns) -> str | None:
    """The column of prose that holds nearly all the text."""
    sizes = {name: sum(len(str(value)) for value in values) for name, values in texts.items()}
    least = _LEAST_MAIN_SHARE * sum(size for name, size in sizes.items() if _is_prose(texts[name]))
    return _only([name for name, size in sizes.items() if size >= least and _is_prose(texts[name])])
