"""The methods that the server and the commands are built on, as a user's program calls them."""

import concurrent.futures
from datetime import UTC, date, datetime

import pytest

from backstay import (
    Agent,
    Budget,
    Caller,
    DefinitionError,
    InvalidInput,
    NotAllowed,
    NotFound,
    Runtime,
    RuntimeUnavailable,
    SpendLimit,
    tool,
)
from backstay.events import Replied
from backstay.sandbox import Sandbox, file_tools, local
from backstay.testing import ScriptedModel, call


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "Paid."


def payer():
    return Agent("payer", model=ScriptedModel([call(pay), "Done"]), tools=[pay])


def test_a_waiting_run_can_be_read_in_every_way_by_the_host(rt):
    run = rt.run(payer(), "Go", caller="ann", context={"page": 3}, budget=Budget(steps=9))
    (approval,) = run.approvals
    assert (run.has_ended, run.is_held, run.json_output) == (False, False, None)
    assert rt.approval(approval.id) == approval and rt.thread(run.thread).busy
    assert (rt.approvals(run, start=0), rt.approvals(run, start=1)) == ([approval], [])
    assert (rt.request(run).context, rt.request(run).budget) == ({"page": 3}, Budget(steps=9))
    assert rt.sent_messages(run) == ["Go"]
    assert [step.kind for step in rt.timeline(run)] == ["message", "model", "approval"]
    assert [step.kind for step in rt.timeline(run, limit=2)] == ["message", "model"]

    events = list(rt.events(run, follow=False))
    assert list(rt.events(run, events[1].id, follow=False)) == events[2:]
    (reply,) = [each for each in events if isinstance(each, Replied)]
    (made,) = rt.reply_calls(run, reply.id)
    assert (made.name, rt.pending_calls(run)) == ("pay", {approval.id: made.id})
    assert rt.reply_calls(run, events[0].id) == rt.reply_calls(run, 10**6) == []

    assert rt.as_caller("ann").may_approve([approval]) == [False]
    assert rt.as_caller(Caller("boss", ["approver"])).may_approve([approval]) == [True]
    rt.approve(approval, by="boss")
    assert (rt.wait(run).has_ended, rt.get(run).json_output) == (True, "Done")
    last = rt.message_page(run.thread, limit=2)
    assert [(each.index, each.message.text) for each in last] == [(3, "Done"), (2, "Paid.")]
    assert [each.index for each in rt.message_page(run.thread, before=2)] == [1, 0]


def test_another_caller_finds_nothing(rt):
    run = rt.run(payer(), "Go", caller="ann")
    bob = rt.as_caller("bob")
    reads = {
        run.id: (bob.timeline, bob.diff, bob.pending_calls, lambda id: list(bob.events(id, follow=False))),
        run.thread: (bob.thread, bob.files, bob.message_page, lambda id: bob.read_file(id, "a.txt")),
        run.approvals[0].id: (bob.approval, bob.may_approve),
    }
    for id, methods in reads.items():
        for method in methods:
            with pytest.raises(NotFound):
                method(id)
    with pytest.raises(NotAllowed):
        bob.memory.scopes("ann")


def test_a_threads_files_and_its_last_change(runtime, tmp_path):
    (folder := tmp_path / "work").mkdir()
    rt = runtime(resources={Sandbox: lambda run: local(folder)})
    model = ScriptedModel([call("write_file", path="a.txt", content="one"), "Done"])
    run = rt.run(Agent("writer", model=model, tools=file_tools), "Go")
    assert [each.path for each in rt.files(run.thread)] == [each.target for each in rt.diff(run)] == ["a.txt"]
    assert rt.read_file(run.thread, "a.txt") == b"one"
    assert (rt.last_changed("undo"), rt.last_changed("redo")) == (run.id, None)
    rt.undo(run)
    assert (rt.last_changed("undo"), rt.last_changed("redo"), rt.files(run.thread)) == (None, run.id, [])


def test_a_short_id_is_completed_unless_it_is_ambiguous(rt):
    for id in ("thread_abcd01", "thread_abcd02", "ticket-42"):
        rt.create_thread(id=id)
    assert (rt.complete_id("thread", "abcd01"), rt.complete_id("thread", "ticket-4")) == ("thread_abcd01", "ticket-4")
    with pytest.raises(InvalidInput, match="could be"):
        rt.complete_id("thread", "abcd")
    with pytest.raises(InvalidInput, match="kind"):
        rt.complete_id("threads; DROP TABLE runs", "abcd")


def test_added_spend_counts_in_usage_and_towards_the_limits(runtime):
    rt = runtime(limits=[SpendLimit(usd=5, per="caller", window="total")])
    rt.add_usage(agent="old", model="m", caller="ann", at=datetime(2024, 3, 1, 12, tzinfo=UTC), usd=1.5, steps=2)
    assert rt.usage().by_day["2024-03-01"].steps == 2
    assert [rt.as_caller(name).limits()[0].spent_usd for name in ("ann", "bob")] == [1.5, 0]
    for wrong in ({"usd": -1}, {"usd": float("nan")}, {"steps": 1.5}, {"at": date(9999, 1, 1)}, {"at": date(1, 1, 2)}):
        with pytest.raises(InvalidInput):
            rt.add_usage(agent="old", model="m", **wrong)


def test_a_runtime_is_made_from_changed_options_which_are_fixed_once_it_is_open(rt):
    with Runtime.from_options(rt.options.replace(drive="none")) as idle:
        assert (idle.options.drive, idle.options.location) == ("none", rt.options.location)
        assert idle.start(payer(), "Go").status == "queued"
        with pytest.raises(RuntimeUnavailable, match="options are fixed"):
            idle.configure(rt.options)
    with pytest.raises(DefinitionError, match="drive"):
        rt.options.replace(drive="some")


def test_wait_closed_returns_only_once_the_runtime_is_closed(store):
    with Runtime(store) as rt:
        waiting = rt.submit(rt.asynchronous.wait_closed)
        assert rt.status().worker and not waiting.done()
        rt.submit(rt.asynchronous.close).result(60)
        assert concurrent.futures.wait([waiting], 60).done and waiting.result() is None
