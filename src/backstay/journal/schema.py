"""The SQLite tables. The format version is the number of migrations applied: add to the list, and never edit it."""

from backstay.core.errors import StoreError

APPLICATION_ID = 0x42535459

_JOURNAL = """
CREATE TABLE threads (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, caller TEXT NOT NULL, tenant TEXT NOT NULL,
    root TEXT, source TEXT, created REAL NOT NULL, owner TEXT, run TEXT, agent TEXT, ready_at REAL
) STRICT;
CREATE INDEX threads_ready ON threads (ready_at) WHERE ready_at IS NOT NULL;
CREATE INDEX threads_below ON threads (root) WHERE root IS NOT NULL;
CREATE INDEX threads_forked ON threads (source) WHERE source IS NOT NULL;
CREATE INDEX threads_of_caller ON threads (tenant, caller);

CREATE TABLE entries (
    thread INTEGER NOT NULL, position INTEGER NOT NULL, at REAL NOT NULL, run TEXT NOT NULL,
    body BLOB NOT NULL, blobs BLOB, crc INTEGER NOT NULL, PRIMARY KEY (thread, position)
) STRICT;
CREATE TABLE checkpoints (
    thread INTEGER PRIMARY KEY, position INTEGER NOT NULL, version INTEGER NOT NULL, state BLOB NOT NULL
) STRICT;
CREATE TABLE blobs (hash TEXT PRIMARY KEY, data BLOB NOT NULL) STRICT;
CREATE TABLE blob_uses (thread INTEGER, hash TEXT, PRIMARY KEY (thread, hash)) STRICT, WITHOUT ROWID;
CREATE INDEX blob_users ON blob_uses (hash);
CREATE TABLE previews (
    thread TEXT, source INTEGER, start INTEGER, chunks BLOB NOT NULL, PRIMARY KEY (thread, source, start)
) STRICT, WITHOUT ROWID;

CREATE TABLE requests (id TEXT PRIMARY KEY, run TEXT NOT NULL, fingerprint TEXT NOT NULL) STRICT, WITHOUT ROWID;
CREATE TABLE runs (
    key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, thread TEXT NOT NULL, agent TEXT NOT NULL, status TEXT NOT NULL,
    caller TEXT NOT NULL, tenant TEXT NOT NULL, label TEXT, parent TEXT, record BLOB NOT NULL
) STRICT;
CREATE INDEX runs_of_thread ON runs (thread);
CREATE INDEX runs_of_caller ON runs (tenant, caller);
CREATE INDEX runs_by_status ON runs (status);

CREATE TABLE targets (run TEXT, target TEXT, PRIMARY KEY (run, target)) STRICT, WITHOUT ROWID;
CREATE INDEX targets_by_name ON targets (target);

CREATE TABLE approvals (
    key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, run TEXT NOT NULL, thread TEXT NOT NULL, root TEXT NOT NULL,
    tenant TEXT NOT NULL, status TEXT NOT NULL, deadline REAL, asked INTEGER NOT NULL, decided INTEGER,
    granted INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX approvals_of_run ON approvals (run);
CREATE INDEX approvals_pending ON approvals (key) WHERE status = 'pending';
CREATE INDEX approvals_granted ON approvals (root) WHERE granted;

CREATE TABLE notices (
    key INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, agent TEXT NOT NULL, thread TEXT NOT NULL,
    record BLOB NOT NULL, owner TEXT, due REAL NOT NULL, tries INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE ledger (
    run TEXT, slot INTEGER, model TEXT, tool TEXT,
    tenant TEXT NOT NULL, caller TEXT NOT NULL, agent TEXT NOT NULL, root_agent TEXT NOT NULL, label TEXT NOT NULL,
    steps INTEGER NOT NULL, tool_calls INTEGER NOT NULL, input INTEGER NOT NULL, output INTEGER NOT NULL,
    cache_read INTEGER NOT NULL, cache_write INTEGER NOT NULL, nano INTEGER NOT NULL, unpriced INTEGER NOT NULL,
    held_tokens INTEGER NOT NULL, held_nano INTEGER NOT NULL, PRIMARY KEY (run, slot, model, tool)
) STRICT, WITHOUT ROWID;
CREATE INDEX ledger_by_time ON ledger (slot);
CREATE TABLE accounts (
    scope TEXT, until INTEGER, since INTEGER, tokens INTEGER NOT NULL, nano INTEGER NOT NULL,
    held_tokens INTEGER NOT NULL, held_nano INTEGER NOT NULL, PRIMARY KEY (scope, until, since)
) STRICT, WITHOUT ROWID;

CREATE TABLE memories (
    key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, scope TEXT NOT NULL, kind TEXT NOT NULL, source TEXT, run TEXT,
    speaker TEXT, at REAL NOT NULL, weight REAL NOT NULL, embedder TEXT, episode TEXT, text TEXT NOT NULL,
    terms TEXT NOT NULL, vector BLOB
) STRICT;
CREATE INDEX memories_in_scope ON memories (scope, kind, source);
CREATE INDEX memories_of_run ON memories (run) WHERE run IS NOT NULL;
CREATE VIRTUAL TABLE memory_terms USING fts5 (
    terms, content=memories, content_rowid=key, tokenize=ascii, detail=none, columnsize=0
)
"""

