import asyncio
import functools
import json
import threading
from dataclasses import dataclass
from datetime import date

import pydantic
import pytest

from backstay import Caller, ToolContext, ToolError, tool
from backstay.testing import Turn, call
from tests.engine.stage import PICTURE, outcomes, results, scripted


@dataclass
class Order:
    id: int
    due: date


def result_of(rt, function, arguments=None):
    made = tool(name="t", description="A tool.")(function)
    run = rt.run(scripted(call("t", arguments), "Done", tools=[made]), "Go")
    assert run.output == "Done"
    (result,) = results(rt, run)
    return result


@pytest.fixture
def done():
    return []


@pytest.fixture
def note(done):
    def note(number: int):
        """Note a number."""
        done.append(number)

    return note


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("plain", "plain"),
        (None, ""),
        ({"a": [1, True]}, '{"a":[1,true]}'),
        (Order(7, date(2030, 1, 2)), '{"id":7,"due":"2030-01-02"}'),
        (pydantic.create_model("Count", n=int)(n=1), '{"n":1}'),
        (b"\xff", r"b'\xff'"),
        ("a\0b\ud800", "a\0b\ufffd"),
    ],
    ids=ascii,
)
def test_a_return_value_becomes_text(rt, value, text):
    result = result_of(rt, lambda: value)
    assert (result.outcome, result.text) == ("ok", text)


def test_a_tool_may_return_images_among_text(rt):
    assert result_of(rt, lambda: PICTURE).parts == (PICTURE,)
    result = result_of(rt, lambda: ["Here:", PICTURE])
    assert (result.text, result.parts[1]) == ("Here:", PICTURE)


def test_a_huge_result_is_cut_and_says_so(rt):
    text = result_of(rt, lambda: "x" * 16_000_005).text
    assert text[15_999_999:] == "x\n[5 more characters left out]"


def test_arguments_arrive_as_their_declared_types(rt):
    async def late(order: Order, days: int = 3):
        return order.due.day + days

    assert result_of(rt, late, {"order": {"id": 7, "due": "2030-01-02"}}).text == "5"


def test_a_tool_is_told_about_its_call(rt):
    seen, ann = [], Caller("ann", roles=["staff"])

    def peek(ctx: ToolContext[Order]):
        """Peek."""
        seen.append(ctx)

    agent = scripted([call(peek), call(peek)], "Done", tools=[peek], context=Order)
    run = rt.run(agent, "Go", caller=ann, context={"id": 7, "due": "2030-01-02"})
    first, second = seen
    assert (first.run_id, first.thread, first.caller) == (run.id, run.thread, ann)
    assert first.context == Order(7, date(2030, 1, 2))
    assert first.idempotency_key != second.idempotency_key
    assert [each.call for each in results(rt, run)] == [first.call_id, second.call_id]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ('{"number": ', "JSON"),
        ("[1]", "object"),
        ("", "number: Field required"),
        ('{"number": "many"}', "valid integer"),
        ('{"number": 1, "force": true}', "force"),
        ('{"number": "\\ud800"}', "JSON"),
        ('{"number": ' + "[" * 5000, "JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_arguments_never_start_and_say_why(rt, note, done, arguments, hint):
    result = result_of(rt, note, arguments)
    assert (result.outcome, done) == ("not_started", [])
    assert hint in result.text


def test_the_model_cannot_override_what_the_host_bound(rt):
    def search(tenant: str, **filters: str):
        return tenant

    assert result_of(rt, functools.partial(search, tenant="mine"), {"tenant": "theirs"}).text != "theirs"


def test_extra_arguments_are_checked_against_their_annotation(rt):
    def total(**amounts: int):
        return amounts

    assert json.loads(result_of(rt, total, {"a": 1}).text) == {"a": 1}
    assert result_of(rt, total, {"a": "many"}).outcome == "not_started"


def test_an_unknown_tool_gets_a_suggestion(rt, note):
    (result,) = results(rt, rt.run(scripted(call("nott"), "Done", tools=[note]), "Go"))
    assert result.outcome == "not_started"
    assert "Did you mean 'note'?" in result.text


class Abrupt(BaseException):
    pass


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("error", [ValueError, TimeoutError, SystemExit, Abrupt])
def test_whatever_a_read_raises_is_its_failure(rt, kind, error):
    def blocking():
        raise error("no \ud800stock")

    async def waiting():
        blocking()

    read = tool(effect="read", description="Read.")(blocking if kind == "sync" else waiting)
    (result,) = results(rt, rt.run(scripted(call(read), "Done", tools=[read]), "Go"))
    assert (result.outcome, result.text) == ("failed", f"Failed: {error.__name__}: no \ufffdstock")


def test_a_tool_error_is_given_to_the_model_as_it_is(rt):
    def refuse():
        raise ToolError("Ask for the order number.")

    result = result_of(rt, refuse)
    assert (result.outcome, result.text) == ("failed", "Ask for the order number.")


def test_every_call_has_one_result_in_call_order_before_the_next_request(rt, note):
    @tool(effect="read")
    def broken():
        """Raise."""
        raise OSError

    agent = scripted([call(note, number=1), call("none"), call(broken), call(note, "{")], "Done", tools=[note, broken])
    rt.run(agent, "Go")
    _, turn, *answers = agent.model.requests[1].messages
    assert [each.call for each in answers] == [each.id for each in turn.calls]
    assert [each.outcome for each in answers] == ["ok", "not_started", "failed", "not_started"]


def test_reads_overlap_and_writes_keep_their_place(rt):
    log, both = [], threading.Barrier(2, timeout=10)

    @tool(effect="read")
    def read():
        """Read."""
        both.wait()
        log.append("read")

    async def write(name: str):
        """Write."""
        await asyncio.sleep(0.02 if name == "a" else 0)
        log.append(name)

    turn = [call(read), call(read), call(write, name="a"), call(write, name="b"), call(read), call(read)]
    rt.run(scripted(turn, "Done", tools=[read, write]), "Go")
    assert log == ["read", "read", "a", "b", "read", "read"]


def test_a_call_cut_off_by_a_length_stop_never_runs(rt, note, done):
    run = rt.run(scripted(Turn(calls=[call(note, number=1)], stop="length"), "Done", tools=[note]), "Go")
    assert (run.output, outcomes(rt, run), done) == ("Done", ["not_started"], [])


@pytest.mark.parametrize(("count", "ran"), [(256, 256), (257, 0)])
def test_a_turn_holds_at_most_256_calls(rt, count, ran):
    done = []

    @tool(effect="read")
    async def look():
        """Look."""
        done.append(1)

    assert rt.run(scripted([call(look)] * count, "Done", tools=[look]), "Go").output == "Done"
    assert len(done) == ran
