"""Steering an `OnlineReader` under Trainer by each step's losses."""

from typing import Any

import torch

from mixprep.dataset.kinds import KINDS
from mixprep.progress import log
from mixprep.reading.online.reader import OnlineReader
from mixprep.torch.loader import TensorBatch
from mixprep.torch.losses import SourceLosses, held_out_losses
from mixprep.torch.objectives import Objective
from mixprep.weighting.policy import RulePolicy
from mixprep.weighting.schedule import Schedule

_HELD_OUT_ROWS = 64
"""Of each source, for each update of the method `validation`."""


def learns_from_losses(reader: OnlineReader) -> bool:
    policy = reader.policy
    return not (
        isinstance(policy, Schedule) or (isinstance(policy, RulePolicy) and policy.options.method == "static")
    )


class LossReporter:
    """Tells an `OnlineReader` each step's losses by source, until the user reports any."""

    def __init__(self, reader: OnlineReader, objective: Objective) -> None:
        self._reader, self._objective, self._sums = reader, objective, SourceLosses(reader.sources)
        self._planner = reader._planner
        self.latest: dict[str, float] = {}
        self._warned: set[str] = set()
        options = reader.policy.options if isinstance(reader.policy, RulePolicy) else None
        self._held_out_every = options.update_every if options and options.method == "validation" else None

    def add(self, batch: TensorBatch, output: Any) -> None:
        if self._held_out_every or self._planner.user_reports:
            return
        with torch.no_grad():
            if (losses := self._objective.losses(batch, output)) is not None:
                self._sums.add(batch, losses)

    def end_step(self, step: int, model: Any) -> None:
        """Every rank must call it."""
        if self._planner.user_reports:
            self.latest = {}
            self._warn_once(
                "your code calls reader.report, so feed_trainer has stopped reporting. To keep it from "
                "reporting the steps before your first report too, give report_losses=False."
            )
            return
        if not self._held_out_every:
            self.latest = self._sums.pop()
        elif step % self._held_out_every == 0:
            has_loss = KINDS[self._reader.kind].has_one_loss
            self.latest = held_out_losses(model, self._reader, rows=_HELD_OUT_ROWS) if has_loss else {}
        else:
            return
        if self.latest:
            self._planner.report_automatically(step, self.latest)
        else:
            self._warn_once(
                "a step gave no loss by source, so the weights learn nothing from it. That needs a logit for "
                "each label, which a fused loss such as Liger's doesn't give. Use a callback."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)
