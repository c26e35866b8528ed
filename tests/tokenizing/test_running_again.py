import os
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from mixprep import table
from mixprep.storage.output import claim
from tests.factories import files_in, forget_parts, stored_texts, write_jsonl
from tests.inputs.writers import COMPRESSIONS, FORMATS
from tests.tokenizers_made import byte_backend, save


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"text": "one"}, {"text": "two"}])


def test_other_workers_are_up_to_date_and_a_moved_input_is_brought_up_to_date(
    tokenize, tiny, source, tmp_path
):
    first = tokenize(source)
    before, again = files_in(first.path), tokenize(source, "--workers", 3)
    assert "is up to date" in again.err and not again.json["changed"] and files_in(again.path) == before
    moved = tokenize(source.rename(tmp_path / "moved.jsonl"), tokenizer=shutil.copytree(tiny, tmp_path / "t"))
    assert moved.json["identity"] == first.json["identity"] and "tokenizing" not in moved.err
    assert set(table(moved.path)["file"]) == {str(tmp_path / "moved.jsonl")}


def test_what_differs_is_named(tokenize, tiny, source, tmp_path):
    tokenize(source)
    assert "max_length was unset and is now 9" in tokenize(source, "--max-length", 9, status=1).err
    edited = shutil.copytree(tiny, tmp_path / "edited")
    save(byte_backend([("o", "n")]), edited, eos_token="<eos>")
    assert "tokenizer has changed" in tokenize(source, tokenizer=edited, status=1).err
    status = source.stat()
    source.write_text(source.read_text().replace("one", "ten"))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "in.jsonl has changed" in tokenize(source, status=1).err
    assert stored_texts(tokenize(source, "--overwrite").path) == ["ten", "two"]


def test_a_changed_template_is_not_up_to_date(tokenize, tmp_path):
    path, template = (
        write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "completion": "b"}]),
        tmp_path / "t.jinja",
    )
    text = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    text += "{% if add_generation_prompt %}assistant: {% endif %}"
    template.write_text(text)
    tokenize(path, "--chat-template", template)
    template.write_text(text.replace(": ", "> "))
    assert "tokenizer has changed" in tokenize(path, "--chat-template", template, status=1).err


@pytest.mark.parametrize("name", ["jsonl", "csv.gz", "parquet"])
def test_the_same_bytes_for_any_worker_count(tokenize, tmp_path, name):
    format, dot, compression = name.partition(".")
    rows = [{"id": str(n), "text": "word " * (n % 50 + 1)} for n in range(600)]
    (path := tmp_path / f"in.{name}").write_bytes(COMPRESSIONS[dot + compression](FORMATS[format](rows)))
    one = tokenize(path, "--shard-bytes", 9000, "--workers", 1, out="1").path
    forget_parts()
    two = tokenize(path, "--shard-bytes", 9000, "--workers", 2, out="2").path
    assert files_in(one) == files_in(two)
    assert len(list(one.glob("train/*.arrow"))) > 4


@pytest.mark.parametrize("inside", [False, True], ids=["swapped in", "in the working directory"])
def test_overwrite_removes_only_what_mixprep_made(tokenize, cli, source, tmp_path, monkeypatch, inside):
    out = tokenize(f"old={source}").path
    cli("index", out, "--strategy", "random", "--batch-size", 1)
    own = {
        "notes.txt": b"mine",
        "old/notes.txt": b"too",
        "index/default/own.arrow": b"x",
        "in.jsonl": source.read_bytes(),
    }
    for name, data in own.items():
        (out / name).write_bytes(data)
    monkeypatch.chdir(out if inside else tmp_path)
    (out / "empty").mkdir()
    tokenize(out / "in.jsonl", "--overwrite")
    assert (out / "empty").is_dir()
    assert files_in(out) == files_in(tokenize(out / "in.jsonl", out="fresh").path) | own


def test_other_peoples_folders_and_inputs_are_safe(tokenize, source, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/dataset_dict.json").write_text("{}")
    assert "holds other files" in tokenize(source, out="theirs", status=1).err
    assert "was not made by mixprep" in tokenize(source, "--overwrite", out="theirs", status=1).err
    assert "is a file" in tokenize(source, "--overwrite", out="in.jsonl", status=2).err
    out = tokenize(source, "--keep-columns", "text").path
    assert "would replace the input" in tokenize(out, "--overwrite", status=2).err


def test_a_damaged_output_is_not_up_to_date(tokenize, source):
    next(tokenize(source).path.glob("train/*.arrow")).unlink()
    assert "missing or damaged" in tokenize(source, status=1).err


def test_a_second_run_on_one_folder_is_refused(tokenize, source, tmp_path):
    with claim(tmp_path / "out"):
        assert "another mixprep run" in tokenize(source, status=1).err
    tokenize(source)


def test_a_url_is_recorded_without_its_query(tokenize, source, tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        made = tokenize(f"{url}/in.jsonl?token=secret")
        assert "can't be fetched" in tokenize(f"{url}/none.jsonl", status=1).err
        server.shutdown()
    assert stored_texts(made.path) == ["one", "two"]
    assert "secret" not in (made.path / "mixprep.json").read_text()


def test_preview_writes_nothing(tokenize, source):
    made = tokenize(source, "--preview", 1)
    assert len(made.json["rows"]) == 1 and "in.jsonl, line 1" in made.out
    assert not made.path.exists()
