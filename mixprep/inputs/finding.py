"""From what the user typed to a list of files, each with its split."""

import glob
import json
import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from mixprep.dataset.manifest import MANIFEST, check_split_name
from mixprep.errors import DataError, MixprepError, OptionError, suggest
from mixprep.findings import note, warn
from mixprep.inputs.detection import format_by_name
from mixprep.inputs.files import STANDARD_INPUT, InputFile, zip_members
from mixprep.storage.folder import Folder, check_inside
from mixprep.storage.location import URL, Address, Location, parse_address, without_credentials

HUB_ID = re.compile(r"[\w][\w.-]*/[\w][\w.-]*(:[^@/]+)?(@.+)?")
# The Hub's oldest datasets, such as gsm8k, are also known without their owner.
_BARE_HUB_ID = re.compile(r"[A-Za-z0-9][\w-]+(:[^@/]+)?(@.+)?", re.ASCII)
_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.\w+)?|dataset_infos?\.json|_success|_(common_)?metadata", re.I
)


def find_inputs(inputs: Sequence[str], splits: Container[str] | None = None) -> list[InputFile]:
    """The files of each `[SPLIT=]INPUT`, in the order given.

    Those on the Hub are downloaded. If `splits` are given, files of other splits are only listed.
    """
    if not inputs:
        raise OptionError("no input is given. Name a file, a folder, a glob, a URL or a Hub dataset.")
    files = []
    for text in inputs:
        split, equals, rest = text.partition("=")
        if equals and not _exists(text) and not glob.glob(text) and not Location.of(split).remote:  # noqa: PTH207
            found = [replace(file, split=check_split_name(split)) for file in _find(rest)]
        else:
            found = _find(text)
        if not found:
            raise DataError(f"{without_credentials(text)} holds no data file.")
        files += _from_hub(found, splits) if found[0].revision else found
    for (location, _), times in Counter((file.location, file.member) for file in files).items():
        if times > 1 and location == STANDARD_INPUT:
            raise OptionError("standard input (-) can be read only once.")
        if times > 1:
            warn("repeated_file", f"{Location.of(location)} is given {times} times, and is read as often")
    return files


def _exists(text: str) -> bool:
    try:
        return bool(text) and Location.of(text).path.exists()
    except OSError:
        return False


def _find(text: str) -> list[InputFile]:
    place = Location.of(text)
    if text == STANDARD_INPUT:
        return [InputFile(text, "standard input", "train")]
    if place.is_http:
        return [InputFile(text, str(place), "train")]
    if place.hub:
        return _find_on_hub(*place.hub)
    if place.remote:
        return _find_remote(place)
    if _exists(text):
        return _in_folder(text) if place.path.is_dir() else _in_file(str(place.path.absolute()), text)
    if found := sorted(glob.glob(str(place.path), recursive=True)):  # noqa: PTH207
        names = [name for name in found if Path(name).is_file()]
        files = [file for name in names for file in _in_file(str(Path(name).absolute()), name)]
        return files or [file for name in found for file in _in_folder(name)]
    parent = place.path.parent
    if HUB_ID.fullmatch(text) and not format_by_name(text) and not parent.is_dir():
        return _find_on_hub(parse_address(text), "")
    hint = suggest(place.path.name, [path.name for path in parent.iterdir()] if parent.is_dir() else [])
    if _BARE_HUB_ID.fullmatch(text) and not hint.startswith("Did"):
        try:
            return _find_on_hub(parse_address(text), "")
        except MixprepError as error:
            raise type(error)(f"{text} matches no file, and {error}") from error
    raise DataError(f"{text} matches no file. {hint if hint.startswith('Did') else 'Check the path.'}")


def _find_remote(place: Location) -> list[InputFile]:
    system, path = place.filesystem()
    if system.isfile(path):
        return _in_file(place.text, str(place))
    if not glob.has_magic(path):
        return _in_folder(place.text)
    # What comes before the path may hold credentials, which each file needs too.
    start = place.text.removesuffix(path) if place.text.endswith(path) else f"{place.scheme}://"
    matches = system.glob(path, detail=True)
    found = sorted(start + name for name, info in matches.items() if info["type"] == "file")
    if not found:
        raise DataError(f"{place} matches no file. Check the pattern.")
    return [file for url in found for file in _in_file(url, without_credentials(url))]


def _find_on_hub(address: Address, path: str) -> list[InputFile]:
    """The files of a dataset's config, or those at `path` within it. All are from one commit."""
    from mixprep.inputs import hub
    from mixprep.storage.hub import Snapshot

    if not path:
        return hub.files_of_config(address)
    snapshot = Snapshot.of(address)
    splits = dict.fromkeys(hub.matching(snapshot, path), "train")
    if not splits:
        folder = Folder.at(f"{snapshot.address.url}/{path}")
        found = _folder_splits(folder, f"{URL}{snapshot.repo}/{path}")
        splits = {f"{path.rstrip('/')}/{name}": split for name, split in found.items()}
    return [hub.input_file(snapshot, name, split) for name, split in splits.items()]


