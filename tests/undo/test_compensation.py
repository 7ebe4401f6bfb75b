import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from backstay import Runtime, RuntimeUnavailable, ToolContext, ToolError, UndoConflict, Use, tool
from backstay.testing import call
from tests.components import ROOT
from tests.engine.stage import parrot, scripted
from tests.waiting import until


def booking(cancel, seats=(1, 2, 3), **settings):
    @tool(**settings)
    def book(ctx: ToolContext, seat: int):
        """Book."""
        ctx.record(target=f"seat {seat}", before={"holder": None})
        return f"ticket {seat}"

    book.undo(cancel)
    return scripted(*(call(book, seat=seat) for seat in seats), "Done.", tools=[book])


def targets(items):
    return [each.target for each in items]


def test_an_undo_function_gets_the_call_its_record_its_result_and_the_runs_resources(runtime):
    seen = []

    async def cancel(ctx: ToolContext, desk: Use[str], seat: int, target: str, before, result: str):
        seen.append((ctx.caller.id, desk, seat, target, before, result))

    def desk(run):
        yield run.context["desk"]
        seen.append("closed")

    rt = runtime(resources={str: desk})
    run = rt.run(booking(cancel, [7]), "Go", caller="ann", context={"desk": "north"})
    assert targets(rt.undo(run, by="ops").reverted) == ["seat 7"] and not rt.undo(run).reverted
    assert seen[-2:] == [("ann", "north", 7, "seat 7", {"holder": None}, "ticket 7"), "closed"]
    assert "cannot be redone" in rt.redo(run).irreversible[0].reason


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_record_is_on_disk_before_the_effect_and_each_is_undone_newest_first(runtime, kind):
    rt, other, on_disk, undone = runtime(), runtime(), [], []

    def blocking(ctx: ToolContext):
        for n in range(2):
            ctx.record(target=f"t{n}", before=n)
            on_disk.append(other.actions(ctx.run_id)[0].targets)

    async def waiting(ctx: ToolContext):
        for n in range(2):
            await ctx.record(target=f"t{n}", before=n)
            on_disk.append(other.actions(ctx.run_id)[0].targets)

    act = tool(name="act", description="Act.")(blocking if kind == "sync" else waiting)
    act.undo(lambda before: undone.append(before))
    rt.undo(rt.run(scripted(call(act), "Done.", tools=[act]), "Go"))
    assert (on_disk, undone) == ([("t0",), ("t0", "t1")], [1, 0])


def test_a_call_that_recorded_nothing_is_undone_from_its_arguments_unless_that_needs_a_record(rt):
    undone = []
    plain, needy = (tool(name=name, description="Act.")(lambda target: None) for name in ("plain", "needy"))
    plain.undo(lambda target: undone.append(target))
    needy.undo(lambda before: undone.append("needy"))
    report = rt.undo(
        rt.run(scripted([call(plain, target="x"), call(needy, target="y")], "Ok.", tools=[plain, needy]), "Go")
    )
    assert (undone, targets(report.irreversible)) == (["x"], ["needy"])


def test_a_call_that_failed_is_compensated_only_when_its_target_is_forced_by_name(rt):
    undone = []

    @tool
    def book(ctx: ToolContext):
        """Book."""
        ctx.record(target="seat")
        raise ToolError("Sold out.")

    book.undo(lambda target: undone.append(target))
    run = rt.run(scripted(call(book), "Sorry.", tools=[book]), "Go")
    assert "not seen to succeed" in rt.undo(run, force=True).irreversible[0].reason and not undone
    rt.undo(run, force="seat")
    assert undone == ["seat"]


def test_an_undo_function_that_fails_stops_the_undo_and_is_tried_again_with_the_same_key(rt):
    tries = []

    def cancel(ctx: ToolContext, seat: int):
        tries.append((seat, ctx.idempotency_key))
        if len(tries) == 2:
            raise ToolError("closed for lunch")

    run = rt.run(booking(cancel), "Go")
    report = rt.undo(run)
    assert report.partial and targets(report.reverted) == ["seat 3"] and "lunch" in report.conflicts[0].reason
    assert targets(rt.undo(run).reverted) == ["seat 2", "seat 1"]
    assert [seat for seat, _ in tries] == [3, 2, 2, 1] and len(set(tries)) == len({key for _, key in tries}) == 3


@pytest.mark.parametrize("how", ["hangs", TimeoutError, KeyError, SystemExit])
def test_an_undo_function_that_may_have_had_its_effect_is_not_repeated(runtime, rt, how):
    tries = []

    async def cancel(seat: int):
        tries.append(seat)
        if len(tries) == 1 and how == "hangs":
            await asyncio.Event().wait()
        elif len(tries) == 1:
            raise how

    run = rt.run(booking(cancel, [1]), "Go")
    first = runtime(booking(cancel, [1], timeout=0.05)) if how == "hangs" else rt
    for each in (first, rt):
        report = each.undo(run.id, force=True)
        assert "may have happened" in report.irreversible[0].reason and not report.reverted and tries == [1]
    assert targets(rt.undo(run, force="seat 1").reverted) == ["seat 1"] and tries == [1, 1]


