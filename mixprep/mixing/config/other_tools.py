"""Other tools' mixture configs, translated to mixprep's with their own meanings and row counts.

`translate` finds the form, and hands it to one of the `from_...` functions below. Each pops the keys that it
understands from the config, so that what is left can be reported as not used.
"""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mixprep.errors import OptionError, suggest
from mixprep.findings import note, warn
from mixprep.mixing.config.llamafactory import INFO_FILE
from mixprep.mixing.config.node import Node
from mixprep.mixing.config.paths import beside, default_name, exists, is_hub_id
from mixprep.mixing.options import MixOptions
from mixprep.storage.location import URL, Location

Keys = dict[str, Any]
_CHAT_COLUMNS = ("messages", "conversations", "conversation")

_LOADERS = ("json", "csv", "parquet", "arrow", "text")


@dataclass
class Translation:
    base: str
    options: MixOptions
    opened: list[dict[str, Node]] = field(default_factory=list)

    def open(self, node: Node) -> dict[str, Node]:
        """A mapping's entries. Those that the caller doesn't pop are reported as not used."""
        self.opened.append(node.entries())
        return self.opened[-1]

    def unused(self) -> list[str]:
        return [node.key for entries in self.opened for node in entries.values()]

    def locate(self, path: str) -> str:
        """`path` as seen from the config. Other tools start theirs in the working folder."""
        if Location.of(self.base).remote or Location.of(path).remote or exists(beside(self.base, path)):
            return path
        for folder in (Path.cwd(), *Path(self.base).resolve().parents):
            # Further up, only a folder of LLaMA-Factory data is sure to be the one that was meant.
            if exists(str(folder / path)) if folder == Path.cwd() else (folder / path / INFO_FILE).is_file():
                return os.path.relpath(folder / path, Path(self.base).resolve())
        return path

    def columns(self, entries: dict[str, Node], key: str) -> Keys:
        """The keys for a list of columns to keep. With a tokenizer, only those are read."""
        if key not in entries:
            return {}
        if not self.options.tokenizer:
            return {"keep_columns": entries.pop(key)}
        names = [item.text() for item in entries.pop(key).items()]
        keys: Keys = {"only_columns": names}
        if "chosen" in names:
            return keys | {"recipe": "preference"}
        if len(names) == 1:
            return keys | self.one_column(names[0], names[0])
        return keys

    def one_column(self, column: str, name: str) -> Keys:
        """The keys for a source that gives only `column`, under `name`."""
        if not self.options.tokenizer:
            return {"keep_columns": [column], "rename": {column: name} if column != name else None}
        recipe, role = ("chat", "messages") if name in _CHAT_COLUMNS else ("text", "text")
        columns = {role: column} if column != role else None
        return {"recipe": recipe, "columns": columns, "only_columns": [column]}


def translate(root: Node, translation: Translation) -> tuple[str, Node]:
    """The name of the config's form, and the same config in mixprep's own form."""
    form = _form_of(root)
    if translation.options.task and form != "HeteroFusion":
        raise OptionError("--task chooses among a HeteroFusion config's tasks, and this is none. Remove it.")
    if form == "mixprep":
        return form, root
    note("other_form", f"read as: {form}. --print-config shows mixprep's equivalent.")
    keys = {"rounding": "float"} | _FORMS[form](root, translation)
    if translation.options.tokenizer and form != "HeteroFusion" and isinstance(root.value, dict):
        keys |= _trainer_settings(translation.opened[0])
    return form, root.wrap(_without_nulls(keys))


def _form_of(root: Node) -> str:
    if isinstance(root.value, list):
        return "TRL mixer list"
    top = root.entries()
    if "sources" in top:
        return "mixprep"
    if "data_global" in top:
        return "HeteroFusion"
    if "dataset_mixture" in top:
        return "alignment-handbook dataset_mixture"
    if "dataset_mixer" in top:
        if isinstance(top["dataset_mixer"].value, list):
            return "TRL mixer list"
        if "dataset_splits" not in top and {"splits", "configs", "columns_to_keep", "shuffle"} & set(top):
            return "TRL mixer mapping"
        return "alignment-handbook dataset_mixer"
    if "datasets" in top:
        return "TRL datasets"
    return "TRL or alignment-handbook dataset_name" if "dataset_name" in top else "mixprep"


def _trainer_settings(top: dict[str, Node]) -> Keys:
    """The keys beside the data that decide what is tokenized. The handbook trains through TRL."""
    if not ("assistant_only_loss" in top and top.pop("assistant_only_loss").flag()):
        note(
            "assistant_only",
            "of a conversation, only the assistant's turns are trained. Under this config TRL would "
            "train all its tokens: for that, add --set train_on=all.",
        )
    return {"chat_template": top.pop("chat_template", None)}


