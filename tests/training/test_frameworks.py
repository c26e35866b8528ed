"""transformers' Trainer, and accelerate."""

import json
import signal
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

import mixprep
from mixprep import DataError, MixprepError, OnlineReader, OptionError, Reader
from tests.factories import make_dataset, stored_rows
from tests.needs import need
from tests.training.conftest import VOCABULARY

need("accelerate")

from transformers import Trainer, TrainerCallback  # noqa: E402
from transformers.trainer_jit_checkpoint import JITCheckpointCallback  # noqa: E402

from mixprep.torch import (  # noqa: E402
    Loader,
    SourceLosses,
    feed_accelerator,
    feed_trainer,
    held_out_losses,
    model_inputs,
    token_losses,
)
from tests.training.parts import loss_by_source, losses_of, make_trainer, tiny_model, torchrun  # noqa: E402
from tests.training.two_ranks import by_source  # noqa: E402


@pytest.fixture(scope="module")
def on_two_ranks(chats, mixture, tmp_path_factory):
    out = tmp_path_factory.mktemp("two_ranks")
    torchrun(Path(__file__).with_name("two_ranks.py"), chats, mixture, out)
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


@pytest.mark.parametrize("restore_callbacks", [False, True])
def test_a_resumed_trainer_logs_what_an_unbroken_one_does(chats, tmp_path, restore_callbacks):
    def run(checkpoint=None):
        model = tiny_model(attention_dropout=0.3)
        trainer = make_trainer(
            tmp_path, 2, 2, model=model, restore_callback_states_from_checkpoint=restore_callbacks
        )
        feed_trainer(trainer, Reader(chats, index="packs"))
        trainer.train(resume_from_checkpoint=checkpoint and str(tmp_path / checkpoint))
        return [(line["loss"], line["epoch"]) for line in trainer.state.log_history if "loss" in line]

    unbroken = run()
    assert run("checkpoint-4") == unbroken and unbroken[-1][1] == 1
    saved = json.loads((tmp_path / "checkpoint-8" / "trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["mixprep"]["step"] == 8


def test_start_step_is_not_ignored_on_resuming(chats, tmp_path):
    train(Reader(chats), tmp_path, 8, max_steps=4)
    with pytest.raises(MixprepError, match="start_step"):
        train(Reader(chats, start_step=7), tmp_path, 8, tmp_path / "checkpoint-4")


@pytest.mark.parametrize(
    ("moment", "online"),
    [("on_step_begin", False), ("on_pre_optimizer_step", True), ("on_optimizer_step", True)],
)
def test_a_checkpoint_on_sigterm_holds_the_reader_as_of_its_step(mixture, tmp_path, moment, online):
    def run(out, checkpoint=None, stop=False):
        reader = OnlineReader(mixture, 8, "smoothed_mean", micro_batches=2) if online else Reader(mixture)
        trainer = make_trainer(
            tmp_path / out, 4, 2, max_steps=6, save_strategy="no", enable_jit_checkpoint=stop
        )
        if stop:
            (jit,) = (
                each for each in trainer.callback_handler.callbacks if isinstance(each, JITCheckpointCallback)
            )

            def request(args, state, control, **others):
                jit.jit_manager.is_checkpoint_requested |= state.global_step == 2

            trainer.callback_handler.callbacks.insert(0, TrainerCallback())
            setattr(trainer.callback_handler.callbacks[0], moment, request)
        feed_trainer(trainer, reader)
        trainer.train(resume_from_checkpoint=checkpoint)
        return losses_of(trainer)[-3:], online and reader.state_dict()

    handler = signal.getsignal(signal.SIGTERM)
    run("stopped", stop=True)
    signal.signal(signal.SIGTERM, handler)
    (checkpoint,) = (tmp_path / "stopped").glob("checkpoint-*")
    assert checkpoint.name == f"checkpoint-{3 if moment == 'on_optimizer_step' else 2}"
    assert run("resumed", str(checkpoint)) == run("unbroken")


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "concat", "pack_length": 32, "batch_size": 4},
        {"strategy": "bins", "batch_tokens": 96},
        {"strategy": "bins", "batch_size": 4, "pad_to_multiple": 8},
        {"strategy": "pack", "pack_length": 48, "batch_size": 4, "pad_to_multiple": 8, "even_sources": True},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_each_shape_of_step_trains_on_its_mean_loss_and_resumes(mixture, folders, tmp_path, options, request):
    if options["strategy"] == "concat":
        mixture = folders["web"]
    name = request.node.callspec.id
    mixprep.index(mixture, mixprep.IndexOptions(name=name, epochs=3, **options))
    model, expected = tiny_model(), 0
    for batch in islice(Loader(Reader(mixture, index=name, micro_batches=3)), 3):
        ids, labels = batch["input_ids"].flatten(), batch["labels"].flatten()
        starts = batch.get("offsets", range(0, len(ids), batch["input_ids"].shape[1]))
        pieces = [
            slice(start, start + length) for start, length in zip(starts, batch["lengths"], strict=False)
        ]
        rows = [
            {"input_ids": ids[at].tolist(), "labels": labels[at].tolist()}
            for at in pieces
            if labels[at].max() >= 0
        ]
        expected += sum(total for total, _ in loss_by_source(model, rows).values()) / batch["step_tokens"]
    unbroken = train(Reader(mixture, index=name), tmp_path, 2, accumulation=2, max_steps=6)
    assert unbroken[0] == pytest.approx(expected, rel=1e-4)
    resumed = train(Reader(mixture, index=name), tmp_path, 4, tmp_path / "checkpoint-4", max_steps=6)
    assert resumed == pytest.approx(unbroken, rel=1e-4)


def test_trainer_follows_stages_of_other_shapes_and_resumes_across_them(folders, tmp_path):
    shapes = [{"batch_size": 1}, {}, {"batch_size": 2, "pack_length": 64}]
    config = {
        "sources": [str(folders["chat"])],
        "unit": "rows",
        "stages": [{"total": 15, "index": shape} for shape in shapes],
        "index": {"strategy": "pack", "pack_length": 32, "batch_size": 4, "tail": "keep"},
    }
    mixprep.mix(config, path := tmp_path / "staged")
    expected = [tiny_model()(**model_inputs(batch)).loss.item() for batch in Reader(path)]
    unbroken = train(Reader(path), tmp_path, 2, accumulation=2, learning_rate=0)
    assert unbroken == pytest.approx(expected, rel=1e-4)
    resumed = train(Reader(path), tmp_path, 4, tmp_path / "checkpoint-4", learning_rate=0)
    assert resumed == pytest.approx(expected, rel=1e-4)
    with pytest.raises(OptionError, match="the reader's largest is 4"):
        feed_trainer(make_trainer(tmp_path, 2), Reader(path))


def test_a_resumed_trainer_skips_steps_and_its_checkpoints_remember_them(chats, tmp_path):
    def run(out, checkpoint=None, **options):
        # With no learning, a loss tells which step it came from.
        return train(Reader(chats, **options), tmp_path / out, 8, checkpoint, learning_rate=0, save_steps=2)

    every = run("every")
    skipping = run("skipping", tmp_path / "every" / "checkpoint-4", skip_steps=[5, 9])
    assert skipping == every[:4] + every[5:8] + every[9:]
    assert run("again", tmp_path / "skipping" / "checkpoint-6") == skipping


def evaluation_by_hand(mixture):
    sums = loss_by_source(tiny_model(), stored_rows(mixture, "validation"))
    losses = {f"eval_{name}_loss": total / count for name, (total, count) in sums.items()}
    # The mixture counts rows, and has 45 of one source and 20 of the other.
    in_all = (45 * losses["eval_chat_loss"] + 20 * losses["eval_web_loss"]) / 65
    return pytest.approx(losses | {"eval_loss": in_all}, rel=1e-5)


def only_losses(line):
    return {key: value for key, value in line.items() if key.endswith("_loss")}


def test_evaluation_logs_the_loss_in_all_and_by_source(mixture, tmp_path):
    expected, validation = evaluation_by_hand(mixture), Reader(mixture, split="validation")
    schedule = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "max_steps": 4}
    trainer = make_trainer(tmp_path, 8, eval_dataset=validation, metric_for_best_model="web_loss", **schedule)
    feed_trainer(trainer, Reader(mixture))
    for reader in (Reader(mixture, "validation", "packs"), OnlineReader(mixture, 3, pack_length=48)):
        assert only_losses(trainer.evaluate(reader)) == expected
    trainer.train()
    lines = [line for line in trainer.state.log_history if "eval_loss" in line]
    assert [line["step"] for line in lines] == [0, 2, 4] and only_losses(lines[0]) == expected
    assert trainer.state.best_metric == min(line["eval_web_loss"] for line in lines[1:])
    assert losses_of(trainer) == train(Reader(mixture), tmp_path / "plain", 8, max_steps=4)


