"""From a conversation to its text: the template's own render, of messages in a form that it takes."""

import json
import re
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.recipes.chat.answers import parsed_arguments
from mixprep.recipes.chat.conversation import (
    Conversation,
    Message,
    Refusal,
    content_text,
)
from mixprep.recipes.options import RESERVED_VARIABLES, ChatOptions, template_date, template_variables

if TYPE_CHECKING:
    from mixprep.recipes.chat.template import Template

Render = Callable[[list[Message], bool], str]
"""The text of some messages, with or without the generation prompt."""

# Texts for made-up messages: letters only, which no template escapes.
_A, _B, _ARGUMENT = "mxpApxm", "mxpBpxm", "mxpCpxm"
_CALL_ID = "call00001"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")

T = TypeVar("T")
_REMEMBERED = 512


def remembered(memory: dict[Any, T], key: Hashable, make: Callable[[], T]) -> T:
    """`memory[key]`, made if it is missing. The oldest entries go, so that memory stays bounded."""
    if (found := memory.get(key)) is None:
        if len(memory) >= _REMEMBERED:
            del memory[next(iter(memory))]
        found = memory[key] = make()
    return found


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_implied_keys(messages: list[Message]) -> list[Message]:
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


class MessageAdapter:
    """Gives a template its messages in a form that it prints properly, which is learned by trying."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._takes, self.takes_arguments = cache(self._try_content), cache(self._try_arguments)
        self.prints_key = cache(self._try_key)
        """Whether it prints the text under this key, in a message of this role."""
        self.needs_parts = False
        self.opening: list[Message] = []
        """What must come before the first user message."""
        system = [{"role": "system", "content": "Be brief."}]
        # If nothing works, the last entry leaves the usual settings.
        for self.needs_parts, self.opening in [(False, []), (True, []), (False, system), (False, [])]:
            self.exchange = self._print(
                [{"role": "user", "content": _A}, {"role": "assistant", "content": _B}]
            )
            """The render of one question and its answer."""
            if _A in self.exchange:
                break

    def render(self, messages: list[Message], prompt: bool) -> str:
        """For made-up messages whose content is text."""
        return self._render([self._wrapped(message) for message in messages], prompt)

    def adapt(self, messages: list[Message], untrained: Collection[int] = ()) -> list[Message]:
        if not self.needs_parts and all(
            len(m) == 2 and type(m.get("content")) is str and m["role"] != "tool" for m in messages
        ):
            return messages
        return [self._wrapped(self._adapted(m, n in untrained)) for n, m in enumerate(messages)]

    @cached_property
    def ends_bare_calls(self) -> bool:
        """Whether a call that has no content gets the end marker of one whose content is empty."""
        question, call, _ = self._call_and_result(dict if self.takes_arguments(dict) else str)
        bare = self._print([question, {key: value for key, value in call.items() if key != "content"}])
        usual = self._print([question, call])
        return not (bare and usual.startswith(bare) and usual[len(bare) :].strip())

    @cached_property
    def after_answer(self) -> str:
        """What it prints between an answer and the next question."""
        turns = zip(("user", "assistant") * 2, ("Hi", _A, _B, "Bye"), strict=True)
        text = self._print([{"role": role, "content": content} for role, content in turns])
        return text.partition(_A)[2].partition(_B)[0]

    @cached_property
    def _prints_text_arguments(self) -> bool:
        return _ARGUMENT in self._print(self._call_and_result(str)[:-1])

    def _try_key(self, role: str, key: str) -> bool:
        messages: list[Message] = [{"role": name, "content": "Hi"} for name in ("user", "assistant")]
        if role not in ("user", "assistant"):
            messages.insert(0, {"role": role, "content": "Hi"})
        return _A in self._print([m | {key: _A} if m["role"] == role else m for m in messages])

    @cached_property
    def _result_tags(self) -> tuple[str, str] | None:
        """The tags that it puts around a tool's result, such as `<tool_response>`."""
        *call, result = self._call_and_result(dict if self.takes_arguments(dict) else str)
        found = re.search(rf"(<(\w+)>)\s*{_A}\s*(</\2>)", self._print([*call, result | {"content": _A}]))
        return (found[1], found[3]) if found else None

    def _untagged(self, result: str) -> str:
        """A result less the tags that the template will add again."""
        text, tags = result.strip(), self._result_tags
        if tags and text.startswith(tags[0]) and text.endswith(tags[1]):
            return text[len(tags[0]) : -len(tags[1])].strip()
        return result

    def _wrapped(self, message: Message) -> Message:
        if self.needs_parts and isinstance(message.get("content"), str):
            return message | {"content": _parts(message["content"])}
        return message

    def _adapted(self, message: Message, is_context: bool) -> Message:
        message, role, content = dict(message), message["role"], message.get("content")
        if isinstance(content, list) and not self._takes(role, list):
            message["content"] = "".join(part["text"] for part in content)
        elif isinstance(content, dict) and not self._takes(role, dict):
            message["content"] = _json_text(content)
        elif role == "tool" and isinstance(content, str):
            message["content"] = self._untagged(content)
        if message.get("tool_calls"):
            message["tool_calls"] = [self._call(call, is_context) for call in message["tool_calls"]]
        return message

    def _call(self, call: dict[str, Any], is_context: bool) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            if not self.takes_arguments(dict) and self.takes_arguments(str):
                arguments = _json_text(arguments)
        elif self.takes_arguments(dict):
            if (parsed := parsed_arguments(arguments)) is not None:
                arguments = parsed
            elif not self._prints_text_arguments:
                if not is_context:
                    raise Refusal(f"the arguments of {call['function']['name']} are not a JSON object")
                # The later turns are sound, and this is the only way to show them what came before.
                arguments = {"arguments": arguments}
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