_RECORDS = """
CREATE TABLE records (
    key INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, tenant TEXT NOT NULL, id TEXT NOT NULL,
    parent TEXT NOT NULL, state TEXT NOT NULL, due REAL, thread TEXT, value BLOB NOT NULL, UNIQUE (kind, id, tenant)
) STRICT;
CREATE INDEX threads_of_tenant ON threads (tenant);
CREATE INDEX runs_of_tenant ON runs (tenant);
CREATE INDEX runs_of_agent ON runs (tenant, caller, agent);
CREATE INDEX runs_of_tenants_agent ON runs (tenant, agent);
CREATE INDEX ledger_of_caller ON ledger (caller, slot);
CREATE INDEX records_of_parent ON records (kind, tenant, parent);
CREATE INDEX records_by_state ON records (kind, state);
CREATE INDEX records_due ON records (kind, due) WHERE due IS NOT NULL;
CREATE INDEX records_of_thread ON records (thread) WHERE thread IS NOT NULL
"""

# From this format on, entries hold what a run was accepted and approved under, which older code would pass over.
_TERMS = """
CREATE TABLE clock (id INTEGER PRIMARY KEY, origin REAL NOT NULL) STRICT;
CREATE INDEX entries_without_run ON entries (thread, position) WHERE run = '';
CREATE INDEX approvals_waiting_in_tenant ON approvals (tenant, key) WHERE status = 'pending';
DROP INDEX ledger_of_caller;
CREATE INDEX ledger_of_caller ON ledger (tenant, caller, slot);
CREATE INDEX ledger_of_tenant ON ledger (tenant, slot);
CREATE INDEX runs_of_tenants_status ON runs (tenant, status);
CREATE INDEX runs_of_group ON runs (label) WHERE label IS NOT NULL;
CREATE INDEX memories_by_time ON memories (scope, at, key);
CREATE TABLE thread_files (thread TEXT, path TEXT, run INTEGER, PRIMARY KEY (thread, path, run)) STRICT, WITHOUT ROWID;
INSERT INTO thread_files SELECT coalesce(threads.root, threads.id), targets.target, runs.key
FROM targets JOIN runs ON runs.id = targets.run JOIN threads ON threads.id = runs.thread
"""

_WAITS = """
CREATE TABLE waits (
    tenant TEXT, key TEXT, status TEXT NOT NULL, run TEXT NOT NULL, thread TEXT NOT NULL, position INTEGER NOT NULL,
    result BLOB, expires REAL, kind TEXT NOT NULL, PRIMARY KEY (tenant, key)
) STRICT;
CREATE TABLE counts (
    key INTEGER PRIMARY KEY, tenant TEXT NOT NULL, kind TEXT NOT NULL, agent TEXT NOT NULL, name TEXT NOT NULL,
    reason TEXT NOT NULL, amount INTEGER NOT NULL
) STRICT;
CREATE INDEX threads_in_turn ON threads (agent, tenant, ready_at) WHERE ready_at <= 0;
CREATE INDEX threads_timed ON threads (agent, ready_at) WHERE ready_at > 0;
CREATE INDEX waits_of_run ON waits (run);
CREATE INDEX waits_open ON waits (tenant, key) WHERE status = 'open';
CREATE INDEX waits_kept ON waits (expires) WHERE expires IS NOT NULL;
ALTER TABLE memories ADD COLUMN stemmed INTEGER NOT NULL DEFAULT 0;
CREATE INDEX memories_unstemmed ON memories (scope, key) WHERE stemmed = 0;
ALTER TABLE ledger ADD COLUMN unreported_tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE ledger ADD COLUMN unreported_nano INTEGER NOT NULL DEFAULT 0
"""

MIGRATIONS = (_JOURNAL, _RECORDS, _TERMS, _WAITS)


def in_use_by_older(store: object) -> StoreError:
    """Return the refusal to migrate. A runtime checks the format only when it opens, so it would not notice."""
    return StoreError(
        f"The store {store} must be brought to a new format, but an older Backstay has it open. It was left as it is. "
        "Stop the older processes first."
    )
