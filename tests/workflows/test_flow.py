"""What a workflow's function can ask of its flow, and what it gets back."""

import asyncio
import contextlib
import itertools
import random
import sys
import threading
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, SecretStr

from backstay import (
    Agent,
    AsyncRuntime,
    Budget,
    CallFailed,
    Deferred,
    DefinitionError,
    Flow,
    InvalidInput,
    Rule,
    Rules,
    ToolContext,
    ToolError,
    sleep,
    tool,
    workflow,
)
from backstay.testing import ScriptedModel, call
from backstay.workflows import execution
from tests.waiting import until


class Row(BaseModel):
    name: str
    due: date


@tool(effect="read")
async def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def echo(name="echo", **settings):
    return Agent(name, model=ScriptedModel(lambda request: f"<{request.messages[0].text}>"), **settings)


def test_a_pipeline_with_every_kind_of_await_survives_restarts(runtime, either_store):
    written = []
    extractor = Agent("extractor", model=ScriptedModel([{"value": ["a", "b", "c"]}]), output=list[str])
    enricher = Agent(
        "enricher",
        model=ScriptedModel(lambda request: {"name": request.messages[0].text.upper(), "due": "2030-01-02"}),
        output=Row,
    )

    @tool(approval=True)
    def write_rows(rows: list[Row]) -> int:
        """Write rows."""
        written.append(rows)
        return len(rows)

    @workflow
    async def ingest(flow: Flow, document: str) -> tuple[int, Row]:
        rows = await flow.map(enricher, await flow.run(extractor, document), concurrency=2)
        assert await flow.ask(f"Import {len(rows)} rows?", choices=["yes", "no"]) == "yes"
        count = await flow.call(write_rows, rows=rows)
        await flow.sleep(timedelta(0))
        return count, await flow.wait_for("receipt", type=Row)

    def restarted(old):
        old.close()
        return runtime(ingest, store=either_store)

    rt = runtime(ingest, store=either_store)
    run = rt.run(ingest, "a b c")
    assert run.approvals[0].arguments["question"] == "Import 3 rows?"
    rt = restarted(rt)
    rt.answer(run.approvals[0], "yes", by="ann")
    (approval,) = rt.wait(run).approvals
    rt = restarted(rt)
    rt.approve(approval, by="ann")
    until(lambda: [each for each in rt.get(run).waits if each.key == "receipt"])
    with pytest.raises(InvalidInput, match="due"):
        rt.resolve("receipt", {"name": "r"})
    assert rt.resolve("receipt", {"name": "r", "due": "2031-01-01"}) == "delivered"

    done = rt.wait(run)
    assert done.output == (3, Row(name="r", due=date(2031, 1, 1)))
    assert written == [[Row(name=name, due=date(2030, 1, 2)) for name in "ABC"]]
    assert done.usage.steps == 4
    assert [message.role for message in rt.messages(run.thread)] == ["user", "assistant"]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (str, '"quoted"'),
        (str, ""),
        (str | None, None),
        (str | None, "null"),
        (str | None, ""),
        (int | str, "5"),
        (int | str, 5),
        (None, None),
        (date, date(2030, 1, 2)),
        (set[int], {1, 2}),
        (list[Row], [Row(name="a", due=date(2030, 1, 2))]),
        (..., "123"),
        (..., {"a": [1]}),
    ],
)
def test_a_result_is_the_value_that_the_tool_returned_both_live_and_replayed(rt, hint, value):
    def give():
        """Give the value."""
        return value

    give.__annotations__ = {} if hint is ... else {"return": hint}
    give, got = tool(give), []

    @workflow
    async def take(flow: Flow) -> None:
        got.append(await flow.call(give))
        await flow.ask("Go on?")

    run = rt.run(take, None)
    rt.answer(run.approvals[0], "yes", by="ann")
    assert rt.wait(run).output is None
    assert len(got) > 1 and all(each == value and type(each) is type(value) for each in got)


def test_a_sleep_keeps_its_name_when_the_module_imports_the_ready_tool(rt):
    @workflow
    async def nap(flow: Flow) -> None:
        await flow.sleep(3600)

    assert sleep not in nap.tools
    assert [each.tool for each in rt.run(nap, None).waits] == ["sleep"]


