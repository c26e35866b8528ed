"""Reading a stream in three moves, which a prefetching loader makes at different times."""

from mixprep.online.batches import Assembler
from mixprep.online.drawing import Draw
from mixprep.online.options import OnlineOptions
from mixprep.online.stream import Stream
from mixprep.online.telling import Teller


class OnlineFeed:
    """`plan` a step, `build` each of its batches, and `hand_over` each. Only the last moves the state."""

    def __init__(self, stream: Stream, assembler: Assembler, teller: Teller, options: OnlineOptions) -> None:
        self._stream, self._teller, self._last = stream, teller, options.micro_batches - 1
        self.build = assembler.batch
        self.reach: int | None = (options.delay - 1) * options.micro_batches

    @property
    def next_step(self) -> int:
        return self._stream.now.step + 1

    def plan(self, step: int) -> Draw | None:
        position = self._stream.peek(step)
        return position.draw if position else None

    def hand_over(self, micro_batch: int) -> None:
        self._stream.begin()
        if micro_batch == self._last:
            before = self._stream.now
            self._teller.finished(before, self._stream.finish())
