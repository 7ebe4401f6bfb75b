"""A store behind PgBouncer in transaction mode."""

import psycopg
import pytest

from backstay import Runtime, SpendLimit, tool
from backstay.testing import call
from tests.engine.stage import parrot, scripted
from tests.postgres import pooler

SESSION = """SELECT name, setting FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'
             UNION ALL SELECT 'prepared', statement FROM pg_prepared_statements
             UNION ALL SELECT 'listening', pg_listening_channels()
             UNION ALL SELECT 'locked', objid::text FROM pg_locks
                       WHERE locktype = 'advisory' AND pid = pg_backend_pid()"""


@pytest.mark.long
@pytest.mark.parametrize("size", [1, 4])
def test_runs_go_through_the_queue_and_the_hosts_sessions_stay_as_they_were(postgres_server, postgres, size):
    refund = tool(lambda: None, name="refund", description="Refund.", approval=True)
    agents = [parrot(), scripted(call("refund"), "Done", tools=[refund], name="clerk")]
    with pooler(postgres_server, size=size) as folder:
        url = postgres.replace(postgres_server.folder, folder)
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as host:
            before = host.execute(SESSION).fetchall()
            limits = [SpendLimit(tokens=30_000)]
            with Runtime(url, agents=agents, limits=limits), Runtime(url, drive="none") as front:
                echoes = [front.start(agents[0], f"Run {number}") for number in range(5)]
                waiting = front.wait(front.start(agents[1], "Go"), timeout=60)
                front.approve(waiting.approvals[0].id, by="ops")
                assert front.wait(waiting, timeout=60).output == "Done"
                assert [front.wait(run, timeout=60).output for run in echoes] == [f"Run {n}" for n in range(5)]
                assert front.wait(front.start(agents[0], "word " * 30_000), timeout=60).reason == "spend_limit"
                assert [host.execute(SESSION).fetchall() for _ in range(2 * size)] == [before] * 2 * size
