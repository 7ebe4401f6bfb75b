"""Each trigger, from a run to a skill that makes the next run go better."""

from dataclasses import dataclass

import pytest
import skills_ref

from backstay import Agent, Budget, InvalidInput, ModelError, Runtime, ToolError, tool
from backstay.learning import Learning, Report, follow_ups
from backstay.memory import Memory
from backstay.sandbox import Sandbox, file_tools, local
from backstay.skills import Skills
from backstay.testing import ScriptedModel, call
from tests.learning.shop import LESSON, SKILL, Shop, clerk, pitfall, scorer, seen

DRAFT = {
    "name": "refunds",
    "description": "How to refund an order.",
    "procedure": ["Look the order up.", "Refund it."],
    "pitfalls": [LESSON],
    "verification": ["The refund is confirmed."],
}


def mild(run):
    """It passes either way, so that only the trigger under test can fire."""
    return 1 if scorer(run) else 0.9


def learned(shop, rt, trigger):
    """The one proposal was adopted, on that trigger alone, and the agent now does the task right."""
    before = list(shop.refunds)
    (proposal,) = rt.learning.propose().proposals
    assert (proposal.status, proposal.verdict) == ("accepted", "accepted"), proposal.reason
    assert {each.trigger for each in proposal.evidence} == {trigger} == {rt.learning.versions("refunds")[0].trigger}
    assert shop.refunds == before  # the gate repeated no outside effect
    run = rt.run(shop.desk, "Refund order 500")
    for approval in run.approvals:
        rt.approve(approval, by="ops")
    assert rt.wait(run).output == "Refunded 1250."
    return proposal


def test_a_failed_run_repairs_its_skill(shop):
    with shop.open() as rt:
        run = rt.run(shop.desk, "Refund order 1")
        assert (run.output, rt.learning.outcome(run).score) == ("Refunded 12.5.", 0)
        assert [each.trigger for each in rt.learning.scan().evidence] == ["repair"]
        assert shop.path.read_text() == SKILL and not shop.proposer.requests
        assert learned(shop, rt, "repair").runs == (run.id,)
        assert shop.path.read_text() == SKILL.replace('"1.0"', '"1.1"') + f"- {LESSON}\n"
        assert skills_ref.validate(shop.path.parent) == []
        assert SKILL in shop.brief and '"amount":12.5' in shop.brief
        assert [each.name for each in shop.proposer.requests[0].tools] == ["submit_answer"]
        assert rt.learning.propose() == Report()
        assert len(shop.proposer.requests) == 1


def test_a_recovery_from_a_tool_error_repairs_the_skill(shop):
    shop.error = "The amount must be whole cents."
    with shop.open(shop.agent(scorer=lambda run, calls: not any(c.failed for c in calls) or 0.9)) as rt:
        simulated = rt._async._opener.settings.learning.simulators

        def refund(order: str, amount: float):
            if amount != 1250:
                raise ToolError(shop.error)
            return "Refunded 1250."

        simulated["refund"] = refund
        assert rt.run(shop.desk, "Refund order 1").output == "Refunded 1250."
        assert "got past an error of refund" in learned(shop, rt, "repair").evidence[0].summary


@pytest.mark.parametrize("error", ["Rate limit exceeded", "The request timed out", "HTTP 503", "Try again later"])
def test_a_passing_fault_teaches_nothing(shop, error):
    shop.error = error
    with shop.open() as rt:
        rt.run(shop.desk, "Refund order 1")
        report = rt.learning.propose()
        assert "passing fault" in report.skipped[0].reason and error in report.skipped[0].reason
        assert not (report.proposals or shop.proposer.requests or rt.learning.propose().skipped)


