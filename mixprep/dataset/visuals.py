"""`visuals.json`: which files of a folder are plots, and of which dataset."""

from dataclasses import dataclass

from mixprep.records import FORMAT_VERSION, from_json
from mixprep.storage.folder import Folder, check_inside

VISUALS = "visuals"
MARKER = "visuals.json"


@dataclass(frozen=True)
class PlotInfo:
    file: str
    title: str
    caption: str


@dataclass(frozen=True, kw_only=True)
class Visuals:
    format_version: int = FORMAT_VERSION
    identity: str | None
    """Of the dataset that was plotted, or None for a history of weights alone."""
    files: list[str]
    plots: list[PlotInfo]


def read_visuals(folder: Folder) -> Visuals | None:
    data = folder.read(MARKER)
    if data is None:
        return None
    visuals = from_json(data, Visuals, f"{folder}/{MARKER}")
    for name in [*visuals.files, *(plot.file for plot in visuals.plots)]:
        check_inside(name)
    return visuals
