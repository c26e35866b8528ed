"""From a conversation to its text, and the spans that the model would generate."""

import json
import re
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeVar

from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError
from mixprep.recipes.chat.conversation import Conversation, Message, Refusal, Rendered, Span
from mixprep.recipes.chat.masking import (
    OTHER_TEMPLATE,
    Markup,
    Outline,
    Render,
    TurnDelimiters,
    TurnFinder,
    TurnLayout,
    any_of,
    count_lost_text,
    find_turns,
    hole,
    learn_habits,
    map_texts,
    printed_texts,
)
from mixprep.recipes.chat.template import Template
from mixprep.recipes.options import ChatOptions, template_date, template_variables

_A, _B, _ARGUMENT = hole(0), hole(1), hole(2)
_CALL_ID = "call00001"

T = TypeVar("T")
_REMEMBERED = 512


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def spelled_out(messages: list[Message]) -> list[Message]:
    """With what data may leave out and some templates need: a call's empty text, and whose a result is."""
    completed, waiting = [], []
    for message in messages:
        implied = {"content": ""}
        if message["role"] != "tool":
            waiting = [call["function"]["name"] for call in message.get("tool_calls", [])]
        elif waiting and "tool_call_id" not in message:
            implied["name"] = waiting.pop(0)
        completed.append(implied | message)
    return completed


