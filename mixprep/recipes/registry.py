"""The recipes by name, and the choice of one from an input's columns."""

from collections.abc import Set

from mixprep.inputs.rows import RawRows, fold
from mixprep.recipes.accounting import column_names
from mixprep.recipes.base import Recipe
from mixprep.recipes.chat.recipes import ChatRecipe, PreferenceRecipe
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.text import TextRecipe
from mixprep.recipes.tldr import ComparisonsRecipe, TldrRecipe

# In the order in which `auto` tries them: the more columns a recipe needs, the sooner.
RECIPES: dict[str, type[Recipe]] = {
    "comparisons": ComparisonsRecipe,
    "tldr": TldrRecipe,
    "preference": PreferenceRecipe,
    "chat": ChatRecipe,
    "text": TextRecipe,
}
ALL_ROLES = frozenset(role for recipe in RECIPES.values() for role in recipe.roles)


def recipe_for(columns: Set[str]) -> str | None:
    return next((name for name, recipe in RECIPES.items() if recipe.matches(columns)), None)


def choose_recipe(batch: RawRows, options: RecipeOptions) -> str | None:
    """The recipe that `auto` takes for an input whose first rows are `batch`, or None if none fits.

    The roles that the user has mapped, `batch.roles`, decide alone if they can.
    """
    mapped = set(batch.roles)
    unmapped = set(map(fold, column_names(batch))) - set(map(fold, batch.roles.values()))
    for columns in (mapped, mapped | unmapped):
        for name, recipe in RECIPES.items():
            if recipe.matches(columns) and recipe.suits(batch, options):
                return name
    return None
