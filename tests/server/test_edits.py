"""Edits by two people, histories, and what an admin may do to users. They go through the API to the library."""

import json

import pytest

from backstay import (
    Agent,
    AsyncRuntime,
    Budget,
    Caller,
    Catalog,
    Hook,
    InvalidInput,
    Memory,
    Model,
    NotFound,
    Replace,
    Runtime,
    Scope,
    Search,
)
from backstay.agents.catalog import CURRENT, Definition
from backstay.server import create_app
from backstay.testing import ScriptedModel
from tests.cli.conftest import call, cli, model, wall
from tests.models.server import Server
from tests.server.conftest import client_of, on_both_stores

__all__ = ["call", "cli", "model", "wall"]
CONFLICT = (409, "RunConflict")
WEEKLY = {"agent": "desk", "prompt": "tick", "cron": "0 9 29 2 *"}


def skill(version):
    return f'---\nname: wrap\ndescription: Wraps.\nmetadata:\n  version: "{version}"\n---\nText of {version}.\n'


@on_both_stores
async def test_the_second_of_two_edits_of_an_agent_is_refused_and_the_history_outlives_it(boss, user):
    eve = await user("eve", "admin")
    await boss.ok("PUT /agents/till", {"tools": ["refund"], "replaces": 0})
    assert await eve.refused("PUT /agents/till", {"replaces": 0}) == CONFLICT
    await eve.ok("PUT /agents/till", {"approval": "always", "replaces": 1})
    stale = await boss.put("/agents/till", json={"tools": ["refund"], "description": "Mine.", "replaces": 1})
    assert "changed meanwhile by eve" in stale.json()["message"]
    assert (await boss.ok("GET /agents/till"))["tools"] == []

    await boss.ok("DELETE /agents/till")
    assert await eve.refused("PUT /agents/till", {"replaces": 2}) == CONFLICT
    assert [each["name"] for each in await boss.items("/agents", removed=True)] == ["till"]
    await eve.ok("PUT /agents/till", {"replaces": 0})
    history = await boss.items("/agents/till/versions")
    assert [(each["agent"]["version"], each["removed"], each["by"]) for each in history] == [
        (3, False, "eve"),
        (2, True, "boss"),
        (2, False, "eve"),
        (1, False, "boss"),
    ]
    assert await boss.items("/agents", removed=True) == []
    for route in ("/agents?removed=true", "/skills?removed=true", "/agents/till/versions"):
        assert (await (await user("ann")).get(route)).status_code == 403


async def test_an_agent_from_before_histories_keeps_that_version_in_its_history(rt):
    old = Definition("till", 7, "usual", instructions="Old.")
    await rt._write(lambda db: CURRENT.put(db, "", "till", old))
    await rt.agents.save("till", instructions="New.", replaces=7, by="ann")
    found = [
        (each.agent.version, each.agent.instructions, each.by, bool(each.at))
        for each in await rt.agents.history("till")
    ]
    assert found == [(8, "New.", "ann", True), (7, "Old.", "", False)]


@on_both_stores
async def test_a_versions_number_is_never_taken_for_its_name(boss):
    for name in ("1", "1.1", "2", "3"):
        latest = await boss.ok("PUT /skills/wrap", {"text": skill(name)})
    assert await boss.refused("PUT /skills/wrap", {"text": skill("9"), "replaces": ""}) == CONFLICT
    for to, restored in ((2, "1.1"), ("2", "2"), (1, "1"), ("3", "3"), (3, "2")):
        back = await boss.ok("POST /skills/wrap/rollback", {"to": to})
        assert (back["text"], back["reason"]) == (skill(restored), f"Back to version {restored}.")
    for to in ("4", 0, 99, True, 2.0):
        assert (await boss.refused("POST /skills/wrap/rollback", {"to": to}))[0] in (404, 422)
    assert await boss.refused("POST /skills/wrap/rollback", {"to": 1, "replaces": latest["digest"]}) == CONFLICT
    await boss.ok("DELETE /skills/wrap")
    assert [each["text"] for each in await boss.items("/skills", removed=True)] == [skill("2")]


