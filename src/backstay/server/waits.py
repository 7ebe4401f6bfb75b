"""Routes for the calls that wait for a result."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from backstay import ClientWait, ResultWait, TimeWait, Wait
from backstay.server.dependencies import View
from backstay.server.routing import Name, Page, Paging, RequestBody, Routes
from backstay.text import redact, redact_value
from backstay.types import Resolution

W = TypeVar("W", bound=Wait)
route = Routes("waits")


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
async def list_waits(rt: View, page: Paging) -> Page[ResultWait | TimeWait | ClientWait]:
    """List the tenant's calls that wait under a key, in the order of their keys. It is for admins."""
    found = await rt.waits(limit=page.limit + 1, after=page.cursor)
    return page.of([redacted_wait(each) for each in found], lambda each: each.key)


@route("POST /waits/resolve")
async def resolve(rt: View, body: NewResult) -> ResolutionResponse:
    """Give a call its result. A client tool's call is resolved by its run's caller, and any other by an admin."""
    return ResolutionResponse(body.key, await rt.resolve(body.key, body.result, error=body.error))


def redacted_wait(wait: W) -> W:
    """Return a wait with secrets redacted. What a person decides or a client carries out stays exact."""
    if not isinstance(wait, ResultWait):
        return wait
    return dataclasses.replace(
        wait, arguments=redact_value(wait.arguments), note=redact(wait.note), metadata=redact_value(wait.metadata)
    )
