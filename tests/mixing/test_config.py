"""A config is read as its author meant it, or refused with the key, its place and the fix."""

import codecs
import json

import numpy as np
import pytest
import yaml

from mixprep.mixing.config.loading import load_config
from mixprep.mixing.options import MixOptions

GOOD = "# café\nseed: 1\nsources:\n  - {name: é, path: a, fraction: 0.5}\n  - path: b\n    rows: 20\n"


@pytest.fixture
def run(ab, cli):
    def call(content, *flags, status=0):
        (ab.folder / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("mix", "c.yaml", "--dry-run", "--json", *flags, status=status).json

    return call


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.encode("utf-16"),
        GOOD.encode("utf-16-be"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("\n", "\r"),
        GOOD.replace("seed: ", "seed:\xa0").replace("  - ", "\xa0\xa0- "),
        json.dumps(yaml.safe_load(GOOD), indent=2).replace("\n", "\n// a note\n", 1),
        "// exported: today\r\n\r\n// by {a tool}\r\n" + json.dumps(yaml.safe_load(GOOD), indent=2),
        f"\n---\n{GOOD}...\n\n",
        GOOD.replace("seed", "Seed").replace("rows: 20", "ROWS: '2e1'").replace("0.5", "50 %"),
        GOOD.replace("- path: b", "- <<: {path: b, rows: 3}"),
        json.dumps(yaml.safe_load(GOOD), indent="\t"),
        json.dumps(yaml.safe_load(GOOD), separators=(",", ":")).replace("}]", "},]").encode("utf-16"),
    ],
)
def test_ordinary_variants_mean_the_same(run, content):
    assert run(content) == run(GOOD)


@pytest.mark.parametrize("name", ["no", "020", "1.10", "2024-01-02", "1e3", "12:30"])
def test_names_are_not_retyped(run, name):
    assert run(f"sources:\n- path: a\n  name: {name}")["mixture"]["sources"][0]["name"] == name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "sources:\n- path: a\n  wieght: 1",
            "c.yaml, line 3: sources[0]: there is no key 'wieght'. Did you mean 'weight'?",
        ),
        ("souces: [a]", "line 1: there is no key 'souces'. Did you mean 'sources'?"),
        ("sources: [a]\nunit: token", "line 2: unit: it can't be 'token'. Did you mean 'tokens'?"),
        (
            "sources: [a]\nindex: {batch_sise: 1}",
            "index: there is no key 'batch_sise'. Did you mean 'batch_size'?",
        ),
        ("sources: [a]\nindex: {strategy: bins}", "line 2: index: a step needs exactly one size"),
        ("sources: [a]\nindex:\n  batch_size: 0", "line 3: index.batch_size: batch_size is 0"),
        ("seed: 1\nsources: [a]\nseed: 2", "line 3: the key 'seed' is given twice, first at c.yaml, line 1"),
        ('{"sources": ["a"], "sources": ["b"]}', "'sources' is given twice"),
        ("seed: 1\nSeed: 2\nsources: [a]", "'seed' is given twice"),
        ("sources: [{path: a, rows: 1, fraction: 1}]", "A source has one amount"),
        ("sources: [{path: a, rows: 1.5}]", "sources[0].rows: found 1.5. Give a whole number"),
        ("sources:\n- path: a\n  rows: 1,000", "found '1,000'. Give a number"),
        ("sources: [{path: a, rows: true}]", "found True. Give a number"),
        ("sources: [{path: a, fraction: 30}]", "To repeat rows, write epochs: 30"),
        ("sources:\n- path: a\n  weight:", "line 3: sources[0].weight: this has no value"),
        ("sources: [{path: a, weight: 1}]\ntotal: 5", "say what the total counts"),
        ("sources: [a, b]\ntotal: 5\nunit: rows", "a total needs weights"),
        ("sources: [a, ./a]", "sources[0] is named 'a' too"),
        ("sources: [{path: a, name: ../../x}]", "can't name a source"),
        ("sources: [{path: a, name: /etc}]", "can't name a source"),
        ("sources: [{path: a, carry: {train: ../x}}]", "can't name a split"),
        ("sources: [{path: a, replay: all}]", "there is no main source"),
        ("sources: [a, {path: b, replay: al}]", "Did you mean 'all'?"),
        ("sources: [a, {path: b, replay: shared}]", "Add replay_total"),
        (
            "sources: [a]\nunit: rows\nstages: [{total: 5, weights: {aa: 1}}]",
            "stages[0].weights.aa: 'aa' is no main",
        ),
        ("sources: [a, b]\nunit: rows\nstages: [{total: 5, weights: {a: 1}}]", "'b' is in no stage"),
        ("sources: [a]\nholdout_by: id", "needs a share to hold out"),
        ("sources: [a]\nweight: 5", "belongs to a source"),
        ("sources: [a]\nmax_length: 5", "line 2: max_length: this needs a tokenizer"),
        ("sources: [{path: a, alpha: 0.3}]", "needs expand or expand_by"),
        ("sources: [{path: a, weight: 1}]\nalpha: 0.3", "alpha at the top decides its amount"),
        ("sources: [{path: a, expand: file, expand_by: x}]", "expand is given too"),
        ("sources: [a, b]\nunit: rows\nstages: [{total: 5}]", "the key 'weights' is missing"),
        ("sources: [{path: a, expect: {identity: abc}}]", "Move it to `expect` at the top"),
        ("sources: [a]\nexpect: {no_warning: true}", "Did you mean 'no_warnings'?"),
        ("sources: [a]\nafter: {path: a}", "the key 'step' is missing"),
        ("sources: [a]\nnear_threshold: 0.9", "this needs dedup: near"),
        ("sources: [a]\ndedup: nearly", "Did you mean 'near'?"),
        ("sources: [a]\nholdout: 0.1\nholdout_rows: 5", "holdout is given too"),
        ("sources: [{path: a, where: [x]}]", "Give SQL such as"),
        ("sources: [{path: a, map: f.py:f}]", "add --run-code"),
        ("sources: [{path: a, recipe: text}]", "this needs a tokenizer"),
        ("sources: [{path: a, trust_remote_code: true}]", "Add --trust-remote-code"),
        ("sources: !!python/object/apply:os.getcwd []", "has no meaning here"),
        ("sources:\n\t- a", "line 2, column 1: this is not valid YAML"),
        ("sources: [a]\n---\nsources: [b]", "holds 2 configs"),
        ("sources: &loop [*loop]", "no finished anchor"),
        ("", "holds no configs"),
        ("just words", "Give a mapping"),
        ("name: café".encode("cp1252"), "c.yaml"),
    ],
)
def test_bad_configs(run, content, message):
    assert message in run(content, status=2)["error"]


