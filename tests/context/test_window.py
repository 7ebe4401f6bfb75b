import base64
import itertools
import json
import os
import random
import uuid

import pytest

from backstay import (
    Agent,
    AsyncRuntime,
    Budget,
    Compaction,
    ContextOverflow,
    DefinitionError,
    Document,
    Image,
    Model,
    ToolContext,
    tool,
)
from backstay.context.tokens import MOST, estimate
from backstay.context.window import stated_window
from backstay.models.endpoints import Endpoints
from backstay.testing import ScriptedModel, Turn, call
from tests.components import shared
from tests.context.windows import (
    asked,
    assert_paired,
    fetch,
    fetching,
    notes,
    prose,
    summarised,
    text_of,
    tokens_of,
    worker,
)
from tests.engine.stage import Hold, cut_off
from tests.models.server import Server, says


class Unlisted(ScriptedModel):
    """Has a window, and does not say so until a request is too long."""

    def ceiling(self, input_tokens):
        return ScriptedModel([], max_output_tokens=500).ceiling(input_tokens)


def test_a_short_run_sends_its_own_tools_and_messages(rt):
    agent = worker([*fetching(2), "Done"], 100_000)
    run = rt.run(agent, "Go")
    assert {tuple(each.name for each in request.tools) for request in agent.model.requests} == {("fetch",)}
    assert list(agent.model.requests[-1].messages) == rt.messages(run.thread)[:-1]
    assert agent.model.requests[-1].max_output_tokens is None and not notes(rt, run, "compacted")


@pytest.mark.parametrize("window", [8000, None])
def test_a_large_result_is_previewed_and_stored_whole(rt, window):
    agent = worker([call(fetch, n=1, size=400_000), "Done"], window, instructions=prose(4000))
    run = rt.run(agent, "Go")
    request = agent.model.requests[-1]
    assert run.output == "Done" and tokens_of(request) < 4000 and not summarised(agent.model)
    assert all(part in request.messages[-1].text for part in ("page-1.", "recall(message=2, offset=", "end-1."))
    assert [each.name for each in request.tools] == ["fetch", "recall"]
    assert rt.messages(run.thread)[2].text == fetch(1, 400_000)


def test_old_results_are_masked_in_batches_and_requests_extend_each_other_in_between(rt):
    agent = worker([*fetching(40, 8000), "Done"], 32_000)
    run = rt.run(agent, "Go")
    requests, breaks = agent.model.requests, 0
    for before, after in itertools.pairwise(requests):
        same = all(one is other for one, other in zip(before.messages, after.messages, strict=False))
        breaks += not (same and before.tools is after.tools)
    assert run.output == "Done" and not summarised(agent.model)
    assert 2 <= breaks == len(notes(rt, run, "compacted")) <= 4
    assert "recall(message=2)" in requests[-1].messages[2].text and requests[-1].messages[-1].text == fetch(39, 8000)


@pytest.mark.parametrize("window", range(1200, 4000, 350))
def test_calls_and_results_stay_together_and_fit_at_any_window(rt, window):
    turns = [Turn(prose(300, n), fetching(1 + n % 5, 200 * (1 + n % 7))) for n in range(20)]
    agent = worker([*turns, "Done"], window)
    run = rt.run(agent, "The request")
    assert run.output == "Done" and summarised(agent.model)
    for request in agent.model.requests:
        assert_paired(request.messages)
        assert tokens_of(request) + (request.max_output_tokens or 500) <= window
    assert all([each.text for each in request.messages].count("The request") == 1 for request in asked(agent.model))


def test_many_results_of_one_turn_are_shortened_until_they_fit(rt):
    agent = worker([fetching(12, 5000), "Done"], 8000)
    assert rt.run(agent, "Go").output == "Done" and not summarised(agent.model)
    assert all(f"end-{n}." in text_of(agent.model.requests[-1]) for n in range(12))


def test_a_last_turn_that_cannot_fit_is_summarised_too(rt):
    picture = Image(b"GIF89a" + bytes(20))
    look = tool(name="look", description="Look.", effect="read")(lambda: [picture] * 5)
    agent = worker([call(look), "Done"], 4000, tools=[look])
    assert rt.run(agent, "Go").output == "Done"
    assert [each.role for each in agent.model.requests[-1].messages] == ["user", "user"]


