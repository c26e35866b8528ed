"""Runs a plan: all its shards, then the manifest."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from mixprep.encoding.fast import NotExact
from mixprep.errors import OptionError
from mixprep.hashing import digest
from mixprep.progress import log, track
from mixprep.running.options import RunOptions
from mixprep.running.tasks import for_small_job, run_tasks, worker_count
from mixprep.sources.batch import fold
from mixprep.sources.pieces import pieces_of
from mixprep.store.build import is_up_to_date, protect_inputs, publish_dataset
from mixprep.store.folder import Location
from mixprep.store.manifest import REJECTS, Input, Manifest, SplitInfo, Tally
from mixprep.store.output import Area, Output, claim
from mixprep.tokenizing.job import Job, Part, Task
from mixprep.tokenizing.kept import settle
from mixprep.tokenizing.losses import check_losses
from mixprep.tokenizing.plan import Plan
from mixprep.tokenizing.rejects import rejects_file
from mixprep.version import __version__

# Less input than this is done before a pool would have started.
_SMALL_INPUT_BYTES = 2_000_000


def build(plan: Plan, out: Location, run: RunOptions, *, wait: bool = False) -> bool:
    """Whether the dataset had to be built. `wait` waits for another run's lock."""
    with claim(out, wait=wait) as output:
        if is_up_to_date(output, plan.request, overwrite=run.overwrite):
            return False
        protect_inputs(output, [scanned.file.location for scanned in plan.inputs])
        if sum(s.size for s in plan.inputs) < _SMALL_INPUT_BYTES:
            run = for_small_job(run)
        names = [scanned.file.name for scanned in plan.inputs]
        area = output.begin(digest([plan.request, names, __version__]))
        fast = plan.options.encoder == "auto"
        try:
            parts = _write_shards(plan, area, fast, run)
        except NotExact as reason:
            log.warning(f"using the reference encoder, which is slower: {reason}")
            fast = False
            # Records of its own, so that no shard of the fast encoder is kept.
            parts = _write_shards(plan, replace(area, records=area.records / "reference"), fast, run)
        for scanned in plan.inputs:
            scanned.check_unchanged()
        _publish(plan, output, parts, fast)
    return True


def _write_shards(plan: Plan, area: Area, fast: bool, run: RunOptions) -> list[Part]:
    parts, reused = _run(plan, Job(plan.setup, area, fast), run, "tokenize" if plan.spec else "read")
    if reused:
        log.info(f"kept {reused} finished shard(s) of an earlier run")
    schemas = {part.kept_schema: part.schema for part in parts if part.shard}.values()
    settled = settle(schemas)
    for name in plan.options.keep_columns if schemas else ():
        if fold(name) not in map(fold, settled.names):
            raise OptionError(f"keep_columns has {name!r}, and no row has such a column. Check its spelling.")
    if any(schema != settled for schema in schemas):
        parts, _ = _run(plan, Job(plan.setup, area, fast, settled), run, "give kept columns one type")
    return parts


def _run(plan: Plan, job: Job, run: RunOptions, what: str) -> tuple[list[Part], int]:
    parts, reused = [], 0
    with track(what, sum(scanned.size for scanned in plan.inputs), "bytes") as advance:
        for done in run_tasks(job, _tasks(plan, run), run):
            parts += done.parts
            reused += done.reused
            advance(done.size)
    return parts, reused


def _tasks(plan: Plan, run: RunOptions) -> Iterator[Task]:
    """Whole pieces where there are enough of them. Otherwise the driver cuts chunks for the workers."""
    reading = plan.setup.reading
    pieces = [list(pieces_of(scanned, reading)) for scanned in plan.inputs]
    on_ray, fair_share = run.executor == "ray", sum(s.size for s in plan.inputs) / (4 * worker_count(run))
    # On a cluster the driver would be the bottleneck, so it cuts only a lone piece.
    all_whole = on_ray and sum(map(len, pieces)) > 1
    for position, (scanned, its_pieces) in enumerate(zip(plan.inputs, pieces, strict=True)):
        for number, piece in enumerate(its_pieces):
            whole = all_whole or piece.is_one_chunk or piece.size <= fair_share
            if whole and not (on_ray and scanned.only_here):
                yield Task(position, number, piece, piece.size)
            else:
                for index, (chunk, size) in enumerate(piece.chunks(reading)):
                    yield Task(position, number, piece, size, (index, chunk))


def _publish(plan: Plan, output: Output, parts: list[Part], fast: bool) -> None:
    options, spec = plan.options, plan.spec
    by_split: dict[str, list[Part]] = {scanned.file.split: [] for scanned in plan.inputs}
    for part in parts:
        by_split.setdefault(part.split, []).append(part)
    splits = {
        name: SplitInfo([part.shard for part in found if part.shard], Tally.sum(part.tally for part in found))
        for name, found in by_split.items()
    }
    rejects = [reject for part in parts for reject in part.rejects]
    check_losses(splits, rejects, options.max_errors, output.target)
    if spec and spec.new_pad_id is not None:
        log.info(
            f"added {options.pad_token} as the pad token, id {spec.new_pad_id}: "
            "the model needs an embedding for it"
        )
    manifest = Manifest(
        command="tokenize",
        kind=plan.kind,
        request=plan.request,
        options={"inputs": plan.typed} | asdict(options),
        tokenizer=spec.info if spec else None,
        encoder=("fast" if fast else "reference") if spec else None,
        inputs=[
            Input(s.file.name, s.file.split, s.size, s.hash, s.layout.unit, s.file.revision)
            for s in plan.inputs
        ],
        splits=splits,
    )
    files = (spec.files if spec else {}) | ({REJECTS: rejects_file(rejects)} if rejects else {})
    publish_dataset(output, manifest, files)
