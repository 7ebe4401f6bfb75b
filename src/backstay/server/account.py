"""Routes about the caller: signing in and out, who they are, what they have spent, and what is remembered of them."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated
from urllib.parse import quote

from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse

from backstay import Caller, InvalidInput, Scope, Usage
from backstay.inputs import MAX_HITS, SESSION_SECONDS
from backstay.memory import Item
from backstay.server.dependencies import Id, State, View
from backstay.server.errors import not_signed_in
from backstay.server.middleware import cookie_name
from backstay.server.routing import Name, Page, Paging, RequestBody, Routes, json_response
from backstay.server.state import Limits
from backstay.types import LimitStatus

route = Routes("account")


@dataclass(frozen=True)
class Me:
    """`can` has `run`, `approve`, `administer` and `manage_users`. With `session`, the caller can sign out."""

    id: str
    tenant: str | None
    roles: list[str]
    can: dict[str, bool]
    session: bool
    limits: Limits


class SignIn(RequestBody):
    token: str


class NewMemory(RequestBody):
    """`agent` is one of the `fact_scopes` of an agent. The item that it `replaces` is forgotten."""

    text: str
    agent: str = ""
    replaces: Name | None = None


@route("GET /health")
async def health(state: State) -> dict[str, str]:
    """Check that the store answers."""
    await state.runtime.ping()
    return {"status": "ok"}


@route("GET /sign-in", 303, response_class=Response)
async def follow_link(request: Request, state: State, code: str) -> Response:
    """Spend a link's code on a browser session, and go to the web app."""
    if state.authenticate is None and (found := await state.runtime.users.sign_in(code, ["link"])):
        return _with_cookie(request, RedirectResponse("../", 303), found[1])
    return RedirectResponse("../" if request.state.caller else "../?link=spent", 303)


@route("POST /session")
async def sign_in(request: Request, state: State, body: SignIn) -> Response:
    """Trade a token for a browser session. It answers as `/me` does."""
    if state.authenticate is None and (found := await state.runtime.users.sign_in(body.token)):
        return _with_cookie(request, json_response(_me(state, found[0], session=True)), found[1])
    raise not_signed_in("That token is not known, or was revoked. `backstay users add` makes a new one.")


@route("DELETE /session", 204)
async def sign_out(request: Request, state: State) -> Response:
    await state.runtime.users.sign_out(request.cookies.get(cookie_name(request), ""))
    return _with_cookie(request, Response(None, 204), "")


@route("GET /me")
async def who_am_i(request: Request, state: State) -> Me:
    has_session = state.authenticate is None and cookie_name(request) in request.cookies
    return _me(state, request.state.caller, session=has_session)


@route("GET /usage")
async def get_usage(
    rt: View,
    since: Annotated[date | None, Query(ge=date(1970, 1, 2), le=date(9000, 1, 1))] = None,
    until: Annotated[date | None, Query(ge=date(1970, 1, 2), le=date(9000, 1, 1))] = None,
    tz: str = "UTC",
    agent: str | None = None,
    everyone: bool = False,
) -> Usage:
    """Return what was spent from the start of `since` to the start of `until`."""
    return await rt.usage(since=since, until=until, tz=tz, agent=agent, everyone=everyone)


@route("GET /limits")
async def list_limits(rt: View, page: Paging, everyone: bool = False) -> Page[LimitStatus]:
    """List the spend limits that bind the caller, or each caller of an admin's tenant, with what is used of each."""
    return page.within(await rt.limits(everyone=everyone))


@route("GET /memory")
async def list_memory(request: Request, rt: View, page: Paging, q: str = "", agent: str | None = None) -> Page[Item]:
    """List the caller's items, newest first, or the best hits for `q`. `agent` keeps those of one agent's scope."""
    scope = Scope(caller=request.state.caller.id, agent=agent or "")
    if q.strip():
        own = Scope(tenant=request.state.caller.tenant, caller=request.state.caller.id)
        scopes = await rt.memory.scopes(own) if agent is None else [scope]
        wanted = min((page.number or 0) + page.limit + 1, MAX_HITS)
        hits = {hit.id: hit for each in scopes for hit in await rt.memory.search(q, scope=each, k=wanted)}
        return page.within(sorted(hits.values(), key=lambda hit: (-hit.score, hit.id)))
    return page.of(
        await rt.memory.list(scope=None if agent is None else scope, limit=page.limit + 1, before=page.cursor)
    )


@route("POST /memory", 201)
async def add_memory(request: Request, rt: View, body: NewMemory) -> dict[str, str]:
    """Keep a fact about the caller. It is refused if no agent would recall it."""
    rt.require_role("member", "add to memory")
    if not any(body.agent in each.fact_scopes for each in await rt.agents.list()):
        why = f"{body.agent!r:.80} is no agent with a memory of its own" if body.agent else "no agents share a memory"
        raise InvalidInput(f"The fact would never be recalled: {why}. Choose an agent that has a memory.")
    scope = Scope(caller=request.state.caller.id, agent=body.agent)
    return {"id": await rt.memory.add(body.text, scope=scope, replaces=body.replaces)}


@route("DELETE /memory/{item}")
async def forget(rt: View, item: Id) -> None:
    await rt.memory.forget(item)


def _me(state: State, caller: Caller, *, session: bool) -> Me:
    view = state.runtime.as_caller(caller)
    can = {"run": view.has_role("member"), "approve": view.has_role("approver"), "administer": view.has_role("admin")}
    can["manage_users"] = can["administer"] and state.authenticate is None
    return Me(id=caller.id, tenant=caller.tenant, roles=[*caller.roles], can=can, session=session, limits=state.limits)


def _with_cookie(request: Request, response: Response, session: str) -> Response:
    """Set the session cookie on a response, or clear it if `session` is empty."""
    path = quote(request.scope.get("root_path", "")) or "/"
    age = SESSION_SECONDS if session else 0
    secure = request.scope["scheme"] == "https" or request.headers.get("X-Forwarded-Proto") == "https"
    response.set_cookie(cookie_name(request), session, age, path=path, secure=secure, httponly=True, samesite="lax")
    return response
