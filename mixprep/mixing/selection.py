"""Which rows of each source may be trained on: `where`, `decontaminate`, `dedup`, leaks, and `holdout`.

They work on whole documents: the rows that one input row became stay or go together, and a document that
goes is counted once and has one entry in the ledger. Only a condition on tokens judges, and counts, each
row by itself. `filtering/` holds the algorithms.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import floor

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import hash_rows
from mixprep.dataset.identity import Hashes
from mixprep.dataset.ledger import Texts
from mixprep.dataset.origins import UNKNOWN, Tracer
from mixprep.dataset.provenance import Tally
from mixprep.dataset.split import groups
from mixprep.errors import DataError, OptionError, suggest
from mixprep.filtering import passes
from mixprep.filtering.decontamination import Matches
from mixprep.filtering.duplicates import HashSet, are_among, find_copies, repeated_hashes
from mixprep.filtering.evaluation_sets import EvaluationSet, read_evaluation_set
from mixprep.filtering.holdout import choose_held_out, with_related_rows
from mixprep.filtering.pass_cache import PassCache
from mixprep.filtering.prefixes import find_prefixes, has_conversations
from mixprep.filtering.repetition import columns_offered, read_offered
from mixprep.filtering.texts import TextSplit
from mixprep.filtering.where import NOTABLE_SHARE, NULL_ADVICE, RowFilter
from mixprep.findings import about, note, warn
from mixprep.mixing.config.keys import Decontaminate, MixConfig, SourceConfig, show
from mixprep.mixing.history import EarlierRun
from mixprep.mixing.prepared import EvaluationInput, MixSource, SourceSplit
from mixprep.ragged import Array, Ints, Mask, Ragged, take_texts, to_arrow
from mixprep.running.options import RunOptions
from mixprep.storage.folder import Folder
from mixprep.storage.scratch import in_scratch, scratch_array

# However small the holdout, a prompt with this many answers may go to it whole.
_FEW_ANSWERS = 20


@dataclass(frozen=True)
class Drop:
    """The documents of one split that were dropped for one reason."""

    part: SourceSplit
    reason: str
    rows: Array
    """The first row of each."""
    describe: Callable[[slice], Texts] | None = None
    """The ledger's details for a slice of `rows`. They are made only if the mixture is written."""


@dataclass
class RowSelection:
    """What became of a source's rows. Each train row is usable, held out, or part of a `Drop`."""

    source: MixSource
    usable: Mask
    held: Mask
    all_drops: list[Drop] = field(default_factory=list)
    """From its train split and its carried splits."""
    contaminated: dict[str, int] = field(default_factory=dict)
    """The documents dropped by `decontaminate`, by evaluation set."""
    carried: dict[str, Mask] = field(default_factory=dict)
    """The rows that stay in each carried split, by its name in the source."""
    passing_members: set[int] = field(default_factory=set)
    """With `expand_by`, the members of which a row in any split has passed `where`."""

    @property
    def drops(self) -> dict[str, Array]:
        """The first row of each train document that was dropped, by reason."""
        rows: dict[str, list[Array]] = {}
        for drop in self.all_drops:
            if drop.part is self.source.train:
                rows.setdefault(drop.reason, []).append(drop.rows)
        return {reason: np.concatenate(parts) for reason, parts in rows.items()}

    @property
    def dropped(self) -> dict[str, int]:
        return self._count_drops(self.source.train)

    @property
    def tally(self) -> Tally:
        """Of the rows read for training, from the inputs up to `dedup`."""
        return self._tally(self.source.train, np.count_nonzero(self.usable) + np.count_nonzero(self.held))

    @property
    def carried_tallies(self) -> dict[str, Tally]:
        """The same for the carried splits, by their name in the mixture."""
        tallies: dict[str, list[Tally]] = {}
        for part in self.source.carried:
            kept = np.count_nonzero(self.carried[part.split.name])
            tallies.setdefault(part.target, []).append(self._tally(part, kept))
        return {target: Tally.sum(own) for target, own in tallies.items()}

    def _count_drops(self, part: SourceSplit) -> dict[str, int]:
        counts = Counter[str]()
        for drop in self.all_drops:
            if drop.part is part:
                counts[drop.reason] += len(drop.rows)
        return dict(+counts)

    def _tally(self, part: SourceSplit, kept: int | np.integer) -> Tally:
        info, dropped = part.split.info, self._count_drops(part)
        before = Tally(info.rows) if self.source.dataset.is_mixture else info.tally
        # A dropped document counts once, so its other rows no longer count as extra rows.
        uncounted, counts = info.rows - int(kept) - sum(dropped.values()), dict(before.counts)
        for name in before.extra_rows:
            less = min(uncounted, counts[name])
            counts[name] -= less
            uncounted -= less
        return Tally.sum([replace(before, counts=counts), Tally(0, dropped)])