@pytest.mark.parametrize("data", [b"\xff\x00'", b"b'text'"])
def test_bytes_come_back_as_they_were_returned(rt, data):
    @tool(effect="read")
    def download() -> bytes:
        """Download."""
        return data

    @workflow
    async def fetch(flow: Flow) -> str:
        return (await flow.call(download)).hex()

    assert rt.run(fetch, None).output == data.hex()


def test_a_secret_result_does_not_come_back_as_asterisks(rt):
    @tool(effect="read")
    def password() -> SecretStr:
        """Look it up."""
        return SecretStr("swordfish")

    @workflow
    async def sign_in(flow: Flow) -> str:
        return (await flow.call(password)).get_secret_value()

    run = rt.run(sign_in, None)
    assert run.status == "failed" and "cannot hold a secret" in run.message


def test_lazy_and_deferred_results_have_their_types(rt):
    @tool(effect="read")
    def days() -> Iterator[date]:
        """List days."""
        return iter([date(2030, 1, 2)])

    @tool
    def order() -> Deferred[str | int]:
        """Order."""
        return Deferred("order")

    @workflow
    async def both(flow: Flow) -> bool:
        return await flow.call(days) == [date(2030, 1, 2)] and await flow.call(order) == "7"

    assert rt.resolve("order", "7") == "kept"
    assert rt.run(both, None).output is True


def test_input_is_checked_before_anything_is_stored(rt):
    @workflow
    async def year(flow: Flow, row: Row) -> int:
        return row.due.year

    for given in (Row(name="a", due=date(2030, 1, 2)), {"name": "a", "due": "2030-01-02"}):
        assert rt.run(year, given).output == 2030
    assert rt.run(year, '{"name": "a", "due": "2030-01-02"}').output == 2030
    assert [run.output for run in rt.map(year, [{"name": "a", "due": f"203{n}-01-02"} for n in (1, 2)])] == [2031, 2032]
    stored = len(rt.runs())
    for bad, why in [({"name": "a"}, "due"), ("hello", "object"), (object(), "serialize"), (SecretStr("x"), "secret")]:
        with pytest.raises(InvalidInput, match=why):
            rt.run(year, bad)
    with pytest.raises(InvalidInput, match="no model"):
        rt.run(year, given, model=ScriptedModel([]))
    assert len(rt.runs()) == stored


@pytest.mark.parametrize("outcome", ["failed", "denied", "interrupted"])
def test_a_call_that_did_not_succeed_raises_the_same_when_replayed_and_is_not_retried(runtime, outcome):
    ran, caught = [], []

    @tool
    def pay() -> str:
        """Pay."""
        ran.append(1)
        raise ToolError("No funds.") if outcome == "failed" else OSError("reset")

    @workflow
    async def checkout(flow: Flow) -> None:
        try:
            await flow.call(pay)
        except CallFailed as error:
            caught.append((error.tool, error.outcome, error.result))
            raise

    rt = runtime(policy=Rules(Rule("deny", tool="pay"), default="allow") if outcome == "denied" else None)
    run = rt.run(checkout, None)
    assert (run.status, run.reason) == ("failed", "call_failed") and f"pay ({outcome})" in run.message
    assert rt.resume(run).reason == "call_failed"
    assert len(caught) > 1 and len(set(caught)) == 1 and caught[0][1] == outcome
    assert len(ran) == (outcome != "denied") and len(run.interrupted) == (outcome == "interrupted")


def test_calling_an_interrupted_write_again_asks_a_person(rt):
    @tool
    def pay() -> str:
        """Pay."""
        raise OSError("reset")

    @workflow
    async def stubborn(flow: Flow) -> None:
        for _ in range(2):
            await asyncio.gather(flow.call(pay), return_exceptions=True)

    assert [each.kind for each in rt.run(stubborn, None).approvals] == ["repeat"]


def test_the_same_write_may_be_made_many_times(rt):
    beats = []

    @tool
    async def beat() -> None:
        """Beat."""
        beats.append(1)

    @workflow
    async def drum(flow: Flow) -> None:
        for _ in range(60):
            await flow.call(beat)

    run = rt.run(drum, None)
    assert (run.status, run.usage.tool_calls, len(beats)) == ("completed", 60, 60)


