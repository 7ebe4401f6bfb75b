import json
from types import SimpleNamespace

import pytest

from backstay.core.errors import InvalidInput
from backstay.evaluation import Case, ToolCall, contains, exact, read_cases

SAVED = {
    "a.jsonl": '# a\n{"prompt": "Café, ouvert?", "expected": "no"}\n\n{"Input": "Agent?", "Answer": "007", "x": 1}\n',
    "a.json": '{"cases": [\n{"prompt": "Café, ouvert?", "expected": "no"},\n{"prompt": "Agent?", "expected": "007"}]}',
    "a.YML": "# mine\n- prompt: Café, ouvert?\n  expected: no\n- prompt: Agent?\n  expected: 007\n",
    "a.yaml": "cases:\n  - prompt: Café, ouvert?\n    expected: no\n---\nprompt: Agent?\nexpected: 007\n",
    "a.csv": 'Prompt , Expected Output,\n"Café, ouvert?", no,\n,,\nAgent?,007\n',
    "b.csv": "sep=;\nquestion;answer\nCafé, ouvert?;no\nAgent?;007\n",
    "c.csv": "Cases, of March;\n\nprompt;expected\nCafé, ouvert?;no\nAgent?;007\n",
    "a.tsv": "prompt\texpected\nCafé, ouvert?\tno\nAgent?\t007",
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, end):
    (tmp_path / name).write_bytes(SAVED[name].replace("\n", end).encode(encoding))
    assert read_cases(tmp_path / name) == [Case("Café, ouvert?", "no", id="1"), Case("Agent?", "007", id="2")]


def test_a_case_has_calls_a_context_and_a_folder_beside_its_file(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "a.yaml").write_text(
        "- id: 7\n  prompt: Go\n  files: repo\n  context: {id: 3}\n  caller: {id: ann, tenant: acme}\n"
        "  calls: [{tool: look, arguments: {id: 1}, result: open}]\n- run: run_1\n"
    )
    first, second = read_cases(tmp_path / "a.yaml")
    assert (first.id, first.files, first.context, first.caller.tenant) == ("7", tmp_path / "repo", {"id": 3}, "acme")
    assert (first.calls, second.id) == ((ToolCall("look", {"id": 1}, "open"),), "run_1")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2"),
        ("a.jsonl", "", "It has none"),
        ("a.jsonl", '{"prompt": "a"}\n{"expected": 1}', "Case 2.*needs a prompt"),
        ("a.jsonl", '{"prompt": "a", "expectd": 1}', "Did you mean 'expected'"),
        ("a.jsonl", '{"prompt": "a", "id": "x"}\n' * 2, "Two cases"),
        ("a.jsonl", '{"prompt": "a", "run": "x"}', "no prompt"),
        ("a.jsonl", '{"prompt": "a", "files": {"../x": ""}}', "inside the folder"),
        ("a.jsonl", '{"prompt": "a", "files": "gone"}', "no folder"),
        ("a.jsonl", '{"prompt": "a", "calls": ["x"]}', "calls takes"),
        ("a.json", json.dumps(["a"] * 10_001), "limit"),
        ("a.json", "[" * 100_000, "cannot be read"),
        ("a.yaml", "- prompt: [", "line 1"),
        ("a.yaml", "- a\n" * 600_000, "limit for YAML"),
        ("a.yaml", BOMB, "aliases"),
        ("a.csv", "prompt,expected\na, b,c\n", "Line 2 has more cells"),
        ("a.csv", "2+2,4\n", "names the columns"),
        ("a.xlsx", "PK", "must end in"),
        ("a.csv", "\0\0\1", "must be text"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=f"(?s){name}.*{said}"):
        read_cases(tmp_path / name)


@pytest.mark.parametrize(
    ("output", "expected", "is_exact", "is_contained"),
    [
        (" PARIS.\n", "Paris", True, True),
        ("It is 42.", 42, False, True),
        ("42", 42, True, True),
        *((wrong, "42", False, False) for wrong in ("142", "42.5", "3.42", "-42")),
        ("I do not know", "no", False, False),
        ("首都是北京。", "北京", False, True),
        ("red, then blue", ["blue", "red"], False, True),
        ({"a": 1, "b": 2}, {"a": 1}, False, True),
        ({"a": 1}, '{"a": 1}', True, True),
        ('{"a": 2}', {"a": 1}, False, False),
        ("x", None, None, None),
    ],
)
def test_the_built_in_scorers(output, expected, is_exact, is_contained):
    run = SimpleNamespace(output=output)
    assert (exact(run, expected), contains(run, expected)) == (is_exact, is_contained)


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "It is in the drawer."},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": [{"type": "text", "text": "Where is the key?"}]},
]
CHATS = {
    "a.jsonl": json.dumps({"input": CHAT, "target": "drawer"}),
    "b.jsonl": json.dumps({"messages": [*CHAT, {"role": "assistant", "content": "drawer"}]}),
    "a.yaml": f"- input: {json.dumps(CHAT)}\n  ideal: drawer",
    "a.csv": 'input,target\n"' + json.dumps(CHAT).replace('"', '""') + '",drawer',
}


@pytest.mark.parametrize("name", CHATS)
def test_chat_messages_become_the_prompt_and_the_history(tmp_path, name):
    (tmp_path / name).write_text(CHATS[name])
    (case,) = read_cases(tmp_path / name)
    assert (case.prompt, case.expected) == ("Where is the key?", "drawer")
    assert [(each.role, each.text) for each in case.history] == [(each["role"], each["content"]) for each in CHAT[1:3]]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"input": CHAT[:1]}, "must end with the user's"),
        ({"input": CHAT[:3], "target": "x"}, "must end with the user's"),
        ({"input": CHAT, "history": CHAT[1:3]}, "both in its prompt and in history"),
        ({"input": ["Hello"]}, "Message 1 .* cannot be read"),
        ({"input": CHAT[:1] * 100_001}, "over 100,000 messages"),
    ],
)
def test_chat_messages_that_make_no_case_are_refused(tmp_path, case, cause):
    (tmp_path / "a.json").write_text(json.dumps(case))
    with pytest.raises(InvalidInput, match=cause):
        read_cases(tmp_path / "a.json")
