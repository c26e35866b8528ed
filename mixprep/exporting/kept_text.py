"""Exports whose trainer tokenizes for itself: DPO, KTO, GRPO and verl. It has to arrive at our ids.

So whatever decides how it renders a row goes with the export, and what can't is refused.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mixprep.arrow_types import from_arrow
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.views import TEMPLATE_COLUMNS
from mixprep.errors import DataError
from mixprep.exporting.options import ExportOptions
from mixprep.findings import Option, Word, warn

TOOLS, VARIABLES = TEMPLATE_COLUMNS
"""The columns that hold each row's tools, and its template variables."""


def holds_text(dataset: Dataset, columns: Collection[str]) -> bool:
    """Whether these columns give a trainer the conversations, or prompts, that the ids were made from."""
    return dataset.kind.has_tokens and not {"messages", "prompt"}.isdisjoint(columns)


def was_built_with(dataset: Dataset, option: str) -> bool:
    """Whether the command, or the config for any of its sources, set that option of `tokenize`."""
    options = dataset.manifest.options
    return any(each.get(option) for each in (options, *options.get("sources", ())))


@dataclass(frozen=True)
class KeptText:
    dataset: Dataset
    options: ExportOptions
    trainer: str

    def values(self, column: str) -> Iterator[Any]:
        """Each exported row's value, which is None where its split lacks the column."""
        for split in map(self.dataset.split, self.options.splits):
            if column not in split.schema.names:
                yield None
                continue
            for batch in split.batches([column]):
                yield from from_arrow(batch[column])

    @cached_property
    def variables(self) -> Mapping[str, Any] | None:
        """The template variables that all rows share. None if they differ."""
        rows = (json.dumps(each or {}, sort_keys=True) for each in self.values(VARIABLES))
        first = next(rows)
        return dict(json.loads(first)) if all(each == first for each in rows) else None

    def check(self, *, instead: str) -> None:
        """Refuses text from which the trainer would make other ids. `instead` says what else to export."""
        for words in self._obstacles():
            if not self.options.inexact_text:
                raise DataError(*words, f" {instead}, or add --inexact-text to accept that.")
            warn("inexact_text", *words)

    def differing_rows(self) -> int:
        """Of a mixture, this counts all rows of its sources, taken or not."""
        manifest = self.dataset.manifest
        tallies = [manifest.splits[name].tally for name in self.options.splits]
        if manifest.mixture and "train" in self.options.splits:
            tallies += manifest.mixture.tallies().values()
        return sum(tally.counts.get("text_differs", 0) for tally in tallies)

    def _obstacles(self) -> Iterator[tuple[Word, ...]]:
        dataset, trainer = self.dataset, self.trainer
        if differing := self.differing_rows():
            yield (
                f"{trainer} would make or train other tokens than those stored, from the text of "
                f"{differing:,} row(s) of {dataset.home}{' or its sources' if dataset.is_mixture else ''}. "
                "Text can't hold a masked turn, a cut, a prefill or a quoted control token.",
            )
        if any(found.code == "two_templates" for found in dataset.manifest.findings):
            yield (f"the sources of {dataset.home} differ in their chat templates, and {trainer} takes one.",)
        has_variables = any(VARIABLES in dataset.split(name).schema.names for name in self.options.splits)
        if not has_variables and was_built_with(dataset, "template_vars"):
            yield (
                f"{dataset.home} was made with ",
                Option("template_vars"),
                f", and its rows don't hold them, so {trainer} would render without them. To store them, "
                "build it again.",
            )
        if has_variables and dataset.kind.has_answers and None in self.values(VARIABLES):
            yield (
                f"some rows of {dataset.home} have no {VARIABLES}, and {trainer} fails on those. To store "
                "them, tokenize their source again.",
            )
        # The trainers of prompts read neither column.
        if not dataset.kind.has_answers:
            if any(self.values(TOOLS)):
                yield (f"prompts of {dataset.home} have their own tools, which {trainer} would leave out.",)
            if self.variables is None:
                yield (
                    f"the prompts of {dataset.home} differ in their template variables, and {trainer} takes "
                    "one set for all.",
                )
