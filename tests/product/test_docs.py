"""Runs the `bash` and `python` blocks of each page, in order, in a fresh folder.

In a guide, each line of a `text` block must be in what they print. `...` stands for anything.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.conftest import ROOT
from tests.needs import need

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, languages="bash|python"):
    return re.findall(rf"^```({languages})\n(.*?)^```$", page.read_text(), re.M | re.S)


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path):
    for module in ("torch", "accelerate"):
        if any(re.search(rf"\b{module}\b|(train|choose_weights)\.py", code) for _, code in blocks(page)):
            need(module)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shell = "__import__('subprocess').run(['bash', '-euo', 'pipefail', '-c', {!r}], check=True)\n"
    script = "".join(code if language == "python" else shell.format(code) for language, code in blocks(page))
    printed = run([sys.executable, "-c", script], tmp_path)
    for _, shown in blocks(page, "text") if page.parent.name == "guides" else ():
        for line in shown.splitlines():
            pattern = ".*".join(" +".join(map(re.escape, part.split())) for part in line.split("..."))
            assert re.search(pattern, printed), f"{line!r} is not in:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_ci_example_builds_the_starter_config(cli, tmp_path):
    cli("init", tmp_path)
    steps = yaml.safe_load((ROOT / "examples/ci/prepare-data.yml").read_text())["jobs"]["prepare"]["steps"]
    run(["bash", "-ec", next(step["run"] for step in steps if step.get("name"))], tmp_path)
    assert all((tmp_path / name).is_file() for name in steps[-1]["with"]["path"].split())


def test_the_map_of_the_code_names_every_package_and_only_files_that_exist():
    text, source = (ROOT / "CONTRIBUTING.md").read_text(), ROOT / "mixprep"
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert (ROOT / name).exists() or any(source.rglob(name)), name
    packages = {path.parent.name for path in source.glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)/` \|", text, re.MULTILINE)) == packages
