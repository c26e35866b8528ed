"""Which text of a chat is trained.

The rule: train what the model would generate. A turn starts where the template's generation prompt ends,
and runs through the marker that ends it. No step depends on a template's name, or on a message's words.

1. `Outline` puts a numbered hole in place of each text, so repeated or quoted text can't mislead a search.
2. `TurnFinder` renders the outline up to each turn, and compares that with the render of the whole.
3. `TurnLayout` puts the text back, and requires exactly the template's render of the real row.
4. `Masker` chooses among the turns, by `train_on` and by the weights that the row gives its messages.

Steps 1 and 2 depend only on a conversation's shape, so `TurnLocator` does them once for each shape. It
does steps 1 to 3 only for the first rows with each kind of step, where delimited.py can read the others.
The result is spans of characters, which tokens.py turns into labels.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal

from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.recipes.accounting import MAP
from mixprep.recipes.chat.answers import EMPTY_REASONING
from mixprep.recipes.chat.conversation import (
    REASONING_KEYS,
    SYSTEM_ROLES,
    USUAL_KEYS,
    Conversation,
    Dropped,
    Message,
    Refusal,
    Span,
    TemplateRefusal,
    Turns,
    any_of,
    content_text,
    map_texts,
)
from mixprep.recipes.chat.delimited import DelimitedTurns, Reading
from mixprep.recipes.chat.rendering import Printer, Render, Renderer, remembered

LostText = Literal["reasoning", "text"]

# Letters and digits only, which no template escapes.
HOLE = re.compile(r"mxp(\d+)pxm")
_FILLED = re.compile(r"mxp\d+pxm(.*?)mxpendpxm", re.DOTALL)
_SPACES = re.compile(r"\s*")
_OTHER_TEMPLATE = ("Give a template that takes it, with ", Option("chat_template"), ".")
# Keys whose text some templates print as it is.
_PRINTED_KEYS = ("function_calls", "functions", "tools")


@dataclass(frozen=True)
class Omissions:
    """What a template leaves out of a conversation that it still prints usably."""

    lost: dict[int, LostText] = field(default_factory=dict)
    """What is missing of each message, by position."""
    keys: dict[str, Any] = field(default_factory=dict)
    """The keys of messages that make no difference to the text, each with a value that it has."""
    empty_think: frozenset[int] = frozenset()
    """The messages to which the template adds an empty think block. Their turns start after it."""


@dataclass(slots=True)
class Rendered:
    messages: list[Message]
    """As the template took them."""
    text: str
    turns: Turns
    omissions: Omissions
    lost_end_marker: bool = False


class Masker:
    """Renders conversations, and says which spans of the text to train."""

    def __init__(self, printer: Printer, spec: TokenizerSpec, train_on: str) -> None:
        """Raises OptionError if the template's turns are needed, and unclear even in a plain conversation."""
        self._printer, self._train_on = printer, train_on
        self._finds_turns = train_on != "all" and not printer.generation_prompt
        self._markup = Markup(spec.added_tokens, spec.special_tokens.get("eos_token"))
        self._locators: dict[Renderer, TurnLocator] = {}
        self._latest: tuple[Conversation, _Printed] | None = None
        if printer.default and self._finds_turns:
            try:
                _ = self.locator(printer.default).delimiters
            except Refusal as refusal:
                raise OptionError(
                    "The assistant's turns can't be established in this chat template: "
                    f"{str(refusal).removesuffix('.')}. "
                    "Give another with ",
                    Option("chat_template"),
                    ", or train on all tokens with ",
                    Option("train_on", "all"),
                    ".",
                ) from refusal

    def pieces(self, conversation: Conversation, hopeless: int) -> list[range]:
        """The messages that each row of the conversation trains. There is none if it is one row as it stands.

        Each row also has all earlier messages, as context. A row ends where the template would otherwise drop
        some of its text, such as its reasoning. From the message `hopeless` on, no row will fit, so each turn
        is given one without looking.
        """
        answers, size = self.trained_messages(conversation), len(conversation.messages)
        if not answers or self._train_on in ("assistant", "all") or self._printer.joins(conversation):
            return []
        ends = [position + 1 for position in answers]
        if self._train_on != "each":
            locator = self.locator(self._printer.renderer(conversation))
            if not locator.may_lose_text(conversation.messages):
                return []
            ends = locator.ends_of_rows(self._printed(conversation), ends, hopeless)
            if ends == [size]:
                return []
        return list(
            map(range, [answers[0], *(answers[bisect_left(answers, end)] for end in ends[:-1])], ends)
        )

    def render(self, conversation: Conversation) -> Rendered:
        """The conversation's text and the assistant's turns. Raises Refusal if those are unclear."""
        if self._printer.joins(conversation):
            return _joined(conversation.messages)
        printed = self._printed(conversation)
        return printed.locator.locate(printed)

    def _printed(self, conversation: Conversation) -> "_Printed":
        """The latest is kept, so that a row which `pieces` leaves whole is rendered only once."""
        if self._latest is None or self._latest[0] is not conversation:
            renderer = self._printer.renderer(conversation)
            if conversation.prefill:
                messages, text = renderer.continued(conversation)
            else:
                messages, text = renderer(conversation, self._printer.generation_prompt)
            # Finding a turn takes two renders, so those that are only history are passed over.
            first = min(conversation.answers(), default=0) if conversation.untrained else 0
            locator, tools = self.locator(renderer), conversation.tools
            reading = locator.delimited.read(messages, tools, text, first) if self._finds_turns else None
            is_sure = reading is not None and locator.delimited.is_confirmed(reading)
            self._latest = conversation, _Printed(locator, messages, tools, text, first, reading, is_sure)
        return self._latest[1]

    def trained_messages(self, conversation: Conversation) -> list[int]:
        """The positions of the assistant's messages that are trained."""
        if self._printer.generation_prompt:
            return []
        if self._train_on == "all":
            return replace(conversation, untrained=frozenset()).answers()
        if self._train_on == "last":
            last = replace(conversation, untrained=frozenset()).answers()[-1:]
            return [position for position in last if position not in conversation.untrained]
        return conversation.answers()

    def trained_spans(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        """The spans of `rendered.text` to train, in order. Raises Dropped if there is none."""
        if self._train_on == "all":
            return [(0, len(rendered.text))]
        turns, untrained = rendered.turns, conversation.untrained
        if self._train_on == "last":
            turns = [turn for turn in turns if turn[0] == turns[-1][0]]
        if untrained:
            if any(0 < len(untrained.intersection(messages)) < len(messages) for messages, _ in turns):
                raise Refusal("the chat template makes one turn of messages whose weights differ")
            turns = [turn for turn in turns if turn[0][0] not in untrained]
        if not turns:
            raise Dropped("nothing_to_train")
        spans = [span for _, span in turns]
        for position, parts in conversation.untrained_parts.items():
            locator = self.locator(self._printer.renderer(conversation))
            for key, number in parts if position not in untrained else ():
                if key == "content":
                    spans = _without(
                        spans, locator.span_of_part(conversation, position, number, rendered.text)
                    )
                else:
                    spans = _without(spans, self._span_of_call(conversation, position, number, rendered))
        return spans

    def _span_of_call(
        self, conversation: Conversation, position: int, number: int, rendered: Rendered
    ) -> Span:
        """Where a call is in its turn: what the message gains by it, after what it gains by earlier calls."""
        *earlier, message = conversation.messages[: position + 1]
        texts = []
        for count in range(number + 2):
            calls = message["tool_calls"][:count]
            shorter = message | {"tool_calls": calls} if calls else _without_key(message, "tool_calls")
            texts.append(self._printer.text(replace(conversation, messages=[*earlier, shorter])))
        start = end = next(span for messages, span in rendered.turns if position in messages)[0]
        for before, after in pairwise(texts):
            gained = self._markup.gained(before, after)
            start = rendered.text.find(gained, end)
            if start < 0:
                raise Refusal(
                    f"the chat template rewrites message {position + 1}, so its call can't be masked"
                )
            end = start + len(gained)
        return start, end

    def answer_span(self, conversation: Conversation, rendered: Rendered) -> Span:
        """For a side of a pair: everything from the start of its first turn that is not prompt."""
        for messages, (start, _) in rendered.turns:
            if messages[-1] not in conversation.untrained:
                return start, len(rendered.text)
        raise Dropped("nothing_to_train")

    def locator(self, renderer: Renderer) -> "TurnLocator":
        return remembered(
            self._locators, renderer, lambda: TurnLocator(renderer, self._markup, self._finds_turns)
        )


def _joined(messages: list[Message]) -> Rendered:
    """With no template, a prompt and its completion are put end to end."""
    text, last = "".join(message["content"] for message in messages), len(messages) - 1
    turns: Turns = [((last,), (len(text) - len(messages[last]["content"]), len(text)))]
    lost: dict[int, LostText] = {last: "reasoning"} if "reasoning_content" in messages[last] else {}
    return Rendered(messages, text, turns, Omissions(lost))


def _without(spans: list[Span], gap: Span) -> list[Span]:
    pieces = [piece for a, b in spans for piece in ((a, min(b, gap[0])), (max(a, gap[1]), b))]
    return [(start, end) for start, end in pieces if start < end]


@dataclass(slots=True)
class _Printed:
    """A row's render, before its turns are established."""

    locator: "TurnLocator"
    messages: list[Message]
    tools: list[Any] | None
    text: str
    first: int
    """No turn before this message is wanted."""
    reading: Reading | None
    is_sure: bool
    """Whether there is a reading that needs no confirming."""


class TurnLocator:
    """Finds the turns in the renders of one `Renderer`, and remembers the layout of each shape of row."""

    def __init__(self, renderer: Renderer, markup: "Markup", finds_turns: bool) -> None:
        """Without `finds_turns` it finds none, and still checks that no message is left out."""
        self._renderer, self._markup, self._finds_turns = renderer, markup, finds_turns
        self._layouts: dict[Hashable, TurnLayout] = {}
        self._row_ends: dict[Hashable, list[int]] = {}

    @cached_property
    def delimiters(self) -> "TurnDelimiters":
        adapter = self._renderer.adapter
        return _learn_delimiters(adapter.render, self._markup, adapter.opening)

    @cached_property
    def tags(self) -> set[str]:
        """The tags that the template looks for, and those of its generation prompt."""
        prompted = self._markup.marker.findall(self.delimiters.prompt) if self._finds_turns else []
        return self._renderer.template.keywords | {tag.strip() for tag in prompted}

    @cached_property
    def _keywords(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self.tags)})")

    @cached_property
    def delimited(self) -> DelimitedTurns:
        found = self.delimiters
        return DelimitedTurns(found.header, found.prompt, found.closer, self._markup.marker)

    def locate(self, row: _Printed) -> Rendered:
        """The turns in the row's render. Any before its `first` may be left out."""
        if row.reading is None:
            return self._by_outline(row)
        omissions = Omissions(empty_think=frozenset(row.reading.empty_think))
        read = Rendered(row.messages, row.text, row.reading.turns, omissions, self._is_unended(row.messages))
        if row.is_sure:
            return read
        found = self._by_outline(row)
        lost = {n: what for n, what in found.omissions.lost.items() if n >= row.first or what != "reasoning"}
        self.delimited.learn(
            row.reading, read == replace(found, omissions=replace(found.omissions, lost=lost))
        )
        return found

    def _by_outline(self, row: _Printed) -> Rendered:
        try:
            return self._locate(row.messages, row.tools, row.text, row.first, blanks=True)
        except Refusal as refusal:
            # A template may print an empty message in another way than one with text.
            try:
                return self._locate(row.messages, row.tools, row.text, row.first, blanks=False)
            except Refusal:
                raise refusal from None

    def may_lose_text(self, messages: list[Message]) -> bool:
        """Templates drop only the reasoning of earlier turns, and text beside a call."""
        earlier = (message for message in messages[:-1] if message["role"] == "assistant")
        return any(len(message) > 2 or self._keywords.search(content_text(message)) for message in earlier)

    def ends_of_rows(self, row: _Printed, ends: list[int], hopeless: int) -> list[int]:
        """Those of the turns' `ends` after which the template drops text, and the end of the last row."""
        size, tools = len(row.messages), row.tools
        if row.is_sure and not row.first:
            return [size]
        outline = Outline(row.messages, self._keywords, blanks=False)

        @cache
        def printed(end: int) -> set[str]:
            try:
                return holes_in(self._renderer.render(outline.messages[:end], tools))
            except Refusal:
                return set()

        def find() -> list[int]:
            found: list[int] = []
            for end, further in pairwise([*ends, size]) if len(printed(size)) < len(outline.texts) else ():
                if (found and end > hopeless) or printed(end) - printed(further):
                    found.append(end)
            return found if found[-1:] == ends[-1:] else [*found, size]

        return remembered(self._row_ends, repr((outline.messages, tools, ends, hopeless)), find)

    def span_of_part(self, conversation: Conversation, position: int, part: int, text: str) -> Span:
        """Where one part of a message's content is in `text`. It is found by rendering it between marks."""
        messages = list(conversation.messages)
        parts = list(messages[position]["content"])
        own = parts[part]["text"]
        marked = Outline([{"role": "", "content": own}], self._keywords, blanks=False, filled=True)
        parts[part] = parts[part] | {"text": marked.messages[0]["content"]}
        messages[position] = messages[position] | {"content": parts}
        pieces = _FILLED.split(self._renderer(replace(conversation, messages=messages))[1])
        if "".join(pieces) != text:
            raise Refusal(
                f"the chat template rewrites message {position + 1}, so a part of it can't be masked"
            )
        if len(pieces) == 1:
            return 0, 0
        # The spaces and tags at the ends of the part are outside the marks.
        before, *_, after = _FILLED.split(marked.messages[0]["content"])
        start = len(pieces[0].removesuffix(before))
        return start, len(text) - len(pieces[-1].removeprefix(after))

    def _locate(
        self, messages: list[Message], tools: list[Any] | None, text: str, first: int, blanks: bool
    ) -> Rendered:
        outline = Outline(messages, self._keywords, blanks=blanks)
        texts = outline.texts
        blank = [number for number, core in enumerate(texts) if not core] if "" in texts else []
        key = repr((outline.messages, tools, blank, first))
        layout = remembered(self._layouts, key, lambda: self._lay_out(outline.messages, tools, blank, first))
        turns: Turns | None = []
        if self._finds_turns:
            turns = layout.fill([texts[number] for number in layout.order if number < len(texts)], text)
        if turns is None:
            # The template changes text as it prints it, say by escaping it as JSON.
            filled = Outline(messages, self._keywords, blanks=blanks, filled=True)
            turns = layout.fill(_printed_texts(self._renderer.render(filled.messages, tools)), text)
        if turns is None:
            raise Refusal(
                "what the chat template prints around these messages depends on their text, "
                "so the assistant's turns can't be established"
            )
        return Rendered(messages, text, turns, layout.omissions, self._is_unended(messages))

    def _is_unended(self, messages: list[Message]) -> bool:
        return not self._renderer.adapter.ends_bare_calls and any("content" not in m for m in messages)

    def _lay_out(
        self, messages: list[Message], tools: list[Any] | None, blank: list[int], first: int
    ) -> "TurnLayout":
        """The layout of an outline. `blank` lists the holes that stand for no text."""

        def render(messages: list[Message], prompt: bool) -> str:
            return self._renderer.render(messages, tools, prompt)

        whole = render(messages, False)
        lost = _lost_text(messages, whole, set(map(hole, blank)))
        if tools and self._renders_to(whole, messages, None):
            fix = (*_OTHER_TEMPLATE, " Or write them into the system message with ", MAP, ".")
            raise TemplateRefusal("the chat template leaves out the tools", "tools", fix)
        turns: Turns = []
        if self._finds_turns:
            try:
                turns = _find_turns(TurnFinder(render, self._markup, self.delimiters, messages, whole, first))
            except Refusal as refusal:
                raise Refusal(f"the assistant's turns can't be established: {refusal}") from refusal
        empty_think = set()
        for number, (positions, (start, end)) in enumerate(turns):
            block = EMPTY_REASONING.match(whole, start, end)
            if block and not EMPTY_REASONING.match(content_text(messages[positions[0]])):
                turns[number] = positions, (block.end(), end)
                empty_think.add(positions[0])
        omissions = Omissions(lost, self._unread_keys(messages, tools, whole), frozenset(empty_think))
        return TurnLayout(whole, turns, omissions)

    def _unread_keys(self, messages: list[Message], tools: list[Any] | None, whole: str) -> dict[str, Any]:
        keys = {
            key: value
            for message in messages
            for key, value in message.items()
            if key not in USUAL_KEYS and not (message["role"] == "tool" and key in ("name", "tool_call_id"))
        }
        return {
            key: value
            for key, value in keys.items()
            if self._renders_to(whole, [_without_key(message, key) for message in messages], tools)
        }

    def _renders_to(self, text: str, messages: list[Message], tools: list[Any] | None) -> bool:
        try:
            return self._renderer.render(messages, tools) == text
        except Refusal:
            return False


