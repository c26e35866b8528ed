"""Rows that are tokenized already: `input_ids` with perhaps `labels` or a mask, or a file of ids."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mixprep.dataset.columns import IGNORE, Columns, sequence_columns
from mixprep.findings import Option, Words
from mixprep.inputs.options import fold
from mixprep.inputs.rows import RawRows, Vocabulary, parse_cell
from mixprep.ragged import Ints, Mask, Ragged, to_numpy
from mixprep.recipes.accounting import Remark, Remarked, columns_read, mapping
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows
from mixprep.recipes.forms import TOKEN_MASKS, columns_for
from mixprep.recipes.text import end_id, limited

_COMPARED_ROWS, _COMPARED_WORDS = 16, 8
_OTHER_TOKENIZER = Remark(
    "other_tokenizer",
    "With this tokenizer, the ids spell none of the first words of the column text.",
    ("Give the ", Option("tokenizer"), " that made them."),
)
_NO_END = Remark(
    "no_end_token",
    "The document doesn't end with this tokenizer's end token.",
    (
        "That is harmless if its file was cut within it, or was written with no end tokens. "
        "Otherwise give the ",
        Option("tokenizer"),
        " that made the ids.",
    ),
)


class _Fault(Exception):
    def __init__(self, role: str, cause: str, fix: Words = ()) -> None:
        self.role, self.cause, self.fix = role, cause, fix


@dataclass(frozen=True)
class _IdRows:
    ids: Ragged
    trained: Ragged | None
    positions: Ints

    def without(self, unwanted: Mask) -> "_IdRows":
        if not unwanted.any():
            return self
        left = np.flatnonzero(~unwanted)
        trained = None if self.trained is None else self.trained.take(left)
        return _IdRows(self.ids.take(left), trained, self.positions[left])

    def dropping(self, unwanted: Mask, reason: str, drops: dict[str, list[int]]) -> "_IdRows":
        drops[reason] = sorted(drops.get(reason, []) + self.positions[unwanted].tolist())
        return self.without(unwanted)

    def with_loss(self, drops: dict[str, list[int]]) -> "_IdRows":
        if self.trained is None:
            return self
        return self.dropping(self.trained.count(self.trained.values) == 0, "nothing_to_train", drops)

    def limited(self, limit: int, way: str, drops: dict[str, list[int]], counts: dict[str, int]) -> "_IdRows":
        ids, positions = limited(self.ids, self.positions, limit, way, drops, counts)
        trained = (
            None if self.trained is None else limited(self.trained, self.positions, limit, way, {}, {})[0]
        )
        return _IdRows(ids, trained, positions)

    def columns(self, vocabulary_size: int) -> Columns:
        return sequence_columns(
            self.ids, None if self.trained is None else self.trained.values, vocabulary_size
        )


class TokensRecipe(Recipe):
    """The ids are stored as they are, less any padding. A token is trained if all its masks say so."""

    roles = ("input_ids", "attention_mask", *TOKEN_MASKS)
    option_names = ("max_length", "overlong", "end_token")
    encodes = False
    ways_to_shorten = ("split", "truncate")

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        """Ids with no mask say no more than a text beside them, which suits any tokenizer."""
        has_text = not columns.isdisjoint(["text", *columns_for("question", "conversation")])
        return "input_ids" in columns and not (has_text and columns.isdisjoint(TOKEN_MASKS))

    @staticmethod
    def settled_roles(batch: RawRows) -> dict[str, str]:
        """Rows with a mask have `labels`, and others don't. That must be the same in all shards."""
        return columns_read(batch, TOKEN_MASKS)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        spec, end = self.encoder.spec, end_id(self.options.end_token, self.encoder)
        endings = {*spec.control_tokens.values(), *self.encoder.encode([".", "\n"]).values.tolist()}
        endings |= set() if end is None else {end}
        return Vocabulary(spec.info.name, spec.info.size, end, frozenset(endings))

    def __call__(self, batch: RawRows) -> TokenizedRows:
        bad: list[BadRow] = []
        drops: dict[str, list[int]] = {}
        if batch.ids is None:
            rows, read = self._rows(batch, bad), {}
        else:
            rows, read = _IdRows(batch.ids, None, np.arange(len(batch))), {"input_ids": "input_ids"}
        rows = rows.without(self._foreign(batch, rows, bad))
        rows = rows.dropping(rows.ids.lengths == 0, "empty", drops).with_loss(drops)
        findings = self._compared_with_text(batch, rows.ids, rows.positions.tolist())
        findings += [] if batch.ids is None else self._without_end(rows)
        columns, keys = rows.columns(self.encoder.spec.info.size), np.zeros(len(batch), np.uint64)
        # The same in every format, with no Python object for each id.
        keys[rows.positions] = to_numpy(columns["row_hash"])

        counts, longest, limit = (
            dict[str, int](),
            int(rows.ids.lengths.max(initial=0)),
            self.options.max_length,
        )
        if limit and longest > limit:
            way = self.options.overlong or ("split" if rows.trained is None else "drop")
            rows = rows.limited(limit, way, drops, counts).with_loss(drops)
            columns = rows.columns(self.encoder.spec.info.size)
        return TokenizedRows(
            columns,
            rows.positions,
            bad,
            drops,
            counts,
            read=read,
            findings=findings,
            longest=longest,
            keys=keys,
        )

    def _rows(self, batch: RawRows, bad: list[BadRow]) -> _IdRows:
        columns = {role: batch.column(role) for role in columns_read(batch, self.roles)}
        is_masked = not batch.roles.keys().isdisjoint(TOKEN_MASKS)
        rows, masks, positions = [], [], []
        for position in range(len(batch)):
            cells = {
                role: values[position] for role, values in columns.items() if values[position] is not None
            }
            try:
                row, mask = self._row(cells, is_masked)
            except _Fault as fault:
                bad.append(BadRow(position, batch.name(fault.role), fault.cause, fix=fault.fix))
                continue
            rows.append(row)
            masks.append(mask)
            positions.append(position)
        trained = Ragged.from_arrays(masks, bool) if is_masked else None
        return _IdRows(Ragged.from_arrays(rows, np.int64), trained, np.array(positions, np.int64))

    def _foreign(self, batch: RawRows, rows: _IdRows, bad: list[BadRow]) -> Mask:
        """Which rows have an id that the tokenizer lacks. They are added to `bad`."""
        info, values, found = self.encoder.spec.info, rows.ids.values, np.zeros(len(rows.ids), bool)
        if values.max(initial=0) < info.size and (values.dtype.kind == "u" or values.min(initial=0) >= 0):
            return found
        places = np.flatnonzero((values < 0) | (values >= info.size))
        which, firsts = np.unique(np.searchsorted(rows.ids.offsets, places, "right") - 1, return_index=True)
        fix = ("Give the ", Option("tokenizer"), " that made the ids.")
        for position, value in zip(rows.positions[which].tolist(), values[places[firsts]], strict=True):
            cause = f"it has the id {value}, and those of {info.name} are 0 to {info.size - 1}"
            bad.append(BadRow(position, batch.name("input_ids"), cause, fix=fix))
        found[which] = True
        return found

    def _without_end(self, rows: _IdRows) -> list[Remarked]:
        if (end := end_id(self.options.end_token, self.encoder)) is None:
            return []
        ends = [end, *self.encoder.spec.control_tokens.values()]
        is_ended = np.isin(rows.ids.values[rows.ids.offsets[1:] - 1], ends)
        return _NO_END.at(rows.positions[~is_ended].tolist())

    def _row(self, cells: dict[str, Any], is_masked: bool) -> tuple[Ints, Mask]:
        """A row's ids, and which of them are trained."""
        ids = _numbers("input_ids", cells.pop("input_ids", None))
        lists = {role: _numbers(role, cell) for role, cell in cells.items()}
        for role, values in lists.items():
            if len(values) != len(ids):
                raise _Fault(role, f"it has {len(values):,} entries, and input_ids has {len(ids):,}")
            if role != "labels" and ((values != 0) & (values != 1)).any():
                raise _Fault(role, "it must have only 0 and 1")
        if "attention_mask" in lists:
            is_real = lists.pop("attention_mask") == 1
            ids, lists = ids[is_real], {role: values[is_real] for role, values in lists.items()}
        if is_masked and not lists:
            raise _Fault("labels", "the row has no labels and no mask, though the first rows have")
        trained = np.ones(len(ids), bool)
        for role, values in lists.items():
            if not is_masked:
                fix = ("If all rows should have one, add ", mapping(role, role), ".")
                raise _Fault(role, "the row has a mask, though the first rows have none", fix)
            if role == "labels" and len(wrong := np.flatnonzero((values != IGNORE) & (values != ids))):
                cause = f"entry {wrong[0] + 1} is neither {IGNORE} nor the id in that place"
                raise _Fault(role, cause, ("Labels must not be shifted: the model does that.",))
            trained &= values != (IGNORE if role == "labels" else 0)
        return ids, trained

    def _compared_with_text(self, batch: RawRows, ids: Ragged, positions: list[int]) -> list[Remarked]:
        """Another tokenizer's ids may well be in range. Only a text beside them can show that."""
        if "text" not in map(fold, batch.names):
            return []
        texts, first = batch.column("text"), positions[:_COMPARED_ROWS]
        unlike = []
        for position, spelled in zip(
            first, self.encoder.decode(ids.take(np.arange(len(first)))), strict=True
        ):
            words = [word for word in str(texts[position] or "").lower().split() if len(word) > 2]
            if words and not any(word in spelled.lower() for word in words[:_COMPARED_WORDS]):
                unlike.append(position)
        return _OTHER_TOKENIZER.at(unlike)


def _numbers(role: str, cell: Any) -> Ints:
    try:
        values = parse_cell(cell) if isinstance(cell, str) else cell
        array = np.array(values if isinstance(values, list) else None)
    except ValueError:
        array = np.array(None)
    if array.ndim != 1 or array.dtype.kind not in "iubf" or (array.dtype.kind == "f" and (array % 1).any()):
        raise _Fault(role, "it is missing or null" if cell is None else "it must be a list of whole numbers")
    return array.astype(np.int64)
