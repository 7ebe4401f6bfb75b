"""Whole runs against a provider on loopback: retries, fallbacks, reasons and keys."""

import asyncio
import json
import logging
import sqlite3
import zlib
from contextlib import closing
from dataclasses import dataclass

import pytest

from backstay import Agent, AsyncRuntime, DefinitionError, Model
from tests.models.server import DROP, HANG, Answer, Server, chat, chunk, error, says, sse

NOW = {"retry-after": "0.001"}


@dataclass
class Point:
    x: int


@pytest.fixture
async def rt(store):
    async with AsyncRuntime(store) as rt:
        yield rt


def model(server, name="openai-chat:m", **settings):
    return Model(name, **{"base_url": server.url, "api_key": "", **settings})


def calling(name, arguments):
    return chunk(tool_calls=[{"index": 0, "id": "", "function": {"name": name, "arguments": arguments}}])


async def test_a_passing_failure_is_retried_and_counted(rt):
    async with Server(error(500, "Oops", NOW), error(529, "Busy", NOW), chat("Hel", "lo")) as server:
        run = await rt.run(Agent("a", model=model(server)), "Go")
    assert (run.output, run.usage.steps, run.usage.input_tokens) == ("Hello", 3, 1000)


async def test_a_429_delays_the_retry_and_every_other_run_on_that_model(rt):
    async with Server(error(429, "Slow down", {"retry-after": "0.4"}), chat("Hello")) as server:
        agent = Agent("a", model=model(server))
        first = await rt.start(agent, "Go")
        async for event in rt.events(first):
            if event.type == "attempt_failed":
                break
        runs = await asyncio.gather(rt.wait(first), rt.run(agent, "Go"))
    assert [run.output for run in runs] == ["Hello", "Hello"]
    assert min(each.at for each in server.requests[1:]) - server.requests[0].at >= 0.39


async def test_a_run_can_be_cancelled_while_it_waits_to_retry(rt):
    async with Server(error(503, "Down", {"retry-after": "200"})) as server:
        run = await rt.start(Agent("a", model=model(server)), "Go")
        await server.seen(1)
        assert (await rt.cancel(run)).status == "cancelled"


@pytest.mark.parametrize(
    ("answer", "reason", "requests"),
    [
        (error(401, "Incorrect API key provided"), "bad_key", 1),
        (error(404, "The model m does not exist", code="model_not_found"), "unknown_model", 1),
        (error(400, "maximum context length is 8 tokens", code="context_length_exceeded"), "context_overflow", 1),
        (error(400, "Unsupported parameter"), "model_error", 1),
        (error(503, "Down", {"retry-after": "301"}), "model_error", 1),
        (error(503, "Down", NOW), "model_error", 4),
    ],
)
async def test_each_failure_has_its_reason_and_a_bounded_number_of_attempts(rt, answer, reason, requests):
    async with Server(answer) as server:
        run = await rt.run(Agent("a", model=model(server)), "Go")
    assert (run.status, run.reason, len(server.requests)) == ("failed", reason, requests)


@pytest.mark.parametrize(
    "ending", [[HANG], [DROP], [], [": ping\n\n", 0.05] * 100], ids=["silent", "cut", "closed", "pings"]
)
async def test_half_a_turn_is_discarded_and_its_call_never_runs(rt, ending):
    done = []

    def pay():
        """Pay."""
        done.append(1)

    async with Server(Answer([sse(chunk(content="Paying "), calling("pay", "{}")), *ending]), chat("Hello")) as server:
        run = await rt.run(Agent("a", model=model(server, timeout=0.25), tools=[pay]), "Go")
    assert (run.output, done) == ("Hello", [])
    assert [message.text for message in await rt.messages(run.thread)] == ["Go", "Hello"]


async def test_a_chain_falls_back_for_the_rest_of_the_run_and_the_next_run_starts_at_its_head(rt):
    second = Server(sse(calling("missing", "{}"), chunk("tool_calls"), "[DONE]"), chat("Spare"))
    async with Server(error(503, "Down", NOW), error(503, "Down", NOW), chat("Main")) as first, second:
        agent = Agent("a", model=[model(first, retries=1), model(second, "openai-chat:spare")])
        run = await rt.run(agent, "Go")
        assert (run.output, len(first.requests)) == ("Spare", 2)
        assert {name: used.steps for name, used in run.usage.by_model.items()} == {
            "openai-chat:m": 2,
            "openai-chat:spare": 2,
        }
        assert (await rt.run(agent, "Again", thread=run.thread)).output == "Main"


