"""Which text of a chat is trained: finding the assistant's turns in what the template prints."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import Any

from mixprep.recipes.chat.conversation import REASONING_KEYS, SYSTEM_ROLES, Message, Refusal, Span

# Letters and digits only, which no template escapes.
HOLE = re.compile(r"mxp(\d+)pxm")
_FILLED = re.compile(r"mxp\d+pxm(.*?)mxpendpxm", re.DOTALL)

Render = Callable[[list[Message], bool], str]
"""The text of some messages, with or without the generation prompt."""

_SPACES = re.compile(r"\s*")

Turns = list[tuple[tuple[int, ...], Span]]
OTHER_TEMPLATE = "Give a template that takes it, with --chat-template"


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
    epilogue: str
    """What follows the end marker of the last turn. It is trained only if it is the EOS token."""
    last_closer: str | None
    """What ends the last turn, if the others end in another way: each with the next marker."""


def learn_habits(render: Render, markup: Markup, opening: list[Message]) -> TurnDelimiters:
    """`opening` is what the template needs before the first user message."""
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
        return TurnDelimiters(prompt, header, "", last.strip())
    if not prompt and last[len(closer) :].strip():
        # The header of a further turn is always printed, and may begin as the user's does.
        theirs, mine = markup.pieces(before), markup.pieces(between)
        while theirs and mine and theirs[-1] == mine[-1]:
            del theirs[-1], mine[-1]
        closer = closer[: len("".join(mine))]
        if not closer.strip():
            raise Refusal("its end marker can't be told from the header that it always prints last")
    return TurnDelimiters(prompt, header, last[len(closer) :], None)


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
    render: Render
    markup: Markup
    delimiters: TurnDelimiters
    messages: list[Message]
    whole: str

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
            return at + shared + len(header) * unprompted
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


class TurnLayout:
    def __init__(self, whole: str, turns: Turns, turns_lost_text: int) -> None:
        self.turns_lost_text = turns_lost_text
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


def count_lost_text(messages: list[Message], whole: str, blank: set[str]) -> int:
    """How many messages lose text that templates are known to leave out. Any other loss is refused."""
    printed, lost = holes_in(whole), 0
    for number, message in enumerate(messages, 1):
        if not holes_in(message) - printed:
            continue
        role, content = message["role"], holes_in(message.get("content"))
        if holes_in(message.get("tool_calls")) - printed:
            raise Refusal(f"the chat template leaves out a tool call of message {number}. {OTHER_TEMPLATE}")
        if role not in SYSTEM_ROLES and content and not content & printed and not message.get("tool_calls"):
            thoughts = holes_in([message.get(key) for key in REASONING_KEYS])
            if content - blank or not thoughts & printed:
                raise Refusal(f"the chat template leaves out message {number} ({role}). {OTHER_TEMPLATE}")
        lost += bool(holes_in(message) - printed - blank)
    return lost


def find_turns(finder: TurnFinder) -> Turns:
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
        if role == "assistant":
            turns += _run_turns(finder, tuple(run))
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
