"""From a file or a dict, in any known form, to a checked config."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mixprep.dataset.manifest import check_split_name
from mixprep.errors import OptionError, suggest
from mixprep.mixing.config import other_tools as handbook
from mixprep.mixing.config import other_tools as heterofusion
from mixprep.mixing.config import other_tools as trl
from mixprep.mixing.config.document import read_document
from mixprep.mixing.config.keys import AMOUNTS, Defaults, MixConfig, SourceConfig
from mixprep.mixing.config.llamafactory import DatasetInfos
from mixprep.mixing.config.node import Node, build, convert, field_names
from mixprep.mixing.config.other_tools import Keys, Translation, without_nulls
from mixprep.mixing.config.paths import default_name
from mixprep.mixing.options import MixOptions
from mixprep.progress import log
from mixprep.recipes.options import RecipeOptions
from mixprep.storage.location import PathOrUrl
from mixprep.tokenizing.options import TokenizeOptions

_TOP_KEYS = [*field_names(MixConfig), *field_names(Defaults)]
_SOURCE_KEYS = [key for key in field_names(SourceConfig) if key != "tokenize"]
_SOURCE_KEYS += ["dataset_info", *field_names(TokenizeOptions)]
_NEED_TOKENIZER = ("recipe", "columns", "encoder", *field_names(RecipeOptions))
_NO_HOLDOUT = "this needs a share to hold out, such as holdout: 0.02."

Entries = Mapping[str, Node]

_FORMS: dict[str, Callable[[Node, Translation], Keys]] = {
    "alignment-handbook dataset_mixer": handbook.from_dataset_mixer,
    "alignment-handbook dataset_mixture": handbook.from_dataset_mixture,
    "TRL datasets": trl.from_datasets,
    "TRL mixer mapping": trl.from_proposed_mapping,
    "TRL mixer list": trl.from_proposed_list,
    "HeteroFusion": heterofusion.from_data_global,
}


def parse_config(root: Node, base: str, options: MixOptions) -> MixConfig:
    """`base` is the folder in which the config's paths start."""
    for key, node in root.entries().items():
        if key in _SOURCE_KEYS and key not in _TOP_KEYS:
            node.fail("this key belongs to a source. Move it into each entry of `sources` that needs it.")
    top = root.entries(_TOP_KEYS)
    if "sources" not in top or not top["sources"].items():
        root.fail("there are no sources. Add a list such as sources: [{name: web, path: web.jsonl}].")
    build(Defaults, root, top)
    nodes, infos = top["sources"].items(), DatasetInfos(base, options)
    sources = tuple(_source(node, top, infos, options) for node in nodes)
    config = build(MixConfig, root, top, sources=sources)
    _check_names(config, nodes)
    if config.stages:
        _check_stages(config, top, nodes)
    else:
        _check_weights(config, top, nodes)
    _check_replay(config, top, nodes)
    if "holdout_by" in top and not any(source.holds_out for source in sources):
        top["holdout_by"].fail(_NO_HOLDOUT)
    if "near_threshold" in top and config.dedup != "near":
        top["near_threshold"].fail("this needs dedup: near.")
    return config


def as_source(node: Node) -> Node:
    """A source may be given by its path alone."""
    return node.wrap({"path": node}) if isinstance(node.value, str) else node


def _source(node: Node, top: Entries, infos: DatasetInfos, options: MixOptions) -> SourceConfig:
    own = as_source(node).entries(_SOURCE_KEYS)
    for key, item in as_source(node).mapping().items():
        # Taking it for left out would take all of the source.
        if key in AMOUNTS and item.value is None:
            item.fail("this has no value. Give a number, or remove the key.")
    _check_source(own, top, options)
    entries = {key: top[key] for key in ("tokenizer", *field_names(Defaults)) if key in top} | own
    for key, other in (("holdout", "holdout_rows"), ("holdout_rows", "holdout")):
        if key in own and other not in own:
            entries.pop(other, None)
    if "holdout" in entries and "holdout_rows" in entries:
        entries["holdout_rows"].fail("holdout is given too. Keep one of them.")
    if "expect" in top and "expect" in own:
        entries["expect"] = node.wrap(top["expect"].entries() | own["expect"].entries())
    if "dataset_info" in own:
        entries = infos.keys_of(node, entries) | entries
    if "name" not in entries and "path" in entries and (paths := convert(entries["path"], tuple[str, ...])):
        entries["name"] = node.wrap(default_name(paths[0]))
    tokenizer = entries["tokenizer"].text() if "tokenizer" in entries else ""
    others = {key: item for key, item in entries.items() if key != "where"}
    if "map" in entries:
        entries["map"].fail("a config can't run code.")
    tokenize = build(
        TokenizeOptions, node, others, tokenizer=tokenizer, trust_remote_code=options.trust_remote_code
    )
    where = convert(entries["where"], str | dict[str, tuple[Any, ...]]) if "where" in entries else {}
    if isinstance(where, dict):
        where = {column: _with_decimals(values) for column, values in where.items()}
    return build(SourceConfig, node, entries, tokenize=tokenize, where=where)


