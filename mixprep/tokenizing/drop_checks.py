"""Bad and dropped rows: how they are listed, when they get a warning, and when they fail the run."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from mixprep.dataset.manifest import REJECTS, SplitInfo, Tally
from mixprep.errors import DataError
from mixprep.inputs.pieces import Piece
from mixprep.inputs.rows import RawRows, Unreadable, lookup
from mixprep.inputs.scanning import OpenedInput
from mixprep.progress import log
from mixprep.recipes.base import BadRow
from mixprep.storage.folder import Folder

_NOTABLE_SHARE = 0.03
_WARNINGS = {
    "lost_end_marker": "lost their end marker",
    "response_cut_away": "have a response that was cut away entirely",
    "quoted_control_tokens": "quote a control token; --special-text decides what becomes of it",
    "turns_lost_text": "have text that the template leaves out",
}


@dataclass(frozen=True)
class Reject:
    file: str
    line: int
    unit: str
    field: str
    reason: str
    excerpt: str

    @staticmethod
    def of(origin: OpenedInput | Piece, row: Unreadable) -> "Reject":
        texts = (
            text.encode("utf-8", "backslashreplace").decode() for text in (row.field, row.cause, row.text)
        )
        return Reject(origin.file.name, row.line, origin.layout.unit, *texts)

    def __str__(self) -> str:
        field = f", field {self.field!r}" if self.field else ""
        return f"{self.file}, {self.unit} {self.line}{field}: {self.reason.removesuffix('.')}."


def explain(batch: RawRows, bad: BadRow) -> Unreadable:
    row, cause = batch.rows[bad.position], bad.cause
    if row and bad.field.isidentifier() and bad.field not in row and lookup(row, bad.field) is None:
        cause = (
            f"{cause.removesuffix('.')}. The row has {', '.join(list(row)[:12])}; --columns maps other names"
        )
    excerpt = json.dumps(row, ensure_ascii=False, default=repr)[:2000]
    return Unreadable(int(batch.lines[bad.position]), cause, excerpt, bad.field)


def rejects_file(rejects: Iterable[Reject]) -> bytes:
    return "".join(json.dumps(asdict(reject)) + "\n" for reject in rejects).encode()


def check_losses(
    splits: Mapping[str, SplitInfo], rejects: Sequence[Reject], max_errors: float, out: Folder
) -> None:
    total = Tally.sum(split.tally for split in splits.values())
    first = f" The first bad row: {rejects[0]}" if rejects else ""
    if len(rejects) > max(max_errors * total.rows_read, 1 if max_errors else 0):
        raise DataError(
            f"{len(rejects):,} of {total.rows_read:,} rows are bad, over --max-errors {max_errors:g}. "
            f"Mend them, or raise that share.{first}"
        )
    if not any(split.rows for split in splits.values()):
        fix = (
            "Raise --max-length."
            if {"overlong", "nothing_to_train"} & set(total.dropped)
            else "Check the input."
        )
        raise DataError(
            f"no row was kept of the {total.rows_read:,} read ({_reasons(total.dropped)}). {fix}{first}"
        )
    if rejects:
        log.warning(f"skipped {len(rejects):,} bad row(s), listed in {out}/{REJECTS}.{first}")
    for name, split in splits.items():
        lost = {reason: count for reason, count in split.tally.dropped.items() if reason != "where"}
        if not split.rows:
            log.warning(f"split {name} has no rows, and is left out")
        elif (share := sum(lost.values()) / split.tally.rows_read) > _NOTABLE_SHARE:
            log.warning(f"{share:.1%} of the rows of {name} were dropped ({_reasons(lost)})")
    for name, phrase in _WARNINGS.items():
        if count := total.counts.get(name):
            log.warning(f"{count:,} {'turn(s)' if name.startswith('turns') else 'row(s)'} {phrase}")


def _reasons(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
