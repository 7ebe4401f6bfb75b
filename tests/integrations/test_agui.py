import asyncio
import base64
import json
import os
import socket
import subprocess
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn
from pydantic import BaseModel

from backstay import Agent, Caller, ClientTools, ModelError, Runtime, ask_user, sleep, tool
from backstay.server import create_app
from backstay.testing import ScriptedModel, Turn, call
from tests.integrations import mcp_peers
from tests.waits.claims import DAY, claim_tool, echo

PNG = b"\x89PNG\r\n\x1a\n" + bytes(30)
refunds = []
streamed = bytearray()  # all that the server has sent to clients during this test


@tool(effect="read")
def look(order: int, note: str = "") -> str:
    """Look up an order."""
    return f"order {order} is late"


@tool(approval=True)
def refund(cents: int) -> str:
    """Refund."""
    refunds.append(cents)
    return f"refunded {cents}"


class Verdict(BaseModel):
    score: int


async def once_streamed(words, times=1):
    while streamed.count(words) < times:
        await asyncio.sleep(0.01)


class Slow(ScriptedModel):
    """It stops in the middle of its answer until the client has come back."""

    async def ask(self, request, on_delta):
        reply = await super().ask(request, lambda kind, text: None)
        on_delta("text", reply.message.text[:20])
        await once_streamed(b"RUN_STARTED", 2)
        on_delta("text", reply.message.text[20:])
        return reply


class Stumbling(ScriptedModel):
    async def ask(self, request, on_delta):
        if not self.requests:
            self.requests.append(request)
            for word in ("Wrong ", "start, ", "sorry. " * 50):
                on_delta("text", word)
            await once_streamed(b"Wrong")
            raise ModelError("The line dropped.", retryable=True, retry_after=0)
        return await super().ask(request, on_delta)


def scripted(name, *script, tools=(look, refund, ask_user), **settings):
    return Agent(name, model=ScriptedModel(script), tools=tools, **settings)


