"""The receipts table. A write begins by inserting its receipt, so the key's index lets only one attempt commit.

That insert also waits for an attempt whose transaction is still open, which a read would not see.
One more row, `_DATABASE`, holds a random name for the database, and the time up to which receipts were pruned.
"""

import secrets
from typing import NamedTuple

import sqlalchemy as sa

from backstay.journal import clock
from backstay.sql.session import RowSession, session

_DATABASE = "(database)"
_TABLE = """CREATE TABLE IF NOT EXISTS backstay_receipts
    (id text PRIMARY KEY, attempt text NOT NULL, at bigint NOT NULL, result text NOT NULL, changes text NOT NULL)"""
_CLAIM = "INSERT INTO backstay_receipts VALUES (:id, :attempt, :at, '', '[]') ON CONFLICT DO NOTHING"
_PRUNE = "DELETE FROM backstay_receipts WHERE id <> :id AND at <= :at"
_READ = "SELECT attempt, at, result, changes FROM backstay_receipts WHERE id = :id"


class Receipt(NamedTuple):
    attempt: str
    at: int
    result: str
    changes: str


def claim(opened: RowSession, id: str, at: int | None = None) -> tuple[Receipt, bool]:
    """Return the receipt with this id, and whether this transaction has just made it."""
    attempt = secrets.token_hex(8)
    opened.run(_CLAIM, id=id, attempt=attempt, at=int(clock.now()) if at is None else at)
    receipt = Receipt(*opened.run(_READ, id=id).one())
    return receipt, receipt.attempt == attempt


def complete(opened: RowSession, id: str, result: str, changes: str) -> None:
    """Store a write's result and changes in its receipt."""
    sql = "UPDATE backstay_receipts SET result = :result, changes = :changes WHERE id = :id"
    opened.run(sql, id=id, result=result, changes=changes)


def may_be_pruned(opened: RowSession, since: float) -> bool:
    """Return whether a receipt made at that time or later could be gone, so that its absence shows nothing."""
    return int(since) <= Receipt(*opened.run(_READ, id=_DATABASE).one()).at


def identity(engine: sa.Engine, timeout: float) -> Receipt | None:
    """Return the row that names the database, or None if it has no receipts table yet."""
    with session(engine, timeout, writes=False) as opened:
        if not opened.layout(("backstay_receipts",)):
            return None
        row = opened.run(_READ, id=_DATABASE).first()
        return Receipt(*row) if row else None


def create(engine: sa.Engine, timeout: float) -> Receipt:
    """Create the receipts table if it is missing, and return the row that names the database."""
    if known := identity(engine, timeout):
        return known
    with session(engine, timeout, writes=True) as opened:
        if opened.postgres:  # IF NOT EXISTS alone fails when two run at once.
            opened.run("SELECT pg_advisory_xact_lock(hashtext('backstay_receipts'))")
        if not opened.layout(("backstay_receipts",)):
            opened.run(_TABLE)
        opened.should_commit = True
        return claim(opened, _DATABASE, 0)[0]


def prune(engine: sa.Engine, timeout: float, before: int) -> int:
    """Delete the receipts that were made up to a time, and return how many."""
    create(engine, timeout)
    with session(engine, timeout, writes=True) as opened:
        opened.should_commit = True
        opened.run("UPDATE backstay_receipts SET at = :at WHERE id = :id AND at < :at", id=_DATABASE, at=before)
        return int(opened.run(_PRUNE, id=_DATABASE, at=before).rowcount)
