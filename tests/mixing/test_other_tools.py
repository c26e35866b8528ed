"""Other tools' configs keep their own meanings and row counts."""

import json
import math

import pytest

from mixprep.errors import OptionError
from mixprep.mixing.config.loading import load_config
from mixprep.mixing.options import MixOptions
from mixprep.mixing.run import mix
from tests.factories import SMOL, stored_rows, stored_texts
from tests.mixing.conftest import read
from tests.needs import need


@pytest.fixture
def folders(bench):
    for name, rows in {"a": 100, "b": 57}.items():
        for split, count in {"train": rows, "test": 10}.items():
            bench.raw(
                f"{name}/{split}.jsonl",
                [{"text": f"{name} {split} {n}", name: f"{name}{n}"} for n in range(count)],
            )
    return bench


def texts(result, split="train", column="text"):
    return [row[column] for row in read(result, split)]


def firsts(name, count, split="train"):
    return [f"{name} {split} {n}" for n in range(count)]


def test_the_older_handbook_form(folders):
    config = {"dataset_mixer": {"a": 0.29, "b": 1.0}, "dataset_splits": ["train", "test"], "bf16": True}
    result = mix(config, "out")
    assert sorted(texts(result)) == sorted(firsts("a", 28) + firsts("b", 57))
    assert [text for text in texts(result) if text[0] == "a"] != firsts("a", 28)
    assert texts(result, "test") == firsts("a", 10, "test") + firsts("b", 10, "test")
    assert result["unused_keys"] == ["bf16"]


def test_the_newer_handbook_form(folders):
    datasets = [
        {"id": "a", "columns": ["text"], "weight": 0.29},
        {"id": "b", "split": "test", "columns": ["text"]},
    ]
    result = mix({"dataset_mixture": {"datasets": datasets, "seed": 4, "test_split_size": 0.1}}, "out")
    everything = {*texts(result), *texts(result, "test")}
    assert (len(texts(result)), len(texts(result, "test")), len(everything)) == (34, 4, 38)
    assert everything > set(firsts("b", 10, "test")) and not everything > set(firsts("a", 28))


@pytest.mark.parametrize(
    ("fractions", "test_size"), [((None, None), None), ((0.7, 0.3), None), ((0.35, 0.3), 0.07), ((1, 4), 9)]
)
def test_trl_gives_the_same_rows(folders, fractions, test_size):
    utils = need("trl.scripts.utils")
    datasets = [
        {"path": "json", "data_files": f"{name}/train.jsonl", "fraction": fraction}
        for name, fraction in zip("ab", fractions, strict=True)
    ]
    ours = mix({"datasets": datasets, "test_split_size": test_size}, "out")
    theirs = utils.get_dataset(utils.DatasetMixtureConfig(datasets=datasets, test_split_size=test_size))
    assert {name: split["rows"] for name, split in ours["splits"].items()} == theirs.num_rows
    if test_size is None:
        assert [{key: row[key] for key in ("text", "a", "b")} for row in read(ours)] == theirs[
            "train"
        ].to_list()
    else:
        assert {*texts(ours), *texts(ours, "test")} == {*theirs["train"]["text"], *theirs["test"]["text"]}


def test_both_proposed_forms(folders):
    mapping = {
        "dataset_mixer": {"a": 0.29, "b": 0.5},
        "splits": ["train", "test"],
        "columns_to_keep": ["a", "b"],
    }
    expected = [f"a{n}" for n in range(28)] + [f"b{n}" for n in range(5)]
    result = mix(mapping | {"shuffle": False}, "plain")
    assert texts(result, column="a") == expected and list(result["splits"]) == ["train"]
    assert list(read(result)[0]) == ["a", "source", "source_row"]
    (folders.folder / "list.json").write_text(
        '[["a", 0.29, null, "train", "a"],\n["b", 0.5, "", "test", "b"],]'
    )
    assert (
        mix("list.json", "listed")["identity"] == mix(mapping, "shuffled")["identity"] != result["identity"]
    )


def test_heterofusion_on_llamafactory_data(bench, shared, caplog):
    folder = shared / "data" / "llamafactory"
    datasets = [
        {"name": "identity", "type": "main"},
        {"name": "alpaca_en_demo", "type": "replay"},
        {"name": "c4_demo", "type": "other", "ratio": "All"},
    ]
    data = {"dataset_dir": str(folder), "template": "llama3", "cutoff_len": 200, "batch_size": 1}
    tasks = [{"task_name": "one", "datasets": datasets}, {"task_name": "two", "datasets": datasets[1:]}]
    config = {"data_global": data, "tasks": tasks}
    result = mix(config, "out", MixOptions(tokenizer=SMOL, task="one"))
    main, text = (
        len(json.loads((folder / "identity.json").read_text())),
        (folder / "c4_demo.jsonl").read_text(),
    )
    taken = [source["taken"]["rows"] for source in result["mixture"]["sources"]]
    assert taken == [main, math.floor(main / 10), text.strip().count("\n") + 1]
    assert result["splits"]["train"]["length"]["max"] == 200
    assert (
        result["unused_keys"] == ["data_global.template", "data_global.batch_size"]
        and "tokenizer's own chat template" in caplog.text
    )
    with pytest.raises(OptionError, match="no main source"):
        mix(config, "other", MixOptions(task="two"))
    with pytest.raises(OptionError, match=r"Name one with --task\. Choose from: one, two"):
        mix(config, "other")


