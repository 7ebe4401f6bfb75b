import asyncio
import sqlite3
import threading

import msgspec
import pytest
from pydantic import BaseModel

from backstay import (
    Agent,
    Budget,
    Caller,
    DefinitionError,
    Happened,
    Price,
    SpendLimit,
    ToolContext,
    Use,
    ask_user,
    tool,
)
from backstay.core.toolset import OpenToolset, Toolset
from backstay.guard.gate import PermissionGate
from backstay.loop.protocols import Allowed
from backstay.testing import ScriptedModel, call, crash_test


def mailer(sent, *, is_async=False, **settings):
    def send(to: str) -> str:
        """Send a mail."""
        sent.append(to)
        return "sent"

    async def send_async(to: str) -> str:
        """Send a mail."""
        await asyncio.sleep(0)
        return send(to)

    return tool(name="send", **settings)(send_async if is_async else send)


def sender(send, name="sender", **settings):
    return Agent(name, model=ScriptedModel([call("send", to="ann"), "Done."]), tools=[send], **settings)


def insistent(request):
    """Asks again for a call that it was told was interrupted."""
    last = request.messages[-1]
    return call("send", to="ann") if last.role == "user" or last.outcome == "interrupted" else "Done."


@pytest.mark.long
@pytest.mark.parametrize("is_async", [False, True])
def test_a_write_is_cut_on_each_side_of_every_commit_and_of_its_effect(is_async):
    sent, worlds = [], []
    agent = sender(mailer(sent, is_async=is_async))
    runs = crash_test(agent, "Go", reset=sent.clear, check=lambda run: worlds.append((run, len(sent))))
    seen = {cut: (len(run.interrupted), next(n for each, n in worlds if each is run)) for cut, run in runs.items()}
    assert seen["with no cut"] == (0, 1)
    assert seen["in send, before its effect (call c00000001)"] == (1, 0)
    assert seen["in send, after its effect (call c00000001)"] == (1, 1)
    assert seen["in send, raised after its effect (call c00000001)"] == (1, 1)
    assert {f"{side} commit {n}" for side in ("before", "after") for n in range(1, 5)} <= seen.keys()
    assert set(seen.values()) == {(0, 1), (1, 0), (1, 1)}
    assert {run.output for run in runs.values()} == {"Done."}


@pytest.mark.long
async def test_it_works_inside_a_running_loop_with_async_callbacks():
    sent = []

    async def reset():
        sent.clear()

    async def check(run):
        assert len(sent) < 2

    with pytest.raises(AssertionError, match="assert 2 < 2"):
        crash_test(sender(mailer(sent, effect="idempotent")), "Go", reset=reset, check=check)


@pytest.mark.long
def test_a_tool_wrongly_declared_idempotent_fails_with_a_report():
    sent = []
    with pytest.raises(AssertionError) as failure:
        crash_test(sender(mailer(sent, effect="idempotent")), "Go", reset=sent.clear, check=lambda _: sent == ["ann"])
    report = str(failure.value)
    assert report.startswith("Agent 'sender' failed its crash test in ")
    assert "Your check returned False.\n  - cut in send, after its effect (call c00000001)" in report
    assert "before its effect" not in report


@pytest.mark.long
@pytest.mark.parametrize(
    ("lie", "found"), [(False, r'send\({"to":"ann"}\) ran 2 times'), (True, "reported as done, and never ran")]
)
def test_a_reconcile_that_lies_is_caught_without_a_check(lie, found):
    send = mailer([])
    send.reconcile(lambda: lie)
    with pytest.raises(AssertionError, match=found):
        crash_test(sender(send), "Go")


@pytest.mark.long
def test_a_truthful_reconcile_makes_the_write_happen_exactly_once():
    sent = []
    send = mailer(sent)
    send.reconcile(lambda to: Happened("sent") if to in sent else False)
    crash_test(sender(send), "Go", reset=sent.clear, check=lambda run: sent == ["ann"] and not run.interrupted)


@pytest.mark.long
@pytest.mark.parametrize("on_interrupt", ["report", "ask"])
def test_the_default_decider_lets_an_interrupted_write_run_again_only_if_it_did_not_happen(on_interrupt):
    sent = []
    agent = Agent("sender", model=ScriptedModel(insistent), tools=[mailer(sent, on_interrupt=on_interrupt)])
    crash_test(agent, "Go", reset=sent.clear, check=lambda _: sent == ["ann"])


