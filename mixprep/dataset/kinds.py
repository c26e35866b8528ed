"""The kinds of rows. Each knows its columns, its sizes, which tokens are trained, and what a batch holds.

Code that treats kinds differently asks the kind. A new kind is one more object in `KINDS`, a name in
`KindName`, and a recipe that makes it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import (
    IGNORE,
    Columns,
    hash_pairs,
    hash_unpaired,
    pair_columns,
    sequence_columns,
    unpaired_columns,
)
from mixprep.ragged import Array, Ragged, offsets_of, to_numpy

KindName = Literal["sequences", "pairs", "unpaired", "prompts", "raw"]
ColumnReader = Callable[[str], Array]
"""Gives a numeric column of some rows, by its name."""
ListReader = Callable[[str], list[int]]
"""The same as a list, which is quicker for the few rows of a batch."""


@dataclass(frozen=True, kw_only=True)
class RowKind:
    """A row of one sequence of ids, whose `labels` say which are trained. With no labels, all are."""

    name: KindName
    """As the manifest stores it."""
    noun: str
    """What messages call such rows."""
    sides: Mapping[str, str] = field(default_factory=lambda: {"input_ids": ""}, compare=False)
    """Each column of ids, with what the keys of its arrays in a batch start with."""
    length_columns: tuple[str, ...] = ("length", "trained_length")
    """The stored lengths that mean something for this kind."""
    batch_columns: tuple[str, ...] = ()
    """The columns that every batch has beside the tokens."""
    meanings: Mapping[str, str] = field(default_factory=dict, compare=False)
    """What a column holds, where that is particular to this kind."""
    answer_columns: tuple[str, ...] = ("input_ids", "labels")
    """Those that `answers` reads, if the rows have them."""
    has_one_loss: bool = False
    """Whether the loss is that of predicting the trained tokens. For other kinds, the trainer chooses it."""
    not_for_next_token: str = ""
    """What the loss of predicting tokens would do wrong on such rows, if anything."""
    trainer: str = ""
    """The trainer of TRL's that takes such rows."""

    @property
    def has_tokens(self) -> bool:
        return bool(self.sides)

    @property
    def has_answers(self) -> bool:
        """Whether such rows have tokens to train on."""
        return "trained_length" in self.length_columns

    @property
    def is_paired(self) -> bool:
        """Whether a row has two sides, whose first `prompt_length` ids are the same and are not trained."""
        return len(self.sides) == 2

    def is_plain_text(self, columns: Collection[str]) -> bool:
        """Whether rows with these columns have no prompt, so that every token is trained."""
        return self.has_one_loss and "labels" not in columns

    def tokens(self, column: ColumnReader) -> Array:
        """The tokens of each row, on all its sides."""
        return column("length")

    def answers(self, batch: pa.RecordBatch) -> Ragged:
        """The tokens that each row trains, end to end. Of a pair, those of the chosen answer."""
        ids = Ragged.from_arrow(batch["input_ids"])
        if "labels" not in batch.schema.names:
            return ids
        trained = _trained(batch)
        return Ragged(ids.values[trained], offsets_of(ids.count(trained)))

    def masks(self, row: Mapping[str, Any]) -> dict[str, list[bool]]:
        """For each column of ids in one row, which of them are trained."""
        return {"input_ids": [label != IGNORE for label in row.get("labels", row["input_ids"])]}

    def row_hashes(self, sides: Sequence[list[int]], column: ListReader) -> list[int]:
        """The `row_hash` of some rows, given what `hash_ids` makes of each of their sides."""
        return sides[0]

    def count_tokens(self, batch: pa.RecordBatch) -> tuple[int, int]:
        """The tokens and the trained tokens of all rows together."""
        if not self.has_tokens:
            return 0, 0
        tokens = self.tokens(lambda name: to_numpy(batch[name]))
        return int(tokens.sum(dtype=np.int64)), int(to_numpy(batch["trained_length"]).sum(dtype=np.int64))

    def columns_from_ids(self, batch: pa.RecordBatch, vocabulary_size: int) -> Columns:
        """The columns of stored rows, with the lengths and hashes worked out again."""
        ids, has_labels = Ragged.from_arrow(batch["input_ids"]), "labels" in batch.schema.names
        return sequence_columns(ids, _trained(batch) if has_labels else None, vocabulary_size)


def _trained(batch: pa.RecordBatch) -> Array:
    return np.asarray(Ragged.from_arrow(batch["labels"]).values != IGNORE)


class _Pairs(RowKind):
    def answers(self, batch: pa.RecordBatch) -> Ragged:
        ids = Ragged.from_arrow(batch["chosen_ids"])
        return ids.slices(ids.offsets[:-1] + to_numpy(batch["prompt_length"]), ids.offsets[1:])

    def tokens(self, column: ColumnReader) -> Array:
        return np.asarray(column("trained_length") + 2 * column("prompt_length"))

    def masks(self, row: Mapping[str, Any]) -> dict[str, list[bool]]:
        return {name: [at >= row["prompt_length"] for at in range(len(row[name]))] for name in self.sides}

    def row_hashes(self, sides: Sequence[list[int]], column: ListReader) -> list[int]:
        chosen, rejected = sides
        return list(hash_pairs(chosen, rejected, column("prompt_length")).data)

    def columns_from_ids(self, batch: pa.RecordBatch, vocabulary_size: int) -> Columns:
        chosen, rejected = (Ragged.from_arrow(batch[name]) for name in self.sides)
        return pair_columns(chosen, rejected, to_numpy(batch["prompt_length"]), vocabulary_size)


class _Unpaired(RowKind):
    def row_hashes(self, sides: Sequence[list[int]], column: ListReader) -> list[int]:
        return list(hash_unpaired(sides[0], column("label")).data)

    def columns_from_ids(self, batch: pa.RecordBatch, vocabulary_size: int) -> Columns:
        ids, is_good = Ragged.from_arrow(batch["input_ids"]), to_numpy(batch["label"].cast(pa.uint8())) == 1
        return unpaired_columns(ids, _trained(batch), is_good, vocabulary_size)


SEQUENCES = RowKind(name="sequences", noun="sequences", has_one_loss=True, trainer="SFTTrainer")
PAIRS = _Pairs(
    name="pairs",
    noun="pairs",
    sides={"chosen_ids": "chosen_", "rejected_ids": "rejected_"},
    length_columns=("length", "prompt_length", "trained_length"),
    answer_columns=("chosen_ids", "prompt_length"),
    trainer="DPOTrainer",
)
UNPAIRED = _Unpaired(
    name="unpaired",
    noun="answers marked as good or bad",
    length_columns=("length", "prompt_length", "trained_length"),
    batch_columns=("label",),
    meanings={
        "label": "Whether the answer is a good one.",
        "prompt_length": "How many leading tokens are the prompt.",
    },
    not_for_next_token="would train the answers marked as bad too",
    trainer="KTOTrainer",
)
PROMPTS = RowKind(
    name="prompts",
    noun="prompts with no answers",
    length_columns=("length",),
    meanings={
        "input_ids": "Token ids of the prompt, ending where the model starts to answer.",
        "prompt": "The prompt, as messages.",
    },
    not_for_next_token="has nothing to train",
    trainer="GRPOTrainer",
)
RAW = RowKind(name="raw", noun="raw rows", sides={}, length_columns=())

KINDS: dict[str, RowKind] = {kind.name: kind for kind in (SEQUENCES, PAIRS, UNPAIRED, PROMPTS, RAW)}
