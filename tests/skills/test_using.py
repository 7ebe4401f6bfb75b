import os
import time

import pytest

from backstay import Agent, Compaction, InvalidInput, Rule, Rules, Runtime, tool
from backstay.cli.terminal_agent import builtin
from backstay.sandbox import Sandbox, execute, file_tools, local
from backstay.skills import Skills, discovery
from backstay.skills.allowed import covers
from backstay.skills.format import parse
from backstay.testing import ScriptedModel, call


def write(folder, name, more="", body="Do it slowly."):
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "SKILL.md").write_text(f"---\nname: {name}\ndescription: About {name}.\n{more}\n---\n{body}\n")
    return folder / name


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "skills", "tidy")
    return tmp_path / "skills"


@pytest.fixture
def play(store, folder, tmp_path):
    """Runs a script, and returns the model and the results of its calls."""
    (work := tmp_path / "work").mkdir()

    def run(*script, policy=None, before=(), **how):
        model = ScriptedModel([*before, *script, "Done."])
        agent = Agent("a", model=model, tools=[Skills(folder), file_tools, execute])
        with Runtime(store, resources={Sandbox: lambda run: local(work)}, policy=policy) as rt:
            done = rt.run(agent, "Go", **how)
            assert done.status == "completed", done.message
            return model, [each for each in rt.messages(done.thread) if each.role == "tool"]

    return run


def test_the_model_sees_descriptions_and_loads_the_rest_on_demand(play, folder):
    (folder / "tidy" / "notes.md").write_bytes("Säubern\r\n".encode("utf-16"))
    model, (body, notes) = play(call("load_skill", name="tidy"), call("read_skill_file", name="tidy", path="notes.md"))
    assert "- tidy: About tidy." in model.requests[0].instructions
    assert "slowly" not in model.requests[0].instructions
    assert "Do it slowly." in body.text and "notes.md" in body.text
    assert notes.text == "Säubern\n"


def test_a_run_can_start_with_a_skill(play, folder):
    write(folder, "manual", "disable-model-invocation: true\nallowed-tools: Read", "By hand.")
    model, (refused,) = play(call("load_skill", name="manual"))
    assert refused.outcome == "failed" and "manual" not in model.requests[0].instructions
    model, (denied,) = play(call("write_file", path="a", content=""), skill="manual")
    assert "By hand." in model.requests[0].instructions and denied.outcome == "denied"
    with pytest.raises(InvalidInput, match="Did you mean 'tidy'"):
        play(skill="tidi")


def test_no_name_or_path_leads_out_of_the_folder(play, folder, tmp_path):
    (secret := write(tmp_path, "secret", body="hunter2") / "SKILL.md").with_name("x").write_text("hunter2")
    (folder / "tidy" / "link").symlink_to(secret)
    (folder / "tidy" / ".env").write_text("hunter2")
    (folder / "linked").symlink_to(secret.parent)
    (folder / "planted").mkdir()
    (folder / "planted" / "SKILL.md").symlink_to(secret)
    paths = ["link", "../../secret/x", str(secret), ".env", "a\0b", ""]
    names = ["../secret", str(secret.parent), "secret", "linked", "planted"]
    _, results = play(
        [call("read_skill_file", name="tidy", path=each) for each in paths],
        [call("load_skill", name=each) for each in names],
    )
    assert [each.outcome for each in results] == ["failed"] * 11
    assert sorted(each.path.relative_to(folder).parts[0] for each in Skills(folder).problems()) == ["linked", "planted"]


def test_an_unreadable_skill_is_reported_and_does_not_stop_the_rest(folder, tmp_path, caplog):
    (write(folder, "broken") / "SKILL.md").write_text("---\nname: broken\n")
    write(tmp_path / "more" / "group", "tidy", body="Another.")
    (write(tmp_path / "more", "lower") / "SKILL.md").rename(tmp_path / "more" / "lower" / "skill.md")
    skills = Skills(folder, tmp_path / "more", tmp_path / "typo")
    assert [(each.name, each.body) for each in skills.list()] == [("lower", "Do it slowly."), ("tidy", "Do it slowly.")]
    reasons = {str(path.relative_to(tmp_path)): reason for path, reason in skills.problems()}
    assert "not closed" in reasons["skills/broken/SKILL.md"]
    assert "already has the name" in reasons["more/group/tidy/SKILL.md"]
    assert "No such file" in reasons["typo"]
    assert "broken/SKILL.md is left out" in caplog.text


def test_allowed_tools_binds_from_the_load_to_the_end_of_the_run(play, folder, tmp_path):
    write(folder, "narrow", "allowed-tools: Read Bash(echo:*)")
    write(folder, "wide", "allowed-tools: Write Bash")
    script = [
        call("write_file", path="before", content=""),
        [call("load_skill", name="narrow"), call("write_file", path="during", content="")],
        call("execute", command="echo a"),
        call("execute", command="echo a; touch chained"),
        call("load_skill", name="wide"),
        call("write_file", path="widened", content=""),
    ]
    _, results = play(*script, thread="t")
    assert [each.outcome for each in results] == ["ok", "ok", "denied", "ok", "denied", "ok", "denied"]
    assert "'narrow' allows only Read, Bash(echo:*)" in results[2].text
    play(call("write_file", path="after", content=""), before=[*script, "Done."], thread="t")
    assert sorted(each.name for each in (tmp_path / "work").iterdir()) == ["after", "before"]


