"""What a client can do, route by route."""

import asyncio
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from backstay import AsyncRuntime, Caller
from backstay.server import create_app
from tests.server import desk
from tests.server.conftest import client_of, on_both_stores, propose
from tests.server.desk import KEY, SKILL, ZONE

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


async def test_a_run_id_given_again_is_the_same_run_and_with_another_prompt_a_conflict(ann):
    first, again = [await ann.run("hello", run_id="tickets/42 ü") for _ in range(2)]
    assert first == again
    assert (first["id"], first["status"], first["output"]) == ("acme~tickets/42 ü", "completed", "You said hello")
    assert first["caller"] == {"id": "ann", "roles": ["member"], "tenant": "acme"}
    assert len(await ann.items("/runs")) == 1
    other = {"agent": "desk", "prompt": "bye", "run_id": "tickets/42 ü"}
    assert await ann.refused("POST /runs", other) == (409, "RunConflict")


@on_both_stores
async def test_pages_hold_every_item_once(ann):
    made = [await ann.run(f"hello {n}") for n in range(5)]
    assert [each["id"] for each in await ann.items("/runs", limit=2)] == [run["id"] for run in reversed(made)]
    assert [each["id"] for each in await ann.items("/threads", limit=2)] == [run["thread"] for run in reversed(made)]
    assert len(await ann.items("/threads", limit=2, q="hello")) == 5
    assert (await ann.ok("GET /runs", limit=5))["next"] is None
    assert await ann.refused("GET /runs", limit=201) == (422, "InvalidInput")
    assert await ann.refused("GET /agents", cursor="elsewhere") == (422, "InvalidInput")


@on_both_stores
async def test_threads_are_found_renamed_and_deleted(ann, user):
    thread = (await ann.run("Plan the Straße party"))["thread"]
    await ann.run("and buy 100% cake", thread=thread)
    other = (await ann.run(f"use {KEY}"))["thread"]
    await (await user("bob")).run("party of bob")

    async def found(q):
        return [each["id"] for each in await ann.items("/threads", q=q)]

    assert await found("PARTY strasse") == await found("%") == [thread]
    assert await found("party cake") == await found(KEY[:14]) == []
    assert (await ann.ok(f"PATCH /threads/{other}", {"title": " Tax\nreturn "}))["title"] == "Tax return"
    assert await found("tax") == [other]
    assert await ann.refused(f"PATCH /threads/{other}", {"title": " "}) == (422, "InvalidInput")
    await ann.ok(f"DELETE /threads/{other}")
    assert await found("tax") == []
    assert (await ann.ok("POST /threads", {"id": other}))["title"] == ""


async def test_messages_name_their_run_and_follow_a_fork_and_a_rewind(ann):
    first = await ann.run("one")
    second = await ann.run("write a.txt two", thread=first["thread"])

    async def said(thread):
        return [(m["role"], m["run"]) for m in reversed(await ann.items(f"/threads/{thread}/messages", limit=4))]

    start = [("user", first["id"]), ("assistant", first["id"])]
    later = [(role, second["id"]) for role in ("user", "assistant", "tool", "assistant")]
    assert await said(first["thread"]) == start + later
    fork = await ann.ok(f"POST /runs/{second['id']}/fork")
    assert await said(fork["id"]) == [("user", None), ("assistant", None)]
    await ann.ok(f"POST /runs/{second['id']}/rewind")
    assert await said(first["thread"]) == start


async def test_a_message_that_nobody_typed_is_marked(ann):
    run = await ann.run("write a.txt one")
    await ann.ok(f"POST /runs/{run['id']}/undo")
    await ann.run("thanks", thread=run["thread"])
    heard = [each for each in await ann.items(f"/threads/{run['thread']}/messages") if each["role"] == "user"]
    assert [each["notice"] for each in heard] == [False, True, False]


