"""The rows that a run can sample, by source, and each source's sequence from epoch to epoch."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.mixture import MixtureRecord, Unit, read_record
from mixprep.dataset.split import Split, groups
from mixprep.dataset.views import JoinedSplit
from mixprep.errors import DataError, OptionError
from mixprep.hashing import permutation, stream
from mixprep.indexing.packing import pack_rows
from mixprep.indexing.row_table import predicted_tokens, read_table, refuse_overlong
from mixprep.ragged import Array, Ints
from mixprep.reading.online.options import OnlineOptions
from mixprep.remote.opening import open_tokenized
from mixprep.storage.location import PathOrUrl

Paths = PathOrUrl | Mapping[str, PathOrUrl]

Cursor = tuple[int, int, int]
"""The next item: its epoch, its block in that epoch, and its place in that block. All count from 0."""

ROW, START, LENGTH, OPENS = range(4)
"""The columns of entries. Rows have only the first. `OPENS` is 1 where an entry is the first of its pack."""

# Saved cursors count in these blocks.
_PACKED_TOGETHER = 8192


@dataclass(frozen=True)
class SourceRows:
    split: Split
    pad_id: int
    rows: dict[str, Ints]
    """Each source's rows in `split`, in the source's own order."""
    firsts: dict[str, int]
    """For each source, the row of `split` at which its dataset starts."""
    predicted: Array
    """For each row of `split`, the terms that it adds to the loss."""
    record: MixtureRecord | None = None

    def amounts(self, unit: Unit) -> Array:
        """Each row's size."""
        if unit == "rows":
            return np.ones(len(self.split), np.int8)
        return self.split.token_counts() if unit == "tokens" else self.split.column("trained_length")


def open_pool(paths: Paths, split: str, pack_length: int | None) -> SourceRows:
    if isinstance(paths, Mapping):
        return _from_folders(paths, split, pack_length)
    dataset, pad_id = open_tokenized(paths)
    if not (record := read_record(dataset.manifest)):
        raise OptionError(
            f"{dataset.home} is not a mixture, so it has no sources to weigh. Give a folder made by "
            "`mixprep mix`, or a dict of prepared folders by name."
        )
    whole = _checked_split(dataset, split, pack_length)
    names, codes = whole.sources()
    found = {names[code]: at for code, at in groups(codes)}
    if split == "train":
        # Only train repeats rows. Sorting undoes the shuffle, so a new mix of the same rows reads the same.
        source_rows = whole.column("source_row")
        found = {name: at[np.unique(source_rows[at], return_index=True)[1]] for name, at in found.items()}
    rows = {source.name: found[source.name] for source in record.sources if source.name in found}
    return SourceRows(whole, pad_id, rows, dict.fromkeys(rows, 0), predicted_tokens(whole), record)


def _from_folders(paths: Mapping[str, PathOrUrl], split: str, pack_length: int | None) -> SourceRows:
    if not paths or not all(isinstance(name, str) and name for name in paths):
        raise OptionError(f"got the sources {dict(paths)!r}. Give prepared folders by name: {{'web': PATH}}.")
    opened = {name: open_tokenized(path) for name, path in paths.items()}
    datasets = {name: dataset for name, (dataset, _) in opened.items()}
    size = _common_vocabulary(datasets)
    parts = [_checked_split(dataset, split, pack_length) for dataset in datasets.values()]
    whole = JoinedSplit(parts, size)
    starts = whole.part_starts
    rows = {name: np.arange(starts[number], starts[number + 1]) for number, name in enumerate(paths)}
    predicted = np.concatenate([predicted_tokens(part) for part in parts])
    return SourceRows(
        whole,
        next(iter(opened.values()))[1],
        rows,
        dict(zip(paths, starts.tolist(), strict=False)),
        predicted,
    )


def _checked_split(dataset: Dataset, name: str, pack_length: int | None) -> Split:
    split = dataset.split(name)
    if pack_length:
        refuse_overlong(dataset, split, read_table(dataset, split), pack_length)
    return split


def _common_vocabulary(datasets: Mapping[str, Dataset]) -> int:
    """The size of the vocabulary, if the datasets can share a batch."""
    found = [
        (name, d.manifest.kind, d.manifest.tokenizer) for name, d in datasets.items() if d.manifest.tokenizer
    ]
    first, first_kind, first_tokenizer = found[0]
    for name, kind, tokenizer in found:
        if kind != first_kind:
            raise DataError(f"{first!r} holds {first_kind} and {name!r} holds {kind}. Read them apart.")
        if tokenizer.vocabulary != first_tokenizer.vocabulary:
            raise DataError(
                f"{first!r} and {name!r} have different vocabularies: of {first_tokenizer.name} and of "
                f"{tokenizer.name}. Tokenize both with one tokenizer."
            )
    return max(tokenizer.size for _, _, tokenizer in found)


