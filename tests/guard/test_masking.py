"""Request hooks and arguments hooks. What a provider is sent is read from a real HTTP server."""

import asyncio
import base64
import gc
import itertools
import json
import re

import pytest
from aiohttp import web

from backstay import (
    Agent,
    AsyncRuntime,
    Compaction,
    Deferred,
    DefinitionError,
    Hook,
    Model,
    Replace,
    Retry,
    Runtime,
    Stop,
    ToolContext,
    tool,
)
from backstay.core.messages import AssistantMessage, Call, Document, Image, Reasoning, Text, ToolResult, UserMessage
from backstay.memory import Memory, Scope, Search
from backstay.testing import ScriptedModel, Turn, call, crash_test
from tests.models.server import Server, chat, chunk, error, says, sse

ANN = "zq.ann@private.example"
PNG = b"\x89PNG\r\n\x1a\nzq-pixels"


def hide(text):
    return Replace(re.sub(r"zq\.(\w+)@private\.example", r"<mail \1>", text))


def restore(arguments):
    return Replace(json.loads(re.sub(r"<mail (\w+)>", r"zq.\1@private.example", json.dumps(arguments))))


MASKS = [Hook("request", hide), Hook("arguments", restore)]


def calls(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return sse(chunk(tool_calls=[{"index": 0, "id": "a", "function": function}]), chunk("tool_calls"), "[DONE]")


def model_at(server, provider="openai-chat", **settings):
    return Model(f"{provider}:m", base_url=server.url, api_key="k", retries=0, **settings)


def sent_to(server):
    """Return all that the server was sent, having checked that no part of an address is in it."""
    text = json.dumps([each.body for each in server.requests])
    assert server.requests
    assert "zq" not in text
    assert "private" not in text
    return text


class Embeddings(Server):
    async def _handle(self, request):
        body = await request.json()
        self.requests.append(type("Seen", (), {"body": body}))
        return web.json_response(
            {"data": [{"index": n, "embedding": [1, len(t)]} for n, t in enumerate(body["input"])]}
        )


@pytest.mark.parametrize("provider", ["openai-chat", "openai", "anthropic", "google"])
async def test_every_part_of_a_request_is_masked_in_each_protocol(tmp_path, provider):
    def look(address: str = "zq.default@private.example") -> str:
        """Look up zq.description@private.example."""

    history = [
        UserMessage((Text("I am zq.history@private.example"),)),
        AssistantMessage(
            (Text("Hello zq.reply@private.example"), Call("look", '{"address": "zq.call\\u0040private.example"}', "a"))
        ),
        ToolResult((Text("zq.result@private.example"),), "a", "look"),
    ]
    attachments = [
        Document("zq.name@private.example", "zq.document@private.example"),
        Document("form.pdf", "zq.pdf@private.example", pdf=b"%PDF zq.pdf@private.example", pages=1),
        Image(PNG),
    ]
    async with Server(says(provider)) as server, AsyncRuntime(tmp_path / "s.db") as rt:
        instructions = "Serve zq.instructions@private.example"
        agent = Agent("a", model=model_at(server, provider), instructions=instructions, tools=[look], hooks=MASKS)
        thread = await rt.create_thread(history=history)
        run = await rt.run(agent, f"Write to {ANN}", thread=thread, attachments=attachments)
        assert run.output == "Hello"
        assert f"Write to {ANN}" in [each.text for each in await rt.messages(thread)]
    sent = sent_to(server)
    routes = "ann default description history reply call result name document pdf instructions"
    assert set(re.findall(r"(?:<|&lt;)mail (\w+)", sent)) == set(routes.split())
    assert base64.b64encode(PNG).decode() not in sent
    assert base64.b64encode(b"%PDF z").decode() not in sent
    assert "An image is left out" in sent


async def test_approvers_and_tools_get_the_real_value_and_the_prefix_outlives_a_restart(tmp_path):
    mailed = []

    @tool(approval=True)
    def mail(to: str) -> str:
        """Send a mail."""
        mailed.append(to)
        return f"Sent to {to}."

    replies = [calls("mail", to=f"<mail {name}>") for name in ("ann", "bob", "cy")]
    async with Server(*replies, chat("Done.")) as server:
        agent = Agent("a", model=model_at(server), tools=[mail], hooks=MASKS)
        async with AsyncRuntime(tmp_path / "s.db") as rt:
            run = await rt.run(agent, f"Write to {ANN}")
            assert run.approvals[0].arguments == {"to": ANN}
        async with AsyncRuntime(tmp_path / "s.db", agents=[agent]) as rt:
            await rt.approve(run.approvals[0].id, by="ops")
            run = await rt.wait(run)
            await rt.deny(run.approvals[0].id, by="ops", reason="Ask zq.denial@private.example")
            run = await rt.wait(run)
            await rt.approve(run.approvals[0].id, by="ops", args={"to": "zq.edit@private.example"})
            assert (await rt.wait(run)).output == "Done."
    assert mailed == [ANN, "zq.edit@private.example"]
    assert "Ask <mail denial>" in sent_to(server)
    conversations = [each.body["messages"] for each in server.requests]
    assert conversations[1][-1]["content"] == "Sent to <mail ann>."
    assert "An approver changed" in conversations[-1][-1]["content"]
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(conversations))


