"""When lost rows deserve a warning, and when they fail the run."""

from collections.abc import Mapping, Sequence

from mixprep.errors import DataError
from mixprep.progress import log
from mixprep.store.folder import Folder
from mixprep.store.manifest import REJECTS, SplitInfo, Tally
from mixprep.tokenizing.rejects import Reject

_NOTABLE_SHARE = 0.03
_WARNINGS = {
    "lost_end_marker": "lost their end marker",
    "response_cut_away": "have a response that was cut away entirely",
    "quoted_control_tokens": "quote a control token; --special-text decides what becomes of it",
    "turns_lost_text": "have text that the template leaves out",
}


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
