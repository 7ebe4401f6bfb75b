import json
import sqlite3
import subprocess
import sys
from dataclasses import dataclass

import pytest

from backstay import Caller, Compaction, DefinitionError, InvalidInput, RunInfo, Runtime, Template, Templates, Use
from backstay.testing import ScriptedModel, call
from tests.engine.stage import parrot, scripted


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def recorded(rt, run):
    entries = map(json.loads, rt.export(run.thread, exact=True).splitlines())
    return [(each["instructions"], each.get("templates", [])) for each in entries if "instructions" in each]


def test_a_template_takes_keywords_a_mapping_or_bound_values():
    greet = Template("Hi {{ name }}, {{ self_ | default('you') }}")
    assert greet(name="Ann") == greet({"name": "Ann"}) == greet.bind(name="Ann")() == "Hi Ann, you"
    assert greet.bind(name="Ann")(name="Bo") == "Hi Bo, you"


@pytest.mark.parametrize(
    "use", ["{{ plan }}", "{% if plan %}x{% endif %}", "{{ [plan] }}", "{{ plan | tojson }}", "{{ context.plan }}"]
)
def test_a_missing_variable_is_named_with_its_template_and_line(use):
    with pytest.raises(InvalidInput, match=r"Template support@3, line 2: .*'plan'"):
        Template(f"Hello\n{use}", name="support", version=3)(context={})


def test_values_stay_text():
    value = "{{ 7 * 7 }} {% include 'other' %} <b>&'é"
    prompts = Templates({"main": "{{ value }}|{% include 'part' %}", "part": "{{ value | tojson }}", "other": "no"})
    assert prompts["main"](value=value) == f'{value}|"{value}"'


def test_a_key_of_json_data_wins_over_a_method_of_dict():
    template = Template("{{ order.items | join(',') }} {% for k, v in plain.items() %}{{ k }}={{ v }}{% endfor %}")
    assert template(order={"items": ["a", "b"]}, plain={"x": 1}) == "a,b x=1"


def test_ordinary_jinja_works():
    child = """{% extends "base" %}{% block body %}{% from "macros" import row %}
{%- for x in xs if x != 2 %}{{ row(x) }}{{ "," if not loop.last }}/{{ loop.length }}{% else %}none{% endfor %}
{%- filter upper %} a{{ "%02d" % (2 ** 2 + 1) }}{% endfilter %}{% set t | trim %} b {% endset %}{{ t }}{% endblock %}"""
    macros = "{% macro row(x) %}<{{ x ~ '!' }}>{% endmacro %}"
    prompts = Templates({"base": "[{% block body %}{% endblock %}]", "macros": macros, "child": child})
    assert prompts["child"](xs=[1, 2, 3]) == "[<1!>,/2<3!>/2 A05b]"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ xs.__class__ }}", "unsafe"),
        ("{{ xs.append(1) }}", "unsafe"),
        ("{% for a in xs %}{% for b in xs %}{% for c in xs %}{% endfor %}{% endfor %}{% endfor %}", "100,000 turns"),
        ("{% for a in xs %}{{ 'x' * 100000 }}{% endfor %}", "too large"),
        ("{% set t %}{% for a in xs %}{{ 'x' * 100000 }}{% endfor %}{% endset %}", "too large"),
        ("{{ 'x' * 10**12 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% set n = namespace(s='x') %}{% for a in xs %}{% set n.s = n.s ~ n.s %}{% endfor %}", "too large"),
        ("{% include 'main' %}", "recursion"),
    ],
)
def test_a_template_that_runs_away_or_reaches_out_is_stopped(source, cause):
    with pytest.raises(InvalidInput, match=cause):
        Templates({"main": source})["main"](xs=list(range(1000)))


