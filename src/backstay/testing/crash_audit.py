"""Compares a run's journal with what its tools were seen to do, and names each broken guarantee."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from backstay.core.agent import Agent
from backstay.core.budget import DEFAULT_STEPS, Budget, SpendLimit
from backstay.core.messages import Call, Outcome
from backstay.core.output import SUBMIT
from backstay.core.redact import excerpt
from backstay.core.tool import Tool
from backstay.engine.views import Run
from backstay.journal import entries as e
from backstay.testing.crash_runtime import Execution

CallKey: TypeAlias = tuple[str, str]


@dataclass
class Observations:
    """What the test saw happen. Each execution comes with the approvals that had been given when it began."""

    approved: set[str] = field(default_factory=set)
    executions: list[tuple[Execution, frozenset[str]]] = field(default_factory=list)

    def record(self, execution: Execution) -> None:
        self.executions.append((execution, frozenset(self.approved)))


@dataclass
class CallHistory:
    """All that the journal says and that the test saw of one call."""

    run: str
    call: Call
    tool: Tool | None
    gated: bool
    arguments: str
    resumable: bool = False
    deliveries: int = 0
    asked: list[e.ApprovalRequested] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    executions: list[tuple[Execution, frozenset[str]]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.call.name}({excerpt(self.arguments)[:200]})"

    @property
    def returns(self) -> int:
        return sum(execution.returned for execution, _ in self.executions)

    @property
    def writes(self) -> bool:
        return bool(self.tool and self.tool.effect == "write")

    def repeats(self, earlier: "CallHistory") -> bool:
        """Return whether this call repeats an earlier one that was interrupted."""
        return "interrupted" in earlier.outcomes and self.is_like(earlier)

    def is_like(self, other: "CallHistory") -> bool:
        """Return whether the two calls are the same action."""
        return bool(
            self.tool
            and other.call.name == self.call.name
            and self.tool.compare_calls(other.arguments, self.arguments) != "different"
        )


def histories(agent: Agent, entries: Sequence[e.Entry], observed: Observations) -> dict[CallKey, CallHistory]:
    """Return the history of every call of a thread and its subagents. A parent's entries must precede its child's."""
    calls: dict[CallKey, CallHistory] = {}
    lineages: dict[str, tuple[Agent, ...]] = defaultdict(lambda: (agent,))
    teams: dict[str, dict[str, Agent]] = {}
    for entry in entries:
        body, lineage = entry.body, lineages[entry.run]
        if isinstance(body, e.Submitted):
            teams[entry.run] = lineage[-1].team()
        elif isinstance(body, e.Started | e.HandoffMade) and body.agent:
            lineages[entry.run] = (*lineage[:-1], teams[entry.run][body.agent])
        for call in _calls_asked_for(body):
            tool = lineage[-1].tools_by_name.get(call.name)
            calls[entry.run, call.id] = CallHistory(entry.run, call, tool, _is_gated(tool, lineage), call.arguments)
        if (history := calls.get((entry.run, getattr(body, "call", "")))) is None:
            continue
        match body:
            case e.ApprovalRequested():
                history.asked.append(body)
            case e.CallIntent():
                history.arguments = body.arguments
                if body.child and history.tool and history.tool.subagent:
                    lineages[body.child] = (*lineage, history.tool.subagent)
            case e.CallResolved():
                history.deliveries += 1
            case e.CallEnded():
                history.outcomes = [*([] if history.resumable else history.outcomes), body.outcome]
                history.resumable = body.resumable  # a resume continues that subagent, and replaces its result
            case e.LateOutcome() if not history.outcomes:
                history.outcomes.append(body.outcome)
    for execution, approved in observed.executions:
        if history := calls.get((execution.run, execution.call)):
            history.executions.append((execution, approved))
    return calls


def _calls_asked_for(body: e.EntryBody) -> Sequence[Call]:
    if isinstance(body, e.CallProposed):
        return [Call(body.tool, body.arguments, body.call)]
    return body.message.calls if isinstance(body, e.ModelReplied) else ()


def call_of_approval(calls: dict[CallKey, CallHistory], approval: str) -> CallHistory:
    """Return the call that requested this approval."""
    return next(each for each in calls.values() if any(asked.approval == approval for asked in each.asked))


def _is_gated(tool: Tool | None, lineage: Sequence[Agent]) -> bool:
    modes = {agent.approval for agent in lineage}
    return bool(tool and (tool.approval is True or "always" in modes or ("writes" in modes and tool.effect != "read")))


def audit_calls(calls: dict[CallKey, CallHistory], observed: Observations, listed: set[CallKey]) -> Iterator[str]:
    """Yield each guarantee that the calls break. `listed` holds the calls that the runs report as interrupted."""
    for execution, _ in observed.executions:
        if (execution.run, execution.call) not in calls:
            yield f"{execution.tool.name} ran, and the journal has no record of the call."
    for key, each in calls.items():
        outcome = each.outcomes[0] if each.outcomes else None
        has_function = each.tool and not (each.tool.subagent or each.tool.asks_person or each.tool.handoff)
        if len(each.outcomes) != 1:
            yield f"{each} has {len(each.outcomes)} results, and must have exactly one."
        if each.deliveries > 1:
            yield f"{each} was given its result {each.deliveries} times."
        if each.writes and each.returns > 1:
            yield f"The write {each} ran {each.returns} times. A reconcile or a decision wrongly said that it had not."
        if each.writes and outcome == "ok" and not each.executions:
            yield f"The write {each} is reported as done, and never ran. A reconcile or a decision said that it had."
        if outcome in ("denied", "not_started") and each.returns and each.tool and each.tool.effect != "read":
            yield f"{each} is reported as {outcome.replace('_', ' ')}, and it ran."
        if each.writes and outcome == "failed" and each.returns and not each.deliveries:
            yield f"The write {each} is reported as failed, and it ran. A reconcile wrongly said that it had not."
        if outcome == "interrupted" and has_function and key not in listed:
            yield f"{each} was interrupted, and the run does not list it."
        asked = {one.approval for one in each.asked if one.kind in ("call", "repeat")}
        if (each.gated or asked) and any(not asked & approved for _, approved in each.executions):
            yield f"{each} ran without its approval."
    yield from _audit_repeats(calls, observed)


def _audit_repeats(calls: dict[CallKey, CallHistory], observed: Observations) -> Iterator[str]:
    """Yield a problem for each interrupted write that was repeated without asking.

    Once a person has allowed a repeat, the doubt is settled, and a further call is a new one.
    """
    in_doubt: list[CallHistory] = []
    for key in dict.fromkeys((each.run, each.call) for each, _ in observed.executions if each.returned):
        if (each := calls.get(key)) and each.writes:
            unrelated = [other for other in in_doubt if not each.repeats(other)]
            if len(unrelated) < len(in_doubt) and not any(asked.kind == "repeat" for asked in each.asked):
                yield f"The write {each} ran again after it was interrupted, and nobody was asked."
            in_doubt = [*unrelated, each]


def audit_answer(run: Run, entries: Sequence[e.Entry]) -> Iterator[str]:
    """Yield a problem if the run is completed without a whole, readable answer."""
    replies = [each.body for each in entries if each.run == run.id and isinstance(each.body, e.ModelReplied)]
    if run.status != "completed":
        return
    last = replies[-1] if replies else None
    is_workflow = any(isinstance(each.body, e.Submitted) and each.body.workflow for each in entries[:1])
    if not is_workflow and (not last or last.stop != "end"):
        yield "The run is completed, but the model's last reply was not whole."
    elif last and not (last.message.text.strip() or any(call.name == SUBMIT for call in last.message.calls)):
        yield "The run is completed, but the model's last reply was no answer."
    else:
        try:
            _ = run.output
        except Exception as error:
            yield f"The run is completed, but its output cannot be read: {error}"


def audit_spend(run: Run, budget: Budget, limits: Sequence[SpendLimit], *, is_workflow: bool = False) -> Iterator[str]:
    """Yield a problem for each budget or spend limit that the run exceeded."""
    usage = run.usage
    tokens = usage.input_tokens + usage.output_tokens
    spent = {"usd": usage.usd or 0, "tokens": tokens, "steps": usage.steps, "tool_calls": usage.tool_calls}
    for bound in (
        Budget(steps=None if is_workflow else DEFAULT_STEPS) | budget,
        *(limit for limit in limits if limit.per != "group"),
    ):
        for measure, amount in spent.items():
            if (most := getattr(bound, measure, None)) is not None and amount > most:
                yield f"The run overspent: {measure} is {amount:g}, and its {type(bound).__name__} allows {most:g}."
