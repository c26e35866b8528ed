"""The recipes whose rows are conversations: `chat`, `preference`, `unpaired` and `prompt`."""

from abc import abstractmethod
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from os.path import commonprefix
from typing import Any, ClassVar

import numpy as np

from mixprep.dataset.columns import Columns, pair_columns, sequence_columns, unpaired_columns
from mixprep.dataset.kinds import PAIRS, PROMPTS, UNPAIRED
from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.inputs.rows import RawRows
from mixprep.ragged import Ints, Mask
from mixprep.recipes.accounting import QUOTED_TOKEN, Remark, columns_read
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows, text_fault
from mixprep.recipes.chat.checks import NO_PROMPT, WEIGHTS_IN_PAIR, Checks, lost_messages
from mixprep.recipes.chat.conversation import (
    Conversation,
    Dropped,
    Refusal,
    Span,
    TemplateRefusal,
    content_text,
)
from mixprep.recipes.chat.example import Example
from mixprep.recipes.chat.masking import Masker, Rendered
from mixprep.recipes.chat.messages import MessageReader
from mixprep.recipes.chat.parsing import RowParser, cells_of, columns_of
from mixprep.recipes.chat.plain import ROLES, PlainChats
from mixprep.recipes.chat.plain_text import plain_text
from mixprep.recipes.chat.rendering import Printer, Quotes
from mixprep.recipes.chat.tokens import Marked, MaskedIds, SpanEncoder
from mixprep.recipes.forms import (
    AMBIGUOUS_COLUMNS,
    ANSWER_WORDS,
    COLUMNS,
    columns_for,
    looks_like_messages,
    words_of,
)
from mixprep.recipes.options import RecipeOptions

_OPTIONS = (
    *("chat_template", "template_vars", "template_date", "keep_text", "message_keys", "role_names"),
    *("max_length", "overlong", "special_text"),
)
_PROMPT_ROLES = columns_for(
    "conversation", "question", "context", "history", "system", "tools", "variables", "media"
)
_CHAT_ROLES = (*_PROMPT_ROLES, *columns_for("answer", "reasoning", "weights"))

_TURNS_DROPPED = Remark(
    "turns_dropped",
    "Some turns of the conversation were dropped, for instance as too long, while its others are kept.",
)


@dataclass
class _LeftOut:
    """The rows of a batch that give no example."""

    bad: list[BadRow] = field(default_factory=list)
    reasons: dict[int, str] = field(default_factory=dict)
    """By position, why a row was dropped, or one of its turns under `train_on: each`."""

    def add(self, position: int, column: str, error: Dropped | Refusal) -> None:
        if isinstance(error, Dropped):
            self.reasons.setdefault(position, str(error))
        else:
            self.bad.append(
                BadRow(position, column, str(error), isinstance(error, TemplateRefusal), error.fix)
            )
            self.reasons.pop(position, None)