@on_both_stores
async def test_uploads_reach_the_model_and_can_be_fetched_again(ann):
    files = {"notes.txt": "caf\xe9\r\n".encode("utf-16"), "dot.png": PNG}
    ids = [(await ann.post("/uploads", params={"name": n}, content=data)).json()["id"] for n, data in files.items()]
    run = await ann.run("look", uploads=ids)
    assert run["output"] == "You said look notes.txt dot.png"
    text, picture = [await ann.get(f"/threads/{run['thread']}/messages/0/attachments/{n}") for n in (0, 1)]
    assert (text.text, text.headers["Content-Disposition"]) == ("café\n", "attachment; filename*=UTF-8''notes.txt")
    assert (picture.content, picture.headers["Content-Type"]) == (PNG, "image/png")
    assert (await ann.post("/uploads?name=a.bin", content=bytes(range(32)) * 9)).status_code == 422
    for _ in range(49):
        await ann.post("/uploads?name=more.txt", content=b"more")
    assert await ann.refused("POST /runs", {"agent": "desk", "prompt": "x", "uploads": ids[:1]}) == (404, "NotFound")
    assert (await ann.run("look", uploads=ids[1:]))["output"] == "You said look dot.png"


async def test_a_run_is_steered_or_cancelled_while_it_works(ann, tmp_path):
    steered, cancelled = [await ann.ok("POST /runs", {"agent": "desk", "prompt": f"hold {tmp_path}/{n}"}) for n in "ab"]
    while not any(step["kind"] == "call" for step in await ann.items(f"/runs/{steered['id']}/timeline")):
        await asyncio.sleep(0.02)
    assert (await ann.ok(f"GET /runs/{steered['id']}", wait=0.05))["status"] == "running"
    assert await ann.refused(f"DELETE /threads/{steered['thread']}") == (409, "ThreadBusy")
    await ann.ok(f"POST /runs/{steered['id']}/messages", {"text": "hurry"})
    (tmp_path / "a").touch()
    assert (await ann.settled(steered))["output"] == "You said hurry"
    assert (await ann.settled(await ann.ok(f"POST /runs/{cancelled['id']}/cancel")))["status"] == "cancelled"
    assert await ann.refused(f"POST /runs/{steered['id']}/messages", {"text": "late"}) == (409, "RunAlreadyEnded")


async def test_only_an_admin_resumes_with_a_larger_budget(ann, boss):
    run, more = await ann.run("hold /", "thrifty"), {"budget": {"steps": 5}}
    assert (run["status"], run["output"]) == ("stopped", None)
    assert await ann.refused(f"POST /runs/{run['id']}/resume", more) == (403, "NotAllowed")
    await boss.ok(f"POST /runs/{run['id']}/resume", more)
    assert (await ann.settled(run))["output"] == "Done: It is there."


@pytest.mark.parametrize(
    "more", [{"model": "openai:gpt-5"}, {"budget": {"usd": 99}}, {"group": "g"}, {"caller": "bob"}, {"context": {}}]
)
async def test_a_client_cannot_choose_what_is_the_hosts_to_choose(ann, more):
    assert await ann.refused("POST /runs", {"agent": "desk", "prompt": "hi", **more}) == (422, "InvalidInput")
    assert await ann.items("/runs") == []


async def test_a_model_is_picked_among_the_profiles_and_is_found_again_after_a_restart(rt, store, tmp_path):
    token = await rt.users.add("ann")
    async with AsyncRuntime(store, drive="none", **desk.settings(tmp_path / "work")) as earlier:
        ann = client_of(create_app(earlier), token)
        assert (await ann.ok("GET /catalog"))["models"] == ["usual", "terse"]
        run = await ann.ok("POST /runs", {"agent": "desk", "prompt": "hi", "model": "terse"})
    assert (await rt.wait(run["id"], 30)).output == "Yes."


