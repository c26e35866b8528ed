"""A conversation, as the parser gives it to the template, and the two ways in which a row is left out."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mixprep.findings import Words
from mixprep.recipes.accounting import Remark
from mixprep.recipes.forms import MESSAGE_KEYS

Message = dict[str, Any]
"""In the form that `apply_chat_template` takes."""
Span = tuple[int, int]

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = MESSAGE_KEYS["reasoning"]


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
    untrained_parts: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For a message of which only some text is context, the positions of those parts in its content."""
    answer_start: int | None = None
    """The position of the answer's first message, where the row sets an answer apart from its prompt."""
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    joinable: bool = False
    """Whether it is a prompt, a completion or both, each one text, and so needs no template."""
    remarks: Sequence[Remark] = ()
    """What the parser found in the row."""

    def is_only_messages(self) -> bool:
        return not (self.untrained or self.untrained_parts or self.tools or self.variables or self.remarks)

    def answers(self) -> list[int]:
        """The positions of the assistant's messages that may be trained."""
        return [
            position
            for position, message in enumerate(self.messages)
            if message["role"] == "assistant" and position not in self.untrained
        ]

    def exchanges(self) -> list[int]:
        """Where it could start instead: at each user message that follows an answer."""
        roles = [message["role"] for message in self.messages]
        return [n for n in range(1, len(roles)) if roles[n - 1 : n + 1] == ["assistant", "user"]]

    def starting_at(self, start: int) -> "Conversation":
        """The system messages before `start`, and all messages from there on."""
        kept = [n for n, message in enumerate(self.messages) if n >= start or message["role"] in SYSTEM_ROLES]
        moved = {old: new for new, old in enumerate(kept)}
        return replace(
            self,
            messages=[self.messages[old] for old in kept],
            untrained=frozenset(moved[old] for old in self.untrained if old in moved),
            untrained_parts={
                moved[old]: parts for old, parts in self.untrained_parts.items() if old in moved
            },
            answer_start=None if self.answer_start is None else moved.get(self.answer_start, 0),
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