def test_bad_syntax_fails_at_definition():
    with pytest.raises(DefinitionError, match=r"Template support@1, line 2: .*raw"):
        Template('Answer as\n{{"a": 1}}', name="support", version=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_files_are_read_as_people_save_them(tmp_path, encoding):
    files = {
        "Support.MD.j2": "Café {{ n }}\r\n{% include 'parts\\\\Tone.txt' %}\r\nBye\r\n",
        "parts/tone.txt": "Kind\r\n",
    }
    write(tmp_path, {name: text.encode(encoding) for name, text in files.items()})
    write(tmp_path, {".DS_Store": b"\0\1", "._Support.md": b"\0\1", "logo.png": b"\0", "support.md~": "{{"})
    assert Templates(tmp_path)["support"](n=1) == "Café 1\nKind\nBye"


def test_the_highest_version_is_the_default_and_any_can_be_named(tmp_path):
    prompts = Templates(write(tmp_path, {"a@9.md": "nine", "a@10.md": "ten", "b.md": "plain", "b@2.md": "two"}))
    assert [prompts[name]() for name in ("a", "a@9", "b", "b@2")] == ["ten", "nine", "plain", "two"]
    assert prompts[f"b@{prompts['b'].version}"]() == "plain"
    assert (prompts["a"].name, prompts["a"].version) == ("a", "10")
    assert Template("x").version == Template("x").version != Template("y").version
    assert "a@11" not in prompts
    with pytest.raises(DefinitionError, match="no template 'a@11'"):
        prompts["a@11"]


def test_nothing_outside_the_folder_can_be_included(tmp_path):
    write(tmp_path, {"outside.md": "private", "prompts/main.md": "{% include path %}"})
    for path in ("../outside.md", str(tmp_path / "outside.md")):
        with pytest.raises(InvalidInput, match="there is no template"):
            Templates(tmp_path / "prompts")["main"](path=path)
    (tmp_path / "prompts/link.md").symlink_to(tmp_path / "outside.md")
    with pytest.raises(DefinitionError, match="leads out"):
        Templates(tmp_path / "prompts")


@pytest.mark.parametrize(
    ("files", "cause"),
    [({}, "not a folder"), ({"p/a.md": "", "p/a.txt": ""}, "Two templates"), ({"p/a.md": bytes(99)}, "not readable")],
)
def test_a_bad_folder_is_refused(tmp_path, files, cause):
    with pytest.raises(DefinitionError, match=cause):
        Templates(write(tmp_path, files) / "p")


def test_a_run_renders_once_and_records_the_text_and_the_versions(store):
    @dataclass
    class Account:
        plan: str

    def look() -> str:
        """Look."""
        return ""

    main = "{{ run.id }} {{ caller.id }} {{ context.plan }} {{ shop }} {% include 'tone' %}"
    template = Templates({"support@2": main, "tone@1": "kind"})["support"].bind(shop="Acme")
    agent = scripted(call(look), "Done", instructions=template, tools=[look], context=Account)
    with Runtime(store) as rt:
        run = rt.run(agent, "Hi", run_id="r1", caller=Caller("ann"), context={"plan": "{{ gold }}"})
        assert recorded(rt, run) == [("r1 ann {{ gold }} Acme kind", ["support@2", "tone@1"])]
    assert [each.instructions for each in agent.model.requests] == ["r1 ann {{ gold }} Acme kind"] * 2


def from_database(db: Use[sqlite3.Connection], info: RunInfo, mark="!"):
    return HELLO(info, n=db.execute("SELECT 7").fetchone()[0]) + mark


async def chosen(run):
    return HELLO.bind(n=8)


HELLO = Template("{{ caller.id }} {{ n }}", name="hello", version=1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda run: f"{run.caller.id} {{{{ x }}}}", ("ann {{ x }}", [])),
        (lambda: "fixed", ("fixed", [])),
        (from_database, ("ann 7!", ["hello@1"])),
        (chosen, ("ann 8", ["hello@1"])),
    ],
)
def test_instructions_may_be_a_function_of_the_run(store, function, expected):
    with Runtime(store, resources={sqlite3.Connection: lambda run: sqlite3.connect(":memory:")}) as rt:
        assert recorded(rt, rt.run(scripted("Hi", instructions=function), "Hi", caller="ann")) == [expected]


def test_a_bad_function_or_a_missing_provider_fails_before_any_run(store):
    with pytest.raises(DefinitionError, match="takes 'db'"):
        scripted(instructions=lambda run, db: "")
    with pytest.raises(DefinitionError, match="no provider"):
        Runtime(store, agents=[scripted(instructions=from_database)]).open()


@pytest.mark.parametrize(("bad", "cause"), [(Template("{{ plan }}"), "'plan' is undefined"), (None, "NoneType")])
def test_instructions_that_fail_can_be_mended_and_the_run_resumed(store, bad, cause):
    versions = ["Mended", bad]
    agent = scripted("Hi", instructions=lambda run: versions.pop())
    with Runtime(store, agents=[agent]) as rt:
        run = rt.run(agent, "Hi")
        assert run.status == "failed" and cause in run.message
        assert rt.resume(run).output == "Hi"
    assert [each.instructions for each in agent.model.requests] == ["Mended"]


def test_importing_backstay_loads_none_of_the_heavy_libraries():
    code = "import backstay, sys; print({'jinja2', 'pypdf', 'chardet', 'backstay.sandbox'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_template_can_replace_the_summarisers_prompt(store):
    summariser = ScriptedModel(lambda request: "They counted.")
    compaction = Compaction(model=summariser, keep=100, summary_prompt=Template("Sum up {{ focus }}."))
    agent = parrot(compaction=compaction)
    with Runtime(store) as rt:
        for n in range(4):
            rt.run(agent, f"{n} " * 500, thread="t")
        rt.compact("t", focus="the numbers")
        rt.run(agent, "Next", thread="t")
    assert summariser.requests[0].instructions == "Sum up the numbers."
