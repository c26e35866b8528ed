"""Puts messages in the form that a template reads. A wrong form often prints nothing, or a Python repr."""

import json
from functools import cache, cached_property
from typing import Any

from mixprep.recipes.chat.conversation import Message, Refusal
from mixprep.recipes.chat.outline import hole
from mixprep.recipes.chat.turns import Render

_A, _B, _ARGUMENT = hole(0), hole(1), hole(2)
_CALL_ID = "call00001"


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
