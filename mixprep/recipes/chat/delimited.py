"""Reads the turns off a row's own render, where the template puts each between a header and an end marker.

masking.py finds turns with two renders for each, and remembers the result for rows of the same shape. Agent
traces are seldom of one shape, but they are made of a few kinds of step. So each kind of step is first left
to masking.py, and rows are read here only once that has given the same turns for all their kinds.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from mixprep.recipes.chat.answers import EMPTY_REASONING
from mixprep.recipes.chat.conversation import REASONING_KEYS, USUAL_KEYS, Message, Turns, content_text

_RESULT_KEYS = frozenset(["role", "content", "name", "tool_call_id"])
_OTHERS_KEYS = frozenset(["role", "content"])
_MOST_KINDS = 10_000
_SOUGHT_CHARACTERS = 40


@dataclass(slots=True)
class Reading:
    """The turns of a render that holds every text of its messages, each in its place."""

    turns: Turns
    empty_think: set[int]
    """The messages whose turns start after an empty think block of the template's."""
    kinds: list[Hashable]
    """For the opening and for each step, all that may decide how it is printed."""


class DelimitedTurns:
    def __init__(self, header: str, prompt: str, closer: str, marker: re.Pattern[str]) -> None:
        """A turn follows `header`, or all of `prompt` if that is there, and runs through `closer`."""
        self._header, self._prompt, self._closer, self._marker = header, prompt, closer, marker
        self._confirmed: set[Hashable] = set()
        self._doubted: set[Hashable] = set()

    def is_confirmed(self, reading: Reading) -> bool:
        return self._confirmed.issuperset(reading.kinds)

    def learn(self, reading: Reading, is_right: bool) -> None:
        """A kind that was new in a wrong reading is never confirmed."""
        if len(self._confirmed) + len(self._doubted) < _MOST_KINDS:
            new = set(reading.kinds) - self._confirmed - self._doubted
            (self._confirmed if is_right else self._doubted).update(new)

    def read(self, messages: list[Message], tools: list[Any] | None, text: str, first: int) -> Reading | None:
        """None unless `text` is plainly made of these messages. Turns before `first` are only checked."""
        if not (self._header and self._closer):
            return None
        roles = [message["role"] for message in messages]
        answers = [position for position, role in enumerate(roles) if role == "assistant"]
        headers, at = [], -1
        while (at := text.find(self._header, at + 1)) >= 0:
            headers.append(at)
        if not answers or len(headers) != len(answers):
            return None
        opening = self._context(messages[: answers[0]], text, 0, headers[0])
        if not opening:
            return None
        reading = Reading([], set(), [(opening, bool(tools))])
        last_request = len(roles) - 1 - roles[::-1].index("user") if "user" in roles else -1
        steps = zip(answers, [*answers[1:], len(messages)], headers, [*headers[1:], len(text)], strict=True)
        for position, following, at, stop in steps:
            is_prompted = text.startswith(self._prompt, at)
            start = at + len(self._prompt if is_prompted else self._header)
            if (end := text.find(self._closer, start, stop)) < 0:
                return None
            message, is_last = messages[position], following == len(messages)
            # Templates drop the reasoning of a turn that is only history, as they do in use.
            answer = _answer(message, text, start, end, with_reasoning=position >= first)
            end += len(self._closer)
            context = self._context(messages[position + 1 : following], text, end, stop)
            if answer is None or context is None or not (context or is_last):
                return None
            marker = self._marker.match(text, start)
            block = EMPTY_REASONING.match(text, start, end) if position >= first else None
            if block and (
                message.get("reasoning_content", "").strip() or EMPTY_REASONING.match(content_text(message))
            ):
                # The block may be the message's own text.
                return None
            markup = is_prompted, marker and marker[0], bool(block), text.count(self._closer, end, stop)
            place = roles[position - 1], position < first, position < last_request, is_last, bool(tools)
            reading.kinds.append((answer, context, markup, place))
            if block:
                reading.empty_think.add(position)
            if position >= first:
                reading.turns.append(((position,), (block.end() if block else start, end)))
        return reading

    def _context(self, messages: list[Message], text: str, at: int, end: int) -> tuple[Hashable, ...] | None:
        """The form of messages that are not the assistant's, or None unless they are in `text[at:end]`."""
        forms: list[Any] = []
        for message in messages:
            role, texts = message["role"], _texts_of(message)
            if texts is None or not (_RESULT_KEYS if role == "tool" else _OTHERS_KEYS).issuperset(message):
                return None
            for own in texts:
                if self._closer in own or (at := _end_of(own, text, at, end)) < 0:
                    return None
            forms.append((role, *message, type(message.get("content")), *map(bool, texts)))
        return tuple(forms)


def _answer(message: Message, text: str, at: int, end: int, with_reasoning: bool) -> tuple[Any, ...] | None:
    """The form of an assistant's message, or None unless `text[at:end]` has its reasoning, text and calls."""
    content, reasoning = message.get("content"), message.get("reasoning_content", "")
    texts = _texts_of(message)
    if texts is None or not USUAL_KEYS.issuperset(message):
        return None
    for key in REASONING_KEYS:
        if message.get(key, reasoning) != reasoning:
            return None
    texts.insert(0, reasoning.strip() if with_reasoning else "")
    types: set[type] = set()
    for call in message.get("tool_calls", ()):
        texts.append(call["function"]["name"].strip())
        arguments = call["function"]["arguments"]
        types.update(map(type, arguments.values()) if type(arguments) is dict else [bytes])
    for own in texts:
        if own and (at := _end_of(own, text, at, end)) < 0:
            return None
    return *message, type(content), bool(content), bool(reasoning), *map(bool, texts), frozenset(types)


def _texts_of(message: Message) -> list[str] | None:
    """Those of its content, less the spaces that a template may trim. None if the content is an object."""
    content = message.get("content", [])
    if type(content) is str:
        return [content.strip()]
    return [part["text"].strip() for part in content] if type(content) is list else None


def _end_of(own: str, text: str, at: int, end: int) -> int:
    """Where `own` first ends in `text[at:end]`, or -1. Its start is much quicker to search for."""
    found = text.find(own[:_SOUGHT_CHARACTERS], at, end)
    if found >= 0 and not text.startswith(own, found, end):
        found = text.find(own, found, end)
    return found + len(own) if found >= 0 else -1
