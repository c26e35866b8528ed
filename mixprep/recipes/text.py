"""Plain text: the tokenizer's usual encoding, then the end token once."""

import re
from collections.abc import Set

import numpy as np

from mixprep.dataset.columns import sequence_columns
from mixprep.dataset.side_columns import of_text
from mixprep.encoding.encoder import Encoder
from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError, suggest
from mixprep.inputs.rows import RawRows
from mixprep.ragged import Ints, Ragged, offsets_of
from mixprep.recipes.accounting import (
    ESCAPED_TOKEN,
    JSON_SOURCE,
    is_json_source,
)
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows, text_faults
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.tldr_query import QueryFormat, unescape

# What base models end a document with. An instruct model's EOS is often the end of a turn instead.
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_TURN_END = re.compile(r"im_end|eot|turn|^<\|end\|>$", re.IGNORECASE)


class TextRecipe(Recipe):
    revision = 2
    roles = ("text",)
    option_names = ("max_length", "overlong", "special_text", "text_format", "end_token")
    ways_to_shorten = ("split", "truncate")

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        text = options.text_format
        self._format = None if text is None else QueryFormat.of_columns(text, "text_format")
        self._end_id = end_id(options.end_token, encoder)

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return "text" in columns

    def reads(self) -> tuple[str, ...]:
        return tuple(self._format.fields) if self._format else self.roles

    def __call__(self, batch: RawRows) -> TokenizedRows:
        texts, kept, bad = self._texts(batch)
        ids = self.encoder.encode(texts)
        quoting = self._rows_quoting_control_tokens(texts, ids)
        escaped = self._to_escape(texts, quoting)
        if len(escaped):
            ids = ids.replace(escaped, self.encoder.encode([texts[row] for row in escaped], escape=True))
        keep = ids.lengths > 0
        drops, counts = {"empty": kept[~keep].tolist()}, {"quoted_control_tokens": len(quoting)}
        if self.options.special_text == "drop":
            keep[quoting], drops["special_text"], counts = False, kept[quoting].tolist(), {}
        findings = ESCAPED_TOKEN.at(kept[escaped].tolist()) if self.options.special_text == "auto" else []
        if not keep.all():
            rows = np.flatnonzero(keep)
            ids, kept, texts = ids.take(rows), kept[rows], [texts[row] for row in rows.tolist()]
        sources = [row for row, text in enumerate(texts) if text[0] in "[{" and is_json_source(text)]
        findings += JSON_SOURCE.at(kept[sources].tolist())
        text_of = dict(zip(kept.tolist(), texts, strict=True)) if self._loses_text else None
        ids = self._with_special_tokens(ids)
        longest = int(ids.lengths.max(initial=0))
        ids, kept = limited(
            ids, kept, self.options.max_length, self.options.overlong or "split", drops, counts
        )
        if self._end_id is not None and "truncated" in counts:
            counts["lost_end_marker"] = counts["truncated"]
        columns = sequence_columns(ids, None, self.encoder.spec.info.size)
        # The pieces of a split document share its text, which only the first needs.
        plain = (
            None if text_of is None else [of_text(text_of.pop(position, "")) for position in kept.tolist()]
        )
        return TokenizedRows(
            columns, kept, bad, drops, counts, plain_text=plain, findings=findings, longest=longest
        )

    @property
    def _loses_text(self) -> bool:
        """Whether decoding a row's ids may not give its text back, so that filters need it stored."""
        pipeline = self.encoder.pipeline
        return pipeline is None or pipeline.table is None or self.options.overlong == "truncate"

    def _texts(self, batch: RawRows) -> tuple[list[str], Ints, list[BadRow]]:
        """The text of each row that has one, the positions of those rows, and the other rows."""
        columns = {role: batch.column(role) for role in self.reads()}
        bad: dict[int, BadRow] = {}
        for role, values in columns.items():
            if self._format:
                values[:] = [str(value) if isinstance(value, int | float) else value for value in values]
            for at, row in text_faults(values, batch.name(role)).items():
                bad.setdefault(at, row)
        kept = np.delete(np.arange(len(batch)), list(bad))
        if bad:
            columns = {role: [values[at] for at in kept.tolist()] for role, values in columns.items()}
        texts = self._format.fill_all(columns) if self._format else columns["text"]
        return texts, kept, list(bad.values())

    def _to_escape(self, texts: list[str], quoting: Ints) -> Ints:
        if self.options.special_text == "auto":
            return quoting[[not self.encoder.spec.is_formatted(texts[row]) for row in quoting.tolist()]]
        return quoting if self.options.special_text == "escape" else quoting[:0]

    def _rows_quoting_control_tokens(self, texts: list[str], ids: Ragged) -> Ints:
        controls = self.encoder.spec.control_tokens
        if not controls or ids.values.max(initial=0) < min(controls.values()):
            return np.empty(0, np.int64)
        is_control = np.zeros(self.encoder.spec.info.size, bool)
        is_control[list(controls.values())] = True
        near = np.flatnonzero((ids.values >= min(controls.values())) & (ids.values <= max(controls.values())))
        rows = np.searchsorted(ids.offsets, near[is_control[ids.values[near]]], side="right") - 1
        # The unknown token is a control token too, and comes up without being quoted.
        quoting = [
            row for row in sorted(set(rows.tolist())) if any(token in texts[row] for token in controls)
        ]
        return np.array(quoting, np.int64)

    def _suffix(self) -> list[int]:
        """What the tokenizer puts after a text by itself, less its EOS if another token takes that place."""
        spec = self.encoder.spec
        return [token for token in spec.suffix if token != spec.info.eos_id or token == self._end_id]

    def _with_special_tokens(self, ids: Ragged) -> Ragged:
        """No row is empty. One that starts or ends with such a token already doesn't get it twice."""
        prefix, suffix = self.encoder.spec.prefix, self._suffix()
        if self._end_id is not None and suffix[-1:] != [self._end_id]:
            suffix.append(self._end_id)
        has_first = ids.values[ids.offsets[:-1]] == (prefix[-1] if prefix else -1)
        has_last = ids.values[ids.offsets[1:] - 1] == (suffix[0] if suffix else -1)
        ids = ids.wrap(prefix, suffix)
        if not (has_first.any() or has_last.any()):
            return ids
        doubled = [ids.offsets[:-1][has_first] + len(prefix) - 1, ids.offsets[1:][has_last] - len(suffix)]
        return Ragged(
            np.delete(ids.values, np.concatenate(doubled)), offsets_of(ids.lengths - has_first - has_last)
        )


