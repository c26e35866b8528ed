"""One batch of input rows to the stored rows of each split, with every row accounted for.

A row goes through `--map`, then the part of `where` that needs no tokens, then the recipe, and then the rest
of `where`. `without_short_rows` comes later, so that changing `min_length` tokenizes nothing again.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np
import pyarrow as pa

from mixprep.dataset.identity import Hashes, hash_raw_rows
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import ShardRows, pack_numbers
from mixprep.dataset.side_columns import NO_TEXT, text_columns
from mixprep.dataset.split import take_rows
from mixprep.encoding.encoder import Encoder
from mixprep.errors import DataError, suggest
from mixprep.filtering.repetition import REPETITION, repetition_of
from mixprep.filtering.where import LENGTHS, Column, RowFilter, beside_lengths
from mixprep.findings import Option
from mixprep.inputs.options import fold
from mixprep.inputs.pieces import Piece
from mixprep.inputs.rows import RawRows, Unreadable, excerpt_of, lookup
from mixprep.inputs.scanning import OpenedInput
from mixprep.ragged import Ints, to_arrow, to_numpy
from mixprep.recipes.accounting import Remark, Remarked, columns_read
from mixprep.recipes.base import BadRow, TokenizedRows
from mixprep.recipes.registry import RECIPES
from mixprep.tokenizing.keys import joined_keys, row_keys
from mixprep.tokenizing.outcome import Outcome, Reject, pack_rejects
from mixprep.tokenizing.passthrough import KeptColumns
from mixprep.tokenizing.planning import TokenizeSetup, for_recipe

_HELD_OUT_SPLIT = re.compile(r"(val|valid|validation|dev|eval|test)[\d_]*", re.IGNORECASE)
_MEND_ROW = ("Mend that row, or add ", Option("on_error", "skip"), " to list bad rows and go on.")
_CHANGE_TEMPLATE = ("The row is sound. Change the template, or use a tokenizer whose template prints it.",)


@dataclass(frozen=True)
class Converted:
    outcome: Outcome
    rows: ShardRows | None = None
    kept_schema: bytes = b""
    """The types of those columns that depend on the input."""


@dataclass
class _Progress:
    """The rows of one split on their way through the stages, and what has been dropped so far."""

    batch: RawRows
    rows_read: int
    dropped_lines: dict[str, Ints] = field(default_factory=dict)
    extra_rows: int = 0
    """Those that `--map` has added."""

    def drop(self, reason: str, lines: Ints) -> None:
        if len(lines):
            self.dropped_lines[reason] = np.sort(np.append(lines, self.dropped_lines.get(reason, lines[:0])))

    def tally(self, bad_rows: int, counts: dict[str, int]) -> Tally:
        drops = {reason: len(lines) for reason, lines in self.dropped_lines.items()} | {"bad_row": bad_rows}
        # The sum sorts the names, and leaves out zeros.
        return Tally.sum([Tally(self.rows_read, drops, counts | {"extra_rows_from_map": self.extra_rows})])


class Converter:
    def __init__(self, setup: TokenizeSetup, fast: bool) -> None:
        self.setup, options = setup, setup.options
        self.recipe = RECIPES[options.recipe](options, Encoder(setup.spec, fast)) if setup.spec else None
        self._early, self._late = setup.where.partition(setup.measures)
        self._ignored = frozenset(map(fold, options.ignore_columns))

    def __call__(
        self,
        batch: RawRows,
        origin: OpenedInput | Piece,
        schema: pa.Schema | None = None,
        *,
        filtered: bool = True,
    ) -> list[Converted]:
        """A result for each split that the batch has rows for, the input's own split first.

        `schema` gives the kept columns' types, where other shards have a say in them. `where` is applied
        only if `filtered`.
        """
        return [
            self._convert(origin.file.split + suffix, progress, origin, schema, filtered)
            for suffix, progress in self._by_split(self._mapped(batch))
        ]

    def _mapped(self, batch: RawRows) -> _Progress:
        progress = _Progress(batch, len(batch) + len(batch.unreadable))
        if self.setup.row_function:
            mapped = self.setup.row_function(batch)
            progress.batch, progress.extra_rows = mapped.batch, mapped.extra_rows
            progress.drop("map", mapped.dropped_lines)
        progress.batch = replace(progress.batch, roles=self.setup.roles)
        return progress

    def _by_split(self, progress: _Progress) -> Iterator[tuple[str, _Progress]]:
        batch = progress.batch
        suffixes = self.recipe.split_suffixes(batch) if self.recipe else []
        if not any(suffixes):
            yield "", progress
            return
        parts = {
            suffix: batch.take(np.flatnonzero(np.array(suffixes) == suffix))
            for suffix in sorted({"", *suffixes})
        }
        own = replace(parts.pop(""), unreadable=batch.unreadable)
        yield "", replace(progress, batch=own, rows_read=progress.rows_read - sum(map(len, parts.values())))
        for suffix, part in parts.items():
            yield suffix, _Progress(part, len(part))

    def _convert(
        self,
        split: str,
        progress: _Progress,
        origin: OpenedInput | Piece,
        schema: pa.Schema | None,
        filtered: bool,
    ) -> Converted:
        whole = batch = progress.batch
        if filtered and self._early:
            verdict = self._early.judge(self.columns_for(self._early, batch), len(batch))
            for reason, dropped in verdict.drops.items():
                progress.drop(reason, batch.lines[dropped])
            batch = batch.take(np.flatnonzero(verdict.passed))
        made = self._tokenize(batch)
        rejects = self._rejects(whole.unreadable, batch, made.bad, origin)
        for reason, positions in made.drops.items():
            progress.drop(reason, batch.lines[positions])
        chosen = self._choose_by_length(batch, made, progress, filtered)

        tally = progress.tally(len(rejects), made.counts)
        if tally.rows_kept != len(chosen):
            raise RuntimeError(f"recipe {self.setup.options.recipe} lost count of rows of {origin.file.name}")
        columns = [*whole.names, *whole.skipped]
        known = set(columns)
        outcome = Outcome(
            split=split,
            file=origin.file.name,
            unit=origin.layout.unit,
            tally=tally,
            dropped_lines={reason: pack_numbers(lines) for reason, lines in progress.dropped_lines.items()},
            first_reject=rejects[0] if rejects else None,
            packed_rejects=pack_rejects(rejects),
            columns=columns,
            read=made.read,
            unread_keys=[name for name in made.unread if name not in known],
            roles_found=[
                role for role in whole.roles if any(value is not None for value in whole.column(role))
            ],
            remarks=self._remarks([*made.findings, *_other_splits(batch, origin)], batch),
            longest=made.longest,
        )
        return self._stored(outcome, batch, made, chosen, schema) if len(chosen) else Converted(outcome)

    def columns_for(self, where: RowFilter, batch: RawRows) -> dict[str, Column]:
        """The batch's columns that `where` reads, by the names that they would have once stored."""
        stored_names = {beside_lengths(name) if self.recipe else name: name for name in batch.names}
        wanted = where.columns_in(stored_names, must_exist=False)
        source = batch.values if batch.table is None else batch.table.column
        return {name: source(stored_names[name]) for name in wanted}

    def _tokenize(self, batch: RawRows) -> TokenizedRows:
        if not self.recipe or not batch.rows:
            return TokenizedRows({}, np.arange(len(batch)))
        return self.recipe.prepare(for_recipe(batch, self.setup.options))

    def _rejects(
        self, unreadable: list[Unreadable], batch: RawRows, bad: list[BadRow], origin: OpenedInput | Piece
    ) -> list[Reject]:
        """The bad rows in the order of their lines. Raises DataError unless they may be skipped."""
        if not unreadable and not bad:
            return []
        first_bad = min(bad, key=attrgetter("position"), default=None)
        explained = [_explain(batch, first_bad)] if first_bad else []
        earliest = min(unreadable + explained, key=attrgetter("line"))
        first = Reject.of(origin, earliest)
        if not self.setup.reading.skip_bad:
            blames_template = first_bad and first_bad.blames_template and earliest in explained
            raise DataError(*first.words, "\n", *(_CHANGE_TEMPLATE if blames_template else _MEND_ROW))
        self.setup.reading.stop_if_hopeless(len(unreadable) + len(bad), len(batch) - len(bad), first.words)
        rows = sorted(unreadable + [_explain(batch, row) for row in bad], key=attrgetter("line"))
        return [Reject.of(origin, row) for row in rows]

    def _choose_by_length(
        self, batch: RawRows, made: TokenizedRows, progress: _Progress, filtered: bool
    ) -> Ints:
        """The positions of the recipe's rows that stay. Each piece of a split text is judged by itself."""
        keep, lines = np.ones(len(made.kept), bool), batch.lines[made.kept]
        if filtered and self._late and len(keep):
            lengths = {name: made.columns[name] for name in LENGTHS if name in made.columns}
            columns = self.columns_for(self._late, batch.take(made.kept)) | lengths
            if (
                self.recipe
                and REPETITION in self.setup.measures
                and REPETITION in map(fold, self._late.names)
            ):
                answers = self.recipe.kind.answers(pa.record_batch(made.columns))
                columns[REPETITION] = to_arrow(repetition_of(answers))
            verdict = self._late.judge(columns, len(keep))
            for reason, dropped in verdict.drops.items():
                progress.drop(reason, lines[dropped])
            keep = verdict.passed
        return np.flatnonzero(keep)

    def _stored(
        self, outcome: Outcome, batch: RawRows, made: TokenizedRows, chosen: Ints, schema: pa.Schema | None
    ) -> Converted:
        columns, texts, documents = made.columns, made.text_columns, made.kept[chosen]
        if len(chosen) < len(made.kept):
            taken = take_rows(pa.record_batch(columns), chosen)
            columns = dict(zip(taken.schema.names, taken.columns, strict=True))
            texts = {name: [values[at] for at in chosen.tolist()] for name, values in texts.items()}
        kept = KeptColumns.of(batch, documents, self.setup.reading)
        if self.recipe:
            kept = kept.beside(list(columns), texts, made.read.values())
        kept_schema = kept.own_schema() if schema is None else schema
        columns = kept.arrays(kept_schema, outcome.file) | columns
        # A raw shard with none of the columns so far is written again once they are settled.
        rows = pa.record_batch(columns or {"": pa.nulls(len(chosen))})
        keys = self._keys(batch, made, documents, rows)
        stored = ShardRows(rows, keys, batch.lines[documents], documents, _side_columns(made, chosen))
        return Converted(outcome, stored, kept_schema.serialize().to_pybytes())

    def _keys(
        self, batch: RawRows, made: TokenizedRows, positions: Ints, stored: pa.RecordBatch
    ) -> Hashes | None:
        """The document keys of these rows of the batch. Raw rows are their own, unless `map` joins some."""
        if self.recipe:
            # All rows count, so that a key doesn't depend on which of them a tokenizer finds too long.
            seen = for_recipe(batch, self.setup.options)
            keys = row_keys(seen, columns_read(seen, self.recipe.reads())) if made.keys is None else made.keys
            return joined_keys(keys, batch.input_rows)[positions]
        if batch.input_rows is None:
            return None
        return joined_keys(hash_raw_rows([stored]), batch.input_rows[positions])

    def _remarks(self, remarks: list[Remarked], batch: RawRows) -> list[Remarked]:
        return [
            replace(found, position=int(batch.lines[found.position]))
            for found in remarks
            if not self._is_unread_on_purpose(found.remark.unread)
        ]

    def _is_unread_on_purpose(self, name: str) -> bool:
        """Whether the user has ignored it, keeps it, or chooses rows by it."""
        column_or_key = {fold(name), fold(name.rpartition(".")[2])}
        used = map(fold, [*self.setup.options.keep_columns, *self.setup.where.names])
        return bool(name) and (bool(column_or_key & self._ignored) or fold(name) in used)


