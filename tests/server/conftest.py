import os

import httpx
import pytest

from backstay import AsyncRuntime, Caller, Runtime
from backstay.server import create_app
from tests.postgres import STORES, postgres_server, postgres_store
from tests.server import desk
from tests.server.serving import Served, events_in

__all__ = ["postgres_server", "postgres_store"]


class Client(httpx.AsyncClient):
    async def ok(self, line, body=None, **params):
        method, path = line.split(" ", 1)
        response = await self.request(method, path, json=body, params=params or None)
        assert response.is_success, (line, response.text)
        return response.json() if response.content else None

    async def refused(self, line, body=None, **params):
        method, path = line.split(" ", 1)
        response = await self.request(method, path, json=body, params=params or None)
        assert response.is_client_error, (line, response.text)
        return response.status_code, response.json()["error"]

    async def items(self, path, **params):
        """Of every page."""
        page = await self.ok(f"GET {path}", **params)
        return page["items"] + (await self.items(path, **params | {"cursor": page["next"]}) if page["next"] else [])

    async def run(self, prompt, agent="desk", **more):
        return await self.settled(await self.ok("POST /runs", {"agent": agent, "prompt": prompt, **more}))

    async def settled(self, run):
        return await self.ok(f"GET /runs/{run['id'].replace('/', '%2F')}", wait=60)

    async def events(self, run, **how):
        return list(events_in((await self.get(f"/runs/{run['id']}/events", **how)).text.splitlines()))


async def propose(view, run):
    return (await view.learning.propose("refunds", request="Name the unit.", runs=[run["id"]])).proposals[0]


async def furnish(rt, owner):
    """One of each thing that has an id, made by the admin `owner`. They are keyed as the routes' parameters are."""
    await owner.ok("PUT /skills/refunds", {"text": desk.SKILL.format("Ask first.")})
    await owner.ok("PUT /agents/helper", {"skills": ["refunds"], "tools": ["write_file"], "instructions": "Be brief."})
    upload = (await owner.post("/uploads?name=a.txt", content=b"notes")).json()["id"]
    run = await owner.run("write a.txt one", "helper", uploads=[upload], skill="refunds")
    me, weekly = await owner.ok("GET /me"), {"agent": "desk", "prompt": "tick", "cron": "0 9 29 2 *"}
    return {
        "agent": "helper",
        "skill": "refunds",
        "upload": upload,
        "run": run["id"],
        "thread": run["thread"],
        "action": (await owner.items(f"/runs/{run['id']}/actions"))[0]["id"],
        "approval": (await owner.run("refund"))["approvals"][0]["id"],
        "item": (await owner.ok("POST /memory", {"text": "Likes tea"}))["id"],
        "schedule": (await owner.ok("POST /schedules", weekly))["id"],
        "proposal": (await propose(rt.as_caller(Caller(me["id"], me["roles"], me["tenant"])), run)).id,
        "user": (await owner.ok("POST /users", {"name": "newcomer"}))["id"],
        "index": "0",
        "number": "0",
    }


def client_of(app, token=None, base="http://localhost/v1"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return Client(transport=httpx.ASGITransport(app), base_url=base, headers=headers)


@pytest.fixture
def where(request, store):
    """The store: SQLite, or also PostgreSQL for a test that is marked `on_both_stores`."""
    return request.getfixturevalue("postgres_store") if getattr(request, "param", "") == "postgres" else store


on_both_stores = pytest.mark.parametrize("where", STORES, indirect=True)


@pytest.fixture
async def rt(where, tmp_path):
    runtime = AsyncRuntime(where, **desk.settings(tmp_path / "work"))
    yield runtime
    await runtime.close(0)


@pytest.fixture
def app(rt):
    return create_app(rt)


@pytest.fixture
def user(rt, app):
    async def add(name, role="member", tenant="acme"):
        return client_of(app, await rt.users.add(name, tenant=tenant, roles=[role]))

    return add


@pytest.fixture
async def ann(user):
    return await user("ann")


@pytest.fixture
async def boss(user):
    return await user("boss", "admin")


@pytest.fixture
def served(store, tmp_path):
    """A server in its own process, with an admin's `token`."""
    with Runtime(store) as rt:
        token = rt.users.add("ann", roles=["admin"])
    env = {**os.environ, "DESK": str(tmp_path / "work")}
    with Served("--app", "tests.server.desk:runtime", "--store", store, "--rate", 10**6, env=env) as server:
        server.token = token
        server.client = lambda: httpx.Client(
            base_url=f"{server.url}/v1", headers={"Authorization": f"Bearer {token}"}, timeout=60
        )
        yield server
