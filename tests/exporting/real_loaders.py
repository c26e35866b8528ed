"""Each trainer's own loader, given the config that `export --for` prints.

.ci/floors installs the trainers and runs this file by name. LLaMA-Factory works only in that environment.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import yaml
from transformers import AutoTokenizer

from tests.exporting.conftest import FEEDBACK, QUESTIONS
from tests.factories import make_dataset, stored_rows

os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
# LLaMA-Factory pins an older TRL than axolotl imports. Its loader uses none of TRL.
os.environ["DISABLE_VERSION_CHECK"] = "1"

LENGTHS = {"train": [5, 12, 3, 9] * 5, "validation": [4, 6]}


@pytest.fixture
def tokenizer(chat_tokenizer):
    return AutoTokenizer.from_pretrained(chat_tokenizer)


@pytest.fixture
def chats(tmp_path):
    return make_dataset(tmp_path / "chats", LENGTHS, size=200, prompt=2)


def ids_and_labels(rows):
    return [(list(row["input_ids"]), list(row["labels"])) for row in rows]


def test_axolotl(export_for, chats, tokenizer, tmp_path):
    from axolotl.utils.config import validate_config
    from axolotl.utils.data.sft import prepare_datasets
    from axolotl.utils.dict import DictDefault

    run = {"base_model": tokenizer.name_or_path, "learning_rate": 0.1, "dataset_num_proc": 1, "seed": 0}
    run |= {"micro_batch_size": 1, "gradient_accumulation_steps": 1}
    run |= {"dataset_prepared_path": str(tmp_path / "prepared"), "tokenizer_config": tokenizer.name_or_path}
    printed = yaml.safe_load(export_for("axolotl", chats, shard_bytes=500)["config"])
    config = validate_config(DictDefault(run | printed))
    config.batch_size = 1
    train, validation, _, _ = prepare_datasets(config, tokenizer)
    assert sorted(ids_and_labels(train)) == sorted(ids_and_labels(stored_rows(chats)))
    assert sorted(ids_and_labels(validation)) == sorted(ids_and_labels(stored_rows(chats, "validation")))


@pytest.fixture
def llamafactory(export_for, tokenizer, monkeypatch):
    """Opens an export as LLaMA-Factory's training does, and collates its first two rows."""
    # It imports torchaudio for its audio models, whose only build on offer needs CUDA.
    monkeypatch.setitem(sys.modules, "torchaudio", module_from_spec(ModuleSpec("torchaudio", None)))
    from llamafactory import data
    from llamafactory.hparams import DataArguments

    def call(path, stage, collator):
        config = yaml.safe_load(export_for("llamafactory", path, shard_bytes=500)["config"])
        assert config.pop("stage") == stage
        arguments = DataArguments(template="empty", **config)
        template = data.get_template_and_fix_tokenizer(tokenizer, arguments)
        module = data.get_dataset(template, None, arguments, None, stage, tokenizer)
        collate = getattr(data, collator)(template=template, tokenizer=tokenizer, label_pad_token_id=-100)
        return module, collate([module["train_dataset"][row] for row in (0, 1)])

    return call


def unpadded(batch, key, prefix=""):
    return [
        row[mask == 1].tolist()
        for row, mask in zip(batch[prefix + key], batch[f"{prefix}attention_mask"], strict=True)
    ]


def test_llamafactory_sft(llamafactory, chats):
    module, batch = llamafactory(chats, "sft", "MultiModalDataCollatorForSeq2Seq")
    assert ids_and_labels(module["train_dataset"]) == ids_and_labels(stored_rows(chats))
    assert len(module["eval_dataset"]) == 2
    assert unpadded(batch, "labels") == [row["labels"] for row in stored_rows(chats)[:2]]


def test_llamafactory_pairs(llamafactory, tmp_path):
    pairs = make_dataset(tmp_path / "pairs", [4, 5], size=200, prompt=2, pairs=True)
    _, batch = llamafactory(pairs, "dpo", "PairwiseDataCollatorWithPadding")
    assert unpadded(batch, "input_ids") == [[1, 2, 3, 4], [5, 6, 7, 8, 9], [1, 2, 3], [5, 6, 7, 8]]
    assert unpadded(batch, "labels")[2] == [-100, -100, 3]


def test_llamafactory_kto(llamafactory, prepare, tokenizer):
    _, batch = llamafactory(prepare("feedback", FEEDBACK), "kto", "KTODataCollatorWithPadding")
    assert batch["kto_tags"].tolist() == [True, False]
    assert tokenizer.decode(unpadded(batch, "input_ids", "kl_")[1]) == "user: bb?<eos>assistant: yes<eos>"


def test_verl(export_for, prepare, tokenizer):
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset

    config = OmegaConf.create(export_for("verl", prepare("sums", QUESTIONS, recipe="prompt"))["config"]).data
    config.filter_overlong_prompts_workers = None
    rows = RLHFDataset(config.train_files, tokenizer, config)
    assert [rows[number]["raw_prompt"] for number in range(len(rows))] == [row["prompt"] for row in QUESTIONS]
    assert (rows[1]["reward_model"]["ground_truth"], rows[1]["data_source"], rows[1]["index"]) == (
        "40",
        "sums",
        1,
    )


def olmo_dataset(config, work_dir):
    import olmo_core.data

    names = vars(olmo_core.data) | {"sequence_length": 5}
    exec(config, names)
    dataset = names["train_data"].replace(work_dir=str(work_dir)).build()
    dataset.prepare()
    return [dataset[number] for number in range(len(dataset))]


@pytest.mark.parametrize("size", [200, 70_000])
def test_olmo_text(export_for, tmp_path, size):
    text = make_dataset(tmp_path / "text", LENGTHS, size=size, first=size - 50)
    found = olmo_dataset(export_for("olmo", text)["config"], tmp_path / "work")
    ids = [id for row in stored_rows(text) for id in row["input_ids"]]
    assert [id for instance in found for id in instance["input_ids"].tolist()] == ids


def test_olmo_masked_rows(export_for, chats, tmp_path):
    found = olmo_dataset(export_for("olmo", chats)["config"], tmp_path / "work")
    trained = [id for instance in found for id in instance["input_ids"][instance["label_mask"]].tolist()]
    assert sorted(trained) == [
        label for row in stored_rows(chats) for label in row["labels"] if label != -100
    ]