def test_the_command_line_marks_a_versions_number(cli, store):
    with Runtime(store) as rt:
        for name in ("1", "1.1", "2", "3"):
            rt.skills.save("wrap", skill(name))
        with pytest.raises(InvalidInput):
            rt.learning.rollback("wrap", 1.1)
        with pytest.raises(NotFound, match="no version named '4'"):
            rt.learning.rollback("wrap", "4")
    assert "@4*" in cli("skills", "log", "wrap", "--store", store).out
    assert "-Text of 1.1.\n+Text of 2." in cli("skills", "diff", "wrap", "@2", "2", "--store", store).out
    assert cli("skills", "rollback", "wrap", "@2", "--store", store).out == "wrap is at 1.1 again.\n"
    assert cli("skills", "rollback", "wrap", "2", "--store", store).out == "wrap is at 2 again.\n"


@on_both_stores
async def test_only_its_owner_edits_a_schedule_and_only_from_what_it_is_now(rt, ann, boss):
    made = await ann.ok("POST /schedules", WEEKLY)
    await boss.ok(f"POST /schedules/{made['id']}/pause")
    edit = WEEKLY | {"id": made["id"], "prompt": "tock", "replaces": made["digest"]}
    assert await boss.refused("POST /schedules", edit) == (403, "NotAllowed")
    edited = await ann.ok("POST /schedules", edit)
    assert (edited["prompt"], edited["paused"]) == ("tock", True)
    assert await ann.refused("POST /schedules", edit | {"prompt": "tack"}) == CONFLICT
    await boss.ok(f"DELETE /schedules/{made['id']}")
    assert await ann.refused("POST /schedules", edit | {"replaces": edited["digest"]}) == CONFLICT

    caller = Caller("ann", ["member"], "acme")
    bound = await rt.schedules.add("desk", "tick", cron=WEEKLY["cron"], caller=caller, budget=Budget(steps=1))
    assert await ann.refused("POST /schedules", edit | {"id": bound.id, "replaces": bound.digest}) == (
        403,
        "NotAllowed",
    )


@on_both_stores
async def test_a_fact_goes_only_where_it_is_recalled_and_is_replaced_once(rt, boss):
    await boss.ok("PUT /agents/till", {})
    for agent in ("till", "desk", "thrifty", "absent"):
        assert await boss.refused("POST /memory", {"text": "Likes tea", "agent": agent}) == (422, "InvalidInput")
    await boss.ok("PUT /agents/till", {"memory": True})
    first = await boss.ok("POST /memory", {"text": "Likes tea", "agent": "till"})
    edit = {"text": "Likes green tea", "agent": "till", "replaces": first["id"]}
    await boss.ok("POST /memory", edit)
    assert await boss.refused("POST /memory", edit | {"text": "Likes no tea"}) == CONFLICT
    assert [each["text"] for each in await boss.items("/memory")] == ["Likes green tea"]
    run = await boss.run("Which tea?", "till")
    assert "Likes green tea" in (await rt.prompt(run["id"])).messages[0].parts[-1].text


@pytest.mark.parametrize(
    ("memory", "scopes"),
    [
        (Memory(), ("a",)),
        (Memory(per=["caller"]), ("",)),
        (Memory(per=["agent"]), ()),
        (Memory(kinds=["conversation"]), ()),
        (Memory(recall_tokens=0, tools=["remember"]), ()),
    ],
)
def test_an_agent_says_from_which_scopes_it_recalls_facts(store, memory, scopes):
    scripted = ScriptedModel([])
    boss = Agent("boss", model=scripted, tools=[Agent("a", model=scripted, memory=memory)])
    with Runtime(store, agents=[boss], catalog=Catalog(models={"m": scripted}, memory=memory)) as rt:
        assert rt.agents.get("boss").fact_scopes == scopes
        assert rt.agents.save("b", memory=True).fact_scopes == tuple(each and "b" for each in scopes)


