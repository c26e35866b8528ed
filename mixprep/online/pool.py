"""The rows that a run can draw from, by source: out of one mixture, or out of a folder each."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mixprep.errors import DataError, OptionError
from mixprep.indexing.table import predicted_tokens, read_table, refuse_overlong
from mixprep.online.joined import JoinedSplit
from mixprep.ragged import Array, Ints
from mixprep.reading.opening import open_tokenized
from mixprep.store.dataset import Dataset
from mixprep.store.folder import Location
from mixprep.store.mixture import MixtureRecord, Unit, read_record
from mixprep.store.split import Split
from mixprep.store.taking import groups

Paths = Location | Mapping[str, Location]


@dataclass(frozen=True)
class Pool:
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


def open_pool(paths: Paths, split: str, pack_length: int | None) -> Pool:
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
    return Pool(whole, pad_id, rows, dict.fromkeys(rows, 0), predicted_tokens(whole), record)


def _from_folders(paths: Mapping[str, Location], split: str, pack_length: int | None) -> Pool:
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
    return Pool(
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
