import signal
import subprocess
import sys
from pathlib import Path

import pytest

from backstay import Caller, InvalidInput, Rule, Rules
from tests.guard.doomed import stage
from tests.guard.shop import approved, outcomes
from tests.waiting import until


@pytest.fixture
def after_crash(tmp_path, store, runtime):
    """Play a scene in a process until it is killed, and open the runtime that takes over."""

    def take_over(scene, **more):
        command = [sys.executable, "-m", "tests.guard.doomed", scene, tmp_path, store]
        assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
        agent, settings = stage(scene, tmp_path)
        return runtime(agent, **settings, **more)

    return take_over


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes").touch()
    return lambda: (tmp_path / "notes").read_text().splitlines()


@pytest.mark.long
@pytest.mark.parametrize(("scene", "heard"), [("on_wait", "waiting 1"), ("on_end", "completed 0")])
def test_a_callback_that_a_crash_cut_off_is_made_again(after_crash, notes, scene, heard):
    after_crash(scene)
    until(notes)
    assert notes() == [heard]


def test_an_attempt_that_a_crash_lost_is_charged_in_full(after_crash, tmp_path):
    rt = after_crash("attempt")
    assert (rt.wait("r").status, rt.usage().usd) == ("completed", 2)
    assert rt.run(stage("attempt", tmp_path)[0], "Go").reason == "spend_limit"


@pytest.mark.parametrize(
    ("happened", "outcome", "calls"), [(True, "ok", 1), (False, "ok", 2), (None, "interrupted", 1)]
)
def test_a_person_says_whether_an_interrupted_call_happened(after_crash, notes, happened, outcome, calls):
    rt = after_crash("unsure")
    (asked,) = rt.wait("r").approvals
    assert (asked.kind, asked.tool) == ("interrupted", "pay")
    with pytest.raises(InvalidInput, match="True or False"):
        rt.answer(asked.id, "no", by="ops")
    rt.deny(asked.id, by="ops") if happened is None else rt.answer(asked.id, happened, by="ops")
    assert (outcomes(rt, rt.wait("r")), len(notes()), len(set(notes()))) == ([outcome], calls, 1)


def test_only_an_approver_can_have_an_interrupted_call_run_again(after_crash, runtime, notes):
    rt = after_crash("unsure", policy=Rules(Rule("allow", tool="pay", approvers="finance")))
    runtime(drive="none").answer(rt.wait("r").approvals[0].id, False, by=Caller("intern"))
    assert (rt.wait("r").status, len(notes())) == ("waiting", 1)


@pytest.mark.parametrize(("decision", "calls"), [("approve", 2), ("deny", 1)])
def test_a_rerun_that_now_needs_approval_is_settled_by_one_decision(after_crash, notes, decision, calls):
    rt = after_crash("unsure", policy=lambda request: "ask")
    rt.answer(rt.wait("r").approvals[0].id, False, by="ops")
    getattr(rt, decision)(rt.wait("r").approvals[0].id, by="ops")
    assert (rt.wait("r").status, len(notes())) == ("completed", calls)


def test_a_model_that_repeats_a_call_lost_to_a_crash_needs_approval(after_crash, notes):
    rt = after_crash("repeat")
    run = rt.wait("r")
    assert ([each.kind for each in run.approvals], notes()) == (["repeat"], [run.interrupted[0].idempotency_key])
    assert (approved(rt, run).output, notes()) == ("Done", [run.interrupted[0].idempotency_key] * 2)


def test_a_hook_that_a_crash_cut_off_runs_again(after_crash, notes):
    assert (after_crash("hook").wait("r").output, notes()) == ("Done", ["Done", "Done"])


def test_a_subagent_is_continued_and_not_started_again(after_crash, notes):
    rt = after_crash("child")
    assert (rt.wait("r").output, notes(), len(rt.runs(parent="r"))) == ("Done", ["first", "second"], 1)


def test_a_tree_that_always_delegates_twice_keeps_one_budget_across_a_crash(after_crash, notes):
    run = after_crash("tree").wait("r")
    assert (run.status, run.reason, run.usage.steps) == ("stopped", "steps", 20)
    assert 5 <= len(notes()) <= 20