def test_results_are_replayed_in_the_order_of_their_commits(rt):
    gates, orders = {name: threading.Event() for name in "abc"}, []

    @tool
    def work(ctx: ToolContext, name: str) -> str:
        """Work."""
        assert gates[name].wait(60)
        ctx.record(target=name, before=None)  # This makes the driver drop its draft.
        return name

    @workflow
    async def race(flow: Flow) -> list[str]:
        order = []
        orders.append(order)

        async def one(name):
            order.append(await flow.call(work, name=name))
            await flow.call(double, n=len(order))

        await asyncio.gather(*map(one, "abc"))
        await flow.ask("Go on?")
        return order

    run = rt.start(race, None)
    for name in "cab":
        gates[name].set()
        until(lambda name=name: orders and name in orders[0])
    approval = rt.wait(run).approvals[0]
    assert len(orders) == 1
    rt.answer(approval, "yes", by="ann")
    assert rt.wait(run).output == list("cab")


def test_map_overlaps_writes_up_to_its_concurrency(rt):
    together, active, most = threading.Barrier(3), set(), []

    @tool
    def save(n: int) -> int:
        """Save."""
        active.add(n)
        together.wait(60)
        most.append(len(active))
        together.wait(60)
        active.discard(n)
        return -n

    @workflow
    async def batch(flow: Flow) -> list[int]:
        return await flow.map(save, range(9), concurrency=3)

    assert rt.run(batch, None).output == [-n for n in range(9)] and max(most) == 3


def test_map_begins_no_more_items_once_one_has_failed(rt):
    begun = []

    @tool
    async def save(n: int) -> None:
        """Save."""
        begun.append(n)
        if n == 2:
            raise ToolError("No.")

    @workflow
    async def batch(flow: Flow) -> None:
        await flow.map(lambda n: flow.call(save, n=n), range(50), concurrency=1)

    assert rt.run(batch, None).reason == "call_failed" and begun == [0, 1, 2]


def test_more_calls_than_may_be_open_wait_their_turn(rt):
    @workflow
    async def wide(flow: Flow) -> int:
        return sum(await asyncio.gather(*(flow.call(double, n=n) for n in range(300))))

    assert rt.run(wide, None).output == 299 * 300


def test_one_decision_lets_its_call_go_on_while_another_waits(rt):
    sent = []

    @tool(approval=True)
    def send(to: str) -> None:
        """Send."""
        sent.append(to)

    @workflow
    async def both(flow: Flow) -> None:
        await flow.map(send, ["ann", "bob"])

    run = rt.run(both, None)
    (second,) = (each for each in run.approvals if each.arguments["to"] == "bob")
    rt.approve(second, by="ann", args={"to": "eve"})
    assert len(rt.wait(run).approvals) == 1 and sent == ["eve"]
    assert rt.cancel(run).status == "cancelled" and sent == ["eve"] and rt.approvals() == []


def test_a_call_that_is_no_longer_awaited_is_withdrawn(rt):
    @tool(approval=True)
    def send() -> None:
        """Send."""
        raise AssertionError

    @workflow
    async def race(flow: Flow) -> str:
        sending = asyncio.create_task(flow.call(send))
        await flow.wait_for("never mind")
        sending.cancel()
        asyncio.create_task(flow.sleep(timedelta(days=1)))  # noqa: RUF006
        return await flow.ask("Anything else?")

    run = rt.run(race, None)
    rt.resolve("never mind", None)
    (question,) = rt.wait(run).approvals
    rt.answer(question, "no", by="ann")
    done = rt.wait(run)
    assert done.output == "no" and done.waits == () and rt.approvals(run)[0].status == "withdrawn"


def test_now_is_journalled_and_waits_end_at_their_time(rt):
    seen = []

    @workflow
    async def timed(flow: Flow) -> str:
        seen.append(flow.now())
        await flow.sleep(seen[-1] - timedelta(days=1))
        try:
            return await flow.wait_for("late", timeout=0)
        except CallFailed as error:
            await flow.ask("Go on?")
            return error.outcome

    run = rt.start(timed, None)
    rt.answer(until(rt.approvals)[0], "yes", by="ann")
    assert rt.wait(run).output == "failed"
    assert len(seen) > 1 and len(set(seen)) == 1 and run.created_at <= seen[0] <= datetime.now(UTC) + timedelta(1)


