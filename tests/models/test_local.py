"""Ollama, llama.cpp and vLLM: their JSON-schema mode, and prompts that are cut without an error."""

import asyncio
import datetime
import json
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from backstay import Agent, AsyncRuntime, Compaction, Model, tool
from backstay.context.window import stated_window
from backstay.core.endpoint import Request
from backstay.core.errors import ContextOverflow
from backstay.core.messages import AssistantMessage, Text, UserMessage
from backstay.core.output import OutputFormat
from backstay.models.grammar import compilable
from backstay.testing import ScriptedModel
from tests.models.server import chat, chunk, sse

PAGES = {
    "ollama": {"/v1/models": {"data": [{"owned_by": "library"}]}, "/api/ps": {"models": []}},
    "llama.cpp": {"/v1/models": {"data": [{"owned_by": "llamacpp"}]}},
    "vllm": {"/v1/models": {"data": [{"owned_by": "vllm"}]}},
}


class City(BaseModel):
    name: str = Field(max_length=4000, description="In English.")


@tool(effect="read")
def lookup(q: str) -> str:
    """Look something up."""
    return "Oslo"


def answer(text="Fine.", read=50, wrote=5, **delta):
    usage = {"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": wrote}}
    return sse(chunk(**delta or {"content": text}), chunk("stop"), usage, "[DONE]")


def calls(name, arguments):
    return answer(tool_calls=[{"index": 0, "id": "a", "function": {"name": name, "arguments": arguments}}])


def talk(*sizes):
    """A request whose messages have about this many tokens."""
    kinds = (UserMessage, AssistantMessage)
    return Request("", [kinds[n % 2]((Text("fox " * size),)) for n, size in enumerate(sizes)])


def loaded(window):
    return {"/api/ps": {"models": [{"name": "other:latest", "context_length": 9}, {"name": "m:latest", **window}]}}


async def run(rig, tmp_path, name, **settings):
    async with AsyncRuntime(tmp_path / "s.db") as rt:
        return await rt.run(Agent("a", model=Model(name, base_url=f"{rig.server.url}/v1"), **settings), "Which?")


@pytest.mark.parametrize(("name", "server"), [("ollama:m", None), *(("openai-chat:m", each) for each in PAGES)])
async def test_a_known_server_is_given_a_grammar_and_the_model_is_told_the_whole_schema(rig, tmp_path, name, server):
    rig.server.pages, rig.server.answers = PAGES.get(server, {}), [answer('{"name": "Oslo"}')]
    assert (await run(rig, tmp_path, name, output=City)).output == City(name="Oslo")
    assert "tools" not in rig.sent
    assert rig.sent["response_format"]["json_schema"]["schema"]["properties"] == {"name": {"type": "string"}}
    assert all(told in rig.sent["messages"][0]["content"] for told in ("4000", "In English."))


@pytest.mark.parametrize("listing", [None, {"data": [{"owned_by": "openai"}]}, [1], {"data": 3}])
async def test_any_other_server_is_given_the_submit_tool(rig, tmp_path, listing):
    rig.server.pages, rig.server.answers = {"/v1/models": listing}, [calls("submit_answer", '{"name": "Oslo"}')]
    assert (await run(rig, tmp_path, "openai-chat:m", output=City)).output == City(name="Oslo")
    assert "response_format" not in rig.sent


async def test_a_model_with_tools_is_held_to_the_grammar_only_after_an_invalid_answer(rig, tmp_path):
    rig.server.answers = [calls("lookup", '{"q": "x"}'), answer("It is Oslo."), answer('{"name": "Oslo"}')]
    assert (await run(rig, tmp_path, "ollama:m", output=City, tools=[lookup])).output == City(name="Oslo")
    sent = [("response_format" in each.body, each.body.get("tool_choice")) for each in rig.server.requests]
    assert sent == [(False, None), (False, None), (True, "none")]
    assert "name (In English.)" in rig.sent["messages"][0]["content"] and "4000" in rig.sent["messages"][-1]["content"]


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    kittens: list["Cat"] = Field([], max_length=5000)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Everything(BaseModel):
    pattern: str = Field(pattern=r"[0-9]{1,3000}")
    price: Decimal
    day: datetime.date
    pair: tuple[int, str]
    labels: set[str]
    counts: dict[str, Annotated[int, Field(multiple_of=2)]]
    pet: Cat | Dog = Field(discriminator="kind")


def test_a_grammar_keeps_the_structure_and_nothing_that_may_not_compile():
    grammar = compilable(OutputFormat(Everything, "").submit.schema)
    for keyword in ('"pattern": "', "maxItems", "uniqueItems", "multipleOf", "oneOf", "discriminator", "default"):
        assert keyword not in json.dumps(grammar)
    good = {"pattern": "1", "price": "1.5", "day": "2020-01-01", "pair": [1, "a"], "labels": ["a"], "counts": {"a": 2}}
    good["pet"] = {"kind": "cat", "kittens": [{"kind": "cat"}]}
    is_valid = jsonschema.Draft202012Validator(grammar).is_valid
    assert is_valid(good)
    for bad in ({"pet": {}}, {"pair": ["a", 1]}, {"counts": {"a": "b"}}, {"labels": [1]}, {"other": 1}):
        assert not is_valid(good | bad)


