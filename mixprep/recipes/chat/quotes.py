"""Control tokens that the data itself holds, as against those that the template prints."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from mixprep.recipes.chat.conversation import Conversation, Refusal, Span
from mixprep.recipes.chat.outline import any_of, map_texts


class Quotes:
    def __init__(self, control_tokens: Collection[str]) -> None:
        self._pattern = re.compile(any_of(token for token in control_tokens if token.strip()))

    def found_in(self, conversation: Conversation) -> bool:
        search = self._pattern.search
        for message in conversation.messages:
            content = message.get("content")
            if search(content) if len(message) == 2 and type(content) is str else self._holds(message):
                return True
        return conversation.tools is not None and self._holds(conversation.tools)

    def real_controls(
        self, conversation: Conversation, text: str, render: Callable[[Conversation], str]
    ) -> list[Span]:
        """The control tokens that are still in `text` when the quoted ones are blotted out."""
        messages, tools = map_texts([conversation.messages, conversation.tools], self._blot, keys=True)
        blotted = render(replace(conversation, messages=messages, tools=tools))
        matches = list(self._pattern.finditer(blotted))
        if len(blotted) != len(text) or any(not text.startswith(m[0], m.start()) for m in matches):
            raise Refusal(
                "the chat template acts on a control token that it quotes, which so can't be escaped. "
                "Use --special-text keep or drop"
            )
        return [match.span() for match in matches]

    def _blot(self, text: str) -> str:
        return self._pattern.sub(lambda match: "x" * len(match[0]), text)

    def _holds(self, value: Any) -> bool:
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list):
            return any(map(self._holds, value))
        return isinstance(value, str) and self._pattern.search(value) is not None
