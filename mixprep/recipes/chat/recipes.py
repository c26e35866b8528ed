"""The recipes whose rows are conversations: `chat`, `preference`, `unpaired` and `prompt`."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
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
from mixprep.recipes.accounting import ESCAPED_TOKEN, Remark, columns_read
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows, text_fault
from mixprep.recipes.chat.answers import ANSWER_TAGS, after_reasoning, fault_of
from mixprep.recipes.chat.candidates import BESIDE, ScoredAnswers
from mixprep.recipes.chat.checks import NO_PROMPT, WEIGHTS_IN_PAIR, Checks, counted, lost_messages
from mixprep.recipes.chat.conversation import (
    Conversation,
    Dropped,
    Message,
    Refusal,
    Span,
    TemplateRefusal,
    content_text,
)
from mixprep.recipes.chat.example import Example
from mixprep.recipes.chat.given import GivenPrompt, field_role
from mixprep.recipes.chat.kept_text import trainer_variables
from mixprep.recipes.chat.masking import Masker, Rendered
from mixprep.recipes.chat.media import PLACEHOLDER_STARTS, rows_with_media
from mixprep.recipes.chat.messages import MessageReader
from mixprep.recipes.chat.parsing import RowParser, cells_of, columns_of
from mixprep.recipes.chat.plain import PlainChats
from mixprep.recipes.chat.plain_text import plain_text
from mixprep.recipes.chat.quoting import Quotes, restored
from mixprep.recipes.chat.rendering import Printer
from mixprep.recipes.chat.tokens import MaskedIds, SpanEncoder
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
    *("max_length", "overlong", "special_text", "system", "prompt_format", "tools"),
)
_PROMPT_ROLES = columns_for(
    "conversation", "question", "context", "history", "system", "tools", "variables", "variable", "media"
)
_CHAT_ROLES = (*_PROMPT_ROLES, *columns_for("answer", "reasoning", "weights", "finish_reason"))

_DROPPING_TURNS = ("drop-oldest-turns", "drop-last-turns")
[_VARIABLES] = COLUMNS["variables"]
# With no more turns than this, looking for those that can't fit takes longer than rendering them.
_FEW_TURNS = 8


@dataclass
class _LeftOut:
    """The rows of a batch, and the pieces of split rows, that give no example."""

    bad: list[BadRow] = field(default_factory=list)
    dropped: list[tuple[int, str]] = field(default_factory=list)
    """The position of each, with the reason."""

    def add(self, position: int, column: str, error: Dropped | Refusal) -> None:
        if isinstance(error, Dropped):
            self.dropped.append((position, str(error)))
        else:
            self.bad.append(
                BadRow(position, column, str(error), isinstance(error, TemplateRefusal), error.fix)
            )


class ConversationRecipe(Recipe):
    """The steps that all four share: parse, render, mask, encode, apply the length limit, and count."""

    revision = 3
    sides: ClassVar[int] = 1
    option_names: ClassVar[tuple[str, ...]] = (*_OPTIONS, "keep_broken")
    ways_to_shorten: ClassVar[tuple[str, ...]] = ("truncate", "drop-oldest-turns")
    generation_prompt: ClassVar[bool] = False

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        self._printer = Printer(options, encoder.spec, self.generation_prompt)
        self._masker = Masker(self._printer, encoder.spec, options.train_on)
        self._reader = MessageReader(options, self._printer)
        self._given = GivenPrompt(options)
        self._candidates = ScoredAnswers(options, self._reader) if options.candidates else None
        self._roles = tuple(dict.fromkeys((*self.roles, *BESIDE))) if self._candidates else self.roles
        for name in ("score", "min_margin"):
            if getattr(options, name) is not None and not self._candidates:
                raise OptionError(
                    Option(name), " needs ", Option("candidates"), ", the column of the answers."
                )
        if (options.overlong, options.train_on) == ("drop-last-turns", "last"):
            raise OptionError(
                Option("overlong", options.overlong), " would drop the only turn that is trained."
            )
        self._checks = Checks(self._printer, encoder.spec, options.train_on)
        # Such a tokenizer's own `apply_chat_template` encodes every control token in a message as text.
        as_tokenizer_does = options.special_text == "keep" and encoder.spec.sanitizes
        self._quotes = Quotes(encoder.spec, self._printer.tags, spares_tags=not as_tokenizer_does)
        self._encode = SpanEncoder(encoder)

    @staticmethod
    @abstractmethod
    def parse(position: int, parser: RowParser) -> Example:
        """The row's conversations, not yet rendered. May raise Dropped or Refusal."""

    def columns(self, examples: list[Example], sides: list[MaskedIds]) -> Columns:
        return sequence_columns(sides[0].ids, sides[0].trained, self.encoder.spec.info.size)

    @abstractmethod
    def text_columns(self, example: Example) -> dict[str, Any]:
        """The row as TRL's trainers read it."""

    def reads(self) -> tuple[str, ...]:
        of_candidates = self._candidates.roles.values() if self._candidates else ()
        return tuple(dict.fromkeys((*self._roles, *self._given.fields, *of_candidates)))

    def check_first_rows(self, batch: RawRows) -> None:
        if self._candidates:
            self._candidates.check_first_rows(self._with_roles(batch))

    def _with_roles(self, batch: RawRows) -> RawRows:
        """The batch with a role for each column that an option names."""
        roles = {field_role(name): batch.name(name) for name in self._given.fields}
        if self._candidates:
            roles |= {role: batch.name(name) for role, name in self._candidates.roles.items()}
        if not roles:
            return batch
        mapped = {role: name for role, name in batch.roles.items() if role not in self._given.fields}
        return replace(batch, roles=mapped | roles)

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

    def pieces(self, conversation: Conversation, hopeless: int) -> list[range]:
        """The messages that each row of the conversation trains, if it is split."""
        return []

    def examples(
        self, batch: RawRows, positions: Sequence[int], left_out: _LeftOut, roles: set[str]
    ) -> list[Example]:
        """The rendered rows of these `positions`, in order. Adds the roles that were read to `roles`."""
        return self._rendered(self._parsed(batch, positions, left_out, roles), batch, left_out)

    def __call__(self, batch: RawRows) -> TokenizedRows:
        batch = self._with_roles(batch)
        with_media, roles = rows_with_media(batch), set[str]()
        left_out = _LeftOut(list(with_media.values()))
        positions = [n for n in range(len(batch)) if n not in with_media] if with_media else range(len(batch))
        examples = self.examples(batch, positions, left_out, roles)
        sides = self._sides(examples)
        if self.options.overlong in _DROPPING_TURNS:
            sides = self._with_fewer_turns(examples, sides, batch)
        longest = int(_longest(sides).max(initial=0))
        examples, sides = self._within_limit(examples, sides, left_out)
        text_columns, differing = self._text_columns(examples)
        made = TokenizedRows(
            self.columns(examples, sides),
            np.array([example.position for example in examples], np.int64),
            sorted(left_out.bad, key=attrgetter("position")),
            counts={"text_differs": differing},
            text_columns=text_columns,
            plain_text=[example.plain_text for example in examples],
            read=columns_read(batch, [role for role in (*self._roles, *batch.roles) if role in roles]),
            unread=self._candidates.unread_keys(batch) if self._candidates else [],
            longest=longest,
        )
        return self._accounted(made, examples, left_out.dropped)

    def _parsed(
        self, batch: RawRows, positions: Sequence[int], left_out: _LeftOut, roles: set[str]
    ) -> list[Example]:
        examples = []
        for position, cells in zip(positions, cells_of(batch, self._roles, positions), strict=True):
            parser = RowParser(
                cells, batch, self._reader, batch.rows[position], self._given, self._candidates
            )
            try:
                examples.append(self.parse(position, parser))
            except (Dropped, Refusal) as error:
                left_out.add(position, batch.name(error.role or "messages"), error)
            roles |= parser.read
        return examples

    def _rendered(self, parsed: list[Example], batch: RawRows, left_out: _LeftOut) -> list[Example]:
        examples = []
        for example in parsed:
            role, example.plain_text = example.conversations[0].role, plain_text(example.conversations)
            try:
                example.conversations = [self._with_quotes_hidden(side) for side in example.conversations]
                self._mask_broken_turns(example)
                rows, reasons = self._rows(example, batch)
            except (Dropped, Refusal) as error:
                left_out.add(example.position, batch.name(error.role or role), error)
            else:
                examples += rows
                left_out.dropped += [(example.position, reason) for reason in reasons]
        return examples

    def _with_quotes_hidden(self, conversation: Conversation) -> Conversation:
        messages, mode, spec = conversation.messages, self.options.special_text, self.encoder.spec
        if not any(len(message) > 2 or message.get("content") != "" for message in messages):
            raise Dropped("empty")
        hidden, is_joined = self._quotes.hidden(conversation), self._printer.joins(conversation)
        if hidden is conversation:
            return conversation
        if mode == "drop":
            raise Dropped("special_text")
        is_formatted = mode == "auto" and is_joined and any(spec.is_formatted(m["content"]) for m in messages)
        remarks = (*conversation.remarks, counted("quoted_control_tokens"))
        if not (is_formatted or (mode == "keep" and not spec.sanitizes)):
            return replace(hidden, remarks=(*remarks, ESCAPED_TOKEN) if mode == "auto" else remarks)
        if is_joined and spec.prefix:
            # The tokenizer adds its own BOS.
            start = messages[0]["content"].removeprefix(spec.special_tokens.get("bos_token", ""))
            messages = [messages[0] | {"content": start}, *messages[1:]]
        return replace(conversation, messages=messages, remarks=remarks)

    def _mask_broken_turns(self, example: Example) -> None:
        """A rejected side, and an answer that is labelled bad, are meant to be wrong."""
        conversation = example.conversations[0]
        trained = self._masker.trained_messages(conversation) if example.label else []
        faults = {
            n: fault
            for n in trained
            if (fault := conversation.faults.get(n) or fault_of(conversation.messages[n]))
        }
        if not faults:
            return
        conversation.remarks = (*conversation.remarks, *map(counted, faults.values()))
        if self.options.keep_broken:
            return
        # A pair has no mask, and neither has a row whose every token is trained.
        if len(faults) == len(trained) or self.kind.is_paired or self.options.train_on == "all":
            raise Dropped(next(iter(faults.values())))
        conversation.untrained = conversation.untrained.union(faults)

    def _rows(self, example: Example, batch: RawRows) -> tuple[list[Example], list[str]]:
        """The rendered rows of one input row, and the reason for each piece of it that is dropped."""
        conversation, way = example.conversations[0], self.options.overlong
        column, hopeless = batch.name(conversation.role), self._first_past_limit(conversation)
        pieces = self.pieces(conversation, hopeless)
        if not pieces:
            return [self._render(example, column)], []
        if self.options.train_on != "each":
            example.remarks = (counted("split_to_keep_reasoning"),)
        rows, reasons = [], []
        for piece in pieces:
            if piece.start >= hopeless and way != "drop-oldest-turns":
                reasons.append("nothing_to_train" if way == "truncate" else "overlong")
                continue
            row = replace(example, conversations=[conversation.answering_at(piece.start, piece.stop)])
            try:
                fits = piece.start < hopeless
                made = self._render(row, column) if fits else self._shortened([row], batch, [0])[0]
            except Dropped as drop:
                reasons.append(str(drop))
                continue
            if made:
                rows.append(made)
            else:
                reasons.append("overlong")
        return rows, reasons

    def _first_past_limit(self, conversation: Conversation) -> int:
        """The first message that starts past `max_length`, going by the text that no template drops."""
        messages, limit = conversation.messages, self.options.max_length
        if limit is None or len(messages) <= 2 * _FEW_TURNS or not self.kind.has_one_loss:
            return len(messages)
        texts = [
            (after_reasoning(content_text(m)) or "" if m["role"] == "assistant" else content_text(m)).strip()
            if isinstance(m.get("content"), str) and "tool_calls" not in m
            else ""
            for m in messages
        ]
        if text_fault("".join(texts)):
            return len(messages)
        lengths = self.encoder.encode(restored(texts, conversation.quoted), sample=False).lengths
        return int(np.searchsorted(np.cumsum(lengths), limit, "right")) + 1

    def _render(self, example: Example, column: str = "messages") -> Example:
        example.joined = self._printer.joins(example.conversations[0])
        for conversation in example.conversations:
            rendered = self._masker.render(conversation)
            if fault := text_fault(rendered.text):
                raise Refusal(fault)
            marked = self._quotes.marked(
                rendered.text, self.spans(conversation, rendered), conversation.quoted
            )
            trained = self._masker.trained_messages(conversation)
            remarks = self._checks.of_row(conversation, rendered, trained, column)
            example.rendered, example.texts = (*example.rendered, rendered), (*example.texts, marked)
            example.remarks = (*example.remarks, *remarks)
            example.lost_end_marker |= rendered.lost_end_marker
            example.turns_lost_text = max(example.turns_lost_text, len(lost_messages(rendered, trained)))
        self.check(example)
        return example

    def _sides(self, examples: list[Example]) -> list[MaskedIds]:
        joined = np.flatnonzero([example.joined for example in examples])
        sides = [self._encode([example.texts[n] for example in examples]) for n in range(self.sides)]
        return [self.enclose(side, joined) for side in sides] if len(joined) else sides

    def _too_long(self, sides: list[MaskedIds]) -> Mask:
        return _longest(sides) > (self.options.max_length or np.inf)

    def _with_fewer_turns(
        self, examples: list[Example], sides: list[MaskedIds], batch: RawRows
    ) -> list[MaskedIds]:
        """Replaces each example that is too long, if a shorter one fits. Returns the new `sides`."""
        long = np.flatnonzero(self._too_long(sides)).tolist()
        # The short cut for plain chats keeps no messages.
        plain = [examples[row] for row in long if not examples[row].conversations]
        parsed = self._parsed(batch, [example.position for example in plain], _LeftOut(), set())
        for example, again in zip(plain, parsed, strict=True):
            example.conversations = again.conversations
        shares = ((self.options.max_length or 0) / _longest(sides)[long]).tolist()
        fitting = zip(long, self._shortened([examples[row] for row in long], batch, shares), strict=True)
        shorter = {row: example for row, example in fitting if example}
        if not shorter:
            return sides
        for row, example in shorter.items():
            examples[row] = example
        made = self._sides(list(shorter.values()))
        return [side.replace(np.array(list(shorter)), new) for side, new in zip(sides, made, strict=True)]

    def _shortened(
        self, examples: list[Example], batch: RawRows, shares: list[float]
    ) -> list[Example | None]:
        """Each row less the fewest of its turns, if that makes it fit. Only a chat's answers may go.

        It searches for the number of stretches to spare, for all rows at once. It starts with each row's
        share that fits, which is 0 where the length is unknown. From there it goes from few to many, so that
        no row is rendered that is far longer than the limit.
        """
        stretches = [self._stretches(example.conversations[0]) for example in examples]
        fitting: list[Example | None] = [None] * len(examples)
        untried = {row: range(len(own)) for row, own in enumerate(stretches) if own}
        spared = {row: max(int(shares[row] * (len(left) + 1)) - 1, 0) for row, left in untried.items()}
        while untried:
            tries = [
                _without(examples[row], stretches[row][: -count or None]) for row, count in spared.items()
            ]
            made = {
                row: each for row, each in zip(spared, self.render_each(tries, batch), strict=True) if each
            }
            overflows = dict(zip(made, self._too_long(self._sides(list(made.values()))), strict=True))
            for row, count in spared.items():
                # Where too little is left to render, the search goes on to longer rows.
                if overflows.get(row):
                    untried[row] = range(untried[row].start, count)
                else:
                    untried[row], fitting[row] = (
                        range(count + 1, untried[row].stop),
                        made.get(row, fitting[row]),
                    )
            untried = {row: left for row, left in untried.items() if left}
            spared = {row: min(2 * left.start + 1, left[len(left) // 2]) for row, left in untried.items()}
        return fitting

    def _stretches(self, conversation: Conversation) -> list[range]:
        if self.options.overlong == "drop-last-turns":
            return conversation.last_turns()
        return conversation.oldest_turns(None if self.kind.has_one_loss else conversation.answer_start)

    def render_each(self, examples: list[Example], batch: RawRows) -> list[Example | None]:
        """Each example once rendered, or None where it can't be."""
        rendered: list[Example | None] = []
        for example in examples:
            try:
                rendered.append(self._render(example, batch.name(example.conversations[0].role)))
            except (Dropped, Refusal):
                rendered.append(None)
        return rendered

    def _within_limit(
        self, examples: list[Example], sides: list[MaskedIds], left_out: _LeftOut
    ) -> tuple[list[Example], list[MaskedIds]]:
        """The rows that remain once the length limit is applied."""
        long, limit = self._too_long(sides), self.options.max_length
        faults = {"overlong": long}
        if limit and self.options.overlong == "truncate":
            unended = np.any([side.cut_within_turn(limit) for side in sides], axis=0)
            for row in np.flatnonzero(long).tolist():
                examples[row].shortened = examples[row].cut = True
                examples[row].lost_end_marker |= bool(unended[row])
            faults, sides = {}, [side.cut(limit) for side in sides]
        keep = np.ones(len(examples), bool)
        for reason, faulty in (faults | self.faults(sides)).items():
            left_out.dropped += [(examples[row].position, reason) for row in np.flatnonzero(keep & faulty)]
            keep &= ~faulty
        if keep.all():
            return examples, sides
        rows = np.flatnonzero(keep)
        return [examples[row] for row in rows.tolist()], [side.take(rows) for side in sides]

    def _text_columns(self, examples: list[Example]) -> tuple[dict[str, list[Any]], int]:
        """The columns that TRL's trainers read, and how many rows would give them other tokens."""
        if not (self.options.keep_text or self.keeps_input):
            return {}, 0
        rows, differing = [], 0
        for example in examples:
            variables, is_same = trainer_variables(example, self._printer, self.kind)
            conversation = example.conversations[0]
            settings = {"tools": restored(conversation.tools, conversation.quoted), _VARIABLES: variables}
            rows.append(self.text_columns(example) | settings)
            differing += not is_same
        columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
        # TRL fails on a null among the variables, so either all shards have that column or none has.
        optional = ("tools",) if self._printer.has_variables else ("tools", _VARIABLES)
        return {
            name: values for name, values in columns.items() if name not in optional or any(values)
        }, differing

    def _accounted(
        self, made: TokenizedRows, examples: list[Example], dropped: list[tuple[int, str]]
    ) -> TokenizedRows:
        """`made`, with its drops, counts and findings."""
        drops, found = defaultdict[str, list[int]](list), defaultdict[Remark, set[int]](set)
        for position, reason in sorted(dropped):
            drops[reason].append(position)
        pieces = np.bincount(np.append(made.kept, [position for position, _ in dropped]).astype(np.int64))
        for example in examples:
            for remark in example.remarks:
                found[remark].add(example.position)
        if foreign := self._checks.of_template():
            found[foreign] = {example.position for example in examples if not example.joined}
        counts = Counter(
            truncated=sum(map(attrgetter("shortened"), examples)),
            lost_end_marker=sum(map(attrgetter("lost_end_marker"), examples)),
            turns_lost_text=sum(map(attrgetter("turns_lost_text"), examples)),
            split_documents=int((pieces > 1).sum()),
            extra_rows_from_splitting=int((pieces[pieces > 1] - 1).sum()),
        )
        counts.update(made.counts)
        named = {(remark.counted_as, at) for remark in found if remark.counted_as for at in found[remark]}
        counts.update(name for name, _ in sorted(named))
        return replace(
            made,
            drops=dict(drops),
            counts=dict(+counts),
            # `prepare` adds the unread columns. These are the keys, as COLUMN.KEY.
            unread=[*made.unread, *dict.fromkeys(remark.unread for remark in found if "." in remark.unread)],
            findings=[
                finding for remark, positions in found.items() for finding in remark.at(sorted(positions))
            ],
        )


def _longest(sides: list[MaskedIds]) -> Ints:
    """The length of each row's longer side."""
    return np.asarray(np.max([side.ids.lengths for side in sides], axis=0))


def _without(example: Example, stretches: list[range]) -> Example:
    gone = set(chain.from_iterable(stretches))
    sides = [conversation.without(gone) for conversation in example.conversations]
    return Example(example.position, sides, example.plain_text, label=example.label, shortened=True)


def _messages(example: Example, side: int = 0) -> list[Message]:
    """As the template took them."""
    messages: list[Message] = restored(example.rendered[side].messages, example.conversations[side].quoted)
    return messages


def _prompt_and_answer(example: Example, side: int = 0) -> tuple[Any, Any]:
    """As messages, or as two texts where no template was used, which is TRL's other form."""
    if example.joined:
        marked = example.texts[side]
        return marked.text[: marked.spans[0][0]], marked.text[marked.spans[0][0] :]
    messages, start = _messages(example, side), example.conversations[side].answer_start
    return messages[:start], messages[start:]


def _has_any(columns: Set[str], *meanings: str) -> bool:
    names = set(columns_for(*meanings))
    return not columns.isdisjoint(names - AMBIGUOUS_COLUMNS if "text" in columns else names)


def _values(batch: RawRows, meaning: str) -> list[Any]:
    """All values but nulls, of the columns that have this meaning."""
    columns = columns_of(batch, COLUMNS[meaning])
    return [value for role in COLUMNS[meaning] for value in columns.get(role, ()) if value is not None]


class ChatRecipe(ConversationRecipe):
    """Rows for SFT, with a mask over the assistant's turns."""

    roles: ClassVar[tuple[str, ...]] = _CHAT_ROLES
    option_names = (*_OPTIONS, "keep_broken", "train_on", "candidates", "score")
    ways_to_shorten = ("truncate", *_DROPPING_TURNS)

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        is_exchange = _has_any(columns, "question", "context") and _has_any(columns, "answer")
        return is_exchange or _has_any(columns, "conversation")

    @staticmethod
    def suits(batch: RawRows, options: RecipeOptions) -> bool:
        """Unless the assistant never speaks, and `train_on` doesn't ask for this recipe."""
        if options.train_on != "auto" or _values(batch, "answer"):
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

    def pieces(self, conversation: Conversation, hopeless: int) -> list[range]:
        return self._masker.pieces(conversation, hopeless)

    def examples(
        self, batch: RawRows, positions: Sequence[int], left_out: _LeftOut, roles: set[str]
    ) -> list[Example]:
        """As for the other recipes, but plain chats take a short cut."""
        if self._plain is None:
            return super().examples(batch, positions, left_out, roles)
        columns, plain = columns_of(batch, self._roles), []
        is_as_given = not (left_out.bad or self._candidates or self._given.fields)
        if len(columns) == 1 and columns.keys() <= set(COLUMNS["conversation"]) and is_as_given:
            # With no other column to consider, a plain chat needs no parsing either.
            [(role, chats)] = columns.items()
            plain = self._plain.examples(chats, self._reader, self._given.system)
            roles.add(role)
        done = {example.position for example in plain}
        parsed = dict(
            enumerate(self._parsed(batch, [n for n in positions if n not in done], left_out, roles))
        )
        for made in self._plain.examples(list(map(self._only_messages, parsed.values()))):
            made.position = parsed.pop(made.position).position
            plain.append(made)
        others = self._rendered(list(parsed.values()), batch, left_out)
        return sorted(plain + others, key=attrgetter("position"))

    def render_each(self, examples: list[Example], batch: RawRows) -> list[Example | None]:
        """As for the other recipes, but plain chats take the short cut."""
        rendered: list[Example | None] = [None] * len(examples)
        for made in self._plain.examples(list(map(self._only_messages, examples))) if self._plain else ():
            rendered[made.position] = example = examples[made.position]
            example.texts, example.remarks = made.texts, made.remarks
            example.turns_lost_text = made.turns_lost_text
        others = iter(
            super().render_each([e for e, made in zip(examples, rendered, strict=True) if not made], batch)
        )
        return [made or next(others) for made in rendered]

    def _only_messages(self, example: Example) -> list[Message] | None:
        """Its messages, unless it has more to it than the short cut can print."""
        [conversation] = example.conversations
        is_plain = conversation.is_only_messages() and conversation.tools == self._given.tools
        return conversation.messages if is_plain else None

    @cached_property
    def _plain(self) -> PlainChats | None:
        """None where the options need each row's messages, which the short cut doesn't keep."""
        options, asked = self.options, Conversation([], tools=self._given.tools)
        if options.keep_text or options.train_on == "each" or self._printer.default is None:
            return None
        if self._quotes.hidden(asked) is not asked:
            return None
        renderer = self._printer.renderer(asked)
        tags = {*self._masker.locator(renderer).tags, *self._quotes.tokens, *PLACEHOLDER_STARTS, *ANSWER_TAGS}
        if asked.tools:
            # A system message that describes the tools itself is not given them again.
            tags |= {'"description', "'description"}
        return PlainChats(renderer, self._render, tags, asked.tools)

    def text_columns(self, example: Example) -> dict[str, Any]:
        return {"messages": _messages(example)}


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
        is_unpaired = is_mapped or (bool(labels) and are_flags and options.train_on == "auto")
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
    option_names = _OPTIONS
    keeps_input = True
    ways_to_shorten = ("drop-oldest-turns",)
    generation_prompt = True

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

    def text_columns(self, example: Example) -> dict[str, Any]:
        return {"prompt": example.texts[0].text if example.joined else _messages(example)}


class PreferenceRecipe(ConversationRecipe):
    """A chosen and a rejected answer to one prompt."""

    kind = PAIRS
    sides = 2
    roles = (*_PROMPT_ROLES, *columns_for("chosen", "rejected", "answer"))
    option_names = (*_OPTIONS, "keep_broken", "candidates", "score", "min_margin")

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return _has_any(columns, "rejected") and _has_any(columns, "chosen", "conversation", "answer")

    @staticmethod
    def suits(batch: RawRows, options: RecipeOptions) -> bool:
        """With no column for the chosen side, `rejected` may be a flag, or be left out on purpose."""
        if _values(batch, "chosen") or not batch.roles.keys().isdisjoint(COLUMNS["rejected"]):
            return True
        wants_chat = options.train_on != "auto" or _has_any(batch.roles.keys(), "answer")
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
