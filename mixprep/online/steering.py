"""The policy of a run, driven so that any step can be planned again."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from mixprep.errors import OptionError
from mixprep.online.state import Pending
from mixprep.weighting.policy import Policy, RulePolicy
from mixprep.weighting.schedule import Schedule
from mixprep.weighting.weights import Bounds, Weights, check_names, check_weights, normalize, within_bounds


class Course(NamedTuple):
    """The policy's side of a run at one step. Never changed in place."""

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


class Steering:
    def __init__(self, policy: Policy, weights: Weights, bounds: Bounds) -> None:
        self.policy, self.initial, self._bounds = policy, normalize(weights), bounds
        self.method = policy.options.method if isinstance(policy, RulePolicy) else type(policy).__name__
        self._check_bounds()
        self.start = self._held = Course(self.initial, _copy(policy.state_dict()))

    def _check_bounds(self) -> None:
        check_names(self._bounds, self.initial, "bounds")
        pairs = [self._bounds.get(name, (0, 1)) for name in self.initial]
        least, most = (sum(side) for side in zip(*pairs, strict=True))
        if least > 1 + 1e-9 or most < 1 - 1e-9:
            raise OptionError(
                f"no weights fit the bounds: the lower ones sum to {least:g} and the upper ones to {most:g}. "
                "Leave room for a sum of 1."
            )

    def hold(self, course: Course) -> None:
        """Puts the policy where `course` left it."""
        if course.policy is not self._held.policy:
            self.policy.load_state_dict(_copy(course.policy))
        self._held = course

    def follow(self, course: Course, step: int, due: Iterable[Pending], ended: frozenset[str]) -> Course:
        """The course at `step`, from that of the step before."""
        if isinstance(self.policy, Schedule):
            if (scheduled := self.policy.at(step)) == course.weights:
                return course
            return Course({name: scheduled[name] for name in self.initial}, course.policy)
        for pending in due:
            if pending.weights is not None:
                course = self.set_weights(course, dict.fromkeys(self.initial, 0.0) | pending.weights)
            elif pending.losses:
                course = self._update(course, pending.step, pending.losses)
        if ended and isinstance(self.policy, RulePolicy) and any(course.weights[name] for name in ended):
            # Left in, a source that has ended could push all others down to the floor.
            left = course.weights | dict.fromkeys(ended, 0.0)
            course = self.set_weights(course, left) if any(left.values()) else course
        return course

    def _update(self, course: Course, step: int, losses: Weights) -> Course:
        self.hold(course)
        if isinstance(self.policy, RulePolicy):
            self._held = Course(self.initial | self.policy.learn(step, losses), self.policy.state_dict())
            return self._held
        weights = self.policy.update(step, dict(losses))
        return self._taken(
            normalize(check_weights(weights, self.initial, f"the policy's weights at step {step}"))
        )

    def set_weights(self, course: Course, weights: Weights) -> Course:
        self.hold(course)
        if tell := getattr(self.policy, "set_weights", None):
            tell(dict(weights))
        return self._taken(normalize(weights))

    def _taken(self, weights: Weights) -> Course:
        self._held = Course(weights, _copy(self.policy.state_dict()))
        return self._held

    def shares(self, course: Course, ended: frozenset[str]) -> Weights:
        """What a step is drawn by. All are 0 once no source with a weight is left."""
        weights = course.weights
        if not ended and not self._bounds:
            return weights
        weights = weights | dict.fromkeys(ended, 0.0)
        return within_bounds(weights, self._bounds) if any(weights.values()) else weights

    def metrics(self, course: Course) -> dict[str, float]:
        self.hold(course)
        return dict(self.policy.metrics()) if hasattr(self.policy, "metrics") else {}
