"""Finds the assistant's turns in the render of an outline, by asking the template.

A turn starts where the template's generation prompt for the messages before it ends. It ends where the render
of the messages up to it does. Templates rewrite earlier turns, so a shorter render is compared with the whole
one only from the last hole that both have.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mixprep.recipes.chat.conversation import REASONING_KEYS, Message, Refusal, Span
from mixprep.recipes.chat.outline import HOLE, any_of, hole

Render = Callable[[list[Message], bool], str]
"""The text of some messages, with or without the generation prompt."""

_SPACES = re.compile(r"\s*")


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
class Habits:
    """How a template opens and closes a turn, as seen on a plain conversation."""

    prompt: str
    """What the generation prompt adds."""
    header: str
    """The part of `prompt` that every assistant turn starts with."""
    epilogue: str
    """What follows the end marker of the last turn. It is trained only if it is the EOS token."""
    last_closer: str | None
    """What ends the last turn, if the others end in another way: each with the next marker."""


def learn_habits(render: Render, markup: Markup, opening: list[Message]) -> Habits:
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
        return Habits(prompt, header, "", last.strip())
    if not prompt and last[len(closer) :].strip():
        # The header of a further turn is always printed, and may begin as the user's does.
        theirs, mine = markup.pieces(before), markup.pieces(between)
        while theirs and mine and theirs[-1] == mine[-1]:
            del theirs[-1], mine[-1]
        closer = closer[: len("".join(mine))]
        if not closer.strip():
            raise Refusal("its end marker can't be told from the header that it always prints last")
    return Habits(prompt, header, last[len(closer) :], None)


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
    habits: Habits
    messages: list[Message]
    whole: str

    def span(self, first: int, last: int) -> Span:
        """What the model generates for the assistant's messages from `first` to `last`."""
        return self._start(first) if first else self._start_unasked(), self._end(last)

    def _start(self, position: int) -> int:
        asked, at = _tail(self.render(self.messages[:position], True), self.whole)
        shared = self.markup.shared(asked, self.whole, at)
        header = self.habits.header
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
        if not self.habits.header or before.count(self.habits.header) != 1:
            raise Refusal("it starts with the assistant, and the template marks no start of that turn")
        at = before.index(self.habits.header)
        return at + len(
            self.habits.prompt if self.whole.startswith(self.habits.prompt, at) else self.habits.header
        )

    def _end(self, position: int) -> int:
        is_last = position == len(self.messages) - 1
        short = self.whole if is_last else self.render(self.messages[: position + 1], False)
        closing, at = _tail(short, self.whole)
        if not is_last or self.habits.epilogue.strip() != self.markup.eos:
            closing = closing.removesuffix(self.habits.epilogue)
        spaces = _SPACES.match(self.whole, at)
        if spaces and closing.strip() and self.whole.startswith(closing.strip(), spaces.end()):
            # The space after a text may be trimmed only once the turn is no longer the last.
            closing, at = closing.lstrip(), spaces.end()
        shared = self.markup.shared(closing, self.whole, at)
        rest = closing[shared:].strip()
        if rest == self.habits.last_closer:
            marker = None if is_last else self.markup.marker.match(self.whole, at + shared)
            return marker.end() if marker else at + shared
        if rest:
            raise Refusal(f"the template ends message {position + 1} in a way that it ends no plain answer")
        return at + len(closing.rstrip())
