"""The baseline of selecting.py: datatrove's MinHash or n-gram filter, from JSON Lines to JSON Lines.

It imports no mixprep, so it can run in an environment of its own, which needs datatrove, spacy and orjson.

python benchmarks/select_datatrove.py near|decontaminate INPUT_FOLDER OUT_FOLDER WORKERS EVALUATION_FILE
"""

import json
import sys
from pathlib import Path

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig, create_hash_func
from datatrove.utils.text import ngrams, simplify_text
from datatrove.utils.word_tokenizers import load_word_tokenizer

# Its default hash fails with xxhash 4.
HASH = HashConfig(hash_fc="sha1")


def near_stages(inputs: str, out: Path, workers: int) -> list[tuple[list[object], int]]:
    config = minhash.MinhashConfig(hash_config=HASH)
    signatures, buckets, removed = (str(out / name) for name in ("signatures", "buckets", "removed"))
    writer = JsonlWriter(str(out / "kept"), compression=None)
    return [
        ([JsonlReader(inputs), minhash.MinhashDedupSignature(signatures, config=config)], workers),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, removed, config=config)], 1),
        ([JsonlReader(inputs), minhash.MinhashDedupFilter(removed), writer], workers),
    ]


def decontamination_stages(
    inputs: str, out: Path, workers: int, items: str
) -> list[tuple[list[object], int]]:
    # Its indexer needs lighteval, so the index is written here, with the filter's own words and hash.
    config, tokenizer, hashed = NGramsDecontConfig(hash_config=HASH), load_word_tokenizer("en"), set()
    hash_of = create_hash_func(HASH)
    for line in Path(items).read_text().splitlines():
        words = tokenizer.word_tokenize(simplify_text(json.loads(line)["question"], config.norm_config))
        hashed.update(hash_of(" ".join(gram)) for gram in ngrams(words, config.n_grams))
    (out / "index").mkdir(parents=True)
    np.array(sorted(hashed), HASH.np_descr).tofile(out / "index" / "items.index.hashes")
    writer = JsonlWriter(str(out / "kept"), compression=None)
    return [([JsonlReader(inputs), NGramsDecontFilter(str(out / "index"), config), writer], workers)]


def main() -> None:
    job, inputs, out, workers, items = sys.argv[1:]
    if job == "near":
        stages = near_stages(inputs, Path(out), int(workers))
    else:
        stages = decontamination_stages(inputs, Path(out), int(workers), items)
    for number, (pipeline, tasks) in enumerate(stages):
        logs = f"{out}/logs{number}"
        LocalPipelineExecutor(pipeline, tasks, min(tasks, int(workers)), logs, start_method="fork").run()


if __name__ == "__main__":
    main()
