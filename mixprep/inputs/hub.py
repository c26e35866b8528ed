"""A dataset on the Hub as input files, all from one commit."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from mixprep.dataset.manifest import check_split_name
from mixprep.errors import DataError, OptionError, suggest
from mixprep.findings import Option
from mixprep.inputs.files import InputFile
from mixprep.inputs.options import check_encoding
from mixprep.progress import human_bytes, log, track
from mixprep.storage.hub import NotFound, Snapshot, retrying
from mixprep.storage.location import DEFAULT, URL, Address

Splits = dict[str, list[str]]

_CONVERTED = "refs/convert/parquet"
_CONVERTED_FILE = re.compile(r"([^/]+)/(partial-)?([\w.]+?)(?:-part\d+)?/\d{4}\.parquet")
# The settings of a card that change no row, or only the types that `datasets` would guess for cells of text.
_HARMLESS_SETTINGS = {
    *("name", "version", "description", "data_dir", "data_files", "features"),
    *("batch_size", "chunksize", "block_size", "use_threads", "low_memory", "memory_map", "engine"),
    *("keep_default_na", "na_filter", "na_values", "on_bad_lines", "on_bad_files", "fragment_scan_options"),
}


def files_of_config(address: Address) -> list["HubFile"]:
    """The files that `load_dataset` would read, in all splits. None is downloaded."""
    snapshot = Snapshot.of(address)
    if f"{snapshot.repo.rpartition('/')[2]}.py" in snapshot.files:
        snapshot = _converted_copy(address)
    settings: dict[str, Any] = {}
    if not (splits := _converted_splits(snapshot, address)):
        config = _builder_config(snapshot, address)
        splits = _declared_splits(config, snapshot, address)
        settings = _read_settings(config, snapshot, splits)
    return [
        replace(input_file(snapshot, name, check_split_name(split)), **settings)
        for split, names in splits.items()
        for name in names
    ]


def matching(snapshot: Snapshot, pattern: str) -> list[str]:
    """The file of that name, or else those that the glob matches."""
    if pattern in snapshot.files:
        return [pattern]
    return sorted(filter(re.compile(glob_translate(pattern)).match, snapshot.files))


@dataclass(frozen=True, kw_only=True)
class HubFile(InputFile):
    """A file that has not been downloaded yet."""

    snapshot: Snapshot
    path: str


def input_file(snapshot: Snapshot, path: str, split: str) -> HubFile:
    location, name = f"{snapshot.address.url}/{path}", f"{URL}{snapshot.repo}/{path}"
    return HubFile(location, name, split, snapshot.commit, snapshot=snapshot, path=path)


def download(files: Sequence[InputFile]) -> list[InputFile]:
    """The same files of one dataset, in the Hub client's cache."""
    wanted = [file for file in files if isinstance(file, HubFile)]
    if not wanted:
        return []
    snapshot, copies = wanted[0].snapshot, []
    size = sum(snapshot.files[file.path].size for file in wanted)
    log.info(f"{snapshot.repo}: {len(wanted)} file(s), {human_bytes(size)}, at commit {snapshot.commit}")
    with track("download", size, "bytes") as advance:
        for file in wanted:
            shared = {field.name: getattr(file, field.name) for field in fields(InputFile)}
            copies.append(replace(InputFile(**shared), location=str(snapshot.download(file.path))))
            advance(snapshot.files[file.path].size)
    return copies


def _converted_copy(address: Address) -> Snapshot:
    """The Hub keeps a Parquet copy of each dataset that a script makes. The script is never run."""
    problem = f"{address.repo} is made by a script, which mixprep doesn't run"
    if address.revision not in (None, "main"):
        raise DataError(f"{problem}. Leave out the revision, or give a commit of its branch {_CONVERTED}.")
    try:
        snapshot = Snapshot.of(replace(address, revision=_CONVERTED))
    except NotFound:
        raise DataError(f"{problem}, and has no Parquet copy. Download its files, and name those.") from None
    log.info(f"{problem}: reading its Parquet copy at {_CONVERTED}")
    return snapshot


