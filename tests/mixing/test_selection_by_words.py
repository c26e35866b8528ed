"""decontaminate and dedup: near, and the accounting of all filters together."""

import random
import shutil
import textwrap
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixprep import RunOptions, TokenizeOptions, inspect, table, tokenize
from mixprep.errors import DataError, OptionError
from mixprep.filtering import pass_cache
from tests.factories import GPT2, SMOL, files_in

# As Gemma's and Mistral's do, it prints the system prompt inside the user's turn.
INLINE_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'assistant' %}[MODEL] {{ m.content }}<eos>"
    "{% else %}{{ '[USER] ' if loop.first or loop.previtem.role != 'system' }}{{ m.content }}\n\n{% endif %}"
    "{% endfor %}{{ '[MODEL]' if add_generation_prompt }}"
)


def prose(chance, words):
    return " ".join("".join(chance.choices("abcdefghijklmnop", k=4)) for _ in range(words))


def chat(question, answer, system=None):
    said = {"system": system, "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in said.items() if text]}


def dropped(result, reason=None):
    rows = inspect(result["path"], dropped=True)["rows"]
    return {row["line"]: row for row in rows if reason in (None, row["reason"])}


@pytest.fixture(params=["raw rows", "ChatML", "system in the user's turn", "prepared"])
def mix_chats(request, bench, tiny):
    """Mixes a.jsonl in each of the forms that must give the same words."""
    (bench.folder / "inline.jinja").write_text(INLINE_SYSTEM)

    def call(**config):
        if request.param == "prepared":
            tokenize("a.jsonl", "p", TokenizeOptions(tokenizer=str(tiny), chat_template="inline.jinja"))
            (bench.folder / "a.jsonl").unlink()
            return bench.mix("p", **config)
        keys = {
            "raw rows": {},
            "ChatML": {"tokenizer": SMOL},
            "system in the user's turn": {"tokenizer": str(tiny), "chat_template": "inline.jinja"},
        }
        return bench.mix({"path": "a.jsonl"} | keys[request.param], **config)

    return call


@pytest.mark.parametrize("tokenizer", [None, SMOL])
def test_gsm8k(bench, shared, tokenizer):
    train, test = (str(shared / "data" / f"gsm8k_{name}.jsonl") for name in ("train", "test"))
    result = bench.mix({"path": train}, tokenizer=tokenizer, decontaminate=[{"path": test, "name": "gsm8k"}])
    assert [line - 1 for line in dropped(result)] == [20, 1314, 5162]
    [source] = result["mixture"]["sources"]
    assert (source["tally"]["dropped"], source["contaminated"]) == ({"contaminated": 3}, {"gsm8k": 3})
    assert "stamps" in dropped(result)[21]["detail"]


def test_planted_questions_are_found(bench, mix_chats):
    chance = random.Random(0)
    questions = [prose(chance, words) + "?" for words in (5, 30, 30, 30, 30, 30)]
    bench.raw("test.jsonl", [{"question": text, "answer": prose(chance, 40)} for text in questions])
    rows = [
        chat(f"Quick: {questions[0]}", "No."),
        chat(questions[1].upper(), prose(chance, 9)),
        chat("Solve this.\n" + textwrap.fill(questions[2], 20), prose(chance, 9), "Be kind."),
        chat("Ask me something.", questions[3].replace(" ", ", ")),
        chat("Hello there.", prose(chance, 9), system=questions[4]),
        chat(" ".join(questions[5].split()[:15]), prose(chance, 9)),
    ]
    bench.raw("a.jsonl", rows)
    found = dropped(mix_chats(decontaminate=[{"path": "test.jsonl"}]), "contaminated")
    assert list(found) == [1, 2, 3, 4]
    for line, row in found.items():
        assert f"test.jsonl, line {line}): {questions[line - 1]}" in row["detail"]


def test_near_duplicates_of_chats_ignore_a_system_prompt_that_only_one_has(bench, mix_chats):
    chance = random.Random(1)
    system, question, answer = prose(chance, 600), prose(chance, 40), prose(chance, 80)
    rows = [chat(prose(chance, 6), prose(chance, 6), system) for _ in range(20)]
    rows += [chat(question, answer, system), chat(question.title(), answer + " too")]
    bench.raw("a.jsonl", rows)
    found = dropped(mix_chats(dedup="near"))
    assert list(found) == [22] and found[22]["reason"] == "near_duplicate"
    assert found[22]["detail"].startswith("98% like") and found[22]["detail"].endswith("a.jsonl, line 21")


def test_rows_that_differ_in_one_short_part_are_kept(bench, mix_chats):
    chance = random.Random(7)
    passage, long, other = prose(chance, 300), prose(chance, 300), prose(chance, 300)
    rows = [chat(f"What is 6 {sign} 6?", "I will work that out.") for sign in "+-*/<"]
    rows += [chat(f"{passage}\n{question}", "Yes.") for question in ("Is it raining?", "Is Ann at home?")]
    rows += [chat("Who is the hero?", "Ann.", story) for story in (long, other)]
    rows += [chat(long, answer) for answer in ("It is so.", "It is not so.")]
    turns = chat(other, passage)["messages"]
    rows += [{"messages": turns + chat("And then?", answer)["messages"]} for answer in ("Rain.", "Sun.")]
    rows += [{"messages": turns}]
    alike = [chat("what is 6+6", "I will work that out!"), chat(f"{passage}\nIS IT RAINING", "Yes")]
    alike += [chat("Who is the hero?", "Ann.", f"{long} The end."), chat(f"Now: {long}", "It is so.")]
    bench.raw("a.jsonl", rows + alike)
    reasons = {line: row["reason"] for line, row in dropped(mix_chats(dedup="near")).items()}
    # The conversation with fewer turns is no near-duplicate, but the start of another.
    assert reasons == {len(rows) + n: "near_duplicate" for n in (1, 2, 3, 4)} | {len(rows): "prefix"}


@pytest.mark.parametrize("tokenizer", [None, SMOL])
@pytest.mark.parametrize("form", ["context", "tools", "pair", "label"])
def test_each_form_of_row_has_its_parts(bench, tokenizer, form):
    long = prose(random.Random(8), 200)

    def row(value):
        tool = {"type": "function", "function": {"name": value, "description": f"It tells the {value}."}}
        return {
            "context": {"question": f"Is the {value} named?", "context": long, "answer": "Yes."},
            "tools": chat(long, "I can't.") | {"tools": [tool]},
            "pair": {"prompt": long, "chosen": long, "rejected": f"The {value}."},
            "label": {"prompt": long, "completion": "Quite so.", "label": value == "time"},
        }[form]

    bench.raw("a.jsonl", [row("time"), row("date"), row("date")])
    (bench.folder / "tools.jinja").write_text("{{ tools }}" + INLINE_SYSTEM.replace("<eos>", "<|im_end|>"))
    keys = {"tokenizer": tokenizer, "chat_template": "tools.jinja"} if tokenizer else {}
    assert list(dropped(bench.mix("a.jsonl", dedup="near", **keys))) == [3]


@pytest.mark.parametrize(("tokenizer", "dedup"), [(SMOL, True), (SMOL, "near"), (None, "near")])
@pytest.mark.parametrize("column", ["ground_truth", "reward_model", "test_cases"])
def test_prompts_with_different_ground_truths_are_no_duplicates(bench, tokenizer, dedup, column):
    def row(number, truth):
        value = {"style": "rule", "ground_truth": truth} if column == "reward_model" else truth
        prompt = [{"role": "user", "content": "Name the next prime."}]
        return {"prompt": prompt, column: value, "id": number, "extra_info": {"index": number}}

    bench.raw("a.jsonl", [row(number, truth) for number, truth in enumerate(["7", "11", "7"])])
    assert list(dropped(bench.mix("a.jsonl", dedup=dedup, tokenizer=tokenizer))) == [3]


def test_side_columns_of_the_earlier_release_are_still_compared(bench, monkeypatch, caplog):
    chance = random.Random(9)
    said = [prose(chance, 60) for _ in range(4)]
    rows = [{"messages": chat(*said[:2])["messages"] + chat(*said[2:])["messages"]}]
    with monkeypatch.context() as earlier:
        earlier.setattr("mixprep.dataset.side_columns._NAMES", ("prompt", "rest"))
        earlier.setattr("mixprep.recipes.chat.plain_text.TURN_BORDER", "\n")
        tokenize(bench.raw("old.jsonl", rows), "old", TokenizeOptions(tokenizer=SMOL), RunOptions(workers=1))
    bench.raw("new.jsonl", [chat("Hello.", "Hi."), *rows])
    assert list(dropped(bench.mix("old", "new.jsonl", dedup="near", tokenizer=SMOL))) == [2]
    assert "'old' doesn't store the text of each turn" in caplog.text


def test_a_question_leaks_without_its_passage_or_its_instruction(bench, mix_chats):
    chance = random.Random(10)
    instruction, questions = prose(chance, 40), [prose(chance, 15) for _ in range(24)]
    bench.raw("passages.jsonl", [{"context": prose(chance, 99), "question": q} for q in questions[:12]])
    bench.raw("instructed.jsonl", [{"prompt": f"{instruction} {question}"} for question in questions[12:]])
    rows = [chat(f"{prose(chance, 50)} {questions[n]}", "So.") for n in (0, 12)]
    bench.raw("a.jsonl", [*rows, chat(f"{instruction} {prose(chance, 15)}", "So.")])
    assert list(dropped(mix_chats(decontaminate=["passages.jsonl", "instructed.jsonl"]))) == [1, 2]


def test_a_stock_question_condemns_no_long_text_alone(bench, mix_chats):
    chance, question = random.Random(11), "Which of the following statements is true?"
    choices = ["Tin is a metal", "Oak is a metal", "Salt is sweet"]
    bench.raw("test.jsonl", [{"question": question, "choices": choices, "answer": "A"}])
    long = prose(chance, 80)
    rows = [
        chat(question, long),
        chat(f"{long} {question} A. {choices[0]} B. {choices[1]} C. {choices[2]}", "A"),
    ]
    bench.raw("a.jsonl", [*rows, chat(f"{long} {question} A. Rain is wet B. Rain is dry", "A")])
    assert list(dropped(mix_chats(decontaminate=["test.jsonl"]))) == [1, 2]


def test_a_glob_of_benchmarks_gives_all_but_their_train_files(bench):
    chance = random.Random(12)
    texts = {name: prose(chance, 20) for name in ("math_test", "code", "quiz_dev", "math_train")}
    for name, text in texts.items():
        bench.raw(f"evals/{name}.jsonl", [{"text": text}])
    bench.raw("a.jsonl", [{"text": text} for text in texts.values()])
    result = bench.mix("a.jsonl", decontaminate=["evals/*.jsonl"])
    assert list(dropped(result)) == [1, 2, 3] and not result["warnings"]


def test_prompts_hash_alike_for_any_tokenizer_and_format(bench, tiny):
    rows = [chat(f"Question {n % 30}?", f"Answer {n}.", f"System {n}.") for n in range(90)]
    bench.raw("a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    (bench.folder / "inline.jinja").write_text(INLINE_SYSTEM)
    forms = [{"tokenizer": SMOL}, {"tokenizer": str(tiny), "chat_template": "inline.jinja"}, {}]
    results = [
        bench.mix({"path": path} | keys, holdout=0.2) for path in ("a.jsonl", "a.parquet") for keys in forms
    ]
    [held] = {frozenset(table(result["path"], "validation")["line"]) for result in results}
    assert len(held) == 18 and len({line % 30 for line in held}) == 6


def test_a_mixture_of_chats_as_a_source_loses_its_markup_and_says_what_it_lacks(bench, caplog):
    chance = random.Random(2)
    system, said = prose(chance, 300), (prose(chance, 20), prose(chance, 20))
    rows = [chat(prose(chance, 6), prose(chance, 6), system) for _ in range(9)]
    bench.raw(
        "a.jsonl", [*rows, chat(*said, system), chat(*said, system + " more"), chat(*said, "Be brief.")]
    )
    inner = bench.mix({"path": "a.jsonl", "select": "first"}, tokenizer=SMOL)
    assert list(dropped(bench.mix(inner["path"], dedup="near"))) == [11]
    assert "doesn't store the text of each turn" in caplog.text


def test_fields_several_sets_and_short_items(bench, caplog):
    chance = random.Random(3)
    first, second = prose(chance, 20), prose(chance, 20)
    bench.raw("one.jsonl", [{"task": {"body": first}, "gold": "True"}])
    bench.raw("two.jsonl", [{"text": first}, {"text": second}])
    bench.raw("a.jsonl", [{"text": text} for text in ("True story.", first, second, second[:44])])
    sets = [{"path": "one.jsonl", "fields": ["task.body", "gold"]}, {"path": "two.jsonl"}]
    result = bench.mix("a.jsonl", decontaminate=sets)
    assert result["mixture"]["sources"][0]["contaminated"] == {"one": 1, "two": 1}
    bench.raw("three.jsonl", [{"text": first}, {"text": "True."}])
    bench.mix("a.jsonl", decontaminate=["three.jsonl"])
    assert caplog.text.count("not looked for") == 1 and "1 of the 2 rows of 'three'" in caplog.text
    assert list(dropped(bench.mix("a.jsonl", decontaminate=[sets[1] | {"overlap": 0}]))) == [2, 3, 4]
    with pytest.raises(OptionError, match=r"as in fields: \[NAME\]. It has: task, gold"):
        bench.mix("a.jsonl", decontaminate=["one.jsonl"])
    with pytest.raises(OptionError, match=r"no row of 'one' has text in 'golden'. Did you mean 'gold'"):
        bench.mix("a.jsonl", decontaminate=[{"path": "one.jsonl", "fields": ["golden"]}])
    with pytest.raises(DataError, match="every item of 'one' has fewer than 4 words"):
        bench.mix("a.jsonl", decontaminate=[{"path": "one.jsonl", "fields": ["gold"]}])


@pytest.mark.parametrize("name", ["raw", "tiny", GPT2, "mistral"])
def test_split_documents_are_compared_whole_with_any_tokenizer(bench, request, name):
    chance = random.Random(4)
    texts = [prose(chance, 150) + " 東京 naïve" for _ in range(12)]
    bench.raw("test.jsonl", [{"text": texts[5][300:500]}])
    bench.raw(
        "a/train.jsonl", [{"text": text} for text in [*texts[:10], "New start " + texts[0], "?!", "!?"]]
    )
    bench.raw("a/validation.jsonl", [{"text": texts[10]}, {"text": texts[10]}])
    bench.raw("b.jsonl", [{"text": text} for text in (texts[11], texts[10] + " more", "?!")])
    keys = {}
    if name != "raw":
        folder = {"tiny": "tiny", "mistral": "large_tokenizers"}.get(name)
        place = str(request.getfixturevalue(folder)) if folder else name
        keys = {"tokenizer": f"{place}/mistral" if name == "mistral" else place, "max_length": 16}
    result = bench.mix(
        {"path": "a"} | keys, {"path": "b.jsonl"} | keys, dedup="near", decontaminate=["test.jsonl"]
    )
    rows = inspect(result["path"], dropped=True)["rows"]
    assert [(row["source"], row["line"], row["reason"]) for row in rows] == [
        ("a", 6, "contaminated"),
        ("a", 11, "near_duplicate"),
        ("b", 2, "near_duplicate"),
        ("b", 3, "near_duplicate"),
    ]
    assert rows[2]["detail"].endswith("validation.jsonl, line 1")
    assert set(table(result["path"], "validation")["line"]) == {1, 2}


def test_no_near_duplicate_of_a_held_out_row_stays(bench):
    chance = random.Random(5)
    texts = [prose(chance, 100) for _ in range(100)]
    bench.raw("a.jsonl", [{"text": text} for text in texts])
    bench.raw("b.jsonl", [{"text": f"{text} {prose(chance, 20)}"} for text in texts] + [{"text": "own"}])
    result = bench.mix("a.jsonl", "b.jsonl", dedup="near", holdout=0.3)
    train, held = (set(table(result["path"], split)["line"]) for split in ("train", "validation"))
    assert (len(train), len(held)) == (71, 30) and not train & held


def test_copies_of_one_row_are_never_compared(bench, monkeypatch):
    monkeypatch.setattr("mixprep.filtering.near_duplicates.similarity", None)
    bench.raw("a.jsonl", [{"text": "one row over and over again"}] * 20_000)
    result = bench.mix("a.jsonl", dedup="near")
    assert result["mixture"]["sources"][0]["tally"]["dropped"] == {"near_duplicate": 19_999}


def test_other_amounts_repeat_no_pass_and_a_damaged_entry_is_made_again(bench, tiny, monkeypatch):
    monkeypatch.setenv("MIXPREP_CACHE", str(bench.folder / "cache"))
    chance = random.Random(6)
    texts = [prose(chance, 60) for _ in range(40)]
    bench.raw("a.jsonl", [{"text": text} for text in texts + [f"{text} x" for text in texts[:5]]])
    bench.raw("test.jsonl", [{"text": texts[9]}])
    tokenize("a.jsonl", "p", TokenizeOptions(tokenizer=str(tiny), shard_bytes=4000))
    source, keys = {"path": "p", "where": "length > 1"}, {"dedup": "near", "decontaminate": ["test.jsonl"]}
    first, tasks, work = bench.mix(source, **keys), [], pass_cache._Job.__call__
    monkeypatch.setattr(pass_cache._Job, "__call__", lambda job, task: tasks.append(task) or work(job, task))
    assert bench.mix(source | {"rows": 7}, seed=3, **keys)["splits"]["train"]["rows"] == 7 and not tasks
    for entry in (bench.folder / "cache" / "filters" / "passes").iterdir():
        data = bytearray(entry.read_bytes())
        data[-20] ^= 1
        entry.write_bytes(data)
    assert bench.mix(source, **keys)["identity"] == first["identity"] and tasks


def random_config(chance, bench, tiny):
    texts, sources = [prose(chance, chance.randint(5, 40)) for _ in range(40)], []
    bench.raw("test.jsonl", [{"text": text} for text in chance.sample(texts, 3)])
    for name in "abc"[: chance.randint(1, 3)]:
        rows = [
            {
                "text": chance.choice(texts) + chance.choice(["", "", " x"]),
                "score": chance.choice([1, 5, 5, None]),
            }
            for _ in range(30)
        ]
        rows += [{"text": "", "score": 5}, {"text": 7, "score": 5}]
        rows += [{"text": prose(chance, 12), "score": 5} for _ in range(10)]
        chance.shuffle(rows)
        bench.raw(f"{name}/train.jsonl", rows)
        bench.raw(f"{name}/test.jsonl", [*chance.sample(rows, 2), {"text": prose(chance, 9), "score": 5}])
        options = {"on_error": "skip", "max_errors": 0.9, "shard_bytes": chance.choice([900, 1 << 20])}
        options |= chance.choice([{}, {"max_length": 64}, {"max_length": 150, "overlong": "drop"}])
        if chance.random() < 0.5:
            shutil.rmtree(bench.folder / f"{name}.prepared", ignore_errors=True)
            made = TokenizeOptions(tokenizer=str(tiny), keep_columns=("score",), **options)
            tokenize(name, f"{name}.prepared", made, RunOptions(workers=1))
            options = {"path": f"{name}.prepared"}
        sources.append({"name": name, "path": name} | options | chance.choice([{}, {"where": "score > 2"}]))
        sources[-1] |= chance.choice([{}, {"order_by": "score DESC"}])
    config = {"tokenizer": str(tiny), "dedup": chance.choice([False, True, "near"])}
    config |= chance.choice([{}, {"holdout": 0.1}, {"holdout_rows": 2}])
    return sources, config | chance.choice([{}, {"decontaminate": ["test.jsonl"]}])


@pytest.mark.parametrize("seed", range(12))
def test_each_line_read_is_kept_or_in_the_ledger(bench, tiny, seed):
    sources, config = random_config(random.Random(seed), bench, tiny)
    result = bench.mix(*sources, **config)
    ledger = inspect(result["path"], dropped=True)
    lines = Counter((row["file"], row["line"]) for row in ledger["rows"])
    in_pieces = [
        s["name"] for s in result["mixture"]["sources"] if s["tally"]["counts"].get("split_documents")
    ]
    leaked = {
        (row["file"], row["line"])
        for row in ledger["rows"]
        if row["reason"] == "leaked" and row["source"] in in_pieces
    }
    for split in result["splits"]:
        kept = set(table(result["path"], split)[["file", "line"]].itertuples(index=False, name=None))
        # A held-out text loses only the pieces that train has too.
        lines.update(kept - leaked if split == "validation" else kept)
    sizes = {f"{s['name']}/{split}.jsonl": n for s in sources for split, n in (("train", 42), ("test", 3))}
    assert lines == {(file, line): 1 for file, size in sizes.items() for line in range(1, size + 1)}
    assert ledger["unlisted"] == 0
    for source in result["mixture"]["sources"]:
        tally = source["tally"]
        own = [row for row in ledger["rows"] if (row["source"], row["split"]) == (source["name"], "train")]
        assert Counter(row["reason"] for row in own) == tally["dropped"]
        made = tally["rows_read"] + tally["counts"].get("extra_rows_from_splitting", 0)
        assert made == source["available"]["rows"] + source["held_out"] + len(own)


def test_any_number_of_workers_gives_the_same_files(bench, tiny, monkeypatch):
    sources, _ = random_config(random.Random(5), bench, tiny)
    config = {"tokenizer": str(tiny), "dedup": "near", "decontaminate": ["test.jsonl"], "holdout": 0.1}
    found = []
    for workers in (1, 3):
        monkeypatch.setenv("MIXPREP_CACHE", str(bench.folder / f"cache{workers}"))
        result = bench.mix(*sources, run=RunOptions(workers=workers), **config)
        files = files_in(bench.folder / result["path"])
        assert {"near_duplicate", "contaminated"} <= inspect(result["path"], dropped=True)["reasons"].keys()
        found.append({name: data for name, data in files.items() if name != "mixprep.json"})
    assert found[0] == found[1]