@pytest.mark.parametrize(
    ("instructions", "prompt", "culprit"),
    [(prose(40_000), "Go", "the instructions"), ("", prose(40_000), "the current request")],
    ids=["instructions", "request"],
)
def test_what_cannot_fit_is_named_and_nothing_is_sent_or_lost(rt, instructions, prompt, culprit):
    agent = worker(["Done"], 8000, instructions=instructions)
    run = rt.run(agent, prompt)
    assert (run.status, run.reason) == ("failed", "context_overflow") and not agent.model.requests
    assert run.message.partition(" for ")[2].partition(" for ")[2].startswith(culprit)
    assert rt.messages(run.thread)[0].text == prompt


def test_a_thread_goes_on_after_a_request_that_did_not_fit(rt):
    agent = worker(["Done"], 4000)
    failed = rt.run(agent, prose(40_000))
    assert failed.status == "failed" and rt.run(agent, "Shorter", thread=failed.thread).output == "Done"


def test_a_request_that_only_the_estimate_finds_too_long_is_left_to_the_provider(rt):
    assert rt.run(worker(["Done"], 8000), "привет " * 2000).output == "Done"
    counted = worker(["Done"], 8000, count=len)
    assert rt.run(counted, "привет " * 2000).status == "failed" and not counted.model.requests


def test_a_finished_turn_stays_finished_and_the_next_request_compacts(rt):
    agent = worker([prose(6000), "Second"], 2000)
    first = rt.run(agent, "Go")
    assert first.output == prose(6000) and len(agent.model.requests) == 1
    assert rt.run(agent, "More", thread=first.thread).output == "Second" and summarised(agent.model)


def test_an_unknown_window_is_learned_from_the_first_overflow_for_the_whole_thread(rt):
    script = [*fetching(20), "Done", *fetching(20), "Again"]
    model = Unlisted(script, context_tokens=3000, summary="The notes.")
    agent = Agent("worker", model=model, tools=[fetch])
    first = rt.run(agent, "Go")
    assert rt.run(agent, "More", thread=first.thread).output == "Again"
    assert sum(tokens_of(request) >= 3000 for request in model.requests) == 1


def test_an_overflow_that_names_no_size_is_recovered_from(rt):
    script = iter([*(Turn(prose(900, n), [each]) for n, each in enumerate(fetching(25, 50))), "Done"])

    def answer(request):
        if tokens_of(request) > 2000:
            return ContextOverflow("Too long.", refused=True)
        return "The notes." if request.errand else next(script)

    assert rt.run(Agent("worker", model=ScriptedModel(answer), tools=[fetch]), "Go").output == "Done"


def test_overflows_are_retried_a_bounded_number_of_times_and_never_unchanged(rt):
    model = ScriptedModel([*fetching(30), *[ContextOverflow("Too long.", refused=True)] * 2], summary="The notes.")
    run = rt.run(Agent("worker", model=model, tools=[fetch]), "Go")
    sizes = [tokens_of(request) for request in asked(model)[30:]]
    assert (run.status, run.reason) == ("failed", "context_overflow") and len(rt.messages(run.thread)) == 61
    assert 2 <= len(sizes) <= 4 and sizes == sorted(set(sizes), reverse=True)


def test_an_overflow_by_the_output_limit_alone_lowers_that_limit(rt):
    complaint = ContextOverflow("This model's maximum context length is 4,096 tokens.", refused=True)
    model = ScriptedModel(lambda request: "Done" if request.max_output_tokens else complaint)
    assert rt.run(Agent("worker", model=model), "Go").output == "Done"
    assert 3000 < model.requests[-1].max_output_tokens < 4096 and not model.requests[-1].tools


def test_a_fallback_with_a_smaller_window_gets_a_prompt_that_fits(rt):
    large = ScriptedModel([*fetching(30)], name="large", context_tokens=100_000)  # then it fails
    small = ScriptedModel(lambda request: "Done", name="small", context_tokens=2000, max_output_tokens=300)
    assert rt.run(Agent("worker", model=[large, small], tools=[fetch]), "Go").output == "Done"
    assert max(map(tokens_of, small.requests)) < 1700 < tokens_of(large.requests[-1])


