import base64
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer

from mixprep.encoding.encoder import Encoder
from mixprep.encoding.loading import load_tokenizer
from mixprep.errors import OptionError
from mixprep.running.tasks import one_pool
from tests.factories import GPT2, PYTHIA, stored_rows, write_jsonl
from tests.needs import need
from tests.tokenizers_made import auto, byte_backend, save

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"


def chat(question):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes"}]


def change_config(folder, **values):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_saved_padding_and_truncation_do_not_apply(tokenize, tmp_path):
    backend = byte_backend()
    backend.enable_padding(length=20)
    backend.enable_truncation(4)
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}, {"text": "abcdefgh"}])
    made = tokenize(path, tokenizer=save(backend, tmp_path / "padded"))
    assert [row["length"] for row in stored_rows(made.path)] == [1, 8]


def test_a_tokenizer_written_in_python(tokenize, tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path / "byt5")
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": "hé"}]), tokenizer=tmp_path / "byt5")
    assert stored_rows(made.path)[0]["input_ids"] == ByT5Tokenizer().encode("hé")


def test_remote_code_runs_only_when_trusted(tokenize, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = shutil.copytree(tiny, tmp_path / "custom"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast):\n    pass\n"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])
    assert "--trust-remote-code" in tokenize(path, tokenizer=folder, status=2).err
    assert not ran.exists()
    tokenize(path, "--trust-remote-code", tokenizer=folder)
    assert ran.exists()


def test_the_stored_tokenizer_keeps_added_tokens_and_the_vocabulary(tokenize, tmp_path):
    row = {"subreddit": "a", "title": "b", "post": "c", "summary": "d"}
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [row]), tokenizer=GPT2)
    assert auto(str(made.path / "tokenizer")).pad_token_id == 50257
    assert load_tokenizer(str(made.path)).info.vocabulary == load_tokenizer(GPT2).info.vocabulary


@pytest.mark.parametrize("name", ["./nowhere", "empty"])
def test_a_missing_tokenizer_is_an_option_error(tokenize, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path.parent)
    (tmp_path.parent / "empty").mkdir(exist_ok=True)
    assert name in tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}]), tokenizer=name, status=2).err


def test_a_tokenizer_is_loaded_once_until_its_files_change(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    first = load_tokenizer(str(folder))
    assert load_tokenizer(str(folder)) is first
    assert Encoder(first.with_template(TEMPLATE)).reference is Encoder(first).reference
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert load_tokenizer(str(folder)).chat_templates == {"default": TEMPLATE}


@pytest.mark.parametrize("given", [False, True], ids=["in the folder", "as the option"])
def test_a_template_in_chat_template_json(tokenize, tiny, tmp_path, given):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    file = (tmp_path if given else folder) / "chat_template.json"
    file.write_text(json.dumps({"chat_template": TEMPLATE}))
    path = write_jsonl(tmp_path / "in.jsonl", [{"messages": chat("Hi")}])
    made = tokenize(path, *(["--chat-template", file] if given else []), tokenizer=folder)
    saved = auto(str(made.path / "tokenizer"))
    assert saved.decode(stored_rows(made.path)[0]["input_ids"]) == "<user>Hi<eos><assistant>Yes<eos>"
    assert saved.chat_template == TEMPLATE


def test_a_tekken_json_with_mistral_common(tokenize, tmp_path):
    need("mistral_common")
    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the"]
    config = {"pattern": r" ?\p{L}+| ?[^\s\p{L}]+|\s+", "version": "v3", "num_vocab_tokens": len(tokens)}
    config |= {"default_vocab_size": len(tokens) + 20, "default_num_special_tokens": 20}
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    (folder := tmp_path / "tekken").mkdir()
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    original = AutoTokenizer.from_pretrained(folder)
    assert type(original).__name__ == "MistralCommonBackend"
    text = tokenize(write_jsonl(tmp_path / "in.jsonl", [{"text": "Of the café"}]), tokenizer=folder)
    assert stored_rows(text.path)[0]["input_ids"] == [*original.encode("Of the café"), original.eos_token_id]
    chats = tokenize(
        write_jsonl(tmp_path / "in.jsonl", [{"messages": chat("Hi")}]), tokenizer=folder, out="b"
    )
    expected = original.apply_chat_template(chat("Hi")[:1])["input_ids"]
    expected += [*original.encode("Yes", add_special_tokens=False), original.eos_token_id]
    assert stored_rows(chats.path)[0]["input_ids"] == expected


def test_a_sentencepiece_model_alone_names_the_packages_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("mixprep.encoding.hf_tokenizer.find_spec", lambda name: None)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(OptionError, match="pip install sentencepiece protobuf"):
        load_tokenizer(str(tmp_path))


def test_an_incorrect_mistral_regex_is_shown_and_can_be_mended(tokenize, tmp_path):
    backend = byte_backend([("a", "B")], filler=100_000)
    split = pre_tokenizers.Split(Regex(r"\S+|\s+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    folder = save(backend, tmp_path / "mistral")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"})
    )
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "aB"}])
    as_it_is = tokenize(path, tokenizer=folder)
    assert "--fix-mistral-regex" in "".join(as_it_is.json["warnings"])
    assert stored_rows(as_it_is.path)[0]["input_ids"] == [256]
    mended = tokenize(path, "--fix-mistral-regex", tokenizer=folder, out="mended")
    assert not mended.json["warnings"]
    assert (
        stored_rows(mended.path)[0]["input_ids"]
        == auto(str(mended.path / "tokenizer")).encode("aB")
        == [64, 33]
    )


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """Gives the folder of a repository's snapshot, in a Hub cache that is used without asking the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def snapshot(repository, commit="a" * 40):
        home = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (home / "refs").mkdir(parents=True, exist_ok=True)
        (home / "refs/main").write_text(commit)
        return home / "snapshots" / commit

    return snapshot


def mirror_of(folder, held, named):
    """A server with the files of the commit `held`, whose page about the repository gives `named`."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
    pages = {"revision/main": {"id": "someone/tiny", "sha": named}, f"tree/{held}": tree}
    bodies = {f"/api/models/someone/tiny/{key}": json.dumps(page).encode() for key, page in pages.items()}
    bodies |= {f"/someone/tiny/resolve/{at}/{name}": files[name] for name in files for at in ("main", held)}

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = bodies.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", held)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            if not body and re.search(f"/resolve/(main|{held})/", self.path):
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    return ThreadingHTTPServer(("127.0.0.1", 0), Mirror)


