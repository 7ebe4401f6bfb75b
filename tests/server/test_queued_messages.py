"""What a caller has said since a call was asked about reaches its approver, and is never dropped beside a decision."""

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


async def test_a_new_message_beside_an_agui_approval_is_read_before_the_call_starts(boss):
    (interrupt,) = (await agui(boss, "r1", ["refund"]))["outcome"]["interrupts"]
    assert interrupt["metadata"]["queued_messages"] == []
    resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}]
    for _ in range(2):  # the second is a retry
        assert (await agui(boss, "r2", ["refund", "hurry"], resume=resume))["outcome"] == {"type": "success"}
    messages = (await boss.items("/threads/t/messages"))[::-1]
    assert [each["outcome"] or each["text"] for each in messages[2:5]] == ["pending", "hurry", "You said hurry"]
    assert (messages[5]["notice"], messages[5]["tool"]) == (True, "refund") and "Refunded" in messages[5]["text"]
    assert len(await boss.items("/runs")) == 2


async def test_a_run_overtakes_over_http(ann):
    first = await ann.run("refund", thread="t")
    assert (await ann.run("any news?", thread="t", if_busy="overtake"))["output"] == "You said any news?"
    assert (await ann.settled(first))["status"] == "waiting"
