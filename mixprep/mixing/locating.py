"""From the keys of a source to its dataset or its files."""

import glob
import re
from dataclasses import asdict, replace

from mixprep.errors import OptionError, suggest
from mixprep.mixing.config import SourceConfig
from mixprep.mixing.origins import Prepared, note_unused_splits
from mixprep.mixing.places import beside, exists, is_hub_id, split_prefix
from mixprep.sources.files import InputFile
from mixprep.sources.finding import find_inputs
from mixprep.store.dataset import Dataset, open_dataset
from mixprep.store.folder import Folder, is_url
from mixprep.store.manifest import MANIFEST
from mixprep.tokenizing.options import TokenizeOptions


def locate(config: SourceConfig, base: str) -> Prepared | list[InputFile]:
    """The source's dataset, or the files of the splits that are needed. No row is read."""
    dataset = _prepared_at(beside(base, config.path[0])) if len(config.path) == 1 else None
    if dataset and (dataset.manifest.kind != "raw" or not config.tokenize.tokenizer):
        _check_as_prepared(config, dataset)
        _check_splits(config, list(dataset.manifest.splits))
        return Prepared(config, dataset)
    files = [file for entry in config.path for file in _find(config, base, entry)]
    _check_splits(config, [file.split for file in files])
    wanted = {config.split, *(("validation", "test") if config.carry is None else config.carry)}
    if config.carry is None:
        note_unused_splits(config, {file.split for file in files} - wanted)
    return [file for file in files if file.split in wanted]


def _prepared_at(location: str) -> Dataset | None:
    if re.fullmatch(r"hf://datasets/[^/]+/[^/]+", location):
        from mixprep.hub.pull import cached_pull

        return open_dataset(cached_pull(location))
    if is_url(location) and (location.startswith(("http", "hf:")) or glob.has_magic(location)):
        return None
    return open_dataset(location) if Folder.at(location).size(MANIFEST) else None


def _check_as_prepared(config: SourceConfig, dataset: Dataset) -> None:
    """A prepared dataset is used as it is, so options that it wasn't made with would be ignored."""
    defaults = asdict(TokenizeOptions(tokenizer=""))
    for key, value in asdict(config.tokenize).items():
        if key not in ("tokenizer", "keep_columns", "trust_remote_code") and value != defaults[key]:
            made_with = dataset.manifest.options.get(key)
            if made_with != (list(value) if isinstance(value, tuple) else value):
                raise OptionError(
                    f"{dataset.home} is already prepared, and not with {key}: {value}. "
                    "Remove that key, or name the raw files."
                )


def _check_splits(config: SourceConfig, present: list[str]) -> None:
    for split in (config.split, *(config.carry or ())):
        if split not in present:
            raise OptionError(f"it has no split {split!r}. {suggest(split, dict.fromkeys(present))}")


def _find(config: SourceConfig, base: str, entry: str) -> list[InputFile]:
    prefix, path = split_prefix(base, entry)
    if is_hub_id(base, path):
        name, _, revision = path.partition("@")
        name += f":{config.config}" * bool(config.config and ":" not in name)
        revision = config.revision or revision
        return find_inputs([prefix + name + f"@{revision}" * bool(revision)])
    location = beside(base, path)
    if config.revision:
        raise OptionError(f"revision is for Hub datasets, and {location} is none. Remove it.")
    if config.config and (config.config != "default" or exists(f"{location}/default")):
        path, location = f"{path}/{config.config}", f"{location}/{config.config}"
    # With ./ in front, a path is never taken for standard input, a Hub id or SPLIT=.
    explicit = location if is_url(location) or location.startswith(("/", ".")) else f"./{location}"
    files = find_inputs([prefix + explicit])
    return [replace(file, name=file.name.removeprefix("./")) for file in files]
