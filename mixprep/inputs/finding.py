"""From what the user typed to a list of files, each with its split."""

import glob
import json
import re
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby, takewhile
from pathlib import Path, PurePosixPath

from mixprep.dataset.manifest import MANIFEST, check_split_name
from mixprep.errors import DataError, MixprepError, OptionError, suggest
from mixprep.findings import Option, note, warn
from mixprep.inputs.choosing import UNSETTLED, Exclusions, Listing, named_splits, sampled, settle
from mixprep.inputs.detection import format_by_name, is_array
from mixprep.inputs.files import STANDARD_INPUT, InputFile, Stamp, is_file, zip_members
from mixprep.storage.folder import Folder, check_inside
from mixprep.storage.location import URL, Address, Location, parse_address, without_credentials

HUB_ID = re.compile(r"[\w][\w.-]*/[\w][\w.-]*(:[^@/]+)?(@.+)?")
# The Hub's oldest datasets, such as gsm8k, are also known without their owner.
_BARE_HUB_ID = re.compile(r"[A-Za-z0-9][\w-]+(:[^@/]+)?(@.+)?", re.ASCII)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.\w+)?|dataset_infos?\.json|_success|_(common_)?metadata", re.I
)


def find_inputs(
    inputs: Sequence[str],
    splits: Container[str] | None = None,
    exclude: Sequence[str] | Exclusions = (),
    sample: float | None = None,
) -> list[InputFile]:
    """The files of each `[SPLIT=]INPUT`, in the order given and each once, less those that `exclude` matches.

    Those on the Hub are downloaded. If `splits` are given, files of other splits are only listed. `sample` is
    the share of the files to take.
    """
    if not inputs:
        raise OptionError("no input is given. Name a file, a folder, a glob, a URL or a Hub dataset.")
    exclusions = exclude if isinstance(exclude, Exclusions) else Exclusions(exclude)
    listings = []
    for text in inputs:
        split, equals, rest = text.partition("=")
        if equals and not _exists(text) and not glob.glob(text) and not Location.of(split).remote:  # noqa: PTH207
            listing = _find(rest, exclusions)
            listing.files = [replace(file, split=check_split_name(split)) for file in listing.files]
        else:
            listing = _find(text, exclusions)
        listing.files = list(_with_bin_for_idx(listing.files))
        listings.append(listing)
    if sum(file.location == STANDARD_INPUT for listing in listings for file in listing.files) > 1:
        raise OptionError("standard input (-) can be read only once.")
    if not (files := settle(listings)):
        raise OptionError(Option("exclude"), f" leaves no file of {without_credentials(inputs[0])}.")
    if exclusions is not exclude:
        exclusions.report()
    return _fetched(sampled(files, sample) if sample else files, splits, exclusions)


def _with_bin_for_idx(files: list[InputFile]) -> Iterator[InputFile]:
    """Megatron's two files are one input, for which the .bin stands."""
    listed = {file.location for file in files}
    for file in files:
        location = file.location.removesuffix(".idx") + ".bin"
        if not file.location.endswith(".idx") or file.revision or Location.of(location).is_http:
            yield file
        elif location not in listed:
            twin = replace(file, location=location, name=file.name.removesuffix(".idx") + ".bin", listed=None)
            yield twin if is_file(location) else file


def _exists(text: str) -> bool:
    try:
        return bool(text) and Location.of(text).path.exists()
    except OSError:
        return False


def _find(text: str, exclusions: Exclusions) -> Listing:
    place = Location.of(text)
    if text == STANDARD_INPUT:
        return Listing([InputFile(text, "standard input", UNSETTLED)], "file")
    if place.is_http:
        return Listing([InputFile(text, str(place), UNSETTLED)], "file")
    if place.hub:
        return _find_on_hub(*place.hub, exclusions)
    if place.remote:
        return _find_remote(place, exclusions)
    if _exists(text) and place.path.is_dir():
        return Listing(_in_folder(text, exclusions), "folder")
    if _exists(text):
        return _one_file(str(place.path.absolute()), text, exclusions)
    if _exists(f"{text}.idx"):
        return _find(f"{text}.idx", exclusions)
    if found := sorted(glob.glob(str(place.path), recursive=True)):  # noqa: PTH207
        if names := [name for name in found if Path(name).is_file()]:
            names = _wanted_matches(str(place.path), names, exclusions)
            files = [InputFile(str(Path(name).absolute()), name, UNSETTLED) for name in names]
            return Listing(with_members(files, exclusions), "glob")
        folders = _wanted_matches(str(place.path), [f"{name.rstrip('/')}/" for name in found], exclusions)
        return Listing([file for name in folders for file in _in_folder(name, exclusions)], "folder")
    parent = place.path.parent
    if HUB_ID.fullmatch(text) and not format_by_name(text) and not parent.is_dir():
        return _find_on_hub(parse_address(text), "", exclusions)
    hint = suggest(place.path.name, [path.name for path in parent.iterdir()] if parent.is_dir() else [])
    if _BARE_HUB_ID.fullmatch(text) and not hint.startswith("Did"):
        try:
            return _find_on_hub(parse_address(text), "", exclusions)
        except MixprepError as error:
            raise type(error)(f"{text} matches no file, and {error}") from error
    raise DataError(f"{text} matches no file. {hint if hint.startswith('Did') else 'Check the path.'}")


