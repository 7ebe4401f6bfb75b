"""Situations that break agent runtimes, and that no one feature's tests cover from end to end."""

import pytest

from backstay import Agent, Flow, Runtime, tool, workflow
from backstay.learning import Learning
from backstay.skills import Skills
from backstay.testing import ScriptedModel, Turn, call
from tests.context.windows import asked, assert_paired, fetch, fetching, prose, summarised, tokens_of, worker
from tests.hardening.dice import TIMES
from tests.learning.shop import SKILL, Shop, pitfall
from tests.learning.test_triggers import DRAFT


@pytest.mark.long
def test_parallel_calls_keep_their_results_at_each_size_of_window(rt):
    turns, compacted = [Turn(prose(200, n), fetching(3, 150 * (1 + n))) for n in range(4)], set()
    for window in range(1100, 2900, max(1, 45 // TIMES)):
        agent = worker([*turns, "Done"], window)
        assert rt.run(agent, "Go").output == "Done", window
        for request in agent.model.requests:
            assert_paired(request.messages)
        compacted.add(bool(summarised(agent.model)))
    assert compacted == {True, False}


def test_instructions_and_one_result_of_10k_tokens_fit_a_window_of_8k(rt):
    agent = worker([call(fetch, n=1, size=24_000), "Done"], 8000, instructions=prose(16_000))
    run = rt.run(agent, "Go")
    assert run.output == "Done" and max(map(tokens_of, asked(agent.model))) <= 7500
    assert len(rt.messages(run.thread)[2].text) > 24_000


def test_a_workflow_that_returns_infinity_does_not_complete_with_none(rt):
    @workflow
    async def ratios(flow: Flow, text: str) -> dict[str, float | None]:
        return {"growth": float(text)}

    assert rt.run(ratios, "1.5").output == {"growth": 1.5}
    run = rt.run(ratios, "inf")
    assert run.status == "failed" and "infinity" in run.message


def test_a_handwritten_skill_is_rewritten_only_on_approval_and_never_emptied(tmp_path):
    shop = Shop(tmp_path)
    with shop.open(unreviewed=[]) as rt:
        run = rt.run(shop.desk, "Refund order 1")
        shop.answer = pitfall(edits=[{"action": "replace", "anchor": "its total", "text": "its total, in cents"}])
        (rewrite,) = rt.learning.propose("refunds", request="Rewrite it.", runs=[run]).proposals
        assert rewrite.status == "waiting" and "+2. Refund its total, in cents." in rewrite.diff
        assert shop.path.read_text() == SKILL
        rt.learning.accept(rewrite, by="ann")
        rewritten = shop.path.read_text()
        assert "in cents" in rewritten

        shop.answer = pitfall(edits=[{"action": "replace", "anchor": rewritten.split("---")[2].strip(), "text": ""}])
        (delete,) = rt.learning.propose("refunds", request="Delete it.", runs=[run]).proposals
        assert (delete.status, shop.path.read_text()) == ("skipped", rewritten)
        rt.learning.rollback("refunds")
    assert shop.path.read_bytes() == SKILL.encode()


def test_a_lesson_from_one_empty_listing_is_a_draft_that_no_run_sees(store, tmp_path):
    listings = iter(["[]"])
    listing = tool(name="orders", description="List.", effect="read")(lambda: next(listings, "[7]"))
    model = ScriptedModel(lambda request: call(listing) if request.messages[-1].role == "user" else "Listed.")
    (folder := tmp_path / "skills").mkdir()
    agent = Agent("desk", model=model, tools=[listing, Skills(folder)])
    proposer = ScriptedModel(lambda request: pitfall(edits=[], draft=DRAFT))
    with Runtime(store, agents=[agent], learning=Learning(model=proposer, every=None)) as rt:
        first = rt.run(agent, "List the orders")
        second = rt.run(agent, "No, that's wrong, there is one", thread=first.thread)
        (draft,) = rt.learning.propose(request="Learn from this.", runs=[first, second]).proposals
        assert (draft.status, set(draft.runs)) == ("waiting", {first.id, second.id})
        rt.run(agent, "List the orders")
    assert DRAFT["description"] not in model.requests[-1].instructions and not list(folder.iterdir())
