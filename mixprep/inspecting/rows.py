"""One row, token by token."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mixprep.store.columns import IGNORE, SCALAR_COLUMNS, TOKEN_COLUMNS

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Tokens that each end inside a character are decoded together, up to this many.
_MOST_PENDING = 32


def describe_row(row: Mapping[str, Any], tokenizer: "Tokenizer | None", origin: str) -> dict[str, Any]:
    """A row's ids, their texts and which are trained, as JSON values. With no tokenizer, ids stand for texts.

    `sides` has `input` for a sequence, and `chosen` and `rejected` for a pair.
    """
    if "chosen_ids" in row:
        masks = {
            side: [position >= row["prompt_length"] for position in range(len(row[f"{side}_ids"]))]
            for side in ("chosen", "rejected")
        }
    else:
        masks = {"input": [label != IGNORE for label in row.get("labels", row["input_ids"])]}
    sides = {side: _describe_side(row[f"{side}_ids"], mask, tokenizer) for side, mask in masks.items()}
    others = {name: value for name, value in row.items() if name not in TOKEN_COLUMNS + SCALAR_COLUMNS}
    return describe_raw_row(others, origin) | {"sides": sides}


def describe_raw_row(row: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """As `describe_row`, for a row with no tokens. Dates, bytes and NaN become text."""
    columns = json.loads(json.dumps(dict(row), default=str), parse_constant=str)
    return {"origin": origin, "sides": {}, "columns": columns}


def _describe_side(ids: list[int], trained: list[bool], tokenizer: "Tokenizer | None") -> dict[str, Any]:
    if tokenizer is None:
        texts, controls = [f"<{token}>" for token in ids], set()
    else:
        texts = token_texts(ids, trained, tokenizer)
        controls = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
    return {"ids": ids, "texts": texts, "trained": trained, "control": [token in controls for token in ids]}


def token_texts(ids: Sequence[int], trained: Sequence[bool], tokenizer: "Tokenizer") -> list[str]:
    """What each token adds to the decoded text. A character that spans tokens goes to the last of them.

    Text never moves across a border of the mask, so a character cut by one shows as damaged.
    """
    texts, context, start = [], 0, 0
    for stop in range(1, len(ids) + 1):
        # The tokens before decide whether a word starts with a space.
        text = tokenizer.decode(ids[context:stop], skip_special_tokens=False)
        can_wait = stop < len(ids) and trained[stop] == trained[start] and stop - start < _MOST_PENDING
        if text.endswith("\ufffd") and can_wait:
            texts.append("")
            continue
        before = tokenizer.decode(ids[context:start], skip_special_tokens=False)
        texts.append(text[len(before) :])
        context, start = (stop if text.endswith("\ufffd") else start), stop
    return texts
