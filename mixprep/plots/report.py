"""`report.html`: every plot with its numbers, in one file that loads nothing else."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath

from jinja2 import Environment, StrictUndefined

from mixprep.dataset.manifest import Manifest
from mixprep.dataset.provenance import Tally
from mixprep.inspecting.numbers import count_of, percent
from mixprep.plots.figure import NumberTable, Plot
from mixprep.storage.location import scrub_text

REPORT = "report.html"


@dataclass(frozen=True)
class Picture:
    """A rendered plot. It no longer holds on to the data that it was drawn from."""

    file: str
    title: str
    caption: str
    table: NumberTable
    png: bytes
    lacking: set[str]

    @staticmethod
    def of(plot: Plot) -> "Picture":
        return Picture(plot.file, plot.title, plot.caption, plot.table, plot.png(), plot.lacking)


def render_page(
    pictures: Sequence[Picture],
    title: str,
    *,
    facts: Mapping[str, str] | None = None,
    totals: Mapping[str, str] | None = None,
    tables: Mapping[str, NumberTable] | None = None,
) -> bytes:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    environment.filters["cell"] = lambda value: f"{value:,}" if isinstance(value, int) else value
    template = environment.from_string((files("mixprep.plots") / "report.html").read_text("utf-8"))
    head = {"title": title, "facts": facts or {}, "totals": totals or {}, "tables": tables or {}}
    return template.render(pictures=pictures, **head).encode(errors="backslashreplace")


def dataset_page(pictures: Sequence[Picture], manifest: Manifest) -> bytes:
    """The page is made to be shared, so it holds no path."""
    record, splits = manifest.mixture, manifest.splits
    facts = {"recipe": manifest.options.get("recipe"), "tokenizer": _tokenizer_name(manifest)}
    totals = {"rows": f"{sum(split.rows for split in splits.values()):,}"}
    if tokens := sum(split.tokens for split in splits.values()):
        trained = sum(split.trained_tokens for split in splits.values())
        totals |= {"tokens": f"{tokens:,}", "of them trained": percent(trained / tokens)}
    sizes = ["rows", "tokens", "trained_tokens"] if tokens else ["rows"]
    header = ["split", *(size.replace("_", " ") for size in sizes)]
    table = NumberTable(
        header, [[name, *(getattr(split, size) for size in sizes)] for name, split in splits.items()]
    )
    if record:
        tallies = list(record.tallies().values())
        sources = NumberTable(
            ["source", "rows in train"], [[s.name, s.taken["rows"]] for s in record.as_read()]
        )
        tables = {"Splits": table, count_of(len(tallies), "source"): _with_tallies(sources, tallies)}
        matches = [
            [source.name, scrub_text(name), rows]
            for source in record.as_read()
            for name, rows in source.contaminated.items()
        ]
        if matches:
            tables["Contamination"] = NumberTable(["source", "evaluation set", "rows dropped"], matches)
    else:
        tallies = [split.tally for split in splits.values()]
        tables = {"Splits": _with_tallies(table, tallies)}
    totals["rows dropped"] = f"{sum(Tally.sum(tallies).dropped.values()):,}"
    title = (
        f"A mixture of {count_of(len(record.sources), 'source')}"
        if record
        else f"Prepared {manifest.row_kind.noun}"
    )
    known = {name: value for name, value in facts.items() if value} | {"identity": manifest.identity}
    return render_page(pictures, title, facts=known, totals=totals, tables=tables)


def _tokenizer_name(manifest: Manifest) -> str | None:
    if manifest.tokenizer is None:
        return None
    name = manifest.tokenizer.name
    is_hub_id = name.count("/") <= 1 and name[:1].isalnum() and "\\" not in name
    return name if is_hub_id else PurePath(name).name


def _with_tallies(table: NumberTable, tallies: Sequence[Tally]) -> NumberTable:
    every = Tally.sum(tallies)
    names = ["rows read", *(f"dropped: {reason}" for reason in every.dropped), *every.counts]
    rows = [
        [
            *row,
            tally.rows_read,
            *(tally.dropped.get(reason, 0) for reason in every.dropped),
            *(tally.counts.get(count, 0) for count in every.counts),
        ]
        for row, tally in zip(table.rows, tallies, strict=True)
    ]
    return NumberTable([*table.header, *(name.replace("_", " ") for name in names)], rows)
