"""What both readers share: plan a step, build this rank's batches of it, and count them as read.

They differ only in their planner. `Reader` looks each step up in an index, and `OnlineReader` draws it by the
current weights. A loader drives the same planner, so that it can plan ahead and build in other processes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.kinds import KindName
from mixprep.errors import OptionError
from mixprep.reading.batches import Batch
from mixprep.reading.held_out import HeldOut, HeldOutBatches
from mixprep.reading.source_rows import SourceRows


class Planner(Protocol):
    """Steps are numbered from 1 as the run trains on them, so skipped steps have no number here."""

    reach: int | None
    """The most batches that may be planned beyond the one in hand. None is no limit."""
    moves: int
    """How often the state was set from outside, by a seek or by loading one."""

    @property
    def build(self) -> Callable[[Any, int], Batch]:
        """Makes a micro-batch of a plan. It has no state, and can be sent to a worker."""

    @property
    def next_step(self) -> int: ...

    def plan(self, step: int) -> object | None:
        """None past the end. A step's plan stays equal unless its rows have changed."""

    def mark_read(self, micro_batch: int) -> None:
        """Counts a batch of the next step as read. Only this moves the state on."""


class BaseReader(ABC):
    kind: KindName
    """What the rows are, such as `sequences` or `pairs`."""
    sources: list[str]
    rank: int
    world_size: int
    micro_batches: int
    batch_size: int | None
    """The rows, or packs, of a step over all ranks. None where `batch_tokens` lets the rows vary."""
    batch_tokens: int | None
    pack_length: int | None
    pad_id: int
    _planner: Planner
    _columns: Sequence[str]
    _shares: dict[str, float]
    """What each source counts for in the loss on held-out rows. Empty for a dataset that is no mixture."""
    _held_out: dict[tuple[str, int | None, int | None], HeldOut]

    @property
    def steps_done(self) -> int:
        """How many steps lie behind the reader, less those skipped. A trainer's step count equals this."""
        return self._planner.next_step - 1

    def __iter__(self) -> Iterator[Batch]:
        planner = self._planner
        while True:
            plan, moves = planner.plan(planner.next_step), planner.moves
            if plan is None:
                return
            for micro_batch in range(self.micro_batches):
                batch = planner.build(plan, micro_batch)
                planner.mark_read(micro_batch)
                yield batch
                if planner.moves != moves:  # The loop's body has moved the state.
                    break

    def held_out(
        self, split: str = "validation", rows: int | None = None, *, per_rank: int | None = None
    ) -> HeldOutBatches:
        """This rank's batches of a split: all its rows, or the same `rows` of each source at every call.

        A batch has at most `per_rank` rows or packs. By default it is as large as a micro-batch of training.
        """
        if (key := (split, rows, per_rank)) not in self._held_out:
            self._held_out[key] = HeldOut(
                *self._plan_held_out(split),
                most=rows,
                per_rank=per_rank,
                rank=self.rank,
                world_size=self.world_size,
                micro_batches=self.micro_batches,
                columns=self._columns,
            )
        return self._held_out[key].batches()

    @abstractmethod
    def _plan_held_out(self, split: str) -> tuple[SourceRows, IndexOptions]:
        """The rows of that split, and the shape of a training step."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def shares_of(reader: BaseReader) -> dict[str, float]:
    return reader._shares


def planner_of(reader: BaseReader) -> Planner:
    if not isinstance(reader, BaseReader):
        raise OptionError(f"got a {type(reader).__name__}. Give a mixprep.Reader or a mixprep.OnlineReader.")
    return reader._planner
