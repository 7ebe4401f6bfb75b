import asyncio
import dataclasses
import json
import threading
import time
from datetime import date, datetime

import pytest

from backstay import Agent, AsyncRuntime, Budget, Caller, DefinitionError, Model, ModelError, Price, SpendLimit, tool
from backstay.testing import ScriptedModel, Turn, call
from tests.guard.shop import REFUND, approved, outcomes
from tests.models.server import Server, chat, chunk, error, says, sse
from tests.waiting import until

# Only output costs, so the worst case of an attempt is one dollar.
DOLLAR = {"price": Price(input=0, output=4000), "max_output_tokens": 250}
LONG = "word " * 1000


def spender(name="a", script=lambda request: LONG, **settings):
    return Agent(name, model=ScriptedModel(script, **DOLLAR), **settings)


@pytest.mark.parametrize(
    ("measure", "ceiling", "used"),
    [
        ("usd", 0.02, lambda usage: usage.usd),
        ("tokens", 3000, lambda usage: usage.input_tokens + usage.output_tokens),
        ("steps", 3, lambda usage: usage.steps),
        ("tool_calls", 3, lambda usage: usage.tool_calls),
    ],
)
def test_a_run_stops_within_its_budget_and_resumes_under_a_larger_one(rt, shop, measure, ceiling, used):
    model = ScriptedModel([*[Turn("word " * 100, [call("look")])] * 12, "Done"], price=Price(input=5, output=10))
    run = rt.run(Agent("a", model=model, tools=shop.tools, budget=Budget(**{measure: ceiling})), "Go")
    assert (run.status, run.reason) == ("stopped", measure)
    assert 0 < used(run.usage) <= ceiling
    assert used(rt.resume(run).usage) <= ceiling
    assert rt.resume(run, budget=Budget(**{measure: ceiling * 100})).output == "Done"


def test_a_worst_case_that_does_not_fit_is_never_sent(rt):
    agent = spender(script=["Short"])
    run = rt.run(agent, "Go", budget=Budget(usd=0.99))
    assert (run.reason, run.usage.usd, agent.model.requests) == ("usd", 0, [])
    assert 0 < rt.resume(run, budget=Budget(usd=1)).usage.usd < 0.1


def test_new_text_is_bounded_by_its_bytes(rt):
    agent = Agent("a", model=ScriptedModel(["Done"]), budget=Budget(tokens=4000))
    assert [rt.run(agent, letter * 2000).status for letter in "a語"] == ["completed", "stopped"]


def test_a_runs_budget_overrides_only_the_fields_that_it_gives(rt, shop):
    agent = shop.agent(call("look"), call("look"), budget=Budget(steps=2, tokens=1))
    assert rt.run(agent, "Go", budget=Budget(tokens=10**6)).reason == "steps"


def test_seconds_cut_a_slow_attempt_short_and_it_is_charged_in_full(rt):
    run = rt.run(spender(script=[Turn("Slow", delay=60)]), "Go", budget=Budget(seconds=0.3, usd=5))
    assert (run.status, run.reason, run.usage.usd) == ("stopped", "seconds", run.usage.steps)


def test_waiting_for_a_person_uses_no_seconds(rt, shop, clock):
    run = rt.run(shop.agent(REFUND, budget=Budget(seconds=60)), "Go")
    clock(time.time() + 86_400)
    assert approved(rt, run).output == "Done"


@pytest.mark.parametrize(("refused", "usd"), [(True, 1), (False, 4)])
def test_retries_and_fallbacks_count_in_full_unless_refused_outright(rt, refused, usd):
    failure = ModelError("Down.", retryable=True, retry_after=0, refused=refused)
    chain = [ScriptedModel([failure], name="first", retries=2, **DOLLAR), ScriptedModel([LONG], **DOLLAR)]
    run = rt.run(Agent("a", model=chain), "Go", budget=Budget(usd=10))
    assert (run.status, run.usage.steps, run.usage.usd) == ("completed", 4, usd)
    assert run.usage.by_model["first"].usd == usd - 1


@pytest.mark.parametrize("cost", [0.4, lambda pages: pages * 0.2])
def test_a_tools_own_cost_is_charged_before_it_starts(rt, shop, cost):
    @tool(effect="read", cost=cost)
    def search(pages: int):
        """Search."""
        shop.done.append("search")

    run = rt.run(shop.agent([call("search", pages=2)] * 3, tools=search), "Go", budget=Budget(usd=1))
    assert (run.reason, run.usage.by_tool["search"].usd, len(shop.done)) == ("usd", 0.8, 2)
    assert outcomes(rt, run) == ["ok", "ok", "not_started"]


