"""From what the user typed to a list of files, each with its split."""

import glob
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from mixprep.dataset.manifest import MANIFEST, check_split_name
from mixprep.errors import DataError, OptionError, suggest
from mixprep.inputs.detection import format_by_name
from mixprep.inputs.files import STANDARD_INPUT, InputFile
from mixprep.progress import log
from mixprep.storage.folder import Folder, check_inside
from mixprep.storage.location import filesystem, is_url, local_path

HUB_ID = re.compile(r"[\w][\w.-]*/[\w][\w.-]*(:[^@/]+)?(@.+)?")
_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval"), "validation"
)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.\w+)?|dataset_infos?\.json|_success|_(common_)?metadata", re.I
)


def find_inputs(inputs: Sequence[str]) -> list[InputFile]:
    """The files of each `[SPLIT=]INPUT`, in the order given."""
    if not inputs:
        raise OptionError("no input is given. Name a file, a folder, a glob, a URL or a Hub dataset.")
    files = []
    for text in inputs:
        split, equals, rest = text.partition("=")
        if equals and not _exists(text) and not glob.glob(text) and not is_url(split):  # noqa: PTH207
            files += [replace(file, split=check_split_name(split)) for file in _find(rest)]
        else:
            files += _find(text)
    for location, times in Counter(file.location for file in files).items():
        if times > 1 and location == STANDARD_INPUT:
            raise OptionError("standard input (-) can be read only once.")
        if times > 1:
            log.warning(f"{location} is given {times} times, and is read as often")
    return files


def _exists(text: str) -> bool:
    try:
        return bool(text) and local_path(text).exists()
    except OSError:
        return False


def _find(text: str) -> list[InputFile]:
    if text == STANDARD_INPUT:
        return [InputFile(text, "standard input", "train")]
    if text.startswith(("http://", "https://")):
        # The user part and the query of a URL may hold credentials.
        return [InputFile(text, re.sub(r"(?<=//)[^/]*@|\?.*", "", text), "train")]
    if is_url(text):
        return _find_remote(text)
    if _exists(text):
        path = local_path(text)
        return _in_folder(text) if path.is_dir() else [InputFile(str(path.absolute()), text, "train")]
    if found := sorted(glob.glob(str(local_path(text)), recursive=True)):  # noqa: PTH207
        files = [
            InputFile(str(Path(name).absolute()), name, "train") for name in found if Path(name).is_file()
        ]
        return files or [file for name in found for file in _in_folder(name)]
    parent = local_path(text).parent
    if HUB_ID.fullmatch(text) and not format_by_name(text) and not parent.is_dir():
        from mixprep.inputs.hub import hub_inputs

        return hub_inputs(text)
    beside = [path.name for path in parent.iterdir()] if parent.is_dir() else []
    hint = suggest(local_path(text).name, beside)
    raise DataError(f"{text} matches no file. {hint if hint.startswith('Did') else 'Check the path.'}")


def _find_remote(url: str) -> list[InputFile]:
    system, path = filesystem(url)
    if system.isfile(path):
        return [InputFile(url, url, "train")]
    if not glob.has_magic(path):
        return _in_folder(url)
    scheme = url.partition("://")[0]
    found = [
        f"{scheme}://{name}"
        for name, info in system.glob(path, detail=True).items()
        if info["type"] == "file"
    ]
    if not found:
        raise DataError(f"{url} matches no file. Check the pattern.")
    return [InputFile(name, name, "train") for name in sorted(found)]


def _in_folder(text: str) -> list[InputFile]:
    folder = Folder.at(text)
    names = _visible_names(folder)
    saved = "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names)
    splits = _saved_dataset(folder) if saved else _data_files(text, names)
    if not splits:
        raise DataError(f"{text} holds no data file. Name the files, or give a glob such as '{text}/*'.")
    return [
        InputFile(f"{folder}/{name}", f"{text.rstrip('/')}/{name}", split) for name, split in splits.items()
    ]


def _visible_names(folder: Folder) -> list[str]:
    """Leaves out hidden files, and mixprep's own output where it lies among the inputs."""
    if folder.remote:
        names = list(folder.sizes())
    else:
        found = glob.glob("**", root_dir=folder.path(), recursive=True)  # noqa: PTH207
        names = [name for name in found if not (folder.path() / name).is_dir()]
    outputs = tuple(name.removesuffix(MANIFEST) for name in names if name.endswith(f"/{MANIFEST}"))
    return sorted(
        name for name in names if not re.search(r"(^|/)(\.|__MACOSX/)", name) and not name.startswith(outputs)
    )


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
        log.warning(f"{place}: left out {len(others)} file(s) that seem not to be data, such as {others[0]}")
    if any(splits.values()) and (unnamed := [name for name, split in splits.items() if not split]):
        log.warning(f"{place}: {len(unnamed)} file(s) name no split and go to train, such as {unnamed[0]}")
    if set(splits.values()) - {None, "train"}:
        counts = Counter(split or "train" for split in splits.values())
        log.info(f"{place}: splits by file name: {', '.join(f'{s} ({n})' for s, n in counts.items())}")
    order = ["train", "validation", "test"]
    return dict(
        sorted(((name, split or "train") for name, split in splits.items()), key=lambda e: order.index(e[1]))
    )


def _split_in(name: str) -> str | None:
    """The split that the outermost part of the path names."""
    return next(
        (_SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLIT_WORDS), None
    )
