"""Finds the trials that are left to clean up. It is light, so that a runtime can look without loading sandboxes."""

from backstay.core.names import SEPARATOR
from backstay.journal import clock, leases, runs
from backstay.journal.store import LISTED, Connection, Store

# The start of a trial's id, and the name of its agent in the store. The separator makes it an internal run.
TRIAL = SEPARATOR + "trial"
KEPT_DAYS = 7


def leftover_trials(db: Connection, store: Store) -> list[runs.RunRecord]:
    """Return the runs of trials that a crash cut off, or that are old enough to delete."""
    query = f"SELECT id, owner FROM threads WHERE root IS NULL AND NOT {LISTED} AND (agent = ? OR created < ?)"
    rows = list(db.execute(query, (TRIAL, clock.now() - KEPT_DAYS * 86400)))
    found = (runs.find(db, id) for id, owner in rows if not leases.is_held(store, owner))
    return [run for run in found if run and run.agent == TRIAL]