@pytest.mark.parametrize(("index", "size"), [("default", 1), ("default", 3), ("default", 10), ("packs", 2)])
def test_evaluation_has_the_batch_size_that_the_arguments_give(mixture, tmp_path, index, size):
    trainer, shapes = make_trainer(tmp_path, 8, per_device_eval_batch_size=size), []
    feed_trainer(trainer, Reader(mixture), eval_reader=Reader(mixture, index=index), probe=False)
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(len(logits)))
    assert only_losses(trainer.evaluate()) == evaluation_by_hand(mixture)
    assert max(shapes) == size


def test_the_loss_in_all_follows_the_mixture_and_not_the_sizes_of_the_holdouts(tmp_path):
    sources = []
    for name, weight, held_out in (("big", 9, 1), ("small", 1, 10)):
        lengths = {"train": [8] * 90, "validation": [9] * held_out}
        path = make_dataset(tmp_path / name, lengths, first=weight * 5, size=VOCABULARY)
        sources.append({"name": name, "path": str(path), "weight": weight})
    mixprep.mix(
        {"sources": sources, "unit": "rows", "total": 100, "index": {"batch_size": 4}}, tmp_path / "mixed"
    )
    trainer = make_trainer(tmp_path, 4)
    feed_trainer(trainer, Reader(tmp_path / "mixed"))
    for reader in (Reader(tmp_path / "mixed"), OnlineReader(tmp_path / "mixed", 4)):
        found = trainer.evaluate(reader)
        assert abs(found["eval_big_loss"] - found["eval_small_loss"]) > 0.01
        assert found["eval_loss"] == pytest.approx(
            0.9 * found["eval_big_loss"] + 0.1 * found["eval_small_loss"]
        )


