"""The recipes `tldr` and `comparisons`, of "Learning to summarize from human feedback"."""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.arrow_types import to_array
from mixprep.dataset.columns import Columns, id_dtype, pair_columns, sequence_columns
from mixprep.dataset.kinds import PAIRS
from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError
from mixprep.findings import Option
from mixprep.inputs.rows import RawRows, lookup
from mixprep.ragged import Array, Ints, Ragged, to_arrow
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows, text_fault, text_faults
from mixprep.recipes.options import RecipeOptions, TldrOptions
from mixprep.recipes.tldr_query import QueryFormat, QueryTruncator, unescape

POST_FORMAT = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
# What `clean_up_tokenization_spaces` takes the first space out of.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")

_NEWS_FORMAT = "Article:\n{article}\n\nTL;DR:\n"


@dataclass(frozen=True)
class RowLayout:
    """How a row's query is made, and the most tokens of a response, alone and after its query."""

    truncator: QueryTruncator
    response_limit: int
    joined_limit: int


@dataclass(frozen=True)
class Queries:
    kept: Ints
    """The positions in the batch of the rows that have a query."""
    columns: Columns
    prompts: list[str]
    """Each `query`, stripped."""
    prompt_ids: Ragged


@dataclass(frozen=True)
class Responses:
    columns: Columns
    ids: Ragged
    """Query and response, cut at the limit."""
    prompt_length: Ints
    counted: dict[str, Array]
    """For each count in the summary, a mask of the rows that it includes."""