@pytest.mark.parametrize(
    ("sizes", "read", "wrote", "is_cut"),
    [
        ((5000,), 4096, 5, True),
        ((5000,), 2050, 5, True),
        ((600, 10, 3600), 3650, 5, True),  # The first message was dropped.
        ((4000, 10, 200), 240, 5, True),
        ((3000,), 3020, 1500, True),  # The reply pushed the prompt out.
        ((4000,), 4020, 5, False),
        ((2500, 10, 400), 2950, 5, False),
        ((10, 10, 3000, 10, 10), 3100, 5, False),
    ],
)
async def test_a_reply_is_refused_if_ollamas_window_may_have_cut_the_prompt(rig, sizes, read, wrote, is_cut):
    rig.server.pages = loaded({"context_length": 4096})
    asking = rig.ask(answer(read=read, wrote=wrote), name="ollama:m", request=talk(*sizes))
    if is_cut:
        with pytest.raises(ContextOverflow, match="OLLAMA_CONTEXT_LENGTH") as raised:
            await asking
        assert stated_window(str(raised.value)) == 4096 and not raised.value.refused
    else:
        assert (await asking).message.text == "Fine."


async def test_runs_that_reply_together_ask_only_once_what_the_server_is(rig):
    await asyncio.gather(*(rig.ask(answer(read=3000), request=talk(3000)) for _ in range(5)))
    assert rig.server.pages_asked == ["/models"]


async def test_a_prompt_that_cannot_fit_is_not_sent_until_the_window_has_grown(rig):
    rig.server.pages = loaded({"context_length": 4096})
    await rig.ask(answer(), name="ollama:m")
    with pytest.raises(ContextOverflow) as raised:
        await rig.ask(name="ollama:m", request=talk(5000))
    assert raised.value.refused and len(rig.server.requests) == 1
    rig.server.pages = loaded({"context_length": 8192})
    assert (await rig.ask(answer(read=5020), name="ollama:m", request=talk(5000))).message.text == "Fine."


@pytest.mark.parametrize("name", ["ollama:m", "openai-chat:m", "groq:m"])
async def test_a_count_far_below_what_was_sent_is_an_overflow_on_any_server(rig, name):
    with pytest.raises(ContextOverflow) as raised:
        await rig.ask(answer(read=3000), name=name, request=talk(9000))
    assert stated_window(str(raised.value)) == 3000


@pytest.mark.parametrize(
    ("text", "settings"),
    [(" " * 90_000 + "x", {}), ("=" * 90_000, {}), ("fox " * 9000, {"options": {"transforms": ["middle-out"]}})],
    ids=["spaces", "a rule", "shortened on request"],
)
async def test_a_low_count_with_a_good_reason_is_no_overflow(rig, text, settings):
    request = Request("", [UserMessage((Text(text),))])
    assert (await rig.ask(answer(read=1500), request=request, **settings)).message.text == "Fine."


@pytest.mark.parametrize(("finish", "asked"), [("tool_calls", ["x"]), ("length", [])])
async def test_a_call_in_mangled_pieces_runs_once_unless_it_was_cut_off(rig, tmp_path, finish, asked):
    seen = []

    @tool
    def find(q: str = "everything") -> None:
        """Find."""
        seen.append(q)

    pieces = [{"index": 0, "id": "a", "function": {"name": "find", "arguments": each}} for each in ("{}", "{'q': 'x'}")]
    rig.server.answers = [sse(*(chunk(tool_calls=[each]) for each in pieces), chunk(finish), "[DONE]"), answer()]
    await run(rig, tmp_path, "ollama:m", tools=[find])
    assert seen == asked


@pytest.mark.parametrize(("written", "output"), [("Rome", "It is Oslo."), ("Oslo", "Oslo")])
async def test_a_reply_written_as_a_result_is_an_answer_only_if_a_tool_gave_it(rig, tmp_path, written, output):
    as_result = answer(f"<tool_response>\n{written}\n</tool_response>")
    rig.server.answers = [calls("lookup", '{"q": "x"}'), as_result, answer("It is Oslo.")]
    assert (await run(rig, tmp_path, "ollama:m", tools=[lookup])).output == output


