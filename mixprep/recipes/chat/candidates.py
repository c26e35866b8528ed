"""A row's list of scored answers, and the choice of the best and the worst of them.

The answers are objects that hold their scores, as in UltraFeedback, or texts beside a list of scores, as in
OpenR1-Math.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from mixprep.errors import OptionError, suggest
from mixprep.findings import Option
from mixprep.inputs.options import fold, fold_paths
from mixprep.inputs.rows import RawRows, lookup
from mixprep.recipes.chat.answers import fault_of
from mixprep.recipes.chat.conversation import Dropped, Refusal
from mixprep.recipes.chat.messages import FlaggedMessage, MessageReader, present, structure
from mixprep.recipes.chat.responses import response_messages
from mixprep.recipes.forms import COLUMNS, as_label, looks_like_messages
from mixprep.recipes.options import RecipeOptions

Messages = list[FlaggedMessage]

LISTED, SCORE = "candidates", "score"
"""The roles of the column of answers, and of a column of scores beside it."""
BESIDE = {"finish_reasons": "finish_reason", "is_reasoning_complete": "finish_reason"}
BESIDE |= dict.fromkeys(COLUMNS["finish_reason"], "finish_reason")
BESIDE |= dict.fromkeys(COLUMNS["reasoning"], "reasoning")
"""The other columns that may list something of each answer, and the key of a message that each stands for."""

# `answer` comes last, since beside a longer text it is only the result that was taken from it.
_TEXT_KEYS = ("response", "completion", "output", "generation", "generated_text", "messages")
_LAST_TEXT_KEYS = ("solution", "answer")
_DIRECTION = re.compile(r"(.*?)(?:\s+(ASC|DESC))?", re.IGNORECASE | re.DOTALL)


class ScoredAnswers:
    def __init__(self, options: RecipeOptions, reader: MessageReader) -> None:
        found = _DIRECTION.fullmatch((options.score or SCORE).strip())
        assert options.candidates and found
        self._options, self._reader, self._score = options, reader, found[1]
        self._sign = -1 if (found[2] or "").upper() == "ASC" else 1
        self.roles = {LISTED: options.candidates, SCORE: self._score}
        self._text_keys = (*_TEXT_KEYS, *reader.keys["content"], *_LAST_TEXT_KEYS)
        self._other_keys = [
            key for kind in ("reasoning", "calls", "finish_reason") for key in reader.keys[kind]
        ]
        self._role_key, self._content_key = reader.keys["role"][0], reader.keys["content"][0]
        self._keys_among = lru_cache(maxsize=64)(self._find_keys)

    def check_first_rows(self, batch: RawRows) -> None:
        """A score whose name is misspelled would drop every row, and only the end of the run would tell."""
        keys = dict.fromkeys(key for answer in self._objects(batch) for key in answer)
        names = [*keys, *batch.names]
        if fold_paths(self._score).isdisjoint(map(fold, names)):
            raise OptionError(
                f"the first rows have no {self._score!r}, in {self.roles[LISTED]!r} or beside it. Name the "
                "answers' scores with ",
                Option("score", "FIELD"),
                f". {suggest(self._score, names)}",
            )

    def unread_keys(self, batch: RawRows) -> list[str]:
        """The keys of the answers that are neither their text nor their score, as COLUMN.KEY."""
        keys = {str(key) for key in set[str]().union(*self._objects(batch))}
        text_key, _ = self._find_keys(tuple(map(fold, keys)))
        known = {text_key, fold(self._score.partition(".")[0]), "role", "message", *self._other_keys}
        return [f"{self.roles[LISTED]}.{key}" for key in sorted(keys) if fold(key) not in known]

    def _objects(self, batch: RawRows) -> list[dict[str, Any]]:
        answers = []
        for cell in batch.column(self.roles[LISTED]):
            try:  # noqa: SIM105
                answers += _listed(cell)
            except Refusal:
                pass
        return [answer for answer in answers if type(answer) is dict]

    def choose(
        self, cells: Mapping[str, Any], read: Callable[[list[Any]], Messages], *, paired: bool
    ) -> tuple[list[Messages], set[str]]:
        """The best answer that isn't broken, then the worst if `paired`; and the roles that this took.

        `read` turns the items of one answer into messages. Of answers with equal scores, the first is taken.
        """
        answers, roles, name = _listed(cells.get(LISTED)), {LISTED}, self._score
        given = [each.get(name) or lookup(each, name) if type(each) is dict else None for each in answers]
        if SCORE in cells and all(score is None for score in given):
            given = structure(cells[SCORE], SCORE)
            if not isinstance(given, list) or len(given) != len(answers):
                raise Refusal(f"it must be a list with a score for each of the {len(answers)} answers", SCORE)
            roles.add(SCORE)
        beside = {}
        for role in filter(BESIDE.__contains__, cells):
            with suppress(Refusal):
                if isinstance(values := structure(cells[role], role), list) and len(values) == len(answers):
                    beside[role] = values
        scores = {n: self._sign * score for n, score in enumerate(map(_number, given)) if score is not None}

        def in_order(sign: int) -> Iterator[tuple[float, Messages]]:
            for n in sorted(scores, key=scores.__getitem__, reverse=sign < 0):
                if items := self._items(answers[n]):
                    if beside:
                        items[-1] |= self._said_beside(beside, n)
                    yield scores[n], read(items)

        faults = []
        for best, chosen in in_order(-1):  # noqa: B007
            if self._options.keep_broken or not (fault := _fault(chosen)):
                break
            faults.append(fault)
        else:
            if scores and not faults:
                self._refuse_textless(answers)
            raise Dropped(faults[0] if faults else "empty_answer" if scores or not answers else "no_score")
        roles.update(beside)
        if not paired:
            if best == 0 and self._sign == 1 and set(scores.values()) <= {0, 1}:
                raise Dropped("no_right_answer")
            return [chosen], roles
        worst, rejected = next(in_order(1))
        least = self._options.min_margin or 0
        # As floats, 0.3 - 0.1 is a little under 0.2.
        if best == worst or (best - worst < least and not math.isclose(best - worst, least)):
            raise Dropped("small_margin")
        return [chosen, rejected], roles

    def _items(self, answer: Any) -> list[dict[str, Any]]:
        """The messages of one answer, as a conversation would list them. There is none if it is null."""
        others = {}
        if isinstance(answer, dict):
            given = present(answer)
            text_key, other_keys = self._keys_among(tuple(given))
            for key in other_keys:
                others[key] = given[key]
            text = given[text_key] if text_key else "" if others else None
            answer = text if isinstance(text, str) else _response(given) or text
        if isinstance(answer, dict):
            answer = _response(answer) or [answer]
        elif answer is not None and not (isinstance(answer, list) and _is_turns(answer)):
            text = str(answer) if type(answer) in (int, float) else answer
            return [{self._role_key: "assistant", self._content_key: text, **others}]
        return [*answer[:-1], answer[-1] | others] if answer else []

    def _find_keys(self, keys: tuple[str, ...]) -> tuple[str | None, list[str]]:
        """Of an answer's keys, that of its text, and those that its message takes over."""
        text_key = next((key for key in self._text_keys if key in keys), None)
        return text_key, [key for key in self._other_keys if key in keys]

    def _said_beside(self, beside: Mapping[str, list[Any]], number: int) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for role in sorted(beside, reverse=True):
            value = beside[role][number]
            if role == "is_reasoning_complete":
                value = "incomplete" if as_label(value) is False else None
            if value is not None:
                keys.setdefault(self._reader.keys[BESIDE[role]][0], value)
        return keys

    @staticmethod
    def _refuse_textless(answers: list[Any]) -> None:
        """Answers that are all null were lost in sampling. Text under an unknown key is only unread."""
        texts = [
            key for each in answers if type(each) is dict for key, text in each.items() if type(text) is str
        ]
        if texts:
            fix = ("Name the key of their text with ", Option("message_keys", ("content=KEY",)), ".")
            raise Refusal(
                f"no answer has a known key. They have {', '.join(dict.fromkeys(texts))}", LISTED, fix
            )