def filter_rows(
    config: MixConfig,
    sources: Sequence[MixSource],
    run: RunOptions,
    cache: Folder,
    evaluation_sets: Mapping[Decontaminate, EvaluationInput],
    earlier_run: EarlierRun | None,
) -> list[RowSelection]:
    """A selection for each source. It depends on neither the seed nor the amounts.

    `cache` is where raw sources are kept. What the filters read from the shards is kept beside them.
    """
    selector = _Selector(config, sources, PassCache(cache, run))
    selector.apply_where()
    selector.decontaminate(evaluation_sets)
    selector.deduplicate()
    selector.drop_leaked()
    selector.hold_out(earlier_run)
    return selector.finish()


class _Documents:
    """The documents of one split. Those of all splits are numbered end to end, and these are `span`."""

    def __init__(self, selection: RowSelection, source: MixSource, part: SourceSplit, start: int = 0) -> None:
        self.selection, self.source, self.part = selection, source, part
        split = part.split
        self._starts: Mask | None = None
        if split.info.tally.extra_rows:
            starts = np.concatenate([split.document_starts(n) for n in range(len(split.info.shards))])
            self._starts = None if starts.all() else starts
        count = len(split) if self._starts is None else int(np.count_nonzero(self._starts))
        self.span = slice(start, start + count)

    @property
    def config(self) -> SourceConfig:
        return self.source.config

    @property
    def are_rows(self) -> bool:
        return self._starts is None

    @property
    def is_plain_text(self) -> bool:
        return self.part.split.kind.is_plain_text(self.part.split.schema.names)

    @cached_property
    def _borders(self) -> Ints:
        assert self._starts is not None
        return np.flatnonzero(np.append(self._starts, True))

    def first_rows(self, documents: Array) -> Array:
        return documents if self.are_rows else self._borders[documents]

    def by_row(self, values: Array) -> Array:
        """A value for each row, from one for each document."""
        return values if self.are_rows else np.repeat(values, np.diff(self._borders))

    def by_document(self, values: Array) -> Array:
        """The value of each document's first row."""
        return values if self.are_rows else values[self._borders[:-1]]

    def any_row(self, rows: Mask) -> Mask:
        return rows if self.are_rows else np.logical_or.reduceat(rows, self._borders[:-1])

    def contents(self) -> Hashes:
        """A hash of each document. That of a single row is the row's own."""
        hashes = self.part.row_hashes()
        if self.are_rows:
            return hashes
        pieces = Ragged(hashes, self._borders)
        return np.where(pieces.lengths == 1, self.by_document(hashes), hash_rows(pieces))

    def drop(self, reason: str, rows: Array, describe: Callable[[slice], Texts] | None = None) -> None:
        if len(rows):
            narrow = rows.astype(np.min_scalar_type(len(self.part.split)), copy=False)
            self.selection.all_drops.append(Drop(self.part, reason, narrow, describe))

    def text(self, tokenizer_json: bytes | None = None) -> TextSplit:
        source, part = self.source, self.part
        return TextSplit(source.name, source.dataset, part.split, part.columns, tokenizer_json)


