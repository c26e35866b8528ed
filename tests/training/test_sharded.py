"""torch.distributed.checkpoint and FSDP2."""

import json
from pathlib import Path

import pytest

from mixprep import OptionError, Reader
from tests.needs import need

peft = need("peft")

from torch.distributed import checkpoint as dcp  # noqa: E402

from mixprep.torch import feed_trainer  # noqa: E402
from tests.dataset.test_format_1 import RESUMED, STORED  # noqa: E402
from tests.training import sharded  # noqa: E402
from tests.training.parts import make_trainer, tiny_model, torchrun  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def out(mixture, tmp_path_factory):
    out = tmp_path_factory.mktemp("sharded")
    sharded.save(mixture, out / "of_one")
    torchrun(Path(sharded.__file__), mixture, out)
    return out


@pytest.fixture(scope="module")
def ranks(out):
    return [json.loads((out / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def test_readers_resume_from_a_distributed_checkpoint_on_another_number_of_processes(mixture, out, ranks):
    readers = sharded.open_readers(mixture, skip_steps=[2, 6, 7])
    sharded.read(readers, 3)
    unbroken = sharded.read(readers, 8)
    assert list(unbroken["indexed"]) == ["5", "8"] and len(unbroken["online"]) == 8
    assert sharded.resume(mixture, out / "of_two") == unbroken
    first, second = (found["resumed"] for found in ranks)
    for name, steps in unbroken.items():
        assert {step: sorted(rows + second[name][step]) for step, rows in first[name].items()} == steps


def test_a_state_has_the_same_keys_at_every_step(mixture):
    def keys(value):
        return {key: keys(inner) for key, inner in value.items()} if isinstance(value, dict) else None

    readers = sharded.open_readers(mixture, skip_steps=[2])
    fresh = {name: keys(reader.state_dict()) for name, reader in sharded.open_readers(mixture).items()}
    for _ in range(5):
        sharded.read(readers, 1)
        assert {name: keys(reader.state_dict()) for name, reader in readers.items()} == fresh


def test_a_distributed_checkpoint_of_the_first_release_loads_if_it_may_lack_keys(tmp_path):
    run = RESUMED[0]
    dcp.save({"reader": run["state"]}, checkpoint_id=tmp_path)
    reader = Reader(STORED / run["dataset"], index=run["index"])
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"reader": reader}, checkpoint_id=tmp_path, planner=planner)
    assert reader.steps_done == run["state"]["step"] > 0


@pytest.mark.parametrize("trained", ["whole", "lora"])
def test_probes_and_evaluations_change_no_weight_of_a_sharded_model(ranks, trained):
    (plain, moved), (looked_at, _) = ranks[0][trained]
    assert looked_at == plain and moved > 0.01


def test_a_model_with_lora_on_its_embeddings_is_probed(chats, tmp_path):
    def leak(module, inputs, hidden):
        return hidden + hidden.roll(1, 1)

    model = tiny_model()
    model.model.norm.register_forward_hook(leak)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"]))
    trainer = make_trainer(tmp_path, 4, model=model, max_steps=1)
    feed_trainer(trainer, Reader(chats, index="packs"))
    with pytest.raises(OptionError, match="can't keep packed rows apart"):
        trainer.train()
