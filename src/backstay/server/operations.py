"""Routes for operators: the health of the queue, metrics, tracebacks, changes to many runs at once, and erasure."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Response
from pydantic import Field

from backstay import Status
from backstay.server.dependencies import View
from backstay.server.routing import Name, NewBudget, Page, Paging, RequestBody, Routes
from backstay.types import BulkResult, Erasure, Health, ToolTraceback

route = Routes("operations")
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
_TEXT: dict[int, Any] = {200: {"content": {"text/plain": {}}}}


class RunChoice(RequestBody):
    """The runs to change, by at least one filter. With `dry_run`, nothing changes."""

    status: Status | None = None
    reason: Name | None = None
    since: datetime | None = None
    until: datetime | None = None
    agent: Name | None = None
    caller: Name | None = None
    group: Name | None = None
    limit: Annotated[int, Field(ge=1, le=10_000)] = 1000
    dry_run: bool = False


class ResumedRuns(RunChoice):
    """The runs to resume. `budget` overrides the fields that it gives."""

    budget: NewBudget | None = None


class NewErasure(RequestBody):
    """The id of the person to erase. It is in the body, so that it stays out of access logs."""

    caller: Name
    dry_run: bool = False


@route("GET /status")
async def get_status(rt: View) -> Health:
    """Return the health of the queue. An admin gets their tenant's, and a store operator that of the whole store."""
    return await rt.operations.health()


@route("GET /metrics", responses=_TEXT, response_class=Response)
async def get_metrics(rt: View) -> Response:
    """Return what `/status` does, for Prometheus."""
    return Response(await rt.operations.prometheus(), media_type=_PROMETHEUS)


@route("GET /tracebacks")
async def list_tracebacks(rt: View, page: Paging, run_id: str | None = None) -> Page[ToolTraceback]:
    """List the unexpected exceptions of tools, newest first. It is for store operators, and admins in no tenant."""
    return page.of(await rt.operations.tracebacks(run_id, limit=page.limit + 1, before=page.cursor))


@route("POST /bulk/resume")
async def resume_runs(rt: View, body: ResumedRuns) -> BulkResult:
    """Resume the tenant's matching runs that failed, stopped or are held by a backup. It is for admins."""
    budget = body.budget.budget() if body.budget else None
    return await rt.operations.resume_runs(budget=budget, **body.model_dump(exclude={"budget"}))


@route("POST /bulk/cancel")
async def cancel_runs(rt: View, body: RunChoice) -> BulkResult:
    """Cancel the tenant's matching runs that are unfinished. It is for admins."""
    return await rt.operations.cancel_runs(**body.model_dump())


@route("POST /erasures")
async def erase_caller(rt: View, body: NewErasure) -> Erasure:
    """Remove for good all that is stored about a person of the tenant. It is for admins."""
    return await rt.erase(body.caller, dry_run=body.dry_run)
