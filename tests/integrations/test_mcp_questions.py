"""A server's questions, in the older protocol (the reference server) and the newer one (the official library)."""

import contextlib
import socket
import threading

import pytest
import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer

from backstay import InvalidInput, Runtime
from backstay.core.forms import filled_in
from backstay.integrations.mcp import McpServer, elicitation
from backstay.testing import call
from tests.integrations.mcp_peers import reference
from tests.integrations.test_mcp_client import _in_a_folder, agent_of, results, rt  # noqa: F401
from tests.waiting import until

# ruff: noqa: F811
ASK = call("s__trigger-elicitation-request")
SEATS = {"type": "object", "properties": {"seats": {"type": "integer", "minimum": 1}}, "required": ["seats"]}


def everything(**settings):
    return McpServer("s", command=reference("everything"), **settings)


def only_approval(rt, run):
    (approval,) = rt.wait(run.id).approvals
    return approval


def test_an_open_call_goes_on_with_an_answer_that_fits_or_with_a_refusal(rt):
    run = rt.run(agent_of(everything(cost=0.5), ASK, ASK), "go", caller="ann")
    (question,) = run.approvals
    assert question.kind == "question" and "MCP server 's' asks: Please provide" in question.arguments["question"]
    for wrong in ({}, {"name": "Ann", "integer": 101}, {"name": "Ann", "email": "no"}, {"name": "Ann", "nam": 1}):
        with pytest.raises(InvalidInput, match="still open"):
            rt.answer(question, wrong, by="ann")
    rt.as_caller("ann").answer(question, {"name": "Ann Lee", "integer": "7", "check": "yes"})
    rt.deny(only_approval(rt, run), by="ann")
    answered, declined = results(rt, run := rt.wait(run.id))
    assert "Ann Lee" in answered.text and '"integer": 7' in answered.text and '"check": true' in answered.text
    assert "declined" in declined.text and run.usage.usd == 1


@pytest.mark.long
def test_after_a_restart_an_open_write_is_made_again_only_if_approved(store):
    agent = agent_of(everything(), ASK)
    with Runtime(store) as rt:
        approved, denied, declined = (rt.run(agent, "go") for _ in range(3))
    with Runtime(store, agents=[agent]) as rt:
        for run in (approved, denied):
            rt.answer(run.approvals[0], "Ann Lee", by="ops")
            assert only_approval(rt, run).kind == "repeat"
        rt.approve(only_approval(rt, approved), by="ops")
        rt.deny(only_approval(rt, denied), by="ops")
        assert "Ann Lee" in results(rt, rt.wait(approved.id))[0].text
        rt.deny(declined.approvals[0], by="ops")
        assert [results(rt, rt.wait(each.id))[0].outcome for each in (denied, declined)] == ["interrupted"] * 2


def test_a_question_on_a_session_that_callers_share_reaches_nobody(rt):
    run = rt.run(agent_of(everything(per="all"), ASK), "go")
    assert run.status == "completed" and "callers share this session" in results(rt, run)[0].text


@contextlib.contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Bookings:
    """A newer server, which holds a table and then asks for how many. Each has its own key for its state."""

    def __init__(self):
        self.done = []
        self.asks_forever = False
        self.server = MCPServer("bookings")
        self.server.add_tool(self.book)

    async def book(self, ctx: Context) -> str | types.InputRequiredResult:
        if ctx.request_state is None:
            self.done.append("held")
        elif not self.asks_forever:
            answer = ctx.input_responses["how many"]
            self.done.append(answer.content["seats"] if answer.action == "accept" else answer.action)
            return f"Booked {ctx.request_state}"
        question = types.ElicitRequest(params=types.ElicitRequestFormParams(message="Seats?", requested_schema=SEATS))
        return types.InputRequiredResult(input_requests={"how many": question}, request_state="table 4")


@pytest.fixture
def bookings():
    made = Bookings()
    with serving(made.server.streamable_http_app()) as origin:
        made.url = f"{origin}/mcp"
        yield made


def test_a_newer_servers_call_goes_on_after_a_restart_and_is_approved_once(store, bookings):
    agent = agent_of(McpServer("s", url=bookings.url, approval=True), call("s__book"))
    with Runtime(store) as rt:
        run = rt.run(agent, "go")
        rt.approve(run.approvals[0], by="ops")
        question = only_approval(rt, run)
    with Runtime(store, agents=[agent]) as rt:
        rt.answer(question, "2", by="ops")
        assert results(rt, rt.wait(run.id))[0].text == "Booked table 4" and bookings.done == ["held", 2]


@pytest.mark.long
@pytest.mark.parametrize("effect", ["write", "read"])
def test_a_call_whose_state_the_server_refuses_starts_over_as_far_as_its_effect_allows(store, bookings, effect):
    with Runtime(store) as rt, serving((first := Bookings()).server.streamable_http_app()) as origin:
        run = rt.run(agent_of(McpServer("s", url=f"{origin}/mcp", effects={"*": effect}), call("s__book")), "go")
    agent = agent_of(McpServer("s", url=bookings.url, effects={"*": effect}), call("s__book"))
    with Runtime(store, agents=[agent]) as rt:
        rt.answer(run.approvals[0], 3, by="ops")
        if effect == "write":
            repeat = only_approval(rt, run)
            assert repeat.kind == "repeat" and bookings.done == []
            rt.approve(repeat, by="ops")
        assert rt.wait(run.id).status == "completed" and (first.done, bookings.done) == (["held"], ["held", 3])


def test_a_write_whose_question_is_withdrawn_or_endless_may_have_happened(rt, bookings, monkeypatch):
    agent = agent_of(McpServer("s", url=bookings.url), call("s__book"))
    rt.send(run := rt.run(agent, "go"), "Never mind")
    assert results(rt, rt.wait(run.id))[0].outcome == "interrupted"
    monkeypatch.setattr(elicitation, "MAX_QUESTIONS", 1)
    bookings.asks_forever = True
    rt.answer((run := rt.run(agent, "go")).approvals[0], 2, by="ops")
    (result,) = results(rt, rt.wait(run.id))
    assert result.outcome == "interrupted" and "more than 1 questions" in result.text


def test_with_questions_off_nobody_is_asked(rt, bookings):
    run = rt.run(agent_of(McpServer("s", url=bookings.url, questions=False), call("s__book")), "go")
    assert run.status == "completed" and results(rt, run)[0].outcome == "interrupted"


@pytest.mark.parametrize(
    ("field", "typed", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "boolean"}, " No", False),
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, "1.5", 1.5),
        ({"type": "array"}, "a, b", ["a", "b"]),
        ({"type": "integer"}, '{"x": 3}', 3),
    ],
)
def test_typed_text_is_read_as_the_fields_type(field, typed, value):
    assert filled_in({"properties": {"x": field}}, typed) == {"x": value}


@pytest.mark.parametrize(
    ("fields", "typed"),
    [({"x": {"type": "number"}}, "NaN"), ({}, "no"), ({"x": {"pattern": "^(a|a)+$"}}, "a" * 50 + "b")],
)
def test_an_answer_that_does_not_fit_is_refused(fields, typed):
    with pytest.raises(ValueError):
        filled_in({"properties": fields}, typed)
