"""The code and the data that a `map` file brings with it: the modules beside it, and the files that it opens.

They are found once, by running the file. They then travel with the function, so that they are in its build
key, and so that it runs on machines that lack them.
"""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from mixprep.storage.checksums import sha256_of

_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", sys.prefix, sys.base_prefix)


class Modules:
    """An importer for the modules of one folder, from their sources, so that no stale bytecode is run.

    They are in `sys.modules` only within `importable`. So two `map` files may each have a `helpers.py`.
    """

    def __init__(self, folder: Path, sources: dict[str, bytes], *, reads_folder: bool = False) -> None:
        """`sources` are by their path in `folder`. If it `reads_folder`, they gain each imported file."""
        self.folder, self.sources, self.reads_folder = folder, sources, reads_folder
        self._loaded: dict[str, ModuleType] = {}

    def read_imports(self, source: bytes, package: Sequence[str] = ()) -> None:
        """Reads all that `source` could import from the folder, even in a function that has yet to run."""
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    start = list[str]()
                    if isinstance(node, ast.ImportFrom):
                        start += package[: len(package) - node.level + 1] if node.level else []
                        start += node.module.split(".") if node.module else []
                    for parts in (start + alias.name.split(".") for alias in node.names):
                        for end in range(len(parts)):
                            self._file_of(".".join(parts[: end + 1]))

    def _file_of(self, name: str) -> str | None:
        if (top := name.partition(".")[0]) == "mixprep" or top in sys.stdlib_module_names:
            return None
        path = name.replace(".", "/")
        for file in (f"{path}/__init__.py", f"{path}.py"):
            if self.reads_folder and file not in self.sources and (self.folder / file).is_file():
                self.sources[file] = (self.folder / file).read_bytes()
                self.read_imports(self.sources[file], file.split("/")[:-1])
            if file in self.sources:
                return file
        return None

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        file, path = self._file_of(name), name.replace(".", "/")
        # A folder with no `__init__.py` is a package too.
        is_package = any(each.startswith(f"{path}/") for each in self.sources)
        if file is None and not is_package:
            return None
        spec = ModuleSpec(name, self, origin=file and str(self.folder / file), is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = file is not None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := self._file_of(module.__name__):
            exec(compile(self.sources[file], self.folder / file, "exec"), vars(module))

    @contextmanager
    def importable(self) -> Iterator[None]:
        hidden = self._take_namesakes()
        sys.modules.update(self._loaded)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._loaded = self._take_namesakes()
            sys.modules.update(hidden)

    def _take_namesakes(self) -> dict[str, ModuleType]:
        tops = {file.partition("/")[0].removesuffix(".py") for file in self.sources}
        names = [name for name in list(sys.modules) if name.partition(".")[0] in tops] if tops else []
        return {name: sys.modules.pop(name) for name in names}


_recording: ContextVar[tuple[Modules, str, list[str]] | None] = ContextVar("recording", default=None)


@contextmanager
def files_read(modules: Modules, main: str) -> Iterator[dict[str, str]]:
    """Gains, as the block ends, the SHA-256 of each file that `main` or `modules` have read in it."""
    _listen()
    paths, hashes = list[str](), dict[str, str]()
    token = _recording.set((modules, main, paths))
    try:
        yield hashes
    finally:
        _recording.reset(token)
    for path in dict.fromkeys(paths):
        if _is_data(Path(path).absolute(), modules.folder):
            hashes[path] = sha256_of(Path(path))


def _is_data(path: Path, folder: Path) -> bool:
    """Libraries read their own files, settings and caches, which change for reasons of their own."""
    is_beside = path.is_relative_to(folder)
    parts = (path.relative_to(folder) if is_beside else path).parts[:-1]
    if "site-packages" in parts or any(part.startswith(".") and part != ".." for part in parts):
        return False
    return path.is_file() and (is_beside or not any(map(path.is_relative_to, _SYSTEM_FOLDERS)))


@cache
def _listen() -> None:
    """An audit hook can't be removed, so there is one, which does nothing outside `files_read`."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (recording := _recording.get()):
            (modules, main, paths), (path, _, flags) = recording, arguments
            is_read = not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR)
            if is_read and _is_asked_for(sys._getframe(), modules, main):
                paths.append(os.fsdecode(path))

    sys.addaudithook(hook)


def _is_asked_for(frame: FrameType | None, modules: Modules, main: str) -> bool:
    """Whether the user's code makes this call, and not a library while it is first imported."""
    own = {main, *(str(modules.folder / file) for file in modules.sources)}
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        if frame.f_code.co_filename in own:
            return True
        frame = frame.f_back
    return False
