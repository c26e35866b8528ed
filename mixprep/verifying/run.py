"""`mixprep verify` as a function."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mixprep.encoding.loading import load_tokenizer
from mixprep.errors import DataError
from mixprep.indexing.checking import check_index
from mixprep.indexing.stored import list_indexes
from mixprep.progress import log, track
from mixprep.store.content import identity_of
from mixprep.store.dataset import link_location, open_dataset
from mixprep.store.folder import Folder, Location
from mixprep.store.manifest import MANIFEST, Manifest, read_manifest
from mixprep.store.mirror import mirror
from mixprep.store.shards import sha256_of
from mixprep.verifying.shards import shard_problem

_MOST_SHOWN = 20


def verify(
    path: Location, *, tokenizer: str | None = None, trust_remote_code: bool = False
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
