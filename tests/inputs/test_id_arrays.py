"""Megatron's files and bare arrays come in with their ids and borders, or are refused."""

import gzip
import json
import struct
from pathlib import Path

import fsspec
import numpy as np
import pytest

import mixprep
from mixprep import MixprepError, RunOptions, TokenizeOptions
from tests.factories import GPT2, SMOL, stored_rows, write_jsonl
from tests.needs import need

END = 256
pytestmark = pytest.mark.filterwarnings("ignore")


def documents(count=60, end=END, size=256, seed=0):
    random = np.random.default_rng(seed)
    lengths = [*random.integers(0, 40, count - 1), 700]
    return [[*random.integers(3, size, length).tolist(), end] for length in random.permutation(lengths)]


def write_array(path, rows, dtype="uint16"):
    Path(path).parent.mkdir(exist_ok=True)
    np.concatenate(rows).astype(dtype).tofile(path)
    return path


def write_megatron(prefix, rows, dtype=np.uint16, *, sentence=1000):
    """With megatron-core's own builder. A document is several sequences if it is longer than a `sentence`."""
    builder = need("megatron.core.datasets.indexed_dataset").IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for row in rows:
        builder.add_document(row, [len(row[at : at + sentence]) for at in range(0, len(row), sentence)])
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.fixture
def read(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(inputs, **options):
        options = TokenizeOptions(**{"tokenizer": str(tiny)} | options)
        call.result = mixprep.tokenize(inputs, "out", options, RunOptions(workers=1, overwrite=True))
        return [row["input_ids"] for row in stored_rows(Path("out"), "train")]

    return call


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
@pytest.mark.parametrize(("sentence", "shard_bytes"), [(1000, 10**6), (7, 300)])
def test_megatrons_documents_are_the_rows(read, cli, dtype, sentence, shard_bytes):
    rows = documents()
    write_megatron("a", [*rows[:5], [], *rows[5:]], dtype, sentence=sentence)
    assert read("a.idx", shard_bytes=shard_bytes) == rows
    assert read.result["splits"]["train"]["dropped"] == {"empty": 1}
    assert read.result["columns"]["unread"] == []
    cli("verify", "out")


def test_megatrons_pair_is_one_input_however_it_is_named(read):
    Path("data").mkdir()
    write_megatron("data/a", rows := documents())
    store = fsspec.filesystem("memory")
    for name in ("a.idx", "a.bin"):
        store.pipe(f"{Path.cwd()}/store/{name}", Path("data", name).read_bytes())
    for folder in ("data", f"memory://{Path.cwd()}/store"):
        for names in ([""], ["/a"], ["/a.idx"], ["/a.bin"], ["/*"], ["/*.idx"], ["/a.idx", "/a.bin"]):
            assert read([folder + name for name in names], shard_bytes=2000) == rows
            assert not read.result["warnings"]


def test_other_borders_for_the_same_ids_are_another_input(read, tiny):
    write_megatron("a", [[1, 2, END], [3, END]])
    read("a")
    write_megatron("a", [[1, 2, END, 3, END]])
    with pytest.raises(MixprepError, match=r"a\.bin has changed"):
        mixprep.tokenize("a", "out", TokenizeOptions(tokenizer=str(tiny)))
    assert read("a") == [[1, 2, END, 3, END]]


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        ("bin", lambda data: data[:-2], "doesn't describe"),
        ("bin", lambda data: data + b"\0\0", "doesn't describe"),
        ("idx", lambda data: data[:-8], "is cut short"),
        ("idx", lambda data: data[:5], "is no index"),
        ("idx", lambda data: data[:74] + b"\xff" + data[75:], "doesn't describe"),
        ("idx", lambda data: data[:-41] + b"\x7f" + data[-40:], "doesn't describe"),
    ],
)
def test_a_damaged_pair_is_refused(read, ending, damage, message):
    write_megatron("a", documents())
    Path(f"a.{ending}").write_bytes(damage(Path(f"a.{ending}").read_bytes()))
    with pytest.raises(MixprepError, match=message):
        read("a", shard_bytes=200)


def test_half_a_pair_is_refused(read):
    write_megatron("a", documents())
    Path("a.bin").rename("b.bin")
    with pytest.raises(MixprepError, match=r"Put NAME\.idx and NAME\.bin in one folder"):
        read("a.idx")
    with pytest.raises(MixprepError, match=r"has no \.idx beside it.*--token-type"):
        read("b.bin")


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("shard_bytes", [30, 1000, 10**6])
def test_an_arrays_documents_end_at_the_end_token(read, dtype, shard_bytes):
    rows = [[END], *documents(20), [5, 6]]
    assert read(write_array("a.bin", rows, dtype), token_type=dtype, shard_bytes=shard_bytes) == rows
    [warning] = read.result["warnings"]
    assert f"a.bin, token {sum(map(len, rows)) - 1}: " in warning and "doesn't end with" in warning


def test_a_document_may_be_far_longer_than_a_shard(read):
    rows = [[7, END], [9] * 300_000 + [END], [8, END]]
    assert read(write_array("a.npy", rows), token_type="uint16", shard_bytes=50_000) == rows
    with pytest.raises(MixprepError, match=r"a\.npy, token 3: the row has over 200,000 bytes"):
        read("a.npy", token_type="uint16", shard_bytes=50_000, max_row_bytes=200_000)


