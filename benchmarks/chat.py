"""`mixprep tokenize` against `apply_chat_template` with assistant masks in `datasets.map`, on all cores."""

import argparse
import json
import os
import random
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from harness import DATA, MIXPREP, machine, measure, verdict

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


def baseline(source: Path, out: Path) -> None:
    """SmolLM2's own template has no marks, so this takes TRL's marked twin of it."""
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    marked = (Path(find_spec("trl").origin).parent / "chat_templates/smollm2_training.jinja").read_text()

    def encode(batch: dict) -> dict:
        options = {"chat_template": marked, "return_assistant_tokens_mask": True}
        made = tokenizer.apply_chat_template(batch["messages"], **options)
        return {"input_ids": made["input_ids"], "assistant_masks": made["assistant_masks"]}

    rows = load_dataset("json", data_files=str(source), split="train", cache_dir=str(out / "cache"))
    options = {"num_proc": os.cpu_count(), "cache_file_name": str(out / "mapped.arrow")}
    rows.map(encode, batched=True, remove_columns=["messages"], **options)


def agree(ours: Path, theirs: Path) -> bool:
    """Whether all ids match, and all masks but for the newline that the twin trains after each end marker."""
    import numpy as np
    import pyarrow as pa

    def flat(paths: list[Path], name: str) -> np.ndarray:
        tables = [pa.ipc.open_stream(pa.memory_map(str(path))).read_all() for path in sorted(paths)]
        return np.concatenate(
            [chunk.flatten().to_numpy() for table in tables for chunk in table[name].chunks]
        )

    mine, others = list(ours.glob("train/*.arrow")), list(theirs.glob("mapped*.arrow"))
    ids, marked = flat(mine, "input_ids"), flat(others, "assistant_masks") == 1
    marked[:-1] &= marked[1:]
    marked[-1] = False
    return np.array_equal(ids, flat(others, "input_ids")) and np.array_equal(
        flat(mine, "labels") != -100, marked
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--baseline", nargs=2, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline:
        baseline(*arguments.baseline)
        return 0
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), Path(name) / "chats.jsonl"
        os.environ["MIXPREP_CACHE"] = str(folder / "cache")
        write_conversations(source, arguments.rows)
        print(f"{arguments.rows:,} conversations, {source.stat().st_size / 1e6:,.0f} MB; {machine()}")
        ours = measure(*MIXPREP, "tokenize", source, "--out", folder / "ours", "--tokenizer", TOKENIZER)
        print(f"mixprep, first use of the tokenizer: {ours}", flush=True)
        theirs = measure(sys.executable, __file__, "--baseline", source, folder / "theirs")
        print(f"datasets.map: {theirs}")
        same = agree(folder / "ours", folder / "theirs")
    print(f"ids and masks: {'the same' if same else 'DIFFERENT'}")
    fast = verdict("times the speed", theirs.seconds / ours.seconds, at_least=5)
    small = verdict("GB for all processes", ours.peak / 1e9, at_most=1.5)
    return 0 if same and fast and small else 1


if __name__ == "__main__":
    sys.exit(main())
