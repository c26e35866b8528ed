"""Rows that are tokenized already: `input_ids`, and perhaps `labels` or a mask."""

from collections.abc import Set
from typing import Any

import numpy as np

from mixprep.dataset.columns import IGNORE, sequence_columns
from mixprep.findings import Option, Words
from mixprep.inputs.options import fold
from mixprep.inputs.rows import RawRows, parse_cell
from mixprep.ragged import Ints, Mask, Ragged
from mixprep.recipes.accounting import Remark, Remarked, columns_read, mapping
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows
from mixprep.recipes.forms import TOKEN_MASKS, columns_for
from mixprep.recipes.text import limited

_COMPARED_ROWS, _COMPARED_WORDS = 16, 8
_OTHER_TOKENIZER = Remark(
    "other_tokenizer",
    "With this tokenizer, the ids spell none of the first words of the column text.",
    ("Give the ", Option("tokenizer"), " that made them."),
)


class _Fault(Exception):
    def __init__(self, role: str, cause: str, fix: Words = ()) -> None:
        self.role, self.cause, self.fix = role, cause, fix


class TokensRecipe(Recipe):
    """The ids are stored as they are, less any padding. A token is trained if all its masks say so."""

    roles = ("input_ids", "attention_mask", *TOKEN_MASKS)
    option_names = ("max_length", "overlong")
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

    def __call__(self, batch: RawRows) -> TokenizedRows:
        columns = {role: batch.column(role) for role in columns_read(batch, self.roles)}
        is_masked = not batch.roles.keys().isdisjoint(TOKEN_MASKS)
        rows, masks, positions, bad = [], [], [], []
        drops: dict[str, list[int]] = {}
        for position in range(len(batch)):
            cells = {
                role: values[position] for role, values in columns.items() if values[position] is not None
            }
            try:
                row, mask = self._row(cells, is_masked)
            except _Fault as fault:
                bad.append(BadRow(position, batch.name(fault.role), fault.cause, fix=fault.fix))
                continue
            if mask.any():
                rows.append(row)
                masks.append(mask)
                positions.append(position)
            else:
                drops.setdefault("nothing_to_train" if len(row) else "empty", []).append(position)
        ids, kept, counts = Ragged.from_arrays(rows), np.array(positions, np.int64), dict[str, int]()
        findings, longest = self._compared_with_text(batch, ids, positions), int(ids.lengths.max(initial=0))
        limit, way = self.options.max_length, self.options.overlong or ("drop" if is_masked else "split")
        trained = limited(
            Ragged(np.concatenate([np.empty(0, bool), *masks]), ids.offsets), kept, limit, way, {}, {}
        )[0]
        ids, kept = limited(ids, kept, limit, way, drops, counts)
        if not (has_loss := trained.count(trained.values) > 0).all():
            drops["nothing_to_train"] = sorted(drops.get("nothing_to_train", []) + kept[~has_loss].tolist())
            left = np.flatnonzero(has_loss)
            ids, trained, kept = ids.take(left), trained.take(left), kept[left]
        made = sequence_columns(ids, trained.values if is_masked else None, self.encoder.spec.info.size)
        return TokenizedRows(made, kept, bad, drops, counts, findings=findings, longest=longest)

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
        info = self.encoder.spec.info
        if len(foreign := ids[(ids < 0) | (ids >= info.size)]):
            cause = f"it has the id {foreign[0]}, and those of {info.name} are 0 to {info.size - 1}"
            raise _Fault("input_ids", cause, ("Give the ", Option("tokenizer"), " that made the ids."))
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
