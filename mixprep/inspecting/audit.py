"""The faults that a loss curve hides, counted for each source."""

from typing import Any

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import Tally, TokenizerInfo
from mixprep.dataset.mixture import MixtureRecord
from mixprep.dataset.split import Split, groups
from mixprep.dataset.views import LINK, LinkedSplit
from mixprep.ragged import Array, Ragged

MEASURED = ("nothing_trained", "doubled_bos", "doubled_eos")
"""Counted here, in the stored rows."""
TALLIED = ("lost_end_marker", "quoted_control_tokens", "truncated")
"""Counted when the source was tokenized, over all its rows."""


def audit(dataset: Dataset, split: Split, record: MixtureRecord | None) -> list[dict[str, Any]]:
    """An entry for each source of the split. One that is no mixture is one source, named None."""
    names: list[str | None] = [None]
    codes = np.zeros(len(split), np.uint8)
    tallies: dict[str | None, Tally | None] = {None: split.info.tally}
    if record:
        sources, codes = split.sources()
        names = [*sources]
        tallies = {source.name: source.tally for source in record.sources}
        if split.name != "train":
            tallies = {name: None for name in tallies if name in names}
    tokenizer = dataset.manifest.tokenizer
    measures = _measure(split, tokenizer) if tokenizer and split.kind != "raw" else {}
    rows_of = {names[code]: rows for code, rows in groups(codes)}
    entries = []
    for name in {**tallies, **rows_of}:
        rows = rows_of.get(name, np.empty(0, np.int64))
        entry: dict[str, Any] = {"split": split.name, "source": name, "rows": len(rows)}
        entry |= {key: int(values[rows].sum(dtype=np.int64)) for key, values in measures.items()}
        if measures:
            entry["trained_share"] = entry["trained_tokens"] / entry["tokens"] if entry["tokens"] else None
            faulty = {key: rows[measures[key][rows]] for key in MEASURED}
            entry["first_rows"] = {key: int(found[0]) for key, found in faulty.items() if len(found)}
        entries.append(entry | _tallied(tallies.get(name)))
    return entries


def _tallied(tally: Tally | None) -> dict[str, Any]:
    """None where it is not known: a mixture has its sources' tallies only for `train`."""
    if tally is None:
        return dict.fromkeys([*TALLIED, "rows_read", "dropped"])
    counts = {key: tally.counts.get(key, 0) for key in TALLIED}
    return counts | {"rows_read": tally.rows_read, "dropped": tally.dropped}


def _measure(split: Split, tokenizer: TokenizerInfo) -> dict[str, Array]:
    trained = split.column("trained_length")
    doubled_bos, doubled_eos = _doubled(split, tokenizer)
    return {
        "tokens": split.token_counts(),
        "trained_tokens": trained,
        "nothing_trained": trained == 0,
        "doubled_bos": doubled_bos,
        "doubled_eos": doubled_eos,
    }


def _doubled(split: Split, tokenizer: TokenizerInfo) -> Array:
    """Flags of [2, rows]: whether each row starts with BOS twice, and whether it ends with EOS twice."""
    flags = np.zeros((2, len(split)), bool)
    if isinstance(split, LinkedSplit):
        source_rows = split.column("source_row")
        for number, at in groups(split.column(LINK)):
            flags[:, at] = _doubled(split.parts[number], tokenizer)[:, source_rows[at]]
        return flags
    names = ["chosen_ids", "rejected_ids"] if split.kind == "pairs" else ["input_ids"]
    for start, batch in zip(split.starts, split.batches(names), strict=False):
        for ids in map(Ragged.from_arrow, batch.columns):
            rows = np.flatnonzero(ids.lengths > 1)
            ends = (ids.offsets[rows], tokenizer.bos_id), (ids.offsets[rows + 1] - 2, tokenizer.eos_id)
            for found, (at, token) in zip(flags, ends, strict=True):
                if token is not None:
                    found[start + rows] |= (ids.values[at] == token) & (ids.values[at + 1] == token)
    return flags
