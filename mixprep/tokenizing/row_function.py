"""`--map FILE.py:FUNCTION`: the user's own function of a row."""

import atexit
import datetime
import hashlib
import inspect
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, redirect_stdout
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from mixprep.errors import OptionError, suggest
from mixprep.findings import Option
from mixprep.inputs.rows import RawRows, Row, Unreadable, excerpt_of, without_filling
from mixprep.ragged import Ints
from mixprep.records import digest
from mixprep.running.tasks import command_key
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location
from mixprep.tokenizing.map_files import Modules, files_read

# A larger data file, such as a model, must be on every machine.
_MOST_CARRIED_BYTES = 16_000_000
_PLAIN_TYPES = (
    type(None),
    bool,
    int,
    float,
    bytes,
    Decimal,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)


@dataclass(frozen=True)
class MappedRows:
    batch: RawRows
    """Each row has the line of the one that it was made from. Those that raised are among the unreadable."""
    dropped_lines: Ints
    extra_rows: int
    """How many more rows the lists held than one each."""


@dataclass(frozen=True)
class RowFunction:
    """It carries its code and its smaller data files, so that it also runs on machines that lack them."""

    path: str
    name: str
    source: bytes
    folder: Path
    modules: tuple[tuple[str, bytes], ...] = ()
    """The sources of those that it imports from its folder, by their path there."""
    data_hashes: tuple[tuple[str, str], ...] = ()
    """For each file that it reads as it is loaded, the path that it opens, and a SHA-256."""
    data: tuple[tuple[str, bytes], ...] = ()
    """The content of the small ones in its folder, by their path there."""

    @staticmethod
    def load(reference: str) -> "RowFunction":
        """Runs the file of `FILE.py:FUNCTION`, so that a mistake in it is reported before any work."""
        return _load(reference, command_key())

    @property
    def identity(self) -> str:
        """By content, so that editing any of its files outdates its output and moving them does not."""
        sources = {
            name: hashlib.sha256(data).hexdigest() for name, data in (("", self.source), *self.modules)
        }
        return f"{self.name}, {digest([sources, sorted(sha for _, sha in self.data_hashes)])[:32]}"

    def __call__(self, batch: RawRows) -> MappedRows:
        (function, modules), rows, made_from, dropped, bad = _compiled(self), [], [], [], []
        nested = {name: kind for name in batch.names if (kind := batch.nested_type(name)) is not None}
        # Standard output is for the command's result.
        with redirect_stdout(sys.stderr), modules.importable():
            for position, (row, line) in enumerate(zip(batch.rows, batch.lines.tolist(), strict=True)):
                unfilled = {name: without_filling(row[name], kind, _Struct) for name, kind in nested.items()}
                try:
                    made = _as_rows(function(row | unfilled))
                except (Exception, SystemExit) as error:
                    bad.append(Unreadable(line, f"{self.name}() {self.describe(error)}", excerpt_of(row)))
                    continue
                rows += made
                made_from += [position] * len(made)
                if not made:
                    dropped.append(line)
        input_rows = np.array(made_from, np.int64)
        mapped = replace(
            batch,
            rows=rows,
            lines=batch.lines[input_rows],
            input_rows=input_rows,
            unreadable=batch.unreadable + bad,
            table=None,
        )
        extra_rows = len(rows) - (len(batch) - len(dropped) - len(bad))
        return MappedRows(mapped, np.array(dropped, np.int64), extra_rows)

    def describe(self, error: BaseException) -> str:
        if isinstance(error, _BadResult):
            return f"returned {error}"
        files = {self.path: self.path} | {
            str(self.folder / file): str(Path(self.path).parent / file) for file, _ in self.modules
        }
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        place = f" at {files[frames[-1].filename]}, line {frames[-1].lineno}" if frames else ""
        return f"raised {type(error).__name__}{place}: {str(error)[:500]}".removesuffix(": ")


