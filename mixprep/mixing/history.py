"""`after`: which rows the earlier runs have used or held out, and where those rows are in today's sources.

A mixture stores the history that it was built on, so the next one needs only its last predecessor.
A history has 28 bytes for each row. So it lies in scratch arrays, and is worked on a part at a time.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import cast

import numpy as np
import pyarrow as pa

from mixprep.dataset import upgrade
from mixprep.dataset.arrow_streams import map_file
from mixprep.dataset.identity import Hashes
from mixprep.dataset.mixture import SEEN, AfterRecord, SeenRecord
from mixprep.dataset.provenance import Link
from mixprep.dataset.split import StoredSplit
from mixprep.errors import DataError
from mixprep.filtering.duplicates import HashSet, are_among, by_part, chunk_slices, part_count
from mixprep.findings import note, warn
from mixprep.hashing import scramble
from mixprep.indexing.stored import open_index
from mixprep.indexing.usage import rows_used
from mixprep.mixing.config.keys import After
from mixprep.mixing.config.paths import beside
from mixprep.mixing.prepared import MixSource
from mixprep.mixing.streams import copy_numbers
from mixprep.ragged import Array, Ints, Mask, offsets_of, to_arrow, to_numpy
from mixprep.records import digest
from mixprep.remote.opening import open_dataset
from mixprep.storage.build_key import BuildKey, KeyInput
from mixprep.storage.checksums import sha256_of
from mixprep.storage.scratch import in_scratch, scratch_array

_COLUMNS = {"source_row": np.uint64, "key": np.uint64, "row_hash": np.uint64, "times": np.uint32}
# To a source, a use is that of other sources, its own, or its own from before it changed.
_OTHERS, _OWN, _CHANGED = 1, 2, 3


@dataclass(frozen=True)
class Uses:
    """Some rows, and how often each was trained on. For a row that was held out, that is 0."""

    source_row: Array
    key: Hashes
    row_hash: Hashes
    times: Array

    def __getitem__(self, rows: slice | Array) -> "Uses":
        return Uses(*(getattr(self, name)[rows] for name in _COLUMNS))

    def __len__(self) -> int:
        return len(self.times)


class EarlierRun:
    """The run that `after` names, together with those that it went on from."""

    def __init__(self, after: After, base: str) -> None:
        self.after = after
        self.dataset = open_dataset(beside(base, after.path))
        self._record = self.dataset.manifest.mixture
        times_used, tokens_left = rows_used(self.dataset, after.step, after.index)
        self._times_used = in_scratch(times_used)
        self._partly_seen = int(np.count_nonzero(tokens_left)), int(tokens_left.sum(dtype=np.int64))

    @property
    def key_input(self) -> KeyInput:
        """All that decides which rows were seen."""
        steps, manifest = (
            open_index(self.dataset, self.after.index).split("train").identity,
            self.dataset.manifest,
        )
        parts = [part.link.identity for part in self._record.parts["train"]] if self._record else []
        run = KeyInput(
            "content", "", digest([self.dataset.rows_and_keys, parts, steps, manifest.files.get(SEEN)])
        )
        return KeyInput("earlier run", "", BuildKey(0, {"after.step": self.after.step}, [run]))

    @cached_property
    def _history(self) -> tuple[list[SeenRecord], Uses]:
        """What each run took of each source, and those rows end to end: the oldest first."""
        inherited = self._record.after.seen if self._record and self._record.after else []
        held_out = self.dataset.splits.get("validation")
        # A row that this run repeated is listed once, so there may be room left.
        start, used = sum(record.rows for record in inherited), int(np.count_nonzero(self._times_used))
        uses = Uses(*(scratch_array(start + used + len(held_out or ()), kind) for kind in _COLUMNS.values()))
        if self._record and self._record.after:
            self._read_inherited(uses)
        records = [*inherited, *self._list_used(uses[start:])]
        stop = sum(record.rows for record in records)
        if held_out:
            records.append(SeenRecord("", self.dataset.identity, "validation", len(held_out)))
            own = uses[stop : (stop := stop + len(held_out))]
            own.source_row[:], own.key[:] = np.arange(len(own)), held_out.keys()
            own.row_hash[:] = held_out.column("row_hash")
        return records, uses[:stop]

    def _read_inherited(self, uses: Uses) -> None:
        path = self.dataset.file(SEEN) if SEEN in self.dataset.manifest.files else None
        if not path or not path.is_file() or sha256_of(path) != self.dataset.manifest.files[SEEN]:
            raise DataError(
                f"{self.dataset.home}/{SEEN}, which lists the rows that the runs before it used, is missing "
                "or damaged. Restore it, or name the folder that `mixprep mix` wrote."
            )
        start = 0
        for batch in pa.ipc.open_stream(map_file(path)):
            columns = upgrade.seen_columns({name: to_numpy(batch[name]) for name in batch.schema.names})
            for name in _COLUMNS:
                getattr(uses, name)[start : start + len(batch)] = columns[name]
            start += len(batch)

    def _list_used(self, uses: Uses) -> list[SeenRecord]:
        """Fills `uses` with the rows that this run trained on, by source and then by their number there."""
        train, times = self.dataset.split("train"), self._times_used
        if self._record is None:
            links, starts = [Link("", "", self.dataset.identity, "train")], offsets_of([len(train)])
            places = in_scratch(np.arange(len(train)))
        else:
            by_name = {part.link.source: part.link for part in self._record.parts["train"]}
            names, starts, places = _places_in_sources(train)
            links = [by_name[name] for name in names]
        # A source that was repeated has the same row in several places of the mixture.
        totals = np.zeros(starts[-1], np.min_scalar_type(max(int(starts[-1]), (1 << 32) - 1)))
        for chunk in chunk_slices(len(train)):
            np.add.at(totals, places[chunk], times[chunk].astype(totals.dtype))
        records, listed = [], 0
        for link, (start, stop) in zip(links, pairwise(starts), strict=True):
            own, first = totals[start:stop], listed
            for chunk in chunk_slices(len(own)):
                rows = np.flatnonzero(own[chunk])
                entries = uses[listed : listed + len(rows)]
                entries.source_row[:], entries.times[:] = rows + chunk.start, own[chunk][rows]
                # From here on, `totals` holds each row's position in `uses`.
                own[chunk][rows] = np.arange(listed, listed := listed + len(rows))
            if listed > first or self._record is None:
                records.append(SeenRecord(link.source, link.identity, link.split, listed - first))
        hashes = train.column("row_hash")
        for chunk in chunk_slices(len(train)):
            used = np.flatnonzero(times[chunk]) + chunk.start
            at = totals[places[used]]
            uses.key[at], uses.row_hash[at] = train.keys(used), hashes[used]
        train.unmap()
        return records

    def was_trained_on(self, hashes: Hashes) -> Mask:
        """For each key, or hash of a row, whether an earlier run has trained on it."""
        return self._is_listed(hashes, self._history[1].times > 0)

    def was_held_out(self, hashes: Hashes) -> Mask:
        return self._is_listed(hashes, self._history[1].times == 0)

    def _is_listed(self, hashes: Hashes, considered: Mask) -> Mask:
        uses = self._history[1]
        return are_among(hashes, uses.key, considered) | are_among(hashes, uses.row_hash, considered)

    def check_can_recognise(self, sources: Sequence[MixSource]) -> None:
        """Refuses another vocabulary where rows are known only by their tokens."""
        own = self.dataset.manifest.tokenizer
        for source in sources:
            other = source.dataset.manifest.tokenizer
            if not (own and other) or own.vocabulary == other.vocabulary:
                continue
            uses = self._history[1]
            is_old_run = bool((uses.key == uses.row_hash).any())
            if is_old_run or (in_scratch(source.train.split.keys()) == source.train.row_hashes()).any():
                rows = "Its rows" if is_old_run else f"The rows of {source.name!r}"
                raise DataError(
                    f"after: {self.dataset.home} was tokenized with {own.name}, whose vocabulary differs "
                    f"from that of {other.name}. {rows} were stored with no document keys, so they can't be "
                    "recognised. Use the same tokenizer."
                )

    def times_seen(self, source: MixSource, usable: Mask, all_names: Collection[str]) -> Array:
        """How often each of a source's train rows was used. `all_names` are those of today's sources.

        Its own uses are those under its name, or under a name that is gone. A row that another source gave
        to the run counts as seen too. So it stays seen when its source is renamed, when it moves to another
        file, and when two sources take from one file.
        """
        (records, uses), times = self._history, scratch_array(len(usable), np.uint32)
        names, identity = set(source.names), (source.dataset.identity, source.train.split.name)
        # What is to be matched by content, and as whose use.
        role = np.zeros(len(uses), np.uint8)
        borders = pairwise(offsets_of([record.rows for record in records]))
        for record, (start, stop) in zip(records, borders, strict=True):
            listed, its_role = uses[start:stop], role[start:stop]
            if not listed.times.any():
                continue
            if record.source in all_names and record.source not in names:
                its_role[:] = _OTHERS
            elif (record.identity, record.split) == identity:
                for chunk in chunk_slices(len(listed)):
                    times[listed.source_row[chunk]] += listed.times[chunk]
                    # A row that is now dropped as a duplicate has a copy that stays.
                    its_role[chunk][~usable[listed.source_row[chunk]]] = _OWN
            else:
                its_role[:] = _CHANGED if record.source in names else _OWN
        if role.any():
            rows = _SourceRows(
                in_scratch(source.train.split.keys()), in_scratch(source.train.row_hashes()), usable
            )
            if (role == _CHANGED).any():
                _report_change(source.name, rows, uses, role == _CHANGED)
            times += rows.match(uses, role >= _OWN)
            np.maximum(times, rows.match(uses, role == _OTHERS), out=times)
        return times.astype(np.min_scalar_type(times.max()))

    def record(self) -> AfterRecord:
        """With a note of the tokens that no run will see."""
        rows, tokens = self._partly_seen
        if rows:
            note(
                "partly_seen",
                f"the earlier run stopped within {rows:,} long text(s) that its index had split over packs. "
                f"They count as seen, with the {tokens:,} tokens of them that it had not reached.",
                count=tokens,
            )
        seen = self._history[0]
        return AfterRecord(self.dataset.identity, self.after.index, self.after.step, seen, rows, tokens)

    def files(self) -> dict[str, bytes]:
        """What the new mixture stores, so that a later one can go on from it."""
        uses, options = self._history[1], pa.ipc.IpcWriteOptions(compression="zstd")
        schema = pa.schema({name: pa.from_numpy_dtype(kind) for name, kind in _COLUMNS.items()})
        # Uncompressed, an entry has 28 bytes.
        room = pa.py_buffer(scratch_array(32 * len(uses) + (1 << 16), np.uint8))
        sink = pa.FixedSizeBufferWriter(room)
        with pa.ipc.new_stream(sink, schema, options=options) as writer:
            for chunk in chunk_slices(len(uses)):
                writer.write_batch(
                    pa.record_batch([to_arrow(getattr(uses, n)[chunk]) for n in _COLUMNS], schema)
                )
        return {SEEN: cast(bytes, memoryview(room[: sink.tell()]).cast("B"))}


def _places_in_sources(train: StoredSplit) -> tuple[list[str], Ints, Ints]:
    """With the rows of all sources counted end to end: their names, their starts, and each row's place."""
    places, (names, sources) = in_scratch(train.column("source_row")), train.sources()
    last = np.zeros(len(names), places.dtype)
    for chunk in chunk_slices(len(places)):
        np.maximum.at(last, sources[chunk], places[chunk])
    starts = offsets_of(last + 1)
    for chunk in chunk_slices(len(places)):
        places[chunk] += starts[sources[chunk]]
    return names, starts, places


