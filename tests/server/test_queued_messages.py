"""What a caller has said since a call was asked about reaches its approver, and is never dropped beside a decision."""

import json

from tests.server.serving import events_in


async def agui(client, run_id, messages, **more):
    said = [{"id": str(number), "role": "user", "content": text} for number, text in enumerate(messages)]
    response = await client.post("/agui/desk", json={"threadId": "t", "runId": run_id, "messages": said, **more})
    return list(events_in(response.raise_for_status().text.splitlines()))[-1]


async def test_an_approval_shows_the_callers_queued_messages(ann, boss):
    run = await ann.run("refund", thread="t")
    await ann.ok("POST /runs", {"agent": "desk", "prompt": "never mind", "thread": "t"})
    (approval,) = await boss.items("/approvals")
    assert approval["queued_messages"] == ["never mind"]
    assert (await ann.settled(run))["approvals"][0]["queued_messages"] == ["never mind"]


async def test_a_new_message_beside_an_agui_approval_is_read_and_the_call_is_withdrawn(boss):
    (interrupt,) = (await agui(boss, "r1", ["refund"]))["outcome"]["interrupts"]
    assert interrupt["metadata"]["queued_messages"] == []
    resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}]
    for _ in range(2):  # the second is a retry
        last = await agui(boss, "r2", ["refund", "never mind"], resume=resume)
        assert last["result"] == "You said never mind"
    assert "Refunded" not in json.dumps(await boss.items("/threads/t/messages"))
    assert (await boss.ok(f"GET /approvals/{interrupt['id']}"))["status"] == "withdrawn"