first = Turn("Let me look.", [call(look, order=7, note="long " * 2000)], reasoning="An order, then.")
BACK = scripted("back", "", "Back here.", "Still back.")
WITHDRAW = call("withdraw_pending_call", call="c00000001")
AGENTS = {
    agent.name: agent
    for agent in (
        scripted("shop", first, call(refund, cents=500), "Refunded.", "You are welcome."),
        scripted("chatty", call(refund, cents=80), "Not yet.", "Refunded.", "Bye."),
        scripted("fickle", call(refund, cents=80), [WITHDRAW, call(refund, cents=30)], "Refunded 30."),
        scripted("asker", call(ask_user, question="Which one?"), "Thanks."),
        scripted("boss", call("clerk", task="Refund"), "Done.", tools=[scripted("clerk", call(refund, cents=1), "Ok")]),
        scripted("painter", [call("paint", colour="red"), call("paint", colour="blue")], echo, tools=[ClientTools()]),
        scripted("wary", call("paint", colour="red"), echo, tools=[ClientTools()], approval="writes"),
        scripted("claims", call("file_claim", order="7"), echo, tools=[claim_tool()]),
        scripted("napper", call(sleep, seconds=0.1), call(sleep, seconds=DAY), tools=[sleep]),
        scripted("front", call("transfer_to_back"), "", "", "Front again.", handoffs=[BACK]),
        scripted("judge", {"score": 4}, output=Verdict),
        Agent("slow", model=Slow(["one two three four five six seven"])),
        scripted("broken", ModelError("The model is gone.")),
        Agent("stumbling", model=Stumbling(["Right."])),
        Agent("echo", model=ScriptedModel(lambda request: "Heard.")),
    )
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    def authenticate(request):
        name = request.headers.get("authorization", "").removeprefix("Bearer ")
        return Caller(name, ["admin" if name == "ann" else "member"], "acme") if name else None

    async def overheard(scope, receive, send):
        async def note(message):
            await send(message)
            streamed.extend(message.get("body", b""))

        await app(scope, receive, note)

    with (
        Runtime(tmp_path_factory.mktemp("agui") / "agents.db", agents=AGENTS.values()) as rt,
        socket.create_server(("127.0.0.1", 0)) as listening,
    ):
        app = create_app(rt, authenticate=authenticate)
        served = uvicorn.Server(uvicorn.Config(overheard, log_config=None, timeout_keep_alive=600))
        (thread := threading.Thread(target=served.run, args=[[listening]])).start()
        yield rt, f"http://127.0.0.1:{listening.getsockname()[1]}/v1/agui"
        served.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def node():
    command = [mcp_peers.node(), Path(__file__).with_name("agui_client.cjs")]
    env = {**os.environ, "NODE_PATH": str(mcp_peers.peers() / "node_modules")}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture
def front(site, node, request):
    """One conversation in the official client."""
    refunds.clear()
    streamed.clear()
    thread = request.node.name

    def run(agent, say=None, *, who="ann", fails=False, **parameters):
        where = {
            "url": f"{site[1]}/{agent}?{thread}",
            "threadId": thread,
            "headers": {"Authorization": f"Bearer {who}"},
        }
        print(json.dumps({**where, "say": say, **parameters}), file=node.stdin, flush=True)
        done = json.loads(node.stdout.readline())
        assert "leaveAt" in parameters or (bool(done["error"]), done["warnings"]) == (fails, []), done["error"]
        return done

    return run


def said(done):
    return [(each["role"], each.get("content") or "") for each in done["messages"]]


def interrupt_of(done):
    (interrupt,) = done["events"][-1]["outcome"]["interrupts"]
    return interrupt


def resolved(done, payload=None):
    return [
        {"interruptId": interrupt_of(done)["id"], "status": "resolved", **({"payload": payload} if payload else {})}
    ]


def post(site, agent, thread, messages, who="ann", **fields):
    messages = [{"id": str(n), "role": role, "content": content} for n, (role, content) in enumerate(messages)]
    body = {"threadId": thread, "runId": f"{thread}-{len(messages)}", "messages": messages, **fields}
    headers = {"Authorization": f"Bearer {who}"} if who else {}
    return httpx.post(f"{site[1]}/{agent}", json=body, headers=headers, timeout=60)


def test_the_official_client_accepts_text_calls_and_an_approval(front):
    waiting = front("shop", "Refund order 7")
    looked, asked = (call for each in waiting["messages"] for call in each.get("toolCalls", ()))
    assert json.loads(looked["function"]["arguments"]) == {"order": 7, "note": "long " * 2000}
    interrupt = interrupt_of(waiting)
    assert (interrupt["toolCallId"], interrupt["metadata"]["arguments"], refunds) == (asked["id"], {"cents": 500}, [])
    done = front("shop", resume=resolved(waiting, {"approved": True, "editedArgs": {"cents": 300}}))
    assert refunds == [300] and done["events"][-1]["outcome"] == {"type": "success"}
    assert said(front("shop", "Thanks")) == [
        ("user", "Refund order 7"),
        ("reasoning", "An order, then."),
        ("assistant", "Let me look."),
        ("tool", "order 7 is late"),
        ("assistant", ""),
        ("tool", said(done)[5][1]),
        ("assistant", "Refunded."),
        ("user", "Thanks"),
        ("assistant", "You are welcome."),
    ]
    assert "refunded 300" in said(done)[5][1]


@pytest.mark.parametrize("answer", [{"status": "cancelled"}, {"payload": {"approved": False}}], ids=["cancel", "no"])
def test_a_refusal_denies_the_call(front, answer):
    (entry,) = resolved(front("shop", "Refund"))
    assert "Denied" in said(front("shop", resume=[entry | answer]))[-2][1] and refunds == []


def test_a_payload_that_is_no_clear_yes_decides_nothing(front):
    waiting = front("shop", "Refund")
    for payload in ({"approved": "false"}, {"approved": True, "args": {"cents": 1}}, "yes"):
        assert "422" in front("shop", resume=resolved(waiting, payload), fails=True)["error"]
    assert interrupt_of(front("shop", resume=resolved(waiting))) == interrupt_of(waiting) and refunds == []


def test_a_member_cannot_approve_but_goes_on_once_an_approver_has(front, site):
    waiting = front("shop", "Refund", who="bob")
    assert "403" in front("shop", resume=resolved(waiting, {"approved": True}), fails=True)["error"] and refunds == []
    site[0].approve(interrupt_of(waiting)["id"], by="ops")
    assert said(front("shop", resume=resolved(waiting)))[-1] == ("assistant", "Refunded.") and refunds == [500]


def test_a_message_is_answered_while_an_interrupt_stays_open(front, site):
    waiting = front("chatty", "Refund")
    news = front("chatty", "Any news?", resume=resolved(waiting))
    assert (said(news)[-1], interrupt_of(news)) == (("assistant", "Not yet."), interrupt_of(waiting))
    site[0].wait(site[0].approve(interrupt_of(news)["id"], by="ops").run)
    done = front("chatty", "Thanks", resume=resolved(news))
    assert [text for role, text in said(done) if role == "assistant"] == ["", "Not yet.", "Refunded.", "Bye."]
    assert ("tool", "refunded 80") in said(done) and done["events"][-1]["result"] == "Bye."


def test_a_message_beside_an_approval_can_withdraw_the_call(front):
    changed = front("fickle", "Make it 30", resume=resolved(front("fickle", "Refund"), {"approved": True}))
    assert (interrupt_of(changed)["metadata"]["arguments"], refunds) == ({"cents": 30}, [])
    assert any(role == "tool" and "it was withdrawn" in text for role, text in said(changed))
    done = front("fickle", resume=resolved(changed, {"approved": True}))
    assert (said(done)[-1], refunds) == (("assistant", "Refunded 30."), [30])


def test_a_question_is_answered(front):
    waiting = front("asker", "Cancel it")
    assert (interrupt_of(waiting)["reason"], interrupt_of(waiting)["message"]) == ("input_required", "Which one?")
    done = front("asker", resume=resolved(waiting, {"answer": "The red one"}))
    assert said(done)[-2:] == [("tool", "The red one"), ("assistant", "Thanks.")]


def test_a_subagents_approval_interrupts_the_whole_run(front):
    done = front("boss", resume=resolved(front("boss", "Refund"), {"approved": True}))
    assert said(done)[-2:] == [("tool", "Ok"), ("assistant", "Done.")] and refunds == [1]


def test_a_structured_answer_is_the_result(front):
    done = front("judge", "Rate it")
    assert done["events"][-1]["result"] == json.loads(said(done)[-1][1]) == {"score": 4}
    so_far = [each["value"] for each in done["events"] if each.get("name") == "output_delta"]
    assert so_far[-1] == {"score": 4}


def test_the_answer_so_far_is_a_server_sent_event(site):
    run = site[0].run(AGENTS["judge"], "Rate it", caller=Caller("ann", tenant="acme"), run_id="rated")
    url = site[1].replace("/agui", f"/runs/{run.id}/events")
    lines = httpx.get(url, headers={"Authorization": "Bearer ann"}, timeout=60).text.splitlines()
    sent = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]
    assert [json.loads(each["json"]) for each in sent if each["type"] == "output_delta"] == [{"score": 4}]


