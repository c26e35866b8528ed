"""`mixprep tokenize` against the literal TL;DR recipe, row by row, in `datasets.map` on all cores."""

import argparse
import json
import os
import sys
from itertools import cycle, islice
from pathlib import Path

from harness import DATA, MIXPREP, in_turns, machine, measure, prose, scratch_folder, verdict

TOKENIZER = "openai-community/gpt2"
FORMAT = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"


def baseline(source: Path, out: Path) -> None:
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    space = tokenizer.encode(" ")

    def prepare(row: dict) -> dict:
        post = row["post"]
        while len(ids := tokenizer.encode(FORMAT.format_map({**row, "post": post}))) > 512:
            post = post[: post.rindex("\n") if "\n" in post else -1]
        made = {"query_token": space * (512 - len(ids)) + ids}
        made["query"] = tokenizer.decode(made["query_token"], skip_special_tokens=True).lstrip()
        response = f" {row['summary']}{tokenizer.eos_token}"
        texts = {"reference_response": response, "query_reference_response": made["query"].strip() + response}
        for (name, text), limit in zip(texts.items(), (48, 560), strict=True):
            made[name] = text
            made[f"{name}_token"] = tokenizer.encode(
                text, padding="max_length", max_length=limit, truncation=True
            )
            made[f"{name}_token_len"] = len(tokenizer.encode(text))
        return made

    rows = load_dataset("json", data_files=str(source), split="train", cache_dir=str(out / "cache"))
    rows.map(prepare, num_proc=os.cpu_count(), cache_file_name=str(out / "mapped.arrow"))


def agree(ours: Path, theirs: Path) -> bool:
    import pyarrow as pa

    def table(paths: object) -> pa.Table:
        return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(p))).read_all() for p in sorted(paths))

    mine, others = table(ours.glob("train/*.arrow")), table(theirs.glob("mapped*.arrow"))
    return all(mine[field.name].cast(field.type).equals(others[field.name]) for field in others.schema)


def long_post_cost(folder: Path) -> float:
    """The seconds that a post of 1 MB of prose with no newline adds, best of three."""
    text = " ".join(" ".join(json.loads(line)["text"] for line in prose().splitlines()[:1000]).split())
    seconds = []
    for size in (100, 1_000_000):
        row = {"subreddit": "books", "title": "A long read", "post": text[:size], "summary": "Long."}
        (folder / "one.jsonl").write_text(json.dumps(row))
        words = [
            "tokenize",
            folder / "one.jsonl",
            "--out",
            folder / "one",
            "--tokenizer",
            TOKENIZER,
            "--overwrite",
        ]
        seconds.append(min(measure(*MIXPREP, *words).seconds for _ in range(3)))
    return seconds[1] - seconds[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=129_722)
    parser.add_argument("--turns", type=int, default=3, help="how often each side runs")
    parser.add_argument("--baseline", nargs=2, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline:
        baseline(*arguments.baseline)
        return 0
    with scratch_folder() as folder:
        source = folder / "posts.jsonl"
        lines = (DATA / "tldr.jsonl").read_bytes().splitlines(keepends=True)
        source.write_bytes(b"".join(islice(cycle(lines), arguments.rows)))
        print(f"{arguments.rows:,} rows, made by repeating {len(lines)} real ones; {machine()}")
        first = measure(*MIXPREP, "tokenize", source, "--out", folder / "first", "--tokenizer", TOKENIZER)
        print(f"mixprep, first use of the tokenizer: {first}")
        out = folder / "out"
        command = [*MIXPREP, "tokenize", source, "--out", out, "--tokenizer", TOKENIZER]
        mapping = [sys.executable, __file__, "--baseline", source, out]
        ours, theirs = in_turns([command, mapping], out, arguments.turns)
        print(f"mixprep: {ours}\ndatasets.map: {theirs}")
        same = agree(folder / "first", out)
        print(f"columns: {'the same' if same else 'DIFFERENT'}")
        print(f"times the speed, on first use of the tokenizer: {theirs.seconds / first.seconds:.1f}")
        met = [
            verdict("times the speed", theirs.seconds / ours.seconds, at_least=55),
            verdict("GB for all processes", ours.peak / 1e9, at_most=1),
            verdict("seconds more for a post of 1 MB", long_post_cost(folder), at_most=1),
            verdict("seconds for --help", measure(*MIXPREP, "--help").seconds, at_most=0.5),
        ]
    return 0 if same and all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
