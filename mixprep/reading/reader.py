"""The reader that a training run iterates over."""

import copy
import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from mixprep.errors import DataError, OptionError
from mixprep.indexing.sharding import RankSharder
from mixprep.indexing.stored import open_index
from mixprep.progress import log
from mixprep.reading.batches import Batch, check_columns, extra_columns, packed_batch, padded_batch
from mixprep.reading.ranks import find_rank
from mixprep.records import FORMAT_VERSION, from_json
from mixprep.remote.opening import open_tokenized
from mixprep.storage.location import PathOrUrl


@dataclass(frozen=True, kw_only=True)
class ReaderState:
    format_version: int = FORMAT_VERSION
    dataset: str
    split: str
    index: str
    """The identity of the split's steps."""
    step: int
    """How many steps have been read."""


def steps_read(saved: Mapping[str, Any], ours: ReaderState, steps: int) -> int:
    """The step count of a saved state, if that belongs to the same rows and steps as `ours`."""
    try:
        state = from_json(json.dumps(dict(saved)).encode(), ReaderState, "the reader's state")
    except (TypeError, ValueError) as error:
        raise DataError(f"this is not what Reader.state_dict() returned: {error}") from error
    anyway = f"To go on here all the same, open the Reader with start_step={state.step + 1}."
    if state.dataset != ours.dataset:
        raise DataError(
            f"the state was saved on a dataset with other rows: its identity was {state.dataset}, and this "
            f"one has {ours.dataset}. Open the dataset that the run began with. {anyway}"
        )
    if state.split != ours.split:
        raise DataError(f"the state was saved on split {state.split!r}, and this reader has {ours.split!r}.")
    if state.index != ours.index:
        raise DataError(
            f"the state was saved on an index with other steps: its identity was {state.index}, and this "
            f"one has {ours.index}. Open the index that the run began with. {anyway}"
        )
    if not 0 <= state.step <= steps:
        raise DataError(
            f"the state was saved after step {state.step:,}, and this index has {steps:,} steps. "
            "Index again with more --epochs and --overwrite."
        )
    return state.step


class Reader:
    """This rank's part of each step of an index, as dicts of NumPy arrays.

    Iterating goes on from the state, which counts whole steps. With `micro_batches=K`, every step comes as
    K batches in a row, on every rank. `columns` names other columns of the dataset to add to each batch.
    A reader writes nothing, and can be pickled or forked.
    """

    def __init__(
        self,
        path: PathOrUrl,
        split: str = "train",
        index: str = "default",
        rank: int | None = None,
        world_size: int | None = None,
        start_step: int | None = None,
        *,
        micro_batches: int = 1,
        columns: Sequence[str] = (),
    ) -> None:
        dataset, self.pad_id = open_tokenized(path)
        self._identity, self._split = dataset.identity, dataset.split(split)
        self._columns = check_columns(self._split, columns)
        self._index = open_index(dataset, index).split(split)
        self._sources = np.array(self._index.sources or [split])
        self._place(*find_rank(rank, world_size), micro_batches)
        self.steps = len(self._index)
        self.batch_size, self.pack_length = self._index.options.batch_size, self._index.options.pack_length
        self.epoch_starts, self.stage_starts = self._index.epoch_starts, self._index.stage_starts
        self._done, self._seeks, self._ran_out = 0, 0, False
        if start_step is not None:
            self.seek(start_step)

    def _place(self, rank: int, world_size: int, micro_batches: int) -> None:
        if type(micro_batches) is not int or micro_batches < 1:
            raise OptionError(f"micro_batches is {micro_batches!r}. Give a whole number, 1 or more.")
        self.rank, self.world_size, self.micro_batches = rank, world_size, micro_batches
        self._sharder = RankSharder(self._index, world_size, micro_batches)

    def for_rank(self, rank: int, world_size: int, *, micro_batches: int | None = None) -> Self:
        """A copy at the same state, for another rank, world size or number of micro-batches."""
        other = copy.copy(self)
        other._place(
            *find_rank(rank, world_size), self.micro_batches if micro_batches is None else micro_batches
        )
        return other

    def __len__(self) -> int:
        """The batches of all epochs, wherever the reader stands."""
        return self.steps * self.micro_batches

    def __iter__(self) -> Iterator[Batch]:
        if self._ran_out:
            log.warning("this Reader is at its end. To read the steps again, call reader.seek(1) first.")
        while self._done < self.steps:
            step, seeks = self._done + 1, self._seeks
            for micro_batch in range(self.micro_batches):
                batch = self.batch(step, micro_batch)
                if batch["ends_step"]:
                    self._done = step
                yield batch
                if self._seeks != seeks:  # The loop's body has moved the state.
                    break
        self._ran_out = True

    def seek(self, step: int) -> None:
        """Makes `step` the next one. It costs the same at any step."""
        if not 1 <= step <= self.steps + 1:
            raise OptionError(f"there is no step {step:,} to start at: the steps are 1 to {self.steps:,}.")
        self._done, self._seeks, self._ran_out = operator.index(step) - 1, self._seeks + 1, False

    def rows(self, step: int, micro_batch: int = 0, *, rank: int | None = None) -> list[int]:
        """`batch(...)["rows"]`, without reading a token."""
        hand = self._sharder.hand(step, micro_batch, self.rank if rank is None else rank)
        return list(hand["rows"].tolist())

    def batch(self, step: int, micro_batch: int = 0, *, rank: int | None = None) -> Batch:
        """Any batch of this rank, or of another. The state doesn't move."""
        hand = self._sharder.hand(step, micro_batch, self.rank if rank is None else rank)
        rows = hand["rows"].astype(np.int64)
        if self.pack_length:
            layout = {name: hand[name] for name in ("packs", "starts", "lengths")}
            batch = packed_batch(self._split, rows, self.pad_id, pack_length=self.pack_length, **layout)
        else:
            batch = padded_batch(self._split, rows, self.pad_id)
        epoch, stage = self._index.epoch_and_stage(step)
        if self._columns:
            batch |= extra_columns(self._split, rows, self._columns, self.pad_id)
        return batch | {
            "rows": rows,
            "sources": self._sources[hand["sources"]]
            if "sources" in hand
            else self._sources.repeat(len(rows)),
            "step": step,
            "step_tokens": self._index.step_tokens(step),
            "epoch": epoch,
            "stage": stage,
            "micro_batch": micro_batch,
            "ends_step": micro_batch == self.micro_batches - 1,
        }

    def state_dict(self, after_step: int | None = None) -> dict[str, Any]:
        """Where the reader stands, or would stand `after_step`: small, JSON, the same on every rank."""
        return asdict(self._state(self._done if after_step is None else operator.index(after_step)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on after the last step of `state`, which may come from any world size."""
        self.seek(steps_read(state, self._state(0), self.steps) + 1)

    def _state(self, step: int) -> ReaderState:
        return ReaderState(
            dataset=self._identity, split=self._split.name, index=self._index.identity, step=step
        )
