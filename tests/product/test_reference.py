import json
import runpy

import pytest
import yaml
from jsonschema import Draft7Validator

from tests.conftest import ROOT
from tests.needs import need

SCHEMA = ROOT / "mixprep/mixing/config/mixture.schema.json"


def faults(config):
    return list(Draft7Validator(json.loads(SCHEMA.read_text())).iter_errors(config))


def test_the_reference_is_that_of_the_code():
    need("torch")
    for path, content in runpy.run_path(ROOT / "docs/reference/generate.py")["generated"]().items():
        assert path.read_text() == content, f"{path.name} is outdated: run `make reference`"
        assert "|  |\n" not in content, f"an option in {path.name} has no docstring"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/configs/*.yaml")), ids=lambda path: path.name)
def test_the_schema_takes_the_examples(path):
    assert not faults(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize("source", [{"wieght": 1}, {"weight": "heavy"}, {"select": "best"}])
def test_the_schema_marks_mistakes(source):
    assert faults({"sources": [{"path": "a.jsonl"} | source]})


def test_the_starter_config_points_to_the_schema(cli, tmp_path):
    cli("init", tmp_path)
    config = (tmp_path / "mixture.yaml").read_text()
    pointer = config.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert (tmp_path / pointer).read_bytes() == SCHEMA.read_bytes()
    assert not faults(yaml.safe_load(config))