def test_losses_by_source_are_the_same_on_any_number_of_ranks(mixture, on_two_ranks, tmp_path):
    alone = by_source(mixture, tmp_path, 8)
    first, second = (json.loads((on_two_ranks / f"by_source{rank}.json").read_text()) for rank in (0, 1))
    assert first == second == [pytest.approx(line, rel=1e-4) for line in alone]
    assert alone[:2] == [evaluation_by_hand(mixture)] * 2


@pytest.mark.parametrize("method", ["smoothed_mean", "validation"])
@pytest.mark.parametrize("pack_length", [None, 48])
def test_trainer_reports_to_an_online_reader_as_a_loop_of_ones_own_would(
    mixture, tmp_path, method, pack_length
):
    def open_reader():
        return OnlineReader(mixture, 4, method, micro_batches=2, pack_length=pack_length, update_every=2)

    by_hand, model, losses = open_reader(), tiny_model(), SourceLosses(["chat", "web"])
    start = by_hand.weights
    for batch in islice(Loader(by_hand), 12):
        losses.add(batch, token_losses(model(**model_inputs(batch)).logits, batch["labels"]))
        if batch["ends_step"]:
            by_hand.report(
                batch["step"], held_out_losses(model, by_hand) if method == "validation" else losses.pop()
            )
    reader = open_reader()
    train(reader, tmp_path, 2, accumulation=2, max_steps=6, learning_rate=0)
    assert reader.weights == pytest.approx(by_hand.weights, rel=1e-5) and reader.weights != start


def steered(folders, out, callback, **options):
    reader = OnlineReader(folders, 8, "smoothed_mean", delay=2)
    trainer = make_trainer(out, 8, max_steps=6, save_strategy="no")
    feed_trainer(trainer, reader, **options)
    trainer.add_callback(callback(reader))
    trainer.train()
    return reader.state_dict()


def tell(reader, step):
    reader.report(step, {"web": 9.0, "chat": 1.0})


