"""Checking that many input files in a store are unchanged, with 20 ms added to each request.

It mixes the files once, with no delay, and then times the same command, which finds its output up to date.
The baseline is one request for each file, one after another.

python benchmarks/many_files.py [--files 10_000]
"""

import argparse
import json
import sys

from harness import machine, verdict
from in_store import store

DELAY = 0.02


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    files, met = parser.parse_args().files, []
    print(machine(), flush=True)
    with store() as where:
        rows = "{f'data/web/{n:06}.jsonl': b'{\"text\": \"Document %d.\"}\\n' % n for n in range(FILES)}"
        where.server(f"fs.pipe({rows.replace('FILES', str(files))}, batch_size=8)")
        config, node = where.folder / "mix.json", where.folder / "node"
        words = ["mix", config, "--out", "s3://data/mix", "--json"]
        config.write_text(json.dumps({"sources": ["s3://data/web"]}))
        print(f"the first run, on {files:,} files: {where.mixprep(*words, machine=node)}", flush=True)
        again = where.mixprep(*words, machine=node, delay=DELAY)
        print(f"again: {again}")
        met.append(not json.loads(again.out)["changed"])
    met.append(
        verdict("share of the time of a request for each", again.seconds / (files * DELAY), at_most=0.1)
    )
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
