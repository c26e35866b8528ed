"""Planning an online run: reports reach the policy, its weights reach the sampler, and steps come out.

A loader plans steps ahead of training. A report may then concern a step that is planned already, so every
position of the run is a value that is never changed, and planning can go back to any that is not yet read.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mixprep.errors import OptionError
from mixprep.indexing.sharding import even_sizes, online_entries
from mixprep.ragged import Array
from mixprep.reading.batches import Batch, BatchBuilder, StepFacts
from mixprep.reading.online.options import OnlineOptions
from mixprep.reading.online.policy_driver import Pending, PolicyDriver, PolicySnapshot
from mixprep.reading.online.sampler import (
    LENGTH,
    OPENS,
    ROW,
    START,
    MixtureSampler,
    SamplerProgress,
    StepPlan,
)
from mixprep.weighting.weights import (
    Weights,
    finite_losses,
)


@dataclass(frozen=True)
class OnlineBatches:
    """Builds this rank's batches of any plan."""

    builder: BatchBuilder
    lengths: Array
    options: OnlineOptions
    rank: int
    world_size: int

    def __call__(self, plan: StepPlan, micro_batch: int) -> Batch:
        entries, sources, options = plan.entries, plan.sources, self.options
        if self.world_size > 1 or options.micro_batches > 1:
            mine = self._positions(plan, micro_batch)
            entries, sources = entries.take(mine, axis=0), sources.take(mine)
        columns = {"rows": entries[:, ROW], "sources": sources}
        if options.pack_length:
            columns["packs"] = entries[:, OPENS].cumsum()
            columns["starts"], columns["lengths"] = entries[:, START], entries[:, LENGTH]
        facts = StepFacts(plan.step, plan.tokens, plan.loss_tokens, plan.epoch)
        return self.builder.build(columns, facts, micro_batch, options.micro_batches)

    def _positions(self, plan: StepPlan, micro_batch: int) -> Array:
        entries, options = plan.entries, self.options
        packs = entries[:, OPENS].cumsum() - 1 if options.pack_length else None
        lengths = entries[:, LENGTH] if options.pack_length else self.lengths.take(entries[:, ROW])
        items = len(entries) if packs is None else int(packs[-1]) + 1
        sizes = plan.micro_batch_sizes or [items]
        if not options.by_source and options.micro_batches > 1:
            sizes = even_sizes(items, options.micro_batches).tolist()
        return online_entries(
            lengths, packs, sizes, micro_batch, self.rank, self.world_size, by_source=options.by_source
        )


class Position(NamedTuple):
    """A run after one of its steps."""

    step: int
    snapshot: PolicySnapshot
    progress: SamplerProgress
    shares: Weights
    """What that step was drawn by."""
    plan: StepPlan | None = None


class OnlinePlanner:
    """The `Planner` of an online run. A step that is planned ahead is planned again if a report concerns it.

    `now` is the position after the last whole step, and `begun` the last step of which any batch was read.
    """

    def __init__(self, sampler: MixtureSampler, driver: PolicyDriver, build: OnlineBatches) -> None:
        self.sampler, self.driver, self.build = sampler, driver, build
        self._options = sampler.options
        self.reach: int | None = (self._options.delay - 1) * self._options.micro_batches
        self.on_step: Callable[[Position, list[Pending]], None] | None = None
        """Called after each step, with the position before it and what took effect at it."""
        self.moves = 0
        self.restart(0, driver.start, sampler.start(), [])

    def restart(
        self, step: int, snapshot: PolicySnapshot, progress: SamplerProgress, pending: list[Pending]
    ) -> None:
        self.now = Position(step, snapshot, progress, self.driver.shares(snapshot, progress.ended))
        self.begun, self.pending = step, pending
        self._ahead = deque[Position]()
        self.user_reports = False
        self._automatic: list[Pending] = []
        self.moves += 1

    @property
    def next_step(self) -> int:
        return self.now.step + 1

    def plan(self, step: int) -> StepPlan | None:
        position = self.peek(step)
        return position.plan if position else None

    def peek(self, step: int) -> Position | None:
        """A step that is not yet finished, as it will be if nothing more is reported. None past the end."""
        while len(self._ahead) < step - self.now.step:
            if (planned := self._position_after(self._ahead[-1] if self._ahead else self.now)) is None:
                return None
            self._ahead.append(planned)
        return self._ahead[step - self.now.step - 1]

    def _position_after(self, before: Position) -> Position | None:
        step, ended = before.step + 1, before.progress.ended
        snapshot = self.driver.advance(before.snapshot, step, self._due(step), ended)
        shares = self.driver.shares(snapshot, ended)
        if ended and not any(shares.values()):
            return None
        weights = np.fromiter(shares.values(), np.float64, len(shares))
        plan, progress = self.sampler.draw(step, weights, before.progress)
        return Position(step, snapshot, progress, shares, plan)

    def _due(self, step: int) -> list[Pending]:
        # Weights set by hand come last, so that they hold for at least one step.
        due = [pending for pending in self.pending if pending.due == step]
        return sorted(due, key=lambda pending: pending.losses is None) if len(due) > 1 else due

    def mark_read(self, micro_batch: int) -> None:
        self.begun = self.now.step + 1
        if micro_batch == self._options.micro_batches - 1:
            before, self.now = self.now, self._ahead.popleft()
            due = self._due(self.now.step)
            self.pending = [pending for pending in self.pending if pending.due > self.now.step]
            if self.on_step:
                self.on_step(before, due)

    def report(self, step: int, losses: Weights) -> None:
        delay = self._options.delay
        if step > self.begun:
            raise OptionError(f"step {step} is not read yet: the last is {self.begun}. Report batch['step'].")
        if step + delay <= self.begun:
            raise OptionError(
                f"the report of step {step} is late: it was to take effect at step {step + delay}, and step "
                f"{self.begun} has been read. Report sooner, or use delay={self.begun - step + 1}."
            )
        self.user_reports = True
        if self._automatic:
            self.pending = [pending for pending in self.pending if pending not in self._automatic]
            self._automatic = []
            # The step that is being read stays as it is.
            while self._ahead and self._ahead[-1].step > self.begun:
                self._ahead.pop()
        if any(pending.step == step and pending.losses is not None for pending in self.pending):
            raise OptionError(f"step {step} has been reported already. Report once, with all its sources.")
        self.add(Pending(step + delay, step, losses))

    def report_automatically(self, step: int, losses: Weights) -> None:
        """A report made on the user's behalf. Their own first one withdraws those not yet in effect."""
        report = Pending(step + self._options.delay, step, finite_losses(step, losses, self.now.shares))
        self._automatic = [*(earlier for earlier in self._automatic if earlier.due > self.begun), report]
        self.add(report)

    def add(self, pending: Pending) -> None:
        self.pending.append(pending)
        while self._ahead and self._ahead[-1].step >= pending.due:
            self._ahead.pop()
