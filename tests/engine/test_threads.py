import base64
import json

import pytest

from backstay import Caller, InvalidInput, NotFound, RunConflict, ThreadBusy
from backstay.testing import call
from tests.engine.stage import PICTURE, Hold, outcomes, parrot, said, scripted
from tests.postgres import sqlite_only

REQUEST = {"prompt": "Go", "run_id": "ticket-1", "caller": "ann", "context": {"a": 1, "b": 2}}


def echo(request):
    return request.messages[-1].text


@pytest.fixture
def busy(rt):
    """A run that is in the middle of a call."""
    hold = Hold()
    agent = scripted(call("hold"), echo, echo, tools=[hold.tool])
    run = rt.start(agent, "First")
    hold.entered()
    return agent, run, hold


def test_a_known_run_id_gives_that_run_without_a_model_call(runtime):
    agent = parrot()
    first = runtime().run(agent, **REQUEST)
    again = runtime().run(agent, **REQUEST | {"context": {"b": 2, "a": 1}, "caller": Caller("ann", ["promoted"])})
    assert (again, again.id, len(agent.model.requests)) == (first, "ticket-1", 1)


@pytest.mark.parametrize(
    "change",
    [
        {"agent": parrot("other")},
        {"prompt": "Stop"},
        {"context": {"a": 1}},
        {"caller": "bob"},
        {"attachments": [PICTURE]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_known_run_id_with_another_request_is_an_error(rt, change):
    rt.run(parrot(), **REQUEST)
    with pytest.raises(RunConflict, match="new run_id"):
        rt.run(**{"agent": parrot(), **REQUEST, **change})


def test_a_run_id_stays_used_after_its_thread_is_deleted(rt):
    agent = parrot()
    rt.delete(rt.run(agent, **REQUEST).thread)
    with pytest.raises(NotFound, match="already done"):
        rt.run(agent, **REQUEST)
    assert (len(agent.model.requests), rt.runs(), rt.threads(), rt.usage().steps) == (1, [], [], 1)


def test_tenants_cannot_collide_on_an_id(rt):
    runs = [rt.run(parrot(), name, run_id="1", thread="t", caller=Caller("ann", tenant=name)) for name in "ab"]
    assert [(run.id, run.thread, run.output) for run in runs] == [("a~1", "a~t", "a"), ("b~1", "b~t", "b")]


def test_a_thread_keeps_its_conversation_across_runs_and_restarts(runtime):
    first = runtime()
    first.run(parrot(), "One", thread="chat", attachments=[PICTURE])
    first.close()
    agent = parrot(instructions="Be brief.")
    runtime().run(agent, "Two", thread="chat")
    (request,) = agent.model.requests
    assert (request.instructions, [each.text for each in request.messages]) == ("Be brief.", ["One", "One", "Two"])
    assert request.messages[0].parts[1] == PICTURE


def test_a_thread_is_closed_to_other_callers(rt):
    rt.run(parrot(), "Mine", thread="chat", caller="ann")
    with pytest.raises(NotFound, match="for this caller"):
        rt.run(parrot(), "Show me", thread="chat", caller="bob")


def test_a_busy_thread_queues_by_default(rt, busy):
    agent, first, hold = busy
    second = rt.start(agent, "Second", thread=first.thread)
    assert (second.status, second.reason) == ("queued", "thread_busy")
    hold.release()
    assert (rt.wait(second).output, rt.get(first).output) == ("Second", "held")


def test_if_busy_error_stores_nothing(rt, busy):
    agent, first, _ = busy
    with pytest.raises(ThreadBusy, match=first.id):
        rt.start(agent, "Second", thread=first.thread, if_busy="error")
    assert len(rt.runs()) == 1


def test_if_busy_steer_joins_the_running_run_once(rt, busy):
    agent, first, hold = busy
    for _ in range(2):
        assert rt.start(agent, "Second", thread=first.thread, if_busy="steer", run_id="again").id == first.id
    hold.release()
    assert rt.wait("again").output == "Second"
    assert [text for role, text in said(rt, first) if role == "user"] == ["First", "Second"]


def test_steering_never_hands_a_prompt_to_another_agent(rt, busy):
    _, first, hold = busy
    second = rt.start(parrot(), "Second", thread=first.thread, if_busy="steer")
    hold.release()
    assert rt.wait(second).agent == "parrot"


def test_if_busy_cancel_replaces_the_running_and_the_queued(rt, busy):
    agent, first, _ = busy
    queued = rt.start(agent, "Not heard yet", thread=first.thread)
    assert rt.run(agent, "Third", thread=first.thread, if_busy="cancel").output == "Third"
    assert [(run.status, run.reason) for run in (rt.get(first), rt.get(queued))] == [("cancelled", "replaced")] * 2
    assert outcomes(rt, first) == ["interrupted"]
    assert ("user", "Not heard yet") in said(rt, first)


def test_a_busy_thread_cannot_be_deleted(rt, busy):
    with pytest.raises(ThreadBusy, match="Cancel"):
        rt.delete(busy[1].thread)


def test_a_conversation_can_be_brought_in(rt):
    calls = [{"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for id in "xyz"]
    picture = {"type": "image_url", "image_url": {"url": "data:;base64," + base64.b64encode(PICTURE.data).decode()}}
    history = [
        {"role": "system", "content": "Left out"},
        {"role": "User", "content": [{"type": "text", "text": "Hi"}, picture]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "z", "content": "third"},
        {"role": "tool", "tool_call_id": "x", "content": "first"},
    ]
    run = rt.run(scripted(None, call("look"), "Done"), "Go", thread=rt.create_thread(history=history))
    user, turn, x, y, z, _, later, *_ = messages = rt.messages(run.thread)
    assert (user.text, user.parts[1]) == ("Hi", PICTURE)
    assert (x.text, y.outcome, z.text) == ("first", "interrupted", "third")
    assert [each.id for each in turn.calls] == [x.call, y.call, z.call]
    assert later.calls[0].id not in (x.call, y.call, z.call)
    assert rt.messages(rt.create_thread(history=messages)) == messages


@pytest.mark.parametrize(
    "bad",
    [
        "Hello",
        {"content": "Hi"},
        {"role": "robot"},
        {"role": "tool", "tool_call_id": "x"},
        {"role": "user", "content": 5},
        {"role": "user", "content": [{"text": []}]},
        {"role": "user", "parts": [{"text": "Hi"}]},
        {"role": "assistant", "content": None, "function_call": {"name": "look"}},
    ],
    ids=str,
)
def test_a_bad_history_names_the_message_and_stores_nothing(rt, bad):
    with pytest.raises(InvalidInput, match="Message 2"):
        rt.create_thread(history=[{"role": "user", "content": "Hi"}, bad])
    assert rt.threads() == []


def test_export_writes_one_json_line_for_each_entry(rt, tmp_path):
    run = rt.run(parrot(), "One\u2028line\x85 with sk-ant-api03-" + "a1B2" * 12, attachments=[PICTURE])
    text = rt.export(run.thread, tmp_path / "thread.jsonl")
    lines = [json.loads(line) for line in text.splitlines()]
    assert (tmp_path / "thread.jsonl").read_text("utf-8") == text
    assert [line["position"] for line in lines] == list(range(1, len(lines) + 1))
    assert (lines[0]["type"], lines[-1]["status"], lines[-1]["run"]) == ("submitted", "completed", run.id)
    assert "a1B2" * 12 not in text
    assert "a1B2" * 12 in rt.export(run.thread, exact=True)


@sqlite_only
def test_export_never_overwrites_the_store(rt, store):
    run = rt.run(parrot(), "Go")
    with pytest.raises(InvalidInput, match="part of the store"):
        rt.export(run.thread, store)


def test_runs_and_threads_are_listed_newest_first_in_pages(rt):
    a, b, c = (rt.run(parrot(), name, caller=name, group="g" if name == "b" else None) for name in "abc")
    failed = rt.run(scripted(), "d")
    assert rt.runs(limit=2) + rt.runs(before=c.id) == [failed, c, b, a]
    assert rt.runs(status="failed") == rt.runs(agent="agent") == [failed]
    assert rt.runs(caller="b") == rt.runs(group="g") == rt.runs(thread=b.thread) == [b]
    assert [each.title for each in rt.threads(before=c.thread)] == ["b", "a"]
    assert rt.status().runs == {"completed": 3, "failed": 1}
