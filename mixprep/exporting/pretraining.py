"""The formats that hold ids end to end: those of Megatron, nanoGPT and OLMo-core."""

import gzip
import pickle
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mixprep.dataset.columns import IGNORE
from mixprep.dataset.kinds import SEQUENCES
from mixprep.dataset.manifest import TokenizerInfo
from mixprep.encoding.loading import stored_tokenizer
from mixprep.errors import DataError
from mixprep.exporting.formats import Contents, ExportFormat, FilePlan, FilesBySplit
from mixprep.exporting.tables import ExportTable
from mixprep.findings import warn
from mixprep.ragged import Ints, Ragged, offsets_of, to_numpy

_MEGATRON_TYPE_CODES = {"<u2": 8, "<i4": 4}
_ROWS_THAT_SHOW_THE_END = 1000
_NANOGPT_VOCABULARY = 50_304
"""What nanoGPT assumes where there is no meta.pkl."""


class IdArrays(ExportFormat):
    kinds = (SEQUENCES,)
    folder = ""

    @property
    def tokenizer(self) -> TokenizerInfo:
        if self.dataset.manifest.tokenizer is None:
            raise DataError(f"{self.dataset.home} names no tokenizer. Build it again with --overwrite.")
        return self.dataset.manifest.tokenizer

    @property
    def fits_16_bits(self) -> bool:
        return self.tokenizer.size <= 1 << 16

    def check(self) -> None:
        super().check()
        self.warn_of_lost_order(self.tool)

    def refuse_a_mask(self) -> None:
        for split in map(self.dataset.split, self.options.splits):
            if (masked := split.info.tokens - split.info.trained_tokens) and not self.options.drop_mask:
                raise DataError(
                    f"{masked:,} of the {split.info.tokens:,} tokens in split {split.name!r} are masked, and "
                    f"{self.tool}'s files have no mask. Add --drop-mask to train on them, or use --format "
                    "parquet."
                )


def _ids(plan: FilePlan, table: ExportTable, dtype: str) -> Iterator[Any]:
    for batch in plan.batches(table, "input_ids"):
        yield Ragged.from_arrow(batch["input_ids"]).values.astype(dtype, copy=False).data


def _lengths(plan: FilePlan, table: ExportTable) -> Ints:
    return np.concatenate([to_numpy(batch["length"]) for batch in plan.batches(table, "length")])


class Megatron(IdArrays):
    """The ids in .bin, and their borders in .idx. Each row is a document of one sequence."""

    name, tool = "megatron", "Megatron"

    def check(self) -> None:
        super().check()
        self.refuse_a_mask()

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        dtype, lengths = "<u2" if self.fits_16_bits else "<i4", _lengths(plan, table)
        header = struct.pack("<QBQQ", 1, _MEGATRON_TYPE_CODES[dtype], len(lengths), len(lengths) + 1)
        index = [
            b"MMIDIDX\0\0" + header,
            lengths.astype("<i4").data,
            (offsets_of(lengths)[:-1] * np.dtype(dtype).itemsize).astype("<i8").data,
            np.arange(len(lengths) + 1, dtype="<i8").data,
        ]
        return {".bin": _ids(plan, table, dtype), ".idx": index}


class NanoGpt(IdArrays):
    """train.bin and val.bin: bare 16-bit ids."""

    name, tool = "bin", "nanoGPT"

    def check(self) -> None:
        super().check()
        self.refuse_a_mask()
        if not self.fits_16_bits:
            raise DataError(
                f"nanoGPT reads 16-bit ids, and {self.tokenizer.name} has {self.tokenizer.size:,} tokens. "
                "Use a tokenizer of at most 65,536, or export --for olmo or --format megatron."
            )
        if {"val", "validation"} <= set(self.options.splits):
            raise DataError("the splits val and validation would both be val.bin. Choose one with --splits.")
        if not {"val", "validation"} & set(self.options.splits):
            warn(
                "no_validation",
                "nanoGPT needs a val.bin, and there is no validation split. Mix with a holdout.",
            )

    def stem(self, split: str, number: int, count: int, ending: str) -> str:
        return "val" if split == "validation" else split

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        return {".bin": _ids(plan, table, "<u2")}

    def small_files(self, files: FilesBySplit, key: str) -> dict[str, bytes]:
        # Only where it is needed: nanoGPT's sample.py takes a meta.pkl for a table of characters.
        if self.tokenizer.size <= _NANOGPT_VOCABULARY:
            return {}
        return {"meta.pkl": pickle.dumps({"vocab_size": self.tokenizer.size}, protocol=4)}

    def config(self, folder: str, files: FilesBySplit, key: str) -> str:
        # nanoGPT joins this to "data", which an absolute path replaces.
        return f"dataset = {folder!r}\n"