class SummaryRecipe(Recipe):
    """What both recipes share: a query that is cut to fit, and responses that end with EOS."""

    option_names = tuple(TldrOptions.__dataclass_fields__)
    keeps_input = True
    adds_pad_token = True
    limits: tuple[int, int]
    """The most tokens of a response, and of a query with its response."""
    preset_limits: tuple[int, int]

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        spec, separator = encoder.spec, unescape(options.truncate_text)
        if "eos_token" not in spec.special_tokens:
            raise OptionError(
                f"tokenizer {spec.info.name} has no EOS token to end a response. Use one that has."
            )
        if not separator:
            raise OptionError("truncate_text is empty. Give the text to cut at, such as '\\n'.")
        query = QueryFormat.parse(
            POST_FORMAT if options.query_format is None else unescape(options.query_format)
        )
        if not query.fields:
            raise OptionError("query_format names no field. Put one in braces, as in {post}.")
        response, joined = self.preset_limits if options.preset else self.limits
        self.layout = RowLayout(
            QueryTruncator(query, options.truncate_field, separator, options.query_length, encoder),
            options.max_response_length or response,
            options.max_query_response_length or joined,
        )
        self.eos, self.pad_id = spec.special_tokens["eos_token"], spec.added_tokens[options.pad_token]
        self._cleans_up = options.clean_up_spaces or spec.cleans_up_spaces
        self.dtype = id_dtype(spec.info.size)

    @cached_property
    def _query_pad_id(self) -> int:
        if (self.options.padding or ("pad" if self.options.preset else "space")) == "pad":
            return self.pad_id
        ids = self.encoder.encode([" "]).values
        if len(ids) != 1:
            raise OptionError(
                f"tokenizer {self.encoder.spec.info.name} has no id for one space. Add ",
                Option("padding", "pad"),
                ".",
            )
        return int(ids[0])

    def check_fields(
        self, columns: dict[str, list[Any]], names: Mapping[str, str], bad: dict[int, BadRow]
    ) -> None:
        """Adds the rows whose fields aren't text to `bad`, under `names`."""
        for name, values in columns.items():
            # A format may print a number, but the post's own fields are text.
            if name not in ("subreddit", "title", "post", "article", self.options.truncate_field):
                values[:] = [str(value) if isinstance(value, int | float) else value for value in values]
            for at, row in text_faults(values, names[name]).items():
                bad.setdefault(at, row)

    def queries(
        self, layout: RowLayout, fields: dict[str, list[Any]], bad: dict[int, BadRow], counts: Counter[str]
    ) -> Queries:
        """The queries of the rows that aren't in `bad`, to which it adds those that can't be cut to fit."""
        truncator, kept = layout.truncator, np.delete(np.arange(len(next(iter(fields.values())))), list(bad))
        texts = truncator.format.fill_all(
            {name: [values[at] for at in kept.tolist()] for name, values in fields.items()}
        )
        ids = self.encoder.encode(texts, special=True)
        cut = []
        for row in np.flatnonzero(ids.lengths > truncator.limit).tolist():
            at = int(kept[row])
            own = {name: values[at] for name, values in fields.items()}
            shorter = truncator.cut(own) if truncator.field in own else None
            if shorter is None:
                cause = f"the query has over {truncator.limit} tokens even without it"
                bad[at] = BadRow(at, truncator.field, cause, fix=("Raise ", Option("query_length"), "."))
            else:
                texts[row] = shorter
                cut.append(row)
        if cut:
            ids = ids.replace(np.array(cut), self.encoder.encode([texts[row] for row in cut], special=True))
            counts["truncated"] += len(cut)
        if len(fits := np.flatnonzero(ids.lengths <= truncator.limit)) < len(ids):
            ids, kept, texts = ids.take(fits), kept[fits], [texts[row] for row in fits]

        left = self.options.pad_side == "left"
        padded = Ragged.from_matrix(ids.padded(truncator.limit, self._query_pad_id, self.dtype, left=left))
        # Padding leaves no trace in the text if it is special, or is white space at the start.
        if self.encoder.is_plain and (left or self._query_pad_id == self.pad_id) and not self._cleans_up:
            decoded = [text.lstrip() for text in self.encoder.round_trip(texts, ids)]
        else:
            decoded = self._decode(padded)
        columns = {"query_token": padded.to_arrow(), "query": to_array(decoded, pa.string())}
        if self.options.preset:
            columns["query_token_len"] = to_arrow(ids.lengths.astype(np.int32))
        prompts = [query.strip() for query in decoded]
        if changed := [row for row, text in enumerate(texts) if prompts[row] != text]:
            ids = ids.replace(
                np.array(changed), self.encoder.encode([prompts[row] for row in changed], special=True)
            )
        return Queries(kept, columns, prompts, ids)

    def _decode(self, ids: Ragged) -> list[str]:
        texts = self.encoder.decode(ids, skip_special=True)
        if self._cleans_up:
            for spaced in _SPACED:
                texts = [text.replace(spaced, spaced.strip()) for text in texts]
        return [text.lstrip() for text in texts]

    def responses(self, layout: RowLayout, name: str, texts: list[str], queries: Queries) -> Responses:
        """The columns NAME and query_NAME, each with its ids and their count."""
        texts = [text + self.eos for text in texts]
        joined = [prompt + text for prompt, text in zip(queries.prompts, texts, strict=True)]
        # No token reaches across the space between a query and its response, so their ids can be joined.
        is_joined = self.encoder.is_plain and all(text.startswith(" ") for text in texts)
        alone = self.encoder.encode(texts, sample=not is_joined)
        if is_joined:
            whole = queries.prompt_ids.join(alone)
            self.encoder.check_sample(joined, whole)
            shared = queries.prompt_ids.lengths
        else:
            whole = self.encoder.encode(joined, special=True)
            shared = whole.common_prefix(queries.prompt_ids)
        ids, prompt_length = whole.cut(layout.joined_limit), np.minimum(shared, layout.joined_limit)
        columns = self._text_columns(name, texts, alone, layout.response_limit)
        columns |= self._text_columns(f"query_{name}", joined, whole, layout.joined_limit)
        if self.options.preset:
            labels = ids.padded(layout.joined_limit, self.pad_id, self.dtype)
            labels[np.arange(layout.joined_limit) < prompt_length[:, None]] = self.pad_id
            columns[f"query_{name}_token_response_label"] = Ragged.from_matrix(labels).to_arrow()
        counted = {
            "lost_end_marker": whole.lengths > layout.joined_limit,
            "lone_response_lost_end_marker": alone.lengths > layout.response_limit,
            "response_cut_away": prompt_length == ids.lengths,
        }
        return Responses(columns, ids, prompt_length, counted)

    def _text_columns(self, name: str, texts: list[str], ids: Ragged, limit: int) -> Columns:
        return {
            name: to_array(texts, pa.string()),
            f"{name}_token": Ragged.from_matrix(
                ids.cut(limit).padded(limit, self.pad_id, self.dtype)
            ).to_arrow(),
            f"{name}_token_len": to_arrow(ids.lengths.astype(np.int32)),
        }


