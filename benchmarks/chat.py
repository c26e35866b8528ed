"""`mixprep tokenize` against `apply_chat_template` with assistant masks in `datasets.map`, on all cores."""

import argparse
import json
import os
import random
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from harness import DATA, MIXPREP, in_turns, machine, measure, scratch_folder, verdict, warm_tokenizer

# transformers needs marks in a template to give masks. TRL has a marked twin of each of these.
TWINS = {"llama3": "llama3_1", "qwen3": "qwen3", "mistral": "mistral", "smollm2": "smollm2"}


def write_conversations(path: Path, count: int) -> None:
    """Each has one to three exchanges, drawn from GSM8K and Alpaca. One in five has a system message."""
    math = map(json.loads, (DATA / "gsm8k_train.jsonl").read_text().splitlines())
    alpaca = json.loads((DATA / "llamafactory/alpaca_en_demo.json").read_text())
    exchanges = [(row["question"], row["answer"]) for row in math]
    exchanges += [(f"{row['instruction']}\n{row['input']}".strip(), row["output"]) for row in alpaca]
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            messages = [{"role": "system", "content": "Answer step by step."}] * (draw.random() < 0.2)
            for question, answer in draw.sample(exchanges, draw.randint(1, 3)):
                messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def marked_template(name: str) -> Path:
    return Path(find_spec("trl").origin).parent / f"chat_templates/{TWINS[name]}_training.jinja"


def run_baseline(name: str, folder: Path, source: Path, out: Path) -> None:
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    marked = marked_template(name).read_text()

    def encode(batch: dict) -> dict:
        options = {"chat_template": marked, "return_assistant_tokens_mask": True}
        made = tokenizer.apply_chat_template(batch["messages"], **options)
        return {"input_ids": made["input_ids"], "assistant_masks": made["assistant_masks"]}

    rows = load_dataset("json", data_files=str(source), split="train", cache_dir=str(out / "cache"))
    options = {"num_proc": os.cpu_count(), "cache_file_name": str(out / "mapped.arrow")}
    rows.map(encode, batched=True, remove_columns=["messages"], **options)


def agree(ours: Path, theirs: Path, twin_trains_newline: bool) -> bool:
    """Whether all ids and masks match. Some twins also train an empty think block, and a turn's newline."""
    import numpy as np
    import pyarrow as pa
    from tokenizers import Tokenizer

    def flat(paths: list[Path], name: str) -> np.ndarray:
        tables = [pa.ipc.open_stream(pa.memory_map(str(path))).read_all() for path in sorted(paths)]
        return np.concatenate(
            [chunk.flatten().to_numpy() for table in tables for chunk in table[name].chunks]
        )

    mine, others = list(ours.glob("train/*.arrow")), list(theirs.glob("mapped*.arrow"))
    ids, marked = flat(mine, "input_ids"), flat(others, "assistant_masks") == 1
    if twin_trains_newline:
        marked[:-1] &= marked[1:]
        marked[-1] = False
    tokenizer = Tokenizer.from_file(str(ours / "tokenizer/tokenizer.json"))
    block = tokenizer.encode("<think>\n\n</think>\n\n", add_special_tokens=False).ids
    windows = np.flatnonzero(ids[: -len(block)] == block[0])[:, None] + np.arange(len(block))
    marked[windows[(ids[windows] == block).all(axis=1)]] = False
    return np.array_equal(ids, flat(others, "input_ids")) and np.array_equal(
        flat(mine, "labels") != -100, marked
    )


def compare(name: str, source: Path, turns: int) -> bool:
    tokenizer, ours, theirs = (
        warm_tokenizer(name, source.parent),
        source.with_name("ours"),
        source.with_name(name),
    )
    command = [*MIXPREP, "tokenize", source, "--out", ours, "--tokenizer", tokenizer]
    [mine] = in_turns([command], ours, turns)
    print(f"{name}\n  mixprep: {mine}", flush=True)
    baseline = measure(sys.executable, __file__, "--baseline", name, tokenizer, source, theirs)
    print(f"  datasets.map: {baseline}")
    if name == "qwen3":
        # Its twin prints a think block in every turn, so the comparison needs a run with that template.
        measure(*command, "--chat-template", marked_template(name), "--overwrite")
    same = agree(ours, theirs, twin_trains_newline=name in ("smollm2", "qwen3"))
    print(f"  ids and masks: {'the same' if same else 'DIFFERENT'}")
    shutil.rmtree(theirs)
    fast = verdict(
        "  times the speed", baseline.seconds / mine.seconds, at_least=5 if name == "smollm2" else 15
    )
    return verdict("  GB for all processes", mine.peak / 1e9, at_most=1.5) and fast and same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--tokenizers", nargs="+", choices=TWINS, default=["llama3", "qwen3", "mistral"])
    parser.add_argument("--turns", type=int, default=3, help="how often mixprep runs; the baseline runs once")
    parser.add_argument("--baseline", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline:
        run_baseline(arguments.baseline[0], *map(Path, arguments.baseline[1:]))
        return 0
    with scratch_folder() as folder:
        source = folder / "chats.jsonl"
        write_conversations(source, arguments.rows)
        print(f"{arguments.rows:,} conversations, {source.stat().st_size / 1e6:,.0f} MB; {machine()}")
        met = [compare(name, source, arguments.turns) for name in arguments.tokenizers]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
