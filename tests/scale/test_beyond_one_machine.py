import gzip
import json
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from mixprep import Reader
from tests.factories import files_in, write_jsonl
from tests.inputs.writers import FORMATS
from tests.loopback import wait_until


def shards(path):
    return {name: data for name, data in files_in(path).items() if name.endswith(".arrow")}


def write_config(path, tokenizer, source, **more):
    sources = [{"name": "a", "path": str(source)}, {"name": "b", "path": str(source), "fraction": 0.5}]
    path.write_text(json.dumps({"tokenizer": str(tokenizer), "sources": sources} | more))
    return path


def test_ray_survives_a_killed_worker_and_gives_the_same_bytes(cluster, tokenize, tiny, source, tmp_path):
    local = tokenize(source, "--shard-bytes", 1500, out="local").path
    words = ["tokenize", source, "--shard-bytes", 1500, "--tokenizer", tiny, "--out", tmp_path / "ray"]
    run = cluster.start(sys.executable, "-m", "mixprep", *words, "--executor", "ray", stderr=subprocess.PIPE)
    nodes = {}

    def busy_on_both_nodes():
        assert run.poll() is None
        for process in cluster.processes():
            with suppress(psutil.Error):
                if "".join(process.cmdline()[:1]).startswith("ray::_run"):
                    nodes[process.ppid()] = process
        return len(nodes) == 2 and len(list(tmp_path.glob(".ray*/done/*/*.json"))) > 10

    wait_until(busy_on_both_nodes)
    next(iter(nodes.values())).kill()
    assert not (tmp_path / "ray").exists()
    errors = run.communicate(timeout=300)[1]
    assert run.returncode == 0, errors
    assert files_in(tmp_path / "ray") == files_in(local)


def test_ray_splits_parquet_and_streams_compressed_files(cluster, tokenize, tiny, source, tmp_path):
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    (tmp_path / "a.parquet").write_bytes(FORMATS["parquet"](rows))
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(FORMATS["csv"](rows)))
    words = [tmp_path / "a.parquet", tmp_path / "b.csv.gz", "--shard-bytes", 100_000]
    (tmp_path / "shout.py").write_text("def shout(row):\n    return {'text': row['text'].upper()}\n")
    words += ["--map", f"{tmp_path}/shout.py:shout", "--where", "len(text) % 5 > 0 AND length % 7 > 0"]
    cluster.mixprep("tokenize", *words, "--tokenizer", tiny, "--out", tmp_path / "ray", "--executor", "ray")
    assert files_in(tmp_path / "ray") == files_in(tokenize(*words).path)
    assert len(list(tmp_path.glob("ray/train/data-00000-*"))) > 4


def test_ray_reports_a_bad_row_as_a_local_run_does(cluster, tiny, source, tmp_path):
    source.write_text(source.read_text() + '{"text": 1}\n')
    words = [
        source,
        "--shard-bytes",
        100_000,
        "--tokenizer",
        tiny,
        "--out",
        tmp_path / "ray",
        "--executor",
        "ray",
    ]
    errors = cluster.mixprep("tokenize", *words, status=1).stderr
    assert f"error: {source}, line 4001, field 'text'" in errors and "Traceback" not in errors
    assert list(tmp_path.iterdir()) == [source]


LEAVING_EARLY = """
from mixprep.running.on_ray import run_on_ray

def first(job, items):
    results = run_on_ray(job, items, 2)
    found = next(results)
    results.close()
    return found
"""


@pytest.mark.parametrize("tasks", [1, 4])
def test_leaving_ray_tasks_just_as_they_complete_is_safe(cluster, tasks):
    code = LEAVING_EARLY + f"print(sum(first(abs, [-1] * {tasks}) for _ in range(500)))"
    assert cluster.run(sys.executable, "-c", code).stdout == "500\n"


def test_leaving_a_slow_ray_task_stops_it(cluster, tmp_path):
    slow = f"import time\nfor _ in range(300): time.sleep(0.1)\nopen('{tmp_path}/written', 'w').close()"
    code = LEAVING_EARLY + f"print(first(exec, ['pass', {slow!r}]))"
    assert cluster.run(sys.executable, "-c", code).stdout == "None\n"
    assert not (tmp_path / "written").exists()


