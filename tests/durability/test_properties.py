"""Seeded sequences of everything that can happen to a run, through the public API, with the guarantees checked."""

import asyncio
import contextlib
import itertools
import logging
import logging.handlers
import random
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from backstay import Agent, ApprovalClosed, Budget, ModelError, RunAlreadyEnded, ThreadBusy, ToolError, tool
from backstay.journal import entries as e
from backstay.testing import ScriptedModel, Turn, call
from backstay.testing.crash import journal
from backstay.testing.crash_audit import (
    Observations,
    audit_answer,
    audit_calls,
    audit_spend,
    call_of_approval,
    histories,
)
from backstay.testing.crash_runtime import CrashableRuntime, RuntimeCrashed

BUDGET = Budget(steps=8, tool_calls=6)
CALLS = ["read", "write", "again", "fail", "slow", "stuck", "unsure", "gated", "clerk", "unknown"]
MISHAPS = ["retry", "error", "empty", "cut"]
TURNS = [*MISHAPS * 12, *CALLS * 8, *map("+".join, itertools.product(CALLS, repeat=2)), "read+read+write+read"]
plans = st.integers(0, 2**32).map(lambda seed: " ".join(random.Random(seed).choices(TURNS, k=1 + seed % 4)))
picks = st.integers(0, 3)


@tool(effect="read")
async def read(item: str) -> None:
    """Read."""
    await asyncio.sleep(0.003)


def write(item: str) -> None:
    """Write."""
    time.sleep(0.002)


def fail(item: str) -> None:
    """Fail."""
    raise ToolError("No.")


async def slow(item: str) -> None:
    """Time out."""
    await asyncio.Event().wait()


def stuck(item: str) -> None:
    """Time out, and finish after all."""
    time.sleep(0.03)


TOOLS = [
    *(read, write, fail),
    tool(timeout=0.01)(slow),
    tool(timeout=0.01)(stuck),
    tool(name="unsure", timeout=0.01, on_interrupt="ask")(stuck),
    tool(name="again", effect="idempotent")(write),
    tool(name="gated", approval=True)(write),
]


