"""Hypothesis makes the input of each parser that we wrote. It is read rightly or refused, and raises nothing else."""

import contextlib
import csv
import io
import json
import zipfile
from xml.sax.saxutils import escape

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from backstay import InvalidInput
from backstay.core import cuts
from backstay.core.endpoint import Reply, Request, ToolSpec
from backstay.core.forms import filled_in
from backstay.core.mending import Mender
from backstay.core.messages import AssistantMessage, Text
from backstay.documents.conversion import file_text
from backstay.documents.limits import UnreadableDocument
from backstay.engine.answer_preview import AnswerPreview
from backstay.evals.cases import read_cases
from backstay.integrations.mcp import elicitation
from backstay.loop import written_calls
from backstay.memory import stems
from backstay.models import reasoning_marks, tool_schemas
from backstay.sandbox.gitignore import IgnoreRules
from tests.documents import samples
from tests.hardening.dice import TIMES
from tests.hardening.test_arguments import DIALECTS
from tests.hardening.test_replies import read
from tests.models import server

fuzz = settings(max_examples=40 * TIMES)


def soup(*pieces, most=12):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=most).map("".join)


def values(*words):
    """Return a strategy for JSON whose keys and texts are often these words."""
    text = st.sampled_from(words) | st.text(max_size=4)
    leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | objects(words, inner), max_leaves=8)


def objects(keys, inner):
    return st.dictionaries(st.sampled_from(keys), inner, max_size=4)


KEYWORDS = ("type", "properties", "items", "prefixItems", "required", "enum", "const", "anyOf", "oneOf", "allOf")
KEYWORDS += ("$ref", "$defs", "additionalProperties", "default", "pattern", "format", "minimum", "maxItems")
SCHEMA_WORDS = ("a", "b", "string", "integer", "array", "object", "null", "boolean", "#", "#/$defs/a", "date", "(")
FIELDS = objects(KEYWORDS, values(*KEYWORDS, *SCHEMA_WORDS) | st.sampled_from(SCHEMA_WORDS))
SCHEMAS = st.builds(lambda rest, fields: rest | {"properties": fields}, FIELDS, objects("ab", FIELDS))
ARGUMENTS = objects("ab", values("a", "b", "5", "null", "[1]", "yes", "a, b"))


@pytest.mark.long
@fuzz
@given(SCHEMAS, ARGUMENTS.map(json.dumps) | ARGUMENTS.map(repr) | soup(*"{}[]\"':,\\", '"a"', "1e9999", "\\ud800"))
def test_mended_arguments_are_an_object(schema, text):
    mended = Mender(ToolSpec("act", "Act.", schema)).mend(text)
    assert mended == text or isinstance(json.loads(mended), dict)


@fuzz
@given(SCHEMAS, ARGUMENTS, st.sampled_from(DIALECTS))
def test_any_schema_is_fitted_as_an_object_whose_arguments_lead_back(schema, arguments, dialect):
    spec = ToolSpec("act", "Act.", schema)
    for fitted in (tool_schemas.fit(spec, dialect), tool_schemas.plain(spec)):
        assert fitted.spec.schema["type"] == "object"
        assert json.loads(fitted.restore(fitted.as_sent(json.dumps(arguments)))) == arguments


MARKUP = ["<tool_call>", "</tool_call>", "<function=act>", "</function>", "<parameter=a>", "</parameter>", "act", "\n"]
MARKUP += ['{"name": "act", "arguments": ', '{"a": 1}', "}", "[act(a=", "1", ")]", "```", "[TOOL_CALLS]", '"\\ud800"']
WHOLE_CALL = "<function=act><parameter=a>1</parameter></function>"


@fuzz
@given(SCHEMAS, soup(*MARKUP, WHOLE_CALL, most=7))
def test_a_written_call_is_made_only_of_an_offered_tool_and_with_an_object(schema, text):
    request = Request(instructions="", messages=(), tools=(ToolSpec("act", "Act.", schema),))
    reply = written_calls.resolve(Reply(AssistantMessage((Text(text),)), stop="end"), request)
    assert all(call.name == "act" and isinstance(json.loads(call.arguments), dict) for call in reply.message.calls)


MARKS = sorted({mark for section in reasoning_marks.MARKERS.values() for mark in section})


@fuzz
@given(soup(*MARKS, "<think>", "</THINK>", " ", "\n", "word", "İ", most=8), st.integers(1, 9))
def test_reasoning_is_told_from_the_answer_alike_however_the_stream_is_cut(text, size):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert read([server.chat("", *pieces).encode()])[0] == read([server.chat(text).encode()])[0]


@fuzz
@given(values("value", "\\", '"', "😀"), st.booleans(), st.integers(1, 9))
def test_each_preview_of_an_answer_is_json_and_a_text_only_grows(value, is_ascii, size):
    text, preview = json.dumps({"value": value}, ensure_ascii=is_ascii), AnswerPreview()
    for start in range(0, len(text), size):
        preview.add(text[start : start + size], is_wrapped=True)
        if shown := preview.next_value():
            so_far = json.loads(shown)
            assert not isinstance(value, str) or value.startswith(so_far)


@fuzz
@given(SCHEMAS, ARGUMENTS | ARGUMENTS.map(json.dumps) | values("yes", "5", "a, b", "[1]"))
def test_an_answer_to_a_servers_form_is_refused_or_fits_it(schema, answer):
    with contextlib.suppress(elicitation._Unanswerable):
        form = elicitation._form(schema)
        try:
            filled = filled_in(form, answer)
        except ValueError:
            return
        assert "pattern" in str(form) or Draft202012Validator(form).is_valid(filled)


