"""The state of the queue, read through indexes of what is unfinished. Finished runs add nothing to its cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from backstay.engine.views import moment
from backstay.journal import clock, counts, leases, ledger, runs, threads
from backstay.journal.store import LISTED, Connection, Store, matching

_DAY = 86400
_MOST_UNFOLDED = 1000
# In place of an agent's name: tenants name their stored agents, and a run that is being cancelled needs no agent.
_AGENT_LABELS = {threads.STORED_AGENT: "(stored)", threads.ANY_AGENT: "(any)"}


@dataclass(frozen=True)
class AgentQueue:
    """The threads that are ready for one agent and that no live worker has, and the longest that one has been ready."""

    agent: str
    depth: int
    oldest_seconds: float


@dataclass(frozen=True)
class OutcomeCount:
    """How often the runs of an agent have ended with this status and reason. A resumed run ends again."""

    agent: str
    status: str
    reason: str
    count: int


@dataclass(frozen=True)
class InterruptionCount:
    """How many of an agent's calls of this tool were cut off, and may have had their effect."""

    agent: str
    tool: str
    count: int


@dataclass(frozen=True)
class ModelSpend:
    """What one model has used since midnight UTC. `model` is empty for the prices of tools."""

    model: str
    usd: float
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Health:
    """The state of a store, or of one tenant's part of it, at the time `at`.

    `runs` counts the unfinished runs by status, and `held` those that wait to be resumed or for other code.
    `busy_workers` counts the live processes that are driving something. `approvals` and `results` count what is waited
    for, each with the age of the oldest in seconds, or 0. `outcomes` and `interrupted` include deleted threads.
    """

    at: datetime
    runs: Mapping[str, int]
    held: int
    busy_workers: int
    queues: tuple[AgentQueue, ...]
    approvals: int
    oldest_approval_seconds: float
    results: int
    oldest_result_seconds: float
    outcomes: tuple[OutcomeCount, ...]
    interrupted: tuple[InterruptionCount, ...]
    spend_today: tuple[ModelSpend, ...]


async def health_of(store: Store, tenant: str | None) -> Health:
    """Return the health of one tenant, or with None of the whole store."""
    await fold_counts(store)
    return await store.read(lambda db: _read(db, store, tenant))


async def fold_counts(store: Store) -> None:
    """Fold the running totals if they have many rows."""
    if await store.read(counts.unfolded) > _MOST_UNFOLDED:
        await store.write(counts.fold, durable=False, locks=[counts.LOCK])


def _read(db: Connection, store: Store, tenant: str | None) -> Health:
    now = clock.now()
    queues, workers = _queues(db, store, tenant, now)
    approvals, oldest_approval = _waiting(db, "approvals", "asked", "status = 'pending'", tenant)
    results, oldest_result = _waiting(db, "waits", "position", "status = 'open' AND kind != 'time'", tenant)
    totals = sorted(counts.totals(db, tenant).items())
    return Health(
        at=moment(now),
        runs={status: _count_runs(db, status, tenant) for status in runs.UNFINISHED},
        held=_count_held(db, tenant),
        busy_workers=workers,
        queues=queues,
        approvals=approvals,
        oldest_approval_seconds=_age(oldest_approval, now),
        results=results,
        oldest_result_seconds=_age(oldest_result, now),
        outcomes=tuple(
            OutcomeCount(_label(of.agent), of.name, of.reason, count) for of, count in totals if of.kind == "ended"
        ),
        interrupted=tuple(
            InterruptionCount(_label(of.agent), of.name, count) for of, count in totals if of.kind == "interrupted"
        ),
        spend_today=_spend(db, tenant, since=int(now) // _DAY * _DAY),
    )


def _queues(db: Connection, store: Store, tenant: str | None, now: float) -> tuple[tuple[AgentQueue, ...], int]:
    """Return each agent's queue, and the number of workers that are driving."""
    # The expression keeps the tenant's index, which has its whole history, out of the plan.
    where, values = matching({"ready_at <= ?": now, "tenant || '' = ?": tenant})
    ready_since = f"CASE WHEN ready_at < 0 THEN ready_at + {clock.AT_ONCE} ELSE ready_at END"
    query = f"SELECT agent, owner, count(*), min({ready_since}) FROM threads WHERE {where} AND {LISTED} GROUP BY 1, 2"
    queues: dict[str, AgentQueue] = {}
    workers = set()
    for agent, owner, depth, since in list(db.execute(query, values)):
        if leases.is_held(store, owner):
            workers.add(owner)
            continue
        known = queues.get(agent) or AgentQueue(_label(agent), 0, 0)
        queues[agent] = AgentQueue(known.agent, known.depth + depth, max(known.oldest_seconds, _age(since, now)))
    return tuple(queues[agent] for agent in sorted(queues)), len(workers)


def _count_runs(db: Connection, status: str, tenant: str | None) -> int:
    where, values = matching({"status = ?": status, "tenant = ?": tenant})
    query = f"SELECT count(*) FROM runs WHERE {where} AND parent IS NULL AND {LISTED}"
    return int(db.execute(query, values).fetchone()[0])


def _count_held(db: Connection, tenant: str | None) -> int:
    where, values = matching({"threads.tenant || '' = ?": tenant})
    query = f"""SELECT count(*) FROM records WHERE kind = 'hold' AND EXISTS (
                    SELECT 1 FROM threads WHERE threads.id = records.thread AND run IS NOT NULL AND {where})"""
    return int(db.execute(query, values).fetchone()[0])


def _waiting(db: Connection, table: str, position: str, is_open: str, tenant: str | None) -> tuple[int, float | None]:
    """Return the number of open rows in a table of waits, and the time of the oldest entry that one points to."""
    where, values = matching({"tenant = ?": tenant})
    thread = "(SELECT threads.key FROM threads WHERE threads.id = waiting.thread)"
    began = f"(SELECT at FROM entries WHERE entries.thread = {thread} AND entries.position = waiting.{position})"
    query = f"SELECT count(*), min({began}) FROM {table} AS waiting WHERE {is_open} AND {where}"
    count, oldest = db.execute(query, values).fetchone()
    return count, oldest


def _spend(db: Connection, tenant: str | None, since: int) -> tuple[ModelSpend, ...]:
    where, values = matching({"slot >= ?": since, "slot < ?": since + _DAY, "tenant = ?": tenant})
    query = f"SELECT model, sum(nano), sum(input), sum(output) FROM ledger WHERE {where} GROUP BY 1 ORDER BY 1"
    return tuple(
        ModelSpend(model, int(nano) / ledger.NANO, int(tokens_in), int(tokens_out))
        for model, nano, tokens_in, tokens_out in db.execute(query, values)
        if model or nano
    )


def _label(agent: str) -> str:
    return _AGENT_LABELS.get(agent, agent)


def _age(since: float | None, now: float) -> float:
    return 0.0 if since is None else max(0.0, now - since)
