"""Streaming a mixture from a real S3 server on loopback: the first batch, a small cache, and speed.

The baseline is Mosaic's StreamingDataset on the same rows, in the same order and in shards of the same size.
Both give padded ids and labels in one process, from a cold cache, and are timed from opening the dataset.
Mosaic pins older libraries, so give --mosaic the Python of an environment that has mosaicml-streaming and
pyarrow. Without it, the baseline is a plain download followed by a local read.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from harness import ROOT, machine, verdict
from made_up import make_source

import mixprep
from mixprep.mixing import writing

sys.path.append(str(ROOT))
from tests.loopback import S3_SETTINGS, S3Server, loopback

URL, MOSAIC_URL, MEAN_LENGTH = "s3://data/mix", "s3://data/mds", 512

OURS = """
import itertools, json, sys, time, s3fs, xxhash
from mixprep import Reader
from mixprep.storage.folder import Folder
path, options, steps, check, download_to = json.loads(sys.argv[1])
sizes, copy_to, read_range, read = [], Folder.copy_to, Folder.read_range, Folder.read
def counted(data):
    sizes.append(len(data or b""))
    return data
Folder.copy_to = lambda folder, name, to: (copy_to(folder, name, to), sizes.append(to.stat().st_size))
Folder.read_range = lambda *arguments: counted(read_range(*arguments))
Folder.read = lambda *arguments: counted(read(*arguments))
started, tokens, digest = time.perf_counter(), 0, xxhash.xxh3_64()
if download_to:
    s3fs.S3FileSystem().get(path, download_to, recursive=True)
for batch in itertools.islice(Reader(download_to or path, **options), steps):
    tokens += int(batch["lengths"].sum())
    if check:
        digest.update(batch["input_ids"])
seconds = time.perf_counter() - started
print(json.dumps({"seconds": seconds, "tokens": tokens, "fetched": sum(sizes), "digest": digest.hexdigest()}))
"""

MOSAIC_WRITE = """
import pathlib, sys, pyarrow as pa
from streaming import MDSWriter
columns = {"input_ids": "ndarray:uint16"}
with MDSWriter(out=sys.argv[2], columns=columns, size_limit=int(sys.argv[3])) as writer:
    for shard in sorted(pathlib.Path(sys.argv[1]).glob("train/*.arrow")):
        column = pa.ipc.open_stream(shard).read_next_batch()["input_ids"]
        values, offsets = column.values.to_numpy(), column.offsets.to_pylist()
        for start, stop in zip(offsets, offsets[1:]):
            writer.write({"input_ids": values[start:stop]})
