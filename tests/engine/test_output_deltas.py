"""A structured answer, as it is streamed."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from backstay import Agent, AsyncRuntime, Hook, Model, Replace, events
from backstay.engine.answer_preview import AnswerPreview
from backstay.testing import ScriptedModel
from tests.models.server import DROP, Answer, Server, chunk, sse

HEAD = '{"title": "Trip", "days": ["Rome, and then on to '
TAIL = 'Pisa"]}'
WHOLE = json.loads(HEAD + TAIL)


class Plan(BaseModel):
    title: str
    days: list[str]


def halves(provider, head=HEAD, tail=TAIL):
    """Return a reply that streams its answer in two parts."""
    if provider == "native":
        return sse(chunk(content=head)), sse(chunk(content=tail), chunk("stop"), "[DONE]")
    if provider == "anthropic":
        block = {"type": "tool_use", "id": "a", "name": "submit_answer", "input": {}}
        first, last = (
            {"type": "content_block_delta", "delta": {"type": "input_json_delta", "partial_json": each}}
            for each in (head, tail)
        )
        end = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}
        return sse({"type": "content_block_start", "content_block": block}, first), sse(
            last, end, {"type": "message_stop"}
        )
    if provider == "openai":
        item = {"type": "function_call", "call_id": "a", "name": "submit_answer"}
        added = {"type": "response.output_item.added", "output_index": 0, "item": item}
        first = {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": head}
        response = {"status": "completed", "output": [item | {"arguments": head + tail}]}
        return sse(added, first), sse({"type": "response.completed", "response": response})
    first = chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "submit_answer", "arguments": head}}])
    last = chunk(tool_calls=[{"index": 0, "function": {"arguments": tail}}])
    return sse(first), sse(last, chunk("tool_calls"), "[DONE]")


def planner(server, provider, output=Plan, **settings):
    name, mode = ("openai-chat", "native") if provider == "native" else (provider, "tool")
    model = Model(f"{name}:m", base_url=server.url, api_key="k", output_mode=mode)
    return Agent("planner", model=model, output=output, **settings)


async def follow(rt, run, seen):
    """Return the answers so far and the resets. The server goes on once `seen` is set."""
    shown = []
    async for event in rt.events(run.id):
        if isinstance(event, events.OutputDelta):
            shown.append(json.loads(event.json))
            seen.set()
        elif isinstance(event, events.Reset):
            shown.append("reset")
    return shown


@pytest.mark.parametrize("provider", ["openai-chat", "native", "anthropic", "openai"])
async def test_another_runtime_sees_the_answer_before_it_is_whole(tmp_path, provider):
    seen = asyncio.Event()
    first, last = halves(provider)
    async with Server(Answer([first, seen, last])) as server, AsyncRuntime(tmp_path / "s.db") as rt:
        run = await rt.start(planner(server, provider), "Plan")
        async with AsyncRuntime(tmp_path / "s.db", drive="none") as other:
            shown = await follow(other, run, seen)
        assert await follow(rt, run, seen)
    assert shown[0]["title"] == "Trip"
    assert "Pisa" not in str(shown[0])
    assert shown[-1] == WHOLE


async def test_a_list_comes_without_its_wrapper_and_a_failed_attempt_is_reset(tmp_path):
    seen = asyncio.Event()
    broken, _ = halves("openai-chat", '{"value": ["Wrong", "start, and more of ')
    async with (
        Server(Answer([broken, seen, DROP]), "".join(halves("openai-chat", '{"value": ["Rome"', "]}"))) as server,
        AsyncRuntime(tmp_path / "s.db") as rt,
    ):
        shown = await follow(rt, await rt.start(planner(server, "openai-chat", list[str]), "Plan"), seen)
    assert (shown[0][0], shown[1], shown[-1]) == ("Wrong", "reset", ["Rome"])


async def test_with_an_output_hook_only_the_answer_that_it_left_is_shown(tmp_path):
    hook = Hook("output", lambda plan: Replace(Plan(title="Checked", days=[])))
    async with AsyncRuntime(tmp_path / "s.db") as rt:
        run = await rt.start(Agent("a", model=ScriptedModel([WHOLE]), output=Plan, hooks=[hook]), "Plan")
        assert await follow(rt, run, asyncio.Event()) == [{"title": "Checked", "days": []}]


def values_of(text):
    preview = AnswerPreview()
    values = [preview.add(character, is_wrapped=False) or preview.next_value() for character in text]
    return [value for value in values if value]


@pytest.mark.parametrize("items", [100, 2000])
def test_the_values_add_up_to_a_fixed_multiple_of_the_answer(items):
    text = json.dumps([{"n": n, "name": f'It is "é" {n}'} for n in range(items)])
    values = values_of(text)
    assert sum(map(len, values)) <= 18 * len(text)
    assert [len(json.loads(each)) for each in values][-1] > 0.9 * items


def test_no_part_of_a_secret_is_shown():
    key = "sk-ant-api03-" + "a1B2c3D4" * 8
    values = values_of(json.dumps({"note": f"Use {key} for it", "rest": "word " * 40}))
    assert "[redacted]" in values[-1]
    assert "a1B2" not in "".join(values)


async def test_a_pydantic_ai_model_streams_its_answer_too(tmp_path):
    from pydantic_ai.models import function

    seen = asyncio.Event()

    async def stream(messages, info):
        yield {0: function.DeltaToolCall("submit_answer", HEAD[:5], tool_call_id="a")}
        yield {0: function.DeltaToolCall(json_args=HEAD[5:])}
        await seen.wait()
        yield {0: function.DeltaToolCall(json_args=TAIL)}

    model = Model("own:m", via=function.FunctionModel(stream_function=stream), output_mode="tool")
    async with AsyncRuntime(tmp_path / "s.db") as rt:
        shown = await follow(rt, await rt.start(Agent("a", model=model, output=Plan), "Plan"), seen)
    assert "Pisa" not in str(shown[0])
    assert shown[-1] == WHOLE
