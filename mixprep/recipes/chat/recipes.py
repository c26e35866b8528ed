"""The recipes whose rows are conversations: `chat` and `preference`."""

from abc import abstractmethod
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import dataclass, field
from os.path import commonprefix

import numpy as np

from mixprep.dataset.columns import Columns, pair_columns, sequence_columns
from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError
from mixprep.inputs.rows import RawRows
from mixprep.ragged import Ints
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows, text_fault
from mixprep.recipes.chat.conversation import Conversation, Dropped, Refusal, Rendered, Span
from mixprep.recipes.chat.parsing import Cells, MessageReader, RowReader, cells_of
from mixprep.recipes.chat.rendering import Printer, Quotes
from mixprep.recipes.chat.tokens import Marked, Mask, MaskedIds, SpanEncoder
from mixprep.recipes.options import (
    ANSWER_ROLES,
    CHAT_ROLES,
    MESSAGES_ROLES,
    PREFERENCE_ROLES,
    QUESTION_ROLES,
    RecipeOptions,
)

SHARED_OPTIONS = (
    *("chat_template", "template_vars", "template_date", "message_keys", "role_names"),
    *("max_length", "overlong", "special_text"),
)


@dataclass(slots=True)
class Example:
    """A row on its way, with one entry in each list for a sequence and two for a pair."""

    position: int
    conversations: list[Conversation]
    texts: list[Marked] = field(default_factory=list)
    joined: bool = False
    quotes: bool = False
    turns_lost_text: int = 0
    lost_end_marker: bool = False
    shortened: bool = False


