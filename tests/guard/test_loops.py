"""A model that repeats a write with the same result is told, and then stopped."""

import itertools

import pytest

from backstay import Agent, tool
from backstay.testing import ScriptedModel, call
from tests.guard.shop import outcomes, results

NOTE = call("note", text="Thanks")


@pytest.mark.parametrize("cycle", [[NOTE], [NOTE, call("look")], [NOTE, call("note", text="Bye")], [[NOTE] * 10]])
def test_a_repeated_write_is_refused_and_then_stops_the_run(rt, shop, cycle):
    run = rt.run(shop.agent(*cycle * 10), "Go")
    assert (run.status, run.reason) == ("stopped", "loop")
    assert shop.done.count("note Thanks") <= 4


def test_a_model_that_heeds_the_warning_completes(rt, shop):
    run = rt.run(shop.agent([NOTE] * 10), "Go")
    assert run.output == "Done"
    assert outcomes(rt, run) == ["ok"] * 3 + ["not_started"] * 7
    assert "already made this same call 3 times" in results(rt, run)[-1].text


def test_reads_may_be_polled(rt, shop):
    assert rt.run(shop.agent(NOTE, *[call("look")] * 10), "Go").output == "Done"
    assert len(shop.done) == 11


@pytest.mark.parametrize("values", [range(100), ["on", "off"]])
def test_a_write_whose_result_changes_is_no_loop(rt, values):
    upcoming = itertools.cycle(values)
    step = tool(name="step", description="Step.")(lambda: next(upcoming))
    run = rt.run(Agent("a", model=ScriptedModel([*[call("step")] * 10, "Done"]), tools=[step]), "Go")
    assert outcomes(rt, run) == ["ok"] * 10


def test_a_write_after_which_a_read_finds_something_new_is_no_loop(rt, shop):
    pages = itertools.count()
    page = tool(name="page", description="Read the page.", effect="read")(lambda: next(pages))
    run = rt.run(shop.agent(*[NOTE, call("page")] * 6, tools=[page]), "Go")
    assert outcomes(rt, run) == ["ok"] * 12


def test_an_interrupted_write_may_be_repeated_as_often_as_a_person_approves(rt):
    attempts = []

    @tool
    def mail() -> str:
        """Send the mail."""
        attempts.append("mail")
        if len(attempts) < 5:
            raise TimeoutError("no reply")
        return "Sent."

    run = rt.run(Agent("mailer", model=ScriptedModel([*[call(mail)] * 5, "Done."]), tools=[mail]), "Go")
    while run.approvals:
        rt.approve(run.approvals[0], by="ops")
        run = rt.wait(run)
    assert outcomes(rt, run) == ["interrupted"] * 4 + ["ok"]
