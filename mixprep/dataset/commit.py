"""Committing a prepared dataset to its folder, and checking what the folder already holds."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.files import INDEX_MARKER
from mixprep.dataset.identity import identity_of
from mixprep.dataset.index_record import RECORD, IndexRecord, parse_record
from mixprep.dataset.manifest import (
    LEDGER,
    MANIFEST,
    REJECTS,
    Manifest,
    Shard,
    encode_manifest,
    parse_manifest,
    read_manifest,
)
from mixprep.dataset.origins import ORIGINS
from mixprep.dataset.visuals import MARKER, VISUALS
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.progress import log
from mixprep.records import to_json
from mixprep.storage.build_key import BuildKey, OutputKind
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl
from mixprep.storage.output import PART, Output, claim, listed_files


def _built(data: bytes, place: str) -> tuple[BuildKey, dict[str, int | None]]:
    manifest = parse_manifest(data, place)
    sizes: dict[str, int | None] = {shard.file: shard.bytes for shard in manifest.shards}
    return manifest.build_key, sizes | dict.fromkeys(manifest.files)


DATASET = OutputKind("a prepared dataset", MANIFEST, _built)


def protect_inputs(output: Output, inputs: Iterable[PathOrUrl]) -> None:
    """Refuses to build where that would remove one of `inputs`."""
    root = output.target.location
    places = {Location.of(each).resolve().text for each in inputs}
    if inside := {place for place in places if f"{place}/".startswith(f"{root}/")}:
        made = {root, *(f"{root}/{name}" for name in made_files(output.target))}
        if doomed := sorted(inside & made):
            raise OptionError(
                f"the output {output.target} would replace the input {Location(doomed[0])}. "
                "Choose another --out."
            )


def publish_dataset(
    output: Output,
    manifest: Manifest,
    files: Mapping[str, bytes],
    *,
    indexes: Mapping[str, IndexRecord] | None = None,
    parts: Iterable[str] = (),
    unlisted: Mapping[str, bytes] | None = None,
) -> Manifest:
    """Completes the staged shards of `manifest` to a dataset, with `files` such as the tokenizer's.

    `indexes`, whose shards are staged under index/NAME, commit with it. So do `parts`, which are staged too,
    and `unlisted`: files that the manifest leaves out. Other indexes stay if the rows are the same as before.
    """
    identity = manifest.identity or identity_of(manifest.splits)
    if not manifest.links:
        names = {name: [shard.file for shard in split.shards] for name, split in manifest.splits.items()}
        files = {**files, **datasets_layout(names, identity)}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}
    manifest = replace(manifest, identity=identity, files=hashes)
    staged, files = [*(shard.file for shard in manifest.shards), *parts], {**files, **(unlisted or {})}
    for name, record in (indexes or {}).items():
        staged += [f"index/{name}/{file}" for file in record.files]
        files[f"index/{name}/{RECORD}"] = to_json(record)

    made = made_files(output.target)
    others = sorted(found[1] for name in made - set(files) if (found := INDEX_MARKER.fullmatch(name)))
    kept = [name for name in others if _index_still_fits(output.target, name, manifest)]
    made = {name for name in made if not name.startswith(tuple(f"index/{each}/" for each in kept))}
    output.publish(staged, files | {MANIFEST: encode_manifest(manifest)}, made)
    if gone := [name for name in others if name not in kept]:
        log.warning(
            f"the rows have changed, so these indexes were removed: {', '.join(gone)}. "
            "Make them again with `mixprep index`."
        )
    return manifest


def write_listing(
    home: Folder,
    manifest: Manifest,
    files: Mapping[str, bytes],
    members: Sequence[Folder],
    member_of: Callable[[Shard], int | None],
) -> None:
    """Makes `home` a dataset whose shards lie in `members`. It is a folder of the cache, named by its key.

    Any run that writes it writes the same, and the manifest last, so this needs no lock.
    """
    splits = {
        name: replace(split, shards=[replace(shard, member=member_of(shard)) for shard in split.shards])
        for name, split in manifest.splits.items()
    }
    paths = [member.place.relative_to(home.place) for member in members]
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}
    manifest = replace(manifest, identity=identity_of(splits), splits=splits, members=paths, files=hashes)
    for name, data in {**files, MANIFEST: encode_manifest(manifest)}.items():
        if home.read(name) != data:
            home.write(name, [data])


@contextmanager
def claim_inside(dataset: Dataset, name: str) -> Iterator[Output]:
    """Claims a subfolder of an opened dataset, such as index/NAME. No run can replace it meanwhile."""
    with claim((dataset.home / name).location, inside=dataset.home) as output:
        if read_manifest(dataset.home).identity != dataset.identity:
            raise MixprepError(f"{dataset.home} has just been replaced. Run the command again.")
        yield output


def made_files(folder: Folder) -> set[str]:
    """The files that mixprep made in a dataset's folder, its indexes and plots included."""
    present = set(folder.sizes())
    if MANIFEST not in present:
        return set()
    try:
        manifest = read_manifest(folder)
        made = {MANIFEST, *manifest.files, *(shard.file for shard in manifest.shards)}
    except DataError:
        made = {name for name in present if PART.search(name) or name.startswith("tokenizer/")}
        splits = {name.split("/")[0] for name in made}
        made |= {f"{split}/{name}" for split in splits for name in ("state.json", "dataset_info.json")}
        made |= {MANIFEST, "dataset_dict.json", REJECTS, LEDGER, ORIGINS}
    for name in present:
        if name == f"{VISUALS}/{MARKER}" or INDEX_MARKER.fullmatch(name):
            parent, _, marker = name.rpartition("/")
            made |= {f"{parent}/{listed}" for listed in listed_files(folder / parent, marker)}
    return made & present


def _index_still_fits(folder: Folder, name: str, new: Manifest) -> bool:
    """Whether an index in `folder` was made for the rows of `new`, cut into the same stages."""
    with suppress(DataError):
        record = parse_record(folder.read(f"index/{name}/{RECORD}") or b"", name)
        return record.dataset == new.identity and read_manifest(folder).stage_starts == new.stage_starts
    return False


def datasets_layout(shards: Mapping[str, Sequence[str]], fingerprint: str) -> dict[str, bytes]:
    """The small files by which `datasets.load_from_disk` opens a folder, given each split's Arrow files."""
    splits = [name for name in shards if shards[name]]
    files = {}
    for name in splits:
        state: dict[str, Any] = {
            "_data_files": [{"filename": Path(file).name} for file in shards[name]],
            "_fingerprint": fingerprint,
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": name,
        }
        files[f"{name}/state.json"] = to_json(state)
        # With no features given, `datasets` takes them from the shards.
        files[f"{name}/dataset_info.json"] = to_json({"description": "Prepared by mixprep."})
    return files | {"dataset_dict.json": to_json({"splits": splits})}
