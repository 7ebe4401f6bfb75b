"""Calls that are cut off: by a timeout, by a cancellation, or by their runtime going away."""

import asyncio
import contextlib

import pytest

from backstay import Happened, ThreadBusy, WaitTimeout, tool
from backstay.testing import call
from tests.engine.stage import Hold, cut_off, outcomes, results, scripted
from tests.waiting import until

KINDS = pytest.mark.parametrize("kind", ["sync", "async"])
EFFECTS = pytest.mark.parametrize(
    ("effect", "outcome"), [("read", "failed"), ("idempotent", "interrupted"), ("write", "interrupted")]
)


@KINDS
@EFFECTS
def test_a_timeout_fails_a_read_and_interrupts_anything_else(rt, kind, effect, outcome):
    hold = Hold(kind, effect=effect, timeout=0.05)
    run = rt.run(scripted(call("hold"), "Done", tools=[hold.tool]), "Go")
    (result,) = results(rt, run)
    hold.entered()
    hold.release()
    assert (run.output, result.outcome) == ("Done", outcome)
    assert "timed out after 0.05 s" in result.text
    assert [each.idempotency_key for each in run.interrupted] == ([] if effect == "read" else hold.keys)


@KINDS
@EFFECTS
def test_a_cancel_closes_the_running_call_and_never_starts_the_next(rt, kind, effect, outcome):
    hold, later = Hold(kind, effect=effect), tool(name="later", description="Write.")(lambda: None)
    run = rt.start(scripted([call("hold"), call(later)], tools=[hold.tool, later]), "Go")
    hold.entered()
    run = rt.cancel(run)
    assert (run.status, outcomes(rt, run)) == ("cancelled", [outcome, "not_started"])
    assert len(run.interrupted) == (effect != "read")
    hold.release()


def test_later_writes_wait_for_a_sync_write_that_timed_out_and_its_outcome_is_journalled(rt):
    hold, log = Hold("sync", timeout=0.05), []
    read = tool(name="read", description="Read.", effect="read")(lambda: log.append("read"))
    write = tool(name="write", description="Write.")(lambda: log.append("write"))
    agent = scripted(call("hold"), call(read), call(write), "Done", tools=[hold.tool, read, write])
    run = rt.start(agent, "Go")
    until(lambda: len(agent.model.requests) == 3)
    with pytest.raises(WaitTimeout):
        rt.wait(run, timeout=0.15)
    assert log == ["read"]
    hold.release()
    run = rt.wait(run)
    assert (log, [each.late_outcome for each in run.interrupted]) == (["read", "write"], ["ok"])
    assert "it succeeded: held" in agent.model.requests[-1].messages[-1].text


def test_a_straggler_holds_its_thread_past_the_end_of_its_run_even_against_another_runtime(runtime):
    hold, log = Hold("sync"), []
    write = tool(name="write", description="Write.")(lambda: log.append("write"))
    agent = scripted(call("hold"), call(write), "Done", tools=[hold.tool, write])
    one, other = runtime(drive="own"), runtime(drive="own")
    first = one.start(agent, "Go")
    hold.entered()
    assert one.cancel(first).interrupted[0].late_outcome is None
    with pytest.raises(ThreadBusy, match="still running"):
        other.delete(first.thread)
    second = other.start(agent, "Again", thread=first.thread)
    with pytest.raises(WaitTimeout):
        other.wait(second, timeout=0.15)
    assert log == []
    hold.release()
    assert other.wait(second, timeout=15).output == "Done"
    assert other.get(first).interrupted[0].late_outcome == "ok"


@pytest.mark.parametrize(
    ("same_call", "again", "status"),
    [
        (None, '{ "cents": 5, "order": 7 }', "waiting"),
        (None, {"order": 7, "cents": 6}, "completed"),
        (["order"], {"order": 7, "cents": 6}, "waiting"),
        (["order"], {"order": 8, "cents": 5}, "completed"),
    ],
)
def test_a_repeat_of_an_interrupted_call_waits_for_a_person_even_in_a_later_run(rt, same_call, again, status):
    hold, paid = Hold(), []

    @tool(same_call=same_call)
    async def refund(ctx, order: int, cents: int):
        """Refund."""
        paid.append(order)
        await hold.tool(ctx)

    agent = scripted(call(refund, order=7, cents=5), call(refund, again), "Done", tools=[refund])
    first = rt.start(agent, "Go")
    hold.entered()
    rt.cancel(first)
    hold.release()
    run = rt.run(agent, "Again", thread=first.thread)
    assert run.status == status
    assert ([each.kind for each in run.approvals], len(paid)) == ((["repeat"], 1) if status == "waiting" else ([], 2))


@pytest.mark.parametrize(
    ("stored", "current", "outcome", "attempts"),
    [
        ("read", "read", "ok", 2),
        ("idempotent", "idempotent", "ok", 2),
        ("write", "write", "interrupted", 1),
        ("write", "read", "interrupted", 1),
        ("idempotent", "write", "interrupted", 1),
        ("read", "write", "failed", 1),
    ],
)
def test_a_call_runs_again_only_if_its_stored_and_current_effects_allow_it(
    store, runtime, stored, current, outcome, attempts
):
    before, after = Hold("sync", effect=stored), Hold("sync", effect=current)
    run = cut_off(store, scripted(call("hold"), tools=[before.tool]), before)
    after.release()
    rt = runtime(agents=[scripted(call("hold"), "Done", tools=[after.tool])])
    assert (rt.wait(run, timeout=15).output, outcomes(rt, run)) == ("Done", [outcome])
    assert before.keys + after.keys == before.keys * attempts


@pytest.mark.parametrize(
    ("answer", "outcome", "text", "attempts"),
    [
        (Happened("receipt 9"), "ok", "receipt 9", 1),
        (True, "ok", "took effect", 1),
        (False, "ok", "held", 2),
        (None, "interrupted", "may or may not", 1),
        ("yes", "interrupted", "may or may not", 1),
        (OSError(), "interrupted", "may or may not", 1),
    ],
    ids=repr,
)
def test_reconcile_decides_what_became_of_a_write(store, runtime, answer, outcome, text, attempts):
    hold, asked = Hold("sync"), []

    @hold.tool.reconcile
    def check(ctx):
        asked.append(ctx.idempotency_key)
        if isinstance(answer, Exception):
            raise answer
        return answer

    agent = scripted(call("hold"), "Done", tools=[hold.tool])
    run = cut_off(store, agent, hold)
    rt = runtime(agents=[agent])
    (result,) = results(rt, rt.wait(run, timeout=15))
    assert (result.outcome, hold.keys) == (outcome, asked * attempts)
    assert text in result.text


def test_a_write_whose_tool_has_been_removed_is_interrupted(store, runtime):
    hold = Hold("sync")
    run = cut_off(store, scripted(call("hold"), tools=[hold.tool]), hold)
    run = runtime(agents=[scripted(call("hold"), "Done")]).wait(run, timeout=15)
    assert (run.output, [each.tool for each in run.interrupted]) == ("Done", ["hold"])


def test_an_async_write_that_ignores_its_cancellation_is_left_to_finish(rt):
    hold = Hold()

    @tool(timeout=0.05)
    async def stubborn(ctx):
        """Write."""
        with contextlib.suppress(asyncio.CancelledError):
            await hold.tool(ctx)
        return await hold.tool(ctx)

    run = rt.run(scripted(call(stubborn), "Done", tools=[stubborn]), "Go")
    assert outcomes(rt, run) == ["interrupted"]
    hold.release()
    until(lambda: rt.get(run).interrupted[0].late_outcome == "ok")
