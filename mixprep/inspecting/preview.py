"""The first rows as they would be stored, with nothing written."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

from mixprep.dataset.columns import SCALAR_COLUMNS, TOKEN_COLUMNS
from mixprep.encoding.encoder import Encoder
from mixprep.errors import OptionError
from mixprep.inputs.finding import find_inputs
from mixprep.inputs.scanning import OpenedInput
from mixprep.inspecting.rows import describe_row
from mixprep.progress import log
from mixprep.tokenizing.convert import Converter
from mixprep.tokenizing.options import TokenizeOptions
from mixprep.tokenizing.planning import TokenizeSetup, first_batches, set_up


def preview(inputs: Sequence[str], options: TokenizeOptions, count: int) -> dict[str, Any]:
    if count < 1:
        raise OptionError(f"--preview is {count}. Give the number of rows to show, 1 or more.")
    with ExitStack() as spools:
        setup, opened = set_up(find_inputs(inputs), options, {}, False, spools)
        return {"recipe": setup.options.recipe, "rows": list(islice(_rows(setup, opened), count))}


def _rows(setup: TokenizeSetup, inputs: list[OpenedInput]) -> Iterator[dict[str, Any]]:
    assert setup.spec
    convert, tokenizer = Converter(setup, fast=False), Encoder(setup.spec, fast=False).reference
    for opened in inputs:
        for batch in first_batches(opened, setup.reading):
            for made in convert(batch, opened):
                for reason, count in made.tally.dropped.items():
                    log.warning(f"{count} of {made.tally.rows_read} rows read would be dropped ({reason})")
                if made.rows is not None:
                    names = [
                        name for name in made.rows.schema.names if name in TOKEN_COLUMNS + SCALAR_COLUMNS
                    ]
                    for row, line in zip(
                        made.rows.select(names).to_pylist(), made.lines.tolist(), strict=True
                    ):
                        yield describe_row(row, tokenizer, f"{opened.file.name}, {opened.layout.unit} {line}")