async def test_a_search_of_a_stored_agents_memory_is_masked_by_the_catalogs_hooks(store):
    vectors = json.dumps({"data": [{"index": 0, "embedding": [1, 0]}]})
    hide = Hook("request", lambda text: Replace(text.replace("Ann", "<name>")))
    catalog = Catalog(models={"m": ScriptedModel([])}, hooks=[hide])
    async with Server(vectors, vectors) as server:
        search = Search(embeddings=Model("openai:small", base_url=f"{server.url}/v1", api_key="key"))
        async with AsyncRuntime(store, catalog=catalog, search=search) as rt:
            await rt.agents.save("till", memory=True)
            await rt.memory.add("Ann likes tea", scope=(scope := Scope(caller="ann", agent="till")))
            await rt.memory.search("Ann", scope=scope)
    assert [each.body["input"] for each in server.requests] == [["<name> likes tea"], ["<name>"]]


@on_both_stores
async def test_an_admin_manages_the_users_of_their_tenant_but_not_themselves(rt, app, boss, user):
    await user("stranger", tenant="other")
    await boss.ok("POST /users", {"name": "cy"})
    assert await boss.refused("POST /users", {"name": "cy", "roles": ["admin"]}) == CONFLICT
    assert [each["id"] for each in await boss.items("/users")] == ["boss", "cy"]
    cy = client_of(app)
    await cy.get("/sign-in", params=await boss.ok("POST /users/cy/link"))
    await boss.ok("PATCH /users/cy", {"roles": ["approver"], "replaces": ["member"]})
    assert await boss.refused("PATCH /users/cy", {"roles": ["viewer"], "replaces": ["member"]}) == CONFLICT
    assert (await cy.ok("GET /me"))["roles"] == ["approver"]
    await boss.ok("DELETE /users/cy")
    assert (await cy.get("/me")).status_code == 401

    await rt.users.add("fay", tenant="acme", roles=["member", "finance"])
    for line, body in {
        "DELETE /users/boss": None,
        "PATCH /users/boss": {"roles": ["member"], "replaces": ["admin"]},
        "POST /users": {"name": "puppet", "roles": ["member", "finance"]},
        "POST /users/fay/link": None,
    }.items():
        assert await boss.refused(line, body) == (403, "NotAllowed"), line
    await boss.ok("PATCH /users/fay", {"roles": ["viewer", "finance"], "replaces": ["member", "finance"]})
    hosted = client_of(create_app(rt, authenticate=lambda request: Caller("boss", ["admin"], "acme")))
    assert await hosted.refused("GET /users") == (403, "NotAllowed")


@on_both_stores
async def test_an_admin_sees_each_persons_limit(rt, ann, boss):
    for name, tenant in (("ann", "acme"), ("rival", "other")):
        await rt.add_usage(agent="desk", model="m", caller=Caller(name, tenant=tenant), usd=2)
    limits = await boss.items("/limits", everyone=True)
    assert [(each["subject"], each["spent_usd"]) for each in limits if each["per"] == "caller"] == [
        ("ann", 2),
        ("boss", 0),
    ]
    assert await ann.refused("GET /limits?everyone=true") == (403, "NotAllowed")


@on_both_stores
async def test_runs_are_found_by_their_words_but_not_by_a_secret(ann, boss):
    secret = "ghp_" + "aB3dE5" * 6
    for prompt in ("Wrap the TEAPOT", "Wrap the cups", f"Use {secret}"):
        await ann.run(prompt)

    async def found(client, q, **more):
        return [each["title"] for each in await client.items("/runs", q=q, limit=1, **more)]

    assert await found(ann, "wrap") == ["Wrap the cups", "Wrap the TEAPOT"]
    assert await found(boss, "teapot ann desk", everyone=True) == ["Wrap the TEAPOT"]
    assert await found(boss, "teapot") == await found(ann, secret[:30]) == []
