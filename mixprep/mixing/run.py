"""`mix`: from a config to a mixture, and its index if the config asks for one."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields, replace
from fractions import Fraction
from typing import Any

import msgspec

from mixprep.dataset.commit import is_up_to_date, protect_inputs, publish_dataset
from mixprep.dataset.identity import identity_of
from mixprep.dataset.manifest import Manifest, SplitInfo, Tally, read_manifest
from mixprep.dataset.mixture import MixtureRecord, read_record
from mixprep.errors import DataError, OptionError
from mixprep.hashing import digest
from mixprep.mixing.accounting import check_expectations, link_path, warn_of_surprises
from mixprep.mixing.config.keys import MixConfig
from mixprep.mixing.config.loading import LoadedConfig, load_config
from mixprep.mixing.options import MixOptions
from mixprep.mixing.planning import MixturePlan, plan_mixture
from mixprep.mixing.prepared import MixSource, choose_tokenizer
from mixprep.mixing.sources import (
    FoundSource,
    PreparedSource,
    RawSource,
    check_reachable,
    naming,
    prepare,
    resolve,
)
from mixprep.mixing.writing import write_shards
from mixprep.progress import log
from mixprep.remote.opening import summarize_output
from mixprep.running.options import RunOptions
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl
from mixprep.storage.output import Output, claim
from mixprep.version import __version__


def _settings(options: Any, *left_out: str) -> dict[str, Any]:
    """The fields that differ from their defaults, so that a new key leaves old mixtures up to date."""
    given = {
        field.name: getattr(options, field.name)
        for field in fields(options)
        if field.name not in left_out and getattr(options, field.name) != _default(field)
    }
    plain: dict[str, Any] = msgspec.to_builtins(given, enc_hook=_number)
    return plain


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _number(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)


def make_request(config: MixConfig, origins: Sequence[FoundSource], out: Folder) -> dict[str, Any]:
    """All that decides the output. Sources are given by content, so they may move."""
    sources = {}
    for origin in origins:
        settings = _settings(origin.config, "name", "path", "config", "revision", "expect", "tokenize")
        if not config.materialize:
            settings["link"] = link_path(origin.home, out)
        sources[origin.config.name] = settings | {"data": origin.request}
    top = _settings(config, "sources", "tokenizer", "index") | {"seed": config.seed, "unit": config.unit}
    return top | {"sources": sources, "source_order": list(sources)}


def rebuilding_config(loaded: LoadedConfig, origins: Sequence[FoundSource]) -> dict[str, Any]:
    """The config in mixprep's form, with each Hub source pinned to the commit that was read."""
    commits = {
        origin.config.name: {file.revision for file in origin.files}
        for origin in origins
        if not isinstance(origin, PreparedSource)
    }
    entries = []
    for source, entry in zip(loaded.config.sources, loaded.written["sources"], strict=True):
        found = list(commits.get(source.name, ()))
        entries.append(entry | {"revision": found[0]} if len(found) == 1 and found[0] else entry)
    return loaded.written | {"sources": entries}


def mix(
    config: PathOrUrl | Mapping[str, Any],
    out: PathOrUrl | None = None,
    options: MixOptions | None = None,
    run: RunOptions | None = None,
) -> dict[str, Any]:
    """Writes the mixture to `out`, unless it is there already, and returns what was asked for and given.

    `config` is a YAML or JSON file, or the same as a dict, whose paths start in the working folder.
    """
    options, run = options or MixOptions(), run or RunOptions()
    loaded = load_config(config, options)
    about: dict[str, Any] = {"form": loaded.form, "unused_keys": loaded.unused_keys}
    if options.print_config:
        return {"changed": False, "config": loaded.written} | about
    if out is None and not options.dry_run:
        raise OptionError("there is no folder for the mixture. Add --out DIR, or --dry-run to see the plan.")
    origins = resolve(loaded.config, loaded.base, options, run)
    if out is None or options.dry_run:
        return _describe_plan(_plan(loaded.config, origins, Folder.at(out) if out else None, run)) | about
    with claim(out) as output:
        inputs = [location for origin in origins for location in origin.locations]
        protect_inputs(output, inputs if isinstance(config, Mapping) else [config, *inputs])
        changed = _bring_up_to_date(output, loaded, origins, run)
    result = _describe(output.target) | about | {"changed": changed}
    if loaded.config.index:
        from mixprep.indexing.run import index

        indexed = index(out, loaded.config.index, overwrite=run.overwrite)
        result |= {"index": indexed, "changed": changed or indexed["changed"]}
    return result


