"""What the documents of a prepared split say, as plain text with no markup.

Conversations bring that text with them (see `dataset/side_columns.py`). Raw rows and TL;DR rows have it in
their columns. Plain text is decoded from its ids. All three give the same words for the same input.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.arrow_types import from_arrow
from mixprep.dataset.columns import IGNORE
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.side_columns import TURN_BORDER, PlainText, of_text, read_side_columns, texts_in
from mixprep.dataset.split import StoredSplit
from mixprep.encoding.pipeline import Decoder
from mixprep.errors import DataError
from mixprep.inputs.options import fold
from mixprep.inputs.rows import RawRows, Row, lookup
from mixprep.ragged import Ints, Ragged, offsets_of, ranges, to_arrow, to_numpy
from mixprep.recipes.options import RecipeOptions
from mixprep.remote.opening import open_dataset

# About this many bytes of text are worked on at a time.
_BATCH_BYTES = 1 << 20
_BYTES_PER_TOKEN = 4

_SUMMARY_COLUMNS = (("title", "post", "summary"), ("info", "summaries"))
_NOT_SAID = ("system", "system_prompt", "tools", "functions")

# In decoded chats, with each control token replaced by NUL: a system turn, and the role that opens any other.
_SYSTEM_TURN = re.compile(r"\0\s*(?:system|developer)\b\0?([^\0]*)")
_TURN_START = re.compile(r"\0\s*(?:user|assistant|model|tool|ipython)\b")


@dataclass(frozen=True)
class SplitAddress:
    """How a worker finds a split of a source."""

    source: str
    location: str
    identity: str
    name: str

    @staticmethod
    def of(source: str, dataset: Dataset, split: StoredSplit) -> "SplitAddress":
        return SplitAddress(source, dataset.home.location, dataset.identity, split.name)

    def open(self) -> StoredSplit:
        dataset = open_dataset(self.location)
        if dataset.identity != self.identity:
            raise DataError(
                f"source {self.source!r} changed while it was being mixed. Run the command again."
            )
        return dataset.split(self.name)


class TextSplit:
    """A split, and a way to read its text. It can be sent to a worker, which opens the split again."""

    def __init__(
        self,
        source: str,
        dataset: Dataset,
        rows: StoredSplit,
        columns: Mapping[str, str] | None = None,
        tokenizer_json: bytes | None = None,
    ) -> None:
        """`columns` gives, for each name that the mixture uses, the stored column. Default: as stored."""
        self.address, self.rows = SplitAddress.of(source, dataset, rows), rows
        self.columns = {name: name for name in rows.schema.names} if columns is None else dict(columns)
        self.tokenizer_json = tokenizer_json
        self._vocabulary = dataset.manifest.tokenizer and dataset.manifest.tokenizer.vocabulary

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("rows", "_decoder")}

    @cached_property
    def rows(self) -> StoredSplit:
        return self.address.open()

    def key_of(self, shard: int) -> object:
        """A JSON value with all that decides what is read from one shard."""
        return [self.rows.info.shards[shard].checksum, self._text_columns, self._vocabulary]

    @cached_property
    def _text_columns(self) -> dict[str, str]:
        """The columns that hold the text, if any do: all those of raw rows, or the input's of TL;DR rows."""
        if not self.rows.kind.has_tokens:
            return self.columns
        stored = {fold(name): name for name in self.rows.schema.names}
        for names in _SUMMARY_COLUMNS if "query_token" in stored else ():
            if all(name in stored for name in names):
                return {name: stored[name] for name in names}
        return {}

    @property
    def has_prompts(self) -> bool:
        """False for plain text, where there is no need to look."""
        return not self.rows.kind.is_plain_text(self.rows.schema.names)

    def lacks_plain_text(self) -> bool:
        """Whether its conversations have only ids, from which markup is removed as far as it can be."""
        if self._text_columns or not self.has_prompts:
            return False
        return read_side_columns(self.rows.path(0)) is None

    def knows_turns(self, shard: int) -> bool:
        """Whether `texts` is sure of each turn's borders, and of the system prompt."""
        if self._text_columns or not self.has_prompts:
            return True
        side = read_side_columns(self.rows.path(shard))
        return side is not None and "system" in side.schema.names

    def texts(self, shard: int, documents: Ints | None = None) -> Iterator[list[PlainText]]:
        """The text of a shard's documents, or of those at these positions, a batch at a time."""
        split = self.rows
        borders = np.flatnonzero(np.append(split.document_starts(shard), True))
        chosen = np.arange(len(borders) - 1) if documents is None else documents
        side = None if self._text_columns else read_side_columns(split.path(shard))
        for batch in _in_batches(chosen, self._sizes(shard, borders)[chosen]):
            firsts = borders[batch]
            if side is not None:
                yield texts_in(side.take(to_arrow(firsts)))
            elif self._text_columns:
                rows = rows_of(split, firsts + split.starts[shard], self._text_columns)
                # Tokenized rows have text columns only if a TL;DR recipe made them.
                texts = text_of_rows(rows) if not split.kind.has_tokens else map(_summary_text, rows)
                yield [text or of_text(_all_text(row)) for text, row in zip(texts, rows, strict=True)]
            else:
                yield self._decode(firsts + split.starts[shard], borders[batch + 1] - firsts)

    def _sizes(self, shard: int, borders: Ints) -> Ints:
        """About how many bytes of text each document has."""
        if not self.rows.kind.has_tokens:
            info = self.rows.info.shards[shard]
            return np.diff(borders) * (info.bytes // info.rows)
        lengths = to_numpy(self.rows.shard_columns(shard, ["length"])["length"])
        return np.diff(offsets_of(lengths)[borders]) * _BYTES_PER_TOKEN

    @cached_property
    def _decoder(self) -> Decoder:
        if self.tokenizer_json is None:
            raise DataError(
                f"source {self.address.source!r} has no tokenizer/tokenizer.json, so its words can't be read "
                "from its ids. Tokenize it with a version of the tokenizer that has that file."
            )
        return Decoder(self.tokenizer_json)

    def _decode(self, firsts: Ints, counts: Ints) -> list[PlainText]:
        """The documents that start at these rows of the split, and have this many rows."""
        split = self.rows
        if not self.has_prompts:
            ids = Ragged.from_arrow(split.take(ranges(firsts, counts), ["input_ids"])["input_ids"])
            whole = Ragged(ids.values, ids.offsets[offsets_of(counts)])
            return list(map(of_text, self._decoder.decode(whole, True)))
        if split.kind.is_paired:
            batch = split.take(firsts, [*split.kind.sides, "prompt_length"])
            sides = [Ragged.from_arrow(batch[name]) for name in split.kind.sides]
            prompt_lengths = to_numpy(batch["prompt_length"])
        else:
            batch = split.take(firsts, ["input_ids", "labels"])
            sides, labels = [Ragged.from_arrow(batch["input_ids"])], Ragged.from_arrow(batch["labels"])
            prompt_lengths = labels.common_prefix(Ragged(np.full_like(labels.values, IGNORE), labels.offsets))
        prompts = self._without_markup(sides[0].cut(prompt_lengths))
        answers = [
            self._without_markup(side.slices(side.offsets[:-1] + prompt_lengths, side.offsets[1:]))
            for side in sides
        ]
        return [
            (prompt, TURN_BORDER.join(text for text, _ in rest), system)
            for (prompt, system), *rest in zip(prompts, *answers, strict=True)
        ]

    def _without_markup(self, ids: Ragged) -> Iterator[tuple[str, str]]:
        """The turns of each row, and its system prompt."""
        controls = sorted(self._decoder.control_tokens, key=len, reverse=True)
        control = re.compile("|".join(map(re.escape, ["\0", *controls])))
        for decoded in self._decoder.decode(ids, False):
            text = control.sub("\0", decoded)
            turns = (turn.replace("\0", "\n") for turn in _TURN_START.split(_SYSTEM_TURN.sub("\n", text)))
            yield TURN_BORDER.join(filter(str.strip, turns)), "\n".join(_SYSTEM_TURN.findall(text))


def turns_of(text: PlainText) -> list[str]:
    """The whole prompt, and then each later turn. Plain text is one turn."""
    prompt, rest, _ = text
    return [prompt, *(rest.split(TURN_BORDER) if rest else ())] if prompt else [rest]


def messages_of(text: PlainText) -> list[str]:
    """Each message but the system prompt. Plain text is one message."""
    prompt, rest, _ = text
    return f"{prompt}{TURN_BORDER}{rest}".split(TURN_BORDER) if prompt else [rest]


def _in_batches(documents: Ints, sizes: Ints) -> Iterator[Ints]:
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _BATCH_BYTES)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(documents)]):
        yield documents[start:stop]


