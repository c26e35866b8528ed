"""Every example config runs."""

import json
import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest
import yaml

from tests.conftest import ROOT
from tests.factories import SMOL, stored_rows, write_jsonl

CONFIGS = ROOT / "examples" / "configs"
OTHERS = [file for file in sorted((CONFIGS / "other_tools").iterdir()) if file.name != "dataset_info.json"]


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_own_examples(cli, tmp_path, config):
    shown = cli("mix", config, "--out", tmp_path / "out")
    assert "achieved" in shown.out and "too small" not in shown.err
    again = cli("mix", config, "--out", tmp_path / "out", "--json").json
    assert not again["warnings"]
    assert not again["changed"] and all(source["taken"]["rows"] for source in again["mixture"]["sources"])
    cli("verify", tmp_path / "out")


@pytest.mark.parametrize("config", OTHERS, ids=lambda file: file.stem)
def test_other_tools_examples_equal_their_printed_configs(cli, tmp_path, config):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = tmp_path / config.parent.relative_to(ROOT) / "printed.yaml"
    printed.write_text(cli("mix", config, "--tokenizer", SMOL, "--print-config").out)
    theirs = cli("mix", config, "--tokenizer", SMOL, "--out", tmp_path / "theirs", "--json").json
    ours = cli("mix", printed, "--out", tmp_path / "ours", "--json").json
    assert ours["form"] == "mixprep" and ours["identity"] == theirs["identity"]


def test_from_raw_files_to_plots_in_one_command(cli, tmp_path):
    shown = cli("mix", CONFIGS / "main_replay.yaml", "--out", tmp_path / "out", "--visualize")
    assert str(tmp_path / "out/visuals/report.html") in shown.out
    assert "share of validation" in shown.out
    assert list(tmp_path.glob("out/visuals/*.png")) and (tmp_path / "out/index/default/index.json").exists()


def test_the_anneal_goes_on_from_the_main_run(cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    cli("mix", CONFIGS / "main_replay.yaml", "--out", tmp_path / "out/main_replay")
    result = cli(
        "mix", tmp_path / "examples/configs/continued/anneal.yaml", "--out", tmp_path / "anneal", "--json"
    ).json
    assert not result["warnings"] and all(source["seen_rows"] for source in result["mixture"]["sources"])


def example_rows(name):
    return [json.loads(line) for line in (ROOT / f"examples/data/{name}.jsonl").read_text().splitlines()]


def mixed_rows(cli, name, out):
    assert not cli("mix", CONFIGS / f"{name}.yaml", "--out", out, "--json").json["warnings"]
    return stored_rows(out) + stored_rows(out, "validation")


def finished(row):
    return [sample for sample in row["samples"] if sample["finish_reason"] == "stop"]


def reward(sample):
    return sample["reward"]


@pytest.fixture(scope="module")
def decode():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    return lambda ids: tokenizer.decode([id for id in ids if id >= 0])


def test_the_best_finished_generation_is_trained_after_the_system_prompt(cli, tmp_path, decode):
    rows = mixed_rows(cli, "best_generation", tmp_path / "out")
    best = [max(finished(row), key=reward) for row in example_rows("generations") if row["pass_rate"]]
    assert Counter(decode(row["labels"]) for row in rows) == Counter(f"{b['text']}<|im_end|>" for b in best)
    assert all("system\nWork it out step by step." in decode(row["input_ids"]) for row in rows)


def test_pairs_have_their_margin(cli, tmp_path):
    rows = mixed_rows(cli, "generation_pairs", tmp_path / "out")
    sides = [
        (max(finished(row), key=reward), min(row["samples"], key=reward))
        for row in example_rows("generations")
    ]
    wanted = [(a["text"], b["text"]) for a, b in sides if round(reward(a) - reward(b), 2) >= 0.4]
    found = [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in rows]
    assert Counter(found) == Counter(wanted)


def test_verl_gets_the_prompts_from_easy_to_hard(cli, tmp_path):
    mixed_rows(cli, "easy_to_hard", tmp_path / "out")
    result = cli("export", tmp_path / "out", "--for", "verl", "--out", tmp_path / "verl", "--json").json
    data = yaml.safe_load(result["config"])["data"]
    rows = pq.read_table(data["train_files"]).to_pylist()
    rates = [row["extra_info"]["pass_rate"] for row in rows]
    assert data["shuffle"] is False and rates == sorted(rates, reverse=True) and rates[0] > rates[-1]
    answers = {row["question"]: row["answer"] for row in example_rows("generations")}
    assert all(row["reward_model"]["ground_truth"] == answers[row["prompt"][-1]["content"]] for row in rows)


@pytest.mark.parametrize("as_messages", [False, True])
def test_each_turn_of_a_log_is_trained_once(cli, tmp_path, decode, as_messages):
    calls = example_rows("api_log")
    answers = [call["response"]["choices"][0]["message"] for call in calls]
    if as_messages:
        calls = [{"messages": [*c["request"]["messages"], a]} for c, a in zip(calls, answers, strict=True)]
    write_jsonl(log := tmp_path / "log.jsonl", calls + calls[:5])
    cli("mix", CONFIGS / "api_log.yaml", "--set", f"sources.0.path={log}", "--out", tmp_path / "out")
    rows = stored_rows(tmp_path / "out") + stored_rows(tmp_path / "out", "validation")
    turns = [turn for row in rows for turn in decode(row["labels"]).split("<|im_end|>")[:-1]]
    assert Counter(turns) == Counter(answer["content"] for answer in answers)