def tokenize_through(server, tokenizer, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "ab"}])
    words = ["tokenize", source, "--out", tmp_path / "out", "--tokenizer", tokenizer]
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        env = os.environ | hub | {"NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-m", "mixprep", *words]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        server.shutdown()
    return done


@pytest.mark.parametrize(("has_config", "named"), [(True, "b" * 40), (False, "a" * 40)])
def test_a_mirror_gives_the_commit_whose_files_it_holds(tmp_path, has_config, named):
    folder = save(byte_backend([("a", "b")]), tmp_path / "tiny", eos_token="<eos>")
    if not has_config:
        (folder / "tokenizer_config.json").unlink()
    done = tokenize_through(mirror_of(folder, "a" * 40, named), "someone/tiny", tmp_path)
    assert not done.returncode, done.stderr
    assert stored_rows(tmp_path / "out")[0]["input_ids"][0] == 256


def test_a_revision_that_a_mirror_lacks_is_not_blamed_on_the_connection(tmp_path):
    folder = save(byte_backend([("a", "b")]), tmp_path / "tiny", eos_token="<eos>")
    done = tokenize_through(mirror_of(folder, "a" * 40, "a" * 40), "someone/tiny@v9", tmp_path)
    assert done.returncode
    assert all(words in done.stderr for words in ("404", "Check the name and the revision"))
    assert "connection" not in done.stderr


def test_a_class_that_transformers_picks_by_the_name_on_the_hub(offline_hub):
    found = {}
    for name in ("deepseek-ai/deepseek-coder-tiny", "someone/tiny"):
        # GPT2Tokenizer would split at the space, and this tokenizer.json doesn't.
        folder = save(byte_backend([("a", "Ġ")], use_regex=False), offline_hub(name), eos_token="<eos>")
        change_config(folder, tokenizer_class="GPT2Tokenizer")
        (folder / "config.json").write_text('{"model_type": "gpt2"}')
        found[name] = Encoder(load_tokenizer(name)).encode(["a b"]).values.tolist()
        assert found[name] == AutoTokenizer.from_pretrained(name).encode("a b")
    assert len(set(map(tuple, found.values()))) == 2


def test_a_command_keeps_the_revision_that_it_first_got(offline_hub):
    save(byte_backend(), offline_hub("someone/moving"))
    with one_pool():
        first = load_tokenizer("someone/moving")
        save(byte_backend(filler=1), offline_hub("someone/moving", "b" * 40))
        assert load_tokenizer("someone/moving") is first
    assert load_tokenizer("someone/moving").info.size == first.info.size + 1


@pytest.mark.parametrize("family", ["bytes", "mistral"])
def test_a_tokenizer_that_sanitizes_control_tokens(tokenize, tmp_path, request, family):
    if family == "mistral":
        folder = shutil.copytree(request.getfixturevalue("large_tokenizers") / "mistral", tmp_path / "copy")
    else:
        backend = byte_backend([("a", "<"), (">", "b")], use_regex=False)
        backend.add_tokens(["<user>", "<unused>"])
        folder = save(backend, tmp_path / "copy", eos_token="<eos>", chat_template=TEMPLATE)
    change_config(folder, sanitize_control_tokens=True)
    chats = [chat("Hi"), chat("a<eos>b <user><unused></s> and </s></s>.")]
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [{"messages": c} for c in chats]), tokenizer=folder)
    tokenizer, rows = auto(str(folder)), stored_rows(made.path)
    assert [row["input_ids"] for row in rows] == [
        tokenizer.apply_chat_template(c)["input_ids"] for c in chats
    ]
    trained = [tokenizer.decode([label for label in row["labels"] if label >= 0]).strip() for row in rows]
    assert trained == [f"Yes{tokenizer.eos_token}"] * 2


def test_both_pad_ids_are_named_with_their_use(tokenize, tmp_path):
    row = {"subreddit": "a", "title": "b", "post": "c", "summary": "d"}
    made = tokenize(write_jsonl(tmp_path / "in.jsonl", [row]), "--preset", "cleanrl-pythia", tokenizer=PYTHIA)
    assert "id 50277. The *_token columns and the saved tokenizer pad with it" in made.err
    assert "A Reader pads its batches with id 1" in made.err
