"""What is written for one split: its rows, or the packs of an index."""

from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import IGNORE, label_dtype
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.split import Split
from mixprep.dataset.views import LinkedSplit
from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import open_index
from mixprep.ragged import Ints, Ragged, offsets_of


class ExportTable(Protocol):
    @property
    def schema(self) -> pa.Schema: ...

    def sizes(self) -> Ints:
        """About how many bytes each row takes in memory."""

    def read(self, start: int, stop: int, columns: list[str]) -> pa.RecordBatch: ...


def open_table(dataset: Dataset, split: str, index: str | None) -> "RowExport | PackExport":
    return RowExport(dataset.split(split)) if index is None else PackExport(dataset, index, split)


def stage_ranges(dataset: Dataset, table: "RowExport | PackExport") -> list[tuple[int, int]]:
    """The rows, or packs, of each stage. A split that has no stages is one."""
    if isinstance(table, PackExport):
        return list(pairwise(table.stage_borders()))
    record = dataset.manifest.mixture
    if record is None or table.split.name != "train":
        return [(0, len(table.split))]
    return [(stage.start, stage.stop) for stage in record.stages]


def bytes_per_token(split: Split) -> float:
    """Of all columns together."""
    # An unmaterialized mixture's own shards count its sources' tokens a second time.
    holders = [stored for stored in split.stored_splits() if not isinstance(stored, LinkedSplit)]
    shards = [shard for stored in holders for shard in stored.info.shards]
    return sum(shard.bytes for shard in shards) / max(sum(shard.tokens for shard in shards), 1)


class RowExport:
    """The rows as they are stored, in their order."""

    def __init__(self, split: Split) -> None:
        self.split = split

    @property
    def schema(self) -> pa.Schema:
        return self.split.schema

    def sizes(self) -> Ints:
        if self.split.kind.has_tokens:
            return (self.split.token_counts() * bytes_per_token(self.split)).astype(np.int64)
        shards = self.split.info.shards
        return np.repeat([shard.bytes // shard.rows for shard in shards], [shard.rows for shard in shards])

    def read(self, start: int, stop: int, columns: list[str]) -> pa.RecordBatch:
        return self.split.take(np.arange(start, stop), columns)


class PackExport:
    """The first epoch in its order, unpadded. A trainer makes its own epochs."""

    def __init__(self, dataset: Dataset, index: str, split: str) -> None:
        self.split, self.index = dataset.split(split), open_index(dataset, index).split(split)
        if not self.index.options.pack_length:
            raise OptionError(
                f"index {index!r} has the strategy {self.index.options.strategy}, and no packs. "
                "Leave out --index to export rows, or make an index with ",
                Option("strategy", "pack"),
                ".",
            )
        if not self.split.kind.has_one_loss or dataset.manifest.tokenizer is None:
            raise OptionError(
                f"no trainer reads packs of {self.split.kind.noun}. Leave out --index to export the rows."
            )
        self._label_type = label_dtype(dataset.manifest.tokenizer.size)
        # Each shard of the index, with the first entry of each of its packs.
        self._runs = [(steps, steps.units()[0]) for steps in self.index.runs(epoch=1)]
        self._starts = offsets_of([len(firsts) - 1 for _, firsts in self._runs])
        self.schema = self.read(0, 1, ["input_ids", "labels", "seq_lengths"]).schema

    def tokens(self) -> Ints:
        """Of each pack."""
        return np.concatenate([np.diff(offsets_of(run["lengths"])[firsts]) for run, firsts in self._runs])

    def stage_borders(self) -> list[int]:
        """The first pack of each stage, and then the number of packs."""
        packs_of_steps = np.concatenate([np.diff(steps.units()[1]) for steps, _ in self._runs])
        first_steps = [step - 1 for step in self.index.stage_starts[0]]
        return list(offsets_of(packs_of_steps)[[*first_steps, -1]].tolist())

    def sizes(self) -> Ints:
        return (self.tokens() * bytes_per_token(self.split)).astype(np.int64)

    def _entries(self, start: int, stop: int) -> Steps:
        """The entries of a range of packs. Each pack is one step of the result."""
        runs = []
        for (steps, firsts), first in zip(self._runs, self._starts.tolist(), strict=False):
            if first < stop and start < first + len(firsts) - 1:
                runs.append(Steps(firsts, steps.columns).part(max(start - first, 0), stop - first))
        return Steps.join(runs)

    def read(self, start: int, stop: int, columns: list[str]) -> pa.RecordBatch:
        packs = self._entries(start, stop)
        rows, starts, lengths = (packs[name].astype(np.int64) for name in ("rows", "starts", "lengths"))
        pieces = list(map(slice, starts.tolist(), (starts + lengths).tolist()))

        def join(name: str) -> np.ndarray:
            views = self.split.views(name, rows)
            return np.concatenate([view[piece] for view, piece in zip(views, pieces, strict=True)])

        id_type = self.split.schema.field("input_ids").type
        ids, borders = join("input_ids"), offsets_of(lengths)
        labels = (join("labels") if "labels" in self.split.schema.names else ids).astype(self._label_type)
        # Else the end of one example would be trained to predict the start of the next.
        labels[borders[:-1]] = IGNORE
        arrays = {
            "input_ids": Ragged(ids, borders[packs.offsets]).to_arrow().cast(id_type),
            "labels": Ragged(labels, borders[packs.offsets]).to_arrow(),
            "seq_lengths": Ragged(lengths, packs.offsets).to_arrow(np.int32),
        }
        return pa.record_batch(arrays).select(columns)
