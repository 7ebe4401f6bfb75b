"""`crash_test`: run an agent once for every place where it can be cut off, and check the guarantees each time."""

import asyncio
import concurrent.futures
import contextlib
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
from backstay.core.errors import ApprovalClosed, DefinitionError, NotFound
from backstay.core.names import scoped
from backstay.engine import inputs
from backstay.engine.settings import by_name
from backstay.engine.views import Approval, Run
from backstay.guard.policy import Policy
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.store import Connection
from backstay.loop.resources import Providers
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.testing.crash_audit import Witness, asking, audit_answer, audit_calls, audit_spend, histories
from backstay.testing.crash_life import Cut, Life, Point

T = TypeVar("T")
UNCUT = "with no cut"
_NAME = "crash-test"
_SHOWN = 4


def crash_test(
    agent: Agent[T],
    prompt: str,
    *,
    reset: Callable[[], object] | None = None,
    check: Callable[[Run[T]], object] | None = None,
    decide: Callable[[Approval], object] | None = None,
    by: Caller | str = _NAME,
    resources: Providers | None = None,
    policy: Policy | None = None,
    limits: Iterable[SpendLimit] = (),
    caller: Caller | str | None = None,
    context: Any = None,
    attachments: Iterable[Attachable] = (),
    budget: Budget | None = None,
    timeout: float = 30,
) -> dict[str, Run[T]]:
    """Cut a run off on each side of every commit and of every tool's function, resume it, and check the guarantees.

    Each call that is no read is also made to raise after its effect, as it would if its reply were lost.
    Raises `AssertionError` with a report if any is broken. Otherwise it returns the finished run of each trial, by
    where it was cut. The arguments that are not listed here mean what they mean to `Runtime` and `Runtime.run`.

    Args:
        reset: Puts whatever the tools change back to its start. It is called before each trial.
        check: Looks at that world after each trial. It fails by raising, or by returning False.
        decide: Stands in for people: True approves, False denies, a dict approves with those arguments, and a question
            takes its answer. With None a call is approved, a repeat only if the first call did not happen, and a
            question gets its first choice or "yes".
        by: Who the decisions are recorded for.
        timeout: Seconds for the run to end or to wait, after which it counts as lost.
    """
    __tracebackhide__ = True
    check_amount("timeout", timeout, positive=True)
    for name, function in {"reset": reset, "check": check, "decide": decide}.items():
        if function is not None and not callable(function):
            raise DefinitionError(f"{name} must be a function, not {function!r:.80}. Pass it without calling it.")
    (agent,) = by_name([agent]).values()
    limits = [limits] if isinstance(limits, SpendLimit) else list(limits)
    settings = {"resources": resources, "policy": policy, "limits": limits, "timeout": timeout}
    attachments = inputs.listed(attachments)
    request = {"caller": caller, "context": context, "attachments": attachments, "budget": budget}
    plan = _Plan(agent, prompt, settings, request, reset, check, decide, caller_of(by))

    trials = {UNCUT: _Trial(plan, None).perform()}
    if trials[UNCUT].problems:
        raise AssertionError(_report(agent, trials, "even with no cut"))
    for point in dict.fromkeys(each for each in trials[UNCUT].points if each.tool):
        if (trial := _Trial(plan, point).perform()).cut:
            trials[trial.cut] = trial
    for number in itertools.count(1):  # a slow step is given a commit of its own, so their number can vary
        pair = [_Trial(plan, Point(side, number)).perform() for side in ("before", "after")]
        trials |= {trial.cut or f"{UNCUT}, again": trial for trial in pair if trial.cut or trial.problems}
        if not any(trial.cut for trial in pair):
            break
    if failed := sum(bool(trial.problems) for trial in trials.values()):
        advice = "" if reset else "\nIf the tools leave something behind for the next trial, give reset=."
        raise AssertionError(_report(agent, trials, f"in {failed} of {len(trials)} trials") + advice)
    return {cut: trial.run for cut, trial in trials.items() if trial.run}


@dataclass(frozen=True)
class _Plan:
    agent: Agent
    prompt: str
    settings: dict[str, Any]
    request: dict[str, Any]
    reset: Callable[[], object] | None
    check: Callable[[Run], object] | None
    decide: Callable[[Approval], object] | None
    by: Caller


