"""The index of approvals. What was asked and decided stays in the entries that it points to."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from backstay.journal.entries import ApprovalRequested, ApprovalResolved, Entry
from backstay.journal.store import Connection, matching, subtree
from backstay.journal.threads import entry_at


class ApprovalRecord(NamedTuple):
    """A row of the index of approvals.

    `root` is the thread at the top of the run's tree. `asked` and `decided` are positions in `thread`.
    """

    id: str
    run: str
    thread: str
    root: str
    status: Literal["pending", "approved", "denied", "answered", "withdrawn"]
    asked: int
    decided: int | None
    granted: bool


_SELECT = f"SELECT {', '.join(ApprovalRecord._fields)} FROM approvals"


def add(db: Connection, entry: Entry, asked: ApprovalRequested, thread: str, root: str, tenant: str | None) -> None:
    """Index a new approval request as pending."""
    db.execute(
        """INSERT INTO approvals (id, run, thread, root, tenant, status, deadline, asked)
           VALUES (?, ?, ?, ?, ?, 'pending', ?, ?)""",
        (asked.approval, entry.run, thread, root, tenant or "", asked.deadline, entry.position),
    )


def decide(db: Connection, entry: Entry, decided: ApprovalResolved) -> None:
    """Index the decision on an approval."""
    values = (decided.verdict, entry.position, decided.grant is not None, decided.approval)
    db.execute("UPDATE approvals SET status = ?, decided = ?, granted = ? WHERE id = ?", values)


def withdraw(db: Connection, approval: str) -> None:
    """Mark an approval as withdrawn, if it is still pending."""
    db.execute("UPDATE approvals SET status = 'withdrawn' WHERE id = ? AND status = 'pending'", (approval,))


def revoke(db: Connection, approval: str) -> None:
    """Mark the grant that an approval gave as ended."""
    db.execute("UPDATE approvals SET granted = FALSE WHERE id = ?", (approval,))


def find(db: Connection, approval: str) -> ApprovalRecord | None:
    """Return the approval with this id, or None."""
    row = db.execute(f"{_SELECT} WHERE id = ?", (approval,)).fetchone()
    return ApprovalRecord(*row) if row else None


def of_run(db: Connection, run: str) -> list[ApprovalRecord]:
    """Return all the approvals that a run and its subagents requested, oldest first."""
    tree, ids = subtree("run", run)
    return [ApprovalRecord(*row) for row in db.execute(f"{_SELECT} WHERE {tree} ORDER BY key", ids)]


def pending(
    db: Connection, now: float, tenant: str | None, after: str | None, caller: str | None = None
) -> Iterator[ApprovalRecord]:
    """Return the approvals that can still be decided, oldest first. `after` is the id that ended the last page."""
    where, values = matching(
        {
            "tenant = ?": tenant,
            "key > (SELECT key FROM approvals WHERE id = ?)": after,
            "(SELECT caller FROM runs WHERE runs.id = approvals.run) = ?": caller,
        }
    )
    query = f"{_SELECT} WHERE status = 'pending' AND (deadline IS NULL OR deadline > ?) AND {where} ORDER BY key"
    return (ApprovalRecord(*row) for row in db.execute(query, (now, *values)))


def grants(db: Connection, root: str | None) -> list[ApprovalRecord]:
    """Return the approvals whose grants stand, under one thread or in the whole store."""
    where, values = matching({"root = ?": root})
    return [ApprovalRecord(*row) for row in db.execute(f"{_SELECT} WHERE {where} AND granted ORDER BY key", values)]


def question(db: Connection, approval: ApprovalRecord) -> tuple[ApprovalRequested, float]:
    """Return the request for an approval, and its time."""
    entry = entry_at(db, approval.thread, approval.asked)
    assert isinstance(entry.body, ApprovalRequested)
    return entry.body, entry.at


def decision(db: Connection, approval: ApprovalRecord) -> tuple[ApprovalResolved, float] | None:
    """Return the decision on an approval and its time, or None if there is none."""
    if approval.decided is None:
        return None
    entry = entry_at(db, approval.thread, approval.decided)
    assert isinstance(entry.body, ApprovalResolved)
    return entry.body, entry.at
