"""The steps of a run, for all ranks. A step follows from the one before and from what is due at it."""

from collections import deque
from typing import NamedTuple

import numpy as np

from mixprep.errors import OptionError
from mixprep.online.drawing import Draw, Drawer, Progress
from mixprep.online.state import Pending
from mixprep.online.steering import Course, Steering
from mixprep.weighting.weights import Weights


class Position(NamedTuple):
    """A run after one of its steps."""

    step: int
    course: Course
    progress: Progress
    shares: Weights
    """What that step was drawn by."""
    draw: Draw | None = None


class Stream:
    """Steps may be planned ahead. Any that a later report concerns is planned again."""

    def __init__(self, drawer: Drawer, steering: Steering) -> None:
        self.drawer, self.steering = drawer, steering
        self.restart(0, steering.start, drawer.start(), [])

    def restart(self, step: int, course: Course, progress: Progress, pending: list[Pending]) -> None:
        self.now = Position(step, course, progress, self.steering.shares(course, progress.ended))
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
        course = self.steering.follow(before.course, step, self._due(step), ended)
        shares = self.steering.shares(course, ended)
        if ended and not any(shares.values()):
            return None
        weights = np.fromiter(shares.values(), np.float64, len(shares))
        draw, progress = self.drawer.draw(step, weights, before.progress)
        return Position(step, course, progress, shares, draw)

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
