"""What a loader needs of either reader."""

from collections.abc import Callable
from typing import Any, Protocol

from mixprep.errors import OptionError
from mixprep.reading.batches import Batch
from mixprep.reading.online.reader import OnlineReader
from mixprep.reading.reader import Reader

AnyReader = Reader | OnlineReader


class Feed(Protocol):
    reach: int | None
    """The most batches that may be planned beyond the one in hand."""

    @property
    def build(self) -> Callable[[Any, int], Batch]:
        """Makes a micro-batch of a plan. It has no state, and goes to the workers."""

    @property
    def next_step(self) -> int: ...

    def plan(self, step: int) -> object | None:
        """None past the end. A step's plan stays equal unless its rows have changed."""

    def hand_over(self, micro_batch: int) -> None:
        """Counts a batch of the next step as read."""


class _IndexFeed:
    def __init__(self, reader: Reader) -> None:
        self._reader, self.build = reader, reader.batch
        self.reach: int | None = None

    @property
    def next_step(self) -> int:
        return int(self._reader.state_dict()["step"]) + 1

    def plan(self, step: int) -> int | None:
        return step if step <= self._reader.steps else None

    def hand_over(self, micro_batch: int) -> None:
        if micro_batch == self._reader.micro_batches - 1:
            self._reader.seek(self.next_step + 1)


def check_reader(reader: AnyReader) -> None:
    if not isinstance(reader, AnyReader):
        raise OptionError(f"got a {type(reader).__name__}. Give a mixprep.Reader or a mixprep.OnlineReader.")


def feed_of(reader: AnyReader) -> Feed:
    check_reader(reader)
    return _IndexFeed(reader) if isinstance(reader, Reader) else reader._feed
