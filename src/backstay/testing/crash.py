"""`crash_test`: run an agent once for every place where it can be cut off, and check the guarantees each time."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import itertools
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from backstay.context.attachments import Attachable
from backstay.core.agent import Agent
from backstay.core.budget import Budget, SpendLimit, check_amount
from backstay.core.caller import Caller, caller_of
from backstay.core.errors import ApprovalClosed, DefinitionError, NotFound, ToolError
from backstay.core.model import Models
from backstay.core.names import scoped
from backstay.engine import inputs
from backstay.engine.client_tools import ClientTool
from backstay.engine.service import Service, access
from backstay.engine.settings import by_name
from backstay.engine.views import Approval, Run
from backstay.engine.wait_views import ClientWait, KeyedWait, ResultWait, TimeWait
from backstay.guard.policy import Policy
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.store import Connection
from backstay.loop.resources import Providers
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.testing.crash_audit import (
    Observations,
    audit_answer,
    audit_calls,
    audit_spend,
    call_of_approval,
    histories,
)
from backstay.testing.crash_runtime import CrashableRuntime, CrashPoint, RuntimeCrashed
from backstay.testing.overrides import override

T = TypeVar("T")
UNCUT = "with no cut"
_NAME = "crash-test"
_MAX_CUTS_SHOWN = 4


def crash_test(
    agent: Agent[T],
    prompt: Any,
    *,
    model: Models | None = None,
    reset: Callable[[], object] | None = None,
    check: Callable[[Run[T]], object] | None = None,
    decide: Callable[[Approval], object] | None = None,
    resolve: Callable[[ResultWait | ClientWait], object] | None = None,
    while_waiting: Iterable[str] = (),
    by: Caller | str = _NAME,
    resources: Providers | None = None,
    policy: Policy | None = None,
    limits: Iterable[SpendLimit] = (),
    caller: Caller | str | None = None,
    context: Any = None,
    attachments: Iterable[Attachable] = (),
    client_tools: Iterable[ClientTool | Mapping[str, Any]] = (),
    budget: Budget | None = None,
    timeout: float = 30,
) -> dict[str, Run[T]]:
    """Cut a run off on each side of every commit and of every tool's function, resume it, and check the guarantees.

    Each call that is not a read is also made to raise after its effect, as it would if its reply were lost.
    Raises `AssertionError` with a report if any is broken. Otherwise it returns the finished run of each trial, by
    where it was cut. The arguments that are not listed here mean what they mean to `Runtime` and `Runtime.run`.

    Args:
        model: Takes the place of every model, as with `override`.
        reset: Puts whatever the tools change back to its start. It is called before each trial.
        check: Checks what the tools changed, after each trial. It fails by raising or returning False.
        decide: Stands in for people: True approves, False denies, a dict approves with those arguments, and a question
            takes its answer. With None a call is approved, a repeat only if the first call did not happen, and a
            question gets its first choice or "yes".
        resolve: Stands in for the outside world and the client. It returns the result of a call that waits, or raises
            `ToolError` to fail the call. A sleep needs none, and ends at once.
        while_waiting: Messages that the caller sends, one after another, while a run waits and before anyone decides.
            Each starts a run that overtakes. All runs are audited, and the one that ends last is the trial's.
        by: Who the decisions are recorded for.
        timeout: Seconds for the run to end or to wait, after which it counts as lost.
    """
    __tracebackhide__ = True
    check_amount("timeout", timeout, positive=True)
    for name, function in {"reset": reset, "check": check, "decide": decide, "resolve": resolve}.items():
        if function is not None and not callable(function):
            raise DefinitionError(f"{name} must be a function, not {function!r:.80}. Pass it without calling it.")
    (agent,) = by_name([agent]).values()
    limits = [limits] if isinstance(limits, SpendLimit) else list(limits)
    settings = {"resources": resources, "policy": policy, "limits": limits, "timeout": timeout}
    attachments = inputs.listed(attachments)
    request = {"caller": caller, "context": context, "attachments": attachments, "budget": budget}
    request["client_tools"] = inputs.listed(client_tools)
    later = [while_waiting] if isinstance(while_waiting, str) else inputs.listed(while_waiting)
    request["if_busy"] = "overtake" if later else "queue"
    plan = _CrashPlan(agent, (prompt, *later), settings, request, reset, check, decide, resolve, caller_of(by))
    with contextlib.nullcontext() if model is None else override(model=model):
        return _run_trials(plan)


def _run_trials(plan: "_CrashPlan") -> dict[str, Run]:
    __tracebackhide__ = True
    agent = plan.agent
    trials = {UNCUT: _CrashTrial(plan, None).perform()}
    if trials[UNCUT].problems:
        raise AssertionError(_report(agent, trials, "even with no cut"))
    for point in dict.fromkeys(each for each in trials[UNCUT].points if each.tool):
        if (trial := _CrashTrial(plan, point).perform()).cut:
            trials[trial.cut] = trial
    for number in itertools.count(1):  # a slow step is given a commit of its own, so their number can vary
        pair = [_CrashTrial(plan, CrashPoint(side, number)).perform() for side in ("before", "after")]
        trials |= {trial.cut or f"{UNCUT}, again": trial for trial in pair if trial.cut or trial.problems}
        if not any(trial.cut for trial in pair):
            break
    if failed := sum(bool(trial.problems) for trial in trials.values()):
        advice = "" if plan.reset else "\nIf the tools leave something behind for the next trial, give reset=."
        raise AssertionError(_report(agent, trials, f"in {failed} of {len(trials)} trials") + advice)
    return {cut: trial.run for cut, trial in trials.items() if trial.run}


@dataclass(frozen=True)
class _CrashPlan:
    agent: Agent
    prompts: tuple[Any, ...]
    settings: dict[str, Any]
    request: dict[str, Any]
    reset: Callable[[], object] | None
    check: Callable[[Run], object] | None
    decide: Callable[[Approval], object] | None
    resolve: Callable[[ResultWait | ClientWait], object] | None
    by: Caller


class _CrashTrial:
    """One run on a new store. A first runtime is cut off at `point`, and a second one must finish the run."""

    def __init__(self, plan: _CrashPlan, point: CrashPoint | None) -> None:
        self._plan = plan
        self._point = point
        self._observed = Observations()
        tenant = caller_of(plan.request["caller"]).tenant if plan.request["caller"] else None
        self._id = scoped("A run id", _NAME, tenant)
        # The runs that were acknowledged, and whether the next one has been asked for.
        self._accepted: list[str] = []
        self._is_starting = True
        self._decided: set[str] = set()
        self._delivered: set[tuple[str, str]] = set()
        self.points: list[CrashPoint] = []
        self.problems: list[str] = []
        self.cut = ""
        self.run: Run | None = None

    def perform(self) -> "_CrashTrial":
        if self._plan.reset:
            _resolved(self._plan.reset())
        with contextlib.ExitStack() as stack:
            store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="backstay-"))) / "crash-test.db"

            def open_runtime(should_crash: Callable[[CrashPoint], bool]) -> CrashableRuntime:
                runtime = CrashableRuntime(
                    store, self._plan.agent, should_crash, on_entry=self._observed.record, **self._plan.settings
                )
                stack.callback(runtime.dispose)
                return runtime

            try:
                try:
                    self._finish(open_runtime(self._should_crash))
                except RuntimeCrashed:
                    self._finish(open_runtime(lambda _: False))
            except (_RunLost, NotFound, TimeoutError) as error:
                self.problems.append(f"The run is lost. {error}")
        return self

    def _should_crash(self, point: CrashPoint) -> bool:
        self.points.append(point)
        if point == self._point:
            self.cut = self._describe()
        return point == self._point

    def _describe(self) -> str:
        assert self._point
        side, commit, tool, run, call = self._point
        if tool:
            when = "raised after" if side == "raised" else side
            return f"in {tool}, {when} its effect (call {(run + '.' + call).removeprefix(self._id).strip('.~')})"
        return f"{side} commit {commit}"

    def _finish(self, runtime: CrashableRuntime) -> None:
        """Take the run to its end and audit it.

        Like a host, this repeats a request that was not acknowledged, and leaves the rest to the runtime.
        """
        plan = self._plan
        while waiting := self._settle(runtime):
            if len(self._accepted) < len(plan.prompts):
                self._start_next(runtime)
                continue
            run = waiting[-1]  # So a repeat is decided while the call that it repeats is still pending.
            for approval in run.approvals:
                self._decide(runtime, approval)
            for wait in run.waits:
                if isinstance(wait, ResultWait | TimeWait | ClientWait):
                    self._resolve(runtime, wait, run.caller.tenant)
        runs = [runtime.call(functools.partial(AsyncRuntime.get, id=id)) for id in self._accepted]
        entries = runtime.call(lambda rt: journal(rt, runs[0].thread))
        last = next(
            each.run for each in reversed(entries) if isinstance(each.body, e.Ended) and each.run in self._accepted
        )
        self.run = run = runs[self._accepted.index(last)]
        listed = {(call.run, call.call) for each in runs for call in each.interrupted}
        self.problems += audit_calls(histories(plan.agent, entries, self._observed), self._observed, listed)
        for each in runs:
            self._audit_run(each, entries)
        try:
            if plan.check and (verdict := _resolved(plan.check(run))) is not None and not verdict:
                self.problems.append(f"Your check returned {verdict!r}.")
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            said = "".join(traceback.format_exception_only(error)).strip()
            self.problems.append(f"Your check failed at {place.filename}:{place.lineno}: {place.line}\n{said}")

    def _start_next(self, runtime: CrashableRuntime) -> None:
        number = len(self._accepted)
        start = functools.partial(
            AsyncRuntime.start,
            agent=runtime.agent,
            prompt=self._plan.prompts[number],
            run_id=f"{_NAME}-{number + 1}" if number else _NAME,
            thread=_NAME,
            **self._plan.request,
        )
        self._is_starting = True
        self._accepted.append(runtime.call(start).id)
        self._is_starting = False

    def _settle(self, runtime: CrashableRuntime) -> list[Run]:
        """Wait until every run has ended or waits, and return those that wait, oldest first."""
        if self._is_starting:
            self._start_next(runtime)

        async def settled(rt: AsyncRuntime) -> list[Run]:
            for id in self._accepted:
                await rt.wait(id)
            return [await rt.wait(id) for id in self._accepted]  # A later run may have withdrawn an earlier one.

        return [run for run in runtime.call(settled) if run.status == "waiting"]

    def _audit_run(self, run: Run, entries: list[e.Entry]) -> None:
        plan = self._plan
        self.problems += audit_answer(run, entries)
        budget = plan.agent.budget | plan.request["budget"]
        self.problems += audit_spend(run, budget, plan.settings["limits"], is_workflow=plan.agent.is_workflow)
        # A workflow that does not catch an interrupted write fails, and so does not repeat it.
        if run.status == "failed" and not (run.reason == "call_failed" and run.interrupted):
            self.problems.append(f"The run failed ({run.reason}): {run.message}")

    def _decide(self, runtime: CrashableRuntime, approval: Approval) -> None:
        if approval.id in self._decided:
            raise _RunLost(f"It still waits for a decision on {approval.tool} that was accepted.")
        plan = self._plan
        decision = _resolved(plan.decide(approval)) if plan.decide else None
        decision = self._default_decision(runtime, approval) if decision is None else decision
        with contextlib.suppress(ApprovalClosed):  # its deadline came first
            if approval.kind in ("question", "interrupted"):
                runtime.call(lambda rt: rt.answer(approval.id, decision, by=plan.by))
            elif decision is False:
                runtime.call(lambda rt: rt.deny(approval.id, by=plan.by))
            elif decision is True or isinstance(decision, Mapping):
                self._observed.approved.add(approval.id)
                arguments = decision if isinstance(decision, Mapping) else None
                runtime.call(lambda rt: rt.approve(approval.id, by=plan.by, args=arguments))
            else:
                raise DefinitionError(
                    f"decide returned {decision!r:.80} for {approval.tool}. Return True, False or a dict of arguments."
                )
        self._decided.add(approval.id)

    def _resolve(self, runtime: CrashableRuntime, wait: KeyedWait, tenant: str | None) -> None:
        """Give a call its result."""
        if (wait.asked_by, wait.call) in self._delivered:
            raise _RunLost(f"It still waits for the result of {wait.tool}, which was accepted.")
        given: dict[str, Any] = {"result": "The time has come."}
        if not isinstance(wait, TimeWait):
            if self._plan.resolve is None:
                raise DefinitionError(f"{wait.tool} waits for a result. Give resolve=, a function that returns it.")
            try:
                given = {"result": _resolved(self._plan.resolve(wait))}
            except ToolError as error:
                given = {"error": str(error)}
        runtime.call(lambda rt: rt.resolve(wait.key, **given, tenant=tenant))
        self._delivered.add((wait.asked_by, wait.call))

    def _default_decision(self, runtime: CrashableRuntime, approval: Approval) -> object:
        """Return what a person would decide who had checked what really happened."""
        if approval.kind == "question":
            return next(iter(approval.arguments.get("choices") or ()), "yes")
        if approval.kind == "call":
            return True
        calls = histories(self._plan.agent, runtime.call(lambda rt: journal(rt, self._id)), self._observed)
        this = call_of_approval(calls, approval.id)
        if approval.kind == "interrupted":
            return this.returns > 0
        if any(this.is_like(each) and not each.outcomes for each in calls.values() if each is not this):
            return False  # The same call is pending.
        # An MCP server's tools are not observed, so nobody has seen that the first call did not happen.
        return this.tool is not None and not any(each.returns and this.repeats(each) for each in calls.values())


class _RunLost(Exception):
    """The trial cannot go on."""


async def journal(runtime: AsyncRuntime, thread: str) -> list[e.Entry]:
    """Return the entries of a thread, and then those of its subagents' threads."""

    def read(db: Connection) -> list[e.Entry]:
        records = filter(None, (threads.find(db, thread), *threads.below(db, thread)))
        return [entry for record in records for entry in threads.read(db, record)]

    return await runtime.service(_StoreReader).read(read)


class _StoreReader(Service):
    @access("host")
    async def read(self, work: Callable[[Connection], T]) -> T:
        return await self._read(work)


def _resolved(value: object) -> object:
    """Return the value, or its result if it is awaitable.

    It is awaited on another thread, since this one may be inside a running loop.
    """

    async def wait(awaitable: Awaitable[object]) -> object:
        return await awaitable

    if not inspect.isawaitable(value):
        return value
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, wait(value)).result()


def _report(agent: Agent, trials: Mapping[str, _CrashTrial], when: str) -> str:
    places: dict[str, list[str]] = defaultdict(list)
    for cut, trial in trials.items():
        for problem in dict.fromkeys(trial.problems):
            places[problem].append(cut if cut.startswith(UNCUT) else f"cut {cut}")
    lines = [f"Agent {agent.name!r} failed its crash test {when}."]
    for problem, cuts in places.items():
        more = [f"and {len(cuts) - _MAX_CUTS_SHOWN} more"] if len(cuts) > _MAX_CUTS_SHOWN else []
        lines += ["", problem, *(f"  - {cut}" for cut in (*cuts[:_MAX_CUTS_SHOWN], *more))]
    return "\n".join(lines)