def _required(node: Node, entries: dict[str, Node], key: str) -> Node:
    if key not in entries:
        node.fail(f"the key {key!r} is missing.")
    return entries.pop(key)


def _split_of(node: Node | None) -> str | None:
    if node is not None and set(node.text()) & set("[+"):
        node.fail("mixprep takes one whole split. Name it alone, and give the source a share.")
    return None if node is None or node.value is None or node.text() == "train" else node.text()


def _named_sources(sources: Sequence[tuple[Node, Keys]]) -> list[Node]:
    """Each source as a node at its old place, less its empty keys, under a name of its own."""
    names = [_short_name(keys["name"]) for _, keys in sources]
    for key in ("config", "split", "position"):
        counts = Counter(names)
        for number, (_, keys) in enumerate(sources):
            detail = number + 1 if key == "position" else keys.get(key)
            if counts[names[number]] > 1 and detail:
                names[number] += f":{detail.text() if isinstance(detail, Node) else detail}"
    return [
        node.wrap(_without_nulls(keys | {"name": name}))
        for name, (node, keys) in zip(names, sources, strict=True)
    ]


def _without_nulls(keys: Keys) -> Keys:
    return {key: value for key, value in keys.items() if value is not None}


def _short_name(path: str) -> str:
    """A Hub id as it is, and a path by its last part."""
    plain = path.count("/") <= 1 and not path.startswith((".", "/"))
    return path if plain else default_name(path)


def from_dataset_name(root: Node, translation: Translation) -> Keys:
    """One dataset, whole. Its test split is carried along, as these tools evaluate on it."""
    top = translation.open(root)
    name = top.pop("dataset_name")
    keys: Keys = {"name": name.text(), "path": translation.locate(name.text())}
    keys |= {
        "config": top.pop("dataset_config", None),
        "split": _split_of(top.pop("dataset_train_split", None)),
    }
    if "dataset_test_split" in top:
        keys["carry"] = {top.pop("dataset_test_split").text(): "test"}
    return {"sources": _named_sources([(name, keys)])}


def from_dataset_mixer(root: Node, translation: Translation) -> Keys:
    """The first rows of each train split, and test splits whole."""
    top = translation.open(root)
    mixer = top.pop("dataset_mixer").mapping()
    train, carry = _splits(top.pop("dataset_splits")) if "dataset_splits" in top else ([None], None)
    configs = _one_each(top, "dataset_configs", len(mixer))
    columns = translation.columns(top, "columns_to_keep")
    sources = []
    for (path, share), config in zip(mixer.items(), configs, strict=True):
        for number, split in enumerate(train):
            keys = {"name": path, "path": translation.locate(path), "config": config, "split": split}
            sources.append((share, keys | {"fraction": share, "carry": {} if number else carry} | columns))
    return {"select": "first_shuffled", "unshared_columns": "drop", "sources": _named_sources(sources)}


def _splits(node: Node) -> tuple[list[str | None], dict[str, str] | None]:
    train, carry = [], {}
    for split in node.items():
        if "train" in split.text():
            train.append(_split_of(split))
        elif "test" in split.text():
            carry[split.text()] = "test"
        else:
            split.refuse("a split with `train` or `test` in its name")
    if not train:
        node.refuse("at least one split with `train` in its name")
    return train, carry


def _one_each(entries: dict[str, Node], key: str, sources: int) -> list[Node | None]:
    """A list with one entry for each source, or None for each if the key is left out."""
    if key not in entries or not entries[key].items():
        entries.pop(key, None)
        return [None] * sources
    node = entries.pop(key)
    if len(node.items()) != sources:
        node.fail(f"this has {len(node.items())} entries for {sources} sources. Give one for each.")
    return [None if item.value is None else item for item in node.items()]


def from_dataset_mixture(root: Node, translation: Translation) -> Keys:
    """A random share of each source."""
    node = translation.open(root).pop("dataset_mixture")
    mixture, sources = translation.open(node), list[tuple[Node, Keys]]()
    for item in _required(node, mixture, "datasets").items():
        entry = translation.open(item)
        path = _required(item, entry, "id").text()
        keys: Keys = {"name": path, "path": translation.locate(path), "config": entry.pop("config", None)}
        keys |= {"split": _split_of(entry.pop("split", None)), "fraction": entry.pop("weight", None)}
        sources.append((item, keys | {"carry": {}} | translation.columns(entry, "columns")))
    return {
        "seed": mixture.pop("seed", None),
        "test_split_size": mixture.pop("test_split_size", None),
        "unshared_columns": "fill",
        "sources": _named_sources(sources),
    }


