"""From a conversation to its text and the spans that the model would generate."""

import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from mixprep.recipes.chat.conversation import Conversation, Message, Refusal, Rendered
from mixprep.recipes.chat.forms import Forms, spelled_out
from mixprep.recipes.chat.layout import OTHER_TEMPLATE, Layout, count_lost_text, find_turns
from mixprep.recipes.chat.outline import Outline, any_of, hole, printed_texts
from mixprep.recipes.chat.template import Template
from mixprep.recipes.chat.turns import Habits, Markup, TurnFinder, learn_habits

T = TypeVar("T")
_REMEMBERED = 512


def remembered(memory: dict[Any, T], key: Hashable, make: Callable[[], T]) -> T:
    if (found := memory.get(key)) is None:
        if len(memory) >= _REMEMBERED:
            del memory[next(iter(memory))]
        found = memory[key] = make()
    return found


class Renderer:
    """One template with one set of variables. The text is always the template's own render of the row."""

    def __init__(self, template: Template, variables: dict[str, Any], markup: Markup, masks: bool) -> None:
        """Without `masks` it finds no turns, and still checks that none is left out."""
        self._template, self._variables, self._markup, self._masks = template, variables, markup, masks
        self._forms = Forms(lambda messages, prompt: template.render(messages, None, variables, prompt))
        self._layouts: dict[Hashable, Layout] = {}

    @cached_property
    def habits(self) -> Habits:
        return learn_habits(self._forms.render, self._markup, self._forms.opening)

    @cached_property
    def _keywords(self) -> re.Pattern[str]:
        """With the tags of the generation prompt, since an answer that starts with one continues it."""
        prompted = self._markup.marker.findall(self.habits.prompt) if self._masks else []
        return re.compile(f"({any_of(self._template.keywords | {tag.strip() for tag in prompted})})")

    def text(self, conversation: Conversation) -> tuple[list[Message], str]:
        """The messages as the template took them, and their render."""
        messages = self._forms.adapt(conversation.messages)
        try:
            return messages, self._render(messages, conversation)
        except Refusal:
            completed = spelled_out(conversation.messages)
            if completed == conversation.messages:
                raise
        return self.text(replace(conversation, messages=completed))

    def __call__(self, conversation: Conversation) -> Rendered:
        messages, text = self.text(conversation)
        try:
            return self._align(messages, conversation, text, blanks=True)
        except Refusal as refusal:
            try:
                return self._align(messages, conversation, text, blanks=False)
            except Refusal:
                raise refusal from None

    def _render(self, messages: list[Message], conversation: Conversation, prompt: bool = False) -> str:
        return self._template.render(messages, conversation.tools, self._variables, prompt)

    def _align(
        self, messages: list[Message], conversation: Conversation, text: str, blanks: bool
    ) -> Rendered:
        outline = Outline(messages, self._keywords, blanks=blanks)
        texts = outline.texts
        blank = [number for number, core in enumerate(texts) if not core] if "" in texts else []
        key = repr((outline.messages, conversation.tools, blank))
        layout = remembered(self._layouts, key, lambda: self._lay_out(outline.messages, conversation, blank))
        turns = layout.fill([texts[number] for number in layout.order if number < len(texts)], text)
        if turns is None:
            # The template changes text as it prints it, say by escaping it as JSON.
            filled = Outline(messages, self._keywords, blanks=blanks, filled=True)
            turns = layout.fill(printed_texts(self._render(filled.messages, conversation)), text)
        if turns is None and self._masks:
            raise Refusal(
                "what the chat template prints around these messages depends on their text, "
                "so the assistant's turns can't be established"
            )
        unended = not self._forms.ends_bare_calls and any("content" not in message for message in messages)
        return Rendered(text, turns or [], layout.turns_lost_text, unended)

    def _lay_out(self, messages: list[Message], conversation: Conversation, blank: list[int]) -> Layout:
        def render(messages: list[Message], prompt: bool) -> str:
            return self._render(messages, conversation, prompt)

        whole = render(messages, False)
        lost = count_lost_text(messages, whole, set(map(hole, blank)))
        if conversation.tools and self._ignores_tools(messages, whole):
            # A template that prints calls expects their definitions in the system message.
            if not any(map(self._forms.takes_arguments, (dict, str))):
                raise Refusal(f"the chat template leaves out the tools. {OTHER_TEMPLATE}", "tools")
            lost += 1
        if not self._masks:
            return Layout(whole, [], lost)
        try:
            turns = find_turns(TurnFinder(render, self._markup, self.habits, messages, whole))
        except Refusal as refusal:
            raise Refusal(f"the assistant's turns can't be established: {refusal}") from refusal
        return Layout(whole, turns, lost)

    def _ignores_tools(self, messages: list[Message], whole: str) -> bool:
        try:
            return self._template.render(messages, None, self._variables, False) == whole
        except Refusal:
            return False
