"""Each input file is tokenized once, whatever else changes."""

import gzip
import json
import os
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixprep import DataError, OptionError, Reader, RunOptions, TokenizeOptions, table, tokenize, verify
from mixprep.inputs import scanning
from mixprep.recipes.text import TextRecipe
from tests.factories import files_in, stored_texts, write_jsonl
from tests.mixing.conftest import read

ONE_WORKER = RunOptions(workers=1, overwrite=True)


def texts_of(number):
    return [f"File {number}, row {row}." + " And more." * row for row in range(10)]


def add_file(number, folder="corpus"):
    return write_jsonl(Path(folder, f"{number:02}.jsonl"), [{"text": text} for text in texts_of(number)])


@pytest.fixture
def tokenized(monkeypatch):
    """Gives how many rows have been tokenized since it was last called."""
    counts, call = [], TextRecipe.__call__
    monkeypatch.setattr(
        TextRecipe, "__call__", lambda self, batch: counts.append(len(batch)) or call(self, batch)
    )
    return lambda: sum(counts.pop() for _ in range(len(counts)))


@pytest.fixture(params=["mix", "tokenize"])
def build(request, bench, tiny):
    """Builds `out` from the folder `corpus`, by either command."""

    def call(out="out", **options):
        if request.param == "tokenize":
            return tokenize("corpus", out, TokenizeOptions(tokenizer=str(tiny), **options), ONE_WORKER)
        return bench.mix(
            {"path": "corpus", **options},
            tokenizer=str(tiny),
            out=out,
            run=ONE_WORKER,
            shuffle=False,
            select="first",
        )

    return call


def test_a_new_file_is_all_that_is_tokenized(build, tokenized):
    for number in range(0, 40, 2):
        add_file(number)
    build()
    assert tokenized() == 200
    add_file(7)
    build()
    assert tokenized() == 10
    expected = [text for number in sorted([7, *range(0, 40, 2)]) for text in texts_of(number)]
    assert stored_texts("out") == expected
    assert table("out")["file"].str.endswith("07.jsonl").sum() == 10
    verify("out")


def test_min_length_chooses_among_tokens(build, tokenized):
    add_file(1)
    build()
    assert tokenized() == 10
    for min_length in (70, 30, None):
        build(min_length=min_length)
        expected = [text for text in texts_of(1) if len(text) + 1 >= (min_length or 0)]
        assert stored_texts("out") == expected
        assert len(table("out", dropped=True)) == 10 - len(expected)
    assert tokenized() == 0


def test_holdout_amounts_names_and_moves_tokenize_nothing(bench, tiny, tokenized):
    for number in range(3):
        add_file(number)
    bench.mix("corpus", tokenizer=str(tiny))
    assert tokenized() == 30
    shutil.move("corpus", "moved")
    for keys in (
        {"holdout": 0.2},
        {"holdout_rows": 2, "holdout_by": "document"},
        {"rows": 5},
        {"name": "b"},
        {"expand": "file"},
    ):
        assert read(bench.mix({"path": "moved", **keys}, tokenizer=str(tiny)))
    assert tokenized() == 0


def test_either_command_takes_the_parts_of_the_other(bench, tiny, tokenized):
    add_file(1)
    tokenize("corpus", "one", TokenizeOptions(tokenizer=str(tiny)), ONE_WORKER)
    add_file(2)
    linked = bench.mix("corpus", tokenizer=str(tiny), materialize=False, index={"batch_size": 4})
    shutil.rmtree("one")
    tokenize("corpus", "both", TokenizeOptions(tokenizer=str(tiny)), ONE_WORKER)
    assert tokenized() == 20
    assert sum(len(batch["rows"]) for batch in Reader(linked["path"])) == 20