class ConversationRecipe(Recipe):
    """The steps that all four share: parse, render, mask, encode, apply the length limit, and count."""

    sides: ClassVar[int] = 1
    option_names: ClassVar[tuple[str, ...]] = _OPTIONS
    ways_to_shorten: ClassVar[tuple[str, ...]] = ("truncate", "drop-oldest-turns")
    generation_prompt: ClassVar[bool] = False

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        if options.overlong == "split":
            raise OptionError(
                "a conversation can't be split. Use ",
                Option("overlong", "drop"),
                ", truncate or drop-oldest-turns.",
            )
        self._printer = Printer(options, encoder.spec, self.generation_prompt)
        self._masker = Masker(self._printer, encoder.spec, options.train_on)
        self._reader = MessageReader(options, self._printer)
        self._checks = Checks(self._printer, encoder.spec)
        self._quotes = Quotes(encoder.spec.sanitized_tokens or encoder.spec.control_tokens)
        # Such a tokenizer's own `apply_chat_template` encodes quoted control tokens as text.
        self._escapes = options.special_text == "escape" or encoder.spec.sanitizes
        self._encode = SpanEncoder(encoder)

    @staticmethod
    @abstractmethod
    def parse(position: int, parser: RowParser) -> Example:
        """The row's conversations, not yet rendered. May raise Dropped or Refusal."""

    @abstractmethod
    def columns(self, examples: list[Example], sides: list[MaskedIds]) -> Columns: ...

    @abstractmethod
    def text_columns(self, example: Example) -> dict[str, Any]:
        """The row as TRL's trainers read it."""

    def spans(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        return self._masker.trained_spans(conversation, rendered)

    def check(self, example: Example) -> None:
        """May refuse a row once it is rendered, or add remarks to it."""

    def faults(self, sides: list[MaskedIds]) -> dict[str, Mask]:
        """The rows to drop, by reason, once they have been cut to length."""
        return {"nothing_to_train": sides[0].first_trained() == sides[0].ids.lengths}

    def enclose(self, side: MaskedIds, rows: Ints) -> MaskedIds:
        """Gives the rows that had no template their special tokens."""
        return side.enclosed(rows, self.encoder.spec, self.options.train_on == "all")

    def examples(self, batch: RawRows, left_out: _LeftOut, roles: set[str]) -> list[Example]:
        """The batch's rendered rows, in order. Adds the roles that were read to `roles`."""
        return self._rendered(self._parsed(batch, range(len(batch)), left_out, roles), batch, left_out)

    def __call__(self, batch: RawRows) -> TokenizedRows:
        left_out, roles = _LeftOut(), set[str]()
        examples = self.examples(batch, left_out, roles)
        sides = self._sides(examples)
        if self.options.overlong == "drop-oldest-turns" and self._too_long(sides).any():
            for row in np.flatnonzero(self._too_long(sides)).tolist():
                examples[row] = self._shortened(examples[row], batch)
            sides = self._sides(examples)
        longest = max(int(side.ids.lengths.max(initial=0)) for side in sides)
        examples, sides = self._within_limit(examples, sides, left_out.reasons)
        made = TokenizedRows(
            self.columns(examples, sides),
            np.array([example.position for example in examples], np.int64),
            sorted(left_out.bad, key=attrgetter("position")),
            text_columns=self._text_columns(examples),
            plain_text=[example.plain_text for example in examples],
            read=columns_read(batch, [role for role in self.roles if role in roles]),
            longest=longest,
        )
        return self._accounted(made, examples, left_out.reasons)

    def _parsed(
        self, batch: RawRows, positions: Sequence[int], left_out: _LeftOut, roles: set[str]
    ) -> list[Example]:
        examples = []
        for position, cells in zip(positions, cells_of(batch, self.roles, positions), strict=True):
            parser = RowParser(cells, batch, self._reader)
            try:
                examples.append(self.parse(position, parser))
            except (Dropped, Refusal) as error:
                left_out.add(position, batch.name(error.role or "messages"), error)
            roles |= parser.read
        return examples

    def _rendered(self, parsed: list[Example], batch: RawRows, left_out: _LeftOut) -> list[Example]:
        examples = []
        for example in parsed:
            role, rows = example.conversations[0].role, []
            example.plain_text = plain_text(example.conversations)
            turns = self._masker.turns_as_rows(example.conversations[0])
            for row in [replace(example, conversations=[turn]) for turn in turns] or [example]:
                try:
                    rows.append(self._render(row, batch.name(role)))
                except (Dropped, Refusal) as error:
                    left_out.add(row.position, batch.name(error.role or role), error)
                    if isinstance(error, Refusal):
                        rows = []
                        break
            examples += rows
        return examples

    def _render(self, example: Example, column: str = "messages") -> Example:
        example.joined = self._printer.joins(example.conversations[0])
        for conversation in example.conversations:
            if not any(len(message) > 2 or message.get("content") != "" for message in conversation.messages):
                raise Dropped("empty")
            quotes = self._quotes.found_in(conversation)
            if quotes and self.options.special_text == "drop":
                raise Dropped("special_text")
            rendered = self._masker.render(conversation)
            if fault := text_fault(rendered.text):
                raise Refusal(fault)
            marked = Marked(rendered.text, self.spans(conversation, rendered))
            if quotes and self._escapes:
                marked.controls = self._quotes.real_controls(conversation, marked.text, self._printer.text)
            trained = self._masker.trained_messages(conversation)
            lost = len(lost_messages(rendered, trained)) + rendered.omissions.tools
            remarks = self._checks.of_row(conversation, rendered, trained, quotes, column)
            example.rendered, example.texts = (*example.rendered, rendered), (*example.texts, marked)
            example.remarks = (*example.remarks, *remarks)
            example.quotes |= quotes
            example.lost_end_marker |= rendered.lost_end_marker
            example.turns_lost_text = max(example.turns_lost_text, lost)
        self.check(example)
        return example

    def _sides(self, examples: list[Example]) -> list[MaskedIds]:
        joined = np.flatnonzero([example.joined for example in examples])
        sides = [self._encode([example.texts[n] for example in examples]) for n in range(self.sides)]
        return [self.enclose(side, joined) for side in sides] if len(joined) else sides

    def _too_long(self, sides: list[MaskedIds]) -> Mask:
        longest: Ints = np.max([side.ids.lengths for side in sides], axis=0)
        return longest > (self.options.max_length or np.inf)

    def _shortened(self, example: Example, batch: RawRows) -> Example:
        """The longest ending of the conversation that fits, if any does."""
        starts = sorted(set.intersection(*(set(c.exchanges()) for c in example.conversations)))
        tried: dict[int, Example] = {}

        def fits(start: int) -> bool:
            endings = [conversation.starting_at(start) for conversation in example.conversations]
            shorter = Example(
                example.position, endings, example.plain_text, label=example.label, shortened=True
            )
            try:
                tried[start] = self._render(shorter, batch.name(endings[0].role))
            except (Dropped, Refusal):
                # Too little is left, so the search must turn back.
                return True
            return not self._too_long(self._sides([shorter]))[0]

        found = bisect_left(starts, True, key=fits)
        return tried.get(starts[found], example) if found < len(starts) else example

    def _within_limit(
        self, examples: list[Example], sides: list[MaskedIds], reasons: dict[int, str]
    ) -> tuple[list[Example], list[MaskedIds]]:
        """The rows that remain once the length limit is applied. The others get an entry in `reasons`."""
        long, limit = self._too_long(sides), self.options.max_length
        faults = {"overlong": long}
        if limit and self.options.overlong == "truncate":
            unended = np.any([side.cut_within_turn(limit) for side in sides], axis=0)
            for row in np.flatnonzero(long).tolist():
                examples[row].shortened = True
                examples[row].lost_end_marker |= bool(unended[row])
            faults, sides = {}, [side.cut(limit) for side in sides]
        keep = np.ones(len(examples), bool)
        for reason, faulty in (faults | self.faults(sides)).items():
            for row in np.flatnonzero(keep & faulty).tolist():
                reasons.setdefault(examples[row].position, reason)
            keep &= ~faulty
        if keep.all():
            return examples, sides
        rows = np.flatnonzero(keep)
        return [examples[row] for row in rows.tolist()], [side.take(rows) for side in sides]

    def _text_columns(self, examples: list[Example]) -> dict[str, list[Any]]:
        if not (self.options.keep_text or self.keeps_input):
            return {}
        rows = [
            self.text_columns(example) | {"tools": example.conversations[0].tools} for example in examples
        ]
        columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
        return {name: values for name, values in columns.items() if name != "tools" or any(values)}

    def _accounted(
        self, made: TokenizedRows, examples: list[Example], reasons: dict[int, str]
    ) -> TokenizedRows:
        """`made`, with its drops, counts and findings."""
        kept = set(made.kept.tolist())
        drops, found = defaultdict[str, list[int]](list), defaultdict[Remark, set[int]](set)
        for position, reason in sorted(reasons.items()):
            if position in kept:
                found[_TURNS_DROPPED].add(position)
            else:
                drops[reason].append(position)
        for example in examples:
            for remark in example.remarks:
                found[remark].add(example.position)
        if self._escapes:
            found.pop(QUOTED_TOKEN, None)
        if foreign := self._checks.of_template():
            found[foreign] = {example.position for example in examples if not example.joined}
        counts = Counter(
            truncated=sum(map(attrgetter("shortened"), examples)),
            lost_end_marker=sum(map(attrgetter("lost_end_marker"), examples)),
            quoted_control_tokens=sum(map(attrgetter("quotes"), examples)),
            turns_lost_text=sum(map(attrgetter("turns_lost_text"), examples)),
            split_documents=len(set(made.kept[1:][made.kept[1:] == made.kept[:-1]].tolist())),
            extra_rows_from_splitting=len(examples) - len(kept),
        )
        counted = {(remark.counted_as, at) for remark in found if remark.counted_as for at in found[remark]}
        counts.update(name for name, _ in sorted(counted))
        return replace(
            made,
            drops=dict(drops),
            counts=dict(+counts),
            # `prepare` adds the unread columns. These are the keys, as COLUMN.KEY.
            unread=list(dict.fromkeys(remark.unread for remark in found if "." in remark.unread)),
            findings=[
                finding for remark, positions in found.items() for finding in remark.at(sorted(positions))
            ],
        )


def _prompt_and_answer(example: Example, side: int = 0) -> tuple[Any, Any]:
    """As messages, or as two texts where no template was used, which is TRL's other form."""
    rendered, start = example.rendered[side], example.conversations[side].answer_start
    if example.joined:
        start = example.texts[side].spans[0][0]
        return rendered.text[:start], rendered.text[start:]
    return rendered.messages[:start], rendered.messages[start:]


def _has_any(columns: Set[str], *meanings: str) -> bool:
    names = set(columns_for(*meanings))
    return not columns.isdisjoint(names - AMBIGUOUS_COLUMNS if "text" in columns else names)


def _values(batch: RawRows, meaning: str) -> list[Any]:
    """All values but nulls, of the columns that have this meaning."""
    columns = columns_of(batch, COLUMNS[meaning])
    return [value for role in COLUMNS[meaning] for value in columns.get(role, ()) if value is not None]


class ChatRecipe(ConversationRecipe):
    """Rows for SFT, with a mask over the assistant's turns."""

    revision = 2
    roles: ClassVar[tuple[str, ...]] = _CHAT_ROLES
    option_names = (*_OPTIONS, "train_on")

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        is_exchange = _has_any(columns, "question", "context") and _has_any(columns, "answer")
        return is_exchange or _has_any(columns, "conversation")

    @staticmethod
    def suits(batch: RawRows, options: RecipeOptions) -> bool:
        """Unless the assistant never speaks, and `train_on` doesn't ask for this recipe."""
        if options.train_on != "assistant" or _values(batch, "answer"):
            return True
        reader, has_prompts = MessageReader(options), False
        for cells in cells_of(batch, _CHAT_ROLES):
            try:
                messages = RowParser(cells, batch, reader).conversation().messages
            except Refusal:
                return True
            if any(message["role"] == "assistant" for message in messages):
                return True
            has_prompts = has_prompts or bool(messages)
        return not has_prompts

    @staticmethod
    def parse(position: int, parser: RowParser) -> Example:
        return Example(position, [parser.conversation()])

    def examples(self, batch: RawRows, left_out: _LeftOut, roles: set[str]) -> list[Example]:
        """As for the other recipes, but plain chats take a short cut."""
        if self._plain is None:
            return super().examples(batch, left_out, roles)
        columns = columns_of(batch, self.roles)
        if len(columns) == 1 and columns.keys() <= set(COLUMNS["conversation"]):
            # With no other column to consider, a plain chat needs no parsing either.
            [(role, chats)] = columns.items()
            plain = self._plain.examples(chats, *self._reader.plain_keys(chats), self._reader.speakers)
            roles.add(role)
            done = {example.position for example in plain}
            parsed = self._parsed(batch, [n for n in range(len(batch)) if n not in done], left_out, roles)
        else:
            parsed = self._parsed(batch, range(len(batch)), left_out, roles)
            chats = [None] * len(batch)
            for example in parsed:
                [conversation] = example.conversations
                chats[example.position] = conversation.messages if conversation.is_only_messages() else None
            plain = self._plain.examples(chats, "role", "content", {role: role for role in ROLES})
            done = {example.position for example in plain}
            parsed = [example for example in parsed if example.position not in done]
        return sorted(plain + self._rendered(parsed, batch, left_out), key=attrgetter("position"))

    @cached_property
    def _plain(self) -> PlainChats | None:
        """None where the options need each row's messages, which the short cut doesn't keep."""
        options, renderer = self.options, self._printer.default
        if options.keep_text or options.train_on == "each" or options.overlong == "drop-oldest-turns":
            return None
        if renderer is None:
            return None
        return PlainChats(renderer, self._render, self._masker.locator(renderer).tags | self._quotes.tokens)

    def columns(self, examples: list[Example], sides: list[MaskedIds]) -> Columns:
        return sequence_columns(sides[0].ids, sides[0].trained, self.encoder.spec.info.size)

    def text_columns(self, example: Example) -> dict[str, Any]:
        return {"messages": example.rendered[0].messages}


class UnpairedRecipe(ConversationRecipe):
    """One answer, marked good or bad, as KTO takes it. Only that answer is trained."""

    kind = UNPAIRED
    roles = (*_CHAT_ROLES, *COLUMNS["label"])

    matches = staticmethod(ChatRecipe.matches)

    @staticmethod
    def suits(batch: RawRows, options: RecipeOptions) -> bool:
        """0 and 1 may be the first classes of many, so only true and false choose it unasked."""
        labels = _values(batch, "label")
        is_mapped = not batch.roles.keys().isdisjoint(COLUMNS["label"])
        are_flags = all(str(label).strip().lower() in ("true", "false") for label in labels)
        is_unpaired = is_mapped or (bool(labels) and are_flags and options.train_on == "assistant")
        return is_unpaired and ChatRecipe.suits(batch, options)

    @staticmethod
    def parse(position: int, parser: RowParser) -> Example:
        conversation = parser.conversation()
        messages, start = conversation.messages, conversation.answer_start
        if not messages or messages[-1]["role"] != "assistant":
            raise Refusal("it must end with the answer that the label is about", conversation.role)
        if start is None:
            start = max((n + 1 for n, m in enumerate(messages) if m["role"] != "assistant"), default=0)
        return Example(position, [conversation.answering_at(start)], label=parser.label())

    def columns(self, examples: list[Example], sides: list[MaskedIds]) -> Columns:
        label = np.array([example.label for example in examples], bool)
        return unpaired_columns(sides[0].ids, sides[0].trained, label, self.encoder.spec.info.size)

    def text_columns(self, example: Example) -> dict[str, Any]:
        return dict(zip(("prompt", "completion"), _prompt_and_answer(example), strict=True))


class PromptRecipe(ConversationRecipe):
    """Prompts for RL: the ids end with the generation prompt, and none is trained."""

    kind = PROMPTS
    roles = _PROMPT_ROLES
    keeps_input = True
    ways_to_shorten = ("drop-oldest-turns",)
    generation_prompt = True

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        if options.overlong == "truncate":
            raise OptionError(
                "a cut prompt would lose its generation prompt. Use ",
                Option("overlong", "drop"),
                " or drop-oldest-turns.",
            )

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return _has_any(columns, "conversation") or ("text" not in columns and _has_any(columns, "question"))

    @staticmethod
    def suits(batch: RawRows, options: RecipeOptions) -> bool:
        """The rows must hold no answer, even where the user has mapped only the prompt.

        A question beside a column such as `best_answer` may be meant for SFT, so the user must say.
        """
        if any(_values(batch, meaning) for meaning in ("answer", "chosen", "rejected")):
            return False
        prompts = _values(batch, "conversation") or _values(batch, "question")
        is_text = not _values(batch, "conversation") and not any(map(looks_like_messages, prompts))
        return not (is_text and any(not ANSWER_WORDS.isdisjoint(words_of(name)) for name in batch.names))

    @staticmethod
    def parse(position: int, parser: RowParser) -> Example:
        return Example(position, [parser.prompt()])

    def spans(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        return []

    def faults(self, sides: list[MaskedIds]) -> dict[str, Mask]:
        return {}

    def enclose(self, side: MaskedIds, rows: Ints) -> MaskedIds:
        """The model goes on from a prompt, so it gets BOS and no EOS."""
        ids = side.ids.replace(rows, side.ids.take(rows).wrap(self.encoder.spec.prefix, ()))
        return MaskedIds(ids, np.zeros(len(ids.values), bool))

    def columns(self, examples: list[Example], sides: list[MaskedIds]) -> Columns:
        return sequence_columns(sides[0].ids, sides[0].trained, self.encoder.spec.info.size)

    def text_columns(self, example: Example) -> dict[str, Any]:
        [rendered] = example.rendered
        return {"prompt": rendered.text if example.joined else rendered.messages}


class PreferenceRecipe(ConversationRecipe):
    """A chosen and a rejected answer to one prompt."""

    kind = PAIRS
    revision = 2
    sides = 2
    roles = (*_PROMPT_ROLES, *columns_for("chosen", "rejected", "answer"))

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return _has_any(columns, "rejected") and _has_any(columns, "chosen", "conversation", "answer")

    @staticmethod
    def suits(batch: RawRows, options: RecipeOptions) -> bool:
        """With no column for the chosen side, `rejected` may be a flag, or be left out on purpose."""
        if _values(batch, "chosen") or not batch.roles.keys().isdisjoint(COLUMNS["rejected"]):
            return True
        wants_chat = options.train_on != "assistant" or _has_any(batch.roles.keys(), "answer")
        return not wants_chat and any(
            v and isinstance(v, str | list | dict) for v in _values(batch, "rejected")
        )

    @staticmethod
    def parse(position: int, parser: RowParser) -> Example:
        """Marks as the prompt all messages before the first that differs."""
        chosen, rejected = parser.pair()
        if chosen.messages == rejected.messages:
            raise Dropped("identical_pair")
        if chosen.joinable != rejected.joinable:
            raise Refusal("one side is text and the other is messages. Give both in one form", rejected.role)
        pairs = list(zip(chosen.messages, rejected.messages, strict=False))
        shared = next((n for n, (one, other) in enumerate(pairs) if one != other), len(pairs) - 1)
        if any(message["role"] != "assistant" for message in pairs[shared]):
            cause = f"the sides must share a prompt and then answer it, but see message {shared + 1} of each"
            raise Refusal(cause, rejected.role)
        for side in (chosen, rejected):
            masked = side.untrained.union(side.untrained_parts)
            if any(n >= shared and side.messages[n]["role"] == "assistant" for n in masked):
                side.remarks = (*side.remarks, WEIGHTS_IN_PAIR)
            side.untrained, side.answer_start = frozenset(range(shared)), shared
        return Example(position, [chosen, rejected])

    def spans(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        return [self._masker.answer_span(conversation, rendered)]

    def check(self, example: Example) -> None:
        (chosen, rejected), conversation = example.texts, example.conversations[0]
        prompt = [content_text(m) for m in conversation.messages[: conversation.answer_start]]
        if example.joined and not prompt:
            # No prompt is given, so it is the text that both sides start with.
            shared = commonprefix([chosen.text, rejected.text])  # noqa: RUF071
            for side in example.texts:
                side.spans = [(len(shared), len(side.text))]
            # Two answers often start with the same few words by chance.
            prompt = [shared] if len(shared.split()) > 3 or "\n" in shared else []
        if not prompt:
            example.remarks = (*example.remarks, NO_PROMPT)
        start = min(side.spans[0][0] for side in example.texts)
        if chosen.text[:start] != rejected.text[:start]:
            cause = "the chat template prints the prompt differently for the two sides"
            raise Refusal(cause, example.conversations[1].role)

    def faults(self, sides: list[MaskedIds]) -> dict[str, Mask]:
        chosen, rejected = (side.ids for side in sides)
        return {
            "nothing_to_train": _prompt_lengths(sides) >= np.minimum(chosen.lengths, rejected.lengths),
            "identical_pair": chosen.common_prefix(rejected) == np.maximum(chosen.lengths, rejected.lengths),
        }

    def columns(self, examples: list[Example], sides: list[MaskedIds]) -> Columns:
        return pair_columns(sides[0].ids, sides[1].ids, _prompt_lengths(sides), self.encoder.spec.info.size)

    def text_columns(self, example: Example) -> dict[str, Any]:
        prompt, chosen = _prompt_and_answer(example)
        return {"prompt": prompt, "chosen": chosen, "rejected": _prompt_and_answer(example, 1)[1]}


def _prompt_lengths(sides: list[MaskedIds]) -> Ints:
    """A token that straddles the border on one side belongs to the answers."""
    chosen, rejected = sides
    before_answers = np.minimum(chosen.first_trained(), rejected.first_trained())
    lengths: Ints = np.minimum(before_answers, chosen.ids.common_prefix(rejected.ids))
    return lengths
