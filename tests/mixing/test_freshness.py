"""Whatever has changed, a command that succeeds leaves what a fresh build would, in all that it stores."""

import json
import os
import random
import shutil
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

import mixprep
from mixprep import ExportOptions, IndexOptions, MixOptions, MixprepError, RunOptions, TokenizeOptions
from mixprep.mixing.config.keys import MixConfig, SourceConfig
from tests.factories import TEMPLATE, files_in, write_jsonl
from tests.tokenizers_made import byte_backend, save

# Values to try, for the options whose type doesn't list them. A new option fails the tests until it is here.
VALUES = {
    "tokenizer": ["tokenizer copy", "other tokenizer"],
    "columns": [("text=note",)],
    "keep_columns": [("flag",)],
    "ignore_columns": [("note",)],
    "only_columns": [("text",)],
    "where": ["score > 1", "length > 20", "repetition < 0.1"],
    "min_length": [25],
    "map": ["clean.py:clean", "clean copy.py:clean"],
    "max_errors": [0.5],
    "max_length": [40],
    "chat_template": [TEMPLATE.replace(": ", "> ")],
    "template_vars": [("greeting=Ho",)],
    "template_date": ["2020-02-02"],
    "message_keys": [("weight=w",)],
    "role_names": [("user=customer",)],
    "system": ["Be kind."],
    "prompt_format": ["{note}?"],
    "tools": ['[{"name": "brew"}]'],
    "candidates": ["others"],
    "score": ["scores ASC"],
    "min_margin": [2],
    "text_format": ["{note}: {text}"],
    "end_token": ["none"],
    "query_length": [90],
    "query_format": ["{post}\\nTL;DR:"],
    "truncate_field": ["title"],
    "truncate_text": [" "],
    "pad_token": ["<pad>"],
    "max_response_length": [20],
    "max_query_response_length": [600],
    "encoding": ["cp1252"],
    "delimiter": [";"],
    "header_line": [1],
    "max_row_bytes": [5000],
    "max_depth": [50],
    "shard_bytes": [1000],
    "exclude": [("*1.jsonl",)],
    "sample_files": [0.5],
}
SOURCE_VALUES = {
    "name": ["renamed"],
    "split": ["test"],
    "carry": [{"test": "validation"}],
    "where": [{"flag": [1]}, {"flag": [True]}],
    "rename": [{"note": "text"}],
    "num_samples": [7],
    "license": ["mit"],
    "expand_by": ["score", "score > 0"],
    "order_by": ["score", "score DESC"],
    "fraction": [0.5],
    "rows": [5],
    "tokens": [200],
    "trained_tokens": [200],
    "epochs": [2],
    "replay": [0.5],
    "max_epochs": [2],
    "holdout": [0.3],
    "holdout_rows": [2],
    "holdout_by": ["score"],
    "decontaminate": [["text/train-0.jsonl"], [{"path": "text/train-0.jsonl", "ngram": 3, "name": "b"}]],
    "expect": [{"min_rows": 1}],
}
MIX_VALUES = {
    "seed": [1],
    "total": [10],
    "full_total": [24],
    "alpha": [0.5],
    "stages": [
        [{"total": total, "weights": {"a": 1, "b": 1}} for total in pair] for pair in ((4, 8), (8, 4))
    ],
    "dedup": [True, "near"],
    "near_threshold": [0.5],
    "test_split_size": [0.2],
    "after": [{"path": "earlier", "step": 1}, {"path": "earlier", "step": 2}],
    "index": [{"batch_size": 2, "name": "other"}],
    "expect": [{"no_warnings": False}],
}
INDEX_VALUES = {
    "batch_size": [3],
    "pack_length": [96],
    "epochs": [2],
    "seed": [1],
    "pad_to_multiple": [8],
    "window": [1],
    "bin_size": [16],
    "shard_window": [1],
    "world_size": [2],
}
EXPORT_VALUES = {
    "index": ["default"],
    "splits": [("train",)],
    "columns": [("input_ids",)],
    "shard_bytes": [500],
}


