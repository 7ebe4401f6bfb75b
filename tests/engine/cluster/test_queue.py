"""Several runtimes on one PostgreSQL store."""

import collections
import time
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from backstay import Agent, Caller, Catalog, Price, Runtime, SpendLimit, tool
from backstay.engine.cluster.queue import Queue
from backstay.journal.postgres import tables
from backstay.testing import ScriptedModel, call
from tests.engine.cluster.crew import Crew
from tests.engine.stage import Hold, outcomes, parrot, scripted
from tests.waiting import until


@pytest.fixture
def schema(store):
    return store.rpartition("=")[2]


@pytest.fixture
def jobs(postgres_server, schema):
    return lambda: sorted(postgres_server.execute(f"SELECT entrypoint, status::text FROM {schema}.pgqueuer"))


def heard(agent):
    return [request.messages[0].text for request in agent.model.requests]


def test_a_run_has_a_job_from_the_commit_that_accepts_it_to_the_one_that_claims_it(runtime, jobs):
    hold = Hold()
    agent = scripted(call("hold"), "Done", tools=[hold.tool])
    runtime(agents=[parrot()]).close()
    run = (front := runtime(drive="none")).start(agent, "Go")
    assert jobs() == [(":agent", "queued")]
    runtime(agents=[agent])
    hold.entered()
    assert jobs() == []
    hold.release()
    assert (front.wait(run, timeout=60).output, jobs()) == ("Done", [])


@pytest.mark.parametrize(
    "loss", ["DELETE FROM {}.pgqueuer", "DELETE FROM {}.jobs", "UPDATE {}.backstay_queue SET minor = 0"]
)
def test_a_lost_queue_is_made_again_from_the_journal(runtime, postgres_server, schema, loss):
    runtime(agents=[parrot()]).close()
    front = runtime(drive="none")
    runs = [front.start(parrot(), "a")]
    postgres_server.execute(loss.format(schema))
    runs += [front.start(parrot(), "b")]
    runtime(agents=[parrot()])
    assert [front.wait(run, timeout=60).output for run in runs] == ["a", "b"]


def test_a_worker_takes_only_the_agents_that_it_has(runtime, jobs):
    left, right, front = parrot("left"), parrot("right"), runtime(drive="none")
    worker = runtime(agents=[left])
    theirs, ours = front.start(right, "Theirs"), front.start(left, "Ours")
    assert front.wait(ours, timeout=60).output == "Ours"
    assert (jobs(), worker.status().missing_agents) == ([(":right", "queued")], {"right": 1})
    runtime("b", agents=[right])
    assert front.wait(theirs, timeout=60).output == "Theirs"


@pytest.fixture
def await_rounds(monkeypatch):
    """Return a function that waits until each worker has looked for lost jobs so many more times."""
    rounds, recover = collections.Counter(), Queue._recover

    async def counted(queue):
        await recover(queue)
        rounds[queue] += 1

    def wait(count, *, workers):
        before = collections.Counter(dict.copy(rounds))
        until(lambda: sum(done - before[queue] >= count for queue, done in dict.copy(rounds).items()) >= workers)

    monkeypatch.setattr(Queue, "_recover", counted)
    return wait


def test_one_limit_covers_all_of_a_workers_agents(runtime, jobs, await_rounds):
    hold = Hold()
    agents = [scripted(call("hold"), "Done", tools=[hold.tool], name=name) for name in "xy"]
    front = runtime(drive="none")
    runs = [front.start(agent, "Go") for agent in agents * 4]
    runtime(agents=agents, max_concurrent_runs=3)
    hold.entered(3)
    await_rounds(2, workers=1)
    assert len(hold.keys) == 3
    assert sorted(collections.Counter(jobs()).values()) == [2, 3]
    hold.release()
    assert {front.wait(run, timeout=60).output for run in runs} == {"Done"}


@pytest.mark.parametrize("through", ["another process", "the worker", "a worker that only has the agent given"])
def test_one_tenants_flood_does_not_starve_another(runtime, through):
    hold, agent = Hold(), parrot()
    blocker = scripted(call("hold"), "Done", tools=[hold.tool])
    worker = runtime(agents=[] if "only" in through else [agent], max_concurrent_runs=1)
    front = runtime(drive="none") if through == "another process" else worker
    worker.start(blocker, "Go")
    hold.entered()
    tenants = ["flood"] * 20 + ["quiet"] * 3
    runs = [front.start(agent, tenant, caller=Caller("ann", tenant=tenant)) for tenant in tenants]
    hold.release()
    for run in runs:
        front.wait(run, timeout=60)
    assert "quiet" in heard(agent)[:20] if "only" in through else heard(agent)[:7].count("quiet") == 3


