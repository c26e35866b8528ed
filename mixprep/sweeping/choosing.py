"""Choosing a task's curves by cross-validation, and measuring that choice on runs that had no part in it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.optimize import nnls

from mixprep.hashing import permutation, stream
from mixprep.ragged import Array
from mixprep.sweeping.curves import MODELS, Curve, Mixtures, Settings, fit_curve, span_of

_FOLDS = 5
FEWEST_RUNS = 6


@dataclass(frozen=True)
class Blend:
    """A weighted sum of curves."""

    parts: list[tuple[float, Curve]]

    def __call__(self, mixtures: Mixtures) -> Array:
        return np.asarray(sum(weight * curve(mixtures) for weight, curve in self.parts))

    @staticmethod
    def of(blends: Sequence["Blend"], weights: Array) -> "Blend":
        pairs = zip(weights.tolist(), blends, strict=True)
        return Blend([(outer * inner, curve) for outer, blend in pairs for inner, curve in blend.parts])

    def models(self) -> dict[str, float]:
        """Each model's weight, the largest first."""
        weights = Counter[str]()
        for weight, curve in self.parts:
            weights[curve.settings.model] += weight  # type: ignore[assignment]
        return dict(weights.most_common())

    def refitted(self, mixtures: Mixtures, losses: Array, rows: Array) -> "Blend":
        """With the same settings, through other runs."""
        span = span_of(losses)
        return Blend([(w, fit_curve(each.settings, mixtures, losses, rows, span)) for w, each in self.parts])


def fit_task(mixtures: Mixtures, losses: Array) -> tuple[Blend, Array]:
    """The blend for one task, and each run's loss as predicted without that run. NaN is a missing loss.

    The best of many curves fits even noise somewhat. So the whole choice is made again for each fold of
    held-out runs, by cross-validation among the other folds.
    """
    known = np.flatnonzero(np.isfinite(losses))
    fold_of = np.full(len(losses), -1)
    fold_of[known] = permutation(stream("folds"), len(known)) % _FOLDS
    folds = [np.flatnonzero(fold_of == fold) for fold in range(_FOLDS)]

    def choose(kept: list[Array]) -> Blend:
        rows, span = np.concatenate(kept), span_of(losses[np.concatenate(kept)])
        splits = [(np.setdiff1d(rows, held_out), held_out) for held_out in kept]

        @cache
        def errors(settings: Settings) -> Array:
            predicted = [
                fit_curve(settings, mixtures, losses, others, span)(mixtures)[held_out]
                for others, held_out in splits
            ]
            return np.asarray(np.concatenate(predicted) - losses[rows])

        winners = [_search(model, lambda each: float(errors(each) @ errors(each))) for model in MODELS]
        weights = _best_average(np.column_stack([errors(settings) for settings in winners]))
        pairs = zip(weights.tolist(), winners, strict=True)
        return Blend([(w, fit_curve(settings, mixtures, losses, rows, span)) for w, settings in pairs if w])

    predicted = np.full(len(losses), np.nan)
    for fold, rows in enumerate(folds):
        predicted[rows] = choose(folds[:fold] + folds[fold + 1 :])(mixtures)[rows]
    return choose(folds), predicted


def _search(model: str, score: Callable[[Settings], float]) -> Settings:
    """The settings with the lowest score. They move downhill from the middle, in ever shorter steps."""
    choices = MODELS[model]
    best = Settings(model, **{name: values[len(values) // 2] for name, values in choices.items()})
    for halvings in range(2, max(map(len, choices.values())).bit_length() + 1):
        before = None
        while best != before:
            before = best
            for name, values in choices.items():
                at, length = values.index(getattr(best, name)), max(2 * len(values) >> halvings, 1)
                near = [values[min(max(at + step, 0), len(values) - 1)] for step in (0, -length, length)]
                changes: list[dict[str, Any]] = [{name: value} for value in near]
                best = min((best._replace(**change) for change in changes), key=score)
    return best


def _best_average(errors: Array) -> Array:
    """The weights, from 0 up and summing to 1, of the average of columns that has the least squares."""
    scaled = errors / (np.abs(errors).max() or 1)
    # The last row asks for a sum of 1. Missing it only scales the answer.
    weights, _ = nnls(np.vstack([scaled, np.ones(errors.shape[1])]), np.append(np.zeros(len(errors)), 1))
    return np.asarray(weights / weights.sum())