def test_a_providers_failure_teaches_nothing_but_running_out_of_steps_does(shop):
    def model(request):
        return (
            ModelError("Overloaded.") if "order 1" in seen(request) and "Procedure" in seen(request) else clerk(request)
        )

    with shop.open(shop.agent(model=model)) as rt:
        down = rt.run(shop.desk, "Refund order 1")
        slow = rt.run(shop.desk, "Refund order 2", budget=Budget(steps=2))
        report = rt.learning.scan()
        assert [each.runs for each in report.evidence] == [(slow.id,)]
        assert down.id in report.skipped[0].subject
        assert (rt.learning.outcome(down), rt.learning.outcome(slow).score) == (None, 0)


def test_feedback_corrects_a_skill(shop):
    with shop.open(shop.agent(scorer=mild)) as rt:
        rt.feedback(rt.run(shop.desk, "Refund order 1"), correction="Our tool takes cents.")
        learned(shop, rt, "correction")
        assert "Our tool takes cents." in shop.brief


def test_a_correction_in_the_next_message_comes_with_the_calls_around_it(shop):
    with shop.open(shop.agent(scorer=mild)) as rt:
        first = rt.run(shop.desk, "Refund order 1")
        second = rt.run(shop.desk, "いいえ、セント単位です。order 2", thread=first.thread)
        assert learned(shop, rt, "correction").runs == (first.id, second.id)
        assert 'refund({"order":"1"' in shop.brief and 'refund({"order":"2"' in shop.brief


@pytest.mark.parametrize("how", ["denied", "changed"])
def test_an_overruled_call_corrects_a_skill(shop, how):
    with shop.open(shop.agent(approval=True, scorer=mild)) as rt:
        run = rt.run(shop.desk, "Refund order 1")
        if how == "denied":
            rt.deny(run.approvals[0], by="ops", reason="Cents, please.")
        else:
            rt.approve(run.approvals[0], by="ops", args={"order": "1", "amount": 1250})
        rt.wait(run)
        assert how in learned(shop, rt, "correction").evidence[0].summary
        assert not rt.learning.scan().evidence  # a plain approval is no correction


def test_an_undo_corrects_a_skill_though_it_was_done_with_learning_off(shop):
    with shop.open(shop.agent(scorer=mild)) as rt:
        run = rt.run(shop.desk, "Refund order 1")
        assert not rt.learning.scan().evidence
        with Runtime(shop.folder / "agents.db", agents=[shop.desk], drive="own") as other:
            other.undo(run)
        assert "undid" in learned(shop, rt, "correction").evidence[0].summary


def test_an_edited_turn_corrects_a_skill_and_a_plain_retry_does_not(shop):
    with shop.open(shop.agent(scorer=mild)) as rt:
        run = rt.run(shop.desk, "Refund order 1")
        rt.run(shop.desk, "Refund  order 1", thread=rt.fork(run))
        assert not rt.learning.scan().evidence
        edited = rt.run(shop.desk, "Refund order 1, counting in cents", thread=rt.fork(run))
        assert learned(shop, rt, "correction").runs == (run.id, edited.id)


def test_a_better_run_of_a_similar_task_improves_the_skill(shop):
    with shop.open(shop.agent(scorer=mild)) as rt:
        worse = rt.run(shop.desk, "Refund order 1 for a broken lamp")
        better = rt.run(shop.desk, f"Refund order 2 for a broken lamp. {LESSON}")
        rt.feedback(rt.run(shop.desk, "Kindly reverse yesterday's duplicate charge, order 3"), score=0.85)
        rt.feedback(worse, score=0.85)
        assert not rt.learning.scan().evidence  # 0.15 higher is not enough
        rt.feedback(worse, score=0.8)
        assert learned(shop, rt, "better").runs == (worse.id, better.id)


def test_repeated_successes_yield_a_new_skill(tmp_path):
    shop = Shop(tmp_path, skill=None)
    shop.answer = pitfall(edits=[], draft=DRAFT)
    with shop.open() as rt:
        for number in (1, 2):
            rt.run(shop.desk, f"Refund order {number}. {LESSON}")
        assert not rt.learning.scan().evidence
        rt.run(shop.desk, f"Refund order 3. {LESSON}")
        assert len(learned(shop, rt, "new").runs) == 3
        assert all(f"## {each}" in shop.path.read_text() for each in ("Procedure", "Pitfalls", "Verification"))
        assert skills_ref.validate(shop.path.parent) == []
        rt.run(shop.desk, f"Refund order 4. {LESSON}")
        assert not rt.learning.scan().evidence
        rt.learning.rollback("refunds")
        assert not shop.path.parent.exists()
        rt.learning.rollback("refunds")
        assert LESSON in shop.path.read_text()


