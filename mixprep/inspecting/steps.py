"""What one step of an index trains on."""

from collections import Counter
from typing import Any

from mixprep.indexing.stored import Index
from mixprep.ragged import Array, Ints
from mixprep.store.split import Split

_OPENING_TOKENS = 16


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