def from_heterofusion(root: Node, translation: Translation) -> Keys:
    top = translation.open(root)
    data = translation.open(top.pop("data_global"))
    folder = translation.locate(data.pop("dataset_dir").text() if "dataset_dir" in data else "data")
    common: Keys = {"dataset_info": posixpath.join(folder, INFO_FILE)}
    if translation.options.tokenizer:
        common |= {"max_length": data.pop("cutoff_len", 1024), "overlong": "truncate"}
        if "template" in data:
            warn(
                "template_name",
                f"template {data['template'].text()!r} is a LLaMA-Factory name. The tokenizer's own chat "
                "template is used instead: check it with `mixprep inspect --row 0`.",
            )
    datasets = top.pop("datasets") if "datasets" in top else _task(_required(root, top, "tasks"), translation)
    sources = []
    for item in datasets.items():
        entry = translation.open(item)
        name, kind = _required(item, entry, "name"), entry.pop("type", None)
        replay = None if kind and kind.word() == "main" else entry.pop("ratio", 0.1)
        sources.append(item.wrap(_without_nulls({"name": name, "replay": replay} | common)))
    if all("replay" in source.value for source in sources):
        datasets.fail("there is no main source. Give one of them type: main.")
    return {"unshared_columns": "fill", "sources": sources}


def _task(node: Node, translation: Translation) -> Node:
    """The `datasets` of the task that the options choose."""
    tasks = {}
    for number, task in enumerate(node.items()):
        name = task.entries().get("task_name")
        tasks[name.text() if name else f"Task_{number}"] = task
    chosen = translation.options.task or (next(iter(tasks)) if len(tasks) == 1 else None)
    if chosen is None:
        node.fail(f"each task is a mixture of its own. Name one with --task. {suggest('', tasks)}")
    if chosen not in tasks:
        node.fail(f"there is no task {chosen!r}. {suggest(chosen, tasks)}")
    entries = translation.open(tasks[chosen])
    entries.pop("task_name", None)
    return _required(tasks[chosen], entries, "datasets")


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
        "sources": _named_sources(sources),
    }


def _location(item: Node, entry: dict[str, Node], translation: Translation) -> Keys:
    path, split = _required(item, entry, "path").text(), _split_of(entry.pop("split", None))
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
        root = URL + root
    if "data_files" not in entry:
        found = translation.locate(posixpath.join(root, folder))
        return {"name": folder, "path": found, "split": split}
    files = entry.pop("data_files")
    if isinstance(files.value, dict):
        files, split = _required(files, files.mapping(), split or "train"), None
    paths = [translation.locate(posixpath.join(root, folder, file.text())) for file in files.items()]
    name = default_name(paths[0]) if paths and not root else path
    # Whatever a file is called, `datasets` puts it in the split that it is listed for.
    return {"name": name, "path": [f"train={found}" for found in paths], "split": split}


def from_mixer_mapping(root: Node, translation: Translation) -> Keys:
    top = translation.open(root)
    mixer = top.pop("dataset_mixer").mapping()
    lists = [_one_each(top, key, len(mixer)) for key in ("configs", "splits", "columns_to_keep")]
    rows = [
        [share.wrap(path), share, *rest] for (path, share), *rest in zip(mixer.items(), *lists, strict=True)
    ]
    return _from_mixer_rows(rows, "shuffle" not in top or top.pop("shuffle").flag(), translation)


def from_mixer_list(root: Node, translation: Translation) -> Keys:
    top = translation.open(root) if isinstance(root.value, dict) else {"dataset_mixer": root}
    rows: list[list[Node | None]] = []
    for item in top.pop("dataset_mixer").items():
        if not isinstance(item.value, list) or not 2 <= len(item.value) <= 5:
            item.refuse("[id, share, config, split, column]")
        rows.append([None if cell.value is None else cell for cell in item.items()])
        rows[-1] += [None] * (5 - len(item.value))
        if None in rows[-1][:2]:
            item.refuse("an id and a share")
    return _from_mixer_rows(rows, "shuffle" not in top or top.pop("shuffle").flag(), translation)


def _from_mixer_rows(rows: list[list[Node | None]], shuffle: bool, translation: Translation) -> Keys:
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
            keys |= {"config": config if config and config.text() else None, "split": _split_of(split)}
            sources.append((share, keys | {"fraction": share, "carry": {}} | columns))
    return {
        "select": "first_shuffled" if shuffle else "first",
        "shuffle": shuffle,
        "sources": _named_sources(sources),
    }


_FORMS: dict[str, Callable[[Node, Translation], Keys]] = {
    "TRL or alignment-handbook dataset_name": from_dataset_name,
    "alignment-handbook dataset_mixer": from_dataset_mixer,
    "alignment-handbook dataset_mixture": from_dataset_mixture,
    "TRL datasets": from_datasets,
    "TRL mixer mapping": from_mixer_mapping,
    "TRL mixer list": from_mixer_list,
    "HeteroFusion": from_heterofusion,
}
