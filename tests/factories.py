"""Small inputs and datasets for tests."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import pair_columns, sequence_columns
from mixprep.dataset.commit import publish_dataset
from mixprep.dataset.kinds import KINDS
from mixprep.dataset.manifest import Manifest, SplitInfo, TokenizerInfo
from mixprep.dataset.origins import Tracer
from mixprep.dataset.provenance import Tally
from mixprep.dataset.shards import ShardRows, write_shard
from mixprep.encoding.loading import stored_tokenizer
from mixprep.ragged import Ragged, offsets_of
from mixprep.remote.opening import open_dataset
from mixprep.storage.build_key import BuildKey
from mixprep.storage.output import claim

GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-160m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
TEMPLATE = (
    "{{ greeting }}{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_dataset(path, lengths, *, first=1, size=50_000, prompt=None, pairs=False, shard_rows=1000):
    """A dataset whose ids count up from `first` through all rows, wrapping at `size`; 0 is pad and EOS.

    `lengths` is a list, or a dict of them by split. With `prompt`, that many leading ids are untrained.
    With `pairs`, the rejected side is the chosen one less its last id.
    """
    kind, splits = "pairs" if pairs else "sequences", {}
    with claim(path) as output:
        area = output.begin("test")
        for name, all_lengths in (lengths if isinstance(lengths, dict) else {"train": lengths}).items():
            shards = []
            for start in range(0, len(all_lengths), shard_rows):
                offsets = offsets_of(all_lengths[start : start + shard_rows])
                ids = Ragged((np.arange(offsets[-1]) + first - 1) % (size - 1) + 1, offsets)
                first += int(offsets[-1])
                prompts = np.minimum(prompt or 0, ids.lengths - 1)
                if pairs:
                    columns = pair_columns(ids, ids.cut(ids.lengths - 1), prompts, size)
                else:
                    columns = sequence_columns(ids, None if prompt is None else ~ids.leading(prompts), size)
                shards.append(
                    write_shard(
                        area.data, name, f"{len(shards):05}", ShardRows(pa.record_batch(columns)), KINDS[kind]
                    )
                )
            splits[name] = SplitInfo(shards, Tally(len(all_lengths)))
        tokenizer = TokenizerInfo("ranges", f"ranges-{size}", f"ranges-{size}", size, pad_id=0, eos_id=0)
        options = {"recipe": "preference" if pairs else "text" if prompt is None else "chat"}
        manifest = Manifest(
            build_key=BuildKey(0),
            command="tokenize",
            kind=kind,
            options=options,
            tokenizer=tokenizer,
            splits=splits,
        )
        publish_dataset(output, manifest, {})
    return path


def stored_rows(path, split="train"):
    return [row for batch in open_dataset(path).split(split).batches() for row in batch.to_pylist()]


def stored_texts(path, split="train"):
    """The texts of a dataset, decoded from its ids."""
    tokenizer = stored_tokenizer(open_dataset(path))
    return [tokenizer.decode(row["input_ids"]) for row in stored_rows(path, split)]


def stored_origins(path, split="train"):
    """For each row, its input's position and its line there."""
    dataset = open_dataset(path)
    rows = dataset.split(split)
    origins = Tracer(dataset)(rows, np.arange(len(rows)))
    return list(zip(origins.files.tolist(), origins.lines.tolist(), strict=True))


def stored_lines(path):
    return [line for _, line in stored_origins(path)]


def files_in(path):
    return {
        str(file.relative_to(path)): file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file()
    }


def forget_parts():
    """Empties the cache of all but tokenizers, so that the next run does all its work."""
    for kind in ("sources", "filters"):
        shutil.rmtree(Path(os.environ["MIXPREP_CACHE"], kind), ignore_errors=True)
