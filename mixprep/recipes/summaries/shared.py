"""What `tldr` and `comparisons` share: the query's columns, and those of a response after it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.encoding.encoder import Encoder
from mixprep.encoding.shortcuts import encode_joined, round_trip
from mixprep.errors import OptionError
from mixprep.ragged import Array, Ints, Ragged, to_arrow
from mixprep.recipes.base import BadRow, Recipe, text_faults
from mixprep.recipes.options import RecipeOptions, TldrOptions
from mixprep.recipes.summaries.query import Cutter, QueryFormat, unescape
from mixprep.store.columns import Columns, id_dtype

POST_FORMAT = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True)
class Shape:
    cutter: Cutter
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
    facts: dict[str, Array]
    """Masks of the rows to count."""


class SummaryRecipe(Recipe):
    option_names = tuple(TldrOptions.__dataclass_fields__)
    keeps_input = True
    adds_pad_token = True
    limits: tuple[int, int]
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
        self.shape = Shape(
            Cutter(query, options.truncate_field, separator, options.query_length, encoder),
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
                f"tokenizer {self.encoder.spec.info.name} has no id for one space. Add --padding pad."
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
            for at, fault in text_faults(values).items():
                bad.setdefault(at, BadRow(at, names[name], fault))

    def queries(
        self, shape: Shape, fields: dict[str, list[Any]], bad: dict[int, BadRow], counts: Counter[str]
    ) -> Queries:
        """The queries of the rows that aren't in `bad`, to which it adds those that can't be cut to fit."""
        cutter, kept = shape.cutter, np.delete(np.arange(len(next(iter(fields.values())))), list(bad))
        texts = cutter.format.fill_all(
            {name: [values[at] for at in kept.tolist()] for name, values in fields.items()}
        )
        ids = self.encoder.encode(texts, special=True)
        cut = []
        for row in np.flatnonzero(ids.lengths > cutter.limit).tolist():
            at = int(kept[row])
            own = {name: values[at] for name, values in fields.items()}
            shorter = cutter.cut(own) if cutter.field in own else None
            if shorter is None:
                cause = f"the query has over {cutter.limit} tokens even without it. Raise --query-length"
                bad[at] = BadRow(at, cutter.field, cause)
            else:
                texts[row] = shorter
                cut.append(row)
        if cut:
            ids = ids.replace(np.array(cut), self.encoder.encode([texts[row] for row in cut], special=True))
            counts["truncated"] += len(cut)
        if len(fits := np.flatnonzero(ids.lengths <= cutter.limit)) < len(ids):
            ids, kept, texts = ids.take(fits), kept[fits], [texts[row] for row in fits]

        left = self.options.pad_side == "left"
        padded = Ragged.from_matrix(ids.padded(cutter.limit, self._query_pad_id, self.dtype, left=left))
        # Padding leaves no trace in the text if it is special, or is white space at the start.
        if self.encoder.plain and (left or self._query_pad_id == self.pad_id) and not self._cleans_up:
            decoded = [text.lstrip() for text in round_trip(self.encoder, texts, ids)]
        else:
            decoded = self._decode(padded)
        columns = {"query_token": padded.to_arrow(), "query": pa.array(decoded, pa.string())}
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

    def responses(self, shape: Shape, name: str, texts: list[str], queries: Queries) -> Responses:
        """The columns NAME and query_NAME, each with its ids and their count."""
        texts = [text + self.eos for text in texts]
        joined = [prompt + text for prompt, text in zip(queries.prompts, texts, strict=True)]
        alone = self.encoder.encode(texts)
        whole = encode_joined(self.encoder, joined, queries.prompt_ids, texts, alone)
        ids = whole.cut(shape.joined_limit)
        prompt_length = ids.common_prefix(queries.prompt_ids)
        columns = self._text_columns(name, texts, alone, shape.response_limit)
        columns |= self._text_columns(f"query_{name}", joined, whole, shape.joined_limit)
        if self.options.preset:
            labels = ids.padded(shape.joined_limit, self.pad_id, self.dtype)
            labels[np.arange(shape.joined_limit) < prompt_length[:, None]] = self.pad_id
            columns[f"query_{name}_token_response_label"] = Ragged.from_matrix(labels).to_arrow()
        facts = {
            "lost_end_marker": whole.lengths > shape.joined_limit,
            "lone_response_lost_end_marker": alone.lengths > shape.response_limit,
            "response_cut_away": prompt_length == ids.lengths,
        }
        return Responses(columns, ids, prompt_length, facts)

    def _text_columns(self, name: str, texts: list[str], ids: Ragged, limit: int) -> Columns:
        return {
            name: pa.array(texts, pa.string()),
            f"{name}_token": Ragged.from_matrix(
                ids.cut(limit).padded(limit, self.pad_id, self.dtype)
            ).to_arrow(),
            f"{name}_token_len": to_arrow(ids.lengths.astype(np.int32)),
        }
