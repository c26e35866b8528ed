"""From a plan to a committed mixture: its rows and then its index are staged, and both commit at once."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from mixprep.dataset.commit import publish_dataset
from mixprep.dataset.index_options import IndexOptions
from mixprep.dataset.index_record import IndexRecord
from mixprep.dataset.manifest import Manifest, SplitInfo, read_manifest
from mixprep.findings import about
from mixprep.indexing.row_table import refuse_overlong
from mixprep.indexing.run import write_index
from mixprep.mixing.planning import MixturePlan
from mixprep.mixing.request import MixRequest
from mixprep.mixing.writing import write_shards
from mixprep.records import digest
from mixprep.remote.opening import open_staged
from mixprep.running.options import RunOptions
from mixprep.storage.build_key import options_of
from mixprep.storage.output import Output, StagingDir


@dataclass(frozen=True)
class StagedRows:
    """It holds nothing of the plan, whose memory the index needs."""

    output: Output
    staging: StagingDir
    manifest: Manifest
    files: Mapping[str, bytes]
    are_new: bool
    """If not, the output's shards and indexes stay, and only what it says about them is written again."""

    def stage_index(self, options: IndexOptions | None) -> dict[str, IndexRecord]:
        if not options or not self.are_new:
            return {}
        with about_index():
            dataset = open_staged(self.output, self.manifest)
            return {options.name: write_index(self.staging.within(f"index/{options.name}"), dataset, options)}

    def publish(self, indexes: Mapping[str, IndexRecord]) -> None:
        publish_dataset(self.output, self.manifest, self.files, indexes=indexes)


def stage_rows(
    output: Output,
    request: MixRequest,
    plan: MixturePlan,
    files: Mapping[str, bytes],
    run: RunOptions,
    *,
    keep: bool,
) -> StagedRows:
    """Writes the plan's shards, or with `keep` takes over those that the output has."""
    config, key = request.config, request.key(output.target)
    if config.index and config.index.pack_length:
        with about_index():
            for name in plan.contents.splits:
                refuse_overlong(plan.row_table(name), config.index)
    staging = output.begin(digest([key.rows_digest(), config.index and options_of(config.index)]))
    if keep:
        old = read_manifest(output.target)
        output.keep(shard.file for shard in old.shards)
        identity, shards = old.identity, {name: split.shards for name, split in old.splits.items()}
    else:
        identity, shards = write_shards(staging, plan.contents, run, materialize=config.materialize)
    tokenizer = plan.supply.tokenizer
    manifest = Manifest(
        command="mix",
        kind=plan.kind.name,
        identity=identity,
        build_key=key,
        options=request.config_to_rebuild,
        tokenizer=tokenizer.info if tokenizer else None,
        findings=plan.findings,
        mixture=plan.record,
        links=[] if config.materialize else plan.links,
        splits={name: SplitInfo(own, plan.tally(name)) for name, own in shards.items()},
    )
    return StagedRows(output, staging, manifest, files, are_new=not keep)


def about_index() -> AbstractContextManager[None]:
    return about("index", in_config=True)
