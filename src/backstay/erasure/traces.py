"""What the journal keeps of a person apart from their threads: spend, the ids of requests, and early results."""

import contextlib
import json
import re
from collections.abc import Sequence

from backstay.core.caller import Caller
from backstay.core.errors import StoreDamaged, StoreTooNew
from backstay.core.names import ancestors, new_id
from backstay.engine.extensions import ErasedCaller
from backstay.journal import entries as e
from backstay.journal import ledger, runs, threads, waits
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord

_AMONG = "IN (SELECT value FROM json_each(?))"
_THEIRS = "tenant = ? AND caller = ?"


def forget_threads(db: Connection, batch: Sequence[ThreadRecord]) -> None:
    """Hide the requests of threads that are about to be erased, and drop the results kept under their calls' keys."""
    tree = [each for root in batch for each in (root, *threads.below(db, root.id))]
    their_runs = db.execute(f"SELECT id FROM runs WHERE thread {_AMONG}", (json.dumps([each.id for each in tree]),))
    runs.hide_requests(db, [id for (id,) in their_runs])
    kept = {(row.tenant, row.key) for row in waits.all_kept(db)}
    for thread in tree if kept else ():
        with contextlib.suppress(StoreDamaged, StoreTooNew):  # It must be erased all the same.
            for entry in threads.read(db, thread):
                if isinstance(entry.body, e.CallDeferred) and (thread.tenant, entry.body.key) in kept:
                    waits.replace_kept(db, thread.tenant, entry.body.key, [])


def drop_results(db: Connection, caller: Caller) -> None:
    """Drop the early results that the caller gave."""
    for row in waits.all_kept(db):
        others = [each for each in row.kept if not (each.by and each.by.is_same(caller))]
        if not others or others != row.kept:
            waits.replace_kept(db, row.tenant, row.key, others)


def anonymize_spend(db: Connection, erased: ErasedCaller) -> None:
    """Move the person's spend to the alias, under new run ids, since callers choose those. Every total stays."""
    tenant, id = whose = (erased.tenant, erased.caller.id)
    accounts = [account for (account,) in db.execute(f"SELECT DISTINCT run FROM ledger WHERE {_THEIRS}", whose)]
    runs.hide_requests(db, accounts)  # These include the runs of threads that were deleted earlier.
    # What was spent inside a run that stays still counts against that run's budget.
    loose = [each for each in accounts if not (ancestors(each) and runs.status(db, ancestors(each)[-1]))]
    db.executemany(
        f"UPDATE ledger SET run = ? WHERE run = ? AND {_THEIRS}", [(new_id("run"), a, *whose) for a in loose]
    )
    for (group,) in list(db.execute(f"SELECT DISTINCT label FROM ledger WHERE {_THEIRS}", whose)):
        if _is_named_after(db, group, erased):
            db.execute(f"UPDATE ledger SET label = ? WHERE label = ? AND {_THEIRS}", (erased.alias, group, *whose))
            db.execute("DELETE FROM accounts WHERE scope = ?", (ledger.name_of(("group", tenant, group)),))
    db.execute(f"UPDATE ledger SET caller = ? WHERE {_THEIRS}", (erased.alias, *whose))
    db.execute("DELETE FROM accounts WHERE scope = ?", (ledger.name_of(("caller", tenant, id)),))


def _is_named_after(db: Connection, group: str, erased: ErasedCaller) -> bool:
    """Return whether a group has the person's id as a word of its name, and nobody else has spent in it."""
    if not re.search(rf"(?<![^\W_]){re.escape(erased.caller.id)}(?![^\W_])", group):
        return False
    others = "SELECT 1 FROM ledger WHERE tenant = ? AND label = ? AND caller != ? LIMIT 1"
    return db.execute(others, (erased.tenant, group, erased.caller.id)).fetchone() is None
