"""What the options for prompts, scored answers and long chats add to the CPU time of `mixprep tokenize`.

Each is held against a run that stores as much without it, from rows that spell out what the option gives.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from chat import write_conversations
from harness import MIXPREP, TOKENIZERS, machine, scratch_folder, verdict, warm_tokenizer

SYSTEM = "You are a careful tutor. Show each step."
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]


def write_rows(chats: Path) -> dict[str, Path]:
    """The chats with a column of each kind, and their last questions with four scored answers."""
    rows, draw = list(map(json.loads, chats.read_text().splitlines())), random.Random(0)
    questions = [row["messages"][-2]["content"] for row in rows]
    answers = [row["messages"][-1]["content"] for row in rows]
    scored = []
    for question in questions:
        samples = [{"text": draw.choice(answers), "score": draw.random()} for _ in range(4)]
        worst, *_, best = sorted(samples, key=lambda sample: sample["score"])
        scored.append({"prompt": question, "samples": samples, "best": best["text"], "worst": worst["text"]})
    opening = [{"role": "system", "content": SYSTEM}]
    files = {
        "system": [
            row if row["messages"][0]["role"] == "system" else {"messages": opening + row["messages"]}
            for row in rows
        ],
        "tools": [row | {"tools": TOOLS} for row in rows],
        "parts": [
            {"head": question[:50], "tail": question[50:], "whole": question, "answer": answer}
            for question, answer in zip(questions, answers, strict=True)
        ],
        "scored": scored,
    }
    for name, made in files.items():
        chats.with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in made))
    return {name: chats.with_name(f"{name}.jsonl") for name in files}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--tokenizer", choices=TOKENIZERS, default="qwen3")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="such as candidates or min-margin")
    arguments = parser.parse_args()
    with scratch_folder() as folder:
        chats, out, tokenizer = (
            folder / "chats.jsonl",
            folder / "out",
            warm_tokenizer(arguments.tokenizer, folder),
        )
        write_conversations(chats, arguments.rows)
        files = write_rows(chats)
        parts, scored, limit = files["parts"], files["scored"], ["--max-length", 640, "--overlong"]
        cases = {
            "system": ([chats, "--system", SYSTEM], [files["system"]]),
            "tools": ([chats, "--tools", json.dumps(TOOLS)], [files["tools"]]),
            "prompt-format": (
                [parts, "--prompt-format", "{head}{tail}"],
                [parts, "--columns", "prompt=whole"],
            ),
            "candidates": ([scored, "--candidates", "samples"], [scored, "--columns", "completion=best"]),
            "min-margin": (
                [scored, "--candidates", "samples", "--min-margin", 0.01],
                [scored, "--columns", "chosen=best", "rejected=worst"],
            ),
            "drop-last-turns": ([chats, *limit, "drop-last-turns"], [chats, *limit, "truncate"]),
        }

        def side_by_side(commands: tuple[list[object], ...]) -> list[float]:
            """Each one's CPU time. They run at once, since the machine's speed keeps changing."""
            for path in (out, folder / "cache/sources"):
                shutil.rmtree(path, ignore_errors=True)
            children, quiet = [], {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            for number, words in enumerate(commands):
                command = [*MIXPREP, "tokenize", *words, "--out", out / str(number), "--tokenizer", tokenizer]
                children.append(subprocess.Popen(list(map(str, command)), **quiet))
            ended = [os.wait4(child.pid, 0) for child in children]
            if any(status for _, status, _ in ended):
                sys.exit(f"one of {commands} has failed")
            return [usage.ru_utime + usage.ru_stime for _, _, usage in ended]

        print(f"{arguments.rows:,} rows; {machine()}")
        met = []
        for name in arguments.only or cases:
            runs = [side_by_side(cases[name]) for _ in range(arguments.turns)]
            ratio = median(given / baseline for given, baseline in runs)
            met.append(verdict(f"{name}, times the CPU time", ratio, at_most=1.2))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
