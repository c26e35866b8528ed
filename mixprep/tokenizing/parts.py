"""Parts: the tokens of one input file, made once and then found by the file's content.

A part is some shards, and a record of what became of each line. Its key holds the file's hash and only the
options that change tokens. Its files are written whole and always with the same bytes, so it needs no lock.

`mix` keeps its parts in the cache. `tokenize` writes them into its output, and leaves in the cache only the
record, which says where they went. Either command takes a part that the other has made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from mixprep.dataset.manifest import Shard
from mixprep.dataset.shards import shard_name
from mixprep.encoding.fast import NotExact
from mixprep.errors import DataError, MixprepError, raise_together
from mixprep.findings import announce
from mixprep.progress import log, track
from mixprep.running.options import RunOptions
from mixprep.running.tasks import run_tasks
from mixprep.storage.cache import ORIGIN, sources_cache
from mixprep.storage.checksums import has_checksum
from mixprep.storage.folder import Folder
from mixprep.storage.output import StagingDir
from mixprep.tokenizing.drop_checks import where_columns
from mixprep.tokenizing.outcome import Outcome
from mixprep.tokenizing.passthrough import unify_schemas
from mixprep.tokenizing.planning import TokenizePlan, load_encoder, suited_to
from mixprep.tokenizing.tasks import (
    ChunkResult,
    ChunkTask,
    Destination,
    TokenizeJob,
    Variant,
    cut_into_tasks,
    schema_in,
)

_THREADS = 8
# In a record, this stands for the folder that the record is of, so that a cache may be moved.
_HERE = ""


@dataclass(frozen=True)
class Part:
    folder: str
    """Where its shards lie."""
    variant: Variant
    chunks: list[ChunkResult]

    @property
    def shards(self) -> list[Shard]:
        return [chunk.shard for chunk in self.chunks if chunk.shard]


def in_cache(cache: Folder, key: str) -> Destination:
    """Where the part with that key is kept, as one entry of the cache."""
    folder = cache / f"{key}.part"
    return Destination(StagingDir(folder, folder / "done", checks_hashes=True), 0)


def in_output(staging: StagingDir, key: str, position: int) -> Destination:
    """Where the part with that key is written, as the shards of an output that is being built."""
    return Destination(replace(staging, records=staging.records / key), position)


def make_parts(
    plan: TokenizePlan, destinations: Sequence[Destination], run: RunOptions, other_bytes: int = 0
) -> list[Part]:
    """A part for each input, at its destination. Only the inputs that no run has finished are tokenized.

    `other_bytes` is the command's other input for this tokenizer, which helps to repay the fast encoder.
    """
    run, size = suited_to(plan.inputs, run), plan.unpacked_bytes + other_bytes
    try:
        return _settled_parts(_PartMaker(plan, destinations, run, size), Variant())
    except NotExact as reason:
        log.warning(f"using the reference encoder, which is slower: {reason}")
        return _settled_parts(_PartMaker(plan, destinations, run, size), Variant(reference=True))


def _settled_parts(make: "_PartMaker", variant: Variant) -> list[Part]:
    """Makes every part, and then again those that turn out to need what only all inputs can tell."""
    plan = make.plan
    parts = make(dict.fromkeys(range(len(plan.inputs)), variant))
    if whole := _splits_without_where_columns(plan, parts):
        unfiltered = [number for number, scanned in enumerate(plan.inputs) if scanned.file.split in whole]
        again = dict.fromkeys(unfiltered, replace(variant, filtered=False))
        parts |= make(again, f"keep {', '.join(sorted(whole))} whole")
    own = {n: [chunk.kept_schema for chunk in part.chunks if chunk.shard] for n, part in parts.items()}
    distinct = dict.fromkeys(schema for schemas in own.values() for schema in schemas)
    if len(distinct) > 1:
        settled = unify_schemas(map(schema_in, distinct)).serialize().to_pybytes()
        again = {n: replace(parts[n].variant, schema=settled) for n in parts if set(own[n]) - {settled}}
        parts |= make(again, "give kept columns one type")
    return list(parts.values())


def _splits_without_where_columns(plan: TokenizePlan, parts: Mapping[int, Part]) -> set[str]:
    """A test set seldom has the scores by which train rows are chosen, and must not vanish for that."""
    outcomes: dict[str, list[Outcome]] = {}
    for number, part in parts.items() if plan.setup.where else ():
        if found := [chunk.outcome for chunk in part.chunks if chunk.outcome.columns]:
            outcomes.setdefault(plan.inputs[number].file.split, []).extend(found)
    lacking = {
        split
        for split, found in outcomes.items()
        if plan.setup.where.missing(where_columns(plan.setup, found))
    }
    return set() if "train" in lacking or lacking == set(outcomes) else lacking


@dataclass(frozen=True)
class _PartMaker:
    plan: TokenizePlan
    destinations: Sequence[Destination]
    run: RunOptions
    unpacked_bytes: int

    def __call__(self, wanted: Mapping[int, Variant], again: str = "") -> dict[int, Part]:
        """That variant of each input's part, by position. `again` says what a second pass is for."""
        found = _in_threads(lambda number: self._finished(number, wanted[number]), list(wanted))
        parts = {number: part for number, part in zip(wanted, found, strict=True) if part}
        if missing := {number: wanted[number] for number in wanted if number not in parts}:
            if not again:
                share = f" {len(missing):,} of {len(wanted):,} files; an earlier run has done the others"
                announce(("tokenizing" if self.plan.spec else "reading") + (share if parts else ""))
            parts |= self._tokenize(missing, again or ("tokenize" if self.plan.spec else "read"))
        return {number: self._named(number, parts[number]) for number in wanted}

    def _named(self, number: int, part: Part) -> Part:
        name = self.plan.inputs[number].file.name
        return replace(part, chunks=[replace(each, outcome=each.outcome.named(name)) for each in part.chunks])

    def _finished(self, number: int, variant: Variant) -> Part | None:
        destination = self.destinations[number]
        if part := destination.staging.finished(variant.name, Part):
            if part.folder == _HERE:
                return replace(part, folder=destination.staging.data.location)
        else:
            part = _in_own_cache(self.plan.part_keys[number], variant)
        if part and (copied := _copied(part, destination)) is not None:
            return self._commit(number, variant, copied)
        return None

    def _commit(self, number: int, variant: Variant, chunks: list[ChunkResult]) -> Part:
        staging, part = self.destinations[number].staging, Part(_HERE, variant, chunks)
        staging.commit(variant.name, part, {shard.file: shard.bytes for shard in part.shards})
        if staging.checks_hashes:
            _note_origin(staging.data, self.plan.inputs[number].file.name)
        return replace(part, folder=staging.data.location)

    def _tokenize(self, wanted: Mapping[int, Variant], doing: str) -> dict[int, Part]:
        plan, inputs = self.plan, self.plan.inputs
        is_caught_out = any(variant.reference for variant in wanted.values())
        options = replace(plan.options, encoder="reference") if is_caught_out else plan.options
        fast = load_encoder(options, plan.spec, self.unpacked_bytes, self.run)
        job, total = TokenizeJob(plan.setup, fast), sum(inputs[number].size for number in wanted)
        errors = {number: damage for number in wanted if (damage := inputs[number].damage)}
        chunks: dict[int, list[ChunkResult]] = {number: [] for number in wanted}
        parts: dict[int, Part] = {}
        waiting = sorted(wanted, reverse=True)

        def commit_before(position: int) -> None:
            """Results come in order, so the inputs before the one that is at work are complete."""
            while waiting and waiting[-1] < position:
                if (number := waiting.pop()) not in errors:
                    parts[number] = self._commit(number, wanted[number], chunks[number])

        reused, bad, read, first_bad = 0, 0, 0, None
        with track(doing, total, "bytes") as advance:
            tasks = self._tasks(wanted, total, errors)
            for done in run_tasks(job, tasks, self.run):
                commit_before(done.input)
                if done.error:
                    if done.input not in errors and len(waiting) > 1:
                        log.info(f"{inputs[done.input].file.name} has failed; going on with the other files")
                    errors.setdefault(done.input, done.error)
                    if len(waiting) == 1:
                        # The tasks that are under way are all of this input, so they need not finish.
                        break
                for outcome in (chunk.outcome for chunk in done.chunks):
                    bad, read = bad + outcome.tally.dropped.get("bad_row", 0), read + outcome.tally.rows_read
                    first_bad = first_bad or outcome.first_reject
                plan.setup.reading.stop_if_hopeless(bad, read - bad, first_bad.words if first_bad else ())
                chunks[done.input] += done.chunks
                reused += done.reused
                advance(done.size)
            commit_before(len(inputs))
            raise_together([errors[number] for number in sorted(errors)], "files", keeps_work=bool(parts))
        if reused and not any(variant.schema for variant in wanted.values()):
            log.info(f"kept {reused} finished shard(s) of an earlier run")
        return parts

    def _tasks(
        self, wanted: Mapping[int, Variant], total: int, errors: dict[int, DataError]
    ) -> Iterator[ChunkTask]:
        """They are cut as they are needed, so an input gets no more once it is among `errors`."""
        for number, variant in wanted.items():
            whole = ChunkTask(number, self.plan.inputs[number], self.destinations[number], variant)
            tasks = cut_into_tasks(whole, self.plan.setup.reading, self.run, total, alone=len(wanted) == 1)
            try:
                while number not in errors and (task := next(tasks, None)):
                    yield task
            except DataError as error:
                errors[number] = error


