"""Work that must not grow faster than its input. It is counted, and never timed."""

import asyncio
import json

import pytest
import regex

from backstay import Agent, AsyncRuntime, Flow, workflow
from backstay.core.endpoint import ToolSpec
from backstay.core.forms import filled_in
from backstay.engine import writer
from backstay.loop.state import State
from backstay.models import tool_schemas
from backstay.server import create_app, markup
from backstay.testing import ScriptedModel, call
from tests.hardening.test_arguments import DIALECTS


def test_starting_a_subagent_does_not_fold_its_parents_thread_again(rt, monkeypatch):
    folded, apply = [], State.apply
    monkeypatch.setattr(State, "apply", lambda self, entry: folded.append(entry) or apply(self, entry))
    monkeypatch.setattr(writer, "_RECENT_SECONDS", 3600)
    helper = Agent("helper", model=ScriptedModel(lambda request: "Done"))

    @workflow
    async def fan_out(flow: Flow, count: int) -> int:
        return len(await flow.map(helper, ["Go"] * count, concurrency=1))

    def folds_for(count):
        folded.clear()
        assert rt.run(fan_out, count).output == count
        return len(folded)

    assert folds_for(60) < 12 * folds_for(6)


def test_a_large_definition_is_not_written_out_at_each_of_many_uses():
    uses = {f"a{number}": {"$ref": "#/$defs/code"} for number in range(500)}
    spec = ToolSpec("act", "Act.", {"properties": uses, "$defs": {"code": {"enum": [*map(str, range(5000))]}}})
    assert max(len(json.dumps(tool_schemas.fit(spec, each).spec.schema)) for each in DIALECTS) < 1_000_000


def test_a_forms_pattern_is_not_compiled_if_that_would_take_gigabytes(monkeypatch):
    searched = []
    monkeypatch.setattr(regex, "search", lambda pattern, *_, **__: searched.append(pattern))
    patterns = ["(?:a{30000}b?){30000}", "a{999999999}", r"^(\d{4} ){3}\d{4}$", "b"]
    form = {"properties": {str(number): {"type": "string", "pattern": each} for number, each in enumerate(patterns)}}
    with pytest.raises(ValueError, match="2: it does not match"):
        filled_in(form, dict.fromkeys("0123", "a"))
    assert searched == [patterns[2]]


def test_markdown_that_expands_without_bound_stays_plain(monkeypatch):
    monkeypatch.setattr(markup, "MAX_BLOCK_TOKENS", 1000)
    table = "|a" * 20 + "\n" + "|-" * 20 + "\n" + "a\n" * 20 + "\n"
    links = f"[a]: /{'x' * 5000}\n\n" + "[a] " * 300
    for text in (table * 3, links):
        assert markup.Markup().markdown(text) == [markup.Element("text", [text], {"line": 0})]
    request = markup.Markup()
    assert [request.markdown(table)[0].tag for _ in range(2)] == ["table", "text"]


async def test_a_backlog_of_events_stops_when_the_client_has_left(store):
    agent = Agent("a", model=ScriptedModel([*(call("absent", n=n) for n in range(2)), "Done"]))
    frames, sent_before_noticing, has_left = [], [], asyncio.Event()
    unread = [{"type": "http.request", "body": b""}]

    async def receive():
        if unread:
            return unread.pop()
        await has_left.wait()
        sent_before_noticing.append(len(frames))
        return {"type": "http.disconnect"}

    async def send(message):
        if b"data:" in message.get("body", b""):
            frames.append(message)
            has_left.set()

    async with AsyncRuntime(store) as rt:
        run = await rt.run(agent, "Go", caller="ann")
        assert len([each async for each in rt.events(run.id)]) > 6
        path = f"/v1/runs/{run.id}/events"
        scope = {"type": "http", "method": "GET", "path": path, "raw_path": path.encode(), "query_string": b""}
        scope |= {"scheme": "http", "headers": [(b"host", b"localhost")]}
        await create_app(rt, authenticate=lambda request: run.caller)(scope, receive, send)
    assert 1 <= sent_before_noticing[0] <= 4
