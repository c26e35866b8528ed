"""`Reader`: the steps of an index, for one rank of a training run."""

import copy
import json
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from mixprep.dataset import upgrade
from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.mixture import AfterRecord
from mixprep.dataset.split import check_small_columns
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.findings import Option
from mixprep.indexing.sharding import RankSharder
from mixprep.indexing.stored import open_index
from mixprep.indexing.usage import warn_if_cache_is_small
from mixprep.progress import log
from mixprep.reading.batches import Batch, BatchBuilder, StepFacts
from mixprep.reading.core import BaseReader
from mixprep.reading.rank_detection import find_rank
from mixprep.reading.read_ahead import ReadAhead
from mixprep.reading.source_rows import SourceRows, dataset_sources, mixture_shares
from mixprep.records import FORMAT_VERSION, from_json
from mixprep.remote.opening import open_tokenized
from mixprep.storage.build_key import options_of
from mixprep.storage.location import PathOrUrl

_MOST_MICRO_BATCHES = 1 << 16


class Reader(BaseReader):
    """This rank's part of each step of an index, as dicts of NumPy arrays.

    Together the ranks get each step's rows exactly once, and a state resumes on any number of ranks. With
    `micro_batches=K`, every step comes as K batches in a row. `columns` adds columns of the dataset to each
    batch, and `skip_steps` leaves steps out. The shards of a URL are fetched as steps need them, into a cache
    of at most `cache_limit`, such as "50GB". A reader can be pickled or forked.

        reader = Reader("web", rank=0, world_size=4)
        for batch in reader:
            train(batch["input_ids"], batch["labels"])
            state = reader.state_dict()
    """

    _planner: "IndexPlanner"

    def __init__(
        self,
        path: PathOrUrl,
        split: str = "train",
        index: str = "default",
        rank: int | None = None,
        world_size: int | None = None,
        start_step: int | None = None,
        *,
        micro_batches: int = 1,
        columns: Sequence[str] = (),
        skip_steps: Iterable[int] = (),
        cache_limit: int | str | None = None,
    ) -> None:
        self._dataset, self.pad_id = open_tokenized(path, cache_limit=cache_limit)
        rows = self._dataset.split(split)
        opened = open_index(self._dataset, index)
        self._index = stored = opened.split(split)
        self._held_out_options = opened.options.for_held_out(opened.record.stage_shapes)
        self.split, self.kind, self.sources = split, rows.kind.name, stored.sources or [split]
        self.batch_sizes = [shape.size for shape in stored.shapes]
        self.pack_lengths = [shape.pack_length for shape in stored.shapes]
        self.batch_size, self.pack_length = _largest(self.batch_sizes), _largest(self.pack_lengths)
        self.batch_tokens = _largest([options.batch_tokens for options in stored.stage_options])
        mixture = self._dataset.manifest.mixture
        self._shares = mixture_shares(mixture) if mixture else {}
        self.steps = len(stored)
        self.epoch_starts, self.stage_starts = stored.epoch_starts, stored.stage_starts
        if columns:
            check_small_columns(rows)  # No row's hash covers them.
        self._builders = [
            BatchBuilder(rows, self.pad_id, shape, self.sources, columns) for shape in stored.shapes
        ]
        self._columns = columns
        self._skips_asked = _check_skips(skip_steps, self.steps)
        self._place(*find_rank(rank, world_size), micro_batches)
        self._planner.move(0, self._skips_asked)
        self._ran_out = False
        if start_step is not None:
            self.seek(start_step)
        self._start_step = start_step
        if self.rank == 0:
            warn_if_cache_is_small(rows, stored)

    def _place(self, rank: int, world_size: int, micro_batches: int) -> None:
        if type(micro_batches) is not int or not 1 <= micro_batches <= _MOST_MICRO_BATCHES:
            raise OptionError(
                f"micro_batches is {micro_batches!r}. Give a whole number from 1 to {_MOST_MICRO_BATCHES:,}."
            )
        self.rank, self.world_size, self.micro_batches = rank, world_size, micro_batches
        sharder = RankSharder(self._index, world_size, micro_batches)
        read_ahead = ReadAhead(self._dataset.split(self.split), self._index)
        self._batches = IndexBatches(self._builders, sharder, read_ahead, rank)
        self._planner = IndexPlanner(self._batches, self.steps, micro_batches)
        self._held_out = {}

    def for_rank(self, rank: int, world_size: int, *, micro_batches: int | None = None) -> Self:
        """A copy at the same state, for another rank, world size or number of micro-batches."""
        other = copy.copy(self)
        other._place(
            *find_rank(rank, world_size), self.micro_batches if micro_batches is None else micro_batches
        )
        other._planner.move(self._planner.last_step, self._planner.skipped)
        return other

    @property
    def skip_steps(self) -> list[int]:
        """The steps that are left out: those given, and those of a loaded state."""
        return list(self._planner.skipped)

    @property
    def steps_left(self) -> int:
        return self.steps - len(self._planner.skipped) - self.steps_done

    def __len__(self) -> int:
        """The batches of all epochs, less those of skipped steps, wherever the reader stands."""
        return (self.steps - len(self._planner.skipped)) * self.micro_batches

    def __iter__(self) -> Iterator[Batch]:
        if self._ran_out:
            log.warning("this Reader is at its end. To read the steps again, call reader.seek(1) first.")
        yield from super().__iter__()
        self._ran_out = True

    def seek(self, step: int) -> None:
        """Makes `step` the next one. It costs the same at any step."""
        if not 1 <= step <= self.steps + 1:
            raise OptionError(f"there is no step {step:,} to start at: the steps are 1 to {self.steps:,}.")
        self._planner.move(operator.index(step) - 1, self._planner.skipped)
        self._ran_out, self._start_step = False, None

    def rows(self, step: int, micro_batch: int = 0, *, rank: int | None = None) -> list[int]:
        """`batch(...)["rows"]`, without reading a token."""
        entries = self._batches.sharder.entries(step, micro_batch, self.rank if rank is None else rank)
        return list(entries["rows"].tolist())

    def batch(self, step: int, micro_batch: int = 0, *, rank: int | None = None) -> Batch:
        """Any batch of this rank, or of another. The state doesn't move."""
        return self._batches(step, micro_batch, rank)

    def _plan_held_out(self, split: str) -> tuple[SourceRows, IndexOptions]:
        options = self._held_out_options
        return dataset_sources(self._dataset, self.pad_id, split, options.pack_length), options

    def state_dict(self, after_step: int | None = None) -> dict[str, Any]:
        """Where the reader stands, or would stand `after_step`: small, JSON, the same on every rank.

        `after_step` is a step's number in the index, as in `batch["step"]`, so skipped steps count too.
        """
        step = self._planner.last_step if after_step is None else operator.index(after_step)
        if not 0 <= step <= self.steps:
            raise OptionError(f"after_step is {step:,}. Give 0, or one of the steps 1 to {self.steps:,}.")
        return asdict(self._state(step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on after the last step of `state`, which may come from any world size.

        The state's skipped steps stay skipped. Those given to this reader are added, if they are yet to come.
        """
        mixture = self._dataset.manifest.mixture
        saved = self._parse(state)
        _check_fit(saved, self._state(0), self.steps, mixture.after if mixture else None)
        unmoved = self._start_step == self._planner.last_step + 1
        if unmoved and self._start_step != saved.step + 1:
            raise OptionError(
                f"this Reader was opened with start_step={self._start_step}, and the state goes on at step "
                f"{saved.step + 1}. Leave out start_step to resume. To get past steps, give skip_steps."
            )
        skips = {*saved.skip_steps, *(step for step in self._skips_asked if step > saved.step)}
        self._planner.move(saved.step, sorted(step for step in skips if 1 <= step <= self.steps))
        self._ran_out = False

    def _parse(self, state: Mapping[str, Any]) -> "ReaderState":
        try:
            data = json.dumps(dict(state)).encode()
        except (TypeError, ValueError) as error:
            raise DataError(f"this is not what Reader.state_dict() returned: {error}") from error
        options = options_of(self._index.options, "name", "world_size")
        hashes = [shard.sha256 for shard in self._index.record.epochs[0].shards]
        return from_json(
            data, ReaderState, "the reader's state", lambda old: upgrade.reader_state(old, options, hashes)
        )

    def _state(self, step: int) -> "ReaderState":
        return ReaderState(
            dataset=self._dataset.identity,
            split=self.split,
            index=self._index.identity,
            step=step,
            skip_steps=self.skip_steps,
        )


def _largest(by_stage: list[int | None]) -> int | None:
    """None unless every stage has a value."""
    return max(filter(None, by_stage)) if all(by_stage) else None


def _check_skips(skip_steps: Iterable[int], steps: int) -> list[int]:
    skips = set()
    try:
        for step in map(operator.index, skip_steps):
            if not 1 <= step <= steps:
                raise OptionError(f"there is no step {step:,} to skip: the steps are 1 to {steps:,}.")
            skips.add(step)
    except TypeError:
        raise OptionError(f"skip_steps is {skip_steps!r}. Give steps, as in [7] or range(7, 10).") from None
    return sorted(skips)


@dataclass(frozen=True)
class IndexBatches:
    """Builds any batch of an index, by default for `rank`."""

    builders: list[BatchBuilder]
    """For each stage."""
    sharder: RankSharder
    read_ahead: ReadAhead
    rank: int

    def __call__(self, step: int, micro_batch: int, rank: int | None = None) -> Batch:
        index = self.sharder.index
        try:
            self.read_ahead.reach(step)
            entries = self.sharder.entries(step, micro_batch, self.rank if rank is None else rank)
            epoch, stage = index.epoch_and_stage(step)
            facts = StepFacts(step, index.step_tokens(step), index.loss_tokens[stage - 1], epoch, stage)
            return self.builders[stage - 1].build(entries, facts, micro_batch, self.sharder.micro_batches)
        except OptionError:
            raise
        except MixprepError as error:
            raise type(error)(f"step {step:,} can't be read: ", *error.finding.words) from error


class IndexPlanner:
    """The `Planner` of an index. A plan is just the number that the step has in the index."""

    def __init__(self, build: IndexBatches, steps: int, micro_batches: int) -> None:
        self.build, self._steps, self._micro_batches = build, steps, micro_batches
        self.reach: int | None = None
        self.moves = 0
        self.move(0, [])

    def move(self, last_step: int, skipped: list[int]) -> None:
        """Goes on after the index's step `last_step`. `skipped` is sorted."""
        self.last_step, self.skipped = last_step, skipped
        self.next_step = last_step + 1 - bisect_right(skipped, last_step)
        # The number that each skipped step would have had in the run.
        self._gaps = [step - earlier for earlier, step in enumerate(skipped)]
        self.moves += 1

    def plan(self, step: int) -> int | None:
        number = step + bisect_right(self._gaps, step)
        return number if number <= self._steps else None

    def mark_read(self, micro_batch: int) -> None:
        if micro_batch == self._micro_batches - 1:
            self.last_step = self.next_step + bisect_right(self._gaps, self.next_step)
            self.next_step += 1


@dataclass(frozen=True, kw_only=True)
class ReaderState:
    format_version: int = FORMAT_VERSION
    dataset: str
    split: str
    index: str
    """The identity of the split's steps."""
    step: int
    """The last step that was read."""
    skip_steps: list[int] = field(default_factory=list)


def _check_fit(state: ReaderState, ours: ReaderState, steps: int, after: AfterRecord | None) -> None:
    """Refuses a saved state that belongs to other rows or steps than `ours`."""
    # The same step number means other rows there, so starting at it would repeat some and lose others.
    branch = (
        f"To go on with other rows or steps, mix with `after: {{path: OLD, step: {state.step}}}`, which puts "
        "the unseen rows first, and read that mixture from its start."
    )
    if state.dataset != ours.dataset:
        if after and after.identity == state.dataset:
            raise DataError(_explain_state_before_branch(state, after))
        raise DataError(
            f"the state was saved on a dataset with other rows: its identity was {state.dataset}, and this "
            f"one has {ours.dataset}. Open the dataset that the run began with. {branch}"
        )
    if state.split != ours.split:
        raise DataError(f"the state was saved on split {state.split!r}, and this reader has {ours.split!r}.")
    if state.index != ours.index:
        raise DataError(
            f"the state was saved on an index with other steps: its identity was {state.index}, and this "
            f"one has {ours.index}. Open the index that the run began with. {branch}"
        )
    if not 0 <= state.step <= steps:
        raise DataError(
            f"the state was saved after step {state.step:,}, and this index has {steps:,} steps. "
            "Index again with more ",
            Option("epochs"),
            " and --overwrite.",
        )


def _explain_state_before_branch(state: ReaderState, after: AfterRecord) -> str:
    message = (
        f"the state is of the earlier run, which this mixture goes on from after step {after.step:,}. "
        "Load the checkpoint's model but not its reader state, and read this mixture from its start."
    )
    if state.step != after.step:
        message += (
            f" This checkpoint is of step {state.step:,}, though: use that of step {after.step:,}, or mix "
            f"again with after.step={state.step}."
        )
    return message
