"""Steering an `OnlineReader` under Trainer: who reports the losses by source, and what is reported."""

import inspect
from contextlib import suppress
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

# A `report` in these packages is never the reader's. Ray's callback, for one, calls `ray.train.report`.
_NOT_THE_USERS = ("accelerate", "mixprep", "ray", "torch", "transformers", "trl")


def should_report(trainer: Any, reader: OnlineReader, report_losses: bool | None) -> bool:
    """Whether the policy learns from losses, and the user leaves it to `feed_trainer` to report them."""
    policy = reader.policy
    if isinstance(policy, Schedule) or (isinstance(policy, RulePolicy) and policy.options.method == "static"):
        return False
    if report_losses is not None:
        return report_losses
    # A callback may first report at step 100. To wait and see would be to steer 99 steps against its will.
    for owner in (trainer, *trainer.callback_handler.callbacks):
        if _calls_report(owner):
            log.warning(
                f"{type(owner).__name__} seems to call reader.report, so feed_trainer reports no losses. "
                "Give report_losses=False to confirm that, or True if it doesn't."
            )
            return False
    return True


def _calls_report(owner: object) -> bool:
    """Whether the name `report` is used in the user's methods of `owner`, or in functions that they name."""
    waiting = [value for holder in (owner, *type(owner).__mro__) for value in vars(holder).values()]
    seen = set()
    while waiting:
        function = waiting.pop()
        if inspect.ismethod(function):
            if isinstance(function.__self__, OnlineReader) and function.__name__ == "report":
                return True
            function = function.__func__
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if str(function.__module__).partition(".")[0] in _NOT_THE_USERS:
            continue
        names = function.__code__.co_names
        if "report" in names:
            return True
        waiting += [function.__globals__.get(name) for name in names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable is not yet set.
                waiting.append(cell.cell_contents)
    return False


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
