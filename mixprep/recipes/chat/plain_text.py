"""What a conversation says, as the plain text that the filters compare."""

from collections.abc import Sequence

import msgspec

from mixprep.dataset.side_columns import TURN_BORDER, PlainText
from mixprep.recipes.chat.conversation import SYSTEM_ROLES, Conversation, Message, content_text

_encode = msgspec.json.Encoder(order="sorted", enc_hook=str).encode


def plain_text(sides: Sequence[Conversation]) -> PlainText:
    """What was written before the assistant first speaks, what after, and the system prompt with the tools.

    Of the second side of a pair, only the messages that differ are added.
    """
    messages, tools = sides[0].messages, sides[0].tools
    first = next((n for n, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
    others = [message for side in sides[1:] for message in side.messages if message not in messages]
    system = [content_text(message) for message in messages if message["role"] in SYSTEM_ROLES]
    if tools:
        try:
            system.append(_encode(tools).decode())
        except UnicodeEncodeError:
            # They hold half of a surrogate pair, for which the row is refused once it is rendered.
            system.append(ascii(tools))
    return _turns(messages[:first]), _turns(messages[first:] + others), "\n".join(system)


def _turns(messages: Sequence[Message]) -> str:
    return TURN_BORDER.join(
        [_written(message) for message in messages if message["role"] not in SYSTEM_ROLES]
    )


def _written(message: Message) -> str:
    lines = [message.get("reasoning_content"), content_text(message), message.get("function_calls")]
    for call in message.get("tool_calls", ()):
        lines += [call["function"]["name"], call["function"]["arguments"]]
    return "\n".join([str(line) for line in lines if line])
