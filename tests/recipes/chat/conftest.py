import re
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import pytest

from mixprep.encoding.encoder import Encoder
from mixprep.encoding.loading import load_tokenizer
from mixprep.findings import worded
from mixprep.inputs.rows import RawRows
from mixprep.recipes.base import TokenizedRows
from mixprep.recipes.chat.recipes import ChatRecipe
from mixprep.recipes.options import RecipeOptions
from mixprep.recipes.registry import RECIPES, choose_recipe
from tests.factories import SMOL
from tests.recipes.chat.samples import load
from tests.recipes.chat.stock import SOURCES


@dataclass
class Result:
    prepared: TokenizedRows
    encoder: Encoder

    def column(self, name):
        return self.prepared.columns[name].to_pylist()

    def decode(self, ids):
        return self.encoder.reference.decode(ids, skip_special_tokens=False)

    @property
    def texts(self):
        return [self.decode(ids) for ids in self.column("input_ids")]

    @property
    def trained(self):
        """For each row, the text of each run of trained tokens."""
        runs = [groupby(labels, lambda label: label != -100) for labels in self.column("labels")]
        return [[self.decode(list(ids)) for trained, ids in row if trained] for row in runs]

    @property
    def pairs(self):
        """For each row: the prompt, the chosen answer and the rejected one."""
        rows = list(zip(*map(self.column, ["chosen_ids", "rejected_ids", "prompt_length"]), strict=True))
        assert all(chosen[:n] == rejected[:n] for chosen, rejected, n in rows)
        return [
            tuple(map(self.decode, [chosen[:n], chosen[n:], rejected[n:]])) for chosen, rejected, n in rows
        ]

    def said(self, level):
        remarks = [found.remark for found in self.prepared.findings if found.remark.level == level]
        return [f"{remark.message} {worded(remark.fix)}".strip() for remark in remarks]

    @property
    def warnings(self):
        return self.said("warning")

    @property
    def notes(self):
        return self.said("note")

    @property
    def causes(self):
        return [
            f"{bad.field}: {bad.cause}" + (f". {worded(bad.fix)}" if bad.fix else "")
            for bad in self.prepared.bad
        ]


_spec = cache(load_tokenizer)


@pytest.fixture(scope="session")
def prepare():
    """Runs a recipe on rows, and checks that each is accounted for. Other keywords are its options."""

    def run(rows, *, recipe=ChatRecipe, tokenizer=SMOL, template=None, fast=True, **options):
        spec = _spec(str(tokenizer))
        encoder = Encoder(spec if template is None else spec.with_template(template), fast)
        batch = rows if isinstance(rows, RawRows) else RawRows.of(rows)
        prepared = recipe(RecipeOptions(**options), encoder).prepare(batch)
        dropped = [position for positions in prepared.drops.values() for position in positions]
        places = [*prepared.kept.tolist(), *dropped, *(bad.position for bad in prepared.bad)]
        assert set(places) == set(range(len(batch)))
        assert len(places) == len(batch) + prepared.counts.get("extra_rows_from_splitting", 0)
        return Result(prepared, encoder)

    return run


@pytest.fixture(scope="session")
def authority():
    from transformers import AutoTokenizer

    return cache(lambda name=SMOL: AutoTokenizer.from_pretrained(name))


@pytest.fixture
def auto(prepare):
    """Prepares a case with the recipe that `auto` chooses, and TRL's template of this name."""

    def run(case, template=None, roles=None, *, bad=False, tokenizer=SMOL, **options):
        batch = load(case, **roles or {})
        recipe = RECIPES[choose_recipe(batch, RecipeOptions(**options))]
        made = prepare(
            batch, recipe=recipe, tokenizer=tokenizer, template=SOURCES.get(template, template), **options
        )
        assert bool(made.causes) == bad, made.causes
        return made

    return run


@pytest.fixture(scope="session")
def all_markers(tmp_path_factory):
    """SmolLM2's tokenizer and its folder, with the markers of all families as tokens that aren't special."""
    from transformers import AutoTokenizer

    markers = set(re.findall(r"<[|｜/]?[\w▁]+[|｜]?>|\[/?[A-Z_]{4,}\]", "".join(SOURCES.values())))
    made = AutoTokenizer.from_pretrained(SMOL, eos_token="<|endoftext|>")
    made.add_tokens(sorted(markers - set(made.added_tokens_encoder)))
    made.save_pretrained(folder := tmp_path_factory.mktemp("all_markers"))
    return folder, made
