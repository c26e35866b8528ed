"""`export --for`. real_loaders.py opens the same files with each trainer's own code."""

import gzip
import pickle
import shlex
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import mixprep
from mixprep import DataError, OptionError
from mixprep.remote.opening import open_dataset
from tests.exporting.conftest import FEEDBACK, QUESTIONS, user
from tests.factories import SMOL, make_dataset, stored_rows, write_jsonl

LENGTHS = {"train": [5, 12, 3, 9] * 5, "validation": [4, 6]}


def paths_of(result, split="train", ending=""):
    return [Path(result["path"], name) for name in result["splits"][split]["files"] if name.endswith(ending)]


def parquet_rows(result, split="train"):
    return [row for path in paths_of(result, split) for row in pq.read_table(path).to_pylist()]


def saved_rows(folder, split="train"):
    import datasets

    return datasets.load_from_disk(folder)[split].to_list()


def model_row(ids, labels, prefix=""):
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": [1] * len(ids), f"{prefix}labels": labels}


def joined(rows, column="input_ids"):
    return [value for row in rows for value in row[column]]


@pytest.mark.parametrize("prompt", [None, 2])
def test_axolotl_and_llamafactory_get_ids_mask_and_labels_and_nothing_else(export_for, tmp_path, prompt):
    data = make_dataset(tmp_path / "data", LENGTHS, prompt=prompt, shard_rows=7)
    axolotl, factory = (export_for(trainer, data, shard_bytes=500) for trainer in ("axolotl", "llamafactory"))
    assert len(factory["splits"]["train"]["files"]) > 1
    for split, lengths in LENGTHS.items():
        rows = stored_rows(data, split)
        expected = [model_row(row["input_ids"], row.get("labels", row["input_ids"])) for row in rows]
        assert parquet_rows(axolotl, split) == saved_rows(factory["path"], split) == expected
        assert axolotl["splits"][split]["rows"] == factory["splits"][split]["rows"] == len(lengths)
    assert yaml.safe_load(axolotl["config"])["sequence_len"] == 12
    assert yaml.safe_load(factory["config"])["tokenized_path"] == factory["path"]


def test_llamafactory_pairs_hold_the_prompt_masked(export_for, tmp_path):
    result = export_for("llamafactory", make_dataset(tmp_path / "data", [4], prompt=2, pairs=True))
    assert saved_rows(result["path"]) == [
        model_row([1, 2, 3, 4], [-100, -100, 3, 4], "chosen_")
        | model_row([1, 2, 3], [-100, -100, 3], "rejected_")
        | dict.fromkeys(["images", "videos", "audios"])
    ]


def test_llamafactory_kto_rows_have_their_tag_and_the_answer_of_the_row_before(export_for, prepare):
    data = prepare("feedback", FEEDBACK)
    stored, rows = stored_rows(data), saved_rows(export_for("llamafactory", data, shard_bytes=200)["path"])
    assert [row["kto_tags"] for row in rows] == [True, False, True]
    for row, own, before in zip(rows, stored, stored[-1:] + stored[:-1], strict=True):
        prompt, answer = (
            own["input_ids"][: own["prompt_length"]],
            before["input_ids"][before["prompt_length"] :],
        )
        assert (row["input_ids"], row["labels"]) == (own["input_ids"], own["labels"])
        assert (row["kl_input_ids"], row["kl_labels"]) == (prompt + answer, [-100] * len(prompt) + answer)


def test_verl_gets_messages_the_right_answer_and_the_other_columns(export_for, prepare):
    result = export_for("verl", prepare("sums", QUESTIONS, recipe="prompt"))
    assert parquet_rows(result)[1] == {
        "data_source": "sums",
        "prompt": user("20 + 20?"),
        "reward_model": {"style": "rule", "ground_truth": "40"},
        "extra_info": {"split": "train", "index": 1, "answer": 40, "level": "L20"},
    }


def test_verl_rows_that_were_made_for_it_keep_their_fields(export_for, prepare):
    row = {
        "data_source": "search",
        "prompt": user("Who?"),
        "ability": "facts",
        "reward_model": {"style": "rule", "ground_truth": {"target": ["a", "b"]}},
        "extra_info": {"split": "own", "index": 7},
    }
    assert parquet_rows(export_for("verl", prepare("own", [row], recipe="prompt"))) == [row]


