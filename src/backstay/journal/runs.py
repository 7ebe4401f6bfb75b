"""The index of runs, and of the ids under which they were asked for."""

import hashlib
import json
from collections.abc import Collection, Iterable
from typing import Literal, TypeAlias

import msgspec

from backstay.core.caller import Caller
from backstay.core.hooks import Point
from backstay.core.messages import Value
from backstay.core.names import CHILD, ancestors
from backstay.core.paths import target_prefix
from backstay.journal.entries import Ending, Interruption
from backstay.journal.records import Records
from backstay.journal.store import LISTED, Connection, matching, subtree
from backstay.journal.terms import Enclosure

RunStatus: TypeAlias = Literal["queued", "running", "waiting"] | Ending
UNFINISHED = ("queued", "running", "waiting")
# A target is indexed by this many characters: PostgreSQL's indexes take only so much.
MAX_INDEXED_LENGTH = 400


class RunRecord(Value, frozen=True):
    """A row of the index of runs.

    `first` and `last` are the positions of the run's first entry, and of the last one that changed this record.
    `restored` marks a run that had ended when a backup was made, and for which `holds` may have something. `screened`
    names the points at which it has hooks. `trailing` is the position of its last entry after its end. A record from
    before those two were kept has None for `screened`.
    """

    id: str
    thread: str
    agent: str
    caller: Caller
    status: RunStatus
    title: str
    created: float
    updated: float
    first: int
    last: int
    group: str | None = None
    interrupted: tuple[Interruption, ...] = ()
    definition: str | None = None
    enclosure: Enclosure | None = None
    restored: bool = False
    screened: tuple[Point, ...] | None = None
    trailing: int = 0
    # The agent that a handoff has given it to, if any.
    handed_to: str = ""
    # The position of the entry that has its context, or 0 if it has none. An older record does not say.
    context_at: int | None = None

    @property
    def last_agent(self) -> str:
        """The agent that has the run, or had it last."""
        return self.handed_to or self.agent

    @property
    def account(self) -> str:
        """The run's name in the ledger."""
        return self.enclosure.account if self.enclosure else self.id

    @property
    def bound(self) -> int | None:
        """The position of its last entry, or None if it has not ended or its record is too old to say."""
        if self.status in UNFINISHED or self.screened is None:
            return None
        return max(self.last, self.trailing)

    @property
    def parent(self) -> str | None:
        """The id of the run whose subagent this is, or None."""
        return next(iter(ancestors(self.id)), None)


decode = msgspec.json.Decoder(RunRecord).decode
# The id and the account of each run that was made inside another, filed under the outermost run.
_INNER = Records("inner_run", tuple[str, str])


def put(db: Connection, run: RunRecord) -> None:
    """Add a run's record, or update it."""
    who = (run.caller.id, run.caller.tenant or "")
    db.execute(
        """INSERT INTO runs (id, thread, agent, status, caller, tenant, label, parent, record)
           VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
           ON CONFLICT (id) DO UPDATE SET status = excluded.status, record = excluded.record""",
        (run.id, run.thread, run.agent, run.status, *who, run.group, run.parent, msgspec.json.encode(run)),
    )


def find(db: Connection, run: str) -> RunRecord | None:
    """Return the run with this id, or None."""
    if (row := db.execute("SELECT record FROM runs WHERE id = ?", (run,)).fetchone()) is None:
        return None
    record = decode(row[0])
    db.lock_thread(record.thread)
    return record


def status(db: Connection, run: str) -> RunStatus | None:
    """Return a run's status without decoding its record, or None if there is no such run."""
    return next((stage for (stage,) in db.execute("SELECT status FROM runs WHERE id = ?", (run,))), None)


def newest(
    db: Connection,
    *,
    limit: int,
    before: str | None = None,
    thread: str | None = None,
    agent: str | None = None,
    status: str | None = None,
    caller: Caller | None = None,
    group: str | None = None,
    parent: str | None = None,
    everyone: bool = False,
) -> list[RunRecord]:
    """Return the runs that match the filters, newest first.

    Subagents' runs are listed only under their `parent` or their own thread.
    """
    # These narrow a list more than its owner does, so the expression keeps the owner's indexes out of the plan.
    tenant = "tenant || ''" if thread or parent else "tenant"
    # Most runs complete, so that status narrows a list less than its caller does, and any other status more.
    by_status = "status || ''" if thread or parent or status == "completed" else "status"
    by_caller = "caller || ''" if status not in (None, "completed") else "caller"
    where, values = matching(
        {
            "key < (SELECT key FROM runs WHERE id = ?)": before,
            "thread = ?": thread,
            "agent = ?": agent,
            f"{by_status} = ?": status,
            f"{tenant} = ?": caller and (caller.tenant or ""),
            f"{by_caller} = ?": None if everyone else caller and caller.id,
            "label = ?": group,
            "parent = ?": parent,
        }
    )
    if parent is not None:
        tree, ids = subtree("id", parent)
        where += f" AND {tree}"
        values += ids
    elif thread is None:
        where += " AND parent IS NULL" if group else f" AND parent IS NULL AND {LISTED}"
    rows = db.execute(f"SELECT record FROM runs WHERE {where} ORDER BY key DESC LIMIT ?", (*values, limit))
    return [decode(row) for (row,) in rows]