@pytest.mark.long
def test_it_passes_through_approvals_questions_subagents_resources_and_a_policy(tmp_path):
    class Answer(BaseModel):
        paid: int

    def connect(_=None):
        db = sqlite3.connect(tmp_path / "shop.db", isolation_level=None)
        db.executescript("PRAGMA synchronous=OFF; CREATE TABLE IF NOT EXISTS paid (key PRIMARY KEY, cents)")
        return db

    def provide(run):
        yield (db := connect())
        db.close()

    @tool(effect="read")
    async def look(ctx: ToolContext, what: str) -> str:
        """Look something up."""
        return f"{what} of {ctx.caller.tenant} in {ctx.context['shop']}"

    @tool(approval=True)
    def pay(ctx: ToolContext, cents: int, db: Use[sqlite3.Connection]) -> None:
        """Pay."""
        db.execute("INSERT INTO paid VALUES (?, ?)", (ctx.idempotency_key, cents))

    @pay.reconcile
    def was_paid(ctx: ToolContext, db: Use[sqlite3.Connection]):
        return bool(db.execute("SELECT 1 FROM paid WHERE key = ?", (ctx.idempotency_key,)).fetchone())

    clerk = Agent("clerk", model=ScriptedModel([[call(pay, cents=1), call(pay, cents=2)], "Paid."]), tools=[pay])
    script = [
        [call(look, what="a"), call(look, what="b")],
        call(ask_user, question="Pay?"),
        call("clerk", task="Pay."),
        {"paid": 1},
    ]
    boss = Agent("boss", model=ScriptedModel(script), tools=[look, ask_user, clerk], output=Answer)
    db, asked = connect(), set()

    def decide(approval):
        asked.add((approval.kind, approval.tool))
        return {1: {"cents": 10}, 2: False}.get(approval.arguments.get("cents"))

    def check(run):
        assert db.execute("SELECT cents FROM paid").fetchall() == [(10,)]
        assert run.output == Answer(paid=1)

    runs = crash_test(
        boss,
        "Go",
        reset=lambda: db.execute("DELETE FROM paid"),
        check=check,
        decide=decide,
        resources={sqlite3.Connection: provide},
        policy=lambda request: "ask" if request.tool == "clerk" else "allow",
        caller=Caller("ann", tenant="acme"),
        context={"shop": "Paris"},
    )
    assert asked == {("question", "ask_user"), ("call", "clerk"), ("call", "pay")}
    assert sum(cut.startswith(("in pay,", "in look,")) for cut in runs) == 7


@pytest.mark.long
@pytest.mark.parametrize("is_async", [False, True])
def test_nothing_of_the_cut_runtime_lands_while_the_world_is_looked_at(is_async):
    log, earlier = [], set(threading.enumerate())

    def provide(run):
        log.append("opened")
        try:
            yield "line"
        finally:
            log.append("closed")

    def dial(line: Use[str]) -> None:
        """Dial."""

    async def dial_async(line: Use[str]) -> None:
        """Dial."""

    def check(run):
        seen[id(run)] = log.copy()

    seen = {}
    agent = Agent("a", model=ScriptedModel([call("d"), "Done."]), tools=[tool(name="d")([dial, dial_async][is_async])])
    runs = crash_test(agent, "Go", reset=log.clear, check=check, resources={str: provide})
    killed = [run for cut, run in runs.items() if run.interrupted and "raised" not in cut]
    assert {tuple(seen[id(run)]) for run in killed} == {("opened",)}
    assert "backstay-crash-test" not in [thread.name for thread in set(threading.enumerate()) - earlier]


@pytest.mark.long
def test_a_resource_is_cleaned_up_before_the_world_is_reset_even_if_a_tool_still_has_it():
    held, left, ended = [], [], threading.Event()

    def lines():
        try:
            yield "line"
        finally:
            held.pop()

    def provide(run):
        held.append(lines())  # so the garbage collector cannot be what closes it
        return held[-1]

    @tool(effect="read", timeout=0.05)
    def dial(line: Use[str]) -> None:
        """Dial."""
        ended.wait()

    agent = Agent("a", model=ScriptedModel([call(dial), "Done."]), tools=[dial])
    try:
        crash_test(agent, "Go", reset=lambda: left.append(len(held)), resources={str: provide})
    finally:
        ended.set()
    assert len(left) > 2 and not any(left) and not held


