"""Each trainer's own loader, given the config that `export --for` prints.

.ci/floors installs the trainers and runs this file by name. LLaMA-Factory works only in that environment.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.resources import files
from importlib.util import module_from_spec

import pytest
import yaml
from transformers import AutoTokenizer

from mixprep import ExportOptions, RunOptions, export
from tests.exporting.conftest import FEEDBACK, QUESTIONS, WITH_VARIABLE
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


@pytest.fixture
def axolotl(tokenizer, tmp_path, monkeypatch):
    """The train and validation rows that axolotl prepares, from a user's config and the printed lines."""
    from axolotl.utils.config import validate_config
    from axolotl.utils.data.sft import prepare_datasets
    from axolotl.utils.dict import DictDefault

    monkeypatch.chdir(tmp_path)

    def call(printed, **more):
        run = {"base_model": tokenizer.name_or_path, "learning_rate": 0.1, "dataset_num_proc": 1, "seed": 0}
        run |= {"micro_batch_size": 1, "gradient_accumulation_steps": 1}
        run |= {"dataset_prepared_path": "last_run_prepared", "tokenizer_config": tokenizer.name_or_path}
        config = validate_config(DictDefault(run | more | yaml.safe_load(printed)))
        config.batch_size = 1
        return prepare_datasets(config, tokenizer)[:2]

    return call


def exported_twice(trainer, chats):
    """Yields the dataset and the config of two exports to one folder. The rows differ only in their ids."""
    for data in (chats, make_dataset(chats.with_name("others"), LENGTHS, size=200, first=20, prompt=2)):
        options, run = ExportOptions(trainer=trainer, shard_bytes=500), RunOptions(workers=1, overwrite=True)
        yield data, export(data, chats.with_name("exported"), options, run)["config"]


def test_axolotl(axolotl, chats):
    for data, printed in exported_twice("axolotl", chats):
        for split, rows in zip(LENGTHS, axolotl(printed), strict=True):
            assert sorted(ids_and_labels(rows)) == sorted(ids_and_labels(stored_rows(data, split)))


def test_axolotl_keeps_a_curriculum(axolotl, export_for, chats, ordered):
    train, _ = axolotl(export_for("axolotl", ordered(chats), shard_bytes=500)["config"])
    assert [len(row["input_ids"]) for row in train] == sorted(LENGTHS["train"], reverse=True)


def test_llamafactory_is_told_to_keep_a_curriculum(export_for, chats, ordered):
    from llamafactory.hparams import FinetuningArguments

    config = yaml.safe_load(export_for("llamafactory", ordered(chats))["config"])
    own = {key: value for key, value in config.items() if key in FinetuningArguments.__dataclass_fields__}
    assert FinetuningArguments(**own).disable_shuffling


def test_verl_is_told_to_keep_a_curriculum(export_for, prepare, ordered):
    from omegaconf import OmegaConf

    defaults = OmegaConf.load(files("verl") / "trainer/config/_generated_ppo_trainer.yaml")
    printed = export_for("verl", ordered(prepare("sums", QUESTIONS, recipe="prompt")))["config"]
    assert defaults.data.shuffle and not OmegaConf.merge(defaults, OmegaConf.create(printed)).data.shuffle


def test_axolotl_keeps_packed_chats_apart(axolotl, export_for, chats, tokenizer):
    from axolotl.utils.collators import V2BatchSamplerDataCollatorForSeq2Seq

    printed = export_for("axolotl", chats)["config"]
    train, _ = axolotl(printed, sample_packing=True, eval_sample_packing=False, max_steps=1)
    rows = [{key: row[key] for key in row if key != "length"} for row in train.select(range(3))]
    pack = V2BatchSamplerDataCollatorForSeq2Seq(tokenizer)([rows])
    assert pack["position_ids"][0].tolist() == [n for row in rows for n in range(len(row["input_ids"]))]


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


def test_verl_renders_our_ids_with_our_template_and_variables(export_for, prepare, tmp_path):
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset
    from verl.utils.tokenizer import hf_tokenizer
    from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

    data = prepare(
        "sums", QUESTIONS, recipe="prompt", chat_template=WITH_VARIABLE, template_vars=("mood=calm",)
    )
    defaults = OmegaConf.load(files("verl") / "trainer/config/_generated_ppo_trainer.yaml")
    printed = OmegaConf.create(export_for("verl", data)["config"])
    assert {*printed.data} <= {*defaults.data} and {*printed.trainer} <= {*defaults.trainer}
    config = OmegaConf.merge(defaults, printed, {"data": {"filter_overlong_prompts": True}})
    config.data.filter_overlong_prompts_workers = None
    tokenizer = hf_tokenizer(config.actor_rollout_ref.model.tokenizer_path)
    builder = create_continuous_token_builder(
        tokenizer, hf_model_type="llama", chat_template_kwargs=config.data.apply_chat_template_kwargs
    )
    rows = RLHFDataset(config.data.train_files, tokenizer, config.data)
    made = [builder.build_initial_tokens(rows[number]["raw_prompt"]) for number in range(len(rows))]
    assert made == [row["input_ids"] for row in stored_rows(data)] and "calm" in tokenizer.decode(made[0])
    assert (
        len(RLHFDataset(config.data.val_files, tokenizer, config.data))
        and not config.trainer.val_before_train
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


def test_olmo_masked_rows_are_read_anew_and_kept_apart(chats, tmp_path):
    for data, printed in exported_twice("olmo", chats):
        found = []
        for pack in olmo_dataset(printed, tmp_path / "work"):
            labels = pack["input_ids"].masked_fill(~pack["label_mask"], -100)
            pieces = (each.split(pack["doc_lens"].tolist()) for each in (pack["input_ids"], labels))
            # The padding is all zeros.
            found += [(ids.tolist(), own.tolist()) for ids, own in zip(*pieces, strict=True) if ids.any()]
        assert sorted(found) == sorted(ids_and_labels(stored_rows(data)))
