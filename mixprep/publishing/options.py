import re
from dataclasses import dataclass

from mixprep.checks import check_positive
from mixprep.errors import OptionError
from mixprep.exporting.options import SHARD_BYTES


@dataclass(frozen=True, kw_only=True)
class PushOptions:
    public: bool = False
    """Make a new repository public, or allow a push to one that is."""
    dry_run: bool = False
    """Write the card and list the files. This needs no login and sends nothing."""
    timestamp: bool = False
    """Append the date and time, in UTC, to the repository's name."""
    revision: str | None = None
    """The branch to push to, made if it is new, or a pull request such as refs/pr/3. Default: main."""
    create_pr: bool = False
    """Open a pull request, and leave the branch as it is."""
    config_name: str | None = None
    """Push as this config, beside the repository's others."""
    license: str | None = None
    """The licence to state in the card, as a Hub id such as apache-2.0. None is ever guessed."""
    no_plots: bool = False
    """Leave out the plots."""
    shard_bytes: int = SHARD_BYTES["parquet"]
    """How much of the dataset goes into one Parquet file."""
    workers: int | None = None
    """Processes that write Parquet. Default: one for each core."""

    def __post_init__(self) -> None:
        check_positive(self, "shard_bytes", "workers")
        if self.license is not None and not re.fullmatch(r"[\w.+-]+", self.license, re.ASCII):
            raise OptionError(f"license is {self.license!r}. Give a Hub id, such as mit, cc-by-4.0 or other.")
