"""A source whose `path` lists several prepared datasets: one dataset that lists the shards of them all."""

from collections.abc import Sequence
from dataclasses import replace

from mixprep.dataset.commit import write_listing
from mixprep.dataset.compatibility import check_alike
from mixprep.dataset.dataset import Dataset
from mixprep.dataset.ledger import ledger_files, read_ledger
from mixprep.dataset.manifest import ColumnUse, SplitInfo
from mixprep.dataset.provenance import Tally
from mixprep.errors import DataError, OptionError
from mixprep.remote.opening import open_dataset
from mixprep.storage.build_key import BuildKey, KeyInput
from mixprep.storage.folder import Folder

_REVISION = 1
_APART = "Make each a source of its own."


def join_datasets(datasets: Sequence[Dataset], cache: Folder) -> Dataset:
    """Their rows end to end, split by split. No shard is copied."""
    _check_alike(datasets)
    first, manifests = datasets[0], [dataset.manifest for dataset in datasets]
    splits: dict[str, SplitInfo] = {}
    first_input = 0
    for member, manifest in enumerate(manifests):
        for name, own in manifest.splits.items():
            shards = [
                replace(
                    shard, member=member, input=None if shard.input is None else first_input + shard.input
                )
                for shard in own.shards
            ]
            before = splits.get(name, SplitInfo([], Tally()))
            splits[name] = SplitInfo(before.shards + shards, Tally.sum([before.tally, own.tally]))
        first_input += len(manifest.inputs)
    key = BuildKey(_REVISION, inputs=[KeyInput("dataset", str(each.home), each.key) for each in datasets])
    unread = dict.fromkeys(name for manifest in manifests for name in manifest.columns.unread)
    joined = replace(
        first.manifest,
        identity="",
        build_key=key,
        # What is said of the source must hold for all of it.
        options={
            name: value
            for name, value in first.manifest.options.items()
            if all(other.options.get(name) == value for other in manifests)
        },
        inputs=[file for manifest in manifests for file in manifest.inputs],
        columns=ColumnUse(first.manifest.columns.read, list(unread)),
        findings=list(dict.fromkeys(found for manifest in manifests for found in manifest.findings)),
        splits=splits,
    )
    files = first.tokenizer_files() | ledger_files(batch for each in datasets for batch in read_ledger(each))
    home = cache / key.digest()[:32]
    write_listing(home, joined, files, [each.home for each in datasets], member_of=lambda shard: shard.member)
    return open_dataset(home.location)


def _check_alike(datasets: Sequence[Dataset]) -> None:
    first = datasets[0]
    check_alike({str(each.home): (each.kind, each.manifest.tokenizer) for each in datasets})
    for dataset in datasets:
        if dataset.is_mixture:
            raise OptionError(f"{dataset.home} is a mixture, which can't be joined to others. {_APART}")
        if _identity_of_tokenizer(dataset) != _identity_of_tokenizer(first):
            raise DataError(
                f"{first.home} and {dataset.home} have other templates or special tokens. {_APART}"
            )
        schemas = [next(iter(each.splits.values())).schema for each in (first, dataset)]
        if schemas[0] != schemas[1]:
            differing = next(iter(sorted(field.name for field in set(schemas[0]) ^ set(schemas[1]))), "order")
            raise DataError(f"{first.home} and {dataset.home} differ in their column {differing!r}. {_APART}")


def _identity_of_tokenizer(dataset: Dataset) -> str | None:
    return dataset.manifest.tokenizer.identity if dataset.manifest.tokenizer else None
