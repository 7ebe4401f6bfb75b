import pytest
from prompt_toolkit.document import Document

from backstay.cli.terminal_agent.chat import COMMANDS
from backstay.cli.terminal_agent.completion import ChatCompleter
from tests.cli.conftest import Stall, call, ended, lines
from tests.components import ROOT

READY = r"\x1b\[\?2004h"  # the input line switches bracketed paste on


@pytest.fixture
def chat(terminal, model):
    def start(*words):
        return terminal("chat", *model.options, *words)

    return start


def enter(child, text):
    child.expect(READY)
    child.send(text + "\r")


def leave(child):
    child.expect(READY)
    child.sendeof()
    assert ended(child) == 0


@pytest.mark.long
def test_a_conversation_shows_markdown_diffs_and_cost_and_is_continued_later(chat, model):
    answer = "It is **made**: Vec<T> <br> &#x202e; \x1b]0;title\x07"
    model.script = [call("write_file", path="a.txt", content="one\n" * 2000), answer, "Second.", "Third."]
    child = chat()
    enter(child, "make it")
    child.expect(r"write_file.*\+one.*1,960 more lines")
    child.expect(r"2 steps.*\$0\.0002")
    assert "\x1b[1mmade" in child.before and r"Vec<T> <br> \u202e \x1b]0;title\x07" in child.before
    enter(child, "/cots")
    child.expect("Did you mean '/cost'")
    enter(child, "/undo the last one")
    child.expect("takes no words")
    enter(child, "/cost")
    child.expect(r"1 message, 220 tokens")
    enter(child, "two\x1b\rlines")
    child.expect("Second")
    leave(child)

    child = chat("--continue")
    child.expect("make it.*Second")
    child.expect(READY)
    child.expect(">")
    child.send("\x1b[A")
    child.expect("lines")
    child.send("\r")
    child.expect("Third")
    assert model.said("user") == ["make it", "two\nlines", "two\nlines"]
    model.script = ["Fresh."]
    enter(child, "/new")
    enter(child, "again")
    child.expect("Fresh")
    enter(child, "/exit")
    assert ended(child) == 0 and model.said("user") == ["again"]


@pytest.mark.long
def test_text_streams_and_ctrl_c_keeps_it_and_takes_a_new_prompt(chat, model):
    model.script = [Stall("Half of a thought, and then "), "Anew."]
    child = chat("think")
    child.expect("Half of a thought")
    child.sendintr()
    child.expect("Interrupted")
    enter(child, "other")
    child.expect("Anew")
    leave(child)
    assert "Half of a thought" in model.said("assistant")[0]


@pytest.mark.long
def test_it_offers_to_go_on_at_a_limit_and_asks_inline(chat, model):
    model.script = [call("ls"), call("write_file", path="a", content="x\n"), "Done."]
    child = chat("go", "--max-steps", "1", "--approval", "writes")
    for question, answer in [("up to 2.*o: ", "y"), (r"│ \+x.*ater: ", "y"), ("up to 4.*o: ", "n")]:
        child.expect(question)
        child.sendline(answer)
    enter(child, "/resume")
    child.expect("up to 4.*o: ")
    child.sendline("y")
    child.expect("Done")
    leave(child)
    assert lines("a") == ["x"]


@pytest.mark.long
def test_a_call_that_is_left_for_later_outlasts_the_next_message(chat, model):
    model.script = [call("write_file", path="a", content="x\n"), "It is one line.", "Written."]
    child = chat("go", "--approval", "writes")
    child.expect("ater: ")
    child.sendline("l")
    enter(child, "how long is it?")
    child.expect("It is one line.*Still waiting: go")
    enter(child, "/resume")
    child.expect("ater: ")
    child.sendline("y")
    child.expect("Written")
    leave(child)
    assert lines("a") == ["x"]


