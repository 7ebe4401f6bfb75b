"""The index of the files that each thread's runs changed. What they did to them stays in the entries."""

from collections.abc import Iterable

from backstay.journal.runs import MAX_INDEXED_LENGTH
from backstay.journal.store import Connection


def note(db: Connection, thread: str, run: str, paths: Iterable[str]) -> None:
    """Record that a run changed these files. `thread` is the one at the top of the run's tree."""
    db.executemany(
        "INSERT INTO thread_files SELECT ?, ?, key FROM runs WHERE id = ? ON CONFLICT DO NOTHING",
        [(thread, path[:MAX_INDEXED_LENGTH], run) for path in paths],
    )


def path_after(db: Connection, thread: str, after: str) -> str | None:
    """Return the next indexed path in order, or None. A long path is indexed by its start."""
    query = "SELECT path FROM thread_files WHERE thread = ? AND path > ? ORDER BY path LIMIT 1"
    row = db.execute(query, (thread, after)).fetchone()
    return row[0] if row else None


def run_before(db: Connection, thread: str, path: str, before: int) -> tuple[int, str] | None:
    """Return the key and the id of the newest run that changed a path and whose key is below `before`, or None."""
    query = """SELECT runs.key, runs.id FROM thread_files JOIN runs ON runs.key = thread_files.run
               WHERE thread_files.thread = ? AND path = ? AND run < ? ORDER BY run DESC LIMIT 1"""
    row: tuple[int, str] | None = db.execute(query, (thread, path[:MAX_INDEXED_LENGTH], before)).fetchone()
    return row
