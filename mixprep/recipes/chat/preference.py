"""The recipe `preference`."""

from collections.abc import Set

from mixprep.recipes.base import Recipe
from mixprep.recipes.chat_options import PREFERENCE_ROLES


class PreferenceRecipe(Recipe):
    kind = "pairs"
    roles = PREFERENCE_ROLES
    option_names = (
        *("chat_template", "template_vars", "template_date", "message_keys", "role_names"),
        *("max_length", "overlong", "special_text"),
    )

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return {"chosen", "rejected"} <= columns
