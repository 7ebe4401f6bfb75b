from backstay import Hook, Replace


def test_the_proposer_is_shown_the_evidence_through_the_request_hooks_of_the_agent(shop):
    shop.order_note = "Ordered by ann@private.example"
    hook = Hook("request", lambda text: Replace(text.replace("ann@private.example", "<mail>")))
    with shop.open(shop.agent(hooks=[hook]), cases=()) as rt:
        rt.run(shop.desk, "Refund order 1")
        rt.learning.propose()
    assert "Ordered by <mail>" in shop.brief
    assert "private" not in shop.brief
