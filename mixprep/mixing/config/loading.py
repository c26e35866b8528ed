"""From a file or a dict, in any known form, to a checked config."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mixprep.dataset.index_options import StageShape
from mixprep.dataset.manifest import check_split_name
from mixprep.errors import OptionError, suggest
from mixprep.findings import note
from mixprep.mixing.config.document import read_document
from mixprep.mixing.config.keys import AMOUNTS, Defaults, Expect, ExpectOfMixture, MixConfig, SourceConfig
from mixprep.mixing.config.llamafactory import DatasetInfos
from mixprep.mixing.config.node import Node, build, convert, field_names
from mixprep.mixing.config.other_tools import Translation, translate
from mixprep.mixing.config.overrides import apply_overrides, as_source
from mixprep.mixing.config.paths import source_name
from mixprep.mixing.options import MixOptions
from mixprep.recipes.options import RecipeOptions
from mixprep.storage.location import Location, PathOrUrl
from mixprep.tokenizing.options import TokenizeOptions

Entries = Mapping[str, Node]

_TOKENIZE_KEYS = list(dict.fromkeys([*field_names(TokenizeOptions), "where"]))
_SHARED_KEYS = [*field_names(Defaults), *_TOKENIZE_KEYS]
"""A source's keys that may also stand at the top, as the default for all sources."""
TOP_KEYS = list(dict.fromkeys([*field_names(MixConfig), *_SHARED_KEYS]))
SOURCE_KEYS = [key for key in field_names(SourceConfig) if key not in ("tokenize", "inherited", "entry")]
SOURCE_KEYS += ["dataset_info", *(key for key in _TOKENIZE_KEYS if key not in SOURCE_KEYS)]

_NEED_TOKENIZER = ("recipe", "columns", "encoder", *field_names(RecipeOptions))
_NO_TOKENIZER = "this needs a tokenizer. Add `tokenizer:` at the top, or --tokenizer."
_NO_HOLDOUT = "this needs a share to hold out, such as holdout: 0.02."


@dataclass(frozen=True)
class LoadedConfig:
    config: MixConfig
    written: dict[str, Any]
    """The same config as plain data, in mixprep's form."""
    base: str
    """The folder in which its paths start."""
    form: str
    """`mixprep`, or the other tool whose config this is."""
    unused_keys: list[str]


def load_config(given: PathOrUrl | Mapping[str, Any], options: MixOptions) -> LoadedConfig:
    """Reads a config, translates it if it is another tool's, applies the flags that change it, and checks it.

    No data is read. An error names the file, the line and the key.
    """
    if isinstance(given, Mapping):
        root, base = Node(None, "config").wrap(given), "."
    else:
        root, base = read_document(os.fspath(given), options), posixpath.dirname(os.fspath(given)) or "."
        base = Location.of(base).text
    translation = Translation(base, options)
    form, root = translate(root, translation)
    if unused := translation.unused():
        note("unused_keys", f"keys not used: {', '.join(unused)}")
    if options.tokenizer:
        rest = {key: item for key, item in root.entries().items() if key != "tokenizer"}
        root = root.wrap({"tokenizer": translation.locate(options.tokenizer)} | rest)
    root = apply_overrides(root, options)
    return LoadedConfig(_parse(root, base, options), _written(root), base, form, unused)


def _written(root: Node) -> dict[str, Any]:
    def plain(node: Node) -> dict[str, Any]:
        return {key: item.plain() for key, item in node.entries().items()}

    return plain(root) | {"sources": [plain(as_source(node)) for node in root.entries()["sources"].items()]}


def _parse(root: Node, base: str, options: MixOptions) -> MixConfig:
    for key, node in root.entries().items():
        if key in SOURCE_KEYS and key not in TOP_KEYS:
            node.fail("this key belongs to a source. Move it into each entry of `sources` that needs it.")
    top = root.entries(TOP_KEYS)
    if "sources" not in top or not top["sources"].items():
        root.fail("there are no sources. Add a list such as sources: [{name: web, path: web.jsonl}].")
    _check_permissions(top, options)

    shared, expect = {key: top[key] for key in _SHARED_KEYS if key in top}, ExpectOfMixture()
    if "expect" in top:
        expected = top["expect"].entries([*field_names(Expect), *field_names(ExpectOfMixture)])
        expect = build(ExpectOfMixture, top["expect"], expected)
        of_sources = {key: item for key, item in expected.items() if key in field_names(Expect)}
        shared["expect"] = top["expect"].wrap(of_sources)
    nodes, infos = top["sources"].items(), DatasetInfos(base, options)
    sources = tuple(_parse_source(node, shared, infos, options) for node in nodes)
    config = build(MixConfig, root, top, sources=sources, expect=expect)

    main = [(source, node) for source, node in zip(sources, nodes, strict=True) if source.replay is None]
    _check_names(config, nodes)
    _check_replay(config, top, nodes)
    if config.stages:
        _check_stages(config, top, main)
    else:
        _check_weights(config, top, main)
    _check_keys_have_effect(config, top)
    if config.after and config.test_split_size:
        top["test_split_size"].fail(
            "with after, this would test on rows that the earlier run has trained on, and train on those "
            "that it tested on. Remove it. holdout chooses the same rows in both mixtures."
        )
    return config


