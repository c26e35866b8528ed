"""TRL's trainers, on prepared datasets that `datasets` opens with no help from mixprep, and on readers."""

from types import SimpleNamespace

import pytest

import mixprep
from mixprep import ExportOptions, OnlineReader, OptionError, Reader
from tests.exporting.conftest import TEMPLATE, assistant, user
from tests.factories import make_dataset, stored_rows, write_jsonl
from tests.needs import need
from tests.tokenizers_made import byte_backend, save
from tests.training.conftest import VOCABULARY

trl = need("trl")

import datasets  # noqa: E402
import torch  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

from mixprep.torch import Loader, feed_trainer, model_inputs  # noqa: E402
from tests.training.parts import QUIET, losses_of, make_trainer, tiny_model  # noqa: E402


@pytest.fixture
def make(word_tokenizer, tmp_path):
    def call(kind, model, rows, tokenizer=word_tokenizer, others=None, **settings):
        plain = {"bf16": False, "save_strategy": "no", "learning_rate": 0.01}
        config = getattr(trl, f"{kind}Config")(tmp_path / "run", **QUIET | plain | settings)
        given = {"train_dataset": rows, "processing_class": AutoTokenizer.from_pretrained(tokenizer)}
        return getattr(trl, f"{kind}Trainer")(model, args=config, **given, **others or {})

    return call


@pytest.fixture
def train(make):
    """Makes three steps, each over all of the rows, and returns their losses."""

    def call(kind, model, rows, **settings):
        trainer = make(kind, model, rows, per_device_train_batch_size=len(rows), max_steps=3, **settings)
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


@pytest.mark.parametrize("index", ["default", "packs"])
def test_sft_trainer_evaluates_a_reader_and_builds_no_more_logits_than_in_training(
    make, mixture, tmp_path, index
):
    rows = datasets.load_from_disk(mixture)["train"]
    trainer = make("SFT", tiny_model(), rows, per_device_train_batch_size=8, max_steps=1, learning_rate=0)
    feed_trainer(trainer, Reader(mixture), probe=False)
    built = []
    trainer.model.lm_head.register_forward_hook(lambda module, *_: built.append(module.training))
    trainer.train()
    plain = make_trainer(tmp_path, 8)
    feed_trainer(plain, Reader(mixture))
    reader = Reader(mixture, index=index)
    expected = {
        key: pytest.approx(value, rel=1e-4) for key, value in plain.evaluate(reader).items() if "loss" in key
    }
    assert len(expected) == 3
    for found in (trainer.evaluate(reader), trainer.evaluate(eval_dataset=reader)):
        assert {key: found[key] for key in expected} == expected
    assert trainer.evaluate({"own": reader})["eval_own_loss"] == expected["eval_loss"]
    assert (False in built) == (True in built) and trainer.eval_dataset is None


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


def test_reward_trainer_trains_and_evaluates_from_an_index(make, tmp_path):
    lengths = {"train": [5, 9, 7, 12], "validation": [6, 4, 8]}
    path = make_dataset(tmp_path / "pairs", lengths, size=VOCABULARY, prompt=2, pairs=True)
    mixprep.index(path, mixprep.IndexOptions(batch_size=4, epochs=3))
    model = tiny_model("LlamaForSequenceClassification", num_labels=1)

    def by_hand(split):
        rewards = [
            [model(torch.tensor([row[side]])).logits for side in ("chosen_ids", "rejected_ids")]
            for row in stored_rows(path, split)
        ]
        return pytest.approx(-torch.cat([a - b for a, b in rewards]).sigmoid().log().mean().item(), rel=1e-4)

    first, held_out = by_hand("train"), by_hand("validation")
    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    trainer = make("Reward", model, datasets.load_from_disk(path)["train"], **batch)
    model.config.pad_token_id = VOCABULARY - 1  # The dataset pads with 0, and train() sets that again.
    feed_trainer(trainer, Reader(path), eval_reader=Reader(path, split="validation"))
    assert trainer.evaluate()["eval_loss"] == held_out
    trainer.train()
    losses = losses_of(trainer)
    assert len(losses) == 3 and losses[0] == first and losses[-1] < losses[0]


