"""Committing a prepared dataset to its folder, and checking what the folder already holds."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mixprep.dataset.identity import identity_of
from mixprep.dataset.manifest import MANIFEST, REJECTS, Manifest, read_manifest
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.records import to_json
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl, is_url, local_path
from mixprep.storage.output import PART, Output, listed_files
from mixprep.storage.up_to_date import refuse_if_different


def is_up_to_date(output: Output, request: Mapping[str, Any], *, overwrite: bool) -> bool:
    """True if the folder holds this very request, false if it may be built. Anything else is an error."""
    existing = output.existing()
    if overwrite or not existing:
        return False
    if MANIFEST not in existing:
        raise MixprepError(
            f"{output.target} is not a prepared dataset, and holds other files, such as {min(existing)}. "
            "Choose an empty folder, or add --overwrite to build beside them."
        )
    manifest = read_manifest(output.target)
    refuse_if_different(output.target, manifest.request, request)
    sizes = output.target.sizes()
    lost = [shard.file for shard in manifest.shards if sizes.get(shard.file) != shard.bytes]
    if lost := lost + [name for name in manifest.files if name not in sizes]:
        raise MixprepError(
            f"{output.target}/{lost[0]} is missing or damaged. Add --overwrite to build again."
        )
    return True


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
        made |= {MANIFEST, "dataset_dict.json", REJECTS}
    for name in present:
        parent, _, file = name.rpartition("/")
        if name == "visuals/visuals.json" or (name.startswith("index/") and file == "index.json"):
            made |= {f"{parent}/{listed}" for listed in listed_files(folder / parent, file)}
    return made & present


def protect_inputs(output: Output, inputs: Iterable[PathOrUrl]) -> None:
    """Refuses to build where that would remove one of `inputs`."""
    target = output.target
    places = {str(i).rstrip("/") if is_url(i) else str(local_path(i).resolve()) for i in inputs}
    if inside := {place for place in places if f"{place}/".startswith(f"{target}/")}:
        made = {target.location, *(f"{target}/{name}" for name in made_files(target))}
        if doomed := sorted(inside & made):
            raise OptionError(
                f"the output {target} would replace the input {doomed[0]}. Choose another --out."
            )


def publish_dataset(
    output: Output,
    manifest: Manifest,
    files: Mapping[str, bytes],
    *,
    parts: Iterable[str] = (),
    unlisted: Mapping[str, bytes] | None = None,
) -> Manifest:
    """Completes the shards of `manifest` to a dataset, with `files` such as the tokenizer's beside them.

    `parts`, which are written already, and `unlisted` are indexes and plots that the manifest leaves out.
    """
    identity = manifest.identity or identity_of(manifest.splits)
    files = {**files, **({} if manifest.links else _datasets_layout(manifest, identity))}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}
    manifest = replace(manifest, identity=identity, files=hashes)
    shards = [shard.file for shard in manifest.shards]
    small = {**files, **(unlisted or {}), MANIFEST: to_json(manifest)}
    output.publish([*shards, *parts], small, made_files(output.target))
    return manifest


def _datasets_layout(manifest: Manifest, identity: str) -> dict[str, bytes]:
    """The small files by which `datasets.load_from_disk` opens the folder."""
    splits = {name: split for name, split in manifest.splits.items() if split.shards}
    files = {}
    for name, split in splits.items():
        state: dict[str, Any] = {
            "_data_files": [{"filename": Path(shard.file).name} for shard in split.shards],
            "_fingerprint": identity,
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": name,
        }
        files[f"{name}/state.json"] = to_json(state)
        # With no features given, `datasets` takes them from the shards.
        files[f"{name}/dataset_info.json"] = to_json({"description": "Prepared by mixprep."})
    return files | {"dataset_dict.json": to_json({"splits": list(splits)})}