class TldrRecipe(SummaryRecipe):
    roles = ("subreddit", "title", "post", "summary")
    limits = (48, 560)
    preset_limits = (53, 562)

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return {"post", "summary"} <= columns

    def reads(self) -> tuple[str, ...]:
        return (*self.layout.truncator.format.fields, "summary")

    def __call__(self, batch: RawRows) -> TokenizedRows:
        summaries, counts = batch.column("summary"), Counter[str]()
        bad = text_faults(summaries, batch.name("summary"))
        names = {field: batch.name(field) for field in self.layout.truncator.format.fields}
        fields = {field: batch.column(field) for field in names}
        self.check_fields(fields, names, bad)
        queries = self.queries(self.layout, fields, bad, counts)
        texts = [f" {summaries[at]}" for at in queries.kept.tolist()]
        response = self.responses(self.layout, "reference_response", texts, queries)
        counts.update({name: int(rows.sum()) for name, rows in response.counted.items()})
        trained = ~response.ids.leading(response.prompt_length)
        common = sequence_columns(response.ids, trained, self.encoder.spec.info.size)
        return TokenizedRows(
            queries.columns | response.columns | common, queries.kept, list(bad.values()), counts=counts
        )


class ComparisonsRecipe(SummaryRecipe):
    kind = PAIRS
    roles = ("info", "summaries", "choice")
    limits = (153, 665)
    preset_limits = (169, 638)

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        truncator = QueryTruncator(QueryFormat.parse(_NEWS_FORMAT), "article", "\n", 1919, encoder)
        self.news_layout = RowLayout(
            truncator, options.max_response_length or (155 if options.preset else 153), 2021
        )

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return {"info", "summaries", "choice"} <= columns

    def split_suffixes(self, batch: RawRows) -> list[str]:
        return ["_cnndm" if _is_news(info) else "" for info in batch.column("info")]

    def __call__(self, batch: RawRows) -> TokenizedRows:
        infos, pairs, choices = (batch.column(role) for role in self.roles)
        layout, counts = self.news_layout if any(map(_is_news, infos[:1])) else self.layout, Counter[str]()
        faults = enumerate(map(_fault, infos, pairs, choices))
        bad = {at: BadRow(at, batch.name(fault[0]) + fault[1], fault[2]) for at, fault in faults if fault}
        names = {field: f"{batch.name('info')}.{field}" for field in layout.truncator.format.fields}
        columns = {
            f: [None if at in bad else lookup(info, f) for at, info in enumerate(infos)] for f in names
        }
        self.check_fields(columns, names, bad)
        queries = self.queries(layout, columns, bad, counts)
        kept = queries.kept.tolist()

        sides, policies, made = [], [], dict(queries.columns)
        for side in (0, 1):
            texts = [lookup(pairs[at][side], "text") for at in kept]
            sides.append(self.responses(layout, f"response{side}", texts, queries))
            policies.append([lookup(pairs[at][side], "policy") for at in kept])
            made |= sides[side].columns | {f"response{side}_policy": to_array(policies[side], pa.string())}
        made["policies"] = to_array(
            ["--".join(sorted(pair)) for pair in zip(*policies, strict=True)], pa.string()
        )
        counts.update(
            {name: int((rows | sides[1].counted[name]).sum()) for name, rows in sides[0].counted.items()}
        )

        choice = np.array([int(choices[at]) for at in kept], np.int64)
        if self.options.preset:
            made |= _by_choice(made, "chosen", choice) | _by_choice(made, "rejected", 1 - choice)
        first, second = (side.ids.to_arrow() for side in sides)
        chosen, rejected = (Ragged.from_arrow(_pick(first, second, which)) for which in (choice, 1 - choice))
        prompt_length = np.minimum(sides[0].prompt_length, sides[1].prompt_length)
        made |= pair_columns(chosen, rejected, prompt_length, self.encoder.spec.info.size)
        return TokenizedRows(made, queries.kept, list(bad.values()), counts=counts)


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