def test_ray_mixes_from_and_to_s3(cluster, s3, cli, tiny, source, tmp_path):
    s3(f"fs.put('{source}', 'data/ray/in.jsonl')")
    config = write_config(tmp_path / "remote.json", tiny, "s3://data/ray/in.jsonl")
    cluster.mixprep(
        "mix", config, "--out", "s3://data/ray/mix", "--cache-dir", "s3://data/ray/cache", "--executor", "ray"
    )
    s3(f"fs.get('data/ray/mix', '{tmp_path}/fetched', recursive=True)")
    cli("mix", write_config(tmp_path / "local.json", tiny, source), "--out", tmp_path / "local")
    assert shards(tmp_path / "fetched") == shards(tmp_path / "local") != {}


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "*.jsonl.gz", "folder"])
def test_s3_inputs(network, s3, tokenize, tiny, source, tmp_path, name):
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    data = {"in.parquet": FORMATS["parquet"](rows), "*.jsonl.gz": gzip.compress(source.read_bytes())}
    (tmp_path / "upload").write_bytes(data.get(name, source.read_bytes()))
    key = name.replace("*", "a").replace("folder", "folder/a.jsonl")
    s3(f"fs.put('{tmp_path}/upload', 'data/inputs/{key}')")
    words = ["--shard-bytes", 100_000, "--tokenizer", tiny, "--out", tmp_path / "remote", "--json"]
    made = json.loads(network.mixprep("tokenize", f"s3://data/inputs/{name}", *words).stdout)
    assert made["identity"] == tokenize(source).json["identity"]


def test_s3_from_tokenizing_to_training(network, s3, tokenize, cli, tiny, source, tmp_path):
    url, local = "s3://data/prepared", tokenize(source, "--shard-bytes", 200_000).path
    words = ["tokenize", source, "--tokenizer", tiny, "--out", url]
    network.mixprep(*words, "--shard-bytes", 100_000)
    s3("fs.pipe('data/prepared/notes.txt', b'mine')")
    assert "up to date" in network.mixprep(*words, "--shard-bytes", 100_000).stderr
    assert "shard_bytes was" in network.mixprep(*words, status=1).stderr
    network.mixprep(*words, "--shard-bytes", 200_000, "--overwrite")
    plan = ["--strategy", "bins", "--batch-size", 4]
    network.mixprep("index", url, *plan)
    cli("index", local, *plan)
    s3(f"fs.get('data/prepared', '{tmp_path}/fetched', recursive=True)")
    assert files_in(tmp_path / "fetched") == files_in(local) | {"notes.txt": b"mine"}

    first = s3(f"import mixprep; print(next(iter(mixprep.Reader('{url}')))['input_ids'].tolist())")
    assert json.loads(first) == next(iter(Reader(local)))["input_ids"].tolist()
    assert "of disk" in network.mixprep("pull", url, "--out", tmp_path / "pulled").stderr
    assert shards(tmp_path / "pulled") == shards(local)
    network.mixprep("verify", url)
    network.mixprep("visualize", url)
    network.mixprep("export", url, "--format", "parquet", "--out", "s3://data/exported")
    assert s3("print(len(fs.glob('data/exported/**/*.parquet')) > 0)") == "True\n"


def test_s3_after_a_kill_has_no_manifest_and_goes_on(network, s3, tokenize, tiny, source, tmp_path):
    words = ["tokenize", source, "--tokenizer", tiny, "--out", "s3://data/killed", "--shard-bytes", 50_000]
    dying = (
        "import os, sys; from mixprep.cli.main import run; from mixprep.storage.folder import Folder\n"
        "write = Folder.write\n"
        "Folder.write = lambda s, n, p: os.kill(os.getpid(), 9) if '-00009-' in n else write(s, n, p)\n"
        "run(sys.argv[1:])"
    )
    network.run(sys.executable, "-c", dying, *words, status=-9)
    assert "not a prepared dataset" in network.mixprep("inspect", "s3://data/killed", status=1).stderr
    assert "kept 9 finished shard(s)" in network.mixprep(*words).stderr
    s3(f"fs.get('data/killed', '{tmp_path}/fetched', recursive=True)")
    assert files_in(tmp_path / "fetched") == files_in(tokenize(source, "--shard-bytes", 50_000).path)


def test_ray_filters_as_a_local_run_does(cluster, cli, tiny, tmp_path):
    texts = [" ".join(f"w{row % 300}x{word}" for word in range(30)) + f" end{row}" for row in range(400)]
    write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    write_jsonl(tmp_path / "quiz.jsonl", [{"text": texts[200]}])
    keys = {"shard_bytes": 20_000, "dedup": "near", "decontaminate": ["quiz.jsonl"], "holdout_rows": 9}
    config = write_config(tmp_path / "mix.json", tiny, tmp_path / "in.jsonl", **keys)
    config.write_text(config.read_text().replace('"fraction": 0.5', '"fraction": 0'))
    cluster.mixprep(
        "mix", config, "--out", tmp_path / "ray", "--cache-dir", tmp_path / "c1", "--executor", "ray"
    )
    local = cli("mix", config, "--out", tmp_path / "local", "--cache-dir", tmp_path / "c2", "--json").json
    assert local["mixture"]["sources"][0]["tally"]["dropped"] == {"contaminated": 1, "near_duplicate": 100}
    assert shards(tmp_path / "ray") == shards(tmp_path / "local")
