"""Checks and arithmetic on numbers by source."""

import math
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mixprep.errors import OptionError, suggest
from mixprep.progress import log

Weights = dict[str, float]
Bounds = Mapping[str, tuple[float, float]]


def check_names(names: Iterable[str], sources: Collection[str], what: str) -> None:
    for name in names:
        if name not in sources:
            raise OptionError(f"{what}: there is no source {name!r}. {suggest(str(name), sources)}")


def check_step(step: Any) -> int:
    try:
        if (number := operator.index(step)) >= 1:
            return number
    except TypeError:
        pass
    raise OptionError(f"the step is {step!r}. Steps are whole numbers that count from 1.")


def _numbers(values: Mapping[str, Any], what: str) -> Weights:
    try:
        return {name: float(value) for name, value in values.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise OptionError(f"{what}: got {values!r}. Give a dict with one number by source.") from error


def check_weights(weights: Mapping[str, Any], sources: Collection[str] | None, what: str) -> Weights:
    """`weights` as floats in the order of `sources`, each of which must have one."""
    numbers = _numbers(weights, what)
    if sources is not None:
        check_names(numbers, sources, what)
        if len(numbers) < len(sources):
            missing = next(name for name in sources if name not in numbers)
            raise OptionError(f"{what}: {missing!r} has no weight. Give it one, or 0 to leave it out.")
        numbers = {name: numbers[name] for name in sources}
    for name, weight in numbers.items():
        if not 0 <= weight < math.inf:
            raise OptionError(f"{what}: the weight of {name!r} is {weight}. Give a finite number, 0 or more.")
    if not 0 < sum(numbers.values()) < math.inf:
        raise OptionError(f"{what}: the sum is {sum(numbers.values())}. Give some source a weight such as 1.")
    return numbers


def finite_losses(step: int, losses: Mapping[str, Any], sources: Weights) -> Weights:
    """`losses` as floats, less those that are NaN or infinite, which get a warning."""
    numbers = _numbers(losses, "losses")
    if not numbers.keys() <= sources.keys():
        check_names(numbers, sources, "losses")
    if not math.isfinite(sum(numbers.values())):
        for name, loss in list(numbers.items()):
            if not math.isfinite(loss):
                log.warning(f"step {step}: skipped the loss of {name!r}, which is {loss}.")
                del numbers[name]
    return numbers


def normalize(weights: Mapping[str, float]) -> Weights:
    # fsum rounds once, so neither the order of the sources nor the version of Python moves a bit.
    total = math.fsum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def within_bounds(weights: Weights, bounds: Bounds) -> Weights:
    """Shares that keep their bounds, and otherwise the ratios of `weights`. A weight of 0 stays 0.

    If the upper bounds leave part of the whole unfilled, they all stretch by the same factor.
    """
    free = {name: weight for name, weight in weights.items() if weight}
    fixed = dict.fromkeys(weights, 0.0)
    while free:
        room = max(1 - math.fsum(fixed.values()), 0.0)
        shares = {name: room * share for name, share in normalize(free).items()}
        clipped = {n: min(max(shares[n], low), high) for n, (low, high) in bounds.items() if n in free}
        moves = {name: share - shares[name] for name, share in clipped.items() if share != shares[name]}
        if not moves:
            return fixed | shares
        # Some shares are too low and some too high. Fix only those of the kind that is further out in total:
        # rescaling the others can't bring these back within their bounds, though it may the other kind.
        raised = math.fsum(moves.values()) > 0
        for name in [name for name, move in moves.items() if (move > 0) == raised]:
            fixed[name] = clipped[name]
            del free[name]
    return normalize(fixed)


def as_metrics(**groups: Mapping[str, float]) -> dict[str, float]:
    """Each group's numbers under the key `GROUP/SOURCE`, as loggers take them."""
    return {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}
