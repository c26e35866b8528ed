"""The recipe `chat`."""

from collections.abc import Set

from mixprep.recipes.chat.cells import Cells
from mixprep.recipes.chat.conversation import Conversation, Dropped, Refusal, Rendered, Span
from mixprep.recipes.chat.rows import RowReader
from mixprep.recipes.chat.shared import SHARED_OPTIONS, ConversationRecipe
from mixprep.recipes.chat.side import Mask, Side
from mixprep.recipes.chat_options import ANSWER_ROLES, CHAT_ROLES, MESSAGES_ROLES, QUESTION_ROLES
from mixprep.store.columns import Columns, sequence_columns


class ChatRecipe(ConversationRecipe):
    roles = CHAT_ROLES
    option_names = (*SHARED_OPTIONS, "train_on")

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        has_pair = not columns.isdisjoint(QUESTION_ROLES) and not columns.isdisjoint(ANSWER_ROLES)
        return has_pair or not columns.isdisjoint(MESSAGES_ROLES)

    def read(self, reader: RowReader, cells: Cells) -> list[Conversation]:
        return [reader.conversation(cells)]

    def spans(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        if self.options.train_on == "all":
            return [(0, len(rendered.text))]
        turns, untrained = rendered.turns, conversation.untrained
        if self.options.train_on == "last":
            turns = [turn for turn in turns if turn[0] == turns[-1][0]]
        if untrained:
            if any(0 < len(untrained.intersection(messages)) < len(messages) for messages, _ in turns):
                raise Refusal("the chat template makes one turn of messages whose weights differ")
            turns = [turn for turn in turns if turn[0][0] not in untrained]
        if not turns:
            raise Dropped("nothing_to_train")
        return [span for _, span in turns]

    def faults(self, sides: list[Side]) -> dict[str, Mask]:
        return {"nothing_to_train": sides[0].first_trained() == sides[0].ids.lengths}

    def columns(self, sides: list[Side]) -> Columns:
        return sequence_columns(sides[0].ids, sides[0].trained, self.encoder.spec.info.size)
