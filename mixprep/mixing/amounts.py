"""How many rows each source gives to each stage. All arithmetic is exact, unless `rounding` is `float`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from math import ceil, floor

import numpy as np
from numpy.typing import NDArray

from mixprep.dataset.mixture import UNITS, Amounts, Unit, unit_name
from mixprep.errors import OptionError
from mixprep.hashing import permutation, random_bits, stream
from mixprep.mixing.config.keys import MixConfig, SourceConfig, show
from mixprep.progress import log
from mixprep.ragged import Array


class SourceStream:
    """The order depends on the seed, the source's name and its number of rows, and on nothing else."""

    def __init__(
        self, config: SourceConfig, seed: int, usable: NDArray[np.bool_], sizes: Mapping[Unit, Array]
    ) -> None:
        """`usable` marks the rows that may be taken. `sizes` has each row's tokens, unless rows are raw."""
        self.config, self.name, self.seed, self.usable, self.sizes = config, config.name, seed, usable, sizes
        self._row_type = np.min_scalar_type(len(usable))
        self._latest: tuple[int, Array] | None = None
        self._sample = None
        self.size = int(np.count_nonzero(usable))
        """The rows in one epoch."""
        if config.num_samples and self.size:
            self._sample = np.concatenate([rows for _, rows in self._runs(0, config.num_samples)])
            self.size, self._latest = config.num_samples, None

    def _epoch(self, number: int) -> Array:
        if self._latest is None or self._latest[0] != number:
            self._latest = number, self._order(number).astype(self._row_type, copy=False)
        return self._latest[1]

    def _order(self, epoch: int) -> Array:
        key, at_random = stream(self.seed, "select", self.name, epoch), self.config.select == "random"
        if self._sample is not None:
            return self._sample[permutation(key, self.size)] if at_random and epoch else self._sample
        if not at_random:
            return np.flatnonzero(self.usable)
        # All rows are ordered before some are left out, so that leaving one out moves no other.
        order = permutation(key, len(self.usable))
        return order if self.size == len(order) else order[self.usable[order]]

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        for epoch in range(start // self.size, -(-stop // self.size)) if start < stop else ():
            first = epoch * self.size
            yield epoch, self._epoch(epoch)[max(start - first, 0) : stop - first]

    def take(self, start: int, stop: int) -> Array:
        """The row numbers at those positions of the stream."""
        runs = [np.empty(0, self._row_type)]
        for epoch, rows in self._runs(start, stop):
            if self.config.select == "first_shuffled":
                keys = random_bits(stream(self.seed, "shuffle", self.name, epoch), len(self.usable))
                rows = rows[np.argsort(keys[rows])]
            runs.append(rows)
        return np.concatenate(runs)

    def measure(self, rows: Array) -> Amounts:
        tokens, all_trained = (
            self._sum(rows, "tokens"),
            self.sizes.get("trained_tokens") is self.sizes.get("tokens"),
        )
        trained = tokens if all_trained else self._sum(rows, "trained_tokens")
        return {"rows": len(rows), "tokens": tokens, "trained_tokens": trained}

    def _sum(self, rows: Array, unit: Unit) -> int:
        return int(self.sizes[unit].take(rows).sum(dtype=np.int64)) if self.sizes else 0

    @cached_property
    def available(self) -> Amounts:
        """The size of one epoch."""
        if self._sample is not None:
            return self.measure(self._sample)
        sums = {unit: int(sizes.sum(dtype=np.int64, where=self.usable)) for unit, sizes in self.sizes.items()}
        return dict.fromkeys(UNITS, 0) | sums | {"rows": self.size}

    def amount(self, count: int, unit: Unit) -> int:
        """The size of the first `count` rows of the stream."""
        if unit == "rows" or not count:
            return count
        epochs, rest = divmod(count, self.size)
        return epochs * self.available[unit] + (self._sum(self._epoch(epochs)[:rest], unit) if rest else 0)

    def count_within(self, amount: int, unit: Unit) -> int:
        """How many rows from the start of the stream fit in `amount`."""
        if unit == "rows" or not amount:
            return amount
        epochs, rest = divmod(amount, self.available[unit])
        if not rest:
            return epochs * self.size
        ends = np.cumsum(self.sizes[unit][self._epoch(epochs)], dtype=np.int64)
        return epochs * self.size + int(np.searchsorted(ends, rest, side="right"))


@dataclass
class Allotment:
    stops: dict[str, list[int]] = field(default_factory=dict)
    """For each source, the position in its stream at which each stage ends."""
    requested: dict[str, Fraction] = field(default_factory=dict)
    """In the mixture's unit, before rounding."""
    limited_by: str | None = None


def allot(config: MixConfig, supplies: Sequence[SourceStream]) -> Allotment:
    result = Allotment()
    main = [supply for supply in supplies if supply.config.replay is None]
    if config.stages or any(supply.config.weight is not None for supply in main):
        _by_weight(config, main, result)
    else:
        for supply in main:
            _by_own_amount(config, supply, result)
    stages = range(len(config.stages) or 1)
    main_ends = [sum(s.amount(result.stops[s.name][k], config.unit) for s in main) for k in stages]
    if not main_ends[-1]:
        raise OptionError("the main sources' amounts all round down to no row. Ask for more.")
    _replay(config, [s for s in supplies if s.config.replay is not None], main_ends, result)
    return result


def apportion(quotas: Sequence[Fraction], total: int) -> list[int]:
    """Each quota rounded down or up, the largest remainders first, so that they sum to `total`."""
    counts = [floor(quota) for quota in quotas]
    for number in sorted(range(len(quotas)), key=lambda n: counts[n] - quotas[n])[: total - sum(counts)]:
        counts[number] += 1
    return counts


def share_of(config: MixConfig, share: Fraction, amount: int) -> int:
    return int(float(share) * amount) if config.rounding == "float" else floor(share * amount)


def _most_rows(supply: SourceStream) -> int:
    return floor(supply.config.max_epochs * supply.size)


def _capacity(supply: SourceStream, unit: Unit) -> int:
    return supply.amount(_most_rows(supply), unit)


def _fill(supply: SourceStream, budgets: Sequence[int], unit: Unit, most_rows: int) -> list[int]:
    """Where each stage ends, if each takes whole rows within its budget and goes on from the one before."""
    stops = [0]
    for budget in budgets:
        reach = supply.count_within(supply.amount(stops[-1], unit) + budget, unit)
        stops.append(min(reach, most_rows) if budget else stops[-1])
    return stops[1:]


def _too_small(supply: SourceStream, asked: str, needed: int, unit: Unit, fix: str) -> None:
    """Refuses, or with `on_short: take_all` warns."""
    has, epochs = _capacity(supply, unit), supply.config.max_epochs
    within = f" in {show(epochs)} epochs" if epochs != 1 else ""
    problem = f"{supply.name!r} is too small for {asked}: it has {has:,}{within} and needs {needed:,}"
    if supply.config.on_short == "take_all":
        log.warning(f"{problem}. Taking all that it has.")
        return
    enough = ceil(Fraction(needed, supply.available[unit]))
    raise OptionError(
        f"{problem}.\n{fix}, give {supply.name!r} max_epochs: {enough}, "
        "or accept less with on_short: take_all."
    )


def _by_own_amount(config: MixConfig, supply: SourceStream, result: Allotment) -> None:
    key, value = supply.config.amount
    if key in ("all", "fraction", "epochs"):
        asked = count = supply.size if key == "all" else share_of(config, value, supply.size)
    else:
        unit: Unit = key  # type: ignore[assignment]
        if value > (has := _capacity(supply, unit)):
            _too_small(
                supply, f"{show(value)} {unit_name(unit)}", value, unit, f"Set {key} to {show(has)} or less"
            )
        asked = supply.count_within(value, unit)
        count = min(asked, _most_rows(supply))
    result.stops[supply.name] = [count]
    result.requested[supply.name] = Fraction(
        value if key == config.unit else supply.amount(asked, config.unit)
    )


def _normalised(weights: Mapping[str, Fraction | None], main: Sequence[SourceStream]) -> list[Fraction]:
    values = [weights.get(supply.name) or Fraction(0) for supply in main]
    total = sum(values)
    return [value / total for value in values]


def _by_weight(config: MixConfig, main: Sequence[SourceStream], result: Allotment) -> None:
    unit, capacities = config.unit, [_capacity(supply, config.unit) for supply in main]
    # Both are [stage][source].
    quotas = _quotas(config, main, capacities)
    budgets = [
        apportion(stage, floor(sum(stage))) if unit == "rows" else [floor(q) for q in stage]
        for stage in quotas
    ]
    if config.rounding == "float" and unit == "rows" and not (config.total or config.stages):
        budgets = [_float_budgets(main, capacities)]
    wanted = [sum(column, Fraction(0)) for column in zip(*quotas, strict=True)]
    tightest = sorted((n for n in range(len(main)) if wanted[n]), key=lambda n: capacities[n] / wanted[n])
    if not (config.total or config.stages):
        result.limited_by = main[tightest[0]].name
    room = capacities[tightest[0]] / wanted[tightest[0]]
    for number in tightest:
        if (needed := sum(stage[number] for stage in budgets)) > capacities[number]:
            _too_small(main[number], _asked(config, main[number]), needed, unit, _smaller_total(config, room))
    for number, supply in enumerate(main):
        result.stops[supply.name] = _fill(supply, [b[number] for b in budgets], unit, _most_rows(supply))
        result.requested[supply.name] = wanted[number]


def _quotas(
    config: MixConfig, main: Sequence[SourceStream], capacities: Sequence[int]
) -> list[list[Fraction]]:
    if config.stages:
        return [[stage.total * w for w in _normalised(stage.weights, main)] for stage in config.stages]
    weights = _normalised({supply.name: supply.config.weight for supply in main}, main)
    total = config.total or min(most / w for most, w in zip(capacities, weights, strict=True) if w)
    return [[total * weight for weight in weights]]


def _float_budgets(main: Sequence[SourceStream], capacities: Sequence[int]) -> list[int]:
    """The largest mix as TRL counts it: in floats, each source rounded to the nearest row."""
    given = [float(supply.config.weight or 0) for supply in main]
    weights = [weight / sum(given) for weight in given]
    total = min(most / weight for most, weight in zip(capacities, weights, strict=True) if weight)
    return [round(weight * total) for weight in weights]


def _asked(config: MixConfig, supply: SourceStream) -> str:
    total = config.total or sum(stage.total for stage in config.stages)
    weight = "its weights in stages" if config.stages else f"weight {show(supply.config.weight or 0)}"
    return f"{weight} of {show(total)} {unit_name(config.unit)}"


def _smaller_total(config: MixConfig, room: Fraction) -> str:
    """The fix that shrinks the request to the share `room` of its size."""
    if config.stages:
        totals = ", ".join(show(floor(stage.total * room)) for stage in config.stages)
        return f"Set the stages' totals to {totals} or less"
    return f"Set total to {show(floor((config.total or 0) * room))} or less"


def _replay(
    config: MixConfig, replay: Sequence[SourceStream], main_ends: Sequence[int], result: Allotment
) -> None:
    """`main_ends` is the size of the main part at the end of each stage."""
    unit, main = config.unit, main_ends[-1]
    sharing = [supply.name for supply in replay if supply.config.replay == "shared"]
    budget = share_of(config, config.replay_total or Fraction(0), main)
    shared = dict(
        zip(sharing, apportion([Fraction(budget, len(sharing)) for _ in sharing], budget), strict=True)
    )
    for supply in replay:
        ratio, has = supply.config.replay, supply.available[unit]
        wanted = (
            share_of(config, ratio, main) if isinstance(ratio, Fraction) else shared.get(supply.name, has)
        )
        if wanted > has:
            log.warning(
                f"{supply.name!r} is too small for its replay of {wanted:,} {unit_name(unit)}. "
                f"Taking all {has:,} that it has."
            )
        # Each stage gets its share of what there is, so that a small source doesn't run out early.
        stops = [supply.count_within(min(wanted, has) * end // main, unit) for end in main_ends]
        result.stops[supply.name], result.requested[supply.name] = stops, Fraction(wanted)
