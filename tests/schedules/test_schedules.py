import itertools
import json
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from backstay import Agent, Caller, Catalog, InvalidInput, NotAllowed, NotFound, RunConflict
from backstay.cli.program import program
from backstay.schedules import ticks
from backstay.schedules.service import SCHEDULES
from backstay.testing import ScriptedModel
from tests.engine.stage import engine_of
from tests.waiting import until

AGENT = Agent("a", model=ScriptedModel(["Done."]))
NEW_YORK = ZoneInfo("America/New_York")


@pytest.mark.long
def test_each_tick_makes_one_run_however_many_runtimes_fire(runtime):
    rt, *_ = (runtime(agents=[AGENT]) for _ in range(3))
    made = rt.schedules.add(AGENT, "Report", cron="* * * * * *", id="often", caller="ann", missed="all")
    until(lambda: len(rt.runs(group=made.group)) >= 2)
    rt.schedules.pause("often")
    runs = rt.runs(group=made.group)
    plan = rt._background.call(lambda: engine_of(rt).store.read(lambda db: SCHEDULES.get(db, "", "often")))
    assert len(runs) == plan.due - made.next_at.timestamp()
    assert {(rt.wait(each).output, each.caller.id) for each in runs} == {("Done.", "ann")}
    assert (rt.schedules.get("often").last_run, rt.schedules.get("often").next_at) == (runs[0].id, None)


def test_one_that_came_due_while_nothing_ran_fires_once_at_the_next_start(runtime):
    at, ended = datetime.now(UTC) - timedelta(seconds=1), []
    runtime(drive="none").schedules.add(AGENT, "Report", at=at, id="once")
    rt, _ = (runtime(agents=[AGENT], on_end=ended.append) for _ in range(2))
    until(lambda: ended)
    again = rt.schedules.add(AGENT, "Report", at=at, id="once")
    assert (again.next_at, [each.id for each in rt.runs()]) == (None, [again.last_run])


def test_a_stored_agent_runs_as_it_is_at_the_tick_and_its_removal_pauses(runtime):
    catalog = Catalog(models={"echo": ScriptedModel(lambda request: request.instructions)})
    rt = runtime(catalog=catalog, drive="none")
    for name in ("kept", "gone"):
        rt.agents.save(name, instructions="Old.")
        rt.schedules.add(name, "Go", at=datetime.now(UTC), id=name)
    rt.agents.save("kept", instructions="New.")
    rt.agents.remove("gone")
    runtime(catalog=catalog)
    assert rt.wait(until(lambda: rt.schedules.get("kept").last_run), timeout=60).output == "New."
    assert "was removed" in until(lambda: rt.schedules.get("gone").message)


def test_a_caller_has_only_their_own_and_an_admin_the_tenants(runtime):
    rt = runtime(agents=[AGENT])
    ann, bob, viewer, admin = (
        rt.as_caller(Caller(name, [role], "acme"))
        for name, role in [("ann", "member"), ("bob", "member"), ("v", "viewer"), ("root", "admin")]
    )
    made = ann.schedules.add("a", "Go", cron="@daily", id="mine", tz="Asia/Tokyo")
    assert (made.id, made.cron, made.next_at.hour, made.caller.id) == ("acme~mine", "0 0 * * *", 0, "ann")
    outsider = rt.as_caller(Caller("root", ["admin"], "other"))
    assert [len(each.schedules.list()) for each in (ann, bob, admin, outsider, rt)] == [1, 0, 1, 0, 1]
    for view, method in itertools.product((bob, outsider), ("get", "pause", "resume", "remove")):
        with pytest.raises(NotFound):
            getattr(view.schedules, method)(made.id)
    with pytest.raises(RunConflict):
        bob.schedules.add("a", "Go", cron="@daily", id="mine")
    with pytest.raises(NotAllowed):
        viewer.schedules.add("a", "Go", cron="@daily")
    with pytest.raises(InvalidInput, match="five fields"):
        ann.schedules.add("a", "Go", cron="* * * * * *")
    assert admin.schedules.pause("mine").paused
    resumed = ann.schedules.resume("mine").next_at
    assert resumed == made.next_at or made.next_at <= datetime.now(UTC) < resumed  # midnight may have come between
    admin.schedules.remove(made)
    assert rt.schedules.list() == []