def _in_threads(function: Callable[[int], Part | None], numbers: Sequence[int]) -> list[Part | None]:
    if len(numbers) <= 1:
        return list(map(function, numbers))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, numbers))


def _in_own_cache(key: str, variant: Variant) -> Part | None:
    """The part as this machine's cache knows it."""
    staging = in_cache(sources_cache(), key).staging
    with suppress(OSError):
        if part := staging.finished(variant.name, Part):
            return replace(part, folder=part.folder or staging.data.location)
    return None


def _copied(part: Part, destination: Destination) -> list[ChunkResult] | None:
    """The part's chunks, with its shards copied to `destination`. None if one is gone or damaged."""
    try:
        return [copy_chunk(Folder(part.folder), chunk, destination) for chunk in part.chunks]
    except (MixprepError, OSError):
        return None


def copy_chunk(folder: Folder, chunk: ChunkResult, destination: Destination) -> ChunkResult:
    """The chunk, with its shard at `destination` and under the name that it has there."""
    if (shard := chunk.shard) is None:
        return chunk
    name = shard_name(chunk.outcome.split, destination.label(chunk.chunk), shard.checksum)
    data = checked_bytes(folder, shard)
    if (folder, shard.file) != (destination.staging.data, name):
        destination.staging.data.write(name, [data])
    return replace(chunk, shard=replace(shard, file=name))


def checked_bytes(folder: Folder, shard: Shard) -> bytes:
    data = folder.read(shard.file)
    if data is None or not has_checksum([data], shard.checksum):
        raise MixprepError(f"{folder}/{shard.file} is missing or damaged. Run the command again.")
    return data


def remember(plan: TokenizePlan, parts: Sequence[Part], home: Folder) -> None:
    """Tells the cache that the shards of these parts lie in the dataset `home`."""
    for key, scanned, part in zip(plan.part_keys, plan.inputs, parts, strict=True):
        staging = in_cache(sources_cache(), key).staging
        # Tokenizing needs no cache, so one that can't be written is no error.
        with suppress(OSError):
            known = replace(staging, checks_hashes=False).finished(part.variant.name, Part)
            if known is None or known.folder != _HERE:
                staging.commit(part.variant.name, replace(part, folder=str(home)), {})
                _note_origin(staging.data, scanned.file.name)


def _note_origin(entry: Folder, name: str) -> None:
    """For the list that `mixprep cache` prints."""
    entry.write(ORIGIN, [name.encode("utf-8", "backslashreplace")])
