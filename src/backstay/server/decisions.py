"""Routes for approvals, grants, actions and undo."""

import dataclasses
from typing import Any

from pydantic import StrictBool

from backstay import Action, Approval, AsyncRuntime, UndoItem, UndoReport
from backstay.server.dependencies import Id, View
from backstay.server.errors import redacted
from backstay.server.routing import Name, Page, Paging, RequestBody, Routes
from backstay.text import redact_value
from backstay.types import UndoOptions

route = Routes("approvals and undo")


@dataclasses.dataclass(frozen=True)
class Offered(Approval):
    """An approval, and whether this caller may approve or answer it.

    `request` has the caller's messages that led to it, and `said_since` those with which they have overtaken its run.
    """

    may_approve: bool = False
    request: tuple[str, ...] = ()
    said_since: tuple[str, ...] = ()


class Consent(RequestBody):
    """`args` replaces all the call's arguments. `grant` also allows the tool, or a command prefix, for the thread."""

    args: dict[str, Any] | None = None
    grant: StrictBool | str = False


class Denial(RequestBody):
    reason: str = ""


class AnswerBody(RequestBody):
    value: Any


class UndoBody(RequestBody):
    """`skip` and `force` name places to leave or to overwrite. True means all those that are in conflict.

    With a dry run's `digest` as `expect`, it is a 409 unless it would still do exactly what that showed.
    """

    dry_run: bool = False
    expect: Name | None = None
    skip: StrictBool | tuple[Name, ...] = ()
    force: StrictBool | tuple[Name, ...] = ()


@route("GET /approvals")
async def list_approvals(rt: View, page: Paging) -> Page[Offered]:
    """List the pending approvals, oldest first. Their arguments are whole and exact."""
    found = await rt.approvals(limit=page.limit + 1, after=page.cursor)
    return page.of(await _offered(rt, found))


@route("GET /approvals/{approval}")
async def get_approval(rt: View, approval: Id) -> Offered:
    (offered,) = await _offered(rt, [await rt.approval(approval)])
    return offered


@route("GET /runs/{run}/approvals")
async def list_approvals_of_run(rt: View, run: Id, page: Paging) -> Page[Offered]:
    """List all that the run and its subagents have asked, with the decisions."""
    start = page.number or 0
    found = await rt.approvals(run, start=start, limit=page.limit + 1)
    return page.of(await _offered(rt, found), lambda _: start + page.limit)


@route("POST /approvals/{approval}/approve")
async def approve(rt: View, approval: Id, body: Consent | None = None) -> Approval:
    return await rt.approve(approval, **dict(body or Consent()))


@route("POST /approvals/{approval}/deny")
async def deny(rt: View, approval: Id, body: Denial | None = None) -> Approval:
    return await rt.deny(approval, reason=body.reason if body else "")


@route("POST /approvals/{approval}/answer")
async def answer(rt: View, approval: Id, body: AnswerBody) -> Approval:
    """Answer a question, or say with true or false whether an interrupted call happened."""
    return await rt.answer(approval, body.value)


@route("DELETE /grants/{approval}")
async def revoke_grant(rt: View, approval: Id) -> None:
    await rt.revoke(approval)


@route("GET /runs/{run}/actions")
async def list_actions(rt: View, run: Id, page: Paging) -> Page[Action]:
    """List the calls that were not reads, with those of its subagents, oldest first."""
    found = page.within(await rt.actions(run))
    return Page([dataclasses.replace(a, arguments=redact_value(a.arguments)) for a in found.items], found.next)


@route("GET /runs/{run}/diff")
async def get_diff(rt: View, run: Id, page: Paging) -> Page[UndoItem]:
    """List what the run changed, place by place."""
    found = page.within(await rt.diff(run))
    return Page([*redacted(found.items)], found.next)


@route("GET /runs/{run}/undo-options")
async def get_undo_options(rt: View, run: Id) -> UndoOptions:
    """Say which of the run's actions this caller can undo or redo, and whether they can rewind to it."""
    return await rt.undo_options(run)


@route("POST /runs/{run}/undo")
async def undo_run(rt: View, run: Id, body: UndoBody | None = None) -> UndoReport:
    """Take back all of a run's actions. A dry run shows the diffs and conflicts; otherwise a conflict is a 409."""
    return _redacted_report(await rt.undo(run, **dict(body or UndoBody())))


@route("POST /runs/{run}/redo")
async def redo_run(rt: View, run: Id, body: UndoBody | None = None) -> UndoReport:
    return _redacted_report(await rt.redo(run, **dict(body or UndoBody())))


@route("POST /runs/{run}/rewind")
async def rewind(rt: View, run: Id, body: UndoBody | None = None) -> UndoReport:
    """Undo a run and the later ones of its thread, and take them out of the model's context."""
    return _redacted_report(await rt.rewind(run, **dict(body or UndoBody())))


@route("POST /actions/{action}/undo")
async def undo_action(rt: View, action: Id, body: UndoBody | None = None) -> UndoReport:
    return await undo_run(rt, action, body)


@route("POST /actions/{action}/redo")
async def redo_action(rt: View, action: Id, body: UndoBody | None = None) -> UndoReport:
    return await redo_run(rt, action, body)


async def _offered(rt: AsyncRuntime, approvals: list[Approval]) -> list[Offered]:
    allowed = await rt.may_approve(approvals)
    contexts = await rt.approval_contexts(approvals)
    return [
        Offered(**vars(each), **vars(context), may_approve=may)
        for each, may, context in zip(approvals, allowed, contexts, strict=True)
    ]


def _redacted_report(report: UndoReport) -> UndoReport:
    names = ("reverted", "irreversible", "skipped", "conflicts")
    lists: dict[str, Any] = {name: redacted(getattr(report, name)) for name in names}
    return dataclasses.replace(report, **lists)
