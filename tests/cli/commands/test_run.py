import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from backstay import Agent, Runtime
from backstay.core.output import SUBMIT
from tests.cli.conftest import Done, Stall, call, lines, process
from tests.waiting import until

APP = ("--app", "shop:rt")
SECRET = "sk-ant-api03-" + "Zq8" * 20


def submitted(run_id, prompt="later"):
    with Runtime(drive="none") as rt:
        return rt.start(Agent("clerk", model="openai-chat:own"), prompt, run_id=run_id)


def test_the_answer_is_alone_on_stdout_and_progress_is_on_stderr(cli, model):
    model.script = [call("jot", text="milk"), "Done."]
    done = cli("run", *APP, "note", "milk")
    assert (done.code, done.out) == (0, "Done.\n")
    assert 'jot text="milk"' in done.err and "the tool's own print" in done.err and "$0.0002" in done.err
    assert model.said("user") == ["note milk"]
    assert lines("ended") == [done.id("run")]


def test_shared_options_work_before_and_after_the_command(cli, model):
    run = cli("--json", "--store", "mine.db", *APP, "run", "hi").json
    assert (run["status"], run["output"], run["usage"]["input_tokens"]) == ("completed", "Hello.", 100)
    assert [each["id"] for each in cli("--json", "runs", "--store", "mine.db").json] == [run["id"]]
    assert cli("runs", "--json").json == []


@pytest.mark.parametrize(
    "app", [["shop:careful"], ["shop.py:careful"], ["shop:agents", "--agent", "careful"], ["shop:ruled"]], ids=str
)
def test_an_app_is_an_agent_a_list_or_a_runtime_in_a_module_or_a_file(cli, model, app):
    assert cli("run", "hi", "--app", *app).out == "Hello.\n"


def test_an_app_keeps_its_store_and_its_policy(cli, model):
    model.script = [call("jot", text="x"), "Done."]
    assert cli("run", "hi", "--app", "shop:ruled").code == 0
    assert "no notes" in model.said("tool")[0] and lines("notes") == []
    assert len(cli("runs", "--store", "ruled.db", "--json").json) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "Say what the agent should do"),
        (["run", "hi"], "No model is chosen"),
        (["run", "hi", "--model", "gpt"], "provider:name"),
        (["run", "hi", "--app", "shop"], "needs a name too"),
        (["run", "hi", "--app", "shop:rtt"], "clerk, careful, judge, rt, studio, ruled"),
        (["run", "hi", "--app", "shop:URL"], "is a str"),
        (["run", "hi", "--app", "gone:rt"], "No module named 'gone'"),
        (["run", "hi", "--app", "broken.py:rt"], "broken.py, line 2"),
        (["run", "hi", "--app", "shop:agents"], "--agent: careful, judge"),
        (["run", "hi", *APP, "--approval", "never"], "--approval must be one of"),
        (["run", "hi", *APP, "--max-usd", "nan"], "--max-usd must be"),
        (["run", "hi", *APP, "--price", "3"], "--price takes"),
        (["run", "hi", *APP, "--context", "{"], "--context is not JSON"),
        (["run", "hi", *APP, "--model", "openai-chat:mystery", "--max-usd", "1"], "--price 1,5"),
        (["resume"], "There are no runs"),
        (["show", "nope"], "There is no run 'nope'"),
        (["usage", "--since", "1/2/2026"], "year-month-day"),
        (["chat"], "needs a terminal"),
    ],
    ids=str,
)
def test_misuse_is_one_message_and_exit_code_2(cli, model, words, message):
    Path("broken.py").write_text("x = 1\n1 / 0\n")
    done = cli(*words)
    assert (done.code, done.out, model.requests) == (2, "", [])
    assert message in done.err and done.err.count("\n") == 1


@pytest.mark.parametrize("command", ["runs", "show", "export", "usage", "approvals", "resume", "cancel x", "deny x"])
def test_a_mistyped_store_is_not_made(cli, command):
    done = cli(*command.split(), "--store", "typo/agents.db")
    assert done.code == 2 and "no store at" in done.err and not Path("typo").exists()


def test_a_command_drives_only_its_own_run(cli, model):
    submitted("other")
    assert cli("run", *APP, "hi").code == cli("runs", *APP).code == cli("show", "other", *APP).code == 0
    assert cli("show", "other", "--json").json["status"] == "queued" and len(model.requests) == 1
    assert cli("resume", "other", *APP).out == "Hello.\n"


def test_looking_leaves_a_due_callback_for_the_app(cli, model):
    model.script = [call("refund", cents=1), "Done."]
    run = cli("run", *APP, "hi").id("run")
    assert "cancelled" in cli("cancel", run).out
    for command in ("runs", "show", "approvals", "usage", "export"):
        assert cli(command, *APP).code == 0
    assert lines("ended") == []
    assert "had already ended" in cli("cancel", run, *APP).out
    assert lines("ended") == [run]
    assert cli("resume", run, *APP).code == 1


