"""The checks at the end of a run: which losses fail it, and what it warns of."""

from collections.abc import Iterator, Mapping, Sequence

from mixprep.dataset.manifest import REJECTS, SplitInfo
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import unpack_numbers
from mixprep.errors import DataError, OptionError, suggest
from mixprep.filtering.where import LENGTHS
from mixprep.inputs.options import fold
from mixprep.recipes.registry import RECIPES
from mixprep.tokenizing.convert import Converter
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.outcome import Outcome, columns_seen, merged_notices
from mixprep.tokenizing.planning import TokenizePlan, TokenizeSetup, first_batches

_NOTABLE_SHARE = 0.03
# The user asked for these drops, however many they are.
_CHOSEN_DROPS = ("where", "too_short", "map")
_COUNT_WARNINGS = {
    "lost_end_marker": "lost their end marker",
    "response_cut_away": "have a response that was cut away entirely",
}


def where_columns(setup: TokenizeSetup, outcomes: Sequence[Outcome]) -> list[str]:
    """The columns that `where` could see in these chunks."""
    seen = columns_seen(outcomes)
    if setup.spec is None:
        return seen
    return [*(f"original_{name}" if fold(name) in LENGTHS else name for name in seen), *LENGTHS]


def check_losses(plan: TokenizePlan, splits: Mapping[str, SplitInfo], outcomes: Sequence[Outcome]) -> None:
    """Fails a run with too many bad rows, with no row left, or with a column named that no row has."""
    options, where = plan.options, plan.setup.where
    total = Tally.sum(split.tally for split in splits.values())
    bad, any_kept = total.dropped.get("bad_row", 0), any(split.rows for split in splits.values())
    if bad > max(options.max_errors * total.rows_read, 1 if options.max_errors else 0):
        raise DataError(
            f"{bad:,} of {total.rows_read:,} rows are bad, over --max-errors {options.max_errors:g}. "
            f"Mend them, or raise that share.{_first_bad_row(outcomes)}"
        )
    seen = columns_seen(outcomes)
    if seen and (where.is_sql or not any_kept):
        train = [outcome for outcome in outcomes if outcome.split == "train" and outcome.columns]
        where.columns_in(where_columns(plan.setup, train or outcomes))
    if not any_kept:
        main_reason = max(total.dropped, key=total.dropped.__getitem__, default="")
        fix = _where_hint(plan) if main_reason.startswith("where") else _fix(main_reason, options)
        longest = max((outcome.longest for outcome in outcomes), default=0)
        if main_reason == "overlong" and longest:
            fix = f"The longest has {longest:,} tokens, and the limit is {options.max_length:,}. {fix}"
        raise DataError(
            f"no row was kept of the {total.rows_read:,} read ({_reasons(total.dropped)}). "
            f"{fix or 'Check the input.'}{_first_bad_row(outcomes)}"
        )
    for name in options.keep_columns:
        if fold(name) not in map(fold, seen):
            raise OptionError(
                f"keep_columns has {name!r}, and no row has such a column. {suggest(name, seen)}"
            )


def run_warnings(
    setup: TokenizeSetup, splits: Mapping[str, SplitInfo], outcomes: Sequence[Outcome]
) -> Iterator[str]:
    """They are stored in the manifest, so they don't name the output folder."""
    total = Tally.sum(split.tally for split in splits.values())
    yield from setup.spec.warnings if setup.spec else ()
    yield from column_warnings(setup, outcomes)
    yield from (str(notice) for notice in merged_notices(outcomes) if notice.level == "warning")
    if bad := total.dropped.get("bad_row"):
        yield f"skipped {bad:,} bad row(s), listed in {REJECTS}.{_first_bad_row(outcomes)}"
    for name, split in splits.items():
        lost = {reason: count for reason, count in split.tally.dropped.items() if reason not in _CHOSEN_DROPS}
        if not split.rows:
            why = f" ({_reasons(split.tally.dropped)})" if split.tally.dropped else ""
            yield f"split {name} has no rows, and is left out{why}"
        elif (
            share := sum(lost.values()) / (split.rows + sum(split.tally.dropped.values()))
        ) > _NOTABLE_SHARE:
            reason = max(lost, key=lost.__getitem__)
            first = next(
                (each for each in outcomes if each.split == name and reason in each.dropped_lines), None
            )
            example = (
                f", such as {first.place} {unpack_numbers(first.dropped_lines[reason])[0]}" if first else ""
            )
            fix = _fix(reason, setup.options)
            yield f"{share:.1%} of the rows of {name} were dropped ({_reasons(lost)}){example}. {fix}".strip()
    for name, phrase in _COUNT_WARNINGS.items():
        if count := total.counts.get(name):
            yield f"{count:,} row(s) {phrase}"


def column_warnings(setup: TokenizeSetup, outcomes: Sequence[Outcome]) -> Iterator[str]:
    """One for each mapped column that no row has."""
    found, seen = {role for outcome in outcomes for role in outcome.roles_found}, columns_seen(outcomes)
    for role, column in setup.roles.items():
        if role in found:
            continue
        if {fold(column), fold(column.partition(".")[0])} & set(map(fold, seen)):
            yield f"no row has a value for {column!r}, so --columns {role}={column} has no effect."
        else:
            yield f"no row has the column {column!r}, which --columns maps to {role}. {suggest(column, seen)}"


def _fix(reason: str, options: TokenizeOptions) -> str:
    if reason == "nothing_to_train" and options.max_length:
        return "They have no assistant turn to train within --max-length. Raise it, or check the rows."
    if reason == "overlong":
        ways = " or ".join(way for way in RECIPES[options.recipe].ways_to_shorten if way != options.overlong)
        return f"Raise --max-length, or give --overlong {ways}." if ways else "Raise --max-length."
    fixes = {
        "nothing_to_train": "They have no assistant turn to train. For prompts, give --recipe prompt.",
        "too_short": "Lower --min-length.",
        "special_text": "They quote a control token, which --special-text escape would keep as text.",
        "map": "The function of --map must return the row to keep it.",
        "where_null": "For them, where is null: a value is missing, or is text that is no number, such as "
        "'4,5'. coalesce(NAME, 0) gives such values a default.",
    }
    return fixes.get(reason, "")


def _where_hint(plan: TokenizePlan) -> str:
    setup, converter = plan.setup, Converter(plan.setup, fast=False)
    batches = (
        batch for each in plan.inputs for batch in first_batches(each, setup.reading, setup.row_function)
    )
    sample = next(filter(len, batches), None)
    values = setup.where.no_match_hint(converter.columns_for(setup.where, sample)) if sample else ""
    return f"Check the condition of where. {values}".strip()


def _first_bad_row(outcomes: Sequence[Outcome]) -> str:
    return next((f" The first bad row: {each.first_reject}" for each in outcomes if each.first_reject), "")


def _reasons(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
