"""Running a template: its variables, its sandbox, and sameness with transformers."""

import subprocess
import sys
from dataclasses import replace
from datetime import datetime

import pytest

from mixprep.errors import OptionError
from mixprep.inputs.rows import RawRows
from mixprep.recipes.chat.recipes import ChatRecipe
from mixprep.recipes.chat.template import Template
from mixprep.recipes.options import RecipeOptions
from tests.recipes.chat.samples import TOOL_TEMPLATE, TOOLS, assistant, chatml, user

CHAT = [user("Hi <b> é"), assistant("Yes")]
ROWS = [{"messages": CHAT}]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }}{{ messages | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}",
        "  {% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ m }}\n{% endfor %}\n",
        "{{ tools is none }} {{ documents is none }} {{ a is defined }} {{ messages[0].a is defined }}",
        "{% set m = {'items': 1, 'a': 2, '_b': 3} %}{{ [m.items() | list, m['items'], m.a, m._b] }}",
        "{% set n = namespace() %}{% set n.a %} a {% endset %}{{ n.a }}",
        "{% set n = namespace() %}{% set n.a | trim %} a {% endset %}{{ n.a }}",
        "{% for m in messages | reverse %}{{ loop.length }}{{ loop.last }}{{ m.role }}{% endfor %}",
        "{% set n = namespace(self=1) %}{% set n.a = dict(b=2) %}{{ n.a }} {{ dict.fromkeys('ab') }}",
        "{% set m = {'a': {'b': none, 'get': 1}} %}{{ [m.a.b, m['a']['get'], m.a.get('b', 2), m.a.c] }}",
        "{% set m = {'a': 'b c'} %}{{ m.a['split']() }} {{ m['keys']() | list }} {{ m.a.split(sep='c') }}",
        "{% for m in messages if m.role != messages[0]['role'] %}{{ loop.cycle(m.role) }}{% endfor %}",
        "{% set n = namespace(a=1) %}{{ n }} {{ n['a'] }} {{ n.b is defined }} {{ {'a': n}.a.a }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}{{ range(2) }}",
    ],
)
def test_renders_as_transformers_does(authority, source):
    expected = authority().apply_chat_template(CHAT, chat_template=source, tokenize=False)
    assert Template(source, datetime(2025, 1, 1), {}).render(CHAT, None, {}, False) == expected


def test_the_recipes_import_no_transformers():
    code = "import sys, mixprep.recipes.registry; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"transformers", "pandas", "datasets", "jinja2"} & set(modules.split())


@pytest.mark.parametrize(
    "expression",
    [
        "messages.__class__.__mro__",
        "messages[0].__class__.__mro__",
        "messages.append(1)",
        "messages[0].pop('role')",
        "namespace(_hidden=1)",
        "namespace().__dict__.clear()",
        "messages[0]['pop']('role')",
        "messages[0].role.strip.__self__.__class__.__mro__",
        "raise_exception.__globals__.keys()",
    ],
)
def test_templates_run_in_the_sandbox(prepare, expression):
    with pytest.raises(OptionError, match="sandbox forbids"):
        prepare(ROWS, template="{{ " + expression + " }}" + chatml())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "1,000,000 steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}", "1,000,000 steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself without end"),
        ("{{ 'a' * 10 ** 10 }}", "100,000,000 characters"),
        (
            "{% set a = 'a' * 10 ** 6 %}{% for n in range(9999) %}{{ a }}{% endfor %}",
            "100,000,000 characters",
        ),
        (
            "{% set n = namespace(a='a') %}{% for _ in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
            "characters",
        ),
        (
            "{% set n = namespace(a='a') %}{% for _ in range(27) %}"
            "{% set n.a %}{{ n.a }}{{ n.a }}{% endset %}{% endfor %}",
            "characters",
        ),
        ("{% macro f(s, n) %}{{ f(s ~ s, n - 1) if n }}{% endmacro %}{{ f('a', 27) }}", "characters"),
        (
            "{% set n = namespace(a='a' * 10 ** 6) %}{% for _ in range(20000) %}"
            "{% set n.a = n.a ~ 'a' %}{% endfor %}",
            "1,000,000 steps",
        ),
        ("{% for a in range(20) %}{% for b in range(99999) | reverse %}{% endfor %}{% endfor %}", "steps"),
        ("{{ 9 ** (9 ** 9) }}", "10,000 bits"),
        ("{{ messages[0].role.ljust(10 ** 15) }}", "runs out of memory"),
    ],
)
def test_a_template_that_runs_away_is_stopped(prepare, source, cause):
    with pytest.raises(OptionError, match=cause):
        prepare(ROWS, template=source + chatml())


def test_a_broken_template_names_its_line(prepare):
    with pytest.raises(OptionError, match="line 2"):
        prepare(ROWS, template="Hello\n{% for %}")


def test_variables_of_the_run_and_of_a_row(prepare):
    template = "{{ [think, mood] | tojson }}" + chatml()
    rows = [*ROWS, ROWS[0] | {"chat_template_kwargs": {"think": True}}]
    made = prepare(rows, template=template, template_vars=("think=False", "mood=calm=ish"))
    assert [text.partition("<")[0] for text in made.texts] == ['[false, "calm=ish"]', '[true, "calm=ish"]']
    with pytest.raises(OptionError, match="Did you mean 'think'"):
        prepare(ROWS, template=template, template_vars=("thnk=false",))


def test_today_is_a_constant(prepare):
    template = "{{ strftime_now('%d %b %Y') }}" + chatml()
    assert prepare(ROWS, template=template).texts[0].startswith("01 Jan 2025")
    assert prepare(ROWS, template=template, template_date="2030-03-04").texts[0].startswith("04 Mar 2030")
    with pytest.raises(OptionError, match="template_date"):
        prepare(ROWS, template=template, template_date="today")


def test_rows_with_tools_use_the_template_named_for_them(prepare):
    encoder = prepare(ROWS).encoder
    encoder.spec = replace(
        encoder.spec, chat_templates={"default": chatml(), "tool_use": "T" + TOOL_TEMPLATE}
    )
    prepared = ChatRecipe(RecipeOptions(), encoder)(RawRows.of([*ROWS, ROWS[0] | {"tools": TOOLS}]))
    texts = [encoder.reference.decode(ids, False) for ids in prepared.columns["input_ids"].to_pylist()]
    assert [text[0] for text in texts] == ["<", "T"]
