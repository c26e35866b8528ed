"""What `sweep` and `fit` return, and `--json` prints."""

from typing import Any, NotRequired, TypedDict

from mixprep.dataset.mixture import Unit
from mixprep.findings import FindingSummary


class SweptRun(TypedDict):
    name: str
    weights: dict[str, float]
    shares: dict[str, float]
    """What whole rows have made of the weights."""
    changed: bool


class SweepResult(TypedDict):
    path: str
    changed: bool
    unit: Unit
    total: int
    full_total: int
    """The size of the real mixture's main part."""
    sources: dict[str, dict[str, float]]
    """Each source's share in the config, as `start`, and its `cap`."""
    runs: list[SweptRun]
    index: dict[str, Any]
    """The runs' `index`, as in a config."""
    warnings: list[str]
    findings: list[FindingSummary]


class SourceFit(TypedDict):
    start: float
    cap: float
    effect: float
    """On the mean loss, as in `TaskFit`."""
    low: NotRequired[float]
    high: NotRequired[float]
    """Four in five proposals from resampled runs lie between `low` and `high`."""


class TaskFit(TypedDict):
    model: str
    """The model with the largest weight in `blend`."""
    blend: dict[str, float]
    spearman: float
    """The rank correlation of `predicted` and `measured`."""
    weight: float
    higher_is_better: bool
    effects: dict[str, float]
    """For each source, how the task's value changes if that source takes over 5% of the starting mixture."""
    measured: list[float | None]
    """In the order of the result's `runs`."""
    predicted: list[float | None]
    """Each by a fit that did not see that run."""


class RunFit(TypedDict):
    name: str
    measured: float
    predicted: float
    """The mean loss, by a fit that did not see this run."""


class FitResult(TypedDict):
    weights: dict[str, float] | None
    """The proposal, or None if the fit is too poor."""
    spearman: float
    """Of the mean loss, on held-out runs."""
    sources: dict[str, SourceFit]
    tasks: dict[str, TaskFit]
    runs: list[RunFit]
    left_out: dict[str, str]
    """For each run that was not used, the code of the finding that says why."""
    expected_loss: NotRequired[dict[str, float]]
    """The mean loss that the fit expects of the `start` and of the `proposal`."""
    predictions: NotRequired[list[float]]
    plots: NotRequired[list[str]]
    out: NotRequired[str]
    warnings: NotRequired[list[str]]
    findings: NotRequired[list[FindingSummary]]
