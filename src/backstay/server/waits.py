"""Routes for the calls that wait for a result."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from backstay import Approval, ResultWait, Wait
from backstay.server.dependencies import View
from backstay.server.routing import Name, Page, Paging, RequestBody, Routes
from backstay.text import redact_value
from backstay.types import Resolution

route = Routes("waits")


@dataclass(frozen=True)
class WaitResponse:
    """Something that a run waits for. A field that its `kind` does not have is null.

    `kind` is "result", "time", "client" or "subagent", or else that of the approval whose id is `approval`.
    """

    kind: str
    run: str
    asked_by: str
    call: str | None
    tool: str | None
    arguments: Mapping[str, Any] | None
    since: datetime | None
    deadline: datetime | None
    key: str | None
    note: str | None
    metadata: Mapping[str, Any] | None
    schema: Mapping[str, Any] | None
    rejected: str | None
    approval: str | None
    agent: str | None
    child: str | None


class NewResult(RequestBody):
    """Give either the `result`, or an `error` that fails the call."""

    key: Name
    result: Any = None
    error: str | None = None


@dataclass(frozen=True)
class ResolutionResponse:
    """`resolution` says whether the call has the result, or why not."""

    key: str
    resolution: Resolution


@route("GET /waits")
async def list_waits(rt: View, page: Paging) -> Page[WaitResponse]:
    """List the tenant's calls that wait under a key, in the order of their keys. It is for admins."""
    found = await rt.waits(limit=page.limit + 1, after=page.cursor)
    return page.of([wait_response(each) for each in found], lambda each: each.key)


@route("POST /waits/resolve")
async def resolve(rt: View, body: NewResult) -> ResolutionResponse:
    """Give a call its result. A client tool's call is resolved by its run's caller, and any other by an admin."""
    return ResolutionResponse(body.key, await rt.resolve(body.key, body.result, error=body.error))


def wait_response(wait: Wait) -> WaitResponse:
    """Return a wait as it is sent to a client. Secrets are redacted, except from a call to decide or to carry out."""
    given: dict[str, Any] = {field.name: getattr(wait, field.name, None) for field in dataclasses.fields(WaitResponse)}
    if isinstance(wait, Approval):
        given |= {"approval": wait.id, "since": wait.asked_at}
    elif isinstance(wait, ResultWait):
        given |= {name: redact_value(given[name]) for name in ("arguments", "note", "metadata")}
    return WaitResponse(**given)
