"""The checks of one shard against its entry in the manifest."""

from pathlib import Path

import pyarrow as pa

from mixprep.errors import DataError
from mixprep.ragged import Ragged, to_numpy
from mixprep.store.columns import IGNORE, count_tokens, pair_columns, sequence_columns
from mixprep.store.content import hash_batch
from mixprep.store.manifest import Manifest, Shard
from mixprep.store.shards import check_size, read_arrow, sha256_of


def shard_problem(root: Path, shard: Shard, manifest: Manifest) -> str | None:
    path = root / shard.file
    try:
        check_size(path, shard.bytes)
        if sha256_of(path) != shard.sha256:
            return f"{path} is damaged: its SHA-256 is not the one in the manifest."
        batch = read_arrow(path)
        batch.validate(full=True)
        fault = _count_fault(batch, shard, manifest) or _token_fault(batch, manifest)
    except DataError as error:
        return str(error)
    except (pa.ArrowException, KeyError) as error:
        fault = f"its columns can't be read ({error})"
    return fault and f"{path} is damaged: {fault}."


def _count_fault(batch: pa.RecordBatch, shard: Shard, manifest: Manifest) -> str | None:
    found = (len(batch), *((0, 0) if manifest.kind == "raw" else count_tokens(batch)))
    if found != (stated := (shard.rows, shard.tokens, shard.trained_tokens)):
        return f"its rows, tokens and trained tokens are {found}, and the manifest says {stated}"
    return (
        None
        if hash_batch(batch, manifest.kind) == shard.content
        else "its rows are not those of the manifest"
    )


def _token_fault(batch: pa.RecordBatch, manifest: Manifest) -> str | None:
    if manifest.tokenizer is None or manifest.links:
        return None
    size, names = (
        manifest.tokenizer.size,
        ("chosen_ids", "rejected_ids") if manifest.kind == "pairs" else ("input_ids",),
    )
    sides = [Ragged.from_arrow(batch[name]) for name in names]
    if (highest := max(int(ids.values.max(initial=0)) for ids in sides)) >= size:
        return f"it holds the id {highest}, and the vocabulary has {size:,} ids"
    if manifest.kind == "pairs":
        expected = pair_columns(sides[0], sides[1], to_numpy(batch["prompt_length"]), size)
    elif "labels" in batch.schema.names:
        labels = Ragged.from_arrow(batch["labels"])
        if (labels.offsets != sides[0].offsets).any():
            return "its labels are not as long as its ids"
        expected = sequence_columns(sides[0], labels.values != IGNORE, size)
    else:
        expected = sequence_columns(sides[0], None, size)
    wrong = (
        name for name, column in expected.items() if not column.cast(batch[name].type).equals(batch[name])
    )
    return next((f"its column {name} doesn't match its ids" for name in wrong), None)
