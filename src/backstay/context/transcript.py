"""A thread's whole conversation, compacted or not, as a resource for the built-in tools."""

from backstay.core.caller import RunInfo
from backstay.core.messages import Message
from backstay.journal import threads
from backstay.journal.store import Connection, Store
from backstay.loop.draft import load
from backstay.loop.state import State


class Transcript:
    """Reads all of a thread's messages, including those that a compaction has left out."""

    def __init__(self, store: Store, thread: str) -> None:
        self._store = store
        self._thread = thread
        self._known: State | None = None

    @classmethod
    async def of(cls, store: Store, run: RunInfo) -> "Transcript":
        """Return the transcript of this run's thread."""
        return cls(store, run.thread)

    async def messages(self) -> list[Message]:
        """Return all the messages so far."""
        return (await self.state()).messages

    async def state(self) -> State:
        """Return the thread's whole state. The first call reads every entry, and later calls only the new ones."""

        def read(db: Connection) -> State:
            thread = threads.find(db, self._thread)
            assert thread
            return load(db, thread, self._known or State(thread.id, thread.key, whole=True))

        self._known = await self._store.read(read)
        return self._known
