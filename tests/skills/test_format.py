import codecs
import contextlib

import pytest
import skills_ref
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay import InvalidInput
from backstay.skills import Skills
from backstay.skills.format import MAX_SKILL, next_version, parse, render, with_version
from tests.components import shared

PLAIN = "---\nname: tidy\ndescription: Use when: café\nallowed-tools: Read\nlicense: MIT\n---\n\nFirst.\nSecond.\n"
seeded = settings(max_examples=200)


@pytest.fixture
def public():
    skills = Skills(shared("skills"))
    assert skills.problems() == []
    return {skill.path.parent.name: skill for skill in skills.list()}


def test_all_thirty_public_skills_load(public):
    assert len(public) == 30
    for skill in public.values():
        head = skill.content.decode("utf-8-sig").partition("\n---")[0] if skill.fields else ""
        keys = {line.partition(":")[0] for line in head.splitlines()[1:] if line[:1].isalpha()}
        assert {key.lower() for key in keys} == {key.lower() for key in skill.fields}
        assert skill.name and skill.description and skill.body and not skill.body.startswith("---")


def test_they_read_as_the_reference_reads_them_wherever_it_can(public):
    valid = [skill for skill in public.values() if not skills_ref.validate(skill.path.parent)]
    assert len(valid) == 13
    for skill in valid:
        theirs = skills_ref.read_properties(skill.path.parent)
        assert (skill.name, skill.description, skill.warnings) == (theirs.name, theirs.description, ())


def test_the_untidy_ones_keep_every_field(public):
    assert public["harden"].description.startswith("Make interfaces production-ready: error handling")
    assert (public["harden"].version, public["acquire-codebase-knowledge"].version) == ("2.1.1", "1.3")
    assert public["adapt"].fields["argument-hint"] == "[TARGET=<value>] [CONTEXT=<value>]"
    assert public["debugging"].name == "qdrant-monitoring-debugging"
    assert (public["pre-push-review"].name, public["board-prep"].name) == ("pre-push-review", "board-prep")
    assert public["pre-push-review"].allowed_tools[2:4] == ("Grep", "Bash(gh issue view:*)")
    assert public["videodb"].allowed_tools == ("Read", "Grep", "Glob", "Bash(python:*)")
    assert public["testing-skill"].allowed_tools[2] == "Bash(source .env && uv run pytest *)"
    assert public["azure-role-selector"].allowed_tools[0] == "Azure MCP/documentation"
    assert public["nano-banana-pro-openrouter"].metadata["requires"]["bins"] == ["uv"]