class ConversationRecipe(Recipe):
    sides = 1

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        if options.overlong == "split":
            raise OptionError(
                "a conversation can't be split. Use --overlong drop, truncate or drop-oldest-turns."
            )
        self._messages, self._printer = MessageReader(options), Printer(options, encoder.spec)
        self._quotes, self._encode = Quotes(encoder.spec.control_tokens), SpanEncoder(encoder)

    @abstractmethod
    def read(self, reader: RowReader, cells: Cells) -> list[Conversation]: ...

    @abstractmethod
    def spans(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        """What to train on."""

    @abstractmethod
    def faults(self, sides: list[MaskedIds]) -> dict[str, Mask]:
        """The rows to drop, by reason, once they have been cut to length."""

    @abstractmethod
    def columns(self, sides: list[MaskedIds]) -> Columns: ...

    def check(self, example: Example) -> None:
        """May refuse a row once it is rendered."""

    def __call__(self, batch: RawRows) -> TokenizedRows:
        reader, dropped = RowReader(self._messages, batch), defaultdict[str, list[int]](list)
        examples, bad = [], []
        for position, cells in enumerate(cells_of(batch, self.roles)):
            conversations = []
            try:
                conversations = self.read(reader, cells)
                examples.append(self._example(position, conversations))
            except Dropped as reason:
                dropped[str(reason)].append(position)
            except Refusal as refusal:
                role = refusal.role or conversations[0].role
                bad.append(BadRow(position, batch.name(role), str(refusal)))
        sides = self._sides(examples)
        if self.options.overlong == "drop-oldest-turns" and len(
            long := np.flatnonzero(self._too_long(sides))
        ):
            for row in long.tolist():
                examples[row] = self._shortened(examples[row])
            sides = self._sides(examples)
        sides, rows, counts = self._limit(examples, sides, dropped)
        kept = np.array([examples[row].position for row in rows.tolist()], np.int64)
        return TokenizedRows(
            self.columns(sides),
            kept,
            bad,
            {reason: sorted(rows) for reason, rows in dropped.items() if rows},
            dict(+counts),
        )

    def _example(self, position: int, conversations: list[Conversation]) -> Example:
        example = Example(position, conversations, joined=self._printer.joins(conversations[0]))
        for conversation in conversations:
            if not any(len(message) > 2 or message.get("content") != "" for message in conversation.messages):
                raise Dropped("empty")
            quotes = self._quotes.found_in(conversation)
            if quotes and self.options.special_text == "drop":
                raise Dropped("special_text")
            rendered = self._printer(conversation)
            if fault := text_fault(rendered.text):
                raise Refusal(fault)
            marked = Marked(rendered.text, self.spans(conversation, rendered))
            if quotes and self.options.special_text == "escape":
                marked.controls = self._quotes.real_controls(conversation, marked.text, self._printer.text)
            example.texts.append(marked)
            example.quotes |= quotes
            example.lost_end_marker |= rendered.lost_end_marker
            example.turns_lost_text = max(example.turns_lost_text, rendered.turns_lost_text)
        self.check(example)
        return example

    def _sides(self, examples: list[Example]) -> list[MaskedIds]:
        joined = np.flatnonzero([example.joined for example in examples])
        sides = [self._encode([example.texts[n] for example in examples]) for n in range(self.sides)]
        if not len(joined):
            return sides
        return [side.enclosed(joined, self.encoder.spec, self.options.train_on == "all") for side in sides]

    def _too_long(self, sides: list[MaskedIds]) -> Mask:
        longest: Ints = np.max([side.ids.lengths for side in sides], axis=0)
        return longest > (self.options.max_length or np.inf)

    def _shortened(self, example: Example) -> Example:
        """The longest ending of the conversation that fits, if any does."""
        starts = sorted(set.intersection(*(set(c.exchanges()) for c in example.conversations)))
        tried: dict[int, Example] = {}

        def fits(start: int) -> bool:
            try:
                tried[start] = self._example(
                    example.position, [c.starting_at(start) for c in example.conversations]
                )
            except (Dropped, Refusal):
                # Too little is left, so the search must turn back.
                return True
            return not self._too_long(self._sides([tried[start]]))[0]

        found = bisect_left(starts, True, key=fits)
        if found == len(starts) or starts[found] not in tried:
            return example
        tried[starts[found]].shortened = True
        return tried[starts[found]]

    def _limit(
        self, examples: list[Example], sides: list[MaskedIds], dropped: dict[str, list[int]]
    ) -> tuple[list[MaskedIds], Ints, Counter[str]]:
        """Applies the length limit, and gives the rows that remain, their positions and their counts."""
        long, limit = self._too_long(sides), self.options.max_length
        faults, unended = (
            {"overlong": long},
            np.array([example.lost_end_marker for example in examples], bool),
        )
        if limit and self.options.overlong == "truncate":
            faults = {}
            unended |= np.any([side.cut_within_turn(limit) for side in sides], axis=0)
            sides = [side.cut(limit) for side in sides]
        keep = np.ones(len(examples), bool)
        for reason, faulty in (faults | self.faults(sides)).items():
            dropped[reason] += [examples[row].position for row in np.flatnonzero(keep & faulty)]
            keep &= ~faulty
        rows = np.flatnonzero(keep)
        kept = [examples[row] for row in rows.tolist()]
        counts = Counter(
            truncated=int(long[keep].sum()) + sum(example.shortened for example in kept),
            lost_end_marker=int(unended[keep].sum()),
            quoted_control_tokens=sum(example.quotes for example in kept),
            turns_lost_text=sum(example.turns_lost_text for example in kept),
        )
        return [side.take(rows) for side in sides], rows, counts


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

    def faults(self, sides: list[MaskedIds]) -> dict[str, Mask]:
        return {"nothing_to_train": sides[0].first_trained() == sides[0].ids.lengths}

    def columns(self, sides: list[MaskedIds]) -> Columns:
        return sequence_columns(sides[0].ids, sides[0].trained, self.encoder.spec.info.size)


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

    def faults(self, sides: list[MaskedIds]) -> dict[str, Mask]:
        chosen, rejected = (side.ids for side in sides)
        return {
            "nothing_to_train": _prompt_lengths(sides) >= np.minimum(chosen.lengths, rejected.lengths),
            "identical_pair": chosen.common_prefix(rejected) == np.maximum(chosen.lengths, rejected.lengths),
        }

    def columns(self, sides: list[MaskedIds]) -> Columns:
        return pair_columns(sides[0].ids, sides[1].ids, _prompt_lengths(sides), self.encoder.spec.info.size)


def _prompt_lengths(sides: list[MaskedIds]) -> Ints:
    """A token that straddles the border on one side belongs to the answers."""
    chosen, rejected = sides
    before_answers = np.minimum(chosen.first_trained(), rejected.first_trained())
    return np.minimum(before_answers, chosen.ids.common_prefix(rejected.ids))