@on_both_stores
async def test_a_members_inbox_has_only_their_own_approvals(ann, boss, user):
    runs = [await each.run("refund") for each in (boss, ann, await user("ann", tenant="other"), ann)]
    assert [each["run"] for each in await ann.items("/approvals", limit=1)] == [runs[1]["id"], runs[3]["id"]]
    assert len(await boss.items("/approvals")) == 3


async def test_an_approver_edits_and_approves_what_a_member_may_only_deny(ann, user):
    bea, run = await user("bea", "approver"), await ann.run("refund")
    (mine,), (hers,) = await ann.items("/approvals"), await bea.items("/approvals")
    assert (mine["may_approve"], hers["may_approve"], hers["arguments"]) == (False, True, {"order": "7", "cents": 500})
    path = f"POST /approvals/{hers['id']}"
    assert await ann.refused(f"{path}/approve") == (403, "NotAllowed")
    assert await bea.refused(f"{path}/approve", {"args": {"cents": "many"}}) == (422, "InvalidInput")
    await bea.ok(f"{path}/approve", {"args": {"order": "7", "cents": 100}, "grant": True})
    assert (await ann.settled(run))["output"].endswith("Refunded 100.")
    assert await bea.refused(f"{path}/deny") == (409, "ApprovalClosed")

    (grant,) = await ann.items(f"/threads/{run['thread']}/grants")
    await ann.ok(f"DELETE /grants/{grant['id']}")
    again = await ann.run("refund", thread=run["thread"])
    await ann.ok(f"POST /approvals/{again['approvals'][0]['id']}/deny", {"reason": "My mistake."})
    assert "My mistake." in (await ann.settled(again))["output"]


async def test_a_member_answers_their_own_question(ann):
    run = await ann.run("ask")
    await ann.ok(f"POST /approvals/{run['approvals'][0]['id']}/answer", {"value": "The blue one"})
    assert "The blue one" in (await ann.settled(run))["output"]


@on_both_stores
async def test_undo_has_a_preview_and_conflicts_and_the_threads_files_follow_it(ann, tmp_path):
    run, file = await ann.run("write out/a.html <b>one</b>"), tmp_path / "work/out/a.html"
    (tmp_path / "work/private.txt").write_text("not the thread's")
    base, fetch = f"/runs/{run['id']}", f"/threads/{run['thread']}/file"
    assert [each["path"] for each in await ann.items(f"{fetch}s")] == ["out/a.html"]
    got = await ann.get(fetch, params={"path": "out/a.html"})
    assert (got.text, got.headers["Content-Type"]) == ("<b>one</b>", "application/octet-stream")
    assert await ann.refused(f"GET {fetch}", path="private.txt") == (404, "NotFound")
    assert any("+<b>one</b>" in each["diff"] for each in await ann.items(f"{base}/diff"))

    preview = await ann.ok(f"POST {base}/undo", {"dry_run": True})
    assert any("-<b>one</b>" in each["diff"] for each in preview["reverted"]) and file.exists()
    file.write_text("edited since")
    refused = await ann.post(f"{base}/undo")
    assert refused.status_code == 409 and "out/a.html" in [each["target"] for each in refused.json()["conflicts"]]
    (action,) = await ann.items(f"{base}/actions")
    await ann.ok(f"POST /actions/{action['id']}/undo", {"force": True})
    assert not file.exists() and await ann.items(f"{fetch}s") == []
    await ann.ok(f"POST {base}/redo")
    assert file.read_text() == "edited since"


async def test_a_timeline_has_durations_costs_subagents_and_what_the_model_saw(ann):
    run = await ann.run("delegate")
    steps = await ann.items(f"/runs/{run['id']}/timeline", limit=2)
    assert [each["kind"] for each in steps] == ["message", "model", "call", "model", "end"]
    below = await ann.items(f"/runs/{steps[2]['child']}/timeline")
    asked = [each for each in (*steps, *below) if each["kind"] == "model"]
    assert sum(each["usd"] for each in asked) == pytest.approx(run["usage"]["usd"]) != 0
    assert sum(each["input_tokens"] for each in asked) == run["usage"]["input_tokens"]
    assert steps[2]["seconds"] >= below[1]["seconds"] > 0
    seen = await ann.ok(f"GET /runs/{run['id']}/prompt", step=steps[3]["step"])
    assert [each["text"] for each in seen["messages"]] == ["delegate", "", "You said hello"]
    assert "clerk" in [each["name"] for each in seen["tools"]]


