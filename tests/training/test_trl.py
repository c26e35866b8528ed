"""TRL's trainers, on prepared datasets that `datasets` opens with no help from mixprep."""

import pytest

import mixprep
from mixprep.exporting.options import ExportOptions
from tests.factories import make_dataset
from tests.needs import need
from tests.training.conftest import VOCABULARY

trl = need("trl")

import datasets  # noqa: E402
import torch  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

from tests.training.parts import tiny_model  # noqa: E402
from tests.training.two_ranks import QUIET, losses_of  # noqa: E402


@pytest.fixture
def train(word_tokenizer, tmp_path):
    """Makes three steps, each over all of the rows, and returns their losses."""

    def call(kind, model, rows, **settings):
        steps = {"per_device_train_batch_size": len(rows), "max_steps": 3, "learning_rate": 0.01}
        plain = {"bf16": False, "save_strategy": "no"}
        config = getattr(trl, f"{kind}Config")(tmp_path / "run", **QUIET, **steps, **plain, **settings)
        tokenizer = AutoTokenizer.from_pretrained(word_tokenizer)
        trainer = getattr(trl, f"{kind}Trainer")(
            model, config, train_dataset=rows, processing_class=tokenizer
        )
        trainer.train()
        return losses_of(trainer)

    return call


@pytest.fixture(scope="module")
def loss_of_all_chats(chats):
    """The untrained model's loss on the trained tokens, from one row at a time."""
    model, total, count = tiny_model(), 0.0, 0
    for row in datasets.load_from_disk(chats)["train"]:
        trained = row["trained_length"]
        total += (
            trained
            * model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss.item()
        )
        count += trained
    return total / count


def test_sft_trainer_trains_on_the_stored_ids_and_mask(train, chats, loss_of_all_chats):
    losses = train("SFT", tiny_model(), datasets.load_from_disk(chats)["train"])
    assert losses[0] == pytest.approx(loss_of_all_chats, rel=1e-4) and losses[-1] < losses[0]


def test_sft_trainer_on_exported_packs_has_the_unpacked_loss(train, chats, loss_of_all_chats, tmp_path):
    result = mixprep.export(chats, tmp_path / "packs", ExportOptions(format="parquet", index="packs"))
    packs = datasets.load_dataset(str(tmp_path / "packs"), cache_dir=tmp_path / "cache")["train"]
    assert len(packs) < 45
    losses = train("SFT", tiny_model(), packs, **result["trl"])
    assert losses[0] == pytest.approx(loss_of_all_chats, rel=1e-4) and losses[-1] < losses[0]


def test_reward_trainer_trains_on_the_stored_pairs(train, tmp_path):
    path = make_dataset(tmp_path / "pairs", [5, 9, 7, 12], size=VOCABULARY, prompt=2, pairs=True)
    pairs, model = (
        datasets.load_from_disk(path)["train"],
        tiny_model("LlamaForSequenceClassification", num_labels=1),
    )
    chosen, rejected = (
        torch.cat([model(torch.tensor([ids])).logits for ids in pairs[side]])
        for side in ("chosen_ids", "rejected_ids")
    )
    expected = -torch.nn.functional.logsigmoid(chosen - rejected).mean().item()
    losses = train("Reward", model, pairs)
    assert losses[0] == pytest.approx(expected, rel=1e-4) and losses[-1] < losses[0]