def test_a_damaged_part_is_made_again(build, tokenized, tmp_path):
    add_file(1), add_file(2)
    expected = files_in(Path(build()["path"]))
    shards = [*Path(os.environ["MIXPREP_CACHE"]).glob("sources/*.part/train/*")] or [
        *Path("out/train").glob("*.arrow")
    ]
    data = bytearray(shards[0].read_bytes())
    data[len(data) // 2] ^= 1
    shards[0].write_bytes(data)
    tokenized()
    assert files_in(Path(build()["path"])) == expected
    assert tokenized() == 10


def test_every_damaged_file_is_listed_and_the_finished_work_is_kept(build, tokenized):
    for number in range(40):
        add_file(number)
    long = "".join(json.dumps({"text": os.urandom(40).hex()}) + "\n" for _ in range(5000)).encode()
    pq.write_table(pa.table({"text": texts_of(0)}), "whole.parquet")
    damaged = {
        "00a.jsonl.gz": gzip.compress(b'{"text": "a"}\n' * 5)[:20],
        "10a.jsonl": b'{"text": "whole"}\n{"text": "cut sho',
        "25a.jsonl.gz": gzip.compress(long)[:-3000],
        "30a.parquet": Path("whole.parquet").read_bytes()[:-30],
    }
    for name, data in damaged.items():
        Path("corpus", name).write_bytes(data)
    with pytest.raises(DataError, match="4 files have failed") as raised:
        build()
    assert all(name in str(raised.value) for name in damaged) and not Path("out").exists()
    for name in damaged:
        Path("corpus", name).unlink()
    tokenized()
    build()
    assert tokenized() == 0
    assert stored_texts("out") == [text for number in range(40) for text in texts_of(number)]
    verify("out")


def test_damage_is_listed_for_all_sources(bench, tiny):
    for number in range(3):
        add_file(number).open("a").write('{"text": "cut' * (number != 1))
    with pytest.raises(DataError, match=r"(?s)2 sources have failed.*'corpus.00'.*'corpus.02'"):
        bench.mix({"path": "corpus", "expand": "file"}, tokenizer=str(tiny))


def test_a_hash_is_remembered_until_the_file_may_have_changed(build, monkeypatch):
    path, hashed, scan_block = add_file(1), [], scanning._scan_block
    monkeypatch.setattr(scanning, "_scan_block", lambda block: hashed.append(block) or scan_block(block))
    # A file that was written within the last tick of the file system's clock is hashed every time.
    time.sleep(0.1 if path.stat().st_ctime_ns % 10**9 else 2.1)
    build(), build()
    assert len(hashed) == 1
    status = path.stat()
    path.write_text(path.read_text().replace("File", "Pile"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    build()
    assert stored_texts("out")[0].startswith("Pile")


def test_a_file_that_changes_while_it_is_read_leaves_no_part(build, monkeypatch):
    path, scan_block = add_file(1), scanning._scan_block
    before = path.read_text()
    with monkeypatch.context() as patch:
        patch.setattr(
            scanning,
            "_scan_block",
            lambda block: (scan_block(block), path.write_text(before.replace("File", "Pile")))[0],
        )
        with pytest.raises(DataError, match="changed while it was read"):
            build()
    path.write_text(before)
    build()
    assert stored_texts("out") == texts_of(1)


def test_several_prepared_datasets_are_one_source(bench, tiny):
    options = TokenizeOptions(tokenizer=str(tiny), min_length=20)
    for number in (1, 2):
        tokenize([add_file(number), f"test={add_file(number + 5)}"], f"prepared{number}", options)
    tokenize(
        ["corpus/01.jsonl", "corpus/02.jsonl", "test=corpus/06.jsonl", "test=corpus/07.jsonl"],
        "whole",
        options,
    )
    keys = {"name": "web", "holdout": 0.2}
    whole = bench.mix(keys | {"path": "whole"})
    for materialize in (True, False):
        joined = bench.mix(keys | {"path": ["prepared1", "prepared2"]}, materialize=materialize)
        assert joined["identity"] == whole["identity"] and joined["kind"] == "sequences"
        for dropped in (False, True):
            found, expected = (table(each["path"], dropped=dropped) for each in (joined, whole))
            assert sorted(zip(found["file"], found["line"], strict=True)) == sorted(
                zip(expected["file"], expected["line"], strict=True)
            )
        verify(joined["path"])
    with pytest.raises(OptionError, match=r"both the prepared dataset .* and raw files"):
        bench.mix(keys | {"path": ["prepared1", "corpus/02.jsonl"]})
    tokenize("corpus/02.jsonl", "other", TokenizeOptions(tokenizer=str(tiny), keep_columns=("text",)))
    with pytest.raises(DataError, match="differ in their column 'text'"):
        bench.mix(keys | {"path": ["prepared1", "other"]})


def test_a_split_such_as_test_sft_is_carried_from_raw_and_prepared_alike(bench, tiny):
    paths = [str(add_file(1)), f"test_sft={add_file(2)}"]
    tokenize(paths, "prepared", TokenizeOptions(tokenizer=str(tiny)))
    raw, prepared = (
        bench.mix({"name": "a", "path": path}, tokenizer=str(tiny)) for path in (paths, "prepared")
    )
    assert raw["identity"] == prepared["identity"] and raw["splits"]["test_sft"]["rows"] == 10
