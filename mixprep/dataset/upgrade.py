"""Upgrading on opening: what an earlier release stored, turned into today's records.

Only this module knows of earlier formats. Each function takes a record of format 1, as JSON values, and gives
one of today's. Stored files are never changed. Format 1 grew while it was in use, so any key that it gained
may be missing.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from mixprep.dataset.index_options import steps_identity
from mixprep.ragged import Array, Ints, Mask
from mixprep.records import Json, digest
from mixprep.storage.build_key import BuildKey

# No stage has this revision, so a command never takes such a result for its own.
_NO_KEY = {"revision": 0}
# The options of an index that format 1 left out when they had these values.
_INDEX_DEFAULTS = {"batch_tokens": None, "pad_to_multiple": 1, "even_sources": False, "shard_window": None}


def manifest(old: Json) -> Json:
    """Its shards have no `keys`, which makes each row's `row_hash` stand in for its document's key."""
    findings = [_finding(text) for text in old.get("warnings", ())]
    if mixture := old.get("mixture"):
        for source in [*mixture.get("expanded", ()), *mixture["sources"]]:
            name = source["name"]
            about = {"source": name, "subjects": [f"source {name!r}"]}
            findings += [_finding(text) | about for text in source.get("warnings", ())]
        findings += [_finding(text) for text in mixture.get("warnings", ())]
    return {name: value for name, value in old.items() if name != "request" and value is not None} | {
        "build_key": _NO_KEY,
        "findings": findings,
        "splits": {name: _split(split) for name, split in old["splits"].items()},
        "columns": old.get("columns") or {},
    }


def _split(old: Json) -> Json:
    return old | {"shards": [shard | {"checksum": shard["sha256"]} for shard in old["shards"]]}


def _finding(warning: str) -> Json:
    return {"code": "earlier_release", "words": [warning]}


def index(old: Json) -> Json:
    options, splits = _INDEX_DEFAULTS | old["options"], {}
    for name, split in old["splits"].items():
        hashes = [shard["sha256"] for epoch in split["epochs"][:1] for shard in epoch["shards"]]
        epochs = [_epoch(epoch, options) for epoch in split["epochs"]]
        splits[name] = split | {"identity": steps_identity(options, hashes), "epochs": epochs}
    stages = max((len(epoch["stages"]) for split in splits.values() for epoch in split["epochs"]), default=0)
    return old | {
        "build_key": _NO_KEY | {"options": options},
        "stage_shapes": [{}] * stages,
        "splits": splits,
    }


def _epoch(old: Json, options: Json) -> Json:
    counts = old["counts"]
    slots = {"pack_slots": counts["packs"] * options["pack_length"]} if "packs" in counts else {}
    return old | {
        "counts": counts | slots,
        # Tokens were summed only over the whole epoch. Those of several stages are read from the shards.
        "stage_tokens": [counts["step_tokens"]] if len(old["stages"]) == 1 else [],
        # Where it was not measured, all shards may be in use at once.
        "bytes_in_use": old.get("cache_bytes") or 1 << 62,
    }


def keeps_uneven_sources(stored: BuildKey, asked: Json) -> bool:
    """Whether `asked` only adds epochs to an index of format 1, in which even sources were off by default."""
    epochs = stored.options["epochs"]
    is_same = stored.options == asked | {"even_sources": False, "epochs": epochs}
    return stored.revision == _NO_KEY["revision"] and is_same and asked["epochs"] > epochs


def reader_state(old: Json, options: Json, hashes: Sequence[str]) -> Json:
    """A state for the index with these options and first shards, which it knew by another hash."""
    stored = {name: value for name, value in options.items() if (name, value) not in _INDEX_DEFAULTS.items()}
    is_that_index = old["index"] == digest([stored | {"epochs": 1}, hashes])[:32]
    return old | {"index": steps_identity(options, hashes)} if is_that_index else old


def online_state(old: Json) -> Json:
    """Two of its values were nested, and are now JSON text."""
    return old | {name: json.dumps(old[name]) for name in ("policy", "pending")}


def export(old: Json) -> Json:
    return old | {"build_key": _NO_KEY}


def seen_columns(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns of `seen.arrow`, which had no keys, and listed no held-out rows."""
    return {"key": columns["row_hash"]} | columns


def document_starts(lines: Ints, lengths: Array) -> Mask:
    """For a shard of split texts that doesn't list its pieces, whether each row starts a document."""
    # Rows of a JSON array may share a line, but only a full row is followed by a piece.
    return np.append(True, (lines[1:] != lines[:-1]) | (lengths[:-1] < lengths.max()))
