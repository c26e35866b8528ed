"""`mixprep verify`: checks a stored dataset and its indexes for damage."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import IGNORE, count_tokens, pair_columns, sequence_columns
from mixprep.dataset.dataset import Dataset, link_location
from mixprep.dataset.identity import hash_batch, identity_of
from mixprep.dataset.index_record import RECORD, IndexShard
from mixprep.dataset.manifest import MANIFEST, Manifest, Shard, read_manifest
from mixprep.dataset.shards import check_size, read_arrow, sha256_of
from mixprep.encoding.loading import load_tokenizer
from mixprep.errors import DataError, MixprepError
from mixprep.indexing.counting import EpochCounter, step_tokens
from mixprep.indexing.row_table import RowTable, predicted_tokens, read_table
from mixprep.indexing.steps import Steps
from mixprep.indexing.stored import Index, SplitIndex, list_indexes, read_index
from mixprep.progress import log, track
from mixprep.ragged import Ints, Ragged, offsets_of, to_numpy
from mixprep.remote.mirror import mirror
from mixprep.remote.opening import open_dataset
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl

_FIX = "Index again with --overwrite."

_MOST_SHOWN = 20


def shard_problem(root: Path, shard: Shard, manifest: Manifest) -> str | None:
    path = root / shard.file
    try:
        check_size(path, shard.bytes)
        if sha256_of(path) != shard.sha256:
            return f"{path} is damaged: its SHA-256 is not the one in the manifest."
        batch = read_arrow(path)
        batch.validate(full=True)
        fault = _count_fault(batch, shard, manifest) or _token_fault(batch, manifest)
    except DataError as error:
        return str(error)
    except (pa.ArrowException, KeyError) as error:
        fault = f"its columns can't be read ({error})"
    return fault and f"{path} is damaged: {fault}."


def _count_fault(batch: pa.RecordBatch, shard: Shard, manifest: Manifest) -> str | None:
    found = (len(batch), *((0, 0) if manifest.kind == "raw" else count_tokens(batch)))
    if found != (stated := (shard.rows, shard.tokens, shard.trained_tokens)):
        return f"its rows, tokens and trained tokens are {found}, and the manifest says {stated}"
    return (
        None
        if hash_batch(batch, manifest.kind) == shard.content
        else "its rows are not those of the manifest"
    )


def _token_fault(batch: pa.RecordBatch, manifest: Manifest) -> str | None:
    if manifest.tokenizer is None or manifest.links:
        return None
    size, names = (
        manifest.tokenizer.size,
        ("chosen_ids", "rejected_ids") if manifest.kind == "pairs" else ("input_ids",),
    )
    sides = [Ragged.from_arrow(batch[name]) for name in names]
    if (highest := max(int(ids.values.max(initial=0)) for ids in sides)) >= size:
        return f"it holds the id {highest}, and the vocabulary has {size:,} ids"
    if manifest.kind == "pairs":
        expected = pair_columns(sides[0], sides[1], to_numpy(batch["prompt_length"]), size)
    elif "labels" in batch.schema.names:
        labels = Ragged.from_arrow(batch["labels"])
        if (labels.offsets != sides[0].offsets).any():
            return "its labels are not as long as its ids"
        expected = sequence_columns(sides[0], labels.values != IGNORE, size)
    else:
        expected = sequence_columns(sides[0], None, size)
    wrong = (
        name for name, column in expected.items() if not column.cast(batch[name].type).equals(batch[name])
    )
    return next((f"its column {name} doesn't match its ids" for name in wrong), None)


def check_index(dataset: Dataset, name: str) -> list[str]:
    """What is wrong with an index: none, or one sentence for each problem, which names the file."""
    try:
        index = read_index(dataset, name)
        if problems := [problem for shard in index.record.shards for problem in _damage(index, shard)]:
            return problems
        if set(index.record.splits) != set(dataset.splits):
            return [f"{index.root / RECORD} does not list the dataset's splits. {_FIX}"]
        return [problem for split in dataset.splits for problem in _misfits(dataset, index, split)]
    except MixprepError as error:
        return [str(error)]


def _damage(index: Index, shard: IndexShard) -> Iterator[str]:
    path = index.root / shard.file
    try:
        check_size(path, shard.bytes)
    except MixprepError as error:
        yield str(error)
        return
    if not sha256_of(path) == shard.sha256 == index.record.files.get(shard.file):
        yield f"{path} is damaged: its hash differs from the one in {RECORD}. {_FIX}"


def _misfits(dataset: Dataset, index: Index, name: str) -> Iterator[str]:
    split, stored = dataset.split(name), index.split(name)
    table, predicted = read_table(dataset, split), predicted_tokens(split)
    if stored.sources != table.source_names or len(stored.stage_starts[0]) != len(table.borders) - 1:
        yield f"{index.root / RECORD} does not list the sources and stages of {name!r}. {_FIX}"
        return
    numbers, first = iter(range(len(stored.shards))), 1
    for epoch in stored.record.epochs:
        counter = EpochCounter(table.lengths, stored.options.pack_length)
        for shard, number in zip(epoch.shards, numbers, strict=False):
            steps, tokens = stored.shard(number)
            fault = _fault(stored, table, steps, first, shard.steps)
            if not fault and (tokens != step_tokens(steps, table.lengths, predicted)).any():
                fault = "its step_tokens are not those of its rows"
            if fault:
                yield f"{index.root / shard.file} does not fit the dataset: {fault}. {_FIX}"
                return
            counter.add(steps, tokens)
            first += shard.steps
        if counter.counts() != epoch.counts:
            yield f"{index.root / RECORD} has counts for {name!r} that its shards don't bear out. {_FIX}"
            return


def _fault(stored: SplitIndex, table: RowTable, steps: Steps, first: int, count: int) -> str | None:
    """Why these are not `count` sound steps of one stage, from step `first`."""
    options, stage = stored.options, stored.epoch_and_stage(first)[1]
    if len(steps) != count:
        return f"it has {len(steps):,} steps, and {RECORD} says {count:,}"
    if ("packs" in steps.columns) != bool(options.pack_length):
        return f"it lacks the columns of strategy {options.strategy}"
    rows = steps["rows"]
    if not table.borders[stage - 1] <= rows.min() <= rows.max() < table.borders[stage]:
        return "it names rows outside its split or stage"
    lengths: Ints = table.lengths[rows]
    firsts, borders = steps.units()
    if options.pack_length:
        if (steps["starts"] % options.pack_length).any() or (steps["lengths"] < 0).any():
            return "a text is split at the wrong place"
        lengths = np.minimum(lengths - steps["starts"], options.pack_length)
        if np.diff(offsets_of(lengths)[firsts]).max() > options.pack_length:
            return f"a pack has more than {options.pack_length:,} tokens"
    if (steps["lengths"] != lengths).any():
        return "its lengths are not those of its rows"
    if table.sources is not None and not np.array_equal(
        steps.columns.get("sources", []), table.sources[rows]
    ):
        return "its sources are not those of its rows"
    fewest = 1 if stored.record.tail == "keep" else options.batch_size
    if not fewest <= np.diff(borders).min() <= np.diff(borders).max() <= options.batch_size:
        return f"a step's size is not the batch size, {options.batch_size:,}"
    return None


def verify(
    path: PathOrUrl, *, tokenizer: str | None = None, trust_remote_code: bool = False
) -> dict[str, Any]:
    """Returns what was checked, or raises a DataError that names each damaged file."""
    home = Folder.at(path)
    manifest = open_dataset(path).manifest if home.remote else read_manifest(home)
    problems = list(_dataset_problems(home, manifest))
    indexes: list[str] = []
    if not problems:
        dataset = open_dataset(path)
        for location in dict.fromkeys(link_location(home, link) for link in manifest.links):
            problems += _dataset_problems(Folder.at(location), read_manifest(Folder.at(location)))
        indexes = list_indexes(dataset)
        problems += [problem for name in indexes for problem in check_index(dataset, name)]
    if tokenizer:
        problems += _tokenizer_problems(manifest, tokenizer, trust_remote_code)
    if problems:
        more = [f"... and {len(problems) - _MOST_SHOWN} more."] if len(problems) > _MOST_SHOWN else []
        raise DataError(
            "\n".join([f"{home} fails {len(problems)} check(s):", *problems[:_MOST_SHOWN], *more])
        )
    return {
        "path": home.location,
        "identity": manifest.identity,
        "rows": sum(shard.rows for shard in manifest.shards),
        "shards": len(manifest.shards),
        "indexes": indexes,
    }


def _dataset_problems(home: Folder, manifest: Manifest) -> Iterator[str]:
    root: Path = mirror(home) if home.remote else home.path()
    shards = manifest.shards
    with (
        track("verify", sum(shard.bytes for shard in shards), "bytes") as advance,
        ThreadPoolExecutor(4) as pool,
    ):
        for shard, problem in zip(
            shards, pool.map(lambda s: shard_problem(root, s, manifest), shards), strict=True
        ):
            advance(shard.bytes)
            if problem:
                yield problem
    for name, sha256 in manifest.files.items():
        if not (root / name).is_file():
            yield f"{home}/{name} is missing."
        elif sha256_of(root / name) != sha256:
            yield f"{home}/{name} is damaged: its SHA-256 is not the one in the manifest."
    # An unmaterialized mixture has the identity of rows that it doesn't store.
    if not manifest.links and identity_of(manifest.splits) != manifest.identity:
        yield f"{home}/{MANIFEST} is damaged: its identity is not that of its shards."
    for name, split in manifest.splits.items() if manifest.command == "tokenize" else ():
        tally = split.tally
        kept = split.rows - tally.counts.get("extra_rows_from_splitting", 0)
        if tally.rows_read != kept + sum(tally.dropped.values()):
            yield f"{home}/{MANIFEST} is damaged: in {name}, the rows read are not those kept and dropped."


def _tokenizer_problems(manifest: Manifest, name: str, trust_remote_code: bool) -> Iterator[str]:
    if manifest.tokenizer is None:
        yield "It holds raw rows, and was made with no tokenizer."
        return
    given = load_tokenizer(name, trust_remote_code=trust_remote_code).info
    made_with = f"It was made with {manifest.tokenizer.name}"
    if given.vocabulary != manifest.tokenizer.vocabulary:
        yield f"{made_with}, and {name} has another vocabulary."
    elif manifest.tokenizer.pipeline and given.pipeline != manifest.tokenizer.pipeline:
        yield f"{made_with}. {name} has the same vocabulary, but splits text or adds tokens otherwise."
    elif given.identity != manifest.tokenizer.identity:
        log.warning(f"{name} gives the same ids, but has another chat template or pad token")
