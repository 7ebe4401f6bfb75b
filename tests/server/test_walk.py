"""Every route, as someone who should get nothing from it. The routes come from OpenAPI, so a new one is walked too."""

import json
import re

import pytest

from backstay import Caller
from backstay.server import create_app
from tests.server.conftest import client_of, furnish, on_both_stores
from tests.server.desk import SKILL

SAID = {"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": "hi"}]}
# A valid body, so that no request is refused merely for its form.
BODIES = {
    "POST /session": {"token": "bst_wrong"},
    "POST /runs": {"agent": "desk", "prompt": "hi"},
    "POST /memory": {"text": "x"},
    "POST /schedules": {"agent": "desk", "prompt": "x", "cron": "0 9 29 2 *"},
    "PATCH /threads/{thread}": {"title": "x"},
    "POST /runs/{run}/messages": {"text": "x"},
    "POST /runs/{run}/feedback": {"score": 1},
    "POST /approvals/{approval}/answer": {"value": "x"},
    "PUT /skills/{skill}": {"text": SKILL.format("Changed.")},
    "POST /users": {"name": "zed"},
    "PATCH /users/{user}": {"roles": ["viewer"], "replaces": ["member"]},
    "POST /agui/{agent}": SAID,
    "POST /erasures": {"caller": "nobody", "dry_run": True},
    "POST /waits/resolve": {"key": "k"},
}
QUERY = {"path": "a.txt", "name": "b.txt", "code": "bst_wrong"}
# No tenant may read tracebacks, and the other two hold ages, which change.
FOR_OPERATORS = ("GET /status", "GET /metrics", "GET /tracebacks")
SHARED = ("{agent}", "{skill}")


@pytest.fixture
def routes(app):
    paths = app.openapi()["paths"]
    found = [f"{method.upper()} {path.removeprefix('/v1')}" for path in paths for method in paths[path]]
    assert len(found) > 60
    return found


@pytest.fixture
async def things(rt, boss, user, routes):
    """What the tenant's admin has made. They can read it all, and find it unchanged after the test."""
    made = await furnish(rt, boss)
    await user("bob")  # A test signs him in, which must not change the list of users.

    async def look():
        reads = [line for line in routes if line.startswith("GET") and line not in ("GET /sign-in", *FOR_OPERATORS)]
        answers = {line: await ask(boss, line, made) for line in reads}
        assert all(each.status_code == 200 for each in answers.values()), answers
        return {
            line: each.text for line, each in answers.items() if "events" not in line
        }  # previews have no fixed time

    before = await look()
    yield made
    assert await look() == before


async def ask(client, line, ids):
    method, path = line.split()
    body = None if method in ("GET", "DELETE") else BODIES.get(line, {})
    return await client.request(method, path.format(**ids), json=body, params=QUERY)


async def test_a_stranger_gets_only_health_and_the_ways_to_sign_in(app, routes, things):
    for client in (client_of(app), client_of(app, "bst_wrong")):
        answers = {line: (await ask(client, line, things)).status_code for line in (*routes, "GET /openapi.json")}
        assert {line: code for line, code in answers.items() if code != 401} == {
            "GET /health": 200,
            "GET /sign-in": 303,
        }


@on_both_stores
async def test_to_another_an_id_looks_like_a_missing_one_and_lists_are_empty(user, routes, things):
    others = {
        "the same name in another tenant": await user("boss", "admin", "other"),
        "the same name in none": await user("boss", "admin", None),
        "a member of the tenant": await user("bob"),
    }
    missing = {name: re.sub("[0-9a-f]{16}", "0" * 16, id) for name, id in things.items()}
    missing |= {"agent": "absent", "skill": "absent", "user": "absent"}
    for who, client in others.items():
        inside = who == "a member of the tenant"
        for line in routes:
            # Agents and skills are the tenant's, and PUT from outside it makes one's own.
            if "{" in line and not (any(each in line for each in SHARED) and (inside or line.startswith("PUT"))):
                real, absent = [await ask(client, line, ids) for ids in (things, missing)]
                assert real.status_code == (403 if inside and re.search("proposal|user", line) else 404), (
                    who,
                    line,
                    real.text,
                )
                unnamed = [
                    re.sub("[0-9a-f]{16}|helper|newcomer|refunds|absent", "", each.text) for each in (real, absent)
                ]
                assert unnamed[0] == unnamed[1], (who, line)
            elif line.startswith("GET") and "{" not in line:
                text = (await client.get(line[4:], params={"everyone": not inside, **QUERY})).text
                private = [
                    id for name, id in things.items() if len(id) > 15 or (f"{{{name}}}" in SHARED and not inside)
                ]
                assert not [id for id in private if id in text], (who, line)
        for named in ({"uploads": [things["upload"]]}, {"thread": things["thread"]}, {"run_id": things["run"]}):
            assert await client.refused("POST /runs", BODIES["POST /runs"] | named), (who, named)
        assert await client.items("/runs", thread=things["thread"]) == []
        assert (await client.ok("GET /usage", everyone=not inside))["steps"] == 0


async def test_a_viewer_changes_nothing_not_even_their_own(rt, routes, things):
    # Demoting the stored user would itself cancel their unfinished runs, and pause their schedules.
    boss = client_of(create_app(rt, authenticate=lambda request: Caller("boss", ["viewer"], "acme")))
    for line in routes:
        if "/session" not in line and line != "GET /sign-in":
            reads = line.startswith("GET") and not re.search("proposals|versions|users|waits", line)
            reads = reads and line not in FOR_OPERATORS
            answer = await ask(boss, line, things)
            assert answer.status_code == (200 if reads or line == "POST /markup" else 403), (line, answer.text)


@pytest.mark.long
@on_both_stores
async def test_an_odd_value_in_any_field_of_a_valid_request_is_no_server_error(rt, app, boss, routes):
    """Generated requests seldom get past the look-ups of names and ids. These do."""
    things, document = await furnish(rt, boss), app.openapi()
    for line in sorted(routes, key=lambda each: each.startswith("DELETE")):
        method, path = line.split()
        operation = document["paths"][f"/v1{path}"][method.lower()]
        named = re.findall(r"schemas/(\w+)", str(operation.get("requestBody")))
        fields = document["components"]["schemas"][named[0]]["properties"] if named else {}
        asked = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
        requests = [(QUERY | {name: odd}, {}) for name in asked for odd in ("9" * 30, "../~~ü" * 60)]
        requests += [(QUERY, {name: odd}) for name in fields for odd in ("a\0", "\ud800", ["\0"], {"\ud800": 10**400})]
        for query, odd in requests:
            content, headers = json.dumps(BODIES.get(line, {}) | odd), {"Content-Type": "application/json"}
            answer = await boss.request(method, path.format(**things), params=query, content=content, headers=headers)
            assert answer.status_code < 500, (line, query, odd)