def test_a_kept_result_of_the_wrong_type_leaves_the_wait_open(rt):
    @workflow
    async def count(flow: Flow) -> int:
        return await flow.wait_for("count", type=int)

    rt.resolve("count", "many")
    run = rt.run(count, None)
    assert rt.resolve("count", 3) == "delivered" and rt.wait(run).output == 3


def test_one_budget_covers_the_tree_and_a_larger_one_finishes_it(runtime, either_store):
    writer, sent = echo(), []

    @tool(cost=1)
    def send(text: str) -> None:
        """Send."""
        sent.append(text)

    @workflow
    async def campaign(flow: Flow, names: list[str]) -> None:
        texts = await flow.map(writer, names, concurrency=3)
        await flow.map(send, texts, concurrency=1)

    rt = runtime(campaign, store=either_store)
    run = rt.run(campaign, list("abcdef"), budget=Budget(steps=4, tool_calls=8))
    assert (run.status, run.reason, run.usage.steps) == ("stopped", "steps", 4)
    run = rt.resume(run, budget=Budget(steps=6))
    assert (run.reason, sent) == ("tool_calls", ["<a>", "<b>"])
    run = rt.resume(run, budget=Budget(tool_calls=12))
    assert (run.status, run.usage.steps) == ("completed", 6) and sent == [f"<{name}>" for name in "abcdef"]


def test_each_agent_has_its_own_default_of_steps(rt):
    brief = echo()
    endless = Agent("endless", model=ScriptedModel(lambda _: call(double, n=1)), tools=[double])

    @workflow
    async def many(flow: Flow) -> None:
        await flow.map(brief, range(52))
        await flow.run(endless, "Go.")

    run = rt.run(many, None)
    assert (run.reason, run.usage.steps) == ("call_failed", 102) and "50 steps" in run.message


def test_a_resume_after_a_bug_reopens_what_was_waiting(rt):
    sent, broken = [], [True]

    @tool(approval=True)
    def send(to: str) -> None:
        """Send."""
        sent.append(to)

    @workflow
    async def inner(flow: Flow) -> None:
        await flow.call(send, to="bob")

    @workflow
    async def outer(flow: Flow) -> int:
        async def bug():
            await flow.wait_for("go")
            return 1 // (not broken)

        *_, paid = await asyncio.gather(flow.call(send, to="ann"), flow.run(inner), bug(), flow.wait_for("paid"))
        return paid

    run = rt.run(outer, None)
    rt.resolve("go", None)
    failed = rt.wait(run)
    assert (failed.status, failed.reason) == ("failed", "exception") and "ZeroDivisionError" in failed.message
    assert rt.approvals() == []
    rt.resolve("paid", 5)
    broken.clear()
    for approval in rt.resume(run).approvals:
        rt.approve(approval, by="ann")
    assert rt.wait(run).output == 5 and sorted(sent) == ["ann", "bob"]


def test_one_undo_takes_back_the_whole_tree_in_a_fresh_runtime(runtime):
    booked = []

    def make():
        @tool
        def book(what: str) -> str:
            """Book."""
            booked.append(what)
            return what

        @book.undo
        def _(result: str):
            booked.remove(result)

        clerk = Agent("clerk", model=ScriptedModel([call(book, what="hotel"), "Done."]), tools=[book])

        @workflow
        async def trip(flow: Flow) -> None:
            await flow.call(book, what="123")
            await flow.run(clerk, "Book a hotel.")

        return trip

    run = runtime().run(make(), None)
    assert booked == ["123", "hotel"]
    runtime(make()).undo(run)
    assert booked == []


def test_an_agent_runs_a_workflow_as_its_tool(rt):
    @workflow
    async def quadruple(flow: Flow, n: int) -> int:
        """Multiply by four."""
        await flow.ask("Sure?")
        return await flow.call(double, n=await flow.call(double, n=n))

    model = ScriptedModel([call(quadruple, task=3), lambda request: request.messages[-1].text])
    run = rt.run(Agent("boss", model=model, tools=[quadruple]), "Go.")
    rt.answer(run.approvals[0], "yes", by="ann")
    assert rt.wait(run).output == "12"
    (offered,) = model.requests[0].tools
    assert (offered.description, offered.schema["properties"]) == ("Multiply by four.", {"task": {"type": "integer"}})


