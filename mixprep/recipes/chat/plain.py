"""A short cut for plain chats, which changes no result.

In a plain chat each message is just a role and a text, and the last may have reasoning too. Chats that differ
only in their texts have one shape. A shape is rendered and masked once, by the usual steps, with stand-ins
for its texts, and each chat's texts are then put into that result. Any chat whose text could make a
difference, to the template or to a warning, is left to the usual steps.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, compress, repeat
from operator import contains, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from mixprep.ragged import Ints, Mask, offsets_of
from mixprep.recipes.base import text_fault
from mixprep.recipes.chat.checks import PROMPT_ENDINGS
from mixprep.recipes.chat.conversation import (
    REASONING_KEYS,
    SYSTEM_ROLES,
    Conversation,
    Dropped,
    Refusal,
    any_of,
    map_texts,
)
from mixprep.recipes.chat.example import Example
from mixprep.recipes.chat.masking import HOLE, hole
from mixprep.recipes.chat.messages import Extras, MessageReader
from mixprep.recipes.chat.plain_text import plain_text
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


_Ending = tuple[tuple[str, str], ...]
"""The items of a last message that has reasoning, with stand-ins for its texts. Empty for any other."""


@dataclass(frozen=True)
class _Shape:
    example: Example
    """The usual steps' result for the stand-ins."""
    searched: Set[str]
    """What the template looks for in a text."""
    markup: list[str]
    pieces: Sequence[Callable[[list[str]], Sequence[str]]]
    """Given a chat's texts and then `markup`, the pieces of its render and of each part of its plain text."""
    border_bases: Ints
    border_terms: Ints
    """The borders of the trained spans are at `border_bases + lengths of the texts @ border_terms`."""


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
        self._shapes: dict[Hashable, list[_Shape]] = {}

    def examples(
        self, chats: Sequence[Any], reader: MessageReader | None = None, system: str | None = None
    ) -> list[Example]:
        """A rendered example for each of `chats` that is plain, with its position among them, in no order.

        Chats that are not parsed yet come with their `reader`. One that has no system message gets `system`.
        """
        role_key, content_key = reader.plain_keys(chats) if reader else ("role", "content")
        speakers = reader.plain_speakers if reader else _OWN_NAMES
        lists = [chat if type(chat) is list else [] for chat in chats]
        if system:
            opening = [{role_key: "system", content_key: system}]
            firsts = [chat[0].get(role_key) if chat and type(chat[0]) is dict else None for chat in lists]
            lists = [
                chat if speakers.get(str(first)) in (*SYSTEM_ROLES, None) else [*opening, *chat]
                for chat, first in zip(lists, firsts, strict=True)
            ]
        endings = _set_reasoning_apart(
            lists, role_key, content_key, reader.keys["reasoning"] if reader else REASONING_KEYS
        )
        messages = [m if type(m) is dict and len(m) == 2 else {} for m in chain.from_iterable(lists)]
        texts = [text if type(text) is str else "" for text in map(dict.get, messages, repeat(content_key))]
        numbers = {name: ROLES.index(role) for name, role in speakers.items() if role in ROLES}
        names = map(str, map(dict.get, messages, repeat(role_key)))
        roles = bytes(map(numbers.get, names, repeat(len(ROLES))))
        starts = offsets_of(list(map(len, lists)))

        alike, borders = defaultdict(list), starts.tolist()
        of_chats = map(roles.__getitem__, map(slice, borders, borders[1:]))
        for position, key in enumerate(zip(of_chats, endings, strict=True)):
            alike[key].append(position)
        groups = [
            (shape, np.array(positions))
            for (own, ending), positions in alike.items()
            if len(positions) >= _FEWEST_CHATS and own and len(ROLES) not in own
            for shape in remembered(
                self._shapes, (own, ending, ending and reader), partial(self._shape, own, ending, reader)
            )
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

    def _shape(self, key: bytes, ending: _Ending, reader: MessageReader | None) -> list[_Shape]:
        """The shape of chats whose texts have these roles, or none if they need the usual steps."""
        roles = [ROLES[number] for number in key]
        messages = [{"role": role, "content": hole(n)} for n, role in enumerate(roles)]
        if ending:
            messages[-2:] = [reader.read(dict(ending), Extras())[0].message if reader else dict(ending)]
        conversation = Conversation(messages, tools=self._tools)
        try:
            example = self._render(Example(0, [conversation]))
        except (Dropped, Refusal):
            return []
        searched = self._tracer.searched_for(
            example.rendered[0].messages, self._tools, self._renderer.variables
        )
        opening = sum(role in SYSTEM_ROLES for role in roles)
        if searched is None or not set(roles[opening:]).isdisjoint(SYSTEM_ROLES):
            return []
        text, borders = example.texts[0].text, np.array(example.texts[0].spans, np.int64).reshape(-1)
        markup: list[str] = []
        pieces = []
        for whole in (text, *plain_text([conversation])):
            parts = HOLE.split(whole)
            if any(int(number) >= len(roles) for number in parts[1::2]):
                return []
            first = len(roles) + len(markup)
            order = [int(part) if n % 2 else first + n // 2 for n, part in enumerate(parts)]
            # With one position, `itemgetter` would give the text itself, so an empty one follows.
            pieces.append(itemgetter(*order, first + len(parts[::2])))
            markup += [*parts[::2], ""]
        bases, terms = borders.copy(), np.zeros((len(roles), len(borders)), np.int64)
        for match in HOLE.finditer(text):
            is_after = borders >= match.end()
            bases[is_after] -= len(match[0])
            terms[int(match[1]), is_after] += 1
        return [_Shape(example, searched, markup, pieces, bases, terms)]

    def _filled(
        self, shape: _Shape, positions: list[int], starts: Ints, texts: list[str], lengths: Ints
    ) -> Iterator[Example]:
        model, count = shape.example, len(shape.border_terms)
        borders = shape.border_bases + lengths[starts[:, None] + np.arange(count)] @ shape.border_terms
        spans: list[Any] = borders.reshape(len(positions), borders.shape[1] // 2, 2).tolist()
        (render, prompt, rest, system), markup, join = shape.pieces, shape.markup, "".join
        for position, start, its_spans in zip(positions, starts.tolist(), spans, strict=True):
            own = texts[start : start + count] + markup
            text = join(render(own))
            if position == positions[0] and text != self._rendered(model, own):
                # The tracer should make this impossible, and one render for each batch and shape is cheap.
                return
            said = join(prompt(own)), join(rest(own)), join(system(own))
            yield Example(
                position, (), said, (Marked(text, its_spans),), model.remarks, model.turns_lost_text
            )

    def _rendered(self, model: Example, texts: list[str]) -> str | None:
        fill = partial(HOLE.sub, lambda found: texts[int(found[1])])
        messages = map_texts(model.conversations[0].messages, fill)
        try:
            return self._renderer(Conversation(messages, tools=self._tools))[1]
        except Refusal:
            return None


def _set_reasoning_apart(
    chats: list[list[Any]], role_key: str, content_key: str, reasoning_keys: Sequence[str]
) -> list[_Ending]:
    """Replaces each chat that ends with reasoning by one in which that is one more message, after the last.

    The space around the reasoning, which many APIs leave there, goes into the chat's ending.
    """
    endings: list[_Ending] = [()] * len(chats)
    for position, chat in enumerate(chats):
        if not chat or type(last := chat[-1]) is not dict or len(last) <= 2:
            continue
        keys = [key for key in reasoning_keys if key in last]
        if last.keys() != {role_key, content_key, *keys}:
            continue
        thought, role = last[keys[0]], str(last[role_key])
        if type(thought) is str and all(last[key] == thought for key in keys):
            core = thought.strip()
            start = len(thought) - len(thought.lstrip())
            stand_in = thought[:start] + hole(len(chat)) + thought[start + len(core) :]
            own = {role_key: role, content_key: hole(len(chat) - 1)}
            endings[position] = tuple([(key, own.get(key, stand_in)) for key in last])
            chats[position] = [*chat[:-1], *[own | {content_key: text} for text in (last[content_key], core)]]
    return endings


def _special_texts(texts: list[str], tags: frozenset[str]) -> Mask:
    """Which texts are empty, start or end in a special way, or hold one of `tags` or half a surrogate."""
    special = np.array(
        [
            not text
            or text.strip() != text
            or text.startswith(_OPENING)
            or text.endswith(_CLOSING)
            or not (text.isascii() or text_fault(text) is None)
            for text in texts
        ]
    )
    for first, search in _tag_searches(tags).items():
        # One character is found many times faster than a pattern, and most texts lack it.
        having = compress(range(len(texts)), map(contains, texts, repeat(first)))
        special[[number for number in having if search(texts[number])]] = True
    return special


@lru_cache(maxsize=8)
def _tag_searches(tags: frozenset[str]) -> dict[str, Callable[[str], object]]:
    """For each character that tags start with, a search for those tags.

    It looks at the next character first, since a tokenizer may have hundreds of tags that start with `<`.
    """
    searches: dict[str, Callable[[str], object]] = {}
    for first in {tag[:1] for tag in tags}:
        rests = [tag[1:] for tag in tags if tag[:1] == first]
        rest = f"(?={any_of({rest[0] for rest in rests})})(?:{any_of(rests)})" if all(rests) else ""
        searches[first] = re.compile(re.escape(first) + rest).search
    return searches