@fuzz
@given(soup("[", "]", "5 ", "more ", "earlier ", "characters left out", "bytes left out", " ...", "x" * 60, most=20))
def test_the_edges_of_cuts_are_dropped_once(text):
    cleaned = cuts.without_cut_edges(text)
    assert cuts.without_cut_edges(cleaned) == cleaned


@fuzz
@given(st.text(st.characters(categories=["L", "M", "Nd", "Zs"], max_codepoint=0xC00)) | st.text())
def test_a_text_is_indexed_under_the_stems_that_it_is_searched_by(text):
    assert set().union(*stems.query_terms(text).values()) <= set(stems.index_terms(text))


@fuzz
@given(soup(*"*?[]!^-\\/# \nab", "**", "[:alpha:]"), st.sampled_from(["utf-8", "utf-16"]))
@example("[z-a]", "utf-8")
@pytest.mark.filterwarnings("ignore:Possible (nested )?set:FutureWarning")
def test_no_pattern_spoils_the_rest_of_a_gitignore_file(patterns, encoding):
    (rules := IgnoreRules()).add(".", f"\n{patterns}\n*.log\n!keep.log\n".encode(encoding))
    assert not rules.by_folder or (rules.ignores("a.log") and not rules.ignores("keep.log"))


CASE_KEYS = ("prompt", "expected", "id", "files", "caller", "history", "calls", "context", "run", "messages")
CASE_WORDS = (*CASE_KEYS, "role", "content", "user", "assistant", "tool", "arguments", "tenant", "roles", "~", "")


@fuzz
@given(st.lists(objects(CASE_KEYS, values(*CASE_WORDS)), max_size=2), st.sampled_from(["json", "yaml"]))
def test_a_damaged_case_is_read_or_refused(tmp_path, cases, suffix):
    cases = [{"prompt": "Go"} | each for each in cases]
    (file := tmp_path / f"cases.{suffix}").write_text((json.dumps if suffix == "json" else yaml.safe_dump)(cases))
    with contextlib.suppress(InvalidInput):
        assert len(read_cases(file)) == len(cases)


@fuzz
@given(soup(*"\n\n,;\"'[]{}:-?&*! ", "prompt", "expected", "!!int ", "!!bool ", "!!timestamp ", "!!set ", "<<: ", "a"))
@example("!!bool maybe")
@example("!!timestamp soon")
def test_any_text_in_a_case_file_is_read_or_refused(tmp_path, text):
    for name, start in {"a.csv": "prompt,expected\n", "a.yaml": "- prompt: Go\n  context: ", "a.jsonl": ""}.items():
        (tmp_path / name).write_bytes((start + text).encode())
        with contextlib.suppress(InvalidInput):
            assert all(case.prompt or case.run for case in read_cases(tmp_path / name))


CELL = st.lists(st.sampled_from([*",;\t\"'\n #é", "a", "007", "//"])).map(lambda parts: f"x{''.join(parts)}x")


@fuzz
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=3), st.sampled_from(",;\t"), st.booleans())
def test_a_table_of_cases_reads_back(tmp_path, rows, delimiter, is_wide):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("prompt", "expected"), *rows])
    (tmp_path / "a.csv").write_bytes(text.getvalue().encode("utf-16" if is_wide else "utf-8"))
    assert [(case.prompt, case.expected) for case in read_cases(tmp_path / "a.csv")] == rows


OUTPUT_KEYS = ("data", "text", "output_type", "traceback", "text/plain", "text/html", "image/png", "application/json")


@fuzz
@given(st.lists(objects(OUTPUT_KEYS, values(*OUTPUT_KEYS, "error", "<b>", "\ud800")), max_size=2))
def test_a_notebook_with_any_outputs_shows_its_source_or_is_refused(outputs):
    data = json.dumps({"cells": [{"cell_type": "code", "source": "draw()", "outputs": outputs}]}).encode()
    with contextlib.suppress(UnreadableDocument):
        assert "draw()" in file_text(data)


@settings(max_examples=10 * TIMES)
@given(st.lists(st.sampled_from([*"<>&\"'*_#[]`-1.é ", "&amp;", "<b>"]), max_size=8).map("".join))
def test_an_office_file_gives_its_text_as_it_was_typed(middle):
    typed = " ".join(f"x{middle}x".split())
    for data, part, placeholder in [
        (samples.word("Words"), "word/document.xml", b"Words"),
        (samples.slides(), "ppt/slides/slide1.xml", b"Grouped"),
    ]:
        changed = samples.repacked(data, part, lambda xml, old=placeholder: xml.replace(old, escape(typed).encode()))
        assert typed in file_text(changed)
    assert typed in file_text(samples.workbook({"A1": typed}))


@settings(max_examples=15 * TIMES)
@given(st.data())
def test_a_damaged_office_file_is_read_or_refused(data):
    whole = data.draw(st.sampled_from([samples.word, samples.slides, lambda: samples.workbook({"A1": 1.5})]))()
    names = [name for name in zipfile.ZipFile(io.BytesIO(whole)).namelist() if "Layout" not in name]
    junk = st.sampled_from([b"", b"-1", b"9" * 12, b"x", b"../x", b"1e999", b"<"])

    def damaged(xml):
        pieces = xml.split(b'"')
        pieces[data.draw(st.integers(0, len(pieces) - 1))] = data.draw(junk)
        return b'"'.join(pieces)

    changed = samples.repacked(whole, data.draw(st.sampled_from(names)), damaged)
    with contextlib.suppress(UnreadableDocument):
        assert len(file_text(changed)) < 1000
