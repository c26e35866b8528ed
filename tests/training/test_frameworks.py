"""transformers' Trainer, and accelerate."""

import json
from pathlib import Path

import pytest

from mixprep import DataError, OnlineReader, OptionError, Reader
from tests.needs import need

need("accelerate")

from transformers import TrainerCallback  # noqa: E402

from mixprep.torch import feed_accelerator, feed_trainer, model_inputs  # noqa: E402
from tests.training.parts import tiny_model, torchrun  # noqa: E402
from tests.training.two_ranks import losses_of, make_trainer  # noqa: E402


@pytest.fixture(scope="module")
def on_two_ranks(chats, tmp_path_factory):
    out = tmp_path_factory.mktemp("two_ranks")
    torchrun(Path(__file__).with_name("two_ranks.py"), chats, out)
    return out


def train(reader, out, per_device, checkpoint=None, callback=None, **arguments):
    trainer = make_trainer(out, per_device, **arguments)
    feed_trainer(trainer, reader)
    if callback:
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return losses_of(trainer)


def test_trainer_resumed_on_another_world_size_has_the_losses_of_an_unbroken_run(
    chats, on_two_ranks, tmp_path
):
    unbroken = train(Reader(chats), tmp_path / "unbroken", 8)
    assert len(unbroken) == 12
    assert unbroken[0] == pytest.approx(
        tiny_model()(**model_inputs(Reader(chats).batch(1))).loss.item(), rel=1e-4
    )
    # The log holds the 4 steps that two processes made, and then the 8 that one makes.
    resumed = train(
        Reader(chats), tmp_path / "resumed", 2, on_two_ranks / "trainer" / "checkpoint-4", accumulation=4
    )
    assert resumed == pytest.approx(unbroken, rel=1e-4)


@pytest.mark.parametrize("rank", [0, 1])
def test_accelerate_neither_shards_nor_skips_a_second_time(chats, on_two_ranks, rank):
    found = json.loads((on_two_ranks / f"rank{rank}.json").read_text())
    place = {"rank": rank, "world_size": 2}
    assert found["fed"] == [[b["step"], b["rows"].tolist()] for b in Reader(chats, micro_batches=2, **place)]
    assert found["prepared"] == [batch["rows"].tolist() for batch in Reader(chats, **place)]


def test_trainer_keeps_packed_rows_apart(chats, tmp_path):
    reader = Reader(chats, index="packs")
    expected = tiny_model()(**model_inputs(reader.batch(1))).loss.item()
    assert train(reader, tmp_path, 2, accumulation=2, max_steps=1) == pytest.approx([expected], rel=1e-4)


def test_trainer_resumes_an_online_reader_with_what_a_callback_reported(folders, tmp_path):
    def run(out, checkpoint=None):
        reader = OnlineReader(folders, 8, "smoothed_mean", micro_batches=2)

        class Reporter(TrainerCallback):
            def on_step_end(self, args, state, control, **others):
                reader.report(state.global_step, {"web": state.global_step % 3, "chat": 1.0})

        return train(
            reader, tmp_path / out, 4, checkpoint, Reporter, accumulation=2, max_steps=9
        ), reader.state_dict()

    assert run("unbroken") == run("resumed", tmp_path / "unbroken" / "checkpoint-4")


def test_trainer_refuses_a_checkpoint_that_the_reader_does_not_match(chats, tmp_path):
    train(Reader(chats), tmp_path, 8, max_steps=4)
    with pytest.raises(DataError, match="an index with other steps"):
        train(Reader(chats, index="packs"), tmp_path, 4, tmp_path / "checkpoint-4")
    with pytest.raises(DataError, match="the trainer has done 0 steps and the reader 2"):
        train(Reader(chats, start_step=3), tmp_path, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"per_device": 8, "accumulation": 2},
            "global batch is 16 .* the reader's is 8. Set the batch of a device to 4",
        ),
        ({"per_device": 8, "num_train_epochs": 3}, "Set num_train_epochs=1"),
        ({"per_device": 8, "max_steps": 13}, "the index has 12 steps"),
    ],
)
def test_trainer_settings_that_differ_from_the_index_are_refused(chats, tmp_path, arguments, message):
    with pytest.raises(OptionError, match=message):
        feed_trainer(make_trainer(tmp_path, **arguments), Reader(chats))


def test_accelerate_refuses_another_global_batch(chats, folders):
    accelerator = need("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    with pytest.raises(OptionError, match="global batch is 6"):
        feed_accelerator(accelerator, Reader(chats), 3)
    with pytest.raises(OptionError, match="This process needs 0, 1 and 2"):
        feed_accelerator(accelerator, OnlineReader(folders, 8), 4)