def unfinished_below(db: Connection, run: str) -> list[RunRecord]:
    """Return a run's subagents that have not ended, deepest first."""
    tree, ids = subtree("id", run)
    rows = db.execute(f"SELECT record FROM runs WHERE {tree} AND id != ? ORDER BY length(id) DESC", (*ids, run))
    return [record for (row,) in rows if (record := decode(row)).status in UNFINISHED]


def unfinished_of(db: Connection, caller: Caller) -> list[RunRecord]:
    """Return a caller's runs that have not ended, newest first and without their subagents."""
    return [run for stage in UNFINISHED for run in newest(db, limit=2**31, status=stage, caller=caller)]


def note_inner(db: Connection, run: RunRecord) -> None:
    """Index a run that was made inside another."""
    _INNER.put(db, "", run.id, (run.id, run.account), parent=ancestors(run.account)[-1], thread=run.thread)


def inside(db: Connection, run: RunRecord) -> list[RunRecord]:
    """Return the runs that were made inside this one or its subagents, at any depth, newest first."""
    outermost = [run.account, *ancestors(run.account)][-1]
    ids = [id for id, account in _INNER.newest(db, "", parent=outermost) if account.startswith(run.account + CHILD)]
    return [record for id in ids if (record := find(db, id))]


def verify(db: Connection) -> None:
    """Decode every record, so that a damaged one raises."""
    for (row,) in db.execute("SELECT record FROM runs"):
        decode(row)


def counts(db: Connection, caller: Caller | None) -> dict[str, int]:
    """Return the number of listed runs in each status, without subagents."""
    where, values = matching({"tenant = ?": caller and (caller.tenant or ""), "caller = ?": caller and caller.id})
    query = f"SELECT status, count(*) FROM runs WHERE parent IS NULL AND {LISTED} AND {where} GROUP BY 1"
    return dict(iter(db.execute(query, values)))


def requested(db: Connection, request: str) -> tuple[str, str] | None:
    """Return the run that took this request and the request's fingerprint, or None. It outlives the thread."""
    db.lock(request)
    row: tuple[str, str] | None = db.execute(
        "SELECT run, fingerprint FROM requests WHERE id IN (?, ?)", (request, _hidden(request))
    ).fetchone()
    return row


def note_request(db: Connection, request: str, run: str, fingerprint: str) -> None:
    """Record which run took a request, so that repeating the request starts nothing."""
    db.execute("INSERT INTO requests VALUES (?, ?, ?)", (request, run, fingerprint))


def first_of(db: Connection, thread: str) -> RunRecord | None:
    """Return a thread's first run, or None if it has none."""
    row = db.execute("SELECT record FROM runs WHERE thread = ? ORDER BY key LIMIT 1", (thread,)).fetchone()
    return decode(row[0]) if row else None


def hide_requests(db: Connection, runs: Collection[str]) -> None:
    """Keep only a hash of the id of each request that these runs took, so that repeating one still starts nothing."""
    query = "DELETE FROM requests WHERE run IN (SELECT value FROM json_each(?)) RETURNING id"
    hidden = [(_hidden(id),) for (id,) in list(db.execute(query, (json.dumps(list(runs)),)))]
    db.executemany("INSERT INTO requests VALUES (?, '', '')", hidden)


def _hidden(request: str) -> str:
    return CHILD + hashlib.sha256(request.encode()).hexdigest()[:32]


def first_title(db: Connection, thread: str) -> str:
    """Return the title of a thread's first run, or "" if it has none."""
    return first.title if (first := first_of(db, thread)) else ""


def note_targets(db: Connection, run: str, targets: Iterable[str]) -> None:
    """Index the targets that a run has changed."""
    rows = [(run, target[:MAX_INDEXED_LENGTH]) for target in targets]
    db.executemany("INSERT INTO targets VALUES (?, ?) ON CONFLICT DO NOTHING", rows)


def changing_target(
    db: Connection, target: str | None, caller: Caller | None, limit: int, *, everyone: bool = False
) -> list[RunRecord]:
    """Return the newest runs that may have changed a target with that name, matching that glob, or in that folder."""
    whose = None if everyone else caller and caller.id
    where, values = matching({"tenant = ?": caller and (caller.tenant or ""), "caller = ?": whose})
    if target is not None:
        literal = target_prefix(target)[:MAX_INDEXED_LENGTH]
        where += " AND id IN (SELECT run FROM targets WHERE target >= ? AND target < ?)"
        values += [literal, literal + "\U0010ffff"]
    rows = db.execute(f"SELECT record FROM runs WHERE {LISTED} AND {where} ORDER BY key DESC LIMIT ?", (*values, limit))
    return [decode(row) for (row,) in rows]