class Forms:
    """Each message stays as it is if the template prints it properly so, which is learned by trying."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._takes, self.takes_arguments = cache(self._try_content), cache(self._try_arguments)
        self.needs_parts = False
        self.opening: list[Message] = []
        """What must come before the first user message."""
        for self.needs_parts, system in [(False, 0), (True, 0), (False, 1), (False, 0)]:
            self.opening = [{"role": "system", "content": "Be brief."}] * system
            if _A in self._print([{"role": "user", "content": _A}, {"role": "assistant", "content": _B}]):
                break

    def render(self, messages: list[Message], prompt: bool) -> str:
        """For made-up messages whose content is text."""
        return self._render([self._wrapped(message) for message in messages], prompt)

    def adapt(self, messages: list[Message]) -> list[Message]:
        if not self.needs_parts and all(len(m) == 2 and type(m.get("content")) is str for m in messages):
            return messages
        return [self._wrapped(self._adapted(message)) for message in messages]

    @cached_property
    def ends_bare_calls(self) -> bool:
        """Whether a call that has no content gets the end marker of one whose content is empty."""
        question, call, _ = self._call_and_result(dict if self.takes_arguments(dict) else str)
        bare = self._print([question, {key: value for key, value in call.items() if key != "content"}])
        usual = self._print([question, call])
        return not (bare and usual.startswith(bare) and usual[len(bare) :].strip())

    def _wrapped(self, message: Message) -> Message:
        if self.needs_parts and isinstance(message.get("content"), str):
            return message | {"content": _parts(message["content"])}
        return message

    def _adapted(self, message: Message) -> Message:
        message, role, content = dict(message), message["role"], message.get("content")
        if isinstance(content, list) and not self._takes(role, list):
            message["content"] = "".join(part["text"] for part in content)
        elif isinstance(content, dict) and not self._takes(role, dict):
            message["content"] = _json_text(content)
        if message.get("tool_calls"):
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            if not self.takes_arguments(dict) and self.takes_arguments(str):
                arguments = _json_text(arguments)
        elif self.takes_arguments(dict):
            try:
                parsed = json.loads(arguments if arguments.strip() else "{}")
            except (ValueError, RecursionError):
                parsed = None
            if isinstance(parsed, dict):
                arguments = parsed
            elif not self.takes_arguments(str):
                raise Refusal(f"the arguments of {call['function']['name']} are not a JSON object")
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _print(self, messages: list[Message]) -> str:
        try:
            return self.render(messages if messages[0]["role"] != "user" else self.opening + messages, False)
        except Refusal:
            return ""

    def _try_content(self, role: str, kind: type) -> bool:
        messages: list[Message] = [{"role": name, "content": "Hi"} for name in ("user", "assistant")]
        if role == "tool":
            messages = self._call_and_result(dict if self.takes_arguments(dict) else str)
        elif role not in ("user", "assistant"):
            messages.insert(0, {"role": role})
        message = next(message for message in messages if message["role"] == role)
        message["content"] = _parts(_A, _B) if kind is list else {"a": _A, "b": _B}
        text = self._print(messages)
        return _A in text and _B in text and f"'{_A}'" not in text and f'"text": "{_A}"' not in text

    def _try_arguments(self, kind: type) -> bool:
        text = self._print(self._call_and_result(kind)[:-1])
        encoded_twice, as_python = f'\\"{_ARGUMENT}', str({"key": _ARGUMENT})
        return _ARGUMENT in text and encoded_twice not in text and as_python not in text

    @staticmethod
    def _call_and_result(kind: type) -> list[Message]:
        arguments = {"key": _ARGUMENT}
        function = {"name": "act", "arguments": arguments if kind is dict else _json_text(arguments)}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "act", "tool_call_id": _CALL_ID, "content": "Done"},
        ]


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
        self._layouts: dict[Hashable, TurnLayout] = {}

    @cached_property
    def delimiters(self) -> TurnDelimiters:
        return learn_habits(self._forms.render, self._markup, self._forms.opening)

    @cached_property
    def _keywords(self) -> re.Pattern[str]:
        """With the tags of the generation prompt, since an answer that starts with one continues it."""
        prompted = self._markup.marker.findall(self.delimiters.prompt) if self._masks else []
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

    def _lay_out(self, messages: list[Message], conversation: Conversation, blank: list[int]) -> TurnLayout:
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
            return TurnLayout(whole, [], lost)
        try:
            turns = find_turns(TurnFinder(render, self._markup, self.delimiters, messages, whole))
        except Refusal as refusal:
            raise Refusal(f"the assistant's turns can't be established: {refusal}") from refusal
        return TurnLayout(whole, turns, lost)

    def _ignores_tools(self, messages: list[Message], whole: str) -> bool:
        try:
            return self._template.render(messages, None, self._variables, False) == whole
        except Refusal:
            return False


class Printer:
    def __init__(self, options: ChatOptions, spec: TokenizerSpec) -> None:
        today, self._name = template_date(options.template_date), spec.info.name
        sources = {
            name: text for name, text in spec.chat_templates.items() if name in ("default", "tool_use")
        }
        if spec.chat_templates and "default" not in sources:
            raise OptionError(
                f"tokenizer {self._name} has the chat templates {', '.join(spec.chat_templates)}, and no "
                "default. Give one with --chat-template FILE."
            )
        self._templates = {name: Template(text, today, spec.special_tokens) for name, text in sources.items()}
        used = {name for template in self._templates.values() for name in template.names}
        self._variables = template_variables(options.template_vars, used)
        self._markup = Markup(spec.added_tokens, spec.special_tokens.get("eos_token"))
        self._masks = options.train_on != "all"
        self._renderers: dict[tuple[str, str], Renderer] = {}
        if self._templates and self._masks:
            try:
                _ = self._renderer(Conversation([])).delimiters
            except Refusal as refusal:
                raise OptionError(
                    f"The assistant's turns can't be established in this chat template: {refusal}. "
                    "Give another with --chat-template, or train on all tokens with --train-on all."
                ) from refusal

    def joins(self, conversation: Conversation) -> bool:
        """Whether its text is just its messages end to end, which still need BOS and EOS."""
        return conversation.joinable and (not self._templates or len(conversation.messages) == 1)

    def text(self, conversation: Conversation) -> str:
        if self.joins(conversation):
            return "".join(message["content"] for message in conversation.messages)
        return self._renderer(conversation).text(conversation)[1]

    def __call__(self, conversation: Conversation) -> Rendered:
        if not self.joins(conversation):
            return self._renderer(conversation)(conversation)
        text, last = self.text(conversation), len(conversation.messages) - 1
        return Rendered(
            text, [((last,), (len(text) - len(conversation.messages[last]["content"]), len(text)))]
        )

    def _renderer(self, conversation: Conversation) -> Renderer:
        if not self._templates:
            raise OptionError(
                f"The rows are conversations, and there is no chat template to print them with (tokenizer "
                f"{self._name}). Give one with --chat-template FILE, or use an instruct model's tokenizer."
            )
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        own = conversation.variables
        return remembered(
            self._renderers,
            (name, repr(own)),
            lambda: Renderer(self._templates[name], self._variables | own, self._markup, self._masks),
        )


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
