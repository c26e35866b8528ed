"""The folder of plots: what is in it, and what a second run does."""

import base64
import os
import shutil
import subprocess
import sys

import matplotlib
import pytest

from mixprep import visualize
from mixprep.dataset.files import DatasetFiles
from mixprep.dataset.visuals import read_visuals
from mixprep.encoding.loading import load_tokenizer
from mixprep.remote.opening import open_dataset
from mixprep.storage.folder import Folder
from tests.factories import GPT2, make_dataset, write_jsonl
from tests.plots.pages import Page


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_report_holds_its_plots_and_loads_nothing(tmp_path):
    path = make_dataset(tmp_path / "data", [5, 9])
    visualize(path)
    page, visuals = Page(path / "visuals"), read_visuals(Folder.at(path / "visuals"))
    picture = base64.b64encode((path / "visuals/token_len.png").read_bytes()).decode()
    assert page.links == ["#plot-1", f"data:image/png;base64,{picture}"]
    assert not page.tags & {"script", "link"}
    assert {*visuals.files, "visuals.json"} == set(contents(path / "visuals"))
    assert [plot.title for plot in visuals.plots] == ["Token lengths"]
    assert visuals.identity == open_dataset(path).identity


def test_the_bytes_depend_on_no_place_process_or_style(cli, process, tmp_path):
    for name, data in load_tokenizer(GPT2).files.items():
        Folder.at(tmp_path).write(name, [data])
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "word " * count} for count in range(1, 40)])
    cli("tokenize", rows, "--out", tmp_path / "here", "--tokenizer", tmp_path / "tokenizer")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    with matplotlib.rc_context({"font.size": 30, "figure.facecolor": "red", "text.usetex": True}):
        visualize(tmp_path / "here")
    process("visualize", "there", cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert contents(tmp_path / "here/visuals") == contents(tmp_path / "there/visuals")
    assert tmp_path.name.encode() not in b"".join(contents(tmp_path / "here/visuals").values())


def test_running_again(cli, tmp_path):
    path, out = make_dataset(tmp_path / "data", [5, 9]), tmp_path / "plots"
    cli("index", path, "--batch-size", 2)
    assert [visualize(path, out)["changed"] for _ in range(2)] == [True, False]
    (out / "notes.txt").write_text("mine")
    shutil.rmtree(path / "index")
    assert visualize(path, out)["changed"]
    assert set(contents(out)) == {"token_len.png", "report.html", "visuals.json", "notes.txt"}
    assert not (path / "visuals").exists()


def test_somebody_else_s_report_is_not_replaced(cli, tmp_path):
    path = make_dataset(tmp_path / "data", [5])
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots/report.html").write_text("mine")
    assert "was not made by mixprep" in cli("visualize", path, "--out", tmp_path / "plots", status=1).err
    assert contents(tmp_path / "plots") == {"report.html": b"mine"}


def test_no_token_is_read(monkeypatch, tmp_path):
    path, read = make_dataset(tmp_path / "data", [5, 9], prompt=2), DatasetFiles.arrow
    monkeypatch.setattr(
        DatasetFiles, "arrow", lambda *place: read(*place).drop_columns(["input_ids", "labels"])
    )
    assert visualize(path)["lengths"]["train"]["trained_length"]["max"] == 7


@pytest.mark.parametrize("option", ["--max-length", "--world-size"])
def test_bad_options(cli, tmp_path, option):
    assert "1 or more" in cli("visualize", make_dataset(tmp_path / "data", [5]), option, 0, status=2).err


def test_too_many_ranks_are_refused(cli, tmp_path):
    path = make_dataset(tmp_path / "data", [5])
    assert "The limit is 65,536" in cli("visualize", path, "--world-size", 65_537, status=2).err


def test_a_raw_file_is_no_dataset(cli, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "Hello."}])
    assert "mixprep tokenize" in cli("visualize", rows, status=1).err


def test_help_and_inspect_do_not_import_matplotlib():
    code = "import sys, mixprep.cli.visualize, mixprep.inspecting.run; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
