"""Each source's share of the loss, which can differ from its share of the trained tokens.

A step's loss is a mean over its tokens, so a token counts for more in a step that has few. Where short rows
get steps of their own, as with `bins`, their source gains on the others.
"""

import numpy as np

from mixprep.dataset.index_options import IndexOptions
from mixprep.indexing.counting import entry_tokens
from mixprep.indexing.row_table import RowTable
from mixprep.indexing.statistics import SAMPLE_ROWS, sample_steps
from mixprep.indexing.steps import Steps
from mixprep.ragged import Array

# Two shares are far apart if they differ by this much, and one is less than this part of the other.
_NOTABLE_GAP, _NOTABLE_RATIO = 0.03, 0.75


class LossShares:
    """Of one stage, since stages are meant to differ."""

    def __init__(self, table: RowTable, predicted: Array) -> None:
        self._table, self._predicted = table, predicted
        self._tokens, self._loss = np.zeros((2, len(table.source_names)))

    @staticmethod
    def matter_for(table: RowTable) -> bool:
        """Whether the user has asked for shares of tokens, in rows whose loss is a mean over tokens."""
        return table.split == "train" and table.kind.has_one_loss and table.unit != "rows"

    def add(self, steps: Steps) -> None:
        steps = sample_steps(steps, -(-len(self._table) // SAMPLE_ROWS))
        tokens = entry_tokens(steps, self._table.lengths, self._predicted)
        of_step = tokens / np.maximum(steps.totals(tokens), 1)[steps.step_of_entries()]
        self._tokens += np.bincount(steps["sources"], tokens, len(self._tokens))
        self._loss += np.bincount(steps["sources"], of_step, len(self._loss))

    def warning(self, options: IndexOptions) -> str | None:
        """About the source whose two shares are furthest apart, if any are far."""
        if not self._tokens.any():
            return None
        tokens, loss = self._tokens / self._tokens.sum(), self._loss / self._loss.sum()
        is_far = np.minimum(tokens, loss) < _NOTABLE_RATIO * np.maximum(tokens, loss)
        gaps = np.where(is_far, abs(tokens - loss), 0)
        if gaps.max() < _NOTABLE_GAP:
            return None
        source = int(gaps.argmax())
        if options.by_source:
            fix = "Leave out --by-source"
        elif options.strategy == "bins" and not options.even_sources:
            fix = "Use --strategy pack or --even-sources"
        else:
            fix = "Use larger steps"
        return (
            f"{self._table.source_names[source]!r} has {tokens[source]:.0%} of the trained tokens but "
            f"{loss[source]:.0%} of the loss, since a token counts for more in a step that has few. "
            f"{fix}, or divide each step's loss by a constant in place of step_tokens."
        )