def test_a_draft_that_a_person_asks_for_names_its_run_and_stays_inactive_until_checked(tmp_path):
    shop = Shop(tmp_path, skill=None)
    shop.answer = pitfall(edits=[], draft=DRAFT)
    with shop.open(cases=()) as rt:
        run = rt.run(shop.desk, "Refund order 1")
        (draft,) = rt.learning.propose(request="Write down how refunds go.", runs=[run]).proposals
        assert (draft.status, draft.verdict, draft.runs) == ("waiting", "unproven", (run.id,))
        assert not rt.skills.list() and "Write down how refunds go." in shop.brief
        rt.learning.accept(draft, by="ann")
        assert rt.run(shop.desk, "Refund order 2").output == "Refunded 1250."
        (again,) = rt.learning.propose(request="Once more.").proposals
        assert again.status == "skipped" and "name is taken" in again.reason


def test_the_gate_forks_only_runs_that_the_proposer_never_saw(shop):
    with shop.open(cases=["Refund order 0"]) as rt:
        runs = [rt.run(shop.desk, f"Refund order {number}") for number in (*range(12), 1)]
        proposal = learned(shop, rt, "repair")
        assert set(proposal.runs) == {run.id for run in runs[:6]}
        assert {pair.case for pair in proposal.results.pairs} == {run.id for run in runs[6:12]}
        report = rt.learning.propose()
        assert not report.proposals and len(report.skipped) == 7 and "another version" in report.skipped[0].reason


@pytest.mark.long
def test_the_gate_works_in_copies_of_the_files_that_each_run_started_with(shop):
    work = shop.folder / "work"
    work.mkdir()

    def model(request):
        if len(request.messages) == 1:
            return call("write_file", path="amount", content="1250" if LESSON in seen(request) else "12.5")
        return "Done."

    tools = [file_tools, Skills(shop.folder / "skills")]
    agent = Agent(
        "desk",
        model=ScriptedModel(model),
        tools=tools,
        scorer=lambda run, files: (files / "amount").read_text() == "1250",
    )
    learning = Learning(model=shop.proposer, every=None, unreviewed="handwritten")
    with Runtime(shop.folder / "agents.db", resources={Sandbox: lambda run: local(work)}, learning=learning) as rt:
        for number in range(12):
            (work / "amount").unlink(missing_ok=True)
            assert rt.learning.outcome(rt.run(agent, f"Write amount {number}", skill="refunds")).score == 0
        assert rt.learning.propose().proposals[0].status == "accepted"
    assert (work / "amount").read_text() == "12.5"


def test_a_subagents_skill_is_learned_too(shop):
    def lead(request):
        return request.messages[-1].text if request.messages[1:] else call("desk", task=request.messages[0].text)

    with shop.open(Agent("lead", model=ScriptedModel(lead), tools=[shop.agent()], scorer=scorer)) as rt:
        rt.run(shop.desk, "Refund order 1")
        learned(shop, rt, "repair")


def test_a_message_that_corrects_nothing_is_asked_about_once_and_makes_no_proposal(shop):
    shop.kind = {"kind": "thanks"}
    with shop.open(shop.agent(scorer=None)) as rt:
        rt.run(shop.desk, "Nein danke, das war alles", thread=rt.run(shop.desk, "Refund order 1").thread)
        rt.run(shop.desk, "Und nun?", thread=rt.run(shop.desk, "Hello").thread)  # with no skill, it is not asked about
        assert rt.learning.propose() == Report() == rt.learning.propose()
        assert len(shop.proposer.requests) == 1 and "Nein danke" in shop.brief and "Refunded 12.5" in shop.brief
        assert rt.usage(group="learning").input_tokens and len(rt.runs()) == 4


