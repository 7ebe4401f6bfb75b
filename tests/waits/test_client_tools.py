import pytest

from backstay import Agent, Caller, ClientTool, ClientTools, ClientWait, Hook, InvalidInput, NotAllowed, Replace, sleep
from backstay.testing import ScriptedModel, call
from tests.waits.claims import echo

SCHEMA = {"properties": {"colour": {"type": "string", "pattern": "(a+)+$"}}, "required": ["colour"]}
PAINT = ClientTool("paint", "Paint the page.", SCHEMA)


def painter(first=None, tools=(), timeout=None, **settings):
    script = [first or call("paint", colour="red"), echo]
    return Agent("painter", model=ScriptedModel(script), tools=[ClientTools(timeout=timeout), *tools], **settings)


def test_only_its_caller_resolves_a_client_call_and_the_tools_outlive_a_restart(runtime, either_store):
    agent = painter(hooks=[Hook("result", lambda text: Replace(text.upper()))])
    with runtime(agent, store=either_store) as rt:
        run = rt.as_caller("ann").run(agent, "Go", client_tools=[PAINT])
    (wait,) = run.waits
    assert isinstance(wait, ClientWait) and (run.reason, wait.arguments) == ("client", {"colour": "red"})
    rt = runtime(agent, store=either_store)
    for other in ("bob", Caller("boss", roles=["admin"])):
        with pytest.raises(NotAllowed):
            rt.as_caller(other).resolve(wait.key, "painted")
    assert [rt.as_caller("ann").resolve(wait.key, "painted") for _ in "ab"] == ["delivered", "duplicate"]
    assert rt.wait(run).output == "PAINTED"
    assert [each.name for each in agent.model.requests[-1].tools] == ["paint"]
    assert [each.tool for each in rt.actions(run)] == ["paint"]


def test_a_client_call_is_a_write_that_passes_the_policy(runtime):
    asked = []
    rt = runtime(policy=lambda request: asked.append((request.effect, request.arguments)) or "deny")
    assert rt.run(painter(), "Go", client_tools=[PAINT]).output.startswith("Denied")
    assert asked == [("write", {"colour": "red"})]


def test_a_client_call_is_interrupted_at_its_timeout(rt, skip_time):
    run = rt.run(painter(timeout=3600), "Go", client_tools=[PAINT])
    skip_time(3601)
    assert [each.tool for each in rt.wait(run).interrupted] == ["paint"]


def test_neighbouring_client_calls_wait_together_and_hold_up_other_calls(rt):
    turn = [call("paint", colour="red"), call("paint", colour="blue"), call("sleep", seconds=1000)]
    run = rt.run(painter(turn, [sleep]), "Go", client_tools=[PAINT])
    assert [wait.arguments for wait in run.waits] == [{"colour": "red"}, {"colour": "blue"}]


@pytest.mark.parametrize("arguments", [{}, {"colour": [7]}, "[]", "{"])
def test_the_model_is_told_of_bad_arguments(rt, arguments):
    assert "arguments are invalid" in rt.run(painter(call("paint", arguments)), "Go", client_tools=[PAINT]).output


def test_a_clients_pattern_is_never_run(rt):
    assert rt.run(painter(call("paint", colour="a" * 99 + "!")), "Go", client_tools=[PAINT]).reason == "client"


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {}


@pytest.mark.parametrize(
    ("tools", "told"),
    [
        ([ClientTool("sleep", "Mine.")], "already has a tool"),
        ([ClientTool("recall_history", "Mine.")], "already has a tool"),
        ([ClientTool("withdraw_pending_call", "Mine.")], "already has a tool"),
        ([PAINT, PAINT], "already has a tool"),
        ([ClientTool("no spaces", "x")], "cannot name"),
        ([ClientTool("a", "x" * 5000)], "at most 4,000"),
        ([ClientTool("a", "x", {"type": "array"})], "an object"),
        ([ClientTool("a", "x", {"properties": {"b": {"type": "colour"}}})], "is invalid"),
        ([ClientTool("a", "x", {"properties": {"b": {"type": []}}})], "a type is one or more of"),
        ([ClientTool("a", "x", {"properties": {"b": {"items": {"enum": "c"}}}})], "an enum must be a list"),
        ([ClientTool("a", "x", {"required": [{"": n} for n in range(1900)]})], "a list of names"),
        ([ClientTool("a", "x", {"properties": {"b": 1}})], "must be a schema"),
        ([ClientTool("a", "x", nested(20))], "nested"),
        ([ClientTool("a", "x", {"title": "x" * 30_000})], "limit"),
        ([{"name": "a"}], "has a name, a description"),
        ([ClientTool(f"a{n}", "x") for n in range(65)], "too many"),
    ],
)
def test_an_unfit_client_tool_is_refused_before_anything_is_stored(rt, tools, told):
    with pytest.raises(InvalidInput, match=told):
        rt.start(painter(tools=[sleep]), "Go", client_tools=tools)
    assert rt.runs() == []


def test_an_agent_must_opt_in(rt):
    with pytest.raises(InvalidInput, match=r"add ClientTools\(\)"):
        rt.start(Agent("plain", model=ScriptedModel(["Hi"])), "Go", client_tools=[PAINT])
