"""`mixprep inspect` of a large raw file, against a small one, as whole processes.

python benchmarks/first_look.py [--bytes 5_000_000_000]
"""

import argparse
import sys

from harness import DATA, MIXPREP, in_turns, machine, scratch_folder, verdict

SMALL_BYTES = 5_000_000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=5_000_000_000)
    sizes, rows = (SMALL_BYTES, parser.parse_args().bytes), (DATA / "gsm8k_train.jsonl").read_bytes()
    print(machine())
    with scratch_folder() as folder:
        for size in sizes:
            with (folder / f"{size}.jsonl").open("wb") as file:
                file.writelines([rows] * max(round(size / len(rows)), 1))
        commands = [[*MIXPREP, "inspect", folder / f"{size}.jsonl"] for size in sizes]
        small, large = in_turns(commands, folder / "out")
    print(f"{sizes[0]:,} bytes: {small}\n{sizes[1]:,} bytes: {large}")
    print(f"CPU time: {small.cpu_seconds:.2f} s and {large.cpu_seconds:.2f} s")
    return not verdict("times the time of the small file", large.seconds / small.seconds, at_most=1.2)


if __name__ == "__main__":
    sys.exit(main())
