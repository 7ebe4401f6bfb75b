"""What a page needs in order to show a run as it really went: edits, undos, versions, costs and the caller's words."""

import dataclasses
import json

import pytest

from backstay import Run
from tests.server.conftest import on_both_stores


async def details(client, run):
    return (await client.ok(f"GET /runs/{run['id']}", details=True))["details"]


async def edits(client, thread):
    messages = await client.items(f"/threads/{thread}/messages", limit=1)
    return [json.loads(arguments) for each in messages for arguments in each["edits"].values()]


@pytest.mark.parametrize("is_overtaken", [False, True])
async def test_an_edited_call_is_shown_as_it_ran_in_messages_forks_and_the_timeline(boss, is_overtaken):
    run = await boss.run("refund")
    if is_overtaken:
        await boss.run("any news?", thread=run["thread"], if_busy="overtake")
    paid = {"order": "7", "cents": 120}
    await boss.ok(f"POST /approvals/{run['approvals'][0]['id']}/approve", {"args": paid})
    assert (await boss.settled(run))["status"] == "completed"
    later = await boss.run("thanks", thread=run["thread"])
    fork = await boss.ok(f"POST /runs/{later['id']}/fork")
    assert await edits(boss, run["thread"]) == await edits(boss, fork["id"]) == [paid]
    (step,) = [each for each in await boss.items(f"/runs/{run['id']}/timeline") if each["kind"] == "approval"]
    assert (json.loads(step["input"]), json.loads(step["original"])["cents"]) == (paid, 500)


async def test_an_approver_reads_the_request_and_what_its_caller_has_said_since(ann, user):
    earlier = await ann.run("something private")
    run = await ann.run("refund order 7, it broke", thread=earlier["thread"])
    await ann.run("only half broke", thread=run["thread"], if_busy="overtake")
    await ann.ok("POST /runs", {"agent": "desk", "prompt": "and later this", "thread": run["thread"]})
    (offered,) = await (await user("max", "approver")).items("/approvals")
    assert offered["request"] == ["refund order 7, it broke"]
    assert offered["said_since"] == ["only half broke"]
    assert offered["queued_messages"] == ["and later this"]


@on_both_stores
async def test_a_fork_keeps_the_agent_model_and_skill_even_once_its_source_is_deleted(boss):
    await boss.ok("PUT /skills/refunds", {"text": "---\nname: refunds\ndescription: How.\n---\nAsk.\n"})
    await boss.ok("PUT /agents/helper", {"skills": ["refunds"]})
    run = await boss.run("hello", "helper", model="terse", skill="refunds")
    fork = await boss.ok(f"POST /runs/{run['id']}/fork")
    await boss.ok(f"DELETE /threads/{run['thread']}")
    assert fork["agent"] == "helper"
    chosen = {"agent": "helper", "model": "terse", "skill": "refunds"}
    assert await boss.ok(f"GET /threads/{fork['id']}/choices") == chosen
    await boss.run("hello", thread=fork["id"])
    assert await boss.ok(f"GET /threads/{fork['id']}/choices") == {"agent": "desk", "model": None, "skill": None}


@on_both_stores
async def test_retries_of_a_turn_and_of_its_retries_are_versions_of_each_other(ann):
    versions = [await ann.run("one")]
    assert (await details(ann, versions[0]))["versions"] == []
    for prompt in ("two", "three"):
        fork = await ann.ok(f"POST /runs/{versions[-1]['id']}/fork")
        versions.append(await ann.run(prompt, thread=fork["id"]))
    expected = [{"run": each["id"], "thread": each["thread"]} for each in versions]
    assert [(await details(ann, each))["versions"] for each in versions] == [expected] * 3
    assert (await details(ann, await ann.run("next", thread=fork["id"])))["versions"] == []
    await ann.ok(f"DELETE /threads/{versions[0]['thread']}")
    assert (await details(ann, versions[1]))["versions"] == expected[1:]


async def test_a_run_is_sent_with_every_public_field_that_it_has_in_python(ann):
    public = {field.name for field in dataclasses.fields(Run) if not field.name.startswith("_")}
    assert set(await ann.run("one")) == public | {"output", "context", "details"}


async def test_a_run_is_refused_for_a_deleted_thread_if_it_may_not_create_one(ann):
    thread = (await ann.run("one"))["thread"]
    await ann.ok(f"DELETE /threads/{thread}")
    body = {"agent": "desk", "prompt": "two", "thread": thread, "create_thread": False}
    assert await ann.refused("POST /runs", body) == (404, "NotFound")
    assert await ann.items("/threads") == []


