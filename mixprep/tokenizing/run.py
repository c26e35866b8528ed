"""`mixprep tokenize` as a function: plan, make each input's part, drop the short rows, and commit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from mixprep.dataset.commit import DATASET, protect_inputs, publish_dataset
from mixprep.dataset.kinds import RowKind
from mixprep.dataset.manifest import read_manifest
from mixprep.dataset.shards import parse_shard, write_shard
from mixprep.dataset.summary import Summary
from mixprep.findings import FindingSummary, collected, report, warnings_in
from mixprep.inputs.finding import find_inputs
from mixprep.progress import log
from mixprep.remote.opening import summarize_output
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, one_pool, run_tasks
from mixprep.storage.build_key import Freshness, freshness
from mixprep.storage.cache import Lease, shares_disk_with_cache, sources_cache
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl, without_credentials
from mixprep.storage.output import Output, claim
from mixprep.tokenizing.assembling import assemble
from mixprep.tokenizing.convert import without_short_rows
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.parts import (
    Part,
    checked_bytes,
    copy_chunk,
    in_cache,
    in_output,
    make_parts,
    remember,
)
from mixprep.tokenizing.planning import TokenizePlan, make_plan
from mixprep.tokenizing.tasks import ChunkResult, Destination

# Starting a pool costs more than writing this many shards.
_FEW_SHARDS = 3


class TokenizeResult(Summary):
    changed: bool
    """False if the output was up to date."""
    warnings: list[str]
    """What the build warned of, also if it was an earlier one."""
    findings: list[FindingSummary]
    """Its warnings and notes, as data."""


def tokenize(
    inputs: PathOrUrl | Sequence[PathOrUrl],
    out: PathOrUrl,
    options: TokenizeOptions,
    run: RunOptions | None = None,
) -> TokenizeResult:
    """Builds the prepared dataset `out`, unless it is up to date, and returns its summary.

    Each input is a file, folder, glob, URL or Hub dataset, and may start with `SPLIT=`. Every row is stored
    or counted as dropped, and every column is read or listed as unread. The output appears whole or not at
    all, and is the same for any number of workers.

        summary = tokenize("chats.jsonl", "chats", TokenizeOptions(tokenizer="Qwen/Qwen3-0.6B"))
        summary["splits"]["train"]["tokens"], summary["columns"]["unread"]
    """
    typed = list(map(os.fsdecode, [inputs] if isinstance(inputs, str | os.PathLike) else inputs))
    run, home = run or RunOptions(), Folder.at(out)
    with one_pool(), collected() as findings:
        files = find_inputs(typed, exclude=options.exclude, sample=options.sample_files)
        plan = make_plan(files, options, run, typed=list(map(without_credentials, typed)))
        with claim(out) as output:
            changed = (
                freshness(output, DATASET, plan.key, overwrite=run.overwrite) is not Freshness.UP_TO_DATE
            )
            if changed:
                _build(plan, output, run)
            else:
                log.info(f"{home} is up to date")
        stored = read_manifest(home).findings
        report(*stored)
    return TokenizeResult(
        **summarize_output(home),
        changed=changed,
        warnings=warnings_in(stored),
        findings=[finding.summary() for finding in findings],
    )


def _build(plan: TokenizePlan, output: Output, run: RunOptions) -> None:
    protect_inputs(output, [scanned.file.location for scanned in plan.inputs])
    # The inputs are no part of this key, so a run that is given other files keeps the parts that it can use.
    staging = output.begin(plan.shared_key)
    final = [in_output(staging, key, position) for position, key in enumerate(plan.part_keys)]
    # The output will lack the short rows, so only the cache can keep them for a lower min_length.
    cached = bool(plan.options.min_length) and run.executor == "local" and shares_disk_with_cache(output.work)
    destinations = [in_cache(sources_cache(), key) for key in plan.part_keys] if cached else final
    leases = [Lease(each.staging.data) for each in destinations if cached]
    made = make_parts(plan, destinations, run)
    parts = _placed(made, final, _Placer(plan.kind, plan.options.min_length or 0), run)
    del leases
    manifest, files = assemble(plan, parts)
    publish_dataset(output, manifest, (plan.spec.files if plan.spec else {}) | files)
    if not plan.options.min_length:
        remember(plan, parts, output.target)


@dataclass(frozen=True)
class _Placer:
    """Gives a chunk's shard its place and name in the output, less its short rows."""

    kind: RowKind
    min_length: int

    def has_work(self, folder: Folder, chunk: ChunkResult, destination: Destination) -> bool:
        if chunk.shard is None:
            return False
        is_there = (
            folder == destination.staging.data and f"-{destination.label(chunk.chunk)}-" in chunk.shard.file
        )
        return chunk.shortest < self.min_length or not is_there

    def __call__(self, task: tuple[Folder, ChunkResult, Destination]) -> ChunkResult:
        folder, chunk, destination = task
        if chunk.shard is None or chunk.shortest >= self.min_length:
            return copy_chunk(folder, chunk, destination)
        outcome, rows = without_short_rows(
            chunk.outcome, parse_shard(checked_bytes(folder, chunk.shard)), self.min_length
        )
        label = destination.label(chunk.chunk)
        shard = write_shard(destination.staging.data, outcome.split, label, rows, self.kind) if rows else None
        return replace(chunk, outcome=outcome, shard=shard)


def _placed(
    parts: Sequence[Part], destinations: Sequence[Destination], placer: _Placer, run: RunOptions
) -> list[Part]:
    """The parts as the output holds them. Most were written there, and need nothing done."""
    every = [
        (Folder(part.folder), chunk, destination)
        for part, destination in zip(parts, destinations, strict=True)
        for chunk in part.chunks
    ]
    tasks = {number: task for number, task in enumerate(every) if placer.has_work(*task)}
    run = for_small_job(run) if len(tasks) <= _FEW_SHARDS else run
    done = dict(zip(tasks, run_tasks(placer, tasks.values(), run), strict=True)) if tasks else {}
    chunks = (done.get(number, chunk) for number, (_, chunk, _) in enumerate(every))
    return [replace(part, chunks=list(islice(chunks, len(part.chunks)))) for part in parts]
