"""`mixprep verify`: checks a stored dataset and its indexes for damage."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypedDict

import pyarrow as pa

from mixprep.dataset.compatibility import check_vocabulary
from mixprep.dataset.dataset import Dataset, link_location
from mixprep.dataset.files import DatasetFiles
from mixprep.dataset.identity import hash_batch, identity_of
from mixprep.dataset.index_record import RECORD
from mixprep.dataset.manifest import MANIFEST, Manifest, Shard, matches_checksum
from mixprep.encoding.loading import load_tokenizer
from mixprep.errors import DataError, MixprepError
from mixprep.findings import warn
from mixprep.indexing.checking import misfits
from mixprep.indexing.stored import Index, list_indexes, read_index
from mixprep.progress import track
from mixprep.ragged import Ragged
from mixprep.remote.opening import open_dataset, open_files
from mixprep.remote.pushed import PushedManifest
from mixprep.storage.checksums import sha256_of
from mixprep.storage.fetched import CacheBudget
from mixprep.storage.location import Location, PathOrUrl

_FIX = "Index again with --overwrite."

_MOST_SHOWN = 20
_SCRATCH_BYTES = 4_000_000_000


class VerifyResult(TypedDict):
    path: str
    identity: str
    rows: int
    shards: int
    indexes: list[str]


def verify(
    path: PathOrUrl, *, tokenizer: PathOrUrl | None = None, trust_remote_code: bool = False
) -> VerifyResult:
    """Returns what was checked, or raises a DataError that names each damaged file.

    Every byte is read from `path` itself: at a URL, a copy in the cache counts for nothing.

        verify("mixed")["indexes"]
    """
    with tempfile.TemporaryDirectory(prefix="mixprep-verify-") as scratch:
        budget = CacheBudget(Path(scratch), _SCRATCH_BYTES)
        files, manifest = open_files(Location.of(path), budget)
        problems = list(_dataset_problems(files, manifest))
        indexes: list[str] = []
        if not problems:
            dataset = open_dataset(files.home.location, cache_limit=budget.limit, cache=budget.home)
            problems += _source_problems(files, manifest, budget, seen=set())
            indexes = list_indexes(dataset)
            problems += [problem for name in indexes for problem in check_index(dataset, name)]
    if tokenizer:
        problems += _tokenizer_problems(manifest, os.fsdecode(tokenizer), trust_remote_code)
    if problems:
        more = [f"... and {len(problems) - _MOST_SHOWN} more."] if len(problems) > _MOST_SHOWN else []
        raise DataError(
            "\n".join([f"{files.home} fails {len(problems)} check(s):", *problems[:_MOST_SHOWN], *more])
        )
    return {
        "path": str(files.home),
        "identity": manifest.identity,
        "rows": sum(shard.rows for shard in manifest.shards),
        "shards": len(manifest.shards),
        "indexes": indexes,
    }


def _source_problems(
    files: DatasetFiles, manifest: Manifest, budget: CacheBudget, seen: set[str]
) -> Iterator[str]:
    """Of the datasets from which an unmaterialized mixture takes its rows, and of theirs in turn."""
    for location in (link_location(files.home, link) for link in manifest.links):
        if location not in seen:
            seen.add(location)
            source = open_files(Location.of(location), budget)
            yield from _dataset_problems(*source)
            yield from _source_problems(*source, budget, seen)


def _dataset_problems(files: DatasetFiles, manifest: Manifest) -> Iterator[str]:
    shards = manifest.shards
    with (
        track("verify", sum(shard.bytes for shard in shards), "bytes") as advance,
        ThreadPoolExecutor(4) as pool,
    ):
        for shard, problem in zip(
            shards, pool.map(partial(_shard_problem, files, manifest), shards), strict=True
        ):
            advance(shard.bytes)
            if problem:
                yield problem
    for name, sha256 in manifest.files.items():
        try:
            if sha256_of(files.listed(name, sha256)) != sha256:
                yield f"{files.home}/{name} is damaged: its SHA-256 is not the one in the manifest."
        except DataError as error:
            yield str(error)
        except (FileNotFoundError, IsADirectoryError):
            yield f"{files.home}/{name} is missing."
    yield from (
        f"{files.home}/{MANIFEST} is damaged: {fault}." for fault in _manifest_faults(files, manifest)
    )


def _manifest_faults(files: DatasetFiles, manifest: Manifest) -> Iterator[str]:
    if not matches_checksum(files.read(MANIFEST) or b"{}", PushedManifest):
        yield "it doesn't match its checksum, so it has changed since it was written"
    # An unmaterialized mixture has the identity of rows that it doesn't store.
    if not manifest.links and identity_of(manifest.splits) != manifest.identity:
        yield "its identity is not that of its shards"
    for name, split in manifest.splits.items() if manifest.command == "tokenize" else ():
        if split.tally.rows_kept != split.rows:
            yield f"in {name}, the rows read are not those kept and dropped"


def _shard_problem(files: DatasetFiles, manifest: Manifest, shard: Shard) -> str | None:
    try:
        files.check_hash(shard)
        batch = files.arrow(shard)
        batch.validate(full=True)
        fault = _count_fault(batch, shard, manifest) or _token_fault(batch, manifest)
    except DataError as error:
        return str(error)
    except (pa.ArrowException, KeyError) as error:
        fault = f"its columns can't be read ({error})"
    return f"{files.home}/{shard.file} is damaged: {fault}." if fault else None


def _count_fault(batch: pa.RecordBatch, shard: Shard, manifest: Manifest) -> str | None:
    found = (len(batch), *manifest.row_kind.count_tokens(batch))
    if found != (stated := (shard.rows, shard.tokens, shard.trained_tokens)):
        return f"its rows, tokens and trained tokens are {found}, and the manifest says {stated}"
    if hash_batch(batch, manifest.row_kind) != shard.content:
        return "its rows are not those of the manifest"
    return None


def _token_fault(batch: pa.RecordBatch, manifest: Manifest) -> str | None:
    """Works out the lengths and row hashes again from the ids, and compares them with the stored ones."""
    if manifest.tokenizer is None or manifest.links:
        return None
    size = manifest.tokenizer.size
    sides = [Ragged.from_arrow(batch[name]) for name in manifest.row_kind.sides]
    if (highest := max(int(ids.values.max(initial=0)) for ids in sides)) >= size:
        return f"it holds the id {highest}, and the vocabulary has {size:,} ids"
    if (
        "labels" in batch.schema.names
        and (Ragged.from_arrow(batch["labels"]).offsets != sides[0].offsets).any()
    ):
        return "its labels are not as long as its ids"
    for name, column in manifest.row_kind.columns_from_ids(batch, size).items():
        if not column.cast(batch[name].type).equals(batch[name]):
            return f"its column {name} doesn't match its ids"
    return None


def check_index(dataset: Dataset, name: str) -> list[str]:
    """What is wrong with an index: nothing, or one sentence for each problem, which names the file."""
    try:
        index = read_index(dataset, name)
        if problems := list(_damaged_index_files(dataset, index)):
            return problems
        if set(index.record.splits) != set(dataset.splits):
            return [f"{dataset.home}/index/{name}/{RECORD} does not list the dataset's splits. {_FIX}"]
        return [problem for split in dataset.splits for problem in misfits(dataset, index, split)]
    except MixprepError as error:
        return [str(error)]


def _damaged_index_files(dataset: Dataset, index: Index) -> Iterator[str]:
    folder = f"index/{index.name}"
    for shard in index.record.shards:
        try:
            dataset.files.check_hash(shard, folder)
        except DataError as error:
            yield str(error)
        if index.record.files.get(shard.file) != shard.sha256:
            yield f"{dataset.home}/{folder}/{RECORD} is damaged: it has two hashes for {shard.file}. {_FIX}"


def _tokenizer_problems(manifest: Manifest, name: str, trust_remote_code: bool) -> Iterator[str]:
    stored = manifest.tokenizer
    if stored is None:
        yield "It holds raw rows, and was made with no tokenizer."
        return
    given = load_tokenizer(name, trust_remote_code=trust_remote_code).info
    try:
        check_vocabulary(stored, given)
    except DataError as error:
        yield f"The tokenizer doesn't fit: {error}"
        return
    if stored.pipeline and given.pipeline != stored.pipeline:
        yield (
            f"It was made with {stored.name}. {name} has the same vocabulary, but splits text or adds tokens "
            "otherwise."
        )
    elif given.identity != stored.identity:
        warn("other_template", f"{name} gives the same ids, but has another chat template or pad token")
