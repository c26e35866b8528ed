"""The checks at the end of a run: which losses fail it, and what it warns of."""

from collections.abc import Iterator, Mapping, Sequence

from mixprep.dataset.manifest import REJECTS, SplitInfo
from mixprep.dataset.provenance import Tally, describe_drops
from mixprep.errors import DataError, OptionError, suggest
from mixprep.filtering.where import NOTABLE_SHARE, NULL_ADVICE, beside_lengths
from mixprep.findings import Finding, Option, Words
from mixprep.inputs.options import fold, fold_paths
from mixprep.recipes.chat.answers import FAULTS
from mixprep.recipes.registry import RECIPES
from mixprep.tokenizing.convert import Converter
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.outcome import Outcome, columns_seen, findings_about_rows
from mixprep.tokenizing.planning import TokenizePlan, TokenizeSetup, first_batches

# To drop broken answers is right. Only where most are broken is the wrong column likely to have been read.
_NOTABLE_BROKEN_SHARE = 0.5
# The user asked for these drops, however many they are.
_CHOSEN_DROPS = ("where", "too_short", "map", "small_margin", "no_right_answer")
EXPECTED_DROPS = (*_CHOSEN_DROPS, *FAULTS)
"""The reasons that are no sign of a mistake."""
_COUNT_WARNINGS = {
    "lost_end_marker": "lost their end marker",
    "response_cut_away": "have a response that was cut away entirely",
}
_WRONG_REGEX = (
    "transformers finds that this Mistral tokenizer has an incorrect regex, so it splits some text otherwise "
    "than the model saw in training. The ids are AutoTokenizer's all the same. Add ",
    Option("fix_mistral_regex"),
    " for the mended one, and serve the model with the tokenizer that is then saved with the dataset.",
)
_FIXES: dict[str, Words] = {
    "nothing_to_train": (
        "They have no assistant turn to train. For prompts, give ",
        Option("recipe", "prompt"),
        ".",
    ),
    **dict.fromkeys(
        FAULTS, ("They have no sound answer. ", Option("keep_broken"), " trains them as they are.")
    ),
    "small_margin": ("Their best and worst answers tie, or differ by less than ", Option("min_margin"), "."),
    "no_right_answer": ("All their sound answers have a score of 0, or false.",),
    "no_score": ("None of their answers has a number, or true or false, for ", Option("score"), "."),
    "too_short": ("Lower ", Option("min_length"), "."),
    "special_text": (
        "They quote a control token, which ",
        Option("special_text", "escape"),
        " would keep as text.",
    ),
    "map": ("The function of ", Option("map"), " must return the row to keep it."),
    "where_null": (NULL_ADVICE,),
}


def where_columns(setup: TokenizeSetup, outcomes: Sequence[Outcome]) -> list[str]:
    """The columns that `where` could see in these chunks."""
    seen = columns_seen(outcomes)
    if setup.spec is None:
        return seen
    return [*map(beside_lengths, seen), *setup.measures]


def has_too_many_bad_rows(tally: Tally, max_errors: float) -> bool:
    return tally.dropped.get("bad_row", 0) > max(max_errors * tally.rows_read, 1 if max_errors else 0)


def check_losses(plan: TokenizePlan, splits: Mapping[str, SplitInfo], outcomes: Sequence[Outcome]) -> None:
    """Fails a run with too many bad rows, with no row left, or with a column named that no row has."""
    options, where = plan.options, plan.setup.where
    total = Tally.sum(split.tally for split in splits.values())
    bad, any_kept = total.dropped.get("bad_row", 0), any(split.rows for split in splits.values())
    if has_too_many_bad_rows(total, options.max_errors):
        raise DataError(
            f"{bad:,} of {total.rows_read:,} rows are bad, over ",
            Option("max_errors", f"{options.max_errors:g}"),
            ". Mend them, or raise that share.",
            *_first_bad_row(outcomes),
        )
    seen = columns_seen(outcomes)
    if seen and (where.is_sql or not any_kept):
        train = [outcome for outcome in outcomes if outcome.split == "train" and outcome.columns]
        where.columns_in(where_columns(plan.setup, train or outcomes))
    if not any_kept:
        main_reason = max(total.dropped, key=total.dropped.__getitem__, default="")
        fix = (_where_hint(plan),) if main_reason.startswith("where") else _fix(main_reason, options)
        longest = max((outcome.longest for outcome in outcomes), default=0)
        if main_reason == "overlong" and longest:
            fix = (f"The longest has {longest:,} tokens, and the limit is {options.max_length:,}. ", *fix)
        raise DataError(
            f"no row was kept of the {total.rows_read:,} read ({describe_drops(total.dropped)}). ",
            *(fix or ["Check the input."]),
            *_first_bad_row(outcomes),
        )
    for name in options.keep_columns:
        if fold(name) not in map(fold, seen):
            raise OptionError(
                f"no row has the column {name!r}, to keep it or to choose rows by. {suggest(name, seen)}"
            )


