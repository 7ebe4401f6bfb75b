from datetime import UTC, datetime

import pytest

from backstay import NotFound
from backstay.engine import transitions
from tests.waiting import until
from tests.waits.claims import clerk


def test_a_reminder_fires_into_a_thread_whose_run_waits(runtime, either_store):
    agent = clerk()
    rt = runtime(agent, store=either_store)
    waiting = rt.run(agent, "claim 7", caller="ann")
    reminder = rt.schedules.add(agent, "Ask for news.", at=datetime.now(UTC), thread=waiting.thread, caller="ann")
    fired = rt.wait(until(lambda: rt.schedules.get(reminder).last_run))
    assert (fired.thread, fired.output, reminder.thread) == (waiting.thread, "Ask for news.", waiting.thread)
    assert rt.resolve("claim-7", {"paid": True}) == "delivered"
    assert '"paid":true' in rt.wait(waiting, until="end").output


def test_a_schedule_takes_only_its_callers_thread_and_is_deleted_with_it(rt):
    rt.schedules.add(clerk(), "Hello", cron="0 9 29 2 *", thread="anns", caller="ann")
    for view, caller in ((rt, "bob"), (rt.as_caller("bob"), None)):
        with pytest.raises(NotFound):
            view.schedules.add(clerk(), "Hello", cron="0 9 29 2 *", thread="anns", caller=caller)
    rt.delete("anns")
    assert rt.schedules.list() == []


def test_a_tick_into_a_full_thread_is_skipped(runtime, monkeypatch):
    monkeypatch.setattr(transitions, "MAX_QUEUED", 1)
    agent = clerk()
    rt = runtime(agent)
    waiting = rt.run(agent, "claim 7")
    reminder = rt.schedules.add(agent, "Hello", at=datetime.now(UTC), thread=waiting.thread)
    assert "skipped" in until(lambda: rt.schedules.get(reminder).message)
