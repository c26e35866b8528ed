"""Upgrading on opening: what an earlier release stored, turned into today's records.

Only this module knows of earlier formats. Each function takes a record of format 1, as JSON values, and gives
one of today's. Stored files are never changed. Format 1 grew while it was in use, so any key that it gained
may be missing.
"""

from typing import Any

import numpy as np

from mixprep.ragged import Array, Ints, Mask
from mixprep.records import Json, digest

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
    return {name: old[name] for name in old if name != "request"} | {
        "build_key": _NO_KEY,
        "findings": findings,
        "columns": old.get("columns") or {},
    }


def _finding(warning: str) -> Json:
    return {"code": "earlier_release", "words": [warning]}


def index(old: Json) -> Json:
    splits = {}
    for name, split in old["splits"].items():
        # Saved states hold this hash, so it is of the options as they were stored.
        first_epoch = [shard["sha256"] for epoch in split["epochs"][:1] for shard in epoch["shards"]]
        splits[name] = split | {"identity": digest([old["options"] | {"epochs": 1}, first_epoch])[:32]}
    return old | {"build_key": _NO_KEY | {"options": _INDEX_DEFAULTS | old["options"]}, "splits": splits}


def export(old: Json) -> Json:
    return old | {"build_key": _NO_KEY}


def seen_columns(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns of `seen.arrow`, which had no keys, and listed no held-out rows."""
    return {"key": columns["row_hash"]} | columns


def document_starts(lines: Ints, lengths: Array) -> Mask:
    """For a shard of split texts that doesn't list its pieces, whether each row starts a document."""
    # Rows of a JSON array may share a line, but only a full row is followed by a piece.
    return np.append(True, (lines[1:] != lines[:-1]) | (lengths[:-1] < lengths.max()))