def _without_key(message: Message, key: str) -> Message:
    if message["role"] == "tool" and key == "name":
        return message
    return {name: value for name, value in message.items() if name != key}


def _lost_text(messages: list[Message], whole: str, blank: set[str]) -> dict[int, LostText]:
    """The messages that lose text of a kind that templates are known to leave out. Any other is refused."""
    printed = holes_in(whole)
    lost: dict[int, LostText] = {}
    for position, message in enumerate(messages):
        missing = holes_in(message) - printed
        if not missing:
            continue
        role, number, content = message["role"], position + 1, holes_in(message.get("content"))
        thoughts = holes_in([message.get(key) for key in REASONING_KEYS])
        if holes_in([message.get("tool_calls"), message.get("function_calls")]) & missing:
            raise TemplateRefusal(
                f"the chat template leaves out a tool call of message {number}", fix=_OTHER_TEMPLATE
            )
        is_gone = content and content <= missing and not message.get("tool_calls")
        if is_gone and role not in SYSTEM_ROLES and (content - blank or thoughts <= missing):
            raise TemplateRefusal(
                f"the chat template leaves out message {number} ({role})", fix=_OTHER_TEMPLATE
            )
        if role in SYSTEM_ROLES and missing & content - blank:
            fix = (*_OTHER_TEMPLATE, " Or move its text into the user's message with ", MAP, ".")
            raise TemplateRefusal(f"the chat template leaves out message {number} ({role})", fix=fix)
        if missing & (content | thoughts) - blank:
            is_reasoning = missing & thoughts or "</think>" in str(message.get("content"))
            lost[position] = "reasoning" if is_reasoning else "text"
    return lost


