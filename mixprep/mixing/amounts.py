"""How many rows each source gives to each stage. All arithmetic is exact, unless `rounding` is `float`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import ceil, floor

from mixprep.errors import OptionError
from mixprep.mixing.config import MixConfig, show
from mixprep.mixing.supply import Supply
from mixprep.progress import log
from mixprep.store.mixture import Unit, unit_name


@dataclass
class Allotment:
    stops: dict[str, list[int]] = field(default_factory=dict)
    """For each source, the position in its stream at which each stage ends."""
    requested: dict[str, Fraction] = field(default_factory=dict)
    """In the mixture's unit, before rounding."""
    limited_by: str | None = None


def allot(config: MixConfig, supplies: Sequence[Supply]) -> Allotment:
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


def _most_rows(supply: Supply) -> int:
    return floor(supply.config.max_epochs * supply.size)


def _capacity(supply: Supply, unit: Unit) -> int:
    return supply.amount(_most_rows(supply), unit)


def _fill(supply: Supply, budgets: Sequence[int], unit: Unit, most_rows: int) -> list[int]:
    """Where each stage ends, if each takes whole rows within its budget and goes on from the one before."""
    stops = [0]
    for budget in budgets:
        reach = supply.count_within(supply.amount(stops[-1], unit) + budget, unit)
        stops.append(min(reach, most_rows) if budget else stops[-1])
    return stops[1:]


def _too_small(supply: Supply, asked: str, needed: int, unit: Unit, fix: str) -> None:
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


def _by_own_amount(config: MixConfig, supply: Supply, result: Allotment) -> None:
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


def _normalised(weights: Mapping[str, Fraction | None], main: Sequence[Supply]) -> list[Fraction]:
    values = [weights.get(supply.name) or Fraction(0) for supply in main]
    total = sum(values)
    return [value / total for value in values]


def _by_weight(config: MixConfig, main: Sequence[Supply], result: Allotment) -> None:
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


def _quotas(config: MixConfig, main: Sequence[Supply], capacities: Sequence[int]) -> list[list[Fraction]]:
    if config.stages:
        return [[stage.total * w for w in _normalised(stage.weights, main)] for stage in config.stages]
    weights = _normalised({supply.name: supply.config.weight for supply in main}, main)
    total = config.total or min(most / w for most, w in zip(capacities, weights, strict=True) if w)
    return [[total * weight for weight in weights]]


def _float_budgets(main: Sequence[Supply], capacities: Sequence[int]) -> list[int]:
    """The largest mix as TRL counts it: in floats, each source rounded to the nearest row."""
    given = [float(supply.config.weight or 0) for supply in main]
    weights = [weight / sum(given) for weight in given]
    total = min(most / weight for most, weight in zip(capacities, weights, strict=True) if weight)
    return [round(weight * total) for weight in weights]


def _asked(config: MixConfig, supply: Supply) -> str:
    total = config.total or sum(stage.total for stage in config.stages)
    weight = "its weights in stages" if config.stages else f"weight {show(supply.config.weight or 0)}"
    return f"{weight} of {show(total)} {unit_name(config.unit)}"


def _smaller_total(config: MixConfig, room: Fraction) -> str:
    """The fix that shrinks the request to the share `room` of its size."""
    if config.stages:
        totals = ", ".join(show(floor(stage.total * room)) for stage in config.stages)
        return f"Set the stages' totals to {totals} or less"
    return f"Set total to {show(floor((config.total or 0) * room))} or less"


def _replay(config: MixConfig, replay: Sequence[Supply], main_ends: Sequence[int], result: Allotment) -> None:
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