def test_reward_trainer_is_told_of_a_pad_token_that_its_model_lacks(make, tmp_path):
    path = make_dataset(tmp_path / "pairs", [5, 9], size=VOCABULARY, prompt=2, pairs=True)
    mixprep.index(path, mixprep.IndexOptions(batch_size=2))
    model = tiny_model("LlamaForSequenceClassification", num_labels=1)
    rows = datasets.load_from_disk(path)["train"]
    trainer = make("Reward", model, rows, per_device_train_batch_size=2, max_steps=1)
    trainer.processing_class.add_special_tokens({"pad_token": "[NEW]"})
    assert trainer.processing_class.pad_token_id >= model.config.vocab_size
    feed_trainer(trainer, Reader(path))
    with pytest.raises(OptionError, match="resize_token_embeddings"):
        trainer.train()


def test_with_its_pad_id_a_reward_model_scores_each_row_as_if_alone(tmp_path):
    path = make_dataset(tmp_path / "pairs", [5, 9, 7], size=VOCABULARY, prompt=2, pairs=True)
    mixprep.index(path, mixprep.IndexOptions(batch_size=3))
    model, batch = tiny_model("LlamaForSequenceClassification", num_labels=1), Reader(path).batch(1)
    model.config.pad_token_id = VOCABULARY - 1
    rows = stored_rows(path)
    alone = torch.cat([model(torch.tensor([rows[row]["chosen_ids"]])).logits for row in batch["rows"]])

    def scores(**options):
        return model(**model_inputs(batch, "chosen", **options) | {"labels": None}).logits

    torch.testing.assert_close(scores(pad_id=model.config.pad_token_id), alone, atol=1e-4, rtol=0)
    assert not torch.allclose(scores(), alone, atol=1e-4)


def test_reward_trainer_refuses_steps_that_would_leave_a_rank_short(make, tmp_path):
    path = make_dataset(tmp_path / "pairs", [5] * 7, size=VOCABULARY, prompt=2, pairs=True)
    mixprep.index(path, mixprep.IndexOptions(batch_size=4, tail="keep"))
    model, rows = (
        tiny_model("LlamaForSequenceClassification", num_labels=1),
        datasets.load_from_disk(path)["train"],
    )
    trainer = make("Reward", model, rows, per_device_train_batch_size=2, num_train_epochs=1)
    trainer.accelerator = SimpleNamespace(
        process_index=0, num_processes=2, parallelism_config=None, state=None
    )
    with pytest.raises(OptionError, match="as many pairs on each process"):
        feed_trainer(trainer, Reader(path))


def test_sft_trainer_steers_an_online_reader_and_evaluates_as_trainer_does(make, mixture, tmp_path):
    def run(trainer):
        feed_trainer(
            trainer, OnlineReader(mixture, 4, "smoothed_mean", pack_length=48), eval_reader=Reader(mixture)
        )
        trainer.train()
        line = trainer.state.log_history[-2] | trainer.evaluate()
        return {key: line[key] for key in ("loss", "loss/web", "weight/web", "eval_loss", "eval_chat_loss")}

    rows = datasets.load_from_disk(mixture)["train"]
    found = run(make("SFT", tiny_model(), rows, per_device_train_batch_size=4, max_steps=3))
    assert found == pytest.approx(run(make_trainer(tmp_path, 4, max_steps=3)), rel=1e-3)


KEPT_TEXT = {
    "DPO": lambda n: {"prompt": user(f"{n}?"), "chosen": assistant("yes"), "rejected": assistant("no")},
    "KTO": lambda n: {"prompt": user(f"{n}?"), "completion": assistant(f"{n}!"), "label": n % 2 == 0},
    "GRPO": lambda n: {"prompt": user(f"{n}?"), "answer": str(n)},
}


