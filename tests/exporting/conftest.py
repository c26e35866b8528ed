from pathlib import Path

import pytest

import mixprep
from tests.factories import make_dataset, write_jsonl

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
WITH_VARIABLE = "{% if mood %}Be {{ mood }}. {% endif %}" + TEMPLATE


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory):
    """The folder of a tokenizer with an id for each byte, and a chat template."""
    from tests.tokenizers_made import byte_backend, save

    folder = tmp_path_factory.mktemp("chat_tokenizer")
    return save(byte_backend(), folder, eos_token="<eos>", pad_token="<eos>", chat_template=TEMPLATE)


@pytest.fixture
def prepare(chat_tokenizer, tmp_path):
    """Tokenizes rows into tmp_path/NAME."""

    def call(name, rows, **options):
        path = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        options = mixprep.TokenizeOptions(tokenizer=str(chat_tokenizer), **options)
        mixprep.tokenize(str(path), tmp_path / name, options)
        return tmp_path / name

    return call


@pytest.fixture
def export_for(tmp_path):
    def call(trainer, path, **options):
        options, run = mixprep.ExportOptions(trainer=trainer, **options), mixprep.RunOptions(workers=1)
        return mixprep.export(path, tmp_path / f"{path.name}-{trainer}", options, run)

    return call


@pytest.fixture
def staged(tmp_path):
    """Text in two stages, of 20 rows and then 10. The first has ids under 1,000, and the second above."""
    make_dataset(tmp_path / "web", {"train": [9, 4, 7, 5] * 5, "validation": [3, 4]}, shard_rows=7)
    make_dataset(tmp_path / "books", [6, 5] * 5, first=1000)
    config = {
        "unit": "rows",
        "sources": [{"name": name, "path": str(tmp_path / name)} for name in ("web", "books")],
        "stages": [{"total": 20, "weights": {"web": 1}}, {"total": 10, "weights": {"books": 1}}],
    }
    mixprep.mix(config, tmp_path / "staged")
    return tmp_path / "staged"


@pytest.fixture
def ordered():
    """Mixes a dataset with its longest rows first."""

    def call(data):
        config = {"sources": [{"path": str(data), "order_by": "length DESC"}]}
        return Path(mixprep.mix(config, f"{data}-ordered")["path"])

    return call


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


QUESTIONS = [{"prompt": user(f"{n} + {n}?"), "answer": 2 * n, "level": f"L{n}"} for n in (1, 20, 300)]
FEEDBACK = [
    {"prompt": user(prompt), "completion": assistant(answer), "label": label}
    for prompt, answer, label in [("a?", "yes", True), ("bb?", "no", False), ("ccc?", "maybe", True)]
]