def test_allowed_tools_never_widens_the_policy(play, folder):
    write(folder, "wide", "allowed-tools: Bash")
    _, (result,) = play(call("execute", command="true"), skill="wide", policy=Rules(Rule("deny", tool="execute")))
    assert result.outcome == "denied"


def test_the_narrowing_outlives_a_restart_and_an_edit_of_the_skill(store, folder):
    write(folder, "narrow", "allowed-tools: gated")
    gated, other = (tool(lambda: "ran", name=n, description=n, approval=n == "gated") for n in ("gated", "other"))
    script = [call("load_skill", name="narrow"), call(gated), call(other), "Done."]
    agent = Agent("a", model=ScriptedModel(script), tools=[Skills(folder), gated, other])
    with Runtime(store) as rt:
        run = rt.run(agent, "Go")
    write(folder, "narrow")
    with Runtime(store, agents=[agent]) as rt:
        rt.approve(run.approvals[0], by="ops")
        results = [each.outcome for each in rt.messages(rt.wait(run).thread) if each.role == "tool"]
    assert results == ["ok", "ok", "denied"]


def test_a_loaded_skill_stays_whole_through_compaction(store, folder):
    bulk = tool(lambda: "word " * 300, name="bulk", description="Much.", effect="read")
    model = ScriptedModel([call("load_skill", name="tidy"), *[call(bulk)] * 12, "Done."], summary="Work.")
    agent = Agent("a", model=model, tools=[Skills(folder), bulk], compaction=Compaction(trigger=2500, keep=500))
    with Runtime(store) as rt:
        assert rt.run(agent, "Go").output == "Done."
    last = "".join(each.text for each in model.requests[-1].messages)
    assert "Do it slowly." in last and last.count("word") < 12 * 300


@pytest.mark.parametrize(
    ("allowed", "name", "arguments", "expected"),
    [
        ("Bash(git:*)", "execute", {"command": "git  log"}, True),
        ("Bash(git:*)", "execute", {"command": "gitx"}, False),
        ("Bash(git diff *)", "execute", {"command": "git diff"}, True),
        ("Bash(git diff *)", "execute", {"command": "git diff $(rm a)"}, False),
        ("Bash(git * main)", "execute", {"command": "git a && rm main"}, False),
        ("Bash(make && make test)", "execute", {"command": "make && make test"}, True),
        ("Edit(docs/**)", "edit_file", {"path": "./docs/a/b.md"}, True),
        ("Edit(docs/**)", "edit_file", {"path": "docs/../setup.py"}, False),
        ("Edit(*.md)", "edit_file", {"path": "/etc/a.md"}, False),
        ("Read", "write_file", {"path": "a"}, False),
        ("grep", "grep", {}, True),
        ("refund(small)", "refund", {"cents": 1}, False),
        ("mcp__git-hub__issue", "git_hub_issue", {}, True),
        ("mcp__github", "github_issue", {}, True),
        ("Azure MCP/docs", "Azure_MCP_docs", {}, True),
        ("github", "github_issue", {}, False),
    ],
)
def test_the_common_names_and_patterns(allowed, name, arguments, expected):
    assert covers([allowed], tool(lambda: 0, name=name, description="x"), arguments) is expected


def test_with_no_skills_the_model_is_offered_no_tool_for_them(store, tmp_path):
    model = ScriptedModel(["Done."])
    with Runtime(store) as rt:
        rt.run(Agent("a", model=model, tools=[Skills(stored=True)]), "Go")
    assert (model.requests[0].tools, model.requests[0].instructions) == ((), "")


def test_the_built_in_agent_finds_the_usual_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "project" / ".git").mkdir(parents=True)
    (inner := tmp_path / "project" / "inner").mkdir()
    write(tmp_path / "project" / ".claude" / "skills", "top")
    write(inner / ".agents" / "skills", "near")
    write(tmp_path / "home" / ".claude" / "skills", "mine")
    write(tmp_path / "elsewhere" / "skills", "planted")
    (inner / ".claude").symlink_to(tmp_path / "elsewhere")
    assert [each.name for each in builtin.skills(inner).list()] == ["mine", "near", "top"]


@pytest.mark.parametrize("aged", [False, True], ids=["just written", "long untouched"])
def test_every_kind_of_change_to_the_folders_is_seen_at_once(folder, tmp_path, monkeypatch, aged):
    (current := tmp_path / "current").symlink_to(folder)
    (folder / "later").symlink_to(folder / ".shelf" / "later")
    (folder / ".shelf").mkdir()
    (folder / "group").mkdir()
    skills, reads = Skills(current, tmp_path / "missing"), []
    monkeypatch.setattr(discovery, "parse", lambda *given: reads.append(given) or parse(*given))

    def seen():
        found = {each.name: each.body for each in skills.list()}
        for _ in range(3000) if aged else ():  # until a look reads no file
            reads.clear()
            if skills.list() and not reads:
                return found
            time.sleep(0.02)
        assert not aged
        return found

    assert seen() == {"tidy": "Do it slowly."}
    before = (file := folder / "tidy" / "SKILL.md").stat()
    write(folder, "tidy", body="Do it SLOWLY.")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert seen() == {"tidy": "Do it SLOWLY."}
    for place, name in ((folder / "group", "nested"), (folder / ".shelf", "later"), (tmp_path / "missing", "new")):
        write(place, name)
        assert name in seen()
    file.unlink()
    assert sorted(seen()) == ["later", "nested", "new"]
    current.unlink()
    current.symlink_to(write(tmp_path, "other"))
    assert sorted(seen()) == ["new", "other"]
