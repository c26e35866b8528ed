import json
from itertools import pairwise

import numpy as np
import pyarrow as pa

import mixprep
from mixprep import IndexOptions
from mixprep.dataset.columns import sequence_columns
from mixprep.dataset.commit import publish_dataset
from mixprep.dataset.kinds import KINDS
from mixprep.dataset.manifest import Manifest, SplitInfo, TokenizerInfo
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import ShardRows, write_shard
from mixprep.indexing.stored import open_index
from mixprep.ragged import Ragged
from mixprep.remote.opening import open_dataset
from mixprep.storage.build_key import BuildKey
from mixprep.storage.output import claim

STRATEGIES = {
    "random": {"strategy": "random"},
    "balanced": {"strategy": "balanced"},
    "bins": {"strategy": "bins", "window": 5},
    "pack": {"strategy": "pack", "pack_length": 64, "window": 5},
}
SHAPES = {
    "budget": {"strategy": "balanced", "batch_tokens": 300},
    "bins by budget": {"strategy": "bins", "batch_tokens": 300, "window": 3},
    "aligned bins": {"strategy": "bins", "batch_size": 7, "pad_to_multiple": 8},
    "aligned packs": {"strategy": "pack", "pack_length": 64, "batch_tokens": 300, "pad_to_multiple": 4},
    "concat": {"strategy": "concat", "pack_length": 50, "batch_size": 4},
    "aligned concat": {"strategy": "concat", "pack_length": 48, "batch_size": 5, "pad_to_multiple": 4},
}


def some_lengths(count, seed=0, longest=60):
    return np.clip(np.random.default_rng(seed).lognormal(2.5, 0.8, count), 3, longest).astype(int).tolist()


def write_rows(path, rows, trained=None, cuts=(), **extra):
    """A dataset of these very ids, in which 9 is both pad and EOS. New shards start at the rows `cuts`."""
    mask = trained and np.concatenate(trained).astype(bool)
    return write_columns(path, sequence_columns(Ragged.from_lists(rows), mask, 10) | extra, "sequences", cuts)


def write_columns(path, columns, kind, cuts=()):
    batch = pa.record_batch(columns)
    with claim(path) as output:
        folder, borders = output.begin("test").data, pairwise([0, *cuts, len(batch)])
        shards = [
            write_shard(folder, "train", f"{a:05}", ShardRows(batch[a:b]), KINDS[kind]) for a, b in borders
        ]
        splits, tokenizer = (
            {"train": SplitInfo(shards, Tally(len(batch)))},
            TokenizerInfo("", "", "", 10, 9, 9),
        )
        manifest = Manifest(
            build_key=BuildKey(0), command="tokenize", kind=kind, tokenizer=tokenizer, splits=splits
        )
        publish_dataset(output, manifest, {})
    return path


def build(path, **options):
    return mixprep.index(path, IndexOptions(**options), overwrite=True)


def stored_steps(path, split="train", name="default"):
    """Each step's columns, as lists."""
    index = open_index(open_dataset(path), name).split(split)
    steps = (index.step(number) for number in range(1, len(index) + 1))
    return [{key: values.tolist() for key, values in step.columns.items()} for step in steps]


def rows_of(steps):
    return [row for step in steps for row in step["rows"]]


def make_mixture(folder, sources, name="mixed", **config):
    """Mixes prepared folders in `folder`. `sources` maps each one's name to its other keys."""
    entries = [{"name": source, "path": source, **keys} for source, keys in sources.items()]
    (folder / f"{name}.json").write_text(json.dumps({"sources": entries, **config}))
    mixprep.mix(folder / f"{name}.json", folder / name)
    return folder / name


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
