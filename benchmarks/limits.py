"""Inputs and options that ask for far too much: each must be refused quickly, by a message with the limit."""

import argparse
import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import MIXPREP, ROOT, machine, measure, prose, scratch_folder, verdict, warm_tokenizer

EXAMPLES = ROOT / "examples" / "data"
MOST_SECONDS, MOST_GB = 5, 1
BILLION = 10**9

STEPS, CHARACTERS = "1,000,000 steps", "100,000,000 characters"
NESTED = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


def growing(start: str, value: str) -> str:
    step = f"{{% set n.a = {value} %}}"
    return f"{{% set n = namespace(a={start}) %}}" + NESTED.replace("BODY", step)


TEMPLATES = {
    "nested ranges": (NESTED.replace("BODY", "{{ messages[0].content }}"), STEPS),
    "one huge range": ("{% for a in range(10**9) %}{% endfor %}", "(100000)"),
    "endless recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself without end"),
    "forking recursion": ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}", STEPS),
    "doubling recursion": ("{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('x') }}", CHARACTERS),
    "a growing string": (growing("''", "n.a ~ messages[0].content"), STEPS),
    "a growing list": (growing("[]", "n.a + [b]"), STEPS),
    "a doubled string": (growing("'x'", "n.a ~ n.a"), CHARACTERS),
    "a doubled list": (growing("[1]", "n.a + n.a"), CHARACTERS),
    "a huge product": ("{{ 'x' * 10**10 }}", CHARACTERS),
}

Case = tuple[str, list[object], str]
"""A name, the command line, and what its message must hold."""


def cases(folder: Path, tokenizer: Path, out: Path) -> Iterator[Case]:
    def written(name: str, data: bytes) -> Path:
        with pa.output_stream(folder / name) as stream:  # It compresses if the name says so.
            stream.write(data)
        return folder / name

    tokenize = ["tokenize", "--tokenizer", tokenizer, "--out", out]
    skip = [*tokenize, "--on-error", "skip"]
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 1000, pa.int32()), ["x" * 100_000_000])
    repeated = folder / "repeated.parquet"
    pq.write_table(pa.table({"text": column}), repeated, compression="zstd", store_schema=False)
    yield "Parquet that repeats 100 MB", [*tokenize, repeated], "--max-row-bytes"
    yield "Parquet that repeats 100 MB, skipping", [*skip, repeated], "--max-row-bytes"
    for kind in ("jsonl", "txt"):
        blank = written(f"blank.{kind}.zst", b"\n" * 200_000_000)
        yield f"200 MB of newlines in .{kind}.zst", [*tokenize, blank], "has no rows"

    source = {"name": "web", "path": str(EXAMPLES / "web.jsonl"), "num_samples": 1e15}
    config = written("mix.json", json.dumps({"tokenizer": str(tokenizer), "sources": [source]}).encode())
    yield "num_samples", ["mix", config, "--out", out], "this machine's memory, which allows"
    web = folder / "web"
    measure(*MIXPREP, "tokenize", EXAMPLES / "web.jsonl", "--tokenizer", tokenizer, "--out", web)
    index = ["index", web, "--batch-size", 8]
    measure(*MIXPREP, *index)
    yield "index --epochs", [*index, "--overwrite", "--epochs", BILLION], "The limit is 100,000"
    yield "index --world-size", [*index, "--overwrite", "--world-size", BILLION], "65,536"
    yield "inspect --world-size", ["inspect", web, "--step", 1, "--world-size", BILLION], "65,536"
    yield "visualize --world-size", ["visualize", web, "--out", out, "--world-size", BILLION], "65,536"
    yield "--query-length", [*tokenize, EXAMPLES / "posts.jsonl", "--query-length", BILLION], "131,072"

    for name, (template, limit) in TEMPLATES.items():
        file = written("template.jinja", template.encode())
        yield f"a template with {name}", [*tokenize, EXAMPLES / "chats.jsonl", "--chat-template", file], limit

    for name, line in {"broken JSON": b'{"text": oops}\n', "a number for text": b'{"text": 12345}\n'}.items():
        yield f"20M rows of {name}", [*skip, written("bad.jsonl", line * 20_000_000)], "--max-errors"


def is_refused(name: str, command: list[object], limit: str) -> bool:
    run = measure(*MIXPREP, *command, statuses=(1, 2))
    # The parser wraps its messages in a box.
    message = " ".join(re.sub("[─-╿]", " ", run.err).split())
    print(f"\n{name}: {message[:250]}")
    if limit not in message:
        print(f"  MISSED: the message lacks {limit!r}")
    quick = verdict(f"  seconds ({run.cpu_seconds:.2f} of CPU)", run.seconds, at_most=MOST_SECONDS)
    small = verdict("  peak GB", run.peak / 1e9, at_most=MOST_GB)
    return limit in message and quick and small


def parquet_is_as_small_as_json_lines(folder: Path, tokenizer: Path) -> bool:
    text = " ".join(json.loads(line)["text"] for line in prose().splitlines())
    texts = [text[150_000 * row :][:2_000_000] for row in range(256)]
    pq.write_table(pa.table({"text": texts}), folder / "large.parquet")
    with (folder / "large.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    print("\n256 rows of 2 MB, in one row group")
    peaks, tokens = {}, set()
    for kind in ("jsonl", "parquet"):
        options = ["--tokenizer", tokenizer, "--out", folder / kind, "--workers", 2, "--json"]
        run = measure(*MIXPREP, "tokenize", folder / f"large.{kind}", *options)
        print(f"  {kind}: {run}, {run.cpu_seconds:.2f} s of CPU")
        peaks[kind] = run.peak
        tokens.add(json.loads(run.out)["splits"]["train"]["tokens"])
    print(f"  tokens: {'the same' if len(tokens) == 1 else 'DIFFERENT'}")
    met = verdict("  times the memory of JSON Lines", peaks["parquet"] / peaks["jsonl"], at_most=1.25)
    return met and len(tokens) == 1


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(machine())
    met = []
    with scratch_folder() as folder:
        tokenizer, out = warm_tokenizer("gpt2", folder), folder / "out"
        for case in cases(folder, tokenizer, out):
            met.append(is_refused(*case))
            shutil.rmtree(out, ignore_errors=True)
        met.append(parquet_is_as_small_as_json_lines(folder, tokenizer))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
