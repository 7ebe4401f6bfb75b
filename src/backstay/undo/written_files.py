"""The files that a thread's runs wrote and have not undone.

They come from the journal, so that nothing else in a shared folder can be reached.
"""

from dataclasses import dataclass
from datetime import datetime

from backstay.core.names import CHILD
from backstay.engine.slices import read_thread
from backstay.engine.views import moment
from backstay.journal import runs, thread_files
from backstay.journal.runs import MAX_INDEXED_LENGTH
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord
from backstay.undo import action_log
from backstay.undo.files.nodes import parts_of

_PATHS_PER_READ = 16


@dataclass(frozen=True)
class File:
    """A file as the thread last left it. `digest` is the SHA-256 of its bytes."""

    path: str
    run: str
    at: datetime
    digest: str


class WrittenFiles:
    """Lists and finds one thread's files, through the journal's index of paths."""

    def __init__(self, store: Store, thread: ThreadRecord) -> None:
        self._store, self._thread = store, thread
        self._root_thread = thread.root or thread.id
        # For each root run, how its tree left each path. None stands for a file whose contents are not available.
        self._left_by: dict[str, dict[str, File | None]] = {}

    async def page(self, after: str, limit: int) -> list[File]:
        """Return up to `limit` files whose paths sort after `after`."""
        found: list[File] = []
        last: str | None = after[:MAX_INDEXED_LENGTH]

        def read(db: Connection) -> tuple[list[File], str | None]:
            files, indexed = list[File](), last
            for _ in range(min(_PATHS_PER_READ, limit - len(found))):
                if indexed is None or (indexed := thread_files.path_after(db, self._root_thread, indexed)) is None:
                    break
                files += self._indexed_as(db, indexed)
            return files, indexed

        if len(after) >= MAX_INDEXED_LENGTH:  # The index has only the start of a long path, which others may share.
            found = [file for file in await self._read_indexed(after) if file.path > after]
        while last is not None and len(found) < limit:
            files, last = await read_thread(self._store, self._thread, read)
            found += files
        return found[:limit]

    async def find(self, path: str) -> File | None:
        """Return the file at this path, or None if the thread has left none there."""
        return next((file for file in await self._read_indexed(path) if file.path == path), None)

    async def _read_indexed(self, path: str) -> list[File]:
        return await read_thread(self._store, self._thread, lambda db: self._indexed_as(db, path[:MAX_INDEXED_LENGTH]))

    def _indexed_as(self, db: Connection, indexed: str) -> list[File]:
        """Return the file at a path, or all of those that begin with it if it is as long as the index allows."""
        found: dict[str, File | None] = {}
        is_whole = len(indexed) < MAX_INDEXED_LENGTH
        key = 2**62  # Larger than the key of any run, so that the search starts at the newest.
        while not (is_whole and found) and (row := thread_files.run_before(db, self._root_thread, indexed, key)):
            key, run = row
            left = self._left_by_tree_of(db, run)
            if is_whole:
                found = {indexed: left[indexed]} if indexed in left else {}
            else:
                found = {path: file for path, file in left.items() if path.startswith(indexed)} | found
        return [file for path in sorted(found) if (file := found[path])]

    def _left_by_tree_of(self, db: Connection, run: str) -> dict[str, File | None]:
        record = runs.find(db, run)
        assert record
        root = action_log.root_run(db, record)
        if root.id not in self._left_by:
            left: dict[str, File | None] = {}
            for action in action_log.read(db, [root]).actions.values():
                if self._thread.root and not action.id.startswith(self._thread.id + CHILD):
                    continue  # A subagent's thread lists only its own files.
                for change in (state.original for state in action.changes if not state.undone):
                    if change.kind == "file":
                        node = parts_of(change)[2]
                        left[change.target] = None
                        is_whole = change.optional or not change.doubt  # A crash may have cut the file short.
                        if node and node.kind == "file" and node.hash and not node.unkept and is_whole:
                            left[change.target] = File(change.target, action.run.id, moment(action.at), node.hash)
            self._left_by[root.id] = left
        return self._left_by[root.id]
