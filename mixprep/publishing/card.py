"""A dataset's section of the card, made from its manifest. Users' text stays text."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import pyarrow as pa
from jinja2 import Environment, StrictUndefined

from mixprep.dataset.dataset import Dataset
from mixprep.dataset.manifest import Manifest
from mixprep.dataset.provenance import Tally
from mixprep.encoding.loading import stored_tokenizer
from mixprep.findings import warn
from mixprep.progress import human_bytes
from mixprep.publishing.bundle import Bundle, hub_commits
from mixprep.publishing.front_matter import Section
from mixprep.recipes.options import TldrOptions
from mixprep.storage.location import DEFAULT, URL, Address, prefix_of

_MEANINGS = {
    "input_ids": "Token ids, unpadded.",
    "labels": "`input_ids`, unshifted, with -100 where a token is not trained.",
    "chosen_ids": "Token ids of the prompt and the preferred answer, unpadded.",
    "rejected_ids": "Token ids of the prompt and the other answer, unpadded.",
    "prompt_length": "How many leading tokens of each side are the prompt.",
    "length": "The row's tokens; for a pair, those of its longer side.",
    "trained_length": "How many of its tokens are trained; for a pair, on both sides.",
    "row_hash": "A hash of the ids and the mask. Equal rows have equal hashes.",
}
_MIXTURE_MEANINGS = {"source": "The name of the row's source.", "source_row": "Its row number there, from 0."}
_TLDR_MEANINGS = {
    r"query": "The post in the query format, cut to fit.",
    r"query_token": "Token ids of `query`, padded to the query length.",
    r"(.+)_token": r"Token ids of `\1`, cut at its limit and padded on the right.",
    r"(.+)_token_len": r"The tokens of `\1` before cutting and padding.",
    r"(.+)_token_response_label": r"`\1_token`, with the pad id in place of the query.",
    r"reference_response|response[01]|chosen|rejected": "A summary, with a leading space and EOS.",
    r"query_(reference_response|response[01]|chosen|rejected)": r"`query`, then `\1`.",
    r"(response[01]|chosen|rejected)_policy": r"The policy that wrote `\1`.",
    r"policies": "Both policies, sorted and joined by `--`.",
}


def _is_tldr(manifest: Manifest) -> bool:
    record = manifest.mixture
    recipes = {source.recipe for source in record.sources} if record else {manifest.options.get("recipe")}
    return recipes <= {"tldr", "comparisons"}


def meaning_of(column: str, manifest: Manifest) -> str:
    """A sentence in Markdown."""
    known = {**_MEANINGS, **manifest.row_kind.meanings} if manifest.row_kind.has_tokens else {}
    if manifest.mixture:
        known = known | _MIXTURE_MEANINGS
    if column in known:
        return known[column]
    if _is_tldr(manifest) and column.isidentifier():
        for pattern, meaning in _TLDR_MEANINGS.items():
            if found := re.fullmatch(pattern, column):
                return found.expand(meaning)
    return "Kept from the input."


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text) or " "
    gap = " " if "`" in text else ""
    return _ticks(text, 1) + gap + text + gap + _ticks(text, 1)


def _cell(text: str) -> str:
    return _code(text).replace("|", "\\|")


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{_cell(name)} {count:,}" for name, count in counts.items()) or "none"


_FILTERS = {
    "code": _code,
    "cell": _cell,
    "tally": _tally,
    "text": lambda text: re.sub(r"[\\`*_\[\]<>&|#~$!:@]", r"\\\g<0>", " ".join(text.split())),
    "fenced": lambda text, language: f"{_ticks(text, 3)}{language}\n{text}{_ticks(text, 3)}",
    "number": "{:,}".format,
    "share": "{:.1%}".format,
    "size": human_bytes,
}


def _arguments(*values: str, **keywords: str | None) -> str:
    named = [f"{key}={json.dumps(value)}" for key, value in keywords.items() if value not in (None, DEFAULT)]
    return ", ".join([*map(json.dumps, values), *named])


def _features(schemas: Sequence[pa.Schema]) -> Any:
    """As `dataset_info` spells them, or None."""
    from datasets import DatasetInfo, Features
    from datasets.info import DatasetInfosDict
    from huggingface_hub import DatasetCardData

    try:
        features = Features.from_arrow_schema(pa.unify_schemas(schemas, promote_options="permissive"))
    except (pa.ArrowException, ValueError) as error:
        warn(
            "no_features", f"the card lists no features, and `load_dataset` may refuse these columns: {error}"
        )
        return None
    card = DatasetCardData()
    DatasetInfosDict({DEFAULT: DatasetInfo(features=features)}).to_dataset_card_data(card)
    return card["dataset_info"]["features"]


def _type_name(kind: pa.DataType) -> str:
    return re.sub(r"large_|(?<=list<)\w+: ", "", str(kind)).replace("extension<arrow.json>", "json")


def _tallies(manifest: Manifest) -> dict[str, Tally]:
    """By split. A mixture's train split drops nothing itself, so it gets the counts of its sources."""
    tallies = {name: split.tally for name, split in manifest.splits.items()}
    if record := manifest.mixture:
        tallies["train"] = Tally.sum(record.tallies().values())
    return tallies


