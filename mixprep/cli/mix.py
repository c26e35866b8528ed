from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from mixprep.cli.command import Command, Result
from mixprep.cli.display import print_table, printable
from mixprep.errors import OptionError
from mixprep.inspecting.numbers import percent
from mixprep.mixing.options import MixOptions
from mixprep.running.options import RunOptions

if TYPE_CHECKING:
    from rich.console import Console


@dataclass(frozen=True, kw_only=True)
class MixCommand(Command):
    """Mix sources at exact ratios, tokenizing raw ones first."""

    config: tyro.conf.Positional[Annotated[str, tyro.conf.arg(metavar="CONFIG")]]
    """A YAML or JSON file: mixprep's own, or one for TRL, the alignment handbook or HeteroFusion."""
    out: str | None = None
    """The folder or URL for the mixture."""
    visualize: bool = False
    """Also draw the mixture's plots, as `mixprep visualize` does."""
    mixing: MixOptions
    running: RunOptions

    def run(self) -> Result:
        from mixprep.mixing.run import mix

        if self.visualize and (self.mixing.dry_run or self.mixing.print_config):
            raise OptionError("--visualize needs a written mixture. Remove it, or the flag that writes none.")
        result = mix(self.config, self.out, self.mixing, self.running)
        if self.visualize:
            from mixprep.plots.run import visualize

            result["visuals"] = visualize(result["path"])
        return result

    def show(self, result: Result, console: "Console") -> None:
        if "config" in result:
            import yaml

            print(
                yaml.safe_dump(result["config"], sort_keys=False, default_flow_style=None, width=110), end=""
            )
            return
        _print_sources(console, result["mixture"], raw=result["kind"] == "raw")
        _print_stages(console, result["mixture"])
        _print_splits(console, result)
        if "index" in result:
            from mixprep.cli.index import print_index

            console.print(f"\nindex {result['index']['name']}", style="bold")
            print_index(console, result["index"])
        if "visuals" in result:
            _say(console, f"\nplots: {result['visuals']['out']}/report.html")


def _say(console: "Console", text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style)


_percent = partial(percent, decimals=2)


def _print_sources(console: "Console", mixture: Result, *, raw: bool) -> None:
    unit, sources = mixture["unit"], mixture["sources"]
    console.print(f"train, in {unit.replace('_', ' ')}", style="bold")
    rows = [
        [
            *(s["name"], s["amount"], s["available"][unit], s["taken"][unit]),
            *(_percent(s["requested_share"]), _percent(s["shares"][unit]), f"{s['epochs']:,.2f}"),
        ]
        for s in sources
    ]
    print_table(console, ["source", "amount", "available", "taken", "requested", "achieved", "epochs"], rows)
    if mixture["limited_by"]:
        _say(console, f"{mixture['limited_by']!r} limits the mix: it is the first to run out.")
    for source in sources:
        tally = source["tally"]
        facts = {f"dropped ({reason})": count for reason, count in tally["dropped"].items()}
        facts |= {name.replace("_", " "): count for name, count in tally["counts"].items()}
        facts["held out"] = source["held_out"]
        if listed := ", ".join(f"{count:,} {what}" for what, count in facts.items() if count):
            _say(console, f"{source['name']!r} read {tally['rows_read']:,} rows: {listed}")
    if not raw:
        console.print()
        rows = [
            [
                s["name"],
                *(cell for u, share in s["shares"].items() for cell in (s["taken"][u], _percent(share))),
            ]
            for s in sources
        ]
        print_table(console, ["source", "rows", "share", "tokens", "share", "trained tokens", "share"], rows)


def _print_stages(console: "Console", mixture: Result) -> None:
    stages, unit = mixture["stages"], mixture["unit"]
    if len(stages) > 1:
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


def _print_splits(console: "Console", result: Result) -> None:
    sizes = ", ".join(f"{name} {split['rows']:,}" for name, split in result["splits"].items())
    console.print(f"\nrows: {sizes}")
    if result.get("dry_run"):
        console.print("This was a dry run: no mixture was written.", style="bold")
    else:
        _say(console, f"{result['path']} (identity {result['identity']})", "bold")
