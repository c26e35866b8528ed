"""`mixprep tokenize` as a function."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from mixprep.progress import log
from mixprep.running.options import RunOptions
from mixprep.running.tasks import head_start
from mixprep.sources.finding import find_inputs
from mixprep.store.folder import Folder, Location, is_url
from mixprep.store.summary import summarize_output
from mixprep.tokenizing.build import build
from mixprep.tokenizing.job import Job
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.plan import make_plan


def tokenize(
    inputs: Location | Sequence[Location],
    out: Location,
    options: TokenizeOptions,
    run: RunOptions | None = None,
) -> dict[str, Any]:
    """Builds the prepared dataset `out`, unless it is up to date, and returns its summary.

    Each input is a file, folder, glob, URL or Hub dataset, and may start with `SPLIT=`.
    """
    typed = [str(text) for text in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    run, home = run or RunOptions(), Folder.at(out)
    recorded = [re.sub(r"(?<=://)[^/]*@|\?.*", "", text) if "://" in text else text for text in typed]
    files = find_inputs(typed)
    paths = [Path(file.location) for file in files if not is_url(file.location)]
    size = sum(path.stat().st_size for path in paths if path.is_file())
    with head_start(run, size // options.shard_bytes, Job.__module__):
        changed = build(make_plan(files, options, run, typed=recorded), out, run)
    if not changed:
        log.info(f"{out} is up to date")
    return summarize_output(home) | {"changed": changed}
