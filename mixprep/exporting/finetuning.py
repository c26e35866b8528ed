"""The tables that fine-tuning frameworks read: those of axolotl, LLaMA-Factory and verl."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from mixprep.arrow_types import as_text, from_arrow
from mixprep.dataset.arrow_streams import encode_stream
from mixprep.dataset.columns import IGNORE, SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.dataset.commit import datasets_layout
from mixprep.dataset.kinds import PAIRS, PROMPTS, SEQUENCES, UNPAIRED
from mixprep.errors import DataError, OptionError, suggest
from mixprep.exporting.formats import Contents, ExportFormat, FilePlan, FilesBySplit, parquet_of
from mixprep.exporting.kept_text import TOOLS, VARIABLES, KeptText, was_built_with
from mixprep.exporting.tables import ExportTable
from mixprep.findings import Option, note, warn
from mixprep.ragged import Ints, Ragged, to_numpy

_SIDES = ("chosen_", "rejected_")
_ANSWER_COLUMNS = ("reward_model", "ground_truth", "answer", "solution")
# verl reads these at the top of a row. It gives a reward function the others only inside `extra_info`.
_VERL_COLUMNS = ("prompt", "ability", "agent_name")


def _as_yaml(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=1 << 16)


def _model_columns(ids: Ragged, labels: Ragged, prefix: str = "") -> dict[str, pa.Array]:
    mask = Ragged(np.ones(len(ids.values), np.int8), ids.offsets)
    return {
        f"{prefix}input_ids": ids.to_arrow(np.int32).cast(pa.list_(pa.int32())),
        f"{prefix}attention_mask": mask.to_arrow().cast(pa.list_(pa.int8())),
        f"{prefix}labels": labels.to_arrow(np.int32).cast(pa.list_(pa.int32())),
    }


def _prompt_masked(ids: Ragged, prompt_lengths: Ints, prefix: str) -> dict[str, pa.Array]:
    """The model's columns for rows in which all that follows the prompt is trained."""
    labels = np.where(ids.leading(prompt_lengths), IGNORE, ids.values.astype(np.int32))
    return _model_columns(ids, Ragged(labels, ids.offsets), prefix)


def _sequences(plan: FilePlan, table: ExportTable) -> Iterator[pa.RecordBatch]:
    # Plain text is stored with no labels, since every token is trained.
    labels = "labels" if "labels" in table.schema.names else "input_ids"
    for batch in plan.batches(table, *dict.fromkeys(["input_ids", labels])):
        yield pa.record_batch(
            _model_columns(Ragged.from_arrow(batch["input_ids"]), Ragged.from_arrow(batch[labels]))
        )


class Axolotl(ExportFormat):
    """Parquet with the three columns by which axolotl knows tokenized rows."""

    name, tool, kinds = "parquet", "axolotl", (SEQUENCES,)

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        return parquet_of(_sequences(plan, table))

    def config(self, folder: str, files: FilesBySplit, key: str) -> str:
        lists = {"train": "datasets", "validation": "test_datasets"}
        config: dict[str, Any] = {
            key: [{"path": folder, "split": split, "type": None}]
            for split, key in lists.items()
            if split in files
        }
        # axolotl knows its prepared copy by the folder's path, and would load that of an earlier export.
        config["dataset_prepared_path"] = f"last_run_prepared/mixprep-{key[:12]}"
        if self.is_ordered:
            config["curriculum_sampling"] = True
        # By default, it drops longer rows.
        return _as_yaml(config | {"sequence_len": self.longest_row(), "excess_length_strategy": "raise"})


