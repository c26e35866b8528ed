"""What TRL's own code makes of exported text. real_loaders.py does the same for verl."""

import json
from operator import itemgetter
from types import SimpleNamespace

import pytest

import mixprep
from mixprep import DataError, ExportOptions, RunOptions
from tests.exporting.conftest import WITH_VARIABLE, assistant, user
from tests.factories import make_dataset, stored_rows
from tests.needs import need

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ROWS = {
    "DPO": {"prompt": user("1 + 1?"), "chosen": assistant("Two"), "rejected": assistant("Six")},
    "KTO": {"prompt": user("1 + 1?"), "completion": assistant("Two"), "label": True},
    "GRPO": {"prompt": user("1 + 1?")},
}
MASKED = {"messages": [*user("a"), assistant("b")[0] | {"weight": 0}, *user("c"), *assistant("d")]}


@pytest.fixture
def prepare_for(prepare):
    def call(trainer, *changes, name="data", **options):
        recipe = {"recipe": "prompt"} if trainer == "GRPO" else {"keep_text": True}
        rows = [ROWS[trainer] | change for change in changes]
        return prepare(name, rows, chat_template=WITH_VARIABLE, **recipe, **options)

    return call


def export(data, **options):
    return mixprep.export(data, f"{data}-out", ExportOptions(**options), RunOptions(workers=1))


def assert_trl_makes_our_ids(trainer, data, result, tmp_path):
    trl = need("trl")
    from accelerate import PartialState
    from datasets import load_dataset
    from transformers import AutoTokenizer

    rows = load_dataset(result["path"], cache_dir=tmp_path / "loaded")["train"]
    tokenizer, stored = AutoTokenizer.from_pretrained(result["tokenizer"]), stored_rows(data)
    plain = {"bf16": False, "use_cpu": True, "report_to": "none"}
    config = getattr(trl, f"{trainer}Config")(tmp_path / "run", **plain, **result["trl"] or {})
    PartialState(cpu=True)
    # The trainers' own methods, with no model around them.
    own = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, _is_vlm=False, calculate_KL=False)
    own.desirable_weight = own.undesirable_weight = 1.0
    if trainer == "GRPO":
        vars(own).update(tools=None, chat_template=None, environment_factories=None)
        own.chat_template_kwargs = config.chat_template_kwargs or {}
        made = trl.GRPOTrainer._tokenize_prompts(own, list(rows["prompt"]))[0]
        assert made == [row["input_ids"] for row in stored]
        return
    made = getattr(trl, f"{trainer}Trainer")._prepare_dataset(own, rows, tokenizer, config, "train")
    sides = {"chosen_ids": "chosen_ids", "rejected_ids": "rejected_ids"}
    # KTO shuffles its rows.
    by_tokens = itemgetter("row_hash") if "row_hash" in made.column_names else lambda row: 0
    for theirs, ours in zip(sorted(made, key=by_tokens), sorted(stored, key=by_tokens), strict=True):
        assert len(theirs["prompt_ids"]) == ours["prompt_length"]
        for answer, whole in (sides if trainer == "DPO" else {"completion_ids": "input_ids"}).items():
            assert theirs["prompt_ids"] + theirs[answer] == ours[whole]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize("trainer", ROWS)
def test_variables_tools_and_the_template_reach_the_trainer(prepare_for, tmp_path, trainer, format):
    own = [{"tools": TOOLS}, {"chat_template_kwargs": {"mood": "brief"}}] if trainer != "GRPO" else []
    data = prepare_for(trainer, {}, {"prompt": user("Long " * 300)}, *own, template_vars=("mood=calm",))
    assert_trl_makes_our_ids(trainer, data, export(data, format=format), tmp_path)


def test_they_go_with_the_chosen_columns(prepare_for, tmp_path, caplog):
    data = prepare_for("DPO", {}, {"tools": TOOLS}, template_vars=("mood=calm",))
    assert_trl_makes_our_ids("DPO", data, export(data, columns=("prompt", "chosen", "rejected")), tmp_path)


@pytest.mark.parametrize("trainer", ["DPO", "KTO"])
def test_they_go_with_a_mixture_whose_sources_differ_in_them(prepare_for, tmp_path, trainer):
    calm = prepare_for(trainer, {"tools": TOOLS}, name="calm", template_vars=("mood=calm",))
    sources = [{"path": calm}, {"path": prepare_for(trainer, {}, name="plain")}]
    mixed = mixprep.mix({"sources": sources}, tmp_path / "mixed")["path"]
    assert_trl_makes_our_ids(trainer, mixed, export(mixed), tmp_path)


