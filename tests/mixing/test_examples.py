"""Every example config runs."""

import shutil

import pytest

from tests.conftest import ROOT
from tests.factories import SMOL

CONFIGS = ROOT / "examples" / "configs"
OTHERS = [file for file in sorted((CONFIGS / "other_tools").iterdir()) if file.name != "dataset_info.json"]


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_own_examples(cli, tmp_path, config):
    shown = cli("mix", config, "--out", tmp_path / "out")
    assert "achieved" in shown.out and "too small" not in shown.err
    again = cli("mix", config, "--out", tmp_path / "out", "--json").json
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
