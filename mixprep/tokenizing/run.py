"""`mixprep tokenize` as a function."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

from mixprep.dataset.commit import is_up_to_date, protect_inputs, publish_dataset
from mixprep.dataset.manifest import REJECTS, Input, Manifest, SplitInfo, Tally
from mixprep.encoding.fast import NotExact
from mixprep.hashing import digest
from mixprep.inputs.finding import find_inputs
from mixprep.progress import log
from mixprep.remote.opening import summarize_output
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, head_start
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl, is_url
from mixprep.storage.output import Output, claim
from mixprep.tokenizing.drop_checks import check_losses, rejects_file
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.planning import TokenizePlan, make_plan
from mixprep.tokenizing.tasks import ChunkResult, TokenizeJob, write_shards
from mixprep.version import __version__

# Less input than this is done before a pool would have started.
_SMALL_INPUT_BYTES = 2_000_000


def build(plan: TokenizePlan, out: PathOrUrl, run: RunOptions, *, wait: bool = False) -> bool:
    """Whether the dataset had to be built. `wait` waits for another run's lock."""
    with claim(out, wait=wait) as output:
        if is_up_to_date(output, plan.request, overwrite=run.overwrite):
            return False
        protect_inputs(output, [scanned.file.location for scanned in plan.inputs])
        if sum(s.size for s in plan.inputs) < _SMALL_INPUT_BYTES:
            run = for_small_job(run)
        names = [scanned.file.name for scanned in plan.inputs]
        staging = output.begin(digest([plan.request, names, __version__]))
        fast = plan.options.encoder == "auto"
        try:
            parts = write_shards(plan, staging, fast, run)
        except NotExact as reason:
            log.warning(f"using the reference encoder, which is slower: {reason}")
            fast = False
            # Records of its own, so that no shard of the fast encoder is kept.
            parts = write_shards(plan, replace(staging, records=staging.records / "reference"), fast, run)
        for scanned in plan.inputs:
            scanned.check_unchanged()
        _publish(plan, output, parts, fast)
    return True


def _publish(plan: TokenizePlan, output: Output, parts: list[ChunkResult], fast: bool) -> None:
    options, spec = plan.options, plan.spec
    by_split: dict[str, list[ChunkResult]] = {scanned.file.split: [] for scanned in plan.inputs}
    for part in parts:
        by_split.setdefault(part.split, []).append(part)
    splits = {
        name: SplitInfo([part.shard for part in found if part.shard], Tally.sum(part.tally for part in found))
        for name, found in by_split.items()
    }
    rejects = [reject for part in parts for reject in part.rejects]
    check_losses(splits, rejects, options.max_errors, output.target)
    if spec and spec.new_pad_id is not None:
        log.info(
            f"added {options.pad_token} as the pad token, id {spec.new_pad_id}: "
            "the model needs an embedding for it"
        )
    manifest = Manifest(
        command="tokenize",
        kind=plan.kind,
        request=plan.request,
        options={"inputs": plan.typed} | asdict(options),
        tokenizer=spec.info if spec else None,
        encoder=("fast" if fast else "reference") if spec else None,
        inputs=[
            Input(s.file.name, s.file.split, s.size, s.hash, s.layout.unit, s.file.revision)
            for s in plan.inputs
        ],
        splits=splits,
    )
    files = (spec.files if spec else {}) | ({REJECTS: rejects_file(rejects)} if rejects else {})
    publish_dataset(output, manifest, files)


def tokenize(
    inputs: PathOrUrl | Sequence[PathOrUrl],
    out: PathOrUrl,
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
    with head_start(run, size // options.shard_bytes, TokenizeJob.__module__):
        changed = build(make_plan(files, options, run, typed=recorded), out, run)
    if not changed:
        log.info(f"{out} is up to date")
    return summarize_output(home) | {"changed": changed}