class Olmo(IdArrays):
    """Bare arrays, named .npy but with no header: the ids, and for masked rows a boolean for each."""

    name, tool, reads_urls = "npy", "OLMo-core", True

    @property
    def _dtype(self) -> str:
        return "uint16" if self.fits_16_bits else "uint32"

    def _is_masked(self, split: str) -> bool:
        info = self.dataset.split(split).info
        return info.trained_tokens < info.tokens

    def _end_id(self) -> int:
        """The id that ends a document. For plain text that may be another control token than EOS."""
        split = self.dataset.split(self.options.splits[0])
        if split.kind.is_plain_text(split.schema.names) and (stored := stored_tokenizer(self.dataset)):
            rows = split.views("input_ids", np.arange(min(len(split), _ROWS_THAT_SHOW_THE_END)))
            [(last, _)] = Counter(int(row[-1]) for row in rows).most_common(1)
            if (token := stored.get_added_tokens_decoder().get(last)) and token.special:
                return last
        return self.tokenizer.pad_id if self.tokenizer.eos_id is None else self.tokenizer.eos_id

    def encode(self, plan: FilePlan, table: ExportTable) -> Contents:
        # Without this list, OLMo-core ends a document at each EOS, which cuts a chat at every turn.
        documents = "".join(
            f"{start},{stop}\n" for start, stop in pairwise(offsets_of(_lengths(plan, table)))
        )
        contents: Contents = {
            "-tokens.npy": _ids(plan, table, self._dtype),
            "-tokens.csv.gz": [gzip.compress(documents.encode(), compresslevel=1, mtime=0)],
        }
        if self._is_masked(plan.split):
            contents["-mask.npy"] = _masks(plan.batches(table, "labels"))
        return contents

    def config(self, folder: str, files: FilesBySplit, key: str) -> str:
        tokenizer = self.tokenizer
        lines = [
            f"tokenizer = TokenizerConfig(vocab_size={tokenizer.size}, eos_token_id={self._end_id()}, "
            f"pad_token_id={tokenizer.pad_id})"
        ]
        for split, names in files.items():
            paths = [f"{folder}/{name}" for name in names if name.endswith("-tokens.npy")]
            keywords = ["tokenizer=tokenizer", f"paths={paths!r}", f"dtype=NumpyDatasetDType.{self._dtype}"]
            if self._is_masked(split):
                masks = [f"{folder}/{name}" for name in names if name.endswith("-mask.npy")]
                # It packs only to a power of 2, and cuts a longer row.
                length = 1 << (self.longest_row() - 1).bit_length()
                kind = "NumpyPackedFSLDatasetConfig"
                keywords += [f"label_mask_paths={masks!r}", f"sequence_length={length}"]
                # The borders come from our list, and no chat attends to another in its pack.
                keywords += ["use_array_if_local=False", "generate_doc_lengths=True"]
            else:
                kind = "NumpyFSLDatasetConfig"
                keywords += ["sequence_length=sequence_length"]
            lines += [
                f"{split.replace('.', '_')}_data = {kind}(",
                *(f"    {each}," for each in keywords),
                ")",
            ]
        return "".join(f"{line}\n" for line in lines)


def _masks(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    for batch in batches:
        yield (Ragged.from_arrow(batch["labels"]).values != IGNORE).view(np.uint8).data
