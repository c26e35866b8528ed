"""Curves that give one task's loss from a mixture's shares p, with q the starting shares.

| model | loss |
| --- | --- |
| saturating | floor + exp(c + sum of a * exp(-(rate * p / q) ** bend)), a >= 0 |
| power | floor + (a . p) ** -bend, a >= 0 |
| log-linear | floor + exp(c + a . p) |
| quadratic | c + a . p + b . (p - q) ** 2, b >= 0, so that more of a source can help and then harm |
| ridge | c + a . p |

Once the `Settings` are chosen, each is a linear least-squares problem in a transformed loss. So a fit is
quick, needs no first guess, and has one answer. Each curve is convex in p, so the proposal has one too.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs, dtrtrs
from scipy.optimize import nnls

from mixprep.ragged import Array


class Settings(NamedTuple):
    model: str
    penalty: float
    """Of large coefficients. At 1, it weighs as much as one run."""
    gap: float = 1000
    """How far the floor lies below the lowest loss, as a multiple of how far the median lies above it. At
    this default, exp is as good as a line."""
    rate: float = 0
    bend: float = 0


Span = tuple[float, float, float]

_PENALTIES = (1e-5, 1e-4, 0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30)
_GAPS = tuple(2 ** (step / 8) for step in range(-48, 49))
MODELS: dict[str, dict[str, tuple[float, ...]]] = {
    "saturating": {
        "rate": (0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1, 2, 4),
        "bend": (0.15, 0.25, 0.35, 0.5, 0.7, 0.85, 1),
        "gap": _GAPS,
        "penalty": _PENALTIES,
    },
    "power": {"gap": _GAPS, "bend": (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 1, 2), "penalty": (1e-5,)},
    "log-linear": {"gap": _GAPS, "penalty": _PENALTIES},
    "quadratic": {"penalty": _PENALTIES},
    "ridge": {"penalty": _PENALTIES},
}
"""The values that each setting of a model may have, in ascending order."""


@dataclass
class Mixtures:
    """Shares, as a matrix of [mixtures, sources]."""

    shares: Array
    start: Array
    _features: dict[tuple[str, float, float], Array] = field(default_factory=dict, init=False)

    def features(self, settings: Settings) -> Array:
        """What the model is linear in."""
        model, _, _, rate, bend = settings
        if model not in ("saturating", "quadratic"):
            return self.shares
        if (model, rate, bend) not in self._features:
            if model == "saturating":
                features = np.exp(-((rate * self.shares / self.start) ** bend))
            else:
                # Shares sum to 1, so coefficients from 0 up and a constant can give any linear part.
                features = np.hstack([-self.shares, (self.shares - self.start) ** 2])
            self._features[model, rate, bend] = features
        return self._features[model, rate, bend]


@dataclass(frozen=True)
class Curve:
    settings: Settings
    floor: float
    height: float
    """From the floor to a ceiling, which lies as far above the highest loss as the lowest lies below it."""
    coefficients: Array
    constant: float

    def __call__(self, mixtures: Mixtures) -> Array:
        linear = mixtures.features(self.settings) @ self.coefficients + self.constant
        # Above its ceiling, a curve goes on along its tangent and doesn't explode.
        if self.settings.model == "power":
            bend = self.settings.bend
            level = np.maximum(linear, 1) ** -bend + bend * np.maximum(1 - linear, 0)
        else:
            level = np.exp(np.minimum(linear, 0)) + np.maximum(linear, 0)
        return np.asarray(self.floor + self.height * level)


def span_of(losses: Array) -> Span:
    """The lowest, the median and the highest loss."""
    low, middle, high = np.nanquantile(losses, (0, 0.5, 1)).tolist()
    return low, middle, high


def fit_curve(settings: Settings, mixtures: Mixtures, losses: Array, rows: Array, span: Span) -> Curve:
    """The curve through these `rows` of `mixtures` and `losses`.

    `span` places the floor. Fits to different rows must share it, or one `gap` would mean different floors.
    """
    features, losses = mixtures.features(settings)[rows], losses[rows]
    low, middle, high = span
    gap = settings.gap * (middle - low or high - low or 1e-6)
    # A flatter power needs a lower floor. With this, each of the two settings can be sought alone.
    floor = low - (gap / settings.bend / 2 if settings.model == "power" else gap)
    high += high - low
    level = (losses - floor) / (high - floor)
    # Each run is weighed by the slope of the transform, so that the errors made small are those of the loss.
    if settings.model == "power":
        target = level ** (-1 / settings.bend)
        coefficients = _solve(features, target, level / target, settings)
        return Curve(settings, floor, high - floor, coefficients, 0.0)
    target, averaging = np.log(level), level**2 / (level @ level)
    centre, mean = averaging @ features, averaging @ target
    coefficients = _solve(features - centre, target - mean, level, settings)
    return Curve(settings, floor, high - floor, coefficients, float(mean - centre @ coefficients))


def _solve(features: Array, target: Array, weights: Array, settings: Settings) -> Array:
    """Weighted ridge regression. LAPACK is called directly, as SciPy's checks cost more than the work."""
    weighted = features * weights[:, None]
    gram, moments = weighted.T @ weighted, weighted.T @ (target * weights)
    gram.flat[:: len(gram) + 1] += settings.penalty * (gram.trace() or 1) / features.size
    root, _ = dpotrf(gram)
    if settings.model in ("log-linear", "ridge"):
        return np.asarray(dpotrs(root, moments)[0])
    return np.asarray(nnls(root, dtrtrs(root, moments, trans=1)[0], maxiter=30 * len(gram))[0])
