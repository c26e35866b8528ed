"""`expand_by` with many values, against the same file as one source, as whole processes.

python benchmarks/mix_expand.py [--values 100] [--megabytes 52]
"""

import json
import random
import sys

from harness import machine, prose, scratch_folder, warm_tokenizer
from many_sources import compare, make_parser


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--values", type=int, default=100)
    parser.add_argument("--megabytes", type=int, default=52, help="of prose; 52 at most")
    arguments = parser.parse_args()
    print(f"{arguments.values} values in {arguments.megabytes} MB, {arguments.tokenizer}; {machine()}")
    with scratch_folder() as folder:
        tokenizer = warm_tokenizer(arguments.tokenizer, folder)
        lines, choice = prose()[: arguments.megabytes * 10**6].splitlines()[:-1], random.Random(0)
        with (folder / "web.jsonl").open("w") as file:
            for line in lines:
                row = {"text": json.loads(line)["text"], "lang": f"l{choice.randrange(arguments.values)}"}
                print(json.dumps(row, ensure_ascii=False), file=file)
        for name, keys in {"one": {}, "many": {"expand_by": "lang"}}.items():
            source = {"path": "web.jsonl"} | keys
            config = {"tokenizer": str(tokenizer), "unit": "tokens", "sources": [source]}
            (folder / f"{name}.json").write_text(json.dumps(config))
        return compare(folder / "one.json", folder / "many.json", folder / "out", arguments.turns)


if __name__ == "__main__":
    sys.exit(main())
