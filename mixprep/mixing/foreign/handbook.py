"""The alignment handbook's two forms."""

from mixprep.mixing.foreign.translation import Keys, Translation, finish, required, split_of
from mixprep.mixing.node import Node


def from_dataset_mixer(root: Node, translation: Translation) -> Keys:
    """The first rows of each train split, and test splits whole."""
    top = translation.open(root)
    mixer = top.pop("dataset_mixer").mapping()
    train, carry = _splits(top.pop("dataset_splits")) if "dataset_splits" in top else ([None], None)
    configs = one_each(top, "dataset_configs", len(mixer))
    columns = translation.columns(top, "columns_to_keep")
    sources = []
    for (path, share), config in zip(mixer.items(), configs, strict=True):
        for number, split in enumerate(train):
            keys = {"name": path, "path": translation.locate(path), "config": config, "split": split}
            sources.append((share, keys | {"fraction": share, "carry": {} if number else carry} | columns))
    return {"select": "first_shuffled", "unshared_columns": "drop", "sources": finish(sources)}


def _splits(node: Node) -> tuple[list[str | None], dict[str, str] | None]:
    train, carry = [], {}
    for split in node.items():
        if "train" in split.text():
            train.append(split_of(split))
        elif "test" in split.text():
            carry[split.text()] = "test"
        else:
            split.refuse("a split with `train` or `test` in its name")
    if not train:
        node.refuse("at least one split with `train` in its name")
    return train, carry


def one_each(entries: dict[str, Node], key: str, sources: int) -> list[Node | None]:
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
    for item in required(node, mixture, "datasets").items():
        entry = translation.open(item)
        path = required(item, entry, "id").text()
        keys: Keys = {"name": path, "path": translation.locate(path), "config": entry.pop("config", None)}
        keys |= {"split": split_of(entry.pop("split", None)), "fraction": entry.pop("weight", None)}
        sources.append((item, keys | {"carry": {}} | translation.columns(entry, "columns")))
    return {
        "seed": mixture.pop("seed", None),
        "test_split_size": mixture.pop("test_split_size", None),
        "unshared_columns": "fill",
        "sources": finish(sources),
    }