def _find_remote(place: Location, exclusions: Exclusions) -> Listing:
    system, path = place.filesystem()
    if system.isfile(path):
        return _one_file(place.text, str(place), exclusions)
    if not glob.has_magic(path):
        if not path.endswith("/") and "/" in path and system.isfile(f"{path}.idx"):
            return _one_file(f"{place.text}.idx", f"{place}.idx", exclusions)
        return Listing(_in_folder(place.text, exclusions), "folder")
    # What comes before the path may hold credentials, which each file needs too.
    start = place.text.removesuffix(path) if place.text.endswith(path) else f"{place.scheme}://"
    found = {name: info for name, info in system.glob(path, detail=True).items() if info["type"] == "file"}
    if not found:
        raise DataError(f"{place} matches no file. Check the pattern.")
    files = [
        InputFile(start + name, without_credentials(start + name), UNSETTLED, listed=Stamp.of(found[name]))
        for name in _wanted_matches(path, sorted(found), exclusions)
    ]
    return Listing(with_members(files, exclusions), "glob")


def _find_on_hub(address: Address, path: str, exclusions: Exclusions) -> Listing:
    """The files of a dataset's config, or those at `path` within it. All are from one commit."""
    from mixprep.inputs import hub
    from mixprep.storage.hub import Snapshot

    if not path:
        files = hub.files_of_config(address)
        return Listing([file for file in files if not exclusions.match(file.name, file.path)], "folder")
    snapshot = Snapshot.of(address)
    if names := hub.matching(snapshot, path):
        files = [hub.input_file(snapshot, n, UNSETTLED) for n in _wanted_matches(path, names, exclusions)]
        return Listing(list(files), "file" if names == [path] else "glob")
    folder = Folder.at(f"{snapshot.address.url}/{path}")
    found = _folder_files(folder, _list(folder), f"{URL}{snapshot.repo}/{path}", exclusions).items()
    return Listing(
        [hub.input_file(snapshot, f"{path.rstrip('/')}/{n}", split) for n, split in found], "folder"
    )


def _fetched(
    files: list[InputFile], splits: Container[str] | None, exclusions: Exclusions
) -> list[InputFile]:
    """The files, with those of `splits` that are on the Hub downloaded."""
    found = []
    for revision, group in groupby(files, key=lambda file: file.revision):
        own = list(group)
        copies = {}
        if revision:
            from mixprep.inputs.hub import download

            wanted = [file for file in own if splits is None or file.split in splits]
            copies = dict(zip(wanted, download(wanted), strict=True))
        for file in own:
            # As in `datasets`, an archive's split is that of all its files.
            found += with_members([copies[file]], exclusions) if file in copies else [file]
    return found


def _one_file(location: str, name: str, exclusions: Exclusions) -> Listing:
    files = [] if exclusions.match(name, PurePosixPath(name).name) else [InputFile(location, name, UNSETTLED)]
    return Listing(with_members(files, exclusions), "folder" if _is_zip(name) else "file")


def _wanted_matches(pattern: str, names: list[str], exclusions: Exclusions) -> list[str]:
    """A glob's matches, less those that are excluded, or that a wildcard has found in a scratch folder."""
    parts = pattern.split("/")
    fixed = "/".join(takewhile(lambda part: not glob.has_magic(part), parts[:-1]))
    asked_for = [part for part in parts if _is_scratch(f"{part}/")]
    within = {name: name.removeprefix(fixed).lstrip("/") for name in names}
    names = [name for name in names if not exclusions.match(name, within[name])]
    scratch = [name for name in names if _is_scratch(within[name], asked_for)]
    if names and scratch == names:
        raise DataError(
            f"{pattern} matches only files in scratch folders, such as {names[0]}. Name that folder."
        )
    return _without_scratch(pattern, names, scratch)