def test_a_known_run_id_asks_the_model_nothing(cli, model):
    assert [cli("run", *APP, "hi", "--run-id", "t-1").out for _ in range(2)] == ["Hello.\n"] * 2
    assert len(model.requests) == 1
    assert cli("run", *APP, "other", "--run-id", "t-1").code == 2


def test_a_thread_keeps_the_conversation_and_refuses_to_queue_behind_a_wait(cli, model):
    model.script = ["One.", call("refund", cents=1)]
    cli("run", *APP, "first", "--thread", "t")
    waiting = cli("run", *APP, "second", "--thread", "t")
    assert model.said("user") == ["first", "second"]
    busy = cli("run", *APP, "third", "--thread", "t")
    assert busy.code == 1 and f"backstay cancel {waiting.id('run')}" in busy.err


def test_a_run_overtakes_one_that_waits_and_resume_goes_back_to_that(cli, model):
    model.script = [call("refund", cents=1), "Not yet.", "Refunded."]
    waiting = cli("run", *APP, "refund", "--thread", "t")
    assert "--overtake" in cli("run", *APP, "any news?", "--thread", "t").err
    assert cli("run", *APP, "any news?", "--thread", "t", "--overtake").out == "Not yet.\n"
    assert (again := cli("resume", *APP)).code == 3 and again.id("run") == waiting.id("run")
    assert cli("approve", *APP, waiting.id("approval")).out.endswith("Refunded.\n")


def test_a_stopped_run_resumes_with_more_and_keeps_its_model(cli, model):
    model.script = [call("jot", text="a"), "Done."]
    stopped = cli("run", *APP, "hi", *model.options, "--temperature", "0", "--max-output-tokens", 64, "--max-steps", 1)
    assert stopped.code == 4 and f"backstay resume {stopped.id('run')} --max-steps" in stopped.err
    assert cli("resume", *APP).code == 4
    assert cli("resume", *APP, "--max-steps", 2).out == "Done.\n"
    last = model.requests[-1]
    assert (last["model"], last["temperature"], 64 in last.values(), lines("notes")) == ("test", 0, True, ["a"])


def test_a_money_limit_stops_the_run_before_it_spends(cli, model):
    assert (cli("run", *APP, "hi", "--max-usd", "0.00001").code, model.requests) == (4, [])


def test_a_failed_run_exits_1_and_resumes(cli, model):
    model.script = [401]
    assert cli("run", *APP, "hi").code == 1
    model.script = ["Better."]
    assert cli("resume", *APP).out == "Better.\n"


def test_a_structured_answer_is_json(cli, model):
    model.script = [call(SUBMIT, score=3)]
    assert cli("run", "--app", "shop:judge", "hi").json == cli("show", "--json").json["output"] == {"score": 3}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_piped_input_joins_the_prompt(cli, model, encoding):
    cli("run", *APP, "explain", piped="café\r\nlog".encode(encoding))
    assert model.said("user") == ["explain\n\ncafé\nlog"]


@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет, это журнал ошибок.", "cp1251"), ("これは昨日のエラーログです。", "cp932")]
)
def test_piped_input_is_read_as_an_attachment_is(cli, model, text, encoding):
    cli("run", *APP, piped=text.encode(encoding) + b"\0")
    assert model.said("user") == [text]


@pytest.mark.parametrize(
    ("data", "message"), [(b"\0\1\2\0\0\0", "not text"), (b"x" * 4_000_001, "over")], ids=["0", "4M"]
)
def test_unusable_piped_input_is_refused(cli, model, data, message):
    done = cli("run", *APP, "explain", piped=data)
    assert done.code == 2 and message in done.err


def test_no_secret_or_control_character_is_printed_and_the_answer_is_whole(cli, model):
    nasty = f"{SECRET} \x1b[2J \x9b \u202e [bold]x[/oops]"
    model.script = [call("jot", text=nasty), f"{nasty} {'long ' * 5000}end"]
    run = cli("run", *APP, nasty)
    assert run.out.count("long ") == 5000 and "[bold]x[/oops]" in run.out
    commands = ("runs", "show", "export", "runs --json", "show --json")
    for done in (run, *(cli(*each.split()) for each in commands)):
        assert done.code == 0 and not set("\x1b\x9b\u202e") & set(done.out + done.err)
        assert SECRET[:20] not in done.out + done.err and "[redacted]" in done.out
    exact = [json.loads(line) for line in cli("export", "--exact").out.splitlines()]
    assert json.dumps(nasty) in json.dumps(exact)


