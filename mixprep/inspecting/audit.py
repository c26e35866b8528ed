"""The faults that a loss curve hides, counted for each source."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NotRequired, TypedDict, cast

import msgspec
import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import TokenizerInfo
from mixprep.dataset.mixture import MixtureRecord, SourceRecord
from mixprep.dataset.provenance import Tally
from mixprep.dataset.split import Split, groups
from mixprep.dataset.views import LINK, LinkedSplit
from mixprep.encoding.pipeline import AddedToken
from mixprep.filtering.repetition import REPETITION, repetition_of
from mixprep.findings import warnings_in, warnings_of_source
from mixprep.inspecting.pairs import measure_pairs
from mixprep.ragged import Array, Ints, Ragged, to_numpy

MEASURED = {
    "nothing_trained": "no trained token",
    "doubled_bos": "BOS twice at the start",
    "doubled_eos": "EOS twice at the end",
    "doubled_marker": "a template's marker twice, as in text that was templated already",
    "looping": "an answer that mostly repeats itself",
    "contradicted": "a pair that another row labels the other way",
}
"""The faults that are counted here, in the stored rows, with what a warning calls them."""
TALLIED = ("lost_end_marker", "quoted_control_tokens", "truncated")
"""Counted when the source was tokenized, over all its rows."""

# From one of a template's markers to the next, when only a role and a newline lie between them.
_HEADER_TOKENS = 3
_LOOPING_SHARE, _WORST_SHOWN = 0.5, 3


class Repetitive(TypedDict):
    row: int
    repetition: float


class AuditEntry(TypedDict):
    """One source in one split. A count is None where it is not known, and absent where it can't occur."""

    split: str
    source: str | None
    rows: int
    tokens: NotRequired[int]
    trained_tokens: NotRequired[int]
    trained_share: NotRequired[float | None]
    nothing_trained: NotRequired[int]
    doubled_bos: NotRequired[int]
    doubled_eos: NotRequired[int]
    doubled_marker: NotRequired[int]
    looping: NotRequired[int]
    """The rows whose answers have a `repetition` of over 0.5."""
    most_repetitive: NotRequired[list[Repetitive]]
    """The worst of those, worst first."""
    contradicted: NotRequired[int]
    chosen_longer: NotRequired[int]
    """The pairs whose chosen answer is the longer one."""
    desirable: NotRequired[int]
    """The unpaired rows whose label is true."""
    first_rows: NotRequired[dict[str, int]]
    """The first row with each fault of MEASURED."""
    lost_end_marker: int | None
    quoted_control_tokens: int | None
    truncated: int | None
    rows_read: int | None
    dropped: dict[str, int] | None
    unread_columns: list[str]
    warnings: list[str]
    """Those given when the source was tokenized."""


@dataclass(frozen=True)
class _History:
    """What was recorded when a source was tokenized."""

    tally: Tally | None = None
    unread_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def audit(
    dataset: Dataset, split: Split, record: MixtureRecord | None, *, read_tokens: bool = True
) -> list[AuditEntry]:
    """An entry for each source of the split. A dataset that is no mixture is one source, named None.

    Without `read_tokens`, the faults that only the ids show are left out.
    """
    names: list[str | None] = [None]
    codes = np.zeros(len(split), np.uint8)
    if record:
        sources, codes = split.sources()
        names = [*sources]
    histories = _histories(dataset, split, record, names)
    tokenizer = dataset.manifest.tokenizer
    measures = {}
    if tokenizer and split.kind.has_tokens:
        measures = _measure_lengths(split)
        if read_tokens:
            measures |= _measure_ids(split, tokenizer, _marker_table(dataset, tokenizer))
    rows_of = {names[code]: rows for code, rows in groups(codes)}
    return [
        _entry(
            split, name, rows_of.get(name, np.empty(0, np.int64)), measures, histories.get(name, _History())
        )
        for name in {**histories, **rows_of}
    ]


