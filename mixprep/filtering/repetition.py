"""`repetition`: the share of a row's trained tokens that repeat an earlier stretch of them.

It is near 1 for an answer that loops. It is not stored, and is measured only where something asks for it.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mixprep.dataset.kinds import RowKind
from mixprep.dataset.split import Split
from mixprep.filtering.words import covered_words, ngrams
from mixprep.hashing import scramble
from mixprep.inputs.options import fold
from mixprep.ragged import Array, Ragged, to_arrow, to_numpy

REPETITION = "repetition"

# About a sentence. Sound answers repeat shorter stretches all the time, such as a name or a term of a sum.
_STRETCH_TOKENS = 16
# The hashes of this many tokens stay in the processor's cache.
_BLOCK_TOKENS = 1 << 14


def is_measured(kind: RowKind, columns: Collection[str]) -> bool:
    """Whether `repetition` means this measure, for rows with these columns. One of that name comes first."""
    return kind.has_answers and REPETITION not in map(fold, columns)


def repetition_of(answers: Ragged) -> Array:
    """For each row, the share of its tokens that lie in a stretch which it has had before.

    >>> repetition_of(Ragged.from_lists([range(20), [*range(20)] * 4, []])).tolist()
    [0.0, 0.75, 0.0]
    """
    repeated, offsets = np.zeros(len(answers), np.int64), answers.offsets
    cuts = np.flatnonzero(np.diff(offsets[:-1] // _BLOCK_TOKENS, prepend=-1))
    for start, stop in pairwise([*cuts.tolist(), len(answers)]):
        tokens = scramble(answers.values[offsets[start] : offsets[stop]].astype(np.uint64))
        stretches = ngrams(Ragged(tokens, offsets[start : stop + 1] - offsets[start]), _STRETCH_TOKENS)
        owners = np.repeat(scramble(np.arange(start, stop, dtype=np.uint64)), stretches.lengths)
        # Arrow numbers the values in the order of their first appearance.
        numbers = to_numpy(to_arrow(stretches.values ^ owners).dictionary_encode().indices)
        is_repeat = np.diff(np.maximum.accumulate(numbers), prepend=-1) == 0
        repeated[start:stop] = covered_words(
            is_repeat, stretches.offsets, np.full(stop - start, _STRETCH_TOKENS)
        )
    return np.asarray(repeated / np.maximum(answers.lengths, 1))


def columns_offered(split: Split) -> list[str]:
    """Those that an expression can name."""
    names = list(split.schema.names)
    return [*names, REPETITION] if is_measured(split.kind, names) else names


def read_offered(split: Split, shard: int, names: Sequence[str]) -> pa.RecordBatch:
    """These of `columns_offered`, for the rows of one shard."""
    stored = split.schema.names
    # An expression such as `false` reads no column, and still needs the number of rows.
    batch = split.shard_columns(shard, [name for name in names if name in stored] or stored[-1:])
    if all(name in stored for name in names):
        return batch
    tokens = split.shard_columns(shard, [name for name in split.kind.answer_columns if name in stored])
    return batch.append_column(REPETITION, to_arrow(repetition_of(split.kind.answers(tokens))))