@pytest.mark.parametrize("cost", [lambda: -1, lambda: float("nan"), lambda: 1 / 0, lambda: None])
def test_a_call_whose_cost_is_unknown_does_not_start(rt, shop, cost):
    search = tool(name="search", description="Search.", cost=cost)(lambda: None)
    assert outcomes(rt, rt.run(shop.agent(call("search"), tools=search), "Go")) == ["not_started"]


def test_runs_in_two_runtimes_share_one_limit(runtime):
    agent = spender(script=[Turn("word " * 120, delay=0.0001)])
    both = [runtime(limits=[SpendLimit(usd=5, window="total")]) for _ in range(2)]
    started = [both[n % 2].start(agent, "Go") for n in range(20)]
    assert {both[0].wait(run, timeout=60).reason for run in started} == {None, "spend_limit"}
    assert 4 < both[0].usage().usd <= 5


def test_a_run_that_is_blocked_only_by_a_reservation_waits_its_turn(runtime):
    release = threading.Event()

    async def slow(request):
        await asyncio.to_thread(release.wait, 30)
        return "Short"

    rt, first, second = runtime(limits=[SpendLimit(usd=1.5, window="total")]), spender("a", slow), spender("b")
    rt.start(first, "Go")
    until(lambda: first.model.requests)
    run = rt.start(second, "Go")
    with pytest.raises(TimeoutError):
        rt.wait(run, timeout=0.2)
    assert second.model.requests == []
    release.set()
    assert rt.wait(run).status == "completed"


@pytest.mark.parametrize(
    ("per", "same", "other"),
    [
        ("tenant", {"caller": Caller("bob", tenant="acme")}, {"caller": Caller("ann", tenant="other")}),
        ("caller", {"group": "h"}, {"caller": Caller("bob", tenant="acme")}),
        ("group", {"caller": Caller("bob", tenant="acme")}, {"group": "h"}),
        ("agent", {"caller": "bob"}, {"agent": spender("b")}),
    ],
)
def test_a_limit_is_kept_for_each_of_its_subjects(runtime, per, same, other):
    rt = runtime(limits=[SpendLimit(usd=1.5, per=per, window="total")])
    first = {"agent": spender(), "prompt": "Go", "caller": Caller("ann", tenant="acme"), "group": "g"}
    assert [rt.run(**first | change).reason for change in ({}, same, other)] == [None, "spend_limit", None]


def test_deleted_threads_and_runtimes_without_the_limit_still_count(runtime):
    rt, unlimited = runtime(limits=[SpendLimit(usd=2.5, window="total")]), runtime()
    rt.delete(rt.run(spender(), "Go").thread)
    unlimited.run(spender(), "Go")
    assert rt.run(spender(), "Go").reason == "spend_limit"


@pytest.mark.parametrize(
    ("tz", "window", "opens", "closes"),
    [
        ("UTC", "day", "2027-01-05T00:00Z", "2027-01-06T00:00Z"),
        ("Asia/Kathmandu", "day", "2027-01-04T18:15Z", "2027-01-05T18:15Z"),
        ("America/New_York", "day", "2027-03-14T05:00Z", "2027-03-15T04:00Z"),  # 23 hours
        ("America/New_York", "day", "2027-11-07T04:00Z", "2027-11-08T05:00Z"),  # 25 hours
        ("America/Havana", "day", "2024-03-10T05:00Z", "2024-03-11T04:00Z"),  # no midnight
        ("America/Havana", "day", "2024-11-03T04:00Z", "2024-11-04T05:00Z"),  # two midnights
        ("Europe/Paris", "month", "2027-02-28T23:00Z", "2027-03-31T22:00Z"),
        ("Pacific/Auckland", "month", "2027-11-30T11:00Z", "2027-12-31T11:00Z"),
    ],
)
def test_a_window_runs_from_local_midnight_to_local_midnight(runtime, clock, tz, window, opens, closes):
    rt = runtime(limits=[SpendLimit(usd=1.5, window=window, tz=tz)])
    opens, closes = (datetime.fromisoformat(each).timestamp() for each in (opens, closes))
    for moment, reason in [(opens - 60, None), (opens, None), (closes - 60, "spend_limit")]:
        clock(moment)
        assert (run := rt.run(spender(), "Go")).reason == reason
    clock(closes)
    assert rt.resume(run).status == "completed"
    assert [day.usd for day in rt.usage(tz=tz).by_day.values()] == [1, 1, 1]


