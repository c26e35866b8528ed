"""The recipes by name, and the choice of one from an input's first rows."""

from contextlib import suppress
from dataclasses import replace

from mixprep.dataset.side_columns import PlainText
from mixprep.inputs.options import fold
from mixprep.inputs.rows import RawRows
from mixprep.recipes.base import Recipe
from mixprep.recipes.chat.conversation import Conversation, Refusal
from mixprep.recipes.chat.given import GivenPrompt, field_role
from mixprep.recipes.chat.messages import MessageReader
from mixprep.recipes.chat.parsing import RowParser, cells_of
from mixprep.recipes.chat.plain_text import plain_text
from mixprep.recipes.chat.recipes import ChatRecipe, PreferenceRecipe, PromptRecipe, UnpairedRecipe
from mixprep.recipes.forms import COLUMNS
from mixprep.recipes.options import PromptOptions, RecipeOptions
from mixprep.recipes.text import TextRecipe
from mixprep.recipes.tldr import ComparisonsRecipe, TldrRecipe
from mixprep.recipes.tokens import TokensRecipe

# In the order in which `auto` tries them: the more columns a recipe needs, the sooner.
RECIPES: dict[str, type[Recipe]] = {
    "comparisons": ComparisonsRecipe,
    "tldr": TldrRecipe,
    "preference": PreferenceRecipe,
    "unpaired": UnpairedRecipe,
    "chat": ChatRecipe,
    "tokens": TokensRecipe,
    "prompt": PromptRecipe,
    "text": TextRecipe,
}
ALL_ROLES = frozenset(role for recipe in RECIPES.values() for role in recipe.roles)


def choose_recipe(batch: RawRows, options: RecipeOptions) -> str | None:
    """The recipe that `auto` takes for an input whose first rows are `batch`, or None if none fits.

    The roles that the user has mapped, `batch.roles`, decide alone if they can.
    """
    if options.text_format is not None:
        return "text"
    if options.candidates is not None:
        return "chat" if options.min_margin is None else "preference"
    if fields := GivenPrompt(PromptOptions(prompt_format=options.prompt_format)).fields:
        # Those columns are the question, and nothing else.
        roles = {role: name for role, name in batch.roles.items() if role not in fields}
        roles |= {field_role(name): batch.name(name) for name in fields} | {"prompt": batch.name(fields[0])}
        batch = replace(batch, roles=roles)
    mapped = set(batch.roles)
    unmapped = set(map(fold, batch.names)) - set(map(fold, batch.roles.values()))
    for columns in (mapped, mapped | unmapped):
        for name, recipe in RECIPES.items():
            if recipe.matches(columns) and recipe.suits(batch, options):
                return name
    return None


def plain_text_of(batch: RawRows) -> list[PlainText | None]:
    """Each row's prompt and the rest of its text, as `TokenizedRows.plain_text` would have them.

    It needs no tokenizer, and never raises. A row that is no conversation, pair or prompt gives None.
    """
    reader, texts = MessageReader(RecipeOptions()), []
    for cells in cells_of(batch, dict.fromkeys(PreferenceRecipe.roles + ChatRecipe.roles)):
        parser, sides = RowParser(cells, batch, reader), list[Conversation]()
        with suppress(Refusal):
            if not cells.keys().isdisjoint(COLUMNS["rejected"]):
                sides = parser.pair()
        with suppress(Refusal):
            sides = sides or [parser.conversation()]
        with suppress(Refusal):
            sides = sides or [parser.prompt()]
        texts.append(plain_text(sides) if sides else None)
    return texts
