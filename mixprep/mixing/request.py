"""What a mixture is asked to be, before any row is read: its build key, and where it may be written."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mixprep.dataset.commit import DATASET, protect_inputs
from mixprep.dataset.manifest import read_manifest
from mixprep.errors import MixprepError, OptionError
from mixprep.indexing.run import index_differences
from mixprep.mixing.accounting import link_path
from mixprep.mixing.config.keys import MixConfig
from mixprep.mixing.config.loading import LoadedConfig
from mixprep.mixing.sources import FoundInputs, PreparedSource
from mixprep.records import digest
from mixprep.storage.build_key import BuildKey, KeyInput, options_of, what_differs
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl
from mixprep.storage.output import Output

_REVISION = 2
"""Raise it when the same sources and config give other rows, another order, or another record."""
# The key has what these name by its content, and `expect` only checks the rows.
_NAMING_KEYS = ("path", "config", "revision", "decontaminate", "tokenize", "inherited", "expect")


@dataclass(frozen=True)
class MixRequest:
    loaded: LoadedConfig
    found: FoundInputs
    config_file: PathOrUrl | None = None

    @property
    def config(self) -> MixConfig:
        return self.loaded.config

    def check_output(self, output: Output) -> None:
        protect_inputs(output, [*self.found.locations, *([self.config_file] if self.config_file else [])])
        for source in self.found.sources if output.target.remote and not self.config.materialize else ():
            if not Location(source.home).remote:
                fix = "Copy it there" if isinstance(source, PreparedSource) else "Give a --cache-dir there"
                raise OptionError(
                    f"{output.target} would point to source {source.config.name!r} on this machine's disk. "
                    f"{fix}, or set materialize: true."
                )

    def differences(self, out: Folder, *, overwrite: bool) -> list[str]:
        """In plain words, why a run would write to `out`."""
        try:
            differences = what_differs(out, DATASET, self.key(out))
        except MixprepError:
            if not overwrite:
                raise
            return ["it holds no whole mixture"]
        if differences is None:
            return ["it holds no mixture yet"]
        if self.config.index:
            of_index = index_differences(read_manifest(out), out, self.config.index)
            differences += [f"index: {difference}" for difference in of_index]
        return differences

    def key(self, out: Folder) -> BuildKey:
        """What the mixture is made from. Sources are given by content, so they may move."""
        found, inputs = self.found, []
        for source in found.sources:
            config, data = source.config, source.key
            settings = data.options | options_of(config, *_NAMING_KEYS)
            settings["min_length"] = config.tokenize.min_length
            sets = []
            for entry in config.decontaminate:
                items = found.evaluation_sets[entry]
                its_key = replace(items.key, options=items.key.options | options_of(entry, *_NAMING_KEYS))
                sets.append(KeyInput("evaluation set", items.config.name, its_key))
            labels = dict(data.labels)
            # Another cache, as on a CI runner, is no reason to tokenize for a mixture that has its rows.
            if isinstance(source, PreparedSource) or not self.config.materialize:
                labels["link"] = link_path(source.home, out)
            key = BuildKey(data.revision, settings, data.inputs + sets, labels)
            inputs.append(KeyInput("source", config.name, key))
        if found.earlier_run:
            inputs.append(found.earlier_run.key_input)
        settings = options_of(self.config, "sources", "tokenizer", "after", "index", "expect")
        return BuildKey(_REVISION, settings, inputs, {"config": digest(self.config_to_rebuild)})

    @cached_property
    def config_to_rebuild(self) -> dict[str, Any]:
        """The config in mixprep's form, less `expect`, and with each Hub source pinned to the commit read."""
        commits: dict[str, set[str | None]] = {}
        for source in self.found.sources:
            commits.setdefault(source.config.entry_name, set()).update(source.revisions)
        entries = []
        for source_config, entry in zip(self.config.sources, self.loaded.written["sources"], strict=True):
            found = list(commits.get(source_config.name, ()))
            entries.append(entry | {"revision": found[0]} if len(found) == 1 and found[0] else entry)
        return _without_expect(self.loaded.written) | {"sources": list(map(_without_expect, entries))}


def _without_expect(keys: dict[str, Any]) -> dict[str, Any]:
    """So adding a check leaves a mixture up to date."""
    return {key: value for key, value in keys.items() if key != "expect"}
