"""A conversation with numbered holes in place of its text.

Turns are found in the render of the outline, so nothing that a message says or quotes can move them, and
all conversations with one outline share the work.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from mixprep.recipes.chat.conversation import REASONING_KEYS, Message

# Letters and digits only, which no template escapes.
HOLE = re.compile(r"mxp(\d+)pxm")
_FILLED = re.compile(r"mxp\d+pxm(.*?)mxpendpxm", re.DOTALL)


@cache
def hole(number: int) -> str:
    return f"mxp{number}pxm"


def holes_in(value: Any) -> set[str]:
    return {match[0] for match in HOLE.finditer(str(value))}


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


def printed_texts(render: str) -> list[str]:
    """What the template made of each hole's text, in the render of a `filled` outline."""
    return _FILLED.findall(render)


class Outline:
    """What a template may act on stays in place: roles, structure, keywords and the space around text."""

    __slots__ = ("_filled", "_keywords", "messages", "texts")

    def __init__(
        self, messages: list[Message], keywords: re.Pattern[str], *, blanks: bool = True, filled: bool = False
    ) -> None:
        """With `blanks`, a message that ends in no text gets a hole there all the same, to be found by.
        With `filled`, each hole is followed by its text and an end mark."""
        self._keywords, self._filled = keywords, filled
        self.texts: list[str] = []
        self.messages = [self._message(message, blanks) for message in messages]

    def _message(self, message: Message, blanks: bool) -> Message:
        content = message.get("content")
        if len(message) == 2 and type(content) is str:
            return {"role": message["role"], "content": self._text(content, blanks)}
        outline = dict(message)
        # One text under several names is one hole.
        thoughts = {key: message[key] for key in REASONING_KEYS if key in message}
        outlined = {text: self._text(text) for text in dict.fromkeys(thoughts.values())}
        outline.update({key: outlined[text] for key, text in thoughts.items()})
        if isinstance(content, str):
            outline["content"] = self._text(content, blanks and not message.get("tool_calls"))
        elif isinstance(content, list):
            outline["content"] = [part | {"text": self._text(part["text"])} for part in content]
        elif content is not None:
            outline["content"] = map_texts(content, self._text)
        if "tool_calls" in message:
            outline["tool_calls"] = [
                call | {"function": map_texts(call["function"], self._text)} for call in message["tool_calls"]
            ]
        return outline

    def _text(self, text: str, blanks: bool = False) -> str:
        if self._keywords.search(text) is None:
            return self._stretch(text, blanks)
        pieces = self._keywords.split(text)
        pieces[:-1:2] = [self._stretch(piece, False) for piece in pieces[:-1:2]]
        return "".join(pieces[:-1]) + self._stretch(pieces[-1], blanks)

    def _stretch(self, text: str, blanks: bool) -> str:
        core = text.strip()
        if not core and not blanks:
            return text
        mark = hole(len(self.texts))
        self.texts.append(core)
        if self._filled:
            mark += core + "mxpendpxm"
        if len(core) == len(text):
            return mark
        start = len(text) - len(text.lstrip())
        return text[:start] + mark + text[start + len(core) :]
