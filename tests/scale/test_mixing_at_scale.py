"""Mixing from and to a real S3 server: on two Ray nodes that lose workers, and with many input files."""

import json
import sys

import numpy as np

import mixprep
from mixprep.mixing import writing
from tests.factories import files_in, make_dataset

# A worker dies as it is about to commit a task, once in each pass. Every task is logged with its node.
DYING_WORKERS = """
import os, sys
from pathlib import Path
from mixprep.cli.main import run
from mixprep.mixing import bundles, writing
from mixprep.running import on_ray

writing.SHARD_BYTES, bundles.LEAST_TASK_BYTES, bundles.PIECE_BYTES = 200_000, 400_000, 1000
marks = Path(sys.argv[1])

def dying(key, job, item):
    from mixprep.running import on_ray
    from mixprep.storage.output import StagingDir

    node, which = os.environ["MIXPREP_CACHE"].rpartition("-")[2], type(item).__name__
    with (marks / "tasks").open("a") as log:
        log.write(f"{which} {node}\\n")
    if not (marks / which).exists():
        (marks / which).touch()
        StagingDir.commit = lambda *_: ((marks / which).write_text("killed"), os.kill(os.getpid(), 9))
    return on_ray._run(key, job, item)

on_ray._run = dying
run(sys.argv[2:])
"""


def test_two_nodes_that_lose_a_worker_in_each_pass_write_a_local_build_s_shards(
    cluster, s3, tmp_path, monkeypatch
):
    random = np.random.default_rng(0)
    for name, prompt in (("a", None), ("b", 3)):
        make_dataset(tmp_path / name, random.integers(5, 900, 2000), prompt=prompt, shard_rows=400)
        s3(f"fs.put('{tmp_path / name}', 'data/passes/{name}', recursive=True)")
    monkeypatch.setattr(writing, "SHARD_BYTES", 200_000)
    mixprep.mix({"sources": [str(tmp_path / name) for name in "ab"]}, tmp_path / "local")

    (config := tmp_path / "mix.json").write_text(
        json.dumps({"sources": [f"s3://data/passes/{n}" for n in "ab"]})
    )
    words = ["mix", config, "--out", "s3://data/passes/mix", "--executor", "ray"]
    cluster.run(sys.executable, "-c", DYING_WORKERS, tmp_path, *words)
    s3(f"fs.get('data/passes/mix', '{tmp_path}/fetched', recursive=True)")
    ours, local = (files_in(tmp_path / name) | {"mixprep.json": b""} for name in ("fetched", "local"))
    assert ours == local and len(local) > 20

    tasks = set((tmp_path / "tasks").read_text().splitlines())
    assert tasks == {f"{task} {node}" for task in ("_BundleTask", "_Range") for node in "01"}
    assert (tmp_path / "_BundleTask").read_text() == (tmp_path / "_Range").read_text() == "killed"


COUNTING_REQUESTS = """
import sys
from aiobotocore.client import AioBaseClient
from mixprep.cli.main import run

call = AioBaseClient._make_api_call

def counted(client, operation, parameters):
    print("request for", parameters.get("Key"), file=sys.stderr)
    return call(client, operation, parameters)

AioBaseClient._make_api_call = counted
run(sys.argv[1:])
"""


def test_a_listing_shows_which_inputs_are_unchanged(network, s3, tiny, tmp_path):
    s3("fs.pipe({f'data/many/{n:02}.jsonl': b'{\"text\": \"Row %d.\"}' % n for n in range(10, 40)})")

    def tokenize(place, out):
        words = ["tokenize", place, "--tokenizer", tiny, "--out", tmp_path / out, "--overwrite", "--json"]
        done = network.run(sys.executable, "-c", COUNTING_REQUESTS, *words)
        # The first twenty files show which recipe fits.
        asked = [n for n in range(30, 40) if f"request for many/{n}.jsonl" in done.stderr]
        return asked, json.loads(done.stdout)["splits"]["train"]["rows"]

    assert tokenize("s3://data/many", "first") == (list(range(30, 40)), 30)
    # Of the same size, and in another format.
    s3("fs.pipe('data/many/35.jsonl', b'[{\"text\": \"Row.\"}]\\n')")
    assert tokenize("s3://data/many/*.jsonl", "second") == ([35], 30)
