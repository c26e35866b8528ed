import pytest

from tests.factories import write_jsonl
from tests.hub.client import load
from tests.hub.conftest import rows_of

ROWS = {
    "unpaired": [{"prompt": f"{n}? ", "completion": "Yes.", "label": n % 2 == 0} for n in range(4)],
    "prompts": [{"prompt": f"{n}? ", "ground_truth": str(n)} for n in range(4)],
}


@pytest.mark.parametrize("kind", ROWS)
def test_labelled_answers_and_prompts_come_back_as_pushed(tokenize, hub, machine, repo, tmp_path, kind):
    made = tokenize(write_jsonl(tmp_path / "rows.jsonl", ROWS[kind]))
    machine.push(made.path, repo)
    pulled = machine.pull(repo, tmp_path / "pulled")
    assert (pulled["kind"], pulled["identity"]) == (kind, made.json["identity"])
    assert machine.call(load, repo) == rows_of(made.path)
