"""`expand_by` with many values, against the same file as one source, as whole processes.

python benchmarks/mix_expand.py [--values 100] [--megabytes 52]
"""

import argparse
import json
import random
import sys

from harness import MIXPREP, TOKENIZERS, in_turns, machine, prose, scratch_folder, verdict, warm_tokenizer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=100)
    parser.add_argument("--megabytes", type=int, default=52, help="of prose; 52 at most")
    parser.add_argument("--tokenizer", choices=TOKENIZERS, default="llama3")
    parser.add_argument("--turns", type=int, default=5, help="how often each side runs")
    arguments = parser.parse_args()
    print(f"{arguments.values} values in {arguments.megabytes} MB, {arguments.tokenizer}; {machine()}")
    with scratch_folder() as folder:
        tokenizer, out = warm_tokenizer(arguments.tokenizer, folder), folder / "out"
        lines, choice = prose()[: arguments.megabytes * 10**6].splitlines()[:-1], random.Random(0)
        with (folder / "web.jsonl").open("w") as file:
            for line in lines:
                row = {"text": json.loads(line)["text"], "lang": f"l{choice.randrange(arguments.values)}"}
                print(json.dumps(row, ensure_ascii=False), file=file)
        commands = []
        for name, keys in {"one": {}, "many": {"expand_by": "lang"}}.items():
            config = {
                "tokenizer": str(tokenizer),
                "unit": "tokens",
                "sources": [{"path": "web.jsonl"} | keys],
            }
            (folder / f"{name}.json").write_text(json.dumps(config))
            # The sources' cache lies in `out`, so each run tokenizes the file again.
            places = ["--out", out / "mixture", "--cache-dir", out / "sources"]
            commands.append([*MIXPREP, "mix", folder / f"{name}.json", *places, "--json"])
        one, many = in_turns(commands, out, arguments.turns)
    results = [json.loads(run.out) for run in (one, many)]
    print(f"as one source: {one}\nas {len(results[1]['mixture']['sources'])} sources: {many}")
    same = results[0]["splits"]["train"]["tokens"] == results[1]["splits"]["train"]["tokens"]
    print(f"tokens: {'the same' if same else 'DIFFERENT'}")
    met = verdict("times the time of one source", many.seconds / one.seconds, at_most=1.5)
    return 0 if met and same else 1


if __name__ == "__main__":
    sys.exit(main())