def test_usage_is_reported_by_model_tool_agent_caller_group_and_day(rt, shop, clock):
    clock(datetime.fromisoformat("2027-01-05T12:00Z").timestamp())
    rt.run(spender(), "Go", caller="ann", group="g")
    clock(time.time() + 86_400)
    rt.run(shop.agent(call("look")), "Go", caller="bob")
    usage = rt.usage()
    parts = {f.name: getattr(usage, f.name) for f in dataclasses.fields(usage) if f.name.startswith("by_")}
    assert {name: {key: each.usd for key, each in part.items()} for name, part in parts.items()} == {
        "by_model": {"scripted": 1},
        "by_tool": {"look": 0},
        "by_agent": {"a": 1, "support": 0},
        "by_caller": {"ann": 1, "bob": 0},
        "by_group": {"g": 1},
        "by_day": {"2027-01-05": 1, "2027-01-06": 0},
    }
    assert (rt.usage(since=date(2027, 1, 6)).steps, rt.usage(until=date(2027, 1, 6)).steps) == (2, 1)


def test_a_money_limit_on_a_model_with_no_price_is_refused_at_the_start(runtime, shop):
    unpriced = Model("openai-chat:home-made", base_url="http://127.0.0.1:9")
    alone, fallback = Agent("a", model=unpriced), Agent("b", model=[ScriptedModel(["Done"]), unpriced])
    plain, limited = runtime(drive="none"), runtime(drive="none", limits=[SpendLimit(usd=1)])
    for agent in (alone, fallback, shop.agent(tools=alone)):
        with pytest.raises(DefinitionError, match=r"price=Price\("):
            plain.start(agent, "Go", budget=Budget(usd=1))
        with pytest.raises(DefinitionError, match=r"price=Price\("):
            limited.start(agent, "Go")
    assert plain.runs() == []


async def over_http(store, answers, budget, name="openai-chat:m", price=Price(input=0, output=1000), **settings):  # noqa: B008
    async with Server(*answers) as server, AsyncRuntime(store) as rt:
        model = Model(name, base_url=server.url, api_key="", price=price, **settings)
        return await rt.run(Agent("a", model=model), "Go", budget=budget), [each.body for each in server.requests]


def output_limits(body):
    fields = {**body, **body.get("generationConfig", {})}
    return {value for name, value in fields.items() if name.startswith("max") and value is not None}


@pytest.mark.parametrize(
    ("provider", "options"),
    [
        ("anthropic", {"max_tokens": 9000}),
        ("openai", {"max_output_tokens": 9000}),
        ("openai-chat", {"max_tokens": 9000}),
        ("openai-chat", {"max_completion_tokens": 9000}),
        ("google", {"generationConfig": {"maxOutputTokens": 9000}}),
    ],
)
async def test_the_clamp_reaches_the_wire_whatever_the_options_say(store, provider, options):
    for each in ({}, options):
        run, (sent,) = await over_http(
            store, [says(provider)], Budget(usd=0.7), f"{provider}:m", stream=False, options=each
        )
        assert output_limits(sent) == {700}, json.dumps(sent)
        assert (run.output, run.usage.usd) == ("Hello", 0.7)  # No usage was reported.


@pytest.mark.parametrize(("reasoning", "usd", "sent"), [(None, 0.255, 0), (None, 0.256, 1), ("high", 2.047, 0)])
async def test_the_clamp_has_a_minimum(store, reasoning, usd, sent):
    _, bodies = await over_http(store, [chat("Hi")], Budget(usd=usd), reasoning=reasoning)
    assert len(bodies) == sent


async def test_a_reply_that_the_clamp_cut_short_is_no_answer(store):
    run, _ = await over_http(store, [chat("Half", finish="length")], Budget(usd=0.7))
    assert (run.status, run.reason) == ("stopped", "usd")


async def test_input_is_bounded_at_the_dearest_rate(store):
    price = Price(input=0, output=0, cache_write=10**6)
    run, sent = await over_http(store, [chat("Hi")], Budget(usd=1), "anthropic:m", price)
    assert (run.reason, sent) == ("usd", [])


async def test_a_rejected_request_is_free_and_a_broken_stream_is_not(store):
    answers = [error(429, "Slow down.", {"retry-after": "0"}), sse(chunk(content="Half"))]
    run, sent = await over_http(store, answers, Budget(usd=0.7))
    assert (run.reason, run.usage.usd, len(sent)) == ("usd", 0.7, 2)


async def test_a_bill_past_the_bound_is_recorded_and_stops_the_run(store):
    bill = sse(chunk("stop", content="Hi"), {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 900}})
    run, _ = await over_http(store, [bill + sse("[DONE]")], Budget(usd=0.7))
    assert (run.status, run.reason, run.usage.usd) == ("stopped", "overbilled", 0.9)