def _exactly(keys: Hashes, hashes: Hashes) -> Hashes:
    """Equal for rows that have the same tokens and are of the same document."""
    return scramble(keys) + hashes


@dataclass(frozen=True)
class _SourceRows:
    """Today's rows of one source."""

    keys: Hashes
    hashes: Hashes
    usable: Mask

    def match(self, uses: Uses, considered: Mask) -> Array:
        """For each row, the `considered` uses that are of it. Usable rows that are equal share them evenly.

        A use is of the very row, if that is still there. If its document has other tokens now, it is of all
        that document's rows. If its key is unknown, as in an older run, it is of a row with the same tokens.
        """
        found = scratch_array(len(self.keys), np.uint32)
        if not (count := int(np.count_nonzero(considered))):
            return found
        parts, unknown = part_count(len(self.keys) + count), considered.copy()
        for rows, at in zip(by_part(self.keys, parts), by_part(uses.key, parts, considered), strict=True):
            keys = self.keys[rows]
            at = at[HashSet(keys).contains(uses.key[at])]
            unknown[at] = False
            if len(at):
                found[rows] = _uses_of_documents(keys, self.hashes[rows], uses[at])
        for rows, at in zip(by_part(self.hashes, parts), by_part(uses.row_hash, parts, unknown), strict=True):
            if len(at):
                found[rows] += _looked_up(self.hashes[rows], uses.row_hash[at], uses.times[at], np.add)
        for rows in by_part(self.keys, parts, (found > 0) & self.usable):
            exact = _exactly(self.keys[rows], self.hashes[rows])
            _, copy_of, copies = np.unique(exact, return_inverse=True, return_counts=True)
            found[rows] = (found[rows] + copies[copy_of] - 1 - copy_numbers(copy_of)) // copies[copy_of]
        return found


