from backstay import Agent, Hook, Replace
from backstay.evaluation import Case, evaluate
from backstay.testing import ScriptedModel, call


def test_the_proposer_is_shown_the_evidence_through_the_request_hooks_of_the_agent(shop):
    shop.order_note = "Ordered by ann@private.example"
    hook = Hook("request", lambda text: Replace(text.replace("ann@private.example", "<mail>")))
    with shop.open(shop.agent(hooks=[hook]), cases=()) as rt:
        rt.run(shop.desk, "Refund order 1")
        rt.learning.propose()
    assert "Ordered by <mail>" in shop.brief
    assert "private" not in shop.brief


def test_a_run_that_only_its_enclosing_run_masked_is_not_sent_again(shop):
    def consult() -> str:
        """Ask the desk."""
        return rt.run(shop.desk, "Refund order 1", run_id="inner").status

    hooks = [Hook("request", lambda text: None)]
    with shop.open(cases=()) as rt:
        rt.run(Agent("outer", model=ScriptedModel([call(consult), "Done."]), tools=[consult], hooks=hooks), "Go")
        report = rt.learning.propose()
        assert not shop.proposer.requests
        assert "Run inner was masked" in str(report)
        asked = len(shop.desk.model.requests)
        assert "Run inner was masked" in repr(evaluate(rt, shop.desk, [Case(run="inner")]).trials)
        assert len(shop.desk.model.requests) == asked
