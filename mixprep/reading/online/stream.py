"""The steps of a run for all ranks, and its position to and from a saved state."""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mixprep.errors import DataError, OptionError
from mixprep.progress import log
from mixprep.reading.online.policy_driver import PolicyDriver, PolicySnapshot
from mixprep.reading.online.sampler import MixtureSampler, SamplerProgress, StepPlan
from mixprep.reading.online.sources import SourceRows
from mixprep.reading.online.state import OnlineState, Pending, SourceState, check_fit
from mixprep.weighting.policy import from_state, to_state
from mixprep.weighting.weights import Weights, check_weights


class Position(NamedTuple):
    """A run after one of its steps."""

    step: int
    snapshot: PolicySnapshot
    progress: SamplerProgress
    shares: Weights
    """What that step was drawn by."""
    draw: StepPlan | None = None


class Stream:
    """Steps may be planned ahead. Any that a later report concerns is planned again."""

    def __init__(self, sampler: MixtureSampler, driver: PolicyDriver) -> None:
        self.sampler, self.driver = sampler, driver
        self.restart(0, driver.start, sampler.start(), [])

    def restart(
        self, step: int, snapshot: PolicySnapshot, progress: SamplerProgress, pending: list[Pending]
    ) -> None:
        self.now = Position(step, snapshot, progress, self.driver.shares(snapshot, progress.ended))
        self.begun, self.pending = step, pending
        self._ahead = deque[Position]()

    def peek(self, step: int) -> Position | None:
        """A step that is not yet finished, as it will be if nothing more is reported. None past the end."""
        while len(self._ahead) < step - self.now.step:
            if (planned := self._plan(self._ahead[-1] if self._ahead else self.now)) is None:
                return None
            self._ahead.append(planned)
        return self._ahead[step - self.now.step - 1]

    def _plan(self, before: Position) -> Position | None:
        step, ended = before.step + 1, before.progress.ended
        snapshot = self.driver.follow(before.snapshot, step, self._due(step), ended)
        shares = self.driver.shares(snapshot, ended)
        if ended and not any(shares.values()):
            return None
        weights = np.fromiter(shares.values(), np.float64, len(shares))
        draw, progress = self.sampler.draw(step, weights, before.progress)
        return Position(step, snapshot, progress, shares, draw)

    def _due(self, step: int) -> list[Pending]:
        # Weights set by hand come last, so that they hold for at least one step.
        due = [pending for pending in self.pending if pending.due == step]
        return sorted(due, key=lambda pending: pending.losses is None) if len(due) > 1 else due

    def begin(self) -> None:
        self.begun = self.now.step + 1

    def finish(self) -> list[Pending]:
        """Moves on by the step that was begun, and returns what took effect at it."""
        self.now = self._ahead.popleft()
        due = self._due(self.now.step)
        self.pending = [pending for pending in self.pending if pending.due > self.now.step]
        return due

    def report(self, step: int, losses: Weights, delay: int) -> None:
        if step > self.begun:
            raise OptionError(f"step {step} is not read yet: the last is {self.begun}. Report batch['step'].")
        if step + delay <= self.begun:
            raise OptionError(
                f"the report of step {step} is late: it was to take effect at step {step + delay}, and step "
                f"{self.begun} has been read. Report sooner, or use delay={self.begun - step + 1}."
            )
        if any(pending.step == step and pending.losses is not None for pending in self.pending):
            raise OptionError(f"step {step} has been reported already. Report once, with all its sources.")
        self.add(Pending(step + delay, step, losses))

    def add(self, pending: Pending) -> None:
        self.pending.append(pending)
        while self._ahead and self._ahead[-1].step >= pending.due:
            self._ahead.pop()


class Saver:
    def __init__(self, stream: Stream, pool: SourceRows, settings: dict[str, Any]) -> None:
        self._stream, self._pool, self._settings = stream, pool, settings
        self._sources, self._driver = stream.sampler.sources, stream.driver

    @cached_property
    def _identities(self) -> dict[str, str]:
        hashes = self._pool.split.column("row_hash")
        return {source.name: source.identity(hashes) for source in self._sources}

    def save(self) -> dict[str, Any]:
        step, snapshot, progress = self._stream.now[:3]
        sources = {
            name: SourceState(
                identity=identity,
                cursor=list(progress.cursors[number]),
                credit=float(progress.credits[number]),
                drawn=int(progress.drawn[number]),
                ended=name in progress.ended,
                initial_weight=self._driver.initial[name],
                weight=snapshot.weights[name],
            )
            for number, (name, identity) in enumerate(self._identities.items())
        }
        # A step that is only begun will be read again, and so reported again.
        pending = [item for item in self._stream.pending if item.losses is None or item.step <= step]
        return to_state(
            OnlineState(
                step=step,
                settings=self._settings,
                sources=sources,
                method=self._driver.method,
                policy=snapshot.policy,
                pending=pending,
            )
        )

    def load(self, state: Mapping[str, Any]) -> None:
        saved = from_state(state, OnlineState, "the online reader's state")
        check_fit(saved, self._settings, self._identities)
        progress, driver = self._progress(saved), self._driver
        revived = any(source.ended and name not in progress.ended for name, source in saved.sources.items())
        initial = {name: source.initial_weight for name, source in saved.sources.items()}
        if saved.method != driver.method:
            log.warning(f"the state is of the method {saved.method!r}, so {driver.method!r} starts afresh.")
            snapshot, pending = driver.start, []
        elif revived or initial != driver.initial:
            log.warning(
                "the sources, weights or caps differ from the state's: the weights start again as given."
            )
            # From the start, since a policy that finds other sources in a state keeps its own weights.
            driver.hold(driver.start)
            snapshot = driver.set_weights(PolicySnapshot(driver.initial, saved.policy), driver.initial)
            pending = [item for item in saved.pending if item.weights is None]
        else:
            weights = {name: source.weight for name, source in saved.sources.items()}
            snapshot = PolicySnapshot(check_weights(weights, driver.initial, "the state"), saved.policy)
            driver.hold(snapshot)
            pending = saved.pending
        self._stream.restart(saved.step, snapshot, progress, pending)

    def _progress(self, saved: OnlineState) -> SamplerProgress:
        cursors, credits, drawn = [], [], []
        for source in self._sources:
            old = saved.sources.get(source.name)
            cursor = (old.cursor[0], old.cursor[1], old.cursor[2]) if old else (0, 0, 0)
            if not source.holds(cursor):
                raise DataError(
                    f"the state is damaged: {source.name!r} has no item at {cursor}. Use an older one."
                )
            cursors.append(cursor)
            credits.append(old.credit if old else 0.0)
            drawn.append(float(old.drawn) if old else 0.0)
        return self._stream.sampler.progress(cursors, np.array(credits), np.array(drawn))