def _side_columns(made: TokenizedRows, chosen: Ints) -> pa.RecordBatch | None:
    """A document's text goes with the first of its rows that stays."""
    texts = made.plain_text
    if texts is None:
        return None
    documents = made.kept[chosen]
    first_rows = np.searchsorted(made.kept, documents).tolist()
    starts = (np.diff(documents, prepend=-1) > 0).tolist()
    return text_columns(
        [texts[row] if start else NO_TEXT for row, start in zip(first_rows, starts, strict=True)]
    )


def _explain(batch: RawRows, bad: BadRow) -> Unreadable:
    row, cause, fix = batch.rows[bad.position], bad.cause, bad.fix
    names = [*row, *batch.skipped]
    if names and bad.field.isidentifier() and bad.field not in row and lookup(row, bad.field) is None:
        hint = suggest(bad.field, names).removesuffix("?")
        hint = f". {hint}? Otherwise" if hint.startswith("Did") else ";"
        has = f"{' ' if fix else ''}The row has {', '.join(names[:12])}{hint} "
        fix = (*fix, has, Option("columns"), " maps other names.")
    return Unreadable(int(batch.lines[bad.position]), cause, excerpt_of(row), bad.field, fix)


def _other_splits(batch: RawRows, origin: OpenedInput | Piece) -> list[Remarked]:
    """A note for rows that go to train though their column `split` names another, such as `valid1`."""
    if origin.file.split != "train" or "split" not in map(fold, batch.names):
        return []
    values = [value if isinstance(value, str) else "" for value in replace(batch, roles={}).column("split")]
    return [
        Remarked(
            Remark(
                "split_column",
                f"the column split says {name!r}, which decides nothing: the row goes to train.",
                level="note",
                fix=(Option("where", f'''"split != '{name}'"'''), " leaves such rows out."),
            ),
            values.count(name),
            values.index(name),
        )
        for name in dict.fromkeys(values)
        if _HELD_OUT_SPLIT.fullmatch(name)
    ]


def without_short_rows(
    outcome: Outcome, rows: ShardRows, min_length: int
) -> tuple[Outcome, ShardRows | None]:
    """Drops the rows of fewer than `min_length` tokens. Each piece of a split text is judged by itself."""
    assert rows.keys is not None and rows.lines is not None and rows.documents is not None
    is_short = to_numpy(rows.batch["length"]) < min_length
    if not is_short.any():
        return outcome, rows
    outcome, kept = outcome.dropping("too_short", rows.lines[is_short]), np.flatnonzero(~is_short)
    if not len(kept):
        return outcome, None
    documents, side = rows.documents[kept], rows.side_columns
    if side is not None:
        # A document's text goes with the first of its rows that stays.
        starts = np.append(True, documents[1:] != documents[:-1])
        side = side.take(to_arrow(np.where(starts, np.searchsorted(rows.documents, documents), kept)))
    return outcome, ShardRows(take_rows(rows.batch, kept), rows.keys[kept], rows.lines[kept], documents, side)