def test_ids_get_larger_shards_than_text_unless_a_size_is_given(tiny, tmp_path):
    source = write_array(tmp_path / "a.bin", [np.tile(np.uint16([5] * 999 + [END]), 15_000)])
    counts, identities = [], set()
    for size in (None, 8_000_000):
        options = TokenizeOptions(tokenizer=str(tiny), token_type="uint16", shard_bytes=size)
        out = tmp_path / f"out-{size}"
        identities.add(mixprep.tokenize(source, out, options, RunOptions(workers=1))["identity"])
        counts.append(len(list(out.glob("train/*.arrow"))))
    assert counts == [2, 4]
    assert len(identities) == 1


def test_every_format_gives_one_identity_and_the_same_keys(read):
    rows, found = documents(), set()
    ids = np.concatenate(rows).astype(np.uint16)
    np.save("numpy.npy", ids)
    Path("llmc.bin").write_bytes(struct.pack("<3i", 20240520, 1, len(ids)).ljust(1024, b"\0") + ids.tobytes())
    write_jsonl(Path("rows.jsonl"), [{"input_ids": row} for row in rows])
    for path in ("numpy.npy", "llmc.bin", "rows.jsonl"):
        assert max(map(len, read(path, max_length=100))) == 100
        [shard] = json.loads(Path("out/mixprep.json").read_text())["splits"]["train"]["shards"]
        found.add((read.result["identity"], shard["keys"]))
    assert len(found) == 1


def test_ids_that_spell_the_mark_of_gzip_are_ids(read):
    rows = [[0x8B1F, 8, 50256]]
    assert read(write_array("a.bin", rows), token_type="uint16", tokenizer=GPT2) == rows


def test_the_folders_of_nanogpt_and_olmo(read):
    rows = documents()
    write_array("nano/train.bin", rows)
    write_array("nano/val.bin", documents(5, seed=1))
    Path("nano/input.txt").write_text("The text.")
    assert read("nano", token_type="uint16") == rows and read.result["splits"]["validation"]["rows"] == 5
    write_array("olmo/part-0.npy", rows, "uint32")
    Path("olmo/part-0.csv.gz").write_bytes(gzip.compress(b"0,5,id\n"))
    assert read("olmo", token_type="uint32") == rows and not read.result["warnings"]
    write_array("olmo/labels_mask.npy", [[0, 1, 1, 1] * 50], "bool")
    with pytest.raises(MixprepError, match=r"labels_mask\.npy holds a mask"):
        read("olmo", token_type="uint32")


def test_an_array_beside_other_rows_is_no_data(read):
    write_jsonl(Path("data/a.jsonl"), [{"text": "a"}])
    write_array("data/embeddings.npy", documents())
    assert len(read("data")) == 1
    with pytest.raises(MixprepError, match="--token-type is for arrays of ids"):
        read("data", token_type="uint16")


@pytest.mark.parametrize(
    ("rows", "written", "options", "message"),
    [
        # This tokenizer's end token is 0, so each id would be a document.
        (documents(end=0), "uint32", {"tokenizer": SMOL}, "Give --token-type uint32"),
        (documents(61)[:-1] * 2, "uint16", {"token_type": "uint32"}, "Give --token-type uint16"),
        ([[1, 2, END]], "uint16", {"token_type": "uint32"}, "no whole number of uint32"),
        (documents(end=2), "uint16", {}, "none of its first .* is 256.*--tokenizer"),
        ([[5, END], [6, 50_000, END]], "uint16", {}, "token 3.*it has the id 50000"),
        (documents(), "uint16", {"recipe": "text"}, "--recipe tokens"),
    ],
)
def test_a_wrong_type_or_tokenizer_is_refused(read, rows, written, options, message):
    with pytest.raises(MixprepError, match=message):
        read(write_array("a.bin", rows, written), **{"token_type": "uint16"} | options)


def test_megatrons_ids_show_a_wrong_tokenizer_though_they_are_in_range(read):
    write_megatron("a", rows := documents(end=2))
    with pytest.raises(MixprepError, match="end with the id 2, which ends none"):
        read("a")
    assert read("a", end_token="none") == rows and not read.result["warnings"]
    with pytest.raises(MixprepError, match="says that its ids are uint16"):
        read("a", token_type="uint32")


def test_a_file_with_no_end_token_can_be_one_document(read):
    write_array("a.bin", [[5, 6, 7] * 100])
    assert read("a.bin", token_type="uint16", end_token="none", shard_bytes=100) == [[5, 6, 7] * 100]


def test_where_and_map_apply(read):
    write_array("a.bin", rows := documents())
    assert read("a.bin", token_type="uint16", where="length > 20") == [row for row in rows if len(row) > 20]
    Path("f.py").write_text("def f(row):\n    return {'input_ids': row['input_ids'][-2:]}\n")
    assert read("a.bin", token_type="uint16", map="f.py:f") == [row[-2:] for row in rows]


def test_they_are_sources_of_a_mixture(read, tiny):
    write_megatron("a", first := documents())
    write_array("b.bin", second := documents(seed=1))
    write_jsonl(Path("c.jsonl"), [{"text": "a"}])
    config = {"tokenizer": str(tiny), "token_type": "uint16", "sources": ["a", "b.bin", "c.jsonl"]}
    mixprep.mix(config, "mixed", run=RunOptions(workers=1))
    rows = stored_rows(Path("mixed"), "train")
    assert sorted(row["input_ids"] for row in rows if row["source"] != "c") == sorted(first + second)
    with pytest.raises(MixprepError, match="holds ids, which need the"):
        mixprep.mix({"sources": ["a"]}, "raw")
