"""A short cut for plain chats, whose messages are each just a role and a text. It changes no result.

Chats with the same roles in the same order have one shape. A shape is rendered and masked once, by the usual
steps, with stand-ins for its texts, and each chat's texts are then put into that result. Any chat whose text
could make a difference, to the template or to a warning, is left to the usual steps.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, repeat
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from mixprep.dataset.side_columns import PlainText
from mixprep.ragged import Ints, Mask, offsets_of, sparse_positions
from mixprep.recipes.base import text_fault
from mixprep.recipes.chat.checks import PROMPT_ENDINGS
from mixprep.recipes.chat.conversation import SYSTEM_ROLES, Conversation, Dropped, Refusal, any_of
from mixprep.recipes.chat.example import Example
from mixprep.recipes.chat.masking import HOLE, hole
from mixprep.recipes.chat.plain_text import plain_text_by_roles
from mixprep.recipes.chat.rendering import Renderer, remembered
from mixprep.recipes.chat.tokens import Marked

if TYPE_CHECKING:
    from mixprep.recipes.chat.tracing import TemplateTracer

ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_OWN_NAMES = {role: role for role in ROLES}
# A shape costs about as much as this many chats do by the usual steps.
_FEWEST_CHATS = 4
# Markers and JSON source, which get warnings, start and end with brackets.
_OPENING, _CLOSING = ("<", "[", "{"), (">", "]", *PROMPT_ENDINGS)
# The bytes that a text must start or end with to be special there. Any beyond ASCII may be part of a space.
_SPACE_BYTES = [byte for byte in range(256) if byte > 127 or chr(byte).isspace()]
_MAY_OPEN = np.isin(np.arange(256), [*_SPACE_BYTES, *(mark.encode()[0] for mark in _OPENING)])
_MAY_CLOSE = np.isin(np.arange(256), [*_SPACE_BYTES, *(mark.encode()[-1] for mark in _CLOSING)])


@dataclass(frozen=True)
class _Shape:
    example: Example
    """The usual steps' result for the stand-ins."""
    searched: Set[str]
    """What the template looks for in a text."""
    markup: list[str]
    pieces: Callable[[list[str]], Sequence[str]]
    """Given a chat's texts and then `markup`, the pieces of its render in order."""
    border_bases: Ints
    border_terms: Ints
    """The borders of the trained spans are at `border_bases + lengths of the texts @ border_terms`."""
    plain_text: Callable[[list[str]], PlainText]


