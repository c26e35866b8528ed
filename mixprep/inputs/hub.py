"""A dataset on the Hub as input files, all from one commit."""

import re
import tempfile
from dataclasses import replace
from typing import Any

from mixprep.dataset.manifest import check_split_name
from mixprep.errors import DataError, OptionError, suggest
from mixprep.inputs.files import InputFile
from mixprep.progress import human_bytes, log, track
from mixprep.storage.hub import NotFound, Snapshot, retrying
from mixprep.storage.location import DEFAULT, URL, Address, parse_address

Splits = dict[str, list[str]]

_CONVERTED = "refs/convert/parquet"
_CONVERTED_FILE = re.compile(r"([^/]+)/(partial-)?([\w.]+?)(?:-part\d+)?/\d{4}\.parquet")


def hub_inputs(name: str) -> list[InputFile]:
    """Downloads the files of `ID[:CONFIG][@REVISION]`, in all its splits."""
    address = parse_address(name)
    snapshot = Snapshot.of(address)
    if f"{snapshot.repo.rpartition('/')[2]}.py" in snapshot.files:
        snapshot = _converted_copy(address)
    splits = _converted_splits(snapshot, address) or _declared_splits(snapshot, address)
    wanted = [(check_split_name(split), file) for split, files in splits.items() for file in files]
    size = sum(snapshot.files[file].size for _, file in wanted)
    log.info(f"{address}: {len(wanted)} file(s), {human_bytes(size)}, at commit {snapshot.commit}")
    inputs = []
    with track("download", size, "bytes") as advance:
        for split, file in wanted:
            location = str(snapshot.download(file))
            inputs.append(InputFile(location, f"{URL}{snapshot.repo}/{file}", split, snapshot.commit))
            advance(snapshot.files[file].size)
    return inputs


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


def _declared_splits(snapshot: Snapshot, address: Address) -> Splits:
    """The files that `datasets` would load."""
    config = _builder_config(snapshot, address)
    root = f"{URL}{snapshot.repo}@{snapshot.commit}/"
    splits = {str(name): [url.removeprefix(root) for url in urls] for name, urls in config.data_files.items()}
    if foreign := [file for files in splits.values() for file in files if file not in snapshot.files]:
        raise DataError(
            f"the card of {address} names {foreign[0]}, which is not in it. Name that file yourself."
        )
    usual = type(config)()
    for key in ("field", "sep", "delimiter", "column_names", "names", "columns", "encoding", "sample_by"):
        if getattr(config, key, None) != getattr(usual, key, None):
            log.warning(
                f"the card of {address} sets {key}, which mixprep ignores: it finds the format by itself"
            )
    return splits


def _builder_config(snapshot: Snapshot, address: Address) -> Any:
    from datasets import load_dataset_builder

    def load() -> Any:
        # With an empty cache, `datasets` has no older version to fall back on.
        with tempfile.TemporaryDirectory() as cache:
            path = URL + snapshot.repo
            return load_dataset_builder(
                path, address.config, revision=snapshot.commit, cache_dir=cache
            ).config

    try:
        return retrying(load, address)
    except ValueError as error:
        cause = str(error).partition("\nExample")[0].replace("\n", " ")
        raise OptionError(f"{address}: {cause} A config is named as ID:CONFIG.") from error
    except FileNotFoundError as error:
        raise DataError(f"{address} holds no data files: {error}") from error