class Machine(RuleBasedStateMachine):
    """What is drawn never depends on timing: a rule picks among whatever exists when it runs."""

    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.store = Path(self.stack.enter_context(tempfile.TemporaryDirectory())) / "agents.db"
        self.logged = logging.handlers.BufferingHandler(10**6)
        logging.getLogger("backstay").addHandler(self.logged)
        self.stack.callback(logging.getLogger("backstay").removeHandler, self.logged)
        clerk = Agent("clerk", model=ScriptedModel(self.reply), tools=TOOLS)
        self.agent = Agent("boss", model=ScriptedModel(self.reply), tools=[*TOOLS, clerk], budget=BUDGET)
        self.witness, self.numbers, self.seen = Observations(), itertools.count(), set()
        self.runs, self.threads, self.final, self.said, self.faults = [], {}, {}, {}, []
        self.fuse = -1
        self.open()

    def reply(self, request):
        """Follows the plan in the latest message, and asks again for a write that was interrupted."""
        owed = []
        for message in request.messages:
            if (owed.pop(0) if owed else None) != getattr(message, "call", None):
                self.faults.append(f"A call lacks its one result: {request.messages}")
            owed += [each.id for each in getattr(message, "calls", ())]
        self.faults += [f"{each} has no result." for each in owed]
        start = max(n for n, m in enumerate(request.messages) if m.role == "user" and m.text.startswith("#"))
        name, *plan = request.messages[start].text.split()
        since, last = request.messages[start:], request.messages[-1]
        if getattr(last, "outcome", "") == "interrupted" and last.tool in ("write", "stuck"):
            return call(last.tool, next(m for m in reversed(since) if m.role == "assistant").calls[-1].arguments)
        place = sum(message.role == "assistant" for message in since)
        if place >= len(plan):
            return Turn("It is all done.", delay=0.001)
        first = (name, place) not in self.seen
        self.seen.add((name, place))
        match plan[place]:
            case "retry" | "error" as mishap if first:
                return ModelError("Down.", retryable=mishap == "retry", retry_after=0.005)
            case "retry" | "error" | "empty":
                return ""
            case "cut":
                return Turn(calls=[call(write, item=name)], stop="length")
        items = [(each, f"{name}.{place}.{n}") for n, each in enumerate(plan[place].split("+"))]
        return [call(t, task=f"{item} stuck+gated") if t == "clerk" else call(t, item=item) for t, item in items]

    def open(self):
        def burn(point):
            if self.opening is not opening:  # a write that has outlived its closed runtime
                return False
            self.fuse -= 1
            return self.fuse == 0

        self.opening = opening = object()
        self.runtime = CrashableRuntime(self.store, self.agent, burn, on_entry=self.witness.record, timeout=90)
        self.stack.callback(self.runtime.dispose)

    def do(self, work, *refusals):
        """The result, or None if it was refused, or cut off so that nobody knows whether it was done."""
        try:
            return self.runtime.call(work)
        except RuntimeCrashed:
            self.open()
        except refusals:
            pass
        return None

    def surely(self, work):
        while (result := self.do(work)) is None:
            pass
        return result

    def pick(self, n):
        return self.runs[-1 - n % len(self.runs)]

    @rule(
        plan=plans,
        thread=st.sampled_from(["t0", "t1"]),
        if_busy=st.sampled_from(["queue", "steer", "cancel", "error"]),
    )
    def start(self, plan, thread, if_busy):
        n = next(self.numbers)
        text, options = f"#{n} {plan}", {"run_id": f"r{n}", "thread": thread, "if_busy": if_busy}
        self.threads[f"r{n}"] = thread
        if run := self.do(lambda rt: rt.start(self.runtime.agent, text, **options), ThreadBusy):
            self.runs.append(run.id)
            self.said[text] = run.id

    @initialize(first=plans, second=plans)
    def begin(self, first, second):
        self.start(first, "t0", "queue")
        self.start(second, "t1", "queue")

    @rule(n=picks, plan=plans)
    def send(self, n, plan):
        async def send(rt):
            await rt.send(self.pick(n), text)
            return True

        text = f"#{next(self.numbers)} {plan}"
        if self.runs and self.do(send, RunAlreadyEnded):
            self.said[text] = self.pick(n)

    @rule(n=picks)
    def cancel(self, n):
        if self.runs and (run := self.do(lambda rt: rt.cancel(self.pick(n)))) and run.status == "cancelled":
            self.final[run.id] = run.status

    @rule(n=picks)
    def resume(self, n):
        async def resume(rt):
            if (await rt.get(self.pick(n))).status in ("stopped", "failed"):
                await rt.resume(self.pick(n))

        if self.runs:
            self.do(resume, RunAlreadyEnded)

    @rule(n=picks, yes=st.booleans())
    def decide(self, n, yes):
        for approval in self.surely(lambda rt: rt.approvals())[n % 2 :][:2]:
            self.give(approval, yes)

    def give(self, approval, yes):
        if approval.kind == "interrupted":
            entries = self.surely(lambda rt: journal(rt, self.threads[approval.run]))
            began = call_of_approval(histories(self.agent, entries, self.witness), approval.id).executions != []
            self.do(lambda rt: rt.answer(approval.id, began, by="ops"), ApprovalClosed)
        else:
            self.witness.approved.update([approval.id] * yes)
            self.do(lambda rt: (rt.approve if yes else rt.deny)(approval.id, by="ops"), ApprovalClosed)

    @rule(points=st.integers(1, 12))
    def crash_soon(self, points):
        self.fuse = points

    @rule()
    def crash_now(self):
        self.runtime.kill()
        self.open()

    @rule(grace=st.sampled_from([0, 0.005, 5]))
    def restart(self, grace):
        runtime = self.runtime
        self.do(lambda rt: rt.close(grace))
        if self.runtime is runtime:
            self.open()
            if runtime.point:  # the cut came in such a write, too late to stop the close
                runtime.kill()

    @rule(seconds=st.sampled_from([0.002, 0.01, 0.04]))
    def let_time_pass(self, seconds):
        time.sleep(seconds)

    @invariant()
    def what_has_ended_for_good_stays_so_and_a_thread_has_one_run_at_a_time(self):
        runs = self.surely(lambda rt: rt.runs())
        assert set(self.runs) <= {run.id for run in runs}
        for run in runs:
            assert self.final.get(run.id, run.status) == run.status
            assert run.reason != "internal_error", run.message
            assert len(run.interrupted) == len({(each.run, each.call) for each in run.interrupted}), run
            if run.status in ("completed", "cancelled"):
                self.final[run.id] = run.status
        active = [run.thread for run in runs if run.status in ("running", "waiting")]
        assert len(active) == len(set(active))

    def teardown(self):
        with self.stack:
            self.fuse = -1
            self.audit(self.settle())

    def settle(self):
        deadline = time.monotonic() + 90
        while True:
            runs = self.surely(lambda rt: rt.runs())
            if not (unfinished := [run for run in runs if run.status in ("queued", "running", "waiting")]):
                return runs
            assert time.monotonic() < deadline, unfinished
            for approval in self.surely(lambda rt: rt.approvals()):
                self.give(approval, True)
            time.sleep(0.005)

    def audit(self, runs):
        entries = []
        for thread in {run.thread for run in runs}:
            entries += self.surely(lambda rt: journal(rt, thread))  # noqa: B023
            heard = [each.text for each in self.surely(lambda rt: rt.messages(thread))]  # noqa: B023
            for run in (run for run in runs if run.thread == thread):
                texts = [text for text, run_id in self.said.items() if run_id == run.id]
                assert run.status != "completed" or [text for text in heard if text in texts] == texts
                self.faults += [*audit_answer(run, entries), *audit_spend(run, BUDGET, [])]
        calls = histories(self.agent, entries, self.witness)
        listed = {(each.run, each.call) for run in runs for each in run.interrupted}
        self.faults += audit_calls(calls, self.witness, listed)
        cancelled = set()
        for entry in entries:
            cancelled |= {entry.run} if getattr(entry.body, "status", "") == "cancelled" else set()
            if entry.run in cancelled and isinstance(entry.body, e.CallIntent | e.ModelRequested):
                self.faults.append(f"{entry} came after the run was cancelled.")
        logged = [record.getMessage() for record in self.logged.buffer]
        self.faults += [text for text in logged if not text.endswith("ConnectionResetError: The reply was lost.")]
        assert not self.faults, "\n".join(map(str, [*entries, *self.faults]))


TestTheLoop = pytest.mark.long(Machine.TestCase)
TestTheLoop.settings = settings(
    max_examples=30,
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