@cache
def hole(number: int) -> str:
    return f"mxp{number}pxm"


def holes_in(value: Any) -> set[str]:
    return {match[0] for match in HOLE.finditer(str(value))}


def _printed_texts(render: str) -> list[str]:
    """What the template made of each hole's text, in the render of a `filled` outline."""
    return _FILLED.findall(render)


class Outline:
    """A conversation with a numbered hole for each stretch of text.

    What a template may act on stays in place: roles, structure, tags such as `</think>`, and the space
    around text.
    """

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
        for key in _PRINTED_KEYS:
            if type(message.get(key)) is str:
                outline[key] = self._text(message[key])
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


class TurnLayout:
    """The render of an outline with its turns, ready to be filled with the text of any row of that shape."""

    def __init__(self, whole: str, turns: Turns, omissions: Omissions) -> None:
        self.omissions = omissions
        self._parts = HOLE.split(whole)
        self.order = [int(number) for number in self._parts[1::2]]
        """The holes as they are printed."""
        starts = [0, *(match.end() for match in HOLE.finditer(whole))]

        def anchored(position: int) -> tuple[int, int]:
            holes_before = bisect_right(starts, position) - 1
            return 2 * holes_before, position - starts[holes_before]

        self._turns = [(messages, *anchored(start), *anchored(end)) for messages, (start, end) in turns]

    def fill(self, texts: list[str], expected: str) -> Turns | None:
        """The turns with `texts` in the holes, or None unless that gives exactly the `expected` render."""
        if len(texts) != len(self.order):
            return None
        parts = self._parts.copy()
        parts[1::2] = texts
        if "".join(parts) != expected:
            return None
        at = [0, *accumulate(map(len, parts))]
        return [(messages, (at[a] + start, at[b] + end)) for messages, a, start, b, end in self._turns]


