"""Plain text: the tokenizer's usual encoding, then the end token once."""

from collections.abc import Set

import numpy as np

from mixprep.dataset.columns import sequence_columns
from mixprep.dataset.side_columns import of_text
from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError, suggest
from mixprep.findings import Option
from mixprep.inputs.rows import RawRows
from mixprep.ragged import Ints, Ragged, offsets_of
from mixprep.recipes.accounting import (
    DOUBLED_MARKER,
    JSON_SOURCE,
    QUOTED_TOKEN,
    Remark,
    Remarked,
    is_json_source,
)
from mixprep.recipes.base import BadRow, Recipe, TokenizedRows, text_faults
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.tldr_query import QueryFormat, unescape

# What base models end a document with. An instruct model's EOS is often the end of a turn instead.
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")


class TextRecipe(Recipe):
    roles = ("text",)
    option_names = ("max_length", "overlong", "special_text", "text_format", "end_token")
    ways_to_shorten = ("split", "truncate")

    def __init__(self, options: RecipeOptions, encoder: Encoder) -> None:
        super().__init__(options, encoder)
        if options.overlong == "drop-oldest-turns":
            raise OptionError(
                "plain text has no turns to drop. Give ", Option("overlong", "split"), ", truncate or drop."
            )
        self._format = None if options.text_format is None else _parse_format(options.text_format)
        self._end_id = (
            encoder.spec.info.eos_id if options.end_token is None else self._id_of(options.end_token)
        )

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return "text" in columns

    def reads(self) -> tuple[str, ...]:
        return tuple(self._format.fields) if self._format else self.roles

    def __call__(self, batch: RawRows) -> TokenizedRows:
        texts, kept, bad = self._texts(batch)
        ids = self.encoder.encode(texts)
        quoting = self._rows_quoting_control_tokens(texts, ids)
        if self.options.special_text == "escape" and len(quoting):
            ids = ids.replace(quoting, self.encoder.encode([texts[row] for row in quoting], escape=True))
        keep = ids.lengths > 0
        drops, counts = {"empty": kept[~keep].tolist()}, {"quoted_control_tokens": len(quoting)}
        if self.options.special_text == "drop":
            keep[quoting], drops["special_text"], counts = False, kept[quoting].tolist(), {}
        findings = QUOTED_TOKEN.at(kept[quoting].tolist()) if self.options.special_text == "keep" else []
        if not keep.all():
            rows = np.flatnonzero(keep)
            ids, kept, texts = ids.take(rows), kept[rows], [texts[row] for row in rows.tolist()]
        findings += self._findings(texts, ids, kept)
        text_of = dict(zip(kept.tolist(), texts, strict=True)) if self._loses_text else None
        ids = self._with_special_tokens(ids)
        longest = int(ids.lengths.max(initial=0))
        ids, kept = self._limit(ids, kept, drops, counts)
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

    def _id_of(self, token: str) -> int | None:
        spec = self.encoder.spec
        if token.lower() == "none":
            return None
        if token in spec.added_tokens:
            return spec.added_tokens[token]
        ids = self.encoder.encode([unescape(token)]).values
        if len(ids) != 1:
            raise OptionError(
                f"end_token is {token!r}, which is {len(ids)} tokens of {spec.info.name}, not one. "
                f"{suggest(token, spec.control_tokens)}"
            )
        return int(ids[0])

    def _texts(self, batch: RawRows) -> tuple[list[str], Ints, list[BadRow]]:
        """The text of each row that has one, the positions of those rows, and the other rows."""
        columns = {role: batch.column(role) for role in self.reads()}
        bad: dict[int, BadRow] = {}
        for role, values in columns.items():
            if self._format:
                values[:] = [str(value) if isinstance(value, int | float) else value for value in values]
            for at, fault in text_faults(values).items():
                bad.setdefault(at, BadRow(at, batch.name(role), fault))
        kept = np.delete(np.arange(len(batch)), list(bad))
        if bad:
            columns = {role: [values[at] for at in kept.tolist()] for role, values in columns.items()}
        texts = self._format.fill_all(columns) if self._format else columns["text"]
        return texts, kept, list(bad.values())

    def _findings(self, texts: list[str], ids: Ragged, kept: Ints) -> list[Remarked]:
        """`ids` have no special tokens yet, and no row is empty."""
        spec, doubled = self.encoder.spec, np.zeros(len(ids), bool)
        if spec.prefix:
            doubled |= ids.values[ids.offsets[:-1]] == spec.prefix[-1]
        if suffix := self._suffix():
            doubled |= ids.values[ids.offsets[1:] - 1] == suffix[0]
        sources = [row for row, text in enumerate(texts) if text[0] in "[{" and is_json_source(text)]
        findings = DOUBLED_MARKER.at(kept[doubled].tolist()) + JSON_SOURCE.at(kept[sources].tolist())
        eos = spec.special_tokens.get("eos_token")
        usual = next((token for token in _DOCUMENT_ENDS if token in spec.control_tokens), None)
        if (
            spec.chat_templates
            and usual
            and eos
            and eos not in _DOCUMENT_ENDS
            and self.options.end_token is None
        ):
            fix = ("To end them as in pretraining, add ", Option("end_token", f"'{usual}'"), ".")
            message = f"Documents end with {eos}, which ends a turn of a chat."
            findings += Remark("end_token", message, fix, "note").at(kept.tolist())
        return findings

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
        prefix, suffix = self.encoder.spec.prefix, self._suffix()
        if self._end_id is None or suffix[-1:] == [self._end_id]:
            return ids.wrap(prefix, suffix)
        lacks = ids.values[ids.offsets[1:] - 1] != self._end_id
        if suffix or lacks.all():
            return ids.wrap(prefix, [*suffix, self._end_id])
        ids = ids.wrap(prefix, ())
        return Ragged(
            np.insert(ids.values, ids.offsets[1:][lacks], self._end_id), offsets_of(ids.lengths + lacks)
        )

    def _limit(
        self, ids: Ragged, kept: Ints, drops: dict[str, list[int]], counts: dict[str, int]
    ) -> tuple[Ragged, Ints]:
        limit = self.options.max_length
        if limit is None or not (over := int((ids.lengths > limit).sum())):
            return ids, kept
        if self.options.overlong == "drop":
            fits = np.flatnonzero(ids.lengths <= limit)
            drops["overlong"] = kept[ids.lengths > limit].tolist()
            return ids.take(fits), kept[fits]
        if self.options.overlong == "truncate":
            counts.update(truncated=over, lost_end_marker=0 if self._end_id is None else over)
            return ids.cut(limit), kept
        parts = -(-ids.lengths // limit)
        row = np.repeat(np.arange(len(ids)), parts)
        starts = ids.offsets[row] + (np.arange(len(row)) - offsets_of(parts)[row]) * limit
        counts.update(split_documents=over, extra_rows_from_splitting=len(row) - len(ids))
        return Ragged(ids.values, np.append(starts, len(ids.values))), kept[row]


def _parse_format(text: str) -> QueryFormat:
    try:
        parsed = QueryFormat.parse(unescape(text))
    except OptionError as error:
        raise OptionError(str(error).replace("query_format", "text_format")) from error
    if not parsed.fields:
        raise OptionError("text_format names no column. Put one in braces, as in {question}.")
    return parsed