async def test_a_thread_can_change_provider_between_runs(rt):
    providers, thread = ["anthropic", "google", "openai", "openai-chat"], None
    async with Server(sse(calling("missing", "{}"), chunk("tool_calls"), "[DONE]"), chat("First")) as server:
        thread = (await rt.run(Agent("a", model=model(server)), "Go")).thread
        for n, provider in enumerate(providers):
            server.answers[:] = [says(provider, f"From {provider}.")]
            agent = Agent("a", model=model(server, f"{provider}:m", stream=False))
            assert (await rt.run(agent, "Next", thread=thread)).output == f"From {provider}."
            sent = json.dumps(server.requests[-1].body)
            assert all(text in sent for text in ["no tool named", *(f"From {each}." for each in providers[:n])])


async def test_native_structured_output_is_validated_too(rt):
    async with Server(chat('{"x": "one"}'), chat('{"x":', " 1}")) as server:
        run = await rt.run(Agent("a", model=model(server, output_mode="native"), output=Point), "Go")
    body = server.requests[-1].body
    assert run.output == Point(1)
    assert (body["response_format"]["type"], "tools" in body) == ("json_schema", False)
    assert "valid integer" in json.dumps(body["messages"][-1])


async def test_a_batch_keeps_to_the_models_limit_on_requests(rt):
    go = asyncio.Event()
    async with Server(Answer([go, chat("Hello")])) as server:
        batch = asyncio.create_task(rt.map(Agent("a", model=model(server, max_concurrent_requests=2)), list("abcde")))
        await server.seen(2)
        await asyncio.sleep(0.1)  # This gives a third request the time to arrive, if the limit were broken.
        assert len(server.requests) == 2
        go.set()
        assert [run.output for run in await batch] == ["Hello"] * 5


@pytest.mark.parametrize("given", ["api_key", "variable", "header", "url"])
async def test_no_key_reaches_the_store_a_log_or_an_error(rt, store, caplog, monkeypatch, given):
    key = "plain-words-that-look-like-no-key"
    caplog.set_level(logging.DEBUG)
    async with Server(error(500, f"Saw {key}", NOW), error(401, f"Bad key {key}. " + "Sorry. " * 400)) as server:
        if given == "variable":
            monkeypatch.setenv("OPENAI_API_KEY", key)
        settings = {
            "api_key": {"api_key": key},
            "variable": {"api_key": None},
            "header": {"headers": {"x-gateway": key}},
            "url": {"base_url": server.url.replace("//", f"//user:{key}@")},
        }
        chain = [model(server, **settings[given])] * 2
        run = await rt.run(Agent("a", model="openai:m"), "Go", model=chain)
    assert (run.reason, len(server.requests)) == ("bad_key", 3)
    with closing(sqlite3.connect(store)) as db:
        blobs = [zlib.decompress(data) for (data,) in db.execute("SELECT data FROM blobs")]
    files = [path.read_bytes() for path in store.parent.glob("agents.db*") if path.is_file()]
    told = [run, chain, caplog.text, [event async for event in rt.events(run)], await rt.export(run.thread, exact=True)]
    assert "Bad key" in run.message
    assert key not in repr(told)
    assert key.encode() not in b"".join(files + blobs)


async def test_a_runs_own_model_is_stored_unless_it_has_a_key(store):
    agent = Agent("a", model="openai:m")
    async with Server(chat("Hello")) as server:
        async with AsyncRuntime(store, drive="none") as front:
            plain = await front.start(agent, "Go", model=Model("openai-chat:m", base_url=server.url))
            keyed = await front.start(agent, "Go", model=model(server, api_key="secret"))
        async with AsyncRuntime(store, agents=[agent]) as worker:
            assert (await worker.wait(plain)).output == "Hello"
            while (await worker.get(keyed)).reason != "model_missing":
                await asyncio.sleep(0.01)
            with pytest.raises(DefinitionError, match="model="):
                await worker.resume(keyed)
            assert (await worker.resume(keyed, model=model(server, api_key="secret"))).output == "Hello"
