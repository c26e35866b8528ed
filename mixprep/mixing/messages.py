"""Messages from other commands' code, put in a config's terms, and the warnings of a run."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from mixprep.dataset.index_options import IndexOptions
from mixprep.errors import MixprepError
from mixprep.progress import log
from mixprep.tokenizing.options import TokenizeOptions

# `mix` has `--tokenizer` and `--trust-remote-code` itself.
_KEY_TYPES = {
    field.name: field.type
    for field in (*fields(TokenizeOptions), *fields(IndexOptions))
    if field.name not in ("tokenizer", "trust_remote_code")
}
_MOST_EQUAL_NOTES = 5
_WORD = r"""(?:'[^']*'|"[^"]*"|[\w.<|>:-]*[\w>])"""
_FLAG = re.compile(rf"(?<![\w-])--([a-z]+(?:-[a-z]+)*)(?:((?: \w+={_WORD})+)| ({_WORD}))?")


def as_config_keys(message: str) -> str:
    """`message` with the flags of `tokenize` and `index` written as the keys of a config.

    >>> as_config_keys("Raise --max-length, or add --on-error skip or --columns text=body.")
    'Raise max_length, or add on_error: skip or columns: [text=body].'
    """
    return _FLAG.sub(_as_key, message)


def _as_key(found: re.Match[str]) -> str:
    key, assignments, word = found[1].replace("-", "_"), found[2], found[3]
    if key not in _KEY_TYPES:
        return found[0]
    if assignments:
        return f"{key}: [{', '.join(assignments.split())}]"
    if word and _is_value(word, key, found.string[found.end() :]):
        return f"{key}: {word}"
    if _KEY_TYPES[key] is bool:
        key += ": true"
    return f"{key} {word}" if word else key


def _is_value(word: str, key: str, rest: str) -> bool:
    """Whether the word after a flag is its value, and not the next word of the sentence."""
    kind: Any = _KEY_TYPES[key]
    literals = [part for part in (kind, *get_args(kind)) if get_origin(part) is Literal]
    if literals:
        return word in get_args(literals[0])
    if {kind, *get_args(kind)} & {int, float}:
        return word[0].isdigit() or word == "all"
    is_plain_word = word.isalpha() and word.islower() and word != "none"
    return kind is not bool and (not is_plain_word or not rest.startswith(" "))


@contextmanager
def rewording(reword: Callable[[str], str]) -> Iterator[None]:
    """Passes every note, warning and error through `reword`."""

    def change(record: logging.LogRecord) -> bool:
        record.msg, record.args = reword(record.getMessage()), ()
        return True

    log.addFilter(change)
    try:
        yield
    except MixprepError as error:
        error.args = (reword(str(error)),)
        raise
    finally:
        log.removeFilter(change)


def about_source(name: str, message: str) -> str:
    return f"source {name!r}: {message}"


def naming(source: str, *, as_keys: bool = True) -> AbstractContextManager[None]:
    """Puts the source's name before every note, warning and error, and turns their flags into keys."""
    return rewording(lambda message: about_source(source, as_config_keys(message) if as_keys else message))


@contextmanager
def quietly() -> Iterator[None]:
    """Hides notes and warnings, for work whose messages have been given already."""

    def hide(record: logging.LogRecord) -> bool:
        return False

    log.filters.insert(0, hide)
    try:
        yield
    finally:
        log.removeFilter(hide)


@contextmanager
def fewer_notes() -> Iterator[None]:
    """Shows a note that many sources give only for the first few. Warnings are all shown."""
    counts = Counter[str]()

    def is_shown(record: logging.LogRecord) -> bool:
        # What comes before the last colon is the note's source, file or line.
        gist = record.getMessage().rpartition(": ")[2]
        counts[gist] += record.levelno < logging.WARNING
        return record.levelno >= logging.WARNING or counts[gist] <= _MOST_EQUAL_NOTES

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)
    if hidden := sum(max(count - _MOST_EQUAL_NOTES, 0) for count in counts.values()):
        log.info(f"{hidden:,} notes like those above, about other sources, were left out")


class WarningLog:
    """The warnings given within a `with` block, even those that the caller's logging level hides."""

    def __init__(self) -> None:
        self._records: list[logging.LogRecord] = []

    def __enter__(self) -> "WarningLog":
        self._level, self._shown_from = log.level, log.getEffectiveLevel()
        log.setLevel(min(self._shown_from, logging.WARNING))
        # A handler would keep Python from printing warnings where logging isn't set up. The innermost
        # block's filter goes first, since a filter that hides a record hides it from those after it.
        log.filters.insert(0, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        log.removeFilter(self._note)
        log.setLevel(self._level)

    def _note(self, record: logging.LogRecord) -> bool:
        # A warning about this machine's disk, say, tells nothing about the mixture.
        if record.levelno >= logging.WARNING and not hasattr(record, "about_machine"):
            self._records.append(record)
        return record.levelno >= self._shown_from

    @property
    def messages(self) -> list[str]:
        return list(dict.fromkeys(record.getMessage() for record in self._records))
