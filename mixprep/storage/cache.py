"""The folder in which tokenizers, downloads and tokenized sources are kept."""

import os
import shutil
from pathlib import Path

from mixprep.errors import MixprepError
from mixprep.progress import human_bytes, log


def cache_home() -> Path:
    """Where tokenizers, downloads and tokenized sources are kept."""
    if chosen := os.environ.get("MIXPREP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mixprep"


def announce_room(what: str, needed: int, folder: Path, fix: str) -> None:
    """Says how much disk `what` takes, and refuses if there is too little."""
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    message = f"{what} takes {human_bytes(needed)} of disk in {folder} ({human_bytes(free)} free)"
    if needed > free:
        raise MixprepError(f"{message}. {fix}")
    # A warning, so that a training script with no logging set up shows it too.
    log.warning(message)