async def test_a_timeline_shows_a_wait_and_who_ended_it(boss):
    run = await boss.run("refund")
    assert (await boss.items(f"/runs/{run['id']}/timeline"))[-1]["seconds"] is None
    await boss.ok(f"POST /approvals/{run['approvals'][0]['id']}/approve")
    await boss.settled(run)
    approval, resume, call = (await boss.items(f"/runs/{run['id']}/timeline"))[2:5]
    assert (approval["status"], approval["output"], resume["kind"]) == ("approved", "By boss.", "resume")
    assert call["action"] == (await boss.items(f"/runs/{run['id']}/actions"))[0]["id"]


async def test_no_view_of_a_run_shows_a_secret(ann):
    first = await ann.run(f"write a.txt {KEY}")
    for run in (first, await ann.run(f"use {KEY}")):
        paths = [f"/runs/{run['id']}{end}" for end in ("", "/events", "/timeline", "/prompt", "/actions", "/diff")]
        for path in (*paths, *(f"/threads/{run['thread']}{end}" for end in ("", "/messages", "/export"))):
            response = await ann.get(path)
            assert response.is_success and KEY not in response.text, path
    assert KEY not in (await ann.post(f"/runs/{first['id']}/undo", json={"dry_run": True})).text


@on_both_stores
async def test_spend_is_shown_against_each_limit_and_for_an_admin_across_the_tenant(ann, boss, user):
    mine, his = (await ann.run("hi"))["usage"], (await boss.run("hello there"))["usage"]
    await (await user("zed", tenant="other")).run("hi")
    today = datetime.now(ZoneInfo(ZONE)).date().isoformat()
    assert (await ann.ok("GET /usage", since=today, tz=ZONE))["by_day"][today]["usd"] == mine["usd"]
    assert set((await boss.ok("GET /usage", everyone=True))["by_caller"]) == {"acme~ann", "acme~boss"}
    assert await ann.refused("GET /usage", everyone=True) == (403, "NotAllowed")
    own, shared = await boss.items("/limits")
    assert (own["subject"], own["usd"], own["spent_usd"]) == ("boss", 5, his["usd"])
    assert (shared["per"], shared["spent_tokens"]) == ("all", None)
    assert (await (await user("op", tenant=None)).items("/limits"))[1]["spent_tokens"] > 0


async def test_memory_is_added_searched_across_its_scopes_and_forgotten(ann, boss):
    await boss.ok("PUT /agents/till", {"memory": True})
    tea = (await ann.ok("POST /memory", {"text": "Ann drinks green tea"}))["id"]
    await ann.ok("POST /memory", {"text": "Tea is at four", "agent": "till"})
    await ann.ok("POST /memory", {"text": "Ann cycles"})
    assert len(await ann.items("/memory", limit=2)) == 3
    assert {each["scope"]["agent"] for each in await ann.items("/memory", q="tea", limit=1)} == {"", "till"}
    await ann.ok(f"DELETE /memory/{tea}")
    assert [each["text"] for each in await ann.items("/memory", q="tea")] == ["Tea is at four"]