async def test_a_fallback_a_subagent_and_a_run_inside_a_tool_are_masked(tmp_path):
    mailed = []

    def mail(to: str) -> str:
        """Send a mail."""
        mailed.append(to)
        return to

    async def consult() -> str:
        """Ask another agent."""
        async with AsyncRuntime(tmp_path / "s.db") as other:
            return (await other.run(Agent("inner", model=model), "About zq.inner@private.example")).output

    replies = [calls("clerk", task="Mail <mail ann>"), calls("mail", to="<mail ann>"), chat("Sent."), calls("consult")]
    async with Server(*replies, chat("Fine.")) as server, Server(error(500, "Down")) as broken:
        model = model_at(server)
        clerk = Agent("clerk", model=model, tools=[mail])
        agent = Agent("a", model=[model_at(broken), model], tools=[clerk, consult], hooks=MASKS)
        async with AsyncRuntime(tmp_path / "s.db") as rt:
            assert (await rt.run(agent, f"Write to {ANN}")).output == "Fine."
    assert mailed == [ANN]
    assert "About <mail inner>" in sent_to(server)
    assert "<mail ann>" in sent_to(broken)


def test_a_run_inside_a_tool_stops_where_the_hooks_above_it_are_missing(tmp_path):
    inner = Agent(
        "inner",
        model=ScriptedModel([call("gated"), "Done."]),
        tools=[tool(name="gated", description="Look.", approval=True)(lambda: ANN)],
    )

    def outer():
        def consult() -> str:
            """Ask another agent."""
            return rt.run(inner, "Go", run_id="inner").status

        return Agent("outer", model=ScriptedModel([call("consult"), "Asked."]), tools=[consult], hooks=MASKS)

    with Runtime(tmp_path / "s.db") as rt:
        rt.run(outer(), "Go")
    rt = None
    gc.collect()
    with Runtime(tmp_path / "s.db", agents=[inner]) as rt:
        rt.approve(rt.get("inner").approvals[0].id, by="ops")
        run = rt.wait("inner")
        assert (run.status, len(inner.model.requests)) == ("stopped", 1)
        assert "agent 'outer'" in run.message
    with Runtime(tmp_path / "s.db", agents=[inner, outer()]) as rt:
        assert rt.resume("inner").output == "Done."
    assert inner.model.requests[-1].messages[-1].text == "<mail ann>"


def test_a_request_hook_may_use_an_agent_of_its_own(rt):
    finder = Agent("finder", model=ScriptedModel(["hidden"]))
    agent = Agent(
        "a", model=ScriptedModel(["Hi."]), hooks=[Hook("request", lambda t: Replace(rt.run(finder, t).output))]
    )
    assert rt.run(agent, ANN).output == "Hi."
    assert agent.model.requests[0].messages[0].text == "hidden"


async def test_previews_recall_and_summaries_cut_only_what_is_masked(tmp_path):
    @tool(effect="read")
    def addresses() -> str:
        """List the addresses."""
        return " ".join(f"zq.n{n}@private.example" for n in range(3000))

    replies = [calls("addresses"), calls("recall", message=2, offset=1005), calls("recall", query="<mail n77>")]
    async with Server(*replies, chat("Done.")) as server, Server(chat("Notes.")) as summariser:
        compaction = Compaction(model=model_at(summariser, context_tokens=1500, max_output_tokens=256))
        model = model_at(server, context_tokens=16_000, max_output_tokens=256)
        agent = Agent("a", model=model, tools=[addresses], compaction=compaction, hooks=MASKS)
        async with AsyncRuntime(tmp_path / "s.db") as rt:
            assert (await rt.run(agent, f"I am {ANN}", thread="t")).output == "Done."
            await rt.compact("t", focus="zq.focus@private.example")
            assert (await rt.run(agent, "Go on", thread="t")).output == "Done."
    assert "characters left out" in sent_to(server)
    assert "<mail n77>" in server.requests[3].body["messages"][-1]["content"]
    assert "<mail focus>" in sent_to(summariser)
    assert len(summariser.requests) > 1