def _columns_pad(dataset: Dataset) -> tuple[str, int] | None:
    """The token and the id that pad the `_token` columns of `tldr` and `comparisons`, if there are any."""
    tokenizer = stored_tokenizer(dataset) if _is_tldr(dataset.manifest) else None
    if tokenizer is None:
        return None
    token = dataset.manifest.options.get("pad_token", TldrOptions.pad_token)
    found = tokenizer.token_to_id(token)
    return None if found is None else (token, found)


def card_section(bundle: Bundle, address: Address, license: str | None) -> Section:
    manifest, splits, config = bundle.manifest, bundle.dataset.splits, address.config or DEFAULT
    mixture, prefix = manifest.mixture, prefix_of(config)
    inputs = [each for source in mixture.sources for each in source.inputs] if mixture else manifest.inputs
    types = {field.name: field.type for split in reversed(splits.values()) for field in split.schema}
    steps = [{name: len(index.split(name)) for name in index.record.splits} for index in bundle.indexes]
    first = bundle.indexes[0].name if bundle.indexes else None

    environment = Environment(undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(_FILTERS)
    text = environment.from_string(files("mixprep.publishing").joinpath("card.md").read_text("utf-8")).render(
        title=str(Address(address.repo.rpartition("/")[2], config)),
        address=Address(address.repo, config),
        prefix=prefix,
        manifest=manifest,
        tokenizer=manifest.tokenizer,
        mixture=mixture,
        noun=f"tokenized {manifest.row_kind.noun}" if manifest.row_kind.has_tokens else "rows",
        tallies=_tallies(manifest),
        columns_pad=_columns_pad(bundle.dataset),
        rows=sum(split.rows for split in manifest.splits.values()),
        tokens=sum(split.tokens for split in manifest.splits.values()),
        load_arguments=_arguments(address.repo, name=config),
        reader_arguments=_arguments(f"{URL}{Address(address.repo, config)}", index=first),
        columns=[(name, _type_name(kind), meaning_of(name, manifest)) for name, kind in types.items()],
        indexes=list(zip(bundle.indexes, steps, strict=True)),
        plots=bundle.plots,
        inputs=list(dict.fromkeys(inputs)),
        sources=list(hub_commits(inputs)),
        rebuild=bundle.rebuild,
    )
    return Section(
        config=config,
        text=text,
        patterns={name: f"{prefix}{bundle.folders}{name}-*-{bundle.key}.parquet" for name in splits},
        rows={name: len(split) for name, split in splits.items()},
        sizes=bundle.sizes,
        features=_features([split.schema for split in splits.values()]),
        sources=list(hub_commits(inputs)),
        license=license and license.lower(),
    )
