"""`after`: which rows the earlier runs have used or held out, and where those rows are in today's sources.

A mixture stores the history that it was built on, so the next one needs only its last predecessor.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mixprep.dataset import upgrade
from mixprep.dataset.identity import Hashes
from mixprep.dataset.mixture import SEEN, AfterRecord, SeenRecord
from mixprep.dataset.shards import read_arrow
from mixprep.dataset.split import groups
from mixprep.errors import DataError
from mixprep.filtering.duplicates import HashSet
from mixprep.findings import note, warn
from mixprep.hashing import scramble
from mixprep.indexing.stored import open_index
from mixprep.indexing.usage import rows_used
from mixprep.mixing.config.keys import After
from mixprep.mixing.config.paths import beside
from mixprep.mixing.prepared import MixSource
from mixprep.mixing.streams import copy_numbers
from mixprep.ragged import Array, Mask, to_arrow, to_numpy
from mixprep.records import digest
from mixprep.remote.opening import open_dataset
from mixprep.storage.build_key import BuildKey, KeyInput
from mixprep.storage.download import sha256_of

_COLUMNS = {"source_row": np.uint64, "key": np.uint64, "row_hash": np.uint64, "times": np.uint32}


@dataclass(frozen=True)
class Uses:
    """Some rows, and how often each was trained on. For a row that was held out, that is 0."""

    source_row: Array
    key: Hashes
    row_hash: Hashes
    times: Array

    def __getitem__(self, rows: Mask) -> "Uses":
        return Uses(*(getattr(self, name)[rows] for name in _COLUMNS))

    def __len__(self) -> int:
        return len(self.times)

    @staticmethod
    def joined(parts: Sequence["Uses"]) -> "Uses":
        return Uses(
            *(
                np.concatenate([np.empty(0, kind), *(getattr(part, name).astype(kind) for part in parts)])
                for name, kind in _COLUMNS.items()
            )
        )


class EarlierRun:
    """The run that `after` names, together with those that it went on from."""

    def __init__(self, after: After, base: str) -> None:
        self.after = after
        self.dataset = open_dataset(beside(base, after.path))
        self._record = self.dataset.manifest.mixture
        self._times_used, self._tokens_left = rows_used(self.dataset, after.step, after.index)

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
    def _history(self) -> list[tuple[SeenRecord, Uses]]:
        return [*self._inherited(), *self._used_in_this_run(), *self._held_out_in_this_run()]

    def _inherited(self) -> Iterator[tuple[SeenRecord, Uses]]:
        if not (self._record and self._record.after):
            return
        path = self.dataset.file(SEEN) if SEEN in self.dataset.manifest.files else None
        if not path or not path.is_file() or sha256_of(path) != self.dataset.manifest.files[SEEN]:
            raise DataError(
                f"{self.dataset.home}/{SEEN}, which lists the rows that the runs before it used, is missing "
                "or damaged. Restore it, or name the folder that `mixprep mix` wrote."
            )
        batch, start = read_arrow(path), 0
        columns = upgrade.seen_columns({name: to_numpy(batch[name]) for name in batch.schema.names})
        for record in self._record.after.seen:
            yield record, Uses(*(columns[name][start : start + record.rows] for name in _COLUMNS))
            start += record.rows

    def _used_in_this_run(self) -> Iterator[tuple[SeenRecord, Uses]]:
        train, used = self.dataset.split("train"), np.flatnonzero(self._times_used)
        keys, hashes, times = train.keys(used), train.column("row_hash")[used], self._times_used[used]
        if self._record is None:
            yield SeenRecord("", self.dataset.identity, "train", len(used)), Uses(used, keys, hashes, times)
            return
        names, sources = train.sources()
        source_rows = train.column("source_row")[used]
        links = {part.link.source: part.link for part in self._record.parts["train"]}
        for number, at in groups(sources[used]):
            # A source that was repeated has the same row in several places of the mixture.
            rows, first, which = np.unique(source_rows[at], return_index=True, return_inverse=True)
            link, total = links[names[number]], np.bincount(which, times[at]).astype(np.uint32)
            record = SeenRecord(link.source, link.identity, link.split, len(rows))
            yield record, Uses(rows, keys[at][first], hashes[at][first], total)

    def _held_out_in_this_run(self) -> Iterator[tuple[SeenRecord, Uses]]:
        if split := self.dataset.splits.get("validation"):
            uses = Uses(
                np.arange(len(split)), split.keys(), split.column("row_hash"), np.zeros(len(split), int)
            )
            yield SeenRecord("", self.dataset.identity, "validation", len(split)), uses

    @cached_property
    def _all(self) -> Uses:
        return Uses.joined([uses for _, uses in self._history])

    @cached_property
    def _known(self) -> dict[bool, HashSet]:
        """The keys and the row hashes of all rows that were trained on, and of those that were held out."""
        found = {trained: self._all[(self._all.times > 0) == trained] for trained in (True, False)}
        return {trained: HashSet(np.append(uses.key, uses.row_hash)) for trained, uses in found.items()}

    def was_trained_on(self, hashes: Hashes) -> Mask:
        """For each key, or hash of a row, whether an earlier run has trained on it."""
        return self._known[True].contains(hashes)

    def was_held_out(self, hashes: Hashes) -> Mask:
        return self._known[False].contains(hashes)

    def check_can_recognise(self, sources: Sequence[MixSource]) -> None:
        """Refuses another vocabulary where rows are known only by their tokens."""
        own = self.dataset.manifest.tokenizer
        for source in sources:
            other = source.dataset.manifest.tokenizer
            if not (own and other) or own.vocabulary == other.vocabulary:
                continue
            is_old_run = bool((self._all.key == self._all.row_hash).any())
            if is_old_run or (source.train.split.keys() == source.train.row_hashes()).any():
                rows = "Its rows" if is_old_run else f"The rows of {source.name!r}"
                raise DataError(
                    f"after: {self.dataset.home} was tokenized with {own.name}, whose vocabulary differs "
                    f"from that of {other.name}. {rows} were stored with no document keys, so they can't be "
                    "recognised. Use the same tokenizer."
                )

    def times_seen(self, source: MixSource, usable: Mask, all_names: Collection[str]) -> NDArray[np.uint32]:
        """How often each of a source's train rows was used. `all_names` are those of today's sources.

        Its own uses are those under its name, or under a name that is gone. A row that another source gave
        to the run counts as seen too. So it stays seen when its source is renamed, when it moves to another
        file, and when two sources take from one file.
        """
        times, own, others, changed = np.zeros(len(usable), np.uint32), [], [], []
        names, identity = set(source.names), (source.dataset.identity, source.train.split.name)
        for record, uses in self._history:
            if not uses.times.any():
                continue
            if record.source in all_names and record.source not in names:
                others.append(uses)
            elif (record.identity, record.split) == identity:
                times[uses.source_row] += uses.times.astype(np.uint32)
                # A row that is now dropped as a duplicate has a copy that stays.
                own.append(uses[~usable[uses.source_row]])
            else:
                own.append(uses)
                changed += [uses] if record.source in names else []
        if not any(map(len, [*own, *others])):
            return times
        rows = _Rows(source.train.split.keys(), source.train.row_hashes(), usable)
        if changed:
            _report_change(source.name, rows, Uses.joined(changed))
        times += rows.match(Uses.joined(own))
        return np.maximum(times, rows.match(Uses.joined(others)), out=times)

    def record(self) -> AfterRecord:
        """With a note of the tokens that no run will see."""
        rows, tokens = int(np.count_nonzero(self._tokens_left)), int(self._tokens_left.sum(dtype=np.int64))
        if rows:
            note(
                "partly_seen",
                f"the earlier run stopped within {rows:,} long text(s) that its index had split over packs. "
                f"They count as seen, with the {tokens:,} tokens of them that it had not reached.",
                count=tokens,
            )
        seen = [record for record, _ in self._history]
        return AfterRecord(self.dataset.identity, self.after.index, self.after.step, seen, rows, tokens)

    def files(self) -> dict[str, bytes]:
        """What the new mixture stores, so that a later one can go on from it."""
        batch = pa.record_batch({name: to_arrow(getattr(self._all, name)) for name in _COLUMNS})
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        return {SEEN: sink.getvalue().to_pybytes()}


def _exactly(keys: Hashes, hashes: Hashes) -> Hashes:
    """Equal for rows that have the same tokens and are of the same document."""
    return scramble(keys) + hashes


@dataclass(frozen=True)
class _Rows:
    """Today's rows of one source."""

    keys: Hashes
    hashes: Hashes
    usable: Mask

    @cached_property
    def _exact(self) -> Hashes:
        return _exactly(self.keys, self.hashes)

    @cached_property
    def _sets(self) -> tuple[HashSet, HashSet]:
        return HashSet(self._exact), HashSet(self.keys)

    def match(self, uses: Uses) -> NDArray[np.uint32]:
        """For each row, the uses that are of it. Usable rows that are equal share them evenly.

        A use is of the very row, if that is still there. If its document has other tokens now, it is of all
        that document's rows. If its key is unknown, as in an older run, it is of a row with the same tokens.
        """
        distinct, first, which = np.unique(_exactly(uses.key, uses.row_hash), True, True)
        keys, hashes, times = (
            uses.key[first],
            uses.row_hash[first],
            np.bincount(which, uses.times, len(first)),
        )
        is_there, has_document = self._sets[0].contains(distinct), self._sets[1].contains(keys)
        retokenized = has_document & ~is_there
        found = np.maximum(
            _looked_up(self._exact, distinct[is_there], times[is_there], np.add),
            _looked_up(self.keys, keys[retokenized], times[retokenized], np.maximum),
        ) + _looked_up(self.hashes, hashes[~has_document], times[~has_document], np.add)
        rows = np.flatnonzero((found > 0) & self.usable)
        _, copy_of, copies = np.unique(self._exact[rows], return_inverse=True, return_counts=True)
        found[rows] = (found[rows] + copies[copy_of] - 1 - copy_numbers(copy_of)) // copies[copy_of]
        return np.asarray(found, np.uint32)


def _looked_up(wanted: Hashes, hashes: Hashes, times: Array, combine: np.ufunc) -> Array:
    """For each of `wanted`, the `times` of those `hashes` that equal it, combined."""
    known, found = HashSet(hashes), np.zeros(len(wanted), np.int64)
    if len(hashes):
        combined = np.zeros(len(known.members), np.int64)
        combine.at(combined, known.find(hashes)[1], times.astype(np.int64))
        positions, members = known.find(wanted)
        found[positions] = combined[members]
    return found


def _report_change(name: str, rows: _Rows, seen: Uses) -> None:
    _, first = np.unique(_exactly(seen.key, seen.row_hash), return_index=True)
    is_found = HashSet(rows.keys).contains(seen.key[first]) | HashSet(rows.hashes).contains(
        seen.row_hash[first]
    )
    found, total = int(is_found.sum()), len(first)
    message = (
        f"{name!r} has changed since an earlier run, so its rows are matched by content: "
        f"{found:,} of the {total:,} that were used are still in it."
    )
    if 2 * found < total:
        again = "If they are only written or read differently now, they will be trained on again."
        warn("source_changed", f"{message} {again}", count=total - found, source=name)
    else:
        note("source_changed", message, count=total - found, source=name)