def test_limits_on_aliases_and_nesting(run):
    doubling = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))
    assert "over 1,000,000 values" in run(doubling, status=2)["error"]
    chain = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))
    for deep in ("[" * 100_000, chain):
        assert "nests over 32 deep" in run(deep, status=2)["error"]
    assert "--max-config-values" in run(GOOD, "--max-config-values", 5, status=2)["error"]
    assert "--max-config-depth" in run(GOOD, "--max-config-depth", 2, status=2)["error"]
    assert run(GOOD, "--max-config-depth", 3) == run(GOOD)


def test_a_bad_config_fails_before_any_work(ab, run):
    ab.raw("raw.jsonl", [{"text": "x"}])
    error = run("sources: [raw.jsonl, missing.jsonl]", "--cache-dir", "cache", status=1)["error"]
    assert "source 'missing'" in error and not (ab.folder / "cache").exists()


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/data/web.v2.jsonl.gz", "web.v2"),
        ("validation=books/", "books"),
        ("crawl/**/*.parquet", "crawl"),
        ("owner/set-1.5:en@refs/pr/1", "set-1.5:en"),
        ("https://example.invalid/web.csv?token=secret", "web"),
        ("s3://key:secret@bucket", "bucket"),
        ("/home/a@b/web.csv", "web"),
        ("..", "data"),
    ],
)
def test_default_names(path, name):
    assert load_config({"sources": [path]}, MixOptions()).config.sources[0].name == name


SWEPT = """
unit: rows
sources: [a, {name: b.v2, path: b, fraction: 0.5, where: {length: [5]}}]
"""


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        (["seed=3", "unit=tokens"], {"seed": 3, "unit": "tokens"}),
        (["seed=3", "--set", "dedup=near"], {"seed": 3, "dedup": "near"}),
        (["index.batch_size=8K"], {"index": {"batch_size": "8K"}}),
        (["index={batch_size: 4}", "index.seed=1"], {"index": {"batch_size": 4, "seed": 1}}),
        (["sources.a.rows=7", "sources.b.v2=null"], {"sources": [{"path": "a", "rows": 7}]}),
        (
            ["sources[0]=null", "sources.0.rows=9", "sources.b.v2.where=length >= 5"],
            {"sources": [{"name": "b.v2", "path": "b", "rows": 9, "where": "length >= 5"}]},
        ),
    ],
)
def test_set_changes_the_config(run, flags, changes):
    before = run(SWEPT, "--print-config")["config"]
    assert run(SWEPT, "--print-config", "--set", *flags)["config"] == before | changes


def test_set_finds_a_source_whose_paths_are_given_by_split(run):
    config = "sources: [{path: {train: web.jsonl, test: held.jsonl}}]"
    [source] = run(config, "--print-config", "--set", "sources.web.rows=7")["config"]["sources"]
    assert source["rows"] == 7


def test_set_keeps_the_nulls_of_a_list(run):
    config = "sources: [{path: a, where: {lang: [en, null]}}]"
    [source] = run(config, "--print-config", "--set", "sources.a.where.lang.0=de")["config"]["sources"]
    assert source["where"] == {"lang": ["de", None]}


def test_set_reaches_a_stage_and_changes_the_mixture(run):
    config = (
        "unit: rows\nsources: [a, {name: b.v2, path: b}]\nstages: [{total: 40, weights: {a: 1, b.v2: 1}}]"
    )
    sources = run(config, "--set", "stages.0.weights.b.v2=3")["mixture"]["sources"]
    assert [source["taken"]["rows"] for source in sources] == [10, 30]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed", "Write KEY=VALUE"),
        ("sede=1", "--set sede: there is no key 'sede'. Did you mean 'seed'?"),
        ("sources.b.v3.rows=1", "sources has no 'b'"),
        ("sources.a.rows=many", "--set sources.a.rows: sources[0].rows: found 'many'"),
        ("unit.x=1", "unit has no keys"),
        ("seed=null", "has no 'seed' to remove"),
    ],
)
def test_bad_set(run, text, message):
    assert message in run(SWEPT, "--set", text, status=2)["error"]


def test_numpy_numbers_in_a_dict(ab):
    result = ab.mix({"path": "a", "epochs": np.float64(1.5)}, seed=np.int64(2))
    assert result["splits"]["train"]["rows"] == 150
