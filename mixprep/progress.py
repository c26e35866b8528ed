"""Notes, warnings and progress. The library only announces them; the CLI decides how they look."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

log = logging.getLogger("mixprep")

Advance = Callable[[int], None]
ProgressDisplay = Callable[[str, int | None, str], AbstractContextManager[Advance]]

display: ProgressDisplay | None = None


def track(what: str, total: int | None, unit: str = "rows") -> AbstractContextManager[Advance]:
    """A function to call with each finished amount. `unit` is `bytes` or any plural noun."""
    return display(what, total, unit) if display else nullcontext(lambda amount: None)


def human_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
