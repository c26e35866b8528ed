"""From a file or a dict, in any known form, to a checked config."""

import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mixprep.errors import OptionError
from mixprep.mixing.config import MixConfig
from mixprep.mixing.document import read_document
from mixprep.mixing.foreign import handbook, heterofusion, trl
from mixprep.mixing.foreign.translation import Keys, Translation, without_nulls
from mixprep.mixing.node import Node
from mixprep.mixing.options import MixOptions
from mixprep.mixing.parsing import as_source, parse_config
from mixprep.progress import log
from mixprep.store.folder import Location

_FORMS: dict[str, Callable[[Node, Translation], Keys]] = {
    "alignment-handbook dataset_mixer": handbook.from_dataset_mixer,
    "alignment-handbook dataset_mixture": handbook.from_dataset_mixture,
    "TRL datasets": trl.from_datasets,
    "TRL mixer mapping": trl.from_proposed_mapping,
    "TRL mixer list": trl.from_proposed_list,
    "HeteroFusion": heterofusion.from_data_global,
}


@dataclass(frozen=True)
class Loaded:
    config: MixConfig
    written: dict[str, Any]
    """The same config as plain data, in mixprep's form."""
    base: str
    """The folder in which its paths start."""
    form: str
    unused_keys: list[str]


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
        proposed = "dataset_splits" not in top and {"splits", "configs", "columns_to_keep", "shuffle"} & set(
            top
        )
        return "TRL mixer mapping" if proposed else "alignment-handbook dataset_mixer"
    return "TRL datasets" if "datasets" in top else "mixprep"


def load_config(given: Location | Mapping[str, Any], options: MixOptions) -> Loaded:
    if isinstance(given, Mapping):
        root, base = Node(None, "config").wrap(given), "."
    else:
        root, base = read_document(os.fspath(given), options), posixpath.dirname(os.fspath(given)) or "."
        base = base.removeprefix("file://")
    form, translation = _form_of(root), Translation(base, options)
    if options.task and form != "HeteroFusion":
        raise OptionError("--task chooses among a HeteroFusion config's tasks, and this is none. Remove it.")
    if form != "mixprep":
        root = root.wrap(without_nulls({"rounding": "float"} | _FORMS[form](root, translation)))
        log.info(f"read as: {form}. --print-config shows mixprep's equivalent.")
    if unused := translation.unused():
        log.info(f"keys not used: {', '.join(unused)}")
    if options.tokenizer:
        rest = {key: item for key, item in root.entries().items() if key != "tokenizer"}
        root = root.wrap({"tokenizer": translation.locate(options.tokenizer)} | rest)
    return Loaded(parse_config(root, base, options), _written(root), base, form, unused)


def _written(root: Node) -> dict[str, Any]:
    def plain(node: Node) -> dict[str, Any]:
        return {key: item.plain() for key, item in node.entries().items()}

    return plain(root) | {"sources": [plain(as_source(node)) for node in root.entries()["sources"].items()]}
