"""Text that is still streaming, for followers in other processes. It is never synced, and goes when its source ends."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import msgspec

from backstay.journal.store import Connection

Chunk: TypeAlias = tuple[Literal["text", "reasoning", "answer", "wrapped_answer", "progress", "output"], str]


def add(db: Connection, thread: str, source: int, start: int, chunks: Sequence[Chunk]) -> None:
    """Store more chunks. `source` is the position of the attempt or the call, and `start` counts its earlier chunks."""
    values = (thread, source, start, msgspec.json.encode(chunks))
    db.execute("INSERT INTO previews VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", values)


def read(db: Connection, thread: str, seen: Mapping[int, int]) -> dict[int, list[Chunk]]:
    """Return, for each source in `seen`, the chunks after the first `seen[source]`."""
    query = "SELECT chunks FROM previews WHERE thread = ? AND source = ? AND start >= ? ORDER BY start"
    return {
        source: [chunk for (row,) in db.execute(query, (thread, source, start)) for chunk in msgspec.json.decode(row)]
        for source, start in seen.items()
    }


def withdraw(db: Connection, thread: str, keep: Sequence[int] = ()) -> None:
    """Delete a thread's previews, except those of the sources in `keep`."""
    db.execute(f"DELETE FROM previews WHERE thread = ?{' AND source != ?' * len(keep)}", (thread, *keep))
