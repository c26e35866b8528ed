"""The cost of choosing rows, as whole processes with an empty cache for the filters and the sources.

- datatrove: `dedup: near` and `decontaminate` on the prose, from JSON Lines to a written mixture, against
  datatrove on the same cores. Its time grows in proportion to the text, so by default it gets two slices,
  and its rate is the extra text over the extra time. That leaves out its start-up, and so flatters it.
- where: a `where` on a number that every row passes, against tokenizing without it.
- options: `order_by`, and `dedup` with its search for conversations that start another, on chats made of the
  prose, against tokenizing and mixing them without. And `repetition` in a `where`, at ten times the text.
- growth: both filters on ten times the rows, of which a tenth are near-duplicates. Below about 400,000
  rows the workers' buffers are not full yet, and filling them would count as memory for each row.

python benchmarks/selecting.py [--only datatrove where options growth] [--datatrove-python PATH]
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import timeit
from itertools import pairwise
from pathlib import Path

import numpy as np
from harness import DATA, MIXPREP, TOKENIZERS, Measure, in_turns, machine, measure, prose, verdict

from mixprep.filtering.repetition import repetition_of
from mixprep.ragged import Ragged

GPT2 = "openai-community/gpt2"
ITEMS = DATA / "gsm8k_test.jsonl"
FILTERS = {"near": {"dedup": "near"}, "decontaminate": {"decontaminate": [{"path": str(ITEMS)}]}}


def mix(folder: Path, source: Path, keys: dict[str, object]) -> Measure:
    (folder / "mix.json").write_text(json.dumps({"sources": [{"path": str(source)}], **keys}))
    for name in ("mixed", "cache"):
        shutil.rmtree(folder / name, ignore_errors=True)
    places = "--out", folder / "mixed", "--cache-dir", folder / "cache"
    return measure(*MIXPREP, "mix", folder / "mix.json", *places, "--json")


def datatrove(
    folder: Path, python: str, job: str, lines: list[bytes], megabytes: float
) -> tuple[float, float]:
    """The megabytes that it was given, from all over the prose, and its seconds."""
    workers, chosen = os.cpu_count() or 1, lines[:: max(round(sum(map(len, lines)) / 1e6 / megabytes), 1)]
    for name in ("slice", "out"):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / "slice").mkdir()
    for worker in range(workers):
        (folder / "slice" / f"{worker}.jsonl").write_bytes(b"".join(chosen[worker::workers]))
    script = Path(__file__).with_name("select_datatrove.py")
    run = measure(python, script, job, folder / "slice", folder / "out", workers, ITEMS)
    return sum(map(len, chosen)) / 1e6, run.seconds


def against_datatrove(folder: Path, options: argparse.Namespace) -> bool:
    lines, file, met = prose().splitlines(keepends=True), folder / "prose.jsonl", True
    file.write_bytes(b"".join(lines))
    megabytes = file.stat().st_size / 1e6
    for job, keys in FILTERS.items():
        small, large = (
            datatrove(folder, options.datatrove_python, job, lines, size)
            for size in (options.slice_mb / 8, options.slice_mb)
        )
        baseline = (large[0] - small[0]) / (large[1] - small[1])
        slices = " and ".join(f"{size:.1f} MB in {seconds:.1f} s" for size, seconds in (small, large))
        print(f"{job}, datatrove: {slices}: {baseline:.2f} MB/s", flush=True)
        run = mix(folder, file, keys)
        print(f"{job}, mixprep: {megabytes:.0f} MB in {run}")
        met &= verdict(f"{job}, times datatrove's rate", megabytes / run.seconds / baseline, at_least=30)
        print(f"{job}, mixprep, tokenizing too: {mix(folder, file, keys | {'tokenizer': GPT2})}")
    return met


def where_cost(folder: Path, options: argparse.Namespace) -> bool:
    lines = [b'{"score": %d, ' % (4 + n % 2) + line[1:] for n, line in enumerate(prose().splitlines(True))]
    file, out = folder / "scored.jsonl", folder / "tokenized"
    file.write_bytes(b"".join(lines) * options.copies)
    command = [*MIXPREP, "tokenize", file, "--out", out / "rows", "--tokenizer", GPT2]
    plain, filtered = in_turns([command, [*command, "--where", "score >= 4"]], out)
    print(f"tokenize {file.stat().st_size / 1e6:.0f} MB: {plain}\nwith --where: {filtered}")
    return verdict("time with a where, as a multiple", filtered.seconds / plain.seconds, at_most=1.25)


def write_calls(file: Path, copies: int, turn_characters: int = 800) -> None:
    """A log of API calls, with a score: each dialogue after its first answer, and after its second."""
    text = " ".join(json.loads(line)["text"] for line in prose().splitlines())
    with file.open("w") as out:
        for copy in range(copies):
            for start in range(copy, len(text) - 4 * turn_characters, 4 * turn_characters):
                cuts = [start + n * turn_characters for n in range(5)]
                turns = [
                    {"role": role, "content": text[first:last].strip()}
                    for role, (first, last) in zip(("user", "assistant") * 2, pairwise(cuts), strict=True)
                ]
                for count in (2, 4):
                    out.write(json.dumps({"messages": turns[:count], "score": start % 997}) + "\n")


def option_costs(folder: Path, options: argparse.Namespace) -> bool:
    file, chats, met = folder / "calls.jsonl", {"tokenizer": TOKENIZERS["smollm2"]}, True
    write_calls(file, max(options.copies // 2, 1))
    cases = [{}, {"order_by": "score DESC"}, {"dedup": True}]
    turns = [[mix(folder, file, chats | keys).seconds for keys in cases] for _ in range(5)]
    plain, *others = np.median(turns, axis=0)
    print(f"mix {file.stat().st_size / 1e6:.0f} MB of chats: {plain:.2f} s, as the median of {len(turns)}")
    for keys, seconds in zip(cases[1:], others, strict=True):
        met &= verdict(f"time with {keys}, as a multiple", seconds / plain, at_most=1.2)
    seconds = []
    for tokens in (1_000_000, 10_000_000):
        answer = np.random.default_rng(0).integers(0, 50_000, tokens // 4).astype(np.uint16)
        rows = Ragged.from_arrays([np.tile(answer, 4)])
        seconds.append(min(timeit.repeat(lambda rows=rows: repetition_of(rows), number=1, repeat=3)))
    growth = seconds[1] / seconds[0]
    return verdict("repetition of an answer ten times as long, as a multiple", growth, at_most=20) and met


def write_made_up_rows(file: Path, rows: int) -> None:
    """Rows of 40 words from the prose. Every tenth is the one before it with another last word."""
    words = np.array(sorted(set(json.loads(prose().splitlines()[0])["text"].split())))
    chance = np.random.default_rng(0)
    with file.open("w") as out:
        for start in range(0, rows, 10_000):
            drawn = chance.integers(0, len(words), (min(10_000, rows - start), 40))
            drawn[9::10, :-1] = drawn[8::10, :-1][: len(drawn) // 10]
            out.writelines(json.dumps({"text": " ".join(row)}) + "\n" for row in words[drawn].tolist())


def growth(folder: Path, options: argparse.Namespace) -> bool:
    runs = []
    for rows in (options.rows, 10 * options.rows):
        write_made_up_rows(folder / "rows.jsonl", rows)
        runs.append(mix(folder, folder / "rows.jsonl", FILTERS["near"] | FILTERS["decontaminate"]))
        dropped = json.loads(runs[-1].out)["mixture"]["sources"][0]["tally"]["dropped"]
        print(f"{rows:,} rows: {runs[-1]}; dropped {dropped}", flush=True)
    per_row = (runs[1].peak_unmapped - runs[0].peak_unmapped) / (9 * options.rows)
    in_time = verdict(
        "time at ten times the rows, as a multiple", runs[1].seconds / runs[0].seconds, at_most=12
    )
    return verdict("bytes of memory for each further row", per_row, at_most=100) and in_time


def main() -> None:
    parts = {"datatrove": against_datatrove, "where": where_cost, "options": option_costs, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--datatrove-python", default=sys.executable, help="a Python that has datatrove")
    parser.add_argument("--slice-mb", type=float, default=4, help="the larger of datatrove's two slices")
    parser.add_argument("--copies", type=int, default=10, help="of the prose; options takes half as many")
    parser.add_argument("--rows", type=int, default=400_000, help="the smaller size, for growth")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        met = [parts[part](Path(name), options) for part in options.only]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