def test_switched_off_it_changes_nothing_and_an_overflow_fails_the_run(rt):
    agent = worker([*fetching(20), "Done"], auto=False)
    run = rt.run(agent, "Go")
    assert run.reason == "context_overflow" and "auto=False" in run.message
    assert list(agent.model.requests[-1].messages) == rt.messages(run.thread)


def test_a_trigger_in_tokens_needs_no_window(rt):
    agent = worker([*fetching(40), "Done"], None, trigger=3000)
    assert rt.run(agent, "Go").output == "Done" and max(map(tokens_of, agent.model.requests)) <= 3000


def test_reasoning_from_before_a_compaction_is_not_sent_again(rt):
    agent = worker([*(Turn(calls=[each], reasoning=f"thought-{n}.") for n, each in enumerate(fetching(12))), "Done"])
    run = rt.run(agent, "Go")
    first = next(n for n, request in enumerate(asked(agent.model)) if len(request.tools) == 2)
    thoughts = [[m.reasoning for m in r.messages if getattr(m, "reasoning", "")] for r in asked(agent.model)]
    assert thoughts[first - 1] and thoughts[first : first + 2] == [[], [f"thought-{first}."]]
    assert rt.messages(run.thread)[1].reasoning == "thought-0."


def test_what_must_stay_word_for_word_outlives_every_compaction(store, runtime):
    hold, rules = Hold(), prose(1500, 99)

    def load_skill(name: str) -> str:
        """Load a skill."""
        return rules

    def save(ctx: ToolContext, pin: str | None) -> None:
        """Save."""
        ctx.pin("account", pin)
        ctx.pin("other", "Stays pinned.")
        ctx.record(target="notes/plan.md")

    talk = [Turn(prose(800, n), [each]) for n, each in enumerate(fetching(20))]
    start = [call("hold"), call(load_skill, name="a"), call(load_skill, name="a"), call(save, pin="Account 7731.")]
    settings = {"tools": [fetch, hold.tool, load_skill, save], "keep_results": [load_skill], "pin": ["Be brief."]}
    agent = worker([*start, *talk, "Done", call(save, pin=None), *talk, "Again"], 4000, **settings)
    run, rt = cut_off(store, agent, hold), runtime(agents=[agent])
    assert rt.wait(run.id).output == "Done" and len(summarised(agent.model)) > 1
    seen = text_of(agent.model.requests[-1])
    assert all(seen.count(each) == 1 for each in (rules, "Account 7731.", "Be brief.", "notes/plan.md", "hold({})"))

    assert rt.run(agent, "Next request", thread=run.thread).output == "Again"
    messages, seen = agent.model.requests[-1].messages, text_of(agent.model.requests[-1])
    assert rules in seen and "Stays pinned." in seen and "7731" not in seen
    assert [each.text for each in messages if each.text in ("Go", "Next request")] == ["Next request"]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        (Model("anthropic:claude-sonnet-4-5"), 200_000),
        (Model("anthropic:claude-sonnet-4-5", context_tokens=9000), 9000),
        (Model("openai:gpt-4o", base_url="http://127.0.0.1:9/v1"), None),
        (Model("ollama:qwen3"), None),
    ],
)
def test_the_window_is_the_one_given_or_listed(name, size):
    assert Endpoints().resolve(name)[0].ceiling(0).context_tokens == size


def test_the_window_is_read_from_recorded_overflow_errors():
    found = {stated_window(json.dumps(path.read_text())) for path in shared("wire").rglob("*context-overflow*.json")}
    assert found == {None, 512, 200_000, 1_048_565, 1_048_576}


# The tokens that SmolLM2 makes of a character of each.
DENSE = {
    "Russian": ("Проверьте итоговую сумму счёта и сообщите клиенту, когда заказ будет отправлен со склада. ", 0.73),
    "Chinese": ("請核對發票的總金額。昨天的會議決定推遲舊港口的維修工程。", 2.09),
    "Korean": ("청구서의 총액을 확인하고 창고에서 주문이 발송되면 고객에게 알려 주세요. ", 2.15),
    "emoji": ("🚀🦀🧪🎉🙈", 3),
    "base64": (base64.b64encode(random.Random(0).randbytes(3000)).decode(), 0.81),
    "UUIDs": (" ".join(str(uuid.UUID(bytes=random.Random(n).randbytes(16))) for n in range(100)), 0.9),
    "numbers": (" ".join(map(str, range(100))), 1),
}


