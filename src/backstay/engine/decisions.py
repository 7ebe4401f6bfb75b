"""Deciding approvals. The store decides: everything is checked within the write that records the decision."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import pydantic_core

from backstay.core.agent import Agent
from backstay.core.caller import Caller
from backstay.core.defaults import decode_defaults, encode_defaults
from backstay.core.errors import ApprovalClosed, InvalidInput, NotAllowed, NotFound
from backstay.core.forms import filled_in
from backstay.core.names import ancestors
from backstay.core.signature import json_arguments
from backstay.core.tool import Tool
from backstay.engine import inputs, revocations
from backstay.engine.access import find_run, full_id, has_role, may_see
from backstay.engine.transitions import JournalWrite
from backstay.engine.views import Approval, approval_view, root_of
from backstay.guard import grants
from backstay.guard.consent import fingerprint
from backstay.guard.gate import may_decide
from backstay.guard.policy import CallRequest, Policy
from backstay.guard.rules import Rules
from backstay.journal import approvals, clock, runs
from backstay.journal import entries as e
from backstay.journal.approvals import ApprovalRecord
from backstay.journal.store import Connection


@dataclass(frozen=True)
class Decision:
    """A person's decision on an approval. `arguments` is an edit as JSON, and `grant` is "" for the whole tool."""

    verdict: Literal["approved", "denied", "answered"]
    by: Caller
    reason: str = ""
    arguments: str | None = None
    answer: Any = None
    grant: str | None = None


