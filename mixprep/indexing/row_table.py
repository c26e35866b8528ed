"""What planning needs to know of a split's rows."""

from dataclasses import dataclass, field, replace

import numpy as np

from mixprep.dataset.columns import IGNORE
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.mixture import read_record
from mixprep.dataset.split import Split, groups
from mixprep.dataset.views import LINK, LinkedSplit
from mixprep.errors import DataError
from mixprep.indexing.steps import ranges
from mixprep.ragged import Array, Ragged, to_numpy

_SAMPLE_RUN = 256


@dataclass(frozen=True)
class RowTable:
    lengths: Array
    borders: list[int]
    """The first row of each stage, then the number of rows."""
    source_names: list[str] = field(default_factory=list)
    sources: Array | None = None
    """In a mixture, each row's position in `source_names`."""
    source_sizes: list[int] = field(default_factory=list)
    """The rows after which each source starts to repeat."""

    def __len__(self) -> int:
        return len(self.lengths)

    def sample(self, stride: int) -> "RowTable":
        """About one row in `stride`. They are taken in runs, which keep a mixture's pattern of sources."""
        starts = np.arange(0, len(self), _SAMPLE_RUN * stride)
        rows = ranges(starts, np.minimum(len(self) - starts, _SAMPLE_RUN))
        return replace(
            self,
            lengths=self.lengths[rows],
            borders=np.searchsorted(rows, self.borders).tolist(),
            sources=None if self.sources is None else self.sources[rows],
        )


def read_table(dataset: Dataset, split: Split) -> RowTable:
    lengths, borders = split.column("length"), [0, len(split)]
    if not dataset.is_mixture:
        return RowTable(lengths, borders)
    names, sources = split.sources()
    available = {}
    if split.name == "train" and (record := read_record(dataset.manifest)):
        borders = [*(stage.start for stage in record.stages), len(split)]
        available = {source.name: source.available["rows"] for source in record.sources}
    return RowTable(lengths, borders, names, sources, [available.get(name) or len(split) for name in names])


def predicted_tokens(split: Split) -> Array:
    """For each row, the trained tokens that a model predicts: all but one that comes first."""
    trained = split.column("trained_length")
    if split.kind == "pairs":
        trained[split.column("prompt_length") == 0] -= 2
    else:
        trained -= _starts_trained(split)
    return trained


def _starts_trained(split: Split) -> Array:
    if "labels" not in split.schema.names:
        return split.column("length") > 0
    if isinstance(split, LinkedSplit):
        found, source_rows = np.empty(len(split), bool), split.column("source_row")
        for number, at in groups(split.column(LINK)):
            found[at] = _starts_trained(split.parts[number])[source_rows[at]]
        return found
    parts = []
    for batch in split.batches(["labels", "length", "trained_length"]):
        lengths, trained = to_numpy(batch["length"]), to_numpy(batch["trained_length"])
        # The counts settle it for plain text, whose labels are then never touched.
        starts, unsure = trained > 0, np.flatnonzero((trained > 0) & (trained < lengths))
        labels = Ragged.from_arrow(batch["labels"])
        starts[unsure] = labels.values[labels.offsets[unsure]] != IGNORE
        parts.append(starts)
    return np.concatenate(parts)


def refuse_overlong(dataset: Dataset, split: Split, table: RowTable, pack_length: int) -> None:
    """Refuses rows that no pack can hold, unless they are plain text."""
    if split.kind == "sequences" and "labels" not in split.schema.names:
        return
    rows = np.flatnonzero(table.lengths > pack_length)
    if table.sources is not None and (record := read_record(dataset.manifest)):
        texts = {source.name for source in record.sources if source.recipe == "text"}
        rows = rows[np.array([name not in texts for name in table.source_names])[table.sources[rows]]]
    if len(rows):
        row, longest = rows[table.lengths[rows].argmax()], table.lengths[rows].max()
        source = "" if table.sources is None else f", from {table.source_names[table.sources[row]]!r},"
        raise DataError(
            f"{len(rows):,} of the rows in {split.name!r} are longer than a pack of {pack_length:,}, and "
            f"only plain text is split. The longest is row {row}{source} with {longest:,} tokens. "
            f"Use --pack-length {longest} or more, or tokenize again with --max-length {pack_length}."
        )
