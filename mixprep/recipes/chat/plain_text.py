"""What a conversation says, as the plain text that the filters compare."""

from collections.abc import Callable, Iterable, Sequence

from mixprep.dataset.side_columns import PlainText
from mixprep.recipes.chat.conversation import SYSTEM_ROLES, Conversation, Message, content_text


def plain_text(sides: Sequence[Conversation]) -> PlainText:
    """What was written before the assistant first speaks, and after, with no markup and no system message.

    Filters compare this text. Of the second side of a pair, only the messages that differ are added.
    """
    messages = sides[0].messages
    first = next((n for n, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
    others = [message for side in sides[1:] for message in side.messages if message not in messages]
    return _written(messages[:first]), _written(messages[first:] + others)


def _written(messages: Iterable[Message]) -> str:
    lines = []
    for message in messages:
        if message["role"] not in SYSTEM_ROLES:
            lines += [message.get("reasoning_content"), content_text(message), message.get("function_calls")]
            for call in message.get("tool_calls", ()):
                lines += [call["function"]["name"], call["function"]["arguments"]]
    return "\n".join(str(line) for line in lines if line)


def plain_text_by_roles(roles: Sequence[str]) -> Callable[[list[str]], PlainText]:
    """`plain_text` for chats with these speakers and nothing but text, as a function of their contents."""
    first = next((n for n, role in enumerate(roles) if role not in SYSTEM_ROLES), len(roles))
    answer = roles.index("assistant") if "assistant" in roles else len(roles)
    return lambda texts: ("\n".join(texts[first:answer]), "\n".join(texts[answer:]))
