"""The commands for what the model is shown and what it remembers."""

from pathlib import Path

import pytest

from tests.cli.conftest import call
from tests.cli.terminal_agent.test_chat import enter, leave

KEY = "sk-ant-api03-" + "a1B2" * 10


def test_attachments_and_mentions_reach_the_model_and_show_prints_each_steps_prompt(cli, model, tmp_path):
    (tmp_path / "outside.txt").write_text("café attached", encoding="utf-16")
    (tmp_path / "secret.txt").write_text("outside the folder")
    (tmp_path / "dot.gif").write_bytes(b"GIF89a" + bytes(20))
    Path("near.txt").write_text(f"mentioned {KEY} \x1b[2J")
    model.script = [call("ls"), "Done."]
    files = ["--attach", "../outside.txt", "--attach", "../dot.gif"]
    assert cli("run", *model.options, *files, "See @near.txt and @../secret.txt").code == 0
    sent = str(model.requests[0])
    assert "café attached" in sent and "mentioned" in sent and "image/gif" in sent and "outside the folder" not in sent
    first, last = cli("show", "--prompt", "--step", "1").out, cli("show", "--prompt").out
    assert all(text in first for text in ("step 1 of 2", "careful engineer", "[tool ls]", "café attached", "Image("))
    assert "[result of ls]" in last and "[result of ls]" not in first and KEY not in last and "\x1b" not in last
    data = cli("show", "--prompt", "--json")
    assert [each["role"] for each in data.json["messages"]] == ["user", "assistant", "tool"] and KEY not in data.out
    assert data.json["input_tokens"] == 100 and data.json["estimate"]["tools"] > 0
    assert cli("show", "--step", "3").code == cli("run", *model.options, "--attach", "absent", "Go").code == 2


def test_the_window_is_given_on_the_command_line_and_compactions_are_shown(cli, model):
    Path("big").write_text("Some words on a line.\n" * 150)
    model.script = [call("read_file", path="big")] * 12 + ["Done."]
    done = cli("run", *model.options, "--context-tokens", "8000", "--max-output-tokens", "500", "Read")
    assert done.code == 0 and "\n· " in done.err and "  compacted " in cli("show").out


@pytest.mark.long
def test_compact_in_chat_summarises_with_a_focus(terminal, model):
    model.script = ["A long answer. " * 100]
    child = terminal("chat", *model.options, "one")
    enter(child, "two")
    enter(child, "/compact the teapot")
    child.expect("will be summarised")
    model.script = ["Short."]
    enter(child, "three")
    child.expect("· .*Short")
    leave(child)
    assert "the teapot" in str(model.requests[-2]) and "A long answer" in str(model.requests[-2])


def test_facts_are_added_found_and_forgotten_within_their_scope(cli):
    assert "Nothing is remembered" in cli("memory", "list").err and cli("memory", "add").code == 2
    added = cli("memory", "add", "Deploys", "go out on Tuesdays")
    assert "memory = true" in added.err
    cli("memory", "add", "--caller", "ann", piped=f"Ann deploys with {KEY}".encode("utf-16"))
    assert [each["text"] for each in cli("--json", "memory", "search", "deploys").json] == [
        "Deploys go out on Tuesdays"
    ]
    listed = cli("memory", "list").out
    assert "Tuesdays" in listed and "caller=ann" in listed and KEY not in listed
    assert (
        cli("memory", "forget", added.id("mem")[4:12]).code == 0 and cli("memory", "forget", added.id("mem")).code == 2
    )
    assert "Nothing matches" in cli("memory", "search", 'deploys "OR').err


def test_the_built_in_agent_remembers_when_it_is_set_to_and_undo_takes_a_fact_back(cli, model):
    cli("memory", "add", "Deploys go out on Tuesdays")
    cli("run", *model.options, "When do deploys go out?")
    assert "Tuesdays" not in str(model.requests[-1])
    Path("backstay.toml").write_text("memory = true")
    model.script = [call("remember", text="Tabs are banned"), "Done."]
    cli("run", *model.options, "When do deploys go out?")
    assert "Tuesdays" in str(model.requests[-1]) and "Tabs are banned" in cli("diff").out
    assert "Tabs are banned" in cli("memory", "list").out
    assert cli("undo", "--yes").code == 0 and "Tabs are banned" not in cli("memory", "list").out


@pytest.mark.long
def test_the_plan_is_shown_and_outlasts_a_summary(terminal, model):
    plan = call("update_plan", steps=[{"text": "Polish the teapot", "status": "doing"}])
    model.script = [plan, "A long answer. " * 100]
    child = terminal("chat", *model.options, "one")
    child.expect(r"\[>\] Polish the teapot")
    enter(child, "two")
    enter(child, "/compact")
    model.script = ["Short."]
    enter(child, "three")
    child.expect("· .*Short")
    leave(child)
    assert model.said("tool") == [] and "[>] Polish the teapot" in str(model.said("user"))
