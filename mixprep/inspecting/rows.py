"""One row, token by token, with where it came from; and the rows of one step."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

import numpy as np

from mixprep.arrow_types import from_arrow
from mixprep.dataset.columns import SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.origins import parts_of
from mixprep.dataset.split import StoredSplit
from mixprep.encoding.loading import stored_tokenizer
from mixprep.errors import OptionError
from mixprep.indexing.sharding import deal
from mixprep.indexing.stored import Index
from mixprep.inspecting.tracing import RowOrigin, RowTracer
from mixprep.ragged import Array, Ints, to_arrow

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Tokens that each end inside a character are decoded together, up to this many.
_MOST_PENDING = 32

_OPENING_TOKENS = 16


class Side(TypedDict):
    """An entry for each token."""

    ids: list[int]
    texts: list[str]
    trained: list[bool]
    control: list[bool]


class RowDescription(TypedDict):
    origin: str
    """Where it came from, as a phrase."""
    sides: dict[str, Side]
    """`input` for a sequence, `chosen` and `rejected` for a pair, and none for a raw row."""
    columns: dict[str, Any]
    """Its other columns, as JSON values."""


class StoredRow(RowDescription, RowOrigin):
    path: str
    split: str


class StepOrigin(RowOrigin):
    rank: NotRequired[int]


class StepEntry(StepOrigin):
    """A row of a step, or a piece of one."""

    length: int
    text: str
    """How its trained text starts."""
    bin: NotRequired[int]
    pack: NotRequired[int]
    start: NotRequired[int]
    """Where in its row the piece starts."""


class Step(TypedDict):
    path: str
    split: str
    index: str
    step: int
    steps: int
    epoch: int
    stage: int
    step_tokens: int
    rows: list[int]
    origins: list[StepOrigin]
    """One for each of `rows`."""
    sources: dict[str, int]
    """The entries of each source."""
    entries: list[StepEntry]


def describe_row(
    row: Mapping[str, Any], kind: RowKind, tokenizer: "Tokenizer | None", origin: str
) -> RowDescription:
    """A row's ids, their texts and which are trained. With no tokenizer, ids stand for texts."""
    sides = {
        name.removesuffix("_ids"): _describe_side(row[name], mask, tokenizer)
        for name, mask in kind.masks(row).items()
    }
    others = {name: value for name, value in row.items() if name not in TOKEN_COLUMNS + SCALAR_COLUMNS}
    return describe_raw_row(others, origin) | {"sides": sides}


def describe_raw_row(row: Mapping[str, Any], origin: str) -> RowDescription:
    """As `describe_row`, for a row with no tokens. Dates, bytes and NaN become text."""
    columns = json.loads(json.dumps(dict(row), default=str), parse_constant=str)
    return {"origin": origin, "sides": {}, "columns": columns}


def _describe_side(ids: list[int], trained: list[bool], tokenizer: "Tokenizer | None") -> Side:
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


def describe_stored_row(dataset: Dataset, split: StoredSplit, row: int) -> StoredRow:
    if not 0 <= row < len(split):
        raise OptionError(f"there is no row {row:,}: the rows of {split.name} are 0 to {len(split) - 1:,}.")
    rows, tracer = np.array([row]), RowTracer(dataset)
    batch, [origin] = split.take(rows), tracer(split, rows).to_pylist()
    values = {name: from_arrow(batch[name])[0] for name in batch.schema.names}
    phrase, record = f"row {row} of {split.name}", dataset.manifest.mixture
    if origin["file"] is not None:
        source = f"source {origin['source']!r}: " if record else ""
        phrase += f", from {source}{origin['file']}, {origin['unit']} {origin['line']}"
    elif record:
        [part], _ = parts_of(record, split, rows)
        link = record.parts[split.name][part].link
        phrase += f", from source {values['source']!r}, row {values['source_row']} of its {link.split}"
    tracer.explain_gaps(int(origin["file"] is None))
    if not split.kind.has_tokens:
        description = describe_raw_row(values, phrase)
    else:
        description = describe_row(values, split.kind, stored_tokenizer(dataset), phrase)
    return {
        "path": dataset.home.location,
        "split": split.name,
        "row": row,
        "source": origin["source"],
        "file": origin["file"],
        "line": origin["line"],
        **description,
    }


def describe_step(
    dataset: Dataset, split: StoredSplit, index: Index, step: int, world_size: int | None
) -> Step:
    """With `world_size`, each entry has the rank that a `Reader` with that many ranks gives it to."""
    steps, tracer = index.split(split.name), RowTracer(dataset)
    planned = steps.step(step)
    columns, (epoch, stage) = planned.columns, steps.epoch_and_stage(step)
    traced = tracer(split, columns["rows"].astype(np.int64)).select(["row", "source", "file", "line"])
    tracer.explain_gaps(traced["line"].null_count)
    if world_size:
        traced = traced.append_column("rank", to_arrow(deal(planned, world_size, index.options.strategy)))
    keys = {"lengths": "length", "bins": "bin", "packs": "pack", "starts": "start"}
    values = {key: columns[name].tolist() for name, key in keys.items() if name in columns}
    values["text"] = _openings(split, columns, stored_tokenizer(dataset))
    origins: list[StepOrigin] = traced.to_pylist()
    entries = [
        cast(StepEntry, origin | {key: own[number] for key, own in values.items()})
        for number, origin in enumerate(traced.to_pylist())
    ]
    return Step(
        path=dataset.home.location,
        split=split.name,
        index=index.name,
        step=step,
        steps=len(steps),
        epoch=epoch,
        stage=stage,
        step_tokens=steps.step_tokens(step),
        rows=columns["rows"].tolist(),
        origins=origins,
        sources=dict(sorted(Counter(each["source"] for each in origins if each["source"]).items())),
        entries=entries,
    )


def _openings(split: StoredSplit, columns: Mapping[str, Array], tokenizer: "Tokenizer | None") -> list[str]:
    """How the trained part of each entry starts, since prompts often start alike. Of a prompt, its end."""
    rows: Ints = columns["rows"].astype("int64")
    starts = columns["starts"].tolist() if "starts" in columns else [0] * len(rows)
    if split.kind.is_paired:
        name, starts = "chosen_ids", split.take(rows, ["prompt_length"])["prompt_length"].to_pylist()
    elif not split.kind.has_answers:
        name, starts = "input_ids", [-_OPENING_TOKENS] * len(rows)
    else:
        name = "labels" if "labels" in split.schema.names else "input_ids"
    stops = columns["lengths"] + columns.get("starts", 0)
    pieces = [
        row[start:stop] for row, start, stop in zip(split.views(name, rows), starts, stops, strict=True)
    ]
    openings = [piece[piece >= 0][:_OPENING_TOKENS].tolist() for piece in pieces]
    if tokenizer is None:
        return [" ".join(map(str, opening)) for opening in openings]
    return [tokenizer.decode(opening, skip_special_tokens=False) for opening in openings]