def test_only_generated_ids_may_be_shortened(cli, model):
    run = cli("run", *APP, "hi").id("run")
    submitted("ticket-42"), submitted("run_abcd01"), submitted("run_abcd02")
    assert cli("show", run[:12], "--json").json["id"] == cli("show", run[4:12], "--json").json["id"] == run
    assert cli("cancel", "ticket-4").code == 2
    assert "run_abcd01 or run_abcd02" in cli("cancel", "abcd").err


def test_usage_adds_up_by_model_and_caller(cli, model):
    cli("run", *APP, "hi", "--caller", "ann"), cli("run", *APP, "hi", "--caller", "bob")
    report = cli("usage", "--json").json
    assert (report["input_tokens"], report["by_caller"]["ann"]["usd"]) == (200, pytest.approx(0.00012))
    assert cli("usage", "--by", "model").out.splitlines()[1].split() == [
        *("model", "openai-chat:own", "2", "0", "200", "20", "$0.0002")
    ]
    day = next(iter(report["by_day"]))
    assert cli("usage", "--json", "--since", day, "--until", day).json["steps"] >= 1
    assert cli("usage", "--json", "--until", "2020-01-01").json["steps"] == 0


def test_ctrl_c_leaves_a_run_that_resumes_and_says_how(cli, model):
    model.script = [call("jot", text="once"), Stall("Thinking, ")]
    with process("run", *APP, "hi") as child:
        next(line for line in child.stderr if "noted once" in line)
        until(lambda: len(model.requests) == 2)
        child.send_signal(signal.SIGINT)
        err, out = child.stderr.read(), child.stdout.read()
    assert (child.returncode, out) == (130, "") and "Traceback" not in err
    model.go_on.set()
    assert f"backstay resume {Done(0, out, err).id('run')} --app shop:rt" in err
    assert cli("resume", *APP).out == "Thinking, the end.\n"
    assert lines("notes") == ["once"]


def test_a_second_ctrl_c_quits_at_once_and_the_call_is_not_repeated(cli, model):
    model.script = [call("ship"), "Done."]
    patient = "from backstay.cli import follower, main; follower.GRACE_SECONDS = 1000; main()"
    with process("run", *APP, "hi", command=[sys.executable, "-c", patient]) as child:
        next(line for line in child.stderr if "ship" in line)
        until(lambda: lines("shipped"))
        child.send_signal(signal.SIGINT)
        next(line for line in child.stderr if "Ctrl-C again" in line)
        child.send_signal(signal.SIGINT)
        try:
            assert child.wait(120) == 130
        finally:
            child.kill()
    assert (cli("resume", *APP).code, lines("shipped")) == (3, ["once"])


def test_a_killed_run_shows_as_cut_off_and_asks_whether_its_call_happened(cli, model):
    model.script = [call("ship"), "Done."]
    with process("run", *APP, "hi") as child:
        until(lambda: lines("shipped"))
        assert " running " in cli("runs").out
        child.kill()
    assert "cut off" in cli("runs").out and "backstay resume" in cli("show").err
    asked = cli("resume", *APP)
    assert asked.code == 3 and cli("answer", asked.id("approval"), "perhaps", *APP).code == 2
    assert cli("answer", asked.id("approval"), "Yes", *APP).out == "Done.\n"
    assert lines("shipped") == ["once"]


def test_the_version_is_printed(cli):
    assert cli("--version").out.startswith("backstay 0.")


def test_an_error_is_json_too(cli):
    done = cli("show", "nope", "--json")
    assert (done.code, done.json["error"]) == (2, "NotFound")


def test_a_thread_is_exported_to_a_file_by_its_own_id_or_a_runs(cli, model):
    run = cli("run", *APP, "café", "--thread", "t").id("run")
    assert cli("export", run, "--output", "t.jsonl").out == ""
    printed = cli("export", "t").out.splitlines()
    assert printed and list(map(json.loads, printed)) == list(map(json.loads, lines("t.jsonl")))
    assert cli("export", "t", "--output", "no/such/folder").code in (1, 2)


def test_a_command_loads_no_other_and_the_help_cuts_no_summary_short(cli):
    code = "import sys; from backstay.cli.program import program; program('runs'); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {each for each in loaded if each.startswith("backstay.cli.commands.")} == {"backstay.cli.commands.runs"}
    assert "backstay.cli.terminal_agent" not in loaded
    # Every runtime imports a feature's registration, and nothing more of it.
    learning = {each for each in loaded if each.startswith("backstay.learning.")}
    assert learning <= {"backstay.learning.feature", "backstay.learning.options"}
    assert "...\n" not in cli("--help").out.partition("Commands:")[2]
