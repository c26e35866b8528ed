"""`mixprep tokenize` on plain text, against a bare gigatoken script and datatrove's DocumentTokenizer."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import DATA, MIXPREP, Measure, in_turns, machine, measure, prose, verdict

TOKENIZER = "openai-community/gpt2"


def gigatoken(source: Path, out: Path, tokenizer: Path) -> None:
    """Writes the ids end to end: no EOS, no borders, no check."""
    import awkward
    import gigatoken

    ids = gigatoken.Tokenizer(tokenizer).encode_files(gigatoken.JsonlFileSource([str(source)], field="text"))
    awkward.to_numpy(awkward.flatten(ids)).tofile(out / "ids.bin")


def datatrove(source: Path, out: Path, tokenizer: Path) -> None:
    """One task for one file, in which `tokenizers` uses every core. Shuffling is off."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(
        str(out / "ids"), str(tokenizer), eos_token="<|endoftext|>", shuffle_documents=False
    )
    reader = JsonlReader(str(source.parent), glob_pattern=source.name)
    LocalPipelineExecutor([reader, writer], logging_dir=str(out / "logs")).run()


BASELINES = {"gigatoken": gigatoken, "datatrove": datatrove}


def compare(title: str, source: Path, data: bytes, baselines: list[str]) -> dict[str, Measure]:
    source.write_bytes(data)
    out, tokenizer = source.with_name("out"), source.with_name("warm") / "tokenizer/tokenizer.json"
    commands = {"mixprep": [*MIXPREP, "tokenize", source, "--out", out, "--tokenizer", TOKENIZER, "--json"]}
    commands |= {n: [sys.executable, __file__, "--baseline", n, source, out, tokenizer] for n in baselines}
    slow = commands.pop("datatrove", None)
    found = dict(zip(commands, in_turns(list(commands.values()), out), strict=True))
    if slow:
        found["datatrove"] = measure(*slow)
    tokens = json.loads(found["mixprep"].out)["splits"]["train"]["tokens"]
    print(f"{title}: {len(data) / 1e6:,.0f} MB, {tokens:,} tokens")
    for name, run in found.items():
        print(f"  {name}: {run}; {run.seconds / found['mixprep'].seconds:.2f}x mixprep's time", flush=True)
    shutil.rmtree(out)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=10, help="how often the prose is repeated")
    parser.add_argument("--against", nargs="*", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--baseline", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline:
        BASELINES[arguments.baseline[0]](*map(Path, arguments.baseline[1:]))
        return 0
    with tempfile.TemporaryDirectory() as name:
        source, multilingual, text = Path(name) / "text.jsonl", DATA / "xquad_text.jsonl", prose()
        os.environ["MIXPREP_CACHE"] = str(Path(name) / "cache")
        first = measure(
            *MIXPREP, "tokenize", multilingual, "--out", Path(name) / "warm", "--tokenizer", TOKENIZER
        )
        print(f"{machine()}\nfirst use of the tokenizer, on the multilingual text: {first}")
        compare("ten languages", source, multilingual.read_bytes(), arguments.against)
        compare("the prose once", source, text, arguments.against)
        large = compare(
            f"the prose {arguments.times} times", source, text * arguments.times, arguments.against
        )
        huge = compare(f"the prose {arguments.times * 10} times", source, text * arguments.times * 10, [])
    ours = large["mixprep"]
    met = [
        verdict("GB for all processes", ours.peak / 1e9, at_most=1),
        verdict(
            "growth of the time at ten times the input", huge["mixprep"].seconds / ours.seconds, at_most=11
        ),
        verdict("growth of the memory at ten times the input", huge["mixprep"].peak / ours.peak, at_most=1.2),
    ]
    if "gigatoken" in large:
        met.append(verdict("times gigatoken's time", ours.seconds / large["gigatoken"].seconds, at_most=1.25))
    if "datatrove" in large:
        met.append(verdict("times datatrove's speed", large["datatrove"].seconds / ours.seconds, at_least=20))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