@pytest.mark.long
def test_changes_are_shown_undone_and_redone_in_the_conversation(chat, model):
    model.script = [call("write_file", path="a", content="x\n"), "Made.", "Noted."]
    child = chat("go")
    enter(child, "/diff")
    child.expect(r"\+x")
    for command, left in [("/undo", []), ("/redo", ["x"])]:
        enter(child, command)
        child.expect("do this.*o: ")
        child.sendline("y")
        child.expect("did 1 change")
        assert lines("a") == left
    enter(child, "and now?")
    child.expect("Noted")
    assert "undid these changes of yours: a" in "".join(model.said("user"))
    enter(child, "/new")
    enter(child, "/undo")
    child.expect("changed nothing yet")
    leave(child)


def test_the_docs_name_every_slash_command():
    page = (ROOT / "docs/reference/terminal-agent.md").read_text()
    assert [name for name in COMMANDS if f"`{name}`" not in page] == []


@pytest.mark.long
def test_typing_steers_esc_interrupts_and_an_unfinished_line_is_kept(chat, model):
    model.script = [Stall("Working, and then "), "Steered."]
    child = chat("go")
    child.expect("Working")
    child.send("use tabx\x7fs\x1b[A\r")
    child.expect(r"> use tabs\S*\r\n")
    child.send("/cost\r")
    child.expect("when the agent has finished")
    model.go_on.set()
    child.expect("Steered.*1 message")
    assert model.said("user") == ["go", "use tabs"]
    model.go_on.clear()
    model.script = [Stall("Again, and then ")]
    enter(child, "more")
    child.expect("Again")
    child.send("half\x1b")
    child.expect("Interrupted")
    model.script = ["Whole."]
    enter(child, " a line")
    child.expect("Whole")
    assert model.said("user")[-1] == "half a line"
    leave(child)


@pytest.mark.long
def test_commands_of_the_chat_and_of_the_shell_never_go_to_the_model_by_themselves(chat, model, project):
    (project / ".env").write_text("SHOP=Made-Up-Value\n")
    model.script = [call("update_plan", steps=[{"text": "Read", "status": "done"}, {"text": "Fix"}]), "Planned."]
    child = chat()
    for line, answer in [
        ("/clear all of it", "no command /clear"),
        ("/add-dir", "no command /add-dir"),
        ("/model nonsense", "no profile"),
        ("/model nosuch:model", "nosuch.*provider|provider.*nosuch"),
        ("/model openai-chat:other", "The model is openai-chat:other"),
        ("!cat .env; echo @shop.py; exit 3", r"\[exit code 3\]"),
    ]:
        enter(child, line)
        child.expect(answer)
    assert model.requests == []
    enter(child, "/api/users fails")
    child.expect(r"\[x\] Read.*\[ \] Fix.*Planned")
    (said,) = model.said("user")
    assert said.startswith("/api/users fails") and "SHOP=[" in said and "Made-Up" not in said and "import" not in said
    assert model.requests[-1]["model"] == "other"
    enter(child, "/plan")
    child.expect(r"\[ \] Fix")
    leave(child)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("see @sr", ["src/"]),
        ("@src/", ["src/App.js", '"src/my notes.md"']),
        ("@app", ["src/App.js"]),
        ('@"src/my n', ['"src/my notes.md"']),
        ("ann@sr", []),
        ("@../", []),
        ("/mo", ["/model"]),
        ("/model f", ["fast"]),
    ],
)
def test_completion(project, typed, offered):
    (project / "src").mkdir()
    for name in ("App.js", "my notes.md"):
        (project / "src" / name).touch()
    found = ChatCompleter(COMMANDS, ["fast"], project).get_completions(Document(typed), None)
    assert [each.text for each in found] == offered


@pytest.mark.long
def test_a_commands_output_shows_while_it_runs(chat, model, wall):
    model.script = [call("execute", command="echo $((6 * 7)) so far; sleep 600")]
    child = chat("go")
    child.expect("42 so far")
    assert "passed" not in child.before
    child.send("\x1b")
    child.expect("Interrupted")
    leave(child)
