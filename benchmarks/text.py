"""`mixprep tokenize` on plain text, against bare scripts that only encode, and against datatrove."""

import argparse
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import (
    DATA,
    MIXPREP,
    TOKENIZERS,
    Measure,
    in_turns,
    machine,
    measure,
    prose,
    scratch_folder,
    verdict,
    warm_tokenizer,
)

# Each gets the input, the output folder and a tokenizer.json. The first two write the ids end to end, with no
# EOS, no borders and no check.
BASELINES = {
    "gigatoken": """
import sys, awkward, gigatoken
source, out, tokenizer = sys.argv[1:]
ids = gigatoken.Tokenizer(tokenizer).encode_files(gigatoken.JsonlFileSource([source], field="text"))
awkward.to_numpy(awkward.flatten(ids)).tofile(out + "/ids.bin")
""",
    "tokenizers": """
import array, json, sys, tokenizers
source, out, tokenizer = sys.argv[1:]
texts = [json.loads(line)["text"] for line in open(source)]
rows = tokenizers.Tokenizer.from_file(tokenizer).encode_batch(texts)
array.array("I", [number for row in rows for number in row.ids]).tofile(open(out + "/ids.bin", "wb"))
""",
    "datatrove": """
import os, sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
source, out, tokenizer = sys.argv[1:]
reader = JsonlReader(os.path.dirname(source), glob_pattern=os.path.basename(source))
writer = DocumentTokenizer(out + "/ids", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
LocalPipelineExecutor([reader, writer], logging_dir=out + "/logs").run()
""",
}


WITH_THREADS = """
import sys, threading, mixprep
threading.Thread(target=threading.Event().wait, daemon=True).start()
source, out, tokenizer = sys.argv[1:]
mixprep.tokenize(source, out, mixprep.TokenizeOptions(tokenizer=tokenizer))
"""


@dataclass(frozen=True)
class Row:
    title: str
    tokenizers: tuple[str, ...]
    baseline: str
    most_times: float | None = None
    """The target: mixprep's time over the baseline's."""
    most_gigabytes: float | None = None


ROWS = {
    "large": Row("the prose ten times", ("llama3", "qwen3"), "gigatoken", 1.15, 1),
    "once": Row("the prose once", ("llama3", "qwen3", "mistral"), "gigatoken", 1.4),
    "tiny": Row("20 rows", ("llama3", "qwen3"), "tokenizers", 2),
    "languages": Row("ten languages", ("llama3",), "gigatoken"),
    "datatrove": Row("the prose ten times", ("gpt2",), "datatrove", 1 / 20),
}


def data_for(row: str) -> bytes:
    if row == "languages":
        return (DATA / "xquad_text.jsonl").read_bytes()
    if row == "tiny":
        return b"".join(prose().splitlines(keepends=True)[:20])
    return prose() * (1 if row == "once" else 10)


def ours(source: Path, tokenizer: Path | str) -> list[object]:
    return [
        *MIXPREP,
        "tokenize",
        source,
        "--out",
        source.with_name("out"),
        "--tokenizer",
        tokenizer,
        "--json",
    ]


def compare(row: Row, name: str, source: Path, turns: int) -> bool:
    tokenizer, out = warm_tokenizer(name, source.parent), source.with_name("out")
    baseline = [sys.executable, "-c", BASELINES[row.baseline], source, out, tokenizer / "tokenizer.json"]
    mine, theirs = in_turns(
        [ours(source, tokenizer), baseline], out, 1 if row.baseline == "datatrove" else turns
    )
    result = json.loads(mine.out)
    megabytes, tokens = source.stat().st_size / 1e6, result["splits"]["train"]["tokens"]
    print(f"{row.title}, {name}: {megabytes:,.1f} MB, {tokens:,} tokens")
    print(f"  mixprep, {result['encoder']} encoder: {mine}\n  {row.baseline}: {theirs}")
    ratio = mine.seconds / theirs.seconds
    met = verdict(f"  times {row.baseline}'s time", ratio, at_most=row.most_times)
    if row.most_gigabytes:
        met &= verdict("  GB for all processes", mine.peak / 1e9, at_most=row.most_gigabytes)
    return met


def by_name(source: Path, name: str, turns: int) -> bool:
    """A tokenizer's name on the Hub, and a caller that has threads, must cost little more than a folder."""
    tokenizer, out = warm_tokenizer(name, source.parent), source.with_name("out")
    source.write_bytes(prose() * 10)
    from_python = [sys.executable, "-c", WITH_THREADS, source, out, TOKENIZERS[name]]
    folder, *others = in_turns(
        [ours(source, tokenizer), ours(source, TOKENIZERS[name]), from_python], out, turns
    )
    print(f"the prose ten times, {name}\n  by folder: {folder}")
    met = []
    for caller, run in zip(("the shell", "Python with threads"), others, strict=True):
        print(f"  by name, from {caller}: {run}")
        met.append(verdict("  times the time", run.seconds / folder.seconds, at_most=1.1))
    return all(met)


def growth(source: Path, name: str) -> bool:
    """Ten times the input may take ten times as long, and no more memory."""
    tokenizer, text = warm_tokenizer(name, source.parent), prose()
    runs: list[Measure] = []
    for times in (10, 100):
        with source.open("wb") as file:
            file.writelines([text] * times)
        shutil.rmtree(source.with_name("out"), ignore_errors=True)
        runs.append(measure(*ours(source, tokenizer)))
        print(f"the prose {times} times, {name}: {runs[-1]}")
    small, large = runs
    linear = verdict("  growth of the time", large.seconds / small.seconds, at_most=11)
    return verdict("  growth of the memory", large.peak / small.peak, at_most=1.2) and linear


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=[*ROWS, "name", "growth"], default=["large", "once", "tiny", "name"]
    )
    parser.add_argument("--tokenizers", nargs="+", choices=TOKENIZERS, help="default: those of each row")
    parser.add_argument("--turns", type=int, default=5, help="how often each side runs")
    arguments, met = parser.parse_args(), []
    print(machine())
    with scratch_folder() as folder:
        source = folder / "text.jsonl"
        for key in arguments.rows:
            if key == "name":
                met += [by_name(source, name, arguments.turns) for name in arguments.tokenizers or ["gpt2"]]
                continue
            if key == "growth":
                met += [growth(source, name) for name in arguments.tokenizers or ["llama3"]]
                continue
            source.write_bytes(data_for(key))
            names = arguments.tokenizers or ROWS[key].tokenizers
            met += [compare(ROWS[key], name, source, arguments.turns) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
