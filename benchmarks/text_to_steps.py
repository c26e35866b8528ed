"""From raw text to an epoch of packed steps: `mixprep mix` and then a `Reader`, against a Zephon pipeline.

Both sides lay the documents end to end with EOS, cut them every 4,096 tokens, and give 8 packs to a step.
Zephon's guide says to try its runners and each operator's parallelism, so its fastest setting counts.
"""

import argparse
import json
import os
import sys
from itertools import product

from harness import MIXPREP, TOKENIZERS, in_turns, machine, measure, prose, scratch_folder, warm_tokenizer

READ = """
import sys, mixprep
print(sum(batch["input_ids"].size for batch in mixprep.Reader(sys.argv[1])))
"""
ZEPHON = """
import sys
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

if __name__ == "__main__":
    source, rows, tokenizer, runner, parallelism = sys.argv[1:]
    # It would leave out the rows of a last chunk that isn't full.
    work = StaticMixtureWorkSource([Dataset.from_path("a", source)], MixtureSpec({"a": 1.0}), int(rows))
    options = {"special_tokens": "eos", "add_attention_mask": False, "parallelism": int(parallelism)}
    pipeline = Pipeline(work).decode_text().tokenize(tokenizer_id=tokenizer, field="text", **options)
    pipeline = pipeline.pack_flat(4096, algorithm="wrap").batch(8).options(runner=runner)
    print(sum(batch.to_training()["input_ids"].size for batch in pipeline))
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zephon-python", default=sys.executable, help="an interpreter that has Zephon")
    parser.add_argument("--tokenizer", choices=TOKENIZERS, default="gpt2")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    with scratch_folder() as folder:
        tokenizer, source, out = warm_tokenizer(arguments.tokenizer, folder), folder / "prose", folder / "out"
        source.mkdir()
        lines = prose().splitlines(keepends=True)
        for number in range(8):
            (source / f"{number}.jsonl").write_bytes(b"".join(lines[number::8]))
        index = {"strategy": "concat", "pack_length": 4096, "batch_size": 8}
        config = {"tokenizer": str(tokenizer), "sources": [str(source)], "index": index}
        (folder / "mix.json").write_text(json.dumps(config))
        (folder / "read.py").write_text(READ)
        (folder / "online.py").write_text(ZEPHON)
        script = '"$@" mix "$0/mix.json" --out "$0/out/mixed" >&2 && "$1" "$0/read.py" "$0/out/mixed"'
        ours = ["sh", "-c", script, folder, *MIXPREP]

        zephon, seconds = [arguments.zephon_python, folder / "online.py", source, len(lines), tokenizer], {}
        for setting in product(["threads", "process"], [1, os.cpu_count()]):
            seconds[setting] = measure(*zephon, *setting).seconds
            print(f"Zephon, runner and parallelism {setting}: {seconds[setting]:.1f} s", flush=True)
        mine, theirs = in_turns([ours, [*zephon, *min(seconds, key=seconds.get)]], out, arguments.turns)
    print(f"mixprep: {int(mine.out):,} tokens, {mine}\nZephon: {int(theirs.out):,} tokens, {theirs}")
    print(f"times the speed: {theirs.seconds / mine.seconds:.1f}")
    # Zephon drops what doesn't fill a step, so the counts are only close.
    return 0 if abs(int(theirs.out) / int(mine.out) - 1) < 0.02 else 1


if __name__ == "__main__":
    sys.exit(main())
