"""The `>>>` examples in the source run, and give what they show."""

import doctest
from importlib import import_module

import pytest

from tests.conftest import ROOT
from tests.needs import need

WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "mixprep").rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples(module, tmp_path, monkeypatch):
    if module.startswith("mixprep.torch"):
        need("torch")
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(import_module(module))
    assert tried and not failed
