"""`mixprep diff` of two large mixtures, against building one of them unmaterialized, as whole processes.

python benchmarks/diff.py [--rows 10_000_000]
"""

import argparse
import json
import sys

from harness import MIXPREP, in_turns, machine, measure, scratch_folder, verdict
from made_up import make_source

SIZES = {"web": 0.6, "code": 0.3, "math": 0.1}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    print(machine())
    with scratch_folder() as folder:
        for source, size in SIZES.items():
            make_source(folder / source, round(1.2 * rows * size), 4)
        sources = [{"path": source, "weight": size} for source, size in SIZES.items()]
        config = {"materialize": False, "unit": "rows", "total": rows, "sources": sources}
        (folder / "mix.json").write_text(json.dumps(config))
        mix = [*MIXPREP, "mix", folder / "mix.json", "--out"]
        measure(*mix, folder / "old")
        measure(*mix, folder / "new", "--set", "seed=1", "sources.web.weight=0.55")
        commands = [[*mix, folder / "out"], [*MIXPREP, "diff", folder / "old", folder / "new", "--json"]]
        built, compared = in_turns(commands, folder / "out", turns=3)
    result = json.loads(compared.out)
    print(f"mix: {built}\ndiff: {compared}; {result['kept']:,} rows kept, {result['added']:,} added")
    return not verdict("times the time of mixing", compared.seconds / built.seconds, at_most=1)


if __name__ == "__main__":
    sys.exit(main())