def test_verl_takes_a_named_ground_truth_and_counts_prompts_without_one(export_for, prepare, caplog):
    data = prepare("levels", [{"prompt": user("a"), "level": "L1"}, {"prompt": user("b")}], recipe="prompt")
    with pytest.raises(OptionError, match="Did you mean 'level'"):
        export_for("verl", data, ground_truth="levle")
    assert [row["reward_model"] for row in parquet_rows(export_for("verl", data, ground_truth="level"))] == [
        {"style": "rule", "ground_truth": "L1"},
        {"style": "model", "ground_truth": None},
    ]
    assert "1 of the 2 prompts in split 'train' have no ground truth" in caplog.text


@pytest.mark.parametrize("size", [50_257, 65_536])
def test_nanogpt_gets_bare_arrays(export_for, tmp_path, size):
    data = make_dataset(tmp_path / "data", LENGTHS, size=size, first=size - 50, shard_rows=7)
    folder = Path(export_for("nanogpt", data)["path"])
    for name, split in {"train.bin": "train", "val.bin": "validation"}.items():
        assert np.memmap(folder / name, np.uint16, "r").tolist() == joined(stored_rows(data, split))
    meta = [pickle.loads(path.read_bytes()) for path in folder.glob("meta.pkl")]
    assert meta == ([{"vocab_size": size}] if size > 50_304 else [])


@pytest.mark.parametrize(("size", "dtype"), [(65_536, np.uint16), (65_540, np.uint32)])
def test_olmo_gets_bare_ids_masks_and_borders(export_for, tmp_path, size, dtype):
    data = make_dataset(tmp_path / "data", LENGTHS, size=size, first=size - 50, prompt=2)
    result, rows = export_for("olmo", data), stored_rows(data)
    ids, borders, mask = paths_of(result)
    assert np.fromfile(ids, dtype).tolist() == joined(rows)
    assert np.fromfile(mask, bool).tolist() == [label != -100 for label in joined(rows, "labels")]
    assert gzip.decompress(borders.read_bytes()).decode().splitlines()[:3] == ["0,5", "5,17", "17,20"]
    assert result["splits"]["train"]["rows"] == 20