async def test_a_run_keeps_the_version_of_a_stored_agent_that_it_started_with(ann, boss):
    await boss.ok("PUT /agents/helper", {"instructions": "Be brief.", "tools": ["refund"], "budget": {"steps": 5}})
    waiting = await ann.run("refund", "helper")
    assert (await boss.ok("PUT /agents/helper", {"model": "terse"}))["version"] == 2
    await boss.ok(f"POST /approvals/{waiting['approvals'][0]['id']}/approve")
    assert (await ann.settled(waiting))["output"] == "Done: Refunded 500."
    assert (await ann.run("hi", "helper"))["output"] == "Yes."
    assert await ann.refused("PUT /agents/mine", {}) == (403, "NotAllowed")
    assert await boss.refused("PUT /agents/helper", {"tools": ["execute"]}) == (422, "InvalidInput")
    assert await boss.refused("PUT /agents/clerk", {}) == (422, "InvalidInput")  # rules know a subagent by its name
    await boss.ok("DELETE /agents/helper")
    assert [each["name"] for each in await ann.items("/agents")] == ["desk", "thrifty"]


async def test_a_skill_is_written_used_and_rolled_back(ann, boss):
    first = await boss.ok("PUT /skills/refunds", {"text": SKILL.format("Ask first.")})
    await boss.ok("PUT /skills/refunds", {"text": SKILL.format("Never ask."), "replaces": first["digest"]})
    stale = {"text": SKILL.format("Lost."), "replaces": first["digest"]}
    assert await boss.refused("PUT /skills/refunds", stale) == (409, "RunConflict")
    assert "+Never ask." in (await boss.items("/skills/refunds/versions"))[0]["diff"]
    await boss.ok("POST /skills/refunds/rollback")
    assert (await ann.ok("GET /skills/refunds"))["text"] == first["text"]
    await boss.ok("PUT /agents/helper", {"skills": ["refunds"]})
    assert "Ask first." in (await ann.run("hi", "helper", skill="refunds"))["output"]


@pytest.mark.parametrize("verdict", ["accept", "reject"])
async def test_an_admin_reviews_a_proposal(rt, ann, boss, verdict):
    await boss.ok("PUT /skills/refunds", {"text": SKILL.format("Ask first.")})
    await boss.ok("PUT /agents/helper", {"skills": ["refunds"]})
    await propose(rt.as_caller(Caller("boss", ["admin"], "acme")), await ann.run("hi", "helper", skill="refunds"))
    (proposal,) = await boss.items("/proposals", status="waiting")
    assert "+- Give the amount in cents." in proposal["diff"]
    assert await ann.refused(f"POST /proposals/{proposal['id']}/{verdict}") == (403, "NotAllowed")
    assert (await boss.ok(f"POST /proposals/{proposal['id']}/{verdict}"))["status"] == f"{verdict}ed"
    assert ("in cents" in (await ann.ok("GET /skills/refunds"))["text"]) == (verdict == "accept")


async def test_feedback_is_read_back(ann):
    path = f"/runs/{(await ann.run('hi'))['id']}/feedback"
    assert (await ann.ok(f"GET {path}"))["score"] is None
    await ann.ok(f"POST {path}", {"score": 0, "correction": "Say more."})
    assert [(await ann.ok(f"GET {path}"))[name] for name in ("score", "correction")] == [0, "Say more."]


async def test_a_schedule_runs_as_its_maker_and_is_paused_when_they_are_revoked(ann, boss, rt):
    await ann.ok("POST /schedules", {"agent": "desk", "prompt": "tick", "at": datetime.now(UTC).isoformat()})
    while not (runs := await ann.items("/runs")):
        await asyncio.sleep(0.05)
    assert (await ann.settled(runs[0]))["output"] == "You said tick"
    await ann.ok("POST /schedules", {"agent": "desk", "prompt": "tock", "cron": "0 9 * * MON", "id": "weekly"})
    assert (await ann.ok("POST /schedules/weekly/pause"))["next_at"] is None
    assert (await ann.ok("POST /schedules/weekly/resume"))["next_at"]
    await rt.users.revoke("ann", tenant="acme")
    assert (await boss.ok("GET /schedules/weekly"))["paused"]
    await boss.ok("DELETE /schedules/weekly")
    assert [each["prompt"] for each in await boss.items("/schedules")] == ["tick"]
