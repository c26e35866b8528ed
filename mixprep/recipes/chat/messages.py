"""One message, from any of the usual spellings to the form that `apply_chat_template` takes."""

import json
from typing import Any

from mixprep.recipes.base import text_fault
from mixprep.recipes.chat.conversation import REASONING_KEYS, Message, Refusal
from mixprep.recipes.chat.settings import assignments
from mixprep.recipes.chat_options import MEDIA_ROLES, ChatOptions
from mixprep.sources.batch import fold

_NAMES = {
    "system": ["system"],
    "developer": ["developer"],
    "user": ["user", "human"],
    "assistant": ["assistant", "gpt", "chatgpt", "model", "bot"],
    "tool": ["tool", "observation", "function", "function_response", "ipython"],
    "function_call": ["function_call", "tool_call"],
}
_KNOWN_KEYS = {"tool_calls", "function_call", "tool_call_id", "name", "weight", *REASONING_KEYS, *MEDIA_ROLES}
TEXT_ONLY = "mixprep prepares text only"


def checked_text(value: Any, what: str) -> str:
    if fault := text_fault(value):
        raise Refusal(f"{what}: {fault}")
    return str(value)


def _present(item: dict[str, Any]) -> dict[str, Any]:
    return {fold(str(key)): value for key, value in item.items() if value is not None}


class MessageReader:
    def __init__(self, options: ChatOptions) -> None:
        self._roles = {name: role for role, names in _NAMES.items() for name in names}
        self._roles |= {
            fold(name): role for role, name in assignments("role_names", options.role_names, _NAMES)
        }
        keys = dict(assignments("message_keys", options.message_keys, ("role", "content")))
        self._role_keys = [fold(keys["role"])] if "role" in keys else ["role", "from"]
        self._content_keys = [fold(keys["content"])] if "content" in keys else ["content", "value"]
        self._known = {*_KNOWN_KEYS, *self._role_keys, *self._content_keys}

    def is_message(self, item: Any) -> bool:
        return isinstance(item, dict) and not _present(item).keys().isdisjoint(self._role_keys)

    def read(self, item: Any) -> tuple[Message, bool]:
        """The message, and whether its weight lets it be trained."""
        if not isinstance(item, dict):
            raise Refusal("it must be an object with a role and content")
        # Nearly all messages are just a role and a text.
        if len(item) == 2 and type(content := item.get(self._content_keys[0])) is str:
            role = self._roles.get(str(item.get(self._role_keys[0])), "function_call")
            if role != "function_call" and (content.isascii() or not text_fault(content)):
                return {"role": role, "content": content}, True
        message = self._renamed(item)
        weight = message.pop("weight", 1)
        if message["role"] == "assistant" and weight not in (0, 1):
            raise Refusal(f"its weight is {weight!r}, and must be 0 or 1")
        _refuse_unprintable(message)
        _read_calls(message)
        _read_content(message)
        return message, bool(weight)

    def _renamed(self, item: dict[str, Any]) -> Message:
        """Other keys keep their spelling, for templates that read them. Nulls go, as in transformers."""
        given = {
            fold(key) if fold(str(key)) in self._known else key: value
            for key, value in item.items()
            if value is not None
        }
        name = next((given.pop(key) for key in self._role_keys if key in given), None)
        if name is None:
            raise Refusal(f"it has no {self._role_keys[0]!r}. Name its key with --message-keys role=KEY")
        if (role := self._roles.get(fold(str(name)))) is None:
            raise Refusal(f"the role {name!r} is unknown. Say whose it is, as in --role-names user={name}")
        key = next((key for key in self._content_keys if key in given), None)
        message = {"role": role} if key is None else {"role": role, "content": given.pop(key)}
        message |= {key: value for key, value in given.items() if key not in ("role", "content")}
        if role == "function_call":
            message |= {"role": "assistant", "tool_calls": message.get("content", ""), "content": ""}
        return message


def _refuse_unprintable(message: Message) -> None:
    for key in MEDIA_ROLES:
        if message.get(key):
            raise Refusal(f"it has {key}, and {TEXT_ONLY}")
    if message.get("tool_responses"):
        raise Refusal("it has tool_responses, which would be trained. Make each a message of the role tool")


def _read_calls(message: Message) -> None:
    calls = message.pop("tool_calls", None)
    if calls is None or calls == []:
        calls = message.pop("function_call", None)
    if calls is None:
        return
    if message["role"] != "assistant":
        raise Refusal(f"it has tool calls, and its role is {message['role']}")
    if isinstance(calls, str):
        try:
            calls = json.loads(calls)
        except ValueError as error:
            raise Refusal(f"its tool call is not JSON: {error}") from error
    if calls != []:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(item: Any) -> dict[str, Any]:
    call = _present(item) if isinstance(item, dict) else {}
    if isinstance(call.get("function"), dict):
        function = _present(call["function"])
    else:
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        if unread := call.keys() - {"id", "type", "index"}:
            raise Refusal(f"a tool call has {min(unread)!r}, and must have only a name and arguments")
    checked_text(function.get("name"), "the name of a tool call")
    if not isinstance(function.setdefault("arguments", {}), dict | str):
        raise Refusal(f"the arguments of {function['name']} must be an object, or its JSON")
    call.setdefault("type", "function")
    return call | {"function": function}


def _read_content(message: Message) -> None:
    content, role = message.get("content"), message["role"]
    if role == "tool" and isinstance(content, list) and not all(map(_is_part, content)):
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        _read_parts(message)
    elif not (role == "tool" and isinstance(content, dict)) and (
        content is not None or message.keys().isdisjoint(["tool_calls", *REASONING_KEYS])
    ):
        checked_text(content, "content")
    thoughts = [checked_text(message[key], key) for key in REASONING_KEYS if key in message]
    if thoughts:
        # The names under which transformers hands reasoning to a template.
        message.setdefault("thinking", thoughts[0])
        message["reasoning_content"] = thoughts[0]


def _is_part(item: Any) -> bool:
    """Tells content parts from a tool's result that happens to be a list."""
    kind = str(_present(item).get("type")) if isinstance(item, dict) else ""
    return any(word in kind.split("_") for word in ("text", "image", "audio", "video"))


def _read_parts(message: Message) -> None:
    parts, thoughts = [], []
    for item in message["content"]:
        part = _present(item) if isinstance(item, dict) else {"text": item}
        kind = fold(str(part.get("type", "text" if "text" in part else ", ".join(part))))
        if kind in ("text", "input_text", "output_text"):
            parts.append({"type": "text", "text": checked_text(part.get("text"), "a text part")})
        elif kind in ("thinking", "reasoning") and message.keys().isdisjoint(REASONING_KEYS):
            thoughts.append(checked_text(part.get(kind, part.get("text")), f"a {kind} part"))
        else:
            raise Refusal(f"it has a part of the type {kind!r}, and {TEXT_ONLY}")
    message["content"] = parts or ""
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