class Markup:
    """Compares text by whole markers and words, so that `<think>` shares nothing with `</think>`."""

    def __init__(self, tokens: Iterable[str], eos: str | None) -> None:
        self.eos = eos
        tag = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
        odd = [token for token in tokens if token.strip() and not re.fullmatch(tag, token)]
        marker = f"{any_of(odd)}|{tag}"
        self.marker = re.compile(rf"\s*(?:{marker})")
        self._piece = re.compile(rf"{marker}|\w+|.", re.DOTALL)

    def pieces(self, text: str) -> list[str]:
        return self._piece.findall(text)

    def gained(self, before: str, after: str) -> str:
        """What is left of `after` without the start and the end that it shares with `before`."""
        start = self.shared(before, after)
        old, new = self.pieces(before[start:]), self.pieces(after[start:])
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        return "".join(new)

    def shared(self, text: str, other: str, start: int = 0) -> int:
        """The length of what `text` has in common with `other[start:]`, from the left."""
        if other.startswith(text, start):
            return len(text)
        pairs = zip(self._piece.finditer(text), self._piece.finditer(other, start), strict=False)
        return next((mine.start() for mine, theirs in pairs if mine[0] != theirs[0]), len(other) - start)


def _tail(short: str, whole: str) -> tuple[str, int]:
    """What follows the last hole of `short` that `whole` has too, and where that hole ends in `whole`."""
    for match in reversed(list(HOLE.finditer(short))):
        ends = [found.end() for found in re.finditer(match[0], whole)]
        if (earlier := short.count(match[0], 0, match.start())) < len(ends):
            return short[match.end() :], ends[earlier]
    return short, 0


