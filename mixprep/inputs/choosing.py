"""Which of the files that were found are read, and into which split.

There is one rule, whether the files came from a folder, a glob or a list.
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil
from typing import Literal

from mixprep.findings import Option, note, warn
from mixprep.hashing import stream
from mixprep.inputs.detection import without_compression
from mixprep.inputs.files import InputFile, compression_of, open_raw, unpacked
from mixprep.storage.location import Location

UNSETTLED = ""
"""The split of a file for which only its path can tell."""

_SPLIT_WORDS = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
    | dict.fromkeys(("test", "testing"), "test")
)
_SPLIT_ORDER = ("train", "validation", "test")
_COMPARED_BYTES = 1 << 16


class Exclusions:
    """The globs of `exclude`, and the files that they have matched.

    >>> exclusions = Exclusions(["*_raw.jsonl", "old", "data/b/*"])
    >>> [exclusions.match(f"data/{name}", name) for name in ("a/x_raw.jsonl", "old/x", "b/x", "a/x")]
    [True, True, True, False]
    """

    def __init__(self, globs: Sequence[str]) -> None:
        self._patterns = {glob: _pattern_of(glob) for glob in globs}
        self._matched: dict[str, set[str]] = {glob: set() for glob in globs}

    def match(self, path: str, within: str) -> bool:
        """`within` is the end of `path` that the user didn't type. A glob with no slash sees only that."""
        found = False
        for glob, pattern in self._patterns.items():
            if pattern.match((path if "/" in glob.rstrip("/") else within).rstrip("/")):
                self._matched[glob].add(path)
                found = True
        return found

    def report(self, *, must_match: bool = True) -> None:
        for glob, paths in self._matched.items():
            option = Option("exclude", (glob,))
            if paths:
                note(
                    "excluded",
                    option,
                    f" passes over {len(paths):,} path(s), such as {min(paths)}",
                    count=len(paths),
                )
            elif must_match:
                warn("nothing_excluded", option, " matches no file. Check it, or remove it.")


def _pattern_of(glob: str) -> re.Pattern[str]:
    """It matches a path that ends with the glob, or that lies in a folder which does."""
    from fsspec.utils import glob_translate

    parts = posixpath.normpath(glob.rpartition("://")[2]).strip("/").split("/")
    own = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in parts)
    return re.compile(f"(?s:.*/)?(?:{glob_translate(own)}|{glob_translate(f'{own}/**')})")


@dataclass
class Listing:
    """The files of one input."""

    files: list[InputFile]
    found_by: Literal["file", "glob", "folder"]


def named_splits(paths: Sequence[str]) -> list[str | None]:
    """The split that each path names: by a word of the file's own name, or else by its nearest folder.

    Only the folders that tell the paths apart count, and only if some path names `train`.

    >>> named_splits(["dev/train/a.txt", "dev/test/a.txt", "dev/b.txt", "dev/train/a_val.txt"])
    ['train', 'test', None, 'validation']
    >>> named_splits(["guide/a.md", "dev/a.md", "testing/a.md"])
    [None, None, None]
    """
    parts = [path.lower().split("/") for path in paths]
    shared = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071
    own = [_first_split(re.findall(r"[a-z]+", each[-1])) for each in parts]
    found = [
        split or _first_split([folder.removesuffix(".zip") for folder in reversed(each[shared:-1])])
        for split, each in zip(own, parts, strict=True)
    ]
    return found if "train" in found else own


def _first_split(words: Sequence[str]) -> str | None:
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def settle(listings: Sequence[Listing]) -> list[InputFile]:
    """The files of all listings, each once and with its split."""
    found = _each_once(listings)
    unsettled = [(number, file) for number, file in found if file.split == UNSETTLED]
    names = dict(zip(unsettled, named_splits([file.name for _, file in unsettled]), strict=True))
    # Files that were picked out, and all name the same split, are what the user wants to train on.
    picked = all(listings[number].found_by != "folder" for number, _ in unsettled)
    if picked and len(set(names.values())) == 1 and all(file.split != "train" for _, file in found):
        names = {key: "train" if split == "train" else None for key, split in names.items()}
    _report_splits({file.name: split for (_, file), split in names.items()})
    settled = []
    for number, file in found:
        rank = 0
        if file.split == UNSETTLED:
            split = names[number, file]
            file = replace(file, split=split or "train", has_named_split=bool(split))
            rank = _SPLIT_ORDER.index(file.split)
        settled.append((number, rank, file))
    return [file for *_, file in sorted(settled, key=lambda each: each[:2])]