def _converted_splits(snapshot: Snapshot, address: Address) -> Splits | None:
    """None unless the files are laid out as in such a copy: CONFIG/SPLIT/0000.parquet and nothing else."""
    names = sorted(name for name in snapshot.files if not name.startswith("."))
    files = [found for name in names if (found := _CONVERTED_FILE.fullmatch(name))]
    if not files or len(files) < len(names):
        return None
    configs = sorted({file[1] for file in files})
    config = address.config or (configs[0] if len(configs) == 1 else DEFAULT)
    if config not in configs:
        raise OptionError(f"{address.repo} needs a config, as ID:CONFIG. {suggest(config, configs)}")
    splits: Splits = {}
    for file in (file for file in files if file[1] == config):
        if file[2]:
            raise DataError(
                f"the Parquet copy of {address} holds only the start of split {file[3]!r}. "
                "Download the dataset's own files, and name those."
            )
        splits.setdefault(file[3], []).append(file[0])
    return dict(sorted(splits.items(), key=lambda item: item[0] != "train"))


def _declared_splits(config: Any, snapshot: Snapshot, address: Address) -> Splits:
    """The files that `datasets` would load."""
    root = f"{URL}{snapshot.repo}@{snapshot.commit}/"
    splits = {str(name): [url.removeprefix(root) for url in urls] for name, urls in config.data_files.items()}
    if foreign := [file for files in splits.values() for file in files if file not in snapshot.files]:
        raise DataError(
            f"the card of {address} names {foreign[0]}, which is not in it. Name that file yourself."
        )
    return splits


def _read_settings(config: Any, snapshot: Snapshot, splits: Splits) -> dict[str, Any]:
    """The fields of `InputFile` that the card sets. Any other setting that changes rows is refused."""
    usual, settings = type(config)(), {}
    for key in (field.name for field in fields(config) if field.name not in _HARMLESS_SETTINGS):
        value, default = getattr(config, key), getattr(usual, key)
        # A filter may be an expression of Arrow's, whose `==` gives another.
        if type(value) is type(default) and value == default:
            continue
        if key in ("sep", "delimiter") and len(value) == 1:
            settings["delimiter"] = value
        elif key == "encoding":
            settings[key] = check_encoding(value)
        else:
            example = f"{URL}{snapshot.repo}/{next(chain.from_iterable(splits.values()), 'FILE')}"
            raise DataError(
                f"the card of {snapshot.repo} sets {key}: {str(value)[:200]}, which mixprep can't apply, so "
                f"the rows would not be the dataset's. Name its files instead, as in {example}, and choose "
                "their rows with ",
                Option("where"),
                " or reshape them with ",
                Option("map"),
                ".",
            )
    return settings


def _builder_config(snapshot: Snapshot, address: Address) -> Any:
    import datasets

    path = URL + snapshot.repo
    if int(datasets.__version__.partition(".")[0]) < 5:
        # These versions take no URL, and would read a local folder of the same name.
        path = snapshot.repo
        if Path(path).exists():
            raise OptionError(f"the local folder {path} hides the Hub's dataset. Run this in another folder.")

    def load() -> Any:
        # With an empty cache, `datasets` has no older version to fall back on.
        with tempfile.TemporaryDirectory() as cache:
            return datasets.load_dataset_builder(
                path, address.config, revision=snapshot.commit, cache_dir=cache
            ).config

    try:
        return retrying(load, address)
    except ValueError as error:
        cause = str(error).partition("\nExample")[0].replace("\n", " ")
        raise OptionError(f"{address}: {cause} A config is named as ID:CONFIG.") from error
    except FileNotFoundError as error:
        raise DataError(f"{address} holds no data files: {error}") from error
