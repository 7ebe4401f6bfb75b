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
from backstay.server import account, agui, decisions, learning, library, runs, threads, web
from backstay.server.errors import Error, refusal
from backstay.server.front import OPEN, Front
from backstay.server.site import Authenticate, Context, Limits, Site

_ROUTES = (account.route, threads.route, runs.route, decisions.route, library.route, learning.route)


def create_app(
    runtime: Runtime | AsyncRuntime,
    *,
    authenticate: Authenticate | None = None,
    context: Context | None = None,
    hosts: Sequence[str] | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """The API and the web app over a runtime, to serve or to mount. Closing the runtime is left to its owner.

    Args:
        authenticate: From a request to its `Caller`, or None for a stranger. By default the store's users.
        context: From the caller, the agent's name and the client's `context` to the run's. By default there is none.
        hosts: The names that it answers to, beside localhost and addresses. With `authenticate`, by default any.
        limits: On sizes and rates.
    """
    names = [each.strip().lower() for each in ([hosts] if isinstance(hosts, str) else hosts or ())]
    site = Site(runtime, authenticate, context, None if authenticate and hosts is None else names, limits or Limits())

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await site.on_loop(site.runtime.open)  # so that unfinished runs go on before anyone asks
        yield

    app = FastAPI(openapi_url="/v1/openapi.json", docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.site = site
    app.add_middleware(Front, site=site)
    for kind in (BackstayError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    for router in (*(each.router for each in _ROUTES), agui.router):
        app.router.routes += router.routes  # `include_router` would analyse each of them again, for every app
    web.include(app)
    vars(app)["openapi"] = functools.cache(lambda: _described(app))
    return app


def stop_streams(app: FastAPI) -> None:
    """End the app's open streams and long polls, which would otherwise hold up a server's shutdown."""
    app.state.site.stop()


async def _refuse(_: Request, error: Exception) -> Response:
    return refusal(error)


def _described(app: FastAPI) -> dict[str, Any]:
    """FastAPI knows the requests. The answers are the runtime's types, which msgspec describes."""
    document = get_openapi(title="Backstay", version=version("backstay"), routes=app.routes)
    answers = {name: answer for each in _ROUTES for name, answer in each.answers.items()}
    (error, *schemas), named = msgspec.json.schema_components(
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
            operation["security"] = [] if (method.upper(), path) in OPEN else [{"token": []}]
    asked = {name: each for name, each in document["components"]["schemas"].items() if "ValidationError" not in name}
    schemes = {"token": {"type": "http", "scheme": "bearer"}}
    return {**document, "components": {"schemas": asked | named, "securitySchemes": schemes}}
