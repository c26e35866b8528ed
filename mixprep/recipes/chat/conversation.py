"""The record types of the chat recipes."""

from dataclasses import dataclass, field, replace
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Dropped(Exception):
    """A sound row that is left out. The argument is the reason, as it is counted."""


class Refusal(Exception):
    """Why a row can't be prepared. `role` names its column, if that is not the conversation's own."""

    def __init__(self, cause: str, role: str | None = None) -> None:
        super().__init__(cause)
        self.role = role


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    """In the form that `apply_chat_template` takes."""
    role: str = "messages"
    """The column that it came from."""
    untrained: frozenset[int] = frozenset()
    """The positions of the assistant's messages that are only context."""
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    joinable: bool = False
    """Whether it is one prompt and one completion, both text, and so needs no template."""

    def exchanges(self) -> list[int]:
        """Where it could start instead: at each user message that follows an answer."""
        roles = [message["role"] for message in self.messages]
        return [n for n in range(1, len(roles)) if roles[n - 1 : n + 1] == ["assistant", "user"]]

    def starting_at(self, start: int) -> "Conversation":
        """The system messages before `start`, and all from there on."""
        kept = [n for n, message in enumerate(self.messages) if n >= start or message["role"] in SYSTEM_ROLES]
        untrained = frozenset(new for new, old in enumerate(kept) if old in self.untrained)
        return replace(self, messages=[self.messages[n] for n in kept], untrained=untrained)


@dataclass(slots=True)
class Rendered:
    text: str
    turns: list[tuple[tuple[int, ...], Span]]
    """Each stretch of `text` that the model would generate, after the positions of the messages in it."""
    turns_lost_text: int = 0
    lost_end_marker: bool = False
