"""`hf://` in a config means what it means to every command."""

import json

from mixprep.remote.opening import open_dataset
from tests.hub.conftest import rows_of
from tests.hub.test_inputs import CARD, lines


def mix(machine, tmp_path, out, *sources, **keys):
    (tmp_path / "c.json").write_text(json.dumps({"sources": sources} | keys))
    return machine.cli("mix", tmp_path / "c.json", "--out", tmp_path / out, "--workers", 1, "--json").json


def test_raw_rows_are_read_as_by_their_id_and_pinned_to_a_commit(hub, machine, repo, tmp_path):
    english = {"en/a.jsonl": lines("one"), "en/b.jsonl": lines("two")}
    hub.add(repo, english | {"de/a.jsonl": lines("eins"), "README.md": CARD})
    forms = [{"path": f"hf://datasets/{repo}", "config": "de"}, {"path": f"hf://datasets/{repo}:de"}]
    for form in [*forms, {"path": f"{repo}:de"}]:
        # With no --overwrite, so other rows would be refused.
        mix(machine, tmp_path, "out", form | {"name": "web"})
        assert not mix(machine, tmp_path, "out", form | {"name": "web"})["changed"]
    assert [row["text"] for row in rows_of(tmp_path / "out")["train"]] == ["eins"]
    assert len(open_dataset(tmp_path / "out").manifest.options["sources"][0]["revision"]) == 40


def test_a_pushed_mixture_is_a_source_and_a_run_to_go_on_from(machine, repo, data, tmp_path):
    source, index = {"name": "chat", "path": str(data)}, {"batch_size": 4}
    mix(machine, tmp_path, "first", source, index=index)
    second = mix(machine, tmp_path, "second", source, index=index, after={"path": "first", "step": 5})
    machine.push(second["path"], repo)
    url = f"hf://datasets/{repo}"
    machine.pull(repo, tmp_path / "pulled")
    for out, path in (("third", url), ("fourth", "pulled")):
        result = mix(machine, tmp_path, out, source, after={"path": path, "step": 2})
        assert result["splits"]["train"]["rows"] == 32
    pushed, local = (
        mix(machine, tmp_path, out, {"name": "a", "path": path})
        for out, path in (("x", url), ("y", "second"))
    )
    assert pushed["identity"] == local["identity"]


def test_the_files_beside_a_pushed_mixture_are_not_taken_for_foreign_data(hub, machine, repo, tmp_path):
    card = b"---\nconfigs:\n- config_name: raw\n  data_dir: raw\n---\n"
    hub.add(repo, {"README.md": card, "raw/train.parquet": b"theirs"})
    (tmp_path / "a.jsonl").write_bytes(lines("one"))
    mix(machine, tmp_path, "out", "a.jsonl")
    assert machine.push(tmp_path / "out", f"{repo}:mixed", "--no-plots")["changed"]
    assert "mixed/origins.arrow" in hub.repos[repo].files()
    assert not machine.push(tmp_path / "out", f"{repo}:mixed", "--no-plots")["changed"]
