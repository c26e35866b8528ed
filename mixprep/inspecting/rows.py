"""One row, token by token, with where it came from; and the rows of one step."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mixprep.dataset.columns import IGNORE, SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.dataset import Dataset, link_location
from mixprep.dataset.manifest import Link
from mixprep.dataset.mixture import read_record
from mixprep.dataset.split import Split
from mixprep.errors import MixprepError
from mixprep.indexing.stored import Index
from mixprep.ragged import Array, Ints
from mixprep.remote.opening import open_dataset
from mixprep.storage.location import is_url

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Tokens that each end inside a character are decoded together, up to this many.
_MOST_PENDING = 32

_OPENING_TOKENS = 16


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


def trace(dataset: Dataset, split: Split, row: int) -> str:
    """A phrase that leads back through any mixtures to the file and line, as far as they are known."""
    record = read_record(dataset.manifest)
    if record is None:
        origin = split.origin(row)
        if origin is None:
            return ""
        source = dataset.manifest.inputs[origin[0]]
        return f", from {source.name}, {source.unit} {origin[1]}"
    found = split.take(np.array([row]), ["source", "source_row"]).to_pylist()[0]
    link = record.origin(split.name, row, found["source"])
    phrase = f", from source {found['source']!r}, row {found['source_row']} of its {link.split}"
    prepared = _open(dataset, link)
    return phrase + (trace(prepared, prepared.split(link.split), found["source_row"]) if prepared else "")


def _open(mixture: Dataset, link: Link) -> Dataset | None:
    """The prepared source, unless it is gone, has changed, or would have to be downloaded."""
    location = link_location(mixture.home, link)
    if is_url(location) and not mixture.manifest.links:
        return None
    try:
        source = open_dataset(location)
    except (MixprepError, OSError):
        return None
    return source if source.identity == link.identity and source.home != mixture.home else None


def describe_step(split: Split, index: Index, step: int, tokenizer: Any) -> dict[str, Any]:
    steps = index.split(split.name)
    columns = steps.step(step).columns
    epoch, stage = steps.epoch_and_stage(step)
    keys = {"rows": "row", "lengths": "length", "bins": "bin", "packs": "pack", "starts": "start"}
    values = {key: columns[name].tolist() for name, key in keys.items() if name in columns}
    if "sources" in columns:
        values["source"] = [steps.sources[code] for code in columns["sources"]]
    values["text"] = _openings(split, columns, tokenizer)
    entries = [dict(zip(values, entry, strict=True)) for entry in zip(*values.values(), strict=True)]
    return {
        "index": index.name,
        "step": step,
        "steps": len(steps),
        "epoch": epoch,
        "stage": stage,
        "step_tokens": steps.step_tokens(step),
        "rows": values["row"],
        "sources": dict(sorted(Counter(values.get("source", [])).items())),
        "entries": entries,
    }


def _openings(split: Split, columns: dict[str, Array], tokenizer: Any) -> list[str]:
    """How the trained part of each entry starts, since prompts often start alike."""
    rows: Ints = columns["rows"].astype("int64")
    if split.kind == "pairs":
        ids = split.views("chosen_ids", rows)
        starts = split.take(rows, ["prompt_length"])["prompt_length"].to_pylist()
    else:
        ids = split.views("labels" if "labels" in split.schema.names else "input_ids", rows)
        starts = columns["starts"].tolist() if "starts" in columns else [0] * len(rows)
    stops = columns["lengths"] + columns.get("starts", 0)
    pieces = [row[start:stop] for row, start, stop in zip(ids, starts, stops, strict=True)]
    openings = [piece[piece >= 0][:_OPENING_TOKENS].tolist() for piece in pieces]
    if tokenizer is None:
        return [" ".join(map(str, opening)) for opening in openings]
    return [tokenizer.decode(opening, skip_special_tokens=False) for opening in openings]
