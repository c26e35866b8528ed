"""Plain text: the tokenizer's usual encoding, then EOS once."""

from collections.abc import Set

import numpy as np

from mixprep.dataset.columns import sequence_columns
from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError
from mixprep.inputs.rows import RawRows
from mixprep.ragged import Ints, Ragged, offsets_of
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows, text_faults
from mixprep.recipes.options import RecipeOptions


class TextRecipe(Recipe):
    roles = ("text",)
    option_names = ("max_length", "overlong", "special_text")

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        if options.overlong == "drop-oldest-turns":
            raise OptionError("plain text has no turns to drop. Give --overlong split, truncate or drop.")

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return "text" in columns

    def __call__(self, batch: RawRows) -> TokenizedRows:
        values = batch.column("text")
        faults = text_faults(values)
        bad = [BadRow(at, batch.name("text"), fault) for at, fault in faults.items()]
        kept = np.delete(np.arange(len(values)), list(faults))
        texts = [values[at] for at in kept.tolist()]
        ids = self.encoder.encode(texts)
        quoting = self._rows_quoting_control_tokens(texts, ids)
        if self.options.special_text == "escape" and len(quoting):
            ids = ids.replace(quoting, self.encoder.encode([texts[row] for row in quoting], escape=True))
        keep = ids.lengths > 0
        drops, counts = {"empty": kept[~keep].tolist()}, {"quoted_control_tokens": len(quoting)}
        if self.options.special_text == "drop":
            keep[quoting], drops["special_text"], counts = False, kept[quoting].tolist(), {}
        if not keep.all():
            ids, kept = ids.take(np.flatnonzero(keep)), kept[keep]
        ids, kept = self._limit(self._with_special_tokens(ids), kept, drops, counts)
        return TokenizedRows(
            sequence_columns(ids, None, self.encoder.spec.info.size), kept, bad, drops, counts
        )

    def _rows_quoting_control_tokens(self, texts: list[str], ids: Ragged) -> Ints:
        controls = self.encoder.spec.control_tokens
        if not controls:
            return np.empty(0, np.int64)
        numbers = np.array(list(controls.values()))
        near = np.flatnonzero((ids.values >= int(numbers.min())) & (ids.values <= int(numbers.max())))
        rows = np.searchsorted(ids.offsets, near[np.isin(ids.values[near], numbers)], side="right") - 1
        # The unknown token is a control token too, and comes up without being quoted.
        quoting = [row for row in np.unique(rows).tolist() if any(token in texts[row] for token in controls)]
        return np.array(quoting, np.int64)

    def _with_special_tokens(self, ids: Ragged) -> Ragged:
        spec = self.encoder.spec
        ids = ids.wrap(spec.prefix, spec.suffix)
        if spec.info.eos_id is None:
            return ids
        lacks = ids.values[ids.offsets[1:] - 1] != spec.info.eos_id
        return Ragged(
            np.insert(ids.values, ids.offsets[1:][lacks], spec.info.eos_id), offsets_of(ids.lengths + lacks)
        )

    def _limit(
        self, ids: Ragged, kept: Ints, drops: dict[str, list[int]], counts: dict[str, int]
    ) -> tuple[Ragged, Ints]:
        limit = self.options.max_length
        if limit is None or not (over := int((ids.lengths > limit).sum())):
            return ids, kept
        if self.options.overlong == "drop":
            fits = np.flatnonzero(ids.lengths <= limit)
            drops["overlong"] = kept[ids.lengths > limit].tolist()
            return ids.take(fits), kept[fits]
        if self.options.overlong == "truncate":
            counts.update(
                truncated=over, lost_end_marker=0 if self.encoder.spec.info.eos_id is None else over
            )
            return ids.cut(limit), kept
        parts = -(-ids.lengths // limit)
        row = np.repeat(np.arange(len(ids)), parts)
        starts = ids.offsets[row] + (np.arange(len(row)) - offsets_of(parts)[row]) * limit
        counts.update(split_documents=over, extra_rows_from_splitting=len(row) - len(ids))
        return Ragged(ids.values, np.append(starts, len(ids.values))), kept[row]
