"""Tables of numbers with a row for each run: from a CSV file, or from the states that trainers have saved."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any
from unicodedata import normalize

import numpy as np

from mixprep.errors import DataError
from mixprep.findings import note, warn
from mixprep.inputs.decoding import decode_text
from mixprep.inputs.formats.delimited import find_dialect
from mixprep.ragged import Array
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl

_STATE = "trainer_state.json"
_FINISHED = 0.95
"""A run's losses count if they were measured this far into training, compared with those of most runs."""
_MOST_NAMES = 10


@dataclass(frozen=True)
class RunTable:
    place: str
    runs: list[str]
    columns: list[str]
    values: Array
    """A matrix of [runs, columns]. NaN stands for a cell with no number."""

    def keeping(self, columns: Sequence[str]) -> "RunTable":
        at = [self.columns.index(name) for name in columns]
        return replace(self, columns=list(columns), values=self.values[:, at])

    def column(self, name: str) -> Array:
        return self.values[:, self.columns.index(name)]

    def without(self, columns: Collection[str], why: str) -> "RunTable":
        """Leaves out columns, and says so."""
        if columns:
            note("unused_columns", f"{self.place}: left out {listed(columns)}: {why}", count=len(columns))
        return self.keeping([name for name in self.columns if name not in columns])


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_NAMES:,} more" if len(every) > _MOST_NAMES else ""
    return ", ".join(map(repr, every[:_MOST_NAMES])) + more


def folder_and_name(path: PathOrUrl) -> tuple[Folder, str]:
    place = Location.of(path)
    parent, name = os.path.split(place.text if place.remote else place.path)
    return Folder.at(parent or "."), name


def read_table(path: PathOrUrl, *, sources: Collection[str] = (), runs: Collection[str] = ()) -> RunTable:
    """The numeric columns of a CSV or TSV file. Known `sources` and `runs` help to find the runs' names."""
    place = str(Location.of(path))
    header, rows, lines, delimiter = _read_cells(path, place)
    cells = list(zip(*rows, strict=True))
    numbers = [[_number(cell, delimiter) for cell in column] for column in cells]
    # A word among numbers, such as "crashed" or "#N/A", stands for no value.
    is_text = [
        sum(value is not None for value in column) < max(1, _words(own, column))
        for own, column in zip(cells, numbers, strict=True)
    ]

    naming: int | None = 0
    if header[0] in sources and not is_text[0]:
        naming = None
    elif re.fullmatch(r"|Unnamed: 0", header[0]):
        # pandas puts the rows' positions first, which say nothing about the runs.
        texts = [at for at, own in enumerate(cells) if is_text[at] and len(set(own)) == len(own)]
        naming = texts[0] if texts else 0
    elif not is_text[0] and any(value % 1 for value in numbers[0] if value is not None):
        naming = next((at for at in range(len(header)) if is_text[at]), None)
    if runs:
        matches = [len({_run_name(cell) for cell in own}.intersection(runs)) for own in cells]
        if 2 * matches[naming or 0] < max(matches) and is_text[best := matches.index(max(matches))]:
            naming = best
    names = [f"line {line}" for line in lines] if naming is None else list(map(_run_name, cells[naming]))
    if names.count("") > 1:
        raise DataError(f"{place}, line {lines[names.index('')]}: the run has no name in the first column.")

    others = [
        at for at, name in enumerate(header) if at != naming and not re.fullmatch(r"|Unnamed: \d+", name)
    ]
    columns = [header[at] for at in others]
    if twice := next((name for name in columns if columns.count(name) > 1), None):
        raise DataError(f"{place} has two columns named {twice!r}. Rename or remove one.")
    values = np.array([numbers[at] for at in others], float).reshape(len(others), len(rows)).T
    texts_left = [header[at] for at in others if is_text[at] and any(cells[at])]
    return RunTable(place, names, columns, values).without(texts_left, "text, not numbers")


