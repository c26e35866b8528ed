"""`mix`: from a config to a mixture, and its index if the config asks for one.

The stages, each with the module that holds it:

1. read and check the config: `config/loading`
2. find its sources, and see whether the output is up to date: `sources`, `expansion`, `request`
3. tokenize the raw ones into the cache: `raw_sources`
4. select the rows that each source can give: `planning.select_supply`, through `selection` and `streams`
5. plan the mixture: `planning.plan_mixture`, through `amounts` and `order`, and check it against `expect`
6. write the rows and then the index, and commit both at once: `staging`, through `writing`

`sweep` goes through 1 to 4 once, and through 5 and 6 for each of its runs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from mixprep.dataset.commit import DATASET
from mixprep.dataset.manifest import Manifest, read_manifest
from mixprep.dataset.mixture import MixtureRecord
from mixprep.dataset.summary import kept_columns
from mixprep.errors import DataError, OptionError
from mixprep.findings import Finding, collected, report, warnings_in
from mixprep.indexing.run import ensure_index, plan_index
from mixprep.mixing.config.keys import MixConfig
from mixprep.mixing.config.loading import load_config
from mixprep.mixing.expectations import check_expectations
from mixprep.mixing.options import MixOptions
from mixprep.mixing.planning import MixturePlan, cut_supply, plan_mixture, select_supply
from mixprep.mixing.request import MixRequest
from mixprep.mixing.result import MixResult, PlannedIndex, PlannedSplit, grouping_columns, summarize_record
from mixprep.mixing.sources import PreparedSource, find_all
from mixprep.mixing.staging import about_index, stage_rows
from mixprep.mixing.writing import identity_of_contents
from mixprep.progress import log
from mixprep.remote.opening import open_dataset, summarize_output
from mixprep.running.options import RunOptions
from mixprep.running.tasks import one_pool
from mixprep.storage.build_key import Freshness, freshness
from mixprep.storage.cache import note_dependent
from mixprep.storage.folder import Folder
from mixprep.storage.location import PathOrUrl
from mixprep.storage.output import Output, claim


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
        request = MixRequest(loaded, found, None if isinstance(config, Mapping) else config)
        if out is None or options.dry_run:
            result = _dry_run(request, Folder.at(out) if out else None, run, findings)
        else:
            result = _bring_up_to_date(request, out, run, findings)
    summaries = [finding.summary() for finding in findings]
    return result | form | MixResult(warnings=warnings_in(findings), findings=summaries)


def _bring_up_to_date(
    request: MixRequest, out: PathOrUrl, run: RunOptions, findings: list[Finding]
) -> MixResult:
    """`findings` grows as the run goes on."""
    config = request.config
    with claim(out) as output:
        request.check_output(output)
        folder = output.target
        state = freshness(output, DATASET, request.key(folder), overwrite=run.overwrite)
        if changed := state is not Freshness.UP_TO_DATE:
            _build(request, output, run, findings, keep_rows=state is Freshness.RELABELLED)
        else:
            log.info(f"{folder} is up to date")
            if not config.materialize:
                # It needs its sources, and the cache may have been cleared.
                request.found.prepare(run)
    manifest = read_manifest(folder)
    record = _record_in(manifest, folder)
    report(*manifest.findings)
    if manifest.links:
        note_dependent(open_dataset(folder.location).locations, folder)
    check_expectations(config, record, manifest.identity, findings)
    result = cast(MixResult, summarize_output(folder))
    result |= _describe(request, record, manifest.findings) | {"changed": changed}
    if config.index:
        # A new mixture has its index by now. One that was up to date may lack it, or have another.
        with about_index():
            indexed = ensure_index(out, config.index)
        check_expectations(config, record, manifest.identity, findings)
        indexed["changed"] |= changed
        result |= {"index": indexed, "changed": indexed["changed"]}
    return result


def _build(
    request: MixRequest, output: Output, run: RunOptions, findings: list[Finding], *, keep_rows: bool
) -> None:
    config, found = request.config, request.found
    plan = _plan(request, output.target, run)
    _check_plan(config, plan, run, findings)
    if not config.materialize and not all(isinstance(source, PreparedSource) for source in found.sources):
        log.info(f"the mixture points into the cache, and needs {found.cache} to stay")
    rows, record = stage_rows(output, request, plan, plan.files(), run, keep=keep_rows), plan.record
    del plan  # The index needs its memory.
    indexes = rows.stage_index(config.index)
    # Indexing may have added a warning.
    check_expectations(config, record, rows.manifest.identity, findings)
    rows.publish(indexes)


def _plan(request: MixRequest, out: Folder | None, run: RunOptions, *, dry_run: bool = False) -> MixturePlan:
    config = request.config
    with collected() as of_sources:
        inputs = request.found.prepare(run, dry_run=dry_run)
    supply = cut_supply(config, select_supply(config, inputs, of_sources, run))
    return plan_mixture(config, supply, out)


def _check_plan(
    config: MixConfig, plan: MixturePlan, run: RunOptions, findings: Sequence[Finding]
) -> str | None:
    """Checks `expect`. Returns the identity that the mixture will have, if that had to be worked out."""
    identity = identity_of_contents(plan.contents, run) if config.expect.identity else None
    check_expectations(config, plan.record, identity, findings)
    return identity


def _dry_run(request: MixRequest, out: Folder | None, run: RunOptions, findings: list[Finding]) -> MixResult:
    """All that a run would do, up to writing."""
    if out:
        request.check_output(Output(out))
    plan = _plan(request, out, run, dry_run=True)
    rows = {name: PlannedSplit(rows=len(order.part_of)) for name, order in plan.contents.splits.items()}
    result = MixResult(changed=False, dry_run=True, kind=plan.kind.name, splits=rows)
    result |= _describe(request, plan.record, plan.findings)
    if plan.kind.has_tokens and (
        kept := kept_columns(plan.record.unread_columns(), plan.contents.schema.names)
    ):
        result["kept_columns"] = kept
    if options := request.config.index:
        with about_index():
            steps = plan_index({name: plan.row_table(name) for name in plan.contents.splits}, options)
        result["index"] = PlannedIndex(name=options.name, splits={s: {"steps": n} for s, n in steps.items()})
    if identity := _check_plan(request.config, plan, run, findings):
        result["identity"] = identity
    if out:
        differences = request.differences(out, overwrite=run.overwrite)
        result |= {"path": str(out), "changed": bool(differences)}
        result |= {"up_to_date": not differences, "differences": differences}
    return result


def _describe(request: MixRequest, record: MixtureRecord, findings: Sequence[Finding]) -> MixResult:
    result = MixResult(mixture=summarize_record(record, findings))
    if grouped_by := grouping_columns(request.loaded.written, record):
        result["grouped_by"] = grouped_by
    return result


def _record_in(manifest: Manifest, folder: Folder) -> MixtureRecord:
    if manifest.mixture is None:
        raise DataError(f"{folder} has lost the record of its sources. Add --overwrite to build again.")
    return manifest.mixture
