"""Raw sources: each is prepared once, into a folder named by a hash of its content and options."""

from dataclasses import replace

from mixprep.errors import DataError
from mixprep.hashing import digest
from mixprep.mixing.config import SourceConfig
from mixprep.mixing.origins import Unprepared
from mixprep.mixing.places import beside, tokenizer_at
from mixprep.progress import log
from mixprep.recipes.registry import RECIPES
from mixprep.running.options import RunOptions
from mixprep.sources.files import InputFile
from mixprep.store.dataset import Dataset, open_dataset
from mixprep.store.folder import Folder
from mixprep.store.manifest import MANIFEST
from mixprep.tokenizing.build import build
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.plan import Plan, make_plan


def plan_inputs(
    config: SourceConfig, files: list[InputFile], base: str, cache: Folder, run: RunOptions
) -> Unprepared:
    options, where = _options(config, base), {name: list(values) for name, values in config.where.items()}
    raw = not options.tokenizer

    def plan_with(options: TokenizeOptions) -> Plan:
        return make_plan(files, options, run, where=where or None, raw=raw)

    plan = plan_with(options)
    keeps_all = not options.keep_columns and (raw or RECIPES[plan.options.recipe].keeps_input)
    column = (config.holdout_by or "").partition(".")[0]
    if config.holdout and column and not keeps_all and column not in options.keep_columns:
        plan = plan_with(replace(plan.options, keep_columns=(*options.keep_columns, column)))
    return Unprepared(config, files, plan, (cache / digest(plan.request)[:32]).location)


def _options(config: SourceConfig, base: str) -> TokenizeOptions:
    """With paths taken from the config's folder, and `rename` turned into what tokenizing understands."""
    options, old_names = config.tokenize, {new: old for old, new in config.rename.items()}
    options = replace(options, keep_columns=tuple(old_names.get(name, name) for name in options.keep_columns))
    if options.tokenizer:
        roles = [f"{new}={old}" for old, new in config.rename.items() if old not in options.keep_columns]
        options = replace(
            options, tokenizer=tokenizer_at(base, options.tokenizer), columns=(*options.columns, *roles)
        )
    if options.chat_template not in (None, "none"):
        options = replace(options, chat_template=beside(base, str(options.chat_template)))
    return options


def cached(origin: Unprepared, run: RunOptions) -> Dataset:
    try:
        return open_dataset(origin.home)
    except DataError:
        # The folder's name is a hash of the request, so one that doesn't open is new, unfinished or damaged.
        damaged = Folder.at(origin.home).size(MANIFEST) is not None
    log.info("reading" if origin.plan.kind == "raw" else "tokenizing")
    build(origin.plan, origin.home, replace(run, overwrite=damaged), wait=True)
    return open_dataset(origin.home)