@dataclass(frozen=True)
class TurnDelimiters:
    """How a template opens and closes a turn, as seen on a plain conversation."""

    prompt: str
    """What the generation prompt adds."""
    header: str
    """The part of `prompt` that every assistant turn starts with."""
    closer: str
    """The end marker, if all turns have the same."""
    epilogue: str
    """What follows the end marker of the last turn. It is trained only if it is the EOS token."""
    last_closer: str | None
    """What ends the last turn, if the others end in another way: each with the next marker."""


def _learn_delimiters(render: Render, markup: Markup, opening: list[Message]) -> TurnDelimiters:
    """Renders a plain conversation to see them. `opening` is what must come before the first question."""
    roles = ["user", "assistant"] * 2
    plain = opening + [{"role": role, "content": hole(n)} for n, role in enumerate(roles)]
    whole = render(plain, False)
    texts = re.split("|".join(map(hole, range(4))), whole)
    if len(texts) != 5 or sorted(range(4), key=lambda n: whole.find(hole(n))) != [0, 1, 2, 3]:
        raise Refusal("it does not print each message of a plain conversation once, in order")
    before, _, between, _, last = texts

    asked = _tail(render(plain[:-1], True), whole)[0]
    prompt = asked[markup.shared(asked, _tail(render(plain[:-1], False), whole)[0]) :]
    gaps = [texts[1], texts[3]]
    for gap in gaps:
        _check_opening(asked, prompt, gap, markup)
    plain[-1] |= dict.fromkeys(REASONING_KEYS[:2], hole(4))
    gaps.append(render(plain, False).partition(hole(2))[2])
    header = asked[len(asked) - len(prompt) : min(_followed(asked, gap, markup) for gap in gaps)]

    closer = last[: markup.shared(last, between)]
    if not closer.strip():
        return TurnDelimiters(prompt, header, "", "", last.strip())
    if not prompt and last[len(closer) :].strip():
        # The header of a further turn is always printed, and may begin as the user's does.
        theirs, mine = markup.pieces(before), markup.pieces(between)
        while theirs and mine and theirs[-1] == mine[-1]:
            del theirs[-1], mine[-1]
        closer = closer[: len("".join(mine))]
        if not closer.strip():
            raise Refusal("its end marker can't be told from the header that it always prints last")
    return TurnDelimiters(prompt, header, closer.strip(), last[len(closer) :], None)