def _parse_source(node: Node, shared: Entries, infos: DatasetInfos, options: MixOptions) -> SourceConfig:
    """A source's own keys win over those of its `dataset_info` entry, and both win over the top's."""
    own = as_source(node).entries(SOURCE_KEYS)
    for key, item in as_source(node).mapping().items():
        # Taking it for left out would take all of the source.
        if key in AMOUNTS and item.value is None:
            item.fail("this has no value. Give a number, or remove the key.")
    _check_permissions(own, options)
    _check_source(own, shared)
    _check_expansion(own)
    if "dataset_info" in own:
        own = infos.keys_of(node, {**shared, **own}) | own

    inherited = {key: item for key, item in shared.items() if key not in own}
    if "tokenizer" not in own and "tokenizer" not in shared:
        inherited = {key: item for key, item in inherited.items() if key not in _NEED_TOKENIZER}
    if "holdout" in own or "holdout_rows" in own:
        inherited = {key: item for key, item in inherited.items() if key not in ("holdout", "holdout_rows")}
    entries = inherited | own
    if "holdout" in entries and "holdout_rows" in entries:
        entries["holdout_rows"].fail("holdout is given too. Keep one of them.")
    if "expect" in shared and "expect" in own:
        entries["expect"] = node.wrap(shared["expect"].entries() | own["expect"].entries())
    if "name" not in entries and (name := source_name(entries)):
        entries["name"] = node.wrap(name)

    tokenize = build(
        TokenizeOptions,
        node,
        {key: item for key, item in entries.items() if key != "where"},
        tokenizer=entries["tokenizer"].text() if "tokenizer" in entries else "",
        trust_remote_code=options.trust_remote_code,
    )
    return build(
        SourceConfig,
        node,
        entries,
        where=_parse_where(entries["where"]) if "where" in entries else {},
        tokenize=tokenize,
        inherited=frozenset(inherited).intersection(_TOKENIZE_KEYS) - {"tokenizer", "trust_remote_code"},
    )


def _parse_where(node: Node) -> str | dict[str, tuple[Any, ...]]:
    if not isinstance(node.value, dict):
        if not isinstance(node.value, str):
            node.refuse('SQL such as "score >= 4", or a mapping such as {lang: [en, de]}')
        return node.value
    where = {}
    for column, values in convert(node, dict[str, tuple[Any, ...]]).items():
        # `0.50` is read as text, to keep its spelling. It must match the number too.
        decimals = [float(v) for v in values if isinstance(v, str) and re.fullmatch(r"-?\d+\.\d*0", v)]
        where[column] = (*values, *decimals)
    return where


def _check_permissions(keys: Entries, options: MixOptions) -> None:
    if "trust_remote_code" in keys and keys["trust_remote_code"].flag() and not options.trust_remote_code:
        keys["trust_remote_code"].fail("a config can't allow code to run. Add --trust-remote-code.")
    if "map" in keys and not options.run_code and not options.print_config:
        keys["map"].fail(f"this runs the Python code in {keys['map'].text()}. To allow that, add --run-code.")


def _check_source(own: Entries, shared: Entries) -> None:
    for key in _NEED_TOKENIZER:
        if key in own and "tokenizer" not in own and "tokenizer" not in shared:
            own[key].fail(_NO_TOKENIZER)
    if "max_epochs" in own and "replay" in own:
        own["max_epochs"].fail("replay never repeats rows. Remove max_epochs.")
    if "max_epochs" in own and "epochs" in own and own["epochs"].number() > own["max_epochs"].number():
        own["epochs"].fail("this is above max_epochs. Change one of them.")
    if "holdout_by" in own and not {"holdout", "holdout_rows"} & {*own, *shared}:
        own["holdout_by"].fail(_NO_HOLDOUT)
    for key, item in own["expect"].entries().items() if "expect" in own else ():
        if key in field_names(ExpectOfMixture):
            item.fail("this is about the whole mixture. Move it to `expect` at the top.")
    for target in own["carry"].mapping().values() if "carry" in own else ():
        try:
            check_split_name(target.text())
        except OptionError as error:
            target.fail(*error.finding.words)
        if target.text() == "train":
            target.fail("rows are not carried into train. Add that split as a source of its own.")


def _check_expansion(own: Entries) -> None:
    expands = "expand" in own or "expand_by" in own
    if "expand" in own and "expand_by" in own:
        own["expand_by"].fail("expand is given too. Keep one of them.")
    if "alpha" in own and not expands:
        own["alpha"].fail(
            "this shares an entry's amount among its sources, so it needs expand or expand_by. "
            "To weigh the main sources by size, move it to the top."
        )
    if "alpha" in own and "replay" in own and own["replay"].word() == "all":
        own["alpha"].fail("replay: all takes every row, which leaves nothing to weigh. Remove one of them.")
    if "num_samples" in own and expands:
        own["num_samples"].fail("this is for a single source. Give the expanded entry `rows` instead.")