SAVED = {
    "plain": PLAIN.encode(),
    "bom": codecs.BOM_UTF8 + PLAIN.encode(),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "utf-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "windows": PLAIN.encode("cp1252"),
    "spaces": ("\n" + PLAIN.replace("---\n", "--- \n").replace("name:", "name :")).encode(),
    "case": PLAIN.replace("name", "Name").replace("allowed-tools", "Allowed_Tools").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(how):
    skill = parse(SAVED[how], "other")
    assert (skill.name, skill.description, skill.allowed_tools) == ("tidy", "Use when: café", ("Read",))
    assert (skill.body, skill.fields["license"]) == ("First.\nSecond.", "MIT")


@pytest.mark.parametrize(
    "written",
    ["Read Bash(git log:*)", "Read, Bash(git log:*)", "[Read, 'Bash(git log:*)']", "\n- Read\n- Bash(git log:*)"],
)
def test_allowed_tools_reads_in_every_usual_form(written):
    assert parse(f"---\nallowed-tools: {written}\n---\nx".encode(), "a").allowed_tools == ("Read", "Bash(git log:*)")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"\0\1\2\3" * 9, "not text"),
        (b"x" * (MAX_SKILL + 1), "256 KiB"),
        (b"---\nname: a\nbody", "not closed"),
        (b"---\nname: ../../etc\n---\nx", "cannot name"),
        (b"---\nname: ..\n---\nx", "cannot name"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_says_why(content, reason):
    with pytest.raises(InvalidInput, match=reason):
        parse(content, "a")


def test_aliases_and_deep_nesting_are_taken_as_text():
    bomb = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
    skill = parse(f"---\na0: &a0 x\n{bomb}description: *a30\ndeep: {'[' * 3000}\n---\nx".encode(), "a")
    assert (skill.description, skill.fields["deep"]) == ("*a30", "[" * 3000)


@seeded
@given(st.lists(st.sampled_from([*"\n\r\t :-[]{}#&*!|>'\"\\,%é\x85", "name", "metadata", "version", "allowed-tools"])))
def test_any_frontmatter_is_read_or_refused(pieces):
    with contextlib.suppress(InvalidInput):
        skill = parse(content := f"---\n{''.join(pieces)}\n---\nBody".encode(), "a")
        assert skill.name and skill.body.endswith("Body")
        new = parse(with_version(content, "7.7"), "a")
        assert (new.version, new.body, new.allowed_tools) == ("7.7", skill.body, skill.allowed_tools)


@settings(seeded, max_examples=30)
@given(
    st.text(st.sampled_from("ab -:#'\"\\{[é\n\x85😀"), min_size=1).filter(str.strip),
    st.sampled_from(["a-b", "1", "no"]),
)
def test_what_we_write_passes_the_reference(tmp_path_factory, description, name):
    (folder := tmp_path_factory.mktemp("skill") / name).mkdir()
    (folder / "SKILL.md").write_bytes(with_version(render(name, description + "----", "Body\n---\n"), "1.1"))
    assert skills_ref.validate(folder) == []
    (ours,), theirs = Skills(folder).list(), skills_ref.read_properties(folder)
    assert ours.description == theirs.description == " ".join((description + "----").split())
    assert (ours.version, theirs.metadata, ours.warnings) == ("1.1", {"version": "1.1"}, ())


def test_a_new_version_changes_nothing_else(public):
    flow = b"---\nname: a\nmetadata: {author: b}\n---\nx"
    for old in [*public.values(), *(parse(each, "a") for each in (*SAVED.values(), flow))]:
        new = parse(with_version(old.content, next_version(old.version)), old.name)
        assert new.version == next_version(old.version) != old.version
        assert (new.name, new.description, new.body) == (old.name, old.description, old.body)
        assert {**new.metadata, "version": 0} == {**old.metadata, "version": 0}
        assert len(set(old.content.splitlines(True)) - set(new.content.splitlines(True))) <= 2
    assert [next_version(each) for each in ("1.9", "2.1.1", "v3", "soon")] == ["1.10", "2.2.0", "v3.1", "1.1"]


@pytest.mark.parametrize(
    "head",
    [
        'metadata:\n  version: "1.0"\n  version: "1.3"',
        'metadata:\n  version: "1.0"\nmetadata:\n  author: b',
        "version: 1.0\nversion: 1.3",
        'metadata:\n  version: "1.0"\n  note: a: b',
        "metadata: [a]",
        "metadata: {a: b",
        'Metadata:\n  version: "1.0"\nmetadata:\n  author: b',
        'metadata:\n  requires: {version: "3"}\n  Version: "2"',
        'description: |\n  Use it.\nmetadata:\n  version:\n    "1.3"',
        'description: "Two\nversion: 1 lines"\nlicense: a: b',
        "{name: a, allowed-tools: Read}",
        "  name: a\n  allowed-tools: Read",
    ],
)
def test_the_version_is_raised_whatever_stands_around_it(head):
    old = parse(f"---\n{head}\n---\nBody".encode(), "a")
    new = parse(with_version(old.content, "7.7"), "a")
    assert new.version == "7.7"
    assert (new.name, new.description, new.allowed_tools, new.body) == (
        old.name,
        old.description,
        old.allowed_tools,
        "Body",
    )
    assert {**new.metadata, "version": 0} == {**old.metadata, "version": 0}


def test_a_version_that_cannot_be_raised_says_what_to_write():
    with pytest.raises(InvalidInput, match="on one line"):
        with_version(b"---\nmetadata:\n  author: b\n  version: >-\n    1.3\n---\nBody", "1.4")
