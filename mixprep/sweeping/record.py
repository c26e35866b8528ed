"""What a sweep's folder says about itself, beside its runs."""

from dataclasses import dataclass

from mixprep.dataset.mixture import Unit
from mixprep.records import FORMAT_VERSION, Json, from_json
from mixprep.storage.folder import Folder

RECORD, WEIGHTS = "sweep.json", "weights.csv"


@dataclass(frozen=True)
class SweptSource:
    entry: str
    """Its entry in the config, which has another name if it is expanded."""
    share: float
    """What the config gives it."""
    cap: float
    """The largest share that its `max_epochs` allows at the real total."""


@dataclass(frozen=True, kw_only=True)
class SweepRecord:
    format_version: int = FORMAT_VERSION
    config: Json
    """The config of the real mixture, with no amounts for its main sources."""
    base: str
    """The way from the sweep's folder to that in which the config's paths start."""
    unit: Unit
    full_total: int
    sources: dict[str, SweptSource]
    runs: int
    options: Json
    """Those of `sweep` that all its runs must share."""


def read_record(folder: Folder) -> SweepRecord | None:
    data = folder.read(RECORD)
    return None if data is None else from_json(data, SweepRecord, f"{folder}/{RECORD}")
