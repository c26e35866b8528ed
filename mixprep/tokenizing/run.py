"""`mixprep tokenize` as a function: plan, write the shards, check the losses, and commit."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from os import PathLike

import msgspec
import numpy as np
import pyarrow as pa

from mixprep.dataset.commit import DATASET, protect_inputs, publish_dataset
from mixprep.dataset.ledger import entries, ledger_files
from mixprep.dataset.manifest import REJECTS, Manifest, SplitInfo, read_manifest
from mixprep.dataset.provenance import Input, Tally
from mixprep.dataset.shards import unpack_numbers
from mixprep.dataset.summary import Summary
from mixprep.encoding.encoder import fast_encoder_repays
from mixprep.encoding.fast import NotExact
from mixprep.errors import MixprepError
from mixprep.inputs.finding import find_inputs
from mixprep.progress import log
from mixprep.records import digest
from mixprep.remote.opening import summarize_output
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, one_pool
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl, without_credentials
from mixprep.storage.output import Output, StagingDir, claim
from mixprep.storage.up_to_date import is_up_to_date
from mixprep.tokenizing.drop_checks import check_losses, run_warnings
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.outcome import Reject, column_use, merged_notices
from mixprep.tokenizing.planning import TokenizePlan, make_plan
from mixprep.tokenizing.tasks import ChunkResult, write_shards
from mixprep.version import __version__

# Less input than this is done before a pool would have started.
_SMALL_INPUT_BYTES = 2_000_000


class TokenizeResult(Summary):
    changed: bool
    """False if the output was up to date."""
    warnings: list[str]
    """What the build warned of, also if it was an earlier one."""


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
    typed = [str(text) for text in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    run, home = run or RunOptions(), Folder.at(out)
    recorded = [without_credentials(text) for text in typed]
    with one_pool():
        changed = build(make_plan(find_inputs(typed), options, run, typed=recorded), out, run)
    warnings = read_manifest(home).warnings
    if not changed:
        log.info(f"{home} is up to date")
        for warning in warnings:
            log.warning(warning)
    return TokenizeResult(**summarize_output(home), changed=changed, warnings=warnings)


def build(
    plan: TokenizePlan,
    out: PathOrUrl,
    run: RunOptions,
    *,
    wait: bool = False,
    tokenizer_files: bool = True,
    other_bytes: int = 0,
) -> bool:
    """Whether the dataset had to be built. Only a build logs the warnings, which the manifest keeps.

    `wait` waits for another run's lock. A cache leaves out the `tokenizer_files`, which its entries share.
    `other_bytes` is the command's other input for this tokenizer, which helps to repay the fast encoder.
    """
    with claim(out, wait=wait) as output:
        if is_up_to_date(output, DATASET, plan.request, overwrite=run.overwrite, file_names=plan.file_names):
            return False
        protect_inputs(output, [scanned.file.location for scanned in plan.inputs])
        if plan.unpacked_bytes < _SMALL_INPUT_BYTES:
            run = for_small_job(run)
        names = [scanned.file.name for scanned in plan.inputs]
        staging = output.begin(digest([plan.cache_key, names, __version__]))
        size = plan.unpacked_bytes + other_bytes
        fast = plan.options.encoder == "auto" and (plan.spec is None or fast_encoder_repays(plan.spec, size))
        try:
            results = write_shards(plan, staging, fast, run)
        except NotExact as reason:
            log.warning(f"using the reference encoder, which is slower: {reason}")
            # Records of its own, so that no shard of the fast encoder is kept.
            fast, staging = False, replace(staging, records=staging.records / "reference")
            results = write_shards(plan, staging, fast, run)
        for scanned in plan.inputs:
            scanned.check_unchanged()
        _publish(plan, output, staging, results, fast, tokenizer_files)
    return True


def _publish(
    plan: TokenizePlan,
    output: Output,
    staging: StagingDir,
    results: list[ChunkResult],
    fast: bool,
    tokenizer_files: bool,
) -> None:
    spec, splits, outcomes = plan.spec, _splits(plan, results), [result.outcome for result in results]
    check_losses(plan, splits, outcomes)
    manifest = Manifest(
        command="tokenize",
        kind=plan.kind,
        request=plan.request,
        options={"inputs": plan.typed} | asdict(plan.options),
        tokenizer=spec.info if spec else None,
        encoder=("fast" if fast else "reference") if spec else None,
        inputs=[
            Input(s.file.name, s.file.split, s.size, s.hash, s.layout.unit, s.file.revision)
            for s in plan.inputs
        ],
        columns=column_use(outcomes, plan.setup.where) if spec else None,
        warnings=list(run_warnings(plan.setup, splits, outcomes)),
        splits=splits,
    )
    _log_notes(plan, results)
    for warning in manifest.warnings:
        log.warning(warning)
    rejects = [_read_rejects(staging, result) for result in results]
    files = ledger_files(_ledger(plan, results, rejects))
    if any(rejects):
        files[REJECTS] = b"".join(rejects)
    publish_dataset(output, manifest, (spec.files if spec and tokenizer_files else {}) | files)


def _splits(plan: TokenizePlan, results: Sequence[ChunkResult]) -> dict[str, SplitInfo]:
    by_split: dict[str, list[ChunkResult]] = {scanned.file.split: [] for scanned in plan.inputs}
    for result in results:
        by_split.setdefault(result.outcome.split, []).append(result)
    splits = {
        name: SplitInfo([r.shard for r in found if r.shard], Tally.sum(r.outcome.tally for r in found))
        for name, found in by_split.items()
    }
    # A recipe may send all of an input's rows to another split, as `comparisons` does with news.
    left = {plan.inputs[result.input].file.split for result in results if result.outcome.tally.rows_read}
    return {name: split for name, split in splits.items() if split.tally != Tally() or name not in left}


def _log_notes(plan: TokenizePlan, results: Sequence[ChunkResult]) -> None:
    for notice in merged_notices(result.outcome for result in results):
        if notice.level == "note":
            log.info(str(notice))
    for split in sorted({result.outcome.split for result in results if not result.filtered}):
        log.info(f"split {split} lacks a column that where needs, so it is kept whole")
    if plan.spec and plan.spec.pad_note:
        log.info(plan.spec.pad_note)


def _read_rejects(staging: StagingDir, result: ChunkResult) -> bytes:
    if result.rejects_file is None:
        return b""
    data = staging.records.read(result.rejects_file)
    if data is None:
        raise MixprepError(
            f"{staging.records}/{result.rejects_file} is gone. Remove that folder, and run again."
        )
    return data


def _ledger(
    plan: TokenizePlan, results: Sequence[ChunkResult], rejects: Sequence[bytes]
) -> Iterator[pa.RecordBatch]:
    """A batch for each chunk and reason."""
    for result, listed in zip(results, rejects, strict=True):
        lines = {reason: unpack_numbers(packed) for reason, packed in result.outcome.dropped_lines.items()}
        details = {}
        if listed:
            bad = msgspec.json.Decoder(Reject).decode_lines(listed)
            lines["bad_row"] = np.array([reject.line for reject in bad])
            details["bad_row"] = [f"{r.field}: {r.reason}" if r.field else r.reason for r in bad]
        split, file = result.outcome.split, plan.inputs[result.input].file.name
        for reason in lines:
            yield entries(
                split=split, file=file, line=lines[reason], reason=reason, detail=details.get(reason, "")
            )
