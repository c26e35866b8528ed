import os
import re
import subprocess
import sys
import tomllib
from collections import Counter

import pytest

import mixprep
from mixprep.cli.main import COMMANDS
from tests.conftest import ROOT
from tests.factories import GPT2, files_in, write_jsonl

HEAVY = {"numpy", "pyarrow", "pandas", "datasets", "transformers", "matplotlib", "torch", "huggingface_hub"}


def imported_by(*arguments):
    code = "import sys; from mixprep.cli.main import run; assert not run(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    assert not imported_by(command, "--help") & HEAVY


def test_a_known_tokenizer_needs_no_transformers(tokenize, tiny, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a"}])
    tokenize(path)
    modules = imported_by("tokenize", path, "--out", tmp_path / "again", "--tokenizer", tiny)
    assert modules & HEAVY == {"numpy", "pyarrow"}


def test_bad_command_lines_exit_with_2(cli):
    assert "Did you mean 'tokenize'?" in cli("tokenise", status=2).err
    assert "error" in cli("verify", "x", "--nope", "--json", status=2).json
    assert (
        "1 or more" in cli("tokenize", "x", "--out", "y", "--tokenizer", "z", "--max-length", 0, status=2).err
    )


def test_users_text_is_not_markup(cli, tmp_path):
    assert "[bold]x\\x1b[2J" in cli("verify", tmp_path / "[bold]x\x1b[2J", status=1).err


def test_every_command_is_a_function():
    assert set(COMMANDS) - set(mixprep.__all__) == {"cache", "completion"}
    assert all(callable(getattr(mixprep, name)) for name in mixprep.__all__)


def test_completion_offers_a_commands_flags(cli):
    script = cli("completion", "bash").out
    function = re.search(r"complete .*-F (\S+)", script)[1]
    script += f'\nCOMP_WORDS=(mixprep index --stra); COMP_CWORD=2; {function}; echo "${{COMPREPLY[@]}}"'
    assert (
        subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split()[0]
        == "--strategy"
    )


def test_init_writes_the_example_data_and_replaces_nothing(cli, tmp_path):
    cli("init", tmp_path)
    assert files_in(tmp_path / "data") == files_in(ROOT / "examples/data")
    assert not cli("init", tmp_path, "--json").json["changed"]
    (tmp_path / "mixture.yaml").write_text("mine")
    cli("init", tmp_path, status=1)
    assert (tmp_path / "mixture.yaml").read_text() == "mine"


def test_no_two_classes_share_a_name():
    source = "".join(path.read_text() for path in (ROOT / "mixprep").rglob("*.py"))
    names = Counter(re.findall(r"^class (\w+)", source, re.M))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_map_in_contributing_lists_the_packages_in_the_order_that_lint_holds():
    table = (ROOT / "CONTRIBUTING.md").read_text().partition("| in `mixprep/` |")[2].partition("\n\n")[0]
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    assert re.findall(r"^\| `(\w+)/`", table, re.M) == contract["layers"][-2::-1]


@pytest.mark.parametrize("words", [["--max-length", "1K"], ["--max-length=1e3"], ["--max_length", "1_000"]])
def test_flags_take_numbers_as_configs_do(tokenize, tmp_path, words):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "a" * 1500}])
    result = tokenize(path, *words, "--max-errors", "5%").json
    assert result["splits"]["train"]["length"]["max"] == 1000


def test_a_flag_that_counts_refuses_a_fraction(cli):
    assert "--epochs: found '1.5'. Give a whole number" in cli("index", "x", "--epochs", 1.5, status=2).err


def test_an_ascii_terminal_gets_escapes(process, tiny, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "tea"}])
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = process("tokenize", path, "--tokenizer", tiny, "--preview", 1, env=ascii_only).out
    assert "\\u27e6tea" in shown


def test_ctrl_c_during_the_imports_shows_no_traceback():
    code = """
import sys
from mixprep.cli.main import main

class Interrupt:
    def find_spec(self, name, *rest):
        if name == "tyro":
            raise KeyboardInterrupt

sys.meta_path.insert(0, Interrupt())
main()
"""
    done = subprocess.run([sys.executable, "-c", code, "verify", "x"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"completion"}))
def test_help_gives_an_example(cli, command):
    shown = cli(command, "--help").out
    assert f"Example: mixprep {command}" in shown
    assert "options options" not in shown


def test_the_python_api_draws_no_download_bar(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "tea"}])
    code = f"import mixprep; mixprep.mix({{'tokenizer': {GPT2!r}, 'sources': [{str(path)!r}]}}, 'out')"
    with_bars = {name: value for name, value in os.environ.items() if name != "HF_HUB_DISABLE_PROGRESS_BARS"}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=with_bars, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_each_option_of_tokenize_is_in_one_group_of_its_help():
    from dataclasses import fields

    from mixprep import TokenizeOptions
    from mixprep.cli.tokenize import TokenizeCommand

    groups = [field.type for field in fields(TokenizeCommand) if field.type in TokenizeOptions.__mro__]
    names = [field.name for group in groups for field in fields(group)]
    assert names[0] == "tokenizer" and sorted(names) == sorted(
        field.name for field in fields(TokenizeOptions)
    )