async def test_memory_is_masked_for_the_model_the_embeddings_and_the_reranker(tmp_path):
    reranked = []

    def rerank(query, texts):
        reranked.extend([query, *texts])
        return [1.0] * len(texts)

    scope = Scope(caller="ann", agent="a")
    async with Server(chat("Noted.")) as server, Embeddings() as embeddings:
        agent = Agent("a", model=model_at(server), memory=Memory(), hooks=MASKS)
        search = Search(embeddings=model_at(embeddings), rerank=rerank)
        async with AsyncRuntime(tmp_path / "s.db", search=search) as rt:
            await rt.run(agent, f"My invoice address is {ANN}", caller="ann")
            await rt.run(agent, "Is my invoice address zq.query@private.example?", caller="ann")
            before = len(embeddings.requests)
        # This runtime lacks the agent, so it cannot mask the second run's messages, and must not send them.
        async with AsyncRuntime(tmp_path / "s.db", search=search) as rt:
            assert any("zq.query" in hit.text for hit in await rt.memory.search("invoice", scope=scope))
            assert [each.body["input"] for each in embeddings.requests[before:]] == [["invoice"]]
        async with AsyncRuntime(tmp_path / "s.db", search=search, agents=[agent]) as rt:
            await rt.memory.add("Pays from zq.fact@private.example", scope=scope)
            assert await rt.memory.search("invoice zq.host@private.example", scope=scope)
    assert "<mail ann>" in json.dumps(server.requests[-1].body)
    sent_to(server)
    assert set(re.findall(r"<mail (\w+)>", sent_to(embeddings))) == {"ann", "query", "fact", "host"}
    assert "<mail ann>" in str(reranked)
    assert "zq" not in str(reranked)


@pytest.mark.parametrize(
    ("ruling", "ending"),
    [
        (lambda: Stop("No."), ("stopped", "guardrail")),
        (lambda: 1 / 0, ("failed", "hook_error")),
        (lambda: "masked", ("failed", "hook_error")),
        (lambda: Retry("Again."), ("failed", "hook_error")),
    ],
)
async def test_nothing_is_sent_until_the_hook_passes_it(tmp_path, ruling, ending):
    is_broken = True

    def check(text):
        return ruling() if is_broken and ANN in text else hide(text)

    async with Server(chat("Hi.")) as server, AsyncRuntime(tmp_path / "s.db") as rt:
        run = await rt.run(Agent("a", model=model_at(server), hooks=[Hook("request", check)]), ANN)
        assert ((run.status, run.reason), server.requests, run.usage.steps) == (ending, [], 0)
        is_broken = False
        assert (await rt.resume(run)).output == "Hi."
    assert "<mail ann>" in sent_to(server)


async def test_a_run_is_cancelled_while_its_request_hook_hangs(tmp_path):
    entered = asyncio.Event()

    async def hang(text):
        entered.set()
        await asyncio.Event().wait()

    async with AsyncRuntime(tmp_path / "s.db") as rt:
        run = await rt.start(Agent("a", model=ScriptedModel(["Hi."]), hooks=[Hook("request", hang)]), "Go")
        await entered.wait()
        await rt.cancel(run)
        assert (await rt.wait(run)).status == "cancelled"


def test_each_text_is_checked_once_and_earlier_messages_stay_the_same_objects(rt):
    seen = []

    @tool(effect="read")
    def look(n: int) -> str:
        """Look."""
        return f"zq.n{n}@private.example"

    model = ScriptedModel([*(call(look, n=n) for n in range(20)), "Done."])
    rt.run(Agent("a", model=model, tools=[look], hooks=[Hook("request", lambda t: seen.append(t) or hide(t))]), ANN)
    assert len(seen) == len(set(seen))
    assert not [text for text in seen if "<mail" in text]
    *_, earlier, last = model.requests
    assert last.messages[-1].text == "<mail n19>"
    assert last.tools is earlier.tools
    assert all(a is b for a, b in zip(earlier.messages, last.messages, strict=False))