def test_a_budget_holds_although_lost_attempts_are_charged_in_full():
    model = ScriptedModel([call("send", to="ann"), "Done."], price=Price(input=1, output=1000), max_output_tokens=1000)
    agent = Agent("sender", model=model, tools=[mailer([])], budget=Budget(usd=1.005))
    runs = crash_test(agent, "Go", limits=[SpendLimit(tokens=100_000)])
    assert {run.status for run in runs.values()} == {"completed", "stopped"}


def test_an_overspent_budget_is_reported():
    class Greedy(ScriptedModel):
        async def ask(self, request, on_delta):
            reply = await super().ask(request, on_delta)
            return msgspec.structs.replace(reply, tokens=type(reply.tokens)(10, 10, usd=2))

    with pytest.raises(AssertionError, match="overspent: usd is 2, and its Budget allows 1"):
        crash_test(Agent("a", model=Greedy(["Hi."])), "Go", budget=Budget(usd=1))


@pytest.mark.long
@pytest.mark.parametrize(("approval", "found"), [(True, "ran without its approval"), (False, "nobody was asked")])
def test_a_runtime_that_lets_every_call_through_is_caught(monkeypatch, approval, found):
    async def check(*_):
        return Allowed()

    monkeypatch.setattr(PermissionGate, "check", check)
    with pytest.raises(AssertionError, match=found):
        crash_test(Agent("sender", model=ScriptedModel(insistent), tools=[mailer([], approval=approval)]), "Go")


def test_a_run_that_never_ends_is_reported_as_lost():
    async def hang() -> None:
        """Never return."""
        await asyncio.Event().wait()

    with pytest.raises(AssertionError, match=r"The run is lost\. It neither ended"):
        crash_test(Agent("a", model=ScriptedModel([call(hang)]), tools=[hang]), "Go", timeout=0.5)


def test_an_agent_that_fails_with_no_cut_does_not_pass():
    with pytest.raises(AssertionError, match=r"even with no cut\.\n\nThe run failed .*script has 1 replies"):
        crash_test(Agent("a", model=ScriptedModel([call("send", to="ann")]), tools=[mailer([])]), "Go")


def test_a_forgotten_reset_is_pointed_out():
    sent = []
    with pytest.raises(AssertionError, match="give reset="):
        crash_test(sender(mailer(sent)), "Go", check=lambda _: len(sent) <= 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"check": True}, "check must be a function"),
        ({"decide": lambda _: "no"}, "Return True, False or a dict"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_misuse_is_refused(arguments, message):
    with pytest.raises(DefinitionError, match=message):
        crash_test(sender(mailer([], approval=True)), "Go", **arguments)


def test_by_default_nobody_approves_the_repeat_of_a_call_that_was_not_watched():
    sent = []

    class Server(Toolset):
        """As with an MCP server, its tools are not known before a run."""

        async def open(self, context):
            opened = OpenToolset()
            opened.tools = [mailer(sent)]
            return opened

    def insist(request):
        results = [message for message in request.messages if message.role == "tool"]
        return call("send", to="ann") if not results or results[-1].outcome == "interrupted" else "Done."

    agent = Agent("a", model=ScriptedModel(insist), tools=[Server()])
    runs = crash_test(agent, "Go", reset=sent.clear, check=lambda run: len(sent) <= 1)
    assert any(run.interrupted for run in runs.values())


@pytest.mark.long
@pytest.mark.parametrize("second", [30, 80], ids=["withdrawn", "asked twice"])
def test_messages_are_sent_while_a_run_waits(second):
    paid = []

    @tool(approval=True)
    def refund(dollars: int):
        """Refund."""
        paid.append(dollars)

    @refund.reconcile
    def was_paid(dollars: int):
        return dollars in paid

    withdrawal = [call("withdraw_pending_call", call="c00000001")] if second == 30 else []
    script = [call(refund, dollars=80), [*withdrawal, call(refund, dollars=second)], "Done", "Done"]
    trials = crash_test(
        Agent("support", model=ScriptedModel(script), tools=[refund]),
        "Refund me",
        while_waiting=[f"I want ${second}"],
        reset=paid.clear,
        check=lambda run: paid == [second] and run.output == "Done",
    )
    assert len(trials) > 20 and {run.id for run in trials.values()} == {"crash-test-2" if withdrawal else "crash-test"}
