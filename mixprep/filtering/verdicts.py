"""What a row is judged by, apart from its text: its label, or the ground truth of a prompt.

Rows whose verdicts differ teach different things, so they are no duplicates. Other columns, such as an id,
differ between true duplicates too, and so columns are told apart by the words of their names.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from mixprep.arrow_types import JSON, as_text, from_arrow
from mixprep.dataset.columns import SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.identity import Hashes
from mixprep.filtering.texts import TextSplit
from mixprep.inputs.options import fold
from mixprep.recipes.forms import ANSWER_WORDS, COLUMNS, DESCRIBING_WORDS, as_label, columns_for, words_of

_LABELS = (*COLUMNS["label"], "choice")
_TRUTH_WORDS = ANSWER_WORDS | {
    *("truth", "truths", "gt", "gold", "label", "labels", "targets", "reference", "references", "expected"),
    *("test", "tests", "testcases", "verification", "verifier"),
    *("constraint", "constraints", "rubric", "rubrics"),
}


def verdict_columns(text: TextSplit) -> dict[str, str]:
    """The stored columns that hold a verdict or may have one as a field, by the names that they are given."""
    kind, schema = text.rows.kind, text.rows.schema
    # The answers of raw rows are compared as text. Beside a prompt for RL, an answer is its ground truth.
    no_truths = (*TOKEN_COLUMNS, *SCALAR_COLUMNS) if kind.has_tokens else columns_for(*COLUMNS)

    def may_hold_truth(name: str, stored: str) -> bool:
        is_object = pa.types.is_struct(schema.field(stored).type) or schema.field(stored).type == JSON
        return not kind.has_answers and fold(name) not in no_truths and (is_object or _names_verdict(name))

    return {
        name: stored
        for name, stored in text.columns.items()
        if fold(name) in _LABELS or may_hold_truth(name, stored)
    }


@lru_cache(maxsize=4096)
def _names_verdict(name: str) -> bool:
    words = words_of(name)
    return fold(name) in _LABELS or (not _TRUTH_WORDS.isdisjoint(words) and words[-1] not in DESCRIBING_WORDS)


def hash_verdicts(batch: pa.RecordBatch, columns: dict[str, str]) -> Hashes:
    """0 for a row with none. Only values count, so `answer: 4` equals `ground_truth: "4"`."""
    rows = zip(*(from_arrow(batch[stored]) for stored in columns.values()), strict=True)
    verdicts = (sorted(set(_verdicts(dict(zip(columns, row, strict=True))))) for row in rows)
    hashes = (xxh3_64_intdigest("\0".join(each).encode()) if each else 0 for each in verdicts)
    return np.fromiter(hashes, np.uint64, len(batch))


def _verdicts(fields: dict[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if value is not None and _names_verdict(name):
            # One file's KTO labels may be true and false, and another's 1 and 0.
            label = as_label(value) if fold(name) in COLUMNS["label"] else None
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            yield str(as_text(value if label is None else int(label)))
        elif isinstance(value, dict):
            yield from _verdicts(value)
