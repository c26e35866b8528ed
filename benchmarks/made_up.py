"""Prepared datasets of random ids, for benchmarks that depend on lengths and not on text."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import sequence_columns
from mixprep.dataset.commit import publish_dataset
from mixprep.dataset.kinds import KINDS
from mixprep.dataset.manifest import Manifest, SplitInfo, TokenizerInfo
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import ShardRows, write_shard
from mixprep.hashing import random_bits, stream
from mixprep.ragged import Ragged, offsets_of, to_arrow
from mixprep.storage.build_key import BuildKey
from mixprep.storage.output import claim

TOKENIZER = TokenizerInfo("made-up", "made-up", "made-up", 1 << 16, pad_id=0, eos_id=0)
SHARD_BYTES = 16_000_000


def make_source(path: Path, rows: int, mean_length: int, *, lengths_only: bool = False) -> None:
    """Lengths are log-normal. With `lengths_only`, each row stores one id, whatever its `length` says."""
    key = stream(path.name)
    random, shards = np.random.default_rng(key), []
    step = SHARD_BYTES // (24 + 2 * (1 if lengths_only else mean_length))
    with claim(path) as output:
        area = output.begin("made up")
        for start in range(0, rows, step):
            count = min(step, rows - start)
            lengths = np.rint(mean_length * random.lognormal(-0.32, 0.8, count)).clip(2).astype(np.int32)
            offsets = offsets_of(np.ones(count) if lengths_only else lengths)
            ids = Ragged(random.integers(1, 50_000, offsets[-1], np.uint16), offsets)
            if lengths_only:
                columns = {
                    "input_ids": ids.to_arrow(),
                    "length": to_arrow(lengths),
                    "trained_length": to_arrow(lengths),
                    "row_hash": to_arrow(random_bits(key, count, start)),
                }
            else:
                # A reader refuses a row whose hash is not that of its ids.
                columns = sequence_columns(ids, None, TOKENIZER.size)
            shards.append(
                write_shard(
                    area.data,
                    "train",
                    f"{len(shards):05}",
                    ShardRows(pa.record_batch(columns), keys=random_bits(key + 1, count, start)),
                    KINDS["sequences"],
                )
            )
        manifest = Manifest(
            build_key=BuildKey(0),
            command="tokenize",
            kind="sequences",
            options={"recipe": "text"},
            tokenizer=TOKENIZER,
            splits={"train": SplitInfo(shards, Tally(rows))},
        )
        publish_dataset(output, manifest, {})