def findings_of_run(
    setup: TokenizeSetup, splits: Mapping[str, SplitInfo], outcomes: Sequence[Outcome]
) -> Iterator[Finding]:
    """They are stored in the manifest, so they don't name the output folder."""
    total = Tally.sum(split.tally for split in splits.values())
    yield from findings_of_rows_read(setup, outcomes)
    if setup.spec and setup.spec.pad_note:
        yield Finding("pad_token", (setup.spec.pad_note,), "note")
    if bad := total.dropped.get("bad_row"):
        words = (f"skipped {bad:,} bad row(s), listed in {REJECTS}.", *_first_bad_row(outcomes))
        yield Finding("bad_rows", words, count=bad)
    for name, split in splits.items():
        yield from _findings_of_split(name, split, setup.options, outcomes)
    for name, phrase in _COUNT_WARNINGS.items():
        if count := total.counts.get(name):
            yield Finding(name, (f"{count:,} row(s) {phrase}",), count=count)


def _findings_of_split(
    name: str, split: SplitInfo, options: TokenizeOptions, outcomes: Sequence[Outcome]
) -> Iterator[Finding]:
    dropped = split.tally.dropped
    if not split.rows:
        why = f" ({describe_drops(dropped)})" if dropped else ""
        yield Finding("empty_split", (f"split {name} has no rows, and is left out{why}",))
        return
    # `where` is null for a share of all rows. Only those that have passed it can be lost in other ways.
    unjudged = {reason: count for reason, count in dropped.items() if reason == "where_null"}
    others = {reason: count for reason, count in dropped.items() if reason not in (*_CHOSEN_DROPS, *unjudged)}
    for lost, rows in [
        (unjudged, split.rows + sum(dropped.values())),
        (others, split.rows + sum(others.values())),
    ]:
        count = sum(lost.values())
        if count / rows <= NOTABLE_SHARE:
            continue
        reason = max(lost, key=lost.__getitem__)
        first = next((each for each in outcomes if each.split == name and reason in each.dropped_lines), None)
        example = f", such as {first.first_place(reason)}" if first else ""
        fix = _fix(reason, options)
        cause = f"{count / rows:.1%} of the rows of {name} were dropped ({describe_drops(lost)}){example}."
        sound = count - sum(lost.get(fault, 0) for fault in FAULTS)
        warns = sound / rows > NOTABLE_SHARE or count / rows > _NOTABLE_BROKEN_SHARE
        words = (cause, " ", *fix) if fix else (cause,)
        yield Finding("many_dropped", words, "warning" if warns else "note", count=count)


def findings_of_rows_read(setup: TokenizeSetup, outcomes: Sequence[Outcome]) -> Iterator[Finding]:
    """Those that need no count of the whole input: of the tokenizer, the mapped columns, and single rows."""
    if setup.spec and setup.spec.has_wrong_regex:
        yield Finding("mistral_regex", _WRONG_REGEX)
    found, seen = {role for outcome in outcomes for role in outcome.roles_found}, columns_seen(outcomes)
    for role, column in setup.roles.items():
        if role in found:
            continue
        if fold_paths(column) & set(map(fold, seen)):
            mapping = Option("columns", (f"{role}={column}",))
            yield Finding(
                "empty_column", (f"no row has a value for {column!r}, so ", mapping, " has no effect.")
            )
        else:
            maps = f" maps to {role}. {suggest(column, seen)}"
            yield Finding(
                "absent_column", (f"no row has the column {column!r}, which ", Option("columns"), maps)
            )
    yield from findings_about_rows(outcomes)


def _fix(reason: str, options: TokenizeOptions) -> Words:
    max_length = Option("max_length")
    if reason == "nothing_to_train" and options.max_length:
        return ("They have no assistant turn to train within ", max_length, ". Raise it, or check the rows.")
    if reason == "overlong":
        ways = " or ".join(way for way in RECIPES[options.recipe].ways_to_shorten if way != options.overlong)
        return ("Raise ", max_length, *((", or give ", Option("overlong", ways)) if ways else ()), ".")
    return _FIXES.get(reason, ())


def _where_hint(plan: TokenizePlan) -> str:
    setup, converter = plan.setup, Converter(plan.setup, fast=False)
    batches = (
        batch for each in plan.inputs for batch in first_batches(each, setup.reading, setup.row_function)
    )
    sample = next(filter(len, batches), None)
    values = setup.where.no_match_hint(converter.columns_for(setup.where, sample)) if sample else ""
    return f"Check the condition of where. {values}".strip()


def _first_bad_row(outcomes: Sequence[Outcome]) -> Words:
    first = next((each.first_reject for each in outcomes if each.first_reject), None)
    return (" The first bad row: ", *first.words) if first else ()
