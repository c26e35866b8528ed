"""`mixprep init` as a function."""

from typing import Any

from mixprep.errors import MixprepError
from mixprep.starter.samples import sample_files
from mixprep.store.folder import Folder, Location

_CONFIG = """\
# Build it:  mixprep mix mixture.yaml --out prepared --visualize
# See the plan first with --dry-run. Paths are relative to this file.
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
unit: trained_tokens    # what the weights count: rows, tokens or trained_tokens
holdout: 5%             # a validation split for each source

sources:
  - {name: chats, path: data/chats.jsonl, weight: 0.6}
  - {name: math, path: data/math.jsonl, weight: 0.4}
  # On top of those: plain text, a tenth of their size, so that the model doesn't forget it.
  - {name: web, path: data/web.jsonl, max_length: 512, replay: 10%}

index: {strategy: pack, pack_length: 1024, batch_size: 8}
"""


def init(path: Location = ".") -> dict[str, Any]:
    """Writes mixture.yaml and made-up data for every recipe. It replaces no file."""
    folder = Folder.at(path)
    files = {"mixture.yaml": _CONFIG.encode()} | {
        f"data/{name}": data for name, data in sample_files().items()
    }
    missing = [name for name in files if folder.read(name) is None]
    for name, data in files.items():
        if name not in missing and folder.read(name) != data:
            raise MixprepError(
                f"{folder}/{name} exists already. Give another folder, as in `mixprep init demo`."
            )
    for name in missing:
        folder.write(name, [files[name]])
    return {"path": folder.location, "files": list(files), "changed": bool(missing)}
