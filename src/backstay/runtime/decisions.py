"""Deciding approvals. The store decides: everything is checked within the write that records the decision."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import pydantic_core

from backstay.core.caller import Caller
from backstay.core.errors import ApprovalClosed, InvalidInput, NotAllowed, NotFound
from backstay.core.names import ancestors
from backstay.core.signature import json_arguments
from backstay.core.tool import Tool
from backstay.guard import grants
from backstay.guard.gate import may_decide
from backstay.guard.policy import CallRequest, Policy
from backstay.guard.rules import Rules
from backstay.journal import approvals, clock, runs, threads
from backstay.journal import entries as e
from backstay.journal.approvals import ApprovalRecord
from backstay.journal.store import Connection
from backstay.runtime import inputs
from backstay.runtime.access import find_run, full_id, holds, may_see, role_of
from backstay.runtime.changes import Amendment
from backstay.runtime.views import Approval, approval_view


@dataclass(frozen=True)
class Decision:
    verdict: Literal["approved", "denied", "answered"]
    by: Caller
    reason: str = ""
    arguments: str | None = None
    answer: Any = None
    grant: str | None = None


@dataclass(frozen=True)
class Desk:
    """Approvals as one viewer sees them: their own, and those of their tenant that they may decide."""

    policy: Policy | None
    viewer: Caller | None

    def pending(self, db: Connection, limit: int, after: str | None) -> list[Approval]:
        viewer = self.viewer
        tenant = None if viewer is None else viewer.tenant or ""
        own = viewer.id if viewer and not holds(viewer, "approver") and not self._names_approvers() else None
        visible = (each for each in approvals.pending(db, clock.now(), tenant, after, own) if self._sees(db, each))
        return [approval_view(db, each) for each in itertools.islice(visible, limit)]

    def history(self, db: Connection, run: str) -> list[Approval]:
        return [approval_view(db, each) for each in approvals.of_run(db, find_run(db, run, self.viewer).id)]

    def find(self, db: Connection, approval: str) -> ApprovalRecord:
        record = approvals.find(db, full_id(approval, None))
        if record is None or not self._sees(db, record):
            raise NotFound(f"There is no approval {approval!r:.80}. `backstay approvals` lists the pending ones.")
        return record

    def decide(
        self, change: Amendment, approval: str, decision: Decision, tool_of: Callable[[list[str], str], Tool | None]
    ) -> Approval:
        """`tool_of` finds a tool by the runs' ids, if this process has it, so that an edit is checked at once."""
        db = change.db
        record = self.find(db, approval)
        asked, _ = approvals.question(db, record)
        _check_open(change, record, approval_view(db, record))
        self._check_decider(db, record, decision.by, asked.arguments)
        _check_kind(asked, decision)
        if decision.arguments is not None:
            self._check_decider(db, record, decision.by, decision.arguments)
            if tool := tool_of(_agents(db, record), asked.tool):
                try:
                    tool._arguments.parse(decision.arguments)
                except ValueError as error:
                    raise InvalidInput(
                        f"Those arguments are invalid ({error}). The approval is still pending."
                    ) from None
        if decision.verdict != "denied" and not self.may_approve(db, record, decision.arguments or ""):
            raise NotAllowed(f"{decision.by.id} may deny this call, but not approve it. Ask an approver.")
        if decision.grant:
            grants.check_prefix(decision.grant, json_arguments(decision.arguments or asked.arguments))
        change.add(record.thread, record.run, [e.Decided(record.id, asked.call, **vars(decision))])
        return approval_view(db, self.find(db, approval))

    def revoke(self, change: Amendment, grant: str, by: Caller) -> None:
        record = self.find(change.db, grant)
        if record.granted:
            # On each thread at work too, so that a call which was checked under the grant misses its commit.
            tree = (change.thread(record.root), *threads.below(change.db, record.root))
            for thread in (each for each in tree if each.run or each.id == record.thread):
                change.add(thread.id, "", [e.Revoked(record.id, by)])

    def may_approve(self, db: Connection, record: ApprovalRecord, arguments: str = "") -> bool:
        """For one that the viewer sees. Approvers that the policy names come before the viewer's role."""
        viewer, owner = self.viewer, find_run(db, record.run, None).caller
        if viewer is None or not holds(viewer, "member"):
            return viewer is None
        if viewer.is_same(owner) and approvals.question(db, record)[0].kind == "question":
            return True
        named = self._may_decide(db, record, viewer, arguments)
        by_role = holds(viewer, "approver") or (role_of(viewer) is None and viewer.is_same(owner))
        return by_role if named is None else named

    def _names_approvers(self) -> bool:
        if type(self.policy) is Rules:
            return any(rule._approvers for rule in self.policy._rules)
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
        if not hasattr(self.policy, "may_decide"):
            return None
        (asked, _), caller = approvals.question(db, record), find_run(db, record.run, None).caller
        given = asked.shown(arguments)
        requests = [CallRequest(caller, agent, asked.tool, asked.effect, given) for agent in _agents(db, record)]
        return may_decide(self.policy, by, requests)


def _agents(db: Connection, record: ApprovalRecord) -> list[str]:
    """From the top of the tree down to the agent that asks."""
    return [run.agent for each in reversed([record.run, *ancestors(record.run)]) if (run := runs.find(db, each))]


def _check_open(change: Amendment, record: ApprovalRecord, view: Approval) -> None:
    run = change.state(record.thread).runs.get(record.run)
    if view.status == "expired":
        why = f"its deadline passed at {view.deadline:%Y-%m-%d %H:%M:%S} UTC, which denies it"
    elif view.decided_by:
        why = f"{view.decided_by.id} already {view.status} it at {view.decided_at:%Y-%m-%d %H:%M:%S} UTC"
    elif run is None or run.halt:
        ending = run.halt.status if run and run.halt else find_run(change.db, record.run, None).status
        why = f"its run has ended ({ending})"
    elif view.status == "withdrawn":
        why = "its call has ended meanwhile"
    else:
        return
    raise ApprovalClosed(f"{record.id} cannot be decided: {why}. Nothing was changed; see run {view.run}.")


def _check_kind(asked: e.Asked, decision: Decision) -> None:
    takes_answer = asked.kind in ("question", "interrupted")
    if decision.verdict == "approved" and takes_answer:
        what = "the answer" if asked.kind == "question" else "True if the call happened and False if it did not"
        raise InvalidInput(f"{asked.approval} asks a question. Use answer(), with {what}.")
    if decision.verdict == "answered" and not takes_answer:
        raise InvalidInput(f"{asked.approval} asks whether a call may run. Use approve() or deny().")
    if decision.verdict == "answered" and asked.kind == "interrupted" and not isinstance(decision.answer, bool):
        raise InvalidInput(f"{asked.approval} asks whether a call happened. Answer True or False.")


def consent(by: Caller, args: object, grant: bool | str) -> Decision:
    if grant is not False and grant is not True and not inputs.text("grant", grant).strip():
        raise InvalidInput("grant must be True for the whole tool, or a command prefix such as 'git status'.")
    lasting = None if grant is False else "" if grant is True else grant
    return Decision("approved", by, arguments=None if args is None else _edited(args), grant=lasting)


def decider(by: Caller | None) -> Caller:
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
