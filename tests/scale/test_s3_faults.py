"""What goes wrong in a real object store."""

import json
import signal
import subprocess
import sys

import pytest

from mixprep import Reader
from tests.factories import files_in, make_dataset, write_jsonl
from tests.loopback import wait_until


def test_a_user_who_may_not_delete_gets_the_rows_that_were_asked_for(network, s3, tokenize, tiny, tmp_path):
    first, second = (write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * 9}]) for name in "ab")
    words = ["--tokenizer", tiny, "--out", "s3://data/kept/out", "--json"]
    assert "may not delete" in network.mixprep("tokenize", first, *words).stderr
    assert "built differently" in network.mixprep("tokenize", second, *words, status=1).stderr
    made = json.loads(network.mixprep("tokenize", second, *words, "--overwrite").stdout)
    assert made["identity"] == tokenize(second).json["identity"]
    assert any("1 file(s) that are no part of the output" in warning for warning in made["warnings"])
    assert json.loads(network.mixprep("verify", "s3://data/kept/out", "--json").stdout)["rows"] == 1


def test_folder_markers_are_ignored_and_brackets_are_no_pattern(network, s3, tiny, tmp_path):
    marker = "fs.call_s3('put_object', Bucket='data', Key={!r})"
    s3("; ".join([marker.format("r[1]/"), marker.format("r[1]/train/"), "fs.pipe('data/r1/mine', b'1')"]))
    for text, more in (("a", []), ("b", ["--overwrite"])):
        source = write_jsonl(tmp_path / "in.jsonl", [{"text": text}])
        network.mixprep("tokenize", source, "--tokenizer", tiny, "--out", "s3://data/r[1]", *more)
    names = s3("print(*fs.find('data/r[1]'), *fs.find('data/r1'))").split()
    assert sum(name.endswith(".arrow") for name in names) == 1
    assert "data/r1/mine" in names and not any("partial" in name for name in names)


RACING = """
import sys, time
import mixprep
from mixprep.storage.output import Output
publish = Output.publish
def after_the_other_has_tried(*arguments):
    print("about to publish", flush=True)
    sys.stdin.readline()
    publish(*arguments)
Output.publish = after_the_other_has_tried
print("ready", flush=True)
while sys.stdin.readline():
    try:
        config = {"sources": [{"path": sys.argv[1]}]}
        made = mixprep.mix(config, sys.argv[2], run=mixprep.RunOptions(overwrite=True))
        print(made["identity"], flush=True)
    except mixprep.MixprepError as error:
        print(error, flush=True)
"""


def tell(process):
    process.stdin.write("\n")
    process.stdin.flush()


def test_of_two_runs_started_together_exactly_one_wins(network, s3, tmp_path):
    url, pipes = "s3://data/raced", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    sources = [make_dataset(tmp_path / f"{first}", [5] * 20, first=first) for first in (1, 1000)]
    start = [sys.executable, "-c", RACING]
    with (
        network.start(*start, sources[0], url, **pipes) as a,
        network.start(*start, sources[1], url, **pipes) as b,
    ):
        assert [run.stdout.readline() for run in (a, b)] == ["ready\n"] * 2
        for _ in range(20):
            tell(a), tell(b)
            said = {run.stdout.readline(): run for run in (a, b)}
            winner = said.pop("about to publish\n")
            [refusal] = said
            assert refusal.startswith(f"another mixprep run is writing {url}")
            tell(winner)
            identity = winner.stdout.readline().strip()
            assert len(identity) == 32
    assert json.loads(network.mixprep("verify", url, "--json").stdout)["identity"] == identity
    assert "partial" not in s3("print(fs.find('data/raced'))")


@pytest.mark.parametrize("where", ["here", "on another host"])
def test_the_lock_of_a_killed_run_needs_no_step_by_hand(network, s3, tmp_path, where):
    url, data = f"s3://data/locked-{len(where)}", make_dataset(tmp_path / "data", [5] * 20)
    timed = "from mixprep.storage import timed_lock as t\n"
    elsewhere = "" if where == "here" else timed + "t._process_table = lambda: 'another'\n"
    with start_reading(network, data, url, elsewhere + RACING) as victim:
        tell(victim)
        assert [victim.stdout.readline() for _ in range(2)] == ["ready\n", "about to publish\n"]
        victim.kill()
    # Only the lock of another host has to run out.
    code = timed + f"t.LEASE_SECONDS = {1e9 if where == 'here' else 3}\nimport mixprep\n"
    s3(code + f"mixprep.mix({{'sources': [{{'path': '{data}'}}]}}, '{url}'); mixprep.verify('{url}')")
    assert "partial" not in s3(f"print(fs.find('{url}'))")


def test_a_user_who_may_only_read_finds_an_output_up_to_date(network, s3, tiny, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])
    words = ["tokenize", source, "--tokenizer", tiny, "--out", "s3://data/read-only"]
    network.mixprep(*words)
    monkeypatch.setitem(network.environment, "AWS_ACCESS_KEY_ID", "reader")
    assert "up to date" in network.mixprep(*words).stderr
    assert "credentials and their rights" in network.mixprep(*words, "--overwrite", status=1).stderr


