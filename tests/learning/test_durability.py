"""Learning under kill -9, beside other processes, and with nobody asking for it."""

import json
import signal
import subprocess
import sys
import time

import pytest

from tests.components import ROOT
from tests.learning.shop import LESSON, SKILL

LEARNED = SKILL.replace('"1.0"', '"1.1"') + f"- {LESSON}\n"


def learners(shop, *rounds):
    command = [sys.executable, "-m", "tests.learning.learner", shop.folder, shop.store, *rounds]
    ends = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=300).stdout.splitlines()
    return list(map(json.loads, ends)), (shop.folder / "points").read_text().splitlines()


def learned_once(shop, rt):
    (proposal,) = rt.learning.proposals()
    assert (proposal.status, [each.runs for each in proposal.evidence]) == ("accepted", [("first",)])
    assert [each.trigger for each in rt.learning.versions("refunds")] == ["repair", "found"]
    assert shop.path.read_text() == LEARNED and not rt.learning.scan().evidence
    assert [each.name for each in shop.path.parent.iterdir()] == ["SKILL.md"]


@pytest.mark.long
def test_a_kill_at_each_step_leaves_the_skill_whole_and_the_work_goes_on(shop):
    early = ["scorer", "proposer", "after apply_answer", "Refund order 903", "before replace"]
    ends, points = learners(shop, *early, "after replace")
    assert ends == [[[-signal.SIGKILL], text] for text in [SKILL] * len(early) + [LEARNED]]
    assert points.count("proposer") == 2  # once it has answered, it is not asked again
    assert points.count("Refund order 900") == points.count("Refund order 905")  # nor is a finished pair run again
    with shop.open() as rt:
        rt.learning.propose()
        learned_once(shop, rt)
    assert not shop.proposer.requests and not shop.desk.model.requests


@pytest.mark.long
def test_processes_that_learn_together_use_the_evidence_once(shop, either_store):
    shop.store = either_store
    ends, points = learners(shop, "never+never")
    assert ends == [[[0, 0], LEARNED]]
    assert (points.count("proposer"), points.count("after replace"), points.count("scorer")) == (1, 1, 1 + 2 * 6)
    with shop.open() as rt:
        learned_once(shop, rt)


def test_a_runtime_that_stays_open_learns_unasked(shop):
    with shop.open(every=0.05) as rt:
        rt.run(shop.desk, "Refund order 1", run_id="first")
        deadline = time.monotonic() + 60
        while not rt.learning.proposals(status="accepted"):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        learned_once(shop, rt)
