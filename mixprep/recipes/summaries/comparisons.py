"""A post or a news article, two summaries, and which of them a person preferred."""

from collections import Counter
from collections.abc import Set
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.encoding.encoder import Encoder
from mixprep.ragged import Ints, Ragged, to_arrow
from mixprep.recipes.base import BadRow, Prepared, text_fault
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.summaries.query import Cutter, QueryFormat
from mixprep.recipes.summaries.shared import Shape, SummaryRecipe
from mixprep.sources.batch import Batch, lookup
from mixprep.store.columns import Columns, pair_columns

_NEWS_FORMAT = "Article:\n{article}\n\nTL;DR:\n"


class ComparisonsRecipe(SummaryRecipe):
    kind = "pairs"
    roles = ("info", "summaries", "choice")
    limits = (153, 665)
    preset_limits = (169, 638)

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        cutter = Cutter(QueryFormat.parse(_NEWS_FORMAT), "article", "\n", 1919, encoder)
        self.news_shape = Shape(cutter, options.max_response_length or (155 if options.preset else 153), 2021)

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return {"info", "summaries", "choice"} <= columns

    def split_suffixes(self, batch: Batch) -> list[str]:
        return ["_cnndm" if _is_news(info) else "" for info in batch.column("info")]

    def __call__(self, batch: Batch) -> Prepared:
        infos, pairs, choices = (batch.column(role) for role in self.roles)
        shape, counts = self.news_shape if any(map(_is_news, infos[:1])) else self.shape, Counter[str]()
        faults = enumerate(map(_fault, infos, pairs, choices))
        bad = {at: BadRow(at, batch.name(fault[0]) + fault[1], fault[2]) for at, fault in faults if fault}
        names = {field: f"{batch.name('info')}.{field}" for field in shape.cutter.format.fields}
        columns = {
            f: [None if at in bad else lookup(info, f) for at, info in enumerate(infos)] for f in names
        }
        self.check_fields(columns, names, bad)
        queries = self.queries(shape, columns, bad, counts)
        kept = queries.kept.tolist()

        sides, policies, made = [], [], dict(queries.columns)
        for side in (0, 1):
            texts = [lookup(pairs[at][side], "text") for at in kept]
            sides.append(self.responses(shape, f"response{side}", texts, queries))
            policies.append([lookup(pairs[at][side], "policy") for at in kept])
            made |= sides[side].columns | {f"response{side}_policy": pa.array(policies[side], pa.string())}
        made["policies"] = pa.array(
            ["--".join(sorted(pair)) for pair in zip(*policies, strict=True)], pa.string()
        )
        counts.update(
            {name: int((rows | sides[1].facts[name]).sum()) for name, rows in sides[0].facts.items()}
        )

        choice = np.array([int(choices[at]) for at in kept], np.int64)
        if self.options.preset:
            made |= _by_choice(made, "chosen", choice) | _by_choice(made, "rejected", 1 - choice)
        first, second = (side.ids.to_arrow() for side in sides)
        chosen, rejected = (Ragged.from_arrow(_pick(first, second, which)) for which in (choice, 1 - choice))
        prompt_length = np.minimum(sides[0].prompt_length, sides[1].prompt_length)
        made |= pair_columns(chosen, rejected, prompt_length, self.encoder.spec.info.size)
        return Prepared(made, queries.kept, list(bad.values()), counts=counts)


def _is_news(info: Any) -> bool:
    return isinstance(info, dict) and lookup(info, "post") is None and lookup(info, "article") is not None


def _fault(info: Any, summaries: Any, choice: Any) -> tuple[str, str, str] | None:
    """The role, the path within it, and the cause."""
    if not isinstance(info, dict):
        return "info", "", "it must be an object with the post's fields"
    if (
        not isinstance(summaries, list)
        or len(summaries) != 2
        or not all(isinstance(s, dict) for s in summaries)
    ):
        return "summaries", "", "it must be a list of two objects, each with text and policy"
    for side, summary in enumerate(summaries):
        for key in ("text", "policy"):
            if fault := text_fault(lookup(summary, key)):
                return "summaries", f"[{side}].{key}", fault
    if isinstance(choice, bool) or choice not in (0, 1, "0", "1"):
        return "choice", "", f"it is {choice!r}, and must be 0 or 1"
    return None


def _pick(first: pa.Array, second: pa.Array, which: Ints) -> pa.Array:
    return pa.concat_arrays([first, second]).take(to_arrow(np.arange(len(which)) + which * len(which)))


def _by_choice(columns: Columns, name: str, which: Ints) -> Columns:
    """The `response0` and `response1` columns again, as `name`, from the side that `which` gives."""
    return {
        column.replace("response0", name): _pick(
            array, columns[column.replace("response0", "response1")], which
        )
        for column, array in columns.items()
        if "response0" in column
    }
