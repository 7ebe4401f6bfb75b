import asyncio
import itertools

import pytest

from backstay import ModelError, NotFound, ToolContext, events, tool
from backstay.testing import ScriptedModel, Turn, call
from tests.engine.stage import Hold, parrot, scripted

WORDS = " ".join(f"word{n}" for n in range(30))
look = tool(name="look", description="Look.", effect="read")(lambda: "start " + "x " * 50_000 + "end")


def entries(stream):
    return [event for event in stream if event.id is not None]


def shown(stream, kind=events.TextDelta):
    """What a client that obeys `Reset` has on its screen."""
    attempts = {}
    for event in stream:
        if isinstance(event, kind):
            attempts[event.attempt] = attempts.get(event.attempt, "") + event.text
        elif isinstance(event, events.Reset):
            attempts.pop(event.attempt, None)
    return "".join(attempts.values())


@pytest.fixture
def agent():
    first = Turn("Looking. ", [call(look), call("missing")], reasoning="Let me see.", delay=0.005)
    return scripted(first, Turn(WORDS, delay=0.005), tools=[look])


def test_events_tell_a_run_in_order_with_text_and_reasoning_apart(rt, agent):
    stream = list(rt.events(rt.start(agent, "Go")))
    assert [event.type for event in entries(stream) if event.type != "note"] == [
        *("message_sent", "run_started", "attempt_started", "replied", "call_started", "call_finished"),
        *("call_failed", "attempt_started", "replied", "run_ended"),
    ]
    assert (shown(stream), shown(stream, events.ReasoningDelta)) == (f"Looking. {WORDS}", "Let me see.")
    assert (stream[-1].status, stream[-1].output) == ("completed", WORDS)
    result = next(event.result for event in stream if isinstance(event, events.CallFinished))
    assert result.startswith("start") and result.endswith("end") and len(result) < 10_000


def test_every_follower_sees_the_same_entries_and_text(rt, runtime, agent):
    other = runtime()
    run = rt.start(agent, "Go")
    remote, replayed = list(other.events(run.id)), list(rt.events(run))
    assert (entries(remote), shown(remote)) == (entries(replayed), shown(replayed))
    for n, event in enumerate(entries(replayed), 1):
        assert entries(rt.events(run, after=event.id)) == entries(replayed)[n:]


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_follower_that_rejoins_mid_reply_misses_and_repeats_nothing(rt, runtime, where):
    follower = rt if where == "here" else runtime()
    run = rt.start(scripted(Turn(WORDS * 100, delay=0.005)), "Go")
    before = list(itertools.takewhile(lambda event: "word5" not in getattr(event, "text", ""), follower.events(run)))
    rejoined = follower.events(run, after=entries(before)[-1].id)
    stream = [*before, next(rejoined)]
    assert rt.get(run).status == "running"
    rt.cancel(run)
    stream += rejoined
    assert shown(stream) == rt.messages(run.thread)[-1].text
    assert entries(stream) == entries(rt.events(run))


def test_the_text_of_a_failed_attempt_is_withdrawn(rt):
    seen = []

    class Flaky(ScriptedModel):
        async def ask(self, request, on_delta):
            if seen:
                return await super().ask(request, on_delta)
            on_delta("text", "A false start. ")
            while not seen:
                await asyncio.sleep(0.005)
            raise ModelError("Cut", retryable=True, retry_after=0)

    stream = []
    for event in rt.events(rt.start(parrot(), "Go", model=Flaky(["Whole"]))):
        stream.append(event)
        seen += [event] if event.type == "text_delta" else []
    assert (seen[0].text[:7], shown(stream)) == ("A false", "Whole")


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_each_report_of_progress_is_one_event(rt, runtime, where):
    hold, reports = Hold("sync"), []

    def work(ctx: ToolContext):
        """Work."""
        ctx.progress("downloading")
        ctx.progress("50%")
        hold.tool(ctx)

    for event in (rt if where == "here" else runtime()).events(
        rt.start(scripted(call(work), "Done", tools=[work]), "Go")
    ):
        if isinstance(event, events.Progress):
            reports.append(event.text)
            if event.text == "50%":  # a report is lost if its call ends before it is shared
                hold.release()
    assert reports == ["downloading", "50%"]


def test_events_end_when_the_run_waits_and_go_on_from_there(rt):
    gated = tool(name="gated", description="Write.", approval=True)(lambda: None)
    run = rt.start(scripted(call(gated), "Done", tools=[gated]), "Go")
    *_, asked, waiting = rt.events(run)
    assert (asked.type, waiting.type) == ("approval_asked", "run_waiting")
    rt.approve(asked.approval, by="ops")
    decided, *_, ended = rt.events(run, after=waiting.id)
    assert (decided.by, ended.output) == ("ops", "Done")


def test_events_hold_nothing_of_the_other_runs_of_the_thread(runtime):
    front = runtime(drive="none")
    runs = [front.start(parrot(), prompt, thread="chat") for prompt in "abc"]
    runtime(agents=[parrot()])
    stream = list(front.events(runs[1]))
    assert ({event.run for event in stream}, shown(stream)) == ({runs[1].id}, "b")


def test_following_an_unknown_run_is_an_error(rt):
    with pytest.raises(NotFound):
        next(rt.events("missing"))