def _prepare(origins: Sequence[FoundSource], run: RunOptions) -> list[MixSource]:
    sources = []
    for origin in origins:
        with naming(origin.config.name):
            sources.append(prepare(origin, run))
    return sources


def _review(config: MixConfig, record: MixtureRecord) -> None:
    check_expectations(config, record)
    warn_of_surprises(config, record)


def _plan(
    config: MixConfig, origins: Sequence[FoundSource], out: Folder | None, run: RunOptions
) -> MixturePlan:
    mixture = plan_mixture(config, _prepare(origins, run), out)
    _review(config, mixture.record)
    return mixture


def _bring_up_to_date(
    output: Output, loaded: LoadedConfig, origins: Sequence[FoundSource], run: RunOptions
) -> bool:
    config, request = loaded.config, make_request(loaded.config, origins, output.target)
    check_reachable(config, origins, output.target)
    if is_up_to_date(output, request, overwrite=run.overwrite):
        _review(config, _record_in(output.target))
        if not config.materialize:
            # It needs its sources, and the cache may have been cleared.
            _prepare(origins, run)
        log.info(f"{output.target} is up to date")
        return False
    mixture = _plan(config, origins, output.target, run)
    if not config.materialize and (cached := [o.home for o in origins if isinstance(o, RawSource)]):
        log.info(f"the mixture points into the cache, and needs {cached[0].rpartition('/')[0]} to stay")
    _write(output, mixture, request, rebuilding_config(loaded, origins), run, materialize=config.materialize)
    return True


def _write(
    output: Output,
    mixture: MixturePlan,
    request: dict[str, Any],
    written: dict[str, Any],
    run: RunOptions,
    *,
    materialize: bool,
) -> None:
    staging = output.begin(digest([__version__, request]))
    results = write_shards(staging, mixture.contents, run, materialize=materialize)
    splits, as_read = {}, {}
    for name, layout in mixture.contents.splits.items():
        own, tally = [result for result in results if result.split == name], Tally(len(layout.part_of))
        splits[name] = SplitInfo([result.shard for result in own], tally)
        as_read[name] = SplitInfo([replace(result.shard, content=result.content) for result in own], tally)
    tokenizer = choose_tokenizer([source for source, _ in mixture.contents.parts])
    manifest = Manifest(
        command="mix",
        kind=mixture.contents.parts[0][1].split.kind,
        identity=identity_of(as_read),
        request=request,
        options=written,
        tokenizer=tokenizer.info if tokenizer else None,
        mixture=msgspec.to_builtins(mixture.record),
        links=[] if materialize else mixture.links,
        splits=splits,
    )
    publish_dataset(output, manifest, tokenizer.files if tokenizer else {})


def _record_in(folder: Folder) -> MixtureRecord:
    if (record := read_record(read_manifest(folder))) is None:
        raise DataError(f"{folder} has lost the record of its sources. Add --overwrite to build again.")
    return record


def _shares(record: MixtureRecord) -> dict[str, Any]:
    return {key: value for key, value in msgspec.to_builtins(record).items() if key != "parts"}


def _describe(folder: Folder) -> dict[str, Any]:
    return summarize_output(folder) | {"mixture": _shares(_record_in(folder))}


def _describe_plan(mixture: MixturePlan) -> dict[str, Any]:
    splits = {name: {"rows": len(layout.part_of)} for name, layout in mixture.contents.splits.items()}
    kind = mixture.contents.parts[0][1].split.kind
    return {
        "changed": False,
        "dry_run": True,
        "kind": kind,
        "splits": splits,
        "mixture": _shares(mixture.record),
    }