@pytest.mark.parametrize("options", [{}, {"format": "jsonl"}, {"trainer": "verl"}])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tools": TOOLS}, "have their own tools"),
        ({"chat_template_kwargs": {"mood": "brief"}}, "differ in their template variables"),
        ({"prompt": user("What is <eos>?")}, "other tokens than those stored, from the text of 1 row"),
    ],
)
def test_what_cannot_reach_the_trainer_of_prompts_is_refused(prepare_for, caplog, options, change, message):
    data = prepare_for("GRPO", {}, change)
    with pytest.raises(DataError, match=message):
        export(data, **options)
    assert export(data, inexact_text=True, **options)["splits"]["train"]["rows"] == 2
    assert message in caplog.text


@pytest.mark.parametrize("trainer", ["DPO", "KTO"])
def test_text_that_gives_other_ids_is_refused_also_in_a_mixture(prepare_for, tmp_path, trainer):
    data = prepare_for(trainer, {}, {"prompt": user("What is <eos>?")})
    for path in (data, mixprep.mix({"sources": [{"path": data}]}, tmp_path / "mixed")["path"]):
        with pytest.raises(DataError, match=f"{trainer}Trainer would make or train other tokens"):
            export(path)
    assert export(data, columns=("length",))["tokenizer"] is None


def test_a_mixture_of_two_templates_is_refused(prepare, prepare_for, tmp_path):
    sources = [{"path": prepare_for("DPO", {})}, {"path": prepare("other", [ROWS["DPO"]], keep_text=True)}]
    mixed = mixprep.mix({"sources": sources}, tmp_path / "mixed")["path"]
    with pytest.raises(DataError, match="differ in their chat templates"):
        export(mixed)


def test_masked_turns_are_refused_as_text_alone_and_named_beside_their_labels(prepare, caplog):
    data = prepare("masked", [MASKED], keep_text=True)
    with pytest.raises(DataError, match="SFTTrainer would make or train other tokens"):
        export(data, columns=("messages",))
    export(data)
    assert "Train on input_ids and labels" in caplog.text


def test_variables_that_the_rows_do_not_hold_are_refused(prepare):
    """As the first release stored them."""
    data = prepare("old", [ROWS["DPO"]], keep_text=True)
    manifest = json.loads((data / "mixprep.json").read_text())
    manifest["options"]["template_vars"] = ["mood=calm"]
    (data / "mixprep.json").write_text(json.dumps(manifest))
    with pytest.raises(DataError, match="was made with --template-vars"):
        export(data)


def test_verl_refuses_prompts_that_are_plain_text(prepare):
    data = prepare("plain", [{"prompt": "1 + 1 ="}], recipe="prompt", chat_template="none")
    with pytest.raises(DataError, match="verl reads only messages"):
        export(data, trainer="verl")


def test_the_command_prints_what_grpo_needs(cli, prepare_for, tmp_path):
    data = prepare_for("GRPO", {}, template_vars=("mood=calm",))
    shown = cli("export", data, "--out", tmp_path / "out", "--workers", 1).out
    assert "chat_template_kwargs={'mood': 'calm'}" in shown and f"{tmp_path}/out/tokenizer" in shown


@pytest.mark.parametrize("trainer", ["DPO", "GRPO"])
def test_trl_is_told_to_keep_a_curriculum(prepare_for, ordered, tmp_path, trainer):
    trl = need("trl")
    data = prepare_for(trainer, *({"prompt": user("Long " * n)} for n in range(1, 13)))
    plain = {"bf16": False, "use_cpu": True, "report_to": "none"}
    if trainer == "GRPO":
        plain |= {"per_device_train_batch_size": 2, "num_generations": 2}

    def order(result):
        config = getattr(trl, f"{trainer}Config")(tmp_path / "run", **plain, **result["trl"] or {})
        own = object.__new__(getattr(trl, f"{trainer}Trainer"))
        vars(own).update(args=config, train_dataset=range(12), processing_class=None)
        if trainer == "GRPO":
            vars(own).update(num_generations=2, num_iterations=1, shuffle_dataset=config.shuffle_dataset)
            own._tp_size = 1
        return list(dict.fromkeys(own._get_train_sampler()))

    assert order(export(ordered(data))) == list(range(12)) != order(export(data))


def test_a_trainer_that_always_shuffles_gets_a_warning(prepare_for, ordered, tmp_path, caplog):
    export(ordered(prepare_for("KTO", {}, {"prompt": user("Longer?")})))
    export(ordered(make_dataset(tmp_path / "text", [3, 4])), format="megatron")
    assert "KTOTrainer shuffles its rows" in caplog.text and "Megatron shuffles its rows" in caplog.text