def changes(options, values, left_out=()):
    """(name, value) for each other value of each option."""
    for field in fields(options):
        literals = [part for part in (field.type, *get_args(field.type)) if get_origin(part) is Literal]
        if field.name in left_out:
            continue
        if field.name in values:
            found = values[field.name]
        elif bool in (field.type, *get_args(field.type)):
            found = [False, True]
        else:
            assert literals, f"list a value to try for {field.name}"
            found = get_args(literals[0])
        yield from ((field.name, value) for value in found if value is not field.default)


@pytest.fixture
def inputs(bench):
    rng = random.Random(0)

    def words(count):
        return " ".join(
            rng.choice(["red", "green", "blue", "<eos>", "é"]) + str(rng.randrange(9)) for _ in range(count)
        )

    def rows(kind):
        for n in range(8):
            turns = [
                {"role": ("user", "assistant")[k % 2], "content": words(2)} for k in range(2 + n % 2 * 2)
            ]
            own = {"text": {"text": words(n + 3)}, "chat": {"messages": turns}}
            own["tldr"] = {"subreddit": "a", "title": words(2), "post": words(20), "summary": words(2)}
            own["scored"] = {"prompt": words(2), "answers": [words(2), words(3)], "scores": [0, n % 3]}
            own["scored"]["others"] = [words(2), words(3)]
            yield own[kind] | {"note": words(1), "score": n % 3, "flag": [1, True, 0][n % 3]}

    for kind in ("text", "chat", "tldr", "scored"):
        for name in ("train-0", "train-1", "test"):
            write_jsonl(Path(kind, f"{name}.jsonl"), list(rows(kind)))
    save(byte_backend(), Path("tokenizer"), eos_token="<eos>", chat_template=TEMPLATE)
    save(byte_backend([("r", "e")]), Path("other tokenizer"), eos_token="<eos>", chat_template=TEMPLATE)
    shutil.copytree("tokenizer", "tokenizer copy")
    for name in ("clean.py", "clean copy.py"):
        Path(name).write_text("def clean(row):\n    return row if row['score'] else None\n")


@contextmanager
def set_aside(*paths):
    for path in filter(Path.exists, paths):
        path.rename(f"{path}.aside")
    try:
        yield
    finally:
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)
            if Path(f"{path}.aside").exists():
                Path(f"{path}.aside").rename(path)


def check(build, out="out"):
    """Runs `build(overwrite)` over the output that is there. Returns whether a build is possible at all."""
    cache = Path(os.environ["MIXPREP_CACHE"])
    with set_aside(Path(out), cache / "sources", cache / "filters"):
        try:
            build(False)
        except MixprepError:
            return False
        fresh = files_in(Path(out))
    try:
        build(False)
    except MixprepError as error:
        assert "was built differently" in str(error)
        build(True)
    # An index that the command did not ask for stays, where it fits the rows.
    others = {
        name.split("/")[1] for name in files_in(Path(out)).keys() - fresh.keys() if name.startswith("index/")
    }
    stored = {name: data for name, data in files_in(Path(out)).items() if name in fresh or not others}
    assert {name for name in stored.keys() | fresh.keys() if stored.get(name) != fresh.get(name)} == set()
    assert not build(False)["changed"]
    return True


def try_each(all_changes, build_with, bases, out="out"):
    """Each change in a seeded order, on the first base that takes it. Returns the options that none took."""
    all_changes = list(all_changes)
    random.Random(0).shuffle(all_changes)
    untried = {name for name, _ in all_changes}
    for name, value in all_changes:
        for base in bases:
            build_with(base)(True)
            if check(build_with(base | {name: value}), out):
                untried.discard(name)
                break
    return untried