class Renderer:
    """One template with one set of variables."""

    def __init__(self, template: "Template", variables: dict[str, Any]) -> None:
        self.template, self.variables = template, variables
        self.adapter = MessageAdapter(lambda messages, prompt: self.render(messages, None, prompt))

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        """For messages that are adapted already. `prompt` adds the generation prompt."""
        return self.template.render(messages, tools, self.variables, prompt)

    def __call__(self, conversation: Conversation, prompt: bool = False) -> tuple[list[Message], str]:
        """The messages as the template took them, and their render."""
        messages = self.adapter.adapt(conversation.messages, conversation.untrained)
        try:
            return messages, self.render(messages, conversation.tools, prompt)
        except Refusal:
            completed = _with_implied_keys(conversation.messages)
            if completed == conversation.messages:
                raise
        return self(replace(conversation, messages=completed), prompt)

    def continued(self, conversation: Conversation) -> tuple[list[Message], str]:
        """The same, with a render that stops where the last message's text does: `continue_final_message`."""
        *earlier, last = conversation.messages
        marked = last | {"content": f"{content_text(last)}{_A} "}
        before, mark, after = self(replace(conversation, messages=[*earlier, marked]))[1].rpartition(_A)
        if not mark:
            raise Refusal("the chat template leaves out the start of the answer that the prompt ends with")
        # A template that trims the text would not have printed a space at its end.
        return self(conversation)[0], before if after.startswith(" ") else before.rstrip()

    @cached_property
    def date_variables(self) -> dict[str, str] | None:
        """The variables that make it print our date on any day, or None if it has none that does so."""
        formats: list[str] = []

        def another_day(form: str) -> str:
            formats.append(form)
            return _B

        def text(variables: dict[str, Any]) -> str:
            own = self.variables | variables
            adapter = MessageAdapter(
                lambda messages, prompt: self.template.render(messages, None, own, prompt)
            )
            return adapter.exchange

        ours, later = self.adapter.exchange, {"strftime_now": another_day}
        if text(later) == ours:
            return {}
        date = self.template.today.strftime(formats[0])
        return next(
            ({name: date} for name in sorted(self.template.names) if text(later | {name: date}) == ours), None
        )


class Printer:
    """A tokenizer's chat templates, and the choice of one, with its variables, for each conversation."""

    def __init__(self, options: ChatOptions, spec: TokenizerSpec, generation_prompt: bool = False) -> None:
        # Imported here, so that plain text doesn't wait for Jinja.
        from mixprep.recipes.chat.template import Template

        self.generation_prompt = generation_prompt
        today, self._name = template_date(options.template_date), spec.info.name
        sources = {
            name: text for name, text in spec.chat_templates.items() if name in ("default", "tool_use")
        }
        if spec.chat_templates and "default" not in sources:
            raise OptionError(
                f"tokenizer {self._name} has the chat templates {', '.join(spec.chat_templates)}, and no "
                "default. Give one with ",
                Option("chat_template", "FILE"),
                ".",
            )
        self._templates = {name: Template(text, today, spec.special_tokens) for name, text in sources.items()}
        self.variable_names = {name for template in self._templates.values() for name in template.names}
        self.has_variables = bool(self.variable_names.difference(RESERVED_VARIABLES, _SPECIAL_TOKENS))
        self.tags = {tag for template in self._templates.values() for tag in template.keywords}
        self._variables = template_variables(options.template_vars, self.variable_names)
        self._renderers: dict[tuple[str, str], Renderer] = {}
        self.default = self.renderer(Conversation([])) if self._templates else None
        """The renderer for a row with no tools and no variables, if there is a template."""

    def may_read(self, key: str) -> bool:
        """False if this key of a message can't change the text."""
        if self.default is None:
            return False
        is_named = any(key in template.keys for template in self._templates.values())
        return is_named or self.default.adapter.prints_key("assistant", "any_key")

    def names(self, word: str) -> bool:
        """Whether the template looks for this role or key in particular, or takes this variable."""
        return any(word in template.keys or word in template.names for template in self._templates.values())

    def prints(self, role: str, key: str) -> bool:
        return self.default is not None and self.default.adapter.prints_key(role, key)

    def joins(self, conversation: Conversation) -> bool:
        """Whether its text is just its messages end to end, which still need BOS and EOS."""
        return conversation.joinable and (not self._templates or conversation.messages[0]["role"] != "user")

    def text(self, conversation: Conversation) -> str:
        if self.joins(conversation):
            return "".join(message["content"] for message in conversation.messages)
        return self.renderer(conversation)(conversation, self.generation_prompt)[1]

    def renderer(self, conversation: Conversation) -> Renderer:
        if not self._templates:
            raise OptionError(
                f"The rows are conversations, and there is no chat template to print them with (tokenizer "
                f"{self._name}). Give one with ",
                Option("chat_template", "FILE"),
                ", or use an instruct model's tokenizer.",
            )
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        own = {key: value for key, value in conversation.variables.items() if key in self.variable_names}
        return remembered(
            self._renderers, (name, repr(own)), lambda: Renderer(self._templates[name], self._variables | own)
        )
