"""`mix`: from a config to a mixture, and its index if the config asks for one.

The steps, each with the module that holds it:

1. read and check the config: `config/loading`
2. find its sources, and tokenize the raw ones into the cache: `sources`, `raw_sources`, `expansion`
3. plan the mixture: `planning`, which goes through `selection`, `streams`, `amounts` and `order`
4. check the plan against `expect`: `expectations`
5. write the rows and then the index, and commit both at once: `writing`, and this module
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

from mixprep.dataset.commit import DATASET, protect_inputs, publish_dataset
from mixprep.dataset.manifest import Manifest, SplitInfo, read_manifest
from mixprep.dataset.mixture import MixtureRecord
from mixprep.dataset.summary import kept_columns
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.findings import Finding, about, collected, report, warnings_in
from mixprep.indexing.row_table import RowTable, mixture_table, refuse_overlong
from mixprep.indexing.run import ensure_index, index_differences, plan_index, write_index
from mixprep.mixing.accounting import link_path
from mixprep.mixing.config.keys import MixConfig
from mixprep.mixing.config.loading import LoadedConfig, load_config
from mixprep.mixing.expectations import check_expectations
from mixprep.mixing.options import MixOptions
from mixprep.mixing.planning import MixturePlan, plan_mixture
from mixprep.mixing.result import MixResult, PlannedIndex, PlannedSplit, grouping_columns, summarize_record
from mixprep.mixing.sources import FoundInputs, PreparedSource, find_all
from mixprep.mixing.writing import identity_of_contents, mixture_files, write_shards
from mixprep.progress import log
from mixprep.records import digest
from mixprep.remote.opening import open_dataset, open_staged, summarize_output
from mixprep.running.options import RunOptions
from mixprep.running.tasks import one_pool, run_tasks, worker_count
from mixprep.storage.build_key import BuildKey, Freshness, KeyInput, freshness, options_of, what_differs
from mixprep.storage.cache import note_dependent
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl
from mixprep.storage.output import Output, StagingDir, claim

_MANY_ROWS = 3_000_000
_REVISION = 1
"""Raise it when the same sources and config give other rows, another order, or another record."""
# The key has what these name by its content, and `expect` only checks the rows.
_NAMING_KEYS = ("path", "config", "revision", "decontaminate", "tokenize", "inherited", "expect")


def mix(
    config: PathOrUrl | Mapping[str, Any],
    out: PathOrUrl | None = None,
    options: MixOptions | None = None,
    run: RunOptions | None = None,
) -> MixResult:
    """Writes the mixture to `out`, unless it is there already, and returns what was asked for and given.

    `config` is a YAML or JSON file, or the same as a dict, whose paths start in the working folder.
    The same config gives the same bytes for any number of workers. The mixture and its index appear
    together or not at all, so a failure leaves an older output whole.

        result = mix({"sources": [{"path": "web", "weight": 3}, {"path": "math", "weight": 1}]}, "mixed")
        result["mixture"]["sources"][0]["shares"]
    """
    options, run = options or MixOptions(), run or RunOptions()
    with one_pool(), collected() as findings:
        loaded = load_config(config, options)
        form = MixResult(form=loaded.form, unused_keys=loaded.unused_keys)
        if options.print_config:
            return MixResult(changed=False, config=loaded.written) | form
        if out is None and not options.dry_run:
            raise OptionError(
                "there is no folder for the mixture. Add --out DIR, or --dry-run to see the plan."
            )
        found = find_all(loaded.config, loaded.base, options, run)
        job = _MixJob(loaded, found, run, findings, None if isinstance(config, Mapping) else config)
        if out is None or options.dry_run:
            result = job.dry_run(Folder.at(out) if out else None)
        else:
            result = job.bring_up_to_date(out)
    summaries = [finding.summary() for finding in findings]
    return result | form | MixResult(warnings=warnings_in(findings), findings=summaries)


@dataclass(frozen=True)
class _MixJob:
    loaded: LoadedConfig
    found: FoundInputs
    run: RunOptions
    findings: list[Finding]
    """All that this run has reported so far."""
    config_file: PathOrUrl | None

    @property
    def config(self) -> MixConfig:
        return self.loaded.config

    def bring_up_to_date(self, out: PathOrUrl) -> MixResult:
        with claim(out) as output:
            self._check_output(output)
            folder, key = output.target, self._key(output.target)
            state = freshness(output, DATASET, key, overwrite=self.run.overwrite)
            if changed := state is not Freshness.UP_TO_DATE:
                self._build(output, key, keep_rows=state is Freshness.RELABELLED)
            else:
                log.info(f"{folder} is up to date")
                if not self.config.materialize:
                    # It needs its sources, and the cache may have been cleared.
                    self.found.prepare(self.run)
        manifest = read_manifest(folder)
        record = _record_in(manifest, folder)
        report(*manifest.findings)
        if manifest.links:
            note_dependent(open_dataset(folder.location).locations, folder)
        check_expectations(self.config, record, manifest.identity, self.findings)
        result = cast(MixResult, summarize_output(folder))
        result |= self._describe(record, manifest.findings) | {"changed": changed}
        if self.config.index:
            # A new mixture has its index by now. One that was up to date may lack it, or have another.
            with _about_index():
                indexed = ensure_index(out, self.config.index)
            check_expectations(self.config, record, manifest.identity, self.findings)
            indexed["changed"] |= changed
            result |= {"index": indexed, "changed": indexed["changed"]}
        return result

    def dry_run(self, out: Folder | None) -> MixResult:
        """All that a run would do, up to writing."""
        if out:
            self._check_output(Output(out))
        plan, findings = self._plan(out)
        rows = {name: PlannedSplit(rows=len(order.part_of)) for name, order in plan.contents.splits.items()}
        result = MixResult(changed=False, dry_run=True, kind=plan.kind.name, splits=rows)
        result |= self._describe(plan.record, findings)
        if plan.tokenizer and (
            kept := kept_columns(plan.record.unread_columns(), plan.contents.schema.names)
        ):
            result["kept_columns"] = kept
        if options := self.config.index:
            with _about_index():
                steps = plan_index({name: _row_table(plan, name) for name in plan.contents.splits}, options)
            result["index"] = PlannedIndex(
                name=options.name, splits={s: {"steps": n} for s, n in steps.items()}
            )
        if identity := self._check_plan(plan):
            result["identity"] = identity
        if out:
            differences = self._differences(out)
            result |= {"path": str(out), "changed": bool(differences)}
            result |= {"up_to_date": not differences, "differences": differences}
        return result

    def _describe(self, record: MixtureRecord, findings: list[Finding]) -> MixResult:
        result = MixResult(mixture=summarize_record(record, findings))
        if grouped_by := grouping_columns(self.loaded.written, record):
            result["grouped_by"] = grouped_by
        return result

    def _plan(self, out: Folder | None) -> tuple[MixturePlan, list[Finding]]:
        """The plan, and what there is to say about the rows, which the mixture stores."""
        with collected() as findings:
            inputs = self.found.prepare(self.run)
            if sum(len(source.train.split) for source in inputs.sources) > _MANY_ROWS:
                _start_workers(self.run)
            with about(in_config=True):
                return plan_mixture(self.config, inputs, out, self.run), findings

    def _check_plan(self, plan: MixturePlan) -> str | None:
        """Checks `expect`. Returns the identity that the mixture will have, if that had to be worked out."""
        identity = identity_of_contents(plan.contents, self.run) if self.config.expect.identity else None
        check_expectations(self.config, plan.record, identity, self.findings)
        return identity

    def _build(self, output: Output, key: BuildKey, *, keep_rows: bool) -> None:
        """With `keep_rows`, the shards and indexes that are there stay, and all else is written again."""
        options, indexes = self.config.index, {}
        manifest, files, staging = self._stage_rows(output, key, keep_rows)
        if options and not keep_rows:
            with _about_index():
                staged = open_staged(output, manifest)
                indexes[options.name] = write_index(staging.within(f"index/{options.name}"), staged, options)
            # Indexing may have added a warning.
            check_expectations(
                self.config, _record_in(manifest, output.target), manifest.identity, self.findings
            )
        publish_dataset(output, manifest, files, indexes=indexes)

    def _stage_rows(
        self, output: Output, key: BuildKey, keep_rows: bool
    ) -> tuple[Manifest, dict[str, bytes], StagingDir]:
        """Plans and writes the shards. The plan's memory is free again when the index needs it."""
        config, (plan, findings) = self.config, self._plan(output.target)
        if config.index and config.index.pack_length:
            with _about_index():
                for name in plan.contents.splits:
                    refuse_overlong(_row_table(plan, name), config.index)
        self._check_plan(plan)
        if not config.materialize and not all(isinstance(s, PreparedSource) for s in self.found.sources):
            log.info(f"the mixture points into the cache, and needs {self.found.cache} to stay")
        staging = output.begin(digest([key.rows_digest(), config.index and options_of(config.index)]))
        if keep_rows:
            old = read_manifest(output.target)
            output.keep(shard.file for shard in old.shards)
            identity, shards = old.identity, {name: split.shards for name, split in old.splits.items()}
        else:
            identity, shards = write_shards(staging, plan.contents, self.run, materialize=config.materialize)
        manifest = Manifest(
            command="mix",
            kind=plan.kind.name,
            identity=identity,
            build_key=key,
            options=self._config_to_rebuild,
            tokenizer=plan.tokenizer.info if plan.tokenizer else None,
            findings=findings,
            mixture=plan.record,
            links=[] if config.materialize else plan.links,
            splits={name: SplitInfo(own, plan.tally(name)) for name, own in shards.items()},
        )
        files = mixture_files(plan.selections, plan.contents)
        files |= plan.tokenizer.files if plan.tokenizer else {}
        files |= self.found.earlier_run.files() if self.found.earlier_run else {}
        return manifest, files, staging

    def _check_output(self, output: Output) -> None:
        protect_inputs(output, [*self.found.locations, *([self.config_file] if self.config_file else [])])
        for source in self.found.sources if output.target.remote and not self.config.materialize else ():
            if not Location(source.home).remote:
                fix = "Copy it there" if isinstance(source, PreparedSource) else "Give a --cache-dir there"
                raise OptionError(
                    f"{output.target} would point to source {source.config.name!r} on this machine's disk. "
                    f"{fix}, or set materialize: true."
                )

    def _differences(self, out: Folder) -> list[str]:
        """In plain words, why a run would write to `out`."""
        try:
            differences = what_differs(out, DATASET, self._key(out))
        except MixprepError:
            if not self.run.overwrite:
                raise
            return ["it holds no whole mixture"]
        if differences is None:
            return ["it holds no mixture yet"]
        if self.config.index:
            of_index = index_differences(read_manifest(out), out, self.config.index)
            differences += [f"index: {difference}" for difference in of_index]
        return differences

    def _key(self, out: Folder) -> BuildKey:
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
        return BuildKey(_REVISION, settings, inputs, {"config": digest(self._config_to_rebuild)})

    @cached_property
    def _config_to_rebuild(self) -> dict[str, Any]:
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


def _start_workers(run: RunOptions) -> None:
    """Workers that were forked after planning would hold on to the plan's memory until the command ends."""
    if run.executor == "local":
        list(run_tasks(int, range(worker_count(run)), run))


def _about_index() -> AbstractContextManager[None]:
    return about("index", in_config=True)


def _row_table(plan: MixturePlan, split: str) -> RowTable:
    names, sources = plan.sources_of(split)
    return mixture_table(split, plan.kind, plan.record, names, sources, partial(plan.column, split))


def _record_in(manifest: Manifest, folder: Folder) -> MixtureRecord:
    if manifest.mixture is None:
        raise DataError(f"{folder} has lost the record of its sources. Add --overwrite to build again.")
    return manifest.mixture