def _followed(asked: str, gap: str, markup: Markup) -> int:
    """How much of the prompt a turn follows. An empty `<think></think>` is not the prompt's open block."""
    shared = markup.shared(asked, gap)
    tag = re.search(r"<(\w+)>$", asked[:shared])
    return tag.start() if tag and shared < len(asked) and gap.startswith(f"</{tag[1]}>", shared) else shared


def _check_opening(asked: str, prompt: str, gap: str, markup: Markup) -> None:
    """`asked` and `gap` follow a user's text: in a generation prompt, and up to the answer."""
    shared = markup.shared(asked, gap)
    if not gap[shared:].strip():
        return
    if not prompt.strip():
        raise Refusal(f"it has no generation prompt, which would say who writes {gap[shared:]!r}")
    words = re.search(r"\w", markup.marker.sub("", gap[shared:]))
    if shared < len(asked) and (words or not asked[len(asked) - len(prompt) : shared].strip()):
        raise Refusal(f"its generation prompt is {prompt!r}, and an answer follows {gap!r}")


@dataclass(frozen=True)
class TurnFinder:
    """Finds a turn in `whole`, the render of the outline `messages`, by rendering the messages up to it."""

    render: Render
    markup: Markup
    delimiters: TurnDelimiters
    messages: list[Message]
    whole: str
    first: int
    """No turn that ends before this message is wanted."""

    def span(self, first: int, last: int) -> Span:
        """What the model generates for the assistant's messages from `first` to `last`."""
        return self._start(first) if first else self._start_unasked(), self._end(last)

    def _start(self, position: int) -> int:
        asked, at = _tail(self.render(self.messages[:position], True), self.whole)
        shared = self.markup.shared(asked, self.whole, at)
        header = self.delimiters.header
        if shared == len(asked):
            # After a tool's result, a template may print the header and yet leave it out of its prompt.
            unprompted = header not in asked and self.whole.startswith(header, at + shared)
            return at + shared + (len(header) if unprompted else 0)
        # A prompt may go on past the header, to open or skip reasoning, where this turn does otherwise.
        closed = self.markup.shared(asked, _tail(self.render(self.messages[:position], False), self.whole)[0])
        gap = HOLE.split(self.whole[at + shared :], maxsplit=1)[0]
        in_header = header and (asked.startswith(header, shared) or header in gap or asked[shared].isalnum())
        if shared < closed or in_header:
            raise Refusal(f"message {position + 1} does not follow the template's own generation prompt")
        if (tag := re.match(r"<(\w+)>", asked[shared:])) and gap.startswith(f"</{tag[1]}>"):
            # A lone `</think>` where the prompt has `<think>` is the prompt for not reasoning.
            return at + shared + len(tag[0]) + 1
        return at + (min(shared, closed + len(header)) if asked.startswith(header, closed) else shared)

    def _start_unasked(self) -> int:
        """Templates have no generation prompt for no messages, so the header must tell."""
        before = HOLE.split(self.whole, maxsplit=1)[0]
        if not self.delimiters.header or before.count(self.delimiters.header) != 1:
            raise Refusal("it starts with the assistant, and the template marks no start of that turn")
        at = before.index(self.delimiters.header)
        return at + len(
            self.delimiters.prompt
            if self.whole.startswith(self.delimiters.prompt, at)
            else self.delimiters.header
        )

    def _end(self, position: int) -> int:
        is_last = position == len(self.messages) - 1
        short = self.whole if is_last else self.render(self.messages[: position + 1], False)
        closing, at = _tail(short, self.whole)
        if not is_last or self.delimiters.epilogue.strip() != self.markup.eos:
            closing = closing.removesuffix(self.delimiters.epilogue)
        spaces = _SPACES.match(self.whole, at)
        if spaces and closing.strip() and self.whole.startswith(closing.strip(), spaces.end()):
            # The space after a text may be trimmed only once the turn is no longer the last.
            closing, at = closing.lstrip(), spaces.end()
        shared = self.markup.shared(closing, self.whole, at)
        rest = closing[shared:].strip()
        if rest == self.delimiters.last_closer:
            marker = None if is_last else self.markup.marker.match(self.whole, at + shared)
            return marker.end() if marker else at + shared
        if rest:
            raise Refusal(f"the template ends message {position + 1} in a way that it ends no plain answer")
        return at + len(closing.rstrip())