def test_a_runtime_that_lacks_the_tool_refuses_and_one_that_has_it_can(runtime):
    undone = []
    agent = booking(lambda seat: undone.append(seat))
    run = runtime().run(agent, "Go")
    with pytest.raises(UndoConflict, match="not loaded here"):
        runtime().undo(run.id, force=True)
    runtime(agents=[agent]).undo(run.id)
    assert undone == [3, 2, 1]


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("verb", ["undo", "rewind"])
def test_a_run_that_is_submitted_during_an_undo_waits_for_it(runtime, verb, elsewhere):
    entered, release, rt = threading.Event(), threading.Event(), runtime()
    run, listener = rt.run(booking(lambda: entered.set() or release.wait(30), [1]), "Go"), parrot()
    with ThreadPoolExecutor() as pool:
        undoing = pool.submit(getattr(rt, verb), run)
        assert entered.wait(30)
        later = (runtime(drive="own") if elsewhere else rt).start(listener, "Next", thread=run.thread)
        assert rt.get(later).status == "queued"
        release.set()
        assert targets(undoing.result().reverted) == ["seat 1"]
    assert rt.wait(later, timeout=30).status == "completed"
    said = [message.text for message in listener.model.requests[0].messages]
    assert said == ["Next"] if verb == "rewind" else "undid these changes of yours: seat 1" in said[-2]


def test_closing_lets_a_compensation_finish_and_the_next_opening_does_the_rest(runtime):
    entered, release, undone = threading.Event(), threading.Event(), []
    agent, rt = booking(lambda seat: (entered.set(), release.wait(30), undone.append(seat))), runtime()
    run = rt.run(agent, "Go")
    with ThreadPoolExecutor() as pool:
        undoing = pool.submit(rt.undo, run)
        assert entered.wait(30)
        closing = pool.submit(rt.close, 30)
        until(lambda: rt._async._opener._engine._grace)
        release.set()
        closing.result()
        with pytest.raises(RuntimeUnavailable):
            undoing.result()
    assert undone == [3]
    runtime(agents=[agent])
    until(lambda: undone == [3, 2, 1])


def logging_agent(folder, die_at=0):
    def cancel(seat: int):
        with Path(folder, "cancelled").open("a") as file:
            file.write(f"{seat}\n")
        if seat == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    return booking(cancel)


def doomed(folder, moment):
    """Rewind, and die inside the second compensation, or once the outcome of the first or the last is on disk."""
    from backstay.undo import executor

    def apply_outcome(action, *rest):
        if moment == f"after {action.changes[0].original.target}":
            os.kill(os.getpid(), signal.SIGKILL)
        real(action, *rest)

    real, executor.apply_outcome = executor.apply_outcome, apply_outcome
    Runtime(Path(folder, "agents.db"), agents=[logging_agent(folder, 2 * (moment == "inside"))]).rewind("trip")


@pytest.mark.long
@pytest.mark.parametrize(("moment", "then"), [("inside", "open"), ("after seat 3", "ask"), ("after seat 1", "open")])
def test_an_undo_that_is_killed_goes_on_and_repeats_no_compensation(runtime, tmp_path, moment, then):
    agent, looker = logging_agent(tmp_path), runtime(drive="own")
    run = looker.run(agent, "Go", run_id="trip")
    script = f"from {__name__} import doomed; doomed({str(tmp_path)!r}, {moment!r})"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    assert looker.messages(run.thread)
    runtime(agents=[agent]) if then == "open" else looker.rewind(run)
    until(lambda: not looker.messages(run.thread))
    assert (tmp_path / "cancelled").read_text().split() == ["3", "2", "1"]
    unknown = looker.undo(run).irreversible
    assert targets(unknown) == ["seat 2"] * (moment == "inside")
    looker.run(parrot(), "Next", thread=run.thread)
    told = "".join(each.text for each in looker.messages(run.thread)[-3:-2])
    assert ('book({"seat":2})' in told) == (moment == "inside")


def test_what_an_mcp_server_did_is_said_to_be_beyond_undo(runtime, tmp_path, monkeypatch):
    from backstay.integrations.mcp import McpServer  # slow, and the processes that are killed import this module
    from tests.integrations.mcp_peers import UNRULY

    monkeypatch.chdir(tmp_path)
    run = (rt := runtime()).run(scripted(call("s__echo"), "Done.", tools=[McpServer("s", command=UNRULY)]), "Go")
    assert [each.reason for each in rt.undo(run).irreversible] == ["The call cannot be undone."]
    assert runtime().undo(run.id).irreversible[0].reason.startswith("The call cannot be undone, unless")