def _with_decimals(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """`0.50` is read as text, to keep its spelling. It must match the number too."""
    return *values, *(float(v) for v in values if isinstance(v, str) and re.fullmatch(r"-?\d+\.\d*0", v))


def _check_source(own: Entries, top: Entries, options: MixOptions) -> None:
    if "trust_remote_code" in own and own["trust_remote_code"].flag() and not options.trust_remote_code:
        own["trust_remote_code"].fail("a config can't allow code to run. Add --trust-remote-code.")
    for key in _NEED_TOKENIZER:
        if key in own and "tokenizer" not in own and "tokenizer" not in top:
            own[key].fail("this needs a tokenizer. Add `tokenizer:` at the top, or --tokenizer.")
    if "max_epochs" in own and "replay" in own:
        own["max_epochs"].fail("replay never repeats rows. Remove max_epochs.")
    if "max_epochs" in own and "epochs" in own and own["epochs"].number() > own["max_epochs"].number():
        own["epochs"].fail("this is above max_epochs. Change one of them.")
    if "holdout_by" in own and not {"holdout", "holdout_rows"} & {*own, *top}:
        own["holdout_by"].fail(_NO_HOLDOUT)
    for target in own["carry"].mapping().values() if "carry" in own else ():
        try:
            check_split_name(target.text())
        except OptionError as error:
            target.fail(str(error))
        if target.text() == "train":
            target.fail("rows are not carried into train. Add that split as a source of its own.")


def _check_names(config: MixConfig, nodes: list[Node]) -> None:
    seen: dict[str, Node] = {}
    for source, node in zip(config.sources, nodes, strict=True):
        if seen.setdefault(source.name, node) is not node:
            node.fail(f"{seen[source.name].key} is named {source.name!r} too. Give each source its own name.")


def _main(config: MixConfig, nodes: list[Node]) -> list[tuple[SourceConfig, Node]]:
    return [pair for pair in zip(config.sources, nodes, strict=True) if pair[0].replay is None]


def _check_unit(top: Entries, key: str) -> None:
    if key in top and "unit" not in top:
        top[key].fail("say what the total counts. Add unit: rows, tokens or trained_tokens.")


def _check_weights(config: MixConfig, top: Entries, nodes: list[Node]) -> None:
    main = _main(config, nodes)
    weighted = [source for source, _ in main if source.weight is not None]
    if "total" in top and not weighted:
        top["total"].fail("a total needs weights. Give each main source a weight, or remove total.")
    _check_unit(top, "total")
    for source, node in main:
        if weighted and source.weight is None:
            node.fail(
                f"{source.name!r} has no weight, but {weighted[0].name!r} has. "
                "Give every source without `replay` a weight, or none."
            )
    if main and all(config.is_idle(source) for source, _ in main):
        key = "weights" if weighted else "amounts"
        top["sources"].fail(f"the main sources' {key} are all 0. Give one of them more.")


def _check_stages(config: MixConfig, top: Entries, nodes: list[Node]) -> None:
    _check_unit(top, "stages")
    for key in ("total", "test_split_size"):
        if key in top:
            top[key].fail("this doesn't go with stages. Remove one of them.")
    main = _main(config, nodes)
    names = [source.name for source, _ in main]
    for stage in top["stages"].items():
        for name, weight in stage.entries()["weights"].mapping().items():
            if name not in names:
                weight.fail(f"{name!r} is no main source. {suggest(name, names)}")
    for source, node in main:
        if (key := source.amount[0]) in AMOUNTS:
            node.fail(f"{source.name!r} has {key}, but the stages decide its amount. Remove {key}.")
        if not any(source.name in stage.weights for stage in config.stages):
            node.fail(f"{source.name!r} is in no stage. Give it a weight in one, even 0, or remove it.")


def _check_replay(config: MixConfig, top: Entries, nodes: list[Node]) -> None:
    if not _main(config, nodes):
        top["sources"].fail("there is no main source, as all have `replay`. Remove it from one.")
    shared = [node for source, node in zip(config.sources, nodes, strict=True) if source.replay == "shared"]
    if shared and "replay_total" not in top:
        shared[0].fail("replay: shared needs a budget. Add replay_total at the top, such as 0.1.")
    if "replay_total" in top and not shared:
        top["replay_total"].fail("no source shares this budget. Mark some with replay: shared.")


@dataclass(frozen=True)
class LoadedConfig:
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


def load_config(given: PathOrUrl | Mapping[str, Any], options: MixOptions) -> LoadedConfig:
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
    return LoadedConfig(parse_config(root, base, options), _written(root), base, form, unused)


def _written(root: Node) -> dict[str, Any]:
    def plain(node: Node) -> dict[str, Any]:
        return {key: item.plain() for key, item in node.entries().items()}

    return plain(root) | {"sources": [plain(as_source(node)) for node in root.entries()["sources"].items()]}