def test_a_workflow_takes_no_messages_and_its_thread_goes_on(rt):
    @workflow(context=int)
    async def patient(flow: Flow[int]) -> str:
        return f"{await flow.ask('Well?')} {flow.info.context} {flow.info.caller.id}"

    run = rt.run(patient, None, context=7, caller="ann")
    with pytest.raises(InvalidInput, match="reads no messages"):
        rt.send(run, "Hello?")
    rt.answer(run.approvals[0], "Fine", by="ann")
    assert rt.wait(run).output == "Fine 7 ann"
    reader = Agent("reader", model=ScriptedModel(lambda request: request.messages[1].text))
    assert rt.run(reader, "What was it?", thread=run.thread, caller="ann").output == "Fine 7 ann"


def test_an_agent_that_overtakes_a_workflow_is_told_only_of_its_waiting_calls(rt):
    @workflow
    async def patient(flow: Flow, topic: str) -> str:
        await flow.call(double, n=1)
        return await flow.ask("Well?")

    model = ScriptedModel(lambda request: "Not yet.")
    run = rt.run(patient, "Refunds")
    assert rt.run(Agent("desk", model=model), "Any news?", thread=run.thread, if_busy="overtake").output == "Not yet."
    first, notice, last = (message.text for message in model.requests[0].messages)
    assert (first, last) == ("Refunds", "Any news?") and "ask_user" in notice and "double" not in notice
    rt.answer(run.approvals[0], "Fine", by="ann")
    assert rt.wait(run).output == "Fine"


def test_the_function_sees_the_context_that_the_run_began_with(rt):
    @tool
    def change(ctx: ToolContext, seen: int) -> None:
        """Change the context."""
        ctx.context["n"] += 1

    @workflow
    async def steady(flow: Flow) -> int:
        await flow.call(change, seen=flow.info.context["n"])
        await flow.ask("Go on?")
        return flow.info.context["n"]

    run = rt.run(steady, None, context={"n": 1})
    rt.answer(run.approvals[0], "yes", by="ann")
    done = rt.wait(run)
    assert (done.output, done.context) == (1, {"n": 2})


@pytest.mark.parametrize("seed", range(3))
def test_branches_whose_drafts_are_dropped_make_each_write_once(runtime, either_store, seed):
    """Each record makes the driver drop its draft, with the denials that the function has already been given."""
    written = []

    @tool
    async def write(ctx: ToolContext, number: int) -> int:
        """Write."""
        for _ in range(number % 3):
            await ctx.record(target=str(number))
        written.append(number)
        return number

    @tool
    def forbidden(number: int) -> int:
        """Never run."""

    @workflow
    async def tangle(flow: Flow) -> list[int]:
        dice, numbers, got = random.Random(seed), itertools.count(), []

        async def branch(_):
            for _ in range(6):
                with contextlib.suppress(CallFailed):
                    got.append(await flow.call(dice.choice([write, forbidden]), number=next(numbers)))
                flow.now()

        await flow.map(branch, range(5))
        await flow.ask(str(got))
        return got

    rt = runtime(store=either_store, policy=Rules(Rule("deny", tool="forbidden"), default="allow"))
    run = rt.run(tangle, None)
    rt.answer(run.approvals[0], "yes", by="ann")
    got = rt.wait(run).output
    assert str(got) == run.approvals[0].arguments["question"] and sorted(got) == sorted(written) != []


async def _spin():
    while True:
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    "other",
    [
        lambda: asyncio.sleep(1),
        lambda: asyncio.to_thread(print),
        lambda: asyncio.Event().wait(),
        lambda: asyncio.wait_for(asyncio.Future(), 1),
        _spin,
    ],
)
def test_awaiting_anything_else_fails_the_run_and_says_what_to_do(rt, other, monkeypatch):
    monkeypatch.setattr("backstay.workflows.event_loop.MAX_CALLBACKS", 1000)

    @workflow
    async def careless(flow: Flow) -> None:
        await flow.call(double, n=1)
        await other()

    run = rt.run(careless, None)
    assert run.status == "failed" and "may await only its flow's methods" in run.message


