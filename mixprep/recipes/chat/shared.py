"""What `chat` and `preference` share: each row is one or two conversations, encoded with a mask."""

from abc import abstractmethod
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError
from mixprep.ragged import Ints
from mixprep.recipes.base import BadRow, Prepared, Recipe, text_fault
from mixprep.recipes.chat.cells import Cells, cells_of
from mixprep.recipes.chat.conversation import Conversation, Dropped, Refusal, Rendered, Span
from mixprep.recipes.chat.messages import MessageReader
from mixprep.recipes.chat.printer import Printer
from mixprep.recipes.chat.quotes import Quotes
from mixprep.recipes.chat.rows import RowReader
from mixprep.recipes.chat.side import Mask, Side
from mixprep.recipes.chat.tokens import Marked, SpanEncoder
from mixprep.recipes.options import RecipeOptions
from mixprep.sources.batch import Batch
from mixprep.store.columns import Columns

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
    def faults(self, sides: list[Side]) -> dict[str, Mask]:
        """The rows to drop, by reason, once they have been cut to length."""

    @abstractmethod
    def columns(self, sides: list[Side]) -> Columns: ...

    def check(self, example: Example) -> None:
        """May refuse a row once it is rendered."""

    def __call__(self, batch: Batch) -> Prepared:
        reader, dropped = RowReader(self._messages, batch), Counter[str]()
        examples, bad = [], []
        for position, cells in enumerate(cells_of(batch, self.roles)):
            conversations = []
            try:
                conversations = self.read(reader, cells)
                examples.append(self._example(position, conversations))
            except Dropped as reason:
                dropped[str(reason)] += 1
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
        return Prepared(self.columns(sides), kept, bad, dict(+dropped), dict(+counts))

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

    def _sides(self, examples: list[Example]) -> list[Side]:
        joined = np.flatnonzero([example.joined for example in examples])
        sides = [self._encode([example.texts[n] for example in examples]) for n in range(self.sides)]
        if not len(joined):
            return sides
        return [side.enclosed(joined, self.encoder.spec, self.options.train_on == "all") for side in sides]

    def _too_long(self, sides: list[Side]) -> Mask:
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
        self, examples: list[Example], sides: list[Side], dropped: Counter[str]
    ) -> tuple[list[Side], Ints, Counter[str]]:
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
            dropped[reason] += int((keep & faulty).sum())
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
