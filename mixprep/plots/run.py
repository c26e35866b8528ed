"""The `visualize` command."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from matplotlib import get_cachedir

from mixprep.checks import check_positive
from mixprep.dataset.commit import claim_inside
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.index_options import MOST_RANKS, check_limits
from mixprep.dataset.visuals import MARKER, VISUALS, PlotInfo, Visuals
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.inspecting.lengths import Lengths, read_lengths
from mixprep.plots.figure import Plot, plot_style
from mixprep.plots.indexes import index_plots
from mixprep.plots.lengths import length_plots
from mixprep.plots.mixture import mixture_plots, source_plots
from mixprep.plots.order import order_plots
from mixprep.plots.pairs import pair_plots
from mixprep.plots.report import REPORT, Picture, dataset_page, render_page
from mixprep.plots.weights import weights_plot
from mixprep.progress import log
from mixprep.records import digest, from_json, to_json
from mixprep.remote.opening import open_dataset
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl
from mixprep.storage.output import claim, listed_files
from mixprep.weighting.history import Entry, read_history

_LONGEST_ENTRY = 1 << 24


@dataclass(frozen=True)
class _PlotOptions:
    max_length: int | None
    world_size: int | None

    def __post_init__(self) -> None:
        check_positive(self, "max_length", "world_size")
        check_limits(self, {"world_size": MOST_RANKS})


class PlotEntry(TypedDict):
    file: str
    title: str
    caption: str


class VisualizeResult(TypedDict):
    out: str
    changed: bool
    files: list[str]
    plots: list[PlotEntry]
    lengths: dict[str, dict[str, Mapping[str, Any]]]
    """By split, then by column."""


def visualize(
    path: PathOrUrl,
    out: PathOrUrl | None = None,
    *,
    max_length: int | None = None,
    world_size: int | None = None,
    history: PathOrUrl | None = None,
) -> VisualizeResult:
    """Writes a dataset's plots and `report.html` to `out`, by default its folder `visuals`.

    The result lists the files, and has the figures of each length column. The files depend only on the data
    and these options. `path` may also be the file that `OnlineReader(history=...)` wrote.

        visualize("prepared", max_length=4096)["lengths"]["train"]["length"]["over_limit"]
    """
    options = _PlotOptions(max_length, world_size)
    place = Location.of(path)
    if history is None and not place.remote and place.path.is_file():
        dataset, entries = None, _lone_history(path)
        target = Folder.at(out or f"{place.path.with_suffix('')}-{VISUALS}")
    else:
        dataset, entries = open_dataset(path), read_history(history) if history else []
        if out is None and dataset.home.place.hub:
            raise OptionError(
                f"{dataset.home} is on the Hub, where plots can't be added. Give a folder with --out."
            )
        target = Folder.at(out) if out else dataset.home / VISUALS
    lengths = read_lengths(dataset, options.max_length) if dataset else []
    with plot_style():
        pictures = [Picture.of(plot) for plot in (_plots(dataset, lengths, options) if dataset else [])]
        pictures += [Picture.of(weights_plot(entries))] if entries else []
    page = dataset_page(pictures, dataset.manifest) if dataset else render_page(pictures, "A training run")
    files, changed = write_report(target, pictures, page, dataset, inside=not out)
    described: dict[str, dict[str, Mapping[str, Any]]] = {}
    for one in lengths:
        described.setdefault(one.split, {})[one.column] = one.describe()
    return {
        "out": str(target),
        "changed": changed,
        "files": files,
        "plots": [PlotEntry(file=plot.file, title=plot.title, caption=plot.caption) for plot in pictures],
        "lengths": described,
    }


def _plots(dataset: Dataset, lengths: Sequence[Lengths], options: _PlotOptions) -> Iterator[Plot]:
    yield from length_plots(lengths, dataset.kind)
    yield from pair_plots(dataset)
    if record := dataset.manifest.mixture:
        yield from mixture_plots(record, raw=not dataset.kind.has_tokens)
        yield from source_plots(dataset, record)
        yield from order_plots(dataset, record)
    yield from index_plots(dataset, options.world_size)


def _lone_history(path: PathOrUrl) -> list[Entry]:
    try:
        # A file given here is more often raw data, perhaps huge, so its start is tried first.
        with Location.of(path).path.open("rb") as file:
            from_json(file.readline(_LONGEST_ENTRY), Entry, str(path))
    except DataError as error:
        raise DataError(
            f"{path} is neither a prepared dataset nor a history of weights. "
            "If it holds raw rows, run `mixprep tokenize` on it and give the output folder."
        ) from error
    return read_history(path)


def _warn_of_fonts(pictures: Sequence[Picture]) -> None:
    if lacking := sorted(set().union(*(picture.lacking for picture in pictures))):
        log.warning(
            f"no installed font has {''.join(lacking[:10])}, so the plots show such characters as codes. "
            "The report's tables have the names. To draw them, install a font such as Noto Sans, "
            f"and delete matplotlib's font list in {get_cachedir()}."
        )


def write_report(
    target: Folder,
    pictures: Sequence[Picture],
    page: bytes,
    of: Dataset | None = None,
    *,
    inside: bool = False,
) -> tuple[list[str], bool]:
    """The files' names, and whether anything had to be written. Earlier plots go, and other files stay."""
    _warn_of_fonts(pictures)
    files = {picture.file: picture.png for picture in pictures} | {REPORT: page}
    names = list(files)
    plots = [PlotInfo(picture.file, picture.title, picture.caption) for picture in pictures]
    files[MARKER] = to_json(Visuals(identity=of.identity if of else None, files=names, plots=plots))
    if all(target.read(name) == data for name, data in files.items()):
        return names, False
    try:
        with claim_inside(of, VISUALS) if of and inside else claim(target.location) as output:
            output.begin(digest(list(files)))
            output.publish([], files, listed_files(target, MARKER))
    except PermissionError as error:
        raise MixprepError(
            f"can't write {target}: {error.strerror}. Give another folder with --out."
        ) from error
    return names, True
