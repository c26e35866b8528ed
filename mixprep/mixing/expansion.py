"""`expand` and `expand_by`: one entry of a config becomes many sources, named NAME.VALUE.

`expand` goes by files or folders, so each source is found, tokenized and cached alone. `expand_by` goes by a
value: the entry is tokenized and filtered as a whole, and each source is a subset of its rows.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from mixprep.dataset.provenance import Tally, describe_drops
from mixprep.errors import DataError, OptionError
from mixprep.filtering.repetition import columns_offered, read_offered
from mixprep.filtering.where import RowFilter, column_texts
from mixprep.findings import note, warn
from mixprep.inputs.choosing import within_common_folder
from mixprep.inputs.files import InputFile
from mixprep.mixing.choosing_columns import grouping_sql
from mixprep.mixing.config.keys import SourceConfig
from mixprep.mixing.config.paths import without_extensions
from mixprep.mixing.prepared import MixSource, SourceSplit
from mixprep.mixing.selection import RowSelection
from mixprep.ragged import Array, to_numpy

MOST_SOURCES = 10_000
_NO_VALUE = "null"


def by_file(config: SourceConfig, files: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    """A group for each file to train on, by its name. A file of another split joins its namesake."""
    groups: dict[str, list[InputFile]] = {}
    strays = []
    for split in dict.fromkeys([config.split, *(file.split for file in files)]):
        own = [file for file in files if file.split == split]
        for file, path in zip(own, within_common_folder(own), strict=True):
            # `train/de.jsonl` and `de_train.jsonl` are both `de`.
            value = re.sub(rf"[._-]{re.escape(split)}$", "", without_extensions(path)).replace("/", ".")
            if split == config.split or value in groups:
                groups.setdefault(value, []).append(file)
            else:
                strays.append(file)
    if strays:
        warn(
            "stray_files",
            f"left out {len(strays):,} file(s) that belong to another split and to none of its sources, "
            f"such as {strays[0].name}. To train on all files, write the path as train={config.path[0]}.",
        )
    return groups


def by_folder(files: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    """A group for each of the outermost folders that tell the files apart."""
    groups: dict[str, list[InputFile]] = {}
    for file, path in zip(files, within_common_folder(files), strict=True):
        folder = path.partition("/")[0] if "/" in path else posixpath.basename(posixpath.dirname(file.name))
        groups.setdefault(folder, []).append(file)
    return groups


def by_column(source: MixSource, column: str) -> MixSource:
    """`source`, with the member that each row of its splits belongs to. Members are sorted by value."""
    numbers: dict[str, int] = {}
    parts = [source.train, *source.carried]
    codes = [_number_values(part, column, numbers) for part in parts]
    values = sorted(numbers)
    if values == [_NO_VALUE]:
        raise OptionError(f"expand_by names {column!r}, which no row has a value for. Check its spelling.")
    ranks = np.argsort([numbers[value] for value in values]).astype(np.min_scalar_type(len(values)))
    train, *carried = (replace(part, members=ranks[own]) for part, own in zip(parts, codes, strict=True))
    names = [source.config.member(value).name for value in values]
    return replace(source, train=train, carried=carried, member_names=names)


def _number_values(part: SourceSplit, column: str, numbers: dict[str, int]) -> Array:
    """Each row's value as a number. `numbers` gains the values that are new."""
    sql, offered = grouping_sql(column), columns_offered(part.split)
    stored = (sql or RowFilter({column: ()})).columns_in(
        offered, must_exist=bool(sql) and part.target == "train"
    )
    if not stored and part.target == "train":
        raise OptionError(
            f"expand_by names {column!r}, and its columns are {', '.join(part.split.schema.names)}. "
            "Name one of them, or the raw files."
        )
    if not stored:
        return np.full(len(part.split), numbers.setdefault(_NO_VALUE, len(numbers)), np.uint16)
    codes = []
    for shard in range(len(part.split.info.shards)):
        batch = read_offered(part.split, shard, stored)
        encoded = (sql(batch).column(0) if sql else column_texts(batch, column)).dictionary_encode(
            null_encoding="encode"
        )
        values = [(value or "").strip() or _NO_VALUE for value in encoded.dictionary.to_pylist()]
        known = [numbers.setdefault(value, len(numbers)) for value in values]
        if len(numbers) > MOST_SOURCES:
            raise OptionError(
                f"expand_by: {column} has over {MOST_SOURCES:,} values, and each would be a source. "
                "Name a column with fewer, or round its values, as in floor(score)."
            )
        codes.append(np.array(known, np.uint16)[to_numpy(encoded.indices)])
    return np.concatenate(codes)


def leave_out(emptied: Sequence[tuple[SourceConfig, Tally]], entries_left: Container[str | None]) -> None:
    """Accounts for the sources of `expand` that `where` has emptied. Each entry must have one left."""
    for config, tally in emptied:
        if config.entry not in entries_left:
            raise DataError(
                f"source {config.entry!r} has nothing to give: no row passes its where. Check the condition."
            )
        reasons = describe_drops(tally.dropped)
        words = (
            f"{config.name!r} is left out, since where keeps none of its {tally.rows_read:,} rows ({reasons})"
        )
        note("emptied_source", words, count=tally.rows_read, source=config.name)


def refuse_equal_names(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise OptionError(f"two sources are named {name!r} once entries are expanded. Rename one entry.")


def members_of(selection: RowSelection) -> dict[int, MixSource]:
    """The sources that an entry with `expand_by` becomes, by position in `member_names`, or else itself.

    A value of which `where` leaves no row makes no source, whether the entry is raw or prepared.
    """
    entry, members = selection.source, {}
    if entry.members is None:
        return {0: entry}
    # An entry of which nothing is asked may have no row left, and must still be in the record.
    for number in sorted(selection.passing_members) or [0]:
        name, column = entry.member_names[number], entry.config.expand_by
        members[number] = replace(entry, config=replace(entry.config, name=name, entry=entry.name))
        is_null = name == entry.config.member(_NO_VALUE).name
        if is_null and (count := np.count_nonzero(selection.usable & (entry.members == number))):
            warn(
                "no_value",
                f"{count:,} rows have no {column}, and make the source {name!r}. "
                f'To leave them out, add where: "{column} IS NOT NULL".',
                count=int(count),
                source=name,
            )
    return members
