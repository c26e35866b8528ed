"""From the fitted mean loss to the weights that make it least, and to what each source does."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import rel_entr

from mixprep.ragged import Array
from mixprep.sweeping.choosing import Blend
from mixprep.sweeping.curves import Mixtures
from mixprep.sweeping.shares import settle

_STEP = 1e-7
EFFECT_STEP = 0.05


def propose(mean_loss: Blend, start: Array, caps: Array, kl: float, guess: Array) -> Array:
    """The shares p within `caps` that have the least `mean_loss(p) + kl * KL(p, start)`."""
    steps = np.vstack([np.zeros(len(start)), _STEP * np.eye(len(start))])

    def around(roots: Array) -> Array:
        # The search is in the square roots of the shares, since the curves are very steep near a share of 0.
        shares = (roots + steps) ** 2
        shares /= shares.sum(axis=1, keepdims=True)
        return np.asarray(mean_loss(Mixtures(shares, start)) + kl * rel_entr(shares, start).sum(axis=1))

    first = np.sqrt(settle(guess, caps))
    # The solver's tolerance is absolute, and losses come in any unit.
    unit = np.linalg.norm(np.diff(around(first))) / _STEP or 1

    def value_and_slope(roots: Array) -> tuple[float, Array]:
        values = around(roots) / max(unit, kl)
        return values[0], (values[1:] - values[0]) / _STEP

    found = minimize(
        value_and_slope,
        first,
        jac=True,
        method="SLSQP",
        bounds=[(min(1e-3, high), high) for high in np.sqrt(caps)],
        constraints={"type": "eq", "fun": lambda roots: roots @ roots - 1, "jac": lambda roots: 2 * roots},
        options={"maxiter": 300, "ftol": 1e-8},
    )
    return settle(found.x**2, caps)


def effects(loss: Blend, start: Array) -> Array:
    """For each source, how the loss changes if it takes over `EFFECT_STEP` of the starting mixture."""
    shares = np.vstack([start, (1 - EFFECT_STEP) * start + EFFECT_STEP * np.eye(len(start))])
    losses = loss(Mixtures(shares, start))
    return np.asarray(losses[1:] - losses[0])
