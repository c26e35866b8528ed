"""Reading the items of an evaluation set, which must not be trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import TOKEN_COLUMNS
from mixprep.dataset.origins import UNKNOWN, Origins, Tracer
from mixprep.dataset.provenance import Input
from mixprep.dataset.side_columns import NO_TEXT, TURN_BORDER, PlainText
from mixprep.errors import DataError, OptionError, suggest
from mixprep.filtering.decontamination import SHORTEST_ITEM, Item, ItemIndex
from mixprep.filtering.texts import TextSplit, rows_of, strings_in, text_of_rows
from mixprep.findings import warn
from mixprep.inputs.options import fold
from mixprep.inputs.rows import Row, lookup
from mixprep.ragged import is_list
from mixprep.recipes.forms import ANSWER_WORDS, DESCRIBING_WORDS, columns_for, words_of

_EXCERPT_CHARACTERS = 200
_CHOICE_WORDS = {"choice", "choices", "option", "options", "endings", "candidates"}
_MOST_ANSWERS = 5


@dataclass(frozen=True)
class EvaluationSet:
    name: str
    index: ItemIndex
    labels: list[str]
    """For each item, its place and how it starts."""

    def describe(self, entry: int, covered: int) -> str:
        """What the ledger says of a row that covers that many words of an entry of the index."""
        label = self.labels[self.index.item_of[entry]]
        return f"{covered} of {self.index.lengths[entry]} words of {self.name}{label}"


def read_evaluation_set(
    name: str,
    splits: Sequence[TextSplit],
    tracer: Tracer,
    inputs: Sequence[Input],
    *,
    fields: Sequence[str],
    ngram: int,
    overlap: Fraction,
) -> EvaluationSet:
    """Each of `fields` in each row is an item. With no `fields`, each field of its prompt is, or its text."""
    items, labels, count = [], [], 0
    for split in splits:
        origins = tracer(split.rows, np.arange(len(split.rows)))
        for row, texts, companions in _rows(name, split, fields):
            for text in texts:
                others = [[other] for other in texts if other != text]
                items.append(Item(text, count, companions + others))
                excerpt = " ".join(text[:_EXCERPT_CHARACTERS].split())
                more = "..." if len(text) > _EXCERPT_CHARACTERS else ""
                labels.append(f"{_place(inputs, origins, row)}: {excerpt}{more}")
            count += 1
    index = ItemIndex(items, ngram, overlap)
    _warn_of_unused_rows(name, count, len({items[n].row for n in index.items_looked_for.tolist()}), ngram)
    return EvaluationSet(name, index, labels)


def _place(inputs: Sequence[Input], origins: Origins, row: int) -> str:
    if origins.files[row] == UNKNOWN:
        return f" (row {row})"
    file = inputs[origins.files[row]]
    return f" ({file.name}, {file.unit} {origins.lines[row]})"


def _rows(
    name: str, split: TextSplit, fields: Sequence[str]
) -> Iterator[tuple[int, list[str], list[list[str]]]]:
    """For each document its first row, the texts that are items, and what may come with them."""
    stored = split.rows
    columns = {new: old for new, old in split.columns.items() if not _holds_no_text(stored.schema.field(old))}
    firsts = np.flatnonzero(
        np.concatenate([stored.document_starts(n) for n in range(len(stored.info.shards))])
    )
    rows = rows_of(stored, firsts, columns) if columns else [{} for _ in firsts]
    said: Sequence[PlainText | None] = [None] * len(rows)
    if stored.kind.has_tokens and not fields:
        said = [
            text for shard in range(len(stored.info.shards)) for batch in split.texts(shard) for text in batch
        ]
    elif columns:
        said = text_of_rows(rows)
    for field in fields:
        if not any(strings_in(lookup(row, field)) for row in rows):
            raise OptionError(
                f"decontaminate: no row of {name!r} has text in {field!r}. {suggest(field, split.columns)}"
            )
    if not fields and not any(said):
        raise OptionError(
            f"decontaminate: {name!r} has no prompt or text that mixprep knows by name. Say which of its "
            f"columns to look for, as in fields: [NAME]. It has: {', '.join(list(split.columns)[:20])}."
        )
    for first, row, text in zip(firsts.tolist(), rows, said, strict=True):
        texts = [strings_in(lookup(row, field)) for field in fields] or _prompt_fields(row, text or NO_TEXT)
        yield first, list(dict.fromkeys(filter(None, texts))), _companions(row, text or NO_TEXT)


def _holds_no_text(field: pa.Field) -> bool:
    """Token ids and images would only cost memory."""
    kind = field.type.value_type if is_list(field.type) else field.type
    is_media = pa.types.is_struct(kind) and "bytes" in kind.names
    return is_media or (is_list(field.type) and field.name in TOKEN_COLUMNS and pa.types.is_integer(kind))


def _prompt_fields(row: Row, text: PlainText) -> list[str]:
    """The messages of the prompt. One that was made of a question and its context is those columns again."""
    prompt, rest, _ = text
    cells = [value for name, value in row.items() if fold(name) in columns_for("question", "context")]
    cells = [cell for cell in cells if isinstance(cell, str) and cell.strip() and cell.strip() in prompt]
    fields = list[str]()
    for message in prompt.split(TURN_BORDER) if prompt else [rest]:
        own = [cell for cell in cells if cell.strip() in message]
        fields += own if len(own) > 1 else [message]
    return fields


def _companions(row: Row, text: PlainText) -> list[list[str]]:
    """Its choices, as one list, and each of its answers."""
    choices, answers = [], [text[1].partition(TURN_BORDER)[0]] if text[0] else []
    for name, value in row.items():
        words = words_of(name)
        if not _CHOICE_WORDS.isdisjoint(words) or fold(name) in ("a", "b", "c", "d", "e"):
            choices += _values_in(value)
        elif not ANSWER_WORDS.isdisjoint(words) and words[-1] not in DESCRIBING_WORDS:
            answers += _values_in(value)
    if choices:
        # An answer such as "B" or 1 only points to a choice.
        answers = [answer for answer in answers if len(answer.strip("() ")) > 1]
    alone = [[answer] for answer in dict.fromkeys(answers) if answer][:_MOST_ANSWERS]
    return [choices, *alone] if choices else alone


def _values_in(value: Any) -> list[str]:
    """Of `{"text": [...], "label": [...]}`, as ARC and SQuAD have, only the texts."""
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    if isinstance(value, list):
        return [text for item in value for text in _values_in(item)]
    return [str(value)] if type(value) in (str, int, float) else []


def _warn_of_unused_rows(name: str, rows: int, used: int, ngram: int) -> None:
    problem = f"fewer than {min(SHORTEST_ITEM, ngram)} words, or is the same in many rows"
    if not used:
        raise DataError(
            f"decontaminate: every item of {name!r} has {problem}, and would match rows by chance. "
            "Check its fields."
        )
    if used < rows:
        warn(
            "short_items",
            f"{rows - used:,} of the {rows:,} rows of {name!r} are not looked for, since they would match "
            f"rows by chance: each of their items has {problem}.",
            count=rows - used,
        )