_loaded: dict[RowFunction, tuple[Callable[[Row], Any], Modules]] = {}


@lru_cache(maxsize=16)
def _load(reference: str, command: object) -> RowFunction:
    """The file runs once for each `command`, however many sources name it."""
    path, _, name = reference.rpartition(":")
    file = Location.of(path).path.absolute()
    try:
        function = RowFunction(path, name, file.read_bytes(), file.parent)
    except OSError as error:
        raise OptionError(Option("map"), f" {path}: {error.strerror}. Give FILE.py:FUNCTION.") from error
    modules = Modules(file.parent, {}, reads_folder=True)
    modules.read_imports(function.source)
    with files_read(modules, path) as hashes:
        found = _run(replace(function, modules=tuple(modules.sources.items())), modules)
    modules.reads_folder = False
    beside = [
        each
        for each in (Path(name).resolve() for name in hashes)
        if each.is_relative_to(file.parent.resolve())
    ]
    small = [each for each in beside if each.stat().st_size <= _MOST_CARRIED_BYTES]
    function = replace(
        function,
        modules=tuple(sorted(modules.sources.items())),
        data_hashes=tuple(hashes.items()),
        data=tuple((str(each.relative_to(file.parent.resolve())), each.read_bytes()) for each in small),
    )
    _loaded[function] = found, modules
    return function


def _compiled(function: RowFunction) -> tuple[Callable[[Row], Any], Modules]:
    """In a worker, runs the file. If the data that it reads is not on this machine, it runs in a copy."""
    if function not in _loaded:
        with ExitStack() as stack:
            folder = function.folder
            if not all(Path(path).is_file() for path, _ in function.data_hashes):
                folder = Path(tempfile.mkdtemp(prefix="mixprep-map-"))
                atexit.register(shutil.rmtree, folder, ignore_errors=True)
                for name, data in function.data:
                    Folder.at(folder).write(name, [data])
                stack.enter_context(chdir(folder))
            modules = Modules(folder, dict(function.modules))
            _loaded[function] = _run(function, modules), modules
    return _loaded[function]


def _run(function: RowFunction, modules: Modules) -> Callable[[Row], Any]:
    module = ModuleType(f"mixprep_map_{hashlib.sha256(function.source).hexdigest()[:12]}")
    module.__file__ = str(modules.folder / Path(function.path).name)
    # Dataclasses, for one, look their module up by name.
    sys.modules[module.__name__] = module
    try:
        with redirect_stdout(sys.stderr), modules.importable():
            exec(compile(function.source, function.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise OptionError(Option("map"), f": loading {function.path} {function.describe(error)}") from error
    found = getattr(module, function.name, None)
    if not callable(found):
        names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise OptionError(
            Option("map"),
            f": {function.path} has no function {function.name!r}. {suggest(function.name, names)}",
        )
    return found  # type: ignore[no-any-return]


class _Struct(dict[str, Any]):
    """An object from Parquet or Arrow. Its null keys are left out, and still read as None."""

    def __missing__(self, key: str) -> None:
        return None


class _BadResult(Exception):
    """What the function returned, and what it should have."""


def _as_rows(result: Any) -> list[Row]:
    results = list(result) if isinstance(result, list | tuple | Iterator) else [result]
    rows = [row for row in results if row is not None]
    for row in rows:
        if not isinstance(row, Mapping):
            raise _BadResult(f"a {type(row).__name__}. Return a dict, None, or a list of dicts")
    return [_plain(row) for row in rows]


def _plain(value: Any) -> Any:
    """A copy with only the types that an input file can give, as the recipes expect."""
    if isinstance(value, str):
        try:
            return str(value) if value.isascii() else value.encode().decode()
        except UnicodeEncodeError:
            raise _BadResult("half of a surrogate pair, which is not text") from None
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, _PLAIN_TYPES):
        return value
    raise _BadResult(f"a {type(value).__name__} within a row. Use text, numbers, lists and dicts")