async def test_the_hosts_loop_outlives_what_a_function_does(store):
    @workflow
    async def leaving(flow: Flow) -> None:
        sys.exit(3)

    @workflow
    async def nesting(flow: Flow) -> None:
        await rt.runs()

    async with AsyncRuntime(store) as rt:
        assert "SystemExit" in (await rt.run(leaving, None)).message
        assert "another event loop" in (await rt.run(nesting, None)).message


def test_a_finally_block_does_not_act_when_the_run_only_waits(rt):
    released = []

    @tool
    def release() -> None:
        """Release."""
        released.append(1)

    @workflow
    async def careful(flow: Flow) -> None:
        try:
            await flow.ask("Go on?")
        finally:
            await flow.call(release)

    run = rt.run(careful, None)
    assert released == []
    rt.answer(run.approvals[0], "yes", by="ann")
    assert rt.wait(run).status == "completed" and released == [1]


def test_mistakes_in_the_function_are_named_and_never_journalled(rt, monkeypatch):
    def failure(function):
        run = rt.run(workflow(name="mistaken")(function), None)
        return run.message, run.usage.tool_calls

    async def arguments(flow):
        await flow.call(double, m=1)

    async def stranger(flow):
        await flow.call(tool(name="made_inside", description="New.")(lambda: 1))

    async def output(flow) -> int:
        return "many"

    async def endless(flow):
        while True:
            await flow.call(double, n=1)

    monkeypatch.setattr(execution, "MAX_REQUESTS", 5)
    for function, why, calls in [
        (arguments, "arguments of double are invalid", 0),
        (stranger, "@workflow(tools=[...])", 0),
        (output, "does not fit its return type", 0),
        (endless, "at most 5 things", 5),
    ]:
        message, made = failure(function)
        assert why in message and made == calls


def test_a_function_that_cannot_be_a_workflow_is_refused(rt):
    async def two(flow, first, second): ...

    for function, why in [(lambda flow: 1, "async"), (two, "at most one input")]:
        with pytest.raises(DefinitionError, match=why):
            workflow(name="wrong")(function)

    @workflow
    async def circle(flow: Flow) -> None:
        await flow.run(boss, "Go.")

    boss = echo("boss", tools=[circle])
    with pytest.raises(DefinitionError, match="runs itself"):
        rt.run(circle, None)


def test_tools_are_found_through_helpers_objects_and_collections():
    first, second, third, fourth = (tool(name=name)(double) for name in ("first", "second", "third", "fourth"))
    shop, by_kind = SimpleNamespace(refund=first, unused=double), {"a": second}

    async def helper(flow):
        await flow.call(third, n=1)

    class Steps:
        own = fourth

        async def step(self, flow):
            await flow.call(self.own, n=1)

    steps = Steps()

    @workflow
    async def indirect(flow: Flow) -> None:
        await asyncio.gather(flow.call(shop.refund), flow.call(by_kind["a"]), helper(flow), steps.step(flow))

    assert set(indirect.tools_by_name) == {"first", "second", "third", "fourth", "ask_user", "sleep", "wait_for"}


def test_replace_puts_a_stand_in_in_place_of_a_tool(rt):
    @workflow
    async def twice(flow: Flow, n: int) -> int:
        return await flow.call(double, n=n)

    def negate(n: int) -> int:
        """Negate."""
        return -n

    assert rt.run(twice.replace(tools=[tool(name="double")(negate)]), 2).output == -2
    assert rt.run(twice, 2).output == 4


def test_a_question_with_choices_takes_only_one_of_them(runtime):
    @workflow
    async def review(flow: Flow) -> str:
        return await flow.ask("Import?", choices=["yes", "no"])

    rt = runtime(review)
    run = rt.run(review, "")
    for unclear in ("nope", "", False, {"answer": "no"}):
        with pytest.raises(InvalidInput, match="one of 'yes', 'no'"):
            rt.answer(run.approvals[0], unclear, by="ann")
    rt.answer(run.approvals[0], " No ", by="ann")
    assert rt.wait(run).output == "no"
