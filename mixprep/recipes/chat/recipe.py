"""The recipe `chat`."""

from collections.abc import Set

from mixprep.recipes.base import Recipe
from mixprep.recipes.chat_options import ANSWER_ROLES, CHAT_ROLES


class ChatRecipe(Recipe):
    roles = CHAT_ROLES
    option_names = (
        *("chat_template", "template_vars", "template_date", "message_keys", "role_names", "train_on"),
        *("max_length", "overlong", "special_text"),
    )

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        asks = columns & {"instruction", "prompt", "question", "input"}
        return bool(columns & {"messages", "conversations", "conversation"} or (asks and columns & set(ANSWER_ROLES)))
