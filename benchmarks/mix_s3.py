"""Mixing prepared sources in SeaweedFS to a URL there: bytes, requests, disk, memory and time.

It runs at a tenth of the size and at the whole. The baseline is a build in which the machine fetches all
sources first, as in release 9a7a420. Rows have 1,000 tokens on average, of two bytes each. The mixture has
a holdout and an index. The full size needs about 16 GB of disk.

With T bytes in S source shards, and O shards of output, a build may make this many requests,
apart from renewing its lock:

    4 S + 6 O + 4 T / 16 MiB + 6 B + (1 + B)² + 300

B = T / max(64 MiB, sqrt(T * 512 KiB)) is the number of bundles, and of tasks in the second pass, each of
which reads a piece of every bundle. Each 16 MiB of a bundle is a file that is written, checked and removed,
and that cuts one piece in two. The square is about T / 512 KiB at most, so all terms are linear.

python benchmarks/mix_s3.py [--megabytes 2000] [--workers 2] [--baseline CHECKOUT]
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, machine, verdict
from in_store import Store, Usage, store

RELEASE = "9a7a420"
SHARES = {"web": 0.6, "code": 0.3, "math": 0.1}
MEAN_LENGTH = 1000
MIB = 1 << 20


def allowed_requests(size: float, source_shards: float, shards: float) -> float:
    bundles = size / max(64 * MIB, (size * MIB / 2) ** 0.5)
    return 4 * source_shards + 6 * shards + 4 * size / (16 * MIB) + 6 * bundles + (1 + bundles) ** 2 + 300


def upload_sources(where: Store, megabytes: int, url: str, tree: Path = ROOT) -> tuple[Path, int, int]:
    """The config, and the bytes and the number of the sources' shards, which `tree` writes in its format."""
    folder = where.folder / "sources"
    rows = {name: int(share * megabytes * 1e6 / (2 * MEAN_LENGTH + 32)) for name, share in SHARES.items()}
    calls = [f"make_source(Path('{folder / name}'), {count}, {MEAN_LENGTH})" for name, count in rows.items()]
    code = "; ".join(["from made_up import Path, make_source", *calls])
    subprocess.run(
        ["env", f"PYTHONPATH={tree}", sys.executable, "-c", code], cwd=tree / "benchmarks", check=True
    )
    sizes = [path.stat().st_size for path in folder.glob("*/train/*.arrow")]
    where.upload(folder, url)
    shutil.rmtree(folder)
    sources = [{"name": name, "path": f"{url}/{name}"} for name in SHARES]
    config = {"sources": sources, "unit": "tokens", "holdout_rows": 100, "index": {"batch_size": 512}}
    (path := where.folder / "mix.json").write_text(json.dumps(config))
    return path, sum(sizes), len(sizes)


def release_in(folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.run(
        ["git", "archive", RELEASE, "mixprep", "benchmarks"], cwd=ROOT, check=True, capture_output=True
    )
    subprocess.run(["tar", "-x"], cwd=folder, check=True, input=archive.stdout)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--baseline", type=Path, help=f"a checkout; default: git archive of {RELEASE}")
    options, met, builds = parser.parse_args(), [], []
    print(machine(), flush=True)
    with store() as where:
        baseline = options.baseline.resolve() if options.baseline else release_in(where.folder / "release")

        def mix(label: str, config: Path, *words: object, tree: Path = ROOT) -> Usage:
            """On a machine that has nothing in its cache."""
            node, workers = where.folder / "node", ["--workers", options.workers]
            usage = where.mixprep("mix", config, *words, *workers, "--json", machine=node, tree=tree)
            shutil.rmtree(node)
            print(f"  {label}: {usage}", flush=True)
            return usage

        for megabytes in (options.megabytes // 10, options.megabytes):
            config, size, source_shards = upload_sources(where, megabytes, f"s3://data/{megabytes}/sources")
            print(f"{size / 1e6:,.0f} MB in {source_shards:,} shards", flush=True)
            builds.append(build := mix("build", config, "--out", out := f"s3://data/{megabytes}/mix"))
            files = where.server(f"print(*fs.find('{out}'))").split()
            assert not [name for name in files if ".mixprep-partial" in name]
            allowed = allowed_requests(size, source_shards, sum("/data-" in name for name in files))
            requests = build.requests.total() - build.requests["lock"]
            met.append(verdict("requests over the formula's", requests / allowed, at_most=1))
        dry = mix("dry run", config, "--dry-run")
        config, _, _ = upload_sources(where, options.megabytes, "s3://data/baseline/sources", baseline)
        old = mix("baseline", config, "--out", "s3://data/baseline/mix", tree=baseline)
    small = builds[0]
    met += [
        verdict("percent read by a dry run", 100 * dry.read / size, at_most=5),
        verdict("percent read by a build's driver", 100 * build.read_by_driver / size, at_most=5),
        verdict("times the sources that all processes read", build.read / size, at_most=2.5),
        verdict("percent of the sources on the machine's disk", 100 * build.disk / size, at_most=25),
        verdict("times the baseline's time", build.seconds / old.seconds, at_most=2),
        verdict("at ten times the corpus, times the bytes read", build.read / small.read, at_most=10.5),
        verdict("and times a worker's memory", build.worker_memory / small.worker_memory, at_most=1.1),
    ]
    print(
        f"by the formula, 4 TB in shards of 16 MB take {allowed_requests(4e12, 250e3, 120e3):,.0f} requests"
    )
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
