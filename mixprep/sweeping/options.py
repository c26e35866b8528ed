"""The options of `sweep` and `fit`."""

from dataclasses import dataclass

from mixprep.checks import check_lists, check_positive, check_whole, paths_to_text
from mixprep.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """What `sweep` takes besides the config."""

    total: int
    """The size of each run, in the config's `unit`."""
    runs: int | None = None
    """How many mixtures to make. A larger number adds runs to a sweep. Default: the fewest that a fit should
    have, 3 for each source and 3 more. The first run has the config's own weights."""
    seed: int = 0
    """Decides the runs' weights."""
    index: tuple[str, ...] = ()
    """KEY=VALUE for each key of the config's `index` that differs in the runs, such as batch_size=8."""

    def __post_init__(self) -> None:
        check_whole(self, "total", "seed")
        check_positive(self, "total", "runs")
        check_lists(self, "index")


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """What `fit` takes besides the two tables. A task or a source is given by its name, or by a glob."""

    tasks: tuple[str, ...] = ()
    """The tasks to fit, each as NAME or NAME=WEIGHT. Default: all, with equal weights."""
    higher_is_better: tuple[str, ...] = ()
    """The tasks that are scores. They count in the mean loss with a minus sign."""
    predict: str | None = None
    """A CSV file of other weights. The mean loss of each row is predicted."""
    plots: str | None = None
    """A folder for pictures of the fit, and a report with their numbers."""
    sweep: str | None = None
    """The folder of the sweep, which has the starting weights and the caps. Default: that of WEIGHTS."""
    max_share: tuple[str, ...] = ()
    """SOURCE=SHARE for each source that may have no more than that, such as code=20%."""
    kl: float = 0.05
    """How strongly the proposal is held near the starting weights: the factor of its KL divergence."""

    def __post_init__(self) -> None:
        paths_to_text(self)
        check_lists(self, "tasks", "higher_is_better", "max_share")
        if not 0 <= self.kl < float("inf"):
            raise OptionError(f"kl is {self.kl}. Give 0 or more, such as 0.05.")
