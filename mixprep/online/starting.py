"""The weights and the policy that a run starts with."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from mixprep.errors import OptionError, suggest
from mixprep.online.options import OnlineOptions
from mixprep.online.pool import Pool
from mixprep.store.mixture import MixtureRecord, Unit
from mixprep.weighting.options import PolicyOptions
from mixprep.weighting.policy import Policy, RulePolicy, make_policy
from mixprep.weighting.schedule import Schedule
from mixprep.weighting.weights import Weights, check_weights, normalize


def sort_options(options: Mapping[str, Any]) -> tuple[OnlineOptions, dict[str, Any]]:
    """The reader's own options, and those that are the policy's."""
    own, policy = ([field.name for field in fields(kind)] for kind in (OnlineOptions, PolicyOptions))
    for name in options:
        if name not in own + policy:
            raise OptionError(
                f"there is no option {name!r}. {suggest(name, [*own, *policy, 'weights', 'history'])}"
            )
    others = {name: value for name, value in options.items() if name not in own}
    return OnlineOptions(**{name: value for name, value in options.items() if name in own}), others


def starting_weights(
    given: Mapping[str, float] | None, method: str | Policy, pool: Pool, unit: Unit, totals: Mapping[str, int]
) -> Weights:
    """As scheduled, given or held by the policy; else the shares of the mixture, or of the folders."""
    if isinstance(method, Schedule):
        if given is not None:
            raise OptionError("a Schedule has its own weights. Leave out `weights`.")
        return check_weights(method.at(1), pool.rows, "the schedule")
    if pool.record and len(pool.record.stages) > 1:
        raise _staged(pool.record, pool, unit)
    if given is None and isinstance(method, RulePolicy):
        given = method.weights
    if given is not None:
        return check_weights(given, pool.rows, "weights")
    if pool.record and pool.split.name == "train":
        totals = {
            source.name: source.taken[unit] for source in pool.record.sources if source.name in pool.rows
        }
    return normalize(check_weights(totals, pool.rows, "the sources' sizes"))


def _staged(record: MixtureRecord, pool: Pool, unit: Unit) -> OptionError:
    shares = [
        {name: round(stage.taken.get(name, {}).get(unit, 0) / total, 3) for name in pool.rows}
        for stage in record.stages[:2]
        if (total := sum(amounts[unit] for amounts in stage.taken.values()))
    ]
    return OptionError(
        f"{pool.split.root} is a mixture in {len(record.stages)} stages, and drawing by weights would "
        "lose their order. Read it with Reader, or say when each stage starts with a schedule: "
        f"method=mixprep.weighting.Schedule({{1: {shares[0]}, STEP: {shares[-1]}}})."
    )


def starting_policy(method: str | Policy, weights: Weights, options: Mapping[str, Any]) -> Policy:
    if isinstance(method, str):
        return make_policy(method, weights, **options)
    if not isinstance(method, Policy):
        raise OptionError(
            f"method is {method!r}. Give a name such as 'exp3', or an object with update(step, losses), "
            "state_dict() and load_state_dict(state)."
        )
    if isinstance(method, RulePolicy) and method.weights != weights:
        method.set_weights(weights)
    if options:
        raise OptionError(f"{min(options)} is an option of the built-in methods. Give it to make_policy().")
    return method
