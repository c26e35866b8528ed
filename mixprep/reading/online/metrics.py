"""What a run says about its weights: metrics, the history file, and a warning when a source ends."""

from mixprep.progress import log
from mixprep.reading.online.state import Pending
from mixprep.reading.online.stream import Position, Stream
from mixprep.storage.location import PathOrUrl
from mixprep.weighting.history import Entry, append_entry, drop_torn_line
from mixprep.weighting.weights import Weights, flat

# The history has a line this often even while the weights stand still, to show what was drawn.
_QUIET_STEPS = 100


class WeightLogger:
    def __init__(self, stream: Stream, unit: str, history: PathOrUrl | None, *, speaks: bool) -> None:
        self._stream, self._unit, self._history, self._speaks = stream, unit, history, speaks
        self.restart()

    def restart(self) -> None:
        self._fresh = True

    def finished(self, before: Position, due: list[Pending]) -> None:
        now = self._stream.now
        if not self._speaks:
            return
        for name in sorted(now.progress.ended - before.progress.ended if before.step else now.progress.ended):
            log.warning(f"step {now.step}: the source {name!r} has reached its max_epochs, and stops.")
        if self._history is None:
            return
        if self._fresh:
            drop_torn_line(self._history)
        losses = {name: loss for pending in due for name, loss in (pending.losses or {}).items()}
        if self._fresh or losses or now.shares != before.shares or now.step % _QUIET_STEPS == 0:
            entry = Entry(
                step=now.step,
                weights=now.shares,
                losses=losses,
                unit=self._unit,
                drawn=self._drawn(),
                epochs=self._epochs(),
            )
            append_entry(self._history, entry)
        self._fresh = False

    def metrics(self) -> dict[str, float]:
        now, drawn = self._stream.now, self._drawn()
        total = sum(drawn.values()) or 1
        shares = {name: amount / total for name, amount in drawn.items()}
        return self._stream.driver.metrics(now.snapshot) | flat(
            weight=now.shares, share=shares, epochs=self._epochs()
        )

    def _drawn(self) -> dict[str, int]:
        now = self._stream.now
        return dict(zip(now.shares, map(int, now.progress.drawn.tolist()), strict=True))

    def _epochs(self) -> Weights:
        pairs = zip(self._stream.sampler.sources, self._stream.now.progress.cursors, strict=True)
        return {source.name: source.epochs(cursor) for source, cursor in pairs}