def test_a_run_that_is_handed_over_goes_ahead_of_the_backlog(runtime):
    hold = Hold(effect="read")
    agent = scripted(call("hold"), "Done", tools=[hold.tool])
    leaving, front = runtime(agents=[agent], max_concurrent_runs=1), runtime(drive="none")
    front.start(agent, "Under way")
    hold.entered()
    last = [front.start(agent, "Queued") for _ in range(3)][-1]
    leaving.close(grace=0)
    hold.release()
    runtime("b", agents=[agent], max_concurrent_runs=1)
    front.wait(last, timeout=60)
    assert heard(agent)[:3] == ["Under way", "Under way", "Queued"]


def test_a_damaged_thread_does_not_keep_a_worker_from_the_queue(runtime, postgres_server, schema):
    first = runtime(on_end=lambda run: 1 / 0)  # so its notice stays due
    first.run(parrot(), "Bad")
    first.close()
    postgres_server.execute(f"UPDATE {schema}.entries SET crc = 0; UPDATE {schema}.notices SET due = 0")
    run = (front := runtime(drive="none")).start(parrot(), "Good")
    runtime(agents=[parrot()], on_end=(told := []).append)
    assert front.wait(run, timeout=60).output == "Good"
    assert until(lambda: told)[0].id == run.id


@pytest.mark.long
def test_a_subagent_whose_owner_came_back_in_time_is_waited_for(runtime, postgres_server, schema):
    hold = Hold()
    clerk = scripted(call("hold"), "Held", tools=[hold.tool], name="clerk")
    boss = scripted(call("clerk", task="Hold"), "Done", tools=[clerk])
    second, run = runtime("b", agents=[boss]), runtime().start(boss, "Go")
    hold.entered()
    postgres_server.execute(f"UPDATE {schema}.threads SET owner = NULL WHERE root IS NULL")
    until(lambda: postgres_server.execute(f"SELECT count(DISTINCT owner) FROM {schema}.threads") == [(2,)])
    hold.release()
    assert (second.wait(run, timeout=60).output, len(hold.keys), outcomes(second, run)) == ("Done", 1, ["ok"])


def test_a_deadline_is_a_timer_that_goes_by_the_databases_clock(runtime, jobs, monkeypatch):
    @tool(approval=True)
    def refund() -> None:
        """Refund."""

    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() - 3600)
    for seconds in (0.6, 5, 40):  # until this machine is quick enough to see the run wait
        agent = scripted(call("refund"), "Not refunded", tools=[refund], approval_timeout=seconds)
        with runtime(agents=[agent]) as first:
            run = first.run(agent, "Go")
        if waits := (run.status, jobs()) == ("waiting", [(":agent:delayed", "queued")]):
            break
    assert waits
    front = runtime("b", agents=[agent])
    assert until(lambda: front.get(run).status == "completed" and front.get(run)).output == "Not refunded"


def test_a_schedule_is_fired_by_one_of_the_workers(runtime, jobs):
    agent, front = parrot(), runtime(drive="none")
    for machine in "abc":
        runtime(machine, agents=[agent])
    front.schedules.add(agent, "Tick", at=datetime.now(UTC) + timedelta(hours=1), id="once")
    front.schedules.add(agent, "Tick", at=datetime.now(UTC) + timedelta(seconds=0.3), id="once")
    until(lambda: front.runs(status="completed"))
    assert (heard(agent), jobs()) == (["Tick"], [])


@pytest.mark.long
@pytest.mark.parametrize("owner", ["NULL", "'dead'"])
def test_a_job_that_nobody_can_do_is_left_alone_until_a_worker_can(
    runtime, postgres_server, schema, owner, await_rounds, jobs
):
    def versions():
        rows = f"SELECT xmin::text FROM {schema}.threads UNION ALL SELECT xmin::text FROM {schema}.jobs"
        return postgres_server.execute(rows)

    def catalog(profile):
        return Catalog(models={profile: ScriptedModel(["Done"])})

    front = runtime(catalog=catalog("rare"), drive="none")
    front.agents.save("stored", instructions="Go.")
    run = front.start(front.agents.load("stored"), "Go")
    postgres_server.execute(f"UPDATE {schema}.threads SET owner = {owner}")
    workers = [runtime(name, catalog=catalog("other")) for name in "ab"]
    until(lambda: not jobs())
    parked = versions()
    await_rounds(5, workers=2)
    assert (versions(), jobs()) == (parked, [])
    assert {worker.get(run.id).reason for worker in workers} == ({"agent_missing"})
    runtime("c", catalog=catalog("rare"))
    assert (front.wait(run, timeout=60).output, jobs()) == ("Done", [])


