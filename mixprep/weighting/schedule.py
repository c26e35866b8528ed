"""Weights that follow the step, whatever the losses."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from mixprep.errors import OptionError
from mixprep.weighting.weights import Weights, as_metrics, check_step, check_weights, finite_losses, normalize


class Schedule:
    """Each set of weights holds from its step to the next, or with `interpolate` moves evenly towards it.

    Schedule({1: {"web": 1, "math": 0}, 1001: {"web": 1, "math": 1}}, interpolate=True).at(501)
    # {"web": 0.75, "math": 0.25}
    """

    def __init__(self, weights: Mapping[int, Mapping[str, float]], *, interpolate: bool = False) -> None:
        self._steps = sorted(check_step(step) for step in weights)
        if self._steps[:1] != [1]:
            raise OptionError("the schedule has no weights for step 1. Start it there: {1: {...}, ...}.")
        sources = check_weights(weights[1], None, "the schedule at step 1")
        self._points = [
            normalize(check_weights(weights[step], sources, f"the schedule at step {step}"))
            for step in self._steps
        ]
        self._interpolate, self._step = interpolate, 1

    def at(self, step: int) -> Weights:
        after = bisect_right(self._steps, check_step(step))
        start = self._points[after - 1]
        if not self._interpolate or after == len(self._steps):
            return dict(start)
        part = (step - self._steps[after - 1]) / (self._steps[after] - self._steps[after - 1])
        return {name: (1 - part) * start[name] + part * end for name, end in self._points[after].items()}

    @property
    def weights(self) -> Weights:
        return self.at(self._step)

    def update(self, step: int, losses: Mapping[str, float]) -> Weights:
        finite_losses(step, losses, self._points[0])
        self._step = check_step(step)
        return self.weights

    def metrics(self) -> dict[str, float]:
        """`weight/SOURCE`, for a logger."""
        return as_metrics(weight=self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step = check_step(state.get("step"))
