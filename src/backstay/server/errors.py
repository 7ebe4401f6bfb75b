"""Turns every error into one kind of response."""

import logging
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from backstay import (
    BackstayError,
    DefinitionError,
    InvalidInput,
    ModelError,
    NotAllowed,
    NotFound,
    RuntimeUnavailable,
    StoreError,
    UndoItem,
)
from backstay.server.routing import json_response
from backstay.text import redact, storable

_log = logging.getLogger("backstay")  # It redacts what it is given.
_STATUS: dict[type, int] = {
    NotAllowed: 403,
    NotFound: 404,
    InvalidInput: 422,
    DefinitionError: 422,
    RuntimeUnavailable: 503,
    StoreError: 503,
    ModelError: 503,
    BackstayError: 409,
}


@dataclass(frozen=True)
class Error:
    """`error` names the kind, and `message` the cause and the remedy. Only an `UndoConflict` has `conflicts`."""

    error: str
    message: str
    conflicts: tuple[UndoItem, ...] = ()


class Refusal(BackstayError):
    """A refusal that is the server's own, and not the runtime's."""

    def __init__(self, status: int, name: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.name = name
        self.headers = headers


def not_signed_in(message: str) -> Refusal:
    """Return the refusal that asks for a bearer token."""
    return Refusal(401, "NotSignedIn", message, {"WWW-Authenticate": "Bearer"})


def refusal(error: Exception) -> Response:
    """Return the response for an error. What a client must not read goes to the log instead."""
    name = type(error).__name__
    message = str(error)
    headers = getattr(error, "headers", None)
    match error:
        case Refusal():
            status, name = error.status, error.name
        case HTTPException():
            status, message = error.status_code, f"{error.detail}. The routes are listed at /v1/openapi.json."
            name = HTTPStatus(status).phrase.replace(" ", "")
        case RequestValidationError():
            faults = (f"{'.'.join(map(str, each['loc'])):.100}: {each['msg']}" for each in error.errors()[:5])
            status, name, message = 422, "InvalidInput", f"The request does not fit. {'; '.join(faults)}."
        case StoreError():  # Its message names the host's files.
            _log.error("%s", error)
            status, message = 503, "The store cannot be used at the moment. The server's log says why."
        case BackstayError():
            status = next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
        case _:
            _log.error("A request failed: %s", "".join(traceback.format_exception_only(error)).strip(), exc_info=error)
            status, name, message = 500, "InternalError", "The request failed. The server's log says why."
    conflicts = redacted(getattr(error, "conflicts", ()))
    return json_response(Error(name, redact(storable(message)), conflicts), status, headers)


def redacted(items: Iterable[UndoItem]) -> tuple[UndoItem, ...]:
    """Return the items with secrets removed from their texts."""
    return tuple(
        replace(
            each,
            reason=redact(each.reason),
            diff=redact(each.diff),
            now=redact(each.now),
            would_be=redact(each.would_be),
        )
        for each in items
    )
