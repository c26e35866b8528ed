"""The datasets that the index and reader benchmarks share."""

import json
from itertools import cycle, islice
from pathlib import Path

from harness import DATA, MIXPREP, measure


def prose_and_math(folder: Path, longest: int = 4096) -> Path:
    """The prose, and each line of GSM8K's train file as a text, in GPT-2's tokens."""
    lines = (DATA / "gsm8k_train.jsonl").read_text().splitlines()
    (folder / "lines.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    inputs = [f"train={DATA / 'prose.jsonl.zst'}", f"train={folder / 'lines.jsonl'}"]
    options = ["--tokenizer", "openai-community/gpt2", "--max-length", longest, "--overlong", "truncate"]
    measure(*MIXPREP, "tokenize", *inputs, "--out", folder / "text", "--recipe", "text", *options)
    return folder / "text"


def math_chats(folder: Path, rows: int) -> Path:
    """GSM8K's train file as chats in SmolLM2's template, repeated up to `rows`."""
    chats = []
    for row in map(json.loads, (DATA / "gsm8k_train.jsonl").read_text().splitlines()):
        messages = [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        chats.append(json.dumps({"messages": messages}) + "\n")
    (folder / "chats.jsonl").write_text("".join(islice(cycle(chats), rows)))
    tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct"
    measure(*MIXPREP, "tokenize", folder / "chats.jsonl", "--out", folder / "chats", "--tokenizer", tokenizer)
    return folder / "chats"
