"""Putting one local folder in the place of another."""

import ctypes
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

_AT_FDCWD, _EXCHANGE = -100, 2


def carry_over(old: Path, new: Path, names: Iterable[str]) -> None:
    """Gives `new` these files and the empty folders of `old`, which keeps them, so a crash loses none."""
    for parent, folders, files in os.walk(old):
        if not folders and not files:
            (new / Path(parent).relative_to(old)).mkdir(parents=True, exist_ok=True)
    for name in names:
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old / name, new / name, follow_symlinks=False)
        except OSError:
            shutil.copy2(old / name, new / name, follow_symlinks=False)


def flush(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def swap(new: Path, target: Path, aside: Path) -> None:
    """Moves `new` to `target`: in one step, or else by way of `aside`, from which `recover` returns."""
    if not target.exists():
        new.rename(target)
        return
    shutil.copymode(target, new)
    if not _exchange(new, target):
        target.rename(aside)
        new.rename(target)


def recover(target: Path, aside: Path) -> None:
    if aside.exists() and not target.exists():
        aside.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    library, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):
        return bool(library.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _EXCHANGE) == 0)
    return hasattr(library, "renamex_np") and bool(library.renamex_np(a, b, _EXCHANGE) == 0)
