import numpy as np
import pytest

import mixprep
from tests.factories import make_dataset

VOCABULARY = 97


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """45 masked rows. `default` is 2 epochs of 6 steps, the last of each short; `packs` are of 32."""
    lengths = np.random.default_rng(0).integers(4, 20, 45)
    splits = {"train": lengths, "validation": lengths[:7]}
    path = make_dataset(tmp_path_factory.mktemp("chats") / "data", splits, size=VOCABULARY, prompt=2)
    mixprep.index(path, mixprep.IndexOptions(strategy="balanced", batch_size=8, epochs=2, tail="keep"))
    packs = {"strategy": "pack", "pack_length": 32, "batch_size": 4, "epochs": 2, "tail": "keep"}
    mixprep.index(path, mixprep.IndexOptions(name="packs", **packs))
    return path


@pytest.fixture(scope="session")
def folders(chats, tmp_path_factory):
    splits = {"train": [41, 9, 7, 3] * 5, "validation": [12, 30, 5]}
    return {
        "chat": chats,
        "web": make_dataset(tmp_path_factory.mktemp("web") / "data", splits, size=VOCABULARY),
    }


@pytest.fixture(scope="session")
def mixture(folders, tmp_path_factory):
    """Both folders, with 10 validation rows. `default` has steps of 8 rows, and `packs` of 4 packs of 48."""
    path = tmp_path_factory.mktemp("mixture") / "data"
    mixprep.mix({"sources": [{"name": name, "path": str(folder)} for name, folder in folders.items()]}, path)
    mixprep.index(path, mixprep.IndexOptions(batch_size=8))
    mixprep.index(path, mixprep.IndexOptions(name="packs", strategy="pack", pack_length=48, batch_size=4))
    return path


@pytest.fixture(scope="session")
def word_tokenizer(tmp_path_factory):
    """The folder of a tokenizer for the words w0, w1, ..., which keeps the models tiny."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<eos>", "<unk>", *(f"w{number}" for number in range(VOCABULARY - 2))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder = tmp_path_factory.mktemp("words")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>").save_pretrained(
        folder
    )
    return folder