def _uses_of_documents(keys: Hashes, hashes: Hashes, uses: Uses) -> Array:
    """How often each of these rows was used, given the uses of their documents."""
    exact = _exactly(keys, hashes)
    distinct, first, which = np.unique(_exactly(uses.key, uses.row_hash), True, True)
    times, is_there = np.bincount(which, uses.times, len(first)), HashSet(exact).contains(distinct)
    return np.maximum(
        _looked_up(exact, distinct[is_there], times[is_there], np.add),
        _looked_up(keys, uses.key[first][~is_there], times[~is_there], np.maximum),
    )


def _looked_up(wanted: Hashes, hashes: Hashes, times: Array, combine: np.ufunc) -> Array:
    """For each of `wanted`, the `times` of those `hashes` that equal it, combined."""
    known, found = HashSet(hashes), np.zeros(len(wanted), np.uint32)
    if len(hashes):
        combined = np.zeros(len(known.members), np.int64)
        combine.at(combined, known.find(hashes)[1], times.astype(np.int64))
        positions, members = known.find(wanted)
        found[positions] = combined[members]
    return found


def _report_change(name: str, rows: _SourceRows, uses: Uses, considered: Mask) -> None:
    everything, found, total = np.ones(len(rows.keys), bool), 0, 0
    is_found = are_among(uses.key, rows.keys, everything) | are_among(uses.row_hash, rows.hashes, everything)
    for at in by_part(uses.key, part_count(len(uses)), considered):
        _, first = np.unique(_exactly(uses.key[at], uses.row_hash[at]), return_index=True)
        found, total = found + int(np.count_nonzero(is_found[at[first]])), total + len(first)
    message = (
        f"{name!r} has changed since an earlier run, so its rows are matched by content: "
        f"{found:,} of the {total:,} that were used are still in it."
    )
    if 2 * found < total:
        again = "If they are only written or read differently now, they will be trained on again."
        warn("source_changed", f"{message} {again}", count=total - found, source=name)
    else:
        note("source_changed", message, count=total - found, source=name)
