"""The render of an outline: where its holes and turns are, and what the template left out."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, groupby, pairwise

from mixprep.recipes.chat.conversation import REASONING_KEYS, SYSTEM_ROLES, Message, Refusal, Span
from mixprep.recipes.chat.outline import HOLE, holes_in
from mixprep.recipes.chat.turns import TurnFinder

Turns = list[tuple[tuple[int, ...], Span]]
OTHER_TEMPLATE = "Give a template that takes it, with --chat-template"


class Layout:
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
        if finder.habits.header and finder.habits.header in finder.whole[start:end]:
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