def test_a_cache_in_the_store_keeps_parts_for_another_machine(network, s3, cli, tiny, tmp_path, monkeypatch):
    config = tmp_path / "mix.json"
    config.write_text(json.dumps({"tokenizer": str(tiny), "sources": [{"path": "in"}], "holdout": 0.2}))
    words = ["mix", config, "--cache-dir", "s3://data/parts", "--out", "s3://data/of-parts", "--overwrite"]
    for machine, names in enumerate(["ab", "abc"]):
        monkeypatch.setitem(network.environment, "MIXPREP_CACHE", str(tmp_path / f"cache-{machine}"))
        for name in names:
            write_jsonl(tmp_path / f"in/{name}.jsonl", [{"text": f"{name} {n}"} for n in range(50)])
        made = network.mixprep(*words, "--json")
    assert "tokenizing 1 of 3 files" in made.stderr
    local = cli("mix", config, "--out", tmp_path / "local", "--json").json
    assert json.loads(made.stdout)["identity"] == local["identity"]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"materialize": False}))
    network.mixprep(*words)
    assert json.loads(network.mixprep("verify", "s3://data/of-parts", "--json").stdout)["rows"] == 150


def test_tokenizing_into_a_store_keeps_the_parts_that_are_there(network, s3, tokenize, tiny, tmp_path):
    words = ["tokenize", tmp_path / "in", "--tokenizer", tiny, "--out", "s3://data/growing", "--overwrite"]
    for names in ("bc", "abc"):
        for name in names:
            write_jsonl(tmp_path / f"in/{name}.jsonl", [{"text": f"{name} {n}"} for n in range(50)])
        made = network.mixprep(*words)
    assert "tokenizing 1 of 3 files" in made.stderr
    s3(f"fs.get('data/growing', '{tmp_path}/fetched', recursive=True)")
    assert files_in(tmp_path / "fetched") == files_in(tokenize(tmp_path / "in").path)


# Prints each step's rows and the sum of its ids. It stops at the step in argv[2] until a line comes in.
READING = """
import json, sys
from mixprep import Reader
reader = Reader(sys.argv[1], cache_limit=700_000)
for batch in reader:
    print(json.dumps([batch["rows"].tolist(), int(batch["input_ids"].sum())]), flush=True)
    if batch["step"] == int(sys.argv[2]):
        sys.stdin.readline()
"""


@pytest.fixture
def uploaded(network, s3, cli, tmp_path):
    """The URL of 20 shards of 100 kB, and what READING prints for them."""
    local, url = make_dataset(tmp_path / "data", [500] * 2000, shard_rows=100), f"s3://data/{tmp_path.name}"
    config = tmp_path / "mix.json"
    sources = [{"name": "a", "path": str(local)}]
    config.write_text(json.dumps({"sources": sources, "index": {"batch_size": 50}}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mixprep.mixing.writing.SHARD_BYTES", 110_000)
        cli("mix", config, "--out", tmp_path / "mixed", "--workers", 1)
    s3(f"fs.put('{tmp_path}/mixed', '{url}', recursive=True)")
    return url, [[b["rows"].tolist(), int(b["input_ids"].sum())] for b in Reader(tmp_path / "mixed")]


def start_reading(network, url, pause_at=0, script=READING):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return network.start(sys.executable, "-c", script, url, pause_at, **pipes)


def test_a_reader_outlasts_a_restart_of_the_server(network, s3, uploaded):
    url, expected = uploaded
    with start_reading(network, url, pause_at=3) as reader:
        lines = [reader.stdout.readline() for _ in range(3)]
        s3.kill_gateway()
        try:
            reader.stdin.write("\n")
            reader.stdin.flush()
            with pytest.raises(subprocess.TimeoutExpired):
                reader.wait(3)
        finally:
            s3.start_gateway()
        lines += reader.stdout.readlines()
    assert reader.returncode == 0 and list(map(json.loads, lines)) == expected


# Writes half of the third shard that it fetches, and then hangs.
STALLING = """
import os, time
from mixprep.storage.folder import Folder
copy, fetched = Folder.copy_to, []
def stall(folder, name, target):
    copy(folder, name, target)
    fetched.append(name)
    if len(fetched) == 4:
        os.truncate(target, target.stat().st_size // 2)
        target.with_name("stalled").touch()
        time.sleep(600)
Folder.copy_to = stall
"""


def test_a_rank_that_is_killed_in_mid_fetch_stops_no_other(network, s3, uploaded, tmp_path, monkeypatch):
    url, expected = uploaded
    monkeypatch.setitem(network.environment, "MIXPREP_CACHE", str(cache := tmp_path / "cache"))
    with start_reading(network, url, script=STALLING + READING) as victim:
        wait_until(lambda: list(cache.glob("datasets/*/*.part/*/stalled")))
        with start_reading(network, url) as survivor:
            first = survivor.stdout.readline()
            victim.kill()
            lines = [first, *survivor.stdout.readlines()]
    assert (victim.returncode, survivor.returncode) == (-signal.SIGKILL, 0)
    assert list(map(json.loads, lines)) == expected
    assert not list(cache.glob("datasets/*/*.part"))
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) <= 700_000
