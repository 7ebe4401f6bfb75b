"""The workloads of benchmarks/kills.py, limits.py and waiting.py, at a small size and with no clock."""

import pytest

from tests.durability.kills import storm
from tests.durability.spending import spend
from tests.durability.waiting import adoption_delays, cost_of_waiting, decision_delays


@pytest.mark.long
def test_dozens_of_kills_repeat_no_write_and_lose_no_run():
    def has_cut_a_write(outcome):
        return outcome.landed["runs cut in one write call"] > 0

    outcome = storm(kills=24, seed=1, enough=has_cut_a_write)
    assert (outcome.repeated, outcome.lost, outcome.other) == ([], [], [])
    assert outcome.kills >= 24 and has_cut_a_write(outcome)


@pytest.mark.long
def test_runs_in_several_workers_with_kills_use_most_of_a_shared_limit_and_never_more():
    outcome = spend(usd=0.4, runs=16, workers=4, kills=3, seed=1)
    assert 0.8 * 0.4 <= outcome.billed <= outcome.recorded <= 0.4
    assert outcome.endings == {"stopped: spend_limit": 16}
    assert outcome.kills == 3


@pytest.mark.long
def test_waiting_runs_hold_no_task_and_go_on_in_a_process_that_neither_started_nor_decided_them(world):
    waiting, tasks, threads, _ = cost_of_waiting(world, 50)
    assert (waiting, tasks, threads) == (50, 0, 0)
    assert len(decision_delays(world, 3, seed=1)) == world.count("paid") == 3


def test_several_workers_adopt_each_run_of_a_dead_sibling_once(world):
    assert len(adoption_delays(world, "item", runs=12, siblings=3)) == 12
