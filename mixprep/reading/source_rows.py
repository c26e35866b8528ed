"""The rows of a split by source, for reading without an index: online, or for evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mixprep.dataset.compatibility import check_alike
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.mixture import MixtureRecord, Unit
from mixprep.dataset.split import Split, check_small_columns, groups
from mixprep.dataset.views import JoinedSplit
from mixprep.errors import OptionError
from mixprep.indexing.row_table import predicted_tokens, read_table, refuse_unpackable, row_amounts
from mixprep.ragged import Array, Ints
from mixprep.remote.opening import open_tokenized
from mixprep.storage.location import PathOrUrl

Paths = PathOrUrl | Mapping[str, PathOrUrl]


@dataclass(frozen=True, kw_only=True)
class SourceRows:
    split: Split
    pad_id: int
    by_source: dict[str, Ints]
    """Each source's rows in `split`, in the source's own order."""
    first_rows: dict[str, int]
    """For each source, the row of `split` at which its dataset starts."""
    lengths: Array
    predicted: Array
    """For each row of `split`, the terms that it adds to the loss."""
    record: MixtureRecord | None = None

    def amounts(self, unit: Unit) -> Array:
        """Each row's size."""
        return row_amounts(unit, self.split.kind, self.lengths, self.split.column)

    def source_of_rows(self) -> Array:
        """For each row of a source, that source's position in `by_source`."""
        sources = np.zeros(len(self.lengths), np.min_scalar_type(len(self.by_source)))
        for number, rows in enumerate(self.by_source.values()):
            sources[rows] = number
        return sources


def open_sources(paths: Paths, split: str, pack_length: int | None) -> SourceRows:
    """Of a mixture, or of prepared folders by name."""
    if isinstance(paths, Mapping):
        return _from_folders(paths, split, pack_length)
    dataset, pad_id = open_tokenized(paths)
    if not dataset.is_mixture:
        raise OptionError(
            f"{dataset.home} is not a mixture, so it has no sources to weigh. Give a folder made by "
            "`mixprep mix`, or a dict of prepared folders by name."
        )
    return dataset_sources(dataset, pad_id, split, pack_length)


def dataset_sources(dataset: Dataset, pad_id: int, split: str, pack_length: int | None) -> SourceRows:
    """Each source's distinct rows. A dataset that is no mixture has one source, with the split's name."""
    whole, record = _checked_split(dataset, split, pack_length), dataset.manifest.mixture
    by_source = _mixed_rows(whole, record) if record else {split: np.arange(len(whole))}
    return SourceRows(
        split=whole,
        pad_id=pad_id,
        by_source=by_source,
        first_rows=dict.fromkeys(by_source, 0),
        lengths=whole.column("length"),
        predicted=predicted_tokens(whole),
        record=record,
    )


def mixture_shares(record: MixtureRecord) -> dict[str, float]:
    """Each source's share of `train`, in the mixture's unit."""
    taken = {source.name: source.taken[record.unit] for source in record.sources}
    total = max(sum(taken.values()), 1)
    return {name: amount / total for name, amount in taken.items()}


def _mixed_rows(split: Split, record: MixtureRecord) -> dict[str, Ints]:
    names, codes = split.sources()
    found = {names[code]: at for code, at in groups(codes)}
    if split.name == "train":
        # Only train repeats rows. Sorting undoes the shuffle, so a new mix of the same rows reads the same.
        source_rows = split.column("source_row")
        found = {name: at[np.unique(source_rows[at], return_index=True)[1]] for name, at in found.items()}
    return {source.name: found[source.name] for source in record.sources if source.name in found}


def _from_folders(paths: Mapping[str, PathOrUrl], split: str, pack_length: int | None) -> SourceRows:
    if not paths or not all(isinstance(name, str) and name for name in paths):
        raise OptionError(f"got the sources {dict(paths)!r}. Give prepared folders by name: {{'web': PATH}}.")
    opened = {name: open_tokenized(path) for name, path in paths.items()}
    datasets = {name: dataset for name, (dataset, _) in opened.items()}
    size = check_alike({name: (own.kind, own.manifest.tokenizer) for name, own in datasets.items()})
    splits = [_checked_split(dataset, split, pack_length) for dataset in datasets.values()]
    whole = JoinedSplit(splits, size)
    starts = whole.part_starts.tolist()
    return SourceRows(
        split=whole,
        pad_id=next(iter(opened.values()))[1],
        by_source={name: np.arange(starts[number], starts[number + 1]) for number, name in enumerate(paths)},
        first_rows=dict(zip(paths, starts, strict=False)),
        lengths=np.concatenate([own.column("length") for own in splits]),
        predicted=np.concatenate([predicted_tokens(own) for own in splits]),
    )


def _checked_split(dataset: Dataset, name: str, pack_length: int | None) -> Split:
    split = dataset.split(name)
    # With no index, steps are planned from the lengths and sources as they are stored now.
    check_small_columns(split)
    if pack_length:
        refuse_unpackable(read_table(dataset, split), pack_length)
    return split
