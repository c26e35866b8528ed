"""The options that say how work is run."""

from dataclasses import dataclass
from typing import Literal

from mixprep.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How the work is run. None of this changes the output."""

    overwrite: bool = False
    """Build again, whatever the output folder holds. Files that mixprep didn't make stay."""
    workers: int | None = None
    """Processes to use. Default: one for each core, or for each CPU of the Ray cluster."""
    executor: Literal["local", "ray"] = "local"
    """Run on this machine, or as tasks on the Ray cluster that RAY_ADDRESS names."""

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise OptionError(f"workers is {self.workers}. Give 1 or more.")
        if self.executor not in ("local", "ray"):
            raise OptionError(f"executor is {self.executor!r}. Choose local or ray.")