class PlainChats:
    def __init__(
        self,
        renderer: Renderer,
        render: Callable[[Example], Example],
        tags: Set[str],
        tools: list[Any] | None,
    ) -> None:
        """`render` is the usual steps, and `tags` are the strings that they treat specially in a text.

        Every chat has these `tools`.
        """
        self._tools = tools
        self._renderer, self._render, self._tags = renderer, render, frozenset(tags)
        self._shapes: dict[bytes, list[_Shape]] = {}

    def examples(
        self,
        chats: Sequence[Any],
        role_key: str = "role",
        content_key: str = "content",
        speakers: Mapping[str, str] = _OWN_NAMES,
        system: str | None = None,
    ) -> list[Example]:
        """A rendered example for each of `chats` that is plain, with its position among them, in no order.

        A chat that has no system message gets `system`.
        """
        lists = [chat if type(chat) is list else () for chat in chats]
        if system:
            opening = [{role_key: "system", content_key: system}]
            firsts = [chat[0].get(role_key) if chat and type(chat[0]) is dict else None for chat in lists]
            lists = [
                chat if speakers.get(str(first)) in (*SYSTEM_ROLES, None) else [*opening, *chat]
                for chat, first in zip(lists, firsts, strict=True)
            ]
        messages = [m if type(m) is dict and len(m) == 2 else {} for m in chain.from_iterable(lists)]
        texts = [text if type(text) is str else "" for text in map(dict.get, messages, repeat(content_key))]
        numbers = {name: ROLES.index(role) for name, role in speakers.items() if role in ROLES}
        names = map(str, map(dict.get, messages, repeat(role_key)))
        roles = bytes(map(numbers.get, names, repeat(len(ROLES))))
        starts = offsets_of(list(map(len, lists)))

        by_roles, borders = defaultdict(list), starts.tolist()
        for position, key in enumerate(map(roles.__getitem__, map(slice, borders, borders[1:]))):
            by_roles[key].append(position)
        groups = [
            (shape, np.array(positions))
            for key, positions in by_roles.items()
            if len(positions) >= _FEWEST_CHATS and key and len(ROLES) not in key
            for shape in remembered(self._shapes, key, partial(self._shape, key))
        ]
        if not groups:
            return []
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        special = _special_texts(texts, self._tags.union(*(shape.searched for shape, _ in groups)))
        is_plain = np.diff(offsets_of(special)[starts]) == 0
        examples: list[Example] = []
        for shape, positions in groups:
            plain = positions[is_plain[positions]]
            examples += self._filled(shape, plain.tolist(), starts[plain], texts, lengths)
        return examples

    @cached_property
    def _tracer(self) -> "TemplateTracer":
        from mixprep.recipes.chat.tracing import TemplateTracer

        return TemplateTracer(self._renderer.template, HOLE)

    def _shape(self, key: bytes) -> list[_Shape]:
        """The shape of chats with these roles, or none if they need the usual steps."""
        roles = [ROLES[number] for number in key]
        messages = [{"role": role, "content": hole(n)} for n, role in enumerate(roles)]
        try:
            example = self._render(Example(0, [Conversation(messages, tools=self._tools)]))
        except (Dropped, Refusal):
            return []
        searched = self._tracer.searched_for(
            example.rendered[0].messages, self._tools, self._renderer.variables
        )
        first = sum(role in SYSTEM_ROLES for role in roles)
        if searched is None or not set(roles[first:]).isdisjoint(SYSTEM_ROLES):
            return []
        text, borders = example.texts[0].text, np.array(example.texts[0].spans, np.int64).reshape(-1)
        bases, terms = borders.copy(), np.zeros((len(roles), len(borders)), np.int64)
        for match in HOLE.finditer(text):
            if int(match[1]) >= len(roles):
                return []
            is_after = borders >= match.end()
            bases[is_after] -= len(match[0])
            terms[int(match[1]), is_after] += 1
        parts = HOLE.split(text)
        pieces = itemgetter(*(int(part) if n % 2 else len(roles) + n // 2 for n, part in enumerate(parts)))
        plain_text = plain_text_by_roles(roles, self._tools)
        return [_Shape(example, searched, parts[::2], pieces, bases, terms, plain_text)]

    def _filled(
        self, shape: _Shape, positions: list[int], starts: Ints, texts: list[str], lengths: Ints
    ) -> Iterator[Example]:
        model, count = shape.example, len(shape.border_terms)
        borders = shape.border_bases + lengths[starts[:, None] + np.arange(count)] @ shape.border_terms
        spans: list[Any] = borders.reshape(len(positions), borders.shape[1] // 2, 2).tolist()
        pieces, markup, plain_text = shape.pieces, shape.markup, shape.plain_text
        for position, start, its_spans in zip(positions, starts.tolist(), spans, strict=True):
            own = texts[start : start + count]
            text = "".join(pieces(own + markup))
            if position == positions[0] and text != self._rendered(model, own):
                # The tracer should make this impossible, and one render for each batch and shape is cheap.
                return
            if text.isascii() or not text_fault(text):
                yield Example(
                    position,
                    (),
                    plain_text(own),
                    (Marked(text, its_spans),),
                    model.remarks,
                    model.turns_lost_text,
                )

    def _rendered(self, model: Example, texts: list[str]) -> str | None:
        messages = [
            m | {"content": text} for m, text in zip(model.conversations[0].messages, texts, strict=True)
        ]
        try:
            return self._renderer(Conversation(messages, tools=self._tools))[1]
        except Refusal:
            return None


def _special_texts(texts: list[str], tags: frozenset[str]) -> Mask:
    """Which texts are empty, start or end in a special way, or hold one of `tags`.

    A look at single bytes of all texts at once clears most of them, and only the others are searched.
    """
    encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
    # Two more bytes make it safe to look at the start of an empty last text, and past the last byte.
    codes, offsets = np.frombuffer(b"".join([*encoded, b"  "]), np.uint8), offsets_of(list(map(len, encoded)))
    special: Mask = offsets[:-1] == offsets[1:]
    doubtful = _MAY_OPEN[codes[offsets[:-1]]] | _MAY_CLOSE[codes[offsets[1:] - 1]]
    for number in np.flatnonzero(doubtful).tolist():
        text = texts[number]
        special[number] |= text.startswith(_OPENING) or text.endswith(_CLOSING) or text != text.strip()
    starts_tag, pattern = _tag_search(tags)
    for first in np.flatnonzero(starts_tag.any(axis=1)).tolist():
        places = sparse_positions(codes[:-2] == first)
        places = places[starts_tag[first, codes[places + 1]]]
        having = set((np.searchsorted(offsets, places, "right") - 1).tolist())
        special[[number for number in having if pattern.search(texts[number])]] = True
    return special


@lru_cache(maxsize=8)
def _tag_search(tags: frozenset[str]) -> tuple[Mask, re.Pattern[str]]:
    """For each two bytes, whether a tag may start with them, and a pattern for the tags."""
    starts_tag = np.zeros((256, 256), bool)
    for tag in tags:
        starts_tag[tuple(tag.encode("utf-8", "surrogatepass")[:2])] = True
    return starts_tag, re.compile(any_of(tags))
