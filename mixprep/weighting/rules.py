"""The rules of "Efficient Online Data Mixing for Language Model Pre-Training" (Albalak et al., 2023).

A rule has two halves: how losses move the scores of their sources, and how all scores become weights.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from mixprep.weighting.weights import Weights

# exp(600) leaves room for sums, and already outweighs any loss that a working model has.
_LARGEST_EXPONENT = 600.0
LARGEST_SCORE = 1e300


class RuleInput(NamedTuple):
    """A policy as an update finds it."""

    step: int
    scores: Weights
    weights: Weights
    smoothing: float


def _moving_average(losses: Weights, old: RuleInput) -> Weights:
    rate = 2 / (1 + old.step)
    return {name: rate * loss + (1 - rate) * old.scores[name] for name, loss in losses.items()}


def _importance_sum(losses: Weights, old: RuleInput) -> Weights:
    return {name: old.scores[name] + loss / 10 / old.weights[name] for name, loss in losses.items()}


def _smoothed_perplexity(losses: Weights, old: RuleInput) -> Weights:
    return {
        name: old.smoothing * old.scores[name] + (1 - old.smoothing) * math.exp(min(loss, _LARGEST_EXPONENT))
        for name, loss in losses.items()
    }


def _scaled_sum(losses: Weights, old: RuleInput) -> Weights:
    low, high = min(losses.values()), max(losses.values())
    spread = min(high - low, LARGEST_SCORE) or 1.0
    return {name: old.scores[name] + (loss - low) / spread for name, loss in losses.items()}


def _proportional(scores: Weights, previous_floor: float) -> Weights:
    return {name: max(score, 0.0) for name, score in scores.items()}


def _softmax(scores: Weights, previous_floor: float) -> Weights:
    top = max(scores.values())
    return {name: math.exp(previous_floor * (score - top)) for name, score in scores.items()}


class Rule(NamedTuple):
    score: Callable[[Weights, RuleInput], Weights]
    weigh: Callable[[Weights, float], Weights]
    explores: bool = True
    """Whether every source keeps at least the `floor`."""


RULES = {
    "ema": Rule(_moving_average, _proportional, explores=False),
    "exp3": Rule(_importance_sum, _softmax),
    "smoothed_mean": Rule(_smoothed_perplexity, _proportional),
    "smoothed_softmax": Rule(_smoothed_perplexity, _softmax),
    "validation": Rule(_scaled_sum, _softmax),
}


def floor(sources: int, step: int) -> float:
    """The least weight of a source: an even share at first, and then less and less."""
    return min(1 / sources, math.sqrt(math.log(sources) / (sources * step)))
