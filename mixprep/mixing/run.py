"""`mix`: from a config to a mixture, and its index if the config asks for one.

The steps, each with the module that holds it:

1. read and check the config: `config/loading`
2. find its sources, and tokenize the raw ones into the cache: `sources`, `raw_sources`, `expansion`
3. plan the mixture: `planning`, which goes through `selection`, `streams`, `amounts` and `order`
4. check the plan against `expect`: `expectations`
5. write the rows and then the index, and commit both at once: `writing`, and this module
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

from mixprep.dataset.commit import DATASET, protect_inputs, publish_dataset
from mixprep.dataset.identity import identity_of
from mixprep.dataset.index_record import IndexRecord
from mixprep.dataset.manifest import Manifest, SplitInfo, read_manifest
from mixprep.dataset.mixture import MixtureRecord
from mixprep.dataset.summary import kept_columns
from mixprep.dataset.views import shared_schema
from mixprep.errors import DataError, MixprepError, OptionError
from mixprep.indexing.row_table import RowTable, mixture_table, refuse_overlong
from mixprep.indexing.run import index, index_differences, plan_index, write_index
from mixprep.mixing.accounting import link_path, warn_of_surprises
from mixprep.mixing.config.keys import MixConfig
from mixprep.mixing.config.loading import LoadedConfig, load_config
from mixprep.mixing.expectations import check_expectations
from mixprep.mixing.messages import WarningLog, about_source, as_config_keys, fewer_notes, quietly, rewording
from mixprep.mixing.options import MixOptions
from mixprep.mixing.planning import MixturePlan, plan_mixture
from mixprep.mixing.result import MixResult, PlannedIndex, PlannedSplit, grouping_columns, summarize_record
from mixprep.mixing.sources import FoundInputs, PreparedSource, find_all
from mixprep.mixing.writing import Written, identity_of_contents, mixture_files, write_shards
from mixprep.progress import log
from mixprep.records import digest
from mixprep.remote.opening import open_staged, summarize_output
from mixprep.running.options import RunOptions
from mixprep.running.tasks import one_pool, run_tasks, worker_count
from mixprep.storage.folder import Folder
from mixprep.storage.location import Location, PathOrUrl
from mixprep.storage.output import Output, StagingDir, claim
from mixprep.storage.up_to_date import Request, is_up_to_date, settings_of, what_differs
from mixprep.version import __version__

_MANY_ROWS = 3_000_000
# These keys say where a source is, or only check it. Its rows are in the request by their content.
_NOT_IN_REQUEST = ("name", "path", "config", "revision", "expect", "decontaminate", "tokenize", "inherited")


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
    with one_pool(), WarningLog() as warnings, fewer_notes():
        loaded = load_config(config, options)
        about = MixResult(form=loaded.form, unused_keys=loaded.unused_keys)
        if options.print_config:
            return MixResult(changed=False, config=loaded.written) | about
        if out is None and not options.dry_run:
            raise OptionError(
                "there is no folder for the mixture. Add --out DIR, or --dry-run to see the plan."
            )
        found = find_all(loaded.config, loaded.base, options, run)
        job = _MixJob(
            loaded, found, run, warnings, config_file=None if isinstance(config, Mapping) else config
        )
        if out is None or options.dry_run:
            result = job.dry_run(Folder.at(out) if out else None)
        else:
            result = job.bring_up_to_date(out)
    return result | about | MixResult(warnings=warnings.messages)


@dataclass(frozen=True)
class _MixJob:
    loaded: LoadedConfig
    found: FoundInputs
    run: RunOptions
    warnings: WarningLog
    config_file: PathOrUrl | None

    @property
    def config(self) -> MixConfig:
        return self.loaded.config

    def bring_up_to_date(self, out: PathOrUrl) -> MixResult:
        with claim(out) as output:
            self._check_output(output)
            folder, request = output.target, self._request(output.target)
            changed = not is_up_to_date(
                output, DATASET, request, overwrite=self.run.overwrite, file_names=self._file_names
            )
            if changed:
                self._build(output, request)
            else:
                self._review_stored(folder)
        result = cast(MixResult, summarize_output(folder))
        result |= self._describe(_stored_record(folder)) | {"changed": changed}
        if self.config.index:
            # A new mixture has its index by now. One that was up to date may lack it, or have another.
            with quietly() if changed else rewording(as_config_keys):
                indexed = index(out, self.config.index)
            indexed["changed"] |= changed
            result |= {"index": indexed, "changed": indexed["changed"]}
        return result

    def dry_run(self, out: Folder | None) -> MixResult:
        """All that a run would do, up to writing."""
        if out:
            self._check_output(Output(out))
        plan = self._plan(out)
        result = MixResult(
            changed=False,
            dry_run=True,
            kind=plan.kind,
            splits={
                name: PlannedSplit(rows=len(order.part_of)) for name, order in plan.contents.splits.items()
            },
        )
        result |= self._describe(plan.record)
        if plan.tokenizer and (unread := plan.record.unread_columns()):
            views = [part.view() for _, part in plan.contents.distinct[0]]
            if kept := kept_columns(unread, shared_schema(views, plan.tokenizer.info.size).names):
                result["kept_columns"] = kept
        if options := self.config.index:
            with rewording(_about_index):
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

    def _describe(self, record: MixtureRecord) -> MixResult:
        result = MixResult(mixture=summarize_record(record))
        if grouped_by := grouping_columns(self.loaded.written, record):
            result["grouped_by"] = grouped_by
        return result

    def _plan(self, out: Folder | None) -> MixturePlan:
        inputs = self.found.prepare(self.run)
        if sum(len(source.train.split) for source in inputs.sources) > _MANY_ROWS:
            _start_workers(self.run)
        plan = plan_mixture(self.config, inputs, out, self.run)
        warn_of_surprises(self.config, plan.record)
        return plan

    def _check_plan(self, plan: MixturePlan) -> str | None:
        """Checks `expect`. Returns the identity that the mixture will have, if that had to be worked out."""
        identity = identity_of_contents(plan.contents, self.run) if self.config.expect.identity else None
        check_expectations(self.config, plan.record, identity, self.warnings.messages)
        return identity

    def _build(self, output: Output, request: Request) -> None:
        options = self.config.index
        manifest, files, staging = self._stage_rows(output, request)
        indexes: dict[str, IndexRecord] = {}
        if options:
            with rewording(_about_index):
                staged = open_staged(output, manifest)
                indexes[options.name] = write_index(staging.within(f"index/{options.name}"), staged, options)
        if record := manifest.mixture:
            # Indexing may have added a warning.
            check_expectations(self.config, record, manifest.identity, self.warnings.messages)
        publish_dataset(output, manifest, files, indexes=indexes)

    def _stage_rows(self, output: Output, request: Request) -> tuple[Manifest, dict[str, bytes], StagingDir]:
        """Plans and writes the shards. The plan's memory is free again when the index needs it."""
        config, plan = self.config, self._plan(output.target)
        if config.index and config.index.pack_length:
            with rewording(_about_index):
                for name in plan.contents.splits:
                    refuse_overlong(_row_table(plan, name), config.index)
        self._check_plan(plan)
        if not config.materialize and not all(isinstance(s, PreparedSource) for s in self.found.sources):
            log.info(f"the mixture points into the cache, and needs {self.found.cache} to stay")

        staging = output.begin(digest([__version__, request, config.index and settings_of(config.index)]))
        written = write_shards(staging, plan.contents, self.run, materialize=config.materialize)
        # An unmaterialized mixture has the identity of the rows that a reader gets from it.
        as_read = [replace(each, shard=replace(each.shard, content=each.content)) for each in written]
        manifest = Manifest(
            command="mix",
            kind=plan.kind,
            identity=identity_of(_split_infos(plan, as_read)),
            request=request,
            options=self._config_to_rebuild(),
            tokenizer=plan.tokenizer.info if plan.tokenizer else None,
            mixture=plan.record,
            links=[] if config.materialize else plan.links,
            splits=_split_infos(plan, written),
        )
        files = mixture_files(plan.selections, plan.contents)
        files |= plan.tokenizer.files if plan.tokenizer else {}
        files |= self.found.earlier_run.files() if self.found.earlier_run else {}
        return manifest, files, staging

    def _review_stored(self, folder: Folder) -> None:
        """For a mixture that is up to date: gives its warnings again, and checks `expect`."""
        record = _stored_record(folder)
        if self.config.materialize:
            for source in record.as_read():
                for warning in source.warnings:
                    log.warning(about_source(source.name, warning))
        else:
            # It needs its sources, and the cache may have been cleared. This gives their warnings too.
            self.found.prepare(self.run)
        for warning in record.warnings:
            log.warning(warning)
        warn_of_surprises(self.config, record)
        check_expectations(self.config, record, read_manifest(folder).identity, self.warnings.messages)
        log.info(f"{folder} is up to date")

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
            differences = what_differs(out, DATASET, self._request(out), self._file_names)
        except MixprepError:
            if not self.run.overwrite:
                raise
            return ["it holds no whole mixture"]
        if differences is None:
            return ["it holds no mixture yet"]
        if self.config.index:
            of_index = index_differences(read_manifest(out).identity, out, self.config.index)
            differences += [f"index: {difference}" for difference in of_index]
        return differences

    def _request(self, out: Folder) -> Request:
        """All that decides the mixture. Sources are given by content, so they may move."""
        found, sources = self.found, {}
        for source in found.sources:
            settings = settings_of(source.config, *_NOT_IN_REQUEST) | {"data": source.request}
            if not self.config.materialize:
                settings["link"] = link_path(source.home, out)
            if source.config.decontaminate:
                settings["decontaminate"] = [
                    settings_of(entry, "path", "config", "revision")
                    | {"data": found.evaluation_sets[entry].request}
                    for entry in source.config.decontaminate
                ]
            sources[source.config.name] = settings
        top = settings_of(
            self.config, "sources", "tokenizer", "after", "index", "expect", always=("seed", "unit")
        )
        if found.earlier_run:
            top["after"] = found.earlier_run.request
        return top | {"sources": sources, "source_order": list(sources)}

    @cached_property
    def _file_names(self) -> dict[str, str]:
        return {each.hash: each.name for source in self.found.sources for each in source.inputs}

    def _config_to_rebuild(self) -> dict[str, Any]:
        """The config in mixprep's form, with each Hub source pinned to the commit that was read."""
        commits: dict[str, set[str | None]] = {}
        for source in self.found.sources:
            commits.setdefault(source.config.entry_name, set()).update(source.revisions)
        entries = []
        for source_config, entry in zip(self.config.sources, self.loaded.written["sources"], strict=True):
            found = list(commits.get(source_config.name, ()))
            entries.append(entry | {"revision": found[0]} if len(found) == 1 and found[0] else entry)
        return self.loaded.written | {"sources": entries}


def _start_workers(run: RunOptions) -> None:
    """Workers that were forked after planning would hold on to the plan's memory until the command ends."""
    if run.executor == "local":
        list(run_tasks(int, range(worker_count(run)), run))


def _about_index(message: str) -> str:
    return f"index: {as_config_keys(message)}"


def _row_table(plan: MixturePlan, split: str) -> RowTable:
    names, sources = plan.sources_of(split)
    return mixture_table(split, plan.kind, plan.record, names, sources, partial(plan.column, split))


def _split_infos(plan: MixturePlan, written: list[Written]) -> dict[str, SplitInfo]:
    return {
        name: SplitInfo([each.shard for each in written if each.split == name], plan.tally(name))
        for name in plan.contents.splits
    }


def _stored_record(folder: Folder) -> MixtureRecord:
    if (record := read_manifest(folder).mixture) is None:
        raise DataError(f"{folder} has lost the record of its sources. Add --overwrite to build again.")
    return record