@pytest.mark.parametrize("kind", KEPT_TEXT)
def test_a_mixture_with_kept_text_feeds_the_trainers_that_tokenize(make, tmp_path, kind):
    special = {"eos_token": "<eos>", "pad_token": "<eos>", "chat_template": TEMPLATE}
    tokenizer = save(byte_backend(), tmp_path / "tokenizer", **special)
    files = {
        name: write_jsonl(tmp_path / f"{name}.jsonl", map(KEPT_TEXT[kind], numbers))
        for name, numbers in {"a": (0, 1), "b": (2, 3)}.items()
    }
    options = {"recipe": "prompt"} if kind == "GRPO" else {"keep_text": True}
    sources = [{"name": name, "path": str(path), **options} for name, path in files.items()]
    mixprep.mix({"tokenizer": str(tokenizer), "sources": sources}, tmp_path / "mixture")
    rows, answers = datasets.load_from_disk(tmp_path / "mixture")["train"], []

    def reward(completions, prompts, answer, **columns):
        answers.extend(zip(prompts, answer, strict=True))
        return [float(number % 2) for number in range(len(completions))]

    model = tiny_model(vocab_size=257)
    before = model.lm_head.weight.clone()
    others = {"reward_funcs": reward} if kind == "GRPO" else {"ref_model": tiny_model(vocab_size=257)}
    settings = {"num_generations": 2, "max_completion_length": 4} if kind == "GRPO" else {}
    trainer = make(
        kind, model, rows, tokenizer, others, per_device_train_batch_size=4, max_steps=1, **settings
    )
    assert trainer.train().global_step == 1 and not torch.equal(model.lm_head.weight, before)
    if kind == "GRPO":
        assert len(answers) == 4 and all(prompt == user(f"{answer}?") for prompt, answer in answers)
    else:
        own, stored = ("chosen_ids", "chosen_ids") if kind == "DPO" else ("completion_ids", "input_ids")
        assert sorted(row["prompt_ids"] + row[own] for row in trainer.train_dataset) == sorted(rows[stored])
    mixprep.index(tmp_path / "mixture", mixprep.IndexOptions(batch_size=4))
    with pytest.raises(OptionError, match="--keep-text"):
        feed_trainer(trainer, Reader(tmp_path / "mixture"))
    (batch,) = Loader(Reader(tmp_path / "mixture"))
    if kind != "DPO":
        with pytest.raises(OptionError, match="marked as bad" if kind == "KTO" else "nothing to train"):
            feed_trainer(make_trainer(tmp_path, 4), Reader(tmp_path / "mixture"))
    if kind == "KTO":
        assert batch["label"].dtype == torch.bool and batch["label"].tolist() == rows[batch["rows"]]["label"]


def test_a_reward_trainer_with_a_loss_of_ones_own_gets_both_sides(make, tmp_path, monkeypatch):
    class OwnLoss(trl.RewardTrainer):
        def compute_loss(self, model, inputs, **others):
            chosen, rejected = (model(inputs[f"{side}_input_ids"]).logits for side in ("chosen", "rejected"))
            return (rejected - chosen).mean()

    path = make_dataset(tmp_path / "pairs", [5, 9], size=VOCABULARY, prompt=2, pairs=True)
    mixprep.index(path, mixprep.IndexOptions(batch_size=2))
    monkeypatch.setattr(trl, "RewardTrainer", OwnLoss)
    model = tiny_model("LlamaForSequenceClassification", num_labels=1)
    rows = datasets.load_from_disk(path)["train"]
    trainer = make("Reward", model, rows, per_device_train_batch_size=2, max_steps=1)
    feed_trainer(trainer, Reader(path))
    assert trainer.train().global_step == 1
