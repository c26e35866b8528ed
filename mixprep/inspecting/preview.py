"""`tokenize --preview`: the first rows as they would be stored, with nothing written."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NotRequired, TypedDict

from mixprep.dataset.columns import SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import ShardRows
from mixprep.dataset.summary import ColumnsSummary, kept_columns
from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError, raise_together
from mixprep.findings import note, report, warn
from mixprep.inputs.finding import find_inputs
from mixprep.inputs.scanning import OpenedInput
from mixprep.inspecting.rows import RowDescription, describe_row
from mixprep.progress import log
from mixprep.tokenizing.convert import Converted, Converter, without_short_rows
from mixprep.tokenizing.drop_checks import EXPECTED_DROPS, findings_of_rows_read, where_columns
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.outcome import column_use
from mixprep.tokenizing.planning import TokenizeSetup, first_batches, set_up


class Preview(TypedDict):
    recipe: str
    columns: ColumnsSummary
    kept_columns: NotRequired[list[str]]
    rows: list[RowDescription]


def preview(inputs: Sequence[str], options: TokenizeOptions, count: int) -> Preview:
    """The first `count` rows that would be kept. Its warnings are about the rows that were read for that."""
    if count < 1:
        raise OptionError(f"--preview is {count}. Give the number of rows to show, 1 or more.")
    rows: list[RowDescription] = []
    outcomes, stored = [], set[str]()
    with ExitStack() as spools:
        files = find_inputs(inputs, exclude=options.exclude, sample=options.sample_files)
        setup, opened = set_up(files, options, spools, where=options.where or {})
        for origin, converted in _converted(setup, opened):
            outcome, kept_rows = converted.outcome, converted.rows
            if kept_rows:
                outcome, kept_rows = without_short_rows(outcome, kept_rows, options.min_length or 0)
            outcomes.append(outcome)
            if kept_rows:
                rows += _described(setup, origin, kept_rows, count - len(rows))
                stored.update(kept_rows.batch.schema.names)
            if len(rows) == count:
                break
    raise_together([each.damage for each in opened if each.damage], "files")
    if not rows:
        setup.where.columns_in(where_columns(setup, outcomes))
    total = Tally.sum(outcome.tally for outcome in outcomes)
    findings = list(findings_of_rows_read(setup, outcomes))
    if total.dropped or any(finding.place for finding in findings):
        log.info(
            f"a preview reads whole batches, so the counts below are of the first {total.rows_read:,} row(s)"
        )
    for reason, dropped in total.dropped.items():
        (note if reason in EXPECTED_DROPS else warn)(
            "dropped",
            f"{dropped:,} of {total.rows_read:,} rows read would be dropped ({reason})",
            count=dropped,
        )
    report(*findings)
    use = column_use(outcomes, setup.where)
    result = Preview(recipe=setup.options.recipe, columns={"read": use.read, "unread": use.unread}, rows=rows)
    if kept := kept_columns(use.unread, stored):
        result["kept_columns"] = kept
    return result


def _converted(setup: TokenizeSetup, inputs: list[OpenedInput]) -> Iterator[tuple[OpenedInput, Converted]]:
    convert = Converter(setup, fast=False)
    for opened in inputs:
        for batch in () if opened.damage else first_batches(opened, setup.reading):
            yield from ((opened, converted) for converted in convert(batch, opened))


def _described(
    setup: TokenizeSetup, origin: OpenedInput, stored: ShardRows, count: int
) -> list[RowDescription]:
    assert setup.spec and stored.lines is not None
    tokenizer, place = Encoder(setup.spec, fast=False).reference, f"{origin.file.name}, {origin.layout.unit}"
    names = [name for name in stored.batch.schema.names if name in (*TOKEN_COLUMNS, *SCALAR_COLUMNS, "label")]
    rows = stored.batch.select(names).slice(0, count).to_pylist()
    return [
        describe_row(row, setup.kind, tokenizer, f"{place} {line}")
        for row, line in zip(rows, stored.lines, strict=False)
    ]