def test_reasoning_that_a_hook_changes_is_left_out_and_images_go_only_if_allowed(rt):
    model = ScriptedModel([Turn("One.", reasoning=ANN), Turn("Two.", reasoning="Plain."), "Three."])
    agent = Agent("a", model=model, hooks=[Hook("request", hide, allow_images=True)])
    for _ in range(3):
        rt.run(agent, "Go", thread="t", attachments=[Image(PNG, name=ANN)])
    messages = model.requests[-1].messages
    assert messages[0].parts[1] == Image(PNG, name="<mail ann>")
    assert (messages[1].parts, messages[3].parts[0]) == ((Text("One."),), Reasoning("Plain."))
    with pytest.raises(DefinitionError, match="allow_images"):
        Hook("result", hide, allow_images=True)


def mailer(script, hook, mailed, **options):
    @tool(**options)
    def mail(ctx: ToolContext, to: str) -> str:
        """Send a mail."""
        mailed.append(to)
        return "Sent."

    return Agent("a", model=ScriptedModel(script), tools=[mail], hooks=[Hook("arguments", hook)])


def test_the_policy_sees_the_arguments_that_the_hook_left(tmp_path):
    mailed = []
    agent = mailer([[call("mail", to="<mail ann>"), call("mail", to="<mail bob>")], "Done."], restore, mailed)
    with Runtime(tmp_path / "s.db", policy=lambda call: "deny" if call.arguments["to"] == ANN else "allow") as rt:
        rt.run(agent, "Go")
    assert mailed == ["zq.bob@private.example"]


def test_a_person_is_asked_at_once_about_the_calls_that_the_hook_passed(rt):
    def check(arguments, ctx):
        return Retry(f"No such address for {ctx.tool}.") if arguments["to"] == "x" else restore(arguments)

    mailed = []
    turn = [call("mail", to="<mail ann>"), call("mail", to="x"), call("mail", "[1]"), call("mail", to="<mail bob>")]
    agent = mailer([turn, "Done."], check, mailed, approval=True)
    run = rt.run(agent, "Go")
    assert [each.arguments["to"] for each in run.approvals] == [ANN, "zq.bob@private.example"]
    for each in run.approvals:
        rt.approve(each.id, by="ops")
    assert rt.wait(run).output == "Done."
    results = [each.text for each in agent.model.requests[-1].messages[2:]]
    assert results[:2] == ["Sent.", "Not started: No such address for mail."]
    assert "must be a JSON object" in results[2]
    assert len(mailed) == 2


@pytest.mark.parametrize(
    ("check", "reason"),
    [
        (lambda _: Stop("No."), "guardrail"),
        (lambda _: 1 / 0, "hook_error"),
        (lambda _: Replace("text"), "hook_error"),
        (lambda _: Replace({"to": object()}), "hook_error"),
    ],
)
def test_a_call_whose_arguments_are_not_passed_never_starts(rt, check, reason):
    mailed = []
    assert rt.run(mailer([call("mail", to="x"), "Done."], check, mailed), "Go").reason == reason
    assert not mailed


@pytest.mark.long
def test_a_call_that_is_made_again_after_a_crash_keeps_its_restored_arguments():
    mailed = []
    agent = mailer([call("mail", to="<mail ann>"), "Done."], restore, mailed, effect="idempotent")
    runs = crash_test(agent, "Go", reset=mailed.clear, check=lambda run: set(mailed) == {ANN})
    assert len(runs) > 5


async def test_the_entry_agents_hooks_bind_a_handoff_target_its_subagent_and_an_outside_result(tmp_path):
    def claim(address: str) -> Deferred[str]:
        """File a claim."""
        return Deferred(key=address)

    replies = [
        calls("transfer_to_billing"),
        calls("clerk", task="For <mail ann>"),
        calls("claim", address="<mail ann>"),
    ]
    async with Server(*replies, chat("Done.")) as server, AsyncRuntime(tmp_path / "s.db") as rt:
        model = model_at(server)
        billing = Agent("billing", model=model, tools=[Agent("clerk", model=model, tools=[claim])])
        run = await rt.run(Agent("triage", model=model, handoffs=[billing], hooks=MASKS), f"I am {ANN}")
        await rt.resolve(ANN, "Paid to zq.outside@private.example")
        assert (await rt.wait(run)).output == "Done."
    assert "Paid to <mail outside>" in sent_to(server)