def test_a_schedule_never_goes_on_with_roles_that_its_caller_has_lost(runtime):
    rt = runtime(agents=[AGENT])
    rt.users.add("ann", roles=["admin"])
    rt.as_caller(Caller("ann", ["admin"])).schedules.add("a", "Go", cron="@daily", id="hers")
    rt.users.add("ann", roles=["member"])
    with pytest.raises(NotAllowed, match="has lost"):
        rt.as_caller(Caller("root", ["admin"])).schedules.resume("hers")
    assert rt.as_caller(Caller("ann", ["member"])).schedules.resume("hers").caller.roles == ("member",)


def test_bad_timing_is_refused_with_the_fix(rt):
    for given, message in [
        ({}, "either"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 0 30 2 *"}, "no cron expression"),
        ({"cron": "* * * * *", "tz": "Mars/Olympus"}, "Mars"),
        ({"cron": "* * * * *", "missed": "never"}, "once"),
        ({"at": "tomorrow"}, "is no time"),
        ({"at": "9999-12-31 23:59-12:00"}, "is no time"),
        ({"at": "2001-01-01 09:00"}, "has passed"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            rt.schedules.add(AGENT, "Go", **given)
    assert rt.schedules.list() == []


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-13 12:00", ["14 03:00 EDT", "15 02:30 EDT"]),
        ("30 1 * * *", "2027-11-06 12:00", ["07 01:30 EDT", "08 01:30 EST"]),
        ("30 * * * *", "2027-11-07 00:45", ["07 01:30 EDT", "07 01:30 EST", "07 02:30 EST"]),
    ],
)
def test_daylight_saving_neither_drops_nor_doubles_a_fixed_time(cron, start, expected):
    moment, found = datetime.fromisoformat(start).replace(tzinfo=NEW_YORK).timestamp(), []
    for _ in expected:
        moment = next(ticks.after(cron, NEW_YORK, moment + 1))
        found.append(f"{datetime.fromtimestamp(moment, NEW_YORK):%d %H:%M %Z}")
    assert found == expected


def test_a_restart_in_the_repeated_hour_does_not_fire_its_time_again():
    second = datetime(2027, 11, 7, 1, 10, tzinfo=NEW_YORK, fold=1).timestamp()
    assert datetime.fromtimestamp(next(ticks.after("30 1 * * *", NEW_YORK, second)), NEW_YORK).day == 8


@pytest.mark.parametrize(
    ("late", "owed"),
    [(1, [1, 1, 1]), (600, [1, 0, 1]), (3 * 3600 + 600, [1, 0, 4]), (3 * 3600 + 5, [1, 1, 4]), (10**8, [1, 0, 100])],
)
def test_the_rules_for_missed_ticks(late, owed):
    assert [ticks.runs_owed("0 * * * *", UTC, 3600, 3600 + late, rule) for rule in ("once", "skip", "all")] == owed


def test_the_command_manages_them(store, capfd, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)

    def command(*words):
        line = ["schedule", *words, "--store", str(store), "--app", f"{__name__}:AGENT", "--json"]
        with pytest.raises(SystemExit):
            program("schedule")(line)
        return json.loads(capfd.readouterr().out)

    assert (
        "T09:00:00+09:00" in command("add", "Go", "--cron", "0 9 * * *", "--tz", "Asia/Tokyo", "--id", "s")["next_at"]
    )
    assert command("pause", "s")["paused"]
    assert [each["id"] for each in command("list")] == ["s"]
    assert command("remove", "s") == {"removed": "s"}