@dataclass(frozen=True, slots=True)
class _ItemWindow:
    epoch: int
    number: int
    entries: Ints
    """Flattened, since flat slices are quicker to cut and to join."""
    offsets: Sequence[int]
    """Where each item starts in `entries`, and then where the last ends."""
    items: int
    allowed: int
    """The items within the cap on epochs."""


class SourceSequence:
    def __init__(self, name: str, rows: Ints, lengths: Array, options: OnlineOptions) -> None:
        """`rows` count in the pool, and `lengths` are of all its rows."""
        self.name, self.rows, self._lengths = name, rows, lengths
        self._seed, self._pack_length = options.seed, options.pack_length
        self._block_rows = min(_PACKED_TOGETHER, len(rows)) if options.pack_length else len(rows)
        self.width = OPENS + 1 if options.pack_length else 1
        self.blocks = -(-len(rows) // self._block_rows)
        cap = options.cap(name)
        self.limit = None if cap in (None, math.inf) else math.floor(Fraction(str(cap)) * len(rows))
        self._order: tuple[int, Ints] = (-1, rows)
        # Prefetching looks into the next block while the run is still in this one.
        self._recent = self._older = _ItemWindow(-1, -1, rows, (), 0, 0)

    def identity(self, row_hashes: Array) -> str:
        return hashlib.sha256(row_hashes[self.rows].astype("<u8").tobytes()).hexdigest()[:32]

    def items_per_epoch(self) -> int:
        """For packs, the fewest there can be."""
        if not self._pack_length:
            return len(self.rows)
        return max(-(-int(self._lengths[self.rows].sum(dtype=np.int64)) // self._pack_length), 1)

    def take(self, cursor: Cursor, count: int, into: list[Ints]) -> tuple[Cursor, int]:
        """Adds the entries of `count` items, or of those left. Returns the cursor and how many it took."""
        epoch, number, item = cursor
        block, stop = self._recent, item + count
        if block.epoch != epoch or block.number != number:
            block = self._block(epoch, number)
        if stop < block.allowed:
            into.append(block.entries[block.offsets[item] : block.offsets[stop]])
            return (epoch, number, stop), count
        return self._take_across(cursor, count, into)

    def _take_across(self, cursor: Cursor, count: int, into: list[Ints]) -> tuple[Cursor, int]:
        (epoch, number, item), missing = cursor, count
        while missing and item < (block := self._block(epoch, number)).allowed:
            stop = min(item + missing, block.allowed)
            into.append(block.entries[block.offsets[item] : block.offsets[stop]])
            missing, item = missing - (stop - item), stop
            if item == block.items:
                epoch, number, item = epoch + (number + 1) // self.blocks, (number + 1) % self.blocks, 0
        return (epoch, number, item), count - missing

    def has_ended(self, cursor: Cursor) -> bool:
        return self.limit is not None and cursor[2] >= self._block(*cursor[:2]).allowed

    def holds(self, cursor: Cursor) -> bool:
        return min(cursor) >= 0 and cursor[1] < self.blocks and cursor[2] < self._block(*cursor[:2]).items

    def epochs(self, cursor: Cursor) -> float:
        epoch, number, item = cursor
        start = number * self._block_rows
        if self._pack_length and item:
            item = item * min(self._block_rows, len(self.rows) - start) // self._block(epoch, number).items
        return epoch + (start + item) / len(self.rows)

    def _block(self, epoch: int, number: int) -> _ItemWindow:
        recent, older = self._recent, self._older
        if (recent.epoch, recent.number) != (epoch, number):
            known = (older.epoch, older.number) == (epoch, number)
            self._recent, self._older = older if known else self._make(epoch, number), recent
        return self._recent

    def _make(self, epoch: int, number: int) -> _ItemWindow:
        key, start = stream(self._seed, "online", self.name, epoch), number * self._block_rows
        if self._order[0] != epoch:
            self._order = epoch, self.rows[permutation(key, len(self.rows))]
        rows = self._order[1][start : start + self._block_rows]
        entries: Ints = rows
        offsets: Sequence[int] = range(len(rows) + 1)
        if self._pack_length:
            packs = pack_rows(self._lengths[rows], self._pack_length, stream(key, number))
            opens = np.zeros_like(packs["rows"])
            opens[packs.offsets[:-1]] = 1
            entries = np.stack(
                [rows[packs["rows"]], packs["starts"], packs["lengths"], opens], axis=1
            ).ravel()
            offsets = (packs.offsets * self.width).tolist()
        items = allowed = len(offsets) - 1
        if self.limit is not None:
            allowed = min(items * max(self.limit - epoch * len(self.rows) - start, 0) // len(rows), items)
        return _ItemWindow(epoch, number, entries, offsets, items, allowed)