def _check_names(config: MixConfig, nodes: list[Node]) -> None:
    seen: dict[str, Node] = {}
    for source, node in zip(config.sources, nodes, strict=True):
        if seen.setdefault(source.name, node) is not node:
            node.fail(f"{seen[source.name].key} is named {source.name!r} too. Give each source its own name.")


def _check_replay(config: MixConfig, top: Entries, nodes: list[Node]) -> None:
    if all(source.replay is not None for source in config.sources):
        top["sources"].fail("there is no main source, as all have `replay`. Remove it from one.")
    shared = [node for source, node in zip(config.sources, nodes, strict=True) if source.replay == "shared"]
    if shared and "replay_total" not in top:
        shared[0].fail("replay: shared needs a budget. Add replay_total at the top, such as 0.1.")
    if "replay_total" in top and not shared:
        top["replay_total"].fail("no source shares this budget. Mark some with replay: shared.")


def _check_unit(top: Entries, key: str) -> None:
    if key in top and "unit" not in top:
        top[key].fail("say what the total counts. Add unit: rows, tokens or trained_tokens.")


def _needs_weights(config: MixConfig, main: list[tuple[SourceConfig, Node]]) -> bool:
    """`alpha` gives weights, and the only main entry needs none."""
    return config.alpha is None and not (len(main) == 1 and main[0][0].amount[0] == "all")


def _check_weights(config: MixConfig, top: Entries, main: list[tuple[SourceConfig, Node]]) -> None:
    weighted = [source for source, _ in main if source.weight is not None]
    if "total" in top and not weighted and _needs_weights(config, main):
        top["total"].fail("a total needs weights. Give each main source a weight, or remove total.")
    _check_unit(top, "total")
    for source, node in main:
        if config.alpha is not None and (key := source.amount[0]) in AMOUNTS:
            node.fail(
                f"{source.name!r} has {key}, but alpha at the top decides its amount. Remove {key}, or move "
                "alpha into the expanded entry that it is meant for."
            )
        if weighted and source.weight is None:
            node.fail(
                f"{source.name!r} has no weight, but {weighted[0].name!r} has. "
                "Give every source without `replay` a weight, or none."
            )
    if all(config.is_idle(source) for source, _ in main):
        key = "weights" if weighted else "amounts"
        top["sources"].fail(f"the main sources' {key} are all 0. Give one of them more.")


def _check_stages(config: MixConfig, top: Entries, main: list[tuple[SourceConfig, Node]]) -> None:
    _check_unit(top, "stages")
    for key in ("total", "test_split_size"):
        if key in top:
            top[key].fail("this doesn't go with stages. Remove one of them.")
    names = [source.name for source, _ in main]
    for stage, node in zip(config.stages, top["stages"].items(), strict=True):
        if not stage.weights and _needs_weights(config, main):
            node.fail("the key 'weights' is missing. Give them, or set alpha at the top.")
        for name in stage.weights:
            if config.entry_of(name) not in names:
                node.entries()["weights"].mapping()[name].fail(
                    f"{name!r} is no main source. {suggest(name, names)}"
                )
        if "index" in node.entries():
            _check_stage_shape(config, stage.index, node.entries()["index"])
    all_weighted = all(stage.weights for stage in config.stages)
    weighed = {config.entry_of(name) for stage in config.stages for name in stage.weights}
    for source, node in main:
        if (key := source.amount[0]) in AMOUNTS:
            node.fail(f"{source.name!r} has {key}, but the stages decide its amount. Remove {key}.")
        if all_weighted and source.name not in weighed:
            node.fail(f"{source.name!r} is in no stage. Give it a weight in one, even 0, or remove it.")
    if "alpha" in top and all_weighted and not any(s.expands and s.alpha is None for s, _ in main):
        top["alpha"].fail(
            "every stage has weights, which leaves this no effect. Remove it, or their weights."
        )


def _check_stage_shape(config: MixConfig, shape: StageShape, node: Node) -> None:
    if config.index is None:
        node.fail("this changes the steps of an index, and none is built. Add `index` at the top.")
    if shape.pack_length and not config.index.pack_length:
        node.fail(
            f"pack_length has no effect on strategy {config.index.strategy}. Leave it out, or give the index "
            "at the top the strategy pack or concat."
        )
    try:
        config.index.with_shape(shape)
    except OptionError as error:
        node.fail(*error.finding.words)


def _check_keys_have_effect(config: MixConfig, top: Entries) -> None:
    if "holdout_by" in top and not any(source.holds_out for source in config.sources):
        top["holdout_by"].fail(_NO_HOLDOUT)
    if "near_threshold" in top and config.dedup != "near":
        top["near_threshold"].fail("this needs dedup: near.")
    if not any(source.tokenize.tokenizer for source in config.sources):
        for key in _NEED_TOKENIZER:
            if key in top:
                top[key].fail(_NO_TOKENIZER)
