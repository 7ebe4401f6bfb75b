"""Signing in, the checks on where a request comes from, the limits, and mounting in a host's app."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, HTTPException

from backstay import AsyncRuntime, Caller, DefinitionError, InvalidInput, NotAllowed, Runtime
from backstay.journal import clock
from backstay.server import Limits, create_app, sse, state
from tests.server import desk
from tests.server.conftest import client_of, on_both_stores

CSRF = {"X-Backstay-CSRF": "1"}


@on_both_stores
async def test_a_link_signs_one_browser_in_until_the_user_is_revoked(rt, app, ann):
    code, browser, other = await rt.users.link("ann", tenant="acme"), client_of(app), client_of(app)
    assert await client_of(app, code).refused("GET /me") == (401, "NotSignedIn")
    opened = await browser.get("/sign-in", params={"code": code})
    assert str(opened.next_request.url) == "http://localhost/"
    assert "HttpOnly" in opened.headers["Set-Cookie"] and "SameSite=lax" in opened.headers["Set-Cookie"]
    me = await browser.ok("GET /me")
    assert (me["id"], me["session"]) == ("ann", True)
    assert me["can"] == {"run": True, "approve": False, "administer": False, "manage_users": False}
    assert (await other.get("/sign-in", params={"code": code})).headers["Location"].endswith("link=spent")
    assert await other.refused("GET /me") == (401, "NotSignedIn")

    await rt.users.revoke("ann", tenant="acme")
    await rt.users.add("ann", tenant="acme")
    assert await browser.refused("GET /me") == await ann.refused("GET /me") == (401, "NotSignedIn")


async def test_signing_out_ends_the_session_and_not_only_the_cookie(rt, app):
    browser, token = client_of(app, base="https://localhost/v1"), await rt.users.add("ann")
    assert await browser.refused("POST /session", {"token": "bst_wrong"}) == (401, "NotSignedIn")
    assert "Secure" in (await browser.post("/session", json={"token": f" {token}\n"})).headers["Set-Cookie"]
    kept = {"Cookie": f"backstay={browser.cookies['backstay']}"}
    assert (await client_of(app).get("/me", headers=kept)).status_code == 200
    await browser.delete("/session", headers=CSRF)
    assert not browser.cookies and (await client_of(app).get("/me", headers=kept)).status_code == 401


async def test_links_and_sessions_expire_and_tokens_do_not(rt, app, ann, monkeypatch):
    browser, now = client_of(app), clock.now()
    await browser.get("/sign-in", params={"code": await rt.users.link("ann", tenant="acme")})
    code = await rt.users.link("ann", tenant="acme")
    monkeypatch.setattr(clock, "now", lambda: now + 2 * 86400)
    assert await client_of(app).refused("POST /session", {"token": code}) == (401, "NotSignedIn")
    await browser.ok("GET /me")
    monkeypatch.setattr(clock, "now", lambda: now + 31 * 86400)
    assert await browser.refused("GET /me") == (401, "NotSignedIn")
    await ann.ok("GET /me")


async def test_the_store_holds_no_token_and_a_new_role_applies_at_once(rt, app, store):
    token = await rt.users.add("ann")
    assert not any(
        token[4:].encode() in each.read_bytes() for each in store.parent.glob("agents.db*") if each.is_file()
    )
    await rt.users.add("ann", roles=["viewer", "finance"])
    await rt.users.add("ann")
    assert (await client_of(app, token).ok("GET /me"))["roles"] == ["viewer", "finance"]
    with pytest.raises(InvalidInput, match="Did you mean 'viewer'"):
        await rt.users.add("bob", roles=["Veiwer"])
    with pytest.raises(NotAllowed):
        await rt.as_caller(Caller("ann", ["admin"])).users.add("bob")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 403),
        (CSRF, 201),
        (CSRF | {"Origin": "http://localhost"}, 201),
        (CSRF | {"Origin": "http://localhost:3000"}, 403),
        (CSRF | {"Origin": "null"}, 403),
        (CSRF | {"Sec-Fetch-Site": "same-site"}, 403),
        (CSRF | {"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.test"}, 201),
    ],
)
async def test_a_cookie_changes_nothing_from_another_sites_page(rt, app, headers, status):
    browser = client_of(app)
    await browser.ok("POST /session", {"token": await rt.users.add("ann")})
    assert (await browser.post("/threads", headers=headers)).status_code == status
    assert len(await browser.items("/threads")) == (status == 201)


async def test_it_answers_only_to_its_own_names_and_to_addresses(rt):
    client = client_of(create_app(rt, hosts=["Agents.test"]), await rt.users.add("ann"))
    hosts = {"agents.test:443": 200, "LOCALHOST.": 200, "127.0.0.1:80": 200, "[::1]:80": 200}
    for host, status in (hosts | {"other.test": 400, "localhost.other.test": 400, "[": 400, "": 400}).items():
        assert (await client.get("/me", headers={"Host": host})).status_code == status, host
    assert (await client.get("/health", headers={"Host": "other.test"})).json() == {"status": "ok"}


async def test_a_body_or_an_upload_over_its_limit_is_refused_without_being_read(rt):
    client, sent = client_of(create_app(rt, limits=Limits(body=100, upload=1000)), await rt.users.add("ann")), []

    async def endless():
        while True:
            sent.append(1)
            yield b"x" * 100

    assert await client.refused("POST /runs", {"agent": "desk", "prompt": "x" * 100}) == (413, "TooLarge")
    assert (await client.post("/uploads?name=a.txt", content=b"x" * 1000)).status_code == 201
    assert (await client.post("/uploads?name=a.txt", content=endless())).status_code == 413
    assert len(sent) == 11
    with pytest.raises(DefinitionError, match="rate"):
        Limits(rate=0)


async def test_each_caller_has_a_rate_of_their_own(rt, monkeypatch):
    monkeypatch.setattr(state, "time", stopped := SimpleNamespace(monotonic=lambda: 0))
    app = create_app(rt, limits=Limits(rate=3))
    ann, bob = [client_of(app, await rt.users.add(name)) for name in ("ann", "bob")]
    assert [(await client_of(app).get("/me")).status_code for _ in range(4)] == [401, 401, 401, 429]
    answers = [await ann.get("/me") for _ in range(4)]
    assert [each.status_code for each in answers] == [200, 200, 200, 429]
    assert answers[-1].headers["Retry-After"] == "20"
    assert (await bob.get("/me")).is_success and (await ann.get("/health")).is_success
    stopped.monotonic = lambda: 20
    assert [(await ann.get("/me")).status_code for _ in range(2)] == [200, 429]


async def test_a_callers_open_streams_are_limited(rt, tmp_path):
    ann = client_of(create_app(rt, limits=Limits(streams=1)), await rt.users.add("ann"))
    run = await ann.ok("POST /runs", {"agent": "desk", "prompt": f"hold {tmp_path}/go"})
    both = [asyncio.create_task(ann.get(f"/runs/{run['id']}/events")) for _ in range(2)]
    assert (await next(asyncio.as_completed(both))).status_code == 429
    (tmp_path / "go").touch()
    await asyncio.wait(both)
    assert (await ann.events(run))[-1] == {"type": "end"}


async def test_a_callers_uploads_at_once_are_limited(ann, boss):
    go_on = asyncio.Event()

    async def slowly():
        yield b"one "
        await go_on.wait()
        yield b"two"

    five = [asyncio.create_task(ann.post("/uploads?name=a.txt", content=slowly())) for _ in range(5)]
    assert (await next(asyncio.as_completed(five))).status_code == 429
    assert (await boss.post("/uploads?name=a.txt", content=b"his")).status_code == 201
    go_on.set()
    assert sorted(each.status_code for each in await asyncio.gather(*five)) == [201, 201, 201, 201, 429]
    assert (await ann.post("/uploads?name=a.txt", content=b"more")).status_code == 201


@pytest.mark.parametrize(("kind", "later"), [(AsyncRuntime, None), (Runtime, Caller("boss", ["member"]))])
async def test_a_stream_ends_once_its_reader_is_revoked_or_has_other_roles(kind, later, store, tmp_path, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE", 0.01)
    runtime, callers = kind(store, **desk.settings(tmp_path / "work")), iter([Caller("boss", ["admin"])] * 4)
    boss = client_of(create_app(runtime, authenticate=lambda request: next(callers, later)))
    run = await boss.ok("POST /runs", {"agent": "desk", "prompt": f"hold {tmp_path}/never"})
    heard = (await boss.get(f"/runs/{run['id']}/events")).text
    assert (heard.count(":\n\n"), "event: end" in heard) == (2, False)
    await (runtime.close(0) if kind is AsyncRuntime else asyncio.to_thread(runtime.close, 0))


@pytest.mark.parametrize(
    "body", [b"{", b"\xff\xfe", b"[" * 100_000, b'{"agent": "desk", "prompt": "x", "\\ud800": 1}', b'{"agent": NaN}']
)
async def test_broken_json_is_refused_in_the_usual_shape(ann, body):
    response = await ann.post("/runs", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code in (400, 422) and response.json()["message"]


@pytest.mark.parametrize("kind", [Runtime, AsyncRuntime])
async def test_a_host_mounts_it_under_a_prefix_with_its_own_callers(kind, store, tmp_path):
    runtime, contexts = kind(store, **desk.settings(tmp_path / "work")), []

    def who(request):
        assert threading.current_thread() is not threading.main_thread()
        if (name := request.headers.get("X-User")) == "banned":
            raise HTTPException(403, "Banned")
        return name and Caller(name, ["approver"], "shop")

    async def context(caller, agent, given):
        contexts.append((caller.id, agent, given))

    host = FastAPI()
    host.mount("/my tools/agents", create_app(runtime, authenticate=who, context=context))
    client = client_of(host, base="http://shop.test/my tools/agents/v1")
    assert await client.refused("GET /runs") == (401, "NotSignedIn")
    assert (await client.get("/runs", headers={"X-User": "banned"})).status_code == 403
    client.headers["X-User"] = "ann"
    run = await client.run("refund", run_id="a/b", context={"page": 3})
    await client.ok(f"POST /approvals/{run['approvals'][0]['id']}/approve")
    events = await client.events({"id": "a%2Fb"})
    assert (events[-2]["output"], contexts) == ("Done: Refunded 500.", [("ann", "desk", {"page": 3})])
    assert (await client.ok("GET /openapi.json"))["servers"] == [{"url": "/my tools/agents"}]
    assert "text/html" in (await client.get("http://shop.test/my tools/agents/")).headers["Content-Type"]

    await (runtime.close() if kind is AsyncRuntime else asyncio.to_thread(runtime.close))
    assert (await client.get("/health")).status_code == 503


async def test_under_a_prefix_the_cookie_and_the_redirect_stay_within_it(rt, app, ann):
    host = FastAPI()
    host.mount("/agents", app)
    browser = client_of(host, base="http://localhost:81/agents/v1")
    opened = await browser.get("/sign-in", params={"code": await rt.users.link("ann", tenant="acme")})
    assert str(opened.next_request.url) == "http://localhost:81/agents/"
    assert opened.headers["Set-Cookie"].startswith("backstay_81=") and "Path=/agents;" in opened.headers["Set-Cookie"]
    assert (await browser.ok("GET /me"))["id"] == "ann"


async def test_a_fault_in_the_hosts_function_admits_nobody_and_tells_the_client_nothing(rt, caplog):
    response = await client_of(create_app(rt, authenticate=lambda request: {}["private detail"])).get("/me")
    assert response.status_code == 500 and "private" not in response.text and "private detail" in caplog.text