def _find_turns(finder: TurnFinder) -> Turns:
    try:
        return _checked_turns(finder)
    except Refusal:
        origins, messages = zip(*_with_text_after_results(finder.messages), strict=True)
        if len(messages) == len(finder.messages) or finder.render(list(messages), False) != finder.whole:
            raise
    turns = _checked_turns(replace(finder, messages=list(messages)))
    return [(tuple(origins[n] for n in positions), span) for positions, span in turns]


def _with_text_after_results(messages: list[Message]) -> Iterator[tuple[int, Message]]:
    """Some templates print the text of a call's message after the results, as if it were a further one."""
    waiting: list[tuple[int, Message]] = []
    for position, message in enumerate(messages):
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        answered = position + 1 < len(messages) and messages[position + 1]["role"] == "tool"
        if answered and message.get("tool_calls") and message.get("content"):
            waiting = [(position, {"role": "assistant", "content": message["content"]})]
            message = message | {"content": ""}
        yield position, message
    yield from waiting


def _checked_turns(finder: TurnFinder) -> Turns:
    turns: Turns = []
    for role, run in groupby(range(len(finder.messages)), lambda n: finder.messages[n]["role"]):
        if role == "assistant" and (positions := tuple(run))[-1] >= finder.first:
            turns += _run_turns(finder, positions)
    borders = [border for _, span in turns for border in span]
    if any(a > b for a, b in pairwise(borders)) or any(start == end for _, (start, end) in turns):
        raise Refusal("the template's turns overlap or are empty")
    _check_holes(finder, turns)
    return turns


def _run_turns(finder: TurnFinder, run: tuple[int, ...]) -> Turns:
    """A turn for each of the assistant's messages in a row, or one for all if the template joins them."""
    try:
        return [((position,), finder.span(position, position)) for position in run]
    except Refusal:
        start, end = finder.span(run[0], run[-1])
        if finder.delimiters.header and finder.delimiters.header in finder.whole[start:end]:
            raise
        return [(run, (start, end))]


def _check_holes(finder: TurnFinder, turns: Turns) -> None:
    """Each text of the assistant must be in its own turn, and no other text in any."""
    inside = [(positions, holes_in(finder.whole[start:end])) for positions, (start, end) in turns]
    trained, printed = {name for _, names in inside for name in names}, holes_in(finder.whole)
    own = {position: names for positions, names in inside for position in positions}
    for position, message in enumerate(finder.messages):
        names = holes_in(message) & printed
        if names - own[position] if position in own else names & trained:
            raise Refusal(f"the template prints message {position + 1} among the text of another turn")
