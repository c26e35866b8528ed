"""When and how a built-in policy learns from losses."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from mixprep.checks import check_choices, check_positive
from mixprep.errors import OptionError, suggest

Method = Literal["static", "ema", "exp3", "smoothed_mean", "smoothed_softmax", "validation"]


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