"""

MOSAIC_READ = """
import json, sys, time, boto3, numpy as np
from streaming import StreamingDataset
from torch.utils.data import DataLoader
def collate(samples):
    rows = [sample["input_ids"] for sample in samples]
    lengths = np.array([len(row) for row in rows])
    ids = np.zeros((len(rows), lengths.max()), np.int64)
    for number, row in enumerate(rows):
        ids[number, : len(row)] = row
    mask = np.arange(ids.shape[1]) < lengths[:, None]
    labels = np.where(mask, ids, -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": mask.astype(np.int64), "lengths": lengths}
started, size = time.perf_counter(), int(sys.argv[3])
# Its threads compete with the loop until they have passed every sample, so it is fastest when they may run
# ahead without limit. By default they stay within eight batches. On two cores, loader workers add nothing.
dataset = StreamingDataset(remote=sys.argv[1], local=sys.argv[2], batch_size=size, predownload=10**9)
tokens = sum(int(batch["lengths"].sum()) for batch in DataLoader(dataset, size, collate_fn=collate))
print(json.dumps({"seconds": time.perf_counter() - started, "tokens": tokens}))
"""


def disk_used(folder: Path) -> int:
    size = 0
    with suppress(FileNotFoundError):
        for path in list(folder.rglob("*")):
            with suppress(FileNotFoundError):
                size += path.stat().st_size if path.is_file() else 0
    return size


def build(folder: Path, size: int, batch_size: int) -> tuple[Path, int]:
    """A mixture of about `size` bytes with an index, and its steps."""
    sources = [folder / "web", folder / "code"]
    for source in sources:
        make_source(source, size // (2 * (2 * MEAN_LENGTH + 40)), MEAN_LENGTH)
    index = {"batch_size": batch_size, "tail": "keep"}
    mixprep.mix({"sources": [{"path": str(source)} for source in sources], "index": index}, folder / "mix")
    for source in sources:
        shutil.rmtree(source)
    return folder / "mix", mixprep.Reader(folder / "mix").steps


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000, help="a smaller mixture gets smaller shards")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--mosaic", metavar="PYTHON")
    options = parser.parse_args()
    writing.SHARD_BYTES = int(writing.SHARD_BYTES * min(options.megabytes / 2000, 1))
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = Path(scratch), Path(scratch, "cache")
        local, steps = build(folder, options.megabytes * 10**6, options.batch_size)
        size = disk_used(local)
        print(f"{machine()}; {size / 1e6:,.0f} MB, {steps:,} steps of {options.batch_size} rows", flush=True)
        endpoint = {"S3_ENDPOINT_URL": S3_SETTINGS["AWS_ENDPOINT_URL"]}
        with loopback(MIXPREP_CACHE=str(cache), **S3_SETTINGS, **endpoint) as network:
            (folder / "s3").mkdir()
            server = S3Server(network, folder / "s3")
            server(f"fs.put('{local}', '{URL}', recursive=True, batch_size=4)")

            def read(path, steps=None, *, check=False, download_to=None, **keywords) -> dict:
                """A Reader's figures from a cold cache. With `check`, also the cache's largest size."""
                shutil.rmtree(cache, ignore_errors=True)
                words = json.dumps([str(path), keywords, steps, check, download_to])
                child, peak = network.start(sys.executable, "-c", OURS, words, stdout=subprocess.PIPE), 0
                while check and child.poll() is None:
                    peak = max(peak, disk_used(cache))
                    time.sleep(0.02)
                return json.loads(child.communicate()[0]) | {"peak": peak}

            met = []
            for step in (1, steps * 9 // 10):
                first = read(URL, 1, start_step=step)
                what = f"percent fetched before the batch of step {step:,} came, in {first['seconds']:.1f} s"
                met.append(verdict(what, 100 * first["fetched"] / size, at_most=5))

            small, expected = read(URL, check=True, cache_limit=size // 10), read(local, check=True)
            print(f"with a tenth as cache_limit, the same batches: {small['digest'] == expected['digest']}")
            met.append(small["digest"] == expected["digest"])
            met.append(verdict("the cache's peak over its limit", small["peak"] / (size // 10), at_most=1))
            met.append(verdict("bytes fetched over the dataset's", small["fetched"] / size, at_most=1.2))

            ours = read(URL)
            if options.mosaic:
                network.run(options.mosaic, "-c", MOSAIC_WRITE, local, folder / "mds", writing.SHARD_BYTES)
                server(f"fs.put('{folder}/mds', '{MOSAIC_URL}', recursive=True, batch_size=4)")
                words = [MOSAIC_URL, folder / "mosaic", options.batch_size]
                name, theirs = (
                    "Mosaic",
                    json.loads(network.run(options.mosaic, "-c", MOSAIC_READ, *words).stdout),
                )
            else:
                name, theirs = "a download and a local read", read(URL, download_to=str(folder / "copy"))
            for label, found in {"Reader": ours, name: theirs}.items():
                rate = found["tokens"] / found["seconds"] / 1e6
                print(
                    f"{label}: {found['tokens']:,} tokens in {found['seconds']:.1f} s, {rate:.1f}M a second"
                )
            ratio = ours["tokens"] / ours["seconds"] / (theirs["tokens"] / theirs["seconds"])
            met.append(verdict(f"times the speed of {name}", ratio, at_least=2))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
