"""What a policy is, and the built-in ones."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

import msgspec

from mixprep.checks import check_choices, check_positive
from mixprep.errors import DataError, OptionError, suggest
from mixprep.progress import log
from mixprep.records import FORMAT_VERSION, Json
from mixprep.weighting import rules
from mixprep.weighting.weights import Weights, as_metrics, check_step, check_weights, finite_losses, normalize

Method = Literal["static", "ema", "exp3", "smoothed_mean", "smoothed_softmax", "validation"]

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class PolicyOptions:
    method: Method = "static"
    warmup_steps: int = 0
    """The weights change only after this step."""
    update_every: int = 1
    """The weights change only at multiples of this step."""
    accumulate: bool = False
    """Let the losses of the other steps move the scores too."""
    smoothing: float = 0.9
    """How much of its old score a source keeps, in `smoothed_mean` and `smoothed_softmax`."""

    def __post_init__(self) -> None:
        check_choices(self)
        check_positive(self, "update_every")
        if not isinstance(self.warmup_steps, int) or self.warmup_steps < 0:
            raise OptionError(f"warmup_steps is {self.warmup_steps!r}. Give a whole number, 0 or more.")
        if not isinstance(self.smoothing, int | float) or not 0 <= self.smoothing < 1:
            raise OptionError(f"smoothing is {self.smoothing!r}. Give a number from 0 to below 1.")


def policy_options(method: Any, options: Mapping[str, Any]) -> PolicyOptions:
    known = [field.name for field in fields(PolicyOptions)]
    for name in options:
        if name not in known:
            raise OptionError(f"there is no option {name!r}. {suggest(name, known)}")
    return PolicyOptions(method=method, **options)


def to_state(value: Any) -> dict[str, Any]:
    state: dict[str, Any] = msgspec.to_builtins(value)
    return state


def from_state(
    state: Mapping[str, Any], kind: type[T], what: str, upgrade: Callable[[Json], Json] = dict
) -> T:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(f"{what} has format version {version}, which is too new. Upgrade mixprep.")
    try:
        return msgspec.convert(upgrade(dict(state)) if version == 1 else state, kind)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise DataError(
            f"{what} doesn't fit: {error}. Give it what its own state_dict() returned."
        ) from error


@runtime_checkable
class Policy(Protocol):
    """Turns losses into weights. The same state and the same calls must give the same weights.

    `OnlineReader` also calls `set_weights(weights)` and `metrics()` where a policy has them.
    """

    def update(self, step: int, losses: Mapping[str, float]) -> Mapping[str, float]:
        """Takes the losses of some sources at a step, and returns the weights of all."""

    def state_dict(self) -> dict[str, Any]:
        """All that the policy has learned, as JSON values."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(kw_only=True, slots=True)
class _PolicyState:
    """Replaced at each change, never changed in place."""

    format_version: int = FORMAT_VERSION
    method: str
    weights: Weights
    scores: Weights = field(default_factory=dict)
    """Of the sources that take part."""
    floor: float = 1.0
    learned: bool = False


class RulePolicy:
    """A policy that follows one of `rules.RULES`, or none if it is `static`."""

    def __init__(self, weights: Mapping[str, float], options: PolicyOptions) -> None:
        self.options, self._rule = options, rules.RULES.get(options.method)
        self._state = _PolicyState(method=options.method, weights=check_weights(weights, None, "weights"))
        self._warned = False
        self.set_weights(weights)

    @property
    def weights(self) -> Weights:
        return dict(self._state.weights)

    def metrics(self) -> dict[str, float]:
        """`weight/SOURCE` and `score/SOURCE`, for a logger."""
        return as_metrics(
            weight=self._state.weights, score=dict.fromkeys(self._state.weights, 0.0) | self._state.scores
        )

    def update(self, step: int, losses: Mapping[str, float]) -> Weights:
        return self.learn(check_step(step), finite_losses(step, losses, self._state.weights))

    def learn(self, step: int, losses: Weights) -> Weights:
        """`update`, for losses that have been checked."""
        now, options = self._state, self.options
        usable = losses
        if len(now.scores) < len(now.weights):
            usable = {name: loss for name, loss in losses.items() if name in now.scores}
        due = step > options.warmup_steps and step % options.update_every == 0
        if self._rule and usable and (due or options.accumulate):
            self._warn_if_partial(step, losses)
            moved = self._rule.score(
                usable, rules.RuleInput(step, now.scores, now.weights, options.smoothing)
            )
            scores = now.scores | _finite(moved)
            weights, floor = self._weigh(self._rule, scores, step) if due else (now.weights, now.floor)
            self._state = _PolicyState(
                method=now.method, weights=weights, scores=scores, floor=floor, learned=True
            )
        return self.weights

    def _weigh(self, rule: rules.Rule, scores: Weights, step: int) -> tuple[Weights, float]:
        floor = rules.floor(len(scores), step)
        sizes = rule.weigh(scores, self._state.floor)
        if not (total := math.fsum(sizes.values())):
            return self._state.weights, floor
        least = floor if rule.explores else 0.0
        rest = max(1 - len(scores) * least, 0.0)
        weights = {name: rest * (size / total) + least for name, size in sizes.items()}
        return self._state.weights | weights, floor

    def _warn_if_partial(self, step: int, losses: Mapping[str, float]) -> None:
        if self.options.method != "validation" or self._warned:
            return
        if missing := [name for name in self._state.scores if name not in losses]:
            self._warned = True
            log.warning(
                f"step {step}: the method 'validation' compares the held-out losses of all sources, "
                f"and got none for {missing[0]!r}, whose score falls behind."
            )

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Replaces the weights until the next update. A source set to 0 stays there until set again."""
        self._start(check_weights(weights, self._state.weights, "weights"), self._state)

    def _start(self, given: Weights, old: _PolicyState) -> None:
        weights = normalize(given)
        scores = {name: given[name] if old.method == "ema" else 0.0 for name in weights if weights[name]}
        floor = 1 / len(scores)
        if old.learned:
            # Scores grow with time, so a newcomer that started at 0 would never catch up.
            mean = math.fsum(old.scores.values()) / len(old.scores)
            scores, floor = {name: old.scores.get(name, mean) for name in scores}, min(floor, old.floor)
        self._state = _PolicyState(
            method=old.method, weights=weights, scores=scores, floor=floor, learned=old.learned
        )

    def state_dict(self) -> dict[str, Any]:
        return to_state(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """With other sources than the state's, this policy keeps its weights and takes the scores."""
        old = from_state(state, _PolicyState, "the policy's state")
        if old.method != self.options.method:
            raise DataError(
                f"the state is of the method {old.method!r}, and this policy is {self.options.method!r}. "
                f"Make the policy with {old.method!r}."
            )
        if old.weights.keys() == self._state.weights.keys():
            self._state = replace(old, weights={name: old.weights[name] for name in self._state.weights})
        else:
            self._start(self._state.weights, old)


def _finite(scores: Weights) -> Weights:
    limit = rules.LARGEST_SCORE
    if sum(map(abs, scores.values())) < limit:
        return scores
    return {name: min(max(score, -limit), limit) for name, score in scores.items()}


def make_policy(method: str, weights: Mapping[str, float], **options: Any) -> RulePolicy:
    """A built-in policy that starts at `weights`. For the options, see `PolicyOptions`.

    Its weights always sum to 1, and depend only on the calls that it has had.

        policy = make_policy("ema", {"web": 0.6, "code": 0.4})
        policy.update(1, {"web": 1.6})  # {"web": 0.8, "code": 0.2}
    """
    return RulePolicy(weights, policy_options(method, options))