def test_the_words_of_a_failed_attempt_are_taken_back(front):
    done = front("stumbling", "Hi")
    assert any("Wrong" in each.get("delta", "") for each in done["events"])
    assert said(done) == [("user", "Hi"), ("assistant", "Right.")]


def test_a_client_that_left_in_mid_answer_gets_the_rest(front):
    left = front("slow", "Count", leaveAt="TEXT_MESSAGE_CONTENT")
    assert "seven" not in json.dumps(left["messages"])
    assert said(front("slow")) == [("user", "Count"), ("assistant", "one two three four five six seven")]


def test_a_failed_run_is_an_error_event(front):
    last = front("broken", "Hi")["events"][-1]
    assert (last["type"], last["code"]) == ("RUN_ERROR", "model_error") and "The model is gone" in last["message"]


def test_a_request_that_is_sent_twice_runs_once(site):
    model = AGENTS["echo"].model
    model.requests.clear()
    once, twice = (post(site, "echo", "twice", [("user", "Hi")]) for _ in range(2))
    assert "Heard." in once.text and "Heard." in twice.text and len(model.requests) == 1


def test_earlier_words_pictures_and_context_reach_the_model_but_no_instructions(site):
    source = {"type": "data", "value": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
    content = [{"type": "text", "text": "And this?"}, {"type": "image", "source": source}]
    messages = [("system", "Be a pirate."), ("user", "Hi"), ("assistant", "Hello."), ("user", content)]
    assert post(site, "echo", "old", messages, context=[{"description": "Page", "value": "Basket"}]).status_code == 200
    request = AGENTS["echo"].model.requests[-1]
    assert [each.text for each in request.messages[:2]] == ["Hi", "Hello."] and "pirate" not in repr(request)
    parts = request.messages[2].parts
    assert PNG in [getattr(part, "data", None) for part in parts] and "Basket" in "".join(
        getattr(part, "text", "") for part in parts
    )


def test_a_message_that_got_no_reply_is_not_said_twice(site):
    post(site, "broken", "again", [("user", "Hello there")])
    post(site, "broken", "again", [("user", "Hello there"), ("user", "Anyone?")])
    assert [each.text for each in site[0].messages("acme~again")] == ["Hello there", "Anyone?"]


def test_what_cannot_be_served_is_refused_before_the_stream(site):
    hello, link = [("user", "Hi")], {"type": "image", "source": {"type": "url", "value": site[1]}}
    assert post(site, "echo", "anns", hello).status_code == 200
    assert post(site, "echo", "new", hello, who=None).status_code == 401
    assert post(site, "nobody", "new", hello).status_code == 404
    assert post(site, "echo", "anns", [], who="bob").status_code == 404
    assert post(site, "echo", "anns", hello, who="bob", runId="bobs").status_code == 404
    assert post(site, "echo", "anns", [], resume=[{"interruptId": "x", "status": "cancelled"}]).status_code == 404
    assert post(site, "echo", "new", [("user", [link])]).status_code == 422
    assert post(site, "echo", "new", hello, forwardedProps={"context": {"admin": True}}).status_code == 422


PAINT = [
    {"name": "paint", "description": "Paint the page.", "parameters": {"properties": {"colour": {"type": "string"}}}}
]


def calls_in(done):
    return {c["id"]: json.loads(c["function"]["arguments"]) for m in done["messages"] for c in m.get("toolCalls", ())}


def test_a_front_end_carries_out_its_own_tools(front):
    asked = front("painter", "Paint it", tools=PAINT)
    red, blue = asked["events"][-1]["outcome"]["pendingToolCallIds"]
    assert calls_in(asked) == {red: {"colour": "red"}, blue: {"colour": "blue"}}
    half = front("painter", tools=PAINT, results=[{"toolCallId": red, "content": "Red it is."}])
    assert (half["events"][-1]["outcome"]["pendingToolCallIds"], calls_in(half)) == ([blue], calls_in(asked))
    done = front("painter", tools=PAINT, results=[{"toolCallId": blue, "content": "", "error": "No blue."}])
    assert said(done)[1:] == [("assistant", ""), ("tool", "Red it is."), ("tool", ""), ("assistant", "No blue.")]


def test_a_front_end_sees_a_call_of_its_tool_only_once_that_is_approved(front):
    asked = front("wary", "Paint it", tools=PAINT)
    assert calls_in(asked) == {}
    edit = {"approved": True, "editedArgs": {"colour": "green"}}
    assert list(calls_in(front("wary", tools=PAINT, resume=resolved(asked, edit))).values()) == [{"colour": "green"}]


def test_an_agent_that_has_not_opted_in_is_offered_no_front_end_tools(front):
    assert said(front("echo", "Hi", tools=PAINT))[-1] == ("assistant", "Heard.")
    assert AGENTS["echo"].model.requests[-1].tools == ()


def test_a_wait_for_a_result_is_an_interrupt_that_only_the_host_ends(front, site):
    waiting = front("claims", "My parcel is lost")
    assert (interrupt_of(waiting)["reason"], interrupt_of(waiting)["message"]) == ("backstay:result", "Filed.")
    thread = "test_a_wait_for_a_result_is_an_interrupt_that_only_the_host_ends"
    assert post(site, "claims", thread, [], resume=resolved(waiting, {"paid": True})).is_client_error
    still = front("claims", resume=resolved(waiting))
    assert site[0].resolve("claim-7", {"paid": True}, tenant="acme") == "delivered"
    assert json.loads(said(front("claims", resume=resolved(still)))[-1][1])["paid"] is True


def test_the_stream_stays_open_through_a_short_sleep_but_not_a_long_one(front):
    waiting = front("napper", "Rest")
    assert interrupt_of(waiting)["reason"] == "backstay:time"
    assert [text[:18] for role, text in said(waiting) if role == "tool"] == ["The time has come."]


def test_a_handoff_is_a_custom_event_and_the_other_agent_keeps_the_thread(front):
    done = front("front", "Hello")
    handed = [(each["name"], each["value"]) for each in done["events"] if each["type"] == "CUSTOM"]
    assert (handed, said(done)[-1]) == ([("handoff", {"agent": "back", "by": "front"})], ("assistant", "Back here."))
    assert said(front("front", "More"))[-1] == ("assistant", "Still back.")
    assert said(front("front", "Start over", forwardedProps={"restart": True}))[-1] == ("assistant", "Front again.")