class LlamaFactory(ExportFormat):
    """A folder as `save_to_disk` writes it, with the columns of LLaMA-Factory's collators and no others."""

    name, tool, kinds = "arrow", "LLaMA-Factory", (SEQUENCES, PAIRS, UNPAIRED)

    def stem(self, split: str, number: int, count: int, ending: str) -> str:
        return f"{split}/data-{number:05}-of-{count:05}-{ending}"

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        kind = self.dataset.kind
        rows = {SEQUENCES: _sequences, PAIRS: self._pairs, UNPAIRED: self._unpaired}[kind]
        batches = rows(plan, table)
        first = next(batches)
        return {".arrow": encode_stream(first.schema, chain([first], batches))}

    def _pairs(self, plan: FilePlan, table: ExportTable) -> Iterator[pa.RecordBatch]:
        for batch in plan.batches(table, "chosen_ids", "rejected_ids", "prompt_length"):
            columns = _no_media(len(batch))
            for side in _SIDES:
                ids = Ragged.from_arrow(batch[f"{side}ids"])
                columns |= _prompt_masked(ids, to_numpy(batch["prompt_length"]), side)
            yield pa.record_batch(columns)

    def _unpaired(self, plan: FilePlan, table: ExportTable) -> Iterator[pa.RecordBatch]:
        """KTO's reference point takes each prompt with another row's answer: here, that of the row before."""
        split = self.dataset.split(plan.split)
        for start, stop in pairwise(plan.borders):
            batch = table.read(start, stop, ["input_ids", "labels", "prompt_length", "label"])
            before = split.take(np.arange(start - 1, stop - 1) % len(split), ["input_ids", "prompt_length"])
            ids, labels, others = map(
                Ragged.from_arrow, (batch["input_ids"], batch["labels"], before["input_ids"])
            )
            prompts = to_numpy(batch["prompt_length"])
            answers = others.slices(
                others.offsets[:-1] + to_numpy(before["prompt_length"]), others.offsets[1:]
            )
            mismatched = _prompt_masked(ids.cut(prompts).join(answers), prompts, "kl_")
            tags = {"kto_tags": batch["label"]}
            yield pa.record_batch(_model_columns(ids, labels) | mismatched | tags | _no_media(len(batch)))

    def small_files(self, files: FilesBySplit, key: str) -> dict[str, bytes]:
        return datasets_layout(files, key)

    def config(self, folder: str, files: FilesBySplit, key: str) -> str:
        # Plain text too goes to `sft`, since `pt` makes its own labels.
        stage = {SEQUENCES: "sft", PAIRS: "dpo", UNPAIRED: "kto"}[self.dataset.kind]
        # It wants these names, although it reads only tokenized_path.
        names = {"dataset": "unused"} | ({"eval_dataset": "unused"} if "validation" in files else {})
        order = {"disable_shuffling": True} if self.is_ordered else {}
        return _as_yaml({"stage": stage, "tokenized_path": folder} | names | order)


def _no_media(rows: int) -> dict[str, pa.Array]:
    return dict.fromkeys(("images", "videos", "audios"), pa.nulls(rows))


