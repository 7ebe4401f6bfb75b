"""The SQLite file in which undo keeps the contents of files. Backups copy it, and `undo.files.contents` uses it."""

NAME = "contents.db"
# A pin with no time belongs to a call that has not ended. `seen` is the scans' cache, and `opened` holds the true modes
# of read-only folders while an undo writes in them.
SCHEMA = """
PRAGMA auto_vacuum=FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS contents (hash TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS pins (
    thread TEXT, call TEXT, hash TEXT, is_tree INTEGER, at REAL, PRIMARY KEY (thread, call, hash, is_tree)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS seen (root TEXT, path TEXT, hash TEXT, stats BLOB, folders BLOB, PRIMARY KEY (root, path));
CREATE TABLE IF NOT EXISTS opened (root TEXT, path TEXT, mode INTEGER, PRIMARY KEY (root, path));
PRAGMA user_version=1;
COMMIT;
"""