def test_entries_of_dataset_info(bench, shared):
    info = {"dataset_info": str(shared / "data" / "llamafactory" / "dataset_info.json")}
    assert bench.mix({"name": "dpo_en_demo", "rows": 5} | info, tokenizer=SMOL)["kind"] == "pairs"
    with pytest.raises(OptionError, match="Did you mean 'identity'"):
        bench.mix({"name": "identiy"} | info)
    with pytest.raises(OptionError, match="answers marked bad"):
        bench.mix({"name": "kto_en_demo", "recipe": "chat"} | info, tokenizer=SMOL)
    labels = [row["label"] for row in read(bench.mix({"name": "kto_en_demo"} | info, tokenizer=SMOL))]
    rows = json.loads((shared / "data" / "llamafactory" / "kto_en_demo.json").read_text())
    assert sorted(labels) == sorted(row["label"] for row in rows)


TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"
CHAT = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes."}]
ALPACA = {
    "instruction": "Add.",
    "input": "1 and 2",
    "output": "3",
    "system": "Be brief.",
    "history": [["a", "b"]],
}


def test_the_handbook_s_template_and_dataset_name(bench, tiny, caplog):
    caplog.set_level("INFO", "mixprep")
    for split, chat in (("train", CHAT), ("validation", [CHAT[0], CHAT[1] | {"content": "No."}])):
        bench.raw(f"chats/data/{split}-00000-of-00001.jsonl", [{"messages": chat}])
    config = {"dataset_name": "chats", "dataset_train_split": "train", "dataset_test_split": "validation"}
    result = mix(config | {"chat_template": TEMPLATE}, "out", MixOptions(tokenizer=str(tiny)))
    assert stored_texts("out") == ["<user>Tea?<assistant>Yes."]
    assert stored_texts("out", "test") == ["<user>Tea?<assistant>No."]
    assert result["unused_keys"] == []
    assert "TRL would train all" in caplog.text
    mix(config | {"chat_template": TEMPLATE}, "all", MixOptions(tokenizer=str(tiny), set=("train_on=all",)))
    assert stored_rows("all")[0]["trained_length"] > stored_rows("out")[0]["trained_length"]


@pytest.mark.parametrize("form", ["trl", "handbook", "llamafactory"])
def test_columns_that_a_config_leaves_out_are_not_trained(bench, tiny, form):
    bench.raw("rows.jsonl", [ALPACA])
    entry = {"file_name": "rows.jsonl", "columns": {"prompt": "instruction", "response": "output"}}
    (bench.folder / "dataset_info.json").write_text(json.dumps({"rows": entry}))
    columns = {"columns": ["instruction", "output"]}
    config = {
        "trl": {"datasets": [{"path": "json", "data_files": "rows.jsonl"} | columns]},
        "handbook": {"dataset_mixture": {"datasets": [{"id": "rows.jsonl"} | columns]}},
        "llamafactory": {"sources": [{"name": "rows", "dataset_info": "."}]},
    }[form]
    mix(config | {"chat_template": TEMPLATE}, "out", MixOptions(tokenizer=str(tiny)))
    assert stored_texts("out") == ["<user>Add.<assistant>3"]


def test_an_alpaca_entry_trains_the_alpaca_columns_of_every_file(bench, tiny):
    for name in ("sums", "unit_test_writing"):
        bench.raw(f"rows/{name}.jsonl", [{"instruction": name, "output": "3", "messages": CHAT}])
    entry = {"file_name": "rows", "formatting": "alpaca"}
    (bench.folder / "dataset_info.json").write_text(json.dumps({"rows": entry}))
    source = {"name": "rows", "dataset_info": ".", "chat_template": TEMPLATE}
    mix({"sources": [source], "tokenizer": str(tiny)}, "out")
    assert sorted(stored_texts("out")) == ["<user>sums<assistant>3", "<user>unit_test_writing<assistant>3"]


def test_a_hub_folder_keeps_its_split(bench):
    entry = {"hf_hub_url": "owner/name", "folder": "python", "split": "test"}
    (bench.folder / "dataset_info.json").write_text(json.dumps({"code": entry}))
    [source] = load_config({"sources": [{"name": "code", "dataset_info": "."}]}, MixOptions()).config.sources
    assert (source.path, source.split) == (("hf://datasets/owner/name/python",), "test")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dataset_mixer": {"a": -1}}, r"dataset_mixer\.a: found -1"),
        ({"dataset_mixer": {"a": 1}, "splits": ["train", "test"]}, "2 entries for 1 sources"),
        ({"datasets": [{"path": "a", "split": "train[:5]"}]}, "one whole split"),
        ({"datasets": [{"path": "a", "fraction": 1}, {"path": "b"}]}, r"datasets\[1\]: 'b' has no weight"),
    ],
)
def test_errors_name_their_keys(folders, config, message):
    with pytest.raises(OptionError, match=message):
        mix(config, "out")