class ApprovalService(msgspec.Struct, frozen=True):
    """Approvals as one viewer sees them: their own, and those of their tenant that they may decide.

    `agents` are the runtime's. They say what a tool is called today, if it was renamed while its call waited.
    """

    policy: Policy | None
    viewer: Caller | None
    agents: Mapping[str, Agent] = msgspec.field(default_factory=dict)

    def pending(self, db: Connection, limit: int, after: str | None) -> list[Approval]:
        """Return a page of the pending approvals that the viewer may see, oldest first."""
        viewer = self.viewer
        tenant = None if viewer is None else viewer.tenant or ""
        own = None
        if viewer and not has_role(viewer, "approver") and not self._names_approvers():
            own = viewer.id
        visible = (each for each in approvals.pending(db, clock.now(), tenant, after, own) if self._sees(db, each))
        return [approval_view(db, each) for each in itertools.islice(visible, limit)]

    def history(self, db: Connection, run: str) -> list[Approval]:
        """Return all the approvals of a run and its subagents, oldest first."""
        return [approval_view(db, each) for each in approvals.of_run(db, find_run(db, run, self.viewer).id)]

    def find(self, db: Connection, approval: str) -> ApprovalRecord:
        """Return an approval's record. Raise `NotFound` if there is none that the viewer may see."""
        record = approvals.find(db, full_id(approval, None))
        if record is None or not self._sees(db, record):
            raise NotFound(f"There is no approval {approval!r:.80}. `backstay approvals` lists the pending ones.")
        return record

    def decide(
        self, change: JournalWrite, approval: str, decision: Decision, tool_of: Callable[[list[str], str], Tool | None]
    ) -> Approval:
        """Check a decision, record it, and return the decided approval.

        `tool_of` finds a tool as `find_tool` does, so that an invalid edit, or a tool that is gone, is noticed at once.
        """
        db = change.db
        record = self.find(db, approval)
        asked, _ = approvals.question(db, record)
        _check_open(change, record, approval_view(db, record))
        self._check_decider(db, record, decision.by, asked.arguments)
        revocations.check(db, decision.by)
        _check_kind(asked, decision)
        if asked.form and decision.verdict == "answered":
            decision = replace(decision, answer=_form_answer(asked.form, decision.answer))
        elif decision.verdict == "answered" and (choices := _binding_choices(change, record, asked)):
            decision = replace(decision, answer=_chosen(choices, decision.answer))
        if decision.arguments is not None:
            self._check_decider(db, record, decision.by, decision.arguments)
        if decision.verdict != "denied" and not self.may_approve(db, record, decision.arguments or ""):
            raise NotAllowed(f"{decision.by.id} may deny this call, but not approve it. Ask an approver.")
        restricted = not has_role(self.viewer, "approver")
        decided = e.ApprovalResolved(record.id, asked.call, **vars(decision), restricted=restricted)
        tool = tool_of(_agents(db, record), asked.tool) if decision.verdict == "approved" else None
        if tool and decision.arguments is not None:
            decided = _with_pinned_edit(decided, asked, tool, decision.arguments)
        if decision.grant:
            grants.check_prefix(decision.grant, json_arguments(decision.arguments or asked.arguments))
        change.add(record.thread, record.run, [decided])
        return approval_view(db, self.find(db, approval))

    def revoke(self, change: JournalWrite, grant: str, by: Caller) -> None:
        """End the grant that an approval gave, if it still stands."""
        record = self.find(change.db, grant)
        if record.granted:
            revocations.end_grant(change, record, by)

    def may_approve(self, db: Connection, record: ApprovalRecord, arguments: str = "") -> bool:
        """Return whether the viewer may approve a request that they can see.

        Approvers that the policy names take precedence over the viewer's role.
        """
        viewer, owner = self.viewer, find_run(db, record.run, None).caller
        if viewer is None:
            return True
        if not has_role(viewer, "member"):
            return False
        asked, _ = approvals.question(db, record)
        if viewer.is_same(owner) and asked.kind == "question":
            return True
        if (named := self._may_decide(db, record, viewer, arguments)) is not None:
            return named
        if has_role(viewer, "approver"):
            return True
        tool = self._tool(db, record, asked.tool)
        return viewer.is_same(owner) and (tool.caller_may_approve if tool else asked.caller_may_approve)

    def _tool(self, db: Connection, record: ApprovalRecord, name: str) -> Tool | None:
        top = self.agents.get(find_run(db, root_of(record.run), None).agent)
        agent = _asking_agent(top, _agents(db, record), self.agents)
        return agent.find_tool(name) if agent else None

    def _names_approvers(self) -> bool:
        if type(self.policy) is Rules:
            return self.policy.names_approvers
        return hasattr(self.policy, "may_decide")

    def _sees(self, db: Connection, record: ApprovalRecord) -> bool:
        if self.viewer is None:
            return True
        owner = find_run(db, record.run, None).caller
        return may_see(self.viewer, owner) or (self.viewer.tenant == owner.tenant and self.may_approve(db, record))

    def _check_decider(self, db: Connection, record: ApprovalRecord, by: Caller, arguments: str) -> None:
        owner = find_run(db, record.run, None).caller
        own_question = approvals.question(db, record)[0].kind == "question" and by.is_same(owner)
        if not own_question and (
            by.tenant not in (None, owner.tenant) or self._may_decide(db, record, by, arguments) is False
        ):
            raise NotAllowed(f"{by.id} may not decide {record.id}. Ask someone of its tenant, in a role that may.")

    def _may_decide(self, db: Connection, record: ApprovalRecord, by: Caller, arguments: str = "") -> bool | None:
        """Return whether the policy lets this person decide, or None if it does not say."""
        if not hasattr(self.policy, "may_decide"):
            return None
        asked, _ = approvals.question(db, record)
        caller = find_run(db, record.run, None).caller
        given = asked.shown(arguments)
        agents = _agents(db, record)
        tool = self._tool(db, record, asked.tool)
        name, aliases = (tool.name, tool.aliases) if tool else (asked.tool, asked.aliases)
        requests = [CallRequest(caller, agent, name, asked.effect, given, aliases) for agent in agents]
        return may_decide(self.policy, by, requests)


def find_tool(top: Agent | None, agents: list[str], name: str, known: Mapping[str, Agent]) -> Tool | None:
    """Return the tool that a call of the last of these agents would run, or None if this process cannot tell.

    Raises InvalidInput if the agent is here, and certainly has no such tool.
    """
    if (agent := _asking_agent(top, agents, known)) is None:
        return None
    tool = agent.find_tool(name)
    # A toolset brings its tools only when a run opens it, and the tool that recalls history is the runtime's own.
    if tool is None and not agent.toolsets and name not in ("recall", "recall_history"):
        raise InvalidInput(
            f"This call cannot run: agent {agent.name!r} no longer has a tool named {name!r}. The approval is still "
            f"pending. Deny it, or if the tool was renamed, give it aliases=[{name!r}] and approve again."
        )
    return tool


def _asking_agent(top: Agent | None, agents: list[str], known: Mapping[str, Agent]) -> Agent | None:
    return next((each for each in top.with_subagents(known) if each.name == agents[-1]), None) if top else None