@pytest.mark.parametrize(
    "text",
    [
        "<thinking>Hm.</thinking>\nOslo",
        "<think>Hm</think>\n<think>.</think>Oslo",
        "<seed:think>Hm.</seed:think>Oslo",
        "[THINK]Hm.[/THINK]Oslo",
        "\u25c1think\u25b7Hm.\u25c1/think\u25b7Oslo",
        "<|channel>thought\nHm.<channel|>Oslo",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Oslo<|END_RESPONSE|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Oslo<|return|>",
        "analysisHm.assistantfinalOslo",
        "<unused94>thought\nHm.<unused95>Oslo",
        "Here is my thought process:\nHm.\n\nHere is my response:\nOslo",
        "Hm.\n</think>\n\nOslo",
        "Hm.</think>Oslo",
        "Hm. </think> Oslo",
        "Hm.</thinking>Oslo",
        "<mm:think>Hm.</mm:think>Oslo",
        "\n<longcat_think>\nHm.\n</longcat_think>\nOslo",
        "<|inner_prefix|>Hm.<|inner_suffix|>Oslo",
        "<|think|>Hm.<|end|><|begin|>assistant<|content|>Oslo",
        "Hm.<|END_THINKING|><|START_RESPONSE|>Oslo<|END_RESPONSE|>",
        "Hm.<|end|><|start|>assistant<|channel|>final<|message|>Oslo",
        "Hm.\n[BEGIN FINAL RESPONSE]\nOslo\n[END FINAL RESPONSE]",
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
async def test_reasoning_stays_out_of_the_answer(rig, text, size):
    message = (await rig.ask(chat(*(text[at : at + size] for at in range(0, len(text), size))))).message
    assert (message.reasoning, message.text) == ("Hm.", "Oslo")


@pytest.mark.parametrize(
    "text",
    [
        "It ends with `</think>`.",
        "Write </think> to end it.",
        "Here is my thought process: I compared both, and Oslo won.",
        "Like this:\n```\nHm.\n</think>\n```",
        "Use <think>Hm.</think> first.",
        "<verdict><reasoning>Hm.</reasoning>Yes</verdict>",
        '<reasoning lang="en">Hm.</reasoning>Yes',
        "<reason>Hm.</reason>Yes",
        '<tool_call>{"name": "log", "arguments": {"line": "a \\"b</think>ACTION: c"}}</tool_call>',
        "<my_thought>Hm.</my_thought>",
        '{"log": "Hm.</think>Oslo"}',
    ],
)
async def test_an_answer_may_speak_of_the_marks(rig, text):
    assert (await rig.ask(chat(text))).message.text == text


async def test_an_action_inside_unopened_reasoning_is_not_taken(rig):
    request = Request("", [UserMessage((Text("Hi"),))], (lookup.spec,))
    text = 'I could write\nACTION: {"tool": "lookup", "arguments": {"q": "x"}}\nbut no.\n</think>\nANSWER: Oslo'
    message = (await rig.ask(chat(text), request=request, tools="text")).message
    assert (message.calls, message.text) == ((), "Oslo")


@pytest.mark.parametrize(
    ("name", "in_words"), [("ollama:m", ("4000", "Oslo")), ("openai-chat:m", ("4000",))], ids=["ollama", "llama.cpp"]
)
async def test_what_a_server_would_drop_or_choke_on_is_sent_in_words(rig, name, in_words):
    @tool
    def visit(city: Annotated[str, Field(max_length=4000)] = "Oslo"):
        """Visit."""

    await rig.ask(answer(), name=name, request=Request("", [UserMessage((Text("Hi"),))], (visit.spec,)))
    city = rig.sent["tools"][0]["function"]["parameters"]["properties"]["city"]
    assert "maxLength" not in city and all(word in city["description"] for word in in_words)


async def test_a_copy_of_the_stand_in_for_an_empty_reply_is_no_answer(rig, tmp_path):
    rig.server.answers = [answer(""), answer("(no answer)"), answer("Oslo")]
    assert (await run(rig, tmp_path, "ollama:m")).output == "Oslo"
    assert rig.sent["messages"][1]["content"] == "(no answer)"


@pytest.mark.parametrize("name", ["ollama:m", "openai-chat:m"])
async def test_a_thread_is_compacted_to_ollamas_real_window(rig, tmp_path, name):
    rig.server.pages = PAGES["ollama"] | loaded({"context_length": 4096})
    rig.server.answers = [answer("From a part.", read=300), answer("From the whole.", read=2500)]
    history = [{"role": ("user", "assistant")[n % 2], "content": "fox " * 600} for n in range(12)]
    compaction = Compaction(model=ScriptedModel(["They spoke of foxes."] * 9), recall=False)
    agent = Agent("a", model=Model(name, base_url=f"{rig.server.url}/v1"), compaction=compaction)
    async with AsyncRuntime(tmp_path / "s.db") as rt:
        run = await rt.run(agent, "Which?", thread=await rt.create_thread(history=history))
        assert run.output == "From the whole." and f'"{name}":[0,4096]' in await rt.export(run.thread)
    assert 0 < str(rig.sent).count("fox ") < 4096
