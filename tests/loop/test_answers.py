"""What counts as an answer, and how many tries a model gets."""

import enum
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, Literal

import pydantic
import pytest
from typing_extensions import TypedDict

from backstay import Agent, Budget, DefinitionError, ModelError, RunNotCompleted, tool
from backstay.testing import ScriptedModel, Turn, call
from tests.engine.stage import outcomes, results, scripted


class Tree(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name", min_length=1)
    below: list["Tree"] = []


@dataclass
class Point:
    x: int


class Pair(TypedDict):
    left: int


Colour = enum.Enum("Colour", {"RED": "red"})
look = tool(name="look", description="Look.", effect="read")(lambda: "seen")


@pytest.mark.parametrize(
    ("kind", "given", "value"),
    [
        (Tree, {"Name": "a", "below": [{"Name": "b"}]}, Tree(Name="a", below=[Tree(Name="b")])),
        (Point, {"x": 1}, Point(1)),
        (Pair, {"left": 1}, {"left": 1}),
        (dict[str, int], {"value": 1}, {"value": 1}),
        (list[Tree], {"value": [{"Name": "a"}]}, [Tree(Name="a")]),
        (list[int], {"value": []}, []),
        (tuple[int, str], {"value": [1, "a"]}, (1, "a")),
        (int, {"value": 0}, 0),
        (bool, {"value": False}, False),
        (Decimal, {"value": "0.10"}, Decimal("0.10")),
        (date, {"value": "2030-01-02"}, date(2030, 1, 2)),
        (Colour, {"value": "red"}, Colour.RED),
        (Literal["yes", "no"], {"value": "no"}, "no"),
        (Point | None, {"value": None}, None),
        (Tree | Point, {"value": {"x": 1}}, Point(1)),
        (Any, {"value": [1]}, [1]),
        (Point, '```json\n{"x": 1}\n```', Point(1)),
        (list[int], "[1, 2]", [1, 2]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_structured_answer_has_its_type(rt, kind, given, value):
    agent = scripted(given, output=kind)
    output = rt.run(agent, "Go").output
    assert (output, type(output)) == (value, type(value))
    assert agent.model.requests[0].tools[0].schema["type"] == "object"


def test_a_stored_answer_is_typed_by_the_agent_that_the_reader_has(runtime):
    agent = scripted({"x": 1}, output=Point)
    run = runtime().run(agent, "Go")
    assert runtime(agents=[agent]).get(run.id).output == runtime().get(run).output == Point(1)
    assert runtime().get(run.id).output == {"x": 1}
    with pytest.raises(DefinitionError, match="no longer fits"):
        _ = runtime(agents=[scripted(output=Tree)]).get(run.id).output


def test_what_is_wrong_with_an_answer_goes_back_to_the_model(rt):
    agent = scripted("It is a.", {"Name": ""}, {"Name": "a"}, output=Tree)
    assert rt.run(agent, "Go").output.name == "a"
    second, third = (request.messages[-1].text for request in agent.model.requests[1:])
    assert "Call submit_answer" in second
    assert "Name: String should have at least 1 character" in third


def test_an_answer_beside_a_failed_call_is_not_accepted(rt):
    run = rt.run(scripted([call("submit_answer", x=1), call("missing")], {"x": 2}, output=Point), "Go")
    assert (run.output, outcomes(rt, run)) == (Point(2), ["not_started", "not_started", "ok"])


@pytest.mark.parametrize(
    ("line", "output", "reason", "requests"),
    [
        ({"x": "one"}, Point, "invalid_output", 4),
        ("No JSON here", Point, "invalid_output", 4),
        (" \n", None, "empty_answer", 4),
        (Turn(stop="malformed"), None, "malformed_call", 4),
        (Turn("I will not", stop="refusal"), None, "refusal", 1),
        (Turn("The answer i", stop="length"), None, "truncated", 1),
        (Turn(calls=[call("submit_answer", x=1)], stop="length"), Point, "truncated", 4),
        (OSError("bug in an endpoint"), None, "model_error", 1),
    ],
)
def test_an_unusable_answer_fails_after_bounded_reminders_and_can_be_resumed(rt, line, output, reason, requests):
    lines = [line]
    agent = Agent("agent", model=ScriptedModel(lambda request: lines[-1]), output=output)
    run = rt.run(agent, "Go")
    assert (run.status, run.reason, len(agent.model.requests)) == ("failed", reason, requests)
    with pytest.raises(RunNotCompleted, match=reason):
        _ = run.output
    lines.append('{"x": 1}')
    assert rt.resume(run).status == "completed"
    assert agent.model.requests[-1].messages[-1].role != "assistant"


def test_a_paused_turn_is_sent_back_and_is_no_answer(rt):
    assert rt.run(scripted(Turn("Searching", stop="pause"), "Found"), "Go").output == "Found"


def test_a_run_stops_after_50_steps_unless_told_otherwise(rt):
    run = rt.run(Agent("agent", model=ScriptedModel(lambda request: call(look)), tools=[look]), "Go")
    assert (run.status, run.reason, run.usage.steps, run.usage.tool_calls) == ("stopped", "steps", 50, 50)


def test_failed_attempts_count_as_steps(rt):
    agent = scripted(ModelError("Busy", retryable=True, retry_after=0), budget=Budget(steps=2))
    run = rt.run(agent, "Go")
    assert (run.status, run.reason, len(agent.model.requests)) == ("stopped", "steps", 2)


def test_an_answer_on_the_last_step_completes(rt):
    agent = scripted(call(look), {"x": 1}, tools=[look], output=Point, budget=Budget(steps=2, tool_calls=1))
    assert rt.run(agent, "Go").output == Point(1)


def test_calls_that_fail_or_never_start_count_too(rt):
    turn = [call("missing"), call(look, "{"), call(look), call(look)]
    run = rt.run(scripted(turn, tools=[look], budget=Budget(tool_calls=3)), "Go")
    assert (run.status, run.reason, run.usage.tool_calls) == ("stopped", "tool_calls", 3)
    assert outcomes(rt, run) == ["not_started", "not_started", "ok", "not_started"]
    assert "the run was stopped" in results(rt, run)[-1].text


def test_a_runs_budget_overrides_only_the_fields_it_gives(rt):
    agent = scripted(*[call(look)] * 9, tools=[look], budget=Budget(steps=1, tool_calls=2))
    run = rt.run(agent, "Go", budget=Budget(steps=9))
    assert (run.reason, run.usage.steps) == ("tool_calls", 3)