def tokenizing(keys):
    def build(overwrite):
        options = TokenizeOptions(
            **{"tokenizer": "tokenizer"} | {k: v for k, v in keys.items() if k != "path"}
        )
        return mixprep.tokenize(
            keys["path"], keys.get("out", "out"), options, RunOptions(overwrite=overwrite)
        )

    return build


def mixing(source=None, **config):
    def build(overwrite):
        sources = [{"name": "a", "path": "text"} | (source or {}), {"name": "b", "path": "prepared"}]
        keys = {"tokenizer": "tokenizer", "sources": sources} | config
        return mixprep.mix(keys, "out", MixOptions(run_code=True), RunOptions(overwrite=overwrite))

    return build


@pytest.fixture
def prepared(inputs):
    mixprep.tokenize("chat", "prepared", TokenizeOptions(tokenizer="tokenizer"))


def test_each_option_of_tokenize(inputs):
    bases = [{"path": "text"}, {"path": "chat"}, {"path": "tldr"}]
    scored = {"path": "scored", "recipe": "preference", "candidates": "answers", "score": "scores"}
    bases.append(scored | {"chat_template": "{{ tools }}" + TEMPLATE})
    Path("ids.bin").write_bytes(bytes([97, 0, 98, 0, 99, 0, 100, 0]))
    bases.append({"path": "ids.bin", "token_type": "uint16", "end_token": "none"})
    assert try_each(changes(TokenizeOptions, VALUES), tokenizing, bases) <= {"fix_mistral_regex"}


def test_each_key_of_a_source(prepared):
    # These are for the Hub, need company, or are no keys. The tests below change `path`.
    left_out = ("config", "revision", "weight", "alpha", "path", "tokenize", "inherited", "entry")
    own = changes(SourceConfig, VALUES | SOURCE_VALUES, left_out)
    of_tokenize = [(name, VALUES[name][0]) for name in ("min_length", "max_length", "map", "shard_bytes")]
    assert not try_each([*own, *of_tokenize], mixing, [{}, {"holdout": 0.2}])
    for pair in (
        [{"where": value} for value in SOURCE_VALUES["where"]],
        [{"expand": "file", "alpha": a} for a in (0, 2)],
    ):
        assert all(check(mixing(source)) for source in pair)


def test_each_key_of_a_config(prepared):
    mixing(index={"batch_size": 4})(False)
    shutil.move("out", "earlier")
    own = changes(MixConfig, VALUES | MIX_VALUES, ("sources", "replay_total"))
    weighted = {
        "sources": [
            {"name": "a", "path": "text", "weight": 1},
            {"name": "b", "path": "prepared", "weight": 2},
        ]
    }
    assert not try_each(
        own,
        lambda keys: mixing(**keys),
        [{}, {"dedup": "near"}, {"unit": "rows"}, weighted | {"unit": "rows", "total": 12}],
    )
    for name in ("stages", "after"):
        assert all(check(mixing(unit="rows", **{name: value})) for value in MIX_VALUES[name])
    for shape in ({}, {"batch_size": 2}, {"batch_size": 3}):
        stages = [{"total": 8, "weights": {"a": 1, "b": 1}, "index": shape}]
        assert check(mixing(unit="rows", stages=stages, index={"batch_size": 4}))
    for total in (0.2, 0.4):
        assert check(mixing({"replay": "shared"}, replay_total=total))


