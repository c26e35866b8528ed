"""Reading the items of an evaluation set, which must not be trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mixprep.dataset.origins import UNKNOWN, Origins, Tracer
from mixprep.dataset.provenance import Input
from mixprep.errors import DataError, OptionError, suggest
from mixprep.filtering.decontamination import SHORTEST_ITEM, ItemIndex
from mixprep.filtering.texts import TextSplit, rows_of, strings_in, text_of_rows
from mixprep.filtering.words import split_words
from mixprep.findings import warn
from mixprep.inputs.options import fold
from mixprep.inputs.rows import lookup
from mixprep.ragged import Ragged

_EXCERPT_CHARACTERS = 200


@dataclass(frozen=True)
class EvaluationSet:
    name: str
    ngram: int
    overlap: Fraction
    words: Ragged
    """Of each item."""
    index: ItemIndex
    labels: list[str]
    """For each item, its place and how it starts."""

    def describe(self, item: int, covered: int) -> str:
        """What the ledger says of a row that covers that many words of an item."""
        return f"{covered} of {self.index.lengths[item]} words of {self.name}{self.labels[item]}"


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
    """Each of `fields` in each row is an item. With no `fields`, a row's prompt is, or else its text."""
    texts, labels = [], []
    for split in splits:
        origins = tracer(split.rows, np.arange(len(split.rows)))
        for row, text in _fields(name, split, fields) if fields else _prompts(name, split):
            excerpt = " ".join(text[:_EXCERPT_CHARACTERS].split())
            more = "..." if len(text) > _EXCERPT_CHARACTERS else ""
            texts.append(text)
            labels.append(f"{_place(inputs, origins, row)}: {excerpt}{more}")
    words = split_words(texts)
    index = ItemIndex(words, ngram, overlap)
    _warn_of_weak_items(name, index, min(SHORTEST_ITEM, ngram))
    return EvaluationSet(name, ngram, overlap, words, index, labels)


def _place(inputs: Sequence[Input], origins: Origins, row: int) -> str:
    if origins.files[row] == UNKNOWN:
        return f" (row {row})"
    file = inputs[origins.files[row]]
    return f" ({file.name}, {file.unit} {origins.lines[row]})"


def _fields(name: str, split: TextSplit, fields: Sequence[str]) -> Iterator[tuple[int, str]]:
    wanted = {fold(part) for field in fields for part in (field, field.partition(".")[0])}
    columns = {column: stored for column, stored in split.columns.items() if fold(column) in wanted}
    rows = rows_of(split.rows, np.arange(len(split.rows)), columns) if columns else []
    for field in fields:
        texts = [strings_in(lookup(row, field)) for row in rows]
        if not any(texts):
            raise OptionError(
                f"decontaminate: no row of {name!r} has text in {field!r}. {suggest(field, split.columns)}"
            )
        yield from ((row, text) for row, text in enumerate(texts) if text)


def _prompts(name: str, split: TextSplit) -> Iterator[tuple[int, str]]:
    rows = split.rows
    if rows.kind.has_tokens:
        for shard in range(len(rows.info.shards)):
            firsts = np.flatnonzero(rows.document_starts(shard)) + rows.starts[shard]
            texts = [prompt or rest for batch in split.texts(shard) for prompt, rest in batch]
            yield from zip(firsts.tolist(), texts, strict=True)
        return
    found = text_of_rows(rows_of(rows, np.arange(len(rows)), split.columns))
    if not any(found):
        raise OptionError(
            f"decontaminate: {name!r} has no prompt or text that mixprep knows by name. Say which of its "
            f"columns to look for, as in fields: [NAME]. It has: {', '.join(list(split.columns)[:20])}."
        )
    # A row that can't be read gives an empty item, which is counted among those that are too short.
    yield from ((row, text[0] or text[1] if text else "") for row, text in enumerate(found))


def _warn_of_weak_items(name: str, index: ItemIndex, shortest: int) -> None:
    items, short = len(index.lengths), int(index.too_short.sum())
    if short == items:
        raise DataError(
            f"decontaminate: every item of {name!r} has fewer than {shortest} words, and would match rows "
            "by chance. Check its fields."
        )
    if short:
        warn(
            "short_items",
            f"{short:,} of the {items:,} items of {name!r} have fewer than {shortest} words, and are not "
            "looked for, since they would match rows by chance.",
        )
    if common := int(index.mostly_boilerplate.sum()):
        warn(
            "common_items",
            f"{common:,} of the {items:,} items of {name!r} have so much text in common with other items "
            "that a row is dropped for that text alone. Name fields that leave it out, or raise overlap.",
        )
