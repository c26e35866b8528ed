"""The recipe `preference`."""

from collections.abc import Set
from os.path import commonprefix

import numpy as np

from mixprep.ragged import Ints
from mixprep.recipes.chat.cells import Cells
from mixprep.recipes.chat.conversation import Conversation, Dropped, Refusal, Rendered, Span
from mixprep.recipes.chat.rows import RowReader
from mixprep.recipes.chat.shared import SHARED_OPTIONS, ConversationRecipe, Example
from mixprep.recipes.chat.side import Mask, Side
from mixprep.recipes.chat_options import PREFERENCE_ROLES
from mixprep.store.columns import Columns, pair_columns


class PreferenceRecipe(ConversationRecipe):
    kind = "pairs"
    sides = 2
    roles = PREFERENCE_ROLES
    option_names = SHARED_OPTIONS

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return {"chosen", "rejected"} <= columns

    def read(self, reader: RowReader, cells: Cells) -> list[Conversation]:
        """Marks as the prompt all messages before the first that differs."""
        chosen, rejected = reader.pair(cells)
        if chosen.messages == rejected.messages:
            raise Dropped("identical_pair")
        if chosen.joinable != rejected.joinable:
            raise Refusal("one side is text and the other is messages. Give both in one form", "rejected")
        pairs = list(zip(chosen.messages, rejected.messages, strict=False))
        shared = next((n for n, (one, other) in enumerate(pairs) if one != other), len(pairs) - 1)
        if any(message["role"] != "assistant" for message in pairs[shared]):
            cause = f"the sides must share a prompt and then answer it, but see message {shared + 1} of each"
            raise Refusal(cause, "rejected")
        chosen.untrained = rejected.untrained = frozenset(range(shared))
        return [chosen, rejected]

    def spans(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        starts = [
            start for messages, (start, _) in rendered.turns if messages[-1] not in conversation.untrained
        ]
        if not starts:
            raise Dropped("nothing_to_train")
        return [(starts[0], len(rendered.text))]

    def check(self, example: Example) -> None:
        chosen, rejected = example.texts
        if example.joined and len(example.conversations[0].messages) == 1:
            # No prompt is given, so it is the text that both sides start with.
            shared = len(commonprefix([chosen.text, rejected.text]))  # noqa: RUF071
            for side in example.texts:
                side.spans = [(shared, len(side.text))]
        start = min(side.spans[0][0] for side in example.texts)
        if chosen.text[:start] != rejected.text[:start]:
            raise Refusal("the chat template prints the prompt differently for the two sides", "rejected")

    def faults(self, sides: list[Side]) -> dict[str, Mask]:
        chosen, rejected = (side.ids for side in sides)
        return {
            "nothing_to_train": _prompt_lengths(sides) >= np.minimum(chosen.lengths, rejected.lengths),
            "identical_pair": chosen.common_prefix(rejected) == np.maximum(chosen.lengths, rejected.lengths),
        }

    def columns(self, sides: list[Side]) -> Columns:
        return pair_columns(sides[0].ids, sides[1].ids, _prompt_lengths(sides), self.encoder.spec.info.size)


def _prompt_lengths(sides: list[Side]) -> Ints:
    """A token that straddles the border on one side belongs to the answers."""
    chosen, rejected = sides
    before_answers = np.minimum(chosen.first_trained(), rejected.first_trained())
    return np.minimum(before_answers, chosen.ids.common_prefix(rejected.ids))
