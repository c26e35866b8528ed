"""`index`: plans the steps of every split and stores them in the dataset's folder."""

from dataclasses import asdict
from typing import Any

from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.hashing import digest
from mixprep.indexing.options import IndexOptions
from mixprep.indexing.record import RECORD, IndexRecord, parse_record
from mixprep.indexing.statistics import summarize_index
from mixprep.indexing.stored import open_index
from mixprep.indexing.writing import write_split
from mixprep.progress import log
from mixprep.store.build import differences
from mixprep.store.dataset import Dataset, open_dataset
from mixprep.store.folder import Location
from mixprep.store.manifest import to_json
from mixprep.store.output import PART, Output, claim, listed_files
from mixprep.version import __version__


def index(path: Location, options: IndexOptions, *, overwrite: bool = False) -> dict[str, Any]:
    """Writes index/NAME in the dataset at `path`, unless it is there already, and returns its figures."""
    dataset = _open(path, options)
    request = {key: value for key, value in asdict(options).items() if key not in ("name", "world_size")}
    with claim((dataset.home / f"index/{options.name}").location) as output:
        changed = overwrite or not _is_up_to_date(output, dataset, request)
        if changed:
            area = output.begin(digest([__version__, dataset.identity, dataset.manifest.mixture, request]))
            splits = {name: write_split(area, dataset, name, options) for name in dataset.splits}
            shards = [shard for split in splits.values() for epoch in split.epochs for shard in epoch.shards]
            files = {shard.file: shard.sha256 for shard in shards}
            record = IndexRecord(dataset=dataset.identity, options=request, splits=splits, files=files)
            output.publish(files, {RECORD: to_json(record)}, _made_files(output))
        else:
            log.info(f"{output.target} is up to date")
    if dataset.home.remote and changed:
        dataset = open_dataset(path)
    summary, _ = summarize_index(dataset, open_index(dataset, options.name), options.world_size)
    return {"path": output.target.location, "changed": changed, **summary}


def _open(path: Location, options: IndexOptions) -> Dataset:
    if str(path).startswith("hf://"):
        raise OptionError(f"{path} is on the Hub. Fetch it with `mixprep pull`, and index that copy.")
    dataset = open_dataset(path)
    if dataset.manifest.kind == "raw":
        raise DataError(f"{dataset.home} holds raw rows, with no lengths. Mix it again with a tokenizer.")
    if options.by_source and not dataset.is_mixture:
        raise OptionError(f"by_source needs a mixture, and {dataset.home} has one source. Leave it out.")
    return dataset


def _is_up_to_date(output: Output, dataset: Dataset, request: dict[str, Any]) -> bool:
    """True if the folder holds this very index, false if it holds nothing. Anything else is an error."""
    folder, existing = output.target, output.existing()
    if not existing:
        return False
    fix = "Add --overwrite to replace it, or give the new index another --name."
    if RECORD not in existing:
        raise MixprepError(f"{folder} is not an index, and holds other files, such as {min(existing)}. {fix}")
    record = parse_record(folder.read(RECORD) or b"", f"{folder}/{RECORD}")
    if record.dataset != dataset.identity:
        raise MixprepError(f"{folder} was made for other rows than the dataset now has. {fix}")
    if found := list(differences(record.options, request)):
        raise MixprepError(f"{folder} was built differently: {'; '.join(found)}. {fix}")
    sizes = folder.sizes()
    if lost := [shard.file for shard in record.shards if sizes.get(shard.file) != shard.bytes]:
        raise MixprepError(f"{folder}/{lost[0]} is missing or damaged. Add --overwrite to build again.")
    return True


def _made_files(output: Output) -> set[str]:
    """What an earlier index left, even if its record is lost or damaged."""
    shards = {name for name in output.existing() if "/steps-" in name and PART.search(name)}
    return shards | listed_files(output.target, RECORD)
