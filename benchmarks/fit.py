"""How well `mixprep fit` ranks the test runs that RegMix published, after fitting on its training runs.

python benchmarks/fit.py [FOLDER]
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DATA, MIXPREP, machine, measure, scratch_folder, verdict
from scipy.stats import spearmanr

SIZES = ("1m", "60m", "1B")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=DATA / "regmix", help="RegMix's `data`")
    data = parser.parse_args().folder
    print(machine())

    def table(name: str) -> pd.DataFrame:
        return pd.read_csv(data / f"{name}.csv", index_col=0)

    measured = [table(f"test_pile_loss_{size}").mean(axis=1) for size in SIZES]
    found: dict[int, list[tuple[float, float]]] = {}
    with scratch_folder() as folder:
        weights, losses, tests = (folder / f"{name}.csv" for name in ("weights", "losses", "tests"))
        pd.concat([table(f"test_mixture_{size}") for size in SIZES]).to_csv(tests, index=False)
        for runs, starts in ((32, range(0, 256, 64)), (64, range(0, 512, 64)), (512, [0])):
            for start in starts:
                table("train_mixture_1m")[start : start + runs].to_csv(weights)
                table("train_pile_loss_1m")[start : start + runs].to_csv(losses)
                took = measure(*MIXPREP, "fit", weights, losses, "--predict", tests, "--json")
                predicted = np.split(
                    json.loads(took.out)["predictions"], np.cumsum(list(map(len, measured)))[:-1]
                )
                ranks = [spearmanr(*pair)[0] for pair in zip(predicted, measured, strict=True)]
                shown = ", ".join(f"{size} {rank:.3f}" for size, rank in zip(SIZES, ranks, strict=True))
                print(f"  runs {start + 1} to {start + runs}: {shown}; {took.seconds:.1f} s", flush=True)
                found.setdefault(runs, []).append((ranks[0], took.seconds))
    ranks, seconds = zip(*found[64], strict=True)
    good = verdict("the worst block of 64, at 1M", min(ranks), at_least=0.95)
    sys.exit(not (verdict("its slowest fit, in seconds", max(seconds), at_most=60) and good))


if __name__ == "__main__":
    main()