def sampled(files: Sequence[InputFile], share: float) -> list[InputFile]:
    """That share of each split's files, rounded up. A larger share adds files, and swaps none.

    The folders above all the files are no part of their names here, so a copy elsewhere gives the same.
    """
    chosen = set[InputFile]()
    for split in dict.fromkeys(file.split for file in files):
        own = [file for file in files if file.split == split]
        hashes = dict(zip(own, map(stream, within_common_folder(own)), strict=True))
        chosen.update(sorted(own, key=hashes.__getitem__)[: ceil(Fraction(str(share)) * len(own))])
    option = Option("sample_files", f"{share * 100:g}%")
    note(
        "sampled_files",
        option,
        f" reads {len(chosen):,} of {len(files):,} file(s)",
        count=len(files) - len(chosen),
    )
    return [file for file in files if file in chosen]


def within_common_folder(files: Sequence[InputFile]) -> list[str]:
    paths = [posixpath.normpath(file.name.rpartition("://")[2]).lstrip("/") for file in files]
    common = posixpath.commonpath([posixpath.dirname(path) for path in paths]) if paths else ""
    return [path[len(common) :].lstrip("/") for path in paths]


def _report_splits(splits: dict[str, str | None]) -> None:
    if not set(splits.values()) - {None, "train"}:
        return
    counts = Counter(split or "train" for split in splits.values())
    listed = ", ".join(f"{split} ({counts[split]:,})" for split in _SPLIT_ORDER if counts[split])
    note(
        "splits_by_name",
        f"splits by file name: {listed}. To train on all files, write each input as train=PATH.",
    )
    if "train" in splits.values() and (unnamed := [name for name, split in splits.items() if not split]):
        warn(
            "no_split",
            f"{len(unnamed):,} file(s) name no split and go to train, such as {unnamed[0]}. If they are not "
            "to be trained on, give them to ",
            Option("exclude"),
            ".",
            count=len(unnamed),
        )


def _each_once(listings: Sequence[Listing]) -> list[tuple[int, InputFile]]:
    """Each file, with its listing's position, unless another path has reached the same rows."""
    found = [(number, file) for number, listing in enumerate(listings) for file in listing.files]
    places = [_place_of(file) for _, file in found]
    stated = {place for place, (_, file) in zip(places, found, strict=True) if file.split != UNSETTLED}
    first: dict[tuple[str, str], int] = {}
    # Of a link and its target the target stays, since its name says what the file is.
    for at in sorted(range(len(found)), key=lambda at: os.path.islink(found[at][1].location)):  # noqa: PTH114
        number, file = found[at]
        # In `data/ validation=data/b.jsonl`, the folder gives up that file.
        if file.split != UNSETTLED or places[at] not in stated or listings[number].found_by == "file":
            first.setdefault((places[at], file.split), at)
    kept = set(first.values())
    for (place, split), at in first.items():
        twin = first.get((without_compression(place), split), at)
        if twin != at and _are_twins(found[twin][1], found[at][1]):
            kept.remove(at)
    if repeats := [file.name for at, (_, file) in enumerate(found) if at not in kept]:
        note(
            "repeated_file",
            f"{len(repeats):,} file(s) are reached twice, or are compressed copies, and are read once, "
            f"such as {repeats[0]}",
            count=len(repeats),
        )
    return [found[at] for at in sorted(kept)]


def _place_of(file: InputFile) -> str:
    """The same for all paths to one file."""
    place = file.location if Location.of(file.location).remote else os.path.realpath(file.location)
    return f"{place}/{file.member}" if file.member else place


def _are_twins(plain: InputFile, packed: InputFile) -> bool:
    """Files that would have to be downloaded or unpacked for a look are judged by their names."""
    if (
        plain.revision
        or plain.member
        or Location.of(plain.location).is_http
        or _start(plain) == _start(packed)
    ):
        return True
    warn(
        "unequal_twins",
        f"{plain.name} and {packed.name} start differently, so both are read. If one is an older copy, give "
        "it to ",
        Option("exclude"),
        ".",
    )
    return False


def _start(file: InputFile) -> bytes:
    with open_raw(file.location) as raw:
        return unpacked(raw, compression_of(raw.peek(16)), file.name).read(_COMPARED_BYTES)
