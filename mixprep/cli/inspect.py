"""`mixprep inspect`: its flags, and its results as a person reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Annotated, Any

from rich.console import Console
from tyro.conf import Positional, arg

from mixprep.cli.command import Command, Result
from mixprep.cli.display import (
    NEWLINE,
    print_columns,
    print_row,
    print_summary,
    print_table,
    printable,
    unused_columns,
)
from mixprep.dataset.provenance import describe_drops
from mixprep.inputs.options import ReadOptions
from mixprep.inspecting.numbers import count_of, percent

_FINDINGS = {
    "nothing_trained": "nothing trained",
    "doubled_bos": "doubled BOS",
    "doubled_eos": "doubled EOS",
    "doubled_marker": "doubled template marker",
    "looping": "looping answer",
    "contradicted": "contradicted label",
    "lost_end_marker": "lost end marker",
    "quoted_control_tokens": "quoted control tokens",
}
_ROWS_SHOWN, _STEPS_SHOWN, _COLUMNS_SHOWN = 50, 5, 30
# A longer folder that all files share is printed once, to leave room for the text.
_LONGEST_FOLDER = 20


@dataclass(frozen=True, kw_only=True)
class InspectCommand(Command):
    """Show a dataset's counts and audit it by source, or trace its rows to their files and lines.

    Of raw files or a Hub dataset, show what they hold, and the command that tokenizes them.

    Example: mixprep inspect mixed --step 37
    """

    path: Positional[Annotated[str, arg(metavar="PATH")]]
    """A prepared dataset or a mixture; or a raw file, folder, glob, URL or Hub dataset."""
    split: str | None = None
    """Only this split. A row or a step comes from train by default."""
    row: int | None = None
    """Show this row, counted from 0, with its trained tokens marked and where it came from."""
    step: int | None = None
    """Show what this step of an index trains on, counted from 1."""
    where: str | None = None
    """List the rows that this SQL picks, and the steps that use them, as in "text ILIKE '%paris%'"."""
    dropped: bool = False
    """List the rows that were dropped, with the reason. --where then chooses among those."""
    world_size: int | None = None
    """With --step, show which of this many ranks gets each row."""
    index: str = "default"
    """The index that --step and --where look in."""
    limit: int | None = None
    """The most rows that --where and --dropped list. Default: 50, or all with --json."""
    reading: ReadOptions = field(default_factory=ReadOptions)

    def run(self) -> Result:
        from mixprep.inspecting.run import inspect

        names = ("split", "row", "step", "index", "world_size", "where", "dropped", "reading")
        limit = _ROWS_SHOWN if self.limit is None and not self.json else self.limit
        return dict(inspect(self.path, limit=limit, **{name: getattr(self, name) for name in names}))

    def show(self, result: Result, console: Console) -> None:
        if "suggestions" in result:
            _print_sample(console, result)
            _print_suggestions(console, result)
        elif self.row is not None:
            print_row(console, result)
        elif self.step is not None:
            _print_step(console, result)
        elif self.dropped:
            _print_dropped(console, result)
        elif self.where is not None:
            _print_found(console, result)
        else:
            print_summary(console, result)
            _print_rows_read(console, result)
            _print_shares(console, result)
            _print_histories(console, result)
            _print_audit(console, result)
            _print_indexes(console, result["indexes"])


def _print_sample(console: Console, look: Result) -> None:
    files, names = look["sampled_files"], list(look["columns"])[:_COLUMNS_SHOWN]
    formats, splits = (", ".join(dict.fromkeys(file[key] for file in files)) for key in ("format", "split"))
    console.print(look["path"], style="bold")
    console.print(
        f"{count_of(look['rows_sampled'], 'row')} from the start of {len(files):,} of "
        f"{count_of(look['files'], 'file')} ({formats}; {splits})\n"
    )
    columns = [{"column": name} | look["columns"][name] for name in names]
    _print_lines(console, columns, ["column", "rows", "type"])
    if rest := len(look["columns"]) - len(names):
        console.print(f"and {rest:,} more. See them with --json.")
    for number, row in enumerate(look["examples"], 1):
        console.print(f"\nrow {number}", style="bold")
        for name in filter(row.__contains__, names):
            console.print(f"{name}: {row[name]}")


def _print_suggestions(console: Console, look: Result) -> None:
    if not look["suggestions"]:
        console.print(f"\nNo command was found that fits. {look['reason']}", style="yellow")
        return
    best, *others = look["suggestions"]
    if others:
        console.print("\nThese fit too", style="bold")
    for other in others:
        console.print(other["command"])
    dropped = describe_drops(best["dropped"])
    kept = f"Recipe {best['options']['recipe']} makes {count_of(best['rows_kept'], 'row')} of the sample"
    console.print(f"\n{kept}, and drops {dropped}" if dropped else f"\n{kept}", style="bold")
    print_columns(console, best)
    console.print("\nPut in your tokenizer, and add --preview 2 to see the tokens first:")
    console.print(best["command"], style="bold")


def _print_rows_read(console: Console, result: Result) -> None:
    entries = [entry for entry in result["audit"] if entry["rows_read"] is not None]
    if not (result["mixture"] and entries):
        return
    # An entry with `expand_by` has read the rows of all the sources that it became.
    names = {entry["source"] for entry in entries}
    members = {source["name"] for source in result["mixture"]["sources"] if source["entry"] in names}
    read = sum(entry["rows_read"] for entry in entries if entry["source"] not in members)
    dropped = sum(sum(entry["dropped"].values()) for entry in entries)
    console.print(f"Its sources read {count_of(read, 'row')} to choose from, and dropped {dropped:,}.")


def _print_shares(console: Console, result: Result) -> None:
    if mixture := result["mixture"]:
        unit = mixture["unit"]
        console.print(f"\nShares of train, in {unit.replace('_', ' ')}", style="bold")
        rows = [
            [
                s["name"],
                s["amount"],
                percent(s["requested_share"]),
                percent(s["shares"][unit]),
                f"{s['epochs']:,.2f}",
            ]
            for s in mixture["sources"]
        ]
        print_table(console, ["source", "amount", "requested", "achieved", "epochs"], rows)


def _print_histories(console: Console, result: Result) -> None:
    """What was said of each source when it was tokenized. Sources that got the same line share it."""
    sources: dict[str, dict[str | None, None]] = {}
    for entry in result["audit"]:
        lines = [f"warning: {warning}" for warning in entry["warnings"]]
        # The summary has named those of a dataset that is no mixture.
        if entry["source"] and (unused := unused_columns(result, entry["source"], entry["unread_columns"])):
            lines.insert(0, f"not read: {', '.join(unused)}")
        for line in lines:
            sources.setdefault(line, {})[entry["source"]] = None
    if sources:
        console.print("\nWhen tokenized", style="bold")
    for line, names in sources.items():
        first, *others = names
        label = f"{first} and {len(others):,} more - " if others else f"{first} - "
        style = "yellow" if line.startswith("warning") else None
        console.print(line if first is None else label + line, style=style)


def _print_audit(console: Console, result: Result) -> None:
    if result["mixture"]:
        for split in result["splits"]:
            entries = {entry["source"]: entry for entry in result["audit"] if entry["split"] == split}
            _print_entries(console, f"Audit of {split}", "source", entries)
    else:
        _print_entries(console, "Audit", "split", {entry["split"]: entry for entry in result["audit"]})


def _print_entries(console: Console, title: str, what: str, entries: dict[str, Result]) -> None:
    if not entries:
        return
    console.print(f"\n{title}", style="bold")
    cells = {name: _cells(entry) for name, entry in entries.items()}
    print_table(
        console, [what, *next(iter(cells.values()))], [[name, *row.values()] for name, row in cells.items()]
    )
    for name, entry in entries.items():
        if found := _findings(entry):
            console.print(f"{name} - {'; '.join(found)}", style="yellow")
    clean = [
        label for key, label in _FINDINGS.items() if all(entry.get(key) == 0 for entry in entries.values())
    ]
    if clean and all("tokens" in entry for entry in entries.values()):
        console.print(f"no row has: {', '.join(clean)}", style="green")


def _findings(entry: Result) -> list[str]:
    from mixprep.inspecting.audit import MEASURED

    # What was counted while tokenizing covers a whole source, also rows that a mixture doesn't take.
    found = [
        f"{label}: {count_of(entry[key], 'row')}"
        + ("" if key in MEASURED else f" of {entry['rows_read']:,} read")
        for key, label in _FINDINGS.items()
        if entry.get(key)
    ]
    if worst := entry.get("most_repetitive"):
        found.append(
            "most repetitive: " + ", ".join(f"row {w['row']} ({w['repetition']:.2f})" for w in worst)
        )
    return found + [f"dropped as {reason}: {count:,}" for reason, count in (entry["dropped"] or {}).items()]


def _cells(entry: Result) -> dict[str, Any]:
    cells = {"rows": entry["rows"]}
    if "tokens" in entry:
        share = entry["trained_share"]
        cells |= {"tokens": entry["tokens"], "trained": "-" if share is None else percent(share)}
    for key in ("chosen_longer", "desirable"):
        if key in entry:
            cells[key.replace("_", " ")] = percent(entry[key] / entry["rows"]) if entry["rows"] else "-"
    return cells | {"dropped": "-" if entry["dropped"] is None else sum(entry["dropped"].values())}


def _print_indexes(console: Console, indexes: Result) -> None:
    rows = [
        [name, index["options"]["strategy"], index["step"], split, steps]
        for name, index in indexes.items()
        for split, steps in index["steps"].items()
    ]
    if rows:
        console.print("\nIndexes", style="bold")
        print_table(console, ["index", "strategy", "step", "split", "steps"], rows)


def _print_step(console: Console, step: Result) -> None:
    entries = step["entries"]
    place = f"{step['split']}, index {step['index']}, epoch {step['epoch']}, stage {step['stage']}"
    console.print(f"step {step['step']:,} of {step['steps']:,} ({place})", style="bold")
    console.print(f"{count_of(len(entries), 'row')}, {count_of(step['step_tokens'], 'trained token')}")
    if step["sources"]:
        console.print(", ".join(f"{name}: {count:,}" for name, count in step["sources"].items()))
    entries = sorted(entries, key=lambda entry: entry.get("rank", 0))
    rows = [entry | {"trained text starts": entry["text"]} for entry in entries]
    keys = ["rank", "row", "source", "file", "line", "pack", "bin", "start", "length", "trained text starts"]
    _print_lines(console, rows, keys)


def _print_found(console: Console, found: Result) -> None:
    console.print(f"{count_of(found['total'], 'row')} of {found['split']}", style="bold")
    rows = [row | {"steps": _some(row["steps"])} if "steps" in row else row for row in found["rows"]]
    _print_lines(console, rows, ["row", "source", "file", "line", "steps"])
    _print_rest(console, found)


def _some(steps: list[int]) -> str:
    shown = ", ".join(map(str, steps[:_STEPS_SHOWN])) or "none"
    return f"{shown} and {len(steps) - _STEPS_SHOWN:,} more" if len(steps) > _STEPS_SHOWN else shown


def _print_dropped(console: Console, dropped: Result) -> None:
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in dropped["reasons"].items())
    title = count_of(dropped["total"], "dropped row")
    console.print(f"{title}: {reasons}" if reasons else title, style="bold")
    only_train = all(row["split"] == "train" for row in dropped["rows"])
    keys = (
        ["source", "file", "line", "reason"] if only_train else ["source", "split", "file", "line", "reason"]
    )
    # The detail may be an evaluation item, which is worth reading whole.
    _print_lines(console, dropped["rows"], [*keys, "detail"], wrap=True)
    _print_rest(console, dropped)


def _print_rest(console: Console, result: Result) -> None:
    if rest := result["total"] - len(result["rows"]):
        console.print(
            f"and {rest:,} more. See them with --limit or --json, or choose among them with --where."
        )


def _print_lines(
    console: Console, rows: Sequence[Result], keys: Sequence[str], *, wrap: bool = False
) -> None:
    """A line for each row, with those of `keys` that any has a value for, cut at the terminal's edge.

    Numbers have no separators, so that they can be pasted after --row.
    """
    from rich.cells import cell_len

    files = [row["file"] for row in rows if row.get("file")]
    folder = "".join(commonprefix(files).rpartition("/")[:2])  # noqa: RUF071
    if len(folder) > _LONGEST_FOLDER:
        console.print(f"files in {folder}")
        rows = [{**row, "file": row["file"] and row["file"].removeprefix(folder)} for row in rows]
    keys = [key for key in keys if any(row.get(key) not in (None, "") for row in rows)]
    columns = []
    for key in keys:
        values = ["-" if row[key] is None else str(row[key]) for row in rows]
        cells = [printable(text).replace("\n", NEWLINE) for text in (key, *values)]
        width, numeric = max(map(cell_len, cells)), any(isinstance(row[key], int) for row in rows)
        gaps = [" " * (width - cell_len(cell)) for cell in cells]
        columns.append([gap + cell if numeric else cell + gap for cell, gap in zip(cells, gaps, strict=True)])
    for number, line in enumerate(zip(*columns, strict=True)):
        text, style = "  ".join(line).rstrip(), None if number else "bold"
        console.print(
            text, style=style, soft_wrap=wrap, no_wrap=True, overflow="ignore" if wrap else "ellipsis"
        )