def _with_pinned_edit(
    decided: e.ApprovalResolved, asked: e.ApprovalRequested, tool: Tool, arguments: str
) -> e.ApprovalResolved:
    """Validate edited arguments, and record the values that they stand for. Defaults that were shown are kept."""
    shown = {(name,): value for name, value in json_arguments(asked.defaults).items()} | decode_defaults(asked.pinned)
    try:
        pinned = tool.parameters.pin(arguments, encode_defaults(shown))
    except ValueError as error:
        raise InvalidInput(f"Those arguments are invalid ({error}). The approval is still pending.") from None
    return msgspec.structs.replace(decided, pinned=pinned, fingerprint=fingerprint(tool, arguments, pinned))


def _agents(db: Connection, record: ApprovalRecord) -> list[str]:
    """Return the names of the agents from the top of the tree down to the one that asks."""
    found = [run for each in reversed([record.run, *ancestors(record.run)]) if (run := runs.find(db, each))]
    names = [run.last_agent for run in found]
    if found and found[-1].handed_to:  # The run may have been handed on since it asked.
        names[-1] = approvals.question(db, record)[0].agent
    return names


def _check_open(change: JournalWrite, record: ApprovalRecord, view: Approval) -> None:
    run = change.state(record.thread).runs.get(record.run)
    if view.status == "expired":
        why = f"its deadline passed at {view.deadline:%Y-%m-%d %H:%M:%S} UTC, which denies it"
    elif view.decided_by:
        why = f"{view.decided_by.id} already {view.status} it at {view.decided_at:%Y-%m-%d %H:%M:%S} UTC"
    elif run is None or run.halt:
        ending = run.halt.status if run and run.halt else find_run(change.db, record.run, None).status
        why = f"its run has ended ({ending})"
    elif view.status == "withdrawn":
        why = "it was withdrawn, because a new message was sent to its run or its call has ended"
    else:
        return
    raise ApprovalClosed(f"{record.id} cannot be decided: {why}. Nothing was changed; see run {view.run}.")


def _check_kind(asked: e.ApprovalRequested, decision: Decision) -> None:
    takes_answer = asked.kind in ("question", "interrupted")
    if decision.verdict == "approved" and takes_answer:
        what = "the answer" if asked.kind == "question" else "True if the call happened and False if it did not"
        raise InvalidInput(f"{asked.approval} asks a question. Use answer(), with {what}.")
    if decision.verdict == "answered" and not takes_answer:
        raise InvalidInput(f"{asked.approval} asks whether a call may run. Use approve() or deny().")
    if decision.verdict == "answered" and asked.kind == "interrupted" and not isinstance(decision.answer, bool):
        raise InvalidInput(f"{asked.approval} asks whether a call happened. Answer True or False.")


def _binding_choices(change: JournalWrite, record: ApprovalRecord, asked: e.ApprovalRequested) -> list[str] | None:
    """Return the choices of a workflow's question. A model can read any other answer, but code would misread it."""
    if asked.kind == "question" and change.state(record.thread).runs[record.run].submitted.workflow:
        return json_arguments(asked.arguments).get("choices")
    return None


def _form_answer(form: str, answer: object) -> dict[str, Any]:
    try:
        return filled_in(json.loads(form), answer)
    except ValueError as error:
        raise InvalidInput(f"That answer does not fit ({error}). The question is still open.") from None


def approving_decision(by: Caller, args: object, grant: bool | str) -> Decision:
    """Return the decision that `approve` records, after checking its edit and its grant."""
    prefix = None
    if grant is True:
        prefix = ""
    elif grant is not False:
        if not inputs.text("grant", grant).strip():
            raise InvalidInput("grant must be True for the whole tool, or a command prefix such as 'git status'.")
        prefix = grant
    return Decision("approved", by, arguments=None if args is None else _edited(args), grant=prefix)


def decider(by: Caller | None) -> Caller:
    """Return who decides. Raise `InvalidInput` if nobody was named."""
    if by is None:
        raise InvalidInput("A decision is recorded with who took it. Give by=, as in by='ops'.")
    return by


def _edited(arguments: object) -> str:
    try:
        text = pydantic_core.to_json(arguments).decode()
    except ValueError as error:
        raise InvalidInput(f"The edited arguments are not JSON ({error}). Give plain values.") from None
    if not text.startswith("{"):
        raise InvalidInput("The edited arguments must be a dict of all the call's arguments, by name.")
    return text


def _chosen(choices: list[str], answer: object) -> str:
    """Return the choice that an answer names, whatever its case and the space around it. Raise if it names none."""
    if isinstance(answer, str) and answer in choices:
        return answer
    alike = {each for each in choices if each.strip().casefold() == str(answer).strip().casefold()}
    if len(alike) != 1:
        raise InvalidInput(f"The answer must be one of {', '.join(map(repr, choices))}. The question is still open.")
    return alike.pop()
