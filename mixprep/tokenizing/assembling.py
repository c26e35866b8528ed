"""From the parts of a run to a dataset's manifest, its ledger and its list of bad rows."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import pyarrow as pa

from mixprep.dataset.ledger import entries, ledger_files
from mixprep.dataset.manifest import REJECTS, ColumnUse, Manifest, SplitInfo
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import unpack_numbers
from mixprep.findings import Finding, worded
from mixprep.tokenizing.drop_checks import check_losses, findings_of_run
from mixprep.tokenizing.outcome import Outcome, column_use
from mixprep.tokenizing.parts import Part
from mixprep.tokenizing.planning import TokenizePlan


def assemble(plan: TokenizePlan, parts: Sequence[Part]) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the files that account for dropped rows. It fails if too many rows were lost."""
    spec, splits = plan.spec, _splits(plan, parts)
    chunks = [chunk for part in parts for chunk in part.chunks]
    outcomes = [chunk.outcome for chunk in chunks]
    check_losses(plan, splits, outcomes)
    manifest = Manifest(
        command="tokenize",
        kind=plan.kind.name,
        build_key=plan.key,
        options={"inputs": plan.typed} | asdict(plan.options),
        tokenizer=spec.info if spec else None,
        encoder=("fast" if any(chunk.fast for chunk in chunks) else "reference") if spec else None,
        inputs=plan.recorded_inputs,
        columns=column_use(outcomes, plan.setup.where) if spec else ColumnUse(),
        findings=[*_whole_splits(parts), *findings_of_run(plan.setup, splits, outcomes)],
        splits=splits,
    )
    files = ledger_files(batch for outcome in outcomes for batch in _ledger(outcome))
    if rejects := b"".join(reject.as_line() for outcome in outcomes for reject in outcome.rejects()):
        files[REJECTS] = rejects
    return manifest, files


def _splits(plan: TokenizePlan, parts: Sequence[Part]) -> dict[str, SplitInfo]:
    splits = {scanned.file.split: SplitInfo([], Tally()) for scanned in plan.inputs}
    tallies: dict[str, list[Tally]] = {}
    had_rows = set()
    for position, part in enumerate(parts):
        for chunk in part.chunks:
            name, tally = chunk.outcome.split, chunk.outcome.tally
            shards = splits.setdefault(name, SplitInfo([], Tally())).shards
            shards += [replace(chunk.shard, input=position)] if chunk.shard else []
            tallies.setdefault(name, []).append(tally)
            if tally.rows_read:
                had_rows.add(plan.inputs[position].file.split)
    splits = {name: replace(split, tally=Tally.sum(tallies.get(name, ()))) for name, split in splits.items()}
    # A recipe may send all of an input's rows to another split, as `comparisons` does with news.
    return {name: split for name, split in splits.items() if split.tally != Tally() or name not in had_rows}


def _whole_splits(parts: Sequence[Part]) -> Iterator[Finding]:
    names = {chunk.outcome.split for part in parts if not part.variant.filtered for chunk in part.chunks}
    for name in sorted(names):
        words = (f"split {name} lacks a column that where needs, so it is kept whole",)
        yield Finding("split_kept_whole", words, "note")


def _ledger(outcome: Outcome) -> Iterator[pa.RecordBatch]:
    """A batch for each reason."""
    split, file = outcome.split, outcome.file
    for reason, packed in outcome.dropped_lines.items():
        yield entries(split=split, file=file, line=unpack_numbers(packed), reason=reason)
    if bad := outcome.rejects():
        reasons = [worded(each.reason) if each.fix else each.cause for each in bad]
        details = [
            f"{each.field}: {why}" if each.field else why for each, why in zip(bad, reasons, strict=True)
        ]
        lines = np.array([each.line for each in bad])
        yield entries(split=split, file=file, line=lines, reason="bad_row", detail=details)
