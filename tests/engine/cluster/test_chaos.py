import pytest

from tests.engine.cluster.chaos import storm


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize("route", ["direct", "pooler"])
def test_every_guarantee_holds_while_workers_and_the_database_fail(route):
    outcome = storm(80, rounds=1, timeout=2, concurrency=4, route=route)
    assert (outcome.repeated, outcome.lost, outcome.overspent, outcome.other) == ([], [], [], [])
    assert outcome.seen["runs stopped"] and outcome.billed > outcome.limit / 2, "The limit was not put to the test."
    assert outcome.seen["reconciled as False"] >= 3, "No write was caught between its intent and its effect."
    assert outcome.seen["workflows completed"] and outcome.seen["results duplicate"]
    assert set(outcome.takeovers) == {"freeze", "partition", "kill"}