class _Selector:
    """Holds a flag for each document of all sources, and narrows them step by step."""

    def __init__(self, config: MixConfig, sources: Sequence[MixSource], cache: PassCache) -> None:
        self.config, self.cache = config, cache
        self.selections = [
            RowSelection(s, np.ones(len(s.train.split), bool), np.zeros(0, bool)) for s in sources
        ]
        # Of two duplicates the first stays. Validation and test splits come first, as they are before
        # `where`. Sources that give nothing come last, so that they take no rows from the others.
        splits = []
        for selection in self.selections:
            whole = selection.source.unfiltered or selection.source
            splits += [(selection, whole, part) for part in whole.carried]
        for selection in sorted(self.selections, key=lambda each: config.is_idle(each.source.config)):
            splits.append((selection, selection.source, selection.source.train))
        self.splits: list[_Documents] = []
        for split in splits:
            self.splits.append(_Documents(*split, self.splits[-1].span.stop if self.splits else 0))
        self.train = self.splits[-len(sources) :]
        self.first_train = self.train[0].span.start
        self.kept = np.ones(self.splits[-1].span.stop, bool)
        self.held = np.zeros(len(self.kept), bool)

    @cached_property
    def contents(self) -> Hashes:
        hashes = scratch_array(len(self.kept), np.uint64)
        for documents in self.splits:
            hashes[documents.span] = documents.contents()
        return hashes

    @cached_property
    def keys(self) -> Hashes:
        keys = scratch_array(len(self.kept), np.uint64)
        for documents in self.splits:
            keys[documents.span] = documents.by_document(documents.part.split.keys())
        return keys

    @cached_property
    def tokenizer_json(self) -> bytes | None:
        """That of any source, since all have one vocabulary."""
        return next(filter(None, (selection.source.tokenizer_json() for selection in self.selections)), None)

    def finish(self) -> list[RowSelection]:
        for documents in self.train:
            selection, span = documents.selection, documents.span
            selection.held = selection.usable & documents.by_row(self.held[span])
            selection.usable &= documents.by_row(self.kept[span] & ~self.held[span])
        if self.held.any() and not all(documents.are_rows for documents in self.train):
            self._drop_held_rows_that_are_trained()
        return self.selections

    # where

    def apply_where(self) -> None:
        for documents in self.train:
            selection = documents.selection
            selection.usable = self._passing_rows(documents)
            self.kept[documents.span] = documents.any_row(selection.usable)
            for part in selection.source.carried:
                carried = _Documents(selection, selection.source, part)
                selection.carried[part.split.name] = self._passing_rows(carried)

    def _passing_rows(self, documents: _Documents) -> Mask:
        """Applies `min_length`, and to a prepared source `where`, which a raw one had when tokenized."""
        source, split = documents.source, documents.part.split
        passing = np.ones(len(split), bool)
        if source.where and (outcomes := self._where_outcomes(documents)) is not None:
            passing = outcomes == 0
            for outcome, (reason, by_length) in enumerate(passes.WHERE_FAILURES, 1):
                if by_length:
                    documents.drop(reason, np.flatnonzero(outcomes == outcome))
                else:
                    failing = np.flatnonzero(documents.by_document(outcomes) == outcome)
                    documents.drop(reason, documents.first_rows(failing))
        if source.min_length:
            short = passing & (split.column("length") < source.min_length)
            documents.drop("too_short", np.flatnonzero(short))
            passing &= ~short
        if (members := documents.part.members) is not None:
            documents.selection.passing_members.update(np.unique(members[passing]).tolist())
        return passing

    def _where_outcomes(self, documents: _Documents) -> Array | None:
        """None for a carried split that lacks a column of the expression, and is kept whole."""
        source, split = documents.source, documents.part.split
        row_filter, is_train = RowFilter(source.where), documents.part is source.train
        lacking = [] if is_train else row_filter.missing(columns_offered(split))
        if not lacking:
            with about(source=source.name):
                found = passes.evaluate_where(documents.text(), source.where, self.cache)
            lacking = [] if is_train else found.empty_columns
        if lacking:
            note(
                "split_kept_whole",
                f"split {split.name} of {source.name!r} has no {lacking[0]}, so `where` keeps it whole",
                source=source.name,
            )
            return None
        if is_train and found.outcomes.all() and not self.config.is_idle(source.config):
            columns = row_filter.columns_in(columns_offered(split))
            hint = row_filter.no_match_hint(read_offered(split, 0, columns).slice(0, 10_000))
            raise DataError(f"source {source.name!r} has nothing to give: no row passes its where. {hint}")
        if is_train:
            _warn_of_null_results(source.name, found.outcomes)
        return found.outcomes

    # decontaminate

    def decontaminate(self, inputs: Mapping[Decontaminate, EvaluationInput]) -> None:
        sets = {entry: _read_items(entry, found) for entry, found in inputs.items()}
        # Sources with the same sets share one pass, so that each worker gets their index once.
        alike: dict[tuple[Decontaminate, ...], list[_Documents]] = {}
        for documents in self.train:
            if documents.config.decontaminate:
                alike.setdefault(documents.config.decontaminate, []).append(documents)
        for entries, splits in alike.items():
            own_sets = [sets[entry] for entry in entries]
            texts = [documents.text(self.tokenizer_json) for documents in splits]
            for each, matches in zip(
                own_sets, passes.find_contaminated(texts, own_sets, self.cache), strict=True
            ):
                start = 0
                for documents in splits:
                    self._drop_contaminated(documents, each, matches, start)
                    start += documents.span.stop - documents.span.start

    def _drop_contaminated(
        self, documents: _Documents, evaluation_set: EvaluationSet, matches: Matches, start: int
    ) -> None:
        """`matches` counts these documents from `start`. One that several sets match counts for the first."""
        kept, own = self.kept[documents.span], matches.documents - start
        at = np.flatnonzero((own >= 0) & (own < len(kept)))
        at = at[kept[own[at]]]
        kept[own[at]] = False

        def describe(chunk: slice) -> list[str]:
            items, covered = matches.items[at[chunk]].tolist(), matches.covered[at[chunk]].tolist()
            return list(map(evaluation_set.describe, items, covered))

        documents.drop("contaminated", documents.first_rows(own[at]), describe)
        counts = documents.selection.contaminated
        counts[evaluation_set.name] = counts.get(evaluation_set.name, 0) + len(at)

    # dedup

    def deduplicate(self) -> None:
        if not self.config.dedup:
            return
        self._warn_of_unknown_documents()
        texts = [documents.text(self.tokenizer_json) for documents in self.splits]
        verdicts = np.zeros(len(self.kept), np.uint64)
        for documents, text in zip(self.splits, texts, strict=True):
            if (own := passes.find_verdicts(text, self.cache)) is not None:
                verdicts[documents.span] = own
        if self.config.dedup == "near":
            self._drop_near_duplicates(texts, verdicts)
        else:
            contents = self.contents ^ verdicts if verdicts.any() else self.contents
            self._drop_duplicates("duplicate", *find_copies(contents, self.kept))
        self._drop_prefixes(texts, verdicts)

    def _drop_prefixes(self, texts: Sequence[TextSplit], verdicts: Hashes) -> None:
        chats = [each for each in zip(self.splits, texts, strict=True) if has_conversations(each[1])]
        if not chats:
            return
        numbers = np.concatenate([np.arange(each.span.start, each.span.stop) for each, _ in chats])
        keepers = self.kept & (verdicts == 0)
        droppable = keepers[numbers] & (numbers >= self.first_train)
        # What a source that gives nothing holds is not trained, so it takes no rows from the others.
        for documents in (each for each in self.train if self.config.is_idle(each.config)):
            keepers[documents.span] = False
        short, long = find_prefixes([text for _, text in chats], droppable, keepers[numbers], self.cache)
        self._drop_duplicates("prefix", numbers[short], numbers[long], "the start of")

    def _drop_near_duplicates(self, texts: Sequence[TextSplit], verdicts: Hashes) -> None:
        for text in texts:
            if not text.knows_turns(0):
                warn(
                    "no_plain_text",
                    f"{text.address.source!r} doesn't store the text of each turn, as a mixture, a pulled "
                    "dataset and one of an earlier release don't. So dedup: near may miss that two rows "
                    "differ in the system prompt or in one short turn. To avoid that, name its raw files.",
                    source=text.address.source,
                )
        near = passes.find_near_duplicates(
            texts,
            self.contents,
            verdicts,
            self.kept,
            self.first_train,
            self.config.near_threshold,
            self.cache,
        )
        self._drop_duplicates("near_duplicate", near.documents, near.originals, near.similarities)

    def _drop_duplicates(
        self, reason: str, copies: Array, originals: Array, likeness: str | Array = "the same as"
    ) -> None:
        """`likeness` is the ledger's words for how all are alike, or the similarity of each."""
        for documents in self.train:
            own = slice(*np.searchsorted(copies, [documents.span.start, documents.span.stop]))
            self.kept[copies[own]] = False
            alike = likeness if isinstance(likeness, str) else likeness[own]
            describe = partial(_describe_originals, self.splits, originals[own], alike)
            documents.drop(reason, documents.first_rows(copies[own] - documents.span.start), describe)

    def _warn_of_unknown_documents(self) -> None:
        """A mixture and a pulled dataset don't keep the pieces of one document together."""
        for documents in self.train:
            record, name = documents.source.dataset.manifest.mixture, documents.source.name
            tallies = record.tallies().values() if record else [documents.part.split.info.tally]
            count = sum(tally.counts.get("split_documents", 0) for tally in tallies)
            if count and documents.are_rows:
                warn(
                    "unknown_documents",
                    f"{name!r} has {count:,} documents in several rows, and doesn't keep those together, so "
                    "dedup treats each row by itself. Name its raw files instead.",
                    count=count,
                    source=name,
                )

    # leaks

    def drop_leaked(self) -> None:
        """Drops the train rows that a validation or test split has too, by their text or by their tokens."""
        if self.config.keep_leaked or not self.first_train:
            return
        evaluated = slice(self.first_train)
        contents, keys = HashSet(self.contents[evaluated]), HashSet(self.keys[evaluated])
        for documents in self.train:
            span = documents.span
            is_leaked = contents.contains(self.contents[span]) | keys.contains(self.keys[span])
            leaked = np.flatnonzero(is_leaked & self.kept[span])
            self.kept[span][leaked] = False
            documents.drop("leaked", documents.first_rows(leaked))
        if all(documents.are_rows or documents.is_plain_text for documents in self.splits):
            return
        # Two conversations that start alike have equal rows, where each turn has a row of its own.
        rows = HashSet(np.concatenate([each.part.row_hashes() for each in self.splits[: -len(self.train)]]))
        for documents in (each for each in self.train if not each.is_plain_text):
            usable, kept = documents.selection.usable, self.kept[documents.span]
            leaked_rows = rows.contains(documents.part.row_hashes()) & usable & documents.by_row(kept)
            documents.drop("leaked", np.flatnonzero(leaked_rows))
            usable &= ~leaked_rows
            kept &= documents.any_row(usable)

    # holdout

    def hold_out(self, earlier_run: EarlierRun | None) -> None:
        """Each source holds out those of its documents that hash lowest. Related ones then follow.

        Only keys and plain text choose them, so they are the same for every tokenizer. What an earlier run
        held out stays held out, and what it trained on is chosen last.
        """
        holding = [documents for documents in self.train if documents.config.holds_out]
        if not holding and not earlier_run:
            return
        usable, seen = self.kept.copy(), np.zeros(len(self.kept), bool)
        usable[: self.first_train] = False
        if earlier_run:
            self.held = usable & (
                earlier_run.was_held_out(self.keys) | earlier_run.was_held_out(self.contents)
            )
        if earlier_run and (holding or self.held.any()):
            seen = earlier_run.was_trained_on(self.keys) | earlier_run.was_trained_on(self.contents)
            self.held &= ~seen
        if not holding and not self.held.any():
            return
        groups = self._groups()
        if seen.any():
            seen = are_among(groups, groups, seen)
        asked = [
            self._choose(documents, groups[documents.span], seen[documents.span]) for documents in holding
        ]
        chosen = [int(np.count_nonzero(self.held[documents.span])) for documents in holding]
        relations = [self.contents, self.keys, *([] if groups is self.keys else [groups])]
        self.held = with_related_rows(self.held, usable, relations)
        for documents in self.train:
            self._check_rows_are_left(documents)
        for documents, *counts in zip(holding, asked, chosen, strict=True):
            self._warn_of_large_holdout(documents, *counts)

    def _groups(self) -> Hashes:
        """Equal for documents that must stay on one side."""
        groups = self.keys
        for documents in self.train:
            if (hashes := self._group_hashes(documents)) is not None:
                groups = in_scratch(groups) if groups is self.keys else groups
                np.copyto(groups[documents.span], hashes, where=hashes != 0)
        return groups

    def _group_hashes(self, documents: _Documents) -> Hashes | None:
        """Those of `holdout_by`, with 0 for a document that belongs to no group. None if none does."""
        name, by = documents.source.name, documents.config.holdout_by
        if by == "document":
            return None
        if by is None:
            if (prompts := self._prompt_hashes(documents)) is not None:
                kept = self.kept[documents.span]
                available = int(np.count_nonzero(kept))
                most = min(max(_asked(documents.config, available), _FEW_ANSWERS), max(available // 2, 1))
                prompts[repeated_hashes(prompts, kept, most).contains(prompts)] = 0
            return prompts
        hashes = passes.hash_column(documents.text(), by, self.cache)
        if hashes is None and by == "prompt":
            if (prompts := self._prompt_hashes(documents)) is None:
                note("no_prompts", f"{name!r} has no prompts, so each row is held out by its own content")
            return prompts
        if hashes is None:
            choices = suggest(
                by.partition(".")[0], [*documents.part.split.schema.names, "prompt", "document"]
            )
            raise OptionError(f"holdout_by of source {name!r} names {by!r}, which it lacks. {choices}")
        if missing := int(np.count_nonzero(hashes == 0)):
            problem = f"{missing:,} of the {len(hashes):,} rows of {name!r} have no {by}"
            if missing == len(hashes):
                raise DataError(f"{problem}. Check holdout_by.")
            warn(
                "no_group",
                f"{problem}. Each is held out, or not, by its own content.",
                count=missing,
                source=name,
            )
        return hashes

    def _prompt_hashes(self, documents: _Documents) -> Hashes | None:
        text = documents.text(self.tokenizer_json)
        if not text.has_prompts or (self.tokenizer_json is None and text.lacks_plain_text()):
            return None
        hashes = passes.hash_prompts(text, self.cache)
        return hashes if hashes.any() else None

    def _choose(self, documents: _Documents, groups: Hashes, seen: Mask) -> int:
        """Marks the documents that a source holds out, and returns how many it asked for."""
        kept, held, asked = self.kept[documents.span], self.held[documents.span], 0
        for member in _members(documents):
            if (available := int(np.count_nonzero(kept[member]))) <= 1:
                continue
            count = min(_asked(documents.config, available), available)
            asked += count
            unseen = kept[member] & ~seen[member]
            for candidates in (unseen, kept[member]):
                candidates = candidates & ~held[member]
                missing = min(count - np.count_nonzero(held[member]), np.count_nonzero(candidates))
                if missing > 0:
                    held[member] |= choose_held_out(groups[member], candidates, int(missing))
        return asked

    def _drop_held_rows_that_are_trained(self) -> None:
        """A row that two documents share, such as a first exchange, stays in train and leaves validation."""
        hashes = [documents.part.row_hashes() for documents in self.train]
        pairs = list(zip(self.train, hashes, strict=True))
        held = HashSet(np.concatenate([own[each.selection.held] for each, own in pairs]))
        shared = HashSet(
            np.concatenate([own[each.selection.usable & held.contains(own)] for each, own in pairs])
        )
        for documents, own in pairs:
            leaked = documents.selection.held & shared.contains(own)
            documents.drop("leaked", np.flatnonzero(leaked))
            documents.selection.held &= ~leaked

    def _check_rows_are_left(self, documents: _Documents) -> None:
        config, kept, held = documents.config, self.kept[documents.span], self.held[documents.span]
        for member in _members(documents):
            count = np.count_nonzero(held[member])
            if not count or count < np.count_nonzero(kept[member]):
                continue
            if config.holdout_rows >= count:
                raise DataError(
                    f"holdout_rows {config.holdout_rows:,} leaves no row to train on of the {count:,} that "
                    f"{config.name!r} has{' for one value' if isinstance(member, np.ndarray) else ''}. "
                    "Give fewer, or a share as holdout."
                )
            if isinstance(member, slice):
                raise DataError(
                    f"{_asked_for(config)} leaves no row of {config.name!r} to train on: each shares its "
                    f"{config.holdout_by or 'content'} with a row that is held out. Add distinct rows."
                )

    def _warn_of_large_holdout(self, documents: _Documents, asked: int, chosen: int) -> None:
        """`chosen` counts the rows of the groups that hashed lowest, before equal rows followed them."""
        config, held = documents.config, np.count_nonzero(self.held[documents.span])
        if held <= max(2 * asked, asked + 20):
            return
        if config.holdout_by and chosen > held / 2:
            cause = f"many rows have the same {config.holdout_by}. Group by something finer."
        elif config.holdout_by:
            cause = (
                f"equal rows occur under different values of {config.holdout_by}, and each takes its whole "
                "group along. dedup: true drops those copies first."
            )
        else:
            cause = "held-out rows have many exact copies, which go with them. dedup: true drops those first."
        share = held / np.count_nonzero(self.kept[documents.span])
        problem = f"{_asked_for(config)} holds out {held:,} rows of {config.name!r} ({share:.0%})"
        warn("large_holdout", f"{problem}: {cause}", count=int(held), source=config.name)


def _members(documents: _Documents) -> Iterator[slice | Ints]:
    """The documents of each source that an entry expands to, or all of them at once."""
    if documents.source.members is None:
        yield slice(None)
    else:
        yield from (own for _, own in groups(documents.by_document(documents.source.members)))


def _warn_of_null_results(name: str, outcomes: Array) -> None:
    """Tokenizing gives this warning for a raw source."""
    nulls = [n for n, (reason, _) in enumerate(passes.WHERE_FAILURES, 1) if reason == "where_null"]
    count = sum(int(np.count_nonzero(outcomes == outcome)) for outcome in nulls)
    if count > NOTABLE_SHARE * len(outcomes):
        warn(
            "many_dropped",
            f"{count / len(outcomes):.1%} of the rows of {name!r} were dropped (where_null). {NULL_ADVICE}",
            count=count,
            source=name,
        )


def _asked(config: SourceConfig, available: int) -> int:
    """How many of its documents a source is to hold out."""
    return config.holdout_rows or max(floor(config.holdout * available), 1 if config.holdout else 0)


def _asked_for(config: SourceConfig) -> str:
    return (
        f"holdout_rows {config.holdout_rows:,}" if config.holdout_rows else f"holdout {show(config.holdout)}"
    )


def _read_items(entry: Decontaminate, found: EvaluationInput) -> EvaluationSet:
    dataset = found.dataset
    tokenizer_json = dataset.tokenizer_json()
    splits = [TextSplit(found.name, dataset, split, None, tokenizer_json) for split in found.splits]
    return read_evaluation_set(
        found.name,
        splits,
        Tracer(dataset),
        found.inputs,
        fields=entry.fields,
        ngram=entry.ngram,
        overlap=entry.overlap,
    )


def _describe_originals(
    splits: Sequence[_Documents], originals: Array, alike: str | Array, chunk: slice
) -> pa.Array:
    """The ledger's details for duplicates, such as `93% like web: a.jsonl, line 7`."""
    import pyarrow.compute as pc

    originals = originals[chunk].astype(np.int64)
    owners = np.searchsorted([documents.span.start for documents in splits], originals, side="right") - 1
    places: list[str] = []
    place_of, numbers = np.empty_like(originals), np.empty_like(originals)
    for number, at in groups(owners):
        documents = splits[number]
        source, part = documents.source, documents.part
        rows = documents.first_rows(originals[at] - documents.span.start)
        origins = Tracer(source.dataset)(part.split, rows)
        numbers[at] = np.where(origins.files == UNKNOWN, rows, origins.lines)
        inputs = source.inputs
        for file, own in groups(origins.files + 1):
            place_of[at[own]] = len(places)
            within = (
                f"{inputs[file - 1].name}, {inputs[file - 1].unit}" if file else f"{part.split.name}, row"
            )
            places.append(f"{source.name}: {within}")
    if isinstance(alike, str):
        likeness = take_texts([alike], np.zeros_like(originals))
    else:
        percents = (alike[chunk] * 100 + 1e-4).astype(np.int64)
        likeness = take_texts([f"{percent}% like" for percent in range(101)], percents)
    space = take_texts([" "], np.zeros(1, np.int64))[0]
    columns = likeness, take_texts(places, place_of), to_arrow(numbers).cast(pa.string())
    return pc.binary_join_element_wise(*columns, space)
