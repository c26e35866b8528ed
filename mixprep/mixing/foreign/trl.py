"""TRL's `datasets` list, and the two spellings of the mixer that was proposed for it."""

import posixpath

from mixprep.mixing.foreign.handbook import one_each
from mixprep.mixing.foreign.translation import Keys, Translation, finish, required, split_of
from mixprep.mixing.node import Node
from mixprep.mixing.places import default_name, is_hub_id

_LOADERS = ("json", "csv", "parquet", "arrow", "text")


def from_datasets(root: Node, translation: Translation) -> Keys:
    """Shares of the result, from the first rows. TRL shuffles only to make a test split."""
    top, sources = translation.open(root), []
    for item in top.pop("datasets").items():
        entry = translation.open(item)
        keys: Keys = _location(item, entry, translation) | {
            "weight": entry.pop("fraction", None),
            "carry": {},
        }
        sources.append((item, keys | translation.columns(entry, "columns")))
    test = top.pop("test_split_size", None)
    return {
        "select": "first_shuffled" if test else "first",
        "shuffle": test is not None,
        "test_split_size": test,
        "unshared_columns": "fill",
        "sources": finish(sources),
    }


def _location(item: Node, entry: dict[str, Node], translation: Translation) -> Keys:
    path, split = required(item, entry, "path").text(), split_of(entry.pop("split", None))
    folder = entry.pop("data_dir").text() if "data_dir" in entry else ""
    if "data_files" not in entry and not folder:
        return {
            "name": path,
            "path": translation.locate(path),
            "config": entry.pop("name", None),
            "split": split,
        }
    root = "" if path in _LOADERS else translation.locate(path)
    if root and is_hub_id(translation.base, root):
        root = f"hf://datasets/{root}"
    if "data_files" not in entry:
        found = translation.locate(posixpath.join(root, folder))
        return {"name": folder, "path": found, "split": split}
    files = entry.pop("data_files")
    if isinstance(files.value, dict):
        files, split = required(files, files.mapping(), split or "train"), None
    paths = [translation.locate(posixpath.join(root, folder, file.text())) for file in files.items()]
    name = default_name(paths[0]) if paths and not root else path
    # Whatever a file is called, `datasets` puts it in the split that it is listed for.
    return {"name": name, "path": [f"train={found}" for found in paths], "split": split}


def from_proposed_mapping(root: Node, translation: Translation) -> Keys:
    top = translation.open(root)
    mixer = top.pop("dataset_mixer").mapping()
    lists = [one_each(top, key, len(mixer)) for key in ("configs", "splits", "columns_to_keep")]
    rows = [
        [share.wrap(path), share, *rest] for (path, share), *rest in zip(mixer.items(), *lists, strict=True)
    ]
    return _proposed(rows, "shuffle" not in top or top.pop("shuffle").flag(), translation)


def from_proposed_list(root: Node, translation: Translation) -> Keys:
    top = translation.open(root) if isinstance(root.value, dict) else {"dataset_mixer": root}
    rows: list[list[Node | None]] = []
    for item in top.pop("dataset_mixer").items():
        if not isinstance(item.value, list) or not 2 <= len(item.value) <= 5:
            item.refuse("[id, share, config, split, column]")
        rows.append([None if cell.value is None else cell for cell in item.items()])
        rows[-1] += [None] * (5 - len(item.value))
        if None in rows[-1][:2]:
            item.refuse("an id and a share")
    return _proposed(rows, "shuffle" not in top or top.pop("shuffle").flag(), translation)


def _proposed(rows: list[list[Node | None]], shuffle: bool, translation: Translation) -> Keys:
    """The first rows of each listed split go into train, and the kept columns become one."""
    sources, first_column = [], None
    for path, share, config, splits, column in rows:
        assert path and share
        columns = {}
        if column:
            first_column = first_column or column.text()
            columns = translation.one_column(column.text(), first_column)
        for split in splits.items() if splits else [None]:
            keys: Keys = {"name": path.text(), "path": translation.locate(path.text())}
            keys |= {"config": config if config and config.text() else None, "split": split_of(split)}
            sources.append((share, keys | {"fraction": share, "carry": {}} | columns))
    return {
        "select": "first_shuffled" if shuffle else "first",
        "shuffle": shuffle,
        "sources": finish(sources),
    }
