"""A conversation, as the parser gives it to the template, and the two ways in which a row is left out."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from mixprep.findings import Words
from mixprep.recipes.accounting import Remark
from mixprep.recipes.forms import MESSAGE_KEYS

Message = dict[str, Any]
"""In the form that `apply_chat_template` takes."""
Span = tuple[int, int]
Turns = list[tuple[tuple[int, ...], Span]]
"""Each stretch of text that the model would generate, after the positions of the messages in it."""
Part = tuple[Literal["content", "tool_calls"], int]
"""One text or one call of a message: its list, and its position there."""

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = MESSAGE_KEYS["reasoning"]
USUAL_KEYS = frozenset(["role", "content", "tool_calls", *REASONING_KEYS])


class Dropped(Exception):
    """A sound row that is left out. The argument is the reason, as it is counted."""

    role: str | None = None


class Refusal(Exception):
    """Why a row can't be prepared. `role` names its column, if that is not the conversation's own."""

    def __init__(self, cause: str, role: str | None = None, fix: Words = ()) -> None:
        super().__init__(cause)
        self.role, self.fix = role, fix


class TemplateRefusal(Refusal):
    """The row is sound, and the template leaves out a part of it."""


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    role: str = "messages"
    """The role of the column that it came from."""
    untrained: frozenset[int] = frozenset()
    """The positions of the assistant's messages that are only context."""
    untrained_parts: dict[int, tuple[Part, ...]] = field(default_factory=dict)
    """For a message of which only some is context, those parts."""
    faults: dict[int, str] = field(default_factory=dict)
    """Why a message is broken, where the parser knows it and the message itself doesn't show it."""
    prefill: bool = False
    """Whether it is a prompt whose last message the model is to go on with."""
    quoted: Sequence[str] = ()
    """The control tokens that it quotes, for which its texts have stand-ins."""
    answer_start: int | None = None
    """The position of the answer's first message, where the row sets an answer apart from its prompt."""
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    joinable: bool = False
    """Whether it is a prompt, a completion or both, each one text, and so needs no template."""
    remarks: Sequence[Remark] = ()
    """What the parser found in the row."""

    def is_only_messages(self) -> bool:
        """Whether it is nothing but its messages and its tools."""
        has_marks = self.untrained or self.untrained_parts or self.faults
        return not (has_marks or self.variables or self.remarks)

    def answers(self) -> list[int]:
        """The positions of the assistant's messages that may be trained."""
        return [
            position
            for position, message in enumerate(self.messages)
            if message["role"] == "assistant" and position not in self.untrained
        ]

    def oldest_turns(self, end: int | None = None) -> list[range]:
        """The stretches of messages before `end` that it can do without, in the order in which they go.

        The first request always stays, since it may be an agent's task. Its answer goes last, so that the
        speakers still take turns. A step, which is a call with its results, goes as a whole.
        """
        roles = [message["role"] for message in self.messages[:end]]
        follows = list(enumerate(pairwise(roles), 1))
        requests = [n for n, (before, role) in follows if role == "user" and before in ("assistant", "tool")]
        turns = [n for n, (before, role) in follows if role == "assistant" and before != "assistant"]
        if not turns:
            return []
        last_turns = [n for n in turns if not requests or n > requests[-1]]
        # The latest step stays, since the answer rests on its result.
        last_steps = list(map(range, last_turns, last_turns[1:]))[:-1]
        if not requests or requests[0] < turns[0]:
            return [*map(range, requests[1:], requests[2:]), *last_steps]
        first_answer = max(n for n in turns if n < requests[0])
        first_steps, answer = range(turns[0], first_answer), range(first_answer, requests[0])
        return [*filter(None, [first_steps]), *map(range, requests, requests[1:]), *last_steps, answer]

    def last_turns(self) -> list[range]:
        """The exchanges at its end that it can do without, the last first.

        The first exchange that is trained can lose only its last steps, since an agent's trace has no other.
        """
        roles, first = [message["role"] for message in self.messages], min(self.answers(), default=0)
        ends = [n for n in range(first + 1, len(roles)) if roles[n - 1] == "assistant" != roles[n]]
        whole = next((n for n in ends if roles[n] != "tool"), len(roles))
        ends = [n for n in ends if n < whole or roles[n] != "tool"]
        return list(map(range, ends, [*ends[1:], len(roles)]))[::-1]

    def without(self, positions: Collection[int]) -> "Conversation":
        """Less those messages, but for system messages before the last one that stays.

        An answer that loses its steps is only context.
        """
        roles = [message["role"] for message in self.messages]
        end = max(set(range(len(roles))).difference(positions)) + 1
        kept = [n for n in range(end) if n not in positions or roles[n] in SYSTEM_ROLES]
        untrained = self.untrained.union(
            n
            for before, n in pairwise(kept)
            if (roles[before], roles[n - 1], roles[n]) == ("user", "tool", "assistant")
            and not self.messages[n].get("tool_calls")
        )
        moved, start = {old: new for new, old in enumerate(kept)}, self.answer_start
        return replace(
            self,
            messages=[self.messages[old] for old in kept],
            untrained=frozenset(moved[old] for old in untrained if old in moved),
            untrained_parts={
                moved[old]: parts for old, parts in self.untrained_parts.items() if old in moved
            },
            answer_start=None if start is None or start >= end else bisect_left(kept, start),
        )

    def answering_at(self, start: int, end: int | None = None) -> "Conversation":
        """The messages before `end`, of which those before `start` are the prompt and so are not trained."""
        untrained = self.untrained.union(range(start))
        return replace(self, messages=self.messages[:end], untrained=untrained, answer_start=start)


def content_text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content) if isinstance(content, list) else str(content)


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts` that matches."""
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)"


def map_texts(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    """A copy of JSON-like data in which each string is changed."""
    if isinstance(value, dict):
        return {
            map_texts(key, change) if keys else key: map_texts(item, change, keys=keys)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [map_texts(item, change, keys=keys) for item in value]
    return change(value) if isinstance(value, str) else value