def _histories(
    dataset: Dataset, split: Split, record: MixtureRecord | None, present: list[str | None]
) -> dict[str | None, _History]:
    manifest = dataset.manifest
    if record is None:
        return {None: _History(split.info.tally, manifest.columns.unread, warnings_in(manifest.findings))}
    if split.name == "train":
        sources = [*(_without_members(entry, record) for entry in record.expanded), *record.sources]
        return {
            s.name: _History(s.tally, s.unread_columns, warnings_of_source(manifest.findings, s.name))
            for s in sources
        }
    # A mixture has its sources' tallies only for train.
    return {
        s.name: _History(None, s.unread_columns, warnings_of_source(manifest.findings, s.name))
        for s in record.sources
        if s.name in present
    }


def _without_members(entry: SourceRecord, record: MixtureRecord) -> SourceRecord:
    """An entry with `expand_by`, with the drops that belong to none of its sources: those of tokenizing."""
    dropped = Counter(entry.tally.dropped)
    for source in record.sources:
        if source.entry == entry.name:
            dropped -= Counter(source.tally.dropped)
    return replace(entry, tally=replace(entry.tally, dropped=dict(dropped)))


def _entry(
    split: Split, source: str | None, rows: Ints, measures: dict[str, Array], history: _History
) -> AuditEntry:
    sums = {
        key: int(values[rows].sum(dtype=np.int64)) for key, values in measures.items() if key != REPETITION
    }
    entry: dict[str, object] = {"split": split.name, "source": source, "rows": len(rows), **sums}
    if measures:
        entry["trained_share"] = sums["trained_tokens"] / sums["tokens"] if sums["tokens"] else None
        faulty = [key for key in MEASURED if sums.get(key)]
        entry["first_rows"] = {key: int(rows[measures[key][rows].argmax()]) for key in faulty}
    if sums.get("looping"):
        shares = measures[REPETITION]
        worst = rows[np.argsort(-shares[rows], kind="stable")[: min(sums["looping"], _WORST_SHOWN)]].tolist()
        entry["most_repetitive"] = [Repetitive(row=row, repetition=float(shares[row])) for row in worst]
    if tally := history.tally:
        entry |= {key: tally.counts.get(key, 0) for key in TALLIED}
        entry |= {"rows_read": tally.rows_read, "dropped": tally.dropped}
    else:
        entry |= dict.fromkeys([*TALLIED, "rows_read", "dropped"])
    return cast(AuditEntry, entry | {"unread_columns": history.unread_columns, "warnings": history.warnings})


def _measure_lengths(split: Split) -> dict[str, Array]:
    """A number or a flag for each row."""
    trained = split.column("trained_length")
    measures = {"tokens": split.token_counts(), "trained_tokens": trained}
    # Prompts for RL have no answer to train on.
    if split.kind.has_answers:
        measures["nothing_trained"] = trained == 0
    if "label" in split.kind.batch_columns:
        labels = (split.shard_columns(n, ["label"])["label"] for n in range(len(split.info.shards)))
        measures["desirable"] = np.concatenate([to_numpy(column.cast("uint8")) for column in labels])
    return measures


def _measure_ids(split: Split, tokenizer: TokenizerInfo, is_marker: Array | None) -> dict[str, Array]:
    if split.kind.is_plain_text(split.schema.names):
        is_marker = None
    doubled_bos, doubled_eos, doubled_marker = _doubled(split, tokenizer, is_marker)
    measures = {"doubled_bos": doubled_bos, "doubled_eos": doubled_eos}
    if is_marker is not None:
        measures["doubled_marker"] = doubled_marker
    if split.kind.has_answers and not split.kind.is_plain_text(split.schema.names):
        batches = split.batches([name for name in split.kind.answer_columns if name in split.schema.names])
        measures[REPETITION] = np.concatenate([repetition_of(split.kind.answers(batch)) for batch in batches])
        measures["looping"] = measures[REPETITION] > _LOOPING_SHARE
    if split.kind.is_paired:
        pairs = measure_pairs(split)
        measures["contradicted"] = pairs.contradicted
        measures["chosen_longer"] = pairs.chosen_length > pairs.rejected_length
    return measures


