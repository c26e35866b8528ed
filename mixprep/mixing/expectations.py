"""`expect`: what must hold of a mixture, for CI."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TypedDict

from mixprep.dataset.mixture import MixtureRecord, SourceRecord
from mixprep.errors import DataError
from mixprep.findings import Finding, warnings_in
from mixprep.mixing.config.keys import Expect, MixConfig, show

# Rows that these leave out were never wanted.
_UNWANTED = ("where", "where_null")


class Failure(TypedDict):
    key: str
    """The key of `expect` that doesn't hold."""
    source: str | None
    message: str


def check_expectations(
    config: MixConfig, record: MixtureRecord, identity: str | None, findings: Sequence[Finding]
) -> None:
    """Raises a DataError whose `details["failures"]` lists all that doesn't hold."""
    expected = {source.name: source.expect for source in config.sources}
    failures: list[Failure] = []
    for source in record.sources:
        failures += _size_failures(source, expected[source.entry or source.name])
    for source in record.as_read():
        failures += _drop_failures(source, expected[source.entry or source.name])
    if config.expect.identity not in (None, identity):
        message = f"the identity is {identity}, and {config.expect.identity} is expected"
        failures.append(Failure(key="identity", source=None, message=message))
    for warning in warnings_in(findings) if config.expect.no_warnings else ():
        message = f"no_warnings is set, and there is one: {warning}"
        failures.append(Failure(key="no_warnings", source=None, message=message))
    if failures:
        listed = "\n".join(f"  {failure['message']}" for failure in failures)
        error = DataError(f"the data is not as `expect` says:\n{listed}")
        error.details = {"failures": failures}
        raise error


def _failure(source: SourceRecord, key: str, fault: str, limit: Fraction | int) -> Failure:
    shown = f"{limit:,}" if isinstance(limit, int) else show(limit)
    return Failure(key=key, source=source.name, message=f"{source.name!r} {fault}, and {key} is {shown}")


def _size_failures(source: SourceRecord, expect: Expect) -> Iterator[Failure]:
    rows = source.available["rows"]
    if expect.min_rows is not None and rows < expect.min_rows:
        yield _failure(source, "min_rows", f"has {rows:,} rows to train on", expect.min_rows)
    share = Fraction(source.available["trained_tokens"], source.available["tokens"] or 1)
    if expect.min_trained_share is not None and share < expect.min_trained_share:
        fault = f"trains on {float(share):.2%} of its tokens"
        yield _failure(source, "min_trained_share", fault, expect.min_trained_share)


def _drop_failures(source: SourceRecord, expect: Expect) -> Iterator[Failure]:
    dropped = {reason: count for reason, count in source.tally.dropped.items() if reason not in _UNWANTED}
    wanted = source.tally.rows_read - sum(source.tally.dropped.get(reason, 0) for reason in _UNWANTED)
    lost = sum(dropped.values())
    if expect.max_dropped is not None and lost > expect.max_dropped * wanted:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in dropped.items())
        fault = f"lost {lost:,} of {wanted:,} rows ({lost / max(wanted, lost):.2%}: {reasons})"
        yield _failure(source, "max_dropped", fault, expect.max_dropped)
