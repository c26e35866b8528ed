"""Reads the turns off a row's own render, where the template puts each between a header and an end marker.

masking.py finds turns with two renders for each, and remembers the result for rows of the same shape. Agent
traces are seldom of one shape, but they are made of a few kinds of step. So each kind of step is first left to
masking.py, and rows are read here only once that has given the same turns for all their kinds.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mixprep.recipes.chat.answers import EMPTY_REASONING
from mixprep.recipes.chat.conversation import REASONING_KEYS, Message, Turns

_KEYS = {
    "assistant": frozenset(["role", "content", "tool_calls", *REASONING_KEYS]),
    "tool": frozenset(["role", "content", "name", "tool_call_id"]),
}
_OTHERS_KEYS = frozenset(["role", "content"])
_MOST_KINDS = 10_000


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
        self._prompt, self._closer, self._marker = prompt, closer, marker
        self._headers = re.compile(re.escape(header)) if header and closer else None
        self._confirmed: set[Hashable] = set()

    def is_confirmed(self, reading: Reading) -> bool:
        return self._confirmed.issuperset(reading.kinds)

    def learn(self, reading: Reading, is_right: bool) -> None:
        """After one wrong reading, it gives no other."""
        if not is_right:
            self._headers = None
        elif len(self._confirmed) < _MOST_KINDS:
            self._confirmed.update(reading.kinds)

    def read(self, messages: list[Message], tools: list[Any] | None, text: str, first: int) -> Reading | None:
        """None unless `text` is plainly made of these messages. Turns before `first` are only checked."""
        if self._headers is None:
            return None
        roles = [message["role"] for message in messages]
        answers = [position for position, role in enumerate(roles) if role == "assistant"]
        headers = [found.span() for found in self._headers.finditer(text)]
        if not answers or len(headers) != len(answers):
            return None
        opening = self._context(messages[: answers[0]], text, 0, headers[0][0])
        if not opening:
            return None
        reading = Reading([], set(), [(opening, bool(tools))])
        last_request = len(roles) - 1 - roles[::-1].index("user") if "user" in roles else -1
        steps = pairwise([*answers, len(messages)])
        for (position, following), ((at, start), (stop, _)) in zip(
            steps, pairwise([*headers, (len(text), 0)]), strict=True
        ):
            if is_prompted := text.startswith(self._prompt, at):
                start = at + len(self._prompt)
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
            markup = is_prompted, marker and marker[0], text.count(self._closer, end, stop)
            place = roles[position - 1], position < first, position < last_request, is_last, bool(tools)
            reading.kinds.append((answer, context, markup, place))
            if position < first:
                continue
            block = EMPTY_REASONING.match(text, start, end)
            if block and not EMPTY_REASONING.match(message["content"]):
                start = block.end()
                reading.empty_think.add(position)
            reading.turns.append(((position,), (start, end)))
        return reading

    def _context(self, messages: list[Message], text: str, at: int, end: int) -> tuple[Hashable, ...] | None:
        """The form of messages that are not the assistant's, or None unless they are in `text[at:end]`."""
        forms = []
        for message in messages:
            role, content = message["role"], message.get("content")
            if type(content) is not str or not _KEYS.get(role, _OTHERS_KEYS).issuperset(message):
                return None
            core = content.strip()
            if self._closer in core or (at := text.find(core, at, end)) < 0:
                return None
            at += len(core)
            forms.append((role, len(message), not core))
        return tuple(forms)


def _answer(message: Message, text: str, at: int, end: int, with_reasoning: bool) -> Hashable | None:
    """The form of an assistant's message, or None unless `text[at:end]` has its reasoning, text and calls."""
    content, reasoning = message.get("content"), message.get("reasoning_content", "")
    if type(content) is not str or not _KEYS["assistant"].issuperset(message):
        return None
    for key in REASONING_KEYS:
        if message.get(key, reasoning) != reasoning:
            return None
    texts = [reasoning.strip() if with_reasoning else "", content.strip()]
    form: list[Hashable] = [*message, not reasoning, not texts[0], not content, not texts[1]]
    types = set[type]()
    for call in message.get("tool_calls", ()):
        texts.append(call["function"]["name"])
        arguments = call["function"]["arguments"]
        types |= set(map(type, arguments.values())) if type(arguments) is dict else {bytes}
    for own in texts:
        if (at := text.find(own, at, end)) < 0:
            return None
        at += len(own)
    return *form, len(texts), frozenset(types)
