"""Routes by which a person decides what may happen, and takes back what did."""

import dataclasses
from typing import Any

from pydantic import StrictBool

from backstay.core.redact import redact_value
from backstay.engine.views import Approval
from backstay.runtime.inspection import Offered
from backstay.server.errors import redacted
from backstay.server.front import Browse, Id, View
from backstay.server.shapes import Name, Page, Paging, RequestBody, Routes
from backstay.undo.report import Action, UndoItem, UndoReport

route = Routes("approvals and undo")


class Consent(RequestBody):
    """`args` replaces all the call's arguments. `grant` also allows the tool, or a command prefix, for the thread."""

    args: dict[str, Any] | None = None
    grant: StrictBool | str = False


class Denial(RequestBody):
    reason: str = ""


class AnswerBody(RequestBody):
    value: Any


class UndoBody(RequestBody):
    """`skip` and `force` name places to leave or to overwrite. True means all those that are in conflict."""

    dry_run: bool = False
    skip: StrictBool | tuple[Name, ...] = ()
    force: StrictBool | tuple[Name, ...] = ()


@route("GET /approvals")
async def list_approvals(rt: View, browse: Browse, page: Paging) -> Page[Offered]:
    """The pending ones, oldest first. Their arguments are whole and exact."""
    found = await rt.approvals(limit=page.limit + 1, after=page.cursor)
    return page.of(await browse.approvals([each.id for each in found]))


@route("GET /approvals/{approval}")
async def get_approval(browse: Browse, approval: Id) -> Offered:
    return (await browse.approvals([approval]))[0]


@route("GET /runs/{run}/approvals")
async def list_approvals_of_run(browse: Browse, run: Id, page: Paging) -> Page[Offered]:
    """All that the run and its subagents have asked, with the decisions."""
    start = page.number or 0
    return page.of(await browse.approvals_of(run, start, page.limit + 1), lambda _: start + page.limit)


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
    """The calls that were not reads, with those of its subagents, oldest first."""
    found = page.within(await rt.actions(run))
    return Page([dataclasses.replace(a, arguments=redact_value(a.arguments)) for a in found.items], found.next)


@route("GET /runs/{run}/diff")
async def get_diff(browse: Browse, run: Id, page: Paging) -> Page[UndoItem]:
    """What the run changed, place by place."""
    found = page.within(await browse.diff(run))
    return Page([*redacted(found.items)], found.next)


@route("POST /runs/{run}/undo")
async def undo_run(rt: View, run: Id, body: UndoBody | None = None) -> UndoReport:
    """Take back all of a run's actions. A dry run shows the diffs and conflicts; otherwise a conflict is a 409."""
    return _shown(await rt.undo(run, **dict(body or UndoBody())))


@route("POST /runs/{run}/redo")
async def redo_run(rt: View, run: Id, body: UndoBody | None = None) -> UndoReport:
    return _shown(await rt.redo(run, **dict(body or UndoBody())))


@route("POST /runs/{run}/rewind")
async def rewind(rt: View, run: Id, body: UndoBody | None = None) -> UndoReport:
    """Undo a run and the later ones of its thread, and take them out of the model's context."""
    return _shown(await rt.rewind(run, **dict(body or UndoBody())))


@route("POST /actions/{action}/undo")
async def undo_action(rt: View, action: Id, body: UndoBody | None = None) -> UndoReport:
    return await undo_run(rt, action, body)


@route("POST /actions/{action}/redo")
async def redo_action(rt: View, action: Id, body: UndoBody | None = None) -> UndoReport:
    return await redo_run(rt, action, body)


def _shown(report: UndoReport) -> UndoReport:
    lists: dict[str, Any] = {name: redacted(items) for name, items in vars(report).items() if name != "partial"}
    return dataclasses.replace(report, **lists)
