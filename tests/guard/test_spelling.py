"""A rule that plainly misspells a known name is an error, and one for a name that comes later is not."""

import pytest

from backstay import Agent, DefinitionError, Rule, Rules


@pytest.mark.parametrize(
    ("selectors", "meant"),
    [
        *(
            ({"tool": name}, "refund")
            for name in ("refunds", "refnd", "refudn", "Refund", "re-fund", "refumd", "refudn*")
        ),
        ({"tool": ["look", "notes"]}, "note"),
        ({"agent": "suport"}, "support"),
        ({"tool": "refund", "args": {"cent": 5}}, "cents"),
        ({"args": {"comand": "rm *"}}, "command"),
    ],
)
def test_a_misspelt_rule_is_an_error_at_open_and_at_start(runtime, shop, selectors, meant):
    policy = Rules(Rule("deny", **selectors))
    with pytest.raises(DefinitionError, match=f"Did you mean '{meant}'"):
        runtime(Agent("boss", model=shop.agent().model, tools=[shop.agent()]), policy=policy)
    rt = runtime(policy=policy)
    for _ in range(2):
        with pytest.raises(DefinitionError, match=f"Did you mean '{meant}'"):
            rt.start(shop.agent(), "Go")


@pytest.mark.parametrize(
    "selectors",
    [
        *({"tool": name} for name in ("shop__refund", "shop__*", "refund2", "book", "refund[s]", "refund_all")),
        {"tool": ["refund", "refunds"]},
        {"agent": "billing", "tool": "refunds"},
        {"tool": "github__merge", "args": {"cent": 5}},
    ],
)
def test_a_rule_for_a_name_that_comes_later_is_legal(runtime, shop, selectors):
    agent = shop.agent()
    assert runtime(agent, policy=Rules(Rule("deny", **selectors))).run(agent, "Go").output == "Done"