@pytest.mark.parametrize(
    ("trainer", "shape", "message"),
    [
        ("nanogpt", {"prompt": 2}, "4 of the 7 tokens .* Add --drop-mask"),
        ("nanogpt", {"size": 65_537}, "16-bit ids"),
        ("olmo", {"prompt": 1, "pairs": True}, "holds pairs"),
        ("axolotl", {"prompt": 1, "pairs": True}, "holds pairs"),
        ("verl", {"prompt": 2}, "--recipe prompt"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(export_for, tmp_path, trainer, shape, message):
    with pytest.raises(DataError, match=message):
        export_for(trainer, make_dataset(tmp_path / "data", [4, 3], **shape))
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize("trainer", ["axolotl", "llamafactory", "nanogpt", "olmo"])
def test_a_trainer_that_reads_no_url_is_told_to_copy_the_export(tmp_path, trainer):
    url, options = f"memory://{tmp_path.name}/web", mixprep.ExportOptions(trainer=trainer)
    data = make_dataset(tmp_path / "data", LENGTHS)
    first, *rest = mixprep.export(data, url, options, mixprep.RunOptions(workers=1))["config"].splitlines()
    if trainer == "olmo":
        assert f"'{url}/train-" in "".join(rest)
    else:
        assert first.startswith("# ") and f"Copy '{url}' to '/path/to/web'" in first
        assert "/path/to/web" in "".join(rest) and url not in "".join(rest)


def test_a_folder_with_a_space_stays_one_path(cli, tmp_path):
    data, out = make_dataset(tmp_path / "data", [4, 5]), tmp_path / "Ann's data"
    shown = cli("export", data, "--format", "megatron", "--out", out, "--workers", 1).out
    [prefix] = shlex.split(shown.partition("Data path of train:")[2])
    assert Path(f"{prefix}.idx").is_file()
    names = {}
    exec(cli("export", data, "--for", "nanogpt", "--out", out, "--overwrite", "--json").json["config"], names)
    assert Path(names["dataset"], "train.bin").is_file()


def test_olmo_is_told_the_token_that_ends_plain_text(export_for, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "One"}, {"text": "Two"}])
    options = mixprep.TokenizeOptions(tokenizer=SMOL, end_token="<|endoftext|>")
    mixprep.tokenize(source, tmp_path / "text", options)
    assert open_dataset(tmp_path / "text").manifest.tokenizer.eos_id == 2
    assert "eos_token_id=0," in export_for("olmo", tmp_path / "text")["config"]


def test_bad_answers_and_tools_are_not_lost_in_silence(export_for, prepare):
    feedback = prepare("feedback", FEEDBACK)
    for trainer in ("axolotl", "olmo", "nanogpt"):
        with pytest.raises(DataError, match="answers marked as good or bad"):
            export_for(trainer, feedback)
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    with pytest.raises(DataError, match="have their own tools"):
        export_for("verl", prepare("calls", [QUESTIONS[0] | {"tools": tools}], recipe="prompt"))


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_unpaired_rows_and_prompts_export_with_every_column(cli, prepare, tmp_path, format):
    from tests.exporting.test_formats import exported_rows

    for data in (prepare("feedback", FEEDBACK), prepare("sums", QUESTIONS, recipe="prompt")):
        result = cli("export", data, "--out", f"{data}-out", "--format", format, "--json").json
        assert exported_rows(result, "train") == stored_rows(data)


def test_the_command_prints_the_config_and_can_be_run_again(cli, tmp_path):
    data, out = make_dataset(tmp_path / "data", LENGTHS), tmp_path / "out"
    command = ["export", data, "--for", "llamafactory", "--out", out]
    assert f"\ntokenized_path: {out}\n" in cli(*command).out
    again = cli(*command).out
    assert "up to date" in again and f"\ntokenized_path: {out}\n" in again
    assert "Leave out --format" in cli(*command, "--format", "jsonl", status=2).err
    cli("export", data, "--for", "nanogpt", "--out", out, "--overwrite")
    assert {path.name for path in out.rglob("*") if path.is_file()} == {"export.json", "train.bin", "val.bin"}


def ids_in(result, files):
    paths = [Path(result["path"], name) for name in files]
    if result["format"] == "parquet":
        return joined(row for path in paths for row in pq.read_table(path).to_pylist())
    if result["format"] == "arrow":
        return joined(saved_rows(paths[0].parent.parent))
    return [
        id for path in paths if path.suffix in (".bin", ".npy") for id in np.fromfile(path, "<u2").tolist()
    ]


@pytest.mark.parametrize("flags", ["--format megatron", "--format parquet", "--index default"])
def test_no_file_holds_two_stages(cli, staged, tmp_path, flags):
    cli("index", staged, "--strategy", "pack", "--pack-length", 16, "--batch-size", 2, "--tail", "keep")
    command = ["export", staged, "--out", tmp_path / "out", *flags.split(), "--workers", 1]
    result, rows = cli(*command, "--json").json, stored_rows(staged)
    first, second = (ids_in(result, stage["files"]) for stage in result["stages"])
    assert (sorted(first), sorted(second)) == (sorted(joined(rows[:20])), sorted(joined(rows[20:])))
    shown = cli(*command).out
    assert ("Data path of train, stage 2: " if "megatron" in flags else "Stage 2 alone") in shown


def test_datasets_opens_a_staged_export_whole_or_a_stage_alone(staged, tmp_path):
    from datasets import load_dataset

    out = mixprep.export(staged, tmp_path / "out", run=mixprep.RunOptions(workers=1))["path"]
    assert load_dataset(out, cache_dir=tmp_path / "cache")["train"].to_list() == stored_rows(staged)
    last = load_dataset(out, data_files="data/train-*-stage2-*", cache_dir=tmp_path / "cache")["train"]
    assert last.to_list() == stored_rows(staged)[20:]


@pytest.mark.parametrize("trainer", ["axolotl", "llamafactory", "nanogpt", "olmo"])
def test_each_stage_gets_a_folder_and_a_config(export_for, staged, trainer):
    result, rows = export_for(trainer, staged), stored_rows(staged)
    assert [ids_in(result, stage["files"]) for stage in result["stages"]] == [
        joined(rows[:20]),
        joined(rows[20:]),
    ]
    assert [stage["rows"] for stage in result["stages"]] == [20, 10]
    assert "stage2" in result["stages"][1]["config"] and "stage1" not in result["stages"][1]["config"]
    assert {name.partition("/")[0] for name in result["splits"]["validation"]["files"]} == {
        "stage1",
        "stage2",
    }
    assert (result["splits"]["validation"]["rows"], result["config"]) == (2, None)


def test_a_train_bin_in_the_working_folder_is_never_written_over(cli, tmp_path, monkeypatch):
    data = make_dataset(tmp_path / "data", LENGTHS)
    (tmp_path / "train.bin").write_text("mine")
    monkeypatch.chdir(tmp_path)
    refusal = cli("export", data, "--for", "nanogpt", "--out", ".", "--overwrite", status=1).err
    assert "can't be replaced safely" in refusal and (tmp_path / "train.bin").read_text() == "mine"
