"""Agents and runs that were made elsewhere, as in the web app, at the command line."""

import pytest

from backstay import Runtime
from backstay.cli import apps
from backstay.cli.options import Common
from backstay.cli.terminal_agent import builtin
from tests.cli import shop_app
from tests.cli.conftest import call, lines, process
from tests.waiting import until

STUDIO = ["--app", "shop:studio"]


def save(name, **parts):
    with Runtime("studio.db", catalog=shop_app.catalog, resources=shop_app.resources) as rt:
        rt.agents.save(name, **parts)


@pytest.fixture
def served(model, project, monkeypatch):
    """The built-in agent's runtime, as `backstay serve` opens it."""
    monkeypatch.setenv("BACKSTAY_MODEL", "openai-chat:test")
    app = builtin.app(apps.load(Common()), project)
    with apps.open_runtime(app.settings, drive="own") as rt:
        yield rt, app


def test_a_stored_agent_is_run_by_name_and_its_run_goes_on_with_the_version_that_it_began_with(cli, model):
    assert "has no agents" in cli("run", *STUDIO, "--agent", "payer", "Go").err
    save("payer", tools=["refund"])
    assert "Did you mean 'payer'" in cli("run", *STUDIO, "--agent", "player", "Go").err
    model.script = [call("refund", cents=5), "Paid."]
    first, second = (cli("run", *STUDIO, "--agent", "payer", "Go") for _ in range(2))
    save("payer", tools=["jot"])
    assert cli("approve", first.id("approval"), *STUDIO).out == "Paid.\n"
    assert "not available here" in cli("approve", second.id("approval"), "--store", "studio.db").err
    assert cli("resume", second.id("run"), *STUDIO).out == "Paid.\n"
    assert cli("undo", *STUDIO, "--yes").code == 0 and lines("refunds") == ["5 till", "5 till", "-5 till"]


def test_a_stored_agents_run_whose_process_died_is_listed_as_cut_off(cli, model):
    save("shipper", tools=["ship"])
    model.script = [call("ship"), "Done."]
    with process("run", *STUDIO, "--agent", "shipper", "Go") as child:
        until(lambda: lines("shipped"))
        child.kill()
    assert "cut off" in cli("runs", *STUDIO).out


def test_doctor_asks_the_models_of_a_catalog(cli, model):
    assert "ok       model     openai-chat:own answered" in cli("doctor", *STUDIO).out


@pytest.mark.parametrize("name", ["backstay", "writer"])
def test_a_run_that_the_server_began_without_an_app_goes_on_at_the_command_line(cli, model, served, name):
    rt, app = served
    rt.agents.save("writer", tools=["write_file"])
    model.script = [call("write_file", path="a", content="x\n"), "Made."]
    run = rt.run(rt.agents.load(name), "Go", context=app.context, approval="writes")
    rt.close()
    assert cli("approve", run.approvals[0].id).out == "Made.\n" and lines("a") == ["x"]


def test_an_agent_made_of_the_built_in_tools_is_run_and_scheduled_by_name(cli, model, served, project):
    served[0].agents.save("reader", tools=["ls"], instructions="Only look.")
    served[0].close()
    assert cli("run", "--agent", "reader", "Go").code == 0 and "Only look." in model.said("system")[0]
    assert cli("schedule", "add", "Go", "--cron", "0 9 * * *", "--agent", "reader", "--json").json["agent"] == "reader"
    (project / "backstay.toml").write_text("[agents.reviewer]\n")
    assert "never fire" in cli("schedule", "add", "Go", "--cron", "0 9 * * *", "--agent", "reviewer").err
    assert "--context is for" in cli("schedule", "add", "Go", "--cron", "0 9 * * *", "--context", "{}").err
