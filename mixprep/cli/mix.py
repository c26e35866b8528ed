"""The command `mixprep mix`, and its summary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import tyro
from rich.console import Console

from mixprep.cli.command import Command, Result
from mixprep.cli.display import print_table, result_kind, unused_columns
from mixprep.errors import OptionError
from mixprep.inspecting.numbers import percent
from mixprep.mixing.options import MixOptions
from mixprep.running.options import RunOptions

_MOST_NAMES = 5

_percent = partial(percent, decimals=2)
# With a plain tuple, a second --set would replace the first.
_RepeatableAssignments = Annotated[
    tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]], tyro.conf.arg(metavar="KEY=VALUE [KEY=VALUE ...]")
]


@dataclass(frozen=True, kw_only=True)
class _MixFlags(MixOptions):
    set: _RepeatableAssignments = ()  # type: ignore[assignment]
    """Change keys of the config, as in seed=1 or sources.web.weight=0.4."""


@dataclass(frozen=True, kw_only=True)
class MixCommand(Command):
    """Mix sources at exact ratios, tokenizing raw ones first.

    Example: mixprep mix mixture.yaml --out prepared
    """

    config: tyro.conf.Positional[Annotated[str, tyro.conf.arg(metavar="CONFIG")]]
    """A YAML or JSON file: mixprep's own, or one for TRL, the alignment handbook or HeteroFusion."""
    out: str | None = None
    """The folder or URL for the mixture."""
    visualize: bool = False
    """Also draw the mixture's plots, as `mixprep visualize` does."""
    mixing: _MixFlags
    running: RunOptions

    def run(self) -> Result:
        from mixprep.mixing.run import mix

        if self.visualize and (self.mixing.dry_run or self.mixing.print_config):
            raise OptionError("--visualize needs a written mixture. Remove it, or the flag that writes none.")
        overrides: Any = tuple(text for texts in self.mixing.set for text in texts)
        result = mix(self.config, self.out, replace(self.mixing, set=overrides), self.running)
        if not self.visualize:
            return result
        from mixprep.plots.run import visualize

        return {**result, "visuals": visualize(self.out or result["path"])}

    def show(self, result: Result, console: Console) -> None:
        if "config" in result:
            import yaml

            print(
                yaml.safe_dump(result["config"], sort_keys=False, default_flow_style=None, width=110), end=""
            )
            return
        mixture = result["mixture"]
        _print_amounts(console, mixture)
        _explain_shares(console, mixture)
        _print_tallies(console, result)
        if result_kind(result).has_tokens:
            _print_units(console, mixture)
        _print_stages(console, mixture)
        sizes = ", ".join(f"{name} {split['rows']:,}" for name, split in result["splits"].items())
        console.print(f"\nrows: {sizes}")
        if result.get("dry_run"):
            _print_dry_run(console, result)
            return
        console.print(f"{result['path']} (identity {result['identity']})", style="bold")
        if "index" in result:
            from mixprep.cli.index import print_index

            console.print(f"\nindex {result['index']['name']}", style="bold")
            print_index(console, result["index"])
        if "visuals" in result:
            console.print(f"\nplots: {result['visuals']['out']}/report.html")


def _print_amounts(console: Console, mixture: Result) -> None:
    """What each source was asked for and gave, with its shares of the other splits beside train's."""
    unit, sources = mixture["unit"], mixture["sources"]
    console.print(f"train, in {unit.replace('_', ' ')}", style="bold")
    columns: dict[str, list[Any]] = {
        "source": [source["name"] for source in sources],
        "amount": [source["amount"] for source in sources],
        "available": [source["available"][unit] for source in sources],
        "taken": [source["taken"][unit] for source in sources],
        "requested": [_percent(source["requested_share"]) for source in sources],
        "achieved": [_percent(source["shares"][unit]) for source in sources],
        "epochs": [f"{source['epochs']:,.2f}" for source in sources],
    }
    if mixture["after"]:
        columns["seen before"] = [_percent(s["seen_rows"] / (s["available"]["rows"] or 1)) for s in sources]
    for split, amounts in mixture["splits"].items():
        sizes = [amounts[source["name"]][unit] if source["name"] in amounts else 0 for source in sources]
        columns[f"share of {split}"] = [_percent(size / (sum(sizes) or 1)) for size in sizes]
    print_table(console, list(columns), zip(*columns.values(), strict=True))