def _read_cells(path: PathOrUrl, place: str) -> tuple[list[str], list[list[str]], list[int], str]:
    """The header, the rows with as many cells, their lines, and the delimiter."""
    folder, name = folder_and_name(path)
    data = None if not folder.remote and folder.path(name).is_dir() else folder.read(name)
    if data is None:
        raise DataError(f"there is no file {place}. Give a CSV file with a row for each run.")
    text = decode_text(data, place)
    dialect = find_dialect(text, set())
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=dialect.delimiter, skipinitialspace=True)
    try:
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{place}, line {reader.line_num}: this is no CSV table ({error}).") from error
    # A title has one cell. A header that is repeated comes from files that were joined.
    records = [(line, cells) for line, cells in records if any(cells)]
    start = next((at for at, (_, cells) in enumerate(records) if any(cells[1:])), len(records))
    # A row that names groups of columns leaves gaps, and the row below it has no number.
    if len(top := [cells for _, cells in records[start : start + 2]]) == 2:
        is_names = all(cell and _number(cell, dialect.delimiter) is None for cell in top[1][1:])
        start += is_names and sum(map(bool, top[0])) < sum(map(bool, top[1]))
    header = records[start][1] if records[start:] else []
    records = [(line, cells) for line, cells in records[start:] if cells != header]
    if not records:
        raise DataError(
            f"{place} holds no table. It needs a header, and a row for each run with its name first."
        )
    if all(_number(cell, dialect.delimiter) is not None for cell in header[1:]) and "." in "".join(
        header[1:]
    ):
        raise DataError(f"{place} starts with numbers. Add a first line with the columns' names.")
    for line, cells in records:
        if any(cells[len(header) :]):
            raise DataError(f"{place}, line {line}: it has {len(cells)} cells, and the header {len(header)}.")
    rows = [(cells + [""] * len(header))[: len(header)] for _, cells in records]
    return header, rows, [line for line, _ in records], dialect.delimiter


def _number(cell: str, delimiter: str) -> float | None:
    """Where commas don't part the cells, spreadsheets write them for decimal points."""
    text = normalize("NFKC", cell if delimiter == "," else cell.replace(",", "."))
    try:
        return None if "_" in text else float(text.removesuffix("%"))
    except ValueError:
        return None


def _words(cells: Sequence[str], numbers: Sequence[float | None]) -> int:
    return sum(bool(cell) and number is None for cell, number in zip(cells, numbers, strict=True))


def _run_name(cell: str) -> str:
    """A spreadsheet may have turned 007 into 7, and pandas into 7.0."""
    found = re.fullmatch(r"0*(\d+)(\.0)?", cell)
    return found[1] if found else normalize("NFC", cell)


def read_losses(path: PathOrUrl, runs: Collection[str]) -> RunTable:
    """From a CSV file, or from a folder with a subfolder for each run."""
    place = Location.of(path)
    if place.path.is_dir() if not place.remote else not place.text.lower().endswith((".csv", ".tsv", ".txt")):
        return _read_trainer_states(Folder.at(path))
    return read_table(path, runs=runs)


def _read_trainer_states(folder: Folder) -> RunTable:
    """Each run's latest evaluation, from its own state or from that of a checkpoint."""
    latest: dict[str, tuple[int, float, dict[str, float]]] = {}
    for name in sorted(folder.sizes()):
        if name.endswith(f"/{_STATE}"):
            run = _run_name(name.partition("/")[0])
            try:
                found = _last_evaluation(json.loads(folder.read(name) or b""))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                warn("damaged_state", f"left out {folder}/{name}, which is damaged ({error!r})")
                continue
            if found and found[0] >= latest.get(run, found)[0]:
                latest[run] = found
    if not latest:
        raise DataError(
            f"{folder} has no RUN/{_STATE} with an eval_loss. After training each run, call "
            "trainer.evaluate() and then trainer.save_state()."
        )
    usual = median(progress for _, progress, _ in latest.values())
    early = [run for run, (_, progress, _) in latest.items() if progress < _FINISHED * usual]
    if early:
        warn("stopped_early", f"{listed(early)} stopped early, so their losses don't count", count=len(early))
    losses = {run: {} if run in early else found for run, (_, _, found) in latest.items()}
    tasks = list(dict.fromkeys(task for found in losses.values() for task in found))
    values = [[found.get(task, math.nan) for task in tasks] for found in losses.values()]
    return RunTable(str(folder), list(losses), tasks, np.array(values, float))


def _last_evaluation(state: Mapping[str, Any]) -> tuple[int, float, dict[str, float]] | None:
    """Its step, how far into training that is, and its losses: by source, or else the one in all."""
    by_step: dict[int, dict[str, float]] = {}
    for entry in state["log_history"]:
        for key, value in entry.items():
            if found := re.fullmatch(r"eval_(?:(.+)_)?loss", key):
                loss = math.nan if value is None else float(value)
                by_step.setdefault(entry.get("step", 0), {})[found[1] or key] = loss
    if not by_step:
        return None
    step, losses = max(by_step), by_step[max(by_step)]
    by_source = {task: loss for task, loss in losses.items() if task != "eval_loss"}
    return step, step / (state.get("max_steps") or 1), by_source or losses
