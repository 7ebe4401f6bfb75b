"""Puts the app together, and describes it in OpenAPI."""

import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException

from backstay import AsyncRuntime, BackstayError, Runtime
from backstay.server import (
    account,
    agents,
    agui,
    decisions,
    learning,
    live,
    operations,
    rendering,
    runs,
    threads,
    users,
    waits,
    web,
)
from backstay.server.errors import Error, refusal
from backstay.server.middleware import OPEN_ROUTES, AdmissionMiddleware
from backstay.server.state import AppState, Authenticate, Context, Limits

_ROUTES = (
    account.route,
    threads.route,
    runs.route,
    decisions.route,
    waits.route,
    agents.route,
    learning.route,
    operations.route,
    rendering.route,
    live.route,
    users.route,
)


def create_app(
    runtime: Runtime | AsyncRuntime,
    *,
    authenticate: Authenticate | None = None,
    context: Context | None = None,
    hosts: Sequence[str] | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """Return an ASGI app with the API and the web app, to serve or to mount. It does not close the runtime.

    Args:
        authenticate: Returns a request's `Caller`, or None for a stranger. By default the store's users sign in.
        context: Returns a run's context, given the caller, the agent's name and the client's `context`.
            By default a run has none.
        hosts: The names that it answers to, beside localhost and addresses. With `authenticate`, by default any.
        limits: The limits on sizes and rates.
    """
    if isinstance(hosts, str):
        hosts = [hosts]
    accepts_any_host = authenticate is not None and hosts is None
    names = None if accepts_any_host else [each.strip().lower() for each in hosts or ()]
    state = AppState(runtime, authenticate=authenticate, context=context, hosts=names, limits=limits or Limits())

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await state.on_runtime_loop(state.runtime.open)  # Unfinished runs must go on before any request comes.
        yield

    app = FastAPI(openapi_url="/v1/openapi.json", docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.backstay = state
    app.add_middleware(AdmissionMiddleware, state=state)
    for kind in (BackstayError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    for router in (*(each.router for each in _ROUTES), agui.router):
        app.router.routes += router.routes  # `include_router` would analyse each of them again, for every app
    web.include(app)
    vars(app)["openapi"] = functools.cache(lambda: _openapi_document(app))
    return app


def stop_streams(app: FastAPI) -> None:
    """End the app's open streams and long polls, which would otherwise hold up a server's shutdown."""
    app.state.backstay.stop()


async def _refuse(_: Request, error: Exception) -> Response:
    return refusal(error)


def _openapi_document(app: FastAPI) -> dict[str, Any]:
    """Return the OpenAPI document. FastAPI describes the requests, and msgspec the types of the responses."""
    document = get_openapi(title="Backstay", version=version("backstay"), routes=app.routes)
    answers = {name: answer for each in _ROUTES for name, answer in each.responses.items()}
    (error, *schemas), response_schemas = msgspec.json.schema_components(
        [Error, *(kind for _, kind in answers.values())], ref_template="#/components/schemas/{name}"
    )
    by_name = dict(zip(answers, schemas, strict=True))
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            responses = operation["responses"]
            if (name := operation["operationId"]) in answers:
                responses[str(answers[name][0])]["content"] = {"application/json": {"schema": by_name[name]}}
            responses.pop("422", None)
            responses["default"] = {"description": "Refused", "content": {"application/json": {"schema": error}}}
            operation["security"] = [] if (method.upper(), path) in OPEN_ROUTES else [{"token": []}]
    request_schemas = {
        name: each for name, each in document["components"]["schemas"].items() if "ValidationError" not in name
    }
    schemes = {"token": {"type": "http", "scheme": "bearer"}}
    return {**document, "components": {"schemas": request_schemas | response_schemas, "securitySchemes": schemes}}