def _marker_table(dataset: Dataset, tokenizer: TokenizerInfo) -> Array | None:
    """For each id, whether it is a control token that a template may print. None if that is not known."""
    if (data := dataset.tokenizer_json()) is None:
        return None
    added = msgspec.json.decode(data, type=_TokenizerFile).added_tokens
    table = np.zeros(max([tokenizer.size, *(token.id + 1 for token in added)]), bool)
    table[[token.id for token in added if token.special and "unk" not in token.content.lower()]] = True
    return table


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[AddedToken] = []


def _doubled(split: Split, tokenizer: TokenizerInfo, is_marker: Array | None) -> Array:
    """Flags of [3, rows]: whether each row has BOS twice, EOS twice, and another marker twice."""
    flags = np.zeros((3, len(split)), bool)
    if isinstance(split, LinkedSplit):
        source_rows, measured = split.column("source_row"), {}
        for number, at in groups(split.column(LINK)):
            part = split.parts[number]
            if id(part) not in measured:
                measured[id(part)] = _doubled(part, tokenizer, is_marker)
            flags[:, at] = measured[id(part)][:, source_rows[at]]
        return flags
    start = 0
    for batch in split.batches(list(split.kind.sides)):
        for ids in map(Ragged.from_arrow, batch.columns):
            rows = np.flatnonzero(ids.lengths > 1)
            ends = (ids.offsets[rows], tokenizer.bos_id), (ids.offsets[rows + 1] - 2, tokenizer.eos_id)
            for found, (at, token) in zip(flags, ends, strict=False):
                if token is not None:
                    found[start + rows] |= (ids.values[at] == token) & (ids.values[at + 1] == token)
            if is_marker is not None:
                # A template may print a newline after its EOS, and every turn has one.
                flags[1, start + _rows_with_twice(ids, tokenizer.eos_id)] = True
                flags[2, start + rows_with_doubled_marker(ids, is_marker, tokenizer)] = True
        start += len(batch)
    return flags


def _rows_with_twice(ids: Ragged, token: int | None) -> Ints:
    """The rows that have `token` twice in a row, anywhere."""
    at = np.flatnonzero(ids.values == token)
    rows = np.searchsorted(ids.offsets, at, side="right") - 1
    return np.asarray(rows[1:][(np.diff(at) == 1) & (np.diff(rows) == 0)])


def rows_with_doubled_marker(ids: Ragged, is_marker: Array, tokenizer: TokenizerInfo) -> Ints:
    """The rows in which a turn is opened and then opened again, with or without a BOS in between.

    A header is one marker and a role, as in `<|im_start|>user`, or a role between two markers, as in
    `<|start_header_id|>user<|end_header_id|>`.
    """
    markers = np.flatnonzero(is_marker.take(ids.values, mode="clip"))
    found = []
    for at in (markers, markers[ids.values[markers] != tokenizer.bos_id]):
        rows = np.searchsorted(ids.offsets, at, side="right") - 1
        tokens, gaps = ids.values[at], np.diff(at)
        # One more token is allowed for the BOS that was left out.
        close = (gaps <= _HEADER_TOKENS + 1) & (rows[1:] == rows[:-1]) & (tokens[:-1] != tokenizer.eos_id)
        doubled_bos = (gaps == 1) & (tokens[1:] == tokenizer.bos_id)
        found.append(rows[:-1][close & (tokens[1:] == tokens[:-1]) & ~doubled_bos])
        header = close & (gaps == 2)
        repeated = (tokens[2:-1] == tokens[:-3]) & (tokens[3:] == tokens[1:-2])
        found.append(rows[:-3][header[:-2] & close[1:-1] & header[2:] & repeated])
    return np.unique(np.concatenate(found))
