"""Rows of ids with their mask: a batch of sequences, or one side of a batch of pairs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixprep.encoding.spec import TokenizerSpec
from mixprep.ragged import Ints, Ragged

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Side:
    ids: Ragged
    trained: Mask

    def take(self, rows: Ints) -> "Side":
        return self if len(rows) == len(self.ids) else Side(self.ids.take(rows), self._mask.take(rows).values)

    def cut(self, limit: int) -> "Side":
        return Side(self.ids.cut(limit), self._mask.cut(limit).values)

    def first_trained(self) -> Ints:
        """For each row, how many tokens come before any that is trained."""
        places, starts = np.append(np.flatnonzero(self.trained), len(self.trained)), self.ids.offsets[:-1]
        distances: Ints = places[np.searchsorted(places, starts)] - starts
        return np.minimum(distances, self.ids.lengths)

    def cut_within_turn(self, limit: int) -> Mask:
        """Which rows would lose the end of a trained stretch that they keep the start of."""
        inside = self.ids.lengths > limit
        places = self.ids.offsets[:-1][inside] + limit
        inside[inside] = self.trained[places - 1] & self.trained[places]
        return inside

    def replace(self, rows: Ints, others: "Side") -> "Side":
        return Side(self.ids.replace(rows, others.ids), self._mask.replace(rows, others._mask).values)

    def enclosed(self, rows: Ints, spec: TokenizerSpec, train_prefix: bool) -> "Side":
        """Gives those rows the tokenizer's own special tokens, and a trained EOS unless they end with it."""
        part, eos = self.take(rows), spec.info.eos_id
        suffix = spec.suffix if eos is None or eos in spec.suffix else [*spec.suffix, eos]
        mask = part._mask.wrap([train_prefix] * len(spec.prefix), [True] * len(suffix))
        ids = part.ids.wrap(spec.prefix, suffix)
        if suffix == [eos]:
            doubled = (part.ids.lengths > 0) & (ids.values[ids.offsets[1:] - 2 + (ids.lengths < 2)] == eos)
            mask, ids = mask.cut(ids.lengths - doubled), ids.cut(ids.lengths - doubled)
        return self.replace(rows, Side(ids, mask.values))

    @property
    def _mask(self) -> Ragged:
        return Ragged(self.trained, self.ids.offsets)