def _listed(cell: Any) -> list[Any]:
    if isinstance(answers := structure(cell, LISTED), list):
        return answers
    if isinstance(answers, dict) and all(isinstance(values, list) for values in answers.values()):
        # A `Sequence` of objects in `datasets` is stored as an object of lists.
        return [dict(zip(answers, values, strict=True)) for values in zip_longest(*answers.values())]
    raise Refusal("it is missing or null" if answers is None else "it must be a list of answers", LISTED)


def _response(answer: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Names the column here, since a context manager around `choose` would slow every row."""
    try:
        return response_messages(answer)
    except Refusal as refusal:
        raise Refusal(str(refusal), LISTED, refusal.fix) from refusal


def _is_turns(items: list[Any]) -> bool:
    """Whether a list holds messages, and not the parts of one."""
    return all(isinstance(item, dict) for item in items) and any(looks_like_messages(item) for item in items)


def _number(score: Any) -> float | None:
    """Right and wrong are 1 and 0. A null, NaN or a text such as `N/A` is no score."""
    try:
        number = float(score)
    except (TypeError, ValueError, OverflowError):
        verdict = as_label(score)
        return None if verdict is None else float(verdict)
    return None if math.isnan(number) else number


def _fault(answer: Messages) -> str | None:
    turns = [flagged for flagged in answer if flagged.message["role"] == "assistant"]
    for flagged in turns:
        if flagged.trained and (fault := flagged.fault or fault_of(flagged.message)):
            return fault
    return None if turns else "empty_answer"