def _from_hub(files: list[InputFile], splits: Container[str] | None) -> list[InputFile]:
    from mixprep.inputs.hub import download

    wanted = [file for file in files if splits is None or file.split in splits]
    copies = dict(zip(wanted, download(wanted), strict=True))
    found = []
    for file in files:
        if file in copies and _is_zip(file.name):
            # As in `datasets`, the archive's split is that of all its files.
            found += [replace(member, split=file.split) for member in _in_zip(copies[file])]
        else:
            found.append(copies.get(file, file))
    return found


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _in_file(location: str, name: str) -> list[InputFile]:
    file = InputFile(location, name, "train")
    return _in_zip(file) if _is_zip(name) else [file]


def _in_zip(archive: InputFile) -> list[InputFile]:
    """An archive is read as a folder is."""
    splits = _data_files(archive.name, sorted(filter(_is_visible, zip_members(archive))))
    if not splits:
        raise DataError(f"{archive.name} holds no data file. Unpack it, and name the files.")
    return [
        replace(archive, name=f"{archive.name}/{name}", split=split, member=name)
        for name, split in splits.items()
    ]


def _in_folder(text: str) -> list[InputFile]:
    folder, shown = Folder.at(text), without_credentials(text).rstrip("/")
    return [
        InputFile(f"{folder.location}/{name}", f"{shown}/{name}", split)
        for name, split in _folder_splits(folder, shown).items()
    ]


def _folder_splits(folder: Folder, shown: str) -> dict[str, str]:
    """The split of each of the folder's data files."""
    names = _visible_names(folder)
    saved = "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names)
    splits = _saved_dataset(folder) if saved else _data_files(shown, names)
    if not splits:
        raise DataError(f"{shown} holds no data file. Name the files, or give a glob such as '{shown}/*'.")
    return splits


def _is_visible(name: str) -> bool:
    return not re.search(r"(^|/)(\.|__MACOSX/)", name)


def _visible_names(folder: Folder) -> list[str]:
    """Leaves out hidden files, and mixprep's own output where it lies among the inputs."""
    if folder.remote:
        names = list(folder.sizes())
    else:
        found = glob.glob("**", root_dir=folder.path(), recursive=True)  # noqa: PTH207
        names = [name for name in found if not (folder.path() / name).is_dir()]
    outputs = tuple(name.removesuffix(MANIFEST) for name in names if name.endswith(f"/{MANIFEST}"))
    return sorted(name for name in names if _is_visible(name) and not name.startswith(outputs))


def _saved_dataset(folder: Folder) -> dict[str, str]:
    """The shards of a `save_to_disk` folder, with their splits."""
    try:
        listing = folder.read("dataset_dict.json")
        places = (
            {f"{check_split_name(s)}/": s for s in json.loads(listing)["splits"]}
            if listing
            else {"": "train"}
        )
        return {
            place + check_inside(shard["filename"]): split
            for place, split in places.items()
            for shard in json.loads(folder.read(f"{place}state.json") or b"")["_data_files"]
        }
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder} is a damaged `save_to_disk` folder ({error}). Save it again.") from error


def _data_files(place: str, names: list[str]) -> dict[str, str]:
    names = [name for name in names if not _NOT_DATA.fullmatch(PurePosixPath(name).name)]
    splits = {name: _split_in(name) for name in names if format_by_name(name)}
    if any(format_by_name(name) != "text" for name in splits):
        # Beside data in another format, a text file that names no split is somebody's notes.
        splits = {name: split for name, split in splits.items() if split or format_by_name(name) != "text"}
    if splits and (others := [name for name in names if name not in splits]):
        warn(
            "not_data",
            f"{place}: left out {len(others)} file(s) that seem not to be data, such as {others[0]}",
        )
    if any(splits.values()) and (unnamed := [name for name, split in splits.items() if not split]):
        warn(
            "no_split", f"{place}: {len(unnamed)} file(s) name no split and go to train, such as {unnamed[0]}"
        )
    if set(splits.values()) - {None, "train"}:
        counts = Counter(split or "train" for split in splits.values())
        note(
            "splits_by_name",
            f"{place}: splits by file name: {', '.join(f'{s} ({n})' for s, n in counts.items())}",
        )
    order = ["train", "validation", "test"]
    return dict(
        sorted(((name, split or "train") for name, split in splits.items()), key=lambda e: order.index(e[1]))
    )


def _split_in(name: str) -> str | None:
    """The split that the outermost part of the path names."""
    return next(
        (_SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLIT_WORDS), None
    )
