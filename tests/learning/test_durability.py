"""Learning under kill -9, beside other processes, and with nobody asking for it."""

import signal
import subprocess
import sys
import time

import pytest

from tests.components import ROOT
from tests.learning.shop import LESSON, SKILL

LEARNED = SKILL.replace('"1.0"', '"1.1"') + f"- {LESSON}\n"


def learner(shop, fatal):
    return subprocess.Popen([sys.executable, "-m", "tests.learning.learner", shop.folder, shop.store, fatal], cwd=ROOT)


def learned_once(shop, rt):
    (proposal,) = rt.learning.proposals()
    assert (proposal.status, [each.runs for each in proposal.evidence]) == ("accepted", [("first",)])
    assert [each.trigger for each in rt.learning.versions("refunds")] == ["repair", "found"]
    assert shop.path.read_text() == LEARNED and not rt.learning.scan().evidence
    assert [each.name for each in shop.path.parent.iterdir()] == ["SKILL.md"]


@pytest.mark.parametrize(
    "point", ["scorer", "proposer", "after drafted", "Refund order 903", "before replace", "after replace"]
)
def test_a_kill_leaves_the_skill_whole_and_the_work_goes_on(shop, point):
    assert learner(shop, point).wait(100) == -signal.SIGKILL
    assert shop.path.read_text() == (LEARNED if point == "after replace" else SKILL)
    with shop.open() as rt:
        rt.learning.propose()
        learned_once(shop, rt)
        assert len(shop.proposer.requests) == (point in ("scorer", "proposer"))
        assert not any("order 900" in each.messages[0].text for each in shop.desk.model.requests if "9" in point)


def test_processes_that_learn_together_use_the_evidence_once(shop, either_store):
    shop.store = either_store
    assert [each.wait(100) for each in [learner(shop, "never") for _ in range(2)]] == [0, 0]
    points = (shop.folder / "points").read_text().splitlines()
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