def test_messages_wait_out_an_outage_and_a_round_asks_about_only_so_many(shop, monkeypatch):
    monkeypatch.setattr(follow_ups, "MAX_IN_A_ROUND", 2)
    shop.kind = ModelError("Down.", refused=True)
    with shop.open(shop.agent(scorer=None)) as rt:
        for prompt in ("Refund order 1", "Merci", "Gracias", "Tack"):
            rt.run(shop.desk, prompt, thread="t")
        report = rt.learning.propose()
        assert (len(report.evidence), len(shop.proposer.requests), report.proposals) == (3, 1, ())
        assert "stays queued" in report.skipped[0].reason
        shop.kind = {"kind": "thanks"}
        assert [len(rt.learning.propose().evidence) for _ in range(2)] == [1, 0]


def test_feedback_works_with_learning_off_and_rates_the_episode(store):
    agent = Agent("desk", model=ScriptedModel(["Hello."]), memory=Memory(), scorer=lambda run: 0.25)
    with Runtime(store) as rt:
        run = rt.run(agent, "Greet me", caller="ann")
        assert (rt.learning.outcome(run).score, rt.learning.outcome(run).source) == (0.25, "scorer")
        assert rt.memory.list(kinds=["episode"])[0].episode.score == 0.25
        rt.feedback(run, score=True, by="bo")
        outcome = rt.feedback(run.id, correction="Use my name.", by="bo")
        assert (outcome.score, outcome.correction, outcome.source, outcome.by) == (1, "Use my name.", "feedback", "bo")
        assert rt.memory.list(kinds=["episode"])[0].episode.score == 1
        assert not rt.learning.enabled


def test_a_scorer_runs_unasked_and_its_failure_harms_nothing(store, caplog):
    scored = []
    agent = Agent("desk", model=ScriptedModel(["Hello."]), scorer=lambda run: scored.append(run.id) or 1 / 0)
    with Runtime(store) as rt:
        run = rt.run(agent, "Greet me")
    with Runtime(store, agents=[agent]) as rt:
        assert scored == [run.id] and "ZeroDivisionError" in caplog.text
        assert rt.learning.outcome(run) is None and scored == [run.id]


def test_a_scorer_may_be_an_object_that_cannot_be_hashed(rt):
    @dataclass
    class Says:
        word: str

        def __call__(self, run, calls):
            return self.word in run.output and not calls

    run = rt.run(Agent("desk", model=ScriptedModel(["Hello."]), scorer=Says("Hello")), "Greet me")
    assert rt.learning.outcome(run).score == 1


def test_a_new_score_withdraws_the_evidence_of_the_old_one(shop):
    with shop.open() as rt:
        run = rt.run(shop.desk, "Refund order 1")
        assert rt.learning.scan().evidence
        assert rt.feedback(run, score=1).skills == {"refunds": rt.skills.get("refunds").digest}
        assert not rt.learning.scan().evidence


@pytest.mark.parametrize(
    "given",
    [{}, {"correction": " "}, {"correction": "x" * 4001}, {"correction": 5}]
    + [{"score": each} for each in (2, -0.1, float("nan"), "1")],
)
def test_bad_feedback_is_refused(store, given):
    with Runtime(store) as rt:
        run = rt.run(Agent("desk", model=ScriptedModel(["Hello."])), "Hi")
        with pytest.raises(InvalidInput):
            rt.feedback(run, **given)
        assert rt.learning.outcome(run) is None


def test_a_run_must_end_before_it_gets_feedback(store):
    @tool(approval=True)
    def pay() -> None:
        """Pay."""

    with Runtime(store) as rt, pytest.raises(InvalidInput, match="still waiting"):
        rt.feedback(rt.run(Agent("desk", model=ScriptedModel([call(pay)]), tools=[pay]), "Pay"), score=0)