def _explain_shares(console: Console, mixture: Result) -> None:
    """Says what set the mixture's size, and why a requested share was missed."""
    unit = mixture["unit"]
    if mixture["limited_by"]:
        console.print(f"{mixture['limited_by']!r} limits the mix: it is the first to run out.")
    reasons = {
        "ran_out": "there is no more to take",
        "makes_up": "the rest makes up for the sources that ran out",
        "whole_rows": "rows are taken whole"
        if unit == "rows"
        else "rows are taken whole, and the next one would have passed that amount",
    }
    for deviation, reason in reasons.items():
        sources = [source for source in mixture["sources"] if source["deviation"] == deviation]
        taken, requested = sum(s["taken"][unit] for s in sources), sum(s["requested"] for s in sources)
        if taken != requested:
            verb = "gives" if len(sources) == 1 else "give"
            amounts = f"{taken:,} {unit.replace('_', ' ')} where {requested:,} were asked for"
            console.print(f"{_names(sources)} {verb} {amounts}: {reason}.")


def _names(sources: "Sequence[Result]") -> str:
    names = ", ".join(repr(source["name"]) for source in sources[:_MOST_NAMES])
    return f"{names} and {len(sources) - _MOST_NAMES:,} more" if len(sources) > _MOST_NAMES else names


def _print_tallies(console: Console, result: Result) -> None:
    mixture: Result = result["mixture"]
    expanded = {entry["name"]: entry for entry in mixture["expanded"]}
    as_read = (expanded.get(source["entry"] or "", source) for source in mixture["sources"])
    for name, source in {source["name"]: source for source in as_read}.items():
        tally = source["tally"]
        facts = {f"dropped ({reason})": count for reason, count in tally["dropped"].items()}
        facts |= {what.replace("_", " "): count for what, count in tally["counts"].items()}
        facts["held out"] = source["held_out"]
        if listed := ", ".join(f"{count:,} {what}" for what, count in facts.items() if count):
            console.print(f"{name!r} read {tally['rows_read']:,} rows: {listed}")
        if by_set := ", ".join(
            f"{what} {count:,}" for what, count in source["contaminated"].items() if count
        ):
            console.print(f"{name!r} lost rows to these evaluation sets: {by_set}")
        if unused := unused_columns(result, name, source["unread_columns"]):
            console.print(f"{name!r} left unread: {', '.join(unused)}")


def _print_units(console: Console, mixture: Result) -> None:
    rows = []
    for source in mixture["sources"]:
        cells: list[Any] = [source["name"]]
        for unit, share in source["shares"].items():
            cells += [source["taken"][unit], _percent(share)]
        rows.append(cells)
    console.print()
    print_table(console, ["source", "rows", "share", "tokens", "share", "trained tokens", "share"], rows)


def _print_stages(console: Console, mixture: Result) -> None:
    stages, unit = mixture["stages"], mixture["unit"]
    if len(stages) == 1:
        return
    totals = [sum(taken[unit] for taken in stage["taken"].values()) for stage in stages]
    rows: list[list[Any]] = [["first row", *(stage["start"] for stage in stages)]]
    rows.append([unit.replace("_", " "), *totals])
    for name in stages[0]["taken"]:
        shares = [
            stage["taken"][name][unit] / (total or 1) for stage, total in zip(stages, totals, strict=True)
        ]
        rows.append([name, *map(_percent, shares)])
    console.print()
    print_table(console, ["stage", *(str(number + 1) for number in range(len(stages)))], rows)


def _print_dry_run(console: Console, result: Result) -> None:
    if "index" in result:
        steps = ", ".join(f"{name} {split['steps']:,}" for name, split in result["index"]["splits"].items())
        console.print(f"steps of the index {result['index']['name']}: {steps}")
    if result.get("up_to_date"):
        console.print(f"{result['path']} is up to date.")
    elif "differences" in result:
        console.print(f"{result['path']} is not up to date:")
        for difference in result["differences"]:
            console.print(f"  {difference}")
    console.print("This was a dry run: no mixture was written.", style="bold")