class _Trial:
    """One run on a new store: a life that is cut at `point`, and a second one that must finish the run."""

    def __init__(self, plan: _Plan, point: Point | None) -> None:
        self._plan, self._point, self._witness = plan, point, Witness()
        tenant = caller_of(plan.request["caller"]).tenant if plan.request["caller"] else None
        self._id = scoped("A run id", _NAME, tenant)
        self._accepted = False
        self._decided: set[str] = set()
        self.points: list[Point] = []
        self.problems: list[str] = []
        self.cut = ""
        self.run: Run | None = None

    def perform(self) -> "_Trial":
        if self._plan.reset:
            _resolved(self._plan.reset())
        with contextlib.ExitStack() as stack:
            store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="backstay-"))) / "crash-test.db"

            def live(chosen: Callable[[Point], bool]) -> Life:
                life = Life(store, self._plan.agent, chosen, on_entry=self._witness.saw, **self._plan.settings)
                stack.callback(life.dispose)
                return life

            try:
                try:
                    self._finish(live(self._is_chosen))
                except Cut:
                    self._finish(live(lambda _: False))
            except (_Lost, NotFound, TimeoutError) as error:
                self.problems.append(f"The run is lost. {error}")
        return self

    def _is_chosen(self, point: Point) -> bool:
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

    def _finish(self, life: Life) -> None:
        """Do what a host would: ask again for what was not acknowledged, and leave the rest to the runtime."""
        plan = self._plan
        if not self._accepted:
            life.call(lambda rt: rt.start(life.agent, plan.prompt, run_id=_NAME, thread=_NAME, **plan.request))
            self._accepted = True
        while (run := life.call(lambda rt: rt.wait(self._id))).status == "waiting":
            for approval in run.approvals:
                self._decide(life, approval)
        entries = life.call(lambda rt: journal(rt, run.thread))
        calls = histories(plan.agent, entries, self._witness)
        self.run = run
        self.problems += audit_calls(calls, self._witness, {(each.run, each.call) for each in run.interrupted})
        self.problems += audit_answer(run, entries)
        self.problems += audit_spend(run, plan.agent.budget | plan.request["budget"], plan.settings["limits"])
        if run.status == "failed":
            self.problems.append(f"The run failed ({run.reason}): {run.message}")
        try:
            if plan.check and (verdict := _resolved(plan.check(run))) is not None and not verdict:
                self.problems.append(f"Your check returned {verdict!r}.")
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            said = "".join(traceback.format_exception_only(error)).strip()
            self.problems.append(f"Your check failed at {place.filename}:{place.lineno}: {place.line}\n{said}")

    def _decide(self, life: Life, approval: Approval) -> None:
        if approval.id in self._decided:
            raise _Lost(f"It still waits for a decision on {approval.tool} that was accepted.")
        plan = self._plan
        ruling = _resolved(plan.decide(approval)) if plan.decide else None
        ruling = self._default(life, approval) if ruling is None else ruling
        with contextlib.suppress(ApprovalClosed):  # its deadline came first
            if approval.kind in ("question", "interrupted"):
                life.call(lambda rt: rt.answer(approval.id, ruling, by=plan.by))
            elif ruling is False:
                life.call(lambda rt: rt.deny(approval.id, by=plan.by))
            elif ruling is True or isinstance(ruling, Mapping):
                self._witness.approved.add(approval.id)
                arguments = ruling if isinstance(ruling, Mapping) else None
                life.call(lambda rt: rt.approve(approval.id, by=plan.by, args=arguments))
            else:
                raise DefinitionError(
                    f"decide returned {ruling!r:.80} for {approval.tool}. Return True, False or a dict of arguments."
                )
        self._decided.add(approval.id)

    def _default(self, life: Life, approval: Approval) -> object:
        """What a person would say who had looked at the world."""
        if approval.kind == "question":
            return next(iter(approval.arguments.get("choices") or ()), "yes")
        if approval.kind == "call":
            return True
        calls = histories(self._plan.agent, life.call(lambda rt: journal(rt, self._id)), self._witness)
        this = asking(calls, approval.id)
        if approval.kind == "interrupted":
            return this.returns > 0
        # A server's tools are not watched, so nobody has seen that the first call did not happen.
        return this.tool is not None and not any(each.returns and this.repeats(each) for each in calls.values())


class _Lost(Exception):
    """The trial cannot go on."""


async def journal(runtime: AsyncRuntime, thread: str) -> list[e.Entry]:
    """The entries of a thread, and then of its subagents' threads."""

    def read(db: Connection) -> list[e.Entry]:
        records = filter(None, (threads.find(db, thread), *threads.below(db, thread)))
        return [entry for record in records for entry in threads.read(db, record)]

    return await (await runtime._opening.engine()).store.read(read)


def _resolved(value: object) -> object:
    """Await it if need be, on another thread, since this one may be inside a running loop."""

    async def wait(awaitable: Awaitable[object]) -> object:
        return await awaitable

    if not inspect.isawaitable(value):
        return value
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, wait(value)).result()


def _report(agent: Agent, trials: Mapping[str, _Trial], when: str) -> str:
    places: dict[str, list[str]] = defaultdict(list)
    for cut, trial in trials.items():
        for problem in dict.fromkeys(trial.problems):
            places[problem].append(cut if cut.startswith(UNCUT) else f"cut {cut}")
    lines = [f"Agent {agent.name!r} failed its crash test {when}."]
    for problem, cuts in places.items():
        more = [f"and {len(cuts) - _SHOWN} more"] if len(cuts) > _SHOWN else []
        lines += ["", problem, *(f"  - {cut}" for cut in (*cuts[:_SHOWN], *more))]
    return "\n".join(lines)
