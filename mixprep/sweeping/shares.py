"""Weights as a config holds them: exact decimals that sum to 1, with no source past its cap."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import count

import numpy as np
from scipy.special import gammaincinv

from mixprep.hashing import random_bits, stream
from mixprep.mixing.amounts import apportion, divide
from mixprep.ragged import Array

PARTS = 1_000_000
_CONCENTRATIONS = 0.1, 5.0
_MOST_TRIES = 100
_NEARLY_EQUAL = 0.01
"""Two runs teach the same if less than this share of the mixture differs."""


def enough_runs(sources: int) -> int:
    return 3 * (sources + 1)


def settle(weights: Array, caps: Array) -> Array:
    """`weights` in whole millionths. What a source has over its cap goes to the others, in proportion.

    A source keeps one millionth at least, since `mix` skips a source of weight 0 with its validation rows.

    >>> settle(np.array([6.0, 3.0, 1.0]), np.array([0.2, 1, 1])).round(5).tolist()
    [0.2, 0.6, 0.2]
    """
    wanted = [Fraction(float(weight)) for weight in np.maximum(weights / weights.sum(), 1e-300)]
    limits = [int(Fraction(str(cap)) * PARTS) for cap in caps.tolist()]
    parts = np.array(apportion(divide(PARTS, wanted, limits), PARTS))
    empty = (parts == 0) & (np.array(limits) > 0)
    parts[parts.argmax()] -= empty.sum()
    return np.asarray((parts + empty) / PARTS)


def draws(start: Array, caps: Array, seed: int) -> Iterator[Array]:
    """The weights of run after run: first `start` itself, and then draws from Dirichlets with that mean."""
    earlier = [settle(start, caps)]
    yield earlier[0]
    for number in count(1):
        # A low concentration often gives one source all, and a cap stops many draws at the same place.
        for attempt in range(_MOST_TRIES):
            weights = settle(_dirichlet(start, stream(seed, "sweep", number, attempt)), caps)
            if np.abs(np.array(earlier) - weights).sum(axis=1).min() / 2 >= _NEARLY_EQUAL:
                break
        earlier.append(weights)
        yield weights


def _dirichlet(mean: Array, key: int) -> Array:
    """One draw, with a random concentration. It is not normalised."""
    uniform = ((random_bits(key, 2 * len(mean) + 1) >> np.uint64(12)) + 0.5) / 2**52
    shapes = np.interp(uniform[0], (0, 1), _CONCENTRATIONS) * mean
    first, second = uniform[1:].reshape(2, -1)
    # Gamma(a) is Gamma(a + 1) * U ** (1 / a). In logarithms, a tiny `a` doesn't round it to zero.
    logs = np.log(gammaincinv(shapes + 1, first)) + np.log(second) / shapes
    return np.asarray(np.exp(logs - logs.max()))