class Verl(ExportFormat):
    """Parquet with each prompt's messages, which verl tokenizes for itself, and its right answer."""

    name, tool, kinds = "parquet", "verl", (PROMPTS,)

    @cached_property
    def _text(self) -> KeptText:
        return KeptText(self.dataset, self.options, self.tool)

    def check(self) -> None:
        if self.dataset.kind not in self.kinds:
            raise DataError(
                f"verl reads prompts, and {self.dataset.home} holds {self.dataset.kind.noun}. Tokenize with ",
                Option("recipe", "prompt"),
                ".",
            )
        if not all(isinstance(prompt, list) for prompt in self._text.values("prompt")):
            raise DataError(
                f"prompts of {self.dataset.home} are plain text, and verl reads only messages, which it puts "
                "through a chat template. Tokenize them with a template, or use --format parquet."
            )
        self._text.check(instead="Leave such rows out")
        if "validation" not in self.options.splits:
            note("no_validation", "there is no validation split, so the config turns verl's validation off")
        for split in map(self.dataset.split, self.options.splits):
            names, wanted = split.schema.names, self.options.ground_truth
            if wanted and wanted not in names:
                raise OptionError(f"split {split.name!r} has no column {wanted!r}. {suggest(wanted, names)}")
            columns = self._answer_columns(names)
            batches = split.batches(columns or ["length"])
            if lacking := sum(_ground_truths(batch, columns).count(None) for batch in batches):
                warn(
                    "no_ground_truth",
                    f"{lacking:,} of the {len(split):,} prompts in split {split.name!r} have no ground "
                    "truth, so only a reward model can score them. Name its column with --ground-truth.",
                    count=lacking,
                )

    def _answer_columns(self, names: list[str]) -> list[str]:
        wanted = [self.options.ground_truth] if self.options.ground_truth else _ANSWER_COLUMNS
        return [name for name in wanted if name in names]

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        return parquet_of(self._rows(plan, table))

    def _rows(self, plan: FilePlan, table: ExportTable) -> Iterator[pa.RecordBatch]:
        unneeded = {*TOKEN_COLUMNS, *SCALAR_COLUMNS, TOOLS, VARIABLES}
        names = [name for name in table.schema.names if name not in unneeded]
        answers = self._answer_columns(names)
        # Rows that were made for verl keep their own, whose ground truth may be more than text.
        keeps_rewards = "reward_model" in answers and not any(
            batch["reward_model"].null_count
            for batch in self.dataset.split(plan.split).batches(["reward_model"])
        )
        for start, batch in zip(plan.borders, plan.batches(table, *names), strict=False):
            yield pa.record_batch(
                {"data_source": pa.array(self._data_sources(batch), pa.string())}
                | {name: batch[name] for name in _VERL_COLUMNS if name in names}
                | {"reward_model": batch["reward_model"] if keeps_rewards else _rewards(batch, answers)}
                | {"extra_info": _extra_info(batch, plan.split, start)}
            )

    def _data_sources(self, batch: pa.RecordBatch) -> list[str]:
        """What verl chooses the reward function by: the row's own, else its source, else the input's name."""
        inputs = self.dataset.manifest.inputs
        default = PurePosixPath(inputs[0].name).name.partition(".")[0] if inputs else "default"
        names = [name for name in ("data_source", "source") if name in batch.schema.names]
        columns = [from_arrow(batch[name]) for name in names]
        return [
            str(next(filter(None, found))) for found in zip(*columns, [default] * len(batch), strict=True)
        ]

    def config(self, folder: str, files: FilesBySplit, key: str) -> str:
        lists = {"train": "train_files", "validation": "val_files"}
        data: dict[str, Any] = {
            key: [f"{folder}/{name}" for name in files[split]]
            for split, key in lists.items()
            if split in files
        }
        config: dict[str, Any] = {"data": data}
        if "train" in files and "validation" not in files:
            # verl opens val_files in any case, and by default they are GSM8K's.
            data["val_files"] = data["train_files"][:1]
            config["trainer"] = {"val_before_train": False, "test_freq": -1}
        data["max_prompt_length"] = self.longest_row()
        if self.is_ordered:
            data["shuffle"] = False
        if variables := self._text.variables:
            data["apply_chat_template_kwargs"] = variables
        if was_built_with(self.dataset, "chat_template"):
            config["actor_rollout_ref"] = {"model": {"tokenizer_path": f"{folder}/tokenizer"}}
        return _as_yaml(config)

    def small_files(self, files: FilesBySplit, key: str) -> dict[str, bytes]:
        return self.dataset.tokenizer_files()


def _ground_truths(batch: pa.RecordBatch, columns: list[str]) -> list[str | None]:
    """For each row, the first of these columns that has a value, as text."""
    truths: list[str | None] = [None] * len(batch)
    for name in reversed(columns):
        for row, value in enumerate(from_arrow(batch[name])):
            if name == "reward_model" and isinstance(value, dict):
                value = value.get("ground_truth")
            if value is not None:
                truths[row] = as_text(value)
    return truths


def _rewards(batch: pa.RecordBatch, columns: list[str]) -> pa.Array:
    rewards = [
        {"style": "model" if truth is None else "rule", "ground_truth": truth}
        for truth in _ground_truths(batch, columns)
    ]
    return pa.array(rewards, pa.struct({"style": pa.string(), "ground_truth": pa.string()}))


def _extra_info(batch: pa.RecordBatch, split: str, first_row: int) -> pa.Array:
    """The row's split and number, its other columns, and whatever its own `extra_info` holds."""
    fields = {"split": pa.array([split] * len(batch)), "index": pa.array(first_row + np.arange(len(batch)))}
    placed = {*_VERL_COLUMNS, "data_source", "reward_model"}
    fields |= {name: batch[name] for name in batch.schema.names if name not in placed}
    if "extra_info" in fields and pa.types.is_struct(fields["extra_info"].type):
        own = fields.pop("extra_info")
        fields |= dict(zip(own.type.names, own.flatten(), strict=True))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))