def _is_scratch(path: str, asked_for: Sequence[str] = ()) -> bool:
    """Whether it lies in a folder such as Spark's `_temporary`, other than one that is asked for by name."""
    return any(
        folder.startswith(("_", ".")) and not any(fnmatchcase(folder, each) for each in asked_for)
        for folder in path.split("/")[:-1]
    )


def _without_scratch(place: str, names: list[str], scratch: list[str]) -> list[str]:
    if scratch:
        note(
            "scratch_files",
            f"{place}: passed over {len(scratch):,} file(s) in scratch folders, such as {scratch[0]}",
            count=len(scratch),
        )
    return sorted(set(names) - set(scratch))


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def with_members(files: list[InputFile], exclusions: Exclusions) -> list[InputFile]:
    """The files, with the data files of each archive in its place."""
    found = []
    for file in files:
        if not _is_zip(file.name):
            found.append(file)
            continue
        for name in _data_files(file.name, sorted(filter(_is_visible, zip_members(file))), exclusions):
            found.append(replace(file, name=f"{file.name}/{name}", member=name))
    return found


def _in_folder(text: str, exclusions: Exclusions) -> list[InputFile]:
    folder, shown = Folder.at(text), without_credentials(text).rstrip("/")
    listed = _list(folder)
    return [
        InputFile(f"{folder.location}/{name}", f"{shown}/{name}", split, listed=listed.get(name))
        for name, split in _folder_files(folder, listed, shown, exclusions).items()
    ]


def _folder_files(
    folder: Folder, listed: Collection[str], shown: str, exclusions: Exclusions
) -> dict[str, str]:
    """The folder's data files, each with its split if the folder states it."""
    names = _visible(listed)
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names):
        shards = _saved_dataset(folder).items()
        return {name: split for name, split in shards if not exclusions.match(f"{shown}/{name}", name)}
    return dict.fromkeys(_data_files(shown, names, exclusions), UNSETTLED)


def _is_visible(name: str) -> bool:
    return not re.search(r"(^|/)(\.|__MACOSX/|__pycache__/)", name)


def _list(folder: Folder) -> dict[str, Stamp | None]:
    if folder.remote:
        return {name: Stamp.of(info) for name, info in folder.details().items()}
    found = glob.glob("**", root_dir=folder.path(), recursive=True)  # noqa: PTH207
    return dict.fromkeys(name for name in found if not (folder.path() / name).is_dir())


def _visible(names: Collection[str]) -> list[str]:
    """Leaves out hidden files, and mixprep's own output where it lies among the inputs."""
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


def _companions(arrays: list[str]) -> set[str]:
    """Megatron's .idx, and the list of documents that OLMo's tools write beside an array."""
    return {name.rpartition(".")[0] + ending for name in arrays for ending in (".idx", ".csv.gz")}


def _arrays_of_ids(names: list[str], formats: dict[str, str]) -> list[str]:
    """A folder's arrays, if they are its data. Beside other rows, they may be embeddings, say."""
    arrays = list(filter(is_array, names))
    companions = _companions(arrays).intersection(names)
    others = {found for name, found in formats.items() if name not in companions}
    # nanoGPT leaves its input.txt beside train.bin.
    outrank_text = others == {"text"} and (companions or any(named_splits(arrays)))
    return arrays if not others or outrank_text else []


def _data_files(place: str, names: list[str], exclusions: Exclusions) -> list[str]:
    """Those of a folder's or an archive's files that hold rows."""
    names = [name for name in names if not _NOT_DATA.fullmatch(PurePosixPath(name).name)]
    wanted = [name for name in names if not exclusions.match(f"{place}/{name}", name)]
    if names and not wanted:
        return []
    names = _without_scratch(place, wanted, list(filter(_is_scratch, wanted)))
    formats = {name: found for name in names if (found := format_by_name(name))}
    if arrays := _arrays_of_ids(names, formats):
        formats, names = dict.fromkeys(arrays, "ids"), sorted(set(names) - _companions(arrays))
    if set(formats.values()) - {"text"}:
        # Beside data in another format, a text file that names no split is somebody's notes.
        splits = dict(zip(formats, named_splits(list(formats)), strict=True))
        formats = {name: found for name, found in formats.items() if found != "text" or splits[name]}
    if not formats:
        fix = (
            "Unpack it, and name the files"
            if _is_zip(place)
            else f"Name the files, or give a glob such as '{place}/*'"
        )
        raise DataError(f"{place} holds no data file. {fix}.")
    if others := [name for name in names if name not in formats]:
        warn(
            "not_data",
            f"{place}: left out {len(others)} file(s) that seem not to be data, such as {others[0]}. Name "
            "those that are, and give the others to ",
            Option("exclude"),
            ".",
            count=len(others),
        )
    return list(formats)