@pytest.mark.parametrize(
    ("every", "late", "options"), [(1, 0, {}), (1, 1, {}), (4, 0, {"report_losses": False})]
)
def test_a_callback_that_reports_is_the_only_one_that_steers(folders, tmp_path, every, late, options):
    def reporter(reader):
        class Reporter(TrainerCallback):
            def on_step_end(self, args, state, control, **others):
                if state.global_step % every == 0 and state.global_step > late:
                    tell(reader, state.global_step - late)

        return Reporter

    by_hand = OnlineReader(folders, 8, "smoothed_mean", delay=2)
    for batch in islice(by_hand, 6):
        reporter(by_hand)().on_step_end(None, SimpleNamespace(global_step=batch["step"]), None)
    assert steered(folders, tmp_path, reporter, **options) == by_hand.state_dict()


def test_a_callback_that_only_watches_leaves_the_reports_to_the_trainer(folders, tmp_path):
    seen = []

    def watcher(reader):
        class Watcher(TrainerCallback):
            def on_step_end(self, args, state, control, **others):
                seen.append(reader.weights["web"])

        return Watcher

    assert steered(folders, tmp_path, watcher) == steered(folders, tmp_path, lambda _: TrainerCallback)
    assert len(set(seen)) > 2


def test_a_subclass_that_finds_its_own_checkpoint_resumes_and_the_arguments_stay(chats, tmp_path):
    class Resuming(Trainer):
        def train(self):
            return super().train(str(tmp_path / "checkpoint-4"))

    unbroken = train(Reader(chats), tmp_path, 8, max_steps=6)
    trainer = Resuming(tiny_model(), make_trainer(tmp_path, 8, max_steps=6).args)
    feed_trainer(trainer, Reader(chats))
    trainer.train()
    assert losses_of(trainer) == unbroken
    assert not trainer.args.ignore_data_skip


def test_compute_metrics_is_still_called_on_a_stored_split(chats, tmp_path):
    rows = need("datasets").load_from_disk(chats)["validation"].select([0])
    trainer = make_trainer(tmp_path, 8, eval_dataset=rows)
    trainer.compute_metrics = lambda predictions: {"rows": len(predictions.label_ids)}
    feed_trainer(trainer, Reader(chats))
    assert trainer.evaluate()["eval_rows"] == 1


def test_pairs_are_not_evaluated_by_a_loss_that_is_not_theirs(tmp_path):
    pairs = make_dataset(
        tmp_path / "pairs", {"train": [5, 6], "validation": [4]}, size=VOCABULARY, prompt=2, pairs=True
    )
    mixprep.index(pairs, mixprep.IndexOptions(batch_size=2))
    with pytest.raises(OptionError, match="no one loss"):
        feed_trainer(make_trainer(tmp_path, 2), Reader(pairs), eval_reader=Reader(pairs))


def with_deepspeed(config):
    """What an Accelerator shows of DeepSpeed, which the tests don't install: accelerate's own plugin."""
    plugin = need("accelerate").DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stage": 2}} | config)
    place = {"process_index": 0, "num_processes": 2, "gradient_accumulation_steps": 1, "device": "cpu"}
    state = SimpleNamespace(deepspeed_plugin=plugin)
    return SimpleNamespace(state=state, parallelism_config=None, register_for_checkpointing=id, **place)


def test_deepspeeds_tensor_parallelism_is_refused_and_its_auto_batch_is_filled_in(chats, tmp_path):
    trainer = make_trainer(tmp_path, 4)
    trainer.accelerator = with_deepspeed({"tensor_parallel": {"autotp_size": 2}})
    with pytest.raises(OptionError, match="need the same rows"):
        feed_trainer(trainer, Reader(chats))
    with pytest.raises(OptionError, match="need the same rows"):
        feed_accelerator(trainer.accelerator, Reader(chats), 4)
    accelerator = with_deepspeed({"train_micro_batch_size_per_gpu": "auto"})
    feed_accelerator(accelerator, Reader(chats), 4)
    assert accelerator.state.deepspeed_plugin.get_value("train_micro_batch_size_per_gpu") == 4


def test_a_model_that_gives_no_logits_trains_with_a_warning_that_nothing_steers(folders, tmp_path, caplog):
    trainer, reader = make_trainer(tmp_path, 8, max_steps=3), OnlineReader(folders, 8, "smoothed_mean")
    trainer.model.register_forward_hook(lambda _, __, output: {"loss": output.loss, "logits": None})
    feed_trainer(trainer, reader)
    assert trainer.train().global_step == 3
    assert caplog.text.count("gave no loss by source") == 1