async def test_undo_redo_and_rewind_leave_marks_and_only_what_can_work_is_offered(boss):
    run = await boss.run("write a.txt one")
    later = await boss.run("hello", thread=run["thread"])
    route = f"/runs/{run['id']}"
    action = (await boss.items(f"{route}/actions"))[0]["id"]
    assert await boss.ok(f"GET {route}/undo-options") == {"undo": [action], "redo": [], "rewind": True}
    assert (await boss.ok(f"POST {route}/rewind", {"dry_run": True}))["rewound"] == [run["id"], later["id"]]
    for verb, status, undo, redo in [("undo", "undone", [], [action]), ("redo", "redone", [action], [])]:
        await boss.ok(f"POST {route}/{verb}")
        assert (await details(boss, run))["undo_status"] == status
        assert await boss.ok(f"GET {route}/undo-options") == {"undo": undo, "redo": redo, "rewind": True}
    assert (await details(boss, later))["undo_status"] is None
    await boss.ok(f"POST {route}/rewind")
    marks = [(each["kind"], each["by"]["id"], each["targets"]) for each in (await details(boss, run))["undos"]]
    assert marks == [(kind, "boss", ["a.txt"]) for kind in ("undo", "redo", "rewind")]
    assert [each["details"]["undo_status"] for each in await boss.items("/runs", details=True)] == ["rewound"] * 2
    assert not (await boss.ok(f"GET {route}/undo-options"))["rewind"]


async def test_a_call_with_no_undo_function_is_not_offered(boss):
    run = await boss.run("refund")
    route = f"GET /runs/{run['id']}/undo-options"
    assert await boss.ok(route) == {"undo": [], "redo": [], "rewind": False}
    await boss.ok(f"POST /approvals/{run['approvals'][0]['id']}/approve")
    await boss.settled(run)
    assert await boss.ok(route) == {"undo": [], "redo": [], "rewind": True}


async def test_a_conflict_names_its_author_but_only_a_run_that_may_be_seen(ann, boss):
    run = await ann.run("write a.txt one")
    other = await boss.run("write a.txt two")
    for client, changed_by in [(ann, None), (boss, other["id"])]:
        (conflict,) = (await client.ok(f"POST /runs/{run['id']}/undo", {"dry_run": True}))["conflicts"]
        assert (conflict["author"], conflict["changed_by"], conflict["forceable"]) == ("boss", changed_by, True)


async def test_an_undo_does_nothing_unless_it_is_still_what_was_previewed(ann, tmp_path):
    run = await ann.run("write a.txt one")
    file, line = tmp_path / "work" / "a.txt", f"POST /runs/{run['id']}/undo"
    file.write_text("two")
    seen = await ann.ok(line, {"dry_run": True, "force": ["a.txt"]})
    file.write_text("three")
    assert await ann.refused(line, {"force": ["a.txt"], "expect": seen["digest"]}) == (409, "UndoConflict")
    assert file.read_text() == "three"
    seen = await ann.ok(line, {"dry_run": True, "force": ["a.txt"]})
    await ann.ok(line, {"force": ["a.txt"], "expect": seen["digest"]})
    assert not file.exists()


async def test_a_rewind_does_not_remove_a_turn_that_came_after_its_preview(ann):
    run = await ann.run("one")
    seen = await ann.ok(f"POST /runs/{run['id']}/rewind", {"dry_run": True})
    await ann.run("two", thread=run["thread"])
    assert await ann.refused(f"POST /runs/{run['id']}/rewind", {"expect": seen["digest"]}) == (409, "UndoConflict")


async def assert_rows_add_up(client, run):
    steps, usage = await client.items(f"/runs/{run['id']}/timeline"), run["usage"]
    for name in ("input_tokens", "output_tokens", "usd"):
        assert sum(each[name] or 0 for each in steps) == pytest.approx(usage[name])
    return steps


async def test_a_subagents_row_has_its_cost(ann):
    steps = await assert_rows_add_up(ann, await ann.run("delegate"))
    assert [each["usd"] > 0 for each in steps if each["child"]] == [True]


@on_both_stores
async def test_the_reservation_of_a_stopped_answer_is_told_apart_from_real_use(rt, ann, tmp_path):
    run = await ann.ok("POST /runs", {"agent": "desk", "prompt": f"slowly {tmp_path / 'never'}"})
    async for event in rt.events(run["id"]):
        if event.type == "text_delta":
            break
    await ann.ok(f"POST /runs/{run['id']}/cancel")
    run = await ann.settled(run)
    usage = run["usage"]
    assert usage["unreported_usd"] == usage["usd"] > 0
    assert usage["unreported_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    assert [each["unreported"] for each in await assert_rows_add_up(ann, run) if each["kind"] == "model"] == [True]
    assert (await ann.run("hello"))["usage"]["unreported_tokens"] == 0
