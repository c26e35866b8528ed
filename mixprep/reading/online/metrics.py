"""What a run says about its weights: metrics, the history file, and a warning when a source ends."""

from mixprep.progress import log
from mixprep.reading.online.planner import OnlinePlanner, Position
from mixprep.reading.online.policy_driver import Pending
from mixprep.storage.location import PathOrUrl
from mixprep.weighting.history import Entry, append_entry, drop_torn_line, history_path
from mixprep.weighting.weights import Weights, as_metrics

# The history has a line this often even while the weights stand still, to show what was drawn.
_QUIET_STEPS = 100


class WeightLogger:
    """Every rank has the metrics. Only the main one warns, and writes the history."""

    def __init__(
        self, planner: OnlinePlanner, unit: str, history: PathOrUrl | None, *, is_main: bool
    ) -> None:
        self._planner, self._unit, self._is_main = planner, unit, is_main
        self._history = None if history is None else history_path(history)
        self.restart()

    def restart(self) -> None:
        self._just_started = True

    def log_step(self, before: Position, due: list[Pending]) -> None:
        now = self._planner.now
        if not self._is_main:
            return
        # A source whose cap allows no item has ended before the first step, and is named at that one.
        known = before.progress.ended if before.step else frozenset()
        for name in sorted(now.progress.ended - known):
            log.warning(f"step {now.step}: the source {name!r} has reached its max_epochs, and stops.")
        if self._history is None:
            return
        if self._just_started:
            drop_torn_line(self._history)
        losses = {name: loss for pending in due for name, loss in (pending.losses or {}).items()}
        if self._just_started or losses or now.shares != before.shares or now.step % _QUIET_STEPS == 0:
            entry = Entry(
                step=now.step,
                weights=now.shares,
                losses=losses,
                unit=self._unit,
                drawn=self._drawn(),
                epochs=self._epochs(),
            )
            append_entry(self._history, entry)
        self._just_started = False

    def metrics(self) -> dict[str, float]:
        now, drawn = self._planner.now, self._drawn()
        total = sum(drawn.values()) or 1
        shares = {name: amount / total for name, amount in drawn.items()}
        return self._planner.driver.metrics(now.snapshot) | as_metrics(
            weight=now.shares, share=shares, epochs=self._epochs()
        )

    def _drawn(self) -> dict[str, int]:
        now = self._planner.now
        return dict(zip(now.shares, map(int, now.progress.drawn.tolist()), strict=True))

    def _epochs(self) -> Weights:
        pairs = zip(self._planner.sampler.sources, self._planner.now.progress.cursors, strict=True)
        return {source.name: source.epochs(cursor) for source, cursor in pairs}