def rows_of(split: StoredSplit, rows: Ints, columns: Mapping[str, str]) -> list[Row]:
    """Those rows as Python values, with the stored columns that `columns` gives for each name."""
    batch: pa.RecordBatch = split.take(rows, list(dict.fromkeys(columns.values())))
    values = [from_arrow(batch[stored]) for stored in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]


def text_of_rows(rows: Sequence[Row]) -> list[PlainText | None]:
    """The text of each raw row as the recipe that `auto` chooses would read it, or None if none would."""
    # Mixing prepared sources needs no recipe, and starts sooner without them.
    from mixprep.recipes.registry import choose_recipe, plain_text_of

    batch = RawRows.of(rows)
    recipe = choose_recipe(batch, RecipeOptions())
    if recipe == "text":
        return list(map(_plain_text, rows))
    if recipe in ("tldr", "comparisons"):
        return list(map(_summary_text, rows))
    return [text or _plain_text(row) for text, row in zip(plain_text_of(batch), rows, strict=True)]


def _summary_text(row: Row) -> PlainText:
    """The post and its summaries, without the labels that the query's format adds."""
    post, summaries = row, lookup(row, "summary")
    if isinstance(lookup(row, "info"), dict) and isinstance(pair := lookup(row, "summaries"), list):
        post, summaries = lookup(row, "info"), [lookup(s, "text") for s in pair if isinstance(s, dict)]
    answers = map(strings_in, summaries if isinstance(summaries, list) else [summaries])
    return (
        strings_in([lookup(post, name) for name in ("title", "post", "article")]),
        TURN_BORDER.join(answers),
        "",
    )


def _plain_text(row: Row) -> PlainText | None:
    text = lookup(row, "text")
    return of_text(text) if isinstance(text, str) else None


def _all_text(row: Row) -> str:
    return strings_in([value for name, value in row.items() if fold(name) not in _NOT_SAID])


def strings_in(value: Any) -> str:
    """All the text in a value, however deep, with a line for each. Of messages, only what was said."""
    if isinstance(value, dict):
        if value.get("role") in ("system", "developer") or value.get("from") == "system":
            return ""
        value = [item for key, item in value.items() if key not in ("role", "from", "type")]
    if isinstance(value, list):
        return "\n".join(filter(None, map(strings_in, value)))
    return value if isinstance(value, str) else ""
