"""Findings: what mixprep has to say about the data, as data. Warnings, notes and errors are all findings.

A finding names an option by an `Option`, never by its flag. So the same finding reads `--on-error skip`
under `mixprep tokenize`, and `on_error: skip` under a config. What is only about this run or this machine,
such as a retry, is no finding, and goes straight to `progress.log`.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal, TypedDict

from mixprep.progress import log

Level = Literal["note", "warning", "error"]
_MOST_EQUAL_NOTES = 5


@dataclass(frozen=True)
class Option:
    """An option within a sentence, with a value if the sentence offers one.

    >>> option = Option("keep_columns", ("id", "lang"))
    >>> option.as_flag(), option.as_key()
    ('--keep-columns id lang', 'keep_columns: [id, lang]')
    """

    name: str
    value: str | int | bool | tuple[str, ...] | None = None

    def as_arguments(self) -> list[str]:
        """As a command line has it."""
        flag = ("--no-" if self.value is False else "--") + self.name.replace("_", "-")
        if isinstance(self.value, bool | None):
            return [flag]
        if isinstance(self.value, tuple):
            return [flag, *map(str, self.value)]
        # By itself, such a value would be taken for another flag.
        return [f"{flag}={self.value}"] if str(self.value).startswith("-") else [flag, str(self.value)]

    def as_flag(self) -> str:
        return " ".join(self.as_arguments())

    def as_key(self) -> str:
        if self.value is None:
            return self.name
        if isinstance(self.value, tuple):
            return f"{self.name}: [{', '.join(self.value)}]"
        return f"{self.name}: {str(self.value).lower() if isinstance(self.value, bool) else self.value}"


Word = str | Option
Words = tuple[Word, ...]
"""A message, in parts that are joined with nothing between them."""


def worded(words: Iterable[Word], *, in_config: bool = False) -> str:
    """The message, with each option as a flag, or as the key of a config."""
    spell = Option.as_key if in_config else Option.as_flag
    return "".join(spell(word) if isinstance(word, Option) else str(word) for word in words)


class FindingSummary(TypedDict):
    """A finding as `--json` prints it."""

    code: str
    level: Level
    message: str
    source: str | None
    place: str | None
    count: int | None
    option: str | None


@dataclass(frozen=True)
class Finding:
    code: str
    """What sort of finding it is. Unlike the words, a code stays the same from release to release."""
    words: Words
    """The cause, and the fix if one is known."""
    level: Level = "warning"
    place: str | None = None
    """The file and line of the first row that it is about."""
    count: int | None = None
    """How many rows, or other things, it is about."""
    source: str | None = None
    """The source of a mixture that it is about."""
    subjects: tuple[str, ...] = ()
    """What its message starts with, such as "source 'web'" or "index"."""
    in_config: bool = False
    """Whether its options were given in a config."""

    def __str__(self) -> str:
        many = f"{self.count:,} rows, such as " if (self.count or 0) > 1 else ""
        place = [many + self.place] if self.place else []
        return ": ".join([*self.subjects, *place, worded(self.words, in_config=self.in_config)])

    def summary(self) -> FindingSummary:
        return FindingSummary(
            code=self.code,
            level=self.level,
            message=str(self),
            source=self.source,
            place=self.place,
            count=self.count,
            option=next((word.name for word in self.words if isinstance(word, Option)), None),
        )


def warnings_in(findings: Iterable[Finding]) -> list[str]:
    return [str(finding) for finding in findings if finding.level == "warning"]


def warnings_of_source(findings: Iterable[Finding], source: str) -> list[str]:
    """The warnings that were given while a source of a mixture was read, without its name in front."""
    own = (each for each in findings if each.subjects and each.source == source)
    return warnings_in(replace(each, subjects=each.subjects[1:]) for each in own)


class CarriesFinding(Exception):
    """An exception whose message is a finding, so that `about` can say what it is about."""

    finding: Finding

    def __str__(self) -> str:
        return str(self.finding)


@dataclass(frozen=True)
class _Subject:
    name: str | None
    source: str | None
    in_config: bool

    def __call__(self, finding: Finding) -> Finding:
        return replace(
            finding,
            subjects=(self.name, *finding.subjects) if self.name else finding.subjects,
            source=self.source or finding.source,
            in_config=self.in_config or finding.in_config,
        )


@dataclass(frozen=True)
class _Collection:
    findings: list[Finding]
    shown: bool
    known: set[Finding] = field(default_factory=set)
    notes: Counter[tuple[str, Words]] = field(default_factory=Counter)


# The blocks that the running code is within, the innermost first. A finding passes outwards through them.
_blocks: ContextVar[tuple[_Subject | _Collection, ...]] = ContextVar("blocks", default=())


@contextmanager
def _within(block: _Subject | _Collection) -> Iterator[None]:
    token = _blocks.set((block, *_blocks.get()))
    try:
        yield
    finally:
        _blocks.reset(token)


@contextmanager
def about(name: str | None = None, *, source: str | None = None, in_config: bool = False) -> Iterator[None]:
    """Says what the findings and the error of this block are about: a source, or else `name`."""
    subject = _Subject(name or (source and f"source {source!r}"), source, in_config)
    try:
        with _within(subject):
            yield
    except CarriesFinding as error:
        error.finding = subject(error.finding)
        raise


@contextmanager
def collected(*, shown: bool = True) -> Iterator[list[Finding]]:
    """A list that gains the findings of this block, each once, however logging is set up.

    Unless they are `shown`, they go no further: neither to the log, nor to a list that is collected outside.
    """
    collection = _Collection([], shown)
    with _within(collection):
        yield collection.findings
    hidden = sum(max(count - _MOST_EQUAL_NOTES, 0) for count in collection.notes.values())
    if hidden:
        log.info(f"{hidden:,} notes like those above were left out")


def report(*findings: Finding) -> None:
    """Logs each finding, and adds it to the lists that are being collected."""
    for finding in findings:
        _pass_outwards(finding)


def announce(doing: str) -> None:
    """Logs what this run is doing, with what that is about. It is no finding, since another run may not."""
    _pass_outwards(Finding("", (doing,), "note"), collect=False)


def _pass_outwards(finding: Finding, *, collect: bool = True) -> None:
    outermost, is_new = None, True
    for block in _blocks.get():
        if isinstance(block, _Subject):
            finding = block(finding)
            continue
        outermost, is_new = block, finding not in block.known
        if is_new and collect:
            block.known.add(finding)
            block.findings.append(finding)
        if not block.shown:
            return
    if not is_new:
        return
    if outermost and finding.level == "note":
        # With 300 sources, the same note about each would bury the warnings.
        outermost.notes[finding.code, finding.words] += 1
        if outermost.notes[finding.code, finding.words] > _MOST_EQUAL_NOTES:
            return
    log.log(logging.INFO if finding.level == "note" else logging.WARNING, str(finding))


def warn(code: str, *words: Word, count: int | None = None, source: str | None = None) -> None:
    """Reports something that may make the result wrong, and that only the user can judge."""
    report(Finding(code, words, count=count and int(count), source=source))


def note(code: str, *words: Word, count: int | None = None, source: str | None = None) -> None:
    """Reports a choice that mixprep has made."""
    report(Finding(code, words, "note", count=count and int(count), source=source))
