import sys

import pytest

from tests.cli.conftest import call, ended, lines

APP = ("--app", "shop:rt")


@pytest.fixture
def waiting(cli, model):
    model.script = [call("refund", cents=500, memo="m"), "Done."]
    done = cli("run", *APP, "refund")
    assert (done.code, done.out, lines("refunds")) == (3, "", [])
    assert f"backstay approve {done.id('approval')} --app shop:rt" in done.err
    return done.id("approval")


def test_approving_continues_the_run_once(cli, waiting):
    done = cli("approve", waiting, *APP, "--by", "ops")
    assert (done.code, done.out) == (0, "Done.\n")
    again = cli("approve", waiting, *APP)
    assert again.code == 1 and "ops already approved" in again.err
    assert lines("refunds") == ["500 till"]
    assert "approved by ops" in cli("approvals", done.id("run")).out


def test_edited_arguments_are_checked_and_the_others_stay(cli, waiting):
    assert cli("approve", waiting, *APP, "--args", '{"cents": "many"}').code == 2
    done = cli("approve", waiting, *APP, "--args", '{"cents": 7}')
    assert lines("refunds") == ["7 till"]
    assert cli("approvals", done.id("run"), "--json").json[0]["arguments"] == {"cents": 7, "memo": "m"}


def test_the_model_reads_a_denial(cli, model, waiting):
    assert cli("deny", waiting[:15], *APP, "--reason", "too much").code == 0
    assert "too much" in model.said("tool")[0] and lines("refunds") == []


@pytest.mark.parametrize("words", [[], [*APP, "--no-resume"]], ids=["no agent", "asked not to"])
def test_a_decision_alone_says_how_to_go_on(cli, waiting, words):
    done = cli("approve", waiting, *words)
    assert (done.code, lines("refunds")) == (0, []) and f"backstay resume {done.id('run')} --app" in done.err
    assert cli("resume", *APP).out == "Done.\n" and lines("refunds") == ["500 till"]


def test_a_grant_covers_later_calls_until_it_is_revoked(cli, model, waiting):
    model.script = [call("refund", cents=500), call("refund", cents=2), "Done.", call("refund", cents=3)]
    thread = cli("approve", waiting, *APP, "--grant", "--json").json["thread"]
    assert lines("refunds") == ["500 till", "2 till"] and waiting in cli("show").out.splitlines()[-1]
    assert [cli("revoke", waiting).code for _ in range(2)] == [0, 2]
    assert cli("run", *APP, "more", "--thread", thread).code == 3


def test_the_apps_rules_say_who_may_approve(cli, model):
    model.script, app = [call("refund", cents=1), "Done."], ("--app", "shop:ruled")
    approval = cli("run", *app, "hi").id("approval")
    assert "may not decide" in cli("approve", approval, *app).err
    assert cli("approve", approval, *app, "--role", "boss").code == 0


def test_a_question_is_answered(cli, model):
    model.script = [call("ask_user", question="Which colour?"), "Done."]
    question = cli("run", *APP, "hi").id("approval")
    assert "backstay answer" in cli("approve", question, *APP).err
    assert cli("answer", question, "dark", "blue", *APP).out == "Done.\n"
    assert "dark blue" in model.said("tool")[0]


def test_the_option_never_loosens_an_agents_own_mode(cli, model):
    model.script = [call("jot", text="a"), "Done."]
    assert cli("run", "--app", "shop:careful", "hi", "--approval", "declared").code == 3


def test_mode_model_and_budget_hold_when_another_command_continues(cli, model):
    model.script = [call("jot", text="a"), call("jot", text="b"), "Done."]
    first = cli("run", *APP, "hi", "--approval", "writes", "--max-steps", 2, "--temperature", 0.25)
    assert cli("approve", first.id("approval"), *APP).code == 3 and lines("notes") == ["a"]
    assert cli("approve", cli("approvals").id("approval"), *APP).code == 4
    assert [each["temperature"] for each in model.requests] == [0.25] * 2 and model.keys == ["Bearer own-key"] * 2


def test_a_model_and_budget_given_to_a_waiting_run_hold_afterwards(cli, model, waiting):
    model.script = [call("refund", cents=500), call("jot", text="a"), "Done."]
    assert cli("resume", *APP, *model.options, "--max-steps", 2).code == 3
    assert cli("approve", waiting, *APP).code == 4
    assert [each["model"] for each in model.requests] == ["own", "test"]


def test_a_password_in_a_base_url_must_be_given_again(cli, model):
    model.script = [call("refund", cents=1), "Done."]
    options = ["--model", "openai-chat:test", "--base-url", model.url.replace("//", "//user:hunter2@")]
    decided = cli("approve", cli("run", *APP, "hi", *options).id("approval"), *APP)
    assert (decided.code, lines("refunds")) == (0, []) and "--model NAME" in decided.err
    assert cli("resume", *APP, *options).out == "Done.\n" and "hunter2" not in cli("export", "--exact").out


def test_only_an_approver_sees_the_arguments_whole_and_with_nothing_hidden(cli, model):
    secret = "sk-ant-api03-" + "Zq8" * 20
    memo = f"{'x' * 9000} {secret}\x1b[1A\r\u200b\ncents: 1"
    model.script = [call("refund", cents=500, memo=memo)]
    assert secret not in cli("run", *APP, "hi").err
    shown = cli("approvals").out
    assert f"{'x' * 9000} {secret}\\x1b[1A\\r\\u200b\n    │ cents: 1" in shown
    assert cli("approvals", "--json").json[0]["arguments"]["memo"] == memo


def test_a_terminal_is_asked_inline(terminal, model):
    refunds = [call("refund", cents=cents) for cents in (1, 2, 3, 4, 5)]
    model.script = [call("ask_user", question="Sure?"), *refunds, "All [bold]done[/oops]."]
    child = terminal("run", *APP, "hi")
    for question, answer in [
        ("Your answer: ", "very"),
        ("cents: 1.*ater: ", "what"),
        ("ater: ", "y"),
        ("cents: 2.*ater: ", "n"),
        ("Why not.*: ", "not that one"),
        ("cents: 3.*ater: ", "e"),
        ("JSON: ", '{"cents": "x"}'),
        ("invalid.*ater: ", "e"),
        ("JSON: ", '{"cents": 30}'),
        ("cents: 4.*ater: ", "a"),
    ]:
        child.expect(question)
        child.sendline(answer)
    assert ended(child) == 0 and "All [bold]done[/oops]." in child.before
    assert lines("refunds") == ["1 till", "30 till", "4 till", "5 till"]
    assert "very" in model.said("tool")[0] and "not that one" in model.said("tool")[2]


def test_the_terminal_is_asked_after_piped_input_and_may_leave_it_for_later(terminal, model, cli):
    model.script = [call("refund", cents=1)]
    child = terminal(command=["sh", "-c", f"echo log | {sys.executable} -m backstay run --app shop:rt read"])
    child.expect("ater: ")
    child.sendeof()
    assert ended(child) == 3 and model.said("user") == ["read\n\nlog\n"]
    assert len(cli("approvals", "--json").json) == 1