def end_id(token: str | None, encoder: Encoder) -> int | None:
    """The id that ends a document, given the option `end_token`."""
    spec = encoder.spec
    if token is None:
        return _document_end(spec)
    if token.lower() == "none":
        return None
    if token in spec.added_tokens:
        return spec.added_tokens[token]
    ids = encoder.encode([unescape(token)]).values
    if len(ids) != 1:
        raise OptionError(
            f"end_token is {token!r}, which is {len(ids)} tokens of {spec.info.name}, not one. "
            f"{suggest(token, spec.control_tokens)}"
        )
    return int(ids[0])


def _document_end(spec: TokenizerSpec) -> int | None:
    """EOS, unless that ends a turn of a chat, and the tokenizer has the token that ends a document too."""
    eos = spec.special_tokens.get("eos_token", "")
    ends_turn = _TURN_END.search(eos) or any(eos in template for template in spec.chat_templates.values())
    usual = (spec.control_tokens[token] for token in _DOCUMENT_ENDS if token in spec.control_tokens)
    return (
        next(usual, spec.info.eos_id) if eos and ends_turn and eos not in _DOCUMENT_ENDS else spec.info.eos_id
    )


def limited(
    rows: Ragged, kept: Ints, limit: int | None, way: str, drops: dict[str, list[int]], counts: dict[str, int]
) -> tuple[Ragged, Ints]:
    """The rows and their positions once those over `limit` are dropped, cut or split, which it counts."""
    if limit is None or not (over := int((rows.lengths > limit).sum())):
        return rows, kept
    if way == "drop":
        fits = np.flatnonzero(rows.lengths <= limit)
        drops["overlong"] = kept[rows.lengths > limit].tolist()
        return rows.take(fits), kept[fits]
    if way == "truncate":
        counts["truncated"] = over
        return rows.cut(limit), kept
    parts = -(-rows.lengths // limit)
    row = np.repeat(np.arange(len(rows)), parts)
    starts = rows.offsets[row] + (np.arange(len(row)) - offsets_of(parts)[row]) * limit
    counts.update(split_documents=over, extra_rows_from_splitting=len(row) - len(rows))
    return Ragged(rows.values, np.append(starts, len(rows.values))), kept[row]