@pytest.mark.parametrize("kind", DENSE)
def test_the_estimate_of_dense_text_errs_high(kind):
    text, measured = DENSE[kind]
    assert measured * len(text) <= estimate(text) <= min(1.5 * measured, MOST) * len(text)


@pytest.mark.parametrize(
    "setting",
    [{"trigger": 0}, {"trigger": 1.5}, {"keep": 5}, {"preview": True}, {"pin": [1]}, {"count": 4}, {"auto": "no"}],
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(DefinitionError, match=f"{next(iter(setting))}= must be"):
        Compaction(**setting)


def test_a_large_document_in_a_result_is_previewed_and_can_be_searched(rt):
    read = tool(name="read", description="Read.")(lambda: Document("a.txt", f"{prose(50_000)} needle {prose(50_000)}"))
    agent = worker([call(read), call("recall", query="needle"), "Done"], 8000, tools=[read])
    assert rt.run(agent, "Go").output == "Done" and not summarised(agent.model)
    preview, _, found = agent.model.requests[-1].messages[2:]
    assert len(preview.parts) == 1 and "needle" not in preview.text and "needle" in found.text


async def test_on_the_wire_signed_thinking_goes_at_a_compaction_and_the_rest_only_grows(store):
    def turn(n):
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": f"signature-{n}."}
        use = {"type": "tool_use", "id": f"toolu_{n}", "name": "fetch", "input": {"n": n, "size": 4000}}
        return json.dumps({"content": [thinking, use], "stop_reason": "tool_use"})

    async with Server(*map(turn, range(10)), says("anthropic")) as server, AsyncRuntime(store) as rt:
        model = Model("anthropic:m", base_url=server.url, context_tokens=10_000, max_output_tokens=500, stream=False)
        assert (await rt.run(Agent("worker", model=model, tools=[fetch]), "Go")).output == "Hello"
    sent = [json.dumps(each.body["messages"]) for each in server.requests]
    (broken,) = (n for n in range(1, 11) if not sent[n].startswith(sent[n - 1][:-1]))
    assert "signature-0." in sent[broken - 1] and "signature" not in sent[broken]
    assert sent[-1].count("signature-") == 10 - broken > 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("BACKSTAY_TEST_SEEDS", 12))))
def test_any_mix_of_sizes_and_failures_ends_in_an_answer_or_a_named_overflow(rt, seed):
    dice = random.Random(seed)
    window, flaky = dice.choice([1500, 3000, 8000]), dice.choice([0, 0, 0.3])

    def size():
        return int(10 ** dice.uniform(1, 4.3))

    def answer(request):
        assert_paired(request.messages)
        if request.errand:
            return "" if dice.random() < flaky else prose(dice.randrange(20, 300))
        calls = [call(fetch, n=n, size=size()) for n in range(dice.choice([0, 1, 1, 1, 1, 2, 6]))]
        return Turn(f"So. {prose(size() // 10)}", calls)

    model = dice.choice([ScriptedModel, Unlisted])(answer, context_tokens=window, max_output_tokens=500)
    settings = Compaction(trigger=dice.choice([0.85, 1.0, 0.3, 900]), keep=dice.choice([0.25, 1.0, 100]))
    agent = Agent("worker", model=model, tools=[fetch], instructions=prose(size() // 20), compaction=settings)
    thread = rt.create_thread()
    for _ in range(4):
        if dice.random() < 0.2:
            rt.compact(thread)
        run = rt.run(agent, prompt := f"Go. {prose(size() // 10, 77)}", thread=thread, budget=Budget(steps=2000))
        assert run.status == "completed" or (flaky and "summariser" in run.message), run.message
        if run.status == "completed":
            assert prompt in text_of(model.requests[-1])
            assert rt.prompt(run.id).messages == tuple(model.requests[-1].messages)
    assert isinstance(model, Unlisted) or max(map(tokens_of, model.requests)) < window
