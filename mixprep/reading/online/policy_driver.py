"""From reports to the shares that a step is drawn by, through a policy whose state can be rolled back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from mixprep.errors import OptionError
from mixprep.weighting.policy import Policy, RulePolicy
from mixprep.weighting.schedule import Schedule
from mixprep.weighting.weights import (
    Bounds,
    Weights,
    check_names,
    check_weights,
    normalize,
    within_bounds,
)


@dataclass(frozen=True, slots=True)
class Pending:
    """A report, or weights set by hand, that take effect at the step `due`."""

    due: int
    step: int
    losses: Weights | None = None
    weights: Weights | None = None


class PolicySnapshot(NamedTuple):
    """The policy's weights and state as of one step, kept so that prefetching can be rolled back."""

    weights: Weights
    """Before bounds and caps."""
    policy: dict[str, Any]


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise OptionError(
            f"the policy's state_dict() holds a {type(value).__name__}. Keep it to JSON values."
        )
    return value.tolist()


def _copy(state: Mapping[str, Any]) -> dict[str, Any]:
    copied: dict[str, Any] = msgspec.to_builtins(state, enc_hook=_plain)
    return copied


class PolicyDriver:
    """Calls a policy, which changes in place, in such a way that any snapshot of it can be gone on from."""

    def __init__(self, policy: Policy, weights: Weights, bounds: Bounds) -> None:
        self.policy, self.initial, self._bounds = policy, normalize(weights), bounds
        self.method = policy.options.method if isinstance(policy, RulePolicy) else type(policy).__name__
        self._check_bounds()
        self.start = self._current = PolicySnapshot(self.initial, _copy(policy.state_dict()))

    def _check_bounds(self) -> None:
        check_names(self._bounds, self.initial, "bounds")
        pairs = [self._bounds.get(name, (0, 1)) for name in self.initial]
        least, most = (sum(side) for side in zip(*pairs, strict=True))
        if least > 1 + 1e-9 or most < 1 - 1e-9:
            raise OptionError(
                f"no weights fit the bounds: the lower ones sum to {least:g} and the upper ones to {most:g}. "
                "Leave room for a sum of 1."
            )

    def restore(self, snapshot: PolicySnapshot) -> None:
        """Puts the policy in the state of `snapshot`."""
        if snapshot.policy is not self._current.policy:
            self.policy.load_state_dict(_copy(snapshot.policy))
        self._current = snapshot

    def advance(
        self, snapshot: PolicySnapshot, step: int, due: Iterable[Pending], ended: frozenset[str]
    ) -> PolicySnapshot:
        """The snapshot at `step`, from that of the step before and what takes effect now."""
        if isinstance(self.policy, Schedule):
            if (scheduled := self.policy.at(step)) == snapshot.weights:
                return snapshot
            return PolicySnapshot({name: scheduled[name] for name in self.initial}, snapshot.policy)
        for pending in due:
            if pending.weights is not None:
                snapshot = self.set_weights(snapshot, dict.fromkeys(self.initial, 0.0) | pending.weights)
            elif pending.losses:
                snapshot = self._update(snapshot, pending.step, pending.losses)
        if ended and isinstance(self.policy, RulePolicy) and any(snapshot.weights[name] for name in ended):
            # Left in, a source that has ended could push all others down to the floor.
            left = snapshot.weights | dict.fromkeys(ended, 0.0)
            snapshot = self.set_weights(snapshot, left) if any(left.values()) else snapshot
        return snapshot

    def _update(self, snapshot: PolicySnapshot, step: int, losses: Weights) -> PolicySnapshot:
        self.restore(snapshot)
        if isinstance(self.policy, RulePolicy):
            self._current = PolicySnapshot(
                self.initial | self.policy.learn(step, losses), self.policy.state_dict()
            )
            return self._current
        weights = self.policy.update(step, dict(losses))
        return self._snapshot(
            normalize(check_weights(weights, self.initial, f"the policy's weights at step {step}"))
        )

    def set_weights(self, snapshot: PolicySnapshot, weights: Weights) -> PolicySnapshot:
        self.restore(snapshot)
        if set_weights := getattr(self.policy, "set_weights", None):
            set_weights(dict(weights))
        return self._snapshot(normalize(weights))

    def _snapshot(self, weights: Weights) -> PolicySnapshot:
        self._current = PolicySnapshot(weights, _copy(self.policy.state_dict()))
        return self._current

    def shares(self, snapshot: PolicySnapshot, ended: frozenset[str]) -> Weights:
        """What a step is drawn by. All are 0 once no source with a weight is left."""
        weights = snapshot.weights
        if not ended and not self._bounds:
            return weights
        weights = weights | dict.fromkeys(ended, 0.0)
        return within_bounds(weights, self._bounds) if any(weights.values()) else weights

    def metrics(self, snapshot: PolicySnapshot) -> dict[str, float]:
        self.restore(snapshot)
        return dict(self.policy.metrics()) if hasattr(self.policy, "metrics") else {}
