"""All eight guarantees, where the features meet. BACKSTAY_TEST_SEEDS and BACKSTAY_TEST_STEPS make the walk longer."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from backstay import Runtime
from tests.components import ROOT
from tests.guarantees.faults import ALSO_BREAKS, FAULTS
from tests.guarantees.long_lived import LongLivedTour
from tests.guarantees.tour import Broken, Tour
from tests.guarantees.world import SKILL, World
from tests.postgres import postgres_server, sqlite_only, store  # noqa: F401
from tests.waiting import until

SEEDS, STEPS = (int(os.environ.get(f"BACKSTAY_TEST_{name}", n)) for name, n in (("SEEDS", 1), ("STEPS", 60)))
# The walk goes on until each of these has really happened, and after `STEPS` favours the steps that lead to the rest.
WANTED = {each: each for each in ("decide", "steer", "cancel", "kill", "recall", "undo", "rewind", "fork", "delete")}
WANTED |= {"interruption": "trap", "subagent": "start", "compaction": "recall", "conflict": "undo", "adopt": "learn"}
WANTED |= {"every mishap": "mishap", "repeat": "mishap"}
WANTED |= {each: each for each in ("deploy", "deploy_without_policy", "edit_during_command")}
WANTED |= {each: each for each in ("overtake", "change_mind", "hand_over")}
WANTED |= {"claim": "race_results", "workflow": "start_workflow", "sleep": "start_workflow", "context": "start"}
MOST = 1500
pytestmark = pytest.mark.timeout(600)


@contextlib.contextmanager
def touring(folder, where, seed, fault=""):
    world = World(folder, str(where))
    world.skill.parent.mkdir(parents=True)
    world.skill.write_bytes(SKILL)
    command = [sys.executable, "-m", "tests.guarantees.world", folder, world.store, fault]
    with world.runtime("none") as rt, world.runtime("own") as learner, contextlib.ExitStack() as stack:
        for _ in range(1 if fault else 2):
            workers = stack.enter_context(subprocess.Popen(command, cwd=ROOT, process_group=0))
            stack.callback(os.killpg, workers.pid, signal.SIGKILL)
        webhook = stack.enter_context(Runtime(world.store, drive="none"))
        until(lambda: world.read("workers"))
        yield LongLivedTour(world, rt, learner, seed, webhook=webhook)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_guarantee_holds_through_a_walk_of_all_the_features(tmp_path, store, seed):  # noqa: F811
    def untried(did):
        return [each for each in WANTED if not did[each]]

    def favoured(did):
        return [WANTED[each] for each in untried(did) if did["steps"] >= STEPS][:1]

    with touring(tmp_path, store, seed) as tour:
        tour.walk(lambda did: did["steps"] >= STEPS and (not untried(did) or did["steps"] >= MOST), favoured)
    print(dict(tour.did))
    assert untried(tour.did) == []


@pytest.mark.long
@sqlite_only
@pytest.mark.parametrize("fault", FAULTS)
def test_the_walk_catches_a_guarantee_that_is_broken_on_purpose(tmp_path, store, monkeypatch, fault):  # noqa: F811
    guarantee, break_it, favoured = FAULTS[fault]
    break_it(monkeypatch.setattr)
    with touring(tmp_path, store, 0, fault) as tour, pytest.raises(Broken) as caught:
        tour.WEIGHTS = Tour.WEIGHTS  # Of the steps that take longer, only those that find this fault.
        tour.walk(lambda did: did["steps"] >= MOST, lambda did: favoured)
    assert caught.value.guarantee in (guarantee, ALSO_BREAKS.get(fault)), caught.value
