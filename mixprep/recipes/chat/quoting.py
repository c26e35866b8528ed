"""Control tokens that a row's own text quotes, as against those that the template prints.

Each quoted token is hidden behind a stand-in while the template runs, so that the template can't act on it.
It is put back afterwards, and is then encoded as the characters that it is.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from mixprep.encoding.spec import TokenizerSpec
from mixprep.recipes.chat.answers import REASONING_TAG, call_tags, own_tags
from mixprep.recipes.chat.conversation import (
    SYSTEM_ROLES,
    Conversation,
    Message,
    Span,
    any_of,
    content_text,
    map_texts,
)
from mixprep.recipes.chat.tokens import Marked

# Letters and digits only, which no template escapes.
_STAND_IN = re.compile(r"mxq(\d+)qxm")
_RESULT_TAGS = re.compile(r"^\s*<tool_response>|</tool_response>\s*(?:<tool_response>|\Z)")
_pack = msgspec.msgpack.Encoder(enc_hook=str).encode


def restored(value: Any, quoted: Sequence[str]) -> Any:
    """A text, or messages, with the tokens that are `quoted` in place of their stand-ins."""
    if not quoted:
        return value
    return map_texts(value, lambda text: _STAND_IN.sub(lambda found: quoted[int(found[1])], text), keys=True)


class Quotes:
    def __init__(self, spec: TokenizerSpec, template_tags: Iterable[str], *, spares_tags: bool) -> None:
        """With `spares_tags`, the tags of reasoning, calls and results are real where they are in place."""
        self._spec, self._spares_tags, markers = spec, spares_tags, spec.markers
        self._markers = re.compile(any_of(markers))
        # A template takes what precedes `</think>` for reasoning, even if that is no token.
        self.tokens = {*markers, *filter(REASONING_TAG.fullmatch, template_tags)}
        self._any = re.compile(any_of(self.tokens))
        self._any_in_bytes = re.compile(self._any.pattern.encode())
        self._hidden = re.compile(f"{self._any.pattern}|{_STAND_IN.pattern}")

    def hidden(self, conversation: Conversation) -> Conversation:
        """The conversation with a stand-in for each token that it quotes. It is the same if there is none."""
        settings = [conversation.tools, conversation.variables]
        if not self._may_quote(conversation.messages, settings):
            return conversation
        quoted: list[str] = []

        def hide(text: str, real: Sequence[Span] = ()) -> str:
            def stand_in(found: re.Match[str]) -> str:
                if any(start <= found.start() < end for start, end in real):
                    return found[0]
                quoted.append(found[0])
                return f"mxq{len(quoted) - 1}qxm"

            return self._hidden.sub(stand_in, text)

        tools, variables = map_texts(settings, hide, keys=True)
        messages = []
        for before, message in pairwise([{}, *conversation.messages]):
            content = message.get("content")
            others = map_texts(message if content is None else message | {"content": ""}, hide, keys=True)
            if isinstance(content, str):
                content = hide(content, self._real(message, before))
            elif isinstance(content, list):
                real, texts = self._real(message, before), self._whole_in_parts(content)
                content = [
                    part | {"text": hide(text, [(a - at, b - at) for a, b in real])}
                    for part, text, at in zip(content, texts, accumulate([0, *map(len, texts)]), strict=False)
                ]
            else:
                content = map_texts(content, hide, keys=True)
            messages.append(others if content is None else others | {"content": content})
        if not quoted:
            return conversation
        return replace(conversation, messages=messages, tools=tools, variables=variables, quoted=quoted)

    def marked(self, text: str, spans: list[Span], quoted: Sequence[str]) -> Marked:
        """The render of a `hidden` conversation and its spans, with the quoted tokens put back."""
        stand_ins = list(_STAND_IN.finditer(text)) if quoted else []
        if not stand_ins:
            return Marked(text, spans)
        tokens, ends = [quoted[int(found[1])] for found in stand_ins], [found.end() for found in stand_ins]
        growth = [0, *accumulate(len(t) - len(found[0]) for t, found in zip(tokens, stand_ins, strict=True))]

        def moved(spans: Iterable[Span]) -> list[Span]:
            return [(a + growth[bisect_right(ends, a)], b + growth[bisect_right(ends, b)]) for a, b in spans]

        marked = Marked(restored(text, quoted), moved(spans))
        if any(map(self._markers.fullmatch, tokens)) and not self._spec.always_escapes:
            marked.controls = moved(found.span() for found in self._markers.finditer(text))
        return marked

    def _real(self, message: Message, before: Message) -> list[Span]:
        """The stretches of a message's content whose tokens are no quotes."""
        role, text = message["role"], content_text(message)
        if not self._spares_tags:
            return []
        if role == "assistant":
            return own_tags(text)
        real = [found.span() for found in self._any.finditer(text) if not self._markers.match(found[0])]
        if role in SYSTEM_ROLES:
            # Instructions on the form of reasoning and calls name their tags, as the template's own do.
            tags = (found for found in self._any.finditer(text) if found[0] not in self._spec.control_tokens)
            return [found.span() for found in tags]
        # Data that writes its calls out in tags has the results in tags too, often as the user's message.
        is_result = role == "tool" or (before.get("role") == "assistant" and call_tags(content_text(before)))
        if is_result and re.fullmatch(r"\s*<tool_response>.*</tool_response>\s*", text, re.DOTALL):
            real += [found.span() for found in _RESULT_TAGS.finditer(text)]
        return real

    def _whole_in_parts(self, parts: list[dict[str, Any]]) -> list[str]:
        """The texts of the parts. A token that would form across a border is moved into the first part."""
        text = "".join(part["text"] for part in parts)
        borders = [0, *accumulate(len(part["text"]) for part in parts)]
        for found in self._any.finditer(text):
            borders = [found.end() if found.start() < at < found.end() else at for at in borders]
        return [text[start:end] for start, end in pairwise(borders)]

    def _may_quote(self, messages: list[Message], settings: list[Any]) -> bool:
        """MessagePack holds every key and text as it is, so one search covers them all."""
        in_parts = [content_text(message) for message in messages if type(message.get("content")) is list]
        try:
            return self._any_in_bytes.search(_pack([messages, settings, in_parts])) is not None
        except (ValueError, OverflowError, TypeError):
            return True
