"""`--map FILE.py:FUNCTION`: the user's own function of a row."""

import datetime
import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from mixprep.errors import OptionError, suggest
from mixprep.inputs.rows import RawRows, Row, Unreadable, excerpt_of, without_filling
from mixprep.ragged import Ints
from mixprep.storage.location import Location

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
    """It carries the file's content, so that it also runs on machines that lack the file."""

    path: str
    name: str
    source: bytes

    @staticmethod
    def load(reference: str) -> "RowFunction":
        """Runs the file of `FILE.py:FUNCTION`, so that a mistake in it is reported before any work."""
        path, _, name = reference.rpartition(":")
        try:
            loaded = RowFunction(path, name, Location.of(path).path.read_bytes())
        except OSError as error:
            raise OptionError(f"map {path}: {error.strerror}. Give FILE.py:FUNCTION.") from error
        _compiled(loaded)
        return loaded

    @property
    def identity(self) -> str:
        """By content, so that editing the file outdates its output and moving it does not."""
        return f"{self.name}, {hashlib.sha256(self.source).hexdigest()[:32]}"

    def __call__(self, batch: RawRows) -> MappedRows:
        function, rows, made_from, dropped, bad = _compiled(self), [], [], [], []
        nested = {name: kind for name in batch.names if (kind := batch.nested_type(name)) is not None}
        # Standard output is for the command's result.
        with redirect_stdout(sys.stderr):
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
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
        place = f" at {self.path}, line {frames[-1].lineno}" if frames else ""
        return f"raised {type(error).__name__}{place}: {str(error)[:500]}".removesuffix(": ")


@cache
def _compiled(function: RowFunction) -> Callable[[Row], Any]:
    module = ModuleType(f"mixprep_map_{hashlib.sha256(function.source).hexdigest()[:12]}")
    module.__file__ = str(Location.of(function.path).path.absolute())
    # Dataclasses, for one, look their module up by name.
    sys.modules[module.__name__] = module
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(function.source, function.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise OptionError(f"map: loading {function.path} {function.describe(error)}") from error
    found = getattr(module, function.name, None)
    if not callable(found):
        names = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise OptionError(
            f"map: {function.path} has no function {function.name!r}. {suggest(function.name, names)}"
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
