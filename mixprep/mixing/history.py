"""`after`: which rows the earlier runs have used, and where those rows are in today's sources.

A mixture stores the history that it was built on, so the next one needs only its last predecessor.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixprep.dataset.identity import Hashes
from mixprep.dataset.manifest import TokenizerInfo
from mixprep.dataset.mixture import SEEN, AfterRecord, SeenRecord
from mixprep.dataset.shards import read_arrow
from mixprep.dataset.split import groups
from mixprep.errors import DataError
from mixprep.filtering.duplicates import HashSet
from mixprep.indexing.stored import open_index
from mixprep.indexing.usage import times_used
from mixprep.mixing.config.keys import After
from mixprep.mixing.config.paths import beside
from mixprep.mixing.prepared import MixSource
from mixprep.mixing.selection import RowSelection
from mixprep.mixing.streams import copy_numbers
from mixprep.progress import log
from mixprep.ragged import Array, Mask, to_arrow, to_numpy
from mixprep.records import digest
from mixprep.remote.opening import open_dataset
from mixprep.storage.download import sha256_of

_COLUMNS = {"source_row": np.uint64, "row_hash": np.uint64, "times": np.uint32}

_UsesByHash = tuple[Hashes, Array]
"""The hashes of rows, and how often each was used."""


@dataclass(frozen=True)
class SeenRows:
    """The rows that one run used of one source."""

    record: SeenRecord
    source_row: Array
    row_hash: Hashes
    times: Array

    def is_of(self, source: MixSource) -> bool:
        """Whether `source` is the very dataset that the run read, so that `source_row` numbers its rows."""
        return (self.record.identity, self.record.split) == (source.dataset.identity, source.train.split.name)

    def uses(self, rows: Mask | slice) -> _UsesByHash:
        return self.row_hash[rows], self.times[rows]


class EarlierRun:
    """The run that `after` names, together with those that it went on from."""

    def __init__(self, after: After, base: str) -> None:
        self.after = after
        self.dataset = open_dataset(beside(base, after.path))
        self._record = self.dataset.manifest.mixture
        self._times_used = times_used(self.dataset, after.step, after.index)

    @property
    def request(self) -> dict[str, str | int]:
        """All that decides which rows were seen."""
        steps = open_index(self.dataset, self.after.index).split("train").identity
        run = digest([self.dataset.identity, steps, self.dataset.manifest.files.get(SEEN)])
        return {"run": run, "step": self.after.step}

    @cached_property
    def seen(self) -> list[SeenRows]:
        return [*self._inherited(), *self._used_in_this_run()]

    def _inherited(self) -> Iterator[SeenRows]:
        if not (self._record and self._record.after):
            return
        path = self.dataset.file(SEEN) if SEEN in self.dataset.manifest.files else None
        if not path or not path.is_file() or sha256_of(path) != self.dataset.manifest.files[SEEN]:
            raise DataError(
                f"{self.dataset.home}/{SEEN}, which lists the rows that the runs before it used, is missing "
                "or damaged. Restore it, or name the folder that `mixprep mix` wrote."
            )
        batch, start = read_arrow(path), 0
        for record in self._record.after.seen:
            yield SeenRows(record, *(to_numpy(batch[name])[start : start + record.rows] for name in _COLUMNS))
            start += record.rows

    def _used_in_this_run(self) -> Iterator[SeenRows]:
        train, used = self.dataset.split("train"), np.flatnonzero(self._times_used)
        hashes, times = train.column("row_hash")[used], self._times_used[used]
        if self._record is None:
            yield SeenRows(SeenRecord("", self.dataset.identity, "train", len(used)), used, hashes, times)
            return
        names, sources = train.sources()
        source_rows = train.column("source_row")[used]
        links = {part.link.source: part.link for part in self._record.parts["train"]}
        for number, at in groups(sources[used]):
            # A source that was repeated has the same row in several places of the mixture.
            rows, first, which = np.unique(source_rows[at], return_index=True, return_inverse=True)
            link = links[names[number]]
            record = SeenRecord(link.source, link.identity, link.split, len(rows))
            yield SeenRows(record, rows, hashes[at][first], np.bincount(which, times[at]).astype(np.uint32))

    def check_tokenizer(self, tokenizer: TokenizerInfo | None) -> None:
        own = self.dataset.manifest.tokenizer
        if own and tokenizer and own.vocabulary != tokenizer.vocabulary:
            raise DataError(
                f"after: {self.dataset.home} was tokenized with {own.name}, whose vocabulary differs from "
                f"that of {tokenizer.name}, so its rows can't be recognised. Use the same tokenizer."
            )

    def times_seen(self, selections: Sequence[RowSelection]) -> list[NDArray[np.uint32]]:
        """For each source, how often each of its train rows was used.

        A use counts for the source that had the row then. If that source is gone, or no longer gives the
        row, it counts for any source that has an equal one. So a row stays seen when its source is renamed,
        when it moves to another file, and when `dedup` now keeps its copy in another source.
        """
        all_names = {name for selection in selections for name in selection.source.names}
        moved = [uses for selection in selections for uses in self._no_longer_given(selection)]
        return [self._times_seen_in(selection, all_names, moved) for selection in selections]

    def _no_longer_given(self, selection: RowSelection) -> Iterator[_UsesByHash]:
        """The uses under the source's name of rows that equal none of its usable ones."""
        source, usable = selection.source, selection.usable
        own_names, doubtful = set(source.names), []
        for seen in self.seen:
            if seen.record.source in own_names:
                doubtful.append(seen.uses(~usable[seen.source_row] if seen.is_of(source) else slice(None)))
        if any(len(hashes) for hashes, _ in doubtful):
            given = HashSet(source.train.row_hashes()[usable])
            for hashes, times in doubtful:
                lost = ~given.contains(hashes)
                yield hashes[lost], times[lost]

    def _times_seen_in(
        self, selection: RowSelection, all_names: Collection[str], moved: Sequence[_UsesByHash]
    ) -> NDArray[np.uint32]:
        source, usable = selection.source, selection.usable
        own_names = set(source.names)
        times, by_hash, changed = np.zeros(len(usable), np.uint32), list(moved), []
        for seen in self.seen:
            if seen.record.source in all_names and seen.record.source not in own_names:
                continue
            if seen.is_of(source):
                times[seen.source_row] += seen.times.astype(np.uint32)
                # A row that is now dropped as a duplicate has a copy that stays.
                by_hash.append(seen.uses(~usable[seen.source_row]))
            else:
                by_hash.append(seen.uses(slice(None)))
                if seen.record.source in own_names:
                    changed.append(seen.row_hash)
        if any(len(hashes) for hashes, _ in by_hash):
            hashes, counts = (np.concatenate(column) for column in zip(*by_hash, strict=True))
            own_hashes = source.train.row_hashes()
            times += _match_by_hash(own_hashes, usable, hashes, counts)
            if changed:
                _report_change(source.name, own_hashes, np.unique(np.concatenate(changed)))
        return times

    def record(self) -> AfterRecord:
        seen = [rows.record for rows in self.seen]
        return AfterRecord(self.dataset.identity, self.after.index, self.after.step, seen)

    def files(self) -> dict[str, bytes]:
        """What the new mixture stores, so that a later one can go on from it."""
        columns = {}
        for name, dtype in _COLUMNS.items():
            parts = [getattr(rows, name).astype(dtype) for rows in self.seen]
            columns[name] = to_arrow(np.concatenate([np.empty(0, dtype), *parts]))
        batch, sink = pa.record_batch(columns), pa.BufferOutputStream()
        with pa.ipc.new_stream(
            sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
        ) as writer:
            writer.write_batch(batch)
        return {SEEN: sink.getvalue().to_pybytes()}


def _match_by_hash(hashes: Hashes, usable: Mask, seen: Hashes, times: Array) -> NDArray[np.uint32]:
    """For each row, the uses of rows with its hash. Usable rows that are equal share them evenly."""
    distinct, which = np.unique(seen, return_inverse=True)
    places = np.minimum(np.searchsorted(distinct, hashes), len(distinct) - 1)
    uses = np.where(distinct[places] == hashes, np.bincount(which, times).astype(np.int64)[places], 0)
    rows = np.flatnonzero((uses > 0) & usable)
    copies = np.bincount(places[rows])[places[rows]]
    uses[rows] = (uses[rows] + copies - 1 - copy_numbers(places[rows])) // copies
    return uses.astype(np.uint32)


def _report_change(name: str, hashes: Hashes, seen: Hashes) -> None:
    found, total = int(np.isin(seen, hashes).sum()), len(seen)
    message = (
        f"{name!r} has changed since an earlier run, so its rows are matched by content: "
        f"{found:,} of the {total:,} that were used are still in it."
    )
    if 2 * found < total:
        log.warning(f"{message} If they are only tokenized differently now, they will be trained on again.")
    else:
        log.info(message)