def rewrite(path, change):
    status = Path(path).stat()
    Path(path).write_text(change(Path(path).read_text()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def prepare_again(**options):
    options = TokenizeOptions(**{"tokenizer": "tokenizer"} | options)
    mixprep.tokenize("prepared text", "prepared", options, RunOptions(overwrite=True))


# Each change of an input, and whether it leaves the rows as they are.
INPUT_CHANGES = {
    "renamed": (lambda: Path("text/train-1.jsonl").rename("text/train-9.jsonl"), True),
    "lines moved": (lambda: rewrite("text/train-1.jsonl", lambda text: "\n" + text), False),
    "edited, at one size and time": (
        lambda: rewrite("text/train-1.jsonl", lambda t: t.replace("red", "rod")),
        False,
    ),
    "added": (lambda: write_jsonl(Path("text/train-00.jsonl"), [{"text": "New.", "score": 1}]), False),
    "copied": (lambda: shutil.copy("text/train-1.jsonl", "text/train-2.jsonl"), False),
    "removed": (lambda: Path("text/train-0.jsonl").unlink(), False),
    "in another split": (lambda: Path("text/test.jsonl").rename("text/validation.jsonl"), False),
    "function edited": (
        lambda: rewrite("clean.py", lambda text: text.replace("if row", "if not row")),
        False,
    ),
    "template edited": (
        lambda: rewrite("tokenizer/chat_template.jinja", lambda t: t.replace(": ", "> ")),
        False,
    ),
    "prepared lines moved": (
        lambda: (rewrite("prepared text/test.jsonl", lambda t: "\n" + t), prepare_again()),
        True,
    ),
    "prepared in other shards": (lambda: prepare_again(shard_bytes=300), True),
    "prepared with other tokenizer files": (
        lambda: (
            rewrite("tokenizer copy/chat_template.jinja", lambda t: t + " "),
            prepare_again(tokenizer="tokenizer copy"),
        ),
        True,
    ),
}


@pytest.mark.parametrize("command", ["tokenize", "mix", "unmaterialized"])
@pytest.mark.parametrize("change", INPUT_CHANGES)
def test_each_change_of_an_input(inputs, change, command):
    shutil.copytree("tldr", "prepared text")
    for path in Path("prepared text").iterdir():
        write_jsonl(path, [{"text": json.loads(line)["post"]} for line in path.read_text().splitlines()])
    prepare_again()
    keys = {"path": "text", "map": "clean.py:clean"}
    build = mixing(keys, materialize=command == "mix", holdout=0.2, index={"batch_size": 2})
    build = tokenizing(keys) if command == "tokenize" else build
    identity = build(False)["identity"]
    make_change, keeps_rows = INPUT_CHANGES[change]
    make_change()
    if keeps_rows:
        assert build(False)["identity"] == identity
    assert check(build)


def test_each_option_of_index(prepared):
    mixing()(False)

    def indexing(keys):
        return lambda overwrite: mixprep.index("out", IndexOptions(**keys), overwrite=overwrite)

    bases = [{"strategy": "bins", "batch_size": 2}, {"strategy": "pack", "batch_size": 2, "pack_length": 128}]
    own = changes(IndexOptions, INDEX_VALUES, ("name", "batch_tokens"))
    assert not try_each(own, indexing, bases, "out/index/default")
    assert all(check(indexing({"batch_tokens": tokens}), "out/index/default") for tokens in (256, 512))


def test_each_option_and_input_of_export(prepared):
    def exporting(keys):
        return lambda overwrite: mixprep.export(
            "out", "export", ExportOptions(**keys), RunOptions(overwrite=overwrite)
        )

    mixing(index={"strategy": "pack", "batch_size": 2, "pack_length": 128, "tail": "keep"})(False)
    own = changes(ExportOptions, EXPORT_VALUES, ["ground_truth", "drop_mask"])
    assert not try_each(own, exporting, [{}], "export")
    identities = set()
    for totals in ((4, 8), (8, 4)):
        stages = [{"total": total, "weights": {"a": 1, "b": 0}} for total in totals]
        identities.add(mixing(unit="rows", stages=stages)(True)["identity"])
        assert check(exporting({}), "export")
    assert len(identities) == 1
    # This mixture trains on no masked row, so Megatron's format takes it either way.
    for drop_mask in (False, True):
        keys = {"format": "megatron", "splits": ("train",), "drop_mask": drop_mask}
        assert check(exporting(keys), "export")