def test_a_limit_still_holds_after_its_account_is_deleted(runtime, postgres_server, schema):
    agent = Agent("a", model=ScriptedModel(["Done"], price=Price(input=1, output=1)))
    limited = runtime(limits=[SpendLimit(tokens=10_000, window="total")])
    assert limited.run(agent, "Go").status == "completed"
    postgres_server.execute(f"DELETE FROM {schema}.accounts")
    runtime("b").run(agent, "word " * 8000)
    assert limited.run(agent, "Go").reason == "spend_limit"


def test_a_process_that_stalls_as_it_starts_still_opens_the_store(store, monkeypatch):
    migrate = tables.migrate
    monkeypatch.setattr(tables, "migrate", lambda *args, **how: time.sleep(0.7) or migrate(*args, **how))
    with Runtime(f"{store}&failure_timeout=1", drive="none") as rt:
        assert rt.runs() == []


def test_a_job_that_was_taken_by_a_worker_which_died_goes_to_another(runtime, postgres_server, schema):
    run = (front := runtime(drive="none")).start(parrot(), "Go")
    taken = "status = 'picked', queue_manager_id = gen_random_uuid(), heartbeat = now() - interval '1 minute'"
    postgres_server.execute(f"UPDATE {schema}.pgqueuer SET {taken}")
    runtime(agents=[parrot()])
    assert front.wait(run, timeout=60).output == "Go"


def test_a_job_that_comes_early_is_put_back(runtime, postgres_server, schema, jobs):
    refund = tool(lambda: None, name="refund", description="Refund.", approval=True)
    agent = scripted(call("refund"), "Done", tools=[refund], approval_timeout=3600)
    run = (worker := runtime(agents=[agent])).run(agent, "Go")
    postgres_server.execute(f"UPDATE {schema}.pgqueuer SET execute_after = now()")
    until(lambda: postgres_server.execute(f"SELECT 1 FROM {schema}.pgqueuer WHERE execute_after > now() + '59 min'"))
    worker.approve(run.approvals[0].id, by="ops")
    assert (worker.wait(run, timeout=60).output, jobs()) == ("Done", [])


OLD_QUEUE = """
DROP TABLE {0}.backstay_queue, {0}.jobs, {0}.turns, {0}.pgqueuer, {0}.pgqueuer_log;
DROP INDEX {0}.threads_owned, {0}.threads_of_no_agent;
CREATE FUNCTION {0}.follow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'The old queue'; END $$;
CREATE TRIGGER jobs AFTER UPDATE ON {0}.threads FOR EACH ROW EXECUTE FUNCTION {0}.follow();
CREATE TRIGGER timer AFTER INSERT ON {0}.records FOR EACH ROW EXECUTE FUNCTION {0}.follow()"""


def test_a_store_from_before_this_queue_keeps_its_queued_and_waiting_runs(postgres_server):
    refund = tool(lambda: None, name="refund", description="Refund.", approval=True)
    agents = [parrot(), scripted(call("refund"), "Done", tools=[refund], approval_timeout=3600, name="clerk")]
    with postgres_server.store() as url:
        schema = url.rpartition("=")[2]
        with Runtime(url) as old:
            waiting = old.run(agents[1], "Go")
        with Runtime(url, drive="none") as old:
            queued = old.start(agents[0], "Go")
        postgres_server.execute(OLD_QUEUE.format(schema))
        with Runtime(url, agents=agents) as new, Runtime(url, drive="none") as front:
            assert front.wait(queued, timeout=60).output == "Go"
            assert postgres_server.execute(f"SELECT entrypoint FROM {schema}.pgqueuer") == [(":clerk:delayed",)]
            front.approve(waiting.approvals[0].id, by="ops")
            assert new.wait(waiting, timeout=60).output == "Done"


def test_the_settings_of_the_hosts_own_pgqueuer_do_not_reach_ours(postgres_server, crew):
    theirs = {"PGQUEUER_SCHEMA": "theirs", "PGQUEUER_PREFIX": "my_", "QUEUE_TABLE": "work"}
    with postgres_server.store() as url, Crew("tests.engine.cluster.app:runtime", **theirs) as workers:
        workers.start([url])
        assert postgres_server.execute(f"SELECT count(*) FROM {url.rpartition('=')[2]}.pgqueuer") == [(0,)]


def test_a_user_needs_only_a_schema_of_their_own_for_the_queue(postgres_server, postgres):
    database = postgres.partition("@/")[2].partition("?")[0]
    postgres_server.execute(f"CREATE ROLE {database} LOGIN")
    with psycopg.connect(postgres, autocommit=True) as db:
        db.execute(f"CREATE SCHEMA backstay AUTHORIZATION {database}")
    url = postgres_server.url(database, database)
    with Runtime(url, agents=[agent := parrot()]), Runtime(url, drive="none") as front:
        assert front.wait(front.start(agent, "Go"), timeout=60).output == "Go"
